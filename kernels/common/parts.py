"""Softmax statistics of a long row, in up to MAX_PART_COUNT parts. One warp reduces a part, with no barrier.

The order of the sums does not depend on the number of warps in a program, so every launch gives the same bits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .keys import INF
from .loads import load_raw_logits
from .portable import compute_maximum_with_nan, reduce_max, to_mask
from .probs import Softmax, compute_log2_prob
from .rows import Row

MAX_PART_COUNT = tl.constexpr(256)
PART_BLOCK_SIZE = tl.constexpr(1024)  # logits that a warp loads at once
MIN_LOG2_PROB = tl.constexpr(-200.0)  # its exp2 is 0, and unlike -inf it can be multiplied by that 0


class Sums(NamedTuple):
    softmax: Softmax
    sum_exp: Any
    moment: Any  # the sum of each prob times its log2


@triton.jit
def get_part_size(row: Row) -> tl.tensor:
    return (
        (row.vocab_size + (MAX_PART_COUNT * PART_BLOCK_SIZE - 1))
        // (MAX_PART_COUNT * PART_BLOCK_SIZE)
        * PART_BLOCK_SIZE
    )


@triton.jit
def rescale_sums(softmax: Softmax, old_max: tl.tensor, sum_exp: tl.tensor, moment: tl.tensor) -> tuple:
    shift = tl.maximum(compute_log2_prob(softmax, old_max), MIN_LOG2_PROB)
    return sum_exp * tl.exp2(shift), (moment + shift * sum_exp) * tl.exp2(shift)


@triton.jit
def reduce_parts(
    row: Row, scale: tl.tensor, first_part: tl.tensor, PARTS: tl.constexpr, MOMENT: tl.constexpr, EVICTION: tl.constexpr
) -> None:
    """Store the maximum, sum and moment of PARTS parts in `maxima`, `sums` and `raw_sums`."""
    WIDTH: tl.constexpr = row.load_range.shape[0]
    LOAD_COUNT: tl.constexpr = 32 // WIDTH
    part_size, parts = get_part_size(row), first_part + tl.arange(0, PARTS)
    indices = tl.arange(0, LOAD_COUNT * PARTS * 32)  # as [loads, warps, lanes]
    vectors = (first_part + indices // 32 % PARTS) * (part_size // WIDTH) + indices // (PARTS * 32) * 32 + indices % 32
    maxima = tl.full([PARTS], -INF, tl.float32)
    sums, moments = tl.zeros([PARTS], tl.float32), tl.zeros([PARTS], tl.float32)
    offset = 0
    while offset < part_size:
        values = load_raw_logits(row, (vectors + offset // WIDTH) * WIDTH, WIDTH, EVICTION)
        values = tl.reshape(values, [LOAD_COUNT, PARTS, 32, WIDTH])
        new_maxima = compute_maximum_with_nan(maxima, reduce_max(reduce_max(reduce_max(values, 3), 0), 1))
        sums, moments = rescale_sums(Softmax(new_maxima, scale), maxima, sums, moments)
        maxima = new_maxima
        log2_probs = compute_log2_prob(Softmax(maxima[None, :, None, None], scale), values)
        probs = tl.exp2(log2_probs)
        sums += tl.sum(tl.sum(tl.sum(probs, 3), 0), 1)
        if MOMENT:
            moments += tl.sum(tl.sum(tl.sum(probs * tl.maximum(log2_probs, MIN_LOG2_PROB), 3), 0), 1)
        offset += PART_BLOCK_SIZE
    in_row = parts * part_size < row.vocab_size
    tl.store(row.workspace.maxima + parts, maxima, mask=in_row)
    tl.store(row.workspace.sums + parts, sums, mask=in_row)
    if MOMENT:
        tl.store(row.workspace.raw_sums + parts, moments, mask=in_row)


@triton.jit
def load_part_maxima(row: Row) -> tuple[tl.tensor, tl.tensor]:
    """Each part's maximum, and whether the part is in the row."""
    in_row = tl.arange(0, MAX_PART_COUNT) * get_part_size(row) < row.vocab_size
    return tl.load(row.workspace.maxima + tl.arange(0, MAX_PART_COUNT), mask=in_row, other=-INF), in_row


@triton.jit
def combine_parts(row: Row, scale: tl.tensor, has_moments: tl.tensor) -> Sums:
    maxima, in_row = load_part_maxima(row)
    sums = tl.load(row.workspace.sums + tl.arange(0, MAX_PART_COUNT), mask=in_row, other=0.0)
    moments = tl.load(
        row.workspace.raw_sums + tl.arange(0, MAX_PART_COUNT), mask=in_row & to_mask(has_moments, in_row), other=0.0
    )
    softmax = Softmax(reduce_max(maxima, 0), scale)
    sums, moments = rescale_sums(softmax, maxima, sums, moments)
    sum_exp = tl.sum((sums * 2.0**36).to(tl.int64), 0).to(tl.float32) * 2.0**-36  # integers add in any order
    return Sums(softmax, sum_exp, tl.sum(moments, 0))
