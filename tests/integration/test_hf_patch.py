"""`fastsample.hf.patch`, under code that calls `model.generate` itself."""

import copy
import functools
import inspect
import pickle

import pytest
import torch

from ..support.hub import DEVICE, make_byte_tokenizer, make_tiny_gpt2, make_tiny_t5

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("fastsample.hf")

OPTIONS = {"input_ids": torch.tensor([[5, 6], [7, 8]], device=DEVICE), "do_sample": True, "max_new_tokens": 8}


@pytest.fixture
def model():
    return make_tiny_gpt2()


def is_patched(model):
    with pytest.MonkeyPatch.context() as patch:
        calls, multinomial = [], torch.multinomial
        patch.setattr(torch, "multinomial", lambda *args, **kwargs: calls.append(0) or multinomial(*args, **kwargs))
        model.generate(**OPTIONS)
    return not calls


def test_patch_and_undo(model):
    expected, signature = hf.generate(model, **OPTIONS, seed=3, start_position=2), inspect.signature(model.generate)
    patch = hf.patch(model)
    assert torch.equal(model.generate(**OPTIONS, seed=3, start_position=2), expected)
    assert inspect.signature(model.generate) == signature
    assert is_patched(model)
    assert not is_patched(make_tiny_gpt2())
    for _ in range(2):
        patch.undo()
        assert "generate" not in vars(model)


def test_twice_equals_once(model):
    options = OPTIONS | {"temperature": 0.5, "seed": 3}
    expected = hf.generate(model, **options)
    hf.patch(model)
    second = hf.patch(model)
    assert torch.equal(model.generate(**options), expected)
    assert torch.equal(hf.generate(model, **options), expected)
    second.undo()
    assert not is_patched(model)


def test_a_with_block_leaves_the_model_as_it_found_it(model):
    with hf.patch(model):
        with hf.patch(model):
            assert is_patched(model)
        assert is_patched(model)
    with pytest.raises(ValueError, match="top_q"), hf.patch(model):
        model.generate(**OPTIONS, top_q=1)
    assert not is_patched(model)


def test_an_earlier_replacement_is_called_and_restored(model):
    expected = hf.generate(model, **OPTIONS, top_k=3, seed=1)
    model.generate = earlier = functools.partial(model.generate, top_k=3)
    with hf.patch(model):
        assert torch.equal(model.generate(**OPTIONS, seed=1), expected)
    assert model.generate is earlier


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_copied_weights(model, clone):
    patch = hf.patch(model)
    expected, copied = model.generate(**OPTIONS, seed=1), clone(model)
    torch.nn.init.normal_(model.lm_head.weight)
    patch.undo()
    assert not torch.equal(hf.generate(model, **OPTIONS, seed=1), expected)
    assert torch.equal(copied.generate(**OPTIONS, seed=1), expected)


def test_saved_files_do_not_show_the_patch(model, tmp_path):
    model.save_pretrained(tmp_path / "plain")
    hf.patch(model)
    model.generate(**OPTIONS, seed=1)
    model.save_pretrained(tmp_path / "patched")
    plain, patched = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("plain", "patched")
    )
    assert plain == patched
    assert not is_patched(type(model).from_pretrained(tmp_path / "patched").to(DEVICE))


def test_pipeline():
    model, tokenizer = make_tiny_gpt2(257), make_byte_tokenizer()
    options = {"do_sample": True, "max_new_tokens": 12, "temperature": 1.5, "seed": 4, "num_return_sequences": 2}
    expected = hf.generate(model, **tokenizer("Hi", return_tensors="pt").to(DEVICE), **options)
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device=DEVICE)
    with hf.patch(pipeline.model):
        results = pipeline("Hi", return_tensors=True, **options)
    assert [result["generated_token_ids"] for result in results] == expected.tolist()


@pytest.mark.parametrize("patched", [["base"], ["wrapper"], ["base", "wrapper"]], ids="+".join)
@pytest.mark.parametrize(("make_model", "task"), [(make_tiny_gpt2, "CAUSAL_LM"), (make_tiny_t5, "SEQ_2_SEQ_LM")])
def test_peft(make_model, task, patched):
    peft = pytest.importorskip("peft")
    base, options = make_model(), OPTIONS | {"temperature": 0.7, "seed": [1, 2]}
    if "base" in patched:
        hf.patch(base)
    config = peft.LoraConfig(task_type=task, init_lora_weights=False, fan_in_fan_out=make_model is make_tiny_gpt2)
    wrapper = peft.get_peft_model(base, config).eval()
    if "wrapper" in patched:
        hf.patch(wrapper)
    assert is_patched(wrapper)
    assert torch.equal(wrapper.generate(**options), hf.generate(base, **options))


class WithValueHead(torch.nn.Module):
    """Forwards nothing but `generate`."""

    def __init__(self, model):
        super().__init__()
        self.policy = model

    def generate(self, *args, **kwargs):
        return self.policy.generate(*args, **kwargs)


@pytest.mark.parametrize("wrap", [WithValueHead, functools.partial(torch.compile, backend="eager")])
def test_other_wrappers(model, wrap):
    wrapper = wrap(model)
    with hf.patch(wrapper):
        assert torch.equal(wrapper.generate(**OPTIONS, seed=1), hf.generate(model, **OPTIONS, seed=1))
    assert not is_patched(wrapper)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": False}, {"prompt_lookup_num_tokens": 2}])
def test_other_modes_are_unchanged(model, options):
    options = OPTIONS | options | {"input_ids": OPTIONS["input_ids"][:1]}
    torch.manual_seed(0)
    expected = model.generate(**options)
    torch.manual_seed(0)
    with hf.patch(model):
        assert torch.equal(model.generate(**options), expected)


def test_a_patched_assistant_drafts(model):
    options = OPTIONS | {"input_ids": OPTIONS["input_ids"][:1], "top_k": 1}
    expected, assistant = model.generate(**options), make_tiny_gpt2(initializer_range=0.3)
    with hf.patch(model), hf.patch(assistant):
        assert torch.equal(model.generate(**options, assistant_model=assistant), expected)


def test_only_models_can_be_patched():
    with pytest.raises(TypeError, match="transformers model"):
        hf.patch(torch.nn.Linear(1, 1))


def test_a_seed_in_the_config_passes_through_nested_patches(model):
    config = transformers.GenerationConfig(do_sample=True, max_new_tokens=8, seed=1)
    expected, wrapper = hf.generate(model, **OPTIONS, seed=1), WithValueHead(model)
    with hf.patch(model), hf.patch(wrapper):
        assert torch.equal(wrapper.generate(OPTIONS["input_ids"], generation_config=config), expected)
