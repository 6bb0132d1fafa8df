"""Rewrites a request and its extra filters as a request that a backend can serve.

A filter that keeps a prefix of the order becomes a per-row `top_k` if it is defined on logits, where it must be exact,
and a `min_p` if it is defined on probabilities. Typical-p and XTC can drop the best token, so they mask a copy of the
logits. A row in which a filter is off keeps its own settings, so its token does not depend on the other rows.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.extra_filters import EXTRA_SETTING_NAMES, ExtraFilters
from .._ops import extra_filters, primitives
from .._ops.assertions import assert_condition, assert_valid_rows
from .._ops.backends import uses_kernels
from .._ops.internals import is_plain
from .._ops.schemas import detach_arguments
from .._request import FILTER_MARGIN, PADDING, Request, get_adjusted_dtype, get_working_dtype, has_filters, scale_margin
from .._rules import RULES

_INVALID_TOP_K = -2
_MAX_LISTED_COUNT = 256  # up to this top_k, the torch backend lists the kept set faster than it counts a prefix


class TopChoices(NamedTuple):
    """The tokens that XTC may drop: those with at least `logit`, except `token`. Tensors are `[..., 1]`."""

    logit: Tensor
    token: Tensor
    probability: Tensor

    def drop_tokens(self, request: Request, is_dropped: Tensor | None = None) -> Request:
        """Apply XTC to the rows where `is_dropped [..., 1]`, or else to those with a probability above 0."""
        logits = request.logits
        logit = self.logit.where(self.probability > 0 if is_dropped is None else is_dropped, math.nan)
        masked = torch.where(logits >= logit, -math.inf, logits)
        scatter = masked.scatter_ if is_plain(masked) else masked.scatter  # vmap has no rule for the first
        return request._replace(logits=scatter(-1, self.token, logits.gather(-1, self.token)))


class _RowStatistics(NamedTuple):
    """Of the kept set, each `[...]`. They are NaN in an invalid row."""

    entropy: Any
    row_max: Tensor
    log_sum_exp: Tensor  # minus the logprob of the best token


def apply_extra_filters(request: Request, filters: ExtraFilters) -> tuple[Request, TopChoices | None]:
    """The request under every filter but XTC, and XTC's tokens. Masked logits keep their gradient."""
    request = _check_rows(request, filters)
    temperature, top_k, is_last = request.temperature, request.top_k, filters.is_temperature_last
    if is_last is False and type(temperature) is float and temperature == 0:
        return request, None
    sigma_count = None if filters.top_n_sigma is None else _count_within_sigma(request, filters.top_n_sigma)
    request = request._replace(temperature=_select_rows(is_last, 1.0, temperature, request), top_k=sigma_count)
    if top_k is not None:
        request = _apply_top_k(request, top_k, filters.is_joint)

    if filters.typical_p is not None:
        request = _apply_typical_p(request, filters.typical_p)
    if filters.epsilon_cutoff is not None:
        epsilon = _to_rows(filters.epsilon_cutoff, request)
        request = _raise_min_p(request, epsilon, _compute_statistics(request, False))
    if filters.eta_cutoff is not None:
        eta, statistics = _to_rows(filters.eta_cutoff, request), _compute_statistics(request, True)
        entropy = _stop_gradient(statistics.entropy)
        request = _raise_min_p(request, eta.minimum(eta.sqrt() / entropy.exp()), statistics)

    top_choices = None
    if filters.xtc_probability is not None:
        request = _mask_rows(request, _is_on("xtc_probability", filters.xtc_probability))
        top_choices = _find_top_choices(request, filters.xtc_probability, filters.xtc_threshold)
    if is_last is not False and has_filters(request):
        request = _convert_to_top_k(request, is_last)
    return request._replace(temperature=temperature), top_choices


def mask_logits(request: Request) -> Tensor:
    """The adjusted logits with -inf outside the kept set: the logits themselves if nothing changes them."""
    if request.adjustments is None and not has_filters(request):
        return request.logits
    return primitives.apply_filters(request, get_adjusted_dtype(request), False)


