"""Models that override `generate`: fastsample samples their tokens, or leaves the whole call to transformers."""

import ast
import copy
from pathlib import Path

import pytest
import torch

from ..support.hub import DEVICE, make_tiny_gpt2, make_tiny_model

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("fastsample.hf")
models = pytest.importorskip("fastsample.hf._models")

IDS = torch.tensor([[5, 6], [7, 8]], device=DEVICE)
SAMPLING = {"do_sample": True, "max_new_tokens": 6}
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def list_overrides():
    """The source of every `generate` that a model in transformers defines, by class."""
    for path in Path(transformers.__file__).parent.glob("models/*/*.py"):
        if path.name.startswith(("modeling_", "generation_")) and "def generate(" in (source := path.read_text()):
            for cls in ast.parse(source).body:
                methods = {node.name: node for node in getattr(cls, "body", ()) if isinstance(node, ast.FunctionDef)}
                if isinstance(cls, ast.ClassDef) and "generate" in methods:
                    yield cls.name, methods.get("generate_with_fallback", methods["generate"])


@pytest.mark.slow
def test_listed_overrides_pass_on_their_keywords_and_sample_nothing():
    listed = {name: method for name, method in list_overrides() if name in models.PASS_THROUGH}
    assert len(listed) > 12
    for name, method in listed.items():
        calls = [node for node in ast.walk(method) if isinstance(node, ast.Call)]
        inner = [call for call in calls if ast.unparse(call.func).endswith(".generate")]
        assert inner, name
        assert all(any(keyword.arg is None for keyword in call.keywords) for call in inner), name
        assert len({ast.unparse(call.func) for call in inner}) == 1, name
        assert "multinomial" not in ast.unparse(method) or name.startswith("Janus"), name


def make_musicgen():
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_codebooks": 2}
    ids = {"pad_token_id": 20, "bos_token_id": 20, "decoder_start_token_id": 20}
    options = {"inputs": torch.full((2, 1), 20, device=DEVICE), "num_return_sequences": 1, **SAMPLING}
    return make_tiny_model("MusicgenForCausalLM", vocab_size=20, **ids, **sizes), options


def make_time_series_model():
    model = make_tiny_model("PatchTSTForPrediction", context_length=8, prediction_length=2, d_model=8, loss="nll")
    return model, {"past_values": torch.rand(1, 8, 1, device=DEVICE)}


def make_model_with_custom_loop():
    def generate(self, inputs, **kwargs):
        return torch.randint_like(inputs, 70)

    model = make_tiny_gpt2()
    model.__class__ = type("Custom", (type(model),), {"generate": generate})
    return model, {"inputs": IDS, **SAMPLING}


@pytest.mark.parametrize("make_model", [make_musicgen, make_time_series_model, make_model_with_custom_loop])
def test_other_overrides_are_left_to_transformers(make_model):
    model, options = make_model()

    def run_seeded(call, *args):
        torch.manual_seed(0)
        output = call(*args, **options)
        return getattr(output, "sequences", output)

    expected = run_seeded(model.generate)
    assert torch.equal(run_seeded(hf.generate, model), expected)
    with pytest.raises(ValueError, match=f"seed cannot be used with the generate method of {type(model).__name__}"):
        hf.generate(model, **options, seed=1)
    with hf.patch(model):
        assert torch.equal(run_seeded(model.generate), expected)


def make_blip():
    vision = LAYERS | {"image_size": 8, "patch_size": 4}
    text = LAYERS | {"vocab_size": 70, "bos_token_id": 1, "sep_token_id": 2, "encoder_hidden_size": 16}
    model = make_tiny_model("BlipForConditionalGeneration", vision_config=vision, text_config=text)
    return model, {"pixel_values": torch.rand(2, 3, 8, 8, device=DEVICE), **SAMPLING}


def make_whisper():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 4, "max_source_positions": 4}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "vocab_size": 70}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    model = make_tiny_model("WhisperForConditionalGeneration", begin_suppress_tokens=None, **sizes, **ids)
    return model, {"input_features": torch.rand(2, 4, 8, device=DEVICE), "temperature": 1.0, "max_new_tokens": 6}


def make_subclass():
    class Shorter(transformers.GPT2LMHeadModel):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)[:, 2:]

    model = make_tiny_gpt2()
    model.__class__ = Shorter
    return model, {"inputs": IDS, **SAMPLING}


@pytest.mark.parametrize("make_model", [make_blip, make_whisper, make_subclass])
def test_overrides_that_pass_through_take_a_seed(make_model):
    model, options = make_model()
    first, again, other = (hf.generate(model, **options, seed=seed) for seed in (1, 1, 2))
    assert first.tolist() == again.tolist() != other.tolist()


def test_an_inner_model_may_choose_beam_search():
    model, options = make_blip()
    model.generation_config = copy.copy(model.generation_config)
    model.text_decoder.generation_config.num_beams = 2
    torch.manual_seed(0)
    expected = model.generate(**options)
    torch.manual_seed(0)
    assert torch.equal(hf.generate(model, **options), expected)
    with pytest.raises(ValueError, match="beam sample"):
        hf.generate(model, **options, seed=1)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"temperature": (0.0, 1.0), "logprob_threshold": 0.0}])
def test_whisper_is_sampled_by_fastsample_without_a_seed(monkeypatch, options):
    model, common = make_whisper()
    monkeypatch.setattr(torch, "multinomial", None)
    first, second = (hf.generate(model, **common | options).tolist() for _ in range(2))
    assert first != second


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}])
def test_whisper_without_a_temperature_is_unchanged(options):
    model, common = make_whisper()
    options = common | options | {"temperature": None}
    assert torch.equal(hf.generate(model, **options), model.generate(**options))


def make_long_form_whisper():
    """The first clip is much shorter than the second, so it is dropped from the batch early."""
    model, _ = make_whisper()
    model.generation_config.no_timestamps_token_id = 64
    model.generation_config._from_model_config = False
    attention_mask = (torch.arange(32, device=DEVICE) < torch.tensor([[9], [32]], device=DEVICE)).long()
    options = {"input_features": torch.rand(2, 4, 32, device=DEVICE), "attention_mask": attention_mask}
    return model, options | {"max_new_tokens": 5, "return_timestamps": True, "do_sample": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": 1.0, "num_return_sequences": 2},
        {"temperature": (1.0, 1.5), "logprob_threshold": -3.0},
    ],
)
def test_a_seeded_clip_does_not_depend_on_the_other_clips(monkeypatch, options):
    def decode_clips(clips, frame_count, seed):
        tensors = {name: common[name][clips, ..., :frame_count] for name in ("input_features", "attention_mask")}
        segments = hf.generate(model, **common | tensors, **options, seed=seed, return_segments=True)["segments"]
        return [[segment["tokens"].tolist() for segment in row] for row in segments]

    model, common = make_long_form_whisper()
    together = decode_clips([0, 1], 32, [3, 4])
    assert together == decode_clips([0], 9, [3]) + decode_clips([1], 32, 4)
    assert len({str(row) for row in together}) == len(together)
