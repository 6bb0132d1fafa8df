"""Logprobs and entropy over a sharded vocabulary."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from .._api.logprobs import check_token_shape
from .._arguments.request import make_request
from .._arguments.settings import FloatSetting, OnInvalid
from .._arguments.tensors import check_values
from .._autograd.sharded import FIRST_DERIVATIVES_ONLY, REMOTE_TOKEN, attach_shard_gradient
from .._autograd.surrogates import detach_logits
from .._logprob_math import get_safe_temperature, is_skipped, merge_entropies, merge_parts, to_column
from .._ops import primitives
from .._ops.assertions import assert_valid_rows
from .._ops.internals import is_plain, is_tracing, is_transformed
from .._request import PADDING, Request, get_accumulation_dtype, get_working_dtype
from ._agreement import check_agreement, report_failure
from ._shards import check_shard, find_group, gather_from_ranks


def logprobs_and_entropy(
    shard: Tensor,
    tokens: Tensor,
    *,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    temperature: FloatSetting = 1.0,
    on_invalid: OnInvalid = "raise",
) -> tuple[Tensor, Tensor]:
    """Compute :func:`fastsample.logprobs_and_entropy` of the full rows, given this rank's columns.

    Every rank of the group must make the call, with the same tokens and temperature. The backward pass gives each rank
    the gradient of its shard, without communication.

    Args:
        shard, vocab_start, vocab_size, group: As in :func:`fastsample.distributed.sample`.
        tokens: Ids in the full vocabulary, ``[...]`` or ``[..., n]``. A token of -1 or -100 gives 0.
        temperature: A number or one for each row. Default: 1.0.
        on_invalid: As in :func:`fastsample.logprobs`. Default: ``"raise"``.

    Returns:
        The logprobs, shaped like ``tokens``, and the entropy ``[...]``, the same on every rank.

    Raises:
        TypeError: As in :func:`fastsample.distributed.sample`.
        ValueError: As in :func:`fastsample.distributed.sample`, or if ``temperature`` requires a gradient.
        RuntimeError: Under ``torch.func``, forward mode or ``create_graph=True``.

    Example:
        >>> import fastsample.distributed
        >>> torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        >>> shard, tokens = torch.zeros(1, 4), torch.tensor([3])
        >>> fastsample.distributed.logprobs_and_entropy(shard, tokens, vocab_start=0, vocab_size=4)
        (tensor([-1.3863]), tensor([1.3863]))
        >>> torch.distributed.destroy_process_group()
    """
    group = find_group(shard, group)
    try:
        local = check_shard(shard, vocab_start, vocab_size, group)
        request = make_request(local.make_placeholder(), temperature, on_invalid=on_invalid)
        tokens = check_values("tokens", tokens, request.logits, torch.int64)
        check_token_shape(tokens, request.logits)
        if isinstance(request.temperature, Tensor) and request.temperature.requires_grad and torch.is_grad_enabled():
            raise ValueError("temperature must not require a gradient: only logits get one")
    except Exception as error:
        placeholder = report_failure(error, shard, group).float()
        return placeholder.new_zeros(tokens.shape) + placeholder.sum(), placeholder
    if is_transformed(local.logits):
        raise RuntimeError(FIRST_DERIVATIVES_ONLY)
    agreement = check_agreement(local, request, {"tokens": tokens})

    ids = tokens if tokens.ndim == local.logits.ndim else tokens.unsqueeze(-1)
    local_request = request._replace(logits=local.logits, raise_on_invalid=False)
    columns = ids - local.start
    is_local = (columns >= 0) & (columns < local.logits.shape[-1])
    message = _compute_local_statistics(detach_logits(local_request), columns, is_local)
    parts = gather_from_ranks(message + agreement.status if is_tracing() else message, group).movedim(0, -1)
    logprobs, entropy, row_max, log_sum_exp = _merge_statistics(parts, agreement.starts, ids, request)
    logprobs = logprobs.view(tokens.shape)
    if is_plain(local.logits) and not local.logits.requires_grad:
        return logprobs, entropy
    columns = torch.where(is_local, columns, torch.where(is_skipped(ids), PADDING, REMOTE_TOKEN))
    return attach_shard_gradient(local_request, columns.view(tokens.shape), [logprobs, entropy, row_max, log_sum_exp])


def _compute_local_statistics(request: Request, columns: Tensor, is_local: Tensor) -> Tensor:
    """`[..., 3 + n]`: the shard's maximum, log-sum-exp and entropy, and the logprobs of its tokens within it."""
    if not request.logits.shape[-1]:
        request = request._replace(logits=pad(request.logits, (0, 1), value=-math.inf))
    local_tokens = columns.masked_fill(~is_local, 0)
    logprobs, entropy, row_max, log_sum_exp = primitives.compute_logprobs(request, local_tokens, True, True)
    # A shard that holds only -inf is an invalid row to the primitive. Here it is a part with probability 0.
    statistics = torch.stack([row_max, log_sum_exp.nan_to_num(), entropy.nan_to_num()], -1)
    logprobs = logprobs.masked_fill(~is_local | logprobs.isnan(), -math.inf)
    return torch.cat([statistics, logprobs], -1).to(get_accumulation_dtype(logprobs))


def _merge_statistics(parts: Tensor, starts: Tensor, ids: Tensor, request: Request) -> tuple[Any, ...]:
    """The results of `compute_logprobs` for the full rows, from the local statistics `[..., 3 + n, ranks]`."""
    dtype, vocab_size = get_working_dtype(request.logits), request.logits.shape[-1]
    part_max, part_log_sum_exp, part_entropies = parts[..., :3, :].unbind(-2)
    is_ignored = is_skipped(ids)
    is_out_of_range = (((ids < 0) | (ids >= vocab_size)) & ~is_ignored).any(-1)
    if request.raise_on_invalid:
        assert_valid_rows(is_out_of_range, f"a token is not -1, -100 or from 0 to {vocab_size - 1}")
    # The shards' maxima form a short row that is valid, padding or invalid exactly when the full row is.
    short_rows = part_max.to(dtype).masked_fill(is_out_of_range.unsqueeze(-1), math.nan).contiguous()
    short_logprobs, short_entropy, _, short_log_sum_exp = primitives.compute_logprobs(
        request._replace(logits=short_rows), torch.where(is_ignored, PADDING, 0), True, True
    )
    is_unscored = short_log_sum_exp.isnan()

    temperature = to_column(request.temperature, part_max)
    # All of a greedy row's probability is on the first shard that holds its maximum.
    max_starts = torch.where(part_max == part_max.amax(-1, True), starts, vocab_size)
    part_max = part_max.masked_fill((max_starts != max_starts.amin(-1, True)) & (temperature == 0), -math.inf)
    row_max, log_sum_exp, part_logprobs = merge_parts(part_max, part_log_sum_exp, get_safe_temperature(temperature))
    logprobs = (parts[..., 3:, :] + part_logprobs.unsqueeze(-2)).amax(-1).to(dtype)
    entropy = merge_entropies(part_entropies, part_logprobs).squeeze(-1).to(dtype)
    return (
        torch.where(is_unscored.unsqueeze(-1) | is_ignored, short_logprobs, logprobs),
        torch.where(is_unscored, short_entropy, entropy),
        row_max.squeeze(-1).to(dtype),
        log_sum_exp.squeeze(-1).to(dtype).masked_fill(is_unscored, math.nan),
    )
