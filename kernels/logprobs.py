"""The logprobs of given tokens and the entropy, and their gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common.arguments import Batch, Setting, Table
from .common.blocks import get_streaming_width, load_block, locate_block, store_block
from .common.keys import CHUNK_SIZE, INF, MAX_ID
from .common.loads import load_tokens
from .common.parts import MAX_PART_COUNT, MIN_LOG2_PROB, Sums, combine_parts, get_part_size, load_part_maxima
from .common.portable import reduce_any, reduce_max, to_column, to_mask, wait_for_inputs
from .common.probs import (
    LN_2,
    LOG2_E,
    Softmax,
    clamp_positive,
    compute_log2_prob,
    compute_log_prob,
    compute_scale,
    to_column_softmax,
)
from .common.registers import find_first_maximum, sort_descending
from .common.rows import Row, get_streaming_row_index, load_setting, locate_table_row
from .common.settings import check_row_max

# Where a row's statistics come from: `reduce_parts_kernel`, the row in registers, or its kept ids in registers.
PARTS, WHOLE_ROW, KEPT_IDS = map(tl.constexpr, range(3))

PADDING = tl.constexpr(-1)
IGNORED_LABEL = tl.constexpr(-100)


class LogprobOutputs(NamedTuple):
    logprobs_ptr: Any
    with_entropy: Any
    entropy_ptr: Any
    for_backward: Any
    row_max_ptr: Any
    log_sum_exp_ptr: Any


class GradientInputs(NamedTuple):
    """One value for each row in each. The two entropy pointers are read only if `with_entropy`."""

    row_max_ptr: Any
    log_sum_exp_ptr: Any
    tokens_ptr: Any
    token_grad_ptr: Any
    total_grad_ptr: Any
    with_entropy: Any
    entropy_ptr: Any
    entropy_grad_ptr: Any


@triton.jit
def compute_logprobs_kernel(
    batch: Batch,
    temperature: Setting,
    raise_on_invalid: tl.tensor,
    tokens: Table,
    kept: Table,
    outputs: LogprobOutputs,
    SOURCE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for ROWS rows. A padding row, whose tokens are all -1 or -100, is valid whatever it holds."""
    WIDTH: tl.constexpr = get_streaming_width(batch.logits_ptr.dtype.element_ty, ROWS, ALIGNED)
    block = locate_block(batch, None, get_streaming_row_index(), 0, ROWS, BLOCK_SIZE, ALIGNED, WIDTH)
    rows = block.rows
    if SOURCE != PARTS:
        wait_for_inputs()
    row_temperature = load_setting(temperature, rows)
    scale, is_greedy = compute_scale(row_temperature), row_temperature == 0
    if SOURCE == PARTS:
        wait_for_inputs()
    if SOURCE == WHOLE_ROW:
        ids, values = block.ids, load_block(block, "evict_first")[0]
    is_padding, is_valid = check_tokens(rows, tokens, raise_on_invalid)
    raises = (raise_on_invalid != 0) & (is_padding == 0)
    if SOURCE == KEPT_IDS:
        ids, valid_ids = load_kept_ids(rows, kept, tokens, raises, BLOCK_SIZE)
        values = load_tokens(block.vectors, tl.ravel(ids))[None, :]
        is_valid &= valid_ids
    argmax = tl.zeros([ROWS], tl.int32)
    if SOURCE == PARTS:
        sums = combine_parts(block.vectors, tl.reshape(scale, []), outputs.with_entropy != 0)
        softmax = Softmax(tl.broadcast_to(sums.softmax.row_max, [ROWS]), scale)
        if reduce_any(is_greedy):
            argmax += find_argmax_in_parts(block.vectors, sums.softmax.row_max)
    else:
        softmax = Softmax(reduce_max(values, 1), scale)
        log2_probs = compute_log2_prob(to_column_softmax(softmax), values)
        probs = tl.exp2(log2_probs)
        sums = Sums(softmax, tl.sum(probs, 1), tl.sum(probs * tl.maximum(log2_probs, MIN_LOG2_PROB), 1))
        if reduce_any(is_greedy):
            argmax = find_first_maximum(values, ids)

    valid_temperature = (row_temperature >= 0) & (row_temperature < INF)
    if reduce_any(raises & (valid_temperature == 0)):
        tl.device_assert(
            valid_temperature | is_padding, "fastsample: a row's temperature must be finite and at least 0"
        )
    is_valid &= check_row_max(softmax.row_max, raises) & valid_temperature & (is_padding == 0)
    fallback = tl.where(is_padding, 0.0, float("nan"))
    log_sum_exp = tl.where(is_greedy, 0.0, tl.log(sums.sum_exp))
    start = 0
    while start < tokens.width:
        columns, scored = load_token_block(rows, tokens, start)
        is_scored = (is_valid != 0)[:, None] & (scored >= 0)
        logits = tl.load(rows.logits_ptr[:, None] + scored, mask=is_scored, other=0.0).to(tl.float32)
        logprobs = compute_log_prob(to_column_softmax(softmax), logits) - log_sum_exp[:, None]
        logprobs = tl.where(is_greedy[:, None] & (scored != argmax[:, None]), -INF, logprobs)
        logprobs = tl.where(is_scored, logprobs, tl.where(is_valid, 0.0, fallback)[:, None])
        pointers = outputs.logprobs_ptr + rows.index[:, None] * tokens.width + columns
        tl.store(pointers, logprobs, mask=block.in_batch[:, None] & (columns < tokens.width))
        start += columns.shape[1]
    if outputs.with_entropy != 0:
        entropy = tl.where(is_greedy, 0.0, log_sum_exp - sums.moment / sums.sum_exp * LN_2)
        tl.store(outputs.entropy_ptr + rows.index, tl.where(is_valid, entropy, fallback), mask=block.in_batch)
    if outputs.for_backward != 0:
        tl.store(outputs.row_max_ptr + rows.index, softmax.row_max, mask=block.in_batch)
        tl.store(
            outputs.log_sum_exp_ptr + rows.index, tl.where(is_valid, log_sum_exp, float("nan")), mask=block.in_batch
        )


