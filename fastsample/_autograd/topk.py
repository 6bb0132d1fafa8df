"""The gradient rules of the top-k selections. The indices count as constant."""

from torch import Tensor

from .._ops import primitives
from .._ops.dispatch import register_gradient
from .._request import Request
from .surrogates import attach_surrogate, compute_constant_probs, detach_logits, make_logprob_surrogate


@register_gradient(primitives.select_topk)
def select_topk(values: Tensor, k: int, largest: bool, is_sorted: bool) -> tuple[Tensor, Tensor]:
    _, indices = primitives.select_topk(values.detach(), k, largest, is_sorted)
    return values.gather(-1, indices), indices


@register_gradient(primitives.extend_beams)
def extend_beams(request: Request, scores: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    best_scores, beams, tokens = primitives.extend_beams(detach_logits(request), scores.detach(), n)
    score_surrogate = (scores - scores.detach()).where(scores.isfinite(), 0.0)
    surrogate = make_logprob_surrogate(request, compute_constant_probs(request)) + score_surrogate.unsqueeze(2)
    indices = beams * request.logits.shape[-1] + tokens
    return attach_surrogate(best_scores, indices, surrogate.flatten(1)), beams, tokens
