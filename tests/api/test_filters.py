import pytest
import torch

import fastsample as fs

from ..support.checks import INF, NAN, SETTINGS, assert_kept, format_test_id, list_finite_ids
from ..support.rows import LOGIT_GENERATORS, make_lm_logits


@pytest.mark.parametrize("settings", SETTINGS, ids=format_test_id)
def test_the_kept_set_of_long_rows(device, settings):
    logits = torch.cat([LOGIT_GENERATORS[kind](1, 20_000) for kind in ("lm", "flat", "constant")]).to(device)
    for row, kept in zip(logits, fs.filter_logits(logits, **settings), strict=True):
        assert_kept(row, list_finite_ids(kept), **settings)


def test_ties_do_not_depend_on_the_batch(device):
    for batch_size in (1, 8):
        kept = fs.filter_logits(torch.tensor([3.0, 2, 2, 2, 0], device=device).expand(batch_size, -1), top_k=2)
        assert kept.tolist() == [[3, 2, -INF, -INF, -INF]] * batch_size


def test_adjacent_floats_are_distinguished(device):
    logits = (torch.arange(6_000, dtype=torch.int32, device=device) + 0x3F800000).view(torch.float32)
    assert fs.threshold(logits, top_k=5_000).token == 1_000
    denormals = torch.arange(6_000, dtype=torch.int32, device=device).view(torch.float32)
    assert fs.threshold(denormals, top_p=0.5).token == 3_000


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.9999}, {"min_p": 0.01}], ids=format_test_id)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocab_size", [4, 5_000])
def test_the_threshold_keeps_the_sign_of_a_zero(device, vocab_size, dtype, settings):
    logits = torch.full((3, vocab_size), -INF, dtype=dtype, device=device)
    logits[:, :3] = torch.tensor([[1, 0.0, -0.0], [1, -0.0, 0.0], [-0.0, -0.0, -0.0]], device=device)
    cutoff = fs.threshold(logits, **settings)
    assert (cutoff.token.tolist(), cutoff.logit.tolist()) == ([2] * 3, [0] * 3)
    assert cutoff.logit.signbit().tolist() == [True, False, True]
    assert torch.equal(fs.filter_logits(logits, **settings).signbit(), logits.signbit())


def test_marked_rows_are_nan(device):
    logits = torch.tensor([[NAN, 0], [-INF, -INF], [1, 0]], device=device)
    for call, expected in ((fs.filter_logits, [1, -INF]), (fs.probs, [1, 0])):
        result = call(logits, top_k=1, on_invalid="mark")
        assert result[:2].isnan().all()
        assert result[2].tolist() == expected
    cutoff = fs.threshold(logits, on_invalid="mark")
    assert cutoff.token.tolist() == [-1, -1, 1]
    assert cutoff.logit.isnan().tolist() == [True, True, False]


@pytest.mark.parametrize("call", [fs.threshold, fs.filter_logits, fs.probs])
def test_an_invalid_row_is_an_error(on_host, call):
    with pytest.raises(ValueError, match=r"row 1 .* NaN"):
        call(torch.tensor([[0, 0], [NAN, 0]]))


@pytest.mark.parametrize("call", [fs.filter_logits, fs.probs])
def test_gradients_reach_the_kept_logits(call):
    logits = make_lm_logits(2, 30).double().sub(12).requires_grad_()
    history = torch.cat([logits.argmax(1, keepdim=True), logits.argsort()[:, -4:]], 1)
    penalties = fs.Penalties(history, repetition=[1.5, 1.2], frequency=0.1)

    def compute_finite_values(logits):
        result = call(logits, temperature=[0.7, 2.0], top_k=9, bias=torch.linspace(0, 1, 30), penalties=penalties)
        return result.masked_fill(result == -INF, 0)

    assert torch.equal(compute_finite_values(logits), compute_finite_values(logits.detach()))
    assert torch.autograd.gradcheck(compute_finite_values, logits)


def test_a_setting_that_requires_a_gradient_is_rejected():
    with pytest.raises(ValueError, match="temperature must not require a gradient"):
        fs.probs(torch.zeros(1, 3), temperature=torch.ones(1, requires_grad=True))
