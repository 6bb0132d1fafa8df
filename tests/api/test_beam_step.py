import pytest
import torch

import fastsample as fs

from ..support.checks import INF, NAN
from ..support.rows import make_lm_logits


def assert_matches_float64(logits, scores, n):
    expected = (logits.double().log_softmax(2) + scores[:, :, None]).flatten(1).topk(n)
    top_scores, beams, tokens = fs.beam_step(logits, scores, n)
    torch.testing.assert_close(top_scores, expected.values.float(), rtol=1e-6, atol=1e-5)
    assert torch.equal(beams * logits.shape[2] + tokens, expected.indices)


@pytest.mark.parametrize(("width", "vocab_size", "n"), [(1, 50, 1), (4, 5_000, 8), (3, 7, 21), (2, 2_000, 600)])
def test_matches_log_softmax_and_topk(device, width, vocab_size, n):
    assert_matches_float64(
        make_lm_logits(2 * width, vocab_size).view(2, width, -1).to(device), -torch.rand(2, width, device=device), n
    )


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def test_width_512(device_type):
    logits, scores = make_lm_logits(512, 3_000)[None].to(device_type), -5 * torch.rand(1, 512, device=device_type)
    totals = (logits.double().log_softmax(2) + scores[:, :, None]).flatten()
    top_scores, beams, tokens = fs.beam_step(logits, scores, 1_024)
    assert len(set((beams * 3_000 + tokens)[0].tolist())) == 1_024
    torch.testing.assert_close(top_scores[0], totals.topk(1_024).values.float())
    torch.testing.assert_close(top_scores, totals[beams * 3_000 + tokens].float())


def test_ties_go_to_the_lower_beam_and_infinite_scores_come_last(device):
    result = fs.beam_step(torch.zeros(1, 3, 2, device=device), torch.tensor([[-INF, 0, 0]], device=device), 5)
    assert (result.beams.tolist(), result.tokens.tolist()) == ([[1, 1, 2, 2, 0]], [[0, 1, 0, 1, 0]])


def test_an_invalid_beam_marks_its_entry(device):
    logits = torch.zeros(2, 2, 3, device=device)
    logits[0, 1, 0] = NAN
    result = fs.beam_step(logits, torch.zeros(2, 2, device=device), 4, on_invalid="mark")
    assert result.scores[0].isnan().all()
    assert result.tokens.tolist() == [[-1] * 4, [0, 1, 2, 0]]


@pytest.mark.parametrize(
    ("logits", "scores", "n", "message"),
    [
        (torch.zeros(2, 3), torch.zeros(2), 1, "logits"),
        (torch.zeros(1, 2, 3), torch.zeros(2), 1, "scores"),
        (torch.zeros(1, 2, 3), torch.tensor([[0, NAN]]), 1, "scores"),
        (torch.zeros(1, 2, 3), torch.zeros(1, 2), 7, "n must"),
        (torch.full((1, 2, 3), NAN), torch.zeros(1, 2), 1, r"row \(0, 0\)"),
    ],
)
def test_invalid_arguments_are_rejected(logits, scores, n, message):
    with pytest.raises(ValueError, match=message):
        fs.beam_step(logits, scores, n)
