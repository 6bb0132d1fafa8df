"""The cases of an inference engine's step: stateless calls with adjustments, and `Sampler`."""

import math
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import fastsample as fs

from . import baselines, checks, peers
from .case import CONTROL, Case, make_binder

BANNED_ID = 11
# Row i has the settings at index i % 4.
REQUEST_SETTINGS = [
    {"temperature": 0.0, "top_k": 0, "top_p": 1.0},
    {"temperature": 0.8, "top_k": 50, "top_p": 1.0},
    {"temperature": 1.0, "top_k": 0, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.95},
]


def make_bias_arguments(logits):
    ids = torch.full((len(logits), 1), BANNED_ID, device=logits.device)
    return {"logits": logits, "bias": (ids, torch.full(ids.shape, -math.inf, device=logits.device))}


def make_bitmask_arguments(logits):
    """The bitmask bans about half of the tokens, and never a row's most probable one."""
    batch_size, vocab_size = logits.shape
    bitmask = torch.randint(-(2**31), 2**31, (batch_size, math.ceil(vocab_size / 32)), device=logits.device).int()
    return {"logits": logits, "bitmask": bitmask.scatter_(1, logits.argmax(1, keepdim=True) // 32, -1)}


def make_request_arguments(logits, history_length):
    (batch_size, vocab_size), device = logits.shape, logits.device
    requests = [REQUEST_SETTINGS[row % len(REQUEST_SETTINGS)] for row in range(batch_size)]
    settings = {name: torch.tensor([request[name] for request in requests], device=device) for name in requests[0]}
    # Log-uniform ids: low ids recur, as in text.
    history = (vocab_size ** torch.rand(batch_size, history_length, device=device)).long() - 1
    return {"logits": logits, "penalties": fs.Penalties(history, None, 1.1, 0.2, 0.1), **settings}


def make_serving_arguments(logits):
    return make_request_arguments(logits, 1024) | make_bitmask_arguments(logits)


def bind_control(bitmask=None, bias=None, penalties=None, top_n=None, **arguments):
    return partial(fs.sample, **arguments)


def bind_sampler(logits, penalties, top_n, temperature, top_k, top_p, seed, position):
    """`position` is unused: the sampler takes each request's position from its history."""
    sampler = fs.Sampler(logits.shape[1], len(logits), device=logits.device)
    columns = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    columns = {name: column.tolist() for name, column in columns.items()}
    slots = []
    for row, history in enumerate(penalties.generated.tolist()):
        params = fs.SamplingParams(
            **{name: column[row] for name, column in columns.items()},
            repetition_penalty=penalties.repetition,
            presence_penalty=penalties.presence,
            frequency_penalty=penalties.frequency,
        )
        slots.append(sampler.add_request(params, output_token_ids=history))
    slots = torch.tensor(slots, device=logits.device)
    # Every step appends to the histories. Restoring the private state is much faster than adding the requests again.
    snapshot = [(tensor, tensor.clone()) for tensor in tree_leaves(sampler._state)]

    def run_step(logits):
        output = sampler.sample_tokens(logits, slots, top_n=top_n)
        return output.tokens, output.logprobs, output.top_tokens, output.top_logprobs

    def reset_state():
        for tensor, initial_value in snapshot:
            tensor.copy_(initial_value)

    return run_step, reset_state


def bind_torch_sampler(logits, **arguments):
    return partial(baselines.run_serving_step, **arguments), None


def make_adjustment_case(name, make_arguments):
    implementations = {
        "fastsample": make_binder(fs.sample),
        CONTROL: bind_control,
        "torch": make_binder(baselines.sample_adjusted),
    }
    settings = {"top_k": 50, "top_p": 0.9}
    return Case(name, implementations, checks.make_tokens_check, settings, make_arguments, ("fastsample", CONTROL))


def make_sampler_case(history_length, top_n):
    return Case(
        f"Sampler{'' if top_n is None else ' + logprobs'}, history={history_length}",
        {"fastsample": bind_sampler, "sort": bind_torch_sampler, "vllm": peers.bind_vllm_sampler},
        checks.make_sampler_check,
        {"top_n": top_n},
        partial(make_request_arguments, history_length=history_length),
        seeded=("fastsample",),
        min_batch_size=len(REQUEST_SETTINGS),
        is_stateful=True,
    )


SERVING_STEP = Case(
    "serving step",
    {
        "fastsample": make_binder(fs.sample_with_logprobs),
        CONTROL: bind_control,
        "sort": make_binder(baselines.run_serving_step),
        "transformers": peers.bind_transformers_serving,
    },
    checks.make_serving_check,
    {"top_n": 5},
    make_serving_arguments,
    seeded=("fastsample", CONTROL),
    min_batch_size=len(REQUEST_SETTINGS),
)
STATELESS_CASES = [
    make_adjustment_case("one banned id", make_bias_arguments),
    make_adjustment_case("bitmask", make_bitmask_arguments),
    SERVING_STEP,
]
SAMPLER_CASES = [make_sampler_case(length, top_n) for top_n in (None, 5) for length in (128, 2048, 32_768)]
