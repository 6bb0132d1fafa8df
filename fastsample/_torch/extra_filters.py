"""The primitives of `fastsample/_ops/extra_filters.py`. Each works on tiles of rows that stay in cache."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._logprob_math import get_safe_temperature, scale_logits
from .._request import Request, get_accumulation_dtype, get_working_dtype
from .common.blocks import copy_column, map_blocks
from .common.chunks import get_rows_per_tile, load_chunks
from .common.row_block import Cutoff, RowBlock

# Typical-p selects by the float32 bits of 1 + distance, up to a distance of 255, where every probability is negligible.
_MIN_DISTANCE_KEY, _DISTANCE_KEY_BITS = 0x3F800000, 26
_CHUNKS_PER_TILE = 1024


def find_sigma_floor(request: Request, top_n_sigma: float | Tensor) -> Tensor:
    dtype = get_working_dtype(request.logits)
    limits = torch.finfo(dtype)

    def find_floor(logits: Tensor, n: Tensor) -> Sequence[Tensor]:
        values = logits.to(get_accumulation_dtype(logits), copy=True)
        row_max = values.amax(1, True)
        is_finite = values.mul(0).add_(1).nan_to_num_(0.0)  # a comparison that writes bool is slower
        count = is_finite.sum(1, True).clamp_(min=1)
        # Scaling by a power of two is exact, and keeps the squares finite in the logits' own dtype.
        values, scale = values.nan_to_num_(0.0, 0.0, 0.0), 1.0
        if values.dtype is dtype:
            exponent = values.abs().amax(1, True).frexp().exponent.clamp_(min=1) - 1
            values.div_(scale := exponent.to(dtype).exp2_())  # type: ignore[assignment]
        deviations = values.sub_(values.sum(1, True) / count).mul_(is_finite)
        sigma = deviations.square_().sum(1, True).div_(count).sqrt_().mul_(scale)
        exact = (row_max - (n.clamp(max=limits.max) * sigma).clamp_(max=torch.finfo(sigma.dtype).max)).clamp_(
            limits.min
        )
        floor = exact.to(dtype)
        return [torch.where(floor < exact, floor.nextafter(row_max.to(dtype)), floor)]

    n = torch.as_tensor(top_n_sigma, dtype=dtype, device=request.logits.device)
    return _map_tiles(request, find_floor, n.expand(request.logits.shape[:-1].numel()))[0]


def count_prefix(request: Request, logit: Tensor, token: Tensor) -> Tensor:
    def count_block(block: RowBlock, logit: Tensor, token: Tensor) -> Sequence[Tensor]:
        counts, cutoff = token.new_zeros(len(token)), Cutoff(logit.to(block.row_max.dtype), token)
        listed_chunks = (block.chunk_max >= logit).nonzero()
        for start in range(0, len(listed_chunks), _CHUNKS_PER_TILE):  # there are none if every row is invalid
            part = listed_chunks[start : start + _CHUNKS_PER_TILE]
            rows = part[:, 0]
            logits, ids = load_chunks(block.logits, part[:, 1:], rows)
            flags = cutoff.select_rows(rows).compute_kept_flags(logits.to(block.row_max.dtype), ids)
            counts.index_add_(0, rows, flags.sum(1).long())
        return [counts.unsqueeze(1)]

    [count] = map_blocks(_remove_settings(request), count_block, logit.reshape(-1, 1), token.reshape(-1, 1))
    return copy_column(count, request)


def find_typical_band(request: Request, row_max: Tensor, center: Tensor, target: Tensor) -> Sequence[Tensor]:
    """A radix select on the distance keys, weighted by probability."""
    digit_bits = min(max(request.logits.shape[-1].bit_length() - 3, 2), 13)
    digit_count = 1 << digit_bits

    def find_band(logits: Tensor, row_max: Tensor, center: Tensor, target: Tensor, divisor: Tensor) -> Sequence[Tensor]:
        log_probs = scale_logits(logits.to(row_max.dtype), row_max, divisor)
        keys = (log_probs - center).abs_().add_(1).float().view(torch.int32)
        keys = keys.sub_(_MIN_DISTANCE_KEY).clamp_(0, 2**_DISTANCE_KEY_BITS - 1)
        probs = log_probs.clamp_(min=-80).exp_().to(get_accumulation_dtype(logits))  # an underflow is slow
        radius = keys.new_zeros(len(keys), 1)
        for shift in reversed(range(0, _DISTANCE_KEY_BITS, digit_bits)):
            # The first bin holds the keys below the current range, and the last those above it.
            bins = (keys - radius).bitwise_right_shift_(shift).add_(1).clamp_(0, digit_count).long()
            sums = probs.new_zeros(len(keys), digit_count + 1).scatter_add_(1, bins, probs).cumsum_(1)
            radius += (sums[:, 1:-1] < target).sum(1, True, dtype=torch.int32) << shift
        is_dropped = keys > radius
        low = logits.masked_fill(is_dropped, math.inf).amin(1, True)
        return low, logits.masked_fill(is_dropped, -math.inf).amax(1, True)

    divisor = torch.as_tensor(get_safe_temperature(request.temperature), dtype=row_max.dtype, device=row_max.device)
    return _map_tiles(request, find_band, row_max, center, target, divisor.expand(row_max.numel()))


def match_prefix(ids: Tensor, limit: Tensor) -> Tensor:
    """The Z algorithm, in time linear in the row. It visits only the shifts whose first id matches."""
    rows, limits = ids.reshape(-1, ids.shape[-1]), limit.reshape(-1, 1)
    is_candidate = (rows == rows[:, :1]) & (limits > 0)
    is_candidate[:, 0] = False
    candidates = is_candidate.nonzero()[:, 1].split(is_candidate.sum(1).tolist())
    lengths: list[int] = []
    for row, shifts in zip(rows, candidates, strict=True):
        tokens = row.tolist() if len(shifts) else []
        known: dict[int, int] = {}
        start = end = 0  # tokens[start:end] is the match that ends last
        for shift in shifts.tolist():
            length = min(known[shift - start], end - shift) if shift < end else 1
            while shift + length < len(tokens) and tokens[length] == tokens[shift + length]:
                length += 1
            if shift + length > end:
                start, end = shift, shift + length
            known[shift] = length
        lengths += known.values()
    result = torch.zeros_like(rows, memory_format=torch.contiguous_format)
    return result.masked_scatter_(is_candidate, rows.new_tensor(lengths)).minimum(limits).view(ids.shape)


def _remove_settings(request: Request) -> Request:
    return Request(request.logits, adjustments=request.adjustments, raise_on_invalid=False)


def _map_tiles(request: Request, function: Callable[..., Sequence[Tensor]], *per_row: Tensor) -> list[Tensor]:
    """The results of `function(logits, *per_row)` on tiles of the adjusted logits. Other tensors are `[rows, 1]`."""

    def map_block(block: RowBlock, *columns: Tensor) -> Sequence[Tensor]:
        tiles = (tensor.split(get_rows_per_tile(block.logits)) for tensor in (block.logits, *columns))
        return [torch.cat(parts) for parts in zip(*map(function, *tiles), strict=True)]

    results = map_blocks(_remove_settings(request), map_block, *(tensor.reshape(-1, 1) for tensor in per_row))
    return [copy_column(result, request) for result in results]
