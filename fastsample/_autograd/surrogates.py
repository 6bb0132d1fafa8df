"""Derivatives for results that a backend computed without them.

A surrogate is a tensor of zeros that varies with the logits as a result does, to every order and in both modes.
Adding it to the result changes no value.
"""

import math

import torch
from torch import Tensor

from .._ops import primitives
from .._ops.dispatch import needs_gradient
from .._request import Request, get_named_settings, get_working_dtype


def reject_setting_gradients(request: Request) -> None:
    """Only the logits get a gradient, so a setting that requires one is an error rather than silently constant."""
    for name, value in get_named_settings(request).items():
        if needs_gradient(value):
            raise ValueError(
                f"{name} must not require a gradient: only logits get one. Detach it, or apply it yourself"
            )


def detach_logits(request: Request) -> Request:
    """The settings stay attached, so that an enclosing torch.func transform that differentiates one is rejected too."""
    return request._replace(logits=request.logits.detach())


def compute_constant_probs(request: Request) -> Tensor:
    """The request's probabilities, without derivatives. An invalid row is NaN."""
    request = detach_logits(request)._replace(raise_on_invalid=False)
    return primitives.apply_filters(request, get_working_dtype(request.logits), True)


def make_logit_surrogate(request: Request, is_kept: Tensor) -> Tensor:
    """The surrogate of the adjusted logits. It is constant where `is_kept` is false."""
    logits, adjustments = request.logits, request.adjustments
    surrogate = torch.where(is_kept & logits.isfinite(), logits - logits.detach(), 0.0)
    if adjustments is None or adjustments.generated is None:
        return surrogate
    # Of the adjustments, only the repetition penalty has a slope other than 1.
    with_repetition = adjustments._replace(presence=0.0, frequency=0.0)
    penalized, unpenalized = (
        primitives.apply_filters(
            Request(logits.detach(), adjustments=variant, raise_on_invalid=False), get_working_dtype(logits), False
        )
        for variant in (with_repetition, with_repetition._replace(repetition=1.0))
    )
    return surrogate * (penalized / unpenalized).nan_to_num(1.0, 1.0, 1.0)


def make_logprob_surrogate(request: Request, probs: Tensor) -> Tensor:
    """The surrogate of `probs.log()`, for the request's constant `probs`. A greedy or invalid row is constant."""
    logits, temperature = request.logits, request.temperature
    slope: float | Tensor
    if isinstance(temperature, Tensor):
        slope = torch.where((temperature > 0) & (temperature < math.inf), 1 / temperature, 0.0).nan_to_num()
        slope = slope.reshape(*logits.shape[:-1], 1) if slope.ndim else slope
    else:
        slope = 1 / temperature if temperature else 0.0
    scaled = make_logit_surrogate(request, ~probs.isnan()).to(probs.dtype) * slope
    return scaled - (probs.nan_to_num() * scaled.expm1()).sum(-1, keepdim=True).log1p()


def attach_surrogate(results: Tensor, tokens: Tensor, surrogate: Tensor) -> Tensor:
    """`results` with the derivatives of `surrogate [..., V]` at `tokens`. Both are `[...]` or `[..., n]`."""
    ids = tokens if tokens.ndim == surrogate.ndim else tokens.unsqueeze(-1)
    gathered = surrogate.gather(-1, ids.clamp(0, surrogate.shape[-1] - 1)).reshape(results.shape)
    return results + gathered.where(results.isfinite(), 0.0).to(results.dtype)
