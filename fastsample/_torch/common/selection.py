"""Selects the k largest values of each row, with ties to the lower index. `torch.topk` breaks ties arbitrarily."""

import math
import operator

import torch
from torch import Tensor

from ..._request import CHUNK_SIZE
from .chunks import compute_chunk_max, load_chunks
from .constants import get_constant

SAME_WIDTH_INT = {2: torch.int16, 4: torch.int32, 8: torch.int64}

# The numbers of values at which the fastest method changes.
MAX_SORTED_VALUES = 192
_MAX_PACKED_VALUES = 2**12
_MAX_LISTED_VALUES = 100
MIN_PRUNED_VALUES = 2**15
_MIN_RADIX_SORT_WIDTH = 2**15  # from this length, torch sorts a 1-D integer tensor by radix

# The most selected values that are likely to be distinct: of these dtypes, and of the others.
_WIDE_FLOAT_DTYPES = (torch.float32, torch.float64)
_MAX_DISTINCT_VALUES, _MAX_DISTINCT_NARROW_VALUES = 2**11, 8


def select_stable_topk(values: Tensor, k: int, chunk_max: Tensor | None) -> tuple[Tensor, Tensor]:
    """The k largest of `values [rows, n]`, sorted, and their ids. No value is NaN. `chunk_max` is optional."""
    if k == 1:
        return _select_first_max(values, chunk_max)
    width, count = values.shape[1], values.numel()
    if width >= _MIN_RADIX_SORT_WIDTH and 8 * k > width:
        ids = torch.stack([(~to_keys(row)).sort(stable=True, dim=0).indices[:k] for row in values])
    elif count > MAX_SORTED_VALUES and (count <= _MAX_PACKED_VALUES or 8 * k > width) and _has_32_bit_keys(values):
        # With the id packed into the low bits, all keys are distinct.
        packed_keys = torch.add(torch.arange(width, device=values.device), to_keys(values), alpha=-(2**31))
        ids = packed_keys.topk(k, largest=False).indices
    elif count <= MAX_SORTED_VALUES or 2 * (k + 6) > width:
        ids = values.sort(stable=True, dim=1, descending=True).indices[:, :k]
    else:
        return _select_topk_and_reorder_ties(values, k, chunk_max)
    return values.gather(1, ids), ids


def try_select_distinct_topk(values: Tensor, k: int, largest: bool) -> tuple[Tensor, Tensor] | None:
    """`torch.topk` along the last dimension of a small input. None if it meets a tie or a NaN, or is likely to."""
    count, width = values.numel(), values.shape[-1]
    if count > _MAX_PACKED_VALUES:
        return None
    selected_count = min(k + 1, width)  # the extra value shows a tie at the cutoff
    total_count = count // width * selected_count
    if total_count > (_MAX_DISTINCT_VALUES if values.dtype in _WIDE_FLOAT_DTYPES else _MAX_DISTINCT_NARROW_VALUES):
        return None
    top, ids = values.topk(selected_count, -1, largest)
    if total_count <= _MAX_LISTED_VALUES and top.ndim <= 2:
        precedes = operator.gt if largest else operator.lt
        for row in top.tolist() if top.ndim == 2 else [top.tolist()]:
            if not all(map(precedes, row, row[1:])):
                return None
    elif top.unique_consecutive().numel() < total_count or not torch.equal(top, top):  # a NaN equals nothing
        return None
    return (top, ids) if selected_count == k else (top.narrow_copy(-1, 0, k), ids.narrow_copy(-1, 0, k))


