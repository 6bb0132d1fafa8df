"""Selects the next token."""

import torch
from torch import Tensor, strided

from .._arguments.extra_filters import FilterOrder, make_extra_filters
from .._arguments.request import ON_INVALID, make_on_invalid_error, make_request
from .._arguments.seeds import make_rng_state
from .._arguments.settings import Bias, FloatSetting, IntSetting, OnInvalid, Penalties
from .._arguments.tensors import LOGIT_DTYPES, check_logits
from .._filters.distribution import get_noise_temperature, resolve_request
from .._ops import primitives
from .._request import MAX_VOCAB_SIZE, NO_RNG_STATE, Request


def sample(
    logits: Tensor,
    *,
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
    """Draw one token from each row of logits.

    ``bitmask``, ``bias`` and ``penalties`` apply first, then ``top_n_sigma``, ``temperature``, ``top_k``, ``top_p``,
    ``min_p``, ``typical_p``, ``epsilon_cutoff``, ``eta_cutoff`` and XTC. Each filter sees the distribution renormalized
    over what the earlier ones kept, and keeps at least one token. Each number may instead be a tensor, array or list
    with one value for each row: it has the logits' leading shape, with 1s allowed.

    Args:
        logits (Tensor): float32, bfloat16, float16 or float64, ``[..., V]``, with any strides. They are not modified.
        temperature (float or Tensor): Divides the logits. 0 selects the highest logit. Default: 1.0.
        top_k (int or Tensor, optional): Keeps exactly the k highest logits; ties go to the lower id. 0 and -1 keep all.
            Default: None.
        top_p (float or Tensor, optional): Keeps the fewest tokens that hold this fraction of the probability left by
            ``top_k``. Default: None.
        min_p (float or Tensor, optional): Drops tokens whose probability is below this fraction of the highest.
            Default: None.
        top_n_sigma (float or Tensor, optional): Keeps the logits within this many standard deviations of the highest.
            The deviation is that of the finite logits. ``inf`` keeps all. Default: None.
        typical_p (float or Tensor, optional): Keeps the tokens whose ``-log p`` is nearest to the entropy, with ties,
            until they hold this fraction of the probability. Default: None.
        epsilon_cutoff (float or Tensor, optional): Drops tokens whose probability is below this. Default: None.
        eta_cutoff (float or Tensor, optional): Drops tokens whose probability is below
            ``min(eta_cutoff, sqrt(eta_cutoff) * exp(-entropy))``. Default: None.
        xtc_probability (float or Tensor, optional): With this probability, drops all but the last of the tokens whose
            probability is at least ``xtc_threshold``. Default: None.
        xtc_threshold (float or Tensor): See ``xtc_probability``. Default: 0.1.
        filter_order (str): ``"sequential"`` is the order above. ``"joint"`` computes ``top_p`` without regard to
            ``top_k``. ``"temperature_last"`` applies every filter at temperature 1. Default: ``"sequential"``.
        bitmask (Tensor, optional): int32, ``[..., ceil(V / 32)]`` or one row for all, as :func:`bitmask` returns. Token
            t is allowed if bit ``t % 32`` of word ``t // 32`` is set. Default: None.
        bias (Tensor or tuple, optional): Added to the logits: a tensor ``[..., V]`` or ``[V]``, or a pair
            ``(ids, values)`` of tensors ``[..., n]`` whose ids are padded with -1. Default: None.
        penalties (Penalties, optional): Repetition, presence and frequency :class:`Penalties`. Default: None.
        seed (int or Tensor, optional): A 64-bit integer that, with ``position``, makes the result deterministic. A row
            with a per-row seed does not depend on the other rows. Rows that share one seed get separate streams.
            Default: None.
        position (int or Tensor, optional): The decoding step, at least 0. Required with ``seed``. Default: None.
        stream_index (int or Tensor, optional): Selects the stream that row ``stream_index`` gets under a shared seed,
            regardless of the row's actual index. At least 0. Requires ``seed``. Default: None.
        generator (torch.Generator, optional): The source of randomness if there is no ``seed``. Default: the device's
            default generator.
        on_invalid (str): For a row that holds a NaN, allows no token, or has a per-row setting or an id out of range:
            ``"raise"`` reports an error, and ``"mark"`` returns -1 for that row. Default: ``"raise"``.

    Returns:
        The token ids, int64 ``[...]``.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an argument has the wrong shape, device or value, or if a row is invalid under
            ``on_invalid="raise"``. On CUDA, an invalid row triggers a device-side assertion instead.

    Example:
        >>> logits = torch.tensor([[1.0, 3.0, 2.0], [4.0, 0.0, 3.5]])
        >>> fs.sample(logits, temperature=[0, 0.7], top_k=2, seed=[1, 2], position=0)
        tensor([1, 0])
    """
    request = make_request(logits, temperature, top_k, top_p, min_p, bitmask, bias, penalties, on_invalid)
    if (
        top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
        and filter_order == "sequential"
    ):
        rng_state = make_rng_state(logits, seed, position, generator, request.temperature, stream_index)
        return primitives.sample_tokens(request, rng_state)
    filters = make_extra_filters(
        logits, top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold, filter_order
    )
    rng_state = make_rng_state(logits, seed, position, generator, get_noise_temperature(request, filters), stream_index)
    return primitives.sample_tokens(resolve_request(request, filters, rng_state), rng_state)


def greedy(logits: Tensor, *, on_invalid: OnInvalid = "raise") -> Tensor:
    """Select the highest logit of each row, as :func:`sample` does at temperature 0. Ties go to the lower id.

    Args:
        logits (Tensor): float32, bfloat16, float16 or float64, ``[..., V]``.
        on_invalid (str): For a row that holds a NaN or only ``-inf``: ``"raise"`` reports an error, and ``"mark"``
            returns -1 for that row. Default: ``"raise"``.

    Returns:
        The token ids, int64 ``[...]``.

    Raises:
        TypeError: If ``logits`` is not a dense tensor of one of those dtypes.
        ValueError: If V is not from 1 to 2**26, or if a row is invalid under ``on_invalid="raise"``. On CUDA, an
            invalid row triggers a device-side assertion instead.

    Example:
        >>> fs.greedy(torch.tensor([[1.0, 5.0, 5.0], [0.0, torch.nan, 0.0]]), on_invalid="mark")
        tensor([ 1, -1])
    """
    if not (  # host time bounds an eager call on a GPU, so the logits of a decoding step skip the call
        type(logits) is Tensor
        and logits.layout is strided
        and not logits.is_nested
        and logits.dtype in LOGIT_DTYPES
        and (shape := logits.shape)
        and 0 < shape[-1] <= MAX_VOCAB_SIZE
    ):
        check_logits(logits)
    if on_invalid not in ON_INVALID:
        raise make_on_invalid_error(on_invalid)
    request = tuple.__new__(Request, (logits, 0.0, None, None, None, None, on_invalid == "raise"))
    return primitives.sample_tokens(request, NO_RNG_STATE)
