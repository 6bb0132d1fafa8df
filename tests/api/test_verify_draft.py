import numpy as np
import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.checks import INF, NAN, assert_distribution, format_test_id, pack_bitmask, probs_to_logits
from ..support.rows import make_flat_logits

DRAW_COUNT = 20_000
TARGET = [[0.1, 0.45, 0.45], [0.5, 0.3, 0.2], [0.2, 0.2, 0.6]]
DRAFT = [[0.7, 0.28, 0.02], [0.3, 0.1, 0.6]]


@pytest.mark.parametrize("settings", [{}, {"temperature": 1.5, "top_p": 0.75}], ids=format_test_id)
@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("with_logits", [True, False])
def test_every_position_has_the_targets_distribution(settings, seeded, with_logits):
    target, draft = (
        probs_to_logits(TARGET).expand(DRAW_COUNT, -1, -1),
        probs_to_logits(DRAFT).expand(DRAW_COUNT, -1, -1),
    )

    def get_seed_arguments(position):
        return {"seed": 9, "position": position} if seeded else {}

    proposed = torch.stack(
        [fs.sample(draft[:, slot], **settings, **get_seed_arguments(4 + slot)) for slot in range(2)], 1
    )
    tokens, accepted = fs.verify_draft(
        target, proposed, draft if with_logits else None, **settings, **get_seed_arguments(4)
    )
    assert torch.equal((tokens >= 0).sum(1), accepted + 1)
    for slot in range(3):
        p = reference.compute_probs(target[0, slot], **settings)
        assert_distribution(tokens[accepted >= slot, slot], p)
        if with_logits and slot < 2:
            rate = np.minimum(p, reference.compute_probs(draft[0, slot], **settings)).sum()
            assert_distribution((accepted[accepted >= slot] > slot).long(), [1 - rate, rate])


@pytest.mark.parametrize("with_logits", [True, False])
def test_temperature_0_is_greedy_decoding(device, with_logits):
    target = make_flat_logits(12, 300).view(3, 4, -1).to(device)
    draft = target[:, :3].clone()
    draft[1, 1], draft[2, 0] = -draft[1, 1], -draft[2, 0]
    tokens, accepted = fs.verify_draft(target, draft.argmax(2), draft if with_logits else None, temperature=0)
    assert accepted.tolist() == [3, 1, 0]
    assert torch.equal(tokens, target.argmax(2).masked_fill(torch.arange(4, device=device) > accepted[:, None], -1))


@pytest.mark.parametrize("seed", [5, [5, 2**63]])
def test_seeded_text_is_the_same_with_and_without_speculation(device, seed):
    target = make_flat_logits(8, 12).view(2, 4, -1).to(device)
    bitmask = pack_bitmask(torch.rand(2, 4, 12, device=device) < 0.8)
    history = torch.tensor([[3, -1], [4, 4]], device=device)
    settings = {"temperature": [0.8, 1.2], "top_p": 0.95, "seed": seed, "bias": torch.randn(2, 12, device=device)}
    expected = history
    for slot in range(4):
        penalties = fs.Penalties(expected, history, 1.2, frequency=[-2.0, 3.0])
        step = fs.sample(
            target[:, slot], position=[7 + slot, slot], bitmask=bitmask[:, slot], penalties=penalties, **settings
        )
        expected = torch.cat([expected, step[:, None]], 1)
    draft = expected[:, 2:5].clone()
    draft[1, 2] = (draft[1, 2] + 1) % 12
    penalties = fs.Penalties(history, history, 1.2, frequency=[-2.0, 3.0])
    tokens, accepted = fs.verify_draft(target, draft, position=[7, 0], bitmask=bitmask, penalties=penalties, **settings)
    assert accepted.tolist() == [3, 2]
    assert tokens.tolist() == [expected[0, 2:].tolist(), [*expected[1, 2:5].tolist(), -1]]


def test_seeded_rejection_sampling_gives_the_tokens_of_version_0_1(device):
    target = (torch.arange(4 * 9_001, device=device) * 7_919 % 1_009 / 128).view(2, 2, -1)
    for position, expected in enumerate([[[4996, 8562], [6815, 1707]], [[1459, 1993], [4282, -1]]]):
        draft = fs.sample(target[:, 1:], seed=1, position=position)
        assert (
            fs.verify_draft(target, draft, target[:, 1:] / 2, seed=[5, 6], position=position).tokens.tolist()
            == expected
        )


