"""The extra filters, DRY, lists of adjustments and the plain penalties in the loops, `Sampler` and `hf.generate`."""

import dataclasses
import functools
import math
import os
from unittest import mock

import pytest
import torch

import fastsample as fs
from fastsample._generation import history

from ..support.checks import INF, format_test_id

VOCAB_SIZE = 12
PROMPT = torch.tensor([[1, 2, 1, 2], [3, 3, 3, 4]])
TABLE = 2 * torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
FILTERS = {"top_n_sigma": 2.5, "typical_p": 0.9, "eta_cutoff": 0.01, "xtc_probability": 0.5, "temperature": 1.5}
PARAMS = [
    fs.SamplingParams(seed=1, top_p=0.9, frequency_penalty=0.2),
    fs.SamplingParams(seed=2, repetition_penalty=1.2, **FILTERS),
    fs.SamplingParams(seed=3, temperature=0, dry_multiplier=2.0, dry_allowed_length=1, dry_last_n=6),
    fs.SamplingParams(
        seed=4, dry_multiplier=1.0, dry_sequence_breaker_ids=[3], top_k=3, top_p=0.6, filter_order="joint"
    ),
    fs.SamplingParams(seed=5, epsilon_cutoff=0.05, temperature=3.0, filter_order="temperature_last"),
]


def run_model(tokens):
    return TABLE.to(tokens.device)[tokens[:, -1]]


def compute_expected_step(params, prompt, output, **scoring):
    """`sample_with_logprobs` for one request's next token."""
    settings = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    dry = {name.removeprefix("dry_"): value for name, value in settings.items() if name.startswith("dry_")}
    strengths = [settings[f"{name}_penalty"] for name in ("repetition", "presence", "frequency")]
    names = *FILTERS, "top_k", "top_p", "epsilon_cutoff", "filter_order", "seed"
    tokens = torch.tensor([prompt + output])
    return fs.sample_with_logprobs(
        run_model(tokens),
        bias=fs.compute_dry_bias(tokens, **dry),
        penalties=fs.Penalties(tokens[:, len(prompt) :], tokens[:, : len(prompt)], *strengths),
        position=len(output),
        **{name: settings[name] for name in names} | scoring,
    )