@triton.jit
def load_token_block(rows: Row, tokens: Table, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The next columns of `tokens`, and their ids. IGNORED_LABEL becomes PADDING."""
    COLUMNS: tl.constexpr = 32 if rows.index.shape[0] == 1 else 1
    columns = start + tl.arange(0, COLUMNS)[None, :]
    ids = tl.load(locate_table_row(tokens, rows)[:, None] + columns, mask=columns < tokens.width, other=PADDING)
    return columns, tl.where(ids == IGNORED_LABEL, PADDING, ids)


@triton.jit
def check_tokens(rows: Row, tokens: Table, raise_on_invalid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Whether each row is padding, and whether its tokens are in range."""
    kinds = tl.zeros(rows.index.shape, tl.int32)  # the highest of 0 for padding, 1 for a token and 2 for any other id
    start = 0
    while start < tokens.width:
        columns, ids = load_token_block(rows, tokens, start)
        block_kinds = tl.where((ids >= 0) & (ids < rows.vocab_size), 1, tl.where(ids == PADDING, 0, 2))
        kinds = tl.maximum(kinds, tl.max(block_kinds, 1))
        start += columns.shape[1]
    if reduce_any(kinds == 2) & (raise_on_invalid != 0):
        tl.device_assert(kinds < 2, "fastsample: a token is not -1, -100 or an id of the vocabulary")
    return (kinds == 0) & (tokens.width > 0), kinds < 2


@triton.jit
def load_kept_ids(
    rows: Row, kept: Table, tokens: Table, raises: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One row's distinct kept ids, padded with the vocabulary size, and whether they are valid for its one token."""
    columns = tl.arange(0, BLOCK_SIZE)
    ids = tl.load(locate_table_row(kept, rows)[:, None] + columns, mask=columns[None, :] < kept.width, other=PADDING)
    token = tl.load(locate_table_row(tokens, rows), mask=to_mask(tokens.width > 0, rows.index), other=PADDING)
    is_id = (ids >= 0) & (ids < rows.vocab_size)
    in_range = tl.min((is_id | (ids == PADDING) | (ids == IGNORED_LABEL)).to(tl.int32), 1) != 0
    has_token = tl.max((is_id & ((ids == token[:, None]) | (tokens.width == 0))).to(tl.int32), 1) != 0
    if reduce_any(raises & ((in_range & has_token) == 0)):
        tl.device_assert(in_range, "fastsample: a kept id is not -1 or an id of the vocabulary")
        tl.device_assert(has_token, "fastsample: a row's kept list is empty, or its token is not in it")
    ids = tl.ravel(sort_descending(tl.where(is_id, ids, -1).to(tl.int32), kept.width))
    is_repeat = (columns > 0) & (ids == tl.gather(ids, tl.maximum(columns - 1, 0), 0))
    return tl.where((ids < 0) | is_repeat, rows.vocab_size, ids)[None, :], in_range & has_token


@triton.jit
def find_argmax_in_parts(row: Row, row_max: tl.tensor) -> tl.tensor:
    parts = tl.where(load_part_maxima(row)[0] == row_max, tl.arange(0, MAX_PART_COUNT), MAX_PART_COUNT)
    start = tl.min(parts, 0) * get_part_size(row)
    argmax = tl.full([], MAX_ID, tl.int32)
    while (argmax == MAX_ID) & (start < row.vocab_size):
        ids = start + tl.arange(0, 8 * CHUNK_SIZE)
        argmax = tl.min(tl.where(load_tokens(row, ids) == row_max, ids, MAX_ID), 0)
        start += 8 * CHUNK_SIZE
    return argmax


@triton.jit
def write_gradient_kernel(
    batch: Batch,
    temperature: Setting,
    inputs: GradientInputs,
    kept: Table,
    output: Table,
    KEPT_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for each block. `output` may be the logits. With a KEPT_SIZE, only the kept ids have a gradient."""
    WIDTH: tl.constexpr = get_streaming_width(batch.logits_ptr.dtype.element_ty, ROWS, ALIGNED)
    start = tl.program_id(0) * BLOCK_SIZE
    block = locate_block(batch, None, get_streaming_row_index(), start, ROWS, BLOCK_SIZE, ALIGNED, WIDTH)
    row = block.vectors
    output_ptr = locate_table_row(output, row)
    wait_for_inputs()
    if KEPT_SIZE == 0:
        ids = block.start_ids[:, None] + tl.arange(0, WIDTH)[None, :]
        values = tl.reshape(load_block(block)[0], ids.shape)
        store_block(block, output_ptr, compute_gradient(row, temperature, inputs, ids, values))
    else:
        columns = tl.arange(0, KEPT_SIZE)
        ids = tl.load(locate_table_row(kept, row) + columns, mask=columns < kept.width, other=PADDING)
        in_block = (ids >= start) & (ids < tl.minimum(start + BLOCK_SIZE, row.vocab_size)) & block.in_batch
        values = tl.load(row.logits_ptr + ids, mask=in_block, other=0.0).to(tl.float32)
        gradient = compute_gradient(row, temperature, inputs, ids, values)
        tl.debug_barrier()
        store_block(block, output_ptr, tl.zeros([1, BLOCK_SIZE], tl.float32))
        tl.debug_barrier()
        tl.store(output_ptr + ids, gradient, mask=in_block)


@triton.jit
def compute_gradient(
    row: Row, temperature: Setting, inputs: GradientInputs, ids: tl.tensor, values: tl.tensor
) -> tl.tensor:
    """0 in a row that is greedy, invalid or padding."""
    index, row_temperature = to_column(row.index), to_column(load_setting(temperature, row))
    softmax = Softmax(tl.load(inputs.row_max_ptr + index), compute_scale(row_temperature))
    log_sum_exp, token = tl.load(inputs.log_sum_exp_ptr + index), tl.load(inputs.tokens_ptr + index).to(tl.int32)
    with_entropy = to_mask(inputs.with_entropy != 0, index)
    entropy = tl.load(inputs.entropy_ptr + index, mask=with_entropy, other=0.0)
    entropy_grad = tl.load(inputs.entropy_grad_ptr + index, mask=with_entropy, other=0.0)
    token_grad, total_grad = tl.load(inputs.token_grad_ptr + index), tl.load(inputs.total_grad_ptr + index)

    log2_probs = tl.maximum(compute_log2_prob(softmax, values), MIN_LOG2_PROB) - log_sum_exp * LOG2_E
    slopes = log2_probs * (entropy_grad * LN_2) + (total_grad + entropy_grad * entropy)
    gradient = tl.where(ids == token, token_grad, 0.0) - tl.exp2(log2_probs) * slopes
    floor = tl.where((log_sum_exp == log_sum_exp) & (row_temperature > 0), -INF, float("nan"))  # no value is above NaN
    return tl.where(values > floor, gradient * (1.0 / clamp_positive(row_temperature)), 0.0)
