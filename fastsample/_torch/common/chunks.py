"""Reads long rows in chunks of `CHUNK_SIZE` values: one statistic of every chunk, or all the values of a few."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..._request import CHUNK_SIZE

# A tile is a few whole rows. On the CPU, temporaries of its size stay in cache and are reused without page faults.
TILE_VALUES = 2**18

HALF_DTYPES = (torch.bfloat16, torch.float16)
CPU = torch.device("cpu")  # torch would parse the string at each call
_CHUNK_OFFSETS = torch.arange(CHUNK_SIZE, device=CPU)


def get_rows_per_tile(values: Tensor) -> int:
    return max(TILE_VALUES // values.shape[-1], 1) if values.is_cpu else values.shape[:-1].numel()


def reduce_chunks(values: Tensor, reduce: Callable[..., Tensor], chunk_size: int = CHUNK_SIZE) -> Tensor:
    """Reduce `[..., n]` to `[..., chunks]`. The last chunk may be partial."""
    width = values.shape[-1]
    if width <= chunk_size:
        return reduce(values, -1, True)
    reduced = reduce(values.unfold(-1, chunk_size, chunk_size), -1)
    if remainder := width % chunk_size:
        return torch.cat([reduced, reduce(values.narrow(-1, width - remainder, remainder), -1, True)], -1)
    return reduced


def compute_chunk_max(values: Tensor, chunk_size: int = CHUNK_SIZE) -> Tensor:
    """NaN for a chunk that holds one. The result is float32 for 16-bit floats."""
    if values.dtype not in HALF_DTYPES:
        return reduce_chunks(values, torch.amax, chunk_size)
    # Converting first is about three times faster than reducing 16-bit floats.
    if values.shape[0] <= (tile_rows := get_rows_per_tile(values)):
        return reduce_chunks(values.float(), torch.amax, chunk_size)
    return torch.cat([reduce_chunks(tile.float(), torch.amax, chunk_size) for tile in values.split(tile_rows)])


def load_chunks(values: Tensor, chunks: Tensor, row_indices: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The values and ids of `chunks [rows, n]`, each `[rows, n * CHUNK_SIZE]`. Past the row, values are the minimum."""
    offsets = _CHUNK_OFFSETS if chunks.is_cpu else torch.arange(CHUNK_SIZE, device=chunks.device)
    ids = torch.add(offsets, chunks.unsqueeze(2), alpha=CHUNK_SIZE).flatten(1)
    full_count, remainder = values.shape[1] // CHUNK_SIZE, values.shape[1] % CHUNK_SIZE
    if not remainder or (chunks.is_cpu and chunks.max().item() < full_count):
        return gather_values(values, ids, row_indices), ids
    loaded = gather_values(values, ids.clamp_max(values.shape[1] - 1), row_indices)
    minimum = -math.inf if values.is_floating_point() else torch.iinfo(values.dtype).min
    loaded.view(*chunks.shape, CHUNK_SIZE)[:, :, remainder:].masked_fill_((chunks == full_count).unsqueeze(2), minimum)
    return loaded, ids


def gather_values(values: Tensor, ids: Tensor, row_indices: Tensor | None) -> Tensor:
    """`values.gather(1, ids)`, from the rows at `row_indices` if they are given."""
    return values.gather(1, ids) if row_indices is None else values[row_indices.unsqueeze(1), ids]
