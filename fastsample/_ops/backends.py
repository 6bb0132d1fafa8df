"""Chooses the backend for a tensor. `primitives.py` lists the functions that each backend has."""

import importlib.util
import os
import shutil
import warnings
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._request import MAX_VOCAB_SIZE
from .internals import ENVIRONMENT

BACKEND_VARIABLE = os.environ.encodekey("FASTSAMPLE_BACKEND")
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MIN_COMPUTE_CAPABILITY = (7, 0)


class _BackendTable(dict[tuple[Any, Any, torch.dtype], ModuleType]):
    """Maps (the encoded FASTSAMPLE_BACKEND or None, a CUDA device or False, a dtype) to a backend, on demand."""

    def __init__(self) -> None:
        self.supported_devices: dict[torch.device, bool] = {}

    def __missing__(self, key: tuple[Any, Any, torch.dtype]) -> ModuleType:
        encoded_name, cuda_device, dtype = key
        name = os.environ.decodevalue(encoded_name) if encoded_name else None
        if name not in ("torch", "triton", None):
            raise ValueError(f'FASTSAMPLE_BACKEND must be "torch", "triton" or unset, got {name!r}')
        backend = _torch
        if dtype in _KERNEL_DTYPES and (
            name == "triton" if name else cuda_device and self._can_run_triton(cuda_device)
        ):
            backend = importlib.import_module(".._triton", __package__)
        self[key] = backend
        return backend

    def _can_run_triton(self, device: torch.device) -> bool:
        if device not in self.supported_devices:
            cause = _find_triton_failure(device)
            self.supported_devices[device] = cause is None
            if cause is not None:
                warnings.warn(f"{cause}, so fastsample uses its slower torch backend on {device}", stacklevel=2)
        return self.supported_devices[device]


BACKENDS = _BackendTable()


def select_backend(tensor: Tensor) -> ModuleType:
    backend = BACKENDS[ENVIRONMENT.get(BACKEND_VARIABLE), tensor.is_cuda and tensor.device, tensor.dtype]
    return backend if tensor.shape[-1] <= MAX_VOCAB_SIZE else _torch


def uses_kernels(tensor: Tensor) -> bool:
    return select_backend(tensor) is not _torch


def should_call_torch(tensor: Tensor, min_cuda_size: int, min_cpu_size: float) -> bool:
    """Whether a drop-in should call torch in place of its primitive, because the tensor has too few elements.

    On CUDA, torch's kernel then finishes before the host has launched a Triton kernel. A graph replay costs no host
    time, and a forced backend serves every size.
    """
    if ENVIRONMENT.get(BACKEND_VARIABLE):
        return False
    if tensor.is_cuda:
        return tensor.numel() < min_cuda_size and not torch.cuda.is_current_stream_capturing()
    return tensor.numel() < min_cpu_size


def _find_triton_failure(device: torch.device) -> str | None:
    """The reason why Triton cannot run kernels on the CUDA `device`, if there is one."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if torch.version.hip is None and (capability := torch.cuda.get_device_capability(device)) < _MIN_COMPUTE_CAPABILITY:
        return f"Triton needs compute capability 7.0 or higher, but the GPU is sm_{capability[0]}{capability[1]}"
    try:
        import triton

        # Triton's cache may hold the driver module, so loading the driver does not prove that there is a compiler.
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler, but {' or '.join(compilers)} was not found (install one, or set CC)"
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # a broken installation, or missing Python headers or CUDA driver library
        return f"Triton could not be initialized ({type(error).__name__}: {error})"
    return None
