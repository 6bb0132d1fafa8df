"""`fastsample.hf.generate` against `model.generate`."""

import math
import subprocess
import sys

import pytest
import torch

import fastsample as fs
from fastsample._generation import history

from ..support.hub import DEVICE, make_byte_tokenizer, make_tiny_gpt2, make_tiny_model, make_tiny_t5

pytestmark = pytest.mark.gpu

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("fastsample.hf")

IDS = torch.tensor([[1, 1, 5, 6], [7, 8, 9, 10], [1, 12, 13, 12]], device=DEVICE)
INPUTS = {"input_ids": IDS, "attention_mask": (IDS != 1).long()}
SAMPLING = {"do_sample": True, "max_new_tokens": 8, "pad_token_id": 1}
SCORED = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture
def model():
    return make_tiny_gpt2()


def make_tiny_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return make_tiny_model("LlamaForCausalLM", vocab_size=70, initializer_range=0.4, **sizes)


def check_same_as_transformers(monkeypatch, model, *args, **kwargs):
    """Make transformers sample from its scores with fastsample's noise. Tokens and scores must then be equal."""
    actual = hf.generate(model, *args, seed=11, **SCORED, **kwargs)
    positions = iter(range(1000))
    with monkeypatch.context() as patch:
        patch.setattr(
            torch, "multinomial", lambda probs, **_: fs.sample(probs.log(), seed=11, position=next(positions))[:, None]
        )
        expected = model.generate(*args, **SCORED, **kwargs)
    assert type(actual) is type(expected)
    assert list(actual) == list(expected)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.scores, expected.scores)
    torch.testing.assert_close(actual.logits, expected.logits)
    assert torch.equal(hf.generate(model, *args, seed=11, **kwargs), expected.sequences)
    return actual


class Sharpen(transformers.LogitsProcessor):
    """Commutes with none of the built-in processors."""

    def __call__(self, input_ids, scores):
        return scores + scores.softmax(-1) * 3


class ShiftedTopK(transformers.TopKLogitsWarper):
    def __call__(self, input_ids, scores):
        return super().__call__(input_ids, scores.roll(1, 1))


OPTIONS = [
    {},
    {"top_k": 0},
    {"top_k": None, "top_p": 0.7, "temperature": 1.4},
    {"top_k": 20, "top_p": 0.9, "min_p": 0.1, "temperature": 0.8},
    {"repetition_penalty": 1.7, "top_p": 0.9},
    {"repetition_penalty": 1.7, "no_repeat_ngram_size": 1},
    {"repetition_penalty": 1.3, "sequence_bias": [[[5], 2.0], [[12], -1.0]], "suppress_tokens": [31, 32, 63, 69, 500]},
    {"sequence_bias": [[[6, 4], 9.0]], "bad_words_ids": [[3], [10, 2]], "top_k": 9},
    {"bad_words_ids": [[3], [31], [0]], "suppress_tokens": [3], "begin_suppress_tokens": [7]},
    {"bad_words_ids": [[3], [31], [0]], "suppress_tokens": [3], "top_k": 0},
    {"min_new_tokens": 3, "eos_token_id": list(range(20, 50)), "repetition_penalty": 1.2},
    {"min_length": 6, "eos_token_id": list(range(20, 50))},
    {"typical_p": 0.6, "top_p": 0.9, "temperature": 1.2},
    {"top_h": 0.7, "top_k": 5, "temperature": 1.2},
    {"epsilon_cutoff": 0.01, "eta_cutoff": 0.02, "renormalize_logits": True},
    {"watermarking_config": transformers.WatermarkingConfig(), "top_k": 9},
    {"forced_eos_token_id": 0, "exponential_decay_length_penalty": (2, 1.5)},
    {"prefix_allowed_tokens_fn": lambda row, tokens: [row + 2, 20, 30]},
    {"logits_processor": [Sharpen()], "repetition_penalty": 1.5, "temperature": 0.6, "top_p": 0.8},
    {"logits_processor": [ShiftedTopK(5)], "top_k": 0},
    {"logits_processor": [transformers.TopPLogitsWarper(0.6)], "temperature": 3.0, "top_k": 0},
    {"logits_processor": [transformers.TopPLogitsWarper(0.1, min_tokens_to_keep=4)], "top_k": 0},
    {"logits_processor": [transformers.TopKLogitsWarper(3, filter_value=-1.0)], "top_k": 0},
    {
        "logits_processor": [
            transformers.TopKLogitsWarper(9),
            transformers.SuppressTokensLogitsProcessor(range(0, 70, 9)),
        ]
    },
    {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=3)]},
    {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(2.0, prompt_ignore_length=6)]},
    {"top_k": 0, "temperature": 0.6},
    {"num_return_sequences": 2, "repetition_penalty": 1.4},
    {"use_cache": False, "output_hidden_states": True},
]


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
@pytest.mark.parametrize("make_model", [make_tiny_gpt2, make_tiny_t5])
def test_options_mean_what_they_do_in_transformers(monkeypatch, make_model, options):
    check_same_as_transformers(monkeypatch, make_model(), **INPUTS, **SAMPLING, **options)


