"""What `SamplingParams` and `Sampler` refuse, and what a sampler costs in memory and host time."""

import dataclasses
import math
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import fastsample as fs


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("temperature", -1, ValueError),
        ("temperature", None, TypeError),
        ("temperature", [1.0], TypeError),
        ("top_k", 2.0, TypeError),
        ("top_p", math.nan, ValueError),
        ("min_p", 2, ValueError),
        ("seed", 2**64, ValueError),
        ("repetition_penalty", 0, ValueError),
        ("presence_penalty", math.inf, ValueError),
        ("frequency_penalty", "1", TypeError),
        ("logit_bias", [(1, 2.0)], TypeError),
        ("logit_bias", {"1": 2.0}, TypeError),
        ("logit_bias", {-1: 2.0}, ValueError),
        ("logit_bias", {1: math.nan}, ValueError),
        ("logit_bias", {1: None}, TypeError),
        ("logit_bias", dict.fromkeys(range(1025), 1.0), ValueError),
        ("allowed_token_ids", [], ValueError),
        ("allowed_token_ids", [True, False], TypeError),
        ("bad_words_ids", [1, 2], TypeError),
        ("bad_words_ids", [[]], ValueError),
        ("bad_words_ids", [[1] * 17], ValueError),
        ("bad_words_ids", [[0, token] for token in range(257)], ValueError),
        ("stop_token_ids", 2, TypeError),
        ("stop_token_ids", range(257), ValueError),
        ("min_tokens", 11, ValueError),
        ("max_tokens", 0, ValueError),
    ],
)
def test_invalid_params(name, value, error):
    with pytest.raises(error, match=name):
        fs.SamplingParams(**{"max_tokens": 10, name: value})


def test_params_are_immutable_copies():
    bias, word = {np.int64(1): np.float32(2)}, [3, 4]
    params = fs.SamplingParams(logit_bias=bias, bad_words_ids=[word], stop_token_ids=torch.tensor([5]))
    bias.clear()
    word.clear()
    assert params == fs.SamplingParams(logit_bias={1: 2}, bad_words_ids=[[3, 4]], stop_token_ids={5})
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.top_k = 1
    with pytest.raises(TypeError):
        params.logit_bias[1] = 0.0
    assert dataclasses.replace(params, seed=1).logit_bias == {1: 2}
    if sys.version_info >= (3, 15):
        assert {pickle.loads(pickle.dumps(params))} == {params}


def test_every_list_at_its_limit(device):
    params = fs.SamplingParams(
        temperature=0,
        logit_bias={token: float(token) for token in range(1024)} | dict.fromkeys(range(1024, 1100), -math.inf),
        bad_words_ids=[[0, token] for token in range(768, 1024)],
        stop_token_ids=range(512, 768),
        min_tokens=1,
    )
    sampler, logits = fs.Sampler(1100, 1, device=device), torch.zeros(1, 1100, device=device)
    slot = sampler.add_request(params, [0])
    assert [sampler.sample_tokens(logits, [slot]).tokens.item() for _ in range(2)] == [511, 1023]


@pytest.mark.parametrize(
    ("params", "arguments", "error", "message"),
    [
        ({"logit_bias": {10: 1.0}}, {}, ValueError, "logit_bias"),
        ({"allowed_token_ids": [10]}, {}, ValueError, "allowed_token_ids"),
        ({"allowed_token_ids": torch.eye(10, dtype=torch.uint8)[3]}, {}, ValueError, "got a mask"),
        ({"bad_words_ids": [[10, 1]]}, {}, ValueError, "bad_words_ids"),
        ({"stop_token_ids": [10**30]}, {}, ValueError, "stop_token_ids"),
        ({"max_tokens": 1}, {"output_token_ids": [1]}, ValueError, "max_tokens"),
        ({}, {"output_token_ids": [-1]}, ValueError, "output_token_ids"),
        ({}, {"output_token_ids": [10]}, ValueError, "output_token_ids"),
        ({}, {"prompt_token_ids": [1.5]}, TypeError, "prompt_token_ids"),
        ({}, {"prompt_token_ids": "text"}, TypeError, "prompt_token_ids"),
        ({}, {"prompt_token_ids": [2**63]}, ValueError, "prompt_token_ids"),
        ({}, {"prompt_token_ids": torch.ones(2)}, TypeError, "prompt_token_ids"),
        ({}, {"prompt_token_ids": torch.ones(1, 2).long()}, ValueError, "prompt_token_ids"),
        ({}, {"stream_index": -1}, ValueError, "stream_index"),
        ({}, {"params": {"top_k": 1}}, TypeError, "SamplingParams"),
    ],
)
def test_a_refused_request_changes_nothing(params, arguments, error, message):
    sampler, rng_state = fs.Sampler(10, 1), torch.get_rng_state()
    with pytest.raises(error, match=message):
        sampler.add_request(**{"params": fs.SamplingParams(**params)} | arguments)
    assert not any(tensor.any() for tensor in tree_leaves(sampler._state))
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert sampler.add_request(fs.SamplingParams()) == 0


