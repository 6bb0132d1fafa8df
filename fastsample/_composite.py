"""Primitives composed from other primitives, or from plain torch operations."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._request import PADDING, Request, get_adjusted_dtype, get_working_dtype


def compose_kept_tokens(
    select_topk: Callable[..., tuple[Tensor, Tensor]],
    apply_filters: Callable[..., Tensor],
    request: Request,
    top_k: int,
    filters_first: bool = False,
) -> Tensor:
    """`list_kept_tokens`, from a backend's `select_topk` and `apply_filters`. Adjustments imply `filters_first`."""
    logits = request.logits
    count = min(top_k, logits.shape[-1])
    if request.adjustments is None and not filters_first:
        values, ids = select_topk(logits, count, True)
        values = apply_filters(request._replace(logits=values, top_k=None), values.dtype, False)
    else:
        values, ids = select_topk(apply_filters(request, get_adjusted_dtype(request), False), count, True)
    ids = torch.where(values > -math.inf, ids, PADDING)
    return ids if count == top_k else pad(ids, (0, top_k - count), value=PADDING)


def compute_softmax_formula(
    logits: Tensor, dim: int, temperature: float | Tensor, dtype: torch.dtype, log: bool
) -> Tensor:
    """`compute_softmax` along any `dim`, in differentiable torch operations. `temperature` broadcasts to `logits`."""
    normalize = torch.log_softmax if log else torch.softmax
    if (type(temperature) is float and temperature == 1) or not logits.numel():
        return normalize(logits, dim, dtype)
    values = logits.to(get_working_dtype(logits))
    return normalize((values - values.detach().amax(dim, True)) / temperature, dim).to(dtype)