@pytest.mark.filterwarnings("ignore:Passing `repetition_penalty` with `inputs_embeds`")
def test_static_cache_and_embedded_prompts(monkeypatch):
    model = make_tiny_llama()
    check_same_as_transformers(
        monkeypatch, model, **INPUTS, **SAMPLING, cache_implementation="static", disable_compile=True
    )
    embedded = model.get_input_embeddings()(IDS)
    check_same_as_transformers(monkeypatch, model, inputs_embeds=embedded, **SAMPLING, top_p=0.9)
    check_same_as_transformers(monkeypatch, model, inputs_embeds=embedded, **SAMPLING, repetition_penalty=2.0)


def test_configs_are_merged_and_not_modified(monkeypatch, model):
    model.generation_config.update(do_sample=True, top_k=4, temperature=2.0, pad_token_id=1)
    passed = transformers.GenerationConfig(max_new_tokens=5, repetition_penalty=1.5)
    before = model.generation_config.to_dict(), passed.to_dict()
    output = check_same_as_transformers(monkeypatch, model, IDS, passed, [Sharpen()], top_k=6)
    assert (output.scores[0].isfinite().sum(1) == 6).all()
    assert (model.generation_config.to_dict(), passed.to_dict()) == before


def test_common_processors_are_fused(monkeypatch, model):
    def raise_unfused(*args, **kwargs):
        raise AssertionError("left to transformers")

    monkeypatch.setattr(torch, "multinomial", raise_unfused)
    for name in ("Temperature", "TopK", "TopP", "MinP"):
        monkeypatch.setattr(getattr(transformers, f"{name}LogitsWarper"), "__call__", raise_unfused)
    for name in ("RepetitionPenalty", "SequenceBias", "SuppressTokens", "MinLength", "MinNewTokensLength"):
        monkeypatch.setattr(getattr(transformers, f"{name}LogitsProcessor"), "__call__", raise_unfused)
    options = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2, "min_new_tokens": 8}
    bans = {"sequence_bias": [[[5], 1.0]], "suppress_tokens": [2], "bad_words_ids": [[3]]}
    assert hf.generate(model, **INPUTS, **SAMPLING, **options, **bans).shape == (3, 12)


def test_seeded_row_does_not_depend_on_batch_or_padding(model):
    options = SAMPLING | {"num_return_sequences": 2, "eos_token_id": None, "temperature": 2.0}
    together = hf.generate(model, **INPUTS, **options, seed=[4, 5, 2**64 - 1])[:, 4:]
    assert len(together.unique(dim=0)) == 6
    for row, seed in enumerate([4, 5, 2**64 - 1]):
        alone = hf.generate(model, IDS[row][IDS[row] != 1][None], **options, seed=seed)
        assert torch.equal(alone[:, -8:], together[2 * row : 2 * row + 2])


def test_seeded_text_is_that_of_fs_generate_across_turns(model):
    prompt, options = IDS[1:2], {"top_k": 50, "top_p": 0.9, "seed": 3, "eos_token_id": None}
    whole = fs.generate(lambda tokens: model(tokens).logits[:, -1], prompt, max_new_tokens=16, **options)
    first = hf.generate(model, prompt, **SAMPLING, **options)
    second = hf.generate(model, first, attention_mask=torch.ones_like(first), **SAMPLING, **options, start_position=8)
    assert torch.equal(second, whole)


def test_int32_prompts_are_penalized_like_int64_ones(launches, model):
    options = {"seed": 1, "top_k": 3, "repetition_penalty": 5.0, **SAMPLING}
    assert hf.generate(model, IDS[1:2].int(), **options).tolist() == hf.generate(model, IDS[1:2], **options).tolist()


