"""`softmax` and `log_softmax`, with the arguments, results and errors of their torch namesakes."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, strided
from torch.compiler import is_dynamo_compiling

from .._arguments.settings import MAX_UNCLAMPED_TEMPERATURE, MIN_UNCLAMPED_TEMPERATURE, FloatSetting, check_setting
from .._arguments.tensors import LOGIT_DTYPES
from .._composite import compute_softmax_formula
from .._ops import primitives
from .._ops.assertions import assert_condition
from .._ops.backends import should_call_torch
from .._ops.internals import is_plain, is_wrapper
from .._torch.common.constants import get_constant
from .numpy_keywords import accept_numpy_keywords

# At temperature 1, torch serves CUDA tensors with fewer elements than these. Its kernel is slow only on long rows.
_MIN_CUDA_SIZE, _MIN_CUDA_SIZE_OF_LONG_ROWS, _MIN_LONG_ROW = 2**22, 2**18, 2**16
_MIN_CPU_SIZE = 2**14  # at other temperatures, smaller CPU tensors skip the primitive

_AUTOCAST_DEVICE_TYPES = ("cuda", "xpu", "mps", "mtia", "maia")  # where autocast runs softmax in float32


@accept_numpy_keywords
def softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, temperature: FloatSetting = 1.0
) -> Tensor:
    """Compute ``torch.softmax(input / temperature, dim, dtype)``, fused and without overflow.

    Args:
        input: A tensor of any shape.
        dim: The dimension to normalize. Default: -1.
        dtype: The result's dtype. Default: that of ``input``, or float32 under autocast on a GPU.
        temperature: A positive number, or one for each row: a tensor or list with the shape of ``input`` without
            ``dim``. A tensor may require a gradient. Default: 1.0.

    Returns:
        The probabilities, shaped like ``input``.

    Raises:
        ValueError: If ``temperature`` is not positive and finite, or has the wrong shape.
        TypeError, IndexError, RuntimeError: As ``torch.softmax`` does.

    Example:
        >>> fs.softmax(torch.tensor([0.75, 0.25]).log(), temperature=0.5)
        tensor([0.9000, 0.1000])
    """
    return _normalize_input(torch.softmax, input, dim, dtype, temperature)


@accept_numpy_keywords
def log_softmax(
    input: Tensor, dim: int = -1, dtype: torch.dtype | None = None, *, temperature: FloatSetting = 1.0
) -> Tensor:
    """Compute ``torch.log_softmax(input / temperature, dim, dtype)``, fused and without overflow.

    Args:
        input: A tensor of any shape.
        dim, dtype, temperature: As in :func:`softmax`. Defaults: -1, None and 1.0.

    Returns:
        The log-probabilities, shaped like ``input``.

    Raises:
        ValueError: If ``temperature`` is not positive and finite, or has the wrong shape.
        TypeError, IndexError, RuntimeError: As ``torch.log_softmax`` does.

    Example:
        >>> fs.log_softmax(torch.tensor([0.75, 0.25]).log(), temperature=0.5)
        tensor([-0.1054, -2.3026])
    """
    return _normalize_input(torch.log_softmax, input, dim, dtype, temperature)


def _normalize_input(
    torch_function: Callable[..., Tensor], input: Tensor, dim: int, dtype: torch.dtype | None, temperature: FloatSetting
) -> Tensor:
    # The compiler fuses the plain formula with its neighbors, and a subclass knows only torch's operations.
    uses_formula = is_dynamo_compiling()
    is_number = type(temperature) is float and not uses_formula
    if is_number and temperature == 1:  # there is nothing to fuse, and torch's call is one launch
        if type(input) is not Tensor or input.is_nested:
            return torch_function(input, dim, dtype)
        has_long_rows = input.ndim and input.shape[-1] >= _MIN_LONG_ROW
        if should_call_torch(input, _MIN_CUDA_SIZE_OF_LONG_ROWS if has_long_rows else _MIN_CUDA_SIZE, math.inf):
            return torch_function(input, dim, dtype)
    elif is_number and dtype is None and type(dim) is int and _is_small_cpu_input(input, temperature):
        shifted = input.sub(input.amax(dim, True))
        return torch_function(shifted.mul_(get_constant(1 / temperature, float32)), dim)  # type: ignore[operator]

    if dtype is not None and type(dtype) is not torch.dtype:
        dtype = torch_function(torch.zeros(()), 0, dtype).dtype  # torch also accepts Python's `float`
    is_tensor = type(input) is Tensor or isinstance(input, Tensor)
    if not is_tensor or (dtype or input.dtype) not in LOGIT_DTYPES or input.layout is not torch.strided:
        torch_function(input, dim, dtype)  # raises
    if dtype is None:
        dtype = input.dtype if input.is_cpu else _get_autocast_dtype(input)
    elif not (dtype is torch.float32 and input.dtype in (torch.float16, torch.bfloat16)):
        input = input.to(dtype)
    is_last_dim = (dim if type(dim) is int else operator.index(dim)) in (-1, input.ndim - 1)
    rows = input if is_last_dim else input.movedim(dim, -1)
    divisor: float | Tensor = temperature  # type: ignore[assignment]
    if not (is_number and MIN_UNCLAMPED_TEMPERATURE < divisor < MAX_UNCLAMPED_TEMPERATURE):
        divisor = _check_temperature(temperature, rows)

    log = torch_function is torch.log_softmax
    if is_last_dim and input.ndim and not uses_formula and (type(input) is Tensor or not is_wrapper(input)):
        return primitives.compute_softmax(input, divisor, dtype, log)
    if isinstance(divisor, Tensor) and divisor.ndim:
        divisor = divisor.reshape(rows.shape[:-1]).unsqueeze(dim)
    return compute_softmax_formula(input, dim, divisor, dtype, log)


def _is_small_cpu_input(input: Tensor, temperature: Any) -> bool:
    """Whether the torch backend's four operations would take less time than the layers above them."""
    return (
        type(input) is Tensor
        and input.is_cpu
        and input.dtype is float32
        and input.layout is strided
        and not (input.is_nested or input.requires_grad)
        and MIN_UNCLAMPED_TEMPERATURE < temperature < MAX_UNCLAMPED_TEMPERATURE
        and is_plain(input)
        and should_call_torch(input, 0, _MIN_CPU_SIZE)
        and input.numel() > 0
    )


def _get_autocast_dtype(input: Tensor) -> torch.dtype:
    device_type = "cuda" if input.is_cuda else input.device.type
    is_autocast = device_type in _AUTOCAST_DEVICE_TYPES and torch.is_autocast_enabled(device_type)
    return torch.float32 if is_autocast and input.dtype is not torch.float64 else input.dtype


def _check_temperature(temperature: FloatSetting, rows: Tensor) -> float | Tensor:
    divisor = check_setting("temperature", temperature, rows, rows.shape[:-1])
    if isinstance(divisor, Tensor):
        is_valid = ((divisor > 0) & (divisor < math.inf)).all()
        assert_condition(is_valid, "every temperature must be finite and above 0 in softmax")
        return divisor.clamp_min(torch.finfo(divisor.dtype).tiny)
    if divisor == 0:
        raise ValueError("temperature must be above 0 in softmax, got 0; fastsample.probs gives the greedy one-hot")
    return divisor
