"""Selection, sorting and sampling on `[rows, n]` values in registers, whose ids ascend along each row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .keys import INF, MAX_ID, MIN_KEY, float_to_key, unpack_key, unpack_value
from .noise import compute_noise
from .portable import count_bits, reduce_any
from .probs import compute_prob, to_column_softmax
from .rows import VECTOR_SIZE, Row
from .settings import Filters


class KeyRange(NamedTuple):
    """Where a bisection searches: the multiples of `step` from `low` to `high`."""

    low: Any
    high: Any
    step: Any


@triton.jit
def get_key_range(row: Row, keys: tl.tensor = None, lower_bounds: tl.tensor = None) -> KeyRange:
    """All keys, or for one row those from the minimum of `lower_bounds` to the maximum of `keys`."""
    # A 16-bit float leaves the low bits of a float32 at 0, unless it is adjusted.
    LOW_BITS: tl.constexpr = 23 - row.logits_ptr.dtype.element_ty.fp_mantissa_width
    step = tl.full([], 1 if len(row.adjustments.bitmask) > 0 else 2**LOW_BITS, tl.uint32)
    if keys is None:
        return KeyRange(tl.full([], -0x80000000, tl.int32), tl.full([], 0x7FFFFFFF, tl.int32), step)
    else:
        return KeyRange(tl.min(lower_bounds), tl.max(keys), step)


@triton.jit
def sum_flagged(flags: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32) if amounts is None else tl.where(flags, amounts, 0), 1)


@triton.jit
def count_preceding(flags: tl.tensor, WIDTH: tl.constexpr = VECTOR_SIZE) -> tl.tensor:
    """The flags before each in its row. Triton's scan takes registers for each element, so this one scans vectors."""
    bits = (1 << tl.arange(0, WIDTH))[None, None, :]
    vectors = tl.reshape(flags, [flags.shape[0], flags.shape[1] // WIDTH, WIDTH])
    words = tl.sum(tl.where(vectors, bits, 0), 2)
    starts = tl.cumsum(count_bits(words), 1) - count_bits(words)
    return tl.reshape(starts[:, :, None] + count_bits(words[:, :, None] & (bits - 1)), flags.shape)


@triton.jit
def flag_prefix(
    keys: tl.tensor, amounts: tl.tensor, target: tl.tensor, key_range: KeyRange, WIDTH: tl.constexpr = VECTOR_SIZE
) -> tl.tensor:
    """Flags on the first tokens in order whose integer `amounts` add up to `target`. None counts each token as 1."""
    cutoff = key_range.low + tl.zeros([keys.shape[0]], tl.int32)
    span = (key_range.high - key_range.low).to(tl.uint32, bitcast=True)
    exponent = (span.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    bit = tl.full([], 1, tl.uint32) << tl.minimum(tl.maximum(exponent, 0), 31).to(tl.uint32)
    while bit >= key_range.step:
        trial = cutoff + bit.to(tl.int32, bitcast=True)
        amount = tl.where(trial > cutoff, sum_flagged(keys >= trial[:, None], amounts), 0)  # 0 if `trial` overflowed
        cutoff = tl.where(amount >= target, trial, cutoff)
        bit >>= 1
        if amounts is None and keys.shape[0] == 1:  # a count often matches long before the last bit of a float32
            bit = tl.where(reduce_any(amount == target), 0, bit)
    is_above, is_tied = keys > cutoff[:, None], keys == cutoff[:, None]
    tied_ahead = count_preceding(is_tied, WIDTH)
    if amounts is not None:  # tied tokens have equal amounts, up to the first that has 0
        tied_ahead = tied_ahead.to(tl.uint32) * tl.max(tl.where(is_tied, amounts, 0), 1)[:, None]
    return is_above | (is_tied & (tied_ahead < (target - sum_flagged(is_above, amounts))[:, None]))


@triton.jit
def flag_top_k(values: tl.tensor, k: tl.tensor, key_range: KeyRange) -> tl.tensor:
    """A `k` of 0 keeps the whole row."""
    return flag_prefix(float_to_key(values), None, tl.where(k > 0, k, values.shape[1]), key_range)


@triton.jit
def flag_kept(values: tl.tensor, filters: Filters, key_range: KeyRange) -> tl.tensor:
    """Top-k, then top-p of what that keeps, then min-p."""
    is_kept = tl.full(values.shape, 1, tl.int1)
    if reduce_any(filters.k > 0):
        is_kept = flag_top_k(values, filters.k, key_range)
    has_top_p = filters.nucleus_fraction < 1
    if reduce_any(has_top_p):
        # A warp adds integers in one instruction. Rounding them moves a sum by less than the margin of top-p.
        probs = tl.where(is_kept, compute_prob(to_column_softmax(filters.softmax), values), 0.0)
        amounts = (probs * (2.0**31 / tl.sum(probs, 1))[:, None] + 0.5).to(tl.uint32)
        target = tl.sum(amounts, 1).to(tl.float32) * tl.where(filters.is_valid & has_top_p, filters.nucleus_fraction, 0)
        in_nucleus = flag_prefix(float_to_key(values), amounts, target.to(tl.uint32) + 1, key_range)
        is_kept &= in_nucleus | (has_top_p == 0)[:, None]
    return is_kept & (float_to_key(values) >= unpack_key(filters.floor_key)[:, None])


@triton.jit
def find_first_maximum(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values, 1)[:, None], ids, MAX_ID), 1)


@triton.jit
def pop_first_maximum(keys: tl.tensor, ids: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The id of each row's first token, and the keys without it."""
    token = find_first_maximum(keys, ids)
    return token, tl.where(ids == token[:, None], MIN_KEY, keys)


@triton.jit
def select_value(values: tl.tensor, ids: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(ids == token[:, None], values, -INF), 1)


@triton.jit
def find_last_kept(values: tl.tensor, ids: tl.tensor, is_kept: tl.tensor) -> tl.tensor:
    """The id of each row's last kept token, or 0 if it has none."""
    lowest = tl.min(tl.where(is_kept, values, INF), 1)
    return tl.max(tl.where(is_kept & (values == lowest[:, None]), ids, 0), 1)


@triton.jit
def sample_registers(
    values: tl.tensor, ids: tl.tensor, stream: tl.tensor, filters: Filters, key_range: KeyRange
) -> tl.tensor:
    """Gumbel-max sampling. A winner outside top-k or top-p is rejected, together with every token after it."""
    k, has_top_p = filters.k, filters.nucleus_fraction < 1
    if reduce_any(k != 1) == 0:
        return find_first_maximum(values, ids)
    if reduce_any((k > 1) & has_top_p):  # top-p is a fraction of the top k, so only it needs their cutoff
        values = tl.where(flag_top_k(values, k, key_range), values, -INF)
    probs = compute_prob(to_column_softmax(filters.softmax), values)
    floor = tl.where(k == 1, filters.softmax.row_max, unpack_value(filters.floor_key))
    scores = tl.where(values >= floor[:, None], probs / compute_noise(stream[:, None], ids), -1.0)
    token = find_first_maximum(scores, ids)
    is_pending = filters.is_valid & ((k > 0) | has_top_p)
    if reduce_any(is_pending):
        limit = filters.nucleus_fraction * tl.sum(probs, 1)
        keys = float_to_key(values)
        while reduce_any(is_pending):  # a rejected row loses at least one token in each round
            key = tl.max(tl.where(ids == token[:, None], keys, MIN_KEY), 1)
            is_ahead = keys + (ids < token[:, None]).to(tl.int32) > key[:, None]
            sum_ahead = tl.sum(tl.where(is_ahead, probs, 0.0), 1)
            is_pending &= ((sum_ahead >= limit) & (sum_ahead > 0)) | ((k > 0) & (sum_flagged(is_ahead, None) >= k))
            if reduce_any(is_pending):
                scores = tl.where(is_ahead | (is_pending == 0)[:, None], scores, -1.0)
                token = find_first_maximum(scores, ids)
    return token


@triton.jit
def sort_descending(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A bitonic sort of the first `count` integers of each row. The rest must be no greater than any of those."""
    flat = tl.ravel(values)  # Triton gathers a vector through shared memory, and a matrix with far more instructions
    indices = tl.arange(0, values.numel)
    columns = indices & (values.shape[1] - 1)
    run_length = 1
    while run_length < count:
        stride = run_length
        run_length *= 2
        while stride > 0:
            other = tl.gather(flat, indices ^ stride, 0)
            keeps_greater = ((columns & stride) == 0) == ((columns & run_length) == 0)
            flat = tl.where((flat > other) == keeps_greater, flat, other)
            stride >>= 1
    return tl.reshape(flat, values.shape)


@triton.jit
def count_at_most(ascending: tl.tensor, targets: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many of each row's first `count - 1` values are at most each of `targets [rows, m]`, by binary search."""
    if targets.numel == 1:  # as a matrix, the row would get the layout of `targets`, and be in one thread
        passed = tl.sum((tl.ravel(ascending) <= tl.reshape(targets, [])).to(tl.int32), 0)
        return tl.full([1, 1], tl.minimum(passed, count - 1), tl.int32)
    elif targets.shape[1] == 1:
        return tl.minimum(tl.sum((ascending <= targets).to(tl.int32), 1)[:, None], count - 1)
    else:
        return search_rows(ascending, targets, count)


@triton.jit
def search_rows(ascending: tl.tensor, targets: tl.tensor, count: tl.tensor) -> tl.tensor:
    flat, flat_targets = tl.ravel(ascending), tl.ravel(targets)
    row_starts = tl.arange(0, targets.numel) // targets.shape[1] * ascending.shape[1]
    counts = tl.zeros([targets.numel], tl.int32)
    step = tl.full([], ascending.shape[1] // 2, tl.int32)
    while step > 0:
        if step < count:
            passes = (tl.gather(flat, row_starts + counts + (step - 1), 0) <= flat_targets) & (counts + step < count)
            counts += tl.where(passes, step, 0)
        step >>= 1
    return tl.reshape(counts, targets.shape)
