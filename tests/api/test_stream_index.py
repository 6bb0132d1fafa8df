"""`stream_index=j` selects the stream that row j gets under an int seed."""

import pytest
import torch

import fastsample as fs
from fastsample._arguments.seeds import make_repeated_rng_state
from fastsample._request import Request
from fastsample._torch import sample_tokens

from ..support import reference

SEED = 2**64 - 3
ROW = torch.zeros(3_000)


def get_expected_tokens(indices, seed=SEED):
    return reference.sample_row(ROW, [seed + index * reference.ROW_STEP for index in indices], 4).tolist()


def test_every_form_selects_the_stream_of_that_row(device):
    logits = ROW.to(device).expand(3, -1)
    assert fs.sample(logits, seed=SEED, position=4).tolist() == get_expected_tokens(range(3))
    for seed, stream_index, expected in [
        (SEED, 2, [2, 2, 2]),
        (SEED, [2, 0, 2**63 - 1], [2, 0, 2**63 - 1]),
        ([SEED] * 3, torch.tensor([1, 5, 1], device=device, dtype=torch.int32), [1, 5, 1]),
        ([SEED], 0, [0, 0, 0]),
        (torch.tensor(-3, device=device), 7, [7, 7, 7]),
    ]:
        tokens = fs.sample(logits, seed=seed, position=4, stream_index=stream_index)
        assert tokens.tolist() == get_expected_tokens(expected)


def test_it_replaces_the_rules_for_broadcast_seeds():
    logits, settings = ROW.expand(2, 3, -1), {"seed": [[5], [6]], "position": 4}
    tokens = fs.sample(logits, stream_index=[[2, 2, 0]], **settings)
    assert tokens.tolist() == [get_expected_tokens([2, 2, 0], seed) for seed in (5, 6)]
    assert torch.equal(fs.sample(logits, stream_index=[[0, 1, 2]], **settings), fs.sample(logits, **settings))


@pytest.mark.parametrize("with_logits", [False, True])
def test_the_other_calls_take_it(with_logits):
    target, draft, settings = torch.randn(4, 2, 300), torch.randint(300, (4, 1)), {"seed": SEED, "position": 4}

    def draw_tokens(rows, **stream_index):
        draft_logits = target[rows, 1:] if with_logits else None
        verified = fs.verify_draft(target[rows], draft[rows], draft_logits, **settings, **stream_index)
        scored = fs.sample_with_logprobs(target[rows, 0], **settings, **stream_index)
        return torch.cat([verified.tokens, scored.tokens[:, None]], 1)

    assert torch.equal(draw_tokens([3, 1], stream_index=[3, 1]), draw_tokens(slice(None))[[3, 1]])


@pytest.mark.parametrize(
    ("stream_index", "expected"), [(None, range(6)), ([1, 0], [3, 4, 5, 0, 1, 2]), (1, [3, 4, 5] * 2)]
)
def test_copies_of_a_prompt_get_consecutive_streams(stream_index, expected):
    rng_state = make_repeated_rng_state(ROW.expand(2, -1), 3, SEED, [4, 4], stream_index)
    assert sample_tokens(Request(ROW.expand(6, -1)), rng_state).tolist() == get_expected_tokens(expected)


def test_a_negative_entry_makes_its_row_invalid(on_host):
    settings = {"seed": 1, "position": 0, "stream_index": [0, -1]}
    assert (fs.sample(torch.zeros(2, 3), on_invalid="mark", **settings) < 0).tolist() == [False, True]
    with pytest.raises(ValueError, match=r"row 1 .*stream_index"):
        fs.sample(torch.zeros(2, 3), **settings)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"stream_index": 0}, ValueError),
        ({"seed": 1, "position": 0, "stream_index": -1}, ValueError),
        ({"seed": 1, "position": 0, "stream_index": 2**63}, ValueError),
        ({"seed": 1, "position": 0, "stream_index": [0, 1, 2]}, ValueError),
        ({"seed": 1, "position": 0, "stream_index": 1.0}, TypeError),
    ],
)
def test_invalid_values_are_rejected(settings, error):
    with pytest.raises(error, match="stream_index"):
        fs.sample(torch.zeros(2, 3), **settings)
