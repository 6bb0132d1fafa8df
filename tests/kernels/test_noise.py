"""Both backends convert random bits to noise as float64 does, down to the smallest values, which select rare tokens."""

import numpy as np
import pytest
import torch

import fastsample as fs
from fastsample._torch.common import noise as torch_noise

from ..support import reference

EXTREMES = [0, -1, 2**63 - 1, -(2**63), 1]
BITS = torch.tensor([*EXTREMES, *(-int(1.37**power) for power in range(16, 139))])


def assert_exponential(values):
    values = reference.to_float64(values)
    expected = -np.log1p((BITS | -(2**63)).double().numpy() / 2.0**63 * (1 - 2.0**-24))
    assert (values > 0).all()
    np.testing.assert_allclose(values, expected, rtol=4e-6)


def test_the_torch_backend_converts_bits_to_noise():
    assert_exponential(-torch_noise.to_log_uniform(BITS))


def test_the_kernels_convert_bits_to_noise(kernel_device):
    from fastsample._triton.runtime.launch import Variant, bind_kernel

    from ..support.noise_probe import convert_bits_kernel

    noise = torch.empty(len(BITS), device=kernel_device)
    variant = Variant(convert_bits_kernel, (len(BITS),), 1, None, noise.device, None)
    arguments = BITS.to(kernel_device), noise
    bind_kernel(variant, (1, 1, 1), arguments).launch(*arguments)
    assert_exponential(noise)


@pytest.mark.parametrize("bits", EXTREMES)
def test_extreme_bits_never_select_a_banned_token(bits, monkeypatch):
    monkeypatch.setattr(
        torch_noise, "hash_counters", lambda streams, counters: torch.full_like(streams + counters, bits)
    )
    logits = torch.tensor([0, -torch.inf, -60]).expand(2, -1)  # a single row does not call `hash_counters`
    assert fs.sample(logits, seed=0, position=0).tolist() == [0, 0]
