"""Samples a token from each row, with its logprob and those of the row's first tokens."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, float32, int64

from .._request import DRAW_MARGIN, FILTER_MARGIN, Request, RngState
from ..kernels import sample_with_logprobs as kernels
from ..kernels.common.scores import FILTERED, RAW, TEMPERED
from .filters import FIND_CUTOFF, apply_filters, encode_distribution, write_adjusted
from .logprobs import compute_logprobs
from .reduction import MAX_SHORT_ROW, MAX_SMALL_K, REDUCE_RAW_SUMS, REDUCE_SUMS
from .runtime.context import DEFAULT_SETTINGS, INTEGER, NULL_INTEGERS, ONE, LaunchContext
from .runtime.launch import Launches
from .runtime.layout import NO_WORKSPACE, SEARCH
from .runtime.plan import KernelSpec
from .runtime.shapes import map_short_rows
from .sample import SAMPLE_ANY, encode_sampling
from .topk import select_topk

_MODES = {"raw": RAW.value, "tempered": TEMPERED.value, "filtered": FILTERED.value}

_SCORE_TOKENS = KernelSpec(kernels.score_tokens_kernel, max_registers=80)
_SAMPLE_SHORT_ROWS = KernelSpec(
    kernels.sample_and_score_short_rows_kernel, (DRAW_MARGIN, FILTER_MARGIN), map_short_rows, 255
)


def sample_and_score(request: Request, rng_state: RngState, mode: str, top_n: int) -> Sequence[Tensor]:
    logits, raise_on_invalid = request.logits, +request.raise_on_invalid
    if top_n > MAX_SMALL_K:
        tokens, logprobs, _, _ = sample_and_score(request, rng_state, mode, 0)
        if mode != "raw" and request.adjustments is not None:
            adjusted = write_adjusted(LaunchContext(logits, NO_WORKSPACE, request.adjustments))
            request = request._replace(logits=adjusted.view(logits.shape), adjustments=None)
        return tokens, logprobs, *score_top_tokens(request, mode, top_n, logprobs)
    level = NO_WORKSPACE if logits.shape[-1] <= MAX_SHORT_ROW else SEARCH
    context = LaunchContext(logits, level, request.adjustments, request.raise_on_invalid)
    settings, rng_arguments = encode_sampling(context, request, rng_state)
    return launch_with_scores(context, settings, raise_on_invalid, rng_arguments, mode, top_n, False)[:4]


def launch_with_scores(
    context: LaunchContext,
    settings: tuple[Any, ...],
    raise_on_invalid: int,
    rng_arguments: tuple[Any, ...],
    mode: str,
    top_n: int,
    with_ranks: bool,
) -> Sequence[Tensor]:
    """The tokens, logprobs, top tokens, top logprobs and ranks. Rows with no workspace for a search are short."""
    plan, batch, adjustments, shape = context.plan, context.batch, context.adjustments, context.leading_shape
    tokens = context.logits.new_empty(shape, dtype=int64)
    ranks: Any = tokens.new_empty(shape) if with_ranks else NULL_INTEGERS
    top_shape: Any = (shape, top_n) if type(shape) is int else (*shape, top_n)
    logprobs = tokens.new_empty(shape, dtype=float32)
    top_tokens, top_logprobs = tokens.new_empty(*top_shape), logprobs.new_empty(*top_shape)
    scores = _MODES[mode], tokens, logprobs, top_n, top_tokens, top_logprobs, +with_ranks, ranks
    if plan.workspace_level != SEARCH:
        plan.launch({_SAMPLE_SHORT_ROWS: (batch, adjustments, settings, raise_on_invalid, rng_arguments, scores)})
        return tokens, logprobs, top_tokens, top_logprobs, ranks

    temperature = settings[0]
    is_unchanged = adjustments is None and temperature[1] < 0 and temperature[3] == 1  # a scalar temperature of 1
    needs_raw_stats = mode == "raw" and not is_unchanged
    top_k = settings[1] if needs_raw_stats or mode == "filtered" else INTEGER  # otherwise every row needs its sums
    launches: Launches = {
        REDUCE_RAW_SUMS if needs_raw_stats else REDUCE_SUMS: (batch, adjustments, temperature, top_k, None),
        SAMPLE_ANY: (batch, context.row_adjustments, settings, raise_on_invalid, rng_arguments, tokens),
    }
    if needs_raw_stats:
        launches[_SCORE_TOKENS] = (*batch[:-1], plan.raw_sections), ONE, raise_on_invalid, scores
    elif mode == "filtered":
        launches[FIND_CUTOFF] = encode_distribution(context, settings, scores=scores)
    elif adjustments is not None:
        launches[FIND_CUTOFF] = encode_distribution(context, (temperature, *DEFAULT_SETTINGS[1:]), scores=scores)
    else:
        launches[_SCORE_TOKENS] = batch, temperature, raise_on_invalid, scores
    plan.launch(launches)
    return tokens, logprobs, top_tokens, top_logprobs, ranks


def score_top_tokens(request: Request, mode: str, top_n: int, logprobs: Tensor) -> tuple[Tensor, Tensor]:
    """For a large `top_n`, and logits that are already adjusted: score the tokens that `topk` finds."""
    request = Request(request.logits) if mode == "raw" else request
    request, logits = request._replace(raise_on_invalid=False), request.logits
    top_tokens = select_topk(logits, top_n, True)[1]
    if mode == "filtered":
        logits = apply_filters(request, logits.dtype, False)
    unfiltered = Request(logits, request.temperature, raise_on_invalid=False)
    top_logprobs = compute_logprobs(unfiltered, top_tokens, False, False)[0]
    if mode == "filtered":
        top_tokens.masked_fill_(top_logprobs == -math.inf, -1)
    is_invalid = logprobs.isnan().unsqueeze(-1)
    return top_tokens.masked_fill_(is_invalid, -1), top_logprobs.masked_fill_(is_invalid, math.nan)
