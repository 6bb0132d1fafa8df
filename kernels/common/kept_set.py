"""The kept set of a long row: top-k, then top-p of what that keeps, then min-p."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .chunk_stats import ThreadMaxima, estimate_nucleus_cutoff, sum_chunk_probs
from .keys import INF, MAX_PACKED_KEY, MIN_PACKED_KEY, unpack_value
from .lists import THREAD_COUNT, UNLISTED, load_listed_keys, make_thread_indices
from .portable import find_min, sum_to_scalar
from .probs import Softmax, compute_kept_prob, compute_log_prob, get_finite_cutoff
from .rows import CUTOFF_WORD, ROW_MAX_WORD, SCALE_WORD, SUM_EXP_WORD, Row, locate_header
from .selection import select_cutoff
from .settings import Filters
from .small_topk import CANDIDATE_COUNT, MAX_SMALL_K, list_top_tokens, rank_list

MIN_FINITE_THREADS = tl.constexpr(64)  # a row with fewer finite thread maxima is sparse enough to list whole

TOP_K, TOP_P, MIN_P = map(tl.constexpr, range(3))

# The filters that are searched for when the kept set has more than CANDIDATE_COUNT tokens.
NO_SEARCH = tl.constexpr(0)  # k must be from 1 to MAX_SMALL_K
SEARCH_TOP_K = tl.constexpr(1)  # `sample_gumbel_max` applies top-p, and `sum_exp` is that of the top k
SEARCH_ALL = tl.constexpr(2)


class KeptSet(NamedTuple):
    """If `is_ranked`, those of `packed_keys` that the cutoff keeps. Otherwise all tokens that it keeps."""

    is_ranked: Any
    packed_keys: Any
    ranks: Any
    cutoff_key: Any
    sum_exp: Any


class Distribution(NamedTuple):
    """The softmax over the tokens that the cutoff keeps. An invalid row's `sum_exp` is NaN."""

    softmax: Softmax
    cutoff_key: Any
    sum_exp: Any


@triton.jit
def find_kept_set(
    row: Row, thread_maxima: ThreadMaxima, filters: Filters, total: tl.tensor, is_exact: tl.tensor, SEARCH: tl.constexpr
) -> KeptSet:
    """`total` is the row's sum of probs, which is used only without top-k.

    Only if `is_exact` is the cutoff sure to be the last kept token, and `sum_exp` to exclude what min-p drops.
    """
    softmax, k, floor_key = filters.softmax, filters.k, filters.floor_key
    if SEARCH == NO_SEARCH:
        cutoff_key, count = list_top_tokens(row, thread_maxima, k, get_finite_cutoff(softmax.row_max))
        sum_exp = total
    else:
        cutoff_key, sum_exp, count = list_likely_tokens(row, thread_maxima, filters, total, is_exact, SEARCH)
    is_ranked = True if SEARCH == NO_SEARCH else count <= CANDIDATE_COUNT
    packed_keys, ranks, sum_ahead = make_empty_candidates()
    if is_ranked:
        ranked = rank_list(row, count, cutoff_key, softmax)
        packed_keys, ranks, sum_ahead = ranked.packed_keys, ranked.ranks, ranked.sum_ahead
    step = 0
    while step <= (MIN_P if SEARCH == SEARCH_ALL else TOP_P):
        # Above `sum_exp` if top-p is off, or if min-p is tighter.
        nucleus = filters.nucleus_fraction * tl.where(k > 0, sum_exp, total)
        is_needed = tl.where(step == TOP_P, nucleus <= sum_exp, is_exact & (floor_key >= cutoff_key))
        is_needed = tl.where(step == TOP_K, k > 0, is_needed)
        if is_ranked:
            if is_needed & (step == TOP_K):
                packed_keys = tl.where(ranks < k, packed_keys, MIN_PACKED_KEY)
                sum_exp = sum_to_scalar(compute_kept_prob(softmax, cutoff_key, packed_keys))
            elif step == TOP_P:
                packed_keys = tl.where((sum_ahead < nucleus) | (ranks == 0), packed_keys, MIN_PACKED_KEY)
        elif SEARCH != NO_SEARCH:
            if SEARCH == SEARCH_TOP_K:
                is_needed = step == TOP_K
            if is_needed:
                # Above 0, since an empty bracket would reach a target of 0 and the search would never end.
                target = tl.where(step == TOP_P, tl.maximum(nucleus, 1e-30), INF).to(tl.float64)
                target = tl.where(step == TOP_K, k.to(tl.float64), target)
                cutoff_key = tl.where(step == MIN_P, floor_key, cutoff_key)
                by_probability = step == TOP_P if SEARCH == SEARCH_ALL else tl.full([], 0, tl.int1)
                # One call in a loop, since each inlined copy takes seconds to compile.
                last, sum_exp, count = select_cutoff(row, softmax, target, by_probability, cutoff_key, sum_exp, count)
                cutoff_key = tl.maximum(cutoff_key, last)
                packed_keys, ranks, sum_ahead = make_empty_candidates()  # frees their registers during the search
        step += 1
    return KeptSet(is_ranked, packed_keys, ranks, tl.maximum(cutoff_key, floor_key), sum_exp)


