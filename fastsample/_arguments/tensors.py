"""Validates the type, dtype, shape and device of tensor arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, strided

from .._ops.internals import is_dtensor, is_plain, is_tracing, is_wrapper
from .._request import MAX_VOCAB_SIZE

LOGIT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ID_DTYPES = (torch.int64, torch.int32)


def check_logits(logits: Tensor, name: str = "logits") -> int:
    """Validate logits `[..., V]`, and return V."""
    if type(logits) is not Tensor or logits.layout is not strided or logits.is_nested:
        check_memory(name, logits, wrapper_allowed=True)
    if logits.dtype not in LOGIT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {logits.dtype}")
    shape = logits.shape
    if not shape or not 1 <= shape[-1] <= MAX_VOCAB_SIZE:
        raise ValueError(f"{name} must have shape [..., V] with V from 1 to 2**26, got {list(shape)}")
    return shape[-1]


def check_values(name: str, value: Any, logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Validate an integer or floating-point tensor, as `dtype` is, and return it in `dtype` on the logits' device."""
    if type(value) is not Tensor or value.layout is not strided or value.is_nested:
        check_memory(name, value)
    actual = value.dtype
    if actual is dtype and value.device == logits.device:
        return value
    if actual.is_floating_point != dtype.is_floating_point or actual is torch.bool or actual.is_complex:
        raise TypeError(f"{name} must hold {'floats' if dtype.is_floating_point else 'integers'}, got {actual}")
    return move_to_device(name, value, dtype, logits)


def check_table(name: str, value: Any, logits: Tensor, dtype: torch.dtype) -> Tensor:
    """`check_values` for a list of entries in each row. Returns the tensor broadcast to `[*leading, n]`."""
    table, leading = check_values(name, value, logits, dtype), logits.shape[:-1]
    if dtype is torch.int64 and value.dtype not in ID_DTYPES:
        raise make_id_dtype_error(name, value.dtype)
    if table.ndim and table.shape[:-1] == leading:
        return table
    if table.ndim == 0 or not can_broadcast(table.shape[:-1], leading):
        raise ValueError(
            f"{name} must have the logits' leading shape {list(leading)} (1s allowed) and then one more dimension, "
            f"got {list(table.shape)}"
        )
    return table.expand(*leading, -1)


def make_id_dtype_error(name: str, dtype: torch.dtype) -> TypeError:
    """Narrow integers usually hold a 0/1 mask, which would be misread as a list of the ids 0 and 1."""
    return TypeError(f"{name} must hold int32 or int64 token ids, got {dtype}")


def check_memory(name: str, value: Any, wrapper_allowed: bool = False) -> None:
    """Reject anything but a tensor whose memory a kernel can address."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    if type(value) is Tensor:
        return
    if is_dtensor(value):
        raise TypeError(f"{name} must not be a DTensor: pass its full_tensor(), or use fastsample.distributed")
    if not wrapper_allowed and not is_tracing() and is_wrapper(value):
        raise TypeError(f"{name} must be a tensor that holds its own memory, got {type(value).__name__}")


def can_broadcast(shape: Sequence[int], leading: Sequence[int]) -> bool:
    """Whether `shape` broadcasts to `leading` without new dimensions, which could silently match the wrong one."""
    if len(shape) != len(leading):
        return False
    return all(size == full_size or size == 1 for size, full_size in zip(shape, leading, strict=True))


def move_to_device(name: str, value: Tensor, dtype: torch.dtype, like: Tensor) -> Tensor:
    """`value` in `dtype` on the device of `like`, without a host sync."""
    if value.device == like.device:
        return value if value.dtype is dtype else value.to(dtype)
    if not value.is_cpu:
        raise ValueError(f"{name} must be on the CPU or on the device {like.device}, got {value.device}")
    if like.is_cuda and is_plain(like) and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"{name} must be on the GPU while a CUDA graph is captured: a replay cannot upload it")
    return upload_tensor(value, like.device, dtype)


def upload_tensor(value: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a CPU tensor to `device`. On CUDA the host does not wait, and the caller may modify `value` at once."""
    dtype = dtype or value.dtype
    if device.type != "cuda":
        return value.to(dtype).to(device)  # the cast comes first, since the device may not support float64
    if not is_plain(value):
        return value.to(dtype, copy=True).to(device, non_blocking=True)
    # A copy from pageable memory can wait for the stream. torch reuses the pinned buffer once the copy has completed.
    staging = torch.empty(value.shape, dtype=dtype, device="cpu", pin_memory=True)
    return staging.copy_(value).to(device, non_blocking=True)
