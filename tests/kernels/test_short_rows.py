"""Rows that fit in registers: one launch, and several rows in a program that do not affect each other."""

import math

import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.backends import use_torch_backend
from ..support.checks import INF, NAN, pack_bitmask
from ..support.rows import make_flat_logits
from ..support.traffic import count_reads, needs_interpreter

# The last program of each is partly past the end of the batch.
SHAPES = {"unaligned": (19, 13, torch.float32), "aligned": (9, 200, torch.bfloat16)}
INVALID_ROWS = [1, 3]

# Cycled over the rows, so that each row's neighbors take other branches.
ROW_SETTINGS = {
    "temperature": [1.0, 1.0, 0.7, 1.0, 0.0, 1.3, 2.0],
    "top_k": [0, 3, 5, 0, 4, 1, 9],
    "top_p": [1.0, 0.5, 0.83, 0.9, 1.0, 0.6, 1.0, 0.41],
    "min_p": [0.0, 0.0, 0.0, 0.1, 0.0, 0.0, 0.21],
}


@pytest.fixture(params=SHAPES)
def logits(request, kernel_device):
    batch_size, vocab_size, dtype = SHAPES[request.param]
    logits = (make_flat_logits(batch_size, vocab_size) * 4).round() / 2  # with ties
    logits[1, 2], logits[3], logits[5, 7], logits[6, ::2] = NAN, -INF, INF, -INF
    return logits.to(kernel_device, dtype)


def make_settings(logits):
    rows = torch.arange(len(logits))
    return {name: torch.tensor(values)[rows % len(values)].to(logits.device) for name, values in ROW_SETTINGS.items()}


def make_adjustments(kind, logits):
    """The keywords, and the kernels that they add. Row 2 gets an id that is out of range."""
    if kind == "none":
        return {}, []
    ids = torch.rand(logits.shape).argsort()[:, :3].to(logits.device)
    ids[2, 0] = logits.shape[1]
    is_allowed = (torch.rand(logits.shape) < 0.8).index_fill(1, torch.tensor([2]), True)  # which keeps row 1 invalid
    keywords = {"bitmask": pack_bitmask(is_allowed).to(logits.device)}
    if kind == "inline":
        return keywords | {"bias": (ids, torch.randn(ids.shape).to(logits.device) * 3)}, []
    penalties = fs.Penalties(ids, repetition=1.3, presence=torch.rand(len(logits)).to(logits.device))
    return keywords | {"bias": torch.randn(logits.shape).to(logits.device), "penalties": penalties}, ["build_overrides"]


def assert_matches_torch_backend(actual, call, *arguments, **keywords):
    with use_torch_backend():
        torch.testing.assert_close(actual, call(*arguments, **keywords), equal_nan=True)


def test_sample_matches_the_reference_beside_invalid_rows(assert_kernels, logits):
    settings = make_settings(logits)
    settings["top_p"][8] = 1.5
    with assert_kernels("sample_short_rows"):
        tokens = fs.sample(logits, seed=5, position=2, on_invalid="mark", **settings)
    is_invalid = torch.zeros(len(logits), dtype=torch.bool).index_fill(0, torch.tensor([*INVALID_ROWS, 8]), True)
    expected = reference.sample_batch(logits.cpu().masked_fill(is_invalid[:, None], 0), 5, 2, **settings)
    assert torch.equal(tokens.cpu(), torch.tensor(expected).masked_fill(is_invalid, -1))


@pytest.mark.parametrize("kind", ["inline", "dense"])
def test_sample_applies_each_rows_adjustments(assert_kernels, logits, kind):
    adjustments, first_kernels = make_adjustments(kind, logits)
    keywords = make_settings(logits) | adjustments | {"seed": 5, "position": 2, "on_invalid": "mark"}
    with assert_kernels(*first_kernels, "sample_short_rows"):
        tokens = fs.sample(logits, **keywords)
    assert tokens[:4].clamp_max(0).tolist() == [0, -1, -1, -1]
    assert_matches_torch_backend(tokens, fs.sample, logits, **keywords)


