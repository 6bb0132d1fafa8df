"""Gumbel-max sampling: selects the kept token with the highest ratio of probability to exponential noise."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._request import CHUNK_SIZE, DRAW_MARGIN, Request, RngState
from .common.blocks import SCALAR_TYPES, copy_column, map_blocks
from .common.chunks import CPU, gather_values, load_chunks
from .common.kept_set import (
    compute_min_logit,
    compute_min_p_cutoff,
    dispatch_rows,
    get_top_p_fraction,
    search_top_k_cutoff,
    search_top_p_cutoff,
    select_candidates,
)
from .common.noise import (
    compute_noise_bounds,
    compute_noise_in_chunks,
    compute_row_noise,
    compute_token_noise,
    derive_streams,
)
from .common.row_block import CHUNKS_PER_ITERATION, MAX_CANDIDATES, Cutoff, RowBlock, sum_rows
from .common.selection import select_stable_topk
from .common.single_row import try_sample_single_row

_MAX_DENSE_VOCAB = CHUNKS_PER_ITERATION * CHUNK_SIZE  # up to this length, every token is a candidate
_MAX_ARGMAX_VOCAB, _MAX_ARGMAX_LOGITS = 512, 2**16  # up to either, `torch.max` is faster than chunk maxima
_MAX_ARGMAX_ROW = 2**13  # in place of the second, for a single row

# The streams `[rows, 1]`, a CPU generator, or None if all rows are greedy.
type NoiseSource = Tensor | torch.Generator | None


def sample_tokens(request: Request, rng_state: RngState) -> Tensor:
    is_greedy = type(request.temperature) is float and request.temperature == 0
    if is_greedy and (tokens := _try_select_argmax(request, rng_state)) is not None:
        return tokens
    token, rng_state = try_sample_single_row(request, rng_state)
    if token is not None:
        return torch.full((1,) * (request.logits.ndim - 1), token, device=CPU)
    noise_source = make_noise_source(request, rng_state)
    [tokens] = map_blocks(request, sample_block, noise_source, position=rng_state.position)
    return copy_column(tokens, request)


def _try_select_argmax(request: Request, rng_state: RngState) -> Tensor | None:
    """Greedy selection without chunk maxima. None if those are faster, or if a row may be invalid."""
    logits, position = request.logits, rng_state.position
    vocab_size, count = logits.shape[-1], logits.numel()
    if vocab_size > _MAX_ARGMAX_VOCAB and count > (_MAX_ARGMAX_ROW if count == vocab_size else _MAX_ARGMAX_LOGITS):
        return None
    if request.adjustments is not None or not SCALAR_TYPES.issuperset(map(type, (position, *request[2:5]))):
        return None
    row_max, tokens = logits.max(-1)
    return tokens.contiguous() if (row_max if count == vocab_size else row_max.min()).item() > -math.inf else None


def make_noise_source(request: Request, rng_state: RngState) -> NoiseSource:
    if type(request.temperature) is float and request.temperature == 0:
        return None
    logits, top_k = request.logits, request.top_k
    has_few_candidates = logits.shape[-1] <= _MAX_DENSE_VOCAB or (type(top_k) is int and top_k <= MAX_CANDIDATES)
    if rng_state.generator is not None and has_few_candidates:
        return rng_state.generator
    return derive_streams(rng_state, logits.numel() // logits.shape[-1], logits.device)


def sample_block(block: RowBlock, noise_source: NoiseSource) -> Sequence[Tensor]:
    """Returns one result: the tokens, `[rows, 1]`."""
    if noise_source is None:
        return select_stable_topk(block.logits, 1, block.chunk_max)[1:]
    sample_unsorted = _sample_short_rows if block.logits.shape[1] <= _MAX_DENSE_VOCAB else _sample_by_search
    return dispatch_rows(block, _sample_by_sort, sample_unsorted, noise_source)


def _sample_by_sort(block: RowBlock, source: Tensor | torch.Generator) -> Sequence[Tensor]:
    _, ids, probs, _ = select_candidates(block, DRAW_MARGIN)
    if not isinstance(source, Tensor):
        return [ids.gather(1, _draw_columns(probs, source))]
    if ids.shape[1] == 1:
        return [ids]
    return [ids.gather(1, probs.div_(compute_token_noise(source, ids)).argmin(1, True))]


def _draw_columns(probs: Tensor, generator: torch.Generator) -> Tensor:
    """An unseeded draw needs only the right distribution, so it inverts the CDF. It never selects a prob of 0."""
    cumulative = probs.cumsum(1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    uniform = torch.rand(totals.shape, dtype=torch.float64, device=CPU, generator=generator)
    return torch.searchsorted(cumulative, torch.addcmul(totals, totals, uniform, value=-1))


def _sample_short_rows(block: RowBlock, source: Tensor | torch.Generator) -> Sequence[Tensor]:
    """These rows have neither top-k nor top-p, since those would be sorted."""
    logits = block.logits if block.row_indices is None else block.logits[block.row_indices]
    probs = block.compute_exp(logits)
    if block.min_p is not None:
        probs.masked_fill_(logits < compute_min_logit(block), 0.0)
    if not isinstance(source, Tensor):
        return [_draw_columns(probs, source)]
    return [probs.div_(compute_row_noise(source, logits.shape[1])).argmin(1, True)]


def _sample_by_search(block: RowBlock, streams: Tensor) -> Sequence[Tensor]:
    """The token drawn without top-p is usually in the nucleus, so only the other rows search for the top-p cutoff."""
    cutoff = None if block.min_p is None else compute_min_p_cutoff(block)
    top_k_cutoff = None if block.top_k is None else search_top_k_cutoff(block)
    if top_k_cutoff is not None:
        cutoff = top_k_cutoff if cutoff is None else cutoff.combine_with(top_k_cutoff)
    tokens = _sample_within_cutoff(block, streams, cutoff)
    if block.top_p is None:
        return [tokens]
    chunk_sum_exp = block.compute_chunk_sum_exp(top_k_cutoff)
    sum_exp = sum_rows(chunk_sum_exp)
    targets = sum_exp * get_top_p_fraction(block, DRAW_MARGIN)
    preceding, rejected = _find_rejected_rows(block, tokens, chunk_sum_exp, targets)
    if len(rejected):
        block = block.select_rows(rejected)
        cutoff = search_top_p_cutoff(
            block, preceding.select_rows(rejected), chunk_sum_exp[rejected], sum_exp[rejected], targets[rejected]
        )
        tokens[rejected] = _sample_within_cutoff(block, streams[rejected], cutoff)
    return [tokens]


def _find_rejected_rows(
    block: RowBlock, tokens: Tensor, chunk_sum_exp: Tensor, targets: Tensor
) -> tuple[Cutoff, Tensor]:
    """The cutoff of the tokens ranked before each row's token, and the rows in which those already reach `targets`."""
    preceding = Cutoff(gather_values(block.logits, tokens, block.row_indices).to(block.row_max.dtype), tokens - 1)
    # Sums over whole chunks give an upper bound, which accepts most rows.
    upper_bound = sum_rows(chunk_sum_exp * (block.chunk_max >= preceding.logit)) - block.compute_exp(preceding.logit)
    undecided = (upper_bound >= targets * (1 - DRAW_MARGIN)).nonzero()[:, 0]
    if not len(undecided):
        return preceding, undecided
    sum_exp = sum_rows(block.select_rows(undecided).compute_chunk_sum_exp(preceding.select_rows(undecided)))
    return preceding, undecided[((sum_exp >= targets[undecided]) & (sum_exp > 0))[:, 0]]


