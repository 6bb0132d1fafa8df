"""The gradient rule of softmax: the primitive in the forward pass, and torch's fused kernel in the backward pass."""

from typing import Any

import torch
from torch import Tensor

from .._composite import compute_softmax_formula
from .._logprob_math import to_column
from .._ops import primitives
from .._ops.dispatch import needs_gradient, register_gradient
from .._ops.internals import compute_log_softmax_gradient, compute_softmax_gradient, is_transformed


@register_gradient(primitives.compute_softmax)
def compute_softmax(logits: Tensor, temperature: float | Tensor, dtype: torch.dtype, log: bool) -> Tensor:
    if is_transformed(logits) or needs_gradient(temperature):
        return compute_softmax_formula(logits, -1, to_column(temperature, logits), dtype, log)
    return Softmax.apply(logits, temperature, dtype, log)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, temperature: float | Tensor, dtype: torch.dtype, log: bool) -> Tensor:
        result = primitives.compute_softmax(logits, temperature, dtype, log)
        is_per_row = isinstance(temperature, Tensor)
        ctx.save_for_backward(result, temperature if is_per_row else None)
        ctx.temperature, ctx.log = None if is_per_row else temperature, log
        return result

    @staticmethod
    def backward(ctx: Any, result_grad: Tensor) -> tuple[Tensor, None, None, None]:
        result, row_temperature = ctx.saved_tensors
        compute_gradient = compute_log_softmax_gradient if ctx.log else compute_softmax_gradient
        gradient = compute_gradient(result_grad, result, -1, result.dtype)
        if row_temperature is not None:
            gradient = gradient / to_column(row_temperature, result)
        elif ctx.temperature != 1:
            gradient = gradient.div_(ctx.temperature)
        return gradient, None, None, None  # autograd casts it to the dtype of the logits
