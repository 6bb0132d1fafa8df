"""Samples a token from each row."""

from typing import Any

import torch
from torch import Tensor, int64

from .._request import DRAW_MARGIN, NO_RNG_STATE, Request, RngState
from ..kernels import sample as kernels
from .reduction import (
    MAX_SHORT_ROW,
    MAX_SHORT_ROW_AT_LARGE_K,
    MAX_SMALL_K,
    REDUCE_MAXIMA,
    REDUCE_SUMS,
    plan_collection,
    prepare_collection,
)
from .runtime.context import DEFAULT_SETTINGS, INTEGER, ZERO, LaunchContext, can_inline
from .runtime.layout import DENSE, INLINE, NO_WORKSPACE, SEARCH, SMALL_K, STATS
from .runtime.plan import KernelSpec
from .runtime.shapes import map_candidates, map_short_rows


def _make_spec(variant: Any, max_registers: int) -> KernelSpec:
    return KernelSpec(kernels.sample_rows_kernel, (variant.value, DRAW_MARGIN), max_registers=max_registers)


SAMPLE_ANY = _make_spec(kernels.ANY, 128)
_SAMPLE_SHORT_ROWS = KernelSpec(kernels.sample_short_rows_kernel, (DRAW_MARGIN,), map_short_rows)
_SAMPLE_CANDIDATES = KernelSpec(kernels.sample_candidates_kernel, (DRAW_MARGIN,), map_candidates, 128)

# A route is the reduction, the per-row kernel and the workspace level.
_GREEDY = REDUCE_MAXIMA, _make_spec(kernels.GREEDY, 64), STATS
_TEMPERATURE = REDUCE_SUMS, _make_spec(kernels.TEMPERATURE, 64), SMALL_K
_NUCLEUS = REDUCE_SUMS, _make_spec(kernels.NUCLEUS, 80), SMALL_K
_FLOAT32_NUCLEUS = REDUCE_SUMS, _make_spec(kernels.NUCLEUS, 128), SMALL_K  # its blocks take more registers
_SMALL_TOP_K = REDUCE_MAXIMA, _make_spec(kernels.SMALL_TOP_K, 80), SMALL_K
_ANY = REDUCE_SUMS, SAMPLE_ANY, SEARCH
_SHORT_ROWS = None, _SAMPLE_SHORT_ROWS, NO_WORKSPACE

_GREEDY_ARGUMENTS = (ZERO, *DEFAULT_SETTINGS[1:]), (INTEGER, INTEGER, 0, 0, 0)
_DEFAULTS = *DEFAULT_SETTINGS, INTEGER, INTEGER


def sample_tokens(request: Request, rng_state: RngState, is_sequence: int = 0) -> Tensor:
    """If `is_sequence`, the inner rows of logits `[B, n, V]` share a seed and have consecutive positions."""
    logits, temperature, top_k, top_p, min_p, adjustments, raise_on_invalid = request
    vocab_size, is_large_k = logits.shape[-1], type(top_k) is int and top_k > MAX_SMALL_K
    kind = INLINE if adjustments is not None and can_inline(adjustments) else DENSE
    # Adjustments have fewer routes, to limit the compile time.
    route: tuple[KernelSpec | None, KernelSpec, int] = _ANY
    if vocab_size <= (MAX_SHORT_ROW_AT_LARGE_K if is_large_k else MAX_SHORT_ROW):
        route = _SHORT_ROWS
    elif adjustments is not None and kind == DENSE:
        route = _ANY
    elif type(temperature) is float and temperature == 0:
        route = _GREEDY if adjustments is None else _SMALL_TOP_K
    elif top_k is None and top_p is None and adjustments is None:
        route = _TEMPERATURE
    elif top_k is None:
        route = _FLOAT32_NUCLEUS if logits.dtype is torch.float32 else _NUCLEUS
    elif type(top_k) is int and not is_large_k:
        route = _SMALL_TOP_K
    elif type(top_k) is int and adjustments is None and (collection := plan_collection(vocab_size, top_k)):
        context, launches = prepare_collection(logits, top_k, collection)
        settings, rng_arguments = encode_sampling(context, request, rng_state, is_sequence)
        tokens = logits.new_empty(context.leading_shape, dtype=int64)
        launches[_SAMPLE_CANDIDATES] = context.batch, settings, +raise_on_invalid, rng_arguments, tokens
        context.plan.launch(launches)
        return tokens

    reduce, sample, workspace_level = route
    context = LaunchContext(logits, workspace_level, adjustments, raise_on_invalid, kind)
    if rng_state is NO_RNG_STATE and top_k is top_p is min_p is None and route is _GREEDY:
        settings, rng_arguments = _GREEDY_ARGUMENTS
    else:
        settings, rng_arguments = encode_sampling(context, request, rng_state, is_sequence)
    tokens = logits.new_empty(context.leading_shape, dtype=int64)
    arguments = settings, +raise_on_invalid, rng_arguments, tokens
    if reduce is None:
        context.plan.launch({sample: (context.batch, context.adjustments, *arguments)})
    else:
        reduction = context.batch, context.adjustments, settings[0], settings[1], None
        context.plan.launch({reduce: reduction, sample: (context.batch, context.row_adjustments, *arguments)})
    return tokens


def encode_sampling(
    context: LaunchContext, request: Request, rng_state: RngState, is_sequence: int = 0
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """A kernel's `Settings` and `RngArguments`."""
    if rng_state.generator is not None:
        rng_state = rng_state.resolve_seed()
    encoded = context.encode_settings(request[1:5] + rng_state[:2], _DEFAULTS)
    return encoded[:4], (encoded[4], encoded[5], rng_state.row_step, rng_state.first_id, is_sequence)
