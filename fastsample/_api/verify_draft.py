"""Exact verification of speculative drafts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.extra_filters import FilterOrder, make_extra_filters
from .._arguments.request import make_request
from .._arguments.seeds import make_rng_state
from .._arguments.settings import (
    Bias,
    FloatSetting,
    IntSetting,
    OnInvalid,
    Penalties,
    TokenBans,
    check_broadcastable,
    flatten_per_row,
)
from .._arguments.tensors import check_logits, check_memory, check_values
from .._filters.distribution import get_noise_temperature
from .._filters.draft import verify_tokens
from .._ops import primitives
from .._ops.internals import is_wrapper
from .._request import PADDING, Adjustments


class VerifiedDraft(NamedTuple):
    """The result of :func:`verify_draft`.

    Attributes:
        tokens: The accepted draft tokens and one more token, int64 ``[B, n + 1]``, padded with -1.
        accepted: The number of accepted draft tokens, int64 ``[B]``.
    """

    tokens: Tensor
    accepted: Tensor


def verify_draft(
    target_logits: Tensor,
    draft_tokens: Tensor,
    draft_logits: Tensor | None = None,
    *,
    draft_probs: Tensor | None = None,
    temperature: FloatSetting = 1.0,
    top_k: IntSetting | None = None,
    top_p: FloatSetting | None = None,
    min_p: FloatSetting | None = None,
    top_n_sigma: FloatSetting | None = None,
    typical_p: FloatSetting | None = None,
    epsilon_cutoff: FloatSetting | None = None,
    eta_cutoff: FloatSetting | None = None,
    xtc_probability: FloatSetting | None = None,
    xtc_threshold: FloatSetting = 0.1,
    filter_order: FilterOrder = "sequential",
    bitmask: Tensor | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    seed: IntSetting | None = None,
    position: IntSetting | None = None,
    stream_index: IntSetting | None = None,
    generator: torch.Generator | None = None,
    on_invalid: OnInvalid = "raise",
) -> VerifiedDraft:
    """Verify a speculative draft, so that the returned tokens have the target's filtered distribution.

    A slot is one of the n + 1 positions of a sequence. All settings apply to the target and to ``draft_logits``.

    Args:
        target_logits (Tensor): The target model's logits for each slot, ``[B, n + 1, V]``.
        draft_tokens (Tensor): The proposed ids, ``[B, n]``. A shorter draft is padded with -1.
        draft_logits (Tensor, optional): The logits ``[B, n, V]`` that the draft was drawn from under the same settings,
            for rejection sampling. With None, each slot is drawn as :func:`sample` would, and the draft is accepted
            while it matches. Default: None.
        draft_probs (Tensor, optional): In place of ``draft_logits``, the probabilities ``[B, n, V]`` that the draft was
            drawn from. No setting applies to them. Default: None.
        temperature, top_k, top_p, min_p (optional): As in :func:`sample`: each a number, ``[B]`` or ``[B, n + 1]``.
            Default: off.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask (Tensor, optional): A mask for each slot, ``[B, n + 1, ceil(V / 32)]``. Default: None.
        bias, penalties (optional): As in :func:`sample`, for each sequence or each slot. The draft tokens before a slot
            count as generated. Default: None.
        seed, position, stream_index, generator (optional): As in :func:`sample`, for each sequence. Slot j uses
            ``position + j``. Default: None.
        on_invalid (str): ``"mark"`` returns -1 in both results for an invalid sequence. Default: ``"raise"``.

    Returns:
        A :class:`VerifiedDraft`: ``tokens [B, n + 1]`` holds the accepted draft tokens, one more token and then -1,
        and ``accepted [B]`` counts the accepted draft tokens.

    Raises:
        TypeError: As in :func:`sample`.
        ValueError: As in :func:`sample`. A sequence is also invalid if a draft token is out of range, or has
            probability 0 under ``draft_logits`` or ``draft_probs``.

    Example:
        >>> target_logits = torch.eye(4)[None, :3]  # the best tokens are 0, 1 and 2
        >>> fs.verify_draft(target_logits, torch.tensor([[0, 3]]), temperature=0)
        VerifiedDraft(tokens=tensor([[ 0,  1, -1]]), accepted=tensor([1]))
    """
    draft_tokens = check_draft(target_logits, draft_tokens, draft_logits, draft_probs)
    # A bias or a history may be given for each sequence. A bitmask may not, since a grammar's differs in each slot.
    if bias is not None:
        bias = _add_slot_dim(bias)
    if isinstance(penalties, Penalties):
        penalties = Penalties(_add_slot_dim(penalties.generated), _add_slot_dim(penalties.prompt), *penalties[2:])
    request = make_request(
        target_logits, temperature, top_k, top_p, min_p, bitmask, bias, penalties, on_invalid, _expand_per_slot
    )
    if request.adjustments is not None:
        request = request._replace(adjustments=_append_draft_to_history(request.adjustments, draft_tokens))
    leading = target_logits.shape[:1]
    if (
        top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
        and filter_order == "sequential"
        and draft_probs is None
    ):
        rng_state = make_rng_state(target_logits, seed, position, generator, request.temperature, stream_index, leading)
        return VerifiedDraft(*primitives.verify_tokens(request, rng_state, draft_tokens, draft_logits))
    filters = make_extra_filters(
        target_logits,
        top_n_sigma,
        typical_p,
        epsilon_cutoff,
        eta_cutoff,
        xtc_probability,
        xtc_threshold,
        filter_order,
        _expand_per_slot,
    )
    noise_temperature = get_noise_temperature(request, filters)
    rng_state = make_rng_state(target_logits, seed, position, generator, noise_temperature, stream_index, leading)
    return VerifiedDraft(*verify_tokens(request, filters, rng_state, draft_tokens, draft_logits, draft_probs))


def check_draft(
    target_logits: Tensor, draft_tokens: Tensor, draft_logits: Tensor | None, draft_probs: Tensor | None
) -> Tensor:
    """Validate the tensors, and return `draft_tokens` as int64 on the logits' device."""
    vocab_size = check_logits(target_logits, "target_logits")
    if target_logits.ndim != 3 or not target_logits.shape[1]:
        raise ValueError(f"target_logits must have shape [B, n + 1, V], got {list(target_logits.shape)}")
    expected = (target_logits.shape[0], target_logits.shape[1] - 1)
    draft_tokens = check_values("draft_tokens", draft_tokens, target_logits, torch.int64)
    if draft_tokens.shape != expected:
        raise ValueError(f"draft_tokens must have shape {list(expected)}, got {list(draft_tokens.shape)}")
    if draft_logits is not None and draft_probs is not None:
        raise ValueError("pass draft_logits or draft_probs, not both")
    name, draft = ("draft_logits", draft_logits) if draft_probs is None else ("draft_probs", draft_probs)
    if draft is not None:
        check_logits(draft, name)
        if type(draft) is not Tensor:
            check_memory(name, draft, wrapper_allowed=is_wrapper(target_logits))
        if draft.shape != (*expected, vocab_size) or draft.device != target_logits.device:
            raise ValueError(
                f"{name} must have shape {[*expected, vocab_size]} on {target_logits.device}, "
                f"got {list(draft.shape)} on {draft.device}"
            )
    return draft_tokens


