"""Greedy selection and sampling for a single row on the CPU.

The overhead of each torch operation dominates at this size, so this path runs few of them and does the rest in Python.
An unseeded draw needs only the right distribution, so it inverts the CDF. A seeded draw must equal that of the general
path, so it defers to that path wherever float32 rounding could affect the token.
"""

import bisect
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from ..._request import DRAW_MARGIN, Request, RngState
from ..._rules import RULES
from .blocks import SCALAR_TYPES, SETTING_NAMES
from .chunks import CPU, compute_chunk_max, reduce_chunks
from .constants import get_constant
from .row_block import LOG2_E, MAX_CANDIDATES
from .row_topk import IdLister, select_unstable_row_topk, to_flat_list
from .scalar_noise import derive_stream, select_token_by_noise, select_token_in_row

_SEGMENT_SIZE = 256  # torch reduces segments of this length almost as fast as a whole row
_MAX_UNSEGMENTED_VOCAB = 8192
_MAX_DENSE_VOCAB = 2**18  # above this, Gumbel-max sampling is faster than exponentiating every logit
_MAX_LISTED_VALUES = 128  # up to this length, arithmetic on a list is faster than three tensor operations
_MAX_SEEDED_CANDIDATES = 256  # above this, tensor operations hash faster than Python
_TIE_SEARCH_TILE = 2**15  # bounds the memory of `nonzero` on a constant row
_MAX_DENSE_MAGNITUDE = 1e30  # of the row's maximum and the temperature; it rules out overflow in float32
_MIN_TEMPERATURE = torch.finfo(torch.float32).tiny  # the general path clamps a lower one
_TOP_P_TOLERANCE = 2e-5  # far above the error of a float32 cumulative probability


def try_sample_single_row(request: Request, rng_state: RngState) -> tuple[int | None, RngState]:
    """The token, or None if the request needs the general path. In that case no generator has advanced.

    The second result is `rng_state`, with numbers in place of a single row's tensors: they need less validation.
    """
    logits = request.logits
    vocab_size = logits.shape[-1]
    if logits.numel() != vocab_size or not logits.is_cpu:
        return None, rng_state
    fields: Any = rng_state
    seed, position, row_step, first_id, generator = fields
    if type(seed) is not int or type(position) is not int:
        seed = seed if type(seed) is int else seed.item()
        position = position if type(position) is int else position.item()
        if position < 0:
            return None, rng_state
        rng_state = tuple.__new__(RngState, (seed, position, row_step, first_id, generator))
    if logits.dtype is torch.float64 or request.adjustments is not None or first_id:
        return None, rng_state
    return _try_sample(request, rng_state, vocab_size), rng_state


def _try_sample(request: Request, rng_state: RngState, vocab_size: int) -> int | None:
    logits, temperature, top_k, top_p, min_p, _, _ = request
    generator = rng_state.generator
    if not SCALAR_TYPES.issuperset(map(type, (temperature, top_k, top_p, min_p))):
        scalar_request = _try_read_settings(request)
        if scalar_request is None or (scalar_request.temperature == 0 and generator is not None):
            return None  # a temperature of 0 in a tensor must still advance the generator
        return _try_sample(scalar_request, rng_state, vocab_size)
    if temperature == 0:
        return _find_argmax(logits.reshape(1, -1))
    if top_k is not None or (top_p is not None and vocab_size <= _MAX_SEEDED_CANDIDATES):
        max_count = _MAX_SEEDED_CANDIDATES if generator is None else MAX_CANDIDATES
        return _sample_sorted(logits, request, rng_state) if (top_k or vocab_size) <= max_count else None
    if vocab_size <= _MAX_LISTED_VALUES:
        return _sample_listed(to_flat_list(logits), request, rng_state)
    if vocab_size <= _MAX_UNSEGMENTED_VOCAB:
        return _sample_by_rejection(logits.reshape(-1), request, rng_state)
    if generator is None or top_p is not None or min_p is not None or vocab_size > _MAX_DENSE_VOCAB:
        return None
    return _sample_dense(logits.reshape(1, -1), temperature, generator)


