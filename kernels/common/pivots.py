"""Finds cutoffs in a pivot sample, which has a few tokens in each thread. Each round sums the tokens above one pivot.

A token's *amount* is its unnormalized probability in a search for top-p, and 1 in a search for top-k.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .keys import MAX_ID, MAX_PACKED_KEY, MIN_KEY, MIN_PACKED_KEY, float_to_key, key_to_float, unpack_key
from .portable import sum_to_scalar
from .probs import Softmax, compute_kept_prob, compute_prob, estimate_log2
from .rows import Row

DEVIATIONS = tl.constexpr(2.6)  # standard deviations from the sample's estimate to each pivot
SINGLE_TOKEN_RATIO = tl.constexpr(1.5)  # a bracket under this many times one token's amount has no second token
INTERPOLATION_ROUNDS = tl.constexpr(12)  # later rounds bisect the keys, which bounds their number


class SearchTarget(NamedTuple):
    """What a search needs from its sample. The amounts are scaled to the sample."""

    by_probability: Any
    ahead: Any  # the amount up to the result
    behind: Any  # the sum of probs after it
    max_amount: Any  # a lower pivot that keeps no more than this is close enough
    is_exact: Any  # whether the sample has every token


class PivotTarget(NamedTuple):
    """The amount that a pivot should keep: `mean`, plus a number of standard deviations."""

    search: SearchTarget
    mean: Any
    deviations: Any
    variance: Any  # divided by one token's amount
    quantum: Any  # the amount that 1 stands for in the quantized amounts


class Bracket(NamedTuple):
    """Keys from `low` to `high`. `through` is the amount at or above `low`, and `ahead` the amount above `high`."""

    low: Any
    high: Any
    through: Any
    ahead: Any


@triton.jit
def find_pivots(
    row: Row, softmax: Softmax, packed_keys: tl.tensor, search: SearchTarget, needs_upper: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A lower cutoff that very probably reaches the target, and an upper one that very probably does not.

    In an exact search, the lower one just reaches it. A missing cutoff is MIN_PACKED_KEY or MAX_PACKED_KEY.
    """
    amounts = tl.where(packed_keys != MIN_PACKED_KEY, 1.0, 0.0)
    if search.by_probability:
        amounts = compute_kept_prob(softmax, MIN_PACKED_KEY + 1, packed_keys)
    total = sum_to_scalar(tl.sum(amounts, 0))
    # A sample estimates the few likely tokens poorly, so a sum of probs is measured from the tail.
    from_tail = search.by_probability & (search.is_exact == 0)
    mean = tl.where(from_tail, tl.maximum(total - search.behind, 0.0), tl.minimum(search.ahead, total))
    # For the variance, tokens behind the pivot count as 0.8 of its probability, which fits flat rows.
    variance = tl.where(search.by_probability, 0.8 * search.behind, mean * (total - mean) / tl.maximum(total, 1.0))
    # A warp adds integers in one instruction. This power of two scales the total to between 2**30 and 2**31, so counts
    # stay exact, and a sum of probs is off by at most 1e-6 of it: less than the margin of top-p.
    exponent = (tl.maximum(total, 2.0**-90).to(tl.int32, bitcast=True) >> 23) - 127
    quantized = (amounts * make_power_of_two(30 - exponent) + 0.5).to(tl.uint32)
    min_key, max_key, key_step = find_key_range(packed_keys)

    lower = tl.full([], MIN_PACKED_KEY, tl.int64)
    upper = tl.full([], MAX_PACKED_KEY, tl.int64)
    side = 1.0  # 1 for the lower cutoff, then -1 for the upper one
    while side >= tl.where(needs_upper, -1.0, 1.0):
        deviations = tl.where(search.is_exact, 0.0, side * DEVIATIONS)
        target = PivotTarget(search, mean, deviations, variance, make_power_of_two(exponent - 30))
        whole_sample = Bracket(min_key, max_key, total, tl.zeros([], tl.float32))
        bracket = bisect_keys(softmax, unpack_key(packed_keys), quantized, target, whole_sample, key_step)
        above, last = (bracket.high.to(tl.int64) + key_step) << 32, bracket.low.to(tl.int64) << 32
        drops_keys = bracket.low > min_key
        if bracket.low == bracket.high:
            bracket = bisect_ties(row, softmax, packed_keys, quantized, target, bracket)
            above, last = last + bracket.high + 1, last + bracket.low
        lower = tl.where((side > 0) & (drops_keys | (bracket.through < total)), last, lower)
        upper = tl.where((side < 0) & (bracket.ahead > 0), above, upper)
        side -= 2
    return lower, upper


