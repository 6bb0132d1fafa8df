"""Keeps a loop's penalty counts on the device, so that a step's cost does not grow with the text."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments.extra_filters import ExtraFilters
from .._filters.chain import mask_logits
from .._filters.distribution import resolve_request, sample_and_score, score_tokens
from .._ops import primitives
from .._ops.assertions import assert_valid_rows
from .._ops.backends import select_backend, uses_kernels
from .._ops.internals import is_plain
from .._request import PADDING, Adjustments, Request, RngState, mark_invalid
from .._sampler_math import append_tokens
from .._sampler_state import COUNT_SHIFT, IN_PROMPT, MAX_COUNT, TokenHistory, allocate_history, flag_vectors


def sample_stateless(
    request: Request, rng_state: RngState, mode: str, top_n: int | None, filters: ExtraFilters | None = None
) -> Sequence[Tensor]:
    """The tokens, followed by the logprobs, top tokens and top logprobs unless `top_n` is None."""
    if top_n is None:
        return [primitives.sample_tokens(resolve_request(request, filters, rng_state), rng_state)]
    return sample_and_score(request, filters, rng_state, mode, top_n)


def extend_generated(request: Request, new_tokens: Tensor) -> Request:
    """The stateless form of a step: the request with `new_tokens [rows, n]` added to its penalties, if it has any."""
    adjustments = request.adjustments
    if adjustments is None or adjustments.generated is None:
        return request
    generated = torch.cat([adjustments.generated, new_tokens], 1)
    return request._replace(adjustments=adjustments._replace(generated=generated))


def find_valid_rows(results: Sequence[Tensor]) -> Tensor:
    """Logprobs are NaN wherever the token is -1, and in "raw" mode also if a banned token's logit is NaN."""
    return results[0] != PADDING if len(results) == 1 else results[1] <= math.inf


class PenaltyHistory:
    """Samples the consecutive steps of one loop. Every request has the same `generated` and `prompt`, or none."""

    def __init__(self) -> None:
        self._history: TokenHistory | None = None
        self._step_count = 0
        self._lists_all_chunks = False

    def sample_step(
        self,
        request: Request,
        rng_state: RngState,
        mode: str,
        top_n: int | None,
        get_new_tokens: Callable[[], Tensor],
        filters: ExtraFilters | None = None,
    ) -> Sequence[Tensor]:
        """`sample_stateless` after `extend_generated`. `get_new_tokens` returns the earlier steps' tokens."""
        logits, adjustments, index = request.logits, request.adjustments, self._step_count
        self._step_count += 1
        if adjustments is None or adjustments.generated is None:
            return sample_stateless(request, rng_state, mode, top_n, filters)
        may_overflow = adjustments.generated.shape[1] + index >= MAX_COUNT
        if may_overflow or not is_plain(logits) or (index and self._history is None):
            self._history = None
            return sample_stateless(extend_generated(request, get_new_tokens()), rng_state, mode, top_n, filters)

        has_invalid_id = None
        if self._history is None:
            self._history, has_invalid_id = _count_tokens(adjustments.generated, adjustments.prompt, logits.shape[1])
        # On the CPU the stateless call raises the error, since it can name the row and the cause.
        raises_on_host = request.raise_on_invalid and logits.is_cpu
        stateful = request._replace(
            adjustments=adjustments._replace(generated=None, prompt=None),
            raise_on_invalid=request.raise_on_invalid and not raises_on_host,
        )
        if filters is not None or mode == "adjusted":  # composed of primitives that take no history
            if index:
                results = _sample_adjusted_copy(stateful, self._history, rng_state, mode, top_n, filters)
            else:  # this validates the penalties
                results = sample_stateless(request, rng_state, mode, top_n, filters)
            self._record_tokens(self._history, results[0], logits)
        else:
            results = select_backend(logits).sample_with_history(stateful, rng_state, self._history, mode, top_n)
        if has_invalid_id is not None:
            if stateful.raise_on_invalid:
                assert_valid_rows(has_invalid_id, "an id in penalties is not -1 or in the vocabulary")
            results = [
                mark_invalid(result, has_invalid_id if result.ndim == 1 else has_invalid_id.unsqueeze(1))
                for result in results
            ]
        if raises_on_host and _has_marked_rows(results):
            return sample_stateless(extend_generated(request, get_new_tokens()), rng_state, mode, top_n, filters)
        return results

    def _record_tokens(self, history: TokenHistory, tokens: Tensor, logits: Tensor) -> None:
        """Add `tokens [rows]` to the history, which `sample_with_history` would do itself."""
        tokens = tokens.unsqueeze(1)
        if not uses_kernels(logits):
            append_tokens(history, torch.arange(len(tokens), device=tokens.device), tokens)
            return
        # On a GPU, reading every entry takes less time than the many operations that would extend the chunk lists.
        if not self._lists_all_chunks:
            chunk_count = history.chunk_list.shape[1]
            history.chunk_flags.fill_(0xFF)
            history.chunk_list.copy_(torch.arange(chunk_count, device=tokens.device))
            history.chunk_counts.fill_(chunk_count)
            self._lists_all_chunks = True
        history.entries.scatter_add_(1, tokens.clamp(min=0), (tokens != PADDING).int() << COUNT_SHIFT)


