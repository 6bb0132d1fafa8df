"""The gradient rule of the logprobs that come with a draw. The tokens count as constant."""

from torch import Tensor

from .._ops import primitives
from .._ops.dispatch import register_gradient
from .._ops.schemas import detach_arguments
from .._request import Request, RngState
from .surrogates import attach_surrogate, compute_constant_probs, make_logprob_surrogate, reject_setting_gradients


@register_gradient(primitives.sample_and_score)
def sample_and_score(request: Request, rng_state: RngState, mode: str, top_n: int) -> tuple[Tensor, ...]:
    scored = Request(request.logits) if mode == "raw" else request.remove_filters() if mode == "tempered" else request
    reject_setting_gradients(scored)
    arguments = detach_arguments(request, rng_state, mode, top_n)
    tokens, logprobs, top_tokens, top_logprobs = primitives.sample_and_score(*arguments)
    surrogate = make_logprob_surrogate(scored, compute_constant_probs(scored))
    logprobs = attach_surrogate(logprobs, tokens, surrogate)
    return tokens, logprobs, top_tokens, attach_surrogate(top_logprobs, top_tokens, surrogate)
