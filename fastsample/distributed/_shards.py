"""Finds this rank's columns and process group, from explicit arguments or from a DTensor."""

import math
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._arguments.scalars import check_count
from .._arguments.tensors import LOGIT_DTYPES, check_memory
from .._request import MAX_VOCAB_SIZE


class Shard(NamedTuple):
    """This rank's logits `[..., n]`, which belong to the ids from `start`."""

    logits: Tensor
    start: int
    vocab_size: int
    group: Any

    def make_placeholder(self) -> Tensor:
        """A tensor with the shape of the full rows and one element of memory, to validate settings against."""
        return self.logits.new_empty(()).expand(*self.logits.shape[:-1], self.vocab_size)


def find_group(shard: Any, group: Any) -> Any:
    """`group` if it is given, or else the group that a DTensor is sharded over. None is the default group."""
    if group is None and isinstance(shard, DTensor):
        return shard.device_mesh.get_group(_find_mesh_dim(shard))
    return group


def check_shard(logits: Any, vocab_start: Any, vocab_size: Any, group: Any) -> Shard:
    """Validate the arguments that describe the shard, and drop its padding columns."""
    if isinstance(logits, DTensor):
        logits, vocab_start, vocab_size = _unwrap_dtensor(logits, vocab_start, vocab_size)
    if not isinstance(logits, Tensor) or logits.dtype not in LOGIT_DTYPES:
        raise TypeError(f"shard must be a floating-point tensor, got {getattr(logits, 'dtype', type(logits).__name__)}")
    check_memory("shard", logits, wrapper_allowed=True)
    if not logits.ndim:
        raise ValueError("shard must have shape [..., n], got a 0-d tensor")
    vocab_size = check_count("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
    start = min(check_count("vocab_start", vocab_start, 0), vocab_size)
    if logits.shape[-1] > vocab_size - start:
        logits = logits[..., : vocab_size - start]
    return Shard(logits, start, vocab_size, group)


def gather_from_ranks(tensor: Tensor, group: Any) -> Tensor:
    """Every rank's `tensor`, as `[ranks, *shape]`."""
    gathered = tensor.new_empty(dist.get_world_size(group), *tensor.shape)
    dist.all_gather(list(gathered), tensor, group=group)
    return gathered


def _find_mesh_dim(shard: DTensor) -> int:
    mesh_dims = [dim for dim, placement in enumerate(shard.placements) if not placement.is_replicate()]
    if len(mesh_dims) != 1 or not any(shard.placements[mesh_dims[0]].is_shard(dim) for dim in (-1, shard.ndim - 1)):
        raise ValueError(f"a DTensor must be sharded on its last dimension and no other, got {shard.placements}")
    return mesh_dims[0]


def _unwrap_dtensor(shard: DTensor, vocab_start: Any, vocab_size: Any) -> tuple[Tensor, int, int]:
    mesh, mesh_dim, column_count = shard.device_mesh, _find_mesh_dim(shard), shard.shape[-1]
    start = min(math.ceil(column_count / mesh.size(mesh_dim)) * mesh.get_local_rank(mesh_dim), column_count)
    if vocab_start is not None and min(vocab_start, column_count) != start:
        raise ValueError(f"vocab_start must be None or {start}, where this rank's shard begins, got {vocab_start}")
    return shard.to_local(), start, column_count if vocab_size is None else vocab_size
