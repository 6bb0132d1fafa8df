"""Finds the token at which a running count (top-k) or a running sum of probs (top-p) reaches a target, without sorting.

This is Floyd and Rivest's selection (1975). A sample gives two pivots that probably enclose the result. One pass
measures the tokens ahead of them, and lists those between. A list that fits in a sample is searched exactly.
"""

import triton
import triton.language as tl

from .keys import CHUNK_SIZE, MAX_PACKED_KEY, MIN_PACKED_KEY, round_cutoff_to_chunk
from .lists import (
    THREAD_COUNT,
    UNLISTED,
    append_tokens,
    get_block_chunk_count,
    is_within_cutoff,
    list_chunks,
    load_listed_chunks,
    load_listed_ids,
    load_listed_keys,
    load_packed_keys,
    make_thread_indices,
    pack_flags,
    rewrite_list,
    sum_by_thread,
)
from .pivots import SearchTarget, find_pivots
from .portable import find_min, sum_to_scalar, sum_to_scalars
from .probs import Softmax, compute_kept_prob, compute_prob
from .rows import Row, RowAdjustments

SAMPLED_ROUNDS = tl.constexpr(8)  # later rounds bisect the bracket, which bounds their number


@triton.constexpr_function
def get_sample_size(adjustments: RowAdjustments) -> int:
    """Adjustments need the registers of half a sample."""
    return 1024 if len(adjustments[0]) > 0 else 2048


