"""The recipes in the docs, against the rules of the samplers and of guidance applied directly."""

import pytest
import torch

import fastsample as fs

from ..support.checks import ROOT, assert_distribution, format_test_id
from .test_docs import run_page


def compute_llama_cpp_probs(row, temperature, top_k, top_p, min_p):
    probs = row[:top_k].softmax(0)
    kept = (probs.cumsum(0) - probs < top_p) & (probs >= min_p * probs[0])
    return (row[:top_k][kept] / temperature).softmax(0)


def compute_sglang_probs(row, temperature, top_k, top_p, min_p):
    probs = (row / temperature).softmax(0)
    kept = (torch.arange(len(row)) < top_k) & (probs.cumsum(0) - probs <= top_p) & (probs >= min_p * probs[0])
    return probs[kept] / probs[kept].sum()


@pytest.mark.parametrize(
    ("name", "compute_probs"), [("llama_cpp", compute_llama_cpp_probs), ("sglang", compute_sglang_probs)]
)
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.4, "min_p": 0.0},
        {"temperature": 0.6, "top_k": 5, "top_p": 0.9, "min_p": 0.02},
    ],
    ids=format_test_id,
)
def test_recipe_draws_as_the_other_sampler_does(name, compute_probs, settings):
    recipe = run_page(ROOT / "docs/kept-set.md")[f"sample_like_{name}"]
    for logits in 1.5 * torch.randn(3, 60):
        row, order = logits.double().sort(descending=True)
        probs = compute_probs(row, **settings)
        tokens = recipe(logits.expand(5000, -1), **settings)
        assert set(tokens.tolist()) == set(order[: len(probs)].tolist())
        assert_distribution(tokens, torch.zeros_like(row).index_copy(0, order[: len(probs)], probs))


def test_guidance_recipe_matches_the_formula_on_logprobs():
    apply_guidance = run_page(ROOT / "docs/strategies.md")["apply_guidance"]
    logits = torch.randn(2, 3, 50).bfloat16()
    conditional, unconditional = logits.double().log_softmax(2)
    expected = (unconditional + 2.5 * (conditional - unconditional)).softmax(1)
    torch.testing.assert_close(fs.probs(apply_guidance(*logits, 2.5)), expected.float())
