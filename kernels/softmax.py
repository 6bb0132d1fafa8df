"""`softmax` and `log_softmax`. As in torch, a row whose maximum is not finite is all NaN."""

import triton
import triton.language as tl

from .common.arguments import Batch, Setting
from .common.blocks import get_streaming_width, load_block, locate_block, shift_block, store_contiguous
from .common.keys import CHUNK_SIZE, INF
from .common.parts import combine_parts, get_part_size, reduce_parts
from .common.portable import reduce_max, wait_for_inputs
from .common.probs import Softmax, compute_log_prob, compute_prob, compute_scale, to_column_softmax
from .common.rows import get_streaming_row_index, load_setting, locate_row

PARTS_PER_PROGRAM = tl.constexpr(4)


@triton.jit
def normalize_short_rows_kernel(
    batch: Batch,
    temperature: Setting,
    output_ptr: tl.tensor,
    LOG: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for ROWS rows, which stay in registers."""
    WIDTH: tl.constexpr = get_streaming_width(batch.logits_ptr.dtype.element_ty, ROWS, ALIGNED)
    block = locate_block(batch, None, get_streaming_row_index(), 0, ROWS, BLOCK_SIZE, ALIGNED, WIDTH)
    wait_for_inputs()
    values = load_block(block, "evict_first")[0]
    softmax = to_column_softmax(Softmax(reduce_max(values, 1), compute_scale(load_setting(temperature, block.rows))))
    sum_exp = tl.sum(compute_prob(softmax, values), 1)[:, None]
    store_contiguous(block, output_ptr, normalize_values(values, softmax, sum_exp, LOG))


@triton.jit
def reduce_parts_kernel(batch: Batch, temperature: Setting, MOMENT: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """A program for each row and PARTS_PER_PROGRAM parts."""
    row = locate_row(batch, None, get_streaming_row_index(), ALIGNED)
    wait_for_inputs()
    if row.index < batch.layout.row_count:
        scale = compute_scale(load_setting(temperature, row))
        reduce_parts(row, scale, tl.program_id(0) * PARTS_PER_PROGRAM, PARTS_PER_PROGRAM, MOMENT, "")


@triton.jit
def normalize_blocks_kernel(
    batch: Batch,
    temperature: Setting,
    output_ptr: tl.tensor,
    LOG: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """For small batches: a program for each row and CHUNK_COUNT chunks, after `reduce_parts_kernel`."""
    WIDTH: tl.constexpr = get_streaming_width(batch.logits_ptr.dtype.element_ty, 1, ALIGNED)
    SIZE: tl.constexpr = CHUNK_COUNT * CHUNK_SIZE
    # In reverse order, so that the rows that were read last are still in the L2 cache.
    index = tl.num_programs(1) * tl.num_programs(2) - 1 - get_streaming_row_index()
    block = locate_block(batch, None, index, tl.program_id(0) * SIZE, 1, SIZE, ALIGNED, WIDTH)
    scale = compute_scale(load_setting(temperature, block.vectors))
    wait_for_inputs()
    values = load_block(block)[0]
    sums = combine_parts(block.vectors, scale, tl.full([], 0, tl.int1))
    store_contiguous(block, output_ptr, normalize_values(values, sums.softmax, sums.sum_exp, LOG))


@triton.jit
def normalize_long_rows_kernel(
    batch: Batch,
    temperature: Setting,
    output_ptr: tl.tensor,
    LOG: tl.constexpr,
    WARPS: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """For large batches: a program for each row, whose second pass hits the L2 cache."""
    WIDTH: tl.constexpr = get_streaming_width(batch.logits_ptr.dtype.element_ty, 1, ALIGNED)
    SIZE: tl.constexpr = WARPS * 32 * 16
    first_block = locate_block(batch, None, tl.program_id(0), 0, 1, SIZE, ALIGNED, WIDTH)
    row = first_block.vectors
    wait_for_inputs()
    scale = compute_scale(load_setting(temperature, row))
    part = 0
    while part * get_part_size(row) < row.vocab_size:
        reduce_parts(row, scale, part, WARPS, False, "evict_last")
        part += WARPS
    tl.debug_barrier()
    sums = combine_parts(row, scale, tl.full([], 0, tl.int1))
    start = (row.vocab_size - 1) // SIZE * SIZE
    while start >= 0:  # from the end, which was read last
        block = shift_block(first_block, start)
        values = normalize_values(load_block(block, "evict_first")[0], sums.softmax, sums.sum_exp, LOG)
        store_contiguous(block, output_ptr, values, "evict_first")
        start -= SIZE


@triton.jit
def normalize_values(values: tl.tensor, softmax: Softmax, sum_exp: tl.tensor, LOG: tl.constexpr) -> tl.tensor:
    sum_exp = tl.where(tl.abs(softmax.row_max) < INF, sum_exp, float("nan"))
    if LOG:
        return compute_log_prob(softmax, values) - tl.log(sum_exp)
    else:
        return compute_prob(softmax, values) * (1.0 / sum_exp)
