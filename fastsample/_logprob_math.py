"""Arithmetic on a few values for each row, shared by the training calls and the torch backend."""

import math

import torch
from torch import Tensor

from ._request import IGNORED_LABEL, PADDING


def is_skipped(tokens: Tensor) -> Tensor:
    return (tokens == PADDING) | (tokens == IGNORED_LABEL)


def scale_logits(values: Tensor, row_max: Tensor, temperature: float | Tensor) -> Tensor:
    """`(values - row_max) / temperature`. Halving avoids overflow. A NaN, as from two equal infinities, gives 0."""
    halved = torch.add(row_max * -0.5, values, alpha=0.5).nan_to_num_(0.0, math.inf, -math.inf)
    return halved.mul_(2 / temperature)


def merge_parts(part_max: Tensor, part_log_sum_exp: Tensor, temperature: float | Tensor) -> tuple[Tensor, ...]:
    """From statistics `[..., parts]`: each row's maximum and log-sum-exp, and the log probability of each part."""
    row_max = part_max.amax(-1, True)
    part_logits = scale_logits(part_max, row_max, temperature) + part_log_sum_exp
    log_sum_exp = part_logits.logsumexp(-1, True)
    return row_max, log_sum_exp, part_logits - log_sum_exp


def merge_entropies(part_entropies: Tensor, part_logprobs: Tensor) -> Tensor:
    """The entropy of choosing a part, and then a token within it."""
    part_probs = part_logprobs.exp()
    return (torch.special.entr(part_probs) + part_probs * part_entropies).sum(-1, True)


def get_safe_temperature(temperature: float | Tensor) -> float | Tensor:
    """A positive divisor for every row: 1 where the row is greedy or its temperature is invalid."""
    if not isinstance(temperature, Tensor):
        return temperature or 1.0
    is_positive = (temperature > 0) & (temperature < math.inf)
    return torch.where(is_positive, temperature.clamp_min(torch.finfo(temperature.dtype).tiny), 1.0)


def to_column(setting: float | Tensor, logits: Tensor) -> float | Tensor:
    """A validated setting, shaped to broadcast against the logits."""
    if isinstance(setting, Tensor) and setting.ndim:
        return setting.reshape(*logits.shape[:-1], 1)
    return setting


def scatter_columns(out: Tensor, columns: Tensor, values: Tensor) -> None:
    """`out.scatter_(-1, columns, values)`, which on the CPU would copy all of a 16-bit `out` to float32."""
    bits_dtype = torch.int16 if out.element_size() == 2 else out.dtype
    out.view(bits_dtype).scatter_(-1, columns, values.to(out.dtype).view(bits_dtype))
