"""Sampling from the state of a `Sampler` or of a decoding loop. `_sampler_state.py` has the contract."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._request import CHUNK_SIZE, PADDING, Adjustments, Request, RngState, get_working_dtype
from .._sampler_math import (
    append_tokens,
    apply_entries,
    apply_penalties,
    combine_masks,
    find_live_rows,
    read_floats,
    read_integers,
    record_tokens,
)
from .._sampler_state import SamplerState, TokenHistory
from .common.blocks import map_blocks
from .logprobs import compute_logprobs
from .sample import sample_tokens
from .sample_with_logprobs import sample_and_score
from .topk import select_topk


def sample_with_history(
    request: Request, rng_state: RngState, history: TokenHistory, mode: str, top_n: int | None
) -> Sequence[Tensor]:
    adjusted = request._replace(logits=apply_history(request, history), adjustments=None)
    results = _sample_adjusted(adjusted, request.logits, rng_state, mode, top_n)
    with torch.inference_mode():
        append_tokens(history, torch.arange(len(results[0]), device=results[0].device), results[0].unsqueeze(1))
    return results


def apply_history(request: Request, history: TokenHistory) -> Tensor:
    logits, adjustments = request.logits, request.adjustments or Adjustments()
    if any(isinstance(value, Tensor) for value in adjustments):
        adjusted = _adjust_logits(request)  # a mask may come before the penalties, which leave -inf unchanged
    else:
        adjusted = _copy_logits(logits)
    slots = torch.arange(len(logits), device=logits.device)
    rows, indices, entries = _list_entries(history, slots, logits.shape[1])
    strengths = (
        value.take(rows) if isinstance(value, Tensor) and value.ndim else value
        for value in (adjustments.repetition, adjustments.presence, adjustments.frequency)
    )
    with torch.inference_mode():
        adjusted.put_(indices, apply_penalties(adjusted.take(indices), entries, *strengths))
    return adjusted


def bind_sampler(state: SamplerState, vocab_size: int) -> Callable[..., Sequence[Tensor | None]]:
    return functools.partial(_run_step, state)


def _run_step(
    state: SamplerState, logits: Tensor, slots: Tensor, bitmask: Tensor | None, mode: str, top_n: int | None
) -> Sequence[Tensor | None]:
    with torch.inference_mode():  # it reduces the overhead of the step's many small operations
        results = _advance_rows(state, logits, slots, bitmask, mode, top_n)
    outputs = [result.clone() for result in results]  # autograd and in-place updates reject inference tensors
    return (*outputs, None, None, None, None) if top_n is None else tuple(outputs)


def _advance_rows(
    state: SamplerState, logits: Tensor, slots: Tensor, bitmask: Tensor | None, mode: str, top_n: int | None
) -> Sequence[Tensor]:
    slots, is_live = find_live_rows(state, slots)
    rows = is_live.nonzero()[:, 0]
    if len(rows) == len(slots):
        results = _advance_live_rows(state, logits, slots, bitmask, mode, top_n)
    else:
        results = _make_marked_results(logits, top_n)
        if len(rows):
            live_bitmask = None if bitmask is None else bitmask[rows]
            live_results = _advance_live_rows(state, logits[rows], slots[rows], live_bitmask, mode, top_n)
            for result, live_result in zip(results, live_results, strict=True):
                result[rows] = live_result
    return results


def _make_marked_results(logits: Tensor, top_n: int | None) -> Sequence[Tensor]:
    tokens = logits.new_full(logits.shape[:1], PADDING, dtype=torch.int64)
    finished = torch.ones_like(tokens, dtype=torch.bool)
    if top_n is None:
        return tokens, finished
    logprobs, top_shape = torch.full_like(tokens, math.nan, dtype=get_working_dtype(logits)), (len(tokens), top_n)
    top_tokens, top_logprobs = tokens.new_full(top_shape, PADDING), logprobs.new_full(top_shape, math.nan)
    return tokens, finished, logprobs, tokens.clone(), top_tokens, top_logprobs


def _advance_live_rows(
    state: SamplerState, logits: Tensor, slots: Tensor, bitmask: Tensor | None, mode: str, top_n: int | None
) -> Sequence[Tensor]:
    integers = read_integers(state, slots)
    request = make_slot_request(state, logits, slots, bitmask)
    tokens, *scores = _sample_adjusted(request, logits, RngState(integers.seed, integers.position, 0), mode, top_n)
    is_live = torch.ones_like(slots, dtype=torch.bool)
    _, finished = record_tokens(state, slots, tokens.unsqueeze(1), is_live, bool(integers.bad_word_count.any()))
    if top_n is None:
        return tokens, finished

    logprobs, top_tokens, top_logprobs = scores
    if mode != "raw":
        logits = request.logits if request.adjustments is None else _adjust_logits(request)
    ranks = _rank_tokens(logits, tokens.masked_fill(logprobs.isnan(), PADDING))
    return tokens, finished, logprobs, ranks, top_tokens, top_logprobs


def make_slot_request(state: SamplerState, logits: Tensor, slots: Tensor, bitmask: Tensor | None) -> Request:
    """The slots' entries applied to the logits, under their settings. A feature that no row uses is left out."""
    floats, integers = read_floats(state, slots), read_integers(state, slots)
    rows, indices, entries = _list_entries(state.history, slots, logits.shape[1])
    if len(rows):
        logits, has_bias = _copy_logits(logits), bool(integers.has_bias.any())
        logits.put_(indices, apply_entries(state, slots.take(rows), logits.take(indices), entries, has_bias))
    if (integers.has_allowed_mask.bool() | (integers.position < integers.min_tokens)).any():
        by_position = None if bitmask is None else bitmask.unsqueeze(1)
        bitmask = combine_masks(state, slots, by_position, 1, logits.shape[1])[:, 0]

    def convert_filter(values: Tensor, off: float) -> Any:
        if (values == off).all():
            return None
        if values.is_floating_point():
            return values.to(get_working_dtype(logits))
        return int(values[0]) if (values == values[0]).all() else values

    return Request(
        logits,
        floats.temperature.to(get_working_dtype(logits)) if floats.temperature.any() else 0.0,
        convert_filter(integers.top_k, 0),
        convert_filter(floats.top_p, 1),
        convert_filter(floats.min_p, 0),
        None if bitmask is None else Adjustments(bitmask=bitmask),
        raise_on_invalid=False,
    )


