"""Samples from weights. An invalid row fails an assertion, and its first sample is -1.

With replacement, a sample inverts the running sum of the weights, which are integers so that a zero is never sampled.
Without replacement, the samples are the top scores of `weight / noise`.
"""

import triton
import triton.language as tl

from .common.arguments import Batch, RngArguments
from .common.blocks import Block, load_block, locate_block, store_contiguous
from .common.chunk_stats import load_chunk_sums, load_thread_maxima
from .common.keys import CHUNK_SIZE, INF, float_to_key
from .common.lists import CHUNK_BLOCK_SIZE, load_chunk_maxima, make_chunk_block
from .common.loads import load_by_id
from .common.noise import GAMMA, compute_token_noise, load_stream, mix_bits
from .common.portable import find_max, reduce_max, sum_to_scalar, wait_for_inputs
from .common.probs import compute_log2
from .common.registers import count_at_most, pop_first_maximum
from .common.rows import Row, get_streaming_row_index, get_vector_width, locate_row
from .reduce_chunks import group_by_chunk, make_start_ids

SAMPLE_BLOCK_SIZE = tl.constexpr(32)


@triton.jit
def reduce_weights_kernel(batch: Batch, CHUNK_COUNT: tl.constexpr, ALIGNED: tl.constexpr) -> None:
    """A program for each row and CHUNK_COUNT chunks. A chunk with a NaN or a negative weight gets the maximum NaN."""
    row = locate_row(batch, None, get_streaming_row_index(), ALIGNED)
    chunks = tl.program_id(0) * CHUNK_COUNT + tl.arange(0, CHUNK_COUNT)
    WIDTH: tl.constexpr = get_vector_width(batch.logits_ptr.dtype.element_ty, ALIGNED)
    start_ids = make_start_ids(tl.program_id(0), CHUNK_COUNT, WIDTH, ALIGNED)
    wait_for_inputs()
    if row.index < batch.layout.row_count:
        weights = group_by_chunk(load_by_id(row, row.logits_ptr, start_ids, 0.0, WIDTH, "evict_first"), ALIGNED)
        maxima = find_max_weight(weights)
        sums = tl.sum(weights * tl.where(maxima > 1, 2.0**-8, 1.0)[:, None], 1)  # scaled, so that it cannot overflow
        tl.store(row.workspace.maxima + chunks, maxima, mask=chunks < row.chunk_count)
        tl.store(row.workspace.sums + chunks, sums, mask=chunks < row.chunk_count)


@triton.jit
def sample_chunks_kernel(
    batch: Batch, rng_state: RngArguments, count: tl.tensor, tokens_ptr: tl.tensor, SAMPLES: tl.constexpr
) -> None:
    """With replacement, after `reduce_weights_kernel`: a program for each row and every nth block of samples."""
    row = locate_row(batch, None, tl.program_id(0))
    stream = load_stream(rng_state, row)[0]
    wait_for_inputs()
    row_max = find_max(load_thread_maxima(row).maxima)
    is_valid = check_max_weight(row_max)
    scale = compute_integer_scale(row_max, row.chunk_count * CHUNK_SIZE)
    total = tl.zeros([], tl.int64)
    start = 0
    while start < row.chunk_count:
        total += sum_to_scalar(load_integer_sums(row, start, scale))
        start += CHUNK_BLOCK_SIZE
    first_sample = tl.program_id(1).to(tl.int64) * SAMPLES
    while first_sample < count:
        samples = first_sample + tl.arange(0, SAMPLES)
        chunks = find_chunks(row, scale, draw_below(stream, 2 * samples, total))
        ids = chunks[:, None] * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)[None, :]
        is_loaded = (samples < count)[:, None] & (ids < tl.where(is_valid, row.vocab_size, 0))
        weights = tl.load(row.logits_ptr + ids, mask=is_loaded, other=0.0).to(tl.float32)
        integers = quantize_weights(weights, tl.max(weights, 1))
        targets = draw_below(stream, 2 * samples + 1, tl.sum(integers, 1))
        offsets = tl.ravel(count_at_most(tl.cumsum(integers, 1), targets[:, None], CHUNK_SIZE))
        tokens = tl.where(is_valid, chunks * CHUNK_SIZE + offsets, -1)
        tl.store(tokens_ptr + row.index * count + samples, tokens, mask=samples < count)
        first_sample += tl.num_programs(1) * SAMPLES


@triton.jit
def load_integer_sums(row: Row, start: tl.tensor, scale: tl.tensor) -> tl.tensor:
    chunks = make_chunk_block(start)
    sums = load_chunk_sums(row, chunks).to(tl.float64)
    return tl.ravel((sums * tl.where(load_chunk_maxima(row, chunks) > 1, scale * 2.0**8, scale)).to(tl.int64))


@triton.jit
def find_chunks(row: Row, scale: tl.tensor, targets: tl.tensor) -> tl.tensor:
    """For each target, the first chunk at which the running sum exceeds it."""
    chunks = tl.zeros(targets.shape, tl.int32)
    start = 0
    while start < row.chunk_count:
        sums = load_integer_sums(row, start, scale)
        found = tl.ravel(count_at_most(tl.cumsum(sums, 0)[None, :], targets[None, :], row.chunk_count - start))
        chunks = tl.where(targets >= 0, start + found, chunks)
        start += CHUNK_BLOCK_SIZE
        if start < row.chunk_count:
            targets -= tl.sum(sums, 0)
    return chunks


