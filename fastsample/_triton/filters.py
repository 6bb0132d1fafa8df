"""The kept set, as its last token or as whole rows."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, float32, int64

from .._request import FILTER_MARGIN, Request, get_adjusted_dtype
from ..kernels import filters as kernels
from .reduction import (
    MAX_SHORT_ROW,
    MAX_SHORT_ROW_AT_LARGE_K,
    MAX_SMALL_K,
    REDUCE_MAXIMA,
    REDUCE_SUMS,
    plan_collection,
    prepare_collection,
)
from .runtime.context import DEFAULT_SETTINGS, NO_TABLE, NULL, NULL_FLOATS, NULL_INTEGERS, LaunchContext
from .runtime.layout import NO_WORKSPACE, SEARCH
from .runtime.plan import KernelSpec
from .runtime.shapes import map_candidates, map_chunks, map_short_rows

_KEPT_LOGITS, _KEPT_PROBS, _LAST_TOKEN = kernels.KEPT_LOGITS.value, kernels.KEPT_PROBS.value, kernels.LAST_TOKEN.value
_SCORES = kernels.SCORES.value
_NO_SCORES = 0, NULL_INTEGERS, NULL_FLOATS, 0, NULL_INTEGERS, NULL_FLOATS, 0, NULL_INTEGERS
_DTYPES = float32, torch.bfloat16, torch.float16

FIND_CUTOFF = KernelSpec(kernels.find_cutoff_kernel, (FILTER_MARGIN,), max_registers=128)
_FILTER_CANDIDATES = KernelSpec(kernels.filter_candidates_kernel, (FILTER_MARGIN,), map_candidates, 128)
_FILTER_SHORT_ROWS = {
    (result, dtype): KernelSpec(kernels.filter_short_rows_kernel, (result, FILTER_MARGIN), map_short_rows)
    for result in (_KEPT_LOGITS, _KEPT_PROBS, _LAST_TOKEN)
    for dtype in _DTYPES
}
_WRITE = {
    (result, dtype): KernelSpec(kernels.write_filtered_kernel, (result,), partial(map_chunks, name="write"))
    for result in (_KEPT_LOGITS, _KEPT_PROBS, kernels.ADJUSTED_LOGITS.value)
    for dtype in _DTYPES
}


def find_threshold(request: Request) -> tuple[Tensor, Tensor]:
    logits = request.logits
    logit = logits.new_empty(logits.shape[:-1], dtype=get_adjusted_dtype(request))
    token = logits.new_empty(logits.shape[:-1], dtype=int64)
    _filter_rows(request, _LAST_TOKEN, logit, token, True)
    return logit, token


def apply_filters(request: Request, dtype: torch.dtype, as_probs: bool, is_specialized: bool = True) -> Tensor:
    """Unless `is_specialized`, it uses the kernels that serve any V and k, which need no further compiling."""
    output = request.logits.new_empty(*request.logits.shape, dtype=dtype)
    _filter_rows(request, _KEPT_PROBS if as_probs else _KEPT_LOGITS, output, NULL_INTEGERS, is_specialized)
    return output


def write_adjusted(context: LaunchContext) -> Tensor:
    """With a history, this must follow `reduce_chunks_kernel`."""
    output = context.logits.new_empty(context.logits.shape, dtype=float32)
    context.plan.launch(
        {_WRITE[kernels.ADJUSTED_LOGITS.value, float32]: (context.batch, context.row_adjustments, 0, output)}
    )
    return output


def encode_distribution(
    context: LaunchContext,
    settings: tuple[Any, ...],
    draft_tokens: tuple[Any, ...] = NO_TABLE[int64],
    scores: tuple[Any, ...] = _NO_SCORES,
) -> tuple[Any, ...]:
    """The arguments with which FIND_CUTOFF stores each row's cutoff and sum. An invalid row is only marked."""
    unused = NULL[context.plan.dtype if context.adjustments is None else float32], NULL_INTEGERS
    result = _KEPT_PROBS if scores is _NO_SCORES else _SCORES
    return context.batch, context.row_adjustments, settings, 0, result, unused, draft_tokens, scores


def _filter_rows(request: Request, result: int, output: Tensor, tokens: Any, is_specialized: bool) -> None:
    logits, top_k, adjustments, raises = request.logits, request.top_k, request.adjustments, request.raise_on_invalid
    vocab_size, k = logits.shape[-1], top_k if type(top_k) is int else 0  # 0 unless all rows have the same top-k
    if is_specialized and vocab_size <= (MAX_SHORT_ROW_AT_LARGE_K if k > MAX_SMALL_K else MAX_SHORT_ROW):
        context = LaunchContext(logits, NO_WORKSPACE, adjustments, raises)
        settings = context.encode_settings(request[1:5], DEFAULT_SETTINGS)
        spec = _FILTER_SHORT_ROWS[result, output.dtype]
        context.plan.launch({spec: (context.batch, context.adjustments, settings, +raises, output, tokens)})
        return

    last = output if result == _LAST_TOKEN else NULL[logits.dtype if adjustments is None else float32], tokens
    collection = plan_collection(vocab_size, k) if is_specialized and adjustments is None else None
    if collection:
        context, launches = prepare_collection(logits, k, collection)
        settings = context.encode_settings(request[1:5], DEFAULT_SETTINGS)
        launches[_FILTER_CANDIDATES] = context.batch, settings, +raises, result, last
    else:
        context = LaunchContext(logits, SEARCH, adjustments, raises)
        settings = context.encode_settings(request[1:5], DEFAULT_SETTINGS)
        reduce = REDUCE_MAXIMA if 0 < k <= MAX_SMALL_K and adjustments is None else REDUCE_SUMS
        arguments = settings, +raises, result, last, NO_TABLE[int64], _NO_SCORES
        launches = {reduce: (context.batch, context.adjustments, *settings[:2], None)}
        launches[FIND_CUTOFF] = context.batch, context.row_adjustments, *arguments
    if result != _LAST_TOKEN:
        launches[_WRITE[result, output.dtype]] = context.batch, context.adjustments, +(not collection), output
    context.plan.launch(launches)