def _sample_within_cutoff(block: RowBlock, streams: Tensor, cutoff: Cutoff | None) -> Tensor:
    """Load chunks in order of their score bound, until no bound is below the lowest score. Scores are negative."""
    chunk_count = block.chunk_max.shape[1]
    bounds = block.compute_exp(block.chunk_max).div_(compute_noise_bounds(streams, chunk_count))
    if cutoff is not None:
        start_ids = torch.arange(0, chunk_count * CHUNK_SIZE, CHUNK_SIZE, device=streams.device)
        bounds.mul_(cutoff.compute_kept_flags(block.chunk_max, start_ids))
    min_scores, tokens, pending = _score_next_chunks(block, streams, cutoff, bounds)
    while pending.numel():
        pending_bounds, previous_scores = bounds[pending], min_scores[pending]
        pending_cutoff = None if cutoff is None else cutoff.select_rows(pending)
        scores, new_tokens, unfinished = _score_next_chunks(
            block.select_rows(pending),
            streams[pending],
            pending_cutoff,
            pending_bounds,
            previous_scores,
        )
        tokens[pending] = torch.where(scores < previous_scores, new_tokens, tokens[pending])
        min_scores[pending], bounds[pending] = scores, pending_bounds
        pending = pending[unfinished]
    return tokens


def _count_next_chunks(chunk_count: int) -> int:
    """`torch.topk` is twice as fast if it selects at most one value in 64, which is worth a few chunks less."""
    if 3 * CHUNKS_PER_ITERATION // 4 <= chunk_count // 64 < CHUNKS_PER_ITERATION:
        return chunk_count // 64
    return min(CHUNKS_PER_ITERATION, chunk_count)


def _score_next_chunks(
    block: RowBlock,
    streams: Tensor,
    cutoff: Cutoff | None,
    bounds: Tensor,
    previous_scores: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Score the chunks with the lowest `bounds`, and set those bounds to 0 if a row is unfinished.

    Returns the lowest score so far, the best token of these chunks, and the indices of the unfinished rows.
    """
    loaded_bounds, chunks = bounds.topk(_count_next_chunks(bounds.shape[1]), largest=False, sorted=False)
    logits, ids = load_chunks(block.logits, chunks, block.row_indices)
    if logits.dtype is not bounds.dtype:
        logits = logits.to(bounds.dtype)
    scores = block.compute_exp(logits).div_(compute_noise_in_chunks(streams, chunks))
    if cutoff is not None:
        scores.mul_(cutoff.compute_kept_flags(logits, ids))
    min_scores, index = scores.min(1, True)
    if previous_scores is not None:
        min_scores = min_scores.minimum(previous_scores)
    # No other chunk has a bound below the highest loaded one.
    unfinished, _ = (loaded_bounds.amax(1, True) < min_scores).nonzero(as_tuple=True)
    if unfinished.numel():
        unfinished, _ = (bounds.scatter_(1, chunks, 0.0).amin(1, True) < min_scores).nonzero(as_tuple=True)
    return min_scores, ids.gather(1, index), unfinished
