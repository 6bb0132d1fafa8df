"""`compute_dry_bias` against its definition."""

import pytest
import torch

import fastsample as fs

from ..support.checks import format_test_id
from ..support.filter_reference import compute_reference_dry


def assert_matches_definition(bias, token_ids, row_settings):
    for ids, values, tokens, settings in zip(*bias, token_ids.tolist(), row_settings, strict=True):
        entries = [(token, value) for token, value in zip(ids.tolist(), values.tolist(), strict=True) if token != -1]
        assert len(dict(entries)) == len(entries)
        assert dict(entries) == pytest.approx(compute_reference_dry(tokens, **settings), rel=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"allowed_length": 1, "base": 1.0},
        {"sequence_breaker_ids": [2, 9], "allowed_length": 1},
        {"last_n": 9, "allowed_length": 3},
        {"last_n": 0},
        {"multiplier": 0.0},
    ],
    ids=format_test_id,
)
@pytest.mark.parametrize("length", [0, 1, 3, 60])
def test_short_histories(settings, length):
    token_ids, settings = torch.randint(-1, 3, (20, length), dtype=torch.int32), {"multiplier": 0.8} | settings
    assert_matches_definition(fs.compute_dry_bias(token_ids, **settings), token_ids, [settings] * 20)


def test_long_matches_and_per_row_settings(device):
    token_ids = torch.stack([torch.arange(200) % 7, torch.full((200,), 5), torch.randint(3, (200,))])
    token_ids[0, 90], token_ids[1, :20], token_ids[2, -30:] = 8, -1, -1
    settings = {
        "multiplier": [0.5, 1, 2],
        "base": [1.125, 1.75, 2],
        "allowed_length": [2, 3, 1],
        "last_n": [999, 170, 50],
    }
    breakers = [[-1], [4], [3]]
    bias = fs.compute_dry_bias(token_ids.to(device), sequence_breaker_ids=torch.tensor(breakers), **settings)
    rows = [dict(zip(settings, values, strict=True)) for values in zip(*settings.values(), strict=True)]
    assert_matches_definition(bias, token_ids, rows)


def test_a_long_run_of_one_token_stays_finite():
    bias = fs.compute_dry_bias(torch.ones(1, 50_000, dtype=torch.int64), multiplier=3e38, last_n=50_000)
    penalties = fs.Penalties(torch.tensor([[1]]), repetition=2.0)
    assert fs.filter_logits(torch.zeros(1, 2), bias=bias, penalties=penalties)[0].tolist() == pytest.approx([0, -2e30])


def test_ids_outside_the_vocabulary_match_and_get_no_bias():
    bias = fs.compute_dry_bias(torch.tensor([900, -200, 1, 900, -200, 77, 900, -200]), multiplier=2.0)
    assert fs.filter_logits(torch.zeros(3), bias=bias).tolist() == [0, -2, 0]


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (ValueError, {"multiplier": -1.0}),
        (ValueError, {"multiplier": [1.0, float("nan")]}),
        (ValueError, {"base": 0.5}),
        (ValueError, {"allowed_length": 0}),
        (ValueError, {"last_n": -1}),
        (TypeError, {"sequence_breaker_ids": ["\n"]}),
        (TypeError, {"sequence_breaker_ids": [1.5]}),
        (TypeError, {"token_ids": torch.zeros(2, 3)}),
    ],
)
def test_bad_arguments(error, arguments):
    with pytest.raises(error, match=next(iter(arguments))):
        fs.compute_dry_bias(**{"token_ids": torch.zeros(2, 3, dtype=torch.int64), "multiplier": 1.0} | arguments)
