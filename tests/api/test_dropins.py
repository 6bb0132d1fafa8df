"""`softmax`, `log_softmax` and `topk` against their torch namesakes."""

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastsample as fs

from ..support.checks import DTYPES, INF, NAN
from ..support.logprobs import compute_gradient
from ..support.rows import make_flat_logits, make_lm_logits

SOFTMAX_NAMES = pytest.mark.parametrize("name", ["softmax", "log_softmax"])


@SOFTMAX_NAMES
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "temperature"), [((5,), 1.5), ((2, 2, 2_049), 0.7), ((1, 8_192), 0.05)])
def test_softmax_matches_float64(device, name, dtype, shape, temperature):
    logits = (torch.randn(shape) * 3 - 100).to(device, dtype)
    expected = getattr(torch, name)(logits.double() / temperature, -1)
    torch.testing.assert_close(getattr(fs, name)(logits, temperature=temperature), expected.to(dtype))
    float32_result = getattr(fs, name)(logits, dtype=torch.float32, temperature=temperature)
    torch.testing.assert_close(
        float32_result, expected.float(), rtol=3e-5, atol=1e-6 if name == "log_softmax" else 1e-30
    )


@SOFTMAX_NAMES
@pytest.mark.parametrize("offset", [-100, torch.finfo(torch.float32).min])
def test_softmax_of_a_large_batch_on_the_cpu(name, offset):
    logits = make_flat_logits(3, 50_257) * 3 + offset
    before, expected = logits.clone(), getattr(torch, name)((logits.double() - offset) / 0.05, -1)
    torch.testing.assert_close(getattr(fs, name)(logits, temperature=0.05), expected.float(), rtol=3e-5, atol=1e-6)
    assert torch.equal(logits, before)


@SOFTMAX_NAMES
def test_softmax_treats_nan_and_infinities_as_torch_does(device, name):
    logits = torch.tensor([[NAN, 0, 1], [INF, 0, 1], [-INF, -INF, -INF], [-INF, 0, 1]], device=device)
    expected = getattr(torch, name)(logits / 0.5, -1)
    torch.testing.assert_close(getattr(fs, name)(logits, temperature=0.5), expected, equal_nan=True)


def test_softmax_takes_tiny_and_per_row_temperatures(device):
    logits = torch.tensor([[10, 9], [10, 9]], dtype=torch.float16, device=device)
    assert fs.softmax(logits, temperature=1e-40).tolist() == [[1, 0]] * 2
    assert fs.softmax(logits, temperature=[1e-4, 1e9]).tolist() == [[1, 0], [0.5, 0.5]]


@SOFTMAX_NAMES
@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize(
    ("logits", "arguments"),
    [
        (make_flat_logits(6, 5).view(2, 3, 5), (0,)),
        (make_flat_logits(6, 5).view(2, 3, 5), (-2,)),
        (make_flat_logits(6, 5).t(), (1, torch.float64)),
        (make_flat_logits(6, 5).double(), (-1,)),
        (make_flat_logits(6, 5), (np.int64(1), float)),
        (torch.arange(5), (0, torch.float32)),
        (torch.tensor(2.0), (0,)),
        (torch.zeros(0, 5), (1,)),
        (torch.zeros(5, 0), (1,)),
    ],
)
def test_softmax_takes_what_torch_takes(name, logits, arguments, temperature):
    expected = getattr(torch, name)(logits / temperature, *arguments)
    torch.testing.assert_close(getattr(fs, name)(logits, *arguments, temperature=temperature), expected)


@SOFTMAX_NAMES
def test_softmax_has_gradients(name):
    inputs = (
        make_flat_logits(2, 7).double().requires_grad_(),
        torch.tensor([0.5, 2.0], dtype=torch.float64, requires_grad=True),
    )
    assert torch.autograd.gradcheck(lambda x, t: getattr(fs, name)(x, temperature=t), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: getattr(fs, name)(x, temperature=0.3), inputs[0])