def _sample_adjusted_copy(
    request: Request,
    history: TokenHistory,
    rng_state: RngState,
    mode: str,
    top_n: int | None,
    filters: ExtraFilters | None,
) -> Sequence[Tensor]:
    """`sample_stateless` on a copy of the logits that has all adjustments, with the penalties of `history`."""
    raw = Request(request.logits, raise_on_invalid=request.raise_on_invalid)
    logits, adjustments = request.logits, request.adjustments or Adjustments()
    if adjustments.dense_bias is not None or adjustments.bias_ids is not None:
        logits = mask_logits(raw._replace(adjustments=adjustments))
        adjustments = adjustments._replace(bitmask=None, dense_bias=None, bias_ids=None, bias_values=None)
    logits = select_backend(logits).apply_history(raw._replace(logits=logits, adjustments=adjustments), history)
    # A single CPU row uses a generator's numbers differently if it has no adjustments.
    needs_adjustments = rng_state.generator is not None and len(logits) == 1
    adjusted = request._replace(logits=logits, adjustments=Adjustments() if needs_adjustments else None)
    if top_n is None or mode != "raw":
        return sample_stateless(adjusted, rng_state, mode, top_n, filters)
    [tokens] = sample_stateless(adjusted, rng_state, mode, None, filters)
    return tokens, *score_tokens(raw, tokens, mode, top_n)


def _count_tokens(generated: Tensor, prompt: Tensor | None, vocab_size: int) -> tuple[TokenHistory, Tensor]:
    """The history of the tables `[rows, n]`, and whether each row has an id out of range. No host sync is needed."""
    history = allocate_history(len(generated), vocab_size, generated.device)
    has_invalid_id = generated.new_zeros(len(generated), dtype=torch.bool)
    tables: Any = (prompt, IN_PROMPT, "amax"), (generated, 1 << COUNT_SHIFT, "sum")
    for ids, value, reduction in tables:
        if ids is not None and ids.shape[1]:
            columns = ids.clamp(0, vocab_size - 1)
            is_token = (columns == ids).int()
            has_invalid_id |= ((columns != ids) & (ids != PADDING)).any(1)
            history.entries.scatter_reduce_(1, columns, is_token * value, reduction)
            history.chunk_flags.bitwise_or_(flag_vectors(columns, is_token, history.chunk_flags.shape[1]))
    history.chunk_list.copy_(history.chunk_flags.argsort(1, descending=True))
    history.chunk_counts.copy_(history.chunk_flags.count_nonzero(1))
    return history, has_invalid_id


def _has_marked_rows(results: Sequence[Tensor]) -> bool:
    return not find_valid_rows(results).all()
