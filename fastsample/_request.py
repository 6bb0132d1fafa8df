"""The validated arguments that the public calls pass to a backend, and the constants that the backends share."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._rules import RULES

# Consecutive logits that share one entry of the chunk statistics and one noise bound. Seeded tokens depend on it.
CHUNK_SIZE = 64
VECTOR_SIZE = 8  # consecutive logits that a thread loads, and that share a flag in a history
MAX_VOCAB_SIZE = 2**26
MAX_FUSED_KEPT = 1024  # the longest `kept` list that the Triton backend scores in one launch

# Stream j of a seed is the stream of `seed + j * ROW_STEP`. Any large odd number works; seeded tokens depend on it.
ROW_STEP = 0x2545F4914F6CDD1D

# Top-p's target is this fraction below p, so that a prefix whose probability is exactly p ends the nucleus despite
# rounding. Sampling's margin exceeds the filters' by more than their rounding errors, so they keep every possible draw.
FILTER_MARGIN = 2e-6
DRAW_MARGIN = 5e-6

# Tokens that `logprobs` skips: fastsample's padding, and the label padding of torch and transformers.
PADDING = -1
IGNORED_LABEL = -100


class Adjustments(NamedTuple):
    """Applied to the logits as they are read. Tables are `[*leading, n]`, and per-row settings 0-d or `[rows]`."""

    bitmask: Tensor | None = None
    dense_bias: Tensor | None = None
    bias_ids: Tensor | None = None
    bias_values: Tensor | None = None
    generated: Tensor | None = None
    prompt: Tensor | None = None
    repetition: float | Tensor = 1.0
    presence: float | Tensor = 0.0
    frequency: float | Tensor = 0.0


class Request(NamedTuple):
    """Logits `[*leading, V]` and validated settings: each a number, None for off, or a 0-d or `[rows]` tensor."""

    logits: Tensor
    temperature: float | Tensor = 1.0
    top_k: int | Tensor | None = None
    top_p: float | Tensor | None = None
    min_p: float | Tensor | None = None
    adjustments: Adjustments | None = None
    raise_on_invalid: bool = True  # otherwise an invalid row gets -1 or NaN

    def remove_filters(self) -> "Request":
        return Request(
            self.logits, self.temperature, adjustments=self.adjustments, raise_on_invalid=self.raise_on_invalid
        )


class RngState(NamedTuple):
    """Identifies each row's random stream. Seeds are signed 64-bit; tensors are 0-d or `[rows]`."""

    seed: int | Tensor
    position: int | Tensor
    row_step: int  # row r is seeded with seed + r * row_step
    first_id: int = 0  # the token id of column 0, a multiple of CHUNK_SIZE; nonzero only on a vocabulary shard
    generator: torch.Generator | None = None  # a CPU generator from which the seed is still to be drawn

    def resolve_seed(self) -> "RngState":
        """Draw the seed from `generator`, if there is one."""
        if self.generator is None:
            return self
        return RngState(int(torch.randint(2**63 - 1, (), generator=self.generator, device="cpu")), 0, self.row_step)


NO_RNG_STATE = RngState(0, 0, 0)


def get_named_settings(request: Request) -> dict[str, Any]:
    """Every setting and adjustment of the request, by the name of its field."""
    fields = request._asdict() | (request.adjustments._asdict() if request.adjustments else {})
    return {name: value for name, value in fields.items() if name not in ("logits", "adjustments", "raise_on_invalid")}


def map_request(
    request: Request, map_table: Callable[[Tensor], Tensor], map_setting: Callable[[Tensor], Tensor]
) -> Request:
    """Apply `map_table` to the logits and the tables, and `map_setting` to the settings that are tensors."""

    def map_field(name: str, value: Any) -> Any:
        if isinstance(value, Adjustments):
            return Adjustments._make(map(map_field, value._fields, value))
        if not isinstance(value, Tensor):
            return value
        return map_setting(value) if name in RULES else map_table(value)

    return Request._make(map(map_field, request._fields, request))


def mark_invalid(result: Tensor, is_invalid: Tensor) -> Tensor:
    return result.masked_fill(is_invalid, math.nan if result.is_floating_point() else PADDING)


def map_rows(request: Request, function: Callable[[Tensor], Tensor]) -> Request:
    """Apply `function` to each setting `[rows]` and each table `[*leading, n]`, but not to the logits."""

    def map_field(value: Any) -> Any:
        if isinstance(value, Adjustments):
            return Adjustments(*map(map_field, value))
        return function(value) if isinstance(value, Tensor) and value.ndim else value

    return Request(request.logits, *map(map_field, request[1:]))


def repeat_rows(request: Request, copies: int) -> Request:
    """The settings for `copies` consecutive copies of each row of logits `[B, V]`. The caller replaces the logits."""

    def repeat_tensor(rows: Tensor) -> Tensor:
        if len(rows) == 1 or rows.stride(0) == 0:
            return rows[:1].expand(len(rows) * copies, *rows.shape[1:])
        return rows.repeat_interleave(copies, 0)

    return request if copies == 1 else map_rows(request, repeat_tensor)


def make_invalid_row_error(index: Sequence[int], cause: str) -> ValueError:
    name = tuple(index) if len(index) > 1 else index[0] if index else 0
    return ValueError(f'row {name} is invalid: {cause}. on_invalid="mark" marks such rows and serves the others')


def to_signed_int64(value: int) -> int:
    """The int64 with the same low 64 bits."""
    return value if -(2**63) <= value < 2**63 else (value + 2**63) % 2**64 - 2**63


def has_filters(settings: Any) -> bool:
    """Whether top-k, top-p or min-p is given, in a request or in a block of its rows."""
    return not (settings.top_k is None and settings.top_p is None and settings.min_p is None)


def get_working_dtype(logits: Tensor) -> torch.dtype:
    """The dtype of per-element arithmetic."""
    return torch.float64 if logits.dtype is torch.float64 else torch.float32


def get_accumulation_dtype(logits: Tensor) -> torch.dtype:
    """float64, unless the device lacks it, as Metal and some Intel GPUs do."""
    if logits.is_mps or (logits.is_xpu and not torch.xpu.get_device_properties(logits.device).has_fp64):
        return torch.float32
    return torch.float64


def scale_margin(margin: float, dtype: torch.dtype) -> float:
    """The margins are for float32 arithmetic, and float64 needs far less."""
    return margin * 1e-6 if dtype is torch.float64 else margin


def get_adjusted_dtype(request: Request) -> torch.dtype:
    """The dtype of the logits once they are adjusted."""
    return request.logits.dtype if request.adjustments is None else get_working_dtype(request.logits)
