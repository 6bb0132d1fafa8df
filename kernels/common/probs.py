"""Unnormalized probabilities, `exp((logit - row_max) / temperature)`. The kernels call them `probs`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .keys import FLOAT_MAX, INF, INF_KEY, round_up_to_key, unpack_value
from .portable import clamp_nonpositive, reduce_any

FLOAT_TINY = tl.constexpr(2.0**-126)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class Softmax(NamedTuple):
    """A logit's unnormalized probability is `2 ** ((logit - row_max) / 2 * scale)`."""

    row_max: Any
    scale: Any


@triton.jit
def clamp_positive(temperature: tl.tensor) -> tl.tensor:
    """A greedy row keeps one token, whose unnormalized probability is 1 at any temperature."""
    return tl.where(temperature > 0, tl.minimum(tl.maximum(temperature, FLOAT_TINY), FLOAT_MAX), 1.0)


@triton.jit
def compute_scale(temperature: tl.tensor) -> tl.tensor:
    return tl.fdiv(2 * LOG2_E, clamp_positive(temperature))


@triton.jit
def to_column_softmax(softmax: Softmax) -> Softmax:
    return Softmax(softmax.row_max[:, None], softmax.scale[:, None])


@triton.jit
def compute_log2_prob(softmax: Softmax, values: tl.tensor) -> tl.tensor:
    """Halving first keeps the difference finite. If `row_max` is infinite, the logits that equal it give 0."""
    return clamp_nonpositive((values * 0.5 - softmax.row_max * 0.5) * softmax.scale)


@triton.jit
def compute_log_prob(softmax: Softmax, values: tl.tensor) -> tl.tensor:
    """Not derived from the log2, which overflows for a logit that is masked with the lowest float."""
    return compute_log2_prob(Softmax(softmax.row_max, softmax.scale * LN_2), values)


@triton.jit
def compute_prob(softmax: Softmax, values: tl.tensor) -> tl.tensor:
    return tl.exp2(compute_log2_prob(softmax, values))


@triton.jit
def compute_kept_prob(softmax: Softmax, cutoff_key: tl.tensor, packed_keys: tl.tensor) -> tl.tensor:
    """0 below the cutoff. `topk` shares code with the filters and passes no `softmax`, which gives 0 everywhere."""
    if softmax is None:
        return tl.zeros(packed_keys.shape, tl.float32)
    else:
        return tl.where(packed_keys >= cutoff_key, compute_prob(softmax, unpack_value(packed_keys)), 0.0)


@triton.jit
def estimate_log2(values: tl.tensor) -> tl.tensor:
    """A lower bound, within 0.09: a float's bits interpolate its log2 linearly. The 0.001 covers rounding."""
    return values.to(tl.int32, bitcast=True).to(tl.float32) * 2.0**-23 - 127.001


@triton.jit
def compute_log2(values: tl.tensor) -> tl.tensor:
    """`tl.log2` would flush a denormal to 0."""
    is_denormal = values < FLOAT_TINY
    return tl.log2(tl.where(is_denormal, values * 2.0**64, values)) - tl.where(is_denormal, 64.0, 0.0)


@triton.jit
def get_finite_cutoff(row_max: tl.tensor) -> tl.tensor:
    """Keeps every finite token, or only those of +inf if there are any."""
    return tl.where(row_max == INF, INF_KEY, 1 - INF_KEY).to(tl.int64) << 32


@triton.jit
def compute_min_p_cutoff(row_max: tl.tensor, temperature: tl.tensor, min_p: tl.tensor) -> tl.tensor:
    """Tightens `get_finite_cutoff` to the tokens whose unnormalized probability is at least `min_p`."""
    cutoff_key = get_finite_cutoff(row_max)
    if reduce_any(min_p > 0):
        gap = clamp_positive(temperature).to(tl.float64) * (compute_log2(min_p) * LN_2)
        key = round_up_to_key(row_max.to(tl.float64) + gap)
        cutoff_key = tl.where(min_p > 0, key.to(tl.int64) << 32, cutoff_key)
    return cutoff_key
