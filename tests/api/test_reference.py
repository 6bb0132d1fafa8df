"""The reference has the right distribution. Other tests compare the backends with it token for token."""

import numpy as np
import pytest

from ..support import reference
from ..support.checks import assert_distribution, format_test_id

DRAW_COUNT = 40_000
STEPS = np.arange(DRAW_COUNT)


def test_the_mixer_is_splitmix64():
    first_outputs_from_seed_0 = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert (
        reference.mix_bits(reference.to_uint64([reference.GAMMA * n for n in (1, 2, 3)])).tolist()
        == first_outputs_from_seed_0
    )


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 2.0}, {"top_k": 20}, {"top_p": 0.8, "min_p": 0.02}], ids=format_test_id
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_kept_probabilities(settings, varied):
    row = np.random.default_rng(0).normal(size=200) * 2
    seed, position = (STEPS, 7) if varied == "seed" else (7, STEPS)
    assert_distribution(reference.sample_row(row, seed, position, **settings), reference.compute_probs(row, **settings))


def test_noise_is_exponential_at_every_offset_and_independent_within_a_chunk():
    uniform = -np.expm1(-reference.compute_noise(3, STEPS, np.arange(64, 128)))
    assert_distribution((uniform * 16).astype(int) + 16 * np.arange(64), np.full(1024, 1 / 1024))
    assert_distribution(
        (uniform[:, 0::2] * 16).astype(int) * 16 + (uniform[:, 1::2] * 16).astype(int), np.full(256, 1 / 256)
    )


@pytest.mark.parametrize(
    ("seed_step", "position_step"),
    [(1, 0), (0, 1), (1, -1), (2**32, 0), (2**63, 0), (reference.ROW_STEP, 0)],
    ids=["next seed", "next position", "swapped", "high word", "top bit", "next row"],
)
def test_adjacent_streams_are_independent(seed_step, position_step):
    row, seeds = np.zeros(8), [2 * step for step in range(DRAW_COUNT)]
    first = reference.sample_row(row, seeds, 5)
    second = reference.sample_row(row, [seed + seed_step for seed in seeds], 5 + position_step)
    assert_distribution(first * 8 + second, np.full(64, 1 / 64))


def test_a_long_tail_is_drawn_with_its_total_probability():
    """One logit 0 and 2**17 at -16: a tail of probability 0.0145, whose minimum noise is that of its chunks."""
    last_ids = np.arange(1, 2049, dtype=np.uint64) * np.uint64(64) + np.uint64(63)
    is_tail = []
    for positions in np.split(STEPS, 20):
        bits = reference.multiply_rounds(reference.derive_stream(1, positions) + last_ids * np.uint64(reference.GAMMA))
        min_noise = -np.log1p((bits | np.uint64(2**63)).view(np.int64).max(1) / 2.0**63) / 64
        is_tail.append(min_noise * np.exp(16) < reference.compute_noise(1, positions, [0])[:, 0])
    tail = 2**17 * np.exp(-16)
    assert_distribution(np.concatenate(is_tail).astype(int), np.array([1, tail]) / (1 + tail))
