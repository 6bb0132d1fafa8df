"""Log-probabilities within the kept set: of given tokens, and of each row's most likely tokens."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._request import FILTER_MARGIN, PADDING, Request, RngState, get_accumulation_dtype, mark_invalid
from .common.blocks import copy_column, copy_result, map_blocks
from .common.chunks import gather_values
from .common.kept_set import dispatch_rows, search_cutoff, select_candidates
from .common.row_block import LOG2_E, Cutoff, RowBlock, sum_rows
from .common.selection import select_stable_topk
from .common.single_row import try_sample_single_row
from .sample import NoiseSource, make_noise_source, sample_block


def sample_and_score(request: Request, rng_state: RngState, mode: str, top_n: int) -> Sequence[Tensor]:
    def score_block(block: RowBlock, ids: Tensor) -> Sequence[Tensor]:
        if mode != "filtered":
            temperature = 1.0 if mode == "raw" else block.temperature
            block = RowBlock(block.logits, block.chunk_max, block.row_max, block.is_extreme, temperature)
        if top_n:
            ids = torch.cat([ids, select_stable_topk(block.logits, top_n, block.chunk_max)[1]], 1)
        logprobs = compute_kept_logprobs(block, ids)
        if top_n and mode == "filtered":  # so that `top_tokens` is valid as the `kept` argument of `logprobs`
            ids[:, 1:].masked_fill_(logprobs[:, 1:] == -math.inf, PADDING)
        return ids, logprobs

    def sample_and_score_block(block: RowBlock, noise_source: NoiseSource) -> Sequence[Tensor]:
        return score_block(block, *sample_block(block, noise_source))

    token, rng_state = try_sample_single_row(request, rng_state)  # as `sample_tokens` would draw it
    position = rng_state.position
    if token is not None:
        tokens = torch.full((1, 1), token, device="cpu")
        ids, logprobs = map_blocks(request, score_block, tokens)
    elif mode == "raw" and request.adjustments is not None:  # sampling and scoring read different logits
        [tokens] = map_blocks(request, sample_block, make_noise_source(request, rng_state), position=position)
        raw_request = Request(request.logits, raise_on_invalid=request.raise_on_invalid)
        results = map_blocks(raw_request, score_block, tokens.clamp_min(0))
        ids, logprobs = (mark_invalid(result, tokens < 0) for result in results)
    else:
        noise_source = make_noise_source(request, rng_state)
        ids, logprobs = map_blocks(request, sample_and_score_block, noise_source, position=position)
        tokens = ids[:, :1]
    top_shape = (*request.logits.shape[:-1], top_n)
    top_ids, top_logprobs = copy_result(ids[:, 1:], top_shape), copy_result(logprobs[:, 1:], top_shape)
    return copy_column(tokens, request), copy_column(logprobs[:, :1], request), top_ids, top_logprobs


def compute_kept_logprobs(block: RowBlock, ids: Tensor) -> Tensor:
    """The logprobs of `ids [rows, n]` under the block's temperature and filters."""
    return dispatch_rows(block, _score_by_sort, _score_by_search, ids)[0]


def _score_by_sort(block: RowBlock, ids: Tensor) -> Sequence[Tensor]:
    candidates = select_candidates(block, FILTER_MARGIN)
    # The rounding of a float32 exp2 depends on the value's offset in the tensor, and thus on the batch's largest top-k.
    probs = block.compute_exponents(candidates.mask_logits()).to(get_accumulation_dtype(ids)).exp2_()
    return [_score_tokens(block, ids, candidates.find_cutoff(), sum_rows(probs))]


def _score_by_search(block: RowBlock, ids: Tensor) -> Sequence[Tensor]:
    cutoff = search_cutoff(block)
    return [_score_tokens(block, ids, cutoff, sum_rows(block.compute_chunk_sum_exp(cutoff)))]


def _score_tokens(block: RowBlock, ids: Tensor, cutoff: Cutoff | None, sum_exp: Tensor) -> Tensor:
    logits = gather_values(block.logits, ids, block.row_indices).to(block.row_max.dtype)
    logprobs = block.compute_exponents(logits).div_(LOG2_E).sub_(sum_exp.log_().to(logits.dtype))
    return logprobs if cutoff is None else logprobs.masked_fill_(cutoff.compute_kept_flags(logits, ids) == 0, -math.inf)
