"""`beam_search` against exhaustive search, and against transformers."""

import importlib
import itertools
import math
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fastsample as fs
from fastsample._generation import stop_check

from ..support.hub import DEVICE, load_pretrained, make_tiny_gpt2

pytestmark = pytest.mark.gpu


def make_tensor(values):
    return torch.tensor(values, device=DEVICE)


def make_toy_model(vocab_size, seed=0):
    """Logits that depend on the whole sequence."""
    table = 2 * torch.randn(1009, vocab_size, generator=torch.Generator().manual_seed(seed)).to(DEVICE)
    return lambda tokens: table[((tokens + 1) * torch.arange(1, tokens.shape[1] + 1, device=DEVICE) ** 3).sum(1) % 1009]


@pytest.fixture(params=[0, 1], ids=["as_on_cpu", "as_on_cuda"])
def lookahead(request, monkeypatch):
    monkeypatch.setattr(stop_check, "get_max_lookahead", lambda device: request.param)
    return request.param


@pytest.mark.parametrize("length_penalty", [-1, 0, 1, 2.5])
@pytest.mark.parametrize("eos_ids", [[], [0], [0, 2]])
def test_wide_beam_is_exhaustive(eos_ids, length_penalty):
    step, prompt, max_length = make_toy_model(4), [3, 1], 4
    finished, pending = [], [([], 0.0)]
    while pending:
        text, total = pending.pop()
        if len(text) == max_length or (text and text[-1] in eos_ids):
            finished.append((total / len(text) ** length_penalty, text))
        else:
            logprobs = step(make_tensor([prompt + text]))[0].double().log_softmax(0).tolist()
            pending += [([*text, token], total + logprob) for token, logprob in enumerate(logprobs)]
    best = sorted(finished, reverse=True)[:10]

    sequences, scores = fs.beam_search(
        step,
        make_tensor([prompt]),
        beam_width=4**max_length,
        max_new_tokens=max_length,
        eos_token_id=eos_ids,
        pad_token_id=-1,
        length_penalty=length_penalty,
        num_return_sequences=10,
    )
    assert [[token for token in row[2:] if token >= 0] for row in sequences[0].tolist()] == [text for _, text in best]
    assert scores[0].tolist() == pytest.approx([score for score, _ in best], abs=1e-5)


def test_width_one_with_early_stopping_is_greedy(lookahead):
    options = {
        "step": make_toy_model(9),
        "prompt": make_tensor([[1], [2], [3], [4]]),
        "max_new_tokens": 12,
        "eos_token_id": [0, 5],
    }
    sequences, _ = fs.beam_search(beam_width=1, early_stopping=True, **options)
    assert torch.equal(sequences[:, 0], fs.generate(temperature=0, **options))


