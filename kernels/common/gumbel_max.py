"""Gumbel-max sampling on a long row: the kept token with the highest score, `prob / noise`, is the sample.

The highest score is `sum_exp` over an Exp(1), so it usually exceeds a threshold of `sum_exp / 4`. Only the tokens that
could exceed it under their chunk's minimum noise are hashed. If none does, the threshold is lowered.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .chunk_stats import load_chunk_sums
from .kept_set import Distribution
from .keys import CHUNK_SIZE, INF, get_threshold, pack_key, unpack_id, unpack_value
from .lists import (
    CHUNK_BLOCK_SIZE,
    CHUNKS_PER_BLOCK,
    THREAD_COUNT,
    append_chunks,
    append_tokens,
    can_reach_cutoff,
    flag_ties_in_chunk,
    get_block_chunk_count,
    is_ahead_of_chunk,
    load_chunk_list,
    load_chunk_maxima,
    load_listed_chunks,
    load_listed_keys,
    locate_listed_chunks,
    make_chunk_block,
    pack_flags,
    sum_by_thread,
    sum_flagged_by_thread,
)
from .loads import load_indexed_logits, load_override_index, load_token, load_tokens
from .noise import compute_noise, estimate_log2_min_noise
from .portable import compute_maximum_with_nan, find_max, sum_to_scalars
from .probs import Softmax, compute_kept_prob, compute_prob, estimate_log2
from .rows import VECTOR_SIZE, Row

# A chunk whose other tokens sum to this many times a token's prob probably has several tokens ahead of it.
DENSE_CHUNK_RATIO = tl.constexpr(8.0)


class Draft(NamedTuple):
    """Sampling from the positive part of p - q subtracts `factor` times the probs of this row."""

    row: Row
    kept: Distribution
    factor: Any


@triton.jit
def store_min_noise(row: Row, stream: tl.tensor) -> None:
    """`sample_gumbel_max` needs this first. It depends on no logit, so it can overlap the preceding kernel."""
    start = 0
    while start < row.chunk_count:
        chunks = make_chunk_block(start)
        min_noise = estimate_log2_min_noise(stream, chunks)
        tl.store(row.workspace.min_noise + chunks, min_noise, mask=chunks < row.chunk_count)
        start += CHUNK_BLOCK_SIZE


@triton.jit
def compute_packed_scores(stream: tl.tensor, packed_keys: tl.tensor, probs: tl.tensor) -> tl.tensor:
    """Each token's score and id as a packed key, whose maximum is the sample."""
    ids = unpack_id(packed_keys)
    return pack_key((probs / compute_noise(stream, ids)).to(tl.int32, bitcast=True), ids)


@triton.jit
def sample_from_list(
    row: Row, softmax: Softmax, stream: tl.tensor, cutoff_key: tl.tensor, count: tl.tensor, draft: Draft
) -> tl.tensor:
    """The highest packed score of the listed tokens that the cutoff keeps."""
    best = tl.zeros([THREAD_COUNT], tl.int64)
    start = 0
    while start < count:
        packed_keys = load_listed_keys(row, count, start + tl.arange(0, THREAD_COUNT))[1]
        probs = compute_kept_prob(softmax, cutoff_key, packed_keys)
        if draft is not None:
            draft_keys = pack_key(load_tokens(draft.row, unpack_id(packed_keys)), unpack_id(packed_keys))
            draft_probs = compute_kept_prob(draft.kept.softmax, draft.kept.cutoff_key, draft_keys) * draft.factor
            probs = tl.where(draft.factor > 0, tl.maximum(probs - draft_probs, 0.0), probs)
        best = tl.maximum(best, compute_packed_scores(stream, packed_keys, probs))
        start += THREAD_COUNT
    return find_max(best)


