"""examples/serve.py on a tiny random model. On a GPU it replays a CUDA graph."""

import importlib

import pytest
import torch

import fastsample as fs

from ..support.checks import ROOT
from ..support.hub import DEVICE, make_byte_tokenizer, make_tiny_gpt2

pytestmark = pytest.mark.gpu


@pytest.fixture
def serve(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("serve")


@pytest.mark.parametrize("batch_size", [1, 3])
def test_each_request_gets_the_tokens_of_generate(serve, batch_size):
    model, eos_ids = make_tiny_gpt2(), list(range(8))
    prompts = [[5], [6, 7, 8, 9], [10, 11], [12], [13, 14, 15]]
    settings = [{"temperature": 0}, {"top_k": 5}, {"top_p": 0.9}, {"temperature": 2.0}, {"min_p": 0.1}]
    common = {"repetition_penalty": 1.5, "stop_token_ids": eos_ids}
    requests = [
        (prompt, fs.SamplingParams(seed=index, max_tokens=4 + index, **settings[index], **common))
        for index, prompt in enumerate(prompts)
    ]
    outputs = dict(serve.run_engine(model, requests, batch_size))
    assert len(outputs) == len(prompts)
    for index, output in outputs.items():
        prompt = torch.tensor([prompts[index]], device=DEVICE)
        options = {"seed": index, "max_new_tokens": 4 + index, "eos_token_id": eos_ids, **settings[index]}
        penalties = fs.Penalties(prompt[:, :0], prompt, repetition=1.5)
        expected = fs.generate(lambda tokens: model(tokens).logits[:, -1], prompt, penalties=penalties, **options)
        assert prompts[index] + output == expected[0].tolist()


def test_main_prints_each_prompt_with_its_text(serve, monkeypatch, capsys):
    monkeypatch.setattr(serve, "load_model", lambda name: (make_tiny_gpt2(257), make_byte_tokenizer()))
    serve.main(["a", "bc", "d", "--max-tokens", "3"])
    prompts, texts = zip(*(line.split(" -> ", 1) for line in capsys.readouterr().out.splitlines()), strict=True)
    assert prompts == ("'a'", "'bc'", "'d'")
    assert len(set(texts)) == 3
