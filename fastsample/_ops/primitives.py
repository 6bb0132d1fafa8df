"""The functions that both backends have: the signature, meaning and result shapes of each.

A backend gets at least one row, in tensors that have their own memory, and autograd does not record its operations. It
returns new, contiguous tensors. An invalid row gets -1 or NaN or, with `raise_on_invalid`, an error or an assertion.
The derivatives are registered in `fastsample/_autograd/`.
"""

import torch
from torch import Tensor, int64

from .._request import Request, RngState, get_adjusted_dtype, get_working_dtype
from .dispatch import ResultSpecs, define_primitive
from .logprobs import run_logprobs, run_logprobs_backward

MODES = ("raw", "tempered", "filtered")


@define_primitive(marked_results=[0])
def sample_tokens(request: Request, rng_state: RngState, /) -> ResultSpecs:
    """One token for each row, by Gumbel-max sampling."""
    return [(request.logits.shape[:-1], int64)]


@define_primitive(4, marked_results=[1])
def sample_and_score(request: Request, rng_state: RngState, mode: str, top_n: int, /) -> ResultSpecs:
    """The tokens of `sample_tokens`, their logprobs under one of `MODES`, and the best `top_n` tokens with theirs."""
    leading, dtype = request.logits.shape[:-1], get_working_dtype(request.logits)
    return [(leading, int64), (leading, dtype), ((*leading, top_n), int64), ((*leading, top_n), dtype)]


@define_primitive(2, marked_results=[1])
def find_threshold(request: Request, /) -> ResultSpecs:
    """The logit and id of each row's last kept token."""
    return [(request.logits.shape[:-1], get_adjusted_dtype(request)), (request.logits.shape[:-1], int64)]


@define_primitive(marked_results=[0])
def apply_filters(request: Request, dtype: torch.dtype, as_probs: bool, /) -> ResultSpecs:
    """The logits with -inf outside the kept set or, with `as_probs`, the kept set's probabilities."""
    return [(request.logits.shape, dtype)]


@define_primitive(marked_results=[0])
def list_kept_tokens(request: Request, count: int, /) -> ResultSpecs:
    """The ids of the kept set, best first and padded with -1. `count` is the caller's `top_k`, and may exceed V."""
    return [((*request.logits.shape[:-1], count), int64)]


@define_primitive()
def compute_softmax(logits: Tensor, temperature: float | Tensor, dtype: torch.dtype, log: bool, /) -> ResultSpecs:
    """Softmax along the last dimension, at a positive temperature. NaN and infinities act as in torch."""
    return [(logits.shape, dtype)]


@define_primitive(2)
def select_topk(values: Tensor, k: int, largest: bool, is_sorted: bool = True, /) -> ResultSpecs:
    """The top values and indices along the last dimension. NaN is largest, and ties go to the lower index.

    Unless `is_sorted`, their order is unspecified but deterministic.
    """
    return [((*values.shape[:-1], k), values.dtype), ((*values.shape[:-1], k), int64)]


@define_primitive(marked_results=[0], max_ndim=2, is_random=True)
def sample_from_weights(
    weights: Tensor, count: int, replacement: bool, generator: torch.Generator | None, /
) -> ResultSpecs:
    """`count` indices drawn from each row of `weights`, which is `[V]` or `[B, V]`."""
    return [((*weights.shape[:-1], count), int64)]


@define_primitive(3, marked_results=[0], max_ndim=3)
def extend_beams(request: Request, scores: Tensor, n: int, /) -> ResultSpecs:
    """The scores, beams and tokens of the best `n` of `log_softmax(logits [B, W, V]) + scores [B, W]`."""
    shape = (scores.shape[0], n)
    return [(shape, scores.dtype), (shape, int64), (shape, int64)]


@define_primitive(2, marked_results=[1], max_ndim=3)
def verify_tokens(
    request: Request, rng_state: RngState, draft_tokens: Tensor, draft_logits: Tensor | None, /
) -> ResultSpecs:
    """The tokens `[B, n + 1]` and the number accepted `[B]`, for logits `[B, n + 1, V]`.

    Here a setting is 0-d, `[B]` or `[B, n + 1]`, and `generated` already holds the draft tokens before each slot.
    `rng_state` has a stream for each sequence, and slot j adds j to its position.
    """
    return [(request.logits.shape[:2], int64), (request.logits.shape[:1], int64)]


@define_primitive(4, marked_results=[0, 1], implementation=run_logprobs)
def compute_logprobs(
    request: Request, tokens: Tensor | None, with_entropy: bool, for_backward: bool, kept: Tensor | None = None, /
) -> ResultSpecs:
    """The logprobs of `tokens`, `[...]` or `[..., n]`, and on request each row's entropy, maximum and log-sum-exp.

    The only setting is the temperature: a logit x has the logprob `(x - row_max) / temperature - log_sum_exp`.
    With `kept [..., m]`, each row consists of those ids only. `log_sum_exp` is NaN for a padding or invalid row.
    """
    leading, dtype = request.logits.shape[:-1], get_working_dtype(request.logits)
    statistic = (leading, dtype) if for_backward else None
    logprobs = ((*leading, 0) if tokens is None else tokens.shape, dtype)
    return [logprobs, (leading, dtype) if with_entropy else None, statistic, statistic]


@define_primitive(implementation=run_logprobs_backward)
def compute_logprobs_backward(
    request: Request,
    tokens: Tensor | None,
    kept: Tensor | None,
    entropy: Tensor | None,
    row_max: Tensor,
    log_sum_exp: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor | None,
    /,
) -> ResultSpecs:
    """The gradient of the logits, from the arguments and results of `compute_logprobs` and the results' gradients."""
    return [(request.logits.shape, request.logits.dtype)]
