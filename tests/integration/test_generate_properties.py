"""Every loop against a plain loop over the single call, under random settings, masks, infinities and invalid rows."""

import math
import random

import pytest
import torch

import fastsample as fs

from ..support.checks import INF, NAN

VOCAB_SIZE, PAD = 70, -7
EOS_IDS = [0, 64]


def make_model(rng, device):
    """The logits are a function of the last token and the length. A few rows hold infinities or NaN."""
    table = 2 * torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=torch.Generator().manual_seed(rng.getrandbits(32)))
    table[:, [0, 1, 2]] += 3
    for value, count in [(-INF, 200), (INF, rng.choice([0, 30])), (NAN, rng.choice([0, 0, 6]))]:
        table.view(-1)[rng.sample(range(table.numel()), count)] = value
    table = table.to(device, rng.choice([torch.float32, torch.bfloat16]))
    return lambda tokens: table[(tokens[:, -1] + 7 * tokens.shape[1]) % VOCAB_SIZE]


def choose_adjustments(rng, device):
    """Functions of the tokens. One state of the grammar allows only EOS, and one nothing."""
    allowed = torch.rand(10, VOCAB_SIZE, generator=torch.Generator().manual_seed(rng.getrandbits(32))) < 0.6
    allowed[0, 1:], allowed[1] = False, rng.random() < 0.7
    masks, dense = fs.bitmask(VOCAB_SIZE, allowed=allowed).to(device), torch.linspace(-2, 1, VOCAB_SIZE, device=device)
    return {
        "bitmask": rng.choice([None, lambda tokens: masks[(tokens[:, -1] + tokens.shape[1]) % 10]]),
        "bias": rng.choice([None, lambda tokens: dense, fs.no_repeat_ngram(2)]),
    }


def evaluate_adjustments(options, tokens, index):
    """The `bitmask` and `bias` of one step, with the rule of `min_new_tokens` applied."""
    bitmask, bias = (options[name] and options[name](tokens) for name in ("bitmask", "bias"))
    zeros = torch.zeros(len(tokens), VOCAB_SIZE, device=tokens.device)
    if index < options["min_new_tokens"] and options["eos_token_id"]:
        allowed = fs.filter_logits(zeros, bitmask=bitmask, bias=bias, on_invalid="mark") > -INF
        others = allowed.index_fill(1, torch.tensor(EOS_IDS, device=tokens.device), False)
        bitmask = fs.bitmask(VOCAB_SIZE, allowed=others.where(others.any(1, True), allowed))
    return {"bitmask": bitmask, "bias": bias}


def choose_options(rng, device, max_new_tokens):
    options = {"max_new_tokens": max_new_tokens, "pad_token_id": PAD, "min_new_tokens": rng.choice([0, 3])}
    return options | {"eos_token_id": rng.choice([None, EOS_IDS, EOS_IDS])} | choose_adjustments(rng, device)


def choose_settings(rng, prompt):
    earlier = torch.tensor([[1, 1, -1], [2, 69, rng.choice([2] * 5 + [70, -2])]], device=prompt.device)
    choices = {
        "temperature": [0, 0.6, [0.0, 1.5], [1.0, rng.choice([1.0, -1.0])]],
        "top_k": [3, [0, 40]],
        "top_p": [0.7, [1.0, 0.3]],
        "min_p": [0.1],
        "penalties": [
            fs.Penalties(earlier, prompt, 1.5, 0.5, 0.3),
            fs.Penalties(earlier[:, :0], frequency=[1.0, -1.0]),
        ],
        "stream_index": [2, [5, 0]],
    }
    settings = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.6}
    return settings | {"seed": rng.choice([3, [4, 5]])}


def run_plain_loop(model, prompt, options, settings, **scoring):
    """Each step's results under "mark", with finished rows padded, and whether an unfinished row was marked."""
    tokens, steps, was_marked = prompt, [], False
    final_tokens = {}
    for index in range(options["max_new_tokens"]):
        step_settings = settings | evaluate_adjustments(options, tokens, index)
        if penalties := settings.get("penalties"):
            generated = torch.cat([penalties.generated, tokens[:, prompt.shape[1] :]], 1)
            step_settings["penalties"] = penalties._replace(generated=generated)
        scored = fs.sample_with_logprobs(model(tokens), position=index, on_invalid="mark", **scoring, **step_settings)
        next_tokens = scored.tokens.clone()
        for row, token in enumerate(scored.tokens.tolist()):
            if row in final_tokens:
                next_tokens[row] = final_tokens[row]
                for part, padding in zip(scored, [-1 if final_tokens[row] < 0 else PAD, 0, -1, -INF], strict=True):
                    part[row] = padding
            elif token in (-1, *(options["eos_token_id"] or ())):
                final_tokens[row] = token
        was_marked |= bool(scored.logprobs.isnan().any())
        steps.append(scored)
        tokens = torch.cat([tokens, next_tokens.clamp(min=0)[:, None]], 1)
        if len(final_tokens) == len(prompt):
            break
    return steps, was_marked


