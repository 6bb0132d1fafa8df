"""Each route of `multinomial`: short or long rows, with or without replacement."""

import pytest
import torch

import fastsample as fs

from ..support.checks import NAN, assert_distribution
from ..support.traffic import needs_interpreter

pytestmark = pytest.mark.slow

HAS_GPU = torch.cuda.is_available()
SHORT, LONG = 24, 4_201
CHUNK_KERNELS = "reduce_weights", "sample_chunks"
SHORT_SCORE_KERNELS = "write_scores", "select_short_topk", "check_scores"
LONG_SCORE_KERNELS = "write_scores", "reduce_chunks", "select_small_topk", "check_scores"


def make_weights(vocab_size):
    """Three large weights, of which one is the last; 15 that are 1e30 times smaller; and zeros of both signs."""
    weights = torch.zeros(vocab_size)
    weights[4:19], weights[19] = 1e-30, -0.0
    weights[[1, 2, -1]] = torch.tensor([6.0, 3.0, 1.0])
    return weights


@pytest.mark.parametrize(
    ("vocab_size", "count", "row_count", "kernels"),
    [
        (SHORT, 1, 160, ["sample_short_weights"]),
        (SHORT, 33, 16, ["sample_short_weights"]),
        (LONG, 1, 20, CHUNK_KERNELS),
        (LONG, 170, 2, CHUNK_KERNELS),
    ],
)
def test_samples_with_replacement_follow_the_weights(
    kernel_device, assert_kernels, vocab_size, count, row_count, kernels
):
    weights = make_weights(vocab_size).to(kernel_device)
    with assert_kernels(*kernels):
        tokens = fs.multinomial(weights.expand(row_count * (500 if HAS_GPU else 1), -1), count, True)
    assert_distribution(tokens, weights / 10)
    assert (weights[tokens] >= 1).all()


@pytest.mark.parametrize(
    ("vocab_size", "count", "row_count", "kernels"),
    [
        (SHORT, 4, 160, ["sample_short_weights"]),
        (SHORT, 18, 96, SHORT_SCORE_KERNELS),
        (LONG, 18, 3, LONG_SCORE_KERNELS),
    ],
)
def test_samples_without_replacement_follow_the_weights(
    kernel_device, assert_kernels, vocab_size, count, row_count, kernels
):
    weights = make_weights(vocab_size)
    rows = weights.to(kernel_device).expand(row_count * (500 if HAS_GPU else 1), -1)
    with assert_kernels(*kernels):
        tokens = fs.multinomial(rows, count).cpu()
    assert tokens.sort().values.diff().all()
    assert (weights[tokens[:, :3]] >= 1).all()
    assert (weights[tokens[:, 3:]] == 1e-30).all()
    assert_distribution(tokens[:, 0], weights / 10)
    assert_distribution(tokens[:, 3], (weights == 1e-30) / 15)


def test_a_thin_tail_is_sampled_at_its_rate(kernel_device, assert_kernels):
    """The tail's weights are below the precision of a float16 sum, and fill more than one block of chunks."""
    weights = torch.full((2**17 + 2**16,), 2.0**-18, dtype=torch.float16, device=kernel_device)
    weights[0] = 1
    with assert_kernels(*CHUNK_KERNELS):
        tokens = fs.multinomial(weights, 100_000 if HAS_GPU else 256, True)
    assert_distribution((tokens + 2**16 - 1) // 2**16, torch.tensor([4, 1, 1, 1]) / 7)


@needs_interpreter  # on a GPU these are assertions, which end the process
@pytest.mark.parametrize(
    ("vocab_size", "count", "replacement", "weight", "message"),
    [
        (SHORT, 16, False, 0.0, "positive weights"),
        (SHORT, 17, False, 0.0, "positive weights"),
        (LONG, 17, False, 0.0, "positive weights"),
        (SHORT, 17, False, -1.0, "invalid multinomial"),
        (LONG, 2, False, NAN, "invalid multinomial"),
        (LONG, 2, True, -1.0, "invalid multinomial"),
    ],
)
def test_invalid_weights_raise_on_each_route(launches, vocab_size, count, replacement, weight, message):
    weights = make_weights(vocab_size).repeat(2, 1)
    weights[1, 4 : 7 if weight == 0 else 5] = weight
    with pytest.raises(RuntimeError, match=message):
        fs.multinomial(weights, count, replacement)