def _try_read_settings(request: Request) -> Request | None:
    """The request with numbers in place of tensors, or None if one is out of range: the general path reports that."""
    settings = {}
    for name in SETTING_NAMES:
        if isinstance(setting := getattr(request, name), Tensor):
            value, rule = setting.item(), RULES[name]
            if not rule.low <= value <= rule.high or (name == "temperature" and 0 < value < _MIN_TEMPERATURE):
                return None
            is_off = value == rule.off or (name == "top_k" and not 0 < value < request.logits.shape[-1])
            settings[name] = None if is_off else value
    return request._replace(**settings)  # type: ignore[arg-type]


def _find_argmax(row: Tensor) -> int | None:
    start = 0
    if row.shape[1] > _MAX_UNSEGMENTED_VOCAB:
        start = int(compute_chunk_max(row, _SEGMENT_SIZE).argmax()) * _SEGMENT_SIZE  # NaN counts as the maximum
        row = row.narrow(1, start, min(_SEGMENT_SIZE, row.shape[1] - start))
    row_max, index = row.max(1)
    return start + int(index) if row_max.item() > -math.inf else None


def _sample_dense(row: Tensor, temperature: Any, generator: torch.Generator) -> int | None:
    """Draw a segment, and then a token within it."""
    logits = row.float()
    row_max = logits.amax()
    if not abs(row_max.item()) + temperature < _MAX_DENSE_MAGNITUDE:
        return None
    shifted = logits.sub(row_max) if logits is row else logits.sub_(row_max)
    probs = shifted.mul_(get_constant(LOG2_E / temperature, torch.float32)).exp2_()
    start = _draw_index(reduce_chunks(probs, torch.sum, _SEGMENT_SIZE)[0], generator) * _SEGMENT_SIZE
    return start + _draw_index(probs[0, start : start + _SEGMENT_SIZE], generator)


def _sample_listed(logits: list[float], request: Any, rng_state: RngState) -> int | None:
    """Sampling with no filter but min-p."""
    row_max = max(logits)
    probs = _compute_probs(logits, row_max, request.temperature)
    if math.isnan(sum(probs)):
        return None
    if request.min_p is not None:
        min_logit = _compute_min_logit(row_max, request)
        probs = [prob if logit >= min_logit else 0.0 for logit, prob in zip(logits, probs, strict=True)]
    if rng_state.generator is None:
        return select_token_in_row(_derive_row_stream(rng_state), probs, sum(probs))
    cumulative = list(itertools.accumulate(probs))
    return bisect.bisect_left(cumulative, _draw_uniform(rng_state.generator) * cumulative[-1])


def _sample_by_rejection(row: Tensor, request: Any, rng_state: RngState) -> int | None:
    """Draw from `row [V]`. If top-p drops the token, draw again from the tokens that rank before it."""
    generator, logits = rng_state.generator, row.double()
    probs = logits.div(get_constant(request.temperature, torch.float64)).softmax(0)
    if request.min_p is not None:
        probs.masked_fill_(logits < _compute_min_logit(logits.max().item(), request), 0.0)
    total = 1.0 if request.min_p is None else probs.sum().item()
    while True:  # each rejection removes at least one token, and the first in rank is never rejected
        if generator is None:
            token = select_token_in_row(_derive_row_stream(rng_state), probs, total)
        else:
            token = _draw_index(probs, generator)
        if token is None or request.top_p is None:
            return token
        logit = logits[token]
        is_preceding = logits > logit
        torch.ge(logits[:token], logit, out=is_preceding[:token])
        total = probs.mul_(is_preceding).sum().item()
        excess = total - request.top_p * (1 - DRAW_MARGIN)
        if generator is None and abs(excess) < _TOP_P_TOLERANCE:
            return None
        if excess <= 0:
            return token


