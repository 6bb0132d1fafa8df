"""The logprobs of given tokens and the entropy, and their gradient."""

from functools import partial
from typing import Any

from torch import Tensor, float32, int64

from .._request import MAX_FUSED_KEPT, Request
from ..kernels import logprobs as kernels
from ..kernels import softmax
from .reduction import MAX_SHORT_ROW
from .runtime.context import NO_TABLE, NULL_FLOATS, NULL_INTEGERS, ONE, LaunchContext
from .runtime.launch import Launches
from .runtime.layout import NO_WORKSPACE, PARTS
from .runtime.plan import KernelSpec
from .runtime.shapes import map_blocks, map_parts, map_row_lists, map_short_rows
from .softmax import REDUCE_PARTS

KEPT_SIZES = 64, MAX_FUSED_KEPT

_NO_TOKENS = NULL_INTEGERS, 0, 0, 0

_REDUCE_MOMENTS = KernelSpec(softmax.reduce_parts_kernel, (True,), map_parts)
_SCORE_PARTS = KernelSpec(
    kernels.compute_logprobs_kernel, (kernels.PARTS.value,), partial(map_row_lists, block_size=256)
)
_SCORE_SHORT_ROWS = KernelSpec(
    kernels.compute_logprobs_kernel, (kernels.WHOLE_ROW.value,), partial(map_short_rows, values_per_thread=32, step=4)
)
_SCORE_KEPT = [
    KernelSpec(kernels.compute_logprobs_kernel, (kernels.KEPT_IDS.value,), partial(map_row_lists, block_size=size))
    for size in KEPT_SIZES
]
_WRITE_GRADIENT = KernelSpec(kernels.write_gradient_kernel, (0,), partial(map_blocks, name="gradient"))
_WRITE_KEPT_GRADIENT = [
    KernelSpec(kernels.write_gradient_kernel, (size,), partial(map_blocks, name="gradient", splits_short_rows=False))
    for size in KEPT_SIZES
]


def compute_logprobs(
    request: Request, tokens: Tensor | None, with_entropy: bool, for_backward: bool, kept: Tensor | None = None
) -> tuple[Any, ...]:
    logits = request.logits
    needs_parts = kept is None and logits.shape[-1] > MAX_SHORT_ROW
    context = LaunchContext(logits, PARTS if needs_parts else NO_WORKSPACE)
    (temperature,) = context.encode_settings((request.temperature,), (ONE,))
    spec, kept_table, leading_shape = _SCORE_SHORT_ROWS, NO_TABLE[int64], context.leading_shape
    launches: Launches = {}
    if needs_parts:
        spec = _SCORE_PARTS
        launches[_REDUCE_MOMENTS if with_entropy else REDUCE_PARTS] = context.batch, temperature
    elif kept is not None:
        spec, kept_table = _SCORE_KEPT[kept.shape[-1] > KEPT_SIZES[0]], context.encode_table(kept)

    table: tuple[Any, ...]
    if tokens is None:
        table, shape = _NO_TOKENS, (*logits.shape[:-1], 0)
    elif tokens.ndim == logits.ndim:
        table, shape = context.encode_table(tokens), tokens.shape
    elif tokens.ndim == 1:
        table, shape = (tokens, tokens.stride(0), 0, 1), leading_shape
    else:
        table, shape = context.encode_table(tokens.unsqueeze(-1)), leading_shape
    logprobs = logits.new_empty(shape, dtype=float32)
    entropy = logprobs.new_empty(leading_shape) if with_entropy else None
    row_max = logprobs.new_empty(leading_shape) if for_backward else None
    log_sum_exp = logprobs.new_empty(leading_shape) if for_backward else None
    saved = (1, row_max, log_sum_exp) if for_backward else (0, NULL_FLOATS, NULL_FLOATS)
    outputs = logprobs, +with_entropy, entropy if with_entropy else NULL_FLOATS, *saved
    launches[spec] = context.batch, temperature, +request.raise_on_invalid, table, kept_table, outputs
    context.plan.launch(launches)
    return logprobs, entropy, row_max, log_sum_exp


def compute_logits_gradient(
    request: Request,
    row_max: Tensor,
    log_sum_exp: Tensor,
    entropy: Tensor | None,
    tokens: Tensor,
    token_grad: Tensor,
    total_grad: Tensor,
    entropy_grad: Tensor | None,
    out: Tensor,
    kept: Tensor | None = None,
) -> None:
    context = LaunchContext(request.logits, NO_WORKSPACE)
    (temperature,) = context.encode_settings((request.temperature,), (ONE,))
    entropy_inputs = (0, NULL_FLOATS, NULL_FLOATS) if entropy_grad is None else (1, entropy, entropy_grad)
    inputs = row_max, log_sum_exp, tokens, token_grad, total_grad, *entropy_inputs
    output = context.encode_table(out.view(context.logits.shape) if out.ndim > 3 else out, context.plan.dtype)
    spec = _WRITE_GRADIENT if kept is None else _WRITE_KEPT_GRADIENT[kept.shape[-1] > KEPT_SIZES[0]]
    context.plan.launch({spec: (context.batch, temperature, inputs, context.encode_table(kept), output)})
