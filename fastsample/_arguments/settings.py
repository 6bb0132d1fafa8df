"""The types of the settings, and the validation of one that is either a number or one value for each row."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import SymFloat, SymInt, Tensor, float32, float64, int64, strided
from torch.compiler import is_dynamo_compiling, is_exporting

from .._request import get_accumulation_dtype, get_working_dtype, to_signed_int64
from .._rules import RULES
from .scalars import check_number, is_number, is_symbolic
from .tensors import can_broadcast, check_memory, move_to_device

type FloatSetting = float | Tensor | Sequence[Any]
type IntSetting = int | Tensor | Sequence[Any]
type Bias = Tensor | tuple[Tensor, Tensor]
type OnInvalid = Literal["raise", "mark"]

# Validates a named tensor's shape against the logits' leading shape, and reshapes it for a backend.
type Layout = Callable[[str, Tensor, Sequence[int]], Tensor]

# Temperatures strictly between these are normal numbers in every working dtype.
MIN_UNCLAMPED_TEMPERATURE, MAX_UNCLAMPED_TEMPERATURE = 1e-30, 1e30


class Penalties(NamedTuple):
    """Penalties on the tokens that each row has seen, for the ``penalties`` argument of :func:`sample`.

    Args:
        generated (Tensor): The int32 or int64 ids of the output so far, ``[..., n]``, padded with -1.
        prompt (Tensor, optional): The prompt's ids, ``[..., m]``, padded with -1. Only ``repetition`` applies to them.
            Default: None.
        repetition (float or Tensor): Divides a positive logit and multiplies a negative one, once for each distinct
            token of ``generated`` and ``prompt``. A positive number, or one for each row. Default: 1.0.
        presence (float or Tensor): Then subtracted from the logit of each generated token. A number, or one for each
            row. Default: 0.0.
        frequency (float or Tensor): As ``presence``, but multiplied by the token's count in ``generated``.
            Default: 0.0.

    Example:
        >>> penalties = fs.Penalties(torch.tensor([0, 0]), prompt=torch.tensor([1]), repetition=2.0, frequency=0.25)
        >>> fs.filter_logits(torch.tensor([2.0, -2.0, 1.0]), penalties=penalties)
        tensor([ 0.5000, -4.0000,  1.0000])
    """

    generated: Tensor
    prompt: Tensor | None = None
    repetition: FloatSetting = 1.0
    presence: FloatSetting = 0.0
    frequency: FloatSetting = 0.0


class TokenBans(NamedTuple):
    """A sparse bias derived from a token history. Ids past the vocabulary, such as image placeholders, are ignored."""

    ids: Tensor
    values: Tensor


def check_broadcastable(name: str, value: Tensor, leading: Sequence[int]) -> Tensor:
    """The layout that keeps the tensor's shape."""
    if value.ndim and not can_broadcast(value.shape, leading):
        raise ValueError(
            f"{name} must have the logits' leading shape {list(leading)} (1s allowed), got {list(value.shape)}"
        )
    return value


def flatten_per_row(name: str, value: Tensor, leading: Sequence[int]) -> Tensor:
    """The default layout: 0-d or `[rows]`."""
    if check_broadcastable(name, value, leading).ndim == 0 or (value.ndim == 1 and value.shape == leading):
        return value
    return value.expand(leading).reshape(-1)


def check_setting(
    name: str, value: Any, logits: Tensor, leading: Sequence[int], layout: Layout = flatten_per_row
) -> Any:
    """Return a Python number, None if the setting is off, or a tensor on the logits' device.

    The backend validates the values of a tensor. A symbolic number becomes a 0-d tensor, so one graph serves any value.
    """
    kind, low, high, _, off = RULES[name]
    if (
        type(value) is Tensor
        and value.dtype is (int64 if kind is int else float64 if logits.dtype is float64 else float32)
        and value.layout is strided
        and value.ndim == 1
        and value.shape == leading
        and value.device == logits.device
    ):
        return value
    if type(value) is not kind or is_dynamo_compiling() or not low <= value <= high:
        if value is None and off is not None:
            return None
        if not is_number(value, kind):
            return layout(name, _to_setting_tensor(name, value, logits), leading)
        if is_symbolic(value):
            if is_dynamo_compiling() and not is_exporting():
                check_number(name, value)
            return _to_setting_tensor(name, _wrap_symbolic(name, value, logits), logits)
        value = check_number(name, value)

    if value == off or (name == "top_k" and not 0 < value < logits.shape[-1]):
        return None
    if name == "temperature" and not MIN_UNCLAMPED_TEMPERATURE < value < MAX_UNCLAMPED_TEMPERATURE:
        return _clamp_temperature(value, get_working_dtype(logits)) if value else 0.0
    return value - 2**64 if name == "seed" and value >= 2**63 else value


