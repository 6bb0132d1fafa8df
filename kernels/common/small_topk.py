"""The first few tokens of a row, ranked pairwise.

Split any tokens into CANDIDATE_COUNT sets. At least k tokens reach the k-th highest of the sets' maxima, and seldom
many more.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .chunk_stats import ThreadMaxima
from .keys import CHUNK_SIZE, MAX_PACKED_KEY, MIN_PACKED_KEY, float_to_key, pack_key, unpack_key
from .lists import (
    CHUNK_BLOCK_SIZE,
    CHUNKS_PER_BLOCK,
    THREAD_COUNT,
    UNLISTED,
    append_tokens,
    filter_list,
    get_block_chunk_count,
    group_by_thread,
    is_within_cutoff,
    list_chunks,
    load_listed_chunks,
    load_listed_keys,
    make_thread_indices,
    pack_flags,
)
from .portable import find_min
from .probs import Softmax, compute_kept_prob
from .rows import Row

CANDIDATE_COUNT = tl.constexpr(128)
MAX_SMALL_K = tl.constexpr(96)
MAX_SINGLE_CUTOFF_K = tl.constexpr(8)  # up to here, the cutoff from the chunk maxima is tight enough
COMPARISON_BLOCK_SIZE = tl.constexpr(32)  # tokens that are compared with all the others at once


class TopKCandidates(NamedTuple):
    """Tokens padded with MIN_PACKED_KEY, and the count and the sum of probs of those ahead of each."""

    packed_keys: Any
    ranks: Any
    sum_ahead: Any


@triton.jit
def list_top_tokens(
    row: Row, thread_maxima: ThreadMaxima, k: tl.tensor, floor_key: tl.tensor, HALF_BLOCK: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """List at most CANDIDATE_COUNT tokens, among them the first k above `floor_key`. Returns their cutoff and count.

    A k of 0 asks for all tokens above `floor_key`. They may overflow the list, or be UNLISTED if most chunks have one.
    """
    cutoff_key = floor_key
    if k > 0:
        last_ids = thread_maxima.chunks * CHUNK_SIZE + (CHUNK_SIZE - 1)
        packed_keys = reduce_thread_pairs(pack_key(thread_maxima.maxima, last_ids))
        is_top = flag_approximate_top_k(unpack_key(packed_keys), k)
        cutoff_key = tl.maximum(floor_key, find_min(tl.where(is_top, packed_keys, MAX_PACKED_KEY)))
    chunk_count = list_chunks(row, cutoff_key)
    count = 0
    if (k == 0) & (chunk_count > tl.maximum(tl.minimum(row.chunk_count, CHUNK_BLOCK_SIZE) * 3 // 4, CHUNKS_PER_BLOCK)):
        chunk_count, count = 0, tl.full([], UNLISTED, tl.int32)
    start = 0
    while start < chunk_count:
        chunks, block = load_listed_chunks(row, chunk_count, start, get_block_chunk_count(row.adjustments, HALF_BLOCK))
        if k > MAX_SINGLE_CUTOFF_K:  # likely tokens cluster in a few chunks, so the loaded logits tighten the cutoff
            keys = reduce_thread_pairs(float_to_key(tl.max(tl.max(group_by_thread(block), 2), 0)))
            kth_key = tl.min(tl.where(flag_approximate_top_k(keys, k), keys, 0x7FFFFFFF), 0)
            cutoff_key = tl.maximum(cutoff_key, kth_key.to(tl.int64) << 32)
        count = append_tokens(row, count, pack_flags(is_within_cutoff(cutoff_key, chunks, block)), start)
        tl.debug_barrier()
        while (k > 0) & (count > CANDIDATE_COUNT):  # ties, or more clustering
            cutoff_key = tl.maximum(cutoff_key, find_tighter_cutoff(row, count, k))
            count = filter_list(row, count, cutoff_key)
        start += block.numel // CHUNK_SIZE
    return cutoff_key, count


@triton.jit
def rank_list(row: Row, count: tl.tensor, cutoff_key: tl.tensor, softmax: Softmax) -> TopKCandidates:
    """The tokens that the cutoff keeps, of a list of at most CANDIDATE_COUNT."""
    packed_keys = load_listed_keys(row, count, tl.arange(0, CANDIDATE_COUNT))[1]
    packed_keys = tl.where(packed_keys >= cutoff_key, packed_keys, MIN_PACKED_KEY)
    probs = compute_kept_prob(softmax, cutoff_key, packed_keys)
    ranks = tl.zeros([THREAD_COUNT // CANDIDATE_COUNT, CANDIDATE_COUNT], tl.float32)
    sums = tl.zeros([THREAD_COUNT // CANDIDATE_COUNT, CANDIDATE_COUNT], tl.float32)
    start = 0
    while start < count:
        others = start + tl.arange(0, COMPARISON_BLOCK_SIZE)
        is_ahead = tl.where(tl.gather(packed_keys, others, 0)[:, None] > packed_keys[None, :], 1.0, 0.0)
        ranks += sum_pairs_by_thread(is_ahead)
        sums += sum_pairs_by_thread(is_ahead * tl.gather(probs, others, 0)[:, None])
        start += COMPARISON_BLOCK_SIZE
    final_ranks = tl.where(packed_keys >= cutoff_key, tl.sum(ranks, 0).to(tl.int32), CANDIDATE_COUNT)
    return TopKCandidates(packed_keys, final_ranks, tl.sum(sums, 0))


@triton.jit
def rank_top_tokens(
    row: Row, thread_maxima: ThreadMaxima, n: tl.tensor, lowest: tl.tensor, HALF_BLOCK: tl.constexpr
) -> TopKCandidates:
    """At least the first n tokens, even if they have the `lowest` possible value. HALF_BLOCK suits a small n."""
    n = tl.maximum(n, 1)  # lets the compiler drop the code for 0
    cutoff_key, count = list_top_tokens(row, thread_maxima, n, pack_key(lowest, n - 1), HALF_BLOCK)
    return rank_list(row, count, cutoff_key, None)


@triton.jit
def reduce_thread_pairs(thread_values: tl.tensor) -> tl.tensor:
    return tl.max(tl.reshape(thread_values, [THREAD_COUNT // CANDIDATE_COUNT, CANDIDATE_COUNT]), 0)


@triton.jit
def is_among_top_k(values: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Flags on the k highest floats and their ties. Floats take two instructions for each pair, and int64 five."""
    others = tl.gather(values, tl.arange(0, CANDIDATE_COUNT), 0)  # under a broadcast, each thread would recompute them
    return tl.sum(tl.where(others[:, None] > values[None, :], 1.0, 0.0), 0) < k