@triton.jit
def list_likely_tokens(
    row: Row, thread_maxima: ThreadMaxima, filters: Filters, total: tl.tensor, is_exact: tl.tensor, SEARCH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """List a small superset of the kept set, if the chunk statistics give one.

    Returns a cutoff that contains the kept set, its sum of probs (without top-k), and the list's length or UNLISTED.
    """
    softmax, k, nucleus_fraction = filters.softmax, filters.k, filters.nucleus_fraction
    finite_key = get_finite_cutoff(softmax.row_max)
    unlisted = tl.full([], UNLISTED, tl.int32)
    # Top-p is a fraction of all the top k, so min-p may shorten the list only without top-k.
    loosest_key = tl.where(k > 0, finite_key, filters.floor_key)
    estimate = loosest_key
    should_list = (k > 0) | (nucleus_fraction < 1) | is_exact
    if (k == 0) & (nucleus_fraction < 1):  # no prob exceeds 1, so a large sum means a nucleus too wide to list
        should_list = nucleus_fraction * total < row.chunk_count // 2
    if k > MAX_SMALL_K:
        should_list = tl.sum((thread_maxima.maxima > -INF).to(tl.int32), 0) < MIN_FINITE_THREADS
    if should_list == 0:
        return finite_key, total, unlisted
    if SEARCH == SEARCH_ALL:
        if (k == 0) & (nucleus_fraction < 1):
            estimate = tl.maximum(loosest_key, estimate_nucleus_cutoff(row, softmax, total, nucleus_fraction))
    cutoff_key, count = list_top_tokens(row, thread_maxima, tl.where(k <= MAX_SMALL_K, k, 0), estimate)
    if count > row.workspace.capacity:
        return finite_key, total, unlisted
    sum_exp = total
    if SEARCH == SEARCH_ALL:
        if k == 0:
            sum_exp = sum_listed_probs(row, softmax, count)
            if (sum_exp < nucleus_fraction * total) & (estimate != loosest_key):
                return finite_key, total, unlisted
    return cutoff_key, sum_exp, count


@triton.jit
def sum_listed_probs(row: Row, softmax: Softmax, count: tl.tensor) -> tl.tensor:
    sums = tl.zeros([THREAD_COUNT], tl.float64)
    start = 0
    while start < count:
        packed_keys = load_listed_keys(row, count, start + make_thread_indices(4 * THREAD_COUNT))[1]
        sums += tl.sum(compute_kept_prob(softmax, MIN_PACKED_KEY + 1, packed_keys), 0).to(tl.float64)
        start += 4 * THREAD_COUNT
    return sum_to_scalar(sums.to(tl.float32))


@triton.jit
def make_empty_candidates() -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    packed_keys = tl.full([CANDIDATE_COUNT], MIN_PACKED_KEY, tl.int64)
    return packed_keys, tl.zeros([CANDIDATE_COUNT], tl.int32), tl.zeros([CANDIDATE_COUNT], tl.float32)


@triton.jit
def find_distribution(
    row: Row, thread_maxima: ThreadMaxima, filters: Filters, is_exact: tl.tensor, is_needed: tl.tensor
) -> Distribution:
    """Triton cannot inline early returns into a branch, so the caller passes its condition as `is_needed`."""
    if (filters.is_valid & is_needed) == 0:
        return Distribution(
            filters.softmax, tl.full([], MAX_PACKED_KEY, tl.int64), tl.full([], float("nan"), tl.float32)
        )
    total = 0.0
    if filters.k == 0:
        total = sum_chunk_probs(row, filters.softmax, None)
    kept = find_kept_set(row, thread_maxima, filters, total, is_exact, SEARCH_ALL)
    cutoff_key, sum_exp = kept.cutoff_key, kept.sum_exp
    if kept.is_ranked:
        sum_exp = sum_to_scalar(compute_kept_prob(filters.softmax, cutoff_key, kept.packed_keys))
        cutoff_key = find_min(tl.where(kept.packed_keys >= cutoff_key, kept.packed_keys, MAX_PACKED_KEY))
    return Distribution(filters.softmax, cutoff_key, sum_exp)


@triton.jit
def compute_logprobs(kept: Distribution, packed_keys: tl.tensor) -> tl.tensor:
    logprobs = compute_log_prob(kept.softmax, unpack_value(packed_keys)) - tl.log(kept.sum_exp)
    return tl.where(packed_keys >= kept.cutoff_key, logprobs, -INF)


@triton.jit
def store_distribution(row: Row, kept: Distribution) -> None:
    tl.store(locate_header(row, CUTOFF_WORD, tl.int64), kept.cutoff_key)
    tl.store(locate_header(row, ROW_MAX_WORD, tl.float32), kept.softmax.row_max)
    tl.store(locate_header(row, SCALE_WORD, tl.float32), kept.softmax.scale)
    tl.store(locate_header(row, SUM_EXP_WORD, tl.float32), kept.sum_exp)


@triton.jit
def load_distribution(row: Row) -> Distribution:
    row_max = tl.load(locate_header(row, ROW_MAX_WORD, tl.float32))
    softmax = Softmax(row_max, tl.load(locate_header(row, SCALE_WORD, tl.float32)))
    cutoff_key = tl.load(locate_header(row, CUTOFF_WORD, tl.int64))
    return Distribution(softmax, cutoff_key, tl.load(locate_header(row, SUM_EXP_WORD, tl.float32)))
