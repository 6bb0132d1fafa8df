"""Turns id lists (a sparse bias, and the histories of penalties) into logit overrides, which a load can look up.

An override holds the adjusted logits of one vector that has a listed id, so time and memory follow the lists' length.
Until its logits are stored, it holds a counter for each token.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .common.arguments import Adjustments, Batch, PenaltySettings, SparseBias, Table
from .common.history import PenaltyValues, add_bias, apply_penalties, make_penalty_values
from .common.keys import INF, get_vector_bit
from .common.lists import CHUNK_BLOCK_SIZE, THREAD_COUNT
from .common.loads import (
    NO_OVERRIDE,
    add_dense_bias,
    find_override,
    load_override_index,
    load_raw_logits,
    load_vectors,
    store_overrides,
)
from .common.portable import count_bits, wait_for_inputs
from .common.probs import FLOAT_TINY
from .common.rows import OVERRIDE_ERROR_WORD, VECTOR_SIZE, Row, load_setting, locate_row, locate_table_row

# A counter has these flags below the token's count in `generated`.
IN_PROMPT, IS_BIASED, IS_BANNED, COUNT_UNIT = map(tl.constexpr, (1, 2, 4, 8))

# These differ because Triton would give a gather the layout of any wider access with as many elements.
CLEAR_BLOCK_SIZE = tl.constexpr(8192)
ID_BLOCK_SIZE = tl.constexpr(1024)
OVERRIDE_BLOCK_SIZE = tl.constexpr(512)


class IdLists(NamedTuple):
    bias: SparseBias
    generated: Table
    prompt: Table


@triton.jit
def build_overrides_kernel(
    batch: Batch, adjustments: Adjustments, lists: IdLists, penalties: PenaltySettings, raise_on_invalid: tl.tensor
) -> None:
    """A program for each row."""
    row = locate_row(batch, adjustments, tl.program_id(0))
    wait_for_inputs()
    repetition, presence = load_setting(penalties.repetition, row), load_setting(penalties.presence, row)
    frequency = load_setting(penalties.frequency, row)
    clear_words(row.workspace.override_index, row.chunk_count)
    out_of_range = mark_vectors(row, lists.bias.ids) | mark_vectors(row, lists.generated)
    out_of_range |= mark_vectors(row, lists.prompt)
    tl.debug_barrier()
    count = assign_override_indices(row)
    clear_words(row.workspace.overrides.to(tl.pointer_type(tl.int32)), count * VECTOR_SIZE)
    is_repeated = record_bias(row, lists.bias)
    count_history(row, lists.generated, COUNT_UNIT)
    count_history(row, lists.prompt, IN_PROMPT)
    write_overrides(row, count, make_penalty_values(repetition, presence, frequency), lists.bias.ids.width > 0)

    valid_ids, is_distinct = tl.split(tl.max(tl.join(out_of_range, is_repeated).to(tl.int32), 0) == 0)
    valid_penalties = (
        (repetition >= FLOAT_TINY) & (repetition < INF) & (tl.abs(presence) < INF) & (tl.abs(frequency) < INF)
    )
    is_invalid = (valid_ids & is_distinct & valid_penalties) == 0
    tl.store(row.workspace.header + OVERRIDE_ERROR_WORD, is_invalid.to(tl.int32))
    if is_invalid & (raise_on_invalid != 0):
        tl.device_assert(valid_ids, "fastsample: a bias, generated or prompt id is not -1 or an id of the vocabulary")
        tl.device_assert(is_distinct, "fastsample: a bias id is repeated")
        tl.device_assert(valid_penalties, "fastsample: penalties must be finite, and repetition above 0")


@triton.jit
def clear_words(words_ptr: tl.tensor, count: tl.tensor) -> None:
    start = 0
    while start < count:
        indices = start + tl.arange(0, CLEAR_BLOCK_SIZE)
        tl.store(words_ptr + indices, 0, mask=indices < count)
        start += CLEAR_BLOCK_SIZE
    tl.debug_barrier()


@triton.jit
def load_table_ids(row: Row, table: Table, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The ids, with `row.vocab_size` for padding and for those out of range; and flags on the latter."""
    indices = start + tl.arange(0, ID_BLOCK_SIZE)
    ids = tl.load(locate_table_row(table, row) + indices, mask=indices < table.width, other=-1)
    in_range = (ids >= 0) & (ids < row.vocab_size)
    return tl.where(in_range, ids, row.vocab_size).to(tl.int32), (in_range == 0) & (ids != -1)


@triton.jit
def mark_vectors(row: Row, table: Table) -> tl.tensor:
    """Set the index bit of each vector that has a listed id. Returns flags on ids out of range."""
    any_out_of_range = tl.zeros([ID_BLOCK_SIZE], tl.int1)
    start = 0
    while start < table.width:
        ids, out_of_range = load_table_ids(row, table, start)
        bits = get_vector_bit(ids)
        tl.atomic_or(row.workspace.override_index + (ids >> 6), bits, mask=ids < row.vocab_size, sem="relaxed")
        any_out_of_range |= out_of_range
        start += ID_BLOCK_SIZE
    return any_out_of_range


