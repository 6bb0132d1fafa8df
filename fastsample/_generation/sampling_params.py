"""The parameters of one request to a `Sampler`."""

import builtins
import dataclasses
import math
import numbers
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._arguments.extra_filters import EXTRA_SETTING_NAMES, FilterOrder, check_filter_order
from .._arguments.scalars import check_count, check_number
from .._sampler_state import MAX_BAD_WORD_COUNT, MAX_BAD_WORD_LENGTH, MAX_BIAS_COUNT, MAX_STOP_COUNT

# The GPU tests also run on Python 3.12, which has no frozendict.
_FrozenDict = getattr(builtins, "frozendict", types.MappingProxyType)
_MAX_LENGTH = 2**63 - 1
MAX_DRY_LAST_N = 4096
MAX_DRY_BREAKER_COUNT = 4096


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """The immutable sampling parameters of one request to a :class:`Sampler`.

    Values are validated here, and token ids against the vocabulary in :meth:`Sampler.add_request`.

    Args:
        temperature (float): Divides the logits; 0 is greedy. Default: 1.0.
        top_k (int, optional): Keep the k best tokens. None, 0 and -1 keep all. Default: None.
        top_p (float, optional): Keep the fewest best tokens whose probability reaches p. Default: None.
        min_p (float, optional): Keep the tokens with at least this fraction of the top probability. Default: None.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        seed (int, optional): Fixes the random numbers. With None, ``add_request`` draws a seed from torch's default
            CPU generator. Default: None.
        repetition_penalty (float): Divides a positive logit and multiplies a negative one, for each token of the
            prompt and the output. Default: 1.0.
        presence_penalty (float): Subtracted from the logit of each token of the output. Default: 0.0.
        frequency_penalty (float): Subtracted once for each occurrence in the output. Default: 0.0.
        dry_multiplier, dry_base, dry_allowed_length: The arguments of :func:`compute_dry_bias`, which applies to the
            prompt and the output. Defaults: 0.0 (off), 1.75 and 2.
        dry_sequence_breaker_ids, dry_last_n: Likewise, with up to 4,096 ids and tokens. Defaults: () and 1024.
        logit_bias (dict[int, float], optional): Added to the logits of up to 1,024 ids, before the penalties. A bias
            of ``-inf`` bans its id and does not count toward the limit. Default: None.
        allowed_token_ids (Sequence[int], optional): The only ids that may be sampled. Default: None.
        bad_words_ids (Sequence[Sequence[int]], optional): The last token of each sequence is banned whenever the
            prompt and output end with the rest of it. Up to 256 sequences of 2 to 16 tokens, and any number of single
            tokens. Default: None.
        stop_token_ids (Sequence[int]): Up to 256 ids that finish the request. Default: ().
        min_tokens (int): The stop tokens are banned until the output has this many tokens, unless the bitmask and
            ``allowed_token_ids`` allow nothing else. Default: 0.
        max_tokens (int, optional): The output length that finishes the request. Default: None.

    Raises:
        TypeError: If a value has the wrong type.
        ValueError: If a value is out of range, or a list exceeds its limit.

    Example:
        >>> params = fs.SamplingParams(temperature=0.7, top_p=0.9, stop_token_ids=[2], max_tokens=128)
        >>> params.stop_token_ids
        (2,)
    """

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    top_n_sigma: float | None = None
    typical_p: float | None = None
    epsilon_cutoff: float | None = None
    eta_cutoff: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float = 0.1
    filter_order: FilterOrder = "sequential"
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_sequence_breaker_ids: Sequence[int] = ()
    dry_last_n: int = 1024
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words_ids: Sequence[Sequence[int]] | None = None
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        values: dict[str, Any] = {
            name: check_number(name, getattr(self, name)) for name in ("temperature", "xtc_threshold")
        }
        for name in ("top_k", "top_p", "min_p", "seed", *EXTRA_SETTING_NAMES[:-1]):
            if getattr(self, name) is not None:
                values[name] = check_number(name, getattr(self, name))
        fields = {name: f"{name}_penalty" for name in ("repetition", "presence", "frequency")}
        fields |= {name: f"dry_{name}" for name in ("multiplier", "base", "allowed_length")}
        for name, field in fields.items():
            try:
                values[field] = check_number(name, getattr(self, field))
            except (TypeError, ValueError) as error:
                raise type(error)(str(error).replace(name, field, 1)) from None
        check_filter_order(self.filter_order)
        values["dry_last_n"] = check_count("dry_last_n", self.dry_last_n, 0, MAX_DRY_LAST_N)
        breaker_ids = values["dry_sequence_breaker_ids"] = _check_ids(
            "dry_sequence_breaker_ids", self.dry_sequence_breaker_ids
        )
        _check_limit("dry_sequence_breaker_ids", len(set(breaker_ids)), MAX_DRY_BREAKER_COUNT, "distinct ids")

        if self.logit_bias is not None:
            values["logit_bias"] = _check_logit_bias(self.logit_bias)
        if self.allowed_token_ids is not None:
            values["allowed_token_ids"] = _check_ids("allowed_token_ids", self.allowed_token_ids)
            if not values["allowed_token_ids"]:
                raise ValueError("allowed_token_ids must not be empty: pass None to allow every token")
        if self.bad_words_ids is not None:
            values["bad_words_ids"] = _check_bad_words(self.bad_words_ids)
        stop_ids = () if self.stop_token_ids is None else self.stop_token_ids
        values["stop_token_ids"] = _check_ids("stop_token_ids", stop_ids)
        _check_limit("stop_token_ids", len(set(values["stop_token_ids"])), MAX_STOP_COUNT, "distinct ids")

        if self.max_tokens is not None:
            values["max_tokens"] = check_count("max_tokens", self.max_tokens, 1, _MAX_LENGTH)
        values["min_tokens"] = check_count("min_tokens", self.min_tokens, 0, values.get("max_tokens", _MAX_LENGTH))
        for name, value in values.items():
            object.__setattr__(self, name, value)


