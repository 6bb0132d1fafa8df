"""Reads and advances the state that a `Sampler` or a decoding loop keeps. `_sampler_state.py` has the layout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import History, Table, load_setting_at
from .keys import CHUNK_SIZE, INF, get_vector_bit
from .portable import DEFAULT_POLICY, count_bits, load_scalar

IN_PROMPT = tl.constexpr(1)
IS_STOP_TOKEN = tl.constexpr(2)
IS_BANNED = tl.constexpr(4)
BIAS_INDEX_SHIFT = tl.constexpr(3)
BIAS_INDEX_MASK = tl.constexpr(2**11 - 1)
COUNT_SHIFT = tl.constexpr(14)
COUNT_UNIT = tl.constexpr(2**14)
MAX_COUNT = tl.constexpr(2**18 - 1)
MAX_BIAS_COUNT = tl.constexpr(1024)
MAX_STOP_COUNT = tl.constexpr(256)
MAX_BAD_WORD_COUNT = tl.constexpr(256)
MAX_BAD_WORD_LENGTH = tl.constexpr(16)

# The columns of `integers_ptr`. The host passes `top_k` and `seed` as settings.
IS_ACTIVE, POSITION, MIN_TOKENS, MAX_TOKENS = map(tl.constexpr, (0, 3, 4, 5))
HAS_PENALTIES, HAS_ALLOWED_MASK, STOP_COUNT, BAD_WORD_COUNT, HAS_BIAS, COLUMN_COUNT = map(tl.constexpr, range(6, 12))

BLOCK_SIZE = tl.constexpr(256)  # slots or mask words that are loaded at once


class PenaltyValues(NamedTuple):
    repetition: Any
    presence: Any
    frequency: Any
    reciprocal: Any  # of `repetition`, in float64


class RowHistory(NamedTuple):
    """What `apply_entries` needs of one slot."""

    entries_ptr: Any
    penalties: PenaltyValues
    bias_values_ptr: Any
    has_bias: Any
    banned_bits: Any


@triton.jit
def load_slot(history: History, index: tl.tensor) -> tl.tensor:
    """A padding row gets slot 0, which changes while it reads it. So it must not branch on the slot's contents."""
    slot_count = history.requests.slot_count
    slot = load_scalar(history.slots_ptr + index, slot_count > 0, 0)
    # As unsigned, a negative slot is out of range too. A slot of 32 bits makes each offset from it cheaper.
    slot = tl.where(slot.to(tl.uint64) < slot_count.to(tl.uint64), slot.to(tl.uint32), 0)
    return tl.where(slot_count > 0, slot, index).to(tl.int64)


@triton.jit
def load_column(history: History, slot: tl.tensor, COLUMN: tl.constexpr, other: tl.constexpr = 0) -> tl.tensor:
    pointer = history.requests.integers_ptr + slot * COLUMN_COUNT + COLUMN
    return load_scalar(pointer, history.requests.slot_count > 0, other)


@triton.jit
def is_slot_usable(history: History, slot: tl.tensor, index: tl.tensor, row_count: tl.tensor) -> tl.tensor:
    """Whether the row names an active request, and no other row names it."""
    is_usable = load_column(history, slot, IS_ACTIVE, 1) != 0
    if history.requests.slot_count > 0:
        matches = tl.zeros([BLOCK_SIZE], tl.int32)
        start = 0
        while start < row_count:
            rows = start + tl.arange(0, BLOCK_SIZE)
            slots = tl.load(history.slots_ptr + rows, mask=rows < row_count, other=-1, cache_modifier=".cg")
            matches += tl.where(slots == slot, tl.where(rows == index, 1, 2), 0)
            start += BLOCK_SIZE
        is_usable &= tl.sum(matches, 0) == 1
    return is_usable


@triton.jit
def load_mask_words(mask: Table, indices: tl.tensor, CACHE: tl.constexpr = DEFAULT_POLICY) -> tl.tensor:
    """An absent mask allows every token, and a present one none past its width."""
    return tl.load(
        mask.pointer + indices, mask=indices < mask.width, other=tl.where(mask.width < 0, -1, 0), cache_modifier=CACHE
    )


