"""What a per-row program computes from the chunk statistics alone."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .keys import CHUNK_SIZE, MAX_ID, float_to_key
from .lists import (
    CHUNK_BLOCK_SIZE,
    THREAD_COUNT,
    can_reach_cutoff,
    get_lowest_value,
    load_chunk_maxima,
    make_chunk_block,
    make_thread_indices,
    sum_by_thread,
)
from .loads import load_tokens
from .portable import compute_maximum_with_nan, reduce_max, sum_to_scalar
from .probs import Softmax, compute_prob, estimate_log2
from .rows import CHUNKS_PER_LOAD, Row

TAIL_RATIO = tl.constexpr(8.0)  # language models have about 4, and too low a value costs a search


class ThreadMaxima(NamedTuple):
    """The highest maximum of each thread's chunks, and the first chunk that has it."""

    maxima: Any
    chunks: Any


@triton.jit
def load_thread_maxima(row: Row) -> ThreadMaxima:
    maxima = tl.full([THREAD_COUNT], get_lowest_value(row), row.workspace.maxima.dtype.element_ty)
    best_chunks = tl.arange(0, THREAD_COUNT)
    start = 0
    while start < row.chunk_count:
        # Likely tokens cluster in consecutive chunks, so those go to different threads. A wide load would not do that.
        scalar_loads = tl.max_contiguous(start + tl.arange(0, CHUNK_BLOCK_SIZE), 1)
        chunks = start + make_thread_indices(CHUNK_BLOCK_SIZE)
        block = tl.reshape(load_chunk_maxima(row, scalar_loads), chunks.shape)
        best = reduce_max(block, 0)
        best_chunks = tl.where(best > maxima, tl.min(tl.where(block == best[None, :], chunks, MAX_ID), 0), best_chunks)
        maxima = compute_maximum_with_nan(maxima, best)
        start += CHUNK_BLOCK_SIZE
    return ThreadMaxima(maxima, best_chunks)


@triton.jit
def find_argmax(row: Row, thread_maxima: ThreadMaxima, row_max: tl.tensor) -> tl.tensor:
    chunk = tl.min(tl.where(thread_maxima.maxima == row_max, thread_maxima.chunks, MAX_ID), 0)
    ids = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    return tl.min(tl.where(load_tokens(row, ids) == row_max, ids, MAX_ID), 0)


@triton.jit
def load_chunk_sums(row: Row, chunks: tl.tensor) -> tl.tensor:
    return tl.load(row.workspace.sums + chunks, mask=chunks < row.chunk_count, other=0.0)


@triton.jit
def sum_chunk_probs(row: Row, softmax: Softmax, cutoff_key: tl.tensor) -> tl.tensor:
    """The sum over all tokens of the chunks that reach the cutoff, or with None, of the row."""
    thread_sums = tl.zeros([THREAD_COUNT], tl.float64)
    start = 0
    while start < row.chunk_count:
        chunks = make_chunk_block(start)
        maxima = load_chunk_maxima(row, chunks)
        sums = compute_prob(softmax, maxima) * load_chunk_sums(row, chunks)
        if cutoff_key is not None:
            sums = tl.where(can_reach_cutoff(cutoff_key, chunks, maxima), sums, 0.0)
        thread_sums += sum_by_thread(sums).to(tl.float64)
        start += CHUNK_BLOCK_SIZE
    return sum_to_scalar(thread_sums.to(tl.float32))


@triton.jit
def estimate_nucleus_cutoff(row: Row, softmax: Softmax, total: tl.tensor, nucleus_fraction: tl.tensor) -> tl.tensor:
    """A cutoff that probably contains the nucleus, and on a model's rows about half as many tokens again.

    It bisects on a probability. A chunk that reaches it is assumed to have TAIL_RATIO times that in tokens below it.
    """
    max_probs = tl.zeros([CHUNK_BLOCK_SIZE // CHUNKS_PER_LOAD, CHUNKS_PER_LOAD], tl.float32)
    sums = tl.zeros([CHUNK_BLOCK_SIZE // CHUNKS_PER_LOAD, CHUNKS_PER_LOAD], tl.float32)
    start = 0
    while start < row.chunk_count:  # chunks that are CHUNK_BLOCK_SIZE apart are merged
        chunks = make_chunk_block(start)
        probs = compute_prob(softmax, load_chunk_maxima(row, chunks))
        max_probs = tl.maximum(max_probs, probs)
        sums += probs * load_chunk_sums(row, chunks)
        start += CHUNK_BLOCK_SIZE
    to_integer = 2.0**24 / total  # a warp adds integers in one instruction
    # A nucleus that is short enough to list ends within a factor of 2**16 of the sum that it excludes.
    step = 8.0
    log2_level = tl.minimum(estimate_log2((1 - nucleus_fraction) * total), 0.0) - 2 * step
    while step >= 0.25:
        level = tl.exp2(log2_level + step)
        ahead = sum_by_thread(tl.where(max_probs >= level, tl.maximum(max_probs, sums - level * TAIL_RATIO), 0.0))
        log2_level += tl.where(tl.sum((ahead * to_integer).to(tl.int32), 0) >= nucleus_fraction * 2.0**24, step, 0.0)
        step *= 0.5
    value = softmax.row_max + log2_level * (2 / softmax.scale)
    return float_to_key(tl.where(value < softmax.row_max, value, softmax.row_max)).to(tl.int64) << 32
