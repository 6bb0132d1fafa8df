"""Radix select in one row: finds the token at which a cumulative count or probability reaches a target."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._request import get_accumulation_dtype
from .selection import SAME_WIDTH_INT, to_keys

_DIGIT_BITS = 11
_MAX_SORTED_VALUES = 1024


def select_by_radix(
    row: Tensor, min_value: float, max_value: float, target: float, compute_weights: Callable[[Tensor], Tensor]
) -> int:
    """The first index, in descending order of value, at which the cumulative weight reaches `target`.

    Values below `min_value` are ignored. If the target is never reached, the result is the last of the others.
    """
    values, ids = row, None
    tile_size = min(max(len(row) // 10, 2**13), 2**17)
    low, high = max(min_value, row.amin().item(), torch.finfo(row.dtype).min), max_value
    while True:  # each iteration returns, or narrows the key range by `_DIGIT_BITS` bits
        is_in_range = values >= low
        if high < max_value:
            is_in_range &= values <= high
        count = int(is_in_range.count_nonzero())
        if count <= tile_size:
            indices = is_in_range.nonzero().squeeze(1)
            values, ids = values.index_select(0, indices), indices if ids is None else ids.index_select(0, indices)
            if count <= _MAX_SORTED_VALUES:
                values, order = values.sort(stable=True, dim=0, descending=True)
                rank, _ = _search_cumulative(compute_weights(values).to(get_accumulation_dtype(row)), target)
                return int(ids[order[rank]])
        low_key, high_key = to_keys(torch.tensor([low, high], dtype=row.dtype, device="cpu")).tolist()
        if low_key == high_key:
            tie_count = min(max(math.ceil(target / float(compute_weights(row.new_tensor([high])))), 1), count)
            return _find_nth_true(is_in_range, tie_count, tile_size) if ids is None else int(ids[tie_count - 1])
        del is_in_range
        shift = max((high_key - low_key).bit_length() - _DIGIT_BITS, 0)
        histogram = _build_histogram(values, low_key, high_key, shift, compute_weights, tile_size)
        digit, target = _search_cumulative(histogram, target)
        high_key -= digit << shift
        low, high = _from_key(max(low_key, high_key - (1 << shift) + 1), row.dtype), _from_key(high_key, row.dtype)


def _build_histogram(
    values: Tensor, low_key: int, high_key: int, shift: int, compute_weights: Callable[[Tensor], Tensor], tile_size: int
) -> Tensor:
    """The weight of the keys from `high_key` down to `low_key`, in bins of `2**shift` keys."""
    bin_count = ((high_key - low_key) >> shift) + 1
    histogram = torch.zeros(bin_count + 1, dtype=get_accumulation_dtype(values), device=values.device)
    for tile in values.split(tile_size):
        keys = to_keys(tile)
        is_out_of_range = keys.clamp(low_key, high_key) != keys
        # The difference is unsigned: between float64 keys it can exceed 2**63.
        digits = (high_key - keys.long()).bitwise_right_shift_(shift).bitwise_and_(2**_DIGIT_BITS - 1)
        digits.masked_fill_(is_out_of_range, bin_count)
        histogram.scatter_add_(0, digits, compute_weights(tile).to(histogram.dtype))
    return histogram[:bin_count]


def _search_cumulative(weights: Tensor, target: float) -> tuple[int, float]:
    """The first index at which the cumulative weight reaches `target`, and `target` less the weights before it."""
    cumulative = weights.cumsum(0)
    target = min(target, float(cumulative[-1]))
    index = int(torch.searchsorted(cumulative, target))
    return index, target - float(cumulative[index - 1]) if index else target


def _find_nth_true(flags: Tensor, n: int, tile_size: int) -> int:
    """`n` counts from 1."""
    start = 0
    while (count := int(flags[start : start + tile_size].count_nonzero())) < n:
        n -= count
        start += tile_size
    return start + int(flags[start : start + tile_size].nonzero()[n - 1])


def _from_key(key: int, dtype: torch.dtype) -> float:
    magnitude = torch.tensor(abs(key), dtype=SAME_WIDTH_INT[dtype.itemsize], device="cpu").view(dtype).item()
    return math.copysign(magnitude, key)