@SOFTMAX_NAMES
@pytest.mark.parametrize("dtype", [None, torch.float32])
@pytest.mark.parametrize("temperature", [1.0, 0.5, [0.5, 2.0]])
def test_softmax_with_a_gradient_runs_the_primitive(device, name, dtype, temperature):
    """The `device` fixture fails if no kernel ran."""
    logits = make_flat_logits(2, 70).to(device, torch.bfloat16).requires_grad_()
    result = getattr(fs, name)(logits, dtype=dtype, temperature=temperature)
    expected = getattr(torch, name)(logits.double() / torch.tensor(temperature, device=device).view(-1, 1), -1)
    tolerance = {"rtol": 2**-7, "atol": 2**-7 if dtype is None else 1e-6}  # the backward pass reads the rounded result
    torch.testing.assert_close(compute_gradient([result], logits), compute_gradient([expected], logits), **tolerance)


@SOFTMAX_NAMES
@pytest.mark.parametrize("device_type", ["cpu", "cuda", "mps", "xpu"])
def test_softmax_has_torchs_dtype_under_autocast(name, device_type):
    torch.set_autocast_enabled(device_type, True)  # `torch.autocast` disables itself if the device is absent
    try:
        with FakeTensorMode():
            logits = torch.empty(2, 5, dtype=torch.bfloat16, device=device_type)
            assert getattr(fs, name)(logits, temperature=0.5).dtype == getattr(torch, name)(logits, -1).dtype
    finally:
        torch.set_autocast_enabled(device_type, False)


@pytest.mark.parametrize("temperature", [0, -1.0, [1.0, 0.0]])
def test_softmax_rejects_a_temperature_that_is_not_positive(temperature):
    with pytest.raises(ValueError, match="temperature"):
        fs.softmax(torch.zeros(2, 3), temperature=temperature)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ks", [(1, 50), (200, 256), (1_000, 33_000)])
@pytest.mark.slow
def test_topk_of_long_rows(device, dtype, ks):
    values = torch.cat([make_lm_logits(1, 33_000), make_flat_logits(1, 33_000).round()]).to(device, dtype)
    for k in ks:
        actual = fs.topk(values, k)
        assert torch.equal(actual.values, torch.topk(values, k).values)
        assert torch.equal(actual.indices, values.sort(stable=True, descending=True).indices[:, :k])


def test_topk_orders_special_values_as_torch_does(device):
    values = torch.tensor([0.0, -INF, NAN, -0.0, INF, -NAN, -INF], device=device)
    actual = fs.topk(values, 7)
    assert actual.indices.tolist() == [2, 5, 4, 0, 3, 1, 6]
    assert actual.values[3:5].signbit().tolist() == [False, True]
    assert fs.topk(values, 6, largest=False).indices.tolist() == [1, 6, 0, 3, 4, 2]


@pytest.mark.parametrize(
    ("values", "arguments"),
    [
        (make_flat_logits(6, 5).view(2, 3, 5), (2, 1)),
        (make_flat_logits(6, 5).view(2, 3, 5), (2, 0, False)),
        (make_flat_logits(6, 5).double().t(), (np.int64(3),)),
        (torch.randperm(300).view(3, 100), (4,)),
        (torch.arange(9, dtype=torch.uint8), (2, 0, False)),
        (make_flat_logits(2, 5), (0,)),
        (torch.zeros(0, 5), (2,)),
        (torch.tensor(3.0), (1,)),
    ],
)
def test_topk_takes_what_torch_takes(values, arguments):
    actual, expected = fs.topk(values, *arguments), torch.topk(values, *arguments)
    assert type(actual) is type(expected)
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=0, atol=0)


@pytest.mark.parametrize("largest", [False, True])
def test_unsorted_topk_selects_the_same_indices(device, largest):
    values = make_flat_logits(2, 5_000).round().to(device)
    actual, expected = (fs.topk(values, 300, largest=largest, sorted=flag) for flag in (False, True))
    assert torch.equal(actual.indices.sort().values, expected.indices.sort().values)
    assert torch.equal(actual.values, values.gather(1, actual.indices))