def _sample_sorted(row: Tensor, request: Any, rng_state: RngState) -> int | None:
    """Apply the filters to the sorted candidates of `row [1, ..., 1, V]`, and draw one of those that remain."""
    vocab_size, temperature, generator = row.shape[-1], request.temperature, rng_state.generator
    count = request.top_k or vocab_size
    # The extra candidates show whether ties cross the cutoff. A seeded draw needs all of their ids.
    extra_count = 6 + count // 4 if generator is None and row.dtype is not torch.float32 else 1
    top, list_ids = select_unstable_row_topk(row, min(count + extra_count, vocab_size))
    logits = to_flat_list(top)
    if count <= _MAX_LISTED_VALUES:
        probs = _compute_probs(logits[:count], logits[0], temperature)
        needs_sums = generator is not None or request.top_p is not None
        cumulative = list(itertools.accumulate(probs)) if needs_sums else probs[:1]
    else:
        normalized = top.flatten().double().div_(temperature).softmax(0)
        probs, cumulative = normalized.tolist() if generator is None else [], normalized.cumsum(0).tolist()
    if math.isnan(cumulative[0]):  # the maximum is not finite
        return None
    if request.top_p is not None:
        total = cumulative[count - 1]
        target, tolerance = total * request.top_p * (1 - DRAW_MARGIN), total * _TOP_P_TOLERANCE
        count = bisect.bisect_right(cumulative, target) + 1
        adjacent = cumulative[max(count - 2, 0) : count]
        if generator is None and any(abs(value - target) < tolerance for value in adjacent):
            return None
    if request.min_p is not None:
        min_logit = _compute_min_logit(logits[0], request)
        count = bisect.bisect_left(logits, True, hi=count, key=lambda logit: logit < min_logit)
    if generator is None:
        ids = _list_kept_ids(row, logits, list_ids, count)
        return select_token_by_noise(_derive_row_stream(rng_state), ids, probs)
    rank = bisect.bisect_left(cumulative, _draw_uniform(generator) * cumulative[count - 1])
    # The order of ties matters only if the cutoff splits those of the drawn token.
    if count < len(logits) and logits[rank] == logits[count]:
        return _list_kept_ids(row, logits, list_ids, count)[rank]
    return list_ids(rank, rank + 1)[0]


def _list_kept_ids(row: Tensor, logits: list[float], list_ids: IdLister, count: int) -> list[int]:
    """The ids of the first `count` ranks. Where the cutoff splits equal `logits`, the lowest ids are kept."""
    cutoff_logit = logits[count - 1]
    if count == len(logits) or logits[count] != cutoff_logit or cutoff_logit == -math.inf:
        return list_ids(0, count)
    start = logits.index(cutoff_logit)
    if logits[-1] < cutoff_logit:
        tied_ids = sorted(list_ids(start, start + logits.count(cutoff_logit)))
    else:
        tied_ids, row = [], row.flatten()
        for offset in range(0, len(row), _TIE_SEARCH_TILE):
            matches = (row[offset : offset + _TIE_SEARCH_TILE] == cutoff_logit).nonzero()
            tied_ids += [offset + index for index in matches[: count - start, 0].tolist()]
            if len(tied_ids) >= count - start:
                break
    return list_ids(0, start) + tied_ids[: count - start]


def _compute_probs(logits: list[float], row_max: float, temperature: float) -> list[float]:
    """Unnormalized. At least one is NaN if a logit is NaN or `row_max` is infinite."""
    scale, exp = 1 / temperature, math.exp
    return [exp((logit - row_max) * scale) for logit in logits]


def _compute_min_logit(row_max: float, request: Any) -> float:
    return row_max + math.log(request.min_p) * request.temperature


def _derive_row_stream(rng_state: Any) -> int:
    return derive_stream(rng_state.seed, rng_state.position)


def _draw_index(weights: Tensor, generator: torch.Generator) -> Any:
    """An index of `weights [n]` with probability proportional to its weight, or None if a weight is NaN."""
    cumulative = weights.cumsum(0, dtype=torch.float64)
    if math.isnan(total := cumulative[-1].item()):
        return None
    return int(torch.searchsorted(cumulative, _draw_uniform(generator) * total))


def _draw_uniform(generator: torch.Generator) -> float:
    """Above 0 and at most 1, so that a search of the CDF never stops at a probability of 0."""
    return 1 - torch.rand((), dtype=torch.float64, device=CPU, generator=generator).item()