def _to_tuple(name: str, values: Any, element_name: str) -> tuple[Any, ...]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping):
        raise TypeError(f"{name} must be a sequence of {element_name}, got {values!r}")
    return tuple(values)


def _check_ids(name: str, ids: Any) -> tuple[int, ...]:
    description = f"each id in {name}"
    return tuple(check_count(description, token, 0) for token in _to_tuple(name, ids, "token ids"))


def _check_logit_bias(logit_bias: Any) -> Mapping[int, float]:
    if not isinstance(logit_bias, Mapping):
        raise TypeError(f"logit_bias must be a dict from token id to bias, got {type(logit_bias).__name__}")
    for token, bias in logit_bias.items():
        if not isinstance(bias, numbers.Real) or isinstance(bias, bool):
            raise TypeError(f"logit_bias[{token!r}] must be a number, got {bias!r}")
        if math.isnan(bias):
            raise ValueError(f"logit_bias[{token!r}] must not be NaN")
    biases = [float(bias) for bias in logit_bias.values()]
    _check_limit("logit_bias", len(biases) - biases.count(-math.inf), MAX_BIAS_COUNT, "biases other than -inf")
    return _FrozenDict(dict(zip(_check_ids("logit_bias", logit_bias.keys()), biases, strict=True)))


def _check_bad_words(bad_words_ids: Any) -> tuple[tuple[int, ...], ...]:
    words = tuple(
        _check_ids(f"bad_words_ids[{index}]", word)
        for index, word in enumerate(_to_tuple("bad_words_ids", bad_words_ids, "token id sequences"))
    )
    for index, word in enumerate(words):
        check_count(f"the length of bad_words_ids[{index}]", len(word), 1, MAX_BAD_WORD_LENGTH)
    long_words = {word for word in words if len(word) > 1}
    _check_limit("bad_words_ids", len(long_words), MAX_BAD_WORD_COUNT, "sequences of several tokens")
    return words


def _check_limit(name: str, count: int, limit: int, element_name: str) -> None:
    if count > limit:
        raise ValueError(f"{name} may hold at most {limit} {element_name}, got {count}")
