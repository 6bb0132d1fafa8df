"""The gradient rules of the filters. The kept set counts as constant."""

import torch
from torch import Tensor

from .._ops import primitives
from .._ops.dispatch import register_gradient
from .._request import Request
from .surrogates import (
    attach_surrogate,
    detach_logits,
    make_logit_surrogate,
    make_logprob_surrogate,
    reject_setting_gradients,
)


@register_gradient(primitives.find_threshold)
def find_threshold(request: Request) -> tuple[Tensor, Tensor]:
    reject_setting_gradients(request)
    logit, token = primitives.find_threshold(detach_logits(request))
    return attach_surrogate(logit, token, make_logit_surrogate(request, token.unsqueeze(-1) >= 0)), token


@register_gradient(primitives.apply_filters)
def apply_filters(request: Request, dtype: torch.dtype, as_probs: bool) -> Tensor:
    reject_setting_gradients(request)
    result = primitives.apply_filters(detach_logits(request), dtype, as_probs)
    if as_probs:
        return result + result.nan_to_num() * make_logprob_surrogate(request, result).expm1()
    return result + make_logit_surrogate(request, result.isfinite()).to(dtype)
