"""Reads the candidates that `collect_candidates_kernel` has listed: a superset of the top k, in one segment a block."""

import triton
import triton.language as tl

from .keys import NAN_KEY, float_to_key
from .loads import load_tokens
from .registers import KeyRange, count_at_most, get_key_range
from .rows import COUNTER_WORD, RETRY_COUNT_WORD, VECTOR_SIZE, Row

COLLECT_BLOCK_SIZE = tl.constexpr(8192)
MAX_SEGMENT_COUNT = tl.constexpr(256)


@triton.jit
def count_segments(row: Row) -> tl.tensor:
    return (row.vocab_size + (COLLECT_BLOCK_SIZE - 1)) // COLLECT_BLOCK_SIZE


@triton.jit
def locate_candidates(row: Row) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The list, its length, and whether it is the one of a retry, which is a single segment."""
    count, retry_count = tl.load(row.workspace.header + COUNTER_WORD), tl.load(row.workspace.header + RETRY_COUNT_WORD)
    is_retry = retry_count > 0
    list_ptr = row.workspace.token_list + tl.where(is_retry, row.workspace.capacity, 0)
    return list_ptr, tl.where(is_retry, retry_count, count), is_retry


@triton.jit
def load_candidates(row: Row, CAPACITY: tl.constexpr) -> tuple[tl.tensor, tl.tensor, KeyRange]:
    """The values and ids as `[1, CAPACITY]`, by ascending id whatever the order of the segments, and their range."""
    segments = tl.arange(0, MAX_SEGMENT_COUNT)
    in_row = segments < count_segments(row)
    offsets = tl.load(row.workspace.chunk_list + 2 * segments, mask=in_row, other=0)
    lengths = tl.load(row.workspace.chunk_list + 2 * segments + 1, mask=in_row, other=0)
    list_ptr, count, is_retry = locate_candidates(row)
    # Each thread gets runs of consecutive candidates, which makes a prefix sum over them cheap.
    RUN_LENGTH: tl.constexpr = min(CAPACITY // 256, VECTOR_SIZE)
    ends, indices = tl.cumsum(lengths, 0), tl.arange(0, CAPACITY)
    indices = indices % (CAPACITY // RUN_LENGTH) * RUN_LENGTH + indices // (CAPACITY // RUN_LENGTH)
    owners = tl.ravel(count_at_most(ends[None, :], indices[None, :], count_segments(row)))
    shifts = tl.where(is_retry, 0, tl.gather(offsets - (ends - lengths), owners, 0))
    ids = tl.load(list_ptr + indices + shifts, mask=indices < count, other=row.vocab_size)
    values = load_tokens(row, ids)
    keys = float_to_key(values)
    key_range = get_key_range(row, keys, tl.where(indices < count, keys, NAN_KEY))
    return order_runs(values, RUN_LENGTH), order_runs(ids, RUN_LENGTH), key_range


@triton.jit
def order_runs(values: tl.tensor, RUN_LENGTH: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.trans(tl.reshape(values, [RUN_LENGTH, values.numel // RUN_LENGTH])), [1, values.numel])