@triton.jit
def flag_approximate_top_k(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Flags on k high keys. Any k give a valid cutoff, so an index replaces their low bits to make them distinct."""
    distinct = (((keys >> 2) + 0x21000000) | (CANDIDATE_COUNT - 1)) - tl.arange(0, CANDIDATE_COUNT)
    return is_among_top_k(distinct.to(tl.float32, bitcast=True), k)


@triton.jit
def find_tighter_cutoff(row: Row, count: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A cutoff that keeps at least k tokens of a list longer than CANDIDATE_COUNT, and drops at least one."""
    list_start = load_listed_keys(row, count, make_thread_indices(2 * THREAD_COUNT))[1]
    packed_keys = reduce_thread_pairs(tl.max(list_start, 0))
    # Distances from the minimum are exact where they are small, so they order the ties at the end of the list.
    distances = (packed_keys - tl.min(packed_keys, 0)).to(tl.uint64, bitcast=True).to(tl.float32)
    return find_min(tl.where(is_among_top_k(distances, k), packed_keys, MAX_PACKED_KEY))


@triton.jit
def sum_pairs_by_thread(pairs: tl.tensor) -> tl.tensor:
    """Sum `[others, CANDIDATE_COUNT]` over axis 0 as far as that stays in each thread."""
    return tl.sum(tl.reshape(pairs, [pairs.numel // THREAD_COUNT, THREAD_COUNT // CANDIDATE_COUNT, CANDIDATE_COUNT]), 0)