@triton.jit
def locate_history(
    history: History,
    slot: tl.tensor,
    bitmask: Table,
    allowed: Table,
    vocab_size: tl.tensor,
    chunk_count: tl.tensor,
) -> RowHistory:
    inner = tl.zeros([], tl.int32)
    penalties = make_penalty_values(
        load_setting_at(history.penalties.repetition, slot, inner),
        load_setting_at(history.penalties.presence, slot, inner),
        load_setting_at(history.penalties.frequency, slot, inner),
    )
    has_bias = load_column(history, slot, HAS_BIAS) != 0
    banned_bits = tl.full([], IS_BANNED, tl.int32)
    if load_column(history, slot, POSITION) < load_column(history, slot, MIN_TOKENS):
        if has_non_stop_token(history, slot, bitmask, allowed, vocab_size):
            banned_bits |= IS_STOP_TOKEN
    return RowHistory(
        tl.multiple_of(history.entries_ptr.to(tl.pointer_type(tl.float32)) + slot * chunk_count * CHUNK_SIZE, 16),
        penalties,
        history.requests.bias_values_ptr + slot * (1 + MAX_BIAS_COUNT),
        has_bias,
        banned_bits,
    )


@triton.jit
def has_non_stop_token(
    history: History, slot: tl.tensor, bitmask: Table, allowed: Table, vocab_size: tl.tensor
) -> tl.tensor:
    """Whether the two masks allow a token other than the stop tokens."""
    indices = tl.arange(0, MAX_STOP_COUNT)
    is_listed = indices < load_column(history, slot, STOP_COUNT)
    stop_ids_ptr = history.requests.stop_ids_ptr + slot * MAX_STOP_COUNT
    stop_ids = tl.load(stop_ids_ptr + indices, mask=is_listed, other=0, cache_modifier=".cg")
    words = load_mask_words(bitmask, stop_ids >> 5, ".cg") & load_mask_words(allowed, stop_ids >> 5, ".cg")
    count = -tl.sum(tl.where(is_listed, (words >> (stop_ids & 31)) & 1, 0), 0)
    start = 0
    while (count <= 0) & (start * 32 < vocab_size):
        word_indices = start + tl.arange(0, BLOCK_SIZE)
        bit_counts = tl.minimum(tl.maximum(vocab_size - word_indices * 32, 0), 32)
        in_vocabulary = ((tl.full([], 1, tl.int64) << bit_counts.to(tl.int64)) - 1).to(tl.int32)
        both = load_mask_words(bitmask, word_indices, ".cg") & load_mask_words(allowed, word_indices, ".cg")
        count += tl.sum(count_bits(both & in_vocabulary), 0)
        start += BLOCK_SIZE
    return count > 0