def test_unseeded_tokens_follow_manual_seed(model):
    torch.manual_seed(0)
    first, second = (hf.generate(model, **INPUTS, **SAMPLING) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(hf.generate(model, **INPUTS, **SAMPLING), first)
    assert not torch.equal(first, second)


class Recorder:
    def __init__(self):
        self.events = []

    def put(self, tokens):
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def test_streamer_gets_the_prompt_each_token_and_the_end(model):
    by_name, by_position = Recorder(), Recorder()
    tokens = hf.generate(model, IDS[1:2], **SAMPLING, streamer=by_name, seed=0)
    hf.generate(model, IDS[1:2], None, None, None, None, None, None, by_position, **SAMPLING, seed=0)
    assert by_name.events == by_position.events == [IDS[1:2].tolist(), *tokens[:, 4:].T.tolist(), "end"]


def test_stopping_criteria_see_the_real_scores(monkeypatch, model):
    seen = []

    def has_three_tokens(input_ids, scores, **kwargs):
        seen.append(scores)
        return torch.full((3,), input_ids.shape[1] >= 7, device=DEVICE)

    output = check_same_as_transformers(monkeypatch, model, **INPUTS, **SAMPLING, stopping_criteria=[has_three_tokens])
    assert output.sequences.shape == (3, 7)
    torch.testing.assert_close(seen[2], output.scores)


@pytest.mark.parametrize("in_config", [False, True])
def test_stop_strings(monkeypatch, in_config):
    tokenizer, model = make_byte_tokenizer(), make_tiny_gpt2(257)
    letters = tokenizer("abc").input_ids
    options = {"do_sample": True, "max_new_tokens": 100, "prefix_allowed_tokens_fn": lambda *_: letters}
    if in_config:
        model.generation_config.stop_strings = ["ab", "cc"]
    else:
        options["stop_strings"] = ["ab", "cc"]
    output = check_same_as_transformers(monkeypatch, model, IDS[1:2], tokenizer=tokenizer, temperature=9.0, **options)
    assert output.sequences.shape[1] < 50
    assert tokenizer.decode(output.sequences[0]).endswith(("ab", "cc"))
    with pytest.raises(ValueError, match="tokenizer"):
        hf.generate(model, IDS, **options)


def test_synced_gpus_reaches_the_loop(monkeypatch, model):
    synced_values = set()
    monkeypatch.setattr(
        model, "_has_unfinished_sequences", lambda done, synced, device: synced_values.add(synced) or not done
    )
    hf.generate(model, **INPUTS, **SAMPLING, synced_gpus=True)
    assert synced_values == {True}


class Wrapper:
    """Like PEFT's models."""

    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model, name)

    def generate(self, *args, **kwargs):
        return self.model.generate(*args, **kwargs)


def test_wrapped_model(monkeypatch, model):
    check_same_as_transformers(monkeypatch, Wrapper(model), IDS, transformers.GenerationConfig(**SAMPLING))


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": False, "repetition_penalty": 1.5},
        {"do_sample": False, "num_beams": 3},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 2},
        {"custom_generate": lambda model, input_ids, **kwargs: input_ids + 1},
    ],
    ids=["greedy", "beam", "beam_sample", "assisted", "custom"],
)
def test_other_modes_are_left_to_transformers(model, options):
    options = SAMPLING | options
    torch.manual_seed(0)
    expected = model.generate(IDS[1:2], **options)
    torch.manual_seed(0)
    assert torch.equal(hf.generate(model, IDS[1:2], **options), expected)
    expectation = pytest.raises(ValueError, match="seed") if options["do_sample"] else pytest.warns(match="no effect")
    with expectation:
        assert torch.equal(hf.generate(model, IDS[1:2], seed=1, **options), expected)


def test_a_model_may_decide_for_itself_whether_to_sample(model):
    class LikeWhisper(Wrapper):
        def generate(self, *args, do_sample=None, **kwargs):
            return self.model.generate(*args, do_sample="temperature" in kwargs, **kwargs)

    wrapped, options = LikeWhisper(model), {**INPUTS, "max_new_tokens": 8}
    assert torch.equal(hf.generate(wrapped, **options, do_sample=True), model.generate(**options))
    expected = hf.generate(model, **options, do_sample=True, temperature=2.0, seed=1)
    assert torch.equal(hf.generate(wrapped, **options, temperature=2.0, seed=1), expected)