def _expand_per_slot(name: str, value: Tensor, leading: Sequence[int]) -> Tensor:
    """The layout of a setting: 0-d, `[B]` or `[B, n + 1]`."""
    if value.ndim < 2:
        return flatten_per_row(name, value, leading[:1])
    return value if value.shape == leading else check_broadcastable(name, value, leading).expand(leading)


def _add_slot_dim(value: Any) -> Any:
    """Reshape a table `[B, n]`, or each one in a pair, to `[B, 1, n]`."""
    if isinstance(value, (tuple, list)) and len(value) == 2:
        pair = _add_slot_dim(value[0]), _add_slot_dim(value[1])
        return TokenBans(*pair) if type(value) is TokenBans else pair
    return value.unsqueeze(1) if isinstance(value, Tensor) and value.ndim == 2 else value


def _append_draft_to_history(adjustments: Adjustments, draft_tokens: Tensor) -> Adjustments:
    """Append to each slot's `generated` the draft tokens before it. Slots past the end of a draft are not used."""
    if adjustments.generated is None:
        return adjustments
    slots = torch.arange(draft_tokens.shape[1] + 1, device=draft_tokens.device)
    preceding = torch.where(slots[:-1] < slots.unsqueeze(1), draft_tokens.unsqueeze(1), PADDING)
    return adjustments._replace(generated=torch.cat([adjustments.generated, preceding], 2))
