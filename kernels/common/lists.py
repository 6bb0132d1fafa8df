"""The two lists in a row's workspace: the chunks to load, and the tokens selected from them. Neither is sorted.

A per-row program has THREAD_COUNT threads. Its tensors are `[n, THREAD_COUNT]`, so a sum over axis 0 stays in each
thread. The token list holds list offsets: CHUNK_SIZE times an index in the chunk list, plus an offset in that chunk.
Code that rewrites a list has a barrier before it, since other warps may still be reading, and one after it.
"""

import triton
import triton.language as tl

from .keys import (
    CHUNK_SIZE,
    INF,
    MIN_KEY,
    MIN_PACKED_KEY,
    get_threshold,
    pack_key,
    round_cutoff_to_chunk,
    unpack_id,
    unpack_value,
)
from .loads import load_logits, load_tokens
from .portable import count_bits
from .rows import CHUNKS_PER_LOAD, VECTOR_SIZE, Row, RowAdjustments

THREAD_COUNT = tl.constexpr(256)
CHUNK_BLOCK_SIZE = tl.constexpr(2048)  # chunks whose statistics are loaded at once
CHUNKS_PER_BLOCK = tl.constexpr(128)  # chunks whose logits are loaded at once: 32 flags, or one word, for each thread
UNLISTED = tl.constexpr(0x7FFFFFFF)  # the length of a token list that is incomplete


