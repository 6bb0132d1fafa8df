"""`multinomial` against the distribution, shapes and errors of `torch.multinomial`."""

import itertools

import numpy as np
import pytest
import torch

import fastsample as fs

from ..support.checks import DTYPES, INF, NAN, assert_distribution

WEIGHTS = torch.tensor([4.0, 0.0, 3.0, 2.0, 1.0])


def make_sparse_weights(vocab_size):
    """WEIGHTS at ids that share a chunk, are alone in a chunk, and lie in the last, partial chunk."""
    ids = torch.tensor([0, 1, 2, 3, 4] if vocab_size == 5 else [3, 4, 5, 200, vocab_size - 1])
    return torch.zeros(vocab_size).index_put_((ids,), WEIGHTS), ids


@pytest.mark.parametrize("vocab_size", [5, 700])
@pytest.mark.parametrize("replacement", [False, True])
def test_pairs_have_torchs_distribution(device, launches_are_slow, vocab_size, replacement):
    weights, ids = make_sparse_weights(vocab_size)
    rows = weights.to(device).expand(60 if launches_are_slow else 10_000, -1)
    drawn = torch.searchsorted(ids, fs.multinomial(rows, 2, replacement).cpu())
    p = WEIGHTS / WEIGHTS.sum()
    expected = [
        p[a] * p[b] / (1 if replacement else 1 - p[a]) * (replacement or a != b)
        for a, b in itertools.product(range(5), repeat=2)
    ]
    assert_distribution(drawn[:, 0] * 5 + drawn[:, 1], torch.stack(expected))


@pytest.mark.parametrize("scale", [1.0, 5e37, 1e-43])
def test_single_draws_have_torchs_distribution(device, launches_are_slow, scale):
    weights = (make_sparse_weights(700)[0] * scale).to(device)
    tokens = fs.multinomial(weights.expand(60 if launches_are_slow else 10_000, -1), 1)
    assert_distribution(tokens, weights.double() / weights.double().sum())


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_zero_weight_is_never_drawn(device, launches_are_slow, dtype):
    weights = torch.zeros(100_000, dtype=dtype, device=device)
    weights[7], weights[8] = 1, -0.0
    assert (fs.multinomial(weights.expand(1 if launches_are_slow else 200, -1), 1) == 7).all()
    assert (fs.multinomial(weights, 2_000, True) == 7).all()


@pytest.mark.parametrize("shape", [(5,), (2, 5), (0, 5)])
@pytest.mark.parametrize("count", [1, 3])
def test_shapes_match_torch(shape, count):
    weights = torch.ones(shape, dtype=torch.float64, requires_grad=True)
    actual, expected = fs.multinomial(weights, count), torch.multinomial(weights, count)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("vocab_size", [4, 4_000])
def test_too_few_positive_weights_are_an_error(on_host, vocab_size):
    with pytest.raises(RuntimeError, match="positive weights"):
        fs.multinomial(torch.nn.functional.pad(torch.tensor([0, 0.7, 0.3, 0]), (0, vocab_size - 4)), 3)


@pytest.mark.parametrize("row", [[1, -1], [1, NAN], [1, INF], [0, 0]])
def test_invalid_weights_are_an_error(on_host, row):
    with pytest.raises(RuntimeError, match="invalid multinomial distribution"):
        fs.multinomial(torch.tensor([[1.0, 1.0], row]), 1)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("weight", [-1e-30, -INF, NAN, INF])
def test_an_invalid_weight_among_enough_valid_ones_is_an_error(weight, replacement):
    with pytest.raises(RuntimeError, match="invalid multinomial distribution"):
        fs.multinomial(torch.tensor([[1.0, 1, 1, 1], [1, 1, weight, 1]]), 2, replacement)


def test_negative_zero_is_a_valid_weight():
    assert fs.multinomial(torch.tensor([1.0, -0.0, 2.0]), 2).sort().values.tolist() == [0, 2]


def test_a_generator_repeats_the_draws(device):
    weights = torch.ones(3, 500, device=device)
    for count in (1, 4):
        first, second = (
            fs.multinomial(weights, count, generator=torch.Generator(device).manual_seed(1)) for _ in range(2)
        )
        assert torch.equal(first, second)
        assert not torch.equal(first, fs.multinomial(weights, count))


@pytest.mark.parametrize("replacement", [False, True])
def test_small_inputs_left_to_torch_have_the_same_distribution(replacement):
    weights = (WEIGHTS * 1e-7).half()  # subnormal
    indices = torch.cat([fs.multinomial(weights.expand(1_000, -1), 2, replacement)[:, 0] for _ in range(10)])
    assert_distribution(indices, weights.double() / weights.double().sum())


@pytest.mark.slow
def test_a_numpy_count_compiles():
    torch.compiler.reset()
    compiled = torch.compile(fs.multinomial, fullgraph=True, backend="aot_eager")
    assert compiled(torch.tensor([0.0, 1.0, 2.0]), np.int64(2)).sort().values.tolist() == [1, 2]


def test_there_is_no_limit_at_2_to_the_24():
    weights = torch.zeros(2**24 + 2)
    weights[-1] = 1
    assert fs.multinomial(weights, 1).item() == 2**24 + 1


def test_float64_weights_of_any_ratio_are_all_positive():
    assert fs.multinomial(torch.tensor([1e300, 1e-300], dtype=torch.float64), 2).tolist() == [0, 1]
