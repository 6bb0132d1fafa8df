"""The two routes of softmax on long rows, which the batch size selects between."""

import pytest
import torch

import fastsample as fs

from ..support.backends import patch_launch_code
from ..support.checks import INF
from ..support.rows import make_flat_logits

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("softmax", torch.float32, (2, 33_001)),
        ("log_softmax", torch.bfloat16, (2, 33_000)),
        ("softmax", torch.bfloat16, (1, 263_000)),  # each part has several blocks
    ],
    ids=str,
)
def test_both_routes_give_the_same_bits(kernel_device, assert_kernels, monkeypatch, name, dtype, shape):
    logits = (make_flat_logits(*shape) * 3).to(kernel_device, dtype)
    logits[0, :3_000] = -INF  # whole parts

    def normalize_logits():
        return getattr(fs, name)(logits, dtype=torch.float32, temperature=0.7)

    with assert_kernels("reduce_parts", "normalize_blocks"):
        small_batch_result = normalize_logits()
    patch_launch_code(monkeypatch, "MIN_FUSED_ROW_COUNT", 1)
    with assert_kernels("normalize_long_rows"):
        assert torch.equal(normalize_logits(), small_batch_result)
    expected = getattr(torch, name)(logits.double() / 0.7, 1).float()
    torch.testing.assert_close(small_batch_result, expected, rtol=2e-5, atol=0)