def select_unstable_topk(
    values: Tensor, n: int, chunk_max: Tensor | None, is_sorted: bool = True
) -> tuple[Tensor, Tensor]:
    """The n largest values and their ids. The id of a value that equals the n-th may be wrong.

    For any partition of a row, its n largest values are in the n groups that have the highest maxima.
    """
    row_count, width = values.shape
    if chunk_max is not None and should_prune_chunks(values, n):
        group_max, chunks = select_unstable_topk(chunk_max, n, None, is_sorted=False)
        candidates, ids = load_chunks(values, chunks)
    elif _should_prune_groups(values, n):
        # Groups smaller than a chunk are interleaved, so that their reduction is vectorized.
        group_size = min(math.isqrt(width // n), 16)
        stride = width // group_size
        group_max, groups = select_unstable_topk(values.unfold(1, stride, stride).amax(1), n, None, is_sorted=False)
        offsets = torch.arange(0, group_size * stride, stride, device=values.device).unsqueeze_(1)
        ids = (offsets + groups.unsqueeze(1)).flatten(1)
        if width % stride:
            remainder = torch.arange(group_size * stride, width, device=values.device)
            ids = torch.cat([ids, remainder.expand(row_count, -1)], 1)
        candidates = values.gather(1, ids)
    else:
        return values.topk(n, sorted=is_sorted)
    # `torch.topk` is fastest on equal values. A value that is clamped here can be selected only if it equals the n-th.
    top, indices = candidates.to(group_max.dtype).clamp_min_(group_max.amin(1, True)).topk(n, sorted=is_sorted)
    return top, ids.gather(1, indices)


def should_prune_chunks(values: Tensor, n: int) -> bool:
    """Whether loading the n chunks with the highest maxima is faster than reading the whole rows."""
    return values.shape[1] >= 6 * n * CHUNK_SIZE and values.numel() >= MIN_PRUNED_VALUES


def _should_prune_groups(values: Tensor, n: int) -> bool:
    """From 64 values for each one selected, `torch.topk` uses a heap, which groups beat only on long rows."""
    width = values.shape[1]
    return 16 * n <= width and (width < 64 * n or width >= 2**15) and values.numel() >= MIN_PRUNED_VALUES


def to_keys(values: Tensor) -> Tensor:
    """Integers that have the order of `values`. -0.0 and 0.0 have the same key."""
    if not values.is_floating_point():
        return values
    bits = values.view(SAME_WIDTH_INT[values.element_size()])
    return (bits & get_constant(torch.iinfo(bits.dtype).max, bits.dtype)).mul_(bits.sign())


def _select_topk_and_reorder_ties(values: Tensor, k: int, chunk_max: Tensor | None) -> tuple[Tensor, Tensor]:
    """Select slightly more than k values, and then order any ties by id. 16-bit values nearly always have ties."""
    is_16_bit = values.element_size() <= 2
    selected_count = k + 6 + k // 4 if is_16_bit else k + 1 + k // 32
    top, ids = select_unstable_topk(values, selected_count, chunk_max)
    if not is_16_bit and top.unique_consecutive().numel() == top.numel():
        return top.narrow_copy(1, 0, k), ids.narrow_copy(1, 0, k)
    ranks = top.unique_consecutive(return_inverse=True)[1]
    if any(kth_rank == last_rank for kth_rank, last_rank in ranks[:, k - 1 :: selected_count - k].tolist()):
        # The ties with the k-th value extend past the selection, which may therefore lack those with the lowest ids.
        kth_value = top[:, k - 1 : k]
        is_tied = top == kth_value
        ids = torch.where(is_tied, _find_occurrences(values, kth_value, is_tied.cumsum(1), chunk_max), ids)
    ids = ids.gather(1, torch.add(ids, ranks, alpha=values.shape[1] + CHUNK_SIZE).sort().indices[:, :k])
    return values.gather(1, ids), ids


def _select_first_max(values: Tensor, chunk_max: Tensor | None) -> tuple[Tensor, Tensor]:
    if chunk_max is None or not should_prune_chunks(values, 1):
        return values.max(1, True)
    candidates, ids = load_chunks(values, chunk_max.max(1, True).indices)
    top, index = candidates.max(1, True)
    return top, ids.gather(1, index)


def _find_occurrences(values: Tensor, target: Tensor, ordinals: Tensor, chunk_max: Tensor | None) -> Tensor:
    """The ids of the occurrences of each row's `target` that `ordinals [rows, n]` number from 1.

    The result is valid for occurrences that are among the row's n largest values.
    """
    n = ordinals.shape[1]
    if values.shape[1] < 4 * n * CHUNK_SIZE or values.numel() < MIN_PRUNED_VALUES:
        return torch.searchsorted((values == target).contiguous().int().cumsum_(1), ordinals.int())
    # A chunk whose maximum reaches the target holds it or a larger value, so the first n such chunks suffice.
    reaches_target = (compute_chunk_max(values) if chunk_max is None else chunk_max) >= target
    chunks = torch.searchsorted(reaches_target.cumsum(1), torch.ones_like(ordinals).cumsum_(1))
    candidates, ids = load_chunks(values, chunks.clamp_max_(reaches_target.shape[1] - 1))
    return ids.gather(1, _find_occurrences(candidates, target, ordinals, None).clamp_max_(n * CHUNK_SIZE - 1))


def _has_32_bit_keys(values: Tensor) -> bool:
    if values.dtype is not torch.int64:
        return values.element_size() <= 4
    return all(abs(bound.item()) < 2**31 for bound in values.aminmax())