def check_against_transformers(model, step, prompt, width, fs_options=None, hf_options=None, **options):
    """`fs_options` and `hf_options` are those that the two libraries name differently."""
    expected = model.generate(
        prompt,
        **hf_options or {},
        attention_mask=torch.ones_like(prompt),
        num_beams=width,
        num_return_sequences=width,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    reorder = getattr(step, "reorder_cache", None)
    sequences, scores = fs.beam_search(
        step, prompt, beam_width=width, num_return_sequences=width, reorder=reorder, **fs_options or {}, **options
    )
    assert torch.equal(sequences.flatten(0, 1), expected.sequences)
    torch.testing.assert_close(scores.flatten(), expected.sequences_scores, rtol=1e-5, atol=1e-5)
    return sequences


@pytest.mark.slow
@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_matches_transformers_on_a_tiny_model(lookahead, early_stopping):
    model, prompt, lengths = (
        make_tiny_gpt2(vocab_size=12, initializer_range=0.15),
        make_tensor([[3, 4], [5, 6], [7, 8]]),
        set(),
    )
    for width, penalty, eos_ids in itertools.product([2, 5], [-0.5, 0.0, 1.0, 2.0], [2, [1, 9, 4]]):
        options = {"length_penalty": penalty, "early_stopping": early_stopping, "eos_token_id": eos_ids}
        sequences = check_against_transformers(
            model,
            lambda tokens: model(tokens).logits[:, -1],
            prompt,
            width,
            max_new_tokens=12,
            pad_token_id=11,
            **options,
        )
        lengths.add(sequences.shape[2])
    assert min(lengths) < 2 + 12  # the stopping rule did end some searches


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize(
    ("width", "length_penalty", "early_stopping"),
    [(2, 1.0, False), (4, 0.0, True), (3, 2.0, "never"), (6, -1.0, False)],
)
def test_matches_transformers_on_gpt2(monkeypatch, width, length_penalty, early_stopping):
    model, tokenizer = load_pretrained("openai-community/gpt2")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from hub_model import CachedStep

    # Over 50,257 logits, the rounding error of torch's float32 log_softmax alone exceeds the tolerance.
    monkeypatch.setattr(
        torch.nn.functional, "log_softmax", lambda logits, dim: logits.double().log_softmax(dim).float()
    )
    prompt = tokenizer(["The dog ran into the", "I do not think that"], return_tensors="pt").input_ids.to(DEVICE)
    options = {"length_penalty": length_penalty, "early_stopping": early_stopping, "max_new_tokens": 8}
    eos_ids = tokenizer.convert_tokens_to_ids([".", ","])
    check_against_transformers(
        model, CachedStep(model), prompt, width, eos_token_id=eos_ids, pad_token_id=50256, **options
    )


def make_parity_mask(tokens):
    return fs.bitmask(12, allowed=(torch.arange(12, device=DEVICE) + tokens[:, -1:]) % 2 == 1)


SPARSE = (torch.tensor([[0, 7, -1]]), torch.tensor([[1.5, -0.5, 9]]))
ADJUSTMENTS = [
    ({"min_new_tokens": 5}, {"min_new_tokens": 5}),
    ({"bias": fs.no_repeat_ngram(2), "min_new_tokens": 3}, {"no_repeat_ngram_size": 2, "min_new_tokens": 3}),
    ({"bias": SPARSE}, {"sequence_bias": {(0,): 1.5, (7,): -0.5}}),
    ({"bias": torch.eye(12)[7]}, {"sequence_bias": {(7,): 1.0}}),
    (
        {"bitmask": fs.bitmask(12, banned=[[0, 5]]), "min_new_tokens": 2},
        {"suppress_tokens": [0, 5], "min_new_tokens": 2},
    ),
    (
        {"bitmask": fs.bitmask(12, allowed=[range(row, row + 8) for row in range(3)])},
        {"prefix_allowed_tokens_fn": lambda row, _: list(range(row, row + 8))},
    ),
    (
        {"bitmask": make_parity_mask},
        {"prefix_allowed_tokens_fn": lambda _, tokens: list(range(1 - tokens[-1] % 2, 12, 2))},
    ),
]


@pytest.mark.parametrize(("fs_options", "hf_options"), ADJUSTMENTS)
def test_masks_and_biases_match_transformers(lookahead, fs_options, hf_options):
    model, prompt = make_tiny_gpt2(vocab_size=12, initializer_range=0.15), make_tensor([[3, 4], [5, 6], [7, 8]])
    for width, eos_ids in [(2, 2), (4, [1, 9, 4])]:
        options = {"max_new_tokens": 10, "eos_token_id": eos_ids, "pad_token_id": 11}
        check_against_transformers(
            model, lambda ids: model(ids).logits[:, -1], prompt, width, fs_options, hf_options, **options
        )


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_ngram_bans_match_transformers_on_real_models(monkeypatch, name, width, n):
    model, tokenizer = load_pretrained(name, "AutoModelForCausalLM" if "gpt2" in name else "AutoModelForSeq2SeqLM")
    text = "translate English to German: " * ("t5" in name) + "The dog saw the dog, and the dog saw the"
    inputs = tokenizer(text, return_tensors="pt").to(DEVICE)
    if "gpt2" in name:
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
        step = importlib.import_module("hub_model").CachedStep(model)
        prompt, search = inputs.input_ids, {"reorder": step.reorder_cache}
    else:
        prompt, search, encoded = make_tensor([[0]]), {}, model.encoder(**inputs).last_hidden_state

        def run_decoder(tokens):
            return model(encoder_outputs=(encoded.expand(width, -1, -1),), decoder_input_ids=tokens).logits[:, -1]

        step = run_decoder

    options = {"max_new_tokens": 12, "min_new_tokens": 10, "eos_token_id": tokenizer.eos_token_id}
    expected = model.generate(**inputs, num_beams=width, no_repeat_ngram_size=n, **options)
    if width == 1:
        tokens = fs.generate(step, prompt, temperature=0, bias=fs.no_repeat_ngram(n), **options)
    else:
        tokens = fs.beam_search(step, prompt, beam_width=width, bias=fs.no_repeat_ngram(n), **search, **options)[0][0]
    assert torch.equal(tokens, expected)


@pytest.mark.parametrize("eos", [None, 3])
def test_a_beam_with_no_allowed_token_is_dropped(lookahead, eos):
    # After 1 nothing is allowed, though 1 is the likelier first token.
    allowed = make_tensor([[0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]).bool()
    sequences, scores = fs.beam_search(
        lambda tokens: make_tensor([0.1, 0.4, 0.3, 0.2]).log().expand(len(tokens), -1),
        make_tensor([[0], [1]]),
        beam_width=2,
        max_new_tokens=2 if eos is None else 99,
        eos_token_id=eos,
        pad_token_id=9,
        bitmask=lambda tokens: fs.bitmask(4, allowed=allowed[tokens[:, -1]]),
    )
    assert sequences.tolist() == [[[0, 2, 3]], [[1, 9, 9]]]
    torch.testing.assert_close(scores, make_tensor([[math.log(0.3 * 0.2) / 2], [-math.inf]]))


@pytest.mark.parametrize("min_new_tokens", [0, 2])
def test_both_backends_run_the_search(device, min_new_tokens):
    table = torch.tensor([[0.1, 0.5, 0.4], [0.4, 0.35, 0.25], [0.9, 0.06, 0.04]], device=device).log()
    options = {"beam_width": 2, "max_new_tokens": 3, "min_new_tokens": min_new_tokens, "length_penalty": 0}
    result = fs.beam_search(
        lambda ids: table[ids[:, -1]], torch.tensor([[0]], device=device), eos_token_id=0, **options
    )
    text, probability = ([0, 1, 2, 0], 0.5 * 0.25 * 0.9) if min_new_tokens else ([0, 2, 0], 0.4 * 0.9)
    assert result.sequences.tolist() == [[text]]
    assert result.scores.item() == pytest.approx(math.log(probability), abs=1e-5)


def test_reorder_follows_the_beams(lookahead):
    model, state = make_toy_model(6), {"seen": None, "checked": 0}

    def check_and_run_model(tokens):
        if state["seen"] is not None:
            assert torch.equal(state["seen"], tokens[:, :-1])
            state["checked"] += 1
        state["seen"] = tokens
        return model(tokens)

    def reorder_cache(rows):
        state["seen"] = state["seen"][rows]

    fs.beam_search(
        check_and_run_model,
        make_tensor([[1], [2], [3]]),
        beam_width=8,
        max_new_tokens=10,
        eos_token_id=0,
        reorder=reorder_cache,
    )
    assert state["checked"] > 3


def test_fewer_sequences_than_requested(lookahead):
    # 0 leads to 1 or 2, 1 to 2, and 2 ends. After 2 or 3 every logit is -inf.
    table = make_tensor([[0, 0.25, 0.75, 0], [0, 0, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]).log()
    sequences, scores = fs.beam_search(
        lambda tokens: table[tokens[:, -1]],
        make_tensor([[0], [1]]),
        beam_width=6,
        max_new_tokens=10**12,
        eos_token_id=2,
        pad_token_id=9,
        num_return_sequences=3,
    )
    assert sequences.tolist() == [[[0, 2, 9], [0, 1, 2], [0, 9, 9]], [[1, 2, 9], [1, 9, 9], [1, 9, 9]]]
    expected = [[math.log(0.75), math.log(0.25) / 2, -math.inf], [0, -math.inf, -math.inf]]
    torch.testing.assert_close(scores, make_tensor(expected))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes(dtype):
    model, options = make_toy_model(30), {"prompt": make_tensor([[1], [2]]).int(), "beam_width": 4, "max_new_tokens": 6}
    result = fs.beam_search(lambda tokens: model(tokens).to(dtype), **options)
    expected = fs.beam_search(lambda tokens: model(tokens).to(dtype).float(), **options)
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.scores.float(), expected.scores)


def test_empty_batch():
    sequences, scores = fs.beam_search(make_toy_model(4), make_tensor([[1, 2]])[:0], beam_width=3, max_new_tokens=2)
    assert (sequences.shape, scores.shape) == ((0, 1, 2), (0, 1))


@pytest.mark.parametrize("options", [{}, {"eos_token_id": 0}, {"eos_token_id": 0, "min_new_tokens": 9}])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_invalid_logits_are_an_error(lookahead, options, value):
    def compute_logits(tokens):  # on the CPU, where the error is not a device assertion
        return torch.arange(4.0).repeat(4, 1).index_fill(0, torch.tensor(3), value if tokens.shape[1] == 3 else 0)

    with pytest.raises(ValueError, match="NaN or only -inf"):
        fs.beam_search(compute_logits, torch.tensor([[1], [2]]), beam_width=2, max_new_tokens=5, **options)


@pytest.mark.parametrize(("token", "value"), [(0, math.nan), (1, math.inf), (4, 1.0), (-2, 1.0)])
def test_a_bad_bias_is_an_error(token, value):
    options = {"beam_width": 2, "max_new_tokens": 3, "bias": (torch.tensor([[token]]), torch.tensor([[value]]))}
    with pytest.raises(ValueError, match="bias"):
        fs.beam_search(lambda tokens: torch.zeros(2, 4), torch.tensor([[1]]), eos_token_id=0, **options)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("beam_width", 0, ValueError),
        ("beam_width", 2.0, TypeError),
        ("max_new_tokens", 0, ValueError),
        ("num_return_sequences", 3, ValueError),
        ("length_penalty", math.nan, ValueError),
        ("length_penalty", 1000, ValueError),
        ("length_penalty", "1", TypeError),
        ("early_stopping", "always", ValueError),
        ("eos_token_id", -1, ValueError),
        ("eos_token_id", 4, ValueError),
        ("min_new_tokens", 1.0, TypeError),
        ("bitmask", torch.ones(2, 1, dtype=torch.int32), ValueError),
        ("bias", torch.zeros(5), ValueError),
        ("reorder", [0], TypeError),
    ],
)
def test_bad_input(name, value, error):
    with pytest.raises(error, match=name):
        fs.beam_search(make_toy_model(4), make_tensor([[1]]), **{"beam_width": 2, "max_new_tokens": 3, name: value})


