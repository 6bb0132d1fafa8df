"""Sampling from a sharded vocabulary."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from .._arguments.extra_filters import FilterOrder, make_extra_filters
from .._arguments.request import make_request
from .._arguments.seeds import make_rng_state
from .._arguments.settings import Bias, FloatSetting, IntSetting, OnInvalid, Penalties
from .._filters.distribution import get_noise_temperature, resolve_request
from .._ops import primitives
from .._ops.internals import is_tracing
from .._request import CHUNK_SIZE, Request, RngState, get_named_settings, get_working_dtype
from ._agreement import check_agreement, report_failure
from ._shards import Shard, check_shard, find_group, gather_from_ranks

# The most candidates that a rank sends for each row. A larger `top_k` gathers the logits.
MAX_CANDIDATES = 1024
# The settings that depend on nothing outside a row's top k. Any other, a new one included, gathers the logits.
_TOP_K_SETTINGS = ("temperature", "top_k", "top_p", "min_p")


def sample(
    shard: Tensor,
    *,
    vocab_start: int | None = None,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    temperature: FloatSetting = 1.0,
    top_k: IntSetting | None = None,
    top_p: FloatSetting | None = None,
    min_p: FloatSetting | None = None,
    top_n_sigma: FloatSetting | None = None,
    typical_p: FloatSetting | None = None,
    epsilon_cutoff: FloatSetting | None = None,
    eta_cutoff: FloatSetting | None = None,
    xtc_probability: FloatSetting | None = None,
    xtc_threshold: FloatSetting = 0.1,
    filter_order: FilterOrder = "sequential",
    bitmask: Tensor | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    seed: IntSetting | None = None,
    position: IntSetting | None = None,
    stream_index: IntSetting | None = None,
    generator: torch.Generator | None = None,
    on_invalid: OnInvalid = "raise",
) -> Tensor:
    """Draw the tokens that :func:`fastsample.sample` draws from the full rows, given this rank's columns.

    Every rank of the group must make the call, with the same batch shape, dtype and settings.

    Args:
        shard: This rank's logits ``[..., n]``, or a DTensor ``[..., V]`` that is sharded on its last dimension.
        vocab_start: The id of the shard's first column. Not needed for a DTensor. Default: None.
        vocab_size: V. Columns past it are padding. A DTensor needs it only if it is padded. Default: None.
        group: The process group. Default: a DTensor's group, or else the default group.
        temperature, top_k, top_p, min_p: As in :func:`fastsample.sample`. Default: off.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask, bias, penalties: As in :func:`fastsample.sample`, for the full vocabulary. Default: None.
        seed, position, stream_index, generator: As in :func:`fastsample.sample`. Without a seed, the first rank's
            generator determines the tokens. Default: None.
        on_invalid: As in :func:`fastsample.sample`. Default: ``"raise"``.

    Returns:
        The token ids, int64 ``[...]``, the same on every rank.

    Raises:
        TypeError: If an argument has the wrong type on every rank.
        ValueError: On every rank, if the ranks' arguments differ, any rank's are invalid, or the shards do not cover
            each id exactly once. On CUDA, the ranks with valid arguments trigger a device-side assertion instead.

    Example:
        >>> import fastsample.distributed
        >>> torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        >>> fastsample.distributed.sample(torch.tensor([[0.0, 2.0, 1.0]]), vocab_start=0, vocab_size=3, top_k=1)
        tensor([1])
        >>> torch.distributed.destroy_process_group()
    """
    group = find_group(shard, group)
    try:
        local = check_shard(shard, vocab_start, vocab_size, group)
        placeholder = local.make_placeholder()
        request = make_request(placeholder, temperature, top_k, top_p, min_p, bitmask, bias, penalties, on_invalid)
        filters = None
        if not (
            top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
            and filter_order == "sequential"
        ):
            filters = make_extra_filters(
                placeholder,
                top_n_sigma,
                typical_p,
                epsilon_cutoff,
                eta_cutoff,
                xtc_probability,
                xtc_threshold,
                filter_order,
            )
        noise_temperature = get_noise_temperature(request, filters)
        rng_state = make_rng_state(placeholder, seed, position, generator, noise_temperature, stream_index)
    except Exception as error:
        return report_failure(error, shard, group)
    local = local._replace(logits=local.logits.detach())
    extra_settings = {} if filters is None else filters._asdict()
    if seed is None:
        rng_state = rng_state.resolve_seed()
        agreement = check_agreement(local, request, extra_settings, rng_state.seed)
        rng_state = rng_state._replace(seed=agreement.seed)
    else:
        agreement = check_agreement(local, request, extra_settings | rng_state._asdict())
    if not placeholder.numel():
        return primitives.sample_tokens(request, rng_state) + agreement.status

    active_settings = [name for name, value in get_named_settings(request).items() if value is not None]
    active_settings += extra_settings
    k = 1 if not isinstance(request.temperature, Tensor) and request.temperature == 0 else request.top_k
    if isinstance(k, int) and k <= MAX_CANDIDATES and all(name in _TOP_K_SETTINGS for name in active_settings):
        logits = _gather_candidates(*_select_local_topk(local, k), local, agreement.status)
    elif active_settings == ["temperature"]:
        logits = _gather_candidates(
            *_sample_local_token(local, request.temperature, rng_state), local, agreement.status
        )
    else:
        # A sum over zero padding gathers uneven shards without the host having to know the other ranks' widths.
        logits = pad(local.logits, (local.start, local.vocab_size - local.start - local.logits.shape[-1]))
        logits = (logits + agreement.status if is_tracing() else logits).contiguous()
        dist.all_reduce(logits, group=group)
    return primitives.sample_tokens(resolve_request(request._replace(logits=logits), filters, rng_state), rng_state)


def _sample_local_token(shard: Shard, temperature: float | Tensor, rng_state: RngState) -> tuple[Tensor, Tensor]:
    """The logit and id `[..., 1]` of the shard's draw. Noise depends on the id, so the row's draw is some shard's."""
    logits, start = shard.logits, shard.start
    if not logits.shape[-1]:
        return _select_local_topk(shard, 1)
    first_id = start - start % CHUNK_SIZE
    aligned = pad(logits, (start - first_id, 0), value=-math.inf) if start > first_id else logits
    request = Request(aligned, temperature, raise_on_invalid=False)
    indices = primitives.sample_tokens(request, rng_state._replace(first_id=first_id)).unsqueeze(-1)
    columns = (indices + (first_id - start)).clamp_min(0)
    # A shard without a draw may hold a NaN, which makes the row invalid, or only -inf, which does not.
    return torch.where(indices < 0, logits.amax(-1, True), logits.gather(-1, columns)), columns + start


