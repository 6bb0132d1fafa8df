"""The top values of a single CPU row `[1, ..., 1, V]`, with few torch operations and the rest in Python."""

import array
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .chunks import HALF_DTYPES
from .selection import MIN_PRUNED_VALUES

_GROUP_SIZE = 16
_MAX_UNGROUPED_WIDTH = 8192

type IdLister = Callable[[int, int], list[int]]  # the ids of the ranks from `start` up to `stop`


def try_select_row_topk(row: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor] | None:
    """`select_topk` for a row much longer than k. None if it selects a NaN, or many values tie with the k-th."""
    *leading, width = row.shape
    count = k + (6 + k // 4 if row.dtype in HALF_DTYPES else 1 + k // 8)
    precedes = operator.gt if largest else operator.lt
    if largest and width > _MAX_UNGROUPED_WIDTH:
        top, list_ids = select_unstable_row_topk(row, count)
        indices = None
    elif width < MIN_PRUNED_VALUES:
        top, indices = row.topk(count, -1, largest)
    else:
        return None
    values = to_flat_list(top)
    has_ties = not all(map(precedes, values[:k], values[1:]))
    if not has_ties and indices is not None:
        return top.resize_(*leading, k), indices.resize_(*leading, k)
    if has_ties and (math.isnan(values[0]) or not precedes(values[k - 1], values[-1])):
        return None
    ids = list_ids(0, count) if indices is None else to_flat_list(indices)
    if has_ties:
        ids = [index for _, index in sorted(zip(map(operator.neg, values) if largest else values, ids, strict=True))]
    buffer = array.array("q", ids[:k])
    indices = torch.view_copy(torch.frombuffer(buffer, dtype=torch.int64), (*leading, k))  # `torch.tensor` is slower
    # Of equal values, only 0.0 and -0.0 differ.
    return row.gather(-1, indices) if has_ties and 0 in values else top.resize_(*leading, k), indices


def select_unstable_row_topk(row: Tensor, count: int) -> tuple[Tensor, IdLister]:
    """The `count` largest values, ties in any order, and a function that lists their ids."""
    width = row.shape[-1]
    stride, remainder = divmod(width, _GROUP_SIZE)
    if stride < 8 * count or width <= _MAX_UNGROUPED_WIDTH:
        top, ids = row.topk(count)
        return top, lambda start, stop: _list_range(ids, start, stop)
    # They are in the `count` groups with the highest maxima. A group is a column, so that the reduction is vectorized.
    step = row.stride(-1)
    table = row.as_strided((_GROUP_SIZE, stride), (stride * step, step))
    _, selected = (table.float() if row.dtype in HALF_DTYPES else table).amax(0).topk(count, sorted=False)
    candidates, grouped_count = table.index_select(1, selected).view(-1), _GROUP_SIZE * count
    top, offsets = (torch.cat([candidates, row.flatten()[-remainder:]]) if remainder else candidates).topk(count)

    def list_ids(start: int, stop: int) -> list[int]:
        groups, remainder_shift = selected.tolist(), _GROUP_SIZE * stride - grouped_count
        return [
            offset // count * stride + groups[offset % count] if offset < grouped_count else offset + remainder_shift
            for offset in _list_range(offsets, start, stop)
        ]

    return top, list_ids


def to_flat_list(row: Tensor) -> list[Any]:
    """`row.flatten().tolist()`, which would take twice as long."""
    values = row.tolist()
    while type(values[0]) is list:
        [values] = values
    return values


def _list_range(row: Tensor, start: int, stop: int) -> list[Any]:
    """Slicing a tensor takes as long as converting about 200 values to a list."""
    return to_flat_list(row)[start:stop] if row.numel() <= 200 else row.flatten()[start:stop].tolist()