def check_sampling_loops(rng, device, max_new_tokens, monkeypatch):
    model, prompt = make_model(rng, device), torch.tensor([[1, 2, 1], [3, 4, 5]], device=device)
    options, settings = choose_options(rng, device, max_new_tokens), choose_settings(rng, prompt)
    scoring = {"top_n": rng.choice([0, 4]), "mode": rng.choice(["raw", "tempered", "filtered"])}
    with monkeypatch.context() as patch:
        if device == "cpu":  # the interpreted kernels are slow
            patch.setenv("FASTSAMPLE_BACKEND", "torch")
        expected, was_marked = run_plain_loop(model, prompt, options, settings, **scoring)
    expected_tokens = torch.cat([prompt, torch.stack([scored.tokens for scored in expected], 1)], 1)

    # On CUDA an invalid row is an assertion that ends the process.
    on_invalid = "mark" if rng.random() < 0.5 or (was_marked and device == "cuda") else "raise"
    arguments = options | settings | {"on_invalid": on_invalid}
    if on_invalid == "raise" and was_marked:
        with pytest.raises(ValueError, match="is invalid"):
            list(fs.stream(model, prompt, **scoring, **arguments))
    else:
        actual = list(fs.stream(model, prompt, **scoring, **arguments))
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0, equal_nan=True)
    if on_invalid == "raise" and (expected_tokens == -1).any():
        with pytest.raises(ValueError, match="is invalid"):
            fs.generate(model, prompt, **arguments)
    else:
        assert torch.equal(fs.generate(model, prompt, **arguments), expected_tokens)


@pytest.mark.slow
def test_generate_and_stream_match_a_plain_loop(device, launches_are_slow, monkeypatch):
    for seed in range(5 if launches_are_slow else 60):
        check_sampling_loops(random.Random(seed), device, 2 if launches_are_slow else 7, monkeypatch)


def search_plain_beams(model, prompt, options, width):
    """The `width` best `(score, tokens)` of one prompt with `early_stopping="never"`, or None if a row is invalid."""
    beams, finished = [(0.0, prompt)], []
    for index in range(options["max_new_tokens"]):
        tokens = torch.tensor([sequence for _, sequence in beams])
        logits, all_ids = model(tokens), torch.arange(VOCAB_SIZE).expand(len(beams), -1)
        logprobs = fs.logprobs(logits, all_ids, on_invalid="mark")
        if logprobs.isnan().any():
            return None
        logprobs = fs.filter_logits(logprobs, on_invalid="mark", **evaluate_adjustments(options, tokens, index))
        candidates = [
            (score + logprob, [*sequence, token])
            for (score, sequence), row in zip(beams, logprobs.tolist(), strict=True)
            for token, logprob in enumerate(row)
            if logprob > -INF
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        is_last, eos_ids = index + 1 == options["max_new_tokens"], options["eos_token_id"] or ()
        finished += [(score, sequence) for score, sequence in candidates[:width] if is_last or sequence[-1] in eos_ids]
        beams = [candidate for candidate in candidates if candidate[1][-1] not in eos_ids][:width]
        if not beams:
            break
    scores = [(score / (len(sequence) - len(prompt)), sequence) for score, sequence in finished]
    return sorted(scores, key=lambda entry: -entry[0])[:width]


@pytest.mark.slow
def test_beam_search_matches_a_plain_loop():
    error_count = 0
    for rng in map(random.Random, range(60)):
        model, options, prompt = make_model(rng, "cpu"), choose_options(rng, "cpu", 4), [1, 2, 1]
        expected = search_plain_beams(model, prompt, options, width=3)
        options |= {"beam_width": 3, "num_return_sequences": 3, "early_stopping": "never"}
        if expected is None:
            error_count += 1
            with pytest.raises(ValueError, match="NaN"):
                fs.beam_search(model, torch.tensor([prompt]), **options)
            continue
        sequences, scores = fs.beam_search(model, torch.tensor([prompt]), **options)
        expected += [(-math.inf, prompt)] * (3 - len(expected))
        assert scores[0].tolist() == pytest.approx([score for score, _ in expected], abs=1e-5)
        actual = [[token for token in row if token != PAD] for row in sequences[0].tolist()]
        assert actual == [sequence for _, sequence in expected]
    assert 0 < error_count < 30


@pytest.mark.parametrize("has_penalties", [False, True])
def test_stream_raises_when_a_nan_at_a_banned_token_leaves_no_raw_logprobs(on_host, has_penalties):
    def compute_logits(tokens):
        return torch.tensor([[0.0, 9.0, NAN if tokens.shape[1] == 2 else 0.0]])

    prompt = torch.tensor([[1]])
    options = {"max_new_tokens": 2, "eos_token_id": 0, "temperature": 0, "bitmask": fs.bitmask(3, banned=[2])}
    options["penalties"] = fs.Penalties(prompt, repetition=1.1) if has_penalties else None
    assert fs.generate(compute_logits, prompt, **options).tolist() == [[1, 1, 1]]
    with pytest.raises(ValueError, match=r"step 1, row 0.*NaN"):
        list(fs.stream(compute_logits, prompt, **options))


def test_the_filtered_top_tokens_of_stream_are_the_kept_set(device):
    logits = torch.tensor([[0.5, 0.2, 0.15, 0.1, 0.04, 0.01]], device=device).log()
    options = {"max_new_tokens": 1, "mode": "filtered", "top_n": 5, "top_k": 5, "top_p": 0.6}
    [scored] = fs.stream(lambda tokens: logits, torch.tensor([[1]], device=device), **options)
    assert scored.top_tokens.tolist() == [[0, 1, -1, -1, -1]]
    torch.testing.assert_close(fs.logprobs(logits, scored.tokens, kept=scored.top_tokens), scored.logprobs)
