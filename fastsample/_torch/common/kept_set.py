"""Computes the kept set. A row with a small top-k sorts its candidates; any other row searches for its cutoff."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._request import CHUNK_SIZE, FILTER_MARGIN, get_accumulation_dtype, has_filters, scale_margin
from .chunks import load_chunks
from .radix import select_by_radix
from .row_block import MAX_CANDIDATES, Cutoff, RowBlock, sum_rows
from .selection import select_stable_topk, try_select_distinct_topk

# Trial lower bounds for the top-p search, as multiples of the excluded probability divided by V. The first is always
# valid: V tokens below it cannot sum to the excluded probability.
_LOWER_BOUND_FACTORS = (1, 6, 36, 200, 1200)


class Candidates(NamedTuple):
    """Each row's highest logits in descending order, `[rows, n]`."""

    logits: Tensor
    ids: Tensor
    unnormalized_probs: Tensor  # 0 for a token that a filter drops
    dropped_masks: list[Tensor]  # one for each filter

    def drop_tokens(self, is_dropped: Tensor) -> None:
        self.dropped_masks.append(is_dropped)
        self.unnormalized_probs.masked_fill_(is_dropped, 0.0)

    def mask_logits(self) -> Tensor:
        """Set dropped logits to -inf. A probability of 0 does not identify them, since a kept token's may underflow."""
        for is_dropped in self.dropped_masks:
            self.logits.masked_fill_(is_dropped, -math.inf)
        return self.logits

    def find_cutoff(self) -> Cutoff:
        last = (self.mask_logits() > -math.inf).sum(1, keepdim=True).sub_(1)
        return Cutoff(self.logits.gather(1, last).to(self.unnormalized_probs.dtype), self.ids.gather(1, last))


def dispatch_rows(
    block: RowBlock, by_sort: Callable[..., Sequence[Tensor]], by_search: Callable[..., Sequence[Tensor]], *per_row: Any
) -> Sequence[Tensor]:
    """The results of `by_sort(block, *per_row)` for rows with few candidates, and of `by_search` for the others.

    The choice depends only on a row's settings, so its results do not depend on the other rows.
    """
    block = _normalize_settings(block)
    vocab_size = block.logits.shape[1]
    is_sorted = block.top_k is not None and block.top_k <= min(MAX_CANDIDATES, max(vocab_size - 1, 1))
    if block.top_p is not None and vocab_size <= MAX_CANDIDATES:
        is_sorted = is_sorted | (block.top_p < 1)
    if type(is_sorted) is bool:
        return by_sort(block, *per_row) if is_sorted else by_search(block, *per_row)
    searched_rows = is_sorted.logical_not().nonzero()[:, 0]
    if len(searched_rows) == len(is_sorted):
        return by_search(block, *per_row)
    results = by_sort(block, *per_row)
    if len(searched_rows):
        arguments = [argument[searched_rows] if isinstance(argument, Tensor) else argument for argument in per_row]
        parts = by_search(block.select_rows(searched_rows), *arguments)
        for result, part in zip(results, parts, strict=True):
            result[searched_rows] = part
    return results


def _normalize_settings(block: RowBlock) -> RowBlock:
    """Replace a temperature or top-p of 0 by a top-k of 1, and a per-row top-k that is off by the vocabulary size."""
    temperature, top_k, top_p = block.temperature, block.top_k, block.top_p
    if (type(temperature) is float and temperature == 0) or (type(top_p) is float and top_p == 0):
        return RowBlock(block.logits, block.chunk_max, block.row_max, block.is_extreme, top_k=1)
    if not (isinstance(temperature, Tensor) or isinstance(top_k, Tensor) or isinstance(top_p, Tensor)):
        return block
    vocab_size = block.logits.shape[1]
    if isinstance(top_k, Tensor):
        top_k = top_k.masked_fill(top_k <= 0, vocab_size).clamp_max_(vocab_size)
    for setting in (temperature, top_p):
        if isinstance(setting, Tensor) and not setting.all():
            top_k = torch.where(setting == 0, 1, vocab_size if top_k is None else top_k)
    if isinstance(temperature, Tensor):
        temperature = temperature.clamp_min(torch.finfo(temperature.dtype).tiny)
    return block._replace(temperature=temperature, top_k=top_k)


def select_candidates(block: RowBlock, margin: float) -> Candidates:
    """Apply top-k, then top-p, then min-p."""
    top_k = block.top_k
    is_per_row = isinstance(top_k, Tensor)
    count = int(top_k.masked_fill(top_k > MAX_CANDIDATES, 1).max()) if is_per_row else top_k or block.logits.shape[1]
    distinct = try_select_distinct_topk(block.logits, count, True) if count > 1 else None
    logits, ids = distinct or select_stable_topk(block.logits, count, block.chunk_max)
    probs = block.compute_exp(logits)
    candidates = Candidates(logits, ids, probs, [])
    if is_per_row:
        candidates.drop_tokens(torch.arange(count, device=top_k.device) >= top_k)
    if block.top_p is not None:
        cumulative = probs.cumsum(1)
        # A token is dropped if the tokens before it already exceed the target, so the first is always kept.
        candidates.drop_tokens(cumulative.sub(probs) > cumulative[:, -1:] * get_top_p_fraction(block, margin))
    if block.min_p is not None or block.is_extreme:
        candidates.drop_tokens(logits < compute_min_logit(block))
    return candidates


def get_top_p_fraction(block: RowBlock, margin: float) -> Any:
    """`top_p` less the relative `margin`, or infinity in rows where top-p is off."""
    fraction = block.top_p * (1 - scale_margin(margin, block.row_max.dtype))
    return fraction if type(fraction) is float else fraction.masked_fill_(block.top_p == 1, math.inf)


