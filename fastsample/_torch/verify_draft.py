"""Verifies speculative drafts (Leviathan et al., 2023, and Chen et al., 2023)."""

import math
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._request import MAX_VOCAB_SIZE, PADDING, Request, RngState, get_working_dtype, map_request
from .common.blocks import copy_result, map_blocks
from .common.noise import compute_token_noise, derive_streams
from .common.validation import RowError, raise_first_error
from .filters import apply_filters
from .sample import sample_tokens
from .sample_with_logprobs import compute_kept_logprobs

# These ids are past every vocabulary, so their noise is independent of the draft's and the target's.
_ACCEPTANCE_FIRST_ID, _RESIDUAL_FIRST_ID = MAX_VOCAB_SIZE, 2 * MAX_VOCAB_SIZE


def verify_tokens(
    request: Request, rng_state: RngState, draft_tokens: Tensor, draft_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    with torch.inference_mode():
        tokens, accepted = _verify_sequences(request, rng_state.resolve_seed(), draft_tokens, draft_logits)
    return copy_result(tokens, tokens.shape), copy_result(accepted, [len(accepted)])


def _verify_sequences(
    request: Request, rng_state: RngState, draft_tokens: Tensor, draft_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Tensors here are `[B, n + 1]`, with a column for each slot, or `[B, 1]`."""
    (batch_size, slot_count, vocab_size), device = request.logits.shape, draft_tokens.device
    slots = torch.arange(slot_count, device=device)
    draft_tokens = pad(draft_tokens, (0, 1), value=PADDING)
    draft_length = _count_leading_true(draft_tokens != PADDING)
    ids = draft_tokens.clamp(0, vocab_size - 1)

    def expand_per_slot(value: Tensor) -> Tensor:
        return (value if value.ndim == 2 else value.reshape(-1, 1)).expand(batch_size, slot_count).flatten()

    # Slots past the end of a draft may hold anything, so invalid slots are only marked at first.
    target = map_request(request, lambda table: table, expand_per_slot)._replace(raise_on_invalid=False)
    seeds = torch.arange(batch_size, device=device).mul_(rng_state.row_step).add_(rng_state.seed)
    positions = (torch.as_tensor(rng_state.position, device=device).reshape(-1, 1) + slots).expand_as(ids)
    slot_rng_state = RngState(expand_per_slot(seeds), positions.flatten(), row_step=0)

    draft, is_impossible = None, torch.zeros_like(ids, dtype=torch.bool)
    if draft_logits is None:
        sampled = sample_tokens(target, slot_rng_state)
        accepted = _count_leading_true(sampled == draft_tokens).minimum(draft_length)
        final_token, is_invalid_slot = sampled.gather(1, accepted), sampled < 0
    else:
        draft = _map_slots(target, lambda table: table[:, :-1])._replace(logits=draft_logits)
        log_p = _score_slots(target, ids)
        log_q = pad(_score_slots(draft, ids[:, :-1]), (0, 1)).masked_fill_(slots >= draft_length, 0.0)
        accepted = _count_leading_true(_draw_acceptance(log_p - log_q, slot_rng_state)).minimum(draft_length)
        residual = Request(_compute_residual(target, draft, accepted, draft_length), raise_on_invalid=False)
        final_rng_state = RngState(seeds, positions.gather(1, accepted).flatten(), 0, _RESIDUAL_FIRST_ID)
        final_token = sample_tokens(residual, final_rng_state).unsqueeze(1)
        is_invalid_slot, is_impossible = log_p.isnan() | log_q.isnan() | (positions < 0), log_q == -math.inf

    is_invalid_slot &= slots <= draft_length
    is_out_of_range = (ids != draft_tokens) & (slots < draft_length)
    tokens = torch.where(slots < accepted, draft_tokens, final_token).masked_fill_(slots > accepted, PADDING)
    is_invalid = (is_invalid_slot | is_out_of_range | is_impossible).any(1, True)
    if request.raise_on_invalid and is_invalid.any():
        _raise_sequence_error(target, draft, positions, is_invalid_slot, is_out_of_range, is_impossible)
    return tokens.masked_fill_(is_invalid, PADDING), accepted.masked_fill_(is_invalid, -1)


def _score_slots(request: Request, ids: Tensor) -> Tensor:
    if not ids.numel():
        return ids.to(get_working_dtype(request.logits))
    [logprobs] = map_blocks(request, lambda block, ids: [compute_kept_logprobs(block, ids)], ids.reshape(-1, 1))
    return logprobs.view(ids.shape)


def _draw_acceptance(log_ratio: Tensor, rng_state: RngState) -> Tensor:
    """True with probability min(1, p / q), by Gumbel-max sampling over two tokens: accept and reject."""
    streams = derive_streams(rng_state._replace(first_id=_ACCEPTANCE_FIRST_ID), log_ratio.numel(), log_ratio.device)
    noise = compute_token_noise(streams, torch.arange(2, device=streams.device)[None])
    accept_noise, reject_noise = noise.T.reshape(2, *log_ratio.shape)
    accept_logprob = log_ratio.clamp_max_(0)
    return accept_logprob.exp().div_(accept_noise) <= accept_logprob.expm1().neg_().div_(reject_noise)


def _compute_residual(target: Request, draft: Request, slot: Tensor, draft_length: Tensor) -> Tensor:
    """The log of the positive part of p - q at each sequence's `slot`, or of p if its whole draft was accepted."""
    p = residual = apply_filters(_select_slot(target, slot), get_working_dtype(target.logits), True)
    tiny = torch.finfo(p.dtype).tiny
    if (slot < draft_length).any():
        q = apply_filters(_select_slot(draft, slot), get_working_dtype(draft.logits), True).to(p.dtype)
        residual = torch.sub(p, q.index_fill_(0, (slot == draft_length).nonzero()[:, 0], 0.0), out=q)
        empty_rows = (residual.amax(1) < 2 * tiny).nonzero()[:, 0]  # rounding alone caused their rejection
        residual[empty_rows] = p[empty_rows]
    # On the CPU, log is ten times slower at 0.
    return torch.threshold_(residual.clamp_min_(tiny).log_(), math.log(1.5 * tiny), -math.inf)


def _raise_sequence_error(
    target: Request,
    draft: Request | None,
    positions: Tensor,
    is_invalid_slot: Tensor,
    is_out_of_range: Tensor,
    is_impossible: Tensor,
) -> NoReturn:
    """Report an invalid sequence and the cause."""

    def validate_rows(request: Request, position: int | Tensor = 0) -> None:
        map_blocks(request._replace(raise_on_invalid=True), lambda block: (), position=position)

    slot = is_invalid_slot.long().argmax(1, keepdim=True)
    validate_rows(_select_slot(target, slot), positions.gather(1, slot).flatten())
    if draft is not None and is_invalid_slot.any():
        draft = _select_slot(draft, slot)
        validate_rows(draft._replace(logits=draft.logits.where(is_invalid_slot.any(1, True), 0.0)))
    causes = [
        (is_out_of_range, f"a draft token is not -1 or from 0 to {target.logits.shape[2] - 1}"),
        (is_impossible, "a draft token cannot be drawn from its draft_logits under these settings"),
    ]
    errors = [RowError(flags.any(1, True), cause) for flags, cause in causes if flags.any()]
    raise_first_error(errors, target.logits.shape[:1], 0)


def _map_slots(request: Request, function: Callable[[Tensor], Tensor]) -> Request:
    """Apply `function` to each tensor of the request, viewed as `[B, slots, ...]`."""
    leading = request.logits.shape[:2]
    return map_request(request, function, lambda setting: function(setting.reshape(leading)).flatten())


def _select_slot(request: Request, slot: Tensor) -> Request:
    """One slot of each sequence. The draft lacks the last slot, so the previous one replaces it."""
    index = torch.arange(len(slot), device=slot.device), slot.flatten().clamp_max(request.logits.shape[1] - 1)
    return _map_slots(request, lambda table: table[index])


def _count_leading_true(flags: Tensor) -> Tensor:
    """The number of flags before the first false one in each row, `[rows, 1]`."""
    return flags.cumprod(1).sum(1, keepdim=True)