@triton.jit
def sample_gumbel_max(
    row: Row,
    softmax: Softmax,
    stream: tl.tensor,
    cutoff_key: tl.tensor,
    sum_exp: tl.tensor,
    nucleus_fraction: tl.tensor,
    draft: Draft,
) -> tl.tensor:
    """The highest packed score of the tokens that the cutoff keeps, whose probs sum to at most `sum_exp`.

    Top-p needs no threshold: a winner that has `nucleus_fraction` of `sum_exp` ahead of it is rejected, together with
    every token after it, and the highest remaining score is next.
    """
    # A few dozen chunks are usually candidates. Under top-p there are more, and one list of them serves every round.
    CHUNKS: tl.constexpr = get_block_chunk_count(row.adjustments, nucleus_fraction is None)
    score_threshold = sum_exp * 0.25
    best = tl.full([], -1, tl.int64)  # negative until a winner is accepted
    chunk_count, count = 0, 0
    is_listed = tl.full([], 0, tl.int1)  # whether the token list has every candidate
    while best < 0:
        start = chunk_count
        if is_listed == 0:
            chunk_count = list_candidate_chunks(row, softmax, cutoff_key, score_threshold)
            start = 0
            count = 0
        is_listed = tl.full([], 1, tl.int1)
        while (best < 0) | (start < chunk_count):
            if best >= 0:  # the list is full, and its best score is known
                count, is_listed = 0, tl.full([], 0, tl.int1)
                tl.debug_barrier()
            while (start < chunk_count) & ((count == 0) | (row.workspace.capacity - count >= CHUNKS * CHUNK_SIZE)):
                chunks, block = load_listed_chunks(row, chunk_count, start, CHUNKS)
                min_logits = compute_maximum_with_nan(
                    get_threshold(cutoff_key, chunks * CHUNK_SIZE, block),
                    compute_min_candidate_logit(row, softmax, score_threshold, chunks),
                )
                count = append_tokens(row, count, pack_flags(block >= min_logits[:, None]), start)
                start += CHUNKS
            tl.debug_barrier()
            best = tl.maximum(best, sample_from_list(row, softmax, stream, cutoff_key, count, draft))
        if unpack_value(best) < score_threshold:
            # Only p - q can be empty. In any other distribution, the first token scores over 1 / 20.
            lowered = tl.where(score_threshold > 2.0**-30, score_threshold * 0.25, 0.0)
            score_threshold = tl.maximum(unpack_value(best), lowered)
            best, is_listed = tl.full([], -1, tl.int64), tl.full([], 0, tl.int1)
        elif nucleus_fraction is not None:
            if nucleus_fraction < 1:
                winner = pack_key(load_token(row, unpack_id(best)), unpack_id(best))
                target = nucleus_fraction * sum_exp
                max_sum_ahead = sum_exp - compute_prob(softmax, unpack_value(winner))
                if max_sum_ahead >= target:
                    if is_outside_nucleus(row, softmax, winner, target, chunk_count):
                        cutoff_key = winner + 1
                        best = tl.full([], -1, tl.int64)
    return best