def test_stream_matches_a_loop_over_sample():
    compute_dry = functools.partial(fs.compute_dry_bias, multiplier=1.0, allowed_length=1)
    params = fs.SamplingParams(
        dry_multiplier=1.0, dry_allowed_length=1, repetition_penalty=1.3, presence_penalty=0.4, **FILTERS
    )
    settings = {"bias": [compute_dry], "repetition_penalty": 1.3, "presence_penalty": [0.4, 0.4], "seed": [7, 8]}
    settings |= FILTERS | {"typical_p": [0.9, 0.9], "max_new_tokens": 6, "num_return_sequences": 2}
    steps = list(fs.stream(run_model, PROMPT, mode="adjusted", **settings))
    outputs = fs.generate(run_model, PROMPT, **settings)[:, 4:].tolist()
    for row in 0, 3:
        for index, step in enumerate(steps):
            seeding = {"seed": 7 + row // 2, "stream_index": row % 2, "mode": "adjusted"}
            expected = compute_expected_step(params, PROMPT[row // 2].tolist(), outputs[row][:index], **seeding)
            assert step.tokens[row] == outputs[row][index] == expected.tokens
            torch.testing.assert_close(step.logprobs[row], expected.logprobs[0])


def test_lists_of_masks_and_biases_combine(device, launches_are_slow):
    ids, dense = torch.tensor([[5, 6, 2]], device=device), torch.linspace(0, 1, VOCAB_SIZE, device=device)
    first, second = torch.tensor([[[1.0, INF, 3.0]], [[2.0, -INF, 0.5]]], device=device)
    masks = [fs.bitmask(VOCAB_SIZE, banned=[token]).to(device) for token in (0, 7)]
    biases = [(ids, first), dense, lambda tokens: (ids, second), lambda tokens: None, lambda tokens: dense]
    adjustments = {"bias": biases, "bitmask": [masks[0], lambda tokens: masks[1]]}
    [step] = fs.stream(run_model, PROMPT.to(device), max_new_tokens=1, mode="tempered", top_n=9, **adjustments)
    total = (2 * dense.cpu()).index_add(0, torch.tensor([5, 2, 6, 0, 7]), torch.tensor([3, 3.5, -INF, -INF, -INF]))
    expected = (run_model(PROMPT) + total).log_softmax(1).topk(9)
    torch.testing.assert_close((step.top_logprobs.cpu(), step.top_tokens.cpu()), tuple(expected))


def test_plain_penalties_ignore_unknown_prompt_ids_and_exclude_penalties():
    prompt = torch.tensor([[500, -200, 1]])
    expected = fs.generate(run_model, prompt[:, 2:], max_new_tokens=5, temperature=0, repetition_penalty=3.0)
    assert torch.equal(
        fs.generate(run_model, prompt, max_new_tokens=5, temperature=0, repetition_penalty=3.0)[:, 2:], expected
    )
    with pytest.raises(ValueError, match="not both"):
        fs.generate(run_model, PROMPT, max_new_tokens=1, penalties=fs.Penalties(PROMPT), presence_penalty=1.0)


def test_beam_search_applies_penalties_and_lists_to_logprobs():
    def compute_bias(tokens):
        logprobs = run_model(tokens).log_softmax(1)
        penalties = fs.Penalties(tokens[:, 4:], tokens[:, :4], 1.5, 0.3, 0.2)
        return fs.filter_logits(logprobs, penalties=penalties) - logprobs

    search = functools.partial(fs.beam_search, run_model, PROMPT, beam_width=3, max_new_tokens=6)
    actual = search(repetition_penalty=1.5, presence_penalty=0.3, frequency_penalty=0.2, bias=fs.no_repeat_ngram(3))
    torch.testing.assert_close(actual, search(bias=[compute_bias, fs.no_repeat_ngram(3)]))


def add_requests(sampler):
    return [sampler.add_request(params, [1, 2, 1], [2]) for params in PARAMS], [[2] for _ in PARAMS]


@mock.patch.dict(os.environ, FASTSAMPLE_BACKEND="torch")
def assert_step_matches(output, outputs, mode):
    for row, params in enumerate(PARAMS):
        expected = compute_expected_step(params, [1, 2, 1], outputs[row], mode=mode, top_n=VOCAB_SIZE)
        assert output.tokens[row].item() == expected.tokens == expected.top_tokens[0, output.ranks[row].item() - 1]
        torch.testing.assert_close(output.logprobs[row].cpu(), expected.logprobs[0])
        torch.testing.assert_close(output.top_logprobs[row].cpu(), expected.top_logprobs[0, :2])
        outputs[row].append(expected.tokens.item())


@pytest.mark.slow
@pytest.mark.parametrize("extra_filters", [False, True])
def test_sampler_gives_the_tokens_of_sample(extra_filters):
    sampler = fs.Sampler(VOCAB_SIZE, 6, extra_filters=extra_filters)
    slots, outputs = add_requests(sampler)
    for mode in ["raw", "adjusted", "tempered", "filtered"] * 2:
        logits = run_model(torch.tensor([*outputs, outputs[0]]))
        output = sampler.sample_tokens(logits, torch.tensor([*slots, -1]), top_n=2, mode=mode)
        assert_step_matches(output, outputs, mode)
        assert (output.tokens[-1], output.ranks[-1], output.finished[-1]) == (-1, -1, True)

    for row, params in enumerate(PARAMS):  # a correct draft is accepted whole
        for _ in range(3):
            outputs[row].append(compute_expected_step(params, [1, 2, 1], outputs[row]).tokens.item())
    tokens = torch.tensor(outputs)
    assert torch.equal(sampler.verify_draft(TABLE[tokens[:, -4:-1]], slots, tokens[:, -3:-1]).tokens, tokens[:, -3:])
    assert_step_matches(sampler.sample_tokens(run_model(tokens), slots, top_n=2), outputs, "raw")

    sampler.remove_request(slots[1])  # a reused slot has none of its old filters
    assert sampler.add_request(PARAMS[0], [1, 2, 1], outputs[0]) == slots[1]
    tokens = sampler.sample_tokens(torch.zeros(2, VOCAB_SIZE), slots[:2]).tokens
    assert tokens[0] == tokens[1]


@pytest.mark.slow
def test_sampler_with_every_filter_on_both_backends(device):
    sampler = fs.Sampler(VOCAB_SIZE, 5, device=device, extra_filters=True)
    slots, outputs = add_requests(sampler)
    output = sampler.sample_tokens(run_model(torch.tensor(outputs, device=device)), slots, top_n=2, mode="tempered")
    assert_step_matches(output, outputs, "tempered")


def test_sampler_verifies_against_draft_probs():
    sampler = fs.Sampler(VOCAB_SIZE, 1)
    slot = sampler.add_request(fs.SamplingParams(seed=9, top_k=4))
    logits, draft, probs = TABLE[None, :3], TABLE[None, :2].argmax(2), fs.probs(TABLE[None, :2], temperature=9.0)
    expected = fs.verify_draft(logits, draft, draft_probs=probs, top_k=4, seed=9, position=0)
    torch.testing.assert_close(sampler.verify_draft(logits, [slot], draft, draft_probs=probs), expected)


def test_sampler_returns_to_the_backend_step(monkeypatch):
    sampler = fs.Sampler(VOCAB_SIZE, 2)
    slot = sampler.add_request(PARAMS[0])
    sampler.remove_request(sampler.add_request(PARAMS[1]))
    monkeypatch.delattr("fastsample._generation.sampler.sample_and_record")
    assert sampler.sample_tokens(TABLE[:1], [slot]).tokens == fs.sample(TABLE[:1], top_p=0.9, seed=1, position=0)


@pytest.mark.parametrize(
    "settings", [{"typical_p": 2}, {"dry_base": 0.5}, {"dry_last_n": 4097}, {"filter_order": "k"}], ids=format_test_id
)
def test_sampling_params_reject_bad_values(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fs.SamplingParams(**settings)


@pytest.mark.needs_gpu
def test_one_graph_serves_later_requests_only_with_extra_filters():
    logits, slots = torch.zeros(len(PARAMS), VOCAB_SIZE, device="cuda"), torch.arange(len(PARAMS), device="cuda")

    def capture_step(sampler):
        sampler.sample_tokens(logits, slots, top_n=2)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph, sampler.sample_tokens(logits, slots, top_n=2)

    capture_step(sampler := fs.Sampler(VOCAB_SIZE, 6, device="cuda"))
    with pytest.raises(ValueError, match="extra_filters=True"):
        add_requests(sampler)

    graph, output = capture_step(sampler := fs.Sampler(VOCAB_SIZE, 6, device="cuda", extra_filters=True))
    torch.cuda.set_sync_debug_mode("error")
    try:
        _, outputs = add_requests(sampler)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for _ in range(6):
        logits.copy_(run_model(torch.tensor(outputs)))
        graph.replay()
        assert_step_matches(output, outputs, "raw")


COMPOSED_STEPS = [
    ({"top_n_sigma": 1.5}, "raw"),
    ({"typical_p": 0.9, "bitmask": fs.bitmask(VOCAB_SIZE, banned=[5])}, "filtered"),
    ({"xtc_probability": 0.5, "bias": (torch.tensor([[2, 7]]), torch.tensor([[1.5, -INF]]))}, "tempered"),
    ({"eta_cutoff": 0.05, "bias": torch.linspace(-1, 1, VOCAB_SIZE)}, "adjusted"),
    ({"top_k": 4}, "adjusted"),
]


@pytest.mark.parametrize(("settings", "mode"), COMPOSED_STEPS, ids=lambda value: "-".join(value)[:30])
def test_composed_steps_keep_their_penalty_counts(monkeypatch, device, launches_are_slow, settings, mode):
    monkeypatch.setattr(history, "extend_generated", None)
    prompt, strengths = PROMPT.to(device), ([1.3, 0.9], 0.4, 0.7)
    settings = settings | {"temperature": 1.5, "seed": [7, 8], "top_n": 2, "mode": mode}
    steps = fs.stream(
        lambda tokens: run_model(tokens).bfloat16(),
        prompt,
        max_new_tokens=3 if launches_are_slow else 12,
        penalties=fs.Penalties(prompt[:, 3:], prompt[:, :3], *strengths),
        **settings,
    )
    tokens = prompt
    for index, step in enumerate(steps):
        penalties = fs.Penalties(tokens[:, 3:], tokens[:, :3], *strengths)
        logits = run_model(tokens).bfloat16()
        expected = fs.sample_with_logprobs(logits, penalties=penalties, position=index, **settings)
        for name, value in expected._asdict().items():
            torch.testing.assert_close(getattr(step, name), value)
        tokens = torch.cat([tokens, step.tokens.unsqueeze(1)], 1)


@pytest.mark.parametrize("row_count", [1, 2])
def test_composed_steps_use_a_generator_as_sample_does(row_count):
    tokens, settings = PROMPT[:row_count], {"top_n_sigma": 2.0, "temperature": 2.0}
    generators = [torch.Generator().manual_seed(0) for _ in range(2)]
    actual = fs.generate(
        run_model, tokens, max_new_tokens=10, frequency_penalty=0.5, generator=generators[0], **settings
    )
    for _ in range(10):
        penalties = fs.Penalties(tokens[:, 4:], frequency=0.5)
        token = fs.sample(run_model(tokens), penalties=penalties, generator=generators[1], **settings)
        tokens = torch.cat([tokens, token.unsqueeze(1)], 1)
    assert torch.equal(actual, tokens)


def test_a_composed_step_names_or_marks_an_invalid_row(on_host):
    def run_failing_model(tokens):
        logits = run_model(tokens)
        logits[1, 0] = math.nan if tokens.shape[1] == 5 else 0
        return logits

    settings = {"max_new_tokens": 3, "presence_penalty": 1.0, "top_n_sigma": 1.0}
    with pytest.raises(ValueError, match=r"row 1 .* NaN"):
        fs.generate(run_failing_model, PROMPT, **settings)
    tokens = fs.generate(run_failing_model, PROMPT, on_invalid="mark", **settings)
    assert (tokens[:, 4:] == -1).tolist() == [[False] * 3, [False, True, True]]
    marked = fs.generate(run_model, PROMPT, on_invalid="mark", repetition_penalty=[-1.0, 1.0], **settings)
    assert (marked[:, 4:] == -1).tolist() == [[True] * 3, [False] * 3]
