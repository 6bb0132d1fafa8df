"""Finds a row's logits, settings, adjustments and workspace. `index` may be a scalar or a vector of rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import ABSENT, Adjustments, Batch, Setting, Table, Workspace, compute_row_offset, load_setting_at
from .history import HAS_ALLOWED_MASK, load_column, load_slot
from .keys import CHUNK_SIZE
from .portable import load_scalar

VECTOR_SIZE = tl.constexpr(8)  # consecutive logits that one thread holds
CHUNKS_PER_LOAD = tl.constexpr(4)  # statistics in a 128-bit load. `Row.chunk_count` is a multiple of it

# Words of `Workspace.header`.
CUTOFF_WORD, ROW_MAX_WORD, SCALE_WORD, SUM_EXP_WORD, DRAFT_LOGPROB_WORD = map(tl.constexpr, (0, 2, 3, 4, 5))
PIVOT_WORD, COUNTER_WORD, RETRY_COUNT_WORD, OVERRIDE_ERROR_WORD, HEADER_WORD_COUNT = map(
    tl.constexpr, (6, 8, 10, 11, 12)
)


class RowAdjustments(NamedTuple):
    """Each field is an empty tuple if it is compiled out. A table's pointer is that of this row."""

    bitmask: Any
    allowed: Any  # a request's `allowed_token_ids`, until the reduction combines it with the bitmask
    inline_bias: Any  # (ids, biases)
    dense: Any  # (bias, has_id_lists, has_overrides)


class Row(NamedTuple):
    index: Any
    outer: Any
    inner: Any
    logits_ptr: Any
    vocab_size: Any
    chunk_count: Any
    is_aligned: Any
    load_range: Any  # as long as one load in a kernel compiled for ALIGNED: a tuple can hold a constant only as a shape
    reverse: Any  # in a row of keys: whether the smallest values come first
    workspace: Workspace
    slot: Any  # the outer index of the row's settings
    adjustments: RowAdjustments


@triton.constexpr_function
def get_vector_width(dtype: tl.dtype, aligned: bool) -> int:
    """The logits of one 128-bit load, or of a whole vector if they are loaded one at a time."""
    return 128 // dtype.primitive_bitwidth if aligned else VECTOR_SIZE.value