def invalidate_rows(request: Request, is_invalid: Tensor, requirement: str) -> Request:
    """Report the rows where `is_invalid`, which is 0-d or `[rows]`, or have them marked by a NaN temperature."""
    if not request.raise_on_invalid:
        return request._replace(temperature=_select_rows(is_invalid, math.nan, request.temperature, request))
    if is_plain(is_invalid):
        assert_valid_rows(_to_rows(is_invalid, request).expand(request.logits.shape[:-1]), f"its {requirement}")
    else:
        assert_condition(~is_invalid.any(), f"a row's {requirement}")
    return request


def _check_rows(request: Request, filters: ExtraFilters) -> Request:
    """Invalidate the rows whose per-row setting is out of range."""
    for name, value in zip(EXTRA_SETTING_NAMES, filters, strict=False):
        if not isinstance(value, Tensor):
            continue
        if value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} must not require a gradient: only logits get one. Detach it")
        rule = RULES[name]
        is_invalid = value.clamp(rule.low, rule.high) != value
        request = invalidate_rows(request, is_invalid, f"{name} must be {rule.requirement}")
    return request


def _count_within_sigma(request: Request, top_n_sigma: float | Tensor) -> Tensor:
    request = _detach_request(request)
    floor = extra_filters.find_sigma_floor(request, top_n_sigma)
    last_token = torch.full_like(floor, request.logits.shape[-1], dtype=torch.int64)
    count = extra_filters.count_prefix(request, floor, last_token).flatten()
    return _select_rows(_is_on("top_n_sigma", top_n_sigma), count, 0, request, torch.int64)


def _apply_top_k(request: Request, top_k: int | Tensor, is_joint: Any) -> Request:
    """Add the caller's `top_k` to a request whose own is that of top-n-sigma, or None."""
    if is_joint is not False and request.top_p is not None:
        if isinstance(top_k, Tensor):  # without top-k the orders are the same
            is_joint = (top_k > 0) & (top_k < request.logits.shape[-1]) & is_joint
        request = _convert_to_top_k(request, is_joint)
    count: Any = request.top_k
    if count is None:
        return request._replace(top_k=top_k)
    limited = count.clamp(max=top_k)
    if isinstance(top_k, Tensor):
        limited = torch.where((top_k == 0) | (top_k == -1), count, limited)
    return request._replace(top_k=torch.where(count == 0, top_k, limited))


def _convert_to_top_k(request: Request, is_on: Any) -> Request:
    """Replace the filters of the rows where `is_on` by the `top_k` that keeps the same tokens at any temperature."""
    count = _count_kept_tokens(_detach_request(request)).flatten()
    top_k = _select_rows(is_on, count, 0 if request.top_k is None else request.top_k, request, torch.int64)
    return _remove_filters(request, is_on)._replace(top_k=top_k)


def _count_kept_tokens(request: Request) -> Tensor:
    """An invalid row gets a count that is invalid as a `top_k`."""
    logits, top_k = request.logits, request.top_k
    can_list = request.adjustments is None and is_plain(logits) and not uses_kernels(logits)
    if can_list and type(top_k) is int and top_k <= _MAX_LISTED_COUNT:
        count = (primitives.list_kept_tokens(request, top_k) != PADDING).sum(-1)
        return count.masked_fill_(count == 0, _INVALID_TOP_K)
    logit, token = primitives.find_threshold(request)
    return extra_filters.count_prefix(request, logit, token).masked_fill(token < 0, _INVALID_TOP_K)


def _apply_typical_p(request: Request, typical_p: float | Tensor) -> Request:
    is_on = _is_on("typical_p", typical_p)
    if isinstance(request.temperature, Tensor):  # a greedy row has one token
        is_on = (request.temperature != 0) & is_on
    request = _mask_rows(request, is_on)
    logits, constant = request.logits, _detach_request(request).remove_filters()
    entropy, row_max, log_sum_exp = _compute_statistics(constant, True)
    # The target is above 0 so that the band holds a token.
    target = _to_unnormalized(_to_rows(typical_p, request), log_sum_exp).clamp(min=1e-30)
    low, high = extra_filters.find_typical_band(constant, row_max, log_sum_exp - entropy, target)
    if is_on is not True:  # no logit compares with NaN
        low, high = low.where(_to_rows(is_on, request), math.nan), high.where(_to_rows(is_on, request), math.nan)
    is_dropped = (logits < low.unsqueeze(-1)) | (logits > high.unsqueeze(-1))
    return request._replace(logits=torch.where(is_dropped, -math.inf, logits))


