"""The examples, on a tiny random model saved to disk, and on pretrained ones where the hub is reachable."""

import importlib
import json
import math
import re
from pathlib import Path

import pytest
import torch

import fastsample as fs

from ..support.hub import DEVICE, load_pretrained, make_byte_tokenizer, make_tiny_gpt2

WITH_AND_WITHOUT_DOWNLOAD = pytest.mark.parametrize(
    "is_pretrained",
    [False, pytest.param(True, marks=[pytest.mark.download, pytest.mark.slow])],
    ids=["random_model", "pretrained"],
)


@pytest.fixture
def import_example(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


@pytest.fixture
def comparison(import_example):
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    return import_example("compare_strategies")


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    make_tiny_gpt2(257).save_pretrained(path)
    make_byte_tokenizer().save_pretrained(path)
    return str(path)


def make_uncached_step(model):
    return lambda tokens: model(tokens).logits[:, -1]


def test_generate_prints_the_seeded_text_and_both_times(import_example, model_directory, capsys):
    import_example("generate").main(["Hi", "--model", model_directory, "--max-new-tokens", "12", "--seed", "4"])
    printed = capsys.readouterr().out
    model, tokenizer = import_example("hub_model").load_model(model_directory)
    prompt = import_example("hub_model").encode_prompt(tokenizer, "Hi")
    tokens = fs.generate(
        make_uncached_step(model), prompt, max_new_tokens=12, eos_token_id=0, temperature=0.7, top_p=0.9, seed=4
    )
    assert printed.startswith(f"Hi\n\n{tokenizer.decode(tokens[0, 2:], skip_special_tokens=True)}\n")
    for name in ("sort-based", "fs.sample"):
        assert float(re.search(rf"{name} +([\d.]+) ms", printed)[1]) > 0


def test_generate_prints_during_generation(import_example, model_directory, capsys, monkeypatch):
    printed, step_class = [], import_example("hub_model").CachedStep
    call = step_class.__call__
    monkeypatch.setattr(step_class, "__call__", lambda *args: printed.append(capsys.readouterr().out) or call(*args))
    import_example("generate").main(
        ["Hi", "--model", model_directory, "--max-new-tokens", "200", "--temperature", "5", "--seed", "1"]
    )
    assert printed[0] == "Hi\n\n"
    assert "".join(printed[1:])


def test_the_sort_based_baseline_samples_from_the_nucleus(import_example):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(2000, -1)
    assert import_example("generate").sample_by_sorting(logits, 1.0, 0.75).unique().tolist() == [1, 2, 3]


@pytest.mark.parametrize("length", [1, 2, 20])
def test_kv_cache_loop_matches_the_uncached_model(import_example, length):
    model = make_tiny_gpt2()
    prompt, seeds = torch.tensor([[3, 4, 5], [6, 7, 8]], device=DEVICE), torch.tensor([1, 2], device=DEVICE)
    tokens = import_example("kv_cache_loop").generate_tokens(model, prompt, length, seeds, top_p=0.9)
    assert torch.equal(
        tokens, fs.generate(make_uncached_step(model), prompt, max_new_tokens=length, seed=seeds, top_p=0.9)
    )


def test_kv_cache_loop_prints_a_text_for_each_seed(import_example, model_directory, capsys):
    import_example("kv_cache_loop").main(["Hi", "--model", model_directory, "--seeds", "5", "6", "5"])
    first, second, third = capsys.readouterr().out.splitlines()
    assert first == third
    assert first.removeprefix("seed 5") != second.removeprefix("seed 6")


@pytest.mark.slow
@WITH_AND_WITHOUT_DOWNLOAD
def test_json_matches_the_schema(import_example, model_directory, capsys, is_pretrained):
    pytest.importorskip("llguidance")
    name = load_pretrained("distilbert/distilgpt2")[0].name_or_path if is_pretrained else model_directory
    import_example("json_grammar").main(["--model", name, "--count", "4"])
    lines = capsys.readouterr().out.splitlines()
    assert len(set(lines)) == 4
    for person in map(json.loads, lines):
        assert list(person) == ["name", "age", "role", "can_swim"]
        assert re.fullmatch("[A-Z][A-Za-z ]{1,23}", person["name"])
        assert person["age"] in range(1, 100)
        assert person["role"] in ("captain", "cook", "navigator")
        assert isinstance(person["can_swim"], bool)


@pytest.mark.slow
def test_comparison_metrics(comparison):
    assert comparison.compute_repetition([[1, 2, 1, 2, 1, 2], [1, 2, 1, 2, 3, 4]]) == pytest.approx(1 / 6)
    assert comparison.compute_diversity([[1, 2, 3], [2, 3, 4]]) == 3 / 4
    model, tokens = make_tiny_gpt2(), torch.arange(20, device=DEVICE).view(2, 10)
    loss = model(tokens, labels=tokens.index_fill(1, torch.arange(4, device=DEVICE), -100)).loss
    assert comparison.compute_perplexity(model, tokens, 4) == pytest.approx(math.exp(loss.item()), rel=1e-5)


@pytest.mark.slow
def test_comparison_reports_every_strategy(comparison, model_directory, tmp_path, capsys):
    plot_path = tmp_path / "plot.png"
    results = comparison.main(["--model", model_directory, "--max-new-tokens", "32", "--plot", str(plot_path)])
    printed = capsys.readouterr()
    assert results["greedy"].perplexity < results["top-p 0.9"].perplexity < results["pure sampling"].perplexity
    assert results["greedy"].diversity < results["pure sampling"].diversity
    for name in comparison.STRATEGIES:
        assert f"| {name} | {results[name].perplexity:.1f} |" in printed.out
    assert "100%" in printed.err
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@WITH_AND_WITHOUT_DOWNLOAD
def test_speculation_leaves_seeded_text_unchanged(import_example, model_directory, capsys, is_pretrained):
    names = [
        load_pretrained(name)[0].name_or_path
        for name in ("openai-community/gpt2", "distilbert/distilgpt2")
        if is_pretrained
    ]
    target, draft = names or (model_directory, model_directory)
    import_example("speculative").main(["Hi", "--target", target, "--draft", draft, "--max-new-tokens", "8"])
    expected, matching, rejection = (line.split(": ", 1) for line in capsys.readouterr().out.splitlines())
    assert matching[1] == expected[1]
    assert is_pretrained or "100% accepted" in rejection[0]