@triton.jit
def locate_row(
    batch: Batch, adjustments: Adjustments, index: tl.tensor, ALIGNED: tl.constexpr = None, reverse: tl.tensor = None
) -> Row:
    """Kernels that stream whole rows are compiled for each ALIGNED. The others branch, which halves their variants.

    With `reverse`, loads give keys instead of floats.
    """
    layout, outer, inner = batch.layout, index.to(tl.uint32), tl.zeros(index.shape, tl.uint32)
    logits_ptr = batch.logits_ptr + compute_row_offset(layout, outer, inner)
    if len(index.shape) > 0 or layout.inner_count > 1:
        outer = index.to(tl.uint32) // layout.inner_count.to(tl.uint32)
        inner = index.to(tl.uint32) - outer * layout.inner_count.to(tl.uint32)
        logits_ptr = batch.logits_ptr + compute_row_offset(layout, outer, inner)
        if len(index.shape) == 0:
            if inner >= layout.first_draft.to(tl.uint32):
                inner -= layout.first_draft.to(tl.uint32)
                draft = Table(batch.draft_logits_ptr, layout.draft_outer_stride, layout.draft_inner_stride, 0)
                logits_ptr = draft.pointer + compute_row_offset(draft, outer, inner)
    vocab_size = layout.vocab_size.to(tl.int32)
    row = Row(
        index.to(tl.int64),
        outer,
        inner,
        logits_ptr,
        vocab_size,
        (vocab_size + (CHUNKS_PER_LOAD * CHUNK_SIZE - 1)) // (CHUNKS_PER_LOAD * CHUNK_SIZE) * CHUNKS_PER_LOAD,
        layout.is_aligned != 0 if ALIGNED is None else tl.full([], ALIGNED, tl.int1),
        tl.arange(0, 128 // batch.logits_ptr.dtype.element_ty.primitive_bitwidth if ALIGNED else 1),
        False if reverse is None else reverse != 0,
        locate_workspace(batch, index, reverse),
        outer,
        RowAdjustments((), (), (), ()),
    )
    return row if adjustments is None else attach_adjustments(row, adjustments, True)


@triton.jit
def attach_adjustments(row: Row, adjustments: Adjustments, IS_REDUCED: tl.constexpr) -> Row:
    """A history has overrides only once IS_REDUCED."""
    _, allowed, inline_bias, dense = row.adjustments
    slot, bitmask, history = row.slot, select_table_row(adjustments.bitmask, row), adjustments.history
    if len(adjustments.inline_bias) > 0:
        ids, biases = adjustments.inline_bias
        inline_bias = (select_table_row(ids, row), select_table_row(biases, row))
    entry_chunk_count = 0
    if len(history) > 0:
        slot = load_slot(history, row.outer)
        width = tl.where(load_column(history, slot, HAS_ALLOWED_MASK) != 0, 2 * row.chunk_count, -1)
        if IS_REDUCED:
            mask_ptr = tl.where(width < 0, bitmask.pointer, row.workspace.combined_mask)
            bitmask = Table(mask_ptr, 0, 0, tl.where(width < 0, bitmask.width, width))
            entry_chunk_count = load_scalar(history.chunk_counts_ptr + slot, history.recorder != ABSENT, 0)
        else:
            allowed = Table(history.requests.allowed_masks_ptr + slot * row.chunk_count * 2, 0, 0, width)
    if len(adjustments.dense) > 0:
        has_id_lists = adjustments.dense.has_id_lists != 0
        dense = (select_table_row(adjustments.dense.bias, row), has_id_lists, has_id_lists | (entry_chunk_count > 0))
    return Row(*row[:-2], slot, RowAdjustments(bitmask, allowed, inline_bias, dense))


@triton.jit
def locate_workspace(batch: Batch, index: tl.tensor, reverse: tl.tensor) -> Workspace:
    offsets = batch.sections
    words_ptr = batch.workspace_ptr + index.to(tl.int64) * offsets.word_count
    floats_ptr = words_ptr.to(tl.pointer_type(tl.float32))
    return Workspace(
        tl.multiple_of((floats_ptr if reverse is None else words_ptr) + offsets.maxima, 16),
        tl.multiple_of(floats_ptr + offsets.sums, 16),
        floats_ptr + offsets.raw_maxima,
        floats_ptr + offsets.raw_sums,
        tl.multiple_of(floats_ptr + offsets.min_noise, 16),
        words_ptr + offsets.chunk_list,
        words_ptr + offsets.token_list,
        words_ptr + offsets.header,
        words_ptr + offsets.override_index,
        words_ptr + offsets.override_vectors,
        tl.multiple_of(floats_ptr + offsets.override_biases, 16),
        words_ptr + offsets.combined_mask,
        tl.multiple_of(floats_ptr + offsets.overrides, 16),
        offsets.capacity.to(tl.int32),
        offsets.word_count,
    )


@triton.jit
def select_table_row(table: Table, row: Row) -> Table:
    return Table(locate_table_row(table, row), table.outer_stride, table.inner_stride, table.width.to(tl.int32))


@triton.jit
def locate_table_row(table: Table, row: Row) -> tl.tensor:
    return table.pointer + compute_row_offset(table, row.outer, row.inner)


@triton.jit
def locate_header(row: Row, WORD: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return (row.workspace.header + WORD).to(tl.pointer_type(DTYPE))


@triton.jit
def load_setting(setting: Setting, row: Row) -> tl.tensor:
    return load_setting_at(setting, row.slot, row.inner)


@triton.jit
def get_streaming_row_index() -> tl.tensor:
    """For a grid of (blocks, rows). Axis 1 is limited to 65,535, so more rows are folded into axis 2."""
    return tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
