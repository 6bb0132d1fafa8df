"""The k largest or smallest values of each row, sorted, with ties to the lower index."""

import math

import torch
from torch import Tensor

from .common.chunks import compute_chunk_max, get_rows_per_tile
from .common.row_topk import try_select_row_topk
from .common.selection import (
    MAX_SORTED_VALUES,
    select_stable_topk,
    should_prune_chunks,
    to_keys,
    try_select_distinct_topk,
)

# Sorting a batch of rows this short takes less time than checking the result of `torch.topk` for ties.
_MAX_SORTED_WIDTH, _MAX_SORTED_BATCH_VALUES = 16, 1024
_MAX_LISTED_K = 100  # up to here, Python finds and orders the ties of a single row faster than torch


def select_topk(values: Tensor, k: int, largest: bool, is_sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The result is sorted regardless of `is_sorted`, since resolving ties needs the order."""
    width, count = values.shape[-1], values.numel()
    is_small = count <= (_MAX_SORTED_BATCH_VALUES if width <= _MAX_SORTED_WIDTH else MAX_SORTED_VALUES)
    if is_small or not values.is_cpu:  # on an accelerator, detecting ties would be a host sync
        top, ids = values.sort(stable=True, descending=largest)
        if k < width:
            top, ids = top.narrow_copy(-1, 0, k), ids.narrow_copy(-1, 0, k)
        return top.contiguous(), ids.contiguous()
    try_select = try_select_row_topk if count == width and k <= _MAX_LISTED_K else try_select_distinct_topk
    if (result := try_select(values, k, largest)) is not None:
        return result
    rows = values if values.ndim == 2 else values.reshape(-1, width)
    if largest or len(rows) <= (tile_rows := 2 * get_rows_per_tile(rows)):
        ids = _select_ids(rows, k, largest)
    else:  # the smallest values are the largest of a negated copy, which should stay in cache
        ids = torch.cat([_select_ids(tile, k, largest) for tile in rows.split(tile_rows)])
    ids = ids.contiguous() if values.ndim == 2 else ids.contiguous().view(*values.shape[:-1], k)
    return values.gather(-1, ids), ids


def _select_ids(rows: Tensor, k: int, largest: bool) -> Tensor:
    is_float = rows.is_floating_point()
    keys = rows if largest else -rows if is_float else ~rows
    chunk_max = compute_chunk_max(keys) if should_prune_chunks(keys, k) else None
    if is_float and math.isnan((keys if chunk_max is None else chunk_max).sum().item()):
        # Every NaN becomes the positive NaN, whose key is the highest.
        return _select_ids(to_keys(rows.nan_to_num(math.nan, math.inf, -math.inf)), k, largest)
    return select_stable_topk(keys, k, chunk_max)[1]
