"""Extends the backends' logprobs and their gradient to `kept` lists and to several tokens a row."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _torch
from .._logprob_math import get_safe_temperature, is_skipped, scatter_columns, to_column
from .._request import MAX_FUSED_KEPT, PADDING, Request
from .assertions import assert_valid_rows
from .internals import is_plain


class KeptRows(NamedTuple):
    """Rows that hold only the kept logits, in order of id."""

    request: Request
    tokens: Tensor | None  # as indices into these rows
    columns: Tensor  # the id of each entry, clamped to the vocabulary


def run_logprobs(
    backend: ModuleType,
    request: Request,
    tokens: Tensor | None,
    with_entropy: bool,
    for_backward: bool,
    kept: Tensor | None = None,
) -> Any:
    """Implements the primitive `compute_logprobs`."""
    if kept is not None:
        if _is_fused(backend, tokens, kept):
            return backend.compute_logprobs(request, tokens, with_entropy, for_backward, kept)
        request, tokens, _ = gather_kept_rows(request, tokens, kept)
    return backend.compute_logprobs(request, tokens, with_entropy, for_backward)


def run_logprobs_backward(
    backend: ModuleType,
    request: Request,
    tokens: Tensor | None,
    kept: Tensor | None,
    entropy: Tensor | None,
    row_max: Tensor,
    log_sum_exp: Tensor,
    logprob_grad: Tensor,
    entropy_grad: Tensor | None,
    out: Tensor | None = None,
) -> Tensor:
    """Implements the primitive `compute_logprobs_backward`. `out` may be the logits."""
    logits = request.logits
    if out is None:
        out = logits.new_empty(logits.shape)
    if kept is not None and not _is_fused(backend, tokens, kept):
        request, tokens, columns = gather_kept_rows(request, tokens, kept)
        gradient = run_logprobs_backward(
            backend, request, tokens, None, entropy, row_max, log_sum_exp, logprob_grad, entropy_grad
        )
        scatter_columns(out.zero_(), columns, _sum_by_column(columns, gradient))
        return out

    def write_gradient(values: Tensor, token: Tensor, total_grad: Tensor, target: Tensor) -> Tensor:
        per_row = row_max, log_sum_exp, entropy, token, total_grad, total_grad, entropy_grad
        contiguous = [None if tensor is None else tensor.contiguous() for tensor in per_row]
        fused_arguments = () if kept is None else (kept,)
        backend.compute_logits_gradient(request._replace(logits=values), *contiguous, target, *fused_arguments)
        return target

    if tokens is not None and tokens.ndim == logits.ndim and tokens.shape[-1] == 1:
        tokens, logprob_grad = tokens.squeeze(-1), logprob_grad.squeeze(-1)
    if tokens is not None and tokens.ndim < logits.ndim:
        return write_gradient(logits, tokens, logprob_grad, out)
    no_token = torch.full_like(row_max, PADDING, dtype=torch.int64)
    if tokens is None or not tokens.shape[-1]:
        return write_gradient(logits, no_token, torch.zeros_like(row_max), out)

    # The tokens' columns are computed separately, so that each is rounded once however often its token is listed.
    total_grad = logprob_grad.masked_fill(is_skipped(tokens), 0.0).sum(-1)
    columns, order = tokens.clamp(0, logits.shape[-1] - 1).contiguous().sort()
    values = logits.gather(-1, columns).to(total_grad.dtype)
    token_grad = _sum_by_column(columns, logprob_grad.masked_fill(tokens < 0, 0.0).gather(-1, order))
    temperature = to_column(request.temperature, logits)
    has_gradient = (values > -math.inf) & ~log_sum_exp.isnan().unsqueeze(-1) & (temperature != 0)
    column_grad = torch.where(has_gradient, token_grad / get_safe_temperature(temperature), 0.0)
    column_grad += write_gradient(values, no_token, total_grad, torch.empty_like(values))
    scatter_columns(write_gradient(logits, no_token, total_grad, out), columns, column_grad)
    return out


def gather_kept_rows(request: Request, tokens: Tensor | None, kept: Tensor) -> KeptRows:
    """Gather the logits at `kept [..., n]`. Padding and repeated ids become -inf, and invalid rows NaN."""
    logits, vocab_size, count = request.logits, request.logits.shape[-1], kept.shape[-1]
    ids, _ = kept.contiguous().sort()
    columns = ids.clamp(0, vocab_size - 1)
    is_dropped = ids <= pad(ids, (1, -1), value=PADDING).clamp_min(PADDING)  # padding, or equal to the previous id
    values = logits.gather(-1, columns).masked_fill(is_dropped, -math.inf)
    if tokens is not None:
        token_ids = (tokens if tokens.ndim == logits.ndim else tokens.unsqueeze(-1)).contiguous()
        indices = torch.searchsorted(ids, token_ids).clamp_max(count - 1)
        listed_ids = ids.gather(-1, indices)
        if ids.is_cpu and is_plain(logits) and _are_all_tokens_kept(ids, token_ids, listed_ids, vocab_size):
            return KeptRows(Request(values, *request[1:]), indices.view_as(tokens), columns)

    is_padding = is_skipped(ids)
    invalid_rows = {
        f"a kept id is not -1 or from 0 to {vocab_size - 1}": ((columns != ids) & ~is_padding).any(-1),
        "its kept list is empty": is_padding.all(-1),
    }
    if tokens is not None:
        is_ignored = is_skipped(token_ids)
        is_missing = (listed_ids != token_ids) & ~is_ignored
        invalid_rows["a token is not in its kept list"] = is_missing.any(-1)
        if token_ids.shape[-1]:
            invalid_rows = {cause: is_invalid & ~is_ignored.all(-1) for cause, is_invalid in invalid_rows.items()}
        tokens = indices.masked_fill(is_ignored, PADDING).view(tokens.shape)
    for cause, is_invalid in invalid_rows.items():
        if request.raise_on_invalid:
            assert_valid_rows(is_invalid, cause)
        values = values.masked_fill(is_invalid.unsqueeze(-1), math.nan)
    return KeptRows(request._replace(logits=values), tokens, columns)


def _are_all_tokens_kept(ids: Tensor, token_ids: Tensor, listed_ids: Tensor, vocab_size: int) -> bool:
    """A quick test on the CPU that no row is invalid and no token is padding."""
    if not (token_ids.numel() and torch.equal(listed_ids, token_ids) and token_ids.min().item() >= 0):
        return False
    min_id, max_id = ids.aminmax()
    return min_id.item() >= PADDING and max_id.item() < vocab_size


def _is_fused(backend: ModuleType, tokens: Tensor | None, kept: Tensor) -> bool:
    """Whether the backend takes `kept` itself."""
    return backend is not _torch and kept.shape[-1] <= MAX_FUSED_KEPT and (tokens is None or tokens.ndim < kept.ndim)


def _sum_by_column(columns: Tensor, values: Tensor) -> Tensor:
    """Give every entry in a run of equal, sorted `columns` the sum of the run's values."""
    run_starts = torch.searchsorted(columns, columns)
    return torch.zeros_like(values).scatter_add_(-1, run_starts, values).gather(-1, run_starts)