@pytest.mark.parametrize("input_name", ["input", "x", "a", "x1"])
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("softmax", {"axis": 0}),
        ("log_softmax", {"axis": 0}),
        ("topk", {"k": 1, "axis": 0}),
        ("topk", {"k": torch.tensor(1), "dim": np.int64(0), "sorted": False}),
        ("multinomial", {"num_samples": np.int64(1)}),
    ],
)
def test_keywords_have_torchs_spellings(name, keywords, input_name):
    keywords = keywords | {input_name: torch.eye(3)[[2, 0, 1]]}
    torch.testing.assert_close(getattr(fs, name)(**keywords), getattr(torch, name)(**keywords))


def test_a_keyword_and_its_alias_conflict():
    for topk in (fs.topk, torch.topk):
        with pytest.raises(TypeError):
            topk(torch.eye(3), 1, dim=-1, axis=0)


@pytest.mark.needs_gpu
def test_small_inputs_use_the_kernels_under_graph_capture():
    logits = make_flat_logits(2, 3_000).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = fs.softmax(logits), *fs.topk(logits, 1)
    logits.neg_()
    graph.replay()
    torch.testing.assert_close(results, (logits.softmax(1), *logits.topk(1)))


def test_topk_breaks_integer_ties_by_index():
    assert fs.topk(torch.tensor([[1, 0], [1, 0], [1, 2]] * 40), 3, dim=0).indices.t().tolist() == [[0, 1, 2], [2, 5, 8]]


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def test_small_inputs_left_to_torch_give_the_same_results(device_type):
    values = torch.zeros(4, 50_000, device=device_type)
    values[0, [9, 40_000]], values[1, [7, 30_000]], values[1, 2], values[2, 0] = 1, NAN, INF, -0.0
    values[3] = -INF
    assert fs.topk(values, 1).indices.tolist() == [[9], [7], [0], [0]]
    assert fs.topk(values, 1, largest=False).indices.tolist() == [[0]] * 4
    torch.testing.assert_close(fs.softmax(values), values.softmax(1), equal_nan=True)


def test_topk_has_gradients(device):
    values = make_flat_logits(2, 70).to(device).requires_grad_()
    (actual,), (expected,) = (
        torch.autograd.grad(topk(values, 3).values.square().sum(), values) for topk in (fs.topk, torch.topk)
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("softmax", (torch.arange(3), 0)),
        ("softmax", (torch.zeros(3), 1)),
        ("softmax", (torch.zeros(3), -1.0)),
        ("softmax", (torch.zeros(3), 0, "float32")),
        ("softmax", (torch.zeros(3).to_sparse(), 0)),
        ("log_softmax", ([0.0], 0)),
        ("topk", (torch.zeros(3).to_sparse(), 1)),
        ("topk", (torch.zeros(3), 4)),
        ("topk", (torch.zeros(3), -1)),
        ("topk", (torch.zeros(3), 1, 2)),
        ("topk", (torch.zeros(3), 1.0)),
        ("topk", (torch.zeros(3, dtype=torch.complex64), 1)),
        ("multinomial", (torch.ones(3), 0)),
        ("multinomial", (torch.ones(3), 4)),
        ("multinomial", (torch.ones(3), 1.0)),
        ("multinomial", (torch.ones(2, 2, 2), 1)),
        ("multinomial", (torch.ones(3, dtype=torch.int64), 1)),
        ("multinomial", (torch.ones(2, 0), 1)),
    ],
)
def test_errors_have_torchs_types(name, arguments):
    with pytest.raises((TypeError, IndexError, RuntimeError)) as expected:
        getattr(torch, name)(*arguments)
    for extra in ({}, {"temperature": 0.5}) if "softmax" in name else ({},):
        with pytest.raises(expected.type):
            getattr(fs, name)(*arguments, **extra)
