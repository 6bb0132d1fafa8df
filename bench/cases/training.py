"""The cases of a forward and a backward pass through the logits."""

from functools import partial

import torch

import fastsample as fs

from . import baselines, calls, checks
from .case import Case, make_binder


def run_training_step(function, logits, **arguments):
    """Return the outputs of `function`, and then the gradient of their sum."""
    logits = logits.detach().requires_grad_()
    outputs = function(logits, **arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    (gradient,) = torch.autograd.grad(sum(outputs).sum(), logits)
    return *(output.detach() for output in outputs), gradient


def bind_in_place(function, logits, **arguments):
    """Bind a copy of `logits`, since each call overwrites them with the gradient."""
    return partial(run_training_step, function, logits.clone(), inplace_backward=True, **arguments)


def bind_compiled(function, **arguments):
    return partial(run_training_step, torch.compile(function, fullgraph=True, dynamic=False), **arguments)


def make_training_case(name, function, baseline, make_arguments, with_compiled=True):
    implementations = {
        "fastsample": make_binder(partial(run_training_step, function)),
        "fastsample in place": partial(bind_in_place, function),
        "torch": make_binder(partial(run_training_step, baseline)),
    }
    if with_compiled:
        implementations["compiled torch"] = partial(bind_compiled, baseline)
    return Case(f"{name} + backward", implementations, checks.make_training_check, make_arguments=make_arguments)


def run_softmax_step(softmax, input, output_gradient, temperature):
    input = input.detach().requires_grad_()
    probs = softmax(input, temperature=temperature)
    return probs.detach(), *torch.autograd.grad(probs, input, output_gradient)


def make_softmax_arguments(logits):
    return {"input": logits, "output_gradient": torch.randn_like(logits)}


LOGPROBS_AND_ENTROPY = make_training_case(
    "logprobs_and_entropy",
    fs.logprobs_and_entropy,
    baselines.compute_logprobs_and_entropy,
    calls.make_logprobs_arguments,
)
LOGPROBS = make_training_case("logprobs", fs.logprobs, baselines.compute_logprobs, calls.make_logprobs_arguments)
KEPT_LOGPROBS = make_training_case(
    "logprobs, kept", fs.logprobs, baselines.compute_kept_logprobs, calls.make_kept_arguments, with_compiled=False
)
SOFTMAX = Case(
    "softmax + backward",
    {
        "fastsample": make_binder(partial(run_softmax_step, fs.softmax)),
        "torch": make_binder(partial(run_softmax_step, baselines.compute_softmax)),
    },
    checks.make_softmax_gradient_check,
    {"temperature": 0.5},
    make_softmax_arguments,
)
CASES = [SOFTMAX, KEPT_LOGPROBS, LOGPROBS_AND_ENTROPY, LOGPROBS]
