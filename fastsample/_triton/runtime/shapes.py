"""The launch table: each kernel's grid, warps and block sizes. `python -m bench.tune` sweeps `SHAPES` on a GPU."""

import math
from typing import NamedTuple

import torch

from ..._request import CHUNK_SIZE
from ...kernels import multinomial, softmax, topk
from ...kernels.common import candidates, lists, parts, small_topk
from ...kernels.common.arguments import RowLayout
from .layout import DENSE, DENSE_HISTORY, Features, count_chunks

MAX_WARP_COUNT = 16 if torch.version.hip else 32  # a program has up to 1,024 threads, and AMD's warps have 64
_MAX_GRID_SIZE = 65_535  # on the second and third axes


class Shape(NamedTuple):
    """Of a kernel that streams whole rows. Both are powers of two."""

    warp_count: int
    chunk_count: int  # for each program


SHAPES = {
    "reduce": Shape(warp_count=4, chunk_count=64),
    "adjusted reduce": Shape(warp_count=4, chunk_count=32),
    "write": Shape(warp_count=4, chunk_count=64),
    "gradient": Shape(warp_count=4, chunk_count=64),
}


class Geometry(NamedTuple):
    grid: tuple[int, int, int]
    warp_count: int
    constants: tuple[int, ...] = ()  # the kernel's last ones, before ALIGNED


def map_rows(layout: RowLayout, features: Features, warp_count: int = lists.THREAD_COUNT.value // 32) -> Geometry:
    return Geometry((layout.row_count, 1, 1), warp_count)


def map_sequences(layout: RowLayout, features: Features, warp_count: int) -> Geometry:
    return Geometry((layout.row_count // layout.inner_count, 1, 1), warp_count)


def map_chunks(layout: RowLayout, features: Features, name: str) -> Geometry:
    if name == "reduce" and features.adjustment_kind in (DENSE, DENSE_HISTORY):
        name = "adjusted reduce"
    warp_count, chunk_count = SHAPES[name]
    block_count = math.ceil(count_chunks(layout.vocab_size) / chunk_count)
    return Geometry(_fold_rows(block_count, layout.row_count), warp_count, (chunk_count,))


def map_short_rows(layout: RowLayout, features: Features, values_per_thread: int = 16, step: int = 2) -> Geometry:
    """Whole rows in registers. The block size is 16 times a power of `step`, so a larger step has fewer variants."""
    block_size = 16
    while block_size < layout.vocab_size:
        block_size *= step
    if block_size <= 32:  # these are bound by latency
        values_per_thread = 8
    row_count = max(32 * values_per_thread // block_size, 1)
    warp_count = row_count * block_size // (32 * values_per_thread)
    return Geometry(_fold_rows(1, math.ceil(layout.row_count / row_count)), warp_count, (row_count, block_size))


def map_short_samples(layout: RowLayout, features: Features) -> Geometry:
    (_, y, z), warp_count, constants = map_short_rows(layout, features)
    return Geometry((math.ceil(features.item_count / multinomial.SAMPLE_BLOCK_SIZE.value), y, z), warp_count, constants)


def map_blocks(layout: RowLayout, features: Features, name: str, splits_short_rows: bool = True) -> Geometry:
    """For an elementwise kernel."""
    warp_count, row_count, block_size = SHAPES[name].warp_count, 1, SHAPES[name].chunk_count * CHUNK_SIZE
    if splits_short_rows and layout.vocab_size < 2048:
        warp_count, row_count, block_size = 4, 32, 32
    grid = _fold_rows(math.ceil(layout.vocab_size / block_size), math.ceil(layout.row_count / row_count))
    return Geometry(grid, warp_count, (row_count, block_size))


def map_row_lists(layout: RowLayout, features: Features, block_size: int) -> Geometry:
    """A program for each row's parts or kept ids."""
    return Geometry(_fold_rows(1, layout.row_count), max(block_size // 256, 1), (1, block_size))


def map_parts(layout: RowLayout, features: Features) -> Geometry:
    block_count, warp_count = (
        math.ceil(layout.vocab_size / parts.PART_BLOCK_SIZE.value),
        softmax.PARTS_PER_PROGRAM.value,
    )
    part_count = math.ceil(block_count / math.ceil(block_count / parts.MAX_PART_COUNT.value))
    return Geometry(_fold_rows(math.ceil(part_count / warp_count), layout.row_count), warp_count)


def map_long_softmax(layout: RowLayout, features: Features) -> Geometry:
    """An SM holds 32 warps. Longer rows get more of them, so that the rows in flight fit in the L2 cache."""
    warp_count = MAX_WARP_COUNT if layout.vocab_size > 2**16 else 16
    return Geometry((layout.row_count, 1, 1), warp_count, (warp_count,))


def map_segments(layout: RowLayout, features: Features) -> Geometry:
    segment_count = math.ceil(layout.vocab_size / candidates.COLLECT_BLOCK_SIZE.value)
    return Geometry(_fold_rows(segment_count, layout.row_count), lists.THREAD_COUNT.value // 32)


def map_candidates(layout: RowLayout, features: Features) -> Geometry:
    capacity = features.item_count
    return Geometry((layout.row_count, 1, 1), max(capacity // 512, 8), (capacity,))


def map_candidate_blocks(layout: RowLayout, features: Features) -> Geometry:
    capacity = features.item_count
    return Geometry((layout.row_count, capacity // topk.RANK_BLOCK_SIZE.value, 1), max(capacity // 512, 4), (capacity,))


def map_samples(layout: RowLayout, features: Features) -> Geometry:
    block_count = min(math.ceil(features.item_count / multinomial.SAMPLE_BLOCK_SIZE.value), _MAX_GRID_SIZE)
    return Geometry((layout.row_count, block_count, 1), lists.THREAD_COUNT.value // 32)


def map_score_checks(layout: RowLayout, features: Features) -> Geometry:
    return Geometry((math.ceil(layout.row_count / multinomial.SAMPLE_BLOCK_SIZE.value), 1, 1), 1)


def map_continuations(layout: RowLayout, features: Features) -> Geometry:
    block_count = math.ceil(features.item_count * layout.inner_count / small_topk.CANDIDATE_COUNT.value)
    return Geometry((layout.row_count // layout.inner_count, block_count, 1), 4)


def _fold_rows(block_count: int, row_count: int) -> tuple[int, int, int]:
    layer_count = math.ceil(row_count / _MAX_GRID_SIZE)
    return block_count, math.ceil(row_count / layer_count), layer_count
