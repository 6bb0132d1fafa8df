"""Draws indices from weights rather than logits."""

import math

import torch
from torch import Tensor

from .._ops.internals import assert_async
from .._ops.random import draw_random_bits
from .._request import CHUNK_SIZE, get_accumulation_dtype
from .common.chunks import load_chunks, reduce_chunks

_INVALID = "invalid multinomial distribution: a weight is inf, nan or negative, or a row has no positive weight"
_TOO_FEW = "invalid multinomial distribution: without replacement, a row needs num_samples positive weights"


def sample_from_weights(weights: Tensor, count: int, replacement: bool, generator: torch.Generator | None) -> Tensor:
    rows = weights.unsqueeze(0) if weights.ndim == 1 else weights
    if rows.element_size() < 4:
        rows = rows.float()
    assert_async(rows.amin() >= 0, _INVALID)
    wide_dtype = get_accumulation_dtype(rows)
    if rows.dtype is wide_dtype:  # no wider dtype is available to keep sums and ratios in range
        if count > 1 and not replacement:
            return _sample_in_log_space(weights, count, generator)
        rows = rows / rows.amax(1, True).clamp_min(torch.finfo(wide_dtype).tiny)
    # Long rows draw chunks by their sums, and then an index within each of those chunks.
    is_chunked = 4 * count * CHUNK_SIZE <= rows.shape[1] and rows.numel() >= (2**15 if replacement else 2**11)
    sums = _sum_chunks(rows, wide_dtype) if is_chunked else rows.to(wide_dtype)
    assert_async(sums.max() < math.inf, _INVALID)
    sample_indices = _sample_with_replacement if replacement else _sample_without_replacement
    indices = sample_indices(sums, rows if is_chunked else None, count, generator)
    return indices.squeeze(0) if weights.ndim == 1 else indices


def _sum_chunks(rows: Tensor, wide_dtype: torch.dtype) -> Tensor:
    """Float32 sums are several times faster. They are used if the host can check that none overflowed."""
    if rows.dtype is not wide_dtype and rows.is_cpu:
        sums = reduce_chunks(rows, torch.sum)
        if sums.max().item() < math.inf:
            return sums.to(wide_dtype)
    return reduce_chunks(rows.to(wide_dtype), torch.sum)


def _sample_in_log_space(weights: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """`_sample_without_replacement` for weights whose ratios may overflow, such as 1e300 and 1e-300."""
    assert_async(weights.amax() < math.inf, _INVALID)
    log_keys = _draw_uniform(weights.shape, weights, generator).neg_().log1p_().neg_().log_().sub_(weights.log())
    min_keys, indices = log_keys.topk(count, largest=False)
    assert_async(min_keys.max() < math.inf, _TOO_FEW)
    return indices


def _sample_without_replacement(
    sums: Tensor, rows: Tensor | None, count: int, generator: torch.Generator | None
) -> Tensor:
    """Each index gets an exponential key whose rate is its weight, and the `count` smallest keys are selected.

    `sums` are the chunk sums of `rows`, or the weights themselves if `rows` is None.
    """
    min_keys, indices = _select_smallest(_draw_exponential(sums, generator), count)
    if rows is not None:
        # A chunk's smallest key is exponential with its sum as the rate. The distribution is memoryless, so new keys
        # within the chunk can be shifted to have that minimum.
        weights, ids = _load_weights(rows, indices, sums.dtype)
        keys = _draw_exponential(weights, generator)
        keys = (keys - keys.amin(2, True) + min_keys.unsqueeze(2)).nan_to_num_(math.inf, math.inf)
        min_keys, offsets = _select_smallest(keys.flatten(1), count)
        indices = ids.flatten(1).gather(1, offsets)
    assert_async(min_keys.max() < math.inf, _TOO_FEW if count > 1 else _INVALID)
    return indices


def _sample_with_replacement(
    sums: Tensor, rows: Tensor | None, count: int, generator: torch.Generator | None
) -> Tensor:
    cumulative = sums.cumsum(1)
    assert_async(cumulative[:, -1].min(), _INVALID)
    indices = _sample_inverse_cdf(cumulative, count, generator)
    if rows is None:
        return indices
    weights, ids = _load_weights(rows, indices, sums.dtype)
    return ids.gather(2, _sample_inverse_cdf(weights.cumsum(2), 1, generator)).squeeze(2)


def _sample_inverse_cdf(cumulative: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Each target is above 0 and at most the total, so the search stops only at a positive weight."""
    targets = _draw_uniform((*cumulative.shape[:-1], count), cumulative, generator).mul_(cumulative[..., -1:])
    return torch.searchsorted(cumulative, targets)


def _load_weights(rows: Tensor, chunks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weights and ids of `chunks [rows, n]`, each `[rows, n, CHUNK_SIZE]`."""
    weights, ids = load_chunks(rows, chunks)
    return weights.to(dtype).clamp_min_(0).view(*chunks.shape, CHUNK_SIZE), ids.view(*chunks.shape, CHUNK_SIZE)


def _select_smallest(keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return keys.min(1, True) if count == 1 else keys.topk(count, largest=False)


def _draw_exponential(rates: Tensor, generator: torch.Generator | None) -> Tensor:
    """Positive variates, which are infinite where the rate is 0.0 or -0.0."""
    return _draw_uniform(rates.shape, rates, generator).neg_().log1p_().div_(rates).abs_()


def _draw_uniform(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Strictly between 0 and 1. Values near 0 select rare indices, so they have a resolution of 2**-63."""
    return draw_random_bits(shape, like, generator).to(like.dtype).mul_(2.0**-63 * (1 - torch.finfo(like.dtype).eps))