@triton.jit
def select_cutoff(
    row: Row,
    softmax: Softmax,
    target: tl.tensor,
    by_probability: tl.tensor,
    floor_key: tl.tensor,
    sum_exp: tl.tensor,
    listed_count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first token above `floor_key` at which the float64 `target` is reached, or else the last one.

    `sum_exp` is the sum of probs above `floor_key`. `listed_count` is the length of the token list if it has all those
    tokens, or UNLISTED. Returns the token's packed key, and the same two values for it as a cutoff.
    """
    SAMPLE_SIZE: tl.constexpr = get_sample_size(row.adjustments)
    # The result is in the bracket from `low` up to, but not including, `high`. The token list holds the bracket.
    low = round_cutoff_to_chunk(floor_key)
    high = tl.full([], MAX_PACKED_KEY, tl.int64)
    count_ahead = 0
    sum_ahead = 0.0
    cutoff_key = tl.full([], MIN_PACKED_KEY, tl.int64)
    round_count = 0
    while cutoff_key == MIN_PACKED_KEY:
        size = tl.where(listed_count == UNLISTED, row.vocab_size, listed_count)
        stride = (tl.maximum(size, 1) + (SAMPLE_SIZE - 1)) // SAMPLE_SIZE
        packed_keys = load_pivot_sample(row, listed_count, stride, round_count, low, high)
        remaining = compute_remaining(target, by_probability, count_ahead, sum_ahead).to(tl.float32)
        behind = tl.maximum(sum_exp - target.to(tl.float32), 0.0)
        is_exact = stride <= 1
        # A top-k that fits in a sample stays listed whole, for top-p to use.
        needs_upper = (is_exact == 0) & (by_probability | (target > SAMPLE_SIZE * 3 // 4))
        # A pass over a list is cheap, so any pivot that keeps no more than a sample is close enough.
        is_strict = is_exact | needs_upper | (listed_count == UNLISTED)
        max_amount = tl.where(is_strict, 0.0, tl.cast(0.9 * SAMPLE_SIZE, tl.float32) / stride)
        search = SearchTarget(by_probability, remaining / stride, behind / stride, max_amount, is_exact)
        lower, upper = find_pivots(row, softmax, packed_keys, search, needs_upper)
        if is_exact:
            packed_keys = tl.where(packed_keys >= lower, packed_keys, MIN_PACKED_KEY)
            cutoff_key = find_min(tl.min(tl.where(packed_keys >= low, packed_keys, MAX_PACKED_KEY), 0))
            sum_exp = sum_ahead + sum_to_scalar(tl.sum(compute_kept_prob(softmax, low, packed_keys), 0))
            if cutoff_key == MAX_PACKED_KEY:  # the bracket is empty, so the result is the last token ahead of it
                target = tl.cast(count_ahead, tl.float64)
                by_probability = tl.full([], 0, tl.int1)
                low = high
                high = tl.full([], MAX_PACKED_KEY, tl.int64)
                count_ahead = 0
                sum_ahead = 0.0
                listed_count = tl.full([], UNLISTED, tl.int32)
                cutoff_key = tl.full([], MIN_PACKED_KEY, tl.int64)
        else:
            is_sampled, midpoint = round_count < SAMPLED_ROUNDS, round_cutoff_to_chunk((low >> 1) + (high >> 1))
            lower = tl.where(is_sampled, tl.maximum(round_cutoff_to_chunk(lower), low), midpoint)
            upper = tl.where(is_sampled, tl.minimum(round_cutoff_to_chunk(upper) + CHUNK_SIZE, high), high)
            if listed_count == UNLISTED:
                above, between, sum_above, sum_through = partition_row(row, softmax, lower, upper)
            else:
                above, between, sum_above, sum_through = partition_list(row, softmax, lower, upper, listed_count)
                above += count_ahead
                sum_above += sum_ahead
                sum_through += sum_ahead
            listed_count = tl.full([], UNLISTED, tl.int32)
            if (upper < high) & (compute_remaining(target, by_probability, above, sum_above) <= 0):
                low = upper
                sum_exp = sum_above
            elif (lower > low) & (compute_remaining(target, by_probability, above + between, sum_through) > 0):
                high = lower
                count_ahead = above + between
                sum_ahead = sum_through
            else:
                low = lower
                high = upper
                count_ahead = above
                sum_ahead = sum_above
                sum_exp = sum_through
                listed_count = tl.where(between <= row.workspace.capacity, between, UNLISTED)
        round_count += 1
    return cutoff_key, sum_exp, tl.where(high == MAX_PACKED_KEY, listed_count, UNLISTED)


@triton.jit
def compute_remaining(target: tl.tensor, by_probability: tl.tensor, count: tl.tensor, sum_exp: tl.tensor) -> tl.tensor:
    return target - tl.where(by_probability, sum_exp.to(tl.float64), count.to(tl.float64))


@triton.jit
def make_sample_indices(indices: tl.tensor, stride: tl.tensor, round_count: tl.tensor) -> tl.tensor:
    """One index in each interval of `stride`. Fibonacci hashing keeps a periodic row from biasing the sample."""
    jitter = (((indices + round_count) * -0x61C88647) >> 18) & 0x3FFF
    return indices * stride + ((jitter * stride) >> 14)


@triton.jit
def load_pivot_sample(
    row: Row, listed_count: tl.tensor, stride: tl.tensor, round_count: tl.tensor, low: tl.tensor, high: tl.tensor
) -> tl.tensor:
    """From the token list, or else from the row. Tokens outside the bracket become MIN_PACKED_KEY."""
    SAMPLE_SIZE: tl.constexpr = get_sample_size(row.adjustments)
    ids = make_sample_indices(tl.arange(0, SAMPLE_SIZE), stride, round_count)
    if listed_count != UNLISTED:
        ids = load_listed_ids(row, listed_count, ids)[1]
    packed_keys = load_packed_keys(row, ids)
    packed_keys = tl.where((packed_keys >= low) & (packed_keys < high), packed_keys, MIN_PACKED_KEY)
    return tl.reshape(packed_keys, [SAMPLE_SIZE // THREAD_COUNT, THREAD_COUNT])


@triton.jit
def partition_row(row: Row, softmax: Softmax, lower: tl.tensor, upper: tl.tensor) -> tuple:
    """List the tokens between two cutoffs. Returns the counts above and between, and the sum of probs above each."""
    chunk_count = list_chunks(row, lower)
    above = tl.zeros([THREAD_COUNT], tl.int32)
    sum_above = tl.zeros([THREAD_COUNT], tl.float64)
    sum_through = tl.zeros([THREAD_COUNT], tl.float64)
    between = 0
    start = 0
    while start < chunk_count:
        chunks, block = load_listed_chunks(row, chunk_count, start, get_block_chunk_count(row.adjustments))
        is_above = tl.where(is_within_cutoff(upper, chunks, block), 1.0, 0.0)
        is_through = tl.where(is_within_cutoff(lower, chunks, block), 1.0, 0.0)
        if softmax is not None:
            probs = compute_prob(softmax, block)
            sum_above += sum_by_thread(is_above * probs).to(tl.float64)
            sum_through += sum_by_thread(is_through * probs).to(tl.float64)
        above += sum_by_thread(is_above).to(tl.int32)
        between = append_tokens(row, between, pack_flags(is_through - is_above), start)
        start += block.numel // CHUNK_SIZE
    tl.debug_barrier()
    total_above, total_through = sum_to_scalars(sum_above, sum_through)
    return tl.sum(above, 0), between, total_above, total_through


@triton.jit
def partition_list(row: Row, softmax: Softmax, lower: tl.tensor, upper: tl.tensor, count: tl.tensor) -> tuple:
    """`partition_row` over the token list."""
    SAMPLE_SIZE: tl.constexpr = get_sample_size(row.adjustments)
    above = tl.zeros([THREAD_COUNT], tl.int32)
    sum_above = tl.zeros([THREAD_COUNT], tl.float64)
    sum_through = tl.zeros([THREAD_COUNT], tl.float64)
    between = 0
    start = 0
    while start < count:
        list_offsets, packed_keys = load_listed_keys(row, count, start + make_thread_indices(SAMPLE_SIZE))
        probs = compute_kept_prob(softmax, lower, packed_keys)
        above += tl.sum((packed_keys >= upper).to(tl.int32), 0)
        sum_above += tl.sum(tl.where(packed_keys >= upper, probs, 0.0), 0).to(tl.float64)
        sum_through += tl.sum(probs, 0).to(tl.float64)
        between = rewrite_list(row, between, list_offsets, (packed_keys >= lower) & (packed_keys < upper))
        start += SAMPLE_SIZE
    tl.debug_barrier()
    total_above, total_through = sum_to_scalars(sum_above, sum_through)
    return tl.sum(above, 0), between, total_above, total_through
