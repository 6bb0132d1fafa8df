"""The torch backend's path for a single CPU row agrees with its general path."""

import pytest
import torch

import fastsample as fs
from fastsample._request import Request, RngState
from fastsample._torch.common import scalar_noise, single_row

from ..support import reference
from ..support.checks import DTYPES, INF, NAN, assert_distribution, format_test_id
from ..support.rows import LOGIT_GENERATORS, make_lm_logits
from .profiling import profile_call

FILTERS = [
    {"top_k": 1},
    {"top_k": 9, "temperature": 3.0},
    {"top_k": 30, "top_p": 0.7, "temperature": 2.0},
    {"top_k": 30, "min_p": 0.3},
    {"top_p": 0.5},
]


def assert_inverse_cdf(monkeypatch, row, settings):
    """Evenly spaced uniform variates must select each token in proportion to its probability."""
    expected, draw_count = reference.compute_probs(row, **settings), 120
    variates = iter((torch.arange(draw_count) + 0.5).div(draw_count).tolist())
    monkeypatch.setattr(single_row, "_draw_uniform", lambda generator: next(variates))
    counts = torch.stack([fs.sample(row, **settings) for _ in range(draw_count)]).bincount(minlength=len(row)).numpy()
    assert counts[expected == 0].sum() == 0
    assert abs(counts - expected * draw_count).max() < 1.001


@pytest.mark.parametrize("settings", FILTERS, ids=format_test_id)
@pytest.mark.parametrize("kind", ["lm", "constant", "banned", "rounded"])
def test_unseeded_draws_cover_the_kept_set(monkeypatch, kind, settings):
    for vocab_size in (100, 9_001) if "top_k" in settings else (100,):
        row = (2 * torch.randn(vocab_size)).round() if kind == "rounded" else LOGIT_GENERATORS[kind](1, vocab_size)[0]
        assert_inverse_cdf(monkeypatch, row, settings)


@pytest.mark.parametrize("vocab_size", [300, 9_001])
def test_unseeded_draws_without_filters_have_the_right_distribution(vocab_size):
    row = torch.full((vocab_size,), -INF, dtype=torch.bfloat16)
    row[[0, 1, 255, 256, -1]] = torch.tensor([0, 1, -1, 0.5, 1], dtype=row.dtype)
    original = row.clone()
    tokens = torch.stack([fs.sample(row, temperature=0.7) for _ in range(1_000)])
    assert_distribution(tokens, reference.compute_probs(row, temperature=0.7))
    assert torch.equal(row, original)


@pytest.mark.parametrize(("variate", "is_tail"), [(1 - 100e-6, False), (1 - 98e-6, True)])
def test_a_tail_of_99_per_million_is_reachable(monkeypatch, variate, is_tail):
    row = torch.full((2**17 + 1,), -21.0)
    row[0] = 0
    monkeypatch.setattr(single_row, "_draw_uniform", lambda generator: variate)
    assert (fs.sample(row) > 0) == is_tail


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}], ids=format_test_id)
@pytest.mark.parametrize("variate", [2.0**-53, 1.0])
def test_extreme_variates_select_no_banned_token(monkeypatch, variate, settings):
    monkeypatch.setattr(single_row, "_draw_uniform", lambda generator: variate)
    assert fs.sample(torch.tensor([-INF, 0, -INF, -1, -INF]), **settings).item() in (1, 3)


@pytest.mark.parametrize("settings", [{"top_p": 0.6}, {"min_p": 0.2}, {"top_p": 0.8, "min_p": 0.3}], ids=format_test_id)
@pytest.mark.parametrize("vocab_size", [100, 300])
def test_unseeded_draws_without_top_k_have_the_right_distribution(vocab_size, settings):
    row = torch.full((vocab_size,), -9.0)
    row[[3, 40, 41, 70, 90, -1]] = torch.tensor([0, 1, 0, -1, 0, 0.0])  # top-p splits the ties
    tokens = torch.stack([fs.sample(row, **settings) for _ in range(500)])
    assert_distribution(tokens, reference.compute_probs(row, **settings))


