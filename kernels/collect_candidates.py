"""Lists a superset of a long row's top k with the whole GPU, for a k that is too large to rank pairwise.

`find_pivot_kernel` takes a pivot from a sample, and `collect_candidates_kernel` lists the tokens at or above it.
"""

import triton
import triton.language as tl

from .common.arguments import Batch
from .common.candidates import COLLECT_BLOCK_SIZE, count_segments
from .common.keys import MAX_PACKED_KEY, MIN_KEY, MIN_PACKED_KEY, get_threshold, pack_key
from .common.lists import THREAD_COUNT, append_indices, count_flags, group_by_thread, store_flag_indices
from .common.loads import load_raw_logits
from .common.portable import find_min, wait_for_inputs
from .common.registers import flag_prefix, get_key_range
from .common.rows import (
    COUNTER_WORD,
    PIVOT_WORD,
    RETRY_COUNT_WORD,
    VECTOR_SIZE,
    Row,
    get_streaming_row_index,
    locate_header,
    locate_row,
)
from .common.selection import make_sample_indices

SAMPLE_SIZE = tl.constexpr(4096)
RETRY_SAMPLE_SIZE = tl.constexpr(1024)  # a retry has fewer free registers
RUN_LENGTH = tl.constexpr(4)  # consecutive tokens in the sample, which share a memory sector
SAMPLED_ATTEMPTS = tl.constexpr(6)  # later attempts bisect the packed keys, which bounds their number


@triton.jit
def find_pivot_kernel(batch: Batch, reverse: tl.tensor, pivot_rank: tl.tensor) -> None:
    """A program for each row."""
    row = locate_row(batch, None, tl.program_id(0), reverse=reverse)
    wait_for_inputs()
    tl.store(locate_header(row, PIVOT_WORD, tl.int64), find_pivot(row, pivot_rank, 0, SAMPLE_SIZE))
    tl.store(locate_header(row, COUNTER_WORD, tl.int64), 0)
    tl.store(locate_header(row, RETRY_COUNT_WORD, tl.int32), 0)


@triton.jit
def collect_candidates_kernel(
    batch: Batch, reverse: tl.tensor, pivot_rank: tl.tensor, k: tl.tensor, ALIGNED: tl.constexpr
) -> None:
    """A program for each row and block. Each appends one segment, and stores its offset and length in `chunk_list`."""
    row, segment = locate_row(batch, None, get_streaming_row_index(), ALIGNED, reverse), tl.program_id(0)
    wait_for_inputs()
    if row.index >= batch.layout.row_count:
        return
    pivot = tl.load(locate_header(row, PIVOT_WORD, tl.int64))
    words = flag_block(row, segment * COLLECT_BLOCK_SIZE, pivot)
    offsets, length, max_count = count_flags(words)
    # The counter has the candidates in its low half, and the programs that have arrived in its high half.
    counter = tl.atomic_add(locate_header(row, COUNTER_WORD, tl.int64), length.to(tl.int64) + 2**32, sem="relaxed")
    start = counter.to(tl.int32)
    tl.store(row.workspace.chunk_list + 2 * segment, start)
    tl.store(row.workspace.chunk_list + 2 * segment + 1, length)
    max_count = tl.where(start + length <= row.workspace.capacity, max_count, 0)
    store_flag_indices(row.workspace.token_list + (start + offsets), words, max_count, segment * COLLECT_BLOCK_SIZE, 32)
    if (counter >> 32) + 1 == count_segments(row):
        retry_collection(row, pivot, pivot_rank, k, start + length)


@triton.jit
def retry_collection(row: Row, pivot: tl.tensor, pivot_rank: tl.tensor, k: tl.tensor, count: tl.tensor) -> None:
    """While the pivot keeps too few tokens or too many, the last program to arrive lists the row again by itself.

    It writes a second list, since the other programs may still be writing the first.
    """
    capacity = row.workspace.capacity
    low, high = tl.full([], MIN_PACKED_KEY, tl.int64), tl.full([], MAX_PACKED_KEY, tl.int64)
    attempt = 0
    while (count < k) | (count > capacity):
        low, high = tl.where(count < k, low, pivot), tl.where(count < k, pivot, high)
        attempt += 1
        pivot = find_pivot(row, pivot_rank, attempt, RETRY_SAMPLE_SIZE)
        pivot = tl.where((attempt < SAMPLED_ATTEMPTS) & (pivot > low) & (pivot < high), pivot, (low >> 1) + (high >> 1))
        tl.debug_barrier()
        count = 0
        start = 0
        while start < row.vocab_size:
            words = flag_block(row, start, pivot)
            count = append_indices(row.workspace.token_list + capacity, count, capacity, words, start, 32)
            start += COLLECT_BLOCK_SIZE
        tl.store(locate_header(row, RETRY_COUNT_WORD, tl.int32), count)


@triton.jit
def find_pivot(row: Row, pivot_rank: tl.tensor, attempt: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The packed key of token number `pivot_rank` in a sample of SAMPLE_SIZE, or its equivalent in one of SIZE."""
    stride = tl.cdiv(row.vocab_size, SIZE)
    if SIZE != SAMPLE_SIZE:
        pivot_rank = tl.cdiv(pivot_rank.to(tl.int32) * tl.cdiv(row.vocab_size, SAMPLE_SIZE), stride)
    start_ids = make_sample_indices(tl.arange(0, SIZE // RUN_LENGTH), stride, attempt) * RUN_LENGTH
    runs = load_raw_logits(row, start_ids, RUN_LENGTH)
    # THREAD_COUNT tokens reach the lowest thread maximum, which halves the rounds of the bisection.
    lower_bounds = tl.where(pivot_rank <= THREAD_COUNT, tl.max(tl.max(group_by_thread(runs), 2), 0), MIN_KEY)
    keys, target = tl.reshape(runs, [1, SIZE]), pivot_rank.to(tl.int32) + tl.zeros([1], tl.int32)
    is_top = flag_prefix(keys, None, target, get_key_range(row, keys, lower_bounds), RUN_LENGTH)
    ids = tl.reshape(start_ids[:, None] + tl.arange(0, RUN_LENGTH)[None, :], [1, SIZE])
    return find_min(tl.min(tl.where(is_top, pack_key(keys, ids), MAX_PACKED_KEY), 1))


@triton.jit
def flag_block(row: Row, start: tl.tensor, cutoff_key: tl.tensor, EXACT: tl.constexpr = False) -> tl.tensor:
    """For each thread, a word of flags on 32 consecutive tokens. Unless EXACT, the cutoff's vector keeps all ties."""
    VECTORS_PER_WORD: tl.constexpr = 32 // VECTOR_SIZE
    vectors = tl.arange(0, COLLECT_BLOCK_SIZE // VECTOR_SIZE)
    start_ids = start + vectors * VECTOR_SIZE
    keys = load_raw_logits(row, start_ids, VECTOR_SIZE)
    ids = start_ids[:, None] + (tl.arange(0, VECTOR_SIZE)[None, :] if EXACT else 0)
    is_kept = keys >= get_threshold(cutoff_key, ids, keys)
    flags = tl.sum(tl.where(is_kept, 1 << tl.arange(0, VECTOR_SIZE)[None, :], 0), 1)
    flags = tl.gather(flags, vectors % THREAD_COUNT * VECTORS_PER_WORD + vectors // THREAD_COUNT, 0)
    shifts = tl.arange(0, VECTORS_PER_WORD)[:, None] * VECTOR_SIZE
    return tl.sum(tl.reshape(flags, [VECTORS_PER_WORD, THREAD_COUNT]) << shifts, 0)
