"""The reductions behind top-n-sigma, typical-p and `filter_order`, and DRY's matching.

Except in DRY's kernel, a program makes several passes over one row, of which all but the first hit the L2 cache.
"""

import triton
import triton.language as tl

from .common.arguments import Adjustments, Batch, Setting
from .common.blocks import Block, load_block, locate_block, shift_block
from .common.keys import FLOAT_MAX, INF, key_to_float, round_up_to_key
from .common.portable import wait_for_inputs
from .common.probs import LOG2_E, Softmax, compute_log_prob, compute_scale
from .common.rows import get_vector_width, load_setting

# The bits of 1 + distance, as in `fastsample/_torch/extra_filters.py`.
MIN_DISTANCE_KEY = tl.constexpr(0x3F800000)
DISTANCE_KEY_COUNT = tl.constexpr(2**26)

SHIFTS_PER_PROGRAM = tl.constexpr(128)
TOKENS_PER_ITERATION = tl.constexpr(16)


@triton.jit
def locate_first_block(batch: Batch, adjustments: Adjustments, SIZE: tl.constexpr, ALIGNED: tl.constexpr) -> Block:
    WIDTH: tl.constexpr = get_vector_width(batch.logits_ptr.dtype.element_ty, ALIGNED)
    return locate_block(batch, adjustments, tl.program_id(0), 0, 1, SIZE, ALIGNED, WIDTH)


