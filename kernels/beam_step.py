"""A beam step: `extend_beams_kernel` finds each beam's best continuations, and `merge_beams_kernel` the best of all."""

import triton
import triton.language as tl

from .common.arguments import Batch, Setting
from .common.chunk_stats import load_thread_maxima, sum_chunk_probs
from .common.kept_set import Distribution, compute_logprobs
from .common.keys import (
    INF_KEY,
    MIN_PACKED_KEY,
    NAN_KEY,
    float_to_key_with_nan,
    pack_key,
    unpack_id,
    unpack_key,
    unpack_value,
)
from .common.lists import get_lowest_value
from .common.portable import find_max, wait_for_inputs
from .common.probs import LOG2_E, Softmax, get_finite_cutoff
from .common.rows import load_setting, locate_row
from .common.settings import check_row_max
from .common.small_topk import CANDIDATE_COUNT, COMPARISON_BLOCK_SIZE, rank_top_tokens


@triton.jit
def extend_beams_kernel(
    batch: Batch, scores: Setting, raise_on_invalid: tl.tensor, per_beam: tl.tensor, candidates_ptr: tl.tensor
) -> None:
    """A program for each beam. The candidates are `[2, beams, per_beam]`: packed totals, and then tokens."""
    row = locate_row(batch, None, tl.program_id(0))
    score, n = load_setting(scores, row), per_beam.to(tl.int32)
    totals_ptr = candidates_ptr + row.index * n
    first_id = row.inner.to(tl.int32) * n  # so that equal totals go to the lower beam
    wait_for_inputs()
    thread_maxima = load_thread_maxima(row)
    softmax = Softmax(find_max(thread_maxima.maxima), 2 * LOG2_E)
    if check_row_max(softmax.row_max, raise_on_invalid):
        distribution = Distribution(softmax, get_finite_cutoff(softmax.row_max), sum_chunk_probs(row, softmax, None))
        top = rank_top_tokens(row, thread_maxima, n, get_lowest_value(row), HALF_BLOCK=True)
        keys = float_to_key_with_nan(compute_logprobs(distribution, top.packed_keys) + score, tl.full([], 0, tl.int1))
        tokens_ptr = totals_ptr + batch.layout.row_count.to(tl.int64) * n
        tl.store(totals_ptr + top.ranks, pack_key(keys, first_id + top.ranks), mask=top.ranks < n)
        tl.store(tokens_ptr + top.ranks, unpack_id(top.packed_keys), mask=top.ranks < n)
    else:
        ranks = tl.arange(0, CANDIDATE_COUNT)
        tl.store(totals_ptr + ranks, pack_key(tl.full([], NAN_KEY, tl.int32), first_id + ranks), mask=ranks < n)


@triton.jit
def merge_beams_kernel(
    candidates_ptr: tl.tensor,
    beam_width: tl.tensor,
    per_beam: tl.tensor,
    n: tl.tensor,
    raise_on_invalid: tl.tensor,
    totals_ptr: tl.tensor,
    beams_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
) -> None:
    """A program for each batch entry and CANDIDATE_COUNT of its candidates, which it ranks against them all."""
    entry, count = tl.program_id(0).to(tl.int64), (beam_width * per_beam).to(tl.int32)
    entry_ptr = candidates_ptr + entry * count
    indices = tl.program_id(1) * CANDIDATE_COUNT + tl.arange(0, CANDIDATE_COUNT)
    wait_for_inputs()
    packed_keys = tl.load(entry_ptr + indices, mask=indices < count, other=MIN_PACKED_KEY)
    tokens = tl.load(entry_ptr + tl.num_programs(0).to(tl.int64) * count + indices, mask=indices < count)
    ahead_counts = tl.zeros([COMPARISON_BLOCK_SIZE, CANDIDATE_COUNT], tl.int32)
    max_keys = tl.full([COMPARISON_BLOCK_SIZE], -INF_KEY, tl.int32)
    start = 0
    while start < count:
        other_indices = start + tl.arange(0, COMPARISON_BLOCK_SIZE)
        others = tl.load(entry_ptr + other_indices, mask=other_indices < count, other=MIN_PACKED_KEY)
        ahead_counts += (others[:, None] > packed_keys[None, :]).to(tl.int32)
        max_keys = tl.maximum(max_keys, unpack_key(others))
        start += COMPARISON_BLOCK_SIZE
    is_valid = tl.max(max_keys, 0) < INF_KEY
    tl.device_assert(is_valid | (raise_on_invalid == 0), "fastsample: scores must not hold NaN or +inf")
    ranks = tl.sum(ahead_counts, 0)
    offsets, is_selected = entry * n + ranks, (ranks < n) & (indices < count)
    tl.store(totals_ptr + offsets, tl.where(is_valid, unpack_value(packed_keys), float("nan")), mask=is_selected)
    tl.store(beams_ptr + offsets, tl.where(is_valid, indices // per_beam.to(tl.int32), -1), mask=is_selected)
    tl.store(tokens_ptr + offsets, tl.where(is_valid, tokens, -1), mask=is_selected)