@triton.jit
def sample_short_weights_kernel(
    batch: Batch,
    rng_state: RngArguments,
    count: tl.tensor,
    tokens_ptr: tl.tensor,
    SAMPLES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for ROWS rows and SAMPLES samples with replacement or, if SAMPLES is 0, for a few without."""
    block = locate_block(batch, None, get_streaming_row_index(), 0, ROWS, BLOCK_SIZE, ALIGNED)
    rows = block.rows
    wait_for_inputs()
    weights, stream = load_weights(block), load_stream(rng_state, rows)[0][:, None]
    row_max = find_max_weight(weights)
    is_valid = check_max_weight(row_max)
    if SAMPLES > 0:
        samples = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)[None, :]
        integers = quantize_weights(weights, row_max)
        # For the maximum of the running sums, Triton would repeat the scan with a whole row in each thread.
        targets = draw_below(stream, samples, tl.sum(integers, 1)[:, None])
        tokens = count_at_most(tl.cumsum(integers, 1), targets, rows.vocab_size)
        mask = block.in_batch[:, None] & (samples < count)
        tl.store(tokens_ptr + rows.index[:, None] * count + samples, tl.where(is_valid[:, None], tokens, -1), mask=mask)
    else:
        is_valid &= check_positive_count(tl.sum((weights > 0).to(tl.int32), 1) >= count)
        keys = float_to_key(compute_scores(weights, stream, block.ids))
        sample = 0
        while sample < count:
            tokens, keys = pop_first_maximum(keys, block.ids)
            tl.store(tokens_ptr + rows.index * count + sample, tl.where(is_valid, tokens, -1), mask=block.in_batch)
            sample += 1


@triton.jit
def write_scores_kernel(
    batch: Batch,
    rng_state: RngArguments,
    scores_ptr: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for each block. A `topk` of the scores follows, and then `check_scores_kernel`."""
    start = tl.program_id(0) * BLOCK_SIZE
    block = locate_block(batch, None, get_streaming_row_index(), start, ROWS, BLOCK_SIZE, ALIGNED)
    wait_for_inputs()
    weights, stream = load_weights(block), load_stream(rng_state, block.rows)[0][:, None]
    scores = tl.where((weights >= 0) & (weights < INF), compute_scores(weights, stream, block.ids), float("nan"))
    store_contiguous(block, scores_ptr, scores)


@triton.jit
def check_scores_kernel(
    top_scores_ptr: tl.tensor, row_count: tl.tensor, count: tl.tensor, tokens_ptr: tl.tensor
) -> None:
    """A program for SAMPLE_BLOCK_SIZE rows. A NaN sorts first, and a weight of 0 last."""
    rows = tl.program_id(0).to(tl.int64) * SAMPLE_BLOCK_SIZE + tl.arange(0, SAMPLE_BLOCK_SIZE)
    wait_for_inputs()
    first = tl.load(top_scores_ptr + rows * count, mask=rows < row_count, other=0.0)
    last = tl.load(top_scores_ptr + rows * count + (count - 1), mask=rows < row_count, other=0.0)
    is_valid = check_max_weight(tl.where(first > -INF, 1.0, 0.0)) & check_positive_count(last > -INF)
    tl.store(tokens_ptr + rows * count, -1, mask=is_valid == 0)


@triton.jit
def load_weights(block: Block) -> tl.tensor:
    return tl.where(block.ids < block.rows.vocab_size, load_block(block)[0], 0.0)


@triton.jit
def find_max_weight(weights: tl.tensor) -> tl.tensor:
    return tl.where(tl.min(weights, 1) < 0, float("nan"), reduce_max(weights, 1))


@triton.jit
def check_max_weight(row_max: tl.tensor) -> tl.tensor:
    is_valid = (row_max > 0) & (row_max < INF)
    tl.device_assert(
        is_valid, "invalid multinomial distribution: a weight is inf, nan or negative, or none is positive"
    )
    return is_valid


@triton.jit
def check_positive_count(is_valid: tl.tensor) -> tl.tensor:
    tl.device_assert(is_valid, "invalid multinomial distribution: a row needs num_samples positive weights")
    return is_valid


@triton.jit
def compute_scores(weights: tl.tensor, stream: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """In log2, which holds the ratio of any two float32 weights."""
    return tl.where(weights > 0, compute_log2(weights) - tl.log2(compute_token_noise(stream, ids)), -INF)


@triton.jit
def compute_integer_scale(max_weight: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A float64 factor under which `count` weights sum to at most 2**62."""
    return tl.full([], 2.0**62, tl.float64) / (max_weight.to(tl.float64) * count)


@triton.jit
def quantize_weights(weights: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    scale = compute_integer_scale(row_max, tl.full([], weights.shape[1], tl.int32))
    return (weights.to(tl.float64) * scale[:, None]).to(tl.int64)


@triton.jit
def draw_below(stream: tl.tensor, counters: tl.tensor, limits: tl.tensor) -> tl.tensor:
    """Uniform integers from 0 to `limits - 1`."""
    uniform = (mix_bits(stream + counters.to(tl.uint64) * GAMMA) >> 11).to(tl.int64).to(tl.float64) * 2.0**-53
    return tl.minimum((uniform * limits.to(tl.float64)).to(tl.int64), limits - 1)