def _raise_min_p(request: Request, min_prob: Tensor, statistics: _RowStatistics) -> Request:
    """Also drop the tokens whose probability is below `min_prob`."""
    min_p = _to_unnormalized(min_prob, statistics.log_sum_exp).clamp(max=1).flatten()
    return request._replace(min_p=min_p if request.min_p is None else min_p.clamp(min=request.min_p))


def _find_top_choices(request: Request, probability: float | Tensor, threshold: float | Tensor) -> TopChoices:
    constant = _detach_request(request).remove_filters()
    statistics = _compute_statistics(constant, False)
    min_p = _to_unnormalized(_to_rows(threshold, request), statistics.log_sum_exp)
    logit, token = primitives.find_threshold(constant._replace(min_p=min_p.clamp(max=1).flatten()))
    # No logit compares with NaN, so XTC drops nothing if no token reaches the threshold, or if the row is greedy.
    is_unchanged = min_p > 1
    if isinstance(constant.temperature, Tensor):
        is_unchanged = is_unchanged | _to_rows(constant.temperature == 0, request)
    columns = logit.masked_fill(is_unchanged, math.nan), token.clamp(min=0), _to_rows(probability, request)
    return TopChoices(*[column.expand(token.shape).unsqueeze(-1) for column in columns])


def _compute_statistics(request: Request, with_entropy: bool) -> _RowStatistics:
    request = _detach_request(request)
    masked = Request(mask_logits(request), request.temperature, raise_on_invalid=request.raise_on_invalid)
    return _RowStatistics(*primitives.compute_logprobs(masked, None, with_entropy, True)[1:])


def _mask_rows(request: Request, is_on: Any) -> Request:
    """Write the adjustments into a copy of the logits, and also the filters of the rows where `is_on`."""
    logits = mask_logits(request if is_on is True else _remove_filters(request, ~is_on))
    return _remove_filters(request, is_on)._replace(logits=logits, adjustments=None)


def _remove_filters(request: Request, is_removed: Any) -> Request:
    if is_removed is True:
        return request.remove_filters()

    def disable_filter(value: Any, off: float, dtype: torch.dtype | None = None) -> Any:
        return None if value is None else _select_rows(is_removed, off, value, request, dtype)

    top_k, top_p, min_p = (
        disable_filter(request.top_k, 0, torch.int64),
        disable_filter(request.top_p, 1),
        disable_filter(request.min_p, 0),
    )
    return request._replace(top_k=top_k, top_p=top_p, min_p=min_p)


def _select_rows(condition: Any, first: Any, second: Any, request: Request, dtype: torch.dtype | None = None) -> Any:
    """The setting that is `first` where `condition` and `second` elsewhere. `dtype` defaults to the working dtype."""
    if not isinstance(condition, Tensor):
        return first if condition else second
    if not isinstance(first, Tensor) and not isinstance(second, Tensor):
        second = condition.new_full((), second, dtype=dtype or get_working_dtype(request.logits))
    return torch.where(condition, first, second)


def _is_on(name: str, value: float | Tensor) -> Any:
    return value != RULES[name].off if isinstance(value, Tensor) else True


def _to_rows(setting: Any, request: Request) -> Tensor:
    """A setting as a 0-d or `[...]` tensor, so that a number and a tensor get the same arithmetic."""
    logits = request.logits
    if not isinstance(setting, Tensor):
        return logits.new_full((), setting, dtype=get_working_dtype(logits))
    return setting.reshape(logits.shape[:-1]) if setting.ndim else setting


def _detach_request(request: Request) -> Request:
    return detach_arguments(request)[0]


def _stop_gradient(entropy: Tensor) -> Tensor:
    """`make_fx` and the decompositions drop a `detach`, but not a conversion to integers. An entropy is below 2**5."""
    return (entropy * 2.0**56).long().to(entropy.dtype) * 2.0**-56


def _to_unnormalized(probability: Tensor, log_sum_exp: Tensor) -> Tensor:
    """Less a margin, so that a token or a set that has exactly `probability` reaches it despite rounding."""
    return log_sum_exp.exp() * probability * (1 - scale_margin(FILTER_MARGIN, log_sum_exp.dtype))
