"""Finds invalid rows and their causes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..._request import IGNORED_LABEL, PADDING, make_invalid_row_error
from ..._rules import RULES

_ID_TABLES = {"bias_ids": "bias", "generated": "generated", "prompt": "prompt"}


class RowError(NamedTuple):
    rows: Tensor  # bool [rows, 1]
    cause: str


def find_validation_errors(
    row_max: Tensor | None, vocab_size: int, settings: Mapping[str, Any], tokens: Tensor | None = None
) -> list[RowError]:
    """One error for each rule that some row violates. `row_max` is None if it is known to be finite.

    `settings` holds settings and adjustments by name. Those that are tensors have two dimensions.
    """
    errors: list[RowError] = []
    max_id = vocab_size - 1
    for name, value in settings.items():
        if not isinstance(value, Tensor):
            continue
        if name == "position":  # `make_rng_state` sets it to -1 where `stream_index` is negative
            errors += _check_range(value, 0, math.inf, "its position must be at least 0, as must any stream_index")
        elif name in RULES:
            rule = RULES[name]
            errors += _check_range(value, rule.low, rule.high, f"its {name} must be {rule.requirement}")
        elif name in _ID_TABLES:
            errors += _check_range(value, PADDING, max_id, f"a {_ID_TABLES[name]} id is not -1 or from 0 to {max_id}")
    if (ids := settings.get("bias_ids")) is not None:
        sorted_ids = ids.masked_fill(settings["bias_values"] == -math.inf, PADDING).sort().values
        is_duplicate = (sorted_ids.diff() == 0) & (sorted_ids[:, 1:] != PADDING)
        errors.append(
            RowError(is_duplicate.any(1, True), "a bias id is repeated, and only a ban (-inf) may repeat one")
        )
    if tokens is not None:
        tokens = tokens.masked_fill(tokens == IGNORED_LABEL, PADDING)
        errors += _check_range(tokens, PADDING, max_id, f"a token is not -1, -100 or from 0 to {max_id}")
    if row_max is not None:
        errors.append(RowError(row_max.isnan(), "it holds a NaN"))
        errors.append(RowError(row_max == -math.inf, "every logit is -inf or banned"))
    return [error for error in errors if error.rows.any()]


def raise_first_error(errors: list[RowError], leading: torch.Size, first_row: int) -> NoReturn:
    """Report the lowest invalid row by its index in `leading`. Row 0 of `errors` is `first_row` of the batch."""
    row, cause = min(((int(rows.nonzero()[0, 0]), cause) for rows, cause in errors), key=lambda error: error[0])
    # `torch.unravel_index` would import sympy, which takes seconds.
    index = [(first_row + row) // leading[dim + 1 :].numel() % size for dim, size in enumerate(leading)]
    raise make_invalid_row_error(index, cause)


def _check_range(values: Tensor, low: float, high: float, cause: str) -> list[RowError]:
    """An error if some value is NaN or out of range. Valid values cost one operation."""
    if not values.numel():
        return []
    minimum, maximum = values.aminmax()
    if low <= minimum.item() and maximum.item() <= high:
        return []
    high = min(high, (torch.finfo if values.is_floating_point() else torch.iinfo)(values.dtype).max)
    return [RowError((values.clamp(low, high) != values).any(1, True), cause)]
