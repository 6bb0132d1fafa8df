"""The choice of backend on machines where Triton cannot run. The GPU and its failures are mocked."""

import sys
import types
import warnings

import pytest
import torch

import fastsample as fs
from fastsample._ops import backends
from fastsample._request import get_accumulation_dtype


@pytest.fixture
def select_cuda_backend(monkeypatch):
    """Chooses the backend of a CUDA tensor, on a working machine until the test breaks it."""
    triton = pytest.importorskip("triton")
    monkeypatch.setattr(backends, "BACKENDS", type(backends.BACKENDS)())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(type(triton.runtime.driver), "active", types.SimpleNamespace(get_current_target=lambda: None))
    monkeypatch.setenv("CC", sys.executable)  # any executable
    device = torch.device("cuda", 0)
    return lambda dtype: backends.select_backend(
        types.SimpleNamespace(is_cuda=True, device=device, dtype=dtype, shape=(9,))
    )


def remove_compilers(patch):
    patch.delenv("CC")
    patch.setenv("PATH", "")


FAILURES = {
    "Triton is not installed": lambda patch: patch.setattr(backends.importlib.util, "find_spec", lambda name: None),
    "sm_61": lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1)),
    "C compiler, but gcc or clang was not found": remove_compilers,
    "C compiler, but missing-cc was not found": lambda patch: patch.setenv("CC", "missing-cc"),
    "could not be initialized": lambda patch: patch.setattr(type(sys.modules["triton"].runtime.driver), "active", None),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_the_torch_backend_serves_with_one_warning(select_cuda_backend, monkeypatch, cause):
    FAILURES[cause](monkeypatch)
    with pytest.warns(UserWarning, match=cause) as caught:
        selected = [select_cuda_backend(dtype) for dtype in (torch.float32, torch.float32, torch.float16)]
    assert (len(caught), selected) == (1, [fs._torch] * 3)


def test_a_working_machine_gets_the_kernels(select_cuda_backend):
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert select_cuda_backend(torch.float32).__name__ == "fastsample._triton"
        assert select_cuda_backend(torch.float64) is fs._torch


@pytest.mark.parametrize(("has_fp64", "expected"), [(True, torch.float64), (False, torch.float32)])
def test_an_xpu_accumulates_in_a_dtype_that_it_has(monkeypatch, has_fp64, expected):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: types.SimpleNamespace(has_fp64=has_fp64))
    assert get_accumulation_dtype(types.SimpleNamespace(is_mps=False, is_xpu=True, device="xpu")) is expected
