"""Reads and updates the sampler's state in torch operations, with no host sync.

`slots [B]` is in range, but may repeat in rows that are not live. So each update is an addition, a minimum or a
maximum to which such rows contribute nothing. P is the number of consecutive positions in one call.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._request import CHUNK_SIZE, PADDING, VECTOR_SIZE
from ._sampler_state import (
    BIAS_INDEX_SHIFT,
    COUNT_SHIFT,
    IN_PROMPT,
    IS_BANNED,
    IS_STOP_TOKEN,
    MAX_BAD_WORD_COUNT,
    MAX_BAD_WORD_LENGTH,
    MAX_COUNT,
    MAX_STOP_COUNT,
    FloatColumns,
    IntegerColumns,
    SamplerState,
    TokenHistory,
)


def read_floats(state: SamplerState, slots: Tensor) -> Any:
    """`FloatColumns` of tensors shaped like `slots`."""
    return FloatColumns._make(state.floats[slots].unbind(-1))


def read_integers(state: SamplerState, slots: Tensor) -> Any:
    """`IntegerColumns` of tensors shaped like `slots`."""
    return IntegerColumns._make(state.integers[slots].unbind(-1))


def find_live_rows(state: SamplerState, slots: Tensor) -> tuple[Tensor, Tensor]:
    """The caller's slots clamped into range, and whether each is in range, active and not repeated."""
    slot_count = len(state.integers)
    clamped = slots.clamp(0, slot_count - 1)
    in_range = clamped == slots
    use_counts = slots.new_zeros(slot_count).scatter_add_(0, clamped, in_range.long())
    return clamped, in_range & (use_counts[clamped] == 1) & (read_integers(state, clamped).is_active != 0)


def apply_penalties(logits: Tensor, entries: Tensor, repetition: Any, presence: Any, frequency: Any) -> Tensor:
    """Elementwise, with the arithmetic of `sample`."""
    # Arithmetic selects between the cases, since `torch.where` is several times slower on the CPU.
    counts = _get_counts(entries).to(logits.dtype)
    is_generated = counts.clamp(max=1)
    is_seen = is_generated.maximum((entries & IN_PROMPT).to(logits.dtype))
    factor = is_seen * repetition + (1 - is_seen)
    scaled = logits.clamp(min=0).div_(factor).add_(logits.clamp(max=0).mul_(factor))
    penalized = scaled.sub_((counts * frequency + presence).mul_(is_generated))
    return logits.where(logits.abs() == math.inf, penalized)


def apply_entries(
    state: SamplerState, slots: Tensor, logits: Tensor, entries: Tensor, may_have_bias: bool = True
) -> Tensor:
    """The bias, penalties and bans of each token's entry. `slots` and `entries` broadcast against `logits`."""
    if may_have_bias:
        bias_indices = (entries & (2**COUNT_SHIFT - 1)) >> BIAS_INDEX_SHIFT
        bias = state.bias_values.take(slots * state.bias_values.shape[1] + bias_indices)
        logits = logits.where(logits == -math.inf, logits + bias)
    floats: Any = FloatColumns._make(state.floats.T.contiguous())
    strengths = (column.take(slots) for column in (floats.repetition, floats.presence, floats.frequency))
    penalized = apply_penalties(logits, entries, *strengths)
    return penalized.masked_fill_((entries & IS_BANNED).bool(), -math.inf)


