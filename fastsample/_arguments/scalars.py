"""Validates arguments that are a single number: a Python or NumPy scalar, or a symbolic one in a trace."""

import math
import numbers
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from .._ops.internals import is_constant
from .._rules import RULES


def check_count(name: str, value: Any, low: int, high: float = math.inf) -> int:
    """Validate an integer from `low` to `high` that is the same for all rows."""
    if type(value) is not int:
        if type(value) is SymInt or _is_traced_numpy_integer(value):
            return _check_symbolic_count(name, value, low, high)
        if not is_number(value, int):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = int(value)
    if not low <= value <= high:
        requirement = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be {requirement}, got {value}")
    return value


def check_number(name: str, value: Any) -> Any:
    """Validate a number against `RULES[name]`, and return it as the rule's Python type."""
    kind, low, high, requirement, _ = RULES[name]
    if type(value) is not kind:
        if not is_number(value, kind):
            raise TypeError(f"{name} must be {'a number' if kind is float else 'an integer'}, got {value!r}")
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be {requirement}, got {value}")
    return value if type(value) is kind else float(value)


def is_number(value: Any, kind: type) -> bool:
    """Whether `value` is a scalar that converts to `kind`, int or float. A bool does not."""
    if type(value) is SymInt or type(value) is SymFloat:
        return kind is float or type(value) is SymInt
    return not isinstance(value, (Tensor, bool)) and isinstance(
        value, numbers.Integral if kind is int else numbers.Real
    )


def is_symbolic(number: Any) -> bool:
    """Whether the graph that is being traced takes `number` as an input."""
    return type(number) in (SymInt, SymFloat) or (is_dynamo_compiling() and not is_constant(number))


def _is_traced_numpy_integer(value: Any) -> bool:
    """torch.compile presents a NumPy scalar as a 0-d array."""
    if not is_dynamo_compiling() or type(value).__module__ != "numpy":
        return False
    tensor = torch.as_tensor(value)
    return tensor.ndim == 0 and not (
        tensor.dtype.is_floating_point or tensor.dtype.is_complex or tensor.dtype is torch.bool
    )


def _check_symbolic_count(name: str, value: Any, low: int, high: float) -> int:
    """The value may be unknown while tracing, so the bounds become assertions in the graph."""
    count: Any = value if type(value) is SymInt else int(value)
    torch._check(count >= low, lambda: f"{name} is below its minimum")
    if type(high) is not float:
        torch._check(count <= high, lambda: f"{name} is above its maximum")
    return count
