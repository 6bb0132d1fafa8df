"""The first k values of each row."""

import math

import torch
from torch import Tensor, int64

from .._request import VECTOR_SIZE
from ..kernels import topk as kernels
from .reduction import (
    MAX_COLLECTED_K,
    MAX_SHORT_ROW,
    MAX_SHORT_ROW_AT_LARGE_K,
    MAX_SMALL_K,
    REDUCE_KEYS,
    plan_collection,
    prepare_collection,
)
from .runtime.context import INTEGER, ONE, LaunchContext
from .runtime.launch import Launches
from .runtime.layout import NO_WORKSPACE, SEARCH, SMALL_K
from .runtime.plan import KernelSpec
from .runtime.shapes import map_candidate_blocks, map_candidates, map_short_rows

MAX_POPPED_K = 16  # up to here, taking the maximum k times is faster than selecting and sorting
SORT_SIZES = tuple(2**exponent for exponent in range(5, 14))
_MAX_RANKED_PAIRS = 2**26  # in a batch. Above it, a program for each row is faster than ranking with the whole GPU
MIN_SPLIT_WIDTH = 2**18  # a search of a shorter row takes less time than two searches of its parts
_MAX_SPLIT_ROW_COUNT = 64  # more rows fill the GPU as they are

_SELECT_SMALL_K = KernelSpec(kernels.select_small_topk_kernel, max_registers=80)
_RANK_CANDIDATES = KernelSpec(kernels.rank_candidates_kernel, (), map_candidate_blocks, 128)
_SELECT_CANDIDATES = KernelSpec(kernels.select_candidates_kernel, (), map_candidates, 128)
_LIST_IDS = KernelSpec(kernels.list_topk_kernel, max_registers=128)
_SELECT_SHORT_ROWS = {
    size: KernelSpec(kernels.select_short_topk_kernel, (size,), map_short_rows) for size in (0, *SORT_SIZES)
}


def select_topk(
    values: Tensor, k: int, largest: bool, is_sorted: bool = True, is_specialized: bool = True
) -> tuple[Tensor, Tensor]:
    """Unless `is_specialized`, it uses the kernels that serve any V and k, which need no further compiling."""
    width, reverse, shape = values.shape[-1], 1 - largest, (*values.shape[:-1], k)
    launches: Launches = {}
    if is_specialized and width <= (MAX_SHORT_ROW_AT_LARGE_K if k > MAX_SMALL_K else MAX_SHORT_ROW):
        context = LaunchContext(values, NO_WORKSPACE)
        spec = _SELECT_SHORT_ROWS[0 if k <= MAX_POPPED_K else 1 << (k - 1).bit_length()]
    elif k <= MAX_SMALL_K:
        context, spec = LaunchContext(values, SMALL_K), _SELECT_SMALL_K
        launches[REDUCE_KEYS] = context.batch, None, ONE, INTEGER, reverse
    elif is_specialized and (collection := plan_collection(width, k)):
        context, launches = prepare_collection(values, k, collection, reverse)
        is_small_batch = context.plan.layout.row_count * collection.capacity**2 <= _MAX_RANKED_PAIRS
        spec = _RANK_CANDIDATES if is_sorted and is_small_batch else _SELECT_CANDIDATES
    else:
        return _search_topk(values, k, largest, is_sorted)
    top_values, indices = values.new_empty(*shape), values.new_empty(*shape, dtype=int64)
    launches[spec] = context.batch, reverse, (k, +is_sorted, top_values, indices)
    context.plan.launch(launches)
    return top_values, indices


def _search_topk(values: Tensor, k: int, largest: bool, is_sorted: bool) -> tuple[Tensor, Tensor]:
    """For any k. The ids are listed in ascending order, so a stable sort of their values settles ties."""
    width = values.shape[-1]
    row_count = values.numel() // width
    can_split = values.ndim <= 2 or values.is_contiguous()  # the kernels would copy parts that need three strides
    if can_split and row_count <= _MAX_SPLIT_ROW_COUNT and width >= max(MIN_SPLIT_WIDTH, 16 * k):
        return _search_parts(values, k, largest, is_sorted)
    if is_sorted and k > MAX_COLLECTED_K and (2 * k > width or row_count == 1):  # torch sorts with the whole GPU
        return _sort_rows(values, k, largest)
    context, indices = LaunchContext(values, SEARCH), values.new_empty(*values.shape[:-1], k, dtype=int64)
    reduction, listing = (context.batch, None, ONE, INTEGER, 1 - largest), (context.batch, 1 - largest, k, indices)
    context.plan.launch({REDUCE_KEYS: reduction, _LIST_IDS: listing})
    if not is_sorted:
        return values.gather(-1, indices), indices
    top_values, order = _sort_rows(values.gather(-1, indices), k, largest)
    return top_values, indices.gather(-1, order)


def _search_parts(values: Tensor, k: int, largest: bool, is_sorted: bool) -> tuple[Tensor, Tensor]:
    """One program searches a row, so a few long rows are split: the top k of each part, and then the top k of those."""
    width = values.shape[-1]
    part_size = math.isqrt(width * k) // VECTOR_SIZE * VECTOR_SIZE  # both searches get rows of about this length
    end = width - width % part_size
    part_values, part_ids = _search_topk(values[..., :end].unflatten(-1, (-1, part_size)), k, largest, False)
    part_ids += torch.arange(0, end, part_size, device=values.device).unsqueeze(-1)
    last_ids = torch.arange(end, width, device=values.device).expand(*values.shape[:-1], -1)
    ids = torch.cat([part_ids.flatten(-2), last_ids], -1)
    candidates = torch.cat([part_values.flatten(-2), values[..., end:]], -1)
    top_values, order = _search_topk(candidates, k, largest, is_sorted)
    return top_values, ids.gather(-1, order)


def _sort_rows(values: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor]:
    """torch's radix sort orders NaNs by their bits, so it gets only the positive one."""
    order = values.nan_to_num(math.nan, math.inf, -math.inf).sort(stable=True, descending=largest).indices
    indices = order[..., :k].contiguous()
    return values.gather(-1, indices), indices
