"""Sampling from the state of a `Sampler` or of a decoding loop. `_sampler_state.py` has the contract."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, int32, int64

from .._request import Adjustments, Request, RngState
from .._sampler_math import read_floats, read_integers
from .._sampler_state import FloatColumns, IntegerColumns, SamplerState, TokenHistory
from ..kernels.common.arguments import SAMPLING_KERNEL, SCORING_KERNEL
from .filters import write_adjusted
from .reduction import MAX_SMALL_K, REDUCE_SUMS
from .runtime.context import (
    DEFAULT_PENALTIES,
    INTEGER,
    NO_DENSE_ADJUSTMENTS,
    NO_REQUESTS,
    NO_TABLE,
    NULL,
    NULL_INTEGERS,
    ZERO,
    LaunchContext,
)
from .runtime.launch import Pointer
from .runtime.layout import DENSE_HISTORY, HISTORY, SEARCH
from .sample import SAMPLE_ANY, encode_sampling
from .sample_with_logprobs import launch_with_scores, score_top_tokens

_SAMPLING_KERNEL, _SCORING_KERNEL = SAMPLING_KERNEL.value, SCORING_KERNEL.value


class _Workspaces(dict[tuple[int, int], Pointer]):
    """By row count and row size, which is constant. A captured graph may use any of them, so none is freed."""

    def __init__(self, state: SamplerState) -> None:
        self._largest, self._slot_count = state.floats.new_empty(0, 0, dtype=int32), len(state.floats)

    def __missing__(self, shape: tuple[int, int]) -> Pointer:
        (row_count, word_count), doubled = shape, 2 * len(self._largest)
        if row_count > len(self._largest):  # doubling bounds the total
            limit = self._slot_count if row_count <= self._slot_count else doubled  # padding rows can exceed the slots
            self._largest = self._largest.new_empty(max(row_count, min(doubled, limit)), word_count)
        self[shape] = Pointer(self._largest)
        return self[shape]


def apply_history(request: Request, history: TokenHistory) -> Tensor:
    return _adjust_logits(_make_context(request, history, _SAMPLING_KERNEL))


def sample_with_history(
    request: Request, rng_state: RngState, history: TokenHistory, mode: str, top_n: int | None
) -> Sequence[Tensor]:
    context = _make_context(request, history, _SAMPLING_KERNEL if top_n is None or mode == "raw" else _SCORING_KERNEL)
    (settings, rng_arguments), raises = encode_sampling(context, request, rng_state), +request.raise_on_invalid
    if top_n is None:
        tokens = request.logits.new_empty(context.leading_shape, dtype=int64)
        reduction = context.batch, context.adjustments, *settings[:2], None
        sampling = context.batch, context.row_adjustments, settings, raises, rng_arguments, tokens
        context.plan.launch({REDUCE_SUMS: reduction, SAMPLE_ANY: sampling})
        return (tokens,)
    if top_n > MAX_SMALL_K:
        if mode != "raw":
            request = request._replace(logits=apply_history(request, history), adjustments=None)
        return _score_many_tokens(context, request, settings, rng_arguments, mode, top_n, False)[:4]
    return launch_with_scores(context, settings, raises, rng_arguments, mode, top_n, False)[:4]


def bind_sampler(state: SamplerState, vocab_size: int) -> Callable[..., Sequence[Tensor | None]]:
    floats: Any = FloatColumns._make((Pointer(column), column.stride(0), 0, 0.0) for column in state.floats.unbind(1))
    integers: Any = IntegerColumns._make(
        (Pointer(column), column.stride(0), 0, 0) for column in state.integers.unbind(1)
    )
    settings = floats.temperature, integers.top_k, floats.top_p, floats.min_p
    rng_arguments = integers.seed, integers.position, 0, 0, 0
    lists = state.allowed_masks, state.bias_values, state.stop_ids, state.bad_words, state.recent_tokens
    requests = len(state.integers), *map(Pointer, (state.integers, *lists))
    tables = *map(Pointer, state.history), (floats.repetition, floats.presence, floats.frequency), requests
    workspaces = _Workspaces(state)

    def run_step(
        logits: Tensor, slots: Tensor, bitmask: Tensor | None, mode: str, top_n: int | None
    ) -> Sequence[Tensor | None]:
        context = LaunchContext(logits, SEARCH, None, False, HISTORY, workspaces=workspaces)
        finished = slots.new_empty(context.leading_shape, dtype=torch.bool)
        mask = NO_TABLE[int32] if bitmask is None else context.encode_table(bitmask, int32)
        history = *tables, slots, finished, _SAMPLING_KERNEL if top_n is None or mode == "raw" else _SCORING_KERNEL
        context.adjustments = mask, (), (), history
        context.row_adjustments = mask, (), NO_DENSE_ADJUSTMENTS, history
        if top_n is None:
            tokens = slots.new_empty(context.leading_shape)
            reduction = context.batch, context.adjustments, floats.temperature, integers.top_k, None
            sampling = context.batch, context.row_adjustments, settings, 0, rng_arguments, tokens
            context.plan.launch({REDUCE_SUMS: reduction, SAMPLE_ANY: sampling})
            return tokens, finished, None, None, None, None
        if top_n > MAX_SMALL_K:
            request = _gather_request(state, logits if mode == "raw" else _adjust_logits(context), slots)
            results = _score_many_tokens(context, request, settings, rng_arguments, mode, top_n, True)
        else:
            results = launch_with_scores(context, settings, 0, rng_arguments, mode, top_n, True)
        tokens, logprobs, top_tokens, top_logprobs, ranks = results
        return tokens, finished, logprobs, ranks, top_tokens, top_logprobs

    return run_step


def _make_context(request: Request, history: TokenHistory, recorder: int) -> LaunchContext:
    """It serves one reduction, which replaces the overrides of a sparse bias with penalized ones."""
    adjustments = request.adjustments or Adjustments()
    kind = HISTORY if adjustments.bias_ids is None and adjustments.dense_bias is None else DENSE_HISTORY
    context = LaunchContext(request.logits, SEARCH, adjustments, request.raise_on_invalid, kind)
    penalties = adjustments.repetition, adjustments.presence, adjustments.frequency
    encoded = context.encode_settings(penalties, DEFAULT_PENALTIES)
    tables = *history, encoded, NO_REQUESTS, NULL_INTEGERS, NULL[torch.bool], recorder
    bitmask, _, dense, _ = context.adjustments
    context.adjustments = bitmask, (), dense, tables
    context.row_adjustments = bitmask, (), dense or NO_DENSE_ADJUSTMENTS, tables
    return context


def _adjust_logits(context: LaunchContext) -> Tensor:
    """The reduction writes the history's overrides. At temperature 0 it skips the sums."""
    context.plan.launch({REDUCE_SUMS: (context.batch, context.adjustments, ZERO, INTEGER, None)})
    return write_adjusted(context)


def _score_many_tokens(
    context: LaunchContext,
    request: Request,
    settings: tuple[Any, ...],
    rng_arguments: tuple[Any, ...],
    mode: str,
    top_n: int,
    with_ranks: bool,
) -> Sequence[Tensor]:
    """`launch_with_scores` for a `top_n` above MAX_SMALL_K. `request` has the logits that `mode` scores."""
    results = launch_with_scores(context, settings, +request.raise_on_invalid, rng_arguments, mode, 0, with_ranks)
    return *results[:2], *score_top_tokens(request, mode, top_n, results[1]), results[4]


def _gather_request(state: SamplerState, logits: Tensor, slots: Tensor) -> Request:
    slots = slots.clamp(0, len(state.integers) - 1)
    floats, top_k = read_floats(state, slots), read_integers(state, slots).top_k
    return Request(logits, floats.temperature, top_k, floats.top_p, floats.min_p, raise_on_invalid=False)
