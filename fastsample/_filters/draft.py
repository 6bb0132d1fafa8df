"""Verifies a draft under extra filters, or against given draft probabilities."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments.extra_filters import ExtraFilters
from .._ops import primitives
from .._ops.assertions import assert_valid_rows
from .._ops.internals import is_plain
from .._ops.schemas import detach_arguments
from .._request import PADDING, Adjustments, Request, RngState, get_named_settings, get_working_dtype, map_request
from .._rules import RULES
from .distribution import compute_probs, resolve_request


def verify_tokens(
    request: Request,
    filters: ExtraFilters | None,
    rng_state: RngState,
    draft_tokens: Tensor,
    draft_logits: Tensor | None,
    draft_probs: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The primitive `verify_tokens`. As there, a setting is 0-d, `[B]` or `[B, n + 1]`."""
    if filters is None and draft_probs is None:
        return primitives.verify_tokens(request, rng_state, draft_tokens, draft_logits)
    request, filters, draft_logits, draft_probs = detach_arguments(request, filters, draft_logits, draft_probs)
    logits, raise_on_invalid, rng_state = request.logits, request.raise_on_invalid, rng_state.resolve_seed()
    leading = logits.shape[:2]
    target, target_filters = _flatten_slots(request, filters, logits)
    if raise_on_invalid and logits.is_cpu and is_plain(logits):
        _raise_named_causes(target, target_filters, draft_tokens, draft_probs)
    if draft_logits is None and draft_probs is None:
        seeds = torch.arange(leading[0], device=logits.device) * rng_state.row_step + rng_state.seed
        positions = torch.arange(leading[1], device=logits.device).unsqueeze(1) + rng_state.position
        by_slot = RngState(seeds.repeat_interleave(leading[1]), positions.T.expand(leading).flatten(), 0)
        resolved = _map_settings(resolve_request(target, target_filters, by_slot), lambda rows: rows.view(leading))
        return primitives.verify_tokens(
            resolved._replace(raise_on_invalid=raise_on_invalid), rng_state, draft_tokens, None
        )

    if draft_probs is None:
        draft_probs = compute_probs(*_flatten_slots(request, filters, draft_logits))
    request = Request(compute_probs(target, target_filters).log_(), raise_on_invalid=raise_on_invalid)
    return primitives.verify_tokens(request, rng_state, draft_tokens, draft_probs.to(get_working_dtype(logits)).log())


def _raise_named_causes(
    target: Request, filters: ExtraFilters | None, draft_tokens: Tensor, draft_probs: Tensor | None
) -> None:
    """The backend sees these errors only as NaN or -inf logits, so it could not name them."""
    is_drafted = (draft_tokens != PADDING).cumprod(1).bool()
    is_used = pad(is_drafted, (1, 0), value=True)
    for name, value in (get_named_settings(target) | (filters._asdict() if filters else {})).items():
        if name in RULES and isinstance(value, Tensor):
            rule = RULES[name]
            is_valid = (value >= rule.low) & (value.double() <= rule.high)
            is_invalid = is_used & ~(is_valid.reshape(is_used.shape) if value.ndim else is_valid)
            assert_valid_rows(is_invalid.any(1), f"its {name} must be {rule.requirement}")
    if draft_probs is not None and draft_probs.numel():
        is_invalid = is_drafted & ~(draft_probs.amin(2) >= 0)
        assert_valid_rows(is_invalid.any(1), "its draft_probs hold a NaN or a negative value")
        ids = draft_tokens.clamp(0, draft_probs.shape[2] - 1)
        is_invalid = is_drafted & (ids == draft_tokens) & (draft_probs.gather(2, ids.unsqueeze(2))[..., 0] == 0)
        assert_valid_rows(is_invalid.any(1), "a draft token has probability 0 in draft_probs")


def _flatten_slots(request: Request, filters: ExtraFilters | None, logits: Any) -> tuple[Request, ExtraFilters | None]:
    """The settings for `logits [B, slots, V]`, as `[rows]`. Unused slots may hold anything, so rows are only marked."""
    batch_size, slot_count = logits.shape[:2]

    def flatten_setting(value: Tensor) -> Tensor:
        by_slot = value[:, :slot_count] if value.ndim == 2 else value.unsqueeze(1).expand(batch_size, slot_count)
        return by_slot.flatten()

    request = _map_settings(request, flatten_setting)._replace(logits=logits, raise_on_invalid=False)
    if request.adjustments is not None:
        fields: list[Any] = [
            value[:, :slot_count] if isinstance(value, Tensor) and value.ndim == 3 else value
            for value in request.adjustments
        ]
        request = request._replace(adjustments=Adjustments(*fields))
    return request, None if filters is None else filters.map_tensors(flatten_setting)


def _map_settings(request: Request, function: Callable[[Tensor], Tensor]) -> Request:
    """Apply `function` to the per-row settings, but not to the tables."""
    return map_request(request, lambda table: table, lambda setting: function(setting) if setting.ndim else setting)
