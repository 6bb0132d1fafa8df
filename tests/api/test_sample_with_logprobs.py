import math

import numpy as np
import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.checks import DTYPES, INF, NAN, pack_bitmask, probs_to_logits
from ..support.rows import make_lm_logits


def assert_logprobs(actual, expected):
    np.testing.assert_allclose(reference.to_float64(actual), reference.to_float64(expected), rtol=1e-6, atol=1e-4)


@pytest.mark.parametrize("mode", ["raw", "tempered", "filtered"])
@pytest.mark.parametrize(("top_n", "adjusted"), [(0, False), (5, False), (5, True), (300, True)])
def test_each_mode_matches_float64(device, mode, top_n, adjusted):
    logits = (make_lm_logits(4, 5_008) - 100).to(device, torch.bfloat16)
    settings = {"temperature": [0, 0.7, 1.3, 1], "top_k": [0, 3, 0, 400], "top_p": [1, 1, 0.9, 0.99]}
    adjustments = {}
    if adjusted:
        penalties = fs.Penalties(logits.topk(9).indices, repetition=1.01, frequency=0.5)
        adjustments = {"penalties": penalties, "bitmask": pack_bitmask(torch.rand(4, 5_008, device=device) < 0.7)}
    scored = fs.sample_with_logprobs(logits, top_n=top_n, mode=mode, seed=1, position=2, **settings, **adjustments)
    rows = reference.apply_adjustments(logits, **adjustments)
    assert scored.tokens.tolist() == reference.sample_batch(rows, 1, 2, **settings)
    mode_settings = {"raw": {}, "tempered": {"temperature": settings["temperature"]}, "filtered": settings}[mode]
    for index, row in enumerate(logits.cpu() if mode == "raw" else rows):
        expected = torch.from_numpy(
            reference.compute_probs(row, **reference.get_row_settings(mode_settings, index))
        ).log()
        top_ids = row.sort(stable=True, descending=True).indices[:top_n]
        is_padded = (expected[top_ids] == -INF) & (mode == "filtered")
        assert scored.top_tokens[index].tolist() == top_ids.masked_fill(is_padded, -1).tolist()
        assert_logprobs(scored.top_logprobs[index], expected[top_ids])
        assert_logprobs(scored.logprobs[index], expected[scored.tokens[index].item()])


def test_raw_and_tempered_differ(device):
    for mode, expected in (("raw", 0.75), ("tempered", 0.9)):
        scored = fs.sample_with_logprobs(probs_to_logits([0.75, 0.25], device), top_n=1, mode=mode, temperature=0.5)
        assert scored.top_logprobs.item() == pytest.approx(math.log(expected), abs=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("trailing", [(), (300,)])
def test_logprobs_of_given_tokens(device, dtype, trailing):
    logits = make_lm_logits(6, 3_000).view(2, 3, -1).to(device, dtype)[:, :-1]
    tokens = torch.randint(3_000, (2, 2, *trailing), device=device)
    expected = (logits.double() / 0.6).log_softmax(-1).gather(-1, tokens.view(2, 2, -1)).view(tokens.shape)
    scores = fs.logprobs(logits, tokens, temperature=0.6)
    assert (scores.shape, scores.dtype) == (tokens.shape, torch.float32)
    assert_logprobs(scores, expected)


def test_logprobs_do_not_depend_on_the_batch(device):
    logits, tokens = make_lm_logits(5, 9_001).to(device), torch.arange(5, device=device)
    assert fs.logprobs(logits, tokens)[3] == fs.logprobs(logits[3], tokens[3])
    settings = {"mode": "filtered", "position": 0, "top_p": 0.9}
    batched = fs.sample_with_logprobs(logits, seed=[1] * 5, top_k=[0, 9, 900, 0, 5_000], **settings).logprobs
    for row, top_k in ((1, 9), (3, None)):
        assert fs.sample_with_logprobs(logits[row], seed=1, top_k=top_k, **settings).logprobs == batched[row]


def test_infinite_logits_have_equal_probability(device):
    scores = fs.logprobs(torch.tensor([INF, 0, INF], device=device), torch.arange(3, device=device))
    assert_logprobs(scores, [math.log(0.5), -INF, math.log(0.5)])


def test_marked_rows(device):
    logits = torch.tensor([[NAN, 0], [0, 0], [0, 0]], device=device, requires_grad=True)
    scores = fs.logprobs(logits, torch.tensor([1, 2, 1], device=device), on_invalid="mark")
    assert scores.isnan().tolist() == [True, True, False]
    scores.nansum().backward()
    assert logits.grad.tolist() == [[0, 0], [0, 0], [-0.5, 0.5]]
    scored = fs.sample_with_logprobs(logits, top_n=1, top_p=[1, 2, 1], on_invalid="mark")
    assert (scored.tokens < 0).tolist() == scored.logprobs.isnan().tolist() == [True, True, False]
    assert scored.top_tokens.tolist() == [[-1], [-1], [0]]
    assert scored.top_logprobs[:2].isnan().all()


def test_an_out_of_range_token_is_an_error(on_host):
    with pytest.raises(ValueError, match=r"row 1 .* token"):
        fs.logprobs(torch.zeros(2, 3), torch.tensor([0, 2**32]))


@pytest.mark.parametrize("settings", [{"mode": "cooked"}, {"top_n": -1}, {"top_n": 4}])
def test_invalid_arguments_are_rejected(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fs.sample_with_logprobs(torch.zeros(3), **settings)


@pytest.mark.parametrize("vocab_size", [1_001, 9_001])
@pytest.mark.parametrize("mode", ["tempered", "filtered"])
def test_results_are_bitwise_independent_of_other_rows_on_the_cpu(vocab_size, mode):
    logits, options = make_lm_logits(40, vocab_size) / 2, {"position": 0, "mode": mode, "top_n": 3}
    settings = {"temperature": [0, 0.7, 0.7, 0.7] * 10, "top_k": [0, 0, 0, 30] * 10, "top_p": [1, 1, 0.9, 1] * 10}
    settings = {name: torch.tensor(values) for name, values in settings.items()} | {"seed": torch.arange(40)}
    batched = fs.sample_with_logprobs(logits, **settings, **options)
    for row in range(40):
        row_settings = {name: values[row : row + 1] for name, values in settings.items()}
        single = fs.sample_with_logprobs(logits[row : row + 1], **row_settings, **options)
        assert [part.tolist() for part in single] == [part[row : row + 1].tolist() for part in batched]


def test_many_small_probabilities_are_not_lost_in_the_sum(device):
    logits = torch.full((128_256,), -17.4, device=device)
    logits[0] = 0
    exact = logits.double().log_softmax(0)[0].item()
    assert fs.logprobs(logits, torch.tensor(0, device=device)).item() == pytest.approx(exact, abs=1e-6)