@pytest.mark.parametrize(("call", "kind"), [(fs.threshold, "none"), (fs.probs, "none"), (fs.filter_logits, "dense")])
def test_the_filters_take_one_launch(assert_kernels, logits, call, kind):
    adjustments, first_kernels = make_adjustments(kind, logits)
    keywords = make_settings(logits) | adjustments | {"on_invalid": "mark"}
    with assert_kernels(*first_kernels, "filter_short_rows"):
        actual = call(logits, **keywords)
    assert_matches_torch_backend(actual, call, logits, **keywords)


@pytest.mark.parametrize("mode", ["raw", "tempered", "filtered"])
def test_sample_with_logprobs_takes_one_launch(assert_kernels, logits, mode):
    keywords = make_settings(logits) | {"top_n": 4, "mode": mode, "seed": 5, "position": 2, "on_invalid": "mark"}
    with assert_kernels("sample_and_score_short_rows"):
        actual = fs.sample_with_logprobs(logits, **keywords)
    assert_matches_torch_backend(actual, fs.sample_with_logprobs, logits, **keywords)


def test_logprobs_and_their_gradient_take_one_launch_each(assert_kernels, logits):
    tokens, temperature = torch.arange(len(logits), device=logits.device) % 13, make_settings(logits)["temperature"]
    tokens[8] = -100

    def compute_results():
        leaf = logits.clone().requires_grad_()
        results = fs.logprobs_and_entropy(leaf, tokens, temperature=temperature, on_invalid="mark")
        return *results, *torch.autograd.grad(results, leaf, [torch.ones_like(result) for result in results])

    with assert_kernels("compute_logprobs", "write_gradient"):
        actual = compute_results()
    assert_matches_torch_backend(actual, compute_results)


def test_softmax_takes_one_launch(assert_kernels, logits):
    temperature = torch.linspace(0.5, 2, len(logits), device=logits.device)
    with assert_kernels("normalize_short_rows"):
        actual = fs.softmax(logits, temperature=temperature)
    expected = (logits.double() / temperature[:, None]).softmax(1).to(logits.dtype)
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize(("k", "largest"), [(3, False), (50, True), (50, False), (200, True)])
def test_topk_takes_one_launch(assert_kernels, logits, k, largest):
    k = min(k, logits.shape[1])
    with assert_kernels("select_short_topk"):
        values, indices = fs.topk(logits, k, largest=largest)
    assert torch.equal(indices.cpu(), logits.cpu().sort(stable=True, descending=largest).indices[:, :k])
    torch.testing.assert_close(values, logits.gather(1, indices), rtol=0, atol=0, equal_nan=True)


@needs_interpreter
def test_a_program_has_several_rows_and_needs_no_workspace(launches, logits):
    fs.sample(logits, top_k=5, top_p=0.9, on_invalid="mark")
    assert math.prod(launches[0].grid) <= math.ceil(len(logits) / 2)
    assert count_reads(launches, logits) < 2  # rows past the end of the batch repeat its last row
    assert sum(launches[0].written.values()) == 8 * len(logits)


@pytest.mark.slow
@pytest.mark.parametrize(("limit_name", "top_k"), [("MAX_SHORT_ROW", 50), ("MAX_SHORT_ROW_AT_LARGE_K", 250)])
def test_rows_on_both_sides_of_the_limit_match_the_reference(kernel_device, launches, limit_name, top_k):
    from fastsample._triton import reduction

    for excess in (0, 8):
        logits = make_flat_logits(2, getattr(reduction, limit_name) + excess).to(kernel_device, torch.bfloat16)
        tokens = fs.sample(logits, top_k=top_k, top_p=0.9, seed=1, position=2)
        assert (launches[-1].name == "sample_short_rows_kernel") == (excess == 0)
        assert tokens.tolist() == reference.sample_batch(logits, 1, 2, top_k=top_k, top_p=0.9)