@triton.jit
def make_thread_indices(COUNT: tl.constexpr) -> tl.tensor:
    """0 to COUNT - 1, as `[n, THREAD_COUNT]`."""
    return tl.arange(0, COUNT // THREAD_COUNT)[:, None] * THREAD_COUNT + tl.arange(0, THREAD_COUNT)[None, :]


@triton.jit
def group_by_thread(block: tl.tensor) -> tl.tensor:
    """`[vectors, width]` as `[n, THREAD_COUNT, width]`. No data moves."""
    return tl.reshape(block, [block.shape[0] // THREAD_COUNT, THREAD_COUNT, block.shape[1]])


@triton.jit
def sum_by_thread(block: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(group_by_thread(block), 2), 0)


@triton.jit
def sum_flagged_by_thread(flags: tl.tensor, probs: tl.tensor) -> tl.tensor:
    """Multiplying by the flags takes one instruction less than selecting."""
    return sum_by_thread(tl.where(flags, 1.0, 0.0) * probs)


@triton.jit
def make_chunk_block(start: tl.tensor) -> tl.tensor:
    """CHUNK_BLOCK_SIZE chunks from `start`, as `[loads, CHUNKS_PER_LOAD]`."""
    loads = start // CHUNKS_PER_LOAD + tl.arange(0, CHUNK_BLOCK_SIZE // CHUNKS_PER_LOAD)
    return loads[:, None] * CHUNKS_PER_LOAD + tl.arange(0, CHUNKS_PER_LOAD)[None, :]


@triton.jit
def pack_flags(block: tl.tensor) -> tl.tensor:
    """Flags `[vectors, width]`, or floats that are 0 or 1, as one word for each thread."""
    # A float comparison and a multiply-add take fewer instructions than a predicate, a select and an or.
    ones = group_by_thread(block if block.dtype.is_floating() else tl.where(block, 1.0, 0.0))
    vector_bits = tl.sum(ones * (1 << tl.arange(0, ones.shape[2])).to(tl.float32)[None, None, :], 2).to(tl.int32)
    return tl.sum(vector_bits << (tl.arange(0, ones.shape[0]) * ones.shape[2])[:, None], 0)


@triton.jit
def count_flags(words: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number of flags in the threads before each, in all threads, and in the thread that has the most."""
    counts = count_bits(words)
    ends = tl.cumsum(counts, 0)
    total, max_count = tl.split(tl.max(tl.join(ends, counts), 0))
    return ends - counts, total, max_count


@triton.jit
def store_flag_indices(
    pointers: tl.tensor, words: tl.tensor, max_count: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Each thread stores `start` plus the flat index of its flags. Popping them takes far fewer stores than masks."""
    start_ids = start + tl.arange(0, words.shape[0]) % THREAD_COUNT * WIDTH
    while max_count > 0:
        rest = words & (words - 1)
        bit = ((words ^ rest).to(tl.uint32).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
        tl.store(pointers, start_ids + bit + (bit & -WIDTH) * (THREAD_COUNT - 1), mask=words != 0)
        words = rest
        pointers += 1
        max_count -= 1


@triton.jit
def append_indices(
    list_ptr: tl.tensor, count: tl.tensor, capacity: tl.tensor, words: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """Append the index of each flag if they all fit, and return the new length either way.

    `words` may have several sets of THREAD_COUNT, which are appended in that order.
    """
    offsets, added, max_count = count_flags(words)
    max_count = tl.where(count + added <= capacity, max_count, 0)
    store_flag_indices(list_ptr + (count + offsets), words, max_count, start, WIDTH)
    return count + added


@triton.jit
def load_chunk_maxima(row: Row, chunks: tl.tensor) -> tl.tensor:
    return tl.load(row.workspace.maxima + chunks, mask=chunks < row.chunk_count, other=get_lowest_value(row))


@triton.jit
def get_lowest_value(row: Row) -> tl.tensor:
    DTYPE: tl.constexpr = row.workspace.maxima.dtype.element_ty
    return tl.full([], MIN_KEY if DTYPE.is_int() else -INF, DTYPE)


@triton.jit
def can_reach_cutoff(cutoff_key: tl.tensor, chunks: tl.tensor, maxima: tl.tensor) -> tl.tensor:
    return maxima >= get_threshold(cutoff_key, chunks * CHUNK_SIZE, maxima)


@triton.jit
def append_chunks(row: Row, count: tl.tensor, words: tl.tensor, start: tl.tensor) -> tl.tensor:
    return append_indices(row.workspace.chunk_list, count, 2 * row.chunk_count, words, start, CHUNKS_PER_LOAD)


@triton.jit
def list_chunks(row: Row, cutoff_key: tl.tensor) -> tl.tensor:
    """List the chunks that reach the cutoff, and return their number."""
    tl.debug_barrier()
    count = 0
    start = 0
    while start < row.chunk_count:
        chunks = make_chunk_block(start)
        words = pack_flags(can_reach_cutoff(cutoff_key, chunks, load_chunk_maxima(row, chunks)))
        count = append_chunks(row, count, words, start)
        start += CHUNK_BLOCK_SIZE
    tl.debug_barrier()
    return count


@triton.constexpr_function
def get_block_chunk_count(adjustments: RowAdjustments, is_half_block: bool = False) -> int:
    """Adjustments need the registers of half a block."""
    return CHUNKS_PER_BLOCK.value // (2 if len(adjustments[0]) > 0 or is_half_block else 1)


@triton.jit
def load_chunk_list(row: Row, count: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tl.load(row.workspace.chunk_list + indices, mask=indices < count, other=row.chunk_count)


@triton.jit
def locate_listed_chunks(row: Row, chunk_count: tl.tensor, start: tl.tensor, CHUNKS: tl.constexpr) -> tuple:
    """A block of the chunk list from index `start`: each vector's chunk and first id."""
    vectors = tl.arange(0, CHUNKS * CHUNK_SIZE // VECTOR_SIZE)
    chunks = load_chunk_list(row, chunk_count, start + (vectors >> 3))
    return chunks, (chunks * (CHUNK_SIZE // VECTOR_SIZE) + (vectors & 7)) * VECTOR_SIZE


@triton.jit
def load_listed_chunks(row: Row, chunk_count: tl.tensor, start: tl.tensor, CHUNKS: tl.constexpr) -> tuple:
    """The chunks of `locate_listed_chunks`, and their logits as `[vectors, VECTOR_SIZE]`."""
    chunks, start_ids = locate_listed_chunks(row, chunk_count, start, CHUNKS)
    return chunks, load_logits(row, start_ids, VECTOR_SIZE)[1]


@triton.jit
def is_within_cutoff(cutoff_key: tl.tensor, chunks: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Which tokens of a block `round_cutoff_to_chunk(cutoff_key)` keeps."""
    return block >= get_threshold(cutoff_key, chunks * CHUNK_SIZE, block)[:, None]


@triton.jit
def is_ahead_of_chunk(token_key: tl.tensor, chunks: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Which tokens of a block are ahead of a token, other than those of `flag_ties_in_chunk`."""
    return is_within_cutoff(round_cutoff_to_chunk(token_key) + CHUNK_SIZE, chunks, block)


@triton.jit
def flag_ties_in_chunk(row: Row, token_key: tl.tensor) -> tl.tensor:
    """A flag in one thread for each equal logit before a token in its chunk."""
    ids = (unpack_id(token_key) & -CHUNK_SIZE) + tl.arange(0, THREAD_COUNT)
    return (load_tokens(row, ids) == unpack_value(token_key)) & (ids < unpack_id(token_key))


@triton.jit
def append_tokens(row: Row, count: tl.tensor, words: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Append the flagged tokens of the block that `load_listed_chunks` loaded from `start`."""
    workspace = row.workspace
    return append_indices(workspace.token_list, count, workspace.capacity, words, start * CHUNK_SIZE, VECTOR_SIZE)


@triton.jit
def load_listed_ids(row: Row, count: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The list offsets and ids at `indices` of the token list. Past its end, the id is past every chunk."""
    list_offsets = tl.load(row.workspace.token_list + indices, mask=indices < count, other=0)
    chunks = tl.load(row.workspace.chunk_list + (list_offsets >> 6), mask=indices < count, other=row.chunk_count)
    return list_offsets, chunks * CHUNK_SIZE + (list_offsets & 63)


@triton.jit
def load_packed_keys(row: Row, ids: tl.tensor) -> tl.tensor:
    return tl.where(ids < row.vocab_size, pack_key(load_tokens(row, ids), ids), MIN_PACKED_KEY)


@triton.jit
def load_listed_keys(row: Row, count: tl.tensor, indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The list offsets and packed keys at `indices`. Triton would transpose a gather that is not flat."""
    list_offsets, ids = load_listed_ids(row, count, tl.ravel(indices))
    return tl.reshape(list_offsets, indices.shape), tl.reshape(load_packed_keys(row, ids), indices.shape)


@triton.jit
def rewrite_list(row: Row, count: tl.tensor, list_offsets: tl.tensor, flags: tl.tensor) -> tl.tensor:
    """Store the flagged entries in the token list from index `count`, which is not past where they were loaded."""
    ones = flags.to(tl.int32)
    thread_counts = tl.sum(ones, 0)
    indices = (count + tl.cumsum(thread_counts, 0) - thread_counts)[None, :] + tl.cumsum(ones, 0) - ones
    tl.debug_barrier()
    tl.store(row.workspace.token_list + tl.ravel(indices), tl.ravel(list_offsets), mask=tl.ravel(flags))
    return count + tl.sum(thread_counts, 0)


@triton.jit
def filter_list(row: Row, count: tl.tensor, cutoff_key: tl.tensor) -> tl.tensor:
    """Drop the listed tokens below the cutoff, and return the new length."""
    kept_count = 0
    start = 0
    while start < count:
        list_offsets, packed_keys = load_listed_keys(row, count, start + make_thread_indices(2 * THREAD_COUNT))
        kept_count = rewrite_list(row, kept_count, list_offsets, packed_keys >= cutoff_key)
        start += 2 * THREAD_COUNT
    tl.debug_barrier()
    return kept_count