@pytest.mark.parametrize("options", [{"min_new_tokens": 1}, {"bitmask": fs.bitmask(4)}, {"bias": torch.zeros(4)}])
def test_infinite_logits_give_the_same_result_with_adjustments(options):
    def compute_logits(tokens):
        row = [0, math.inf, math.inf, 1] if tokens.shape[1] < 3 else [2, 0, 1, -math.inf]
        return make_tensor(row).expand(len(tokens), -1)

    common = {"beam_width": 3, "max_new_tokens": 4, "eos_token_id": 0, "num_return_sequences": 3}
    expected = fs.beam_search(compute_logits, make_tensor([[1]]), **common)
    torch.testing.assert_close(fs.beam_search(compute_logits, make_tensor([[1]]), **common, **options), expected)


def test_a_repeated_finite_bias_is_an_error_as_in_sample():
    def search_with_bias(values):  # on the CPU, where the error is not a device assertion
        options = {
            "beam_width": 1,
            "max_new_tokens": 1,
            "bias": (torch.tensor([[0, -1, -1, 0]]), torch.tensor([values])),
        }
        return fs.beam_search(lambda tokens: torch.zeros(1, 4), torch.tensor([[1]]), **options).sequences.tolist()

    assert search_with_bias([1.0, 1.0, 1.0, -math.inf]) == [[[1, 1]]]
    with pytest.raises(ValueError, match="repeated"):
        search_with_bias([1.0] * 4)


def test_memory_does_not_multiply_the_prompt_by_the_eos_ids():
    sizes = []

    class SizeRecorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    logits, prompt = torch.randn(8, 400, device=DEVICE), make_tensor([[1] * 2000])
    with SizeRecorder():
        fs.beam_search(lambda tokens: logits, prompt, beam_width=8, max_new_tokens=3, eos_token_id=list(range(200)))
    assert 8 * 2000 < max(sizes) <= 2 * 8 * 2003
