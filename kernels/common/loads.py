"""Loads logits, with their adjustments applied. A *vector* is up to 8 consecutive logits, which stay in one thread.

The row's fields are scalars, or have one element for each vector.
"""

import triton
import triton.language as tl

from .history import add_bias, load_mask_words
from .keys import INF, float_to_key_with_nan, get_vector_bit
from .portable import DEFAULT_POLICY, count_bits, reduce_any, to_column, to_mask
from .rows import OVERRIDE_ERROR_WORD, VECTOR_SIZE, Row

NO_OVERRIDE = tl.constexpr(1 << 24)  # more than the vectors of any row
MAX_INLINE_BIAS_COUNT = tl.constexpr(8)


@triton.jit
def load_vectors(
    base_ptr: tl.tensor,
    start_ids: tl.tensor,
    limit: tl.tensor,
    other: tl.tensor,
    WIDTH: tl.constexpr,
    LOAD_SIZE: tl.constexpr,
    EVICTION: tl.constexpr = DEFAULT_POLICY,
) -> tl.tensor:
    """float32 `[start_ids, WIDTH]`, in loads of LOAD_SIZE elements. The layout is the same for every LOAD_SIZE."""
    COUNT: tl.constexpr = start_ids.shape[0]
    LOAD_COUNT: tl.constexpr = WIDTH // LOAD_SIZE if WIDTH > LOAD_SIZE else 1
    other = tl.cast(other, tl.float32)
    if LOAD_COUNT > 1:  # consecutive threads take consecutive loads, so the loads of one vector go COUNT apart
        start_ids = tl.ravel((start_ids // LOAD_SIZE)[None, :] + tl.arange(0, LOAD_COUNT)[:, None]) * LOAD_SIZE
        if len(base_ptr.shape) > 0:
            base_ptr = tl.ravel(tl.broadcast_to(base_ptr[None, :], [LOAD_COUNT, COUNT]))
    if len(other.shape) > 0:
        other = tl.permute(tl.reshape(other, [COUNT, LOAD_COUNT, WIDTH // LOAD_COUNT]), 1, 0, 2)
        other = tl.reshape(other, [COUNT * LOAD_COUNT] if WIDTH == LOAD_COUNT else [COUNT * LOAD_COUNT, LOAD_SIZE])
    if WIDTH == LOAD_COUNT:
        values = tl.load(base_ptr + start_ids, mask=start_ids < limit, other=other, eviction_policy=EVICTION)
    else:
        pointers = tl.multiple_of(
            to_column(base_ptr) + (start_ids[:, None] + tl.arange(0, LOAD_SIZE)[None, :]), [1, 16]
        )
        values = tl.load(pointers, mask=(start_ids < limit)[:, None], other=other, eviction_policy=EVICTION)
    if LOAD_COUNT > 1:
        values = tl.permute(tl.reshape(values, [LOAD_COUNT, COUNT, LOAD_SIZE]), 1, 0, 2)
    return tl.reshape(values, [COUNT, WIDTH]).to(tl.float32)


@triton.jit
def load_by_id(
    row: Row,
    base_ptr: tl.tensor,
    start_ids: tl.tensor,
    other: tl.tensor,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr = DEFAULT_POLICY,
) -> tl.tensor:
    """`load_vectors` for the row's logits or its dense bias, in loads as wide as their alignment allows."""
    LOAD_SIZE: tl.constexpr = min(WIDTH, 128 // base_ptr.dtype.element_ty.primitive_bitwidth)
    if WIDTH > 1 and row.is_aligned:
        values = load_vectors(base_ptr, start_ids, row.vocab_size, other, WIDTH, LOAD_SIZE, EVICTION)
    else:
        values = load_vectors(base_ptr, start_ids, row.vocab_size, other, WIDTH, 1, EVICTION)
    return values


@triton.jit
def load_raw_logits(
    row: Row, start_ids: tl.tensor, WIDTH: tl.constexpr, EVICTION: tl.constexpr = DEFAULT_POLICY
) -> tl.tensor:
    """WIDTH values from each of `start_ids`. Ids past the vocabulary get the value that is last in order."""
    if row.workspace.maxima.dtype.element_ty.is_floating():
        return load_by_id(row, row.logits_ptr, start_ids, -INF, WIDTH, EVICTION)
    else:
        values = load_by_id(row, row.logits_ptr, start_ids, tl.where(row.reverse, float("nan"), -INF), WIDTH, EVICTION)
        return float_to_key_with_nan(values, row.reverse)


@triton.jit
def load_logits(
    row: Row,
    start_ids: tl.tensor,
    WIDTH: tl.constexpr,
    EVICTION: tl.constexpr = DEFAULT_POLICY,
    inline_count: tl.tensor = None,
    raw: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:
    """The raw logits, unless they are given, and the adjusted ones. Only `inline_count` inline biases are added."""
    adjustments = row.adjustments
    # These loads come first, so that their latency overlaps that of the logits.
    if len(adjustments.bitmask) > 0:
        words = load_mask_words(adjustments.bitmask, start_ids >> 5)
    index_entries = load_override_index(row, start_ids)
    if raw is None:
        raw = load_raw_logits(row, start_ids, WIDTH, EVICTION)
    values = raw
    if len(adjustments.inline_bias) > 0:
        count = adjustments.inline_bias[0].width if inline_count is None else inline_count
        values = add_inline_bias(row, start_ids, values, count)
    if len(adjustments.dense) > 0:
        values = add_dense_bias(row, start_ids, values)
        if adjustments.dense[2]:
            values = load_overrides(row, find_override(index_entries, start_ids), start_ids, values, WIDTH)
    if len(adjustments.bitmask) > 0:
        values = apply_masks(row, start_ids, values, words)
    return raw, values


@triton.jit
def load_indexed_logits(row: Row, start_ids: tl.tensor, index_entries: tl.tensor) -> tl.tensor:
    """The adjusted logits of vectors whose `load_override_index` is given, so that no load waits for another."""
    if len(row.adjustments.dense) == 0:
        return load_logits(row, start_ids, VECTOR_SIZE)[1]
    else:
        words = load_mask_words(row.adjustments.bitmask, start_ids >> 5)
        overrides = find_override(index_entries, start_ids)
        values = load_overrides(row, overrides, start_ids, 0.0, VECTOR_SIZE)
        values = tl.where((overrides == NO_OVERRIDE)[:, None], load_raw_logits(row, start_ids, VECTOR_SIZE), values)
        # An override has its bias already. Past the row, the bias is 0.
        biased_ids = tl.where(overrides == NO_OVERRIDE, start_ids >> 3, row.chunk_count * VECTOR_SIZE) * VECTOR_SIZE
        return apply_masks(row, start_ids, add_dense_bias(row, biased_ids, values), words)


@triton.jit
def apply_masks(row: Row, start_ids: tl.tensor, values: tl.tensor, words: tl.tensor) -> tl.tensor:
    """`words` are those of the bitmask."""
    has_mask, allowed = row.adjustments.bitmask.width >= 0, row.adjustments.allowed
    if len(allowed) > 0:
        has_mask |= allowed.width >= 0
    if has_mask:
        if len(allowed) > 0:
            if allowed.width >= 0:
                words &= load_mask_words(allowed, start_ids >> 5)
        bits = words >> (start_ids & 31)
        values = tl.where((bits[:, None] & (1 << tl.arange(0, values.shape[1]))[None, :]) != 0, values, -INF)
    return values


@triton.jit
def load_tokens(row: Row, ids: tl.tensor) -> tl.tensor:
    """The adjusted logits of a vector of non-negative ids."""
    return tl.reshape(load_logits(row, ids, 1)[1], ids.shape)


@triton.jit
def load_token(row: Row, token: tl.tensor) -> tl.tensor:
    return tl.reshape(load_tokens(row, token + tl.arange(0, 1)), [])


@triton.jit
def add_inline_bias(row: Row, start_ids: tl.tensor, values: tl.tensor, count: tl.tensor) -> tl.tensor:
    ids, biases = row.adjustments.inline_bias
    index = 0
    while index < count:
        columns = tl.load(ids.pointer + index).to(tl.int32) - start_ids
        biased = add_bias(values, to_column(tl.load(biases.pointer + index)))
        values = tl.where(columns[:, None] == tl.arange(0, values.shape[1])[None, :], biased, values)
        index += 1
    return values


@triton.jit
def add_dense_bias(row: Row, start_ids: tl.tensor, values: tl.tensor) -> tl.tensor:
    bias = row.adjustments.dense[0]
    if bias.width >= 0:
        values = add_bias(values, load_by_id(row, bias.pointer, start_ids, 0.0, values.shape[1]))
    return values


@triton.jit
def load_override_index(row: Row, ids: tl.tensor) -> tl.tensor:
    if len(row.adjustments.dense) == 0:
        return tl.zeros_like(ids)
    else:
        limit = tl.where(row.adjustments.dense[2], row.vocab_size, 0)
        return tl.load(row.workspace.override_index + (ids >> 6), mask=ids < limit, other=0)


@triton.jit
def find_override(index_entries: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """The override that holds each id, or NO_OVERRIDE."""
    bit = get_vector_bit(ids)
    overrides = (index_entries >> 8) + count_bits(index_entries & (bit - 1))
    return tl.where((index_entries & bit) != 0, overrides, NO_OVERRIDE)


@triton.jit
def load_overrides(
    row: Row, overrides: tl.tensor, start_ids: tl.tensor, other: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    offsets = overrides * VECTOR_SIZE
    if WIDTH < VECTOR_SIZE:
        offsets += (start_ids & (VECTOR_SIZE - 1)) // WIDTH * WIDTH
    return load_vectors(row.workspace.overrides, offsets, NO_OVERRIDE * VECTOR_SIZE, other, WIDTH, 4)


@triton.jit
def store_overrides(row: Row, overrides: tl.tensor, values: tl.tensor) -> None:
    pointers = row.workspace.overrides + (overrides * VECTOR_SIZE)[:, None] + tl.arange(0, VECTOR_SIZE)[None, :]
    tl.store(pointers, values, mask=(overrides != NO_OVERRIDE)[:, None])


@triton.jit
def check_adjustments(row: Row, raise_on_invalid: tl.tensor) -> tl.tensor:
    """Whether each row's ids and penalties are valid. `build_overrides_kernel` has checked its own."""
    is_valid = tl.full(row.index.shape, 1, tl.int1)
    if len(row.adjustments.dense) > 0:
        has_id_lists = to_mask(row.adjustments.dense[1], row.index)
        is_valid = tl.load(row.workspace.header + OVERRIDE_ERROR_WORD, mask=has_id_lists, other=0) == 0
    if len(row.adjustments.inline_bias) > 0:
        id_table, value_table = row.adjustments.inline_bias
        if id_table.width > 0:
            columns = tl.arange(0, MAX_INLINE_BIAS_COUNT)[None, :]
            ids = tl.load(to_column(id_table.pointer) + columns, mask=columns < id_table.width, other=-1)
            values = tl.load(to_column(value_table.pointer) + columns, mask=columns < id_table.width, other=0.0)
            in_range = tl.min(((ids >= -1) & (ids < row.vocab_size)).to(tl.int32), 1) != 0
            ids = tl.where((ids >= 0) & (values != -INF), ids.to(tl.int32), -1 - columns)  # a ban may repeat any id
            pair_counts = tl.sum(tl.sum((ids[:, :, None] == ids[:, None, :]).to(tl.int32), 2), 1)
            is_distinct = pair_counts == MAX_INLINE_BIAS_COUNT
            is_valid &= tl.reshape(in_range & is_distinct, row.index.shape)
            if reduce_any(is_valid == 0) & (raise_on_invalid != 0):
                tl.device_assert(in_range, "fastsample: a bias id is not -1 or an id of the vocabulary")
                tl.device_assert(is_distinct, "fastsample: a bias id is repeated")
    return is_valid
