"""Long rows that take the rare branches of the small top-k, the pivot search and Gumbel-max sampling."""

import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.checks import DTYPES, INF, assert_kept, format_test_id, list_finite_ids, pack_bitmask
from ..support.rows import make_flat_logits, make_lm_logits

VOCAB_SIZE = 36_000  # more than the token list holds, and more than four blocks of chunks


def make_adversarial_rows():
    noise = make_flat_logits(1, VOCAB_SIZE)[0]
    ids = torch.arange(VOCAB_SIZE)
    return {
        "one outlier in every chunk": noise * 0.01 + 9 * (ids % 64 == 3),
        "a cluster in a few chunks": noise + 8 * ((ids > 9_000) & (ids < 9_700)),
        "two values": (noise > 0).float(),
        "more infinities than a pivot sample": torch.where(ids % 3 == 1, INF, noise),
        "masked with the lowest float": torch.where(ids % 7 == 0, noise, torch.finfo(torch.float32).min),
        "fewer finite logits than k": torch.where(ids % 150 == 0, noise, -INF),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", list(make_adversarial_rows()))
@pytest.mark.parametrize(
    "settings",
    # A top_k for each row is searched for by one program. test_large_k.py covers a scalar one.
    [{"top_k": 96}, {"top_k": [1_500], "top_p": 0.5}, {"top_p": 0.75}, {"min_p": 0.001}],
    ids=format_test_id,
)
def test_adversarial_rows_match_the_reference(device, name, settings):
    row = make_adversarial_rows()[name].to(device)
    settings, scalars = convert_lists(settings, device), reference.get_row_settings(settings, 0)
    ids, _ = assert_kept(row, list_finite_ids(fs.filter_logits(row[None], **settings)[0]), **scalars)
    assert fs.threshold(row[None], **settings).token == ids[-1]
    assert fs.sample(row[None], seed=3, position=1, **settings).tolist() == reference.sample_batch(row, 3, 1, **scalars)


def convert_lists(settings, device):
    return {
        name: torch.tensor(value, device=device) if type(value) is list else value for name, value in settings.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize("k", [96, 2_049, 9_000])
def test_topk_below_and_above_the_range_of_collected_candidates(device, k):
    values = torch.stack(list(make_adversarial_rows().values())[:3]).to(device, torch.bfloat16)
    assert torch.equal(fs.topk(values, k).indices.cpu(), values.cpu().sort(stable=True, descending=True).indices[:, :k])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_topk_that_torch_sorts_treats_both_zeros_as_equal(device, dtype):
    zeros = (make_flat_logits(2, 8_200) * 0).to(device, dtype)
    assert fs.topk(zeros, 2_049).indices.tolist() == [list(range(2_049))] * 2


@pytest.mark.parametrize("top_n", [5, 130])
@pytest.mark.parametrize("vocab_size", [200, 8_200])
def test_top_tokens_continue_in_order_after_the_infinite_ones(device, vocab_size, top_n):
    logits = make_flat_logits(1, vocab_size).to(device)
    logits[0, 7] = INF
    scored = fs.sample_with_logprobs(logits, top_n=top_n, mode="tempered", bias=torch.zeros_like(logits))
    assert scored.top_tokens.tolist() == logits.topk(top_n).indices.tolist()
    assert scored.top_logprobs.tolist() == [[0] + [-INF] * (top_n - 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("vocab_size", [200, VOCAB_SIZE])
def test_a_logit_masked_with_the_lowest_float_has_a_finite_logprob(device, vocab_size, dtype):
    logits = torch.zeros(1, vocab_size, dtype=dtype, device=device)
    logits[0, 1] = lowest = torch.finfo(dtype).min
    assert fs.logprobs(logits, torch.tensor([1], device=device)).item() == pytest.approx(lowest, rel=1e-6)
    assert fs.log_softmax(logits, temperature=1.2)[0, 1].item() == pytest.approx(lowest / 1.2, rel=2**-8)


@pytest.mark.parametrize("top_k", [0, 5_000])
@pytest.mark.parametrize("top_p", [0.0, 1e-45])
def test_the_search_terminates_for_the_smallest_top_p(device, top_k, top_p):
    """conftest.py gives each test of the kernels a timeout."""
    logits = (torch.arange(20_000, device=device) >= 10_001).float()
    assert fs.threshold(logits, top_k=top_k, top_p=top_p).token == 10_001


def test_tests_of_the_kernels_have_a_timeout(request, kernel_device):
    assert request.config.pluginmanager.hasplugin("timeout"), "pytest-timeout is not installed"
    assert request.node.get_closest_marker("timeout")
    assert fs.threshold(torch.zeros(200, device=kernel_device), top_p=0.0).token == 0


def test_min_p_keeps_tokens_that_are_too_small_to_change_the_sum(device):
    probs = torch.full((VOCAB_SIZE,), 2e-6)
    probs[:2_000], probs[2_000:2_004] = 1, 1e-5
    assert fs.threshold(probs.log().to(device), top_p=1 - 2e-5, min_p=5e-6).token == 2_003


@pytest.mark.slow
@pytest.mark.parametrize("make_logits", [make_lm_logits, make_flat_logits])
@pytest.mark.parametrize("vocab_size", [200, 20_000])  # the longer rows take several blocks to measure
def test_the_top_score_is_accepted_exactly_while_top_p_keeps_its_token(device, vocab_size, make_logits):
    row, temperature = make_logits(1, vocab_size)[0].bfloat16(), 1.6
    ids, probs = reference.compute_kept_set(row, temperature)
    fractions_ahead = dict(zip(ids, (probs.cumsum() - probs) / probs.sum(), strict=True))
    for seed in range(8):
        (token,) = reference.sample_batch(row, seed, 0, temperature=temperature)
        top_p = [max(fractions_ahead[token] + step, 0) for step in (-2e-5, 2e-5)]
        rows = row.to(device).expand(2, -1)
        actual = fs.sample(rows, temperature=temperature, top_p=top_p, seed=[seed] * 2, position=0)
        assert (actual == token).tolist() == [token == ids[0], True]


@pytest.mark.slow
def test_top_p_measures_the_adjusted_logits(kernel_device, assert_kernels):
    """The penalties override about half of the vectors, and the other half get the bias at each load."""
    logits, bias, draws = make_flat_logits(3, 12_000).split(1)
    adjustments = {
        "bias": bias,
        "bitmask": pack_bitmask(draws > -1),
        "penalties": fs.Penalties(torch.arange(0, 12_000, 17)[None], None, 1.3, 0.5, 0.1),
    }
    (row,) = reference.apply_adjustments(logits, **adjustments)
    ids, probs = reference.compute_kept_set(row, 1.0)
    fractions_ahead = dict(zip(ids, (probs.cumsum() - probs) / probs.sum(), strict=True))
    for seed in range(3):
        (token,) = reference.sample_batch(row, seed, 0)
        for step in (-2e-5, 2e-5):
            settings = {"top_p": fractions_ahead[token] + step, "seed": seed, "position": 0}
            with assert_kernels("build_overrides", "reduce_chunks", "sample_rows"):
                actual = fs.sample(logits.to(kernel_device), **settings, **adjustments)
            assert (actual.item() == token) == (step > 0)
