"""GPT-2's logits, against the reference and against transformers' processors."""

import functools

import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.checks import format_test_id, list_finite_ids
from ..support.hub import load_pretrained
from ..support.traffic import count_reads, measure_traffic, needs_interpreter

pytestmark = [pytest.mark.slow, pytest.mark.download]

TEXT = "The history of the printing press begins in the fifteenth century, when a goldsmith in Mainz combined"


@functools.cache
@torch.no_grad()
def compute_gpt2_logits():
    """The prompt's ids `[L]`, and the logits after each of them `[L, V]`, on the CPU."""
    model, tokenizer = load_pretrained("openai-community/gpt2")
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    return ids[0], model(ids.to(model.device)).logits[0].cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "settings", [{"temperature": 0.8, "top_p": 0.9}, {"top_k": 50, "top_p": 0.95}, {"min_p": 0.05}], ids=format_test_id
)
def test_tokens_match_the_reference(device, dtype, settings):
    logits = compute_gpt2_logits()[1][-8:].to(device, dtype)
    assert fs.sample(logits, seed=1, position=2, **settings).tolist() == reference.sample_batch(
        logits, 1, 2, **settings
    )


def test_the_kernels_generate_the_same_text_as_the_torch_backend(launches, monkeypatch):
    model, _ = load_pretrained("openai-community/gpt2")
    prompt = compute_gpt2_logits()[0][None, :6].to(model.device)

    def generate_text():
        return fs.generate(lambda tokens: model(tokens).logits[:, -1], prompt, max_new_tokens=8, top_p=0.9, seed=3)

    from_kernels = generate_text()
    monkeypatch.setenv("FASTSAMPLE_BACKEND", "torch")
    assert torch.equal(from_kernels, generate_text())


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 50}, {"top_p": 0.9}, {"min_p": 0.02}, {"top_k": 400, "top_p": 0.9, "min_p": 0.01}],
    ids=format_test_id,
)
def test_the_filters_keep_what_transformers_keeps(device, settings):
    transformers = pytest.importorskip("transformers")
    warpers = {
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    logits = compute_gpt2_logits()[1][-4:]
    expected = transformers.TemperatureLogitsWarper(0.8)(None, logits.double())
    for name, value in settings.items():
        expected = warpers[name](value)(None, expected)
    kept = fs.filter_logits(logits.to(device), temperature=0.8, **settings)
    assert [list_finite_ids(row) for row in kept] == [list_finite_ids(row) for row in expected]


def test_repetition_matches_transformers(device):
    processor = pytest.importorskip("transformers").RepetitionPenaltyLogitsProcessor(1.3)
    ids, logits = compute_gpt2_logits()
    logits, history = logits[-2:] - logits[-2:].mean(), ids.expand(2, -1)
    penalties = fs.Penalties(history[:, 9:].to(device), history[:, :9].to(device), repetition=1.3)
    assert torch.equal(
        fs.filter_logits(logits.to(device), penalties=penalties).cpu(), processor(history, logits.clone())
    )


@needs_interpreter
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_traffic_on_real_rows(launches, dtype):
    logits = compute_gpt2_logits()[1].to(dtype)
    for settings in ({"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}):
        launches.clear()
        fs.sample(logits, **settings)
        assert count_reads(launches, logits) <= 1.25
        assert measure_traffic(launches, logits) <= 1.6
    launches.clear()
    fs.probs(logits, top_p=0.9)
    assert count_reads(launches, logits) <= 2.4
