"""Backend calls that together compile every kernel variant that a set of features can launch."""

from collections.abc import Callable, Iterator, Set
from functools import partial
from typing import Any

import torch
from torch import Tensor, float32, int64

from .._request import NO_RNG_STATE, Adjustments, Request, get_adjusted_dtype
from .._sampler_state import allocate_history, allocate_state
from .beam_step import extend_beams
from .extra_filters import count_prefix, find_sigma_floor, find_typical_band, match_prefix
from .filters import apply_filters, find_threshold
from .kept_tokens import list_kept_tokens
from .logprobs import KEPT_SIZES, compute_logits_gradient, compute_logprobs
from .multinomial import sample_from_weights
from .reduction import MAX_COLLECTED_K, MAX_SHORT_ROW_AT_LARGE_K, MAX_SMALL_K, plan_collection
from .sample import sample_tokens
from .sample_with_logprobs import sample_and_score
from .sampler import apply_history, bind_sampler, sample_with_history
from .softmax import MAX_REGISTER_ROW, MIN_FUSED_ROW_COUNT, compute_softmax
from .topk import MAX_POPPED_K, MIN_SPLIT_WIDTH, SORT_SIZES, select_topk
from .verify_draft import verify_tokens

type Calls = Iterator[Callable[[], object]]

_MAX_DISTINCT_SIZE = 2**21 + 8  # longer rows have no variants of their own


def list_warmup_calls(vocab_size: int, dtype: torch.dtype, device: torch.device, features: Set[str]) -> Calls:
    """The slowest variants to compile come first."""
    if vocab_size > _MAX_DISTINCT_SIZE:
        vocab_size = _MAX_DISTINCT_SIZE + vocab_size % 8
    for logits in _make_layouts(vocab_size, dtype, device):
        if "sampler" in features:
            yield from _list_sampler_calls(logits, features)
        for adjustments in _list_adjustments(logits) if "adjustments" in features else (None,):
            for settings in _list_settings(vocab_size):
                request = Request(logits, adjustments=adjustments, raise_on_invalid=False, **settings)
                yield from _list_sampling_calls(request, features)
        if "extra_filters" in features:
            yield from _list_extra_filter_calls(logits, "adjustments" in features)
        if "softmax" in features:
            yield from _list_softmax_calls(logits)
        if features & {"topk", "logprobs", "beam", "training"}:
            yield from _list_topk_calls(logits)
        if features & {"logprobs", "beam", "training"}:
            yield from _list_scoring_calls(logits, "training" in features)
        if "multinomial" in features:
            generator = torch.Generator(device)
            for count, replacement in ((1, False), (2, True), (2, False), (MAX_POPPED_K + 1, False)):
                yield partial(sample_from_weights, logits, min(count, vocab_size), replacement, generator)
        if "beam" in features:
            request = Request(logits.unsqueeze(1), raise_on_invalid=False)
            yield partial(extend_beams, request, logits.new_zeros((1, 1), dtype=float32), 1)
    yield from _list_derived_calls(vocab_size, dtype, device, features)


