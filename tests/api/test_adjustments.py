import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.checks import INF, NAN, pack_bitmask
from ..support.rows import make_lm_logits


def make_adjustments(logits, history_length=700):
    batch_size, vocab_size = logits.shape
    ids = {
        name: torch.randint(-1, vocab_size // 9, (batch_size, history_length), device=logits.device)
        for name in ("generated", "prompt")
    }
    sparse_ids = torch.stack([torch.randperm(vocab_size // 9)[:20] - 1 for _ in logits]).to(logits.device)
    return {
        "bitmask": {"bitmask": pack_bitmask(torch.rand_like(logits) < 0.5)},
        "short bitmask": {"bitmask": pack_bitmask(torch.rand_like(logits) < 0.5)[:, : vocab_size // 64 + 1]},
        "shared bias": {"bias": torch.randn(vocab_size, device=logits.device)},
        "dense bias": {
            "bias": torch.randn(batch_size, vocab_size, device=logits.device),
            "penalties": fs.Penalties(**ids, repetition=1.3),
        },
        "no history": {"penalties": fs.Penalties(ids["generated"][:, :0], presence=1.0)},
        "everything": {
            "bitmask": pack_bitmask(torch.rand_like(logits) < 0.9),
            "bias": (sparse_ids, torch.randn(batch_size, 20, device=logits.device) * 9),
            "penalties": fs.Penalties(**ids, repetition=[1.3, 0.8], presence=[0.5, -0.25], frequency=[0.125, 0.5]),
        },
    }


@pytest.mark.parametrize("name", list(make_adjustments(torch.zeros(2, 999))))
@pytest.mark.parametrize(("vocab_size", "dtype"), [(4_112, torch.bfloat16), (2_117, torch.float32)])
def test_adjustments_match_the_reference(device, name, vocab_size, dtype):
    logits = (make_lm_logits(2, vocab_size) - 6).to(device, dtype)
    adjustments, original = make_adjustments(logits)[name], logits.clone()
    expected = reference.apply_adjustments(logits, **adjustments)
    torch.testing.assert_close(fs.filter_logits(logits, **adjustments).cpu(), expected, rtol=0, atol=0)
    for settings in ({"top_p": 0.9}, {"top_k": 300}):
        tokens = fs.sample(logits, seed=3, position=1, **settings, **adjustments)
        assert tokens.tolist() == reference.sample_batch(expected, 3, 1, **settings)
    assert torch.equal(
        fs.threshold(logits, top_k=300, **adjustments).logit.cpu(),
        expected.topk(300).values[:, -1].clamp_min(expected.masked_fill(expected == -INF, INF).amin(1)),
    )
    assert torch.equal(logits, original)


def test_a_history_of_32_000_tokens(device):
    logits = make_lm_logits(2, 3_000).to(device)
    adjustments = make_adjustments(logits, history_length=32_000)["everything"]
    torch.testing.assert_close(
        fs.filter_logits(logits, **adjustments).cpu(), reference.apply_adjustments(logits, **adjustments)
    )


def test_adjustments_broadcast_over_leading_dimensions(device):
    logits = make_lm_logits(6, 100).view(2, 3, 100).to(device)
    history, bias = torch.tensor([[[1, 1]], [[2, -1]]], device=device), torch.randn(1, 3, 100, device=device)
    expected = logits + bias
    expected[0, :, 1] -= 2
    expected[1, :, 2] -= 1
    torch.testing.assert_close(
        fs.filter_logits(logits, bias=bias, penalties=fs.Penalties(history, frequency=1)), expected
    )


def test_a_banned_token_stays_banned(device):
    logits = torch.tensor([[-INF, INF, NAN, INF, 0]], device=device)
    bitmask = pack_bitmask(torch.tensor([[True, False, False, True, True]], device=device))
    bias = torch.tensor([[INF, INF, 1, -INF, 0]], device=device)
    ids = torch.arange(5, device=device)[None]
    for form in (bias, (ids, bias)):
        kept = fs.filter_logits(logits, bitmask=bitmask, bias=form, penalties=fs.Penalties(ids, presence=-1))
        assert kept.tolist() == [[-INF, -INF, -INF, -INF, 1]]


def test_a_ban_may_repeat_any_id(device):
    logits = torch.tensor([0.0, 9, 8, 1], device=device).expand(3, -1)
    ids = torch.tensor([1, 2, 1], device=device).expand(3, -1)
    values = torch.tensor([[-INF, -INF, -INF], [INF, -INF, -INF], [-INF, -INF, INF]], device=device)
    assert fs.sample(logits, temperature=0, bias=(ids, values)).tolist() == [3, 3, 3]


def test_one_mask_broadcasts_to_all_rows_and_may_cover_padding(device):
    padded = make_lm_logits(2, 128).to(device)
    allowed = torch.arange(128, device=device) % 3 == 0
    kept = fs.filter_logits(padded[:, :70], bitmask=pack_bitmask(allowed))
    assert torch.equal(kept, padded.masked_fill(~allowed, -INF)[:, :70])


def make_invalid_adjustments(device):
    ids = torch.tensor([[0, 1], [1, 0]], device=device)
    offsets, values = torch.tensor([[0, 0], [0, 4]], device=device), torch.zeros(2, 2, device=device)
    return {
        "generated id": {
            "penalties": fs.Penalties(ids + offsets),
            "bitmask": torch.full((2, 1), 14, device=device).int(),
        },
        "prompt id": {"penalties": fs.Penalties(ids, ids + offsets * 2**30)},
        "bias id is not": {"bias": (ids - offsets, values)},
        "bias id is repeated": {"bias": (ids + offsets // 4, values)},
        "repetition": {"penalties": fs.Penalties(ids, repetition=[1, 0])},
        "frequency": {"penalties": fs.Penalties(ids, frequency=[1, NAN])},
        "banned": {"bitmask": torch.tensor([[1], [16]], device=device).int()},
    }


@pytest.mark.parametrize("cause", list(make_invalid_adjustments("cpu")))
def test_invalid_adjustments_mark_their_row(device, cause):
    tokens = fs.sample(torch.zeros(2, 4, device=device), on_invalid="mark", **make_invalid_adjustments(device)[cause])
    assert (tokens < 0).tolist() == [False, True]


@pytest.mark.parametrize("cause", list(make_invalid_adjustments("cpu")))
def test_invalid_adjustments_raise_with_the_row_and_the_cause(on_host, cause):
    with pytest.raises(ValueError, match=f"row 1 .*{cause}"):
        fs.sample(torch.zeros(2, 4), **make_invalid_adjustments("cpu")[cause])