@triton.jit
def add_bias(values: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """-inf on either side bans the token, whatever the other side is."""
    return tl.where(bias == -INF, -INF, tl.where(values == -INF, -INF, values + bias))


@triton.jit
def make_penalty_values(repetition: tl.tensor, presence: tl.tensor, frequency: tl.tensor) -> PenaltyValues:
    return PenaltyValues(repetition, presence, frequency, 1.0 / repetition.to(tl.float64))


@triton.jit
def apply_penalties(values: tl.tensor, counts: tl.tensor, in_prompt: tl.tensor, penalties: PenaltyValues) -> tl.tensor:
    # Rounded to float32, the float64 product equals the correctly rounded quotient, in a quarter of the instructions.
    quotients = (values.to(tl.float64) * penalties.reciprocal).to(tl.float32)
    repeated = tl.where(values > 0, quotients, values * penalties.repetition)
    penalized = repeated - tl.where(counts > 0, counts.to(tl.float32) * penalties.frequency + penalties.presence, 0.0)
    return tl.where(((counts > 0) | in_prompt) & (tl.abs(values) < INF), penalized, values)


@triton.jit
def apply_entries(history: RowHistory, values: tl.tensor, entries: tl.tensor) -> tl.tensor:
    """The bias, penalties and bans of each token's entry."""
    if history.has_bias:
        # A select for each column, since a 2-D gather would move the block through shared memory.
        bias_indices = (entries >> BIAS_INDEX_SHIFT) & BIAS_INDEX_MASK
        columns = tl.arange(0, values.shape[1])[None, :]
        column = 0
        while column < values.shape[1]:
            indices = tl.sum(tl.where(columns == column, bias_indices, 0), 1)
            bias = tl.load(history.bias_values_ptr + indices, mask=indices != 0, other=0.0)
            values = tl.where(columns == column, add_bias(values, bias[:, None]), values)
            column += 1
    counts = (entries >> COUNT_SHIFT) & MAX_COUNT
    values = apply_penalties(values, counts, (entries & IN_PROMPT) != 0, history.penalties)
    return tl.where((entries & history.banned_bits) != 0, -INF, values)


@triton.jit
def record_token(
    history: History, slot: tl.tensor, index: tl.tensor, chunk_count: tl.tensor, token: tl.tensor, is_usable: tl.tensor
) -> None:
    """Advance the slot by `token`, or end its request if that is -1. An unusable slot is left unchanged."""
    has_requests = history.requests.slot_count > 0
    is_finished = token < 0
    if token >= 0:
        chunk = token >> 6
        entries_ptr = history.entries_ptr + slot * chunk_count * CHUNK_SIZE
        entry = tl.load(entries_ptr + token)
        flags_ptr = history.chunk_flags_ptr + slot * chunk_count + chunk
        flags = tl.load(flags_ptr)
        listed_count = tl.load(history.chunk_counts_ptr + slot)
        has_penalties = load_column(history, slot, HAS_PENALTIES, 1) != 0
        position = load_column(history, slot, POSITION) + 1
        is_finished = ((entry & IS_STOP_TOKEN) != 0) | (position >= load_column(history, slot, MAX_TOKENS))
        is_finished |= has_penalties & (((entry >> COUNT_SHIFT) & MAX_COUNT) + 1 >= MAX_COUNT)
        bad_word_count = load_column(history, slot, BAD_WORD_COUNT)
        tl.debug_barrier()
        tl.store(entries_ptr + token, entry + COUNT_UNIT, mask=has_penalties)
        tl.store(flags_ptr, flags | get_vector_bit(token), mask=has_penalties)
        if has_penalties & (flags == 0):
            tl.store(history.chunk_list_ptr + slot * chunk_count + listed_count, chunk)
            tl.store(history.chunk_counts_ptr + slot, listed_count + 1)
        tl.store(history.requests.integers_ptr + slot * COLUMN_COUNT + POSITION, position, mask=has_requests)
        if bad_word_count > 0:
            update_bad_word_bans(history, slot, entries_ptr, token, bad_word_count)
    tl.debug_barrier()
    is_active_ptr = history.requests.integers_ptr + slot * COLUMN_COUNT + IS_ACTIVE
    tl.store(is_active_ptr, 0, mask=has_requests & is_usable & is_finished)
    tl.store(history.finished_ptr + index, is_finished, mask=has_requests)


@triton.jit
def update_bad_word_bans(
    history: History, slot: tl.tensor, entries_ptr: tl.tensor, token: tl.tensor, word_count: tl.tensor
) -> None:
    """Append `token` to the recent tokens, and ban the last token of each bad word whose prefix ends them."""
    LAST: tl.constexpr = MAX_BAD_WORD_LENGTH - 1
    recent_ptr = history.requests.recent_tokens_ptr + slot * MAX_BAD_WORD_LENGTH
    words = tl.arange(0, MAX_BAD_WORD_COUNT)
    words_ptr = history.requests.bad_words_ptr + (slot * MAX_BAD_WORD_COUNT + words) * MAX_BAD_WORD_LENGTH
    columns = tl.arange(0, MAX_BAD_WORD_LENGTH)
    recent = tl.load(recent_ptr + columns + 1, mask=columns < LAST, other=token)
    tl.debug_barrier()
    tl.store(recent_ptr + columns, recent)
    tl.debug_barrier()
    suffix = tl.load(recent_ptr + columns + 1, mask=columns < LAST, other=0)[None, :]
    in_prefix = (words < word_count)[:, None] & (columns < LAST)[None, :]
    prefixes = tl.load(words_ptr[:, None] + columns[None, :], mask=in_prefix, other=-1)
    matches = (words < word_count) & (tl.max(((prefixes >= 0) & (prefixes != suffix)).to(tl.int32), 1) == 0)
    last_tokens = tl.load(words_ptr + LAST, mask=words < word_count, other=0)
    tl.atomic_and(entries_ptr + last_tokens, -1 - IS_BANNED, mask=words < word_count, sem="relaxed")
    tl.debug_barrier()
    tl.atomic_or(entries_ptr + last_tokens, IS_BANNED, mask=matches, sem="relaxed")