@triton.jit
def compute_min_candidate_logit(row: Row, softmax: Softmax, score_threshold: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """In each chunk, no lower logit can score above the threshold."""
    min_noise = tl.load(row.workspace.min_noise + chunks, mask=chunks < row.chunk_count, other=0.0)
    logit_per_doubling = tl.where(softmax.row_max == INF, 0.0, 2.0 / softmax.scale)
    return softmax.row_max + logit_per_doubling * (estimate_log2(score_threshold) + min_noise)


@triton.jit
def list_candidate_chunks(row: Row, softmax: Softmax, cutoff_key: tl.tensor, score_threshold: tl.tensor) -> tl.tensor:
    tl.debug_barrier()
    count = 0
    start = 0
    while start < row.chunk_count:
        chunks = make_chunk_block(start)
        maxima = load_chunk_maxima(row, chunks)
        can_win = maxima >= compute_min_candidate_logit(row, softmax, score_threshold, chunks)
        count = append_chunks(row, count, pack_flags(can_reach_cutoff(cutoff_key, chunks, maxima) & can_win), start)
        start += CHUNK_BLOCK_SIZE
    tl.debug_barrier()
    return count


@triton.jit
def is_outside_nucleus(
    row: Row, softmax: Softmax, token_key: tl.tensor, target: tl.tensor, reserved_count: tl.tensor
) -> tl.tensor:
    """Whether the probs ahead of a token reach `target`. The first `reserved_count` chunks stay listed.

    The statistics bound that sum. While `target` is between the bounds, loaded chunks replace their share of each.
    """
    lower_sums, upper_sums = tl.zeros([THREAD_COUNT], tl.float64), tl.zeros([THREAD_COUNT], tl.float64)
    start = 0
    while start < row.chunk_count:
        lowers, uppers, _ = bound_sums_ahead(row, softmax, token_key, make_chunk_block(start))
        lower_sums += sum_by_thread(lowers).to(tl.float64)
        upper_sums += sum_by_thread(uppers).to(tl.float64)
        start += CHUNK_BLOCK_SIZE
    lower, upper = sum_to_scalars(lower_sums, upper_sums)
    if is_undecided(lower, upper, target):
        tied_sums = tl.where(flag_ties_in_chunk(row, token_key), compute_prob(softmax, unpack_value(token_key)), 0.0)
        lower_sums, upper_sums = lower_sums + tied_sums, upper_sums + tied_sums
        chunk_count = list_uncertain_chunks(row, softmax, token_key, reserved_count)
        start, is_measuring = reserved_count, tl.full([], 1, tl.int1)
        while is_measuring:
            end = tl.minimum(start + CHUNKS_PER_BLOCK, chunk_count)
            listed = load_chunk_list(row, end, start + tl.arange(0, THREAD_COUNT))
            lowers, uppers, _ = bound_sums_ahead(row, softmax, token_key, listed)
            sums = measure_sums_ahead(row, softmax, token_key, start, end)
            start = end
            lower_sums, upper_sums = lower_sums + (sums - lowers), upper_sums + (sums - uppers)
            lower, upper = sum_to_scalars(lower_sums, upper_sums)
            is_measuring = (start < chunk_count) & is_undecided(lower, upper, target)
    return (lower >= target) & (lower > 0)


@triton.jit
def measure_sums_ahead(row: Row, softmax: Softmax, token_key: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Each thread's probs ahead of a token, in up to CHUNKS_PER_BLOCK entries of the chunk list."""
    CHUNKS: tl.constexpr = get_block_chunk_count(row.adjustments)
    # The override index of every block is loaded first, so that a block waits for memory only once.
    entries = load_override_index(row, locate_listed_chunks(row, end, start, CHUNKS_PER_BLOCK)[1])
    entries = tl.reshape(entries, [CHUNKS_PER_BLOCK // CHUNKS, CHUNKS * CHUNK_SIZE // VECTOR_SIZE])
    block_starts, sums = start + tl.arange(0, entries.shape[0])[:, None] * CHUNKS, tl.zeros([THREAD_COUNT], tl.float32)
    while start < end:
        chunks, start_ids = locate_listed_chunks(row, end, start, CHUNKS)
        block = load_indexed_logits(row, start_ids, tl.sum(tl.where(block_starts == start, entries, 0), 0))
        sums += sum_flagged_by_thread(is_ahead_of_chunk(token_key, chunks, block), compute_prob(softmax, block))
        start += CHUNKS
    return sums


@triton.jit
def is_undecided(lower: tl.tensor, upper: tl.tensor, target: tl.tensor) -> tl.tensor:
    return (lower < target) & (upper >= target * (1 - 5e-6))  # a margin for the bound's rounding


@triton.jit
def bound_sums_ahead(row: Row, softmax: Softmax, token_key: tl.tensor, chunks: tl.tensor) -> tuple:
    """Each chunk's lower and upper bound on its probs ahead of a token, and the sum that may be ahead."""
    maxima, value = load_chunk_maxima(row, chunks), unpack_value(token_key)
    probs, token_prob = compute_prob(softmax, maxima), compute_prob(softmax, value)
    max_probs = tl.where(maxima > value, probs, 0.0)
    known = max_probs + tl.where(chunks == unpack_id(token_key) >> 6, token_prob, 0.0)
    rests = probs * load_chunk_sums(row, chunks) - known
    # Each of the other tokens that is behind this one has at most its prob.
    excess = tl.where(maxima > value, tl.maximum(rests - token_prob * (CHUNK_SIZE - 1), 0.0), 0.0)
    # If the other probs sum to less than the token's, with a margin for rounding, none of them is ahead.
    rests = tl.where((maxima >= value) & (rests >= token_prob * 0.99), rests, 0.0)
    return max_probs + excess, max_probs + rests, rests


@triton.jit
def list_uncertain_chunks(row: Row, softmax: Softmax, token_key: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Append the chunks whose bounds differ, dense ones first, and return the new length."""
    dense_sum = compute_prob(softmax, unpack_value(token_key)) * DENSE_CHUNK_RATIO
    tl.debug_barrier()
    start = 0
    while start < row.chunk_count:
        rests = bound_sums_ahead(row, softmax, token_key, make_chunk_block(start))[2]
        dense, uncertain = pack_flags(rests > dense_sum), pack_flags(rests > 0)
        words = tl.where(tl.arange(0, 2)[:, None] == 0, dense[None, :], (uncertain & ~dense)[None, :])
        count = append_chunks(row, count, tl.ravel(words), start)
        start += CHUNK_BLOCK_SIZE
    tl.debug_barrier()
    return count
