"""Combines the masks and biases of a loop that has several."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._request import PADDING, Adjustments, Request


def merge_adjustments(request: Request, additions: Sequence[Adjustments | None]) -> Request:
    """Add the masks and biases of `additions` to the request's. Masks intersect, biases add, and a ban prevails."""
    first = request.adjustments or Adjustments()
    parts: list[Any] = [first, *[part for part in additions if part is not None]]
    if len(parts) == 1:
        return request
    masks = [part.bitmask for part in parts if part.bitmask is not None]
    dense_biases = [part.dense_bias for part in parts if part.dense_bias is not None]
    sparse_biases = [(part.bias_ids, part.bias_values) for part in parts if part.bias_ids is not None]
    ids, values = _add_sparse_biases(sparse_biases) if sparse_biases else (None, None)
    merged = first._replace(
        bitmask=functools.reduce(_merge_masks, masks) if masks else None,
        dense_bias=functools.reduce(_add_dense_biases, dense_biases) if dense_biases else None,
        bias_ids=ids,
        bias_values=values,
    )
    return request._replace(adjustments=merged)


def _merge_masks(first: Tensor, second: Tensor) -> Tensor:
    """The tokens past the end of a mask are banned."""
    word_count = min(first.shape[1], second.shape[1])
    return first[:, :word_count] & second[:, :word_count]


def _add_dense_biases(first: Tensor, second: Tensor) -> Tensor:
    return (first + second).masked_fill_(first.fmin(second) == -math.inf, -math.inf)


def _add_sparse_biases(biases: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """List each id once. The biases are added one at a time, so that the order of a sum is fixed."""
    if len(biases) == 1:
        return biases[0]
    sorted_ids = torch.cat([ids for ids, _ in biases], 1).sort().values
    totals = torch.zeros_like(sorted_ids, dtype=biases[0][1].dtype)
    ban_counts = torch.zeros_like(sorted_ids)
    for ids, values in biases:
        first_indices = torch.searchsorted(sorted_ids, ids.contiguous())
        totals.scatter_add_(1, first_indices, values)
        ban_counts.scatter_add_(1, first_indices, (values == -math.inf).long())
    is_repeated = sorted_ids == pad(sorted_ids, (1, 0), value=PADDING)[:, :-1]
    return sorted_ids.masked_fill(is_repeated, PADDING), totals.masked_fill_(ban_counts > 0, -math.inf)
