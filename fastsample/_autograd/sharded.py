"""The gradient of a vocabulary shard, for logprobs and entropy that were merged over all ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._ops import primitives
from .._request import Request
from .logprobs import is_backward_transformed, load_backward_inputs, save_backward_inputs

# Stands for a token that counts, but whose logit is on another rank.
REMOTE_TOKEN = -2

FIRST_DERIVATIVES_ONLY = "the sharded logprobs_and_entropy has first derivatives only, by a plain backward pass"


def attach_shard_gradient(request: Request, columns: Tensor, results: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Copy the logprobs and entropy among the full rows' `results` of `compute_logprobs` into the shard's graph."""
    temperature = request.temperature
    temperatures = (1.0, temperature.detach()) if isinstance(temperature, Tensor) else (temperature, None)
    return _copy_results(request.logits, *temperatures, columns, *results)


@torch.library.custom_op("fastsample::attach_shard_gradient", mutates_args=())
def _copy_results(
    logits: Tensor,
    temperature: float,
    temperature_tensor: Tensor | None,
    columns: Tensor,
    logprobs: Tensor,
    entropy: Tensor,
    row_max: Tensor,
    log_sum_exp: Tensor,
) -> tuple[Tensor, Tensor]:
    return logprobs.clone(), entropy.clone()


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    logits, temperature, temperature_tensor, columns, _, *statistics = inputs
    request = Request(logits, temperature if temperature_tensor is None else temperature_tensor)
    save_backward_inputs(ctx, request, columns, None, *statistics)


def _compute_gradient(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None) -> tuple[Any, ...]:
    if is_backward_transformed(logprob_grad, entropy_grad):
        raise RuntimeError(FIRST_DERIVATIVES_ONLY)
    arguments: tuple[Any, ...] = (*load_backward_inputs(ctx, logprob_grad), entropy_grad)
    return primitives.compute_logprobs_backward(*arguments), *[None] * 7


_copy_results.register_fake(lambda *inputs: (torch.empty_like(inputs[4]), torch.empty_like(inputs[5])))
_copy_results.register_autograd(_compute_gradient, setup_context=_save_inputs)