def _copy_logits(logits: Tensor) -> Tensor:
    return logits.to(get_working_dtype(logits), copy=True, memory_format=torch.contiguous_format)


def _adjust_logits(request: Request) -> Tensor:
    """A copy of the logits under `request.adjustments`, as an inference tensor. Marked rows are NaN."""
    return map_blocks(request, lambda block: [block.logits])[0]


def _list_entries(history: TokenHistory, slots: Tensor, vocab_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The row, flat index into the logits and value of each nonzero entry. Only the listed chunks are read."""
    rows, chunks = history.chunk_flags[slots].nonzero(as_tuple=True)
    flat_chunks = slots[rows] * history.chunk_flags.shape[1] + chunks
    entries = history.entries.view(-1, CHUNK_SIZE).index_select(0, flat_chunks)
    nonzero = entries.view(-1).nonzero()[:, 0]
    listed = nonzero >> (CHUNK_SIZE.bit_length() - 1)  # the CPU's integer division is far slower
    chunk_offsets = rows * vocab_size + chunks * CHUNK_SIZE
    indices = chunk_offsets.index_select(0, listed) + (nonzero & (CHUNK_SIZE - 1))
    return rows.index_select(0, listed), indices, entries.view(-1).index_select(0, nonzero)


def _sample_adjusted(
    request: Request, raw_logits: Tensor, rng_state: RngState, mode: str, top_n: int | None
) -> Sequence[Tensor]:
    """`request.logits` may be an adjusted copy of `raw_logits`, which the "raw" mode scores."""
    if top_n is None:
        return (sample_tokens(request, rng_state),)
    if mode != "raw" or request.logits is raw_logits:
        return sample_and_score(request, rng_state, mode, top_n)
    tokens = sample_tokens(request, rng_state)
    ids = tokens.unsqueeze(1)
    if top_n:
        ids = torch.cat([ids, select_topk(raw_logits, top_n, True)[1]], 1)
    logprobs = compute_logprobs(Request(raw_logits, raise_on_invalid=request.raise_on_invalid), ids, False, False)[0]
    is_marked = (ids[:, :1] == PADDING) | logprobs[:, :1].isnan()
    return (
        tokens,
        logprobs[:, 0].masked_fill(is_marked[:, 0], math.nan),
        ids[:, 1:].masked_fill(is_marked, PADDING),
        logprobs[:, 1:].masked_fill(is_marked, math.nan),
    )


def _rank_tokens(logits: Tensor, tokens: Tensor) -> Tensor:
    """One more than the number of tokens with a higher logit, or with an equal logit and a lower id."""
    ranks = torch.full_like(tokens, PADDING)
    for row, token in enumerate(tokens.tolist()):
        if token != PADDING:
            lower_ids, logit, higher_ids = logits[row, :token], logits[row, token], logits[row, token:]
            ranks[row] = 1 + (lower_ids >= logit).count_nonzero() + (higher_ids > logit).count_nonzero()
    return ranks