@triton.jit
def bisect_keys(
    softmax: Softmax, keys: tl.tensor, quantized: tl.tensor, target: PivotTarget, bracket: Bracket, key_step: tl.tensor
) -> Bracket:
    """Narrow the bracket to one key or one token, or until an end is within the tolerance of a target's margin."""
    low, high, through, ahead = bracket.low, bracket.high, bracket.through, bracket.ahead
    min_amount = get_token_amount(softmax, target, low)  # of any token in the bracket
    margin = compute_margin(target, min_amount)
    round_count = 0
    is_close = low > high
    while (through - ahead >= min_amount * SINGLE_TOKEN_RATIO) & (low < high) & (is_close == 0):
        expected = target.mean + margin - 0.5 * min_amount
        pivot = interpolate_pivot(Bracket(low, high, through, ahead), expected, target.search, round_count)
        pivot = tl.minimum(tl.maximum((pivot + (key_step >> 1)) & -key_step, low + key_step), high)
        amount = sum_flagged_amounts(keys >= pivot, quantized, target)
        token_amount = get_token_amount(softmax, target, pivot)
        margin = compute_margin(target, token_amount)
        excess = amount - target.mean - margin
        if excess >= 0:
            low, through, min_amount = pivot, amount, token_amount
        else:
            high, ahead = pivot - key_step, amount
        is_close = (excess * margin >= 0) & (tl.abs(excess) < compute_tolerance(target, margin))
        round_count += 1
    return Bracket(low, high, through, ahead)


@triton.jit
def interpolate_pivot(bracket: Bracket, amount: tl.tensor, search: SearchTarget, round_count: tl.tensor) -> tl.tensor:
    """A key with about `amount` at or above it. As logits fall, a sum grows linearly and a count exponentially."""
    by_probability, base = search.by_probability, estimate_log2(bracket.ahead + 0.5)
    fraction = tl.where(by_probability, amount - bracket.ahead, estimate_log2(amount + 0.5) - base)
    fraction /= tl.where(by_probability, bracket.through - bracket.ahead, estimate_log2(bracket.through + 0.5) - base)
    min_fraction = tl.minimum(0.1 + 0.08 * round_count, 0.5)  # later rounds stay closer to the midpoint
    fraction = tl.minimum(tl.maximum(fraction, min_fraction), 1 - min_fraction)
    value = key_to_float(bracket.low) * fraction + key_to_float(bracket.high) * (1 - fraction)
    return tl.where(round_count < INTERPOLATION_ROUNDS, float_to_key(value), (bracket.low >> 1) + (bracket.high >> 1))


@triton.jit
def bisect_ties(
    row: Row, softmax: Softmax, packed_keys: tl.tensor, quantized: tl.tensor, target: PivotTarget, tied: Bracket
) -> Bracket:
    """Bisect a bracket of one key by id. The ends of the result are the low halves of packed keys."""
    keys, through, ahead = unpack_key(packed_keys), tied.through, tied.ahead
    low_halves = tl.where(keys == tied.low, packed_keys.to(tl.int32), tl.where(keys > tied.low, MAX_ID, -1))
    token_amount = get_token_amount(softmax, target, tied.low)
    margin = compute_margin(target, token_amount)
    low, high = (row.vocab_size - 1) ^ MAX_ID, tl.full([], MAX_ID, tl.int32)
    while (through - ahead >= token_amount * SINGLE_TOKEN_RATIO + compute_tolerance(target, margin)) & (low < high):
        pivot = high - ((high - low) >> 1)
        amount = sum_flagged_amounts(low_halves >= pivot, quantized, target)
        if amount >= target.mean + margin:
            low, through = pivot, amount
        else:
            high, ahead = pivot - 1, amount
    return Bracket(low, high, through, ahead)


@triton.jit
def sum_flagged_amounts(flags: tl.tensor, quantized: tl.tensor, target: PivotTarget) -> tl.tensor:
    return tl.sum(tl.sum(tl.where(flags, quantized, 0), 0), 0).to(tl.float32) * target.quantum


@triton.jit
def get_token_amount(softmax: Softmax, target: PivotTarget, key: tl.tensor) -> tl.tensor:
    amount = 1.0
    if softmax is not None:
        amount = tl.where(target.search.by_probability, compute_prob(softmax, key_to_float(key)), 1.0)
    return amount


@triton.jit
def compute_margin(target: PivotTarget, token_amount: tl.tensor) -> tl.tensor:
    """The second term allows for the long tail of a small count."""
    return target.deviations * (tl.sqrt(token_amount * target.variance) + 0.6 * token_amount)


@triton.jit
def compute_tolerance(target: PivotTarget, margin: tl.tensor) -> tl.tensor:
    """How far past its margin a pivot may be."""
    return tl.maximum(0.25 * tl.abs(margin), tl.where(margin > 0, target.search.max_amount - target.mean - margin, 0.0))


@triton.jit
def make_power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((127 + exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def find_key_range(packed_keys: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The lowest and highest key, and a power of two that divides all keys: 16-bit floats leave many bits at 0."""
    keys = unpack_key(packed_keys)
    ends = tl.join(tl.where(packed_keys != MIN_PACKED_KEY, keys, -MIN_KEY), -keys)
    key_steps = tl.where(keys == 0, 1 << 30, keys & -keys)
    ends, key_steps = tl.split(tl.min(tl.min(tl.join(ends, tl.join(key_steps, key_steps)), 0), 0))
    min_key, negated_max_key = tl.split(ends)
    return min_key, -negated_max_key, tl.split(key_steps)[0]