def test_a_custom_loop_is_kept(model):
    class Custom(type(model)):
        def _sample(self, input_ids, **kwargs):
            return -input_ids

    model.__class__ = Custom
    assert torch.equal(hf.generate(model, IDS, **SAMPLING), -IDS)
    with pytest.raises(ValueError, match="decoding loop of Custom"):
        hf.generate(model, IDS, **SAMPLING, seed=1)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seed": [1, 2]}, ValueError, "seed"),
        ({"seed": 1.5}, TypeError, "seed"),
        ({"start_position": 4}, ValueError, "needs a seed"),
        ({"top_q": 0.5}, ValueError, "top_q"),
        ({"temperature": 0.0}, ValueError, "temperature"),
        ({"bad_words_ids": [[70]]}, ValueError, "vocabulary size"),
        ({"token_healing": True, "seed": 1}, ValueError, "token healing"),
    ],
)
def test_bad_input(model, options, error, message):
    with pytest.raises(error, match=message):
        hf.generate(model, **INPUTS, **SAMPLING, **options)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.5}, {"temperature": 0.5, "seed": 1}, {"num_beams": 2}])
def test_settings_are_never_applied_twice(model, options):
    with pytest.raises(ValueError, match=r"twice: call fastsample.hf.generate\(model"):
        model.generate(**INPUTS, **SAMPLING, **options, custom_generate=hf.generate)


def test_nan_is_an_error(model):
    with pytest.raises(ValueError, match="NaN"):
        hf.generate(model.cpu(), IDS.cpu(), **SAMPLING, logits_processor=[lambda ids, scores: scores * math.nan])


@pytest.mark.slow
def test_transformers_is_optional():
    script = "import sys; sys.modules['transformers'] = None; import fastsample; print('ok'); import fastsample.hf"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "ok\n"
    assert "pip install 'fastsample[hf]'" in result.stderr


def test_the_seed_may_come_from_either_config(model):
    options = {"seed": [1, 2, 3], "start_position": 4, "stream_index": 2}
    expected = hf.generate(model, **INPUTS, **SAMPLING, **options)
    assert not torch.equal(hf.generate(model, **INPUTS, **SAMPLING, **options | {"stream_index": 0}), expected)
    config = transformers.GenerationConfig(**SAMPLING, **options)
    model.generation_config.seed = 9
    assert torch.equal(hf.generate(model, **INPUTS, generation_config=config), expected)
    config.seed = 8
    assert torch.equal(hf.generate(model, **INPUTS, generation_config=config, seed=[1, 2, 3]), expected)
    vars(model.generation_config).update(options)
    assert torch.equal(hf.generate(model, **INPUTS, **SAMPLING), expected)
    with pytest.raises(ValueError, match="seed cannot be used with beam sample"):
        hf.generate(model, **INPUTS, **SAMPLING, num_beams=2)


class AttributeWriter(transformers.LogitsProcessor):
    """Sets an attribute of a later processor at each step, as an adaptive sampler does."""

    def __init__(self, processor, name, values):
        self.processor, self.name, self.values = processor, name, values

    def __call__(self, input_ids, scores):
        value = self.values[input_ids.shape[1] % len(self.values)]
        if isinstance(value, torch.Tensor):
            getattr(self.processor, self.name).copy_(value)
        else:
            setattr(self.processor, self.name, value)
        return scores


@pytest.mark.parametrize(
    ("class_name", "argument", "name", "values"),
    [
        ("TopKLogitsWarper", 9, "top_k", [1, 30, 3]),
        ("TopKLogitsWarper", 3, "filter_value", [-math.inf, -math.inf, 0.0]),
        ("TopPLogitsWarper", 0.5, "min_tokens_to_keep", [1, 1, 20]),
        ("TemperatureLogitsWarper", 1.0, "temperature", [0.1, 5.0]),
        ("RepetitionPenaltyLogitsProcessor", 2.0, "penalty", [0.2, 5.0]),
        ("RepetitionPenaltyLogitsProcessor", 0.2, "prompt_ignore_length", [None, None, 4]),
        ("SuppressTokensLogitsProcessor", range(35), "suppress_tokens", [torch.arange(35), torch.arange(35, 70)]),
    ],
)
def test_a_processor_may_change_between_steps(monkeypatch, model, class_name, argument, name, values):
    processor = getattr(transformers, class_name)(argument)
    processors = [AttributeWriter(processor, name, values), processor]
    check_same_as_transformers(monkeypatch, model, **INPUTS, **SAMPLING, top_k=0, logits_processor=processors)


@pytest.mark.parametrize("filters", [{}, {"typical_p": 0.8}, {"top_n_sigma": 1.0}], ids=str)
def test_the_repetition_penalty_does_not_recount_the_history(monkeypatch, model, filters):
    options = {**INPUTS, **SAMPLING, **filters, "repetition_penalty": 3.0, "min_new_tokens": 3, "seed": 1}
    expected = hf.generate(model, **options, **SCORED).sequences
    monkeypatch.setattr(history, "extend_generated", None)
    assert torch.equal(hf.generate(model, **options), expected)