@triton.jit
def find_sigma_floor_kernel(
    batch: Batch,
    adjustments: Adjustments,
    top_n_sigma: Setting,
    floor_ptr: tl.tensor,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """The sums are float64, since the square of a logit that is masked with the lowest float32 would overflow."""
    block = locate_first_block(batch, adjustments, SIZE, ALIGNED)
    row = block.vectors
    wait_for_inputs()
    maxima, counts = tl.full([SIZE // 4], -INF, tl.float32), tl.zeros([SIZE // 4], tl.int32)
    sums, start = tl.zeros([SIZE // 4], tl.float64), 0
    while start < row.vocab_size:
        values = tl.reshape(load_block(shift_block(block, start))[1], [SIZE // 4, 4])  # each 4 are in one thread
        is_finite = tl.abs(values) < INF
        maxima, counts = tl.maximum(maxima, tl.max(values, 1)), counts + tl.sum(is_finite.to(tl.int32), 1)
        sums += tl.sum(tl.where(is_finite, values, 0.0).to(tl.float64), 1)
        start += SIZE
    row_max, count = tl.max(maxima), tl.maximum(tl.sum(counts), 1).to(tl.float64)
    mean = tl.sum(sums) / count

    sums, start = tl.zeros([SIZE // 4], tl.float64), 0
    while start < row.vocab_size:
        values = tl.reshape(load_block(shift_block(block, start))[1], [SIZE // 4, 4])
        deviations = tl.where(tl.abs(values) < INF, values.to(tl.float64) - mean, 0.0)
        sums += tl.sum(deviations * deviations, 1)
        start += SIZE
    n = load_setting(top_n_sigma, row)
    exact = row_max.to(tl.float64) - tl.minimum(n, FLOAT_MAX).to(tl.float64) * tl.sqrt(tl.sum(sums) / count)
    tl.store(floor_ptr + row.index, key_to_float(round_up_to_key(exact)))


@triton.jit
def count_prefix_kernel(
    batch: Batch,
    adjustments: Adjustments,
    logit_ptr: tl.tensor,
    token_ptr: tl.tensor,
    count_ptr: tl.tensor,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    block = locate_first_block(batch, adjustments, SIZE, ALIGNED)
    row = block.vectors
    wait_for_inputs()
    logit, token = tl.load(logit_ptr + row.index), tl.load(token_ptr + row.index).to(tl.int32)
    counts, start = tl.zeros([1, SIZE], tl.int32), 0
    while start < row.vocab_size:
        values = load_block(shift_block(block, start))[1]
        counts += ((values > logit) | ((values == logit) & (block.ids + start <= token))).to(tl.int32)
        start += SIZE
    tl.store(count_ptr + row.index, tl.sum(counts).to(tl.int64))


@triton.jit
def compute_distance_keys(log_probs: tl.tensor, center: tl.tensor) -> tl.tensor:
    keys = (tl.abs(log_probs - center) + 1.0).to(tl.int32, bitcast=True) - MIN_DISTANCE_KEY
    return tl.minimum(keys, DISTANCE_KEY_COUNT - 1)


@triton.jit
def find_typical_band_kernel(
    batch: Batch,
    temperature: Setting,
    row_max_ptr: tl.tensor,
    center_ptr: tl.tensor,
    target_ptr: tl.tensor,
    low_ptr: tl.tensor,
    high_ptr: tl.tensor,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Each pass finds two bits of the lowest distance key within which the probabilities sum to the target."""
    block = locate_first_block(batch, None, SIZE, ALIGNED)
    row = block.vectors
    wait_for_inputs()
    softmax = Softmax(tl.load(row_max_ptr + row.index), compute_scale(load_setting(temperature, row)))
    center, target = tl.load(center_ptr + row.index), tl.load(target_ptr + row.index)
    radius, step = tl.zeros([], tl.int32), tl.full([], DISTANCE_KEY_COUNT // 4, tl.int32)
    while step > 0:
        first, start = tl.zeros([1, SIZE], tl.float32), 0
        second, third = first, first
        while start < row.vocab_size:
            log_probs = compute_log_prob(softmax, load_block(shift_block(block, start))[0])
            keys, probs = compute_distance_keys(log_probs, center), tl.exp2(log_probs * LOG2_E)
            first += tl.where(keys < radius + step, probs, 0.0)
            second += tl.where(keys < radius + 2 * step, probs, 0.0)
            third += tl.where(keys < radius + 3 * step, probs, 0.0)
            start += SIZE
        digit = (tl.sum(first) < target).to(tl.int32) + (tl.sum(second) < target).to(tl.int32)
        radius += step * (digit + (tl.sum(third) < target).to(tl.int32))
        step //= 4

    lows, highs, start = tl.full([1, SIZE], INF, tl.float32), tl.full([1, SIZE], -INF, tl.float32), 0
    while start < row.vocab_size:
        values = load_block(shift_block(block, start))[0]
        is_kept = compute_distance_keys(compute_log_prob(softmax, values), center) <= radius
        lows = tl.minimum(lows, tl.where(is_kept, values, INF))
        highs = tl.maximum(highs, tl.where(is_kept, values, -INF))
        start += SIZE
    tl.store(low_ptr + row.index, tl.min(lows))
    tl.store(high_ptr + row.index, tl.max(highs))


@triton.jit
def match_prefix_kernel(batch: Batch, limit_ptr: tl.tensor, length_ptr: tl.tensor) -> None:
    """A program for SHIFTS_PER_PROGRAM shifts of one row. The batch's "logits" are contiguous int64 token ids."""
    width = batch.layout.vocab_size.to(tl.int32)
    block_count = tl.cdiv(width, SHIFTS_PER_PROGRAM)
    row_index = (tl.program_id(0) // block_count).to(tl.int64)
    shifts = tl.program_id(0) % block_count * SHIFTS_PER_PROGRAM + tl.arange(0, SHIFTS_PER_PROGRAM)
    ids_ptr = batch.logits_ptr + row_index * width
    wait_for_inputs()
    # An upper bound of each length, until a mismatch lowers it.
    lengths = tl.where(shifts == 0, 0, tl.minimum(width - shifts, tl.load(limit_ptr + row_index).to(tl.int32)))
    start = 0
    while start < tl.max(lengths):
        offsets = start + tl.arange(0, TOKENS_PER_ITERATION)[None, :]
        is_compared = offsets < lengths[:, None]
        prefix = tl.load(ids_ptr + offsets, mask=offsets < width, other=0)
        shifted = tl.load(ids_ptr + shifts[:, None] + offsets, mask=is_compared, other=0)
        lengths = tl.minimum(lengths, tl.min(tl.where(is_compared & (shifted != prefix), offsets, width), 1))
        start += TOKENS_PER_ITERATION
    tl.store(length_ptr + row_index * width + shifts, lengths.to(tl.int64), mask=shifts < width)