@triton.jit
def assign_override_indices(row: Row) -> tl.tensor:
    """Give each chunk the index of its first override, and return the number of overrides."""
    count = 0
    start = 0
    while start < row.chunk_count:
        chunks = start + tl.arange(0, CHUNK_BLOCK_SIZE)
        bits = tl.load(row.workspace.override_index + chunks, mask=chunks < row.chunk_count, other=0)
        counts = tl.reshape(count_bits(bits), [CHUNK_BLOCK_SIZE // THREAD_COUNT, THREAD_COUNT])
        thread_counts = tl.sum(counts, 0)
        thread_starts = count + tl.cumsum(thread_counts, 0) - thread_counts
        starts = tl.ravel(thread_starts[None, :] + tl.cumsum(counts, 0) - counts)
        tl.store(row.workspace.override_index + chunks, (starts << 8) | bits, mask=chunks < row.chunk_count)
        count += tl.sum(thread_counts, 0)
        start += CHUNK_BLOCK_SIZE
    return count


@triton.jit
def register_ids(row: Row, ids: tl.tensor) -> tl.tensor:
    """Store which vector each id's override stands for, and return the id's offset in the overrides."""
    overrides = find_override(load_override_index(row, ids), ids)
    tl.store(row.workspace.override_vectors + overrides, ids >> 3, mask=ids < row.vocab_size)
    return overrides * VECTOR_SIZE + (ids & 7)


@triton.jit
def count_history(row: Row, table: Table, AMOUNT: tl.constexpr) -> None:
    counters_ptr = row.workspace.overrides.to(tl.pointer_type(tl.int32))
    start = 0
    while start < table.width:
        ids = load_table_ids(row, table, start)[0]
        if AMOUNT == COUNT_UNIT:
            tl.atomic_add(counters_ptr + register_ids(row, ids), AMOUNT, mask=ids < row.vocab_size, sem="relaxed")
        else:
            tl.atomic_or(counters_ptr + register_ids(row, ids), AMOUNT, mask=ids < row.vocab_size, sem="relaxed")
        start += ID_BLOCK_SIZE
    tl.debug_barrier()


@triton.jit
def record_bias(row: Row, bias: SparseBias) -> tl.tensor:
    """Returns flags on ids that are biased twice. A ban may repeat any id."""
    counters_ptr = row.workspace.overrides.to(tl.pointer_type(tl.int32))
    any_repeated = tl.zeros([ID_BLOCK_SIZE], tl.int1)
    start = 0
    while start < bias.ids.width:
        ids = load_table_ids(row, bias.ids, start)[0]
        is_listed, offsets = ids < row.vocab_size, register_ids(row, ids)
        values_ptr = locate_table_row(bias.biases, row) + start
        values = tl.load(values_ptr + tl.arange(0, ID_BLOCK_SIZE), mask=is_listed, other=-INF)
        flags = tl.where(values == -INF, IS_BANNED, IS_BIASED)
        previous = tl.atomic_or(counters_ptr + offsets, flags, mask=is_listed, sem="relaxed")
        is_repeated = (values != -INF) & ((previous & IS_BIASED) != 0)
        tl.store(row.workspace.override_biases + offsets, values, mask=(values != -INF) & (is_repeated == 0))
        any_repeated |= is_repeated
        start += ID_BLOCK_SIZE
    tl.debug_barrier()
    return any_repeated


@triton.jit
def write_overrides(row: Row, count: tl.tensor, penalties: PenaltyValues, has_sparse_bias: tl.tensor) -> None:
    workspace, limit = row.workspace, count * VECTOR_SIZE
    start = 0
    while start < count:
        overrides = start + tl.arange(0, OVERRIDE_BLOCK_SIZE)
        past_row = row.chunk_count * VECTOR_SIZE
        start_ids = (
            tl.load(workspace.override_vectors + overrides, mask=overrides < count, other=past_row) * VECTOR_SIZE
        )
        values = add_dense_bias(row, start_ids, load_raw_logits(row, start_ids, VECTOR_SIZE))
        counters = load_vectors(workspace.overrides, overrides * VECTOR_SIZE, limit, 0.0, VECTOR_SIZE, 4)
        counters = counters.to(tl.int32, bitcast=True)
        if has_sparse_bias:
            biases = load_vectors(workspace.override_biases, overrides * VECTOR_SIZE, limit, 0.0, VECTOR_SIZE, 4)
            values = tl.where((counters & IS_BIASED) != 0, add_bias(values, biases), values)
            values = tl.where((counters & IS_BANNED) != 0, -INF, values)
        tl.debug_barrier()
        values = apply_penalties(values, counters >> 3, (counters & IN_PROMPT) != 0, penalties)
        store_overrides(row, tl.where(overrides < count, overrides, NO_OVERRIDE), values)
        start += OVERRIDE_BLOCK_SIZE