def _make_layouts(vocab_size: int, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A row off a 16-byte boundary is unaligned whatever its length."""
    padded = torch.ones(1, vocab_size + 1, dtype=dtype, device=device)
    return [padded[:, :-1], padded[:, 1:]] if vocab_size % 8 == 0 else [padded[:, 1:]]


def _list_adjustments(logits: Tensor) -> list[Adjustments | None]:
    ids = logits.new_zeros((1, 1), dtype=int64)
    return [Adjustments(generated=ids), Adjustments(bias_ids=ids, bias_values=ids.float()), None]


def _list_large_ks(vocab_size: int) -> list[int]:
    """One k for each capacity of the candidates, and one that is not collected."""
    plans = {k: plan_collection(vocab_size, k) for k in range(MAX_SMALL_K + 1, min(MAX_COLLECTED_K + 2, vocab_size))}
    return list({plan and plan.capacity: k for k, plan in plans.items()}.values())


def _list_settings(vocab_size: int) -> list[dict[str, Any]]:
    large_ks = [{"top_k": k} for k in reversed(_list_large_ks(vocab_size))]
    return [{"top_k": torch.tensor(1)}, *large_ks, {"top_k": 1}, {"top_p": 0.5}, {"temperature": 0.0}, {}]


def _list_sampling_calls(request: Request, features: Set[str]) -> Calls:
    logits, ids = request.logits, request.logits.new_zeros((1, 1), dtype=int64)
    if isinstance(request.top_k, Tensor):
        request = request._replace(top_k=ids[0] + 1)
    if features & {"sample", "adjustments", "speculative"}:
        yield partial(sample_tokens, request, NO_RNG_STATE)
    if "filters" in features:
        yield partial(find_threshold, request)
        yield partial(apply_filters, request, get_adjusted_dtype(request), False)
        yield partial(apply_filters, request, float32, True)
    if "logprobs" in features:
        yield from (
            partial(sample_and_score, request, NO_RNG_STATE, mode, 1) for mode in ("raw", "tempered", "filtered")
        )
        yield partial(sample_and_score, request, NO_RNG_STATE, "filtered", min(MAX_SMALL_K + 1, logits.shape[1]))
    if "training" in features and type(request.top_k) is int:
        yield partial(list_kept_tokens, request, request.top_k)
    if "speculative" in features and request.top_p is not None:
        adjustments = request.adjustments and Adjustments(generated=ids.expand(1, 2, 1))
        sequence = request._replace(logits=logits.expand(1, 2, -1), adjustments=adjustments)
        yield from (partial(verify_tokens, sequence, NO_RNG_STATE, ids, draft) for draft in (None, logits.unsqueeze(1)))


def _list_sampler_calls(logits: Tensor, features: Set[str]) -> Calls:
    vocab_size, slots = logits.shape[1], logits.new_zeros(1, dtype=int64)
    for mode, top_n in [("raw", None), ("raw", 1), ("filtered", min(MAX_SMALL_K + 1, vocab_size))]:
        run_step = bind_sampler(allocate_state(1, vocab_size, logits.device), vocab_size)
        yield partial(run_step, logits, slots, None, mode, top_n)
        if "adjustments" in features and (top_n is None or "logprobs" in features):  # a loop with penalties and a bias
            request = Request(logits, adjustments=_list_adjustments(logits)[1], raise_on_invalid=False)
            history = allocate_history(1, vocab_size, logits.device)
            yield partial(sample_with_history, request, NO_RNG_STATE, history, mode, top_n)
    yield from _list_part_calls(logits)
    yield from _list_part_calls(logits.float())


def _list_extra_filter_calls(logits: Tensor, with_adjustments: bool) -> Calls:
    ids, ones = logits.new_zeros(1, dtype=int64), logits.new_ones(1, dtype=float32)
    for adjustments in (None, *_list_adjustments(logits)[:with_adjustments]):
        request = Request(logits, adjustments=adjustments, raise_on_invalid=False)
        yield partial(find_sigma_floor, request, 1.0)
        yield partial(count_prefix, request, ones, ids)
    for values in (logits, logits.float()):  # adjusted logits are float32
        yield partial(find_typical_band, Request(values), ones, ones, ones)
    yield partial(sample_tokens, Request(ones.repeat(1, 2), raise_on_invalid=False), NO_RNG_STATE)  # XTC's decision
    yield partial(match_prefix, ids.expand(1, 2), ids)


def _list_softmax_calls(logits: Tensor) -> Calls:
    batches = [logits]
    if logits.shape[1] > MAX_REGISTER_ROW:
        batches.append(logits[:, : 2**16 + 8 + logits.shape[1] % 8].expand(MIN_FUSED_ROW_COUNT, -1))
    for batch in batches:
        for dtype in {logits.dtype, float32}:
            yield from (partial(compute_softmax, batch, 0.5, dtype, log) for log in (False, True))


def _list_topk_calls(values: Tensor) -> Calls:
    width = values.shape[1]
    ks = [1, *_list_large_ks(width)]
    if width <= MAX_SHORT_ROW_AT_LARGE_K:
        ks += [min(size, width) for size in SORT_SIZES]
    for k in dict.fromkeys(ks):
        yield from (partial(select_topk, values, k, True, is_sorted) for is_sorted in (False, True))
    yield from _list_part_calls(values)


def _list_part_calls(values: Tensor) -> Calls:
    """The parts of a row that `topk` splits can have either alignment."""
    if values.shape[1] >= MIN_SPLIT_WIDTH:
        for part in _make_layouts(MAX_SHORT_ROW_AT_LARGE_K, values.dtype, values.device):
            yield partial(select_topk, part, MAX_SMALL_K + 1, True, is_specialized=False)


def _list_scoring_calls(logits: Tensor, with_gradient: bool) -> Calls:
    request = Request(logits, raise_on_invalid=False)
    ids, ones = logits.new_zeros(1, dtype=int64), logits.new_ones(1, dtype=float32)
    for kept in (None, *(ids.expand(1, size) for size in KEPT_SIZES if with_gradient)):
        yield from (
            partial(compute_logprobs, request, ids, with_entropy, False, kept) for with_entropy in (False, True)
        )
        if with_gradient:
            gradient = torch.empty_like(logits)
            yield partial(compute_logits_gradient, request, ones, ones, None, ids, ones, ones, None, gradient, kept)


def _list_derived_calls(vocab_size: int, dtype: torch.dtype, device: torch.device, features: Set[str]) -> Calls:
    """For the rows that an operation makes from the logits: float32 copies, and rows of other lengths."""
    adjusts = bool(features & {"adjustments", "sampler"})
    (copy, *_) = _make_layouts(vocab_size, float32, device)
    if features & {"multinomial", "beam"} or (adjusts and features & {"logprobs", "training"}):
        yield from _list_topk_calls(copy)
    if adjusts and "logprobs" in features:
        yield from _list_scoring_calls(copy, False)
        for settings in _list_settings(vocab_size)[1:]:
            yield partial(apply_filters, Request(copy, raise_on_invalid=False, **settings), float32, False)
    if {"adjustments", "extra_filters"} <= features:  # a loop filters a copy that has its penalties
        yield partial(apply_history, Request(copy, raise_on_invalid=False), allocate_history(1, vocab_size, device))
        yield from _list_extra_filter_calls(copy, False)
        for settings in _list_settings(vocab_size):
            request = Request(copy, raise_on_invalid=False, **settings)
            yield from _list_sampling_calls(request, {"sample", "filters", "logprobs"})
    if {"sampler", "speculative"} <= features:
        request = Request(copy, top_k=torch.tensor(1), top_p=0.5, raise_on_invalid=False)
        yield from _list_sampling_calls(request, {"speculative"})
    if "beam" in features:
        yield from _list_softmax_calls(copy)  # under a mask
        for totals in _make_layouts(MAX_SHORT_ROW_AT_LARGE_K + 8, float32, device):  # of all of an entry's beams
            yield from (partial(select_topk, totals, k, True, is_specialized=False) for k in (1, MAX_SMALL_K + 1))
    if "training" in features:  # the logits of a kept list, and of several tokens
        for width in (16, 64, 256, 1024, 4096, 8192):
            for values in _make_layouts(width, dtype, device):
                request = Request(values, raise_on_invalid=False)
                yield partial(apply_filters, request, dtype, False, is_specialized=False)
                yield from list(_list_scoring_calls(values, True))[:3]
            for values in _make_layouts(width, float32, device):
                yield list(_list_scoring_calls(values, True))[2]
