"""`kept_tokens`, and logprobs over its lists."""

import pytest
import torch

import fastsample as fs
from fastsample._request import MAX_FUSED_KEPT

from ..support.checks import INF, NAN, assert_kept, format_test_id, list_finite_ids, pack_bitmask
from ..support.logprobs import (
    assert_gradient,
    assert_scores,
    compute_gradient,
    compute_reference_scores,
    list_kept,
    make_batch,
)
from ..support.rows import make_flat_logits, make_lm_logits


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 9}, {"top_k": 50, "top_p": 0.9, "temperature": 1.3}, {"top_k": 400, "min_p": 0.01}],
    ids=format_test_id,
)
def test_kept_tokens_lists_the_kept_set_in_order(device, settings):
    logits = torch.cat([make_lm_logits(2, 301), torch.zeros(1, 301)]).to(device, torch.bfloat16)
    logits[1, 4:] = -INF
    kept = fs.kept_tokens(logits, **settings)
    assert (kept.shape, kept.dtype) == ((3, settings["top_k"]), torch.int64)
    for row, ids in zip(logits.cpu(), kept.tolist(), strict=True):
        order = list(assert_kept(row, [token for token in ids if token >= 0], **settings)[0])
        assert ids == order + [-1] * (len(ids) - len(order))


def test_kept_tokens_takes_the_settings_of_the_other_filters(device):
    logits = make_lm_logits(4, 301).to(device)
    logits[3, 7] = NAN
    allowed = torch.rand(4, 301, device=device) < 0.7
    allowed[3] = True
    settings = {"top_k": 12, "temperature": [0, 1, 2, 1], "top_p": [1, 0.8, 0.9, 1], "on_invalid": "mark"}
    adjustments = {"bitmask": pack_bitmask(allowed), "penalties": fs.Penalties(logits.topk(2).indices, presence=3)}
    for given in (settings, settings | adjustments):
        for ids, row in zip(fs.kept_tokens(logits, **given), fs.filter_logits(logits, **given), strict=True):
            assert sorted(ids[ids >= 0].tolist()) == list_finite_ids(row)


@pytest.mark.parametrize(
    ("top_k", "error"), [(None, TypeError), ([2], TypeError), (0, ValueError), (2**40, ValueError)]
)
def test_kept_tokens_needs_one_top_k(top_k, error):
    with pytest.raises(error, match="top_k"):
        fs.kept_tokens(torch.zeros(1, 5), top_k=top_k)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("several_tokens", [False, True])
def test_kept_renormalizes_over_its_ids(device, inplace, several_tokens):
    logits, tokens = make_batch(device, torch.bfloat16, several_tokens=several_tokens)
    kept = list_kept(logits)
    kept = torch.cat([kept.flip(-1), logits.topk(3).indices], -1)  # out of order, and some ids twice
    assert_scores(logits, tokens, temperature=0.7, kept=kept, inplace_backward=inplace)


def test_kept_applies_to_logits_that_would_be_filtered_differently(device):
    logits, settings = make_flat_logits(3, 200).to(device), {"top_k": 10, "top_p": 0.8, "temperature": 0.7}
    rollout = fs.sample_with_logprobs(logits, mode="filtered", seed=1, position=0, **settings)
    kept = fs.kept_tokens(logits, **settings)
    shifted = logits.scatter(1, logits.argmin(1, True), 50.0)
    replayed = fs.logprobs(shifted, rollout.tokens, temperature=0.7, kept=kept)
    torch.testing.assert_close(replayed, rollout.logprobs, rtol=0, atol=1e-5)
    expected = torch.special.entr(fs.probs(logits, **settings)).sum(1)
    torch.testing.assert_close(fs.entropy(shifted, temperature=0.7, kept=kept), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("kept", "cause"), [([0, 2], "not in its kept"), ([1, 3], "kept id"), ([1, -2], "kept id"), ([-1, -1], "empty")]
)
def test_a_bad_kept_list_makes_the_row_invalid(on_host, kept, cause):
    logits, tokens, kept = torch.zeros(2, 3), torch.tensor([0, 1]), torch.tensor([[0, -1], kept])
    with pytest.raises(ValueError, match=f"row 1 .*{cause}"):
        fs.logprobs(logits, tokens, kept=kept)
    for result in fs.logprobs_and_entropy(logits, tokens, kept=kept, on_invalid="mark"):
        assert result.tolist() == pytest.approx([0, NAN], nan_ok=True)


@pytest.mark.slow
def test_a_compiled_call_names_the_row_with_a_bad_kept_list():
    torch.compiler.reset()
    compiled = torch.compile(fs.logprobs, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"row 1 .*not in its kept list"):
        compiled(torch.zeros(2, 3), torch.tensor([0, 1]), kept=torch.tensor([[0], [2]]))


def test_kept_lists_past_the_fused_limit(device):
    logits = make_flat_logits(2, MAX_FUSED_KEPT + 50).to(device)
    assert_scores(logits, logits.argmax(1), kept=logits.topk(MAX_FUSED_KEPT + 1).indices, inplace_backward=True)


def test_a_rollout_from_inference_mode_can_be_replayed():
    logits = make_flat_logits(3, 50)
    with torch.inference_mode():
        tokens, kept, temperature = fs.greedy(logits), fs.kept_tokens(logits, top_k=5), torch.full((3,), 0.5)
    actual = compute_gradient(
        fs.logprobs_and_entropy(logits.requires_grad_(), tokens, kept=kept, temperature=temperature), logits
    )
    assert_gradient(actual, compute_gradient(compute_reference_scores(logits, tokens.clone(), 0.5, kept), logits))


def test_a_missing_top_k_is_explained():
    with pytest.raises(TypeError, match=r"requires top_k.* vocabulary size"):
        fs.kept_tokens(torch.zeros(1, 5), top_p=0.9)


def test_kept_tokens_names_an_invalid_row(on_host):
    with pytest.raises(ValueError, match=r"row 1 .*NaN"):
        fs.kept_tokens(torch.tensor([[0, -INF], [0, NAN]]), top_k=2)