@pytest.mark.parametrize(
    "settings", [{"typical_p": 0.7}, {"typical_p": 0.95, "epsilon_cutoff": 0.01, "eta_cutoff": 0.05, "top_p": 0.95}]
)
def test_typical_epsilon_and_eta_are_fused(monkeypatch, model, settings):
    options = INPUTS | SAMPLING | settings | {"temperature": 0.8, "repetition_penalty": 1.3}
    expected = check_same_as_transformers(monkeypatch, model, **options).sequences
    for name in "Typical", "Epsilon", "Eta", "TopK":
        monkeypatch.setattr(getattr(transformers, f"{name}LogitsWarper"), "__call__", None)
    assert torch.equal(hf.generate(model, seed=11, **options), expected)


@pytest.mark.parametrize("do_sample", [True, False])
def test_keywords_that_transformers_lacks_act_as_in_generate(model, do_sample):
    common = {"max_new_tokens": 8, "repetition_penalty": 1.1, "presence_penalty": [0.5, 0, 2], "frequency_penalty": 0.1}
    if do_sample:
        common |= {"seed": 3, "num_return_sequences": 2, "temperature": 1.5, "top_k": 20, "typical_p": 0.9}
        common |= {"epsilon_cutoff": [0.0, 0.05, 0.1]}
        common |= {"top_n_sigma": [1.0, 2.0, 3.0], "xtc_probability": 0.5, "filter_order": "temperature_last"}
    dry = {"multiplier": 3.0, "allowed_length": 1, "sequence_breaker_ids": [9]}
    expected = fs.generate(
        lambda tokens: model(tokens).logits[:, -1],
        IDS,
        bias=lambda tokens: fs.compute_dry_bias(tokens, **dry),
        **{"temperature": 0} | common,
    )
    options = {f"dry_{name}": value for name, value in dry.items()} | {"dry_multiplier": [3.0] * 3} | common
    options |= {"attention_mask": torch.ones_like(IDS), "do_sample": do_sample, "eos_token_id": None}
    assert torch.equal(hf.generate(model, IDS, **options), expected)
    output = hf.generate(model, IDS, **options, **SCORED)
    assert torch.equal(output.sequences, expected)
    assert torch.stack(output.scores, 1).gather(2, expected[:, 4:, None]).isfinite().all()


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"temperature": 0.5, "renormalize_logits": True}])
def test_a_keyword_that_cannot_be_honored_is_an_error(model, options):
    with pytest.raises(ValueError, match="presence_penalty cannot be used with"):
        hf.generate(model, presence_penalty=1.0, **INPUTS, **SAMPLING, **options)


def test_keywords_are_read_from_a_positional_config(model):
    options = {"max_new_tokens": 8, "eos_token_id": None, "presence_penalty": -20.0}
    tokens = hf.generate(model, IDS, transformers.GenerationConfig(**options))
    assert (tokens[:, 4:] == tokens[:, 4:5]).all()


@pytest.mark.parametrize("repetition_penalty", [1.0, 3.0])
def test_keywords_do_not_depend_on_which_processors_are_fused(model, repetition_penalty):
    options = {"dry_multiplier": 2.0, "dry_allowed_length": 1, "frequency_penalty": -1.0, "seed": 3, "top_k": 5}
    options |= {"repetition_penalty": repetition_penalty, **INPUTS, **SAMPLING}
    expected = hf.generate(model, **options, **SCORED)
    unfused = {"logits_processor": [lambda input_ids, scores: scores]}
    torch.testing.assert_close(hf.generate(model, **unfused, **options, **SCORED).scores, expected.scores)
    assert torch.equal(hf.generate(model, **unfused, **options), expected.sequences)


def test_dry_skips_the_padding_of_a_prompt(model):
    ids, mask = torch.tensor([[[1, 1, 5, 1]], [[0, 0, 1, 1]]], device=DEVICE)
    options = {"attention_mask": mask, "dry_multiplier": 9.0, "dry_allowed_length": 1, "max_new_tokens": 1}
    output = hf.generate(model, ids, **options, **SCORED)
    assert torch.equal(output.scores[0], output.logits[0])


def test_presence_penalty_counts_its_history_once(model, monkeypatch):
    options = {"presence_penalty": 2.0, "seed": 1, **INPUTS, **SAMPLING}
    expected = hf.generate(model, **options, **SCORED).sequences
    monkeypatch.delattr(history, "extend_generated")
    assert torch.equal(hf.generate(model, **options), expected)
