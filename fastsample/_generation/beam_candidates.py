"""One step of beam search: the best continuations of each prompt's beams, under the adjustments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._api.bitmask import unpack_bitmask
from .._ops import primitives
from .._ops.assertions import assert_condition
from .._request import PADDING, Adjustments, Request, get_working_dtype


def select_candidates(request: Request, beam_scores: Tensor, eos_count: int) -> Sequence[Tensor]:
    """The scores, parent beams and tokens `[B, n]` of the best continuations. Invalid logits give NaN scores."""
    logits, vocab_size, dtype = request.logits, request.logits.shape[1], get_working_dtype(request.logits)
    # Enough for every beam to continue, even if all the best tokens are EOS.
    count = beam_scores.shape[1] * min(1 + eos_count, vocab_size)
    if request.adjustments is None:
        beams = Request(logits.unflatten(0, beam_scores.shape), raise_on_invalid=False)
        return primitives.extend_beams(beams, beam_scores.to(dtype), count)

    # As in `beam_step`, logits of +inf share the row's probability. A plain log-softmax would give NaN.
    shifted = (logits - logits.amax(1, keepdim=True).to(dtype)).masked_fill_(logits == math.inf, 0.0)
    logprobs = primitives.compute_softmax(shifted, 1.0, dtype, True)
    _adjust_logprobs(logprobs, request.adjustments)
    all_scores = logprobs.view(*beam_scores.shape, -1).add_(beam_scores.unsqueeze(2)).flatten(1)
    scores, indices = primitives.select_topk(all_scores, count, True)
    return scores, indices // vocab_size, indices % vocab_size


def assert_valid_bias_ids(request: Request) -> None:
    """The checks that a backend makes of a sparse bias."""
    adjustments = request.adjustments or Adjustments()
    ids, values = adjustments.bias_ids, adjustments.bias_values
    if ids is None or values is None:
        return
    is_in_range = ids.clamp(PADDING, request.logits.shape[1] - 1) == ids
    assert_condition(is_in_range.all(), "bias ids must be below V, or -1 as padding")
    finite_ids = ids.masked_fill(values == -math.inf, PADDING).sort().values
    is_distinct = (finite_ids[:, 1:] != finite_ids[:, :-1]) | (finite_ids[:, 1:] == PADDING)
    assert_condition(is_distinct.all(), "a bias id is repeated, and only a ban (-inf) may repeat one")


def _adjust_logprobs(logprobs: Tensor, adjustments: Adjustments) -> None:
    """In place. Unlike in the backends, a row with no allowed token is valid here: its beam is dropped."""
    vocab_size, ids, values = logprobs.shape[1], adjustments.bias_ids, adjustments.bias_values
    if adjustments.dense_bias is not None:
        logprobs += adjustments.dense_bias
    if ids is not None and values is not None:
        logprobs.scatter_add_(1, ids.clamp(0, vocab_size - 1), values.where(ids != PADDING, 0))
    if adjustments.generated is not None:
        penalties = adjustments._replace(bitmask=None, dense_bias=None, bias_ids=None, bias_values=None)
        request = Request(logprobs, adjustments=penalties, raise_on_invalid=False)
        penalized = primitives.apply_filters(request, logprobs.dtype, False)
        torch.where(logprobs.isfinite(), penalized, logprobs, out=logprobs)
    if adjustments.bitmask is not None:
        logprobs.masked_fill_(~unpack_bitmask(adjustments.bitmask, vocab_size), -math.inf)