def combine_masks(
    state: SamplerState, slots: Tensor, bitmask: Tensor | None, position_count: int, vocab_size: int
) -> Tensor:
    """The mask `[B, P, words]` of `bitmask [B, P, words]`, `allowed_token_ids` and `min_tokens` together."""
    integers = read_integers(state, slots.view(-1, 1, 1))
    word_count = -(-vocab_size // 32)
    mask = state.allowed_masks[slots, None, :word_count].masked_fill_(integers.has_allowed_mask == 0, -1)
    if vocab_size % 32:
        mask[..., -1].bitwise_and_(2 ** (vocab_size % 32) - 1)
    if bitmask is not None:
        mask = mask & pad(bitmask, (0, word_count - bitmask.shape[-1]))

    stop_ids = state.stop_ids[slots].unsqueeze(1)
    is_used = torch.arange(MAX_STOP_COUNT, device=slots.device) < integers.stop_count
    stop_mask = mask.new_zeros(len(slots), 1, word_count)
    stop_mask.scatter_add_(2, (stop_ids // 32).long(), is_used.int() << stop_ids % 32)
    without_stops = mask & ~stop_mask
    positions = integers.position + torch.arange(position_count, device=slots.device).unsqueeze(1)
    return without_stops.where((positions < integers.min_tokens) & without_stops.any(2, keepdim=True), mask)


def match_bad_words(state: SamplerState, slots: Tensor, contexts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Match each word's prefix against the end of `contexts [B, P, MAX_BAD_WORD_LENGTH]`.

    Returns each word's last token and whether the word is in use, both `[B, words]`, and the matches `[B, P, words]`.
    """
    words = state.bad_words[slots]
    word_counts = read_integers(state, slots.unsqueeze(1)).bad_word_count
    is_used = torch.arange(MAX_BAD_WORD_COUNT, device=slots.device) < word_counts
    prefixes = words[:, None, :, :-1]
    matches = ((prefixes == contexts[:, :, None, 1:]) | (prefixes == PADDING)).all(3)
    return words[..., -1].long(), is_used, matches & is_used.unsqueeze(1)


def list_contexts(state: SamplerState, slots: Tensor, tokens: Tensor) -> Tensor:
    """The recent tokens `[B, P + 1, MAX_BAD_WORD_LENGTH]` before each of `tokens [B, P]`, and after the last."""
    return torch.cat([state.recent_tokens[slots], tokens.int()], 1).unfold(1, MAX_BAD_WORD_LENGTH, 1)


def clear_bans(entries: Tensor, indices: Tensor, is_used: Tensor) -> None:
    """Clear IS_BANNED where `is_used`, at flat `indices` that may repeat."""
    cleared = entries.take(indices) & ~(is_used.int() * IS_BANNED)
    entries.view(-1).scatter_reduce_(0, indices.flatten(), cleared.flatten(), "amin")


def find_final_tokens(state: SamplerState, slots: Tensor, tokens: Tensor) -> Tensor:
    """Whether each of `tokens [B, P]` would finish its request, after those before it."""
    slots = slots.unsqueeze(1)
    integers, entries = read_integers(state, slots), state.history.entries[slots, tokens.clamp(min=0)]
    lengths = integers.position + torch.arange(1, tokens.shape[1] + 1, device=slots.device)
    counts = _get_counts(entries) + (tokens.unsqueeze(2) == tokens.unsqueeze(1)).tril().sum(2)
    is_final = (entries & IS_STOP_TOKEN).bool() | (lengths >= integers.max_tokens) | (counts >= MAX_COUNT)
    return is_final & (tokens != PADDING)


def append_tokens(history: TokenHistory, slots: Tensor, tokens: Tensor) -> None:
    """Count each of `tokens [B, P]` other than -1, flag its vector and list its chunk."""
    entries, chunk_flags, chunk_list, chunk_counts = history
    is_token, ids, rows = tokens != PADDING, tokens.clamp(min=0), slots.unsqueeze(1)
    _add_at(entries, rows * entries.shape[1] + ids, is_token.int() << COUNT_SHIFT)

    chunks, row_offsets = ids // CHUNK_SIZE, rows * chunk_flags.shape[1]
    flags, bits = chunk_flags.take(row_offsets + chunks), 1 << (ids % CHUNK_SIZE // VECTOR_SIZE)
    is_new, is_unflagged = is_token & (flags == 0), is_token & (flags & bits == 0)
    if tokens.shape[1] > 1:
        is_new &= _is_first_occurrence(chunks, is_token)
        is_unflagged &= _is_first_occurrence(ids // VECTOR_SIZE, is_token)
    list_indices = row_offsets + (chunk_counts[rows] + is_new.cumsum(1) - 1).clamp(min=0)
    _add_at(chunk_list, list_indices, (chunks - chunk_list.take(list_indices)) * is_new)
    _add_at(chunk_flags, row_offsets + chunks, bits * is_unflagged)
    _add_at(chunk_counts, slots, is_new.sum(1))


def record_tokens(
    state: SamplerState, slots: Tensor, tokens: Tensor, is_live: Tensor, may_have_bad_words: bool = True
) -> tuple[Tensor, Tensor]:
    """Advance the live rows by `tokens [B, P]`, which are padded with -1. A row with no token is invalid.

    Returns the recorded tokens, which end with the first that finishes the request, and `finished [B]`.
    """
    integers = read_integers(state, slots)
    is_final = find_final_tokens(state, slots, tokens)
    tokens = tokens.masked_fill((is_final.cumsum(1) > is_final) | ~is_live.unsqueeze(1), PADDING)
    token_counts = (tokens != PADDING).sum(1)
    finished = is_final.any(1) | (token_counts == 0)

    append_tokens(state.history, slots, tokens.masked_fill(integers.has_penalties.unsqueeze(1) == 0, PADDING))
    if may_have_bad_words:
        _update_bad_words(state, slots, tokens, token_counts * (integers.bad_word_count > 0))
    columns, row_offsets = IntegerColumns._fields, slots * state.integers.shape[1]
    _add_at(state.integers, row_offsets + columns.index("position"), token_counts)
    _add_at(state.integers, row_offsets + columns.index("is_active"), -(finished & is_live).long())
    return tokens, finished


def _update_bad_words(state: SamplerState, slots: Tensor, tokens: Tensor, token_counts: Tensor) -> None:
    contexts = list_contexts(state, slots, tokens)
    context = contexts[torch.arange(len(slots), device=slots.device), token_counts]
    state.recent_tokens.index_add_(0, slots, context - contexts[:, 0])

    last_tokens, is_used, matches = match_bad_words(state, slots, context.unsqueeze(1))
    entries, is_changed = state.history.entries, (token_counts > 0).unsqueeze(1)
    indices = slots.unsqueeze(1) * entries.shape[1] + last_tokens
    clear_bans(entries, indices, is_used & is_changed)
    banned = entries.take(indices) | (matches[:, 0] & is_changed).int() * IS_BANNED
    entries.view(-1).scatter_reduce_(0, indices.flatten(), banned.flatten(), "amax")


def _is_first_occurrence(values: Tensor, is_used: Tensor) -> Tensor:
    """Whether each of `values [B, P]` differs from the used values before it in its row."""
    return ~((values.unsqueeze(2) == values.unsqueeze(1)) & is_used.unsqueeze(1)).tril(-1).any(2)


def _get_counts(entries: Tensor) -> Tensor:
    return (entries >> COUNT_SHIFT) & MAX_COUNT


def _add_at(table: Tensor, flat_indices: Tensor, values: Tensor) -> None:
    table.view(-1).scatter_add_(0, flat_indices.flatten(), values.flatten().to(table.dtype))
