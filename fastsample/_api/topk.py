"""`topk`, with the arguments, results and errors of `torch.topk`."""

import torch
from torch import SymInt, Tensor

from .._ops import primitives
from .._ops.backends import should_call_torch
from .._ops.internals import is_dtensor, is_plain, is_tracing, is_wrapper
from .numpy_keywords import accept_numpy_keywords

# For k = 1, `torch.max` serves CUDA tensors with fewer elements than this. For other k, `torch.topk` is no substitute,
# since it may return any of several equal values.
MIN_MAX_KERNEL_SIZE = 2**22
_MIN_CPU_SIZE = 2**14  # the same on other devices
_UNORDERED_DTYPES = (torch.bool, torch.complex32, torch.complex64, torch.complex128)


@accept_numpy_keywords
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> torch.return_types.topk:
    """Select the ``k`` largest values along a dimension, as ``torch.topk`` does, with ties going to the lower index.

    Args:
        input: A tensor of any shape and real dtype. NaN is larger than every number.
        k: The number of values, from 0 to ``input.shape[dim]``.
        dim: The dimension to select along. Default: -1.
        largest: If false, selects the smallest values. Default: True.
        sorted: If false, returns the same values in an unspecified but deterministic order, which can be faster.
            Default: True.

    Returns:
        A named tuple ``(values, indices)``, each shaped like ``input`` but with size ``k`` in ``dim``.

    Raises:
        TypeError, IndexError, RuntimeError: As ``torch.topk`` does.

    Example:
        >>> values, indices = fs.topk(torch.tensor([3.0, 1.0, 4.0, 3.0]), 2)
        >>> values, indices
        (tensor([4., 3.]), tensor([2, 0]))
    """
    if not (
        (type(input) is Tensor or isinstance(input, Tensor))
        and input.layout is torch.strided
        and (type(k) is int or type(k) is SymInt)
        and type(dim) is int
        and type(largest) is type(sorted) is bool
        and input.dtype not in _UNORDERED_DTYPES
        and -(ndim := input.ndim) <= dim < ndim
        and 0 < k <= input.shape[dim]
    ):
        result = torch.topk(input, k, dim, largest, sorted)  # for its errors, and its empty and 0-d results
        if not (isinstance(input, Tensor) and input.ndim and result.indices.numel()):
            return result
        return topk(input, int(k), int(dim), bool(largest), bool(sorted))  # they were NumPy scalars or tensors
    if type(input) is not Tensor and _has_only_torch_operations(input):
        values, indices = (part.narrow(dim, 0, k) for part in input.sort(stable=True, dim=dim, descending=largest))
        return torch.return_types.topk((values.contiguous(), indices.contiguous()))
    if k == 1 and largest and is_plain(input) and should_call_torch(input, MIN_MAX_KERNEL_SIZE, _MIN_CPU_SIZE):
        return torch.return_types.topk(input.max(dim, True))  # the first of equal maxima
    if dim == -1 or dim == ndim - 1:
        return torch.return_types.topk(primitives.select_topk(input, k, largest, sorted))
    values, indices = primitives.select_topk(input.transpose(dim, -1), k, largest, sorted)
    return torch.return_types.topk((values.transpose(dim, -1).contiguous(), indices.transpose(dim, -1).contiguous()))


def _has_only_torch_operations(input: Tensor) -> bool:
    """Whether the input is of a subclass, such as DTensor, that has no rule for fastsample's operators."""
    return is_dtensor(input) or (not is_tracing() and is_wrapper(input))
