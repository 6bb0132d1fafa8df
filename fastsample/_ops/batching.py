"""The batching rule of every primitive: the entries of a vmap become more rows of one call."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._request import RngState
from .schemas import PER_ROW_SUFFIX, Parameter, list_declarations, unpack_arguments


def merge_batch_dim(
    parameters: Sequence[Parameter],
    flat_arguments: Sequence[Any],
    batch_dims: Sequence[int | None],
    batch_size: int,
    max_ndim: float,
) -> tuple[list[Any], tuple[int, ...]]:
    """The primitive's arguments for all entries, and the sizes into which each result's first dimension splits.

    The batch is a new first dimension, unless the logits already have `max_ndim`. Then it is merged with their first
    dimension, which is the one that per-row settings and random streams are indexed by.
    """
    tensors = [
        _move_batch_dim(value, dim, batch_size) if isinstance(value, Tensor) else value
        for value, dim in zip(flat_arguments, batch_dims, strict=True)
    ]
    entry_shape = tensors[0].shape[1:]
    merges_dims = len(entry_shape) == max_ndim
    row_count = entry_shape[0] if merges_dims else math.prod(entry_shape[:-1])
    for index, declaration in enumerate(list_declarations(parameters)):
        if not isinstance(value := tensors[index], Tensor):
            continue
        if declaration.endswith(PER_ROW_SUFFIX):
            tensors[index] = (value.unsqueeze(1).expand(-1, row_count) if value.ndim == 1 else value).flatten(0, 1)
        elif merges_dims:
            tensors[index] = value.flatten(0, 1)
    arguments = [
        _repeat_streams(value, row_count, batch_size, tensors[0].device) if isinstance(value, RngState) else value
        for value in unpack_arguments(parameters, iter(tensors))
    ]
    return arguments, (batch_size, row_count) if merges_dims else (batch_size,)


def _move_batch_dim(tensor: Tensor, dim: int | None, batch_size: int) -> Tensor:
    return tensor.expand(batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _repeat_streams(rng_state: RngState, row_count: int, batch_size: int, device: torch.device) -> RngState:
    """Row indices restart in each entry, so the offsets that they add to the seed become explicit."""
    if not rng_state.row_step:
        return rng_state
    offsets = torch.arange(row_count, device=device).repeat(batch_size) * rng_state.row_step
    return rng_state._replace(seed=offsets + rng_state.seed, row_step=0)
