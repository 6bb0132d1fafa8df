"""The custom operators: one for each primitive, valid for torch's compilers, and batched in one backend call."""

import gc
import importlib

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

import fastsample as fs
from fastsample._arguments.request import make_request
from fastsample._ops.dispatch import PRIMITIVES
from fastsample._ops.schemas import flatten_arguments, unpack_arguments
from fastsample._request import RngState

from ..support.calls import call_everything, make_call_inputs
from ..support.rows import make_flat_logits


def make_primitive_arguments(name, seed=0):
    logits, ids = make_flat_logits(2, 70, seed=seed).requires_grad_(), torch.tensor([[3, 5], [8, 1]]) + seed
    temperature, slots = torch.tensor([0.5, 2.0]) + seed, make_flat_logits(6, 70, seed=seed).view(2, 3, 70)
    request = make_request(logits, temperature, 9, 0.9, penalties=fs.Penalties(ids, repetition=1.5))
    rng_state = RngState(-(2**63) + 1, torch.tensor(seed), 12345)
    constant = make_request(logits.detach(), 0.5)
    statistics = fs._torch.compute_logprobs(constant, ids, True, True)
    return {
        "sample_tokens": (request, rng_state),
        # opcheck adds all results into the first one, which is int64 here, so it cannot check this gradient.
        "sample_and_score": (request._replace(logits=logits.detach()), rng_state, "filtered", 2),
        "find_threshold": (request,),
        "apply_filters": (request, torch.float32, True),
        "list_kept_tokens": (request, 9),
        "compute_softmax": (logits, temperature, torch.float32, True),
        "select_topk": (logits, 3, True, True),
        "sample_from_weights": (torch.eye(70)[ids[0]], 2, True, None),
        "extend_beams": (make_request(slots.clone().requires_grad_()), slots[:, :, 0].clone(), 4),
        "verify_tokens": (make_request(slots, temperature[0]), rng_state, ids, slots[:, 1:]),
        "compute_logprobs": (make_request(logits, temperature), ids[:, 0], False, False, ids),
        "compute_logprobs_backward": (constant, ids, None, *statistics[1:], statistics[0], temperature),
        "find_sigma_floor": (request._replace(logits=logits.detach()), temperature),
        "count_prefix": (request._replace(logits=logits.detach()), temperature, ids[:, 0]),
        "find_typical_band": (constant, statistics[2], statistics[3] - statistics[1], temperature),
        "match_prefix": (ids[:, [0, 1, 0, 1, 0]], ids[:, 0]),
    }[name]


def make_operator_arguments(name, seed=0):
    primitive = PRIMITIVES[name]
    nonce = [torch.tensor(seed)] * primitive.is_random
    return (*flatten_arguments(primitive.parameters, make_primitive_arguments(name, seed)), *nonce)


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIMITIVES)
def test_opcheck(name):
    outcomes = torch.library.opcheck(getattr(torch.ops.fastsample, name), make_operator_arguments(name))
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hash_arguments", "check_headers", "attach_shard_gradient"])
def test_opcheck_of_the_distributed_operators(name):
    importlib.import_module("fastsample.distributed")
    logits, tokens = make_flat_logits(2, 70), torch.tensor([3, 5])
    results = fs._torch.compute_logprobs(make_request(logits), tokens, True, True)
    arguments = {
        "hash_arguments": ("top_k=int", [tokens], [9], logits.device),
        "check_headers": (torch.tensor([[5, 0, 70, 0]]), 70, None),
        "attach_shard_gradient": (logits.requires_grad_(), 1.0, None, tokens, *results),
    }[name]
    assert set(torch.library.opcheck(getattr(torch.ops.fastsample, name), arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", PRIMITIVES)
def test_arguments_survive_flattening(name):
    parameters, arguments = PRIMITIVES[name].parameters, make_primitive_arguments(name)
    assert unpack_arguments(parameters, iter(flatten_arguments(parameters, arguments))) == list(arguments)


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
@pytest.mark.parametrize("name", PRIMITIVES)
@torch.no_grad()
def test_no_reference_cycle_holds_an_argument_or_a_result(name, device_type):
    """torch's CUDA graph trees would checkpoint such a tensor as allocated, and later find it without an owner."""

    def run_operator():
        arguments = [
            value.to(device_type, copy=True) if isinstance(value, torch.Tensor) else value
            for value in make_operator_arguments(name)
        ]
        leaves = tree_leaves([arguments, PRIMITIVES[name].operator(*arguments)])
        return [StorageWeakRef(leaf.untyped_storage()) for leaf in leaves if isinstance(leaf, torch.Tensor)]

    run_operator()  # imports modules and compiles kernels, as torch's warm-up call does
    gc.disable()
    try:
        assert all(storage.expired() for storage in run_operator())
    finally:
        gc.enable()


@pytest.mark.parametrize("name", PRIMITIVES)
@torch.no_grad()
def test_vmap_makes_one_backend_call(name, monkeypatch):
    primitive, entries = PRIMITIVES[name], [make_operator_arguments(name, seed) for seed in range(3)]
    dims = tuple(-1 if isinstance(value, torch.Tensor) else None for value in entries[0])
    columns = zip(*entries, strict=True)
    batched = [
        values[0] if dim is None else torch.stack(values, dim) for dim, values in zip(dims, columns, strict=True)
    ]
    expected = [primitive.operator(*entry) for entry in entries]

    calls, call_backend = [], primitive._call_backend
    monkeypatch.setattr(primitive, "_call_backend", lambda arguments: calls.append(name) or call_backend(arguments))
    actual = torch.vmap(primitive.operator, dims, randomness="different")(*batched)
    assert calls == [name]
    by_entry = actual.unbind() if primitive.result_count == 1 else zip(*actual, strict=True)
    torch.testing.assert_close(list(by_entry), expected)


def call_extra_filters(logits, ids, temperature, bitmask):
    bias = fs.compute_dry_bias(ids, multiplier=temperature)
    return fs.probs(logits, top_n_sigma=2.0, typical_p=0.5, bias=bias, bitmask=bitmask)


def list_profiled_operators(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        function(*make_call_inputs(2))
    return {event.name.removeprefix("fastsample::") for event in profiler.events() if "fastsample::" in event.name}


@pytest.mark.slow
def test_profiles_name_each_operator_and_eager_calls_skip_them():
    assert list_profiled_operators(call_everything) == set()
    assert list_profiled_operators(call_extra_filters) == set()
    calls = [torch.func.functionalize(call) for call in (call_everything, call_extra_filters)]
    assert set().union(*map(list_profiled_operators, calls)) == set(PRIMITIVES) - {"compute_logprobs_backward"}
