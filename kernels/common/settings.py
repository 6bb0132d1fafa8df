"""Loads and validates the settings of one row, or of a vector of rows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .arguments import Settings
from .keys import INF
from .loads import check_adjustments
from .portable import reduce_any
from .probs import Softmax, compute_min_p_cutoff, compute_scale
from .rows import Row, load_setting


class RowSettings(NamedTuple):
    temperature: Any
    scale: Any
    k: Any  # 0 where top-k is off, and 1 for a greedy row
    nucleus_fraction: Any  # `top_p` less a margin for rounding, or 2 where top-p is off
    min_p: Any
    is_valid: Any


class Filters(NamedTuple):
    """A row's settings, once its maximum is known."""

    softmax: Softmax
    k: Any
    nucleus_fraction: Any
    floor_key: Any  # the cutoff of min-p
    is_valid: Any


@triton.jit
def load_settings(settings: Settings, row: Row, raise_on_invalid: tl.tensor, MARGIN: tl.constexpr) -> RowSettings:
    temperature, top_k = load_setting(settings.temperature, row), load_setting(settings.top_k, row)
    top_p, min_p = load_setting(settings.top_p, row), load_setting(settings.min_p, row)
    valid_temperature = (temperature >= 0) & (temperature < INF)
    valid_top_p, valid_min_p = (top_p >= 0) & (top_p <= 1), (min_p >= 0) & (min_p <= 1)
    is_valid = valid_temperature & (top_k >= -1) & valid_top_p & valid_min_p
    if reduce_any(is_valid == 0) & (raise_on_invalid != 0):
        tl.device_assert(valid_temperature, "fastsample: a row's temperature must be finite and at least 0")
        tl.device_assert(top_k >= -1, "fastsample: a row's top_k must be positive, or 0 or -1 for no limit")
        tl.device_assert(valid_top_p, "fastsample: a row's top_p must be between 0 and 1")
        tl.device_assert(valid_min_p, "fastsample: a row's min_p must be between 0 and 1")
    k = tl.where((top_k > 0) & (top_k < row.vocab_size), top_k, 0).to(tl.int32)
    k = tl.where((temperature == 0) | (top_p == 0), 1, k)
    nucleus_fraction = tl.where(top_p < 1, top_p * (1 - MARGIN), 2.0)
    return RowSettings(temperature, compute_scale(temperature), k, nucleus_fraction, min_p, is_valid)


@triton.jit
def make_filters(row: Row, settings: RowSettings, row_max: tl.tensor, raise_on_invalid: tl.tensor) -> Filters:
    is_valid = settings.is_valid & check_adjustments(row, raise_on_invalid) & check_row_max(row_max, raise_on_invalid)
    floor_key = compute_min_p_cutoff(row_max, settings.temperature, settings.min_p)
    return Filters(Softmax(row_max, settings.scale), settings.k, settings.nucleus_fraction, floor_key, is_valid)


@triton.jit
def check_row_max(row_max: tl.tensor, raise_on_invalid: tl.tensor) -> tl.tensor:
    is_valid, is_exempt = row_max > -INF, raise_on_invalid == 0
    if reduce_any((is_valid | is_exempt) == 0):
        tl.device_assert((row_max == row_max) | is_exempt, "fastsample: a row holds a NaN")
        tl.device_assert(is_valid | is_exempt, "fastsample: every logit of a row is -inf or banned")
    return is_valid
