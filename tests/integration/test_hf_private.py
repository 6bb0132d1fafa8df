"""Fails when a private API of transformers that `fastsample/hf/_private.py` relies on changes."""

import inspect

import pytest
import torch

from ..support.hub import DEVICE, make_tiny_gpt2
from .test_hf_models import make_long_form_whisper

transformers = pytest.importorskip("transformers")
private = pytest.importorskip("fastsample.hf._private")

PROMPT = torch.tensor([[5, 6]], device=DEVICE)


@pytest.mark.parametrize("loop", [private.get_sampling_loop, private.get_beam_loop])
def test_the_loops_take_what_the_hook_passes(loop):
    names = list(inspect.signature(loop(make_tiny_gpt2())).parameters)
    assert names[:5] == ["input_ids", "logits_processor", "stopping_criteria", "generation_config", "synced_gpus"]


def test_the_greedy_loop_only_takes_the_argmax_of_its_scores():
    def run_loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **model_kwargs):
        def sample_successor(tokens, logits):
            return private.SampledTokens(tokens[:, -1] + 1)

        return private.get_sampling_loop(model)(
            input_ids, sample_successor, stopping_criteria, generation_config, **model_kwargs
        )

    assert make_tiny_gpt2().generate(PROMPT, max_new_tokens=3, custom_generate=run_loop).tolist() == [[5, 6, 7, 8, 9]]
    with pytest.raises(TypeError):
        torch.softmax(private.SampledTokens(PROMPT), -1)


def test_a_prepared_config_is_distinguished_from_the_callers():
    model, config = make_tiny_gpt2(), transformers.GenerationConfig(max_new_tokens=1)
    prepared = model.generate(PROMPT, config, custom_generate=lambda *args, **kwargs: kwargs["generation_config"])
    assert private.is_prepared_config(prepared)
    assert not private.is_prepared_config(config)
    assert not private.is_prepared_config(model.generation_config)


def test_generate_samples_in_the_default_loop():
    model = make_tiny_gpt2()
    assert private.has_default_loop(model)
    model.__class__ = type("Custom", (type(model),), {"_sample": lambda *args, **kwargs: "custom"})
    assert not private.has_default_loop(model)
    assert model.generate(PROMPT, max_new_tokens=1, do_sample=True) == "custom"


def test_whisper_shows_which_clips_it_decodes():
    seen = []

    def record_rows(input_ids, scores):
        seen.append(private.find_whisper_rows(model))
        return scores

    model, options = make_long_form_whisper()
    model.generate(**options, temperature=1.0, num_return_sequences=2, logits_processor=[record_rows])
    assert (seen[0], seen[-1]) == (([0, 1, 2, 3], 4, 2), ([2, 3], 4, 2))
    assert private.find_whisper_rows(model) is None