def _select_local_topk(shard: Shard, k: int) -> tuple[Tensor, Tensor]:
    """Exactly k logits and ids, padded with the id `vocab_size`. A NaN ranks first, so every rank receives it."""
    count = min(k, shard.logits.shape[-1])
    values, columns = primitives.select_topk(shard.logits, count, True, False)
    return pad(values, (0, k - count)), pad(columns + shard.start, (0, k - count), value=shard.vocab_size)


def _gather_candidates(values: Tensor, ids: Tensor, shard: Shard, status: Tensor) -> Tensor:
    """Full rows that are -inf except at every rank's candidates. They give the same token as the true rows."""
    logits, dtype = shard.logits, get_working_dtype(shard.logits)
    value_words = values.to(dtype).flatten().view(torch.int32)
    message = torch.cat([value_words, ids.flatten().int()])
    gathered = gather_from_ranks(message + status if is_tracing() else message, shard.group)
    all_values = gathered[:, : len(value_words)].contiguous().flatten().view(dtype).view(-1, *values.shape)
    all_ids = gathered[:, len(value_words) :].reshape(-1, *ids.shape).long()
    rows = logits.new_full((*logits.shape[:-1], shard.vocab_size + 16), -math.inf)  # 16 more keep the rows aligned
    rows.scatter_(-1, all_ids.movedim(0, -2).flatten(-2), all_values.movedim(0, -2).flatten(-2).to(logits.dtype))
    return rows[..., : shard.vocab_size]
