"""Logprobs, entropy and their gradient. Each reads the logits once, through buffers that stay in cache."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._logprob_math import (
    get_safe_temperature,
    is_skipped,
    scale_logits,
    scatter_columns,
    to_column,
)
from .._request import Request, get_accumulation_dtype, get_working_dtype
from .common.blocks import copy_result
from .common.chunks import TILE_VALUES, reduce_chunks
from .common.constants import to_operand
from .common.row_block import LOG2_E, has_extreme_value
from .common.validation import RowError, find_validation_errors, raise_first_error

# Rows are summed in parts of this width, so the order of a row's sums does not depend on the batch.
_PART_SIZE = 4096
# On the CPU, rows up to this length use torch's fused log-softmax. On longer ones, separate passes are faster.
_MAX_SHORT_ROW = 128
_MAX_DIRECT_TEMPERATURE = 1e30  # below it, a logit whose distance from the maximum overflows has a probability of 0
# Buffer sizes: the smallest that amortizes the overhead of a tile, and the largest that stays in one core's cache.
_MIN_BUFFER_VALUES, _CACHED_VALUES = 2**16, 2**17
# The buffers' size as a fraction of the logits'. Training is short of memory; otherwise fewer tiles are faster.
_TRAINING_FRACTION, _INFERENCE_FRACTION = 0.045, 1.0
# Its exp2 is 0 even in float64, and unlike -inf it can be multiplied by that 0.
_MIN_EXPONENT = -2000.0


def compute_logprobs(
    request: Request, tokens: Tensor | None, with_entropy: bool, for_backward: bool
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    logits = request.logits
    if tokens is None:
        tokens = logits.new_empty(*logits.shape[:-1], 0, dtype=torch.int64)
    ids = tokens if tokens.ndim == logits.ndim else tokens.unsqueeze(-1)
    if not (with_entropy or for_backward) and (logprobs := _try_gather_logprobs(request, ids)) is not None:
        return logprobs if tokens is ids else logprobs.squeeze_(-1), None, None, None
    temperature = to_column(request.temperature, logits)
    divisor = get_safe_temperature(temperature)

    row_max, log_sum_exp, entropy = _reduce_rows(
        logits, divisor, with_entropy, _TRAINING_FRACTION if for_backward else _INFERENCE_FRACTION
    )
    columns = ids.clamp(0, logits.shape[-1] - 1)
    values = logits.gather(-1, columns)
    if values.dtype is not row_max.dtype:
        values = values.type(row_max.dtype)
    is_extreme = has_extreme_value(row_max)
    if is_extreme:
        logprobs = scale_logits(values, row_max, divisor).sub_(log_sum_exp)
    else:
        logprobs = values.sub_(row_max).mul_(to_operand(1 / divisor, values.dtype)).sub_(log_sum_exp)
    if is_extreme or isinstance(temperature, Tensor) or not (temperature and torch.equal(columns, ids)):
        _fill_special_rows(request, ids, row_max, logprobs, log_sum_exp, entropy)

    results = (logprobs, entropy, row_max, log_sum_exp) if for_backward else (logprobs, entropy, None, None)
    for column in results[1:] if tokens is ids else results:
        if column is not None:
            column.squeeze_(-1)  # in place, since autograd restricts results that are views
    return results


def _try_gather_logprobs(request: Request, ids: Tensor) -> Tensor | None:
    """The same bits in fewer operations, for a tile of short rows. None if a row or a token needs more than that."""
    logits, temperature = request[:2]
    if not (type(temperature) is float and 0 < temperature < _MAX_DIRECT_TEMPERATURE):
        return None
    if not _has_short_rows(logits) or logits.numel() > TILE_VALUES:
        return None
    dtype = get_working_dtype(logits)
    if temperature != 1:
        logits = logits.type(dtype)
        logits = logits.sub(logits.amax(-1, True)).mul_(to_operand(1 / temperature, dtype))
    try:
        logprobs = logits.log_softmax(-1, dtype).gather(-1, ids)
    except (IndexError, RuntimeError):  # an id is padding or out of range
        return None
    return logprobs if ids.shape[-1] and math.isfinite(logprobs.sum().item()) else None


def _has_short_rows(logits: Tensor) -> bool:
    return logits.shape[-1] <= _MAX_SHORT_ROW and logits.is_cpu


@torch.inference_mode()
def compute_logits_gradient(
    request: Request,
    row_max: Tensor,
    log_sum_exp: Tensor,
    entropy: Tensor | None,
    tokens: Tensor,
    token_grad: Tensor,
    total_grad: Tensor,
    entropy_grad: Tensor | None,
    out: Tensor,
) -> None:
    logits = request.logits
    temperature = to_column(request.temperature, logits)
    row_max, log_sum_exp, tokens = row_max.unsqueeze(-1), log_sum_exp.unsqueeze(-1), tokens.unsqueeze(-1)
    divisor = torch.zeros_like(row_max).add_(get_safe_temperature(temperature))
    has_no_gradient = log_sum_exp.isnan() | (temperature == 0)

    # The gradient of a logit whose unnormalized probability is u is u * (constant + slope * log2(u)). The row's token
    # has a direct term as well.
    factor = log_sum_exp.neg().exp_().neg_()
    constant, slope = total_grad.unsqueeze(-1), torch.zeros_like(row_max)
    if entropy_grad is not None and entropy is not None:
        constant = constant + entropy_grad.unsqueeze(-1) * (entropy.unsqueeze(-1) - log_sum_exp)
        slope = entropy_grad.unsqueeze(-1) / LOG2_E
    constant, slope = ((part * factor).masked_fill_(has_no_gradient, 0.0) for part in (constant, slope))
    # A tiny temperature can make the coefficients overflow where the gradient itself is 0.
    divide_last = bool((divisor < 1e-6).any())
    if not divide_last:
        constant, slope = constant / divisor, slope / divisor
    columns = (row_max * -0.5, 2 * LOG2_E / divisor, constant, slope, divisor)
    buffers, is_finite = _Buffers(logits, _TRAINING_FRACTION, entropy_grad is not None), bool(row_max.isfinite().all())

    def compute_softmax_term(values: Tensor, columns: Sequence[Tensor]) -> Tensor:
        shift, scale, constant, slope, _ = columns
        values, exponents, probs = buffers.load_tile(values)
        torch.add(shift, values, alpha=0.5, out=exponents).mul_(scale)
        if not is_finite:
            exponents.nan_to_num_(0.0)
        if entropy_grad is None:
            return exponents.exp2_().mul_(constant)
        torch.exp2(exponents.clamp_min_(_MIN_EXPONENT), out=probs)
        return exponents.mul_(slope).add_(constant).mul_(probs)

    # The token's two terms nearly cancel when it is likely, so they are added before anything is rounded.
    token_columns = tokens.clamp(0, logits.shape[-1] - 1)
    values = logits.gather(-1, token_columns)
    direct_term = token_grad.unsqueeze(-1).masked_fill(
        has_no_gradient | (token_columns != tokens) | (values == -math.inf), 0.0
    )
    token_gradient = direct_term if divide_last else direct_term / divisor
    for target, tile, *rest in _split_tiles(buffers.size, token_gradient, values, *columns):
        target.add_(compute_softmax_term(tile, rest))

    for tile, target, *rest in _split_tiles(
        buffers.size, logits, out, *(column.expand_as(logits) for column in columns)
    ):
        gradient = compute_softmax_term(tile, rest)
        target.copy_(gradient.div_(rest[-1]) if divide_last else gradient)
    scatter_columns(out, token_columns, token_gradient / divisor if divide_last else token_gradient)


class _Buffers:
    """Workspace for a tile's exponents and unnormalized probabilities. They share it unless the entropy needs both."""

    def __init__(self, logits: Tensor, memory_fraction: float, with_entropy: bool, min_size: int = 1) -> None:
        self.dtype, count = get_working_dtype(logits), 1 + with_entropy
        max_values = int(memory_fraction * logits.nbytes) // self.dtype.itemsize
        if logits.is_cpu:
            max_values = min(max_values, _CACHED_VALUES * torch.get_num_threads())
        self.size = max(max(max_values, _MIN_BUFFER_VALUES) // count, min_size)
        self.workspace = logits.new_empty(count, min(self.size, logits.numel()), dtype=self.dtype)
        self.views: dict[torch.Size, Sequence[Tensor]] = {}

    def load_tile(self, tile: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The tile in the working dtype, and both buffers in its shape. They may share memory."""
        shape = tile.shape
        if shape not in self.views:
            self.views[shape] = self.workspace[:, : shape.numel()].view(-1, *shape).unbind()
        exponents, probs = self.views[shape][0], self.views[shape][-1]
        return tile if tile.dtype is self.dtype else exponents.copy_(tile), exponents, probs


def _split_tiles(size: int, *tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Split the tensors identically, outer dimensions first, into views with at most `size` elements of the first."""
    first = tensors[0]
    if first.numel() <= size:
        yield tensors
    elif step := size * len(first) // first.numel():
        yield from zip(*(tensor.split(step) for tensor in tensors), strict=True)
    else:
        for slices in zip(*tensors, strict=True):
            yield from _split_tiles(size, *slices)


def _reduce_rows(
    logits: Tensor, divisor: float | Tensor, with_entropy: bool, memory_fraction: float
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each row's maximum, log-sum-exp relative to that maximum, and entropy, `[..., 1]`."""
    working_dtype, wide_dtype = get_working_dtype(logits), get_accumulation_dtype(logits)
    is_short = _has_short_rows(logits)
    reduce_tile = _reduce_short_rows if is_short else _reduce_parts
    scale = to_operand((1 if is_short else LOG2_E) / divisor, working_dtype)
    if logits.numel() > max(_MIN_BUFFER_VALUES, logits.shape[-1]):
        row_max, *sums = _reduce_tiles(reduce_tile, logits, scale, with_entropy, memory_fraction)
    else:
        exponents = logits.new_empty(logits.shape, dtype=working_dtype)
        values = logits if logits.dtype is working_dtype else exponents.copy_(logits)
        row_max, *sums = reduce_tile(values, scale, with_entropy, exponents, None)
    if is_short:
        return row_max, sums[0], sums[1] if with_entropy else None
    sums = [part.type(wide_dtype) if part.shape[-1] == 1 else part.sum(-1, True, dtype=wide_dtype) for part in sums]
    log_sum_exp = sums[0].log()
    entropy = (log_sum_exp - sums[1] / sums[0] / LOG2_E).type(working_dtype) if with_entropy else None
    return row_max, log_sum_exp.type(working_dtype), entropy


def _reduce_tiles(
    reduce_tile: Callable[..., list[Tensor]], logits: Tensor, scale: Tensor, with_entropy: bool, memory_fraction: float
) -> list[Tensor]:
    """`reduce_tile` for a few whole rows at a time."""
    leading, results = logits.shape[:-1], []
    buffers = _Buffers(logits, memory_fraction, with_entropy, min_size=logits.shape[-1])
    scales = scale.to(logits.device).expand(*leading, 1)
    with torch.inference_mode():
        for tile, tile_scales in _split_tiles(buffers.size, logits, scales):
            values, exponents, probs = buffers.load_tile(tile)
            results.append(reduce_tile(values, tile_scales, with_entropy, exponents, probs))
        columns = [torch.cat(parts) for parts in zip(*results, strict=True)]
    return [copy_result(column, (*leading, column.shape[-1])) for column in columns]


def _reduce_parts(
    values: Tensor, scale: Tensor, with_entropy: bool, exponents: Tensor, probs: Tensor | None
) -> list[Tensor]:
    """Each row's maximum, and each part's sum of the unnormalized probabilities u and, on request, of `u * log2(u)`.

    `exponents` and `probs` are workspace in the shape of `values`.
    """
    row_max = _write_exponents(values, scale, with_entropy, exponents)
    if not with_entropy:
        return [row_max, reduce_chunks(exponents.exp2_(), torch.sum, _PART_SIZE)]
    probs = torch.exp2(exponents, out=probs)
    sum_exp = reduce_chunks(probs, torch.sum, _PART_SIZE)
    return [row_max, sum_exp, reduce_chunks(probs.mul_(exponents), torch.sum, _PART_SIZE)]


def _reduce_short_rows(
    values: Tensor, scale: Tensor, with_entropy: bool, exponents: Tensor, probs: Tensor | None
) -> list[Tensor]:
    """Each row's maximum and log-sum-exp and, on request, its entropy. The arguments are as in `_reduce_parts`."""
    row_max = _write_exponents(values, scale, with_entropy, exponents)
    logprobs = torch.log_softmax(exponents, -1, out=exponents)
    log_sum_exp = logprobs.amax(-1, True).abs_()
    if not with_entropy:
        return [row_max, log_sum_exp]
    return [row_max, log_sum_exp, torch.exp(logprobs, out=probs).mul_(logprobs).sum(-1, True).abs_()]


def _write_exponents(values: Tensor, scale: Tensor, must_be_finite: bool, out: Tensor) -> Tensor:
    """Write `(values - row_max) * scale`, and return `row_max`."""
    row_max = values.amax(-1, True)
    is_extreme = not values.is_cpu or has_extreme_value(row_max)
    if is_extreme:  # as in `scale_logits`
        torch.add(row_max * -0.5, values, alpha=0.5, out=out).mul_(scale * 2)
    else:
        torch.sub(values, row_max, out=out).mul_(scale)
    if must_be_finite or is_extreme:
        out.nan_to_num_(0.0)  # a value equal to an infinite maximum gives NaN
    return row_max


def _fill_special_rows(
    request: Request, ids: Tensor, row_max: Tensor, logprobs: Tensor, log_sum_exp: Tensor, entropy: Tensor | None
) -> None:
    """Overwrite the results of skipped tokens, and of rows that are greedy, invalid or padding."""
    logits = request.logits
    if (greedy := _to_row_mask(to_column(request.temperature, logits) == 0, row_max)) is not None:
        logprobs.masked_fill_(greedy, -math.inf).masked_fill_(greedy & (ids == logits.argmax(-1, True)), 0.0)
        _fill_rows(greedy, 0.0, log_sum_exp, entropy)
    skipped = is_skipped(ids)
    padding = _to_row_mask(ids.shape[-1] > 0 and skipped.all(-1, True), row_max)
    logprobs.masked_fill_(skipped, 0.0)
    _fill_rows(_find_invalid_rows(request, ids, row_max, padding), math.nan, logprobs, log_sum_exp, entropy)
    _fill_rows(padding, 0.0, entropy)
    _fill_rows(padding, math.nan, log_sum_exp)


def _find_invalid_rows(request: Request, ids: Tensor, row_max: Tensor, padding: Tensor | None) -> Tensor | None:
    row_count, temperature = row_max.numel(), request.temperature
    if isinstance(temperature, Tensor):
        temperature = temperature.expand(row_count).unsqueeze(1)
    errors = find_validation_errors(
        row_max.view(row_count, 1),
        request.logits.shape[-1],
        {"temperature": temperature},
        ids.reshape(row_count, ids.shape[-1]),
    )
    if padding is not None:
        errors = [RowError(error.rows & ~padding.view(row_count, 1), error.cause) for error in errors]
        errors = [error for error in errors if error.rows.any()]
    if errors and request.raise_on_invalid:
        raise_first_error(errors, row_max.shape[:-1], 0)
    return torch.stack([error.rows for error in errors]).any(0).view_as(row_max) if errors else None


def _to_row_mask(condition: bool | Tensor, like: Tensor) -> Tensor | None:
    """`condition` for each row, or None if it holds for none."""
    if isinstance(condition, Tensor):
        return condition.expand_as(like) if condition.any() else None
    return torch.ones_like(like, dtype=torch.bool) if condition else None


def _fill_rows(rows: Tensor | None, value: float, *results: Tensor | None) -> None:
    for result in results:
        if rows is not None and result is not None:
            result.masked_fill_(rows, value)
