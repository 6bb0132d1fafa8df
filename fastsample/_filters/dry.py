"""DRY: a penalty on each token that would extend a repetition."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments.settings import TokenBans
from .._ops.extra_filters import match_prefix
from .._request import PADDING, get_accumulation_dtype, get_working_dtype

# Far enough below float32's maximum that a repetition penalty on the biased logit cannot overflow either.
MAX_DRY_PENALTY = 1e30
_LENGTH_BITS = 31


def compute_dry_penalties(
    token_ids: Tensor, multiplier: Any, base: Any, allowed_length: Any, breaker_ids: Tensor | None, last_n: Any
) -> TokenBans:
    """`token_ids [..., L]` and `breaker_ids [..., m]` are int64. Each setting is a number, or 0-d or `[..., 1]`."""
    width = token_ids.shape[-1] if isinstance(last_n, Tensor) else min(token_ids.shape[-1], last_n)
    # The window starts with the last token, and has at least one column of padding.
    is_token = token_ids != PADDING
    ages = is_token.sum(-1, True) - is_token.cumsum(-1)
    columns = ages.where(is_token & (ages < last_n), width + 1)
    window = token_ids.new_full((*token_ids.shape[:-1], width + 2), PADDING).scatter(-1, columns, token_ids)
    window = window[..., :-1]

    is_breaker = window == PADDING
    if breaker_ids is not None and breaker_ids.shape[-1]:
        breakers = breaker_ids.sort().values.contiguous()
        indices = torch.searchsorted(breakers, window.contiguous()).clamp(max=breakers.shape[-1] - 1)
        is_breaker = is_breaker | (breakers.gather(-1, indices) == window)
    # The token at index k followed the earlier occurrence whose match starts at k + 1.
    lengths = pad(match_prefix(window, is_breaker.int().argmax(-1))[..., 1:], (0, 1))
    is_penalized = (lengths >= allowed_length) & ~is_breaker & (window == window.clamp(0, 2**31 - 1))

    # Sorting puts each token's longest match last among its entries.
    keys = torch.add(lengths, window, alpha=2**_LENGTH_BITS).where(is_penalized, PADDING).sort().values
    ids, excess = keys >> _LENGTH_BITS, (keys & (2**_LENGTH_BITS - 1)) - allowed_length
    is_listed = (ids != pad(ids[..., 1:], (0, 1), value=PADDING)) & (ids != PADDING) & (multiplier > 0)
    dtype = get_accumulation_dtype(token_ids)
    bases = base.to(dtype) if isinstance(base, Tensor) else token_ids.new_full((), base, dtype=dtype)
    values = (bases.pow(excess.to(dtype)) * -multiplier).clamp(min=-MAX_DRY_PENALTY).float()
    return TokenBans(ids.where(is_listed, PADDING), values.where(is_listed, 0.0))


def add_dry_bias(logits: Tensor, ids: Tensor, values: Tensor) -> Tensor:
    """A biased copy of `logits`, in the working dtype. Ids outside the vocabulary are ignored."""
    columns, dtype = ids.clamp(0, logits.shape[-1] - 1), get_working_dtype(logits)
    return logits.to(dtype, copy=True).scatter_add_(-1, columns, values.where(columns == ids, 0.0).to(dtype))