def compute_min_logit(block: RowBlock) -> Tensor:
    """The lowest logit that min-p and the rules for infinities keep, `[rows, 1]`."""
    row_max = block.row_max
    lowest_finite = torch.finfo(row_max.dtype).min
    if block.min_p is None:
        min_logit = torch.full_like(row_max, lowest_finite)
    else:
        wide_dtype = get_accumulation_dtype(row_max)
        offset = torch.as_tensor(block.min_p, dtype=wide_dtype, device=row_max.device).log() * block.temperature
        exact = (row_max.to(wide_dtype) + offset).clamp_min_(lowest_finite)
        min_logit = exact.to(row_max.dtype)
        min_logit = torch.where(min_logit < exact, min_logit.nextafter(row_max), min_logit)
    return min_logit.masked_fill_(row_max == math.inf, math.inf) if block.is_extreme else min_logit


def compute_min_p_cutoff(block: RowBlock) -> Cutoff:
    """Min-p keeps all ties, so the cutoff's token is the vocabulary size."""
    min_logit = compute_min_logit(block)
    return Cutoff(min_logit, torch.full_like(min_logit, block.logits.shape[1], dtype=torch.int64))


def search_top_k_cutoff(block: RowBlock) -> Cutoff:
    targets = torch.as_tensor(block.top_k, device=block.row_max.device).expand_as(block.row_max)
    targets = targets.to(get_accumulation_dtype(block.row_max)).masked_fill(targets >= block.logits.shape[1], math.inf)
    return _search_rows(block, torch.full_like(block.row_max, -math.inf), targets, by_probability=False)


def search_top_p_cutoff(
    block: RowBlock, cutoff: Cutoff, chunk_sum_exp: Tensor, sum_exp: Tensor, targets: Tensor
) -> Cutoff:
    """Restrict `cutoff` to the shortest prefix whose unnormalized probability reaches `targets`, out of `sum_exp`."""
    # The search starts at the highest trial bound for which the chunk statistics prove that the tokens below it sum to
    # at most the excluded probability.
    excluded = (sum_exp - targets) * 0.999  # a margin for rounding
    smallest_trial = (excluded.clamp_min(0) / block.logits.shape[1]).to(chunk_sum_exp.dtype)
    trials = smallest_trial * chunk_sum_exp.new_tensor(_LOWER_BOUND_FACTORS)
    max_probs, trial = block.compute_exp(block.chunk_max).unsqueeze(1), trials.unsqueeze(2)
    reaches_trial = torch.ge(max_probs, trial, out=max_probs.new_empty(*trials.shape, max_probs.shape[2]))
    sum_below = reaches_trial.mul_(-max_probs).add_(chunk_sum_exp.unsqueeze(1)).clamp_max_(trial * CHUNK_SIZE).sum(2)
    min_prob = (trials * (sum_below <= excluded)).amax(1, True).maximum(trials[:, :1])
    min_logit = min_prob.log_().mul_(block.temperature).add_(block.row_max).clamp_max_(block.row_max).fmax(cutoff.logit)
    return cutoff.combine_with(_search_rows(block, min_logit, targets, by_probability=True))


def search_cutoff(block: RowBlock) -> Cutoff | None:
    """The cutoff of all filters without sorting, or None if the rows keep every token that is not -inf."""
    if not has_filters(block) and not block.is_extreme:
        return None
    cutoff = compute_min_p_cutoff(block)
    top_k_cutoff = None if block.top_k is None else search_top_k_cutoff(block)
    if top_k_cutoff is not None:
        cutoff = cutoff.combine_with(top_k_cutoff)
    if block.top_p is None:
        return cutoff
    chunk_sum_exp = block.compute_chunk_sum_exp(top_k_cutoff)
    sum_exp = sum_rows(chunk_sum_exp)
    targets = sum_exp * get_top_p_fraction(block, FILTER_MARGIN)
    return search_top_p_cutoff(block, cutoff, chunk_sum_exp, sum_exp, targets)


def _search_rows(block: RowBlock, min_logits: Tensor, targets: Tensor, by_probability: bool) -> Cutoff:
    """Where each row's cumulative count or probability reaches its target. An infinite target keeps all tokens."""
    logits, vocab_size = block.logits, block.logits.shape[1]
    sources = torch.arange(len(targets), device=logits.device) if block.row_indices is None else block.row_indices
    is_chunk_needed = block.chunk_max >= min_logits
    columns = (column.flatten().tolist() for column in (sources, min_logits, block.row_max, targets))
    tokens = []
    for row, (source, min_logit, row_max, target) in enumerate(zip(*columns, strict=True)):
        if target == math.inf:
            tokens.append(vocab_size)
            continue
        compute_weights: Any = functools.partial(block.compute_exp, rows=row) if by_probability else torch.ones_like
        chunks = is_chunk_needed[row].nonzero().T
        if 5 * chunks.shape[1] * CHUNK_SIZE > vocab_size:
            tokens.append(select_by_radix(logits[source], min_logit, row_max, target, compute_weights))
        else:
            values, ids = load_chunks(logits[source : source + 1], chunks)
            tokens.append(int(ids[0, select_by_radix(values[0], min_logit, row_max, target, compute_weights)]))
    token = torch.tensor(tokens, device=logits.device)
    logit = logits[sources, token.clamp_max(vocab_size - 1)].to(block.row_max.dtype)
    return Cutoff(logit.masked_fill_(token == vocab_size, -math.inf).unsqueeze(1), token.unsqueeze(1))
