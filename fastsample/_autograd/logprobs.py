"""The gradient rule of logprobs and entropy.

An ordinary backward pass reads the logits once and writes their gradient once. Forward mode, torch.func and a backward
pass that is itself differentiated use surrogates.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._ops import primitives
from .._ops.backends import select_backend
from .._ops.dispatch import register_gradient
from .._ops.internals import count_aliases, get_version, is_plain, is_transformed
from .._ops.logprobs import gather_kept_rows, run_logprobs_backward
from .._request import Request
from .in_place import can_overwrite
from .overwrite_guard import OverwriteGuard, remove_guard
from .surrogates import compute_constant_probs, detach_logits, make_logprob_surrogate, reject_setting_gradients


@register_gradient(primitives.compute_logprobs)
def compute_logprobs(
    request: Request,
    tokens: Tensor | None,
    with_entropy: bool,
    for_backward: bool,
    kept: Tensor | None,
    inplace_backward: bool = False,
) -> tuple[Any, ...]:
    if isinstance(request.temperature, Tensor):
        reject_setting_gradients(request)
    if not is_transformed(request.logits):
        results = Logprobs.apply(request.logits, request, tokens, with_entropy, kept, inplace_backward)
    else:
        logprobs, entropy, row_max, log_sum_exp = primitives.compute_logprobs(
            detach_logits(request), tokens, with_entropy, True, kept
        )
        surrogates = _make_surrogates(request, tokens, kept, log_sum_exp)
        results = logprobs + surrogates[0], entropy + surrogates[1] if with_entropy else None, row_max, log_sum_exp
    return results if for_backward else (*results[:2], None, None)


class Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        request: Request,
        tokens: Tensor | None,
        with_entropy: bool,
        kept: Tensor | None,
        inplace_backward: bool,
    ) -> tuple[Any, ...]:
        logprobs, entropy, row_max, log_sum_exp = primitives.compute_logprobs(request, tokens, with_entropy, True, kept)
        # The caller may mask the entropy in place. An eager backward pass detects that, which saves a copy.
        ctx.entropy = saved_entropy = None
        if with_entropy and is_plain(logits):
            ctx.entropy, ctx.entropy_version = entropy.detach(), get_version(entropy)
        elif with_entropy:
            saved_entropy, entropy = entropy, entropy.neg().neg()  # the compiler would remove a `clone`
        save_backward_inputs(ctx, request, tokens, kept, saved_entropy, row_max, log_sum_exp)
        ctx.mark_non_differentiable(row_max, log_sum_exp)
        ctx.inplace_backward = inplace_backward and is_plain(logits)
        ctx.alias_count = count_aliases(logits) if ctx.inplace_backward else 0
        remove_guard(logits)
        return logprobs, entropy, row_max, log_sum_exp

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor | None, entropy_grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
        request, tokens, kept, entropy, row_max, log_sum_exp, logprob_grad = load_backward_inputs(ctx, logprob_grad)
        logits = request.logits
        if is_backward_transformed(logprob_grad, entropy_grad):
            compute_vjp = torch.func.vjp(
                lambda values: _make_surrogates(request._replace(logits=values), tokens, kept, log_sum_exp), logits
            )[1]
            entropy_grad = torch.zeros_like(log_sum_exp) if entropy_grad is None else entropy_grad
            return *compute_vjp((logprob_grad, entropy_grad)), None, None, None, None, None

        if entropy_grad is not None and ctx.entropy is not None:
            is_modified = get_version(ctx.entropy) != ctx.entropy_version
            entropy = primitives.compute_logprobs(request, tokens, True, False, kept)[1] if is_modified else ctx.entropy
        arguments = request, tokens, kept, entropy, row_max, log_sum_exp, logprob_grad, entropy_grad
        if ctx.inplace_backward and can_overwrite(logits, ctx, ctx.alias_count):
            guard = OverwriteGuard(logits)
            gradient = run_logprobs_backward(select_backend(logits), *arguments, logits.detach())
            torch.autograd.graph.increment_version(gradient)  # autograd does not see what a kernel writes
            guard.version = get_version(logits)
        else:
            gradient = primitives.compute_logprobs_backward(*arguments)
        return gradient, None, None, None, None, None


def save_backward_inputs(
    ctx: Any, request: Request, tokens: Tensor | None, kept: Tensor | None, *statistics: Tensor | None
) -> None:
    """Save the arguments of `compute_logprobs`, and its entropy, maximum and log-sum-exp."""
    row_temperature = request.temperature if isinstance(request.temperature, Tensor) else None
    ctx.temperature = request.temperature if row_temperature is None else None
    # A rollout under `inference_mode` yields tensors that autograd cannot save.
    constants = [
        tensor.clone() if tensor is not None and tensor.is_inference() else tensor
        for tensor in (row_temperature, tokens, kept)
    ]
    ctx.save_for_backward(request.logits, *constants, *statistics)
    ctx.set_materialize_grads(False)


def load_backward_inputs(ctx: Any, logprob_grad: Tensor | None) -> tuple[Any, ...]:
    """The arguments of the primitive `compute_logprobs_backward`, except the last."""
    logits, row_temperature, tokens, kept, entropy, row_max, log_sum_exp = ctx.saved_tensors
    request = Request(logits, ctx.temperature if row_temperature is None else row_temperature, raise_on_invalid=False)
    if logprob_grad is None:
        logprob_grad = row_max.new_zeros((*row_max.shape, 0) if tokens is None else tokens.shape)
    return request, tokens, kept, entropy, row_max, log_sum_exp, logprob_grad


def is_backward_transformed(*result_grads: Tensor | None) -> bool:
    """Whether the running backward pass is itself differentiated or batched."""
    return torch.is_grad_enabled() or any(grad is not None and is_transformed(grad) for grad in result_grads)


def _make_surrogates(
    request: Request, tokens: Tensor | None, kept: Tensor | None, log_sum_exp: Tensor
) -> tuple[Tensor, Tensor]:
    """The surrogates of the logprobs and of the entropy."""
    if kept is not None:
        request, tokens, _ = gather_kept_rows(request._replace(raise_on_invalid=False), tokens, kept)
    probs = compute_constant_probs(request).masked_fill(log_sum_exp.isnan().unsqueeze(-1), math.nan)
    surrogate, probs = make_logprob_surrogate(request, probs), probs.nan_to_num()
    entropy = (surrogate.expm1() * torch.special.entr(probs) - surrogate.exp() * probs * surrogate).sum(-1)
    if tokens is None:
        return surrogate[..., :0], entropy
    ids = tokens if tokens.ndim == surrogate.ndim else tokens.unsqueeze(-1)
    logprobs = surrogate.gather(-1, ids.clamp(0, surrogate.shape[-1] - 1)).masked_fill(ids < 0, 0.0)
    return logprobs.reshape(tokens.shape), entropy