def test_slots_are_allocated_and_freed():
    sampler, params = fs.Sampler(10, 2), fs.SamplingParams()
    assert [sampler.add_request(params) for _ in range(2)] == [0, 1]
    with pytest.raises(ValueError, match="max_requests=2"):
        sampler.add_request(params)
    sampler.remove_request(0)
    for slot in (0, -1, 2):
        with pytest.raises(ValueError, match="slot"):
            sampler.remove_request(slot)
    assert sampler.add_request(params) == 0
    for vocab_size, max_requests in [(0, 1), (2**26 + 1, 1), (1, 0)]:
        with pytest.raises(ValueError, match="must be"):
            fs.Sampler(vocab_size, max_requests)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": torch.zeros(2, 11)}, ValueError, "vocab_size 10"),
        ({"logits": torch.zeros(2, 1, 10)}, ValueError, "shape"),
        ({"logits": torch.zeros(2, 10, device="meta")}, ValueError, "device"),
        ({"logits": torch.zeros(2, 10).long()}, TypeError, "logits"),
        ({"slots": [0, 2]}, ValueError, "in use"),
        ({"slots": [0, -2]}, ValueError, "in use"),
        ({"slots": [0, 0]}, ValueError, "repeat"),
        ({"slots": [0]}, ValueError, "one for each row"),
        ({"slots": torch.tensor([[0, 1]])}, ValueError, "one for each row"),
        ({"slots": torch.zeros(2)}, TypeError, "slots"),
        ({"bitmask": torch.ones(2, 10, dtype=torch.bool)}, TypeError, "bitmask"),
        ({"bitmask": torch.ones(3, 1, dtype=torch.int32)}, ValueError, "bitmask"),
        ({"top_n": 11}, ValueError, "top_n"),
        ({"top_n": True}, TypeError, "top_n"),
        ({"mode": "processed"}, ValueError, "mode"),
    ],
)
def test_a_refused_step_changes_nothing(arguments, error, message):
    sampler = fs.Sampler(10, 3)
    slots = torch.tensor([sampler.add_request(fs.SamplingParams(max_tokens=3)) for _ in range(2)])
    valid = {"logits": torch.zeros(2, 10), "slots": slots}
    sampler.sample_tokens(**valid)
    with pytest.raises(error, match=message):
        sampler.sample_tokens(**valid | arguments)
    assert not sampler.sample_tokens(**valid).finished.any()


def test_verify_draft_checks_its_arguments():
    sampler, draft = fs.Sampler(10, 1), torch.zeros(1, 2, dtype=torch.int64)
    slots = [sampler.add_request(fs.SamplingParams())]
    for logits, message in [(torch.zeros(1, 3, 11), "vocab_size"), (torch.zeros(1, 2, 10), "draft_tokens")]:
        with pytest.raises(ValueError, match=message):
            sampler.verify_draft(logits, slots, draft)
    tokens, accepted = sampler.verify_draft(torch.zeros(1, 3, 10), slots, draft + 10)
    assert (tokens.tolist(), accepted.tolist()) == ([[-1, -1, -1]], [-1])


def test_state_size_is_as_documented():
    vocab_size = 2**17
    size = sum(tensor.nbytes for tensor in tree_leaves(fs.Sampler(vocab_size, 2)._state))
    assert size <= 2 * (4.25 * vocab_size + 22 * 1024)


def test_a_step_makes_four_calls_above_the_backend():
    sampler, calls = fs.Sampler(10, 1), []
    slots, bitmask = torch.tensor([sampler.add_request(fs.SamplingParams())]), torch.ones(1, 1, dtype=torch.int32)
    logits = torch.zeros(1, 10)
    output = sampler.sample_tokens(logits, slots)
    sampler._steps[logits.dtype] = lambda *arguments: output
    sys.setprofile(lambda frame, event, function: calls.append(event))
    sampler.sample_tokens(logits, slots, bitmask=bitmask, top_n=5)
    sys.setprofile(None)
    assert calls.count("call") + calls.count("c_call") <= 4 + 2  # the backend's step, and setprofile
