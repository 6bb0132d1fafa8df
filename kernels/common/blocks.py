"""A program's block of logits `[ROWS, BLOCK_SIZE]`: part of one long row, or several whole short rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Adjustments, Batch, has_history
from .loads import load_logits
from .portable import DEFAULT_POLICY, to_column, to_mask
from .rows import VECTOR_SIZE, Row, locate_row


class Block(NamedTuple):
    """Rows past the end of the batch repeat its last row, and are not stored."""

    rows: Row  # fields of shape [ROWS]
    in_batch: Any  # [ROWS]
    ids: Any  # [1, BLOCK_SIZE]
    vectors: Row  # the row of each vector, or scalars if ROWS is 1
    start_ids: Any  # of each vector
    is_stored: Any  # of each vector


@triton.jit
def locate_block(
    batch: Batch,
    adjustments: Adjustments,
    group: tl.tensor,
    start: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr = VECTOR_SIZE,
    reverse: tl.tensor = None,
) -> Block:
    """The ids from `start` of the rows from `group * ROWS`, in vectors of WIDTH."""
    last_row = batch.layout.row_count.to(tl.int32) - 1
    rows = group * ROWS + tl.arange(0, ROWS)
    vectors = tl.arange(0, ROWS * BLOCK_SIZE // WIDTH)
    vector_rows = group if ROWS == 1 else group * ROWS + vectors // (BLOCK_SIZE // WIDTH)
    start_ids = (vectors % (BLOCK_SIZE // WIDTH) + start // WIDTH) * WIDTH
    return Block(
        locate_row(
            batch, None if has_history(adjustments) else adjustments, tl.minimum(rows, last_row), ALIGNED, reverse
        ),
        rows <= last_row,
        start + tl.arange(0, BLOCK_SIZE)[None, :],
        locate_row(batch, adjustments, tl.minimum(vector_rows, last_row), ALIGNED, reverse),
        start_ids,
        (start_ids < batch.layout.vocab_size.to(tl.int32)) & to_mask(vector_rows <= last_row, vectors),
    )


@triton.jit
def shift_block(block: Block, offset: tl.tensor) -> Block:
    """The block of the same row that starts `offset` ids later."""
    start_ids = block.start_ids + offset
    is_stored = block.is_stored & (start_ids < block.vectors.vocab_size)
    return Block(block.rows, block.in_batch, block.ids + offset, block.vectors, start_ids, is_stored)


@triton.constexpr_function
def get_streaming_width(dtype: tl.dtype, rows: int, aligned: bool) -> int:
    """In part of one row, vectors of one load each let a warp read whole cache lines."""
    if rows > 1:
        return VECTOR_SIZE.value
    return 128 // dtype.primitive_bitwidth if aligned else 1


@triton.jit
def load_block(block: Block, EVICTION: tl.constexpr = DEFAULT_POLICY) -> tuple[tl.tensor, tl.tensor]:
    """The raw and the adjusted logits."""
    SHAPE: tl.constexpr = [block.in_batch.shape[0], block.ids.shape[1]]
    WIDTH: tl.constexpr = block.in_batch.shape[0] * block.ids.shape[1] // block.start_ids.shape[0]
    raw, values = load_logits(block.vectors, block.start_ids, WIDTH, EVICTION)
    return tl.reshape(raw, SHAPE), tl.reshape(values, SHAPE)


@triton.jit
def store_block(block: Block, rows_ptr: tl.tensor, values: tl.tensor, EVICTION: tl.constexpr = DEFAULT_POLICY) -> None:
    """`rows_ptr` has the start of each vector's output row, which is aligned if the logits are."""
    COUNT: tl.constexpr = block.start_ids.shape[0]
    values = tl.reshape(values, [COUNT, values.numel // COUNT]).to(rows_ptr.dtype.element_ty)
    ids = block.start_ids[:, None] + tl.arange(0, values.shape[1])[None, :]
    pointers, mask = to_column(rows_ptr) + ids, block.is_stored[:, None]
    if block.rows.load_range.shape[0] > 1:
        tl.store(tl.multiple_of(pointers, [1, 16]), values, mask=mask, eviction_policy=EVICTION)
    else:
        tl.store(pointers, values, mask=mask & (ids < block.rows.vocab_size), eviction_policy=EVICTION)


@triton.jit
def store_contiguous(
    block: Block, output_ptr: tl.tensor, values: tl.tensor, EVICTION: tl.constexpr = DEFAULT_POLICY
) -> None:
    store_block(block, output_ptr + block.vectors.index * block.vectors.vocab_size, values, EVICTION)
