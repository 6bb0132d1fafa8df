"""The steps of a `Sampler` that are composed from primitives: on any backend, and with no host sync."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._api.bitmask import unpack_bitmask
from .._api.verify_draft import VerifiedDraft
from .._arguments.extra_filters import ExtraFilters
from .._filters.distribution import resolve_request, sample_for_scoring, score_tokens
from .._filters.draft import verify_tokens
from .._filters.dry import add_dry_bias
from .._ops import primitives
from .._ops.backends import uses_kernels
from .._ops.extra_filters import count_prefix
from .._request import PADDING, Request, RngState, get_working_dtype
from .._sampler_math import (
    apply_entries,
    clear_bans,
    combine_masks,
    find_final_tokens,
    find_live_rows,
    list_contexts,
    match_bad_words,
    read_floats,
    read_integers,
    record_tokens,
)
from .._sampler_state import COUNT_SHIFT, SamplerState
from .._torch.sampler import make_slot_request
from .sampler_filters import FilterTables


def sample_and_record(
    state: SamplerState,
    tables: FilterTables | None,
    logits: Tensor,
    slots: Tensor,
    bitmask: Tensor | None,
    mode: str,
    top_n: int | None,
) -> Sequence[Tensor | None]:
    """The backends' step (see `_sampler_state.py`), with the extra filters and the mode "adjusted"."""
    slots, is_live = find_live_rows(state, slots)
    no_draft = slots.new_zeros(len(slots), 0)
    # The torch backend visits only the tokens with an entry, which on a GPU would need a host sync.
    if not uses_kernels(logits):
        dry_bias = None if tables is None else tables.compute_dry_bias(slots, no_draft)
        biased = _add_dry_bias(logits[:, None], dry_bias)[:, 0]
        request = make_slot_request(state, biased, slots, bitmask)
    else:
        by_position = None if bitmask is None else bitmask.unsqueeze(1)
        adjust_logits, _ = _prepare_positions(state, tables, slots, no_draft, by_position, logits.shape[1])
        request = _read_request(state, slots, adjust_logits(logits[:, None])[:, 0])
    filters, rng_state = _read_filters_and_rng(state, tables, slots, logits)
    if top_n is None or mode == "raw":
        tokens = primitives.sample_tokens(resolve_request(request, filters, rng_state), rng_state)
        scored = Request(logits, raise_on_invalid=False)
    else:
        tokens, scored = sample_for_scoring(request, filters, rng_state, mode)
    recorded, finished = _record_tokens(state, tables, slots, tokens.unsqueeze(1), is_live)
    tokens = recorded[:, 0]
    if top_n is None:
        return tokens, finished, None, None, None, None
    logprobs, top_tokens, top_logprobs = score_tokens(scored, tokens, mode, top_n)
    ranks = count_prefix(scored, scored.logits.gather(1, recorded.clamp(min=0))[:, 0], tokens)
    return tokens, finished, logprobs, ranks.masked_fill_(logprobs.isnan(), PADDING), top_tokens, top_logprobs


def verify_and_record(
    state: SamplerState,
    tables: FilterTables | None,
    target_logits: Tensor,
    slots: Tensor,
    draft_tokens: Tensor,
    draft_logits: Tensor | None,
    draft_probs: Tensor | None,
    bitmask: Tensor | None,
) -> VerifiedDraft:
    """The arguments are validated: `target_logits` is `[B, n + 1, V]`, and `bitmask` None or `[B, n + 1, words]`."""
    slots, is_live = find_live_rows(state, slots)
    vocab_size = target_logits.shape[2]
    draft_ids = draft_tokens.clamp(PADDING, vocab_size - 1)  # `verify_tokens` marks the rows that this changes
    adjust_logits, is_past_end = _prepare_positions(state, tables, slots, draft_ids, bitmask, vocab_size)
    tokens, _ = verify_tokens(
        _read_request(state, slots, adjust_logits(target_logits)),
        *_read_filters_and_rng(state, tables, slots, target_logits),
        draft_tokens.masked_fill(is_past_end[:, :-1], PADDING),
        None if draft_logits is None else adjust_logits(draft_logits),
        draft_probs,
    )
    tokens, _ = _record_tokens(state, tables, slots, tokens, is_live)
    return VerifiedDraft(tokens, (tokens != PADDING).sum(1) - 1)


