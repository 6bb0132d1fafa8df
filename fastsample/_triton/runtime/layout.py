"""Where a kernel finds each row, and each section of the row's workspace."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..._request import CHUNK_SIZE, VECTOR_SIZE
from ...kernels.common import lists, parts, rows, small_topk
from ...kernels.common.arguments import RowLayout, Workspace

_CACHE_LINE_WORDS = 32

# What a call keeps in its workspace. From STATS to SEARCH, each level includes those before it.
NO_WORKSPACE, PARTS, CANDIDATES, STATS, SMALL_K, SEARCH = range(6)

# The adjustments that a kernel is compiled for.
UNADJUSTED, INLINE, DENSE, HISTORY, DENSE_HISTORY = range(5)


class Features(NamedTuple):
    """What a launch depends on, other than the logits and the workspace level."""

    adjustment_kind: int = UNADJUSTED
    override_count: int = 0  # the most that a row can have
    has_sparse_bias: bool = False
    item_count: int = 0  # for each row: the capacity of its candidates, its samples, or its beam continuations
    draft_strides: tuple[int, ...] | None = None  # of `[B, n, V]`, whose rows follow each sequence's target rows


def split_leading_dims(logits: Tensor) -> tuple[int, int]:
    """`[outer, inner]`: split at the last dimension whose stride does not nest, or else after the first."""
    dims = [(size, stride) for size, stride in zip(logits.shape[:-1], logits.stride(), strict=False) if size != 1]
    split = len(dims) - 1
    while split > 1 and dims[split - 1][1] == dims[split][0] * dims[split][1]:
        split -= 1
    sizes = [size for size, _ in dims]
    split = max(split, 1)
    return math.prod(sizes[:split]), math.prod(sizes[split:])


def make_row_layout(
    shape: Sequence[int], strides: Sequence[int], itemsize: int, is_aligned: bool, draft_strides: Sequence[int] | None
) -> RowLayout:
    """For logits of up to three dimensions. `is_aligned` says whether the first row is."""
    (outer, inner), vocab_size = (*shape[:-1], 1, 1)[:2], shape[-1]
    target = draft = _get_row_strides(shape, strides)
    inner_count = inner
    if draft_strides is not None:
        draft, inner_count = _get_row_strides((outer, inner - 1, vocab_size), draft_strides), 2 * inner - 1
    if outer * inner_count >= 2**31:
        raise ValueError(f"logits must have fewer than 2**31 rows, got {outer * inner_count}")
    is_aligned &= vocab_size % VECTOR_SIZE == 0 and all(stride * itemsize % 16 == 0 for stride in target + draft)
    return RowLayout(outer * inner_count, inner_count, vocab_size, *target, inner, *draft, int(is_aligned))


def make_workspace_layout(vocab_size: int, level: int, features: Features) -> Workspace:
    chunk_count = count_chunks(vocab_size)
    token_count = chunk_count * CHUNK_SIZE
    override_count = min(features.override_count, token_count // VECTOR_SIZE)
    sizes = dict.fromkeys(Workspace._fields[:-2], 0)
    capacity = 0
    if level == PARTS:
        sizes["maxima"] = sizes["sums"] = sizes["raw_sums"] = min(chunk_count, parts.MAX_PART_COUNT.value)
    elif level == CANDIDATES:  # a retry has a list of its own
        capacity = features.item_count
        sizes["token_list"], sizes["chunk_list"] = 2 * capacity, chunk_count // 32
    elif level >= STATS:
        sizes["maxima"] = sizes["sums"] = chunk_count
    if level >= SMALL_K:
        # A small top-k lists a block at a time. A search's pivots seldom enclose more than an eighth of the row.
        block_capacity = lists.CHUNKS_PER_BLOCK.value * CHUNK_SIZE + small_topk.CANDIDATE_COUNT.value
        capacity = sizes["token_list"] = min(max(block_capacity, token_count // 4 * (level == SEARCH)), token_count)
        sizes["min_noise"] = chunk_count
        sizes["chunk_list"] = 2 * chunk_count  # a sample's candidate chunks, then those that check it against top-p
    if level == SEARCH:
        sizes["raw_maxima"] = sizes["raw_sums"] = chunk_count
    if level in (CANDIDATES, SEARCH) or override_count:
        sizes["header"] = rows.HEADER_WORD_COUNT.value
    if override_count:
        sizes["override_index"], sizes["override_vectors"] = chunk_count, override_count
        sizes["overrides"] = override_count * VECTOR_SIZE
        sizes["override_biases"] = override_count * VECTOR_SIZE * features.has_sparse_bias
    if features.adjustment_kind >= HISTORY:
        sizes["override_index"], sizes["combined_mask"] = chunk_count, 2 * chunk_count + token_count
    padded_sizes = (math.ceil(size / _CACHE_LINE_WORDS) * _CACHE_LINE_WORDS for size in sizes.values())
    *offsets, word_count = itertools.accumulate(padded_sizes, initial=0)
    return Workspace._make((*offsets, capacity, word_count))


def count_chunks(vocab_size: int) -> int:
    chunks_per_load: int = rows.CHUNKS_PER_LOAD.value
    return math.ceil(vocab_size / (chunks_per_load * CHUNK_SIZE)) * chunks_per_load


def _get_row_strides(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The outer and inner stride of `[V]`, `[outer, V]` or `[outer, inner, V]`."""
    outer, inner, *_ = *(stride if size > 1 else 0 for size, stride in zip(shape[:-1], strides, strict=False)), 0, 0
    return outer, inner
