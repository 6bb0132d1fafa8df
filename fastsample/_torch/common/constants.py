"""Numbers as 0-d CPU tensors. An operation on any device takes one about 2 µs faster than a Python number."""

import functools

import torch
from torch import Tensor


@functools.lru_cache(256)
def get_constant(value: float, dtype: torch.dtype = torch.int64) -> Tensor:
    """The result is shared, so it must not be modified."""
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")


def to_operand(value: float | Tensor, dtype: torch.dtype) -> Tensor:
    """A per-row setting, or a number derived from one, as an operand for tensors of `dtype`."""
    return value if isinstance(value, Tensor) else get_constant(value, dtype)