def _prepare_positions(
    state: SamplerState,
    tables: FilterTables | None,
    slots: Tensor,
    draft_ids: Tensor,
    bitmask: Tensor | None,
    vocab_size: int,
) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """The state before each of `draft_ids [B, n]`, and after the last.

    Returns a function that adjusts logits `[B, positions, V]`, and whether each position is unused.
    """
    batch_size, position_count = len(slots), draft_ids.shape[1] + 1
    # No position after a token that finishes the request is used, so none may make the row invalid: a finished
    # grammar allows nothing there.
    is_past_end = pad(find_final_tokens(state, slots, draft_ids).cumsum(1), (1, 0)) > 0

    entries = state.history.entries[slots]
    last_tokens, is_used, matches = match_bad_words(state, slots, list_contexts(state, slots, draft_ids))
    row_offsets = torch.arange(batch_size, device=slots.device).unsqueeze(1) * entries.shape[1]
    clear_bans(entries, row_offsets + last_tokens, is_used)
    is_banned = matches.new_zeros(batch_size, position_count, vocab_size + 1)
    is_banned.scatter_(2, last_tokens.unsqueeze(1).where(matches, vocab_size), True)
    # The masks are applied here too, so that the float32 copy needs only the kernels that have no adjustments.
    mask = combine_masks(state, slots, bitmask, position_count, vocab_size)
    is_banned = is_banned[..., :vocab_size] | unpack_bitmask(~mask, vocab_size)

    # The draft's own ids are the only ones whose entries differ between positions.
    ids = draft_ids.clamp(min=0)
    draft_counts = pad((draft_ids.unsqueeze(2) == ids.unsqueeze(1)).cumsum(1, dtype=torch.int32), (0, 0, 1, 0))
    draft_entries = entries.gather(1, ids).unsqueeze(1) + (draft_counts << COUNT_SHIFT)
    dry_bias = None if tables is None else tables.compute_dry_bias(slots, draft_ids)

    def adjust_logits(logits: Tensor) -> Tensor:
        count, by_row = logits.shape[1], slots.view(-1, 1, 1)
        logits, indices = logits.to(get_working_dtype(logits)), ids.unsqueeze(1).expand(-1, count, -1)
        logits = _add_dry_bias(logits, dry_bias)
        adjusted = apply_entries(state, by_row, logits, entries[:, None, :vocab_size])
        adjusted.scatter_(2, indices, apply_entries(state, by_row, logits.gather(2, indices), draft_entries[:, :count]))
        adjusted.masked_fill_(is_banned[:, :count], -math.inf)
        return adjusted.masked_fill_(is_past_end[:, :count, None], 0.0)

    return adjust_logits, is_past_end


def _add_dry_bias(logits: Tensor, dry_bias: tuple[Tensor, Tensor] | None) -> Tensor:
    """`logits [B, positions, V]` may have fewer positions than the bias."""
    return logits if dry_bias is None else add_dry_bias(logits, *(table[:, : logits.shape[1]] for table in dry_bias))


def _read_request(state: SamplerState, slots: Tensor, logits: Tensor) -> Request:
    """`logits` are already adjusted."""
    floats, top_k = read_floats(state, slots), read_integers(state, slots).top_k
    temperature, top_p, min_p = (column.to(logits.dtype) for column in floats[:3])
    return Request(logits, temperature, top_k, top_p, min_p, raise_on_invalid=False)


def _read_filters_and_rng(
    state: SamplerState, tables: FilterTables | None, slots: Tensor, logits: Tensor
) -> tuple[ExtraFilters | None, RngState]:
    filters = None if tables is None else tables.read_filters(slots, get_working_dtype(logits))
    integers = read_integers(state, slots)
    return filters, RngState(integers.seed, integers.position, 0)


def _record_tokens(
    state: SamplerState, tables: FilterTables | None, slots: Tensor, tokens: Tensor, is_live: Tensor
) -> tuple[Tensor, Tensor]:
    tokens, finished = record_tokens(state, slots, tokens, is_live)
    if tables is not None:
        tables.record_tokens(slots, tokens)
    return tokens, finished