@pytest.mark.parametrize(
    "settings", [{"temperature": 0}, {"temperature": 1.5}, {"min_p": 0.1}, *FILTERS], ids=format_test_id
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_seeded_token_does_not_depend_on_the_batch_size(dtype, settings):
    tensor_settings = {name: torch.tensor(value) for name, value in settings.items()}
    for vocab_size in (35, 100, 200, 1_000, 9_001):
        logits = torch.cat([make_logits(3, vocab_size) for make_logits in LOGIT_GENERATORS.values()]).to(dtype)
        logits[::2, -1] = logits[::2].amax(1)
        batched = fs.sample(logits, seed=range(len(logits)), position=3, **settings)
        single = [
            fs.sample(row, seed=seed, position=3, **(settings if seed % 3 else tensor_settings))
            for seed, row in enumerate(logits)
        ]
        assert torch.equal(torch.stack(single), batched)


@pytest.mark.parametrize("settings", [{"temperature": -1.0}, {"top_k": -2}, {"top_p": NAN}], ids=format_test_id)
def test_an_invalid_tensor_setting_marks_the_row(settings):
    tensor_settings = {name: torch.tensor([value]) for name, value in settings.items()}
    assert fs.sample(torch.zeros(1, 5), on_invalid="mark", **tensor_settings) == -1


@pytest.mark.parametrize("row_count", [1, 2])
@pytest.mark.parametrize("settings", [{"temperature": torch.zeros(1)}, {"top_k": 1}, {"top_p": 0.0}], ids=str)
def test_a_call_with_one_possible_token_advances_the_generator(row_count, settings):
    generator = torch.Generator().manual_seed(0)
    initial_state = generator.get_state()
    assert (fs.sample(torch.arange(5.0).expand(row_count, -1), generator=generator, **settings) == 4).all()
    assert not torch.equal(generator.get_state(), initial_state)


@pytest.mark.parametrize("bits", [-1, -(2**63)])
def test_extreme_bits_select_no_banned_token(monkeypatch, bits):
    field = bits.to_bytes(16, "little", signed=True)
    monkeypatch.setattr(scalar_noise, "_hash_ids", lambda stream, ids, masks: [field * len(ids)] * len(masks))
    assert scalar_noise.select_token_in_row(0, [1.0, 0.0, 1e-26], 1.0) == 0


def test_ties_at_the_cutoff_are_found_throughout_a_long_row(monkeypatch):
    row = torch.zeros(99_001)
    row[7::15_000] = 1
    assert_inverse_cdf(monkeypatch, row, {"top_k": 5})


def test_seeded_draws_that_rounding_could_change_use_the_general_path():
    rng_state = RngState(seed=5, position=0, row_step=0)
    ratios = torch.from_numpy(reference.compute_noise(5, 0, [0, 1, 2])[0])
    stream = scalar_noise.derive_stream(5, 0)
    assert scalar_noise.select_token_by_noise(stream, [0, 1, 2], (ratios * torch.tensor([1, 1.01, 1])).tolist()) == 1
    for factors in ([1, 1.0001, 0.5], [1.0001, 0.5, 1]):
        assert scalar_noise.select_token_by_noise(stream, [0, 1, 2], (ratios * torch.tensor(factors)).tolist()) is None
    assert single_row.try_sample_single_row(Request(torch.zeros(4), top_p=0.5), rng_state)[0] is None
    assert single_row.try_sample_single_row(Request(torch.zeros(4), top_p=0.6), rng_state)[0] is not None


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.9, "min_p": 0.1}, {"min_p": 0.1, "seed": 1, "position": 0}],
    ids=format_test_id,
)
@pytest.mark.parametrize("vocab_size", [20, 1_000, 9_001])
def test_non_finite_rows(vocab_size, settings):
    for index in (0, vocab_size // 2, vocab_size - 1):
        row = torch.zeros(vocab_size)
        row[index] = INF
        assert fs.sample(row, **settings) == index
        row[index] = NAN
        assert fs.sample(row, on_invalid="mark", **settings) == -1
    with pytest.raises(ValueError, match="every logit is -inf"):
        fs.sample(row.fill_(-INF), **settings)


@pytest.mark.parametrize("settings", [{}, {"top_k": 50}], ids=format_test_id)
def test_sample_with_logprobs_draws_the_same_unseeded_tokens(settings):
    logits = make_lm_logits(1, 500)[None] / 4
    for seed in range(5):
        result = fs.sample_with_logprobs(logits, generator=torch.Generator().manual_seed(seed), **settings)
        assert torch.equal(result.tokens, fs.sample(logits, generator=torch.Generator().manual_seed(seed), **settings))
        torch.testing.assert_close(result.logprobs, fs.logprobs(logits, result.tokens))


@pytest.mark.slow
def test_a_long_row_is_pruned_before_top_k():
    logits = make_lm_logits(1, 50_257)
    assert profile_call(lambda: fs.sample(logits, top_k=50)).most_ranked_values < 4_000
