"""Random shapes, strides, dtypes, ties and settings, through every call that has a kept set."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastsample as fs

from ..support import reference
from ..support.checks import DTYPES, INF, assert_kept, list_finite_ids
from ..support.rows import LOGIT_GENERATORS

SETTING_STRATEGIES = {
    "temperature": st.sampled_from([0.0, 1e-30, 1e-4, 0.7, 1.0, 3.0, 1e6]),
    "top_k": st.sampled_from([-1, 0, 1, 2, 50, 96, 97, 300, 4_097, 10**6]),
    "top_p": st.sampled_from([0.0, 1e-9, 0.125, 0.5, 0.875, 0.999, 1.0]),
    "min_p": st.sampled_from([0.0, 1e-4, 0.05, 1.0]),
}


@st.composite
def generate_cases(draw):
    batch_size, vocab_size = (
        draw(st.integers(1, 2)),
        draw(st.sampled_from([1, 2, 63, 64, 65, 300, 2_048, 2_049, 4_112, 9_001])),
    )
    logits = LOGIT_GENERATORS[draw(st.sampled_from(sorted(LOGIT_GENERATORS)))](
        batch_size, vocab_size, draw(st.integers(0, 999))
    )
    logits = logits * draw(st.sampled_from([1, 10, 1e-3])) + draw(st.sampled_from([0, -100]))
    if draw(st.booleans()):
        logits = logits.round()
    if draw(st.integers(0, 7)) == 7:
        logits[0, :: draw(st.sampled_from([3, 1_000]))] = INF
    optional = {
        name: value | st.lists(value, min_size=batch_size, max_size=batch_size)
        for name, value in SETTING_STRATEGIES.items()
    }
    padding = draw(st.sampled_from([0, 1, 16]))
    padded = torch.nn.functional.pad(logits, (0, padding), value=torch.nan).to(draw(st.sampled_from(DTYPES)))
    return padded, vocab_size, draw(st.fixed_dictionaries({}, optional=optional))


@given(generate_cases(), st.integers(0, 2**64 - 1), st.integers(0, 2**40))
def test_sample_matches_the_reference(device, case, seed, position):
    padded, vocab_size, settings = case
    logits = padded.to(device)[:, :vocab_size]
    tokens = fs.sample(logits, seed=seed, position=position, **settings)
    assert tokens.tolist() == reference.sample_batch(logits, seed, position, **settings)


@given(generate_cases())
def test_the_filters_agree_on_the_kept_set(device, case):
    padded, vocab_size, settings = case
    logits = padded.to(device)[:, :vocab_size]
    kept, probs, (cutoff_logits, cutoff_tokens) = (
        call(logits, **settings) for call in (fs.filter_logits, fs.probs, fs.threshold)
    )
    assert (kept.dtype, probs.dtype, cutoff_logits.dtype) == (logits.dtype, torch.float32, logits.dtype)
    for index, row in enumerate(logits):
        ids, unnormalized_probs = assert_kept(
            row, list_finite_ids(kept[index]), **reference.get_row_settings(settings, index)
        )
        assert torch.equal(kept[index, ids], row[ids])
        assert (cutoff_tokens[index], cutoff_logits[index]) == (ids[-1], row[ids[-1]])
        expected = np.zeros(vocab_size)
        expected[ids] = unnormalized_probs / unnormalized_probs.sum()
        np.testing.assert_allclose(reference.to_float64(probs[index]), expected, rtol=3e-5, atol=1e-37)


@given(generate_cases(), st.sampled_from([1, 5, 96, 257, 10**6]), st.booleans(), st.booleans())
def test_topk_matches_a_stable_sort(device, case, k, largest, with_nan):
    padded, vocab_size, _ = case
    values = padded.to(device) if with_nan else padded.to(device)[:, :vocab_size]
    expected = values.cpu().sort(stable=True, descending=largest)
    top = fs.topk(values, min(k, vocab_size), largest=largest)
    assert torch.equal(top.indices.cpu(), expected.indices[:, : min(k, vocab_size)])
    torch.testing.assert_close(
        top.values.cpu(), expected.values[:, : min(k, vocab_size)], rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("vocab_size", [40, 5_000])
def test_the_filters_keep_what_sample_draws_when_p_is_on_a_boundary(device, vocab_size):
    logits = LOGIT_GENERATORS["flat"](1, vocab_size).to(device)
    for position in range(2):
        token = fs.sample(logits, seed=1, position=position).item()
        ids, unnormalized_probs = reference.compute_kept_set(logits[0])
        preceding_prob = unnormalized_probs[: ids.tolist().index(token)].sum() / unnormalized_probs.sum()
        top_p = [preceding_prob * (1 + step * 1.5e-6) for step in range(-1, 6)]
        rows = logits.expand(len(top_p), -1)
        drawn = fs.sample(rows, top_p=top_p, seed=[1] * len(top_p), position=position)
        assert drawn[0] != token == drawn[-1]
        assert (fs.filter_logits(rows, top_p=top_p).gather(1, drawn[:, None]) > -INF).all()
