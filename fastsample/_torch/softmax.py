"""Softmax with a temperature. The maximum is subtracted first, so that a small temperature cannot overflow."""

import torch
from torch import Tensor

from .._request import get_working_dtype
from .common.blocks import split_rows
from .common.chunks import TILE_VALUES, get_rows_per_tile
from .common.constants import to_operand
from .common.row_block import LOG2_E

# From this length, separate passes around exp2 are faster than torch's fused CPU kernel.
_MIN_UNFUSED_WIDTH = 2**14


def compute_softmax(logits: Tensor, temperature: float | Tensor, dtype: torch.dtype, log: bool) -> Tensor:
    if type(temperature) is not float and isinstance(temperature, Tensor):
        temperature = temperature.expand(logits.shape[:-1].numel()).reshape(*logits.shape[:-1], 1)
    elif temperature == 1:
        return torch.log_softmax(logits, -1, dtype) if log else torch.softmax(logits, -1, dtype)
    working_dtype = get_working_dtype(logits)
    if logits.numel() <= TILE_VALUES or logits.numel() == logits.shape[-1] or not logits.is_cpu:
        result = _normalize_rows(logits, temperature, log, working_dtype, None)
        return result if dtype is working_dtype else result.type(dtype)
    out = logits.new_empty(logits.shape, dtype=dtype)
    for index in split_rows(logits, get_rows_per_tile(logits)):
        tile_temperature = temperature[index] if isinstance(temperature, Tensor) else temperature
        out[index] = _normalize_rows(
            logits[index], tile_temperature, log, working_dtype, out[index] if dtype is working_dtype else None
        )
    return out


def _normalize_rows(
    logits: Tensor, temperature: float | Tensor, log: bool, working_dtype: torch.dtype, out: Tensor | None
) -> Tensor:
    """The result is contiguous and in `working_dtype`."""
    if logits.dtype is not working_dtype:
        logits = out = logits.float() if out is None else out.copy_(logits)
    row_max = logits.amax(-1, True)
    shifted = (logits.sub(row_max) if out is None else torch.sub(logits, row_max, out=out)).contiguous()
    if shifted.shape[-1] < _MIN_UNFUSED_WIDTH or not shifted.is_cpu:
        shifted.mul_(to_operand(1 / temperature, working_dtype))
        return (torch.log_softmax if log else torch.softmax)(shifted, -1, out=shifted)
    scale = to_operand(LOG2_E / temperature, working_dtype)
    if log:
        log_sum_exp = shifted.mul(scale).exp2_().sum(-1, True).log_()
        if isinstance(temperature, Tensor):
            return shifted.div_(temperature).sub_(log_sum_exp)
        return torch.add(log_sum_exp.neg_(), shifted, alpha=1 / temperature, out=shifted)
    probs = shifted.mul_(scale).exp2_()
    return probs.mul_(probs.sum(-1, True).reciprocal_())
