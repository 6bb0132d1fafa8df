"""The keywords of `generate` that fastsample has and transformers lacks."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from .._api.dry import compute_dry_bias
from .._arguments.extra_filters import ExtraFilters, make_extra_filters
from .._arguments.request import make_request
from .._arguments.settings import Penalties
from .._arguments.tensors import upload_tensor
from .._filters.dry import add_dry_bias
from .._generation.loop import clone_tensors
from .._generation.sampling_params import SamplingParams
from .._request import PADDING, repeat_rows
from ._processors import EXTRA_ORDER, OutputPenalties, ProcessorChain

type ExtraKeywords = dict[str, Any]

_FILTER_NAMES = "top_n_sigma", "xtc_probability", "xtc_threshold", "filter_order"
_PENALTY_NAMES = "presence_penalty", "frequency_penalty"
_DEFAULTS = {
    field.name: field.default
    for field in dataclasses.fields(SamplingParams)
    if field.name in _FILTER_NAMES + _PENALTY_NAMES or field.name.startswith("dry_")
}


def remove_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that are for transformers."""
    return {name: value for name, value in kwargs.items() if name not in _DEFAULTS and not _is_per_row(name, value)}


def find_keywords(kwargs: dict[str, Any], config: Any) -> ExtraKeywords:
    """Those of fastsample's keywords, in `kwargs` or else in the passed `config`, that differ from their defaults."""
    passed = {name: kwargs.get(name, getattr(config, name, None)) for name in _DEFAULTS}
    keywords = {
        name: value
        for name, value in passed.items()
        if value is not None and not (type(value) in (int, float, str, tuple) and value == _DEFAULTS[name])
    }
    return keywords | {name: value for name, value in kwargs.items() if _is_per_row(name, value)}


def _is_per_row(name: str, value: Any) -> bool:
    """transformers has typical, epsilon and eta sampling, but only with one value for all rows."""
    return name in EXTRA_ORDER and (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0)


def make_keyword_error(keywords: ExtraKeywords, reason: str) -> ValueError:
    return ValueError(f"{', '.join(keywords)} cannot be used with {reason}, which transformers runs")


class StepSettings:
    """The keywords for one decoding pass, whose prompts have `copies` rows each.

    `prompt_mask` is 0 where `input_ids` is padding, or None.
    """

    def __init__(
        self, keywords: ExtraKeywords, input_ids: Tensor, prompt_mask: Tensor | None, copies: int, do_sample: bool
    ) -> None:
        self._keywords, self._copies, self.do_sample = keywords, copies, do_sample
        template = torch.zeros((), device=input_ids.device).expand(len(input_ids) // copies, 1)

        filter_settings = {name: keywords[name] for name in _FILTER_NAMES + EXTRA_ORDER if name in keywords}
        filters = make_extra_filters(template, **filter_settings)
        self._filters = None  # greedy search ignores the sampling options, as in transformers
        if filters is not None and do_sample:
            self._filters = clone_tensors(filters).map_tensors(lambda rows: rows.repeat_interleave(copies))
        self.output_penalties = None
        if any(name in keywords for name in _PENALTY_NAMES):
            penalties = Penalties(input_ids[:1, :0], None, 1.0, *[keywords.get(name, 0.0) for name in _PENALTY_NAMES])
            by_row: Any = repeat_rows(clone_tensors(make_request(template, penalties=penalties)), copies).adjustments
            self.output_penalties = OutputPenalties(input_ids.shape[1], by_row.presence, by_row.frequency)
        self._dry_settings = {
            name.removeprefix("dry_"): self._upload_dry_setting(name, value, input_ids.device)
            for name, value in keywords.items()
            if name.startswith("dry_")
        }
        self._prompt = input_ids if prompt_mask is None else input_ids.masked_fill(prompt_mask == 0, PADDING)

    def apply_dry(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """DRY precedes every processor, so that it precedes the repetition penalty wherever that runs."""
        if "multiplier" not in self._dry_settings:
            return logits
        tokens = torch.cat([self._prompt, input_ids[:, self._prompt.shape[1] :]], 1)
        return add_dry_bias(logits, *compute_dry_bias(tokens, **self._dry_settings))

    def merge_filters(self, chain: ProcessorChain) -> ExtraFilters | None:
        """The filters of the keywords and of the latest request of `chain`."""
        if (self._filters or self.output_penalties) and (warper := chain.find_unfused_warper()) is not None:
            raise make_keyword_error(self._keywords, f"a chain of logits processors with a {type(warper).__name__}")
        if self._filters is None or chain.filters is None:
            return self._filters or chain.filters
        names = [name for name in EXTRA_ORDER if name not in self._keywords]
        return self._filters._replace(**{name: getattr(chain.filters, name) for name in names})

    def _upload_dry_setting(self, name: str, value: Any, device: torch.device) -> Any:
        is_breakers = name == "dry_sequence_breaker_ids"
        if not (isinstance(value, list | tuple | set | frozenset) and value) and not getattr(value, "ndim", 0):
            return value
        rows = torch.as_tensor(value if hasattr(value, "ndim") else list(value))
        rows = upload_tensor(rows, device) if rows.is_cpu else rows
        return rows.repeat_interleave(self._copies, 0) if rows.ndim > is_breakers and len(rows) > 1 else rows
