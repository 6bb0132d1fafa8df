"""Draws, probabilities and logprobs under the extra filters. XTC makes the distribution a mixture of two."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._arguments.extra_filters import ExtraFilters
from .._logprob_math import get_safe_temperature, scale_logits, to_column
from .._ops import primitives
from .._ops.schemas import detach_arguments
from .._request import MAX_VOCAB_SIZE, PADDING, Request, RngState, get_adjusted_dtype, get_working_dtype
from .chain import TopChoices, apply_extra_filters, invalidate_rows, mask_logits

# Past every vocabulary and the ids that `verify_draft` uses, so that XTC's decision has independent noise.
_XTC_FIRST_ID = 3 * MAX_VOCAB_SIZE


def get_noise_temperature(request: Request, filters: ExtraFilters | None) -> float | Tensor:
    """The `temperature` for `make_rng_state`. XTC needs noise even at 0 if the temperature comes after it."""
    is_random = filters is not None and filters.xtc_probability is not None and filters.is_temperature_last is not False
    return 1.0 if is_random else request.temperature


def resolve_request(request: Request, filters: ExtraFilters | None, rng_state: RngState) -> Request:
    """The request to draw from with `rng_state`, which also decides in which rows XTC applies."""
    if filters is None:
        return request
    return _apply_xtc(*apply_extra_filters(*detach_arguments(request, filters)), rng_state)


def resolve_kept_set(request: Request, filters: ExtraFilters | None, caller: str) -> Request:
    """The request whose kept set is that of `filters`. A random XTC has no single kept set."""
    if filters is None:
        return request
    probability = filters.xtc_probability
    requirement = f"xtc_probability must be 0 or 1 in {caller}, since any other gives a mixture of two kept sets"
    if isinstance(probability, Tensor):
        request = invalidate_rows(request, (probability != 0) & (probability != 1), requirement)
    elif probability not in (None, 1.0):
        raise ValueError(f"{requirement}; got {probability}. Use probs or sample")
    request, top_choices = apply_extra_filters(request, filters)
    return request if top_choices is None else top_choices.drop_tokens(request)


def compute_probs(request: Request, filters: ExtraFilters | None) -> Tensor:
    dtype = get_working_dtype(request.logits)
    request, top_choices = (request, None) if filters is None else apply_extra_filters(request, filters)
    probs = primitives.apply_filters(request, dtype, True)
    if top_choices is None:
        return probs
    return probs.lerp(primitives.apply_filters(top_choices.drop_tokens(request), dtype, True), top_choices.probability)


def sample_and_score(
    request: Request, filters: ExtraFilters | None, rng_state: RngState, mode: str, top_n: int
) -> Sequence[Tensor]:
    """The primitive `sample_and_score`, with extra filters and with the mode "adjusted"."""
    if mode == "adjusted":
        request, mode = _replace_adjusted_mode(request, filters)
    if mode == "adjusted" or (filters is not None and _needs_separate_scoring(filters, mode)):
        tokens, scored = sample_for_scoring(request, filters, rng_state, mode)
        return tokens, *score_tokens(scored, tokens, mode, top_n)
    if filters is not None:
        request, _ = apply_extra_filters(request, filters if mode == "filtered" else detach_arguments(filters)[0])
    return primitives.sample_and_score(request, rng_state, mode, top_n)


def sample_for_scoring(
    request: Request, filters: ExtraFilters | None, rng_state: RngState, mode: str
) -> tuple[Tensor, Request]:
    """The tokens, and the distribution of `mode` as logits and a temperature."""
    logits, temperature = request.logits, request.temperature if mode in ("tempered", "filtered") else 1.0
    if mode == "filtered":
        narrowed, top_choices = (request, None) if filters is None else apply_extra_filters(request, filters)
        resolved = _apply_xtc(narrowed, top_choices, rng_state)
        if top_choices is None:
            logits = primitives.apply_filters(narrowed, get_adjusted_dtype(narrowed), False)
        else:
            logits, temperature = _mix_logprobs(narrowed, top_choices), 1.0
    else:
        resolved = resolve_request(request, filters, rng_state)
        if mode != "raw":
            logits = mask_logits(request.remove_filters()._replace(temperature=1.0))
    scored = Request(logits, temperature, raise_on_invalid=request.raise_on_invalid)
    return primitives.sample_tokens(resolved, rng_state), scored


def score_tokens(scored: Request, tokens: Tensor, mode: str, top_n: int) -> tuple[Tensor, Tensor, Tensor]:
    """The logprobs of `tokens [...]`, and the best `top_n` tokens with theirs."""
    ids = tokens.unsqueeze(-1)
    if top_n:
        ids = torch.cat([ids, primitives.select_topk(scored.logits.detach(), top_n, True, True)[1]], -1)
    logprobs = primitives.compute_logprobs(scored, ids, False, False, None)[0]
    is_marked = (ids[..., :1] == PADDING) | logprobs[..., :1].isnan()
    top_logprobs = logprobs[..., 1:].masked_fill(is_marked, math.nan)
    is_padding = is_marked | (top_logprobs == -math.inf) if mode == "filtered" else is_marked
    top_tokens = ids[..., 1:].masked_fill(is_padding, PADDING)
    return logprobs[..., 0].masked_fill(is_marked[..., 0], math.nan), top_tokens, top_logprobs


def _replace_adjusted_mode(request: Request, filters: ExtraFilters | None) -> tuple[Request, str]:
    """An equivalent request and mode, if there is one that a backend serves without a copy of the logits."""
    temperature = request.temperature if type(request.temperature) is float else None
    if request.adjustments is None:
        return request, "raw"
    if temperature == 1:
        return request, "tempered"
    if temperature == 0 and filters is None and not isinstance(request.top_k, Tensor) and request.logits.shape[-1] > 1:
        return request._replace(temperature=1.0, top_k=1), "tempered"
    return request, "adjusted"


def _needs_separate_scoring(filters: ExtraFilters, mode: str) -> bool:
    """Whether the logits that are sampled from differ from those that `mode` scores."""
    return filters.xtc_probability is not None or (filters.typical_p is not None and mode != "filtered")


def _apply_xtc(request: Request, top_choices: TopChoices | None, rng_state: RngState) -> Request:
    """Draw the decision as one of two tokens."""
    if top_choices is None:
        return request
    probability = top_choices.probability
    outcomes = Request(torch.cat([1 - probability, probability], -1).log(), raise_on_invalid=False)
    decisions = primitives.sample_tokens(outcomes, rng_state._replace(first_id=_XTC_FIRST_ID))
    return top_choices.drop_tokens(request, decisions.unsqueeze(-1) == 1)


def _mix_logprobs(request: Request, top_choices: TopChoices) -> Tensor:
    """The log of `compute_probs`, without its underflow."""
    dtype, probability = get_working_dtype(request.logits), top_choices.probability
    divisor = get_safe_temperature(to_column(request.temperature, request.logits))
    terms = []
    for branch, weight in (request, 1 - probability), (top_choices.drop_tokens(request), probability):
        logits = primitives.apply_filters(branch, dtype, False)
        terms.append(scale_logits(logits, logits.detach().amax(-1, True), divisor).log_softmax(-1) + weight.log())
    # The gradient of logaddexp is NaN where both terms are -inf.
    is_dropped = terms[0].maximum(terms[1]) == -math.inf
    return terms[0].masked_fill(is_dropped, 0.0).logaddexp(terms[1]).masked_fill(is_dropped, -math.inf)
