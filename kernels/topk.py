"""The first k values of each row, with NaN as the largest value and ties going to the lower index."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .collect_candidates import flag_block
from .common.arguments import Batch
from .common.blocks import load_block, locate_block
from .common.candidates import COLLECT_BLOCK_SIZE, load_candidates, locate_candidates
from .common.chunk_stats import load_thread_maxima
from .common.keys import INF_KEY, MIN_PACKED_KEY, NAN_KEY, pack_key, unpack_id
from .common.lists import UNLISTED, append_indices, load_packed_keys
from .common.portable import wait_for_inputs
from .common.registers import KeyRange, count_preceding, flag_prefix, get_key_range, pop_first_maximum, sort_descending
from .common.rows import Row, get_streaming_row_index, locate_row
from .common.selection import select_cutoff
from .common.small_topk import rank_top_tokens

RANK_BLOCK_SIZE = tl.constexpr(16)


class TopKOutputs(NamedTuple):
    k: Any
    is_sorted: Any
    values_ptr: Any
    indices_ptr: Any


@triton.jit
def select_small_topk_kernel(batch: Batch, reverse: tl.tensor, outputs: TopKOutputs) -> None:
    """A program for each row, after `reduce_chunks_kernel`, for k up to MAX_SMALL_K."""
    row = locate_row(batch, None, tl.program_id(0), reverse=reverse)
    wait_for_inputs()
    HALF_BLOCK: tl.constexpr = batch.logits_ptr.dtype.element_ty == tl.float32  # a whole one would spill
    top = rank_top_tokens(row, load_thread_maxima(row), outputs.k.to(tl.int32), get_lowest_key(row), HALF_BLOCK)
    store_results(outputs, row.logits_ptr, row.index, top.ranks, unpack_id(top.packed_keys), top.ranks < outputs.k)


@triton.jit
def rank_candidates_kernel(batch: Batch, reverse: tl.tensor, outputs: TopKOutputs, CAPACITY: tl.constexpr) -> None:
    """For small batches, after `collect_candidates_kernel`: each program ranks a few candidates against all."""
    row, start = locate_row(batch, None, tl.program_id(0), reverse=reverse), tl.program_id(1) * RANK_BLOCK_SIZE
    wait_for_inputs()
    list_ptr, count, _ = locate_candidates(row)
    if start < count:
        indices, all_indices = start + tl.arange(0, RANK_BLOCK_SIZE), tl.arange(0, CAPACITY)
        ids = tl.load(list_ptr + indices, mask=indices < count, other=row.vocab_size)
        all_ids = tl.load(list_ptr + all_indices, mask=all_indices < count, other=row.vocab_size)
        is_ahead = load_packed_keys(row, all_ids)[None, :] > load_packed_keys(row, ids)[:, None]
        ranks = tl.sum(is_ahead.to(tl.int32), 1)
        store_results(outputs, row.logits_ptr, row.index, ranks, ids, ranks < outputs.k)


@triton.jit
def select_candidates_kernel(batch: Batch, reverse: tl.tensor, outputs: TopKOutputs, CAPACITY: tl.constexpr) -> None:
    """A program for each row, after `collect_candidates_kernel`."""
    row = locate_row(batch, None, tl.program_id(0), reverse=reverse)
    rows = locate_row(batch, None, tl.program_id(0) + tl.arange(0, 1))
    wait_for_inputs()
    keys, ids, key_range = load_candidates(row, CAPACITY)
    if CAPACITY > 4096 or outputs.k <= CAPACITY // 4:
        select_and_sort(outputs, rows, rows.index >= 0, keys, ids, key_range, CAPACITY // 4)
    else:
        select_and_sort(outputs, rows, rows.index >= 0, keys, ids, key_range, CAPACITY // 2)


@triton.jit
def select_short_topk_kernel(
    batch: Batch,
    reverse: tl.tensor,
    outputs: TopKOutputs,
    SORT_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for ROWS rows. A SORT_SIZE of 0 takes the maximum k times, which is faster for a small k."""
    block = locate_block(batch, None, get_streaming_row_index(), 0, ROWS, BLOCK_SIZE, ALIGNED, reverse=reverse)
    rows = block.rows
    wait_for_inputs()
    keys = load_block(block)[0]
    if SORT_SIZE > 0:
        select_and_sort(outputs, rows, block.in_batch, keys, block.ids, get_key_range(rows), SORT_SIZE)
    else:
        rank = 0
        while rank < outputs.k:
            ids, keys = pop_first_maximum(keys, block.ids)
            store_results(outputs, rows.logits_ptr, rows.index, rank, ids, block.in_batch)
            rank += 1