def _wrap_symbolic(name: str, number: Any, logits: Tensor) -> Tensor:
    """A 0-d tensor on the logits' device."""
    if type(number) in (int, SymInt):
        # A range check adds a guard, which would restrict the dynamic dimensions of an exported program.
        number = number if is_exporting() else _to_int64(name, number)
        return torch.full((), number, dtype=int64, device=logits.device)
    # The compiler specializes on a float unless it is an operand of tensor arithmetic.
    return torch.ones((), dtype=get_accumulation_dtype(logits), device=logits.device) * number


def _clamp_temperature(temperature: Any, dtype: torch.dtype) -> Any:
    """Clamp a nonzero, finite temperature to the normal range of `dtype`, so that a cast gives neither 0 nor inf."""
    limits = torch.finfo(dtype)
    if not isinstance(temperature, Tensor):
        return min(max(temperature, limits.tiny), limits.max)
    clamped = temperature.abs().clamp(limits.tiny, limits.max) * temperature.sign()
    return torch.where(temperature.isfinite(), clamped, temperature)


def _to_setting_tensor(name: str, value: Any, logits: Tensor) -> Tensor:
    """A tensor, array or nested list as an int64 or working-dtype tensor on the logits' device."""
    kind = RULES[name].kind
    if not isinstance(value, Tensor):
        value = _convert_sequence(name, value, logits)
    check_memory(name, value)
    if value.dtype is torch.bool or value.dtype.is_complex:
        raise TypeError(f"{name} must hold real numbers, got {value.dtype}")
    if kind is int and value.dtype.is_floating_point and value.numel():
        raise TypeError(f"{name} must hold integers, got {value.dtype}")
    dtype = int64 if kind is int else get_working_dtype(logits)
    if name == "temperature" and value.dtype is float64 and dtype is not float64:
        value = _clamp_temperature(value, dtype)
    return move_to_device(name, value, dtype, logits)


def _convert_sequence(name: str, value: Any, logits: Tensor) -> Tensor:
    kind = RULES[name].kind
    try:
        if hasattr(value, "dtype"):  # a NumPy array, which may be reversed or read-only
            return torch.as_tensor(value.copy(), device="cpu")
        if isinstance(value, Sequence):
            entries = _convert_entries(name, value, logits)
            if isinstance(entries, Tensor):
                return entries
            return torch.tensor(entries, dtype=float64 if kind is float else None, device="cpu")
    except OverflowError as error:
        raise ValueError(f"{name} must be {RULES[name].requirement}, got {error}") from None
    except (AttributeError, TypeError, ValueError, RuntimeError):
        pass
    expected = "a number" if kind is float else "an integer"
    remedy = ". Pass a torch.Generator as generator" if isinstance(value, torch.Generator) else ""
    raise TypeError(f"{name} must be {expected}, or a tensor or list with one for each row, got {value!r}{remedy}")


def _convert_entries(name: str, value: Any, logits: Tensor) -> Any:
    """Nested lists of numbers that `torch.tensor` accepts, or a tensor if any entry is a tensor or symbolic."""
    if type(value) in (float, int, SymFloat, SymInt):
        if is_symbolic(value):
            return _wrap_symbolic(name, value, logits)
        return value if type(value) is float else _to_int64(name, value)
    if isinstance(value, Tensor) and value.dtype is not torch.bool:
        return value
    if hasattr(value, "tolist"):
        return _convert_entries(name, value.tolist(), logits)
    if isinstance(value, (str, bytes)) or not isinstance(value, Sequence):
        raise TypeError
    if not is_dynamo_compiling() and {*map(type, value)} == {float}:
        return value
    entries = [_convert_entries(name, entry, logits) for entry in value]
    if not any(isinstance(entry, Tensor) for entry in entries):
        return entries
    parts = [entry if isinstance(entry, Tensor) else _convert_sequence(name, [entry], logits)[0] for entry in entries]
    return torch.stack([_to_setting_tensor(name, part, logits) for part in parts])


def _to_int64(name: str, value: int) -> Any:
    """An equivalent value in the int64 range, or a float if the setting is one."""
    if -(2**63) <= value < 2**63:
        return value
    kind, low, high, *_ = RULES[name]
    if not low <= value <= high:
        raise OverflowError(value)
    return float(value) if kind is float else to_signed_int64(value) if name == "seed" else 2**63 - 1
