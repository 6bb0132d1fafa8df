"""Selects the next token, and returns its logprob and those of the most likely tokens."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._arguments.extra_filters import FilterOrder, make_extra_filters
from .._arguments.request import make_request
from .._arguments.scalars import check_count
from .._arguments.seeds import make_rng_state
from .._arguments.settings import Bias, FloatSetting, IntSetting, OnInvalid, Penalties
from .._filters.distribution import get_noise_temperature, sample_and_score
from .._ops import primitives

type Mode = Literal["raw", "adjusted", "tempered", "filtered"]


class ScoredTokens(NamedTuple):
    """The result of :func:`sample_with_logprobs`, and of each step of :func:`stream`.

    Attributes:
        tokens: The sampled ids, int64 ``[...]``.
        logprobs: Their log-probabilities, ``[...]``.
        top_tokens: The ids of the most likely tokens in descending order of probability, int64 ``[..., top_n]``.
        top_logprobs: Their log-probabilities, ``[..., top_n]``.
    """

    tokens: Tensor
    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor


def sample_with_logprobs(
    logits: Tensor,
    *,
    top_n: int = 0,
    mode: Mode = "raw",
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
) -> ScoredTokens:
    """Draw the tokens that :func:`sample` would, and return their logprobs and those of the most likely tokens.

    Args:
        logits (Tensor): ``[..., V]``, as in :func:`sample`.
        top_n (int): The number of most likely tokens to return, from 0 to V. Default: 0.
        mode (str): The distribution that the logprobs describe: ``"raw"`` is the softmax of ``logits``, ``"adjusted"``
            includes the bitmask, bias and penalties, ``"tempered"`` also the temperature, and ``"filtered"`` also the
            filters. Default: ``"raw"``.
        temperature, top_k, top_p, min_p (optional): As in :func:`sample`: each a number or one for each row.
            Default: off.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask, bias, penalties (optional): As in :func:`sample`. Default: None.
        seed, position, stream_index, generator (optional): As in :func:`sample`. Default: None.
        on_invalid (str): ``"mark"`` returns -1 and NaN for an invalid row. Default: ``"raise"``.

    Returns:
        A :class:`ScoredTokens`: ``tokens`` and ``logprobs`` are ``[...]``, and ``top_tokens`` and ``top_logprobs``
        are ``[..., top_n]``. Logprobs are float32, or float64 for float64 logits.

    Raises:
        TypeError: As in :func:`sample`, or if ``top_n`` is not an integer.
        ValueError: As in :func:`sample`, if ``top_n`` or ``mode`` is invalid, or if a setting that affects the logprobs
            requires a gradient.

    Example:
        >>> result = fs.sample_with_logprobs(torch.tensor([0.25, 0.75]).log(), temperature=0, top_n=2)
        >>> result.tokens, result.top_tokens, result.top_logprobs.exp()
        (tensor(1), tensor([1, 0]), tensor([0.7500, 0.2500]))
    """
    request = make_request(logits, temperature, top_k, top_p, min_p, bitmask, bias, penalties, on_invalid)
    check_mode(mode)
    top_n = check_count("top_n", top_n, 0, logits.shape[-1])
    if (
        top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
        and filter_order == "sequential"
        and mode != "adjusted"
    ):
        rng_state = make_rng_state(logits, seed, position, generator, request.temperature, stream_index)
        return ScoredTokens(*primitives.sample_and_score(request, rng_state, mode, top_n))
    filters = make_extra_filters(
        logits, top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold, filter_order
    )
    rng_state = make_rng_state(logits, seed, position, generator, get_noise_temperature(request, filters), stream_index)
    return ScoredTokens(*sample_and_score(request, filters, rng_state, mode, top_n))


def check_mode(mode: object) -> None:
    if mode not in primitives.MODES and mode != "adjusted":
        raise ValueError(f'mode must be "raw", "adjusted", "tempered" or "filtered", got {mode!r}')