@triton.jit
def select_and_sort(
    outputs: TopKOutputs,
    rows: Row,
    in_batch: tl.tensor,
    keys: tl.tensor,
    ids: tl.tensor,
    key_range: KeyRange,
    SORT_SIZE: tl.constexpr,
) -> None:
    """k is at most SORT_SIZE. The selected keys are compacted through the memory of the indices."""
    ROWS: tl.constexpr = keys.shape[0]
    k, packed_keys = outputs.k.to(tl.int32), pack_key(keys, ids)
    ranks = tl.broadcast_to(tl.arange(0, SORT_SIZE)[None, :], [ROWS, SORT_SIZE])
    is_stored = in_batch[:, None] & (ranks < k)
    sorted_count = rows.vocab_size
    if keys.shape[1] > SORT_SIZE:
        selected_ptr = (outputs.indices_ptr + rows.index * outputs.k)[:, None]
        is_top = flag_prefix(keys, None, k + tl.zeros([ROWS], tl.int32), key_range)
        offsets = tl.ravel(tl.where(is_top & in_batch[:, None], count_preceding(is_top), -1))
        pointers = tl.ravel(tl.broadcast_to(selected_ptr, keys.shape)) + offsets
        tl.store(pointers, tl.ravel(packed_keys), mask=offsets >= 0)
        tl.debug_barrier()
        packed_keys = tl.load(tl.ravel(selected_ptr + ranks), mask=tl.ravel(is_stored), other=MIN_PACKED_KEY)
        packed_keys = tl.reshape(packed_keys, [ROWS, SORT_SIZE])
        tl.debug_barrier()
        sorted_count = tl.where(outputs.is_sorted != 0, k, 1)
    top_ids = tl.ravel(unpack_id(sort_descending(packed_keys, sorted_count)))
    logits_ptr = tl.ravel(tl.broadcast_to(rows.logits_ptr[:, None], [ROWS, SORT_SIZE]))
    row_indices = tl.ravel(tl.broadcast_to(rows.index[:, None], [ROWS, SORT_SIZE]))
    store_results(outputs, logits_ptr, row_indices, tl.ravel(ranks), top_ids, tl.ravel(is_stored))


@triton.jit
def list_topk_kernel(batch: Batch, reverse: tl.tensor, k: tl.tensor, indices_ptr: tl.tensor) -> None:
    """A program for each row, after `reduce_chunks_kernel`, for any k. It writes the ids in ascending order."""
    row = locate_row(batch, None, tl.program_id(0), reverse=reverse)
    wait_for_inputs()
    unlisted, by_probability = tl.full([], UNLISTED, tl.int32), tl.full([], 0, tl.int1)
    floor_key, no_sum = pack_key(get_lowest_key(row), k - 1), tl.zeros([], tl.float32)
    cutoff_key = select_cutoff(row, None, k.to(tl.float64), by_probability, floor_key, no_sum, unlisted)[0]
    count = 0
    start = 0
    while start < row.vocab_size:
        words = flag_block(row, start, cutoff_key, EXACT=True)
        count = append_indices(indices_ptr + row.index * k, count, k.to(tl.int32), words, start, 32)
        start += COLLECT_BLOCK_SIZE


@triton.jit
def get_lowest_key(row: Row) -> tl.tensor:
    return tl.where(row.reverse, -NAN_KEY, -INF_KEY)


@triton.jit
def store_results(
    outputs: TopKOutputs, logits_ptr: tl.tensor, row_index: tl.tensor, ranks: tl.tensor, ids: tl.tensor, mask: tl.tensor
) -> None:
    # A key has neither the sign of a zero nor the payload of a NaN, so the values are loaded again.
    offsets = row_index * outputs.k + ranks
    tl.store(outputs.values_ptr + offsets, tl.load(logits_ptr + ids, mask=mask), mask=mask)
    tl.store(outputs.indices_ptr + offsets, ids, mask=mask)
