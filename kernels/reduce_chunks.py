"""The one pass over the logits. It writes the chunk statistics: each chunk's maximum, and optionally its sum."""

import triton
import triton.language as tl

from .common.arguments import Adjustments, Batch, History, Setting, has_history
from .common.history import apply_entries, load_mask_words, locate_history
from .common.keys import CHUNK_SIZE, get_vector_bit
from .common.loads import (
    MAX_INLINE_BIAS_COUNT,
    find_override,
    load_logits,
    load_override_index,
    load_raw_logits,
    load_vectors,
    store_overrides,
)
from .common.portable import reduce_max, to_mask, wait_for_inputs
from .common.probs import LOG2_E, Softmax, compute_prob, compute_scale
from .common.rows import (
    VECTOR_SIZE,
    Row,
    attach_adjustments,
    get_streaming_row_index,
    get_vector_width,
    load_setting,
    locate_row,
)
from .common.small_topk import MAX_SMALL_K

# The statistics to write. Each includes those before it.
MAXIMA, SUMS, RAW_SUMS = map(tl.constexpr, range(3))

HISTORY_BLOCK_SIZE = tl.constexpr(16)  # chunks


@triton.jit
def reduce_chunks_kernel(
    batch: Batch,
    adjustments: Adjustments,
    temperature: Setting,
    top_k: Setting,
    reverse: tl.tensor,
    STATS: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for each row and CHUNK_COUNT chunks. With a history, its listed chunks are shared out separately."""
    HAS_HISTORY: tl.constexpr = has_history(adjustments)
    index, block_index = (
        tl.minimum(get_streaming_row_index(), batch.layout.row_count.to(tl.int32) - 1),
        tl.program_id(0),
    )
    row = locate_row(batch, None if HAS_HISTORY else adjustments, index, ALIGNED, reverse)
    chunks = block_index * CHUNK_COUNT + tl.arange(0, CHUNK_COUNT)
    WIDTH: tl.constexpr = get_vector_width(batch.logits_ptr.dtype.element_ty, ALIGNED)
    start_ids = make_start_ids(block_index, CHUNK_COUNT, WIDTH, ALIGNED)
    wait_for_inputs()
    if HAS_HISTORY:  # this reads the row's slot
        row = attach_adjustments(row, adjustments, IS_REDUCED=False)
    scale = load_sum_scale(row, temperature, top_k) if STATS >= SUMS else None
    is_stored = chunks < row.chunk_count
    if HAS_HISTORY:
        flags_ptr = adjustments.history.chunk_flags_ptr + row.slot * row.chunk_count
        is_stored &= tl.load(flags_ptr + chunks, mask=is_stored, other=0) == 0
        listed_count = tl.load(adjustments.history.chunk_counts_ptr + row.slot)
    inline_count = count_inline_bias(row, block_index, CHUNK_COUNT * CHUNK_SIZE)
    raw = None
    if STATS == RAW_SUMS:
        raw = load_raw_logits(row, start_ids, WIDTH, "evict_first")
        by_chunk, in_row = group_by_chunk(raw, ALIGNED), chunks < row.chunk_count
        store_stats(row.workspace.raw_maxima, row.workspace.raw_sums, by_chunk, 2 * LOG2_E, chunks, in_row)
    values = load_logits(row, start_ids, WIDTH, "evict_first", inline_count, raw)[1]
    store_stats(row.workspace.maxima, row.workspace.sums, group_by_chunk(values, ALIGNED), scale, chunks, is_stored)
    if HAS_HISTORY:
        if row.adjustments.allowed.width >= 0:
            indices = block_index * (2 * CHUNK_COUNT) + tl.arange(0, 2 * CHUNK_COUNT)
            words = load_mask_words(row.adjustments.bitmask, indices) & load_mask_words(
                row.adjustments.allowed, indices
            )
            tl.store(row.workspace.combined_mask + indices, words, mask=indices < 2 * row.chunk_count)
        is_cleared = listed_count > 0
        if len(adjustments.dense) > 0:
            is_cleared &= adjustments.dense.has_id_lists == 0
        tl.store(row.workspace.override_index + chunks, 0, mask=is_stored & to_mask(is_cleared, chunks))
        # A folded grid repeats its last row, whose overrides must not get the entries twice.
        if (block_index * HISTORY_BLOCK_SIZE < listed_count) & (index == get_streaming_row_index()):
            reduce_listed_chunks(row, adjustments.history, listed_count, scale)


@triton.jit
def load_sum_scale(row: Row, temperature: Setting, top_k: Setting) -> tl.tensor:
    """The scale of the row's probs, or -1 if it needs no sums, because it is greedy or has a small top-k."""
    row_temperature, k = load_setting(temperature, row), load_setting(top_k, row)
    is_small_k = (k > 0) & (k <= MAX_SMALL_K) & (k < row.vocab_size)
    return tl.where((row_temperature == 0) | is_small_k, -1.0, compute_scale(row_temperature))


@triton.jit
def reduce_listed_chunks(row: Row, history: History, count: tl.tensor, scale: tl.tensor) -> None:
    """Apply the history's entries, and store the results as overrides, so that no later kernel applies them again."""
    bitmask, allowed, end = row.adjustments.bitmask, row.adjustments.allowed, row.chunk_count * CHUNK_SIZE
    row_history = locate_history(history, row.slot, bitmask, allowed, row.vocab_size, row.chunk_count)
    slot_offset = row.slot * row.chunk_count
    vectors = tl.arange(0, HISTORY_BLOCK_SIZE * CHUNK_SIZE // VECTOR_SIZE)
    start = tl.program_id(0) * HISTORY_BLOCK_SIZE
    while start < count:
        indices = start + (vectors >> 3)
        chunks = tl.load(history.chunk_list_ptr + slot_offset + indices, mask=indices < count, other=row.chunk_count)
        flags = tl.load(history.chunk_flags_ptr + slot_offset + chunks, mask=indices < count, other=0).to(tl.int32)
        start_ids = chunks * CHUNK_SIZE + (vectors & 7) * VECTOR_SIZE
        entry_ids = tl.where((flags & get_vector_bit(start_ids)) != 0, start_ids, end)
        entries = load_vectors(row_history.entries_ptr, entry_ids, end, 0.0, VECTOR_SIZE, 4).to(tl.int32, bitcast=True)
        values = apply_entries(row_history, load_logits(row, start_ids, VECTOR_SIZE)[1], entries)
        if len(row.adjustments.dense) > 0:  # these overrides replace those of a sparse bias
            flags |= load_override_index(row, start_ids) & 0xFF
            tl.debug_barrier()
        index_entries = ((chunks - row.chunk_count) << 11) | flags  # at least -2**31, for V = 2**26
        tl.store(row.workspace.override_index + chunks, index_entries, mask=(indices < count) & (vectors % 8 == 0))
        store_overrides(row, find_override(index_entries, start_ids), values)
        chunks = tl.max(tl.reshape(chunks, [HISTORY_BLOCK_SIZE, CHUNK_SIZE // VECTOR_SIZE]), 1)
        values = tl.reshape(values, [HISTORY_BLOCK_SIZE, CHUNK_SIZE])
        store_stats(row.workspace.maxima, row.workspace.sums, values, scale, chunks, chunks < row.chunk_count)
        start += tl.num_programs(0) * HISTORY_BLOCK_SIZE


@triton.jit
def store_stats(
    maxima_ptr: tl.tensor, sums_ptr: tl.tensor, values: tl.tensor, scale: tl.tensor, chunks: tl.tensor, mask: tl.tensor
) -> None:
    maxima = reduce_max(values, 1)
    tl.store(maxima_ptr + chunks, maxima, mask=mask)
    if scale is not None:
        if scale >= 0:
            tl.store(sums_ptr + chunks, tl.sum(compute_prob(Softmax(maxima[:, None], scale), values), 1), mask=mask)


@triton.jit
def count_inline_bias(row: Row, block_index: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """The entries of the inline bias up to the last one in this block. Most blocks have none."""
    count = tl.zeros([], tl.int32)
    if len(row.adjustments.inline_bias) > 0:
        table, indices = row.adjustments.inline_bias[0], tl.arange(0, MAX_INLINE_BIAS_COUNT)
        ids = tl.load(table.pointer + indices, mask=indices < table.width, other=-BLOCK_SIZE).to(tl.int32)
        count = tl.max(tl.where(ids // BLOCK_SIZE == block_index, indices + 1, 0), 0)
    return count


@triton.jit
def make_start_ids(
    block_index: tl.tensor, CHUNK_COUNT: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """The first id of each vector. If ALIGNED, the first halves of all chunks come before the second halves.

    A thread then has a vector of each half, which saves shuffles. Scalar loads would touch too many cache lines.
    """
    HALF: tl.constexpr = CHUNK_SIZE // 2 // WIDTH
    vectors = tl.arange(0, CHUNK_COUNT * 2 * HALF)
    if ALIGNED:
        vectors = vectors // HALF % CHUNK_COUNT * (2 * HALF) + vectors // (CHUNK_COUNT * HALF) * HALF + vectors % HALF
    return (block_index * (CHUNK_COUNT * 2 * HALF) + vectors) * WIDTH


@triton.jit
def group_by_chunk(values: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The values at `make_start_ids`, as `[chunks, CHUNK_SIZE]`."""
    CHUNK_COUNT: tl.constexpr = values.numel // CHUNK_SIZE
    if ALIGNED:
        values = tl.permute(tl.reshape(values, [2, CHUNK_COUNT, CHUNK_SIZE // 2]), 1, 0, 2)
    return tl.reshape(values, [CHUNK_COUNT, CHUNK_SIZE])