@pytest.mark.slow
def test_rejection_sampling_agrees_across_backends_and_batches(launches, monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    target = make_flat_logits(12, 200).view(4, 3, -1)
    draft = target[:, :2] + make_flat_logits(8, 200, seed=1).view(4, 2, -1)
    history, proposed = target[:, 0].topk(2).indices, torch.zeros(4, 0, dtype=torch.int64)
    for slot in range(2):
        penalties = fs.Penalties(torch.cat([history, proposed], 1), presence=1.0)
        token = fs.sample(draft[:, slot].to(device), top_p=0.9, penalties=penalties)
        proposed = torch.cat([proposed, token.cpu()[:, None]], 1)
    settings, penalties = {"top_p": 0.9, "position": 3}, fs.Penalties(history.to(device), presence=1.0)
    from_kernels = fs.verify_draft(
        target.to(device), proposed, draft.to(device), seed=[1, 2, 3, 4], penalties=penalties, **settings
    )
    monkeypatch.delenv("FASTSAMPLE_BACKEND")
    for row in range(4):
        rows = slice(row, row + 1)
        penalties = fs.Penalties(history[rows], presence=1.0)
        single = fs.verify_draft(
            target[rows], proposed[rows], draft[rows], seed=row + 1, penalties=penalties, **settings
        )
        assert single.tokens.tolist() == from_kernels.tokens[rows].tolist()


@pytest.mark.parametrize("with_logits", [True, False])
def test_slots_past_a_short_draft_are_ignored(device, with_logits):
    target = (torch.eye(3, device=device) * 99).repeat(2, 1, 1)
    target[0, 2], target[1, 1:] = NAN, NAN
    draft_logits = target[:, :2].clone()
    draft_logits[0, 1], draft_logits[1] = NAN, NAN
    draft = torch.tensor([[0, -1], [-1, 1]], device=device)
    tokens, accepted = fs.verify_draft(target, draft, draft_logits if with_logits else None)
    assert (tokens.tolist(), accepted.tolist()) == ([[0, 1, -1], [0, -1, -1]], [1, 0])
    empty = fs.verify_draft(target[:, :1], draft[:, :0], draft_logits[:, :0] if with_logits else None)
    assert empty.tokens.tolist() == [[0], [0]]


@pytest.mark.parametrize(("invalid_input", "cause"), [("target", "NaN"), ("draft", "NaN"), ("token", "token")])
def test_invalid_rows(on_host, invalid_input, cause):
    inputs = {
        "target": torch.zeros(2, 3, 4),
        "token": torch.zeros(2, 2, dtype=torch.int64),
        "draft": torch.zeros(2, 2, 4),
    }
    inputs[invalid_input][1, 1] = 4 if invalid_input == "token" else NAN
    tokens, accepted = fs.verify_draft(*inputs.values(), on_invalid="mark")
    assert (accepted.tolist(), tokens[1].tolist()) == ([2, -1], [-1] * 3)
    with pytest.raises(ValueError, match=f"row 1 .*{cause}"):
        fs.verify_draft(*inputs.values())


@pytest.mark.parametrize(("row", "settings"), [([0, -INF], {}), ([0, -1], {"top_k": 1}), ([0, -1], {"temperature": 0})])
def test_a_draft_token_of_probability_0_is_invalid(device, row, settings):
    target = probs_to_logits([0.9, 0.1], device).expand(2, 2, 2)
    draft_logits = torch.tensor(row, dtype=torch.float32, device=device).expand(2, 1, 2)
    draft = torch.tensor([[1], [0]], device=device)
    tokens, accepted = fs.verify_draft(target, draft, draft_logits, on_invalid="mark", **settings)
    assert (tokens[0].tolist(), (accepted < 0).tolist()) == ([-1, -1], [True, False])


def test_a_draft_token_of_probability_0_raises(on_host):
    with pytest.raises(ValueError, match=r"row 0 .* draft token"):
        fs.verify_draft(torch.zeros(1, 2, 2), torch.tensor([[1]]), torch.tensor([[[0, -INF]]]))


@pytest.mark.parametrize("with_logits", [True, False])
def test_settings_for_all_for_each_sequence_and_for_each_slot(device, with_logits):
    target, draft = make_flat_logits(9, 200).view(3, 3, -1).to(device), torch.tensor([[1, 2]] * 3, device=device)

    def verify_tokens(temperature, seed):
        draft_logits = target[:, 1:] * 0 if with_logits else None
        return fs.verify_draft(target, draft, draft_logits, temperature=temperature, seed=seed, position=4).tokens

    assert torch.equal(verify_tokens(torch.tensor(0.5), [5]), verify_tokens(0.5, 5))
    assert torch.equal(verify_tokens([0.5, 1, 2], 5), verify_tokens([[0.5] * 3, [1] * 3, [2] * 3], 5))
    assert torch.equal(verify_tokens([[2, 1, 1]], 5)[:, 0], verify_tokens(2, 5)[:, 0])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": torch.ones(3)},
        {"seed": torch.zeros(2, 3, dtype=torch.int64), "position": 0},
        {"bitmask": torch.ones(2, 1, dtype=torch.int32)},
    ],
)
def test_a_setting_of_the_wrong_shape_is_rejected(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fs.verify_draft(torch.zeros(2, 3, 4), torch.zeros(2, 2, dtype=torch.int64), **settings)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 4), (2, 1)], "target_logits"),
        ([(2, 3, 4), (2, 3)], "draft_tokens"),
        ([(2, 3, 4), (2, 2), (2, 2, 5)], "draft_logits"),
    ],
)
def test_invalid_shapes_are_rejected(shapes, message):
    target, tokens, *draft = (torch.zeros(shape) for shape in shapes)
    with pytest.raises(ValueError, match=message):
        fs.verify_draft(target, tokens.long(), *draft)
