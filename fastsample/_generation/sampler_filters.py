"""A `Sampler`'s state for the extra filters and DRY, which the backends' own step does not read."""

from typing import Any

import torch
from torch import Tensor

from .._arguments.extra_filters import EXTRA_SETTING_NAMES, ExtraFilters
from .._filters.dry import compute_dry_penalties
from .._request import PADDING, get_accumulation_dtype
from .._rules import RULES
from .sampling_params import MAX_DRY_BREAKER_COUNT, MAX_DRY_LAST_N, SamplingParams
from .slot_encoding import write_prefix

# Each is a column of the table of settings, and is off at its value in `_OFF_VALUES`.
_FEATURES = (*EXTRA_SETTING_NAMES[:-1], "is_joint", "is_temperature_last", "dry_multiplier")
_OFF_VALUES = (*[RULES[name].off for name in EXTRA_SETTING_NAMES[:-1]], 0, 0, 0)
_COLUMNS = (*_FEATURES, "xtc_threshold", "dry_base", "dry_allowed_length", "dry_last_n")


def list_features(params: SamplingParams) -> list[str]:
    """The names of the extra filters that are on."""
    settings = _read_settings(params)
    return [name for name, off in zip(_FEATURES, _OFF_VALUES, strict=True) if settings[name] != off]


class FilterTables:
    """Each slot's settings and recent tokens on the device, and on the host the slots that use each feature."""

    def __init__(self, slot_count: int, device: torch.device, serves_any_request: bool) -> None:
        self._serves_any_request = serves_any_request
        self._params: dict[int, tuple[list[str], int]] = {}  # the features and the DRY window of a slot that has any
        self._windows = torch.full((slot_count, MAX_DRY_LAST_N), PADDING, dtype=torch.int32, device=device)
        self._breaker_ids = self._windows.new_full((slot_count, MAX_DRY_BREAKER_COUNT), PADDING)
        dtype = get_accumulation_dtype(self._windows)
        self._settings = self._windows.new_zeros(slot_count, len(_COLUMNS), dtype=dtype)
        write_prefix(self._settings, [_encode_settings(SamplingParams())] * slot_count)

    def is_in_use(self) -> bool:
        return self._serves_any_request or bool(self._params)

    def write_slot(self, slot: int, params: SamplingParams, prompt: Tensor, output: Tensor) -> None:
        """A free slot holds the settings that are off, so a request without features needs no write."""
        if not (features := list_features(params)):
            return
        write_prefix(self._settings[slot], _encode_settings(params))
        if "dry_multiplier" in features:
            history = torch.cat([prompt, output])
            # Any id that is too large or negative is outside the vocabulary, and only has to stay there.
            history = history[history != PADDING][-MAX_DRY_LAST_N:].clamp(-(2**31), 2**31 - 1)
            write_prefix(self._windows[slot].fill_(PADDING)[MAX_DRY_LAST_N - len(history) :], history)
            write_prefix(self._breaker_ids[slot].fill_(PADDING), sorted(set(params.dry_sequence_breaker_ids)))
        self._params[slot] = features, params.dry_last_n if "dry_multiplier" in features else 0

    def clear_slot(self, slot: int) -> None:
        if self._params.pop(slot, None):
            write_prefix(self._settings[slot], _encode_settings(SamplingParams()))

    def read_filters(self, slots: Tensor, dtype: torch.dtype) -> ExtraFilters | None:
        """The filters of `slots [B]`. One that no request uses is left out."""
        features = self._list_active_features() - {"dry_multiplier"}
        if not features:
            return None
        columns = dict(zip(_COLUMNS, self._settings[slots].to(dtype).unbind(1), strict=True))
        settings = [columns[name] if name in features else None for name in EXTRA_SETTING_NAMES[:-1]]
        flags = [name in features and columns[name] != 0 for name in ("is_joint", "is_temperature_last")]
        return ExtraFilters._make([*settings, columns["xtc_threshold"], *flags])

    def compute_dry_bias(self, slots: Tensor, draft_ids: Tensor) -> tuple[Tensor, Tensor] | None:
        """The bias `[B, n + 1, m]` before each of `draft_ids [B, n]`, and after the last."""
        if not (width := self._get_window_width()):
            return None
        columns: Any = dict(zip(_COLUMNS, self._settings[slots, None, None].unbind(-1), strict=True))
        windows = torch.cat([self._windows[slots, -width:].long(), draft_ids], 1).unfold(1, width, 1)
        breaker_ids = self._breaker_ids[slots, None].long().expand(-1, windows.shape[1], -1)
        allowed_length, last_n = columns["dry_allowed_length"].long(), columns["dry_last_n"].long()
        last_n = last_n * (columns["dry_multiplier"] > 0)
        return compute_dry_penalties(
            windows, columns["dry_multiplier"], columns["dry_base"], allowed_length, breaker_ids, last_n
        )

    def record_tokens(self, slots: Tensor, tokens: Tensor) -> None:
        """Append `tokens [B, P]`, which are padded with -1. A slot that is repeated in `slots` has none."""
        if self._get_window_width():
            windows = self._windows[slots]
            columns = torch.arange(MAX_DRY_LAST_N, device=slots.device) + (tokens != PADDING).sum(1, keepdim=True)
            self._windows.index_add_(0, slots, torch.cat([windows, tokens.int()], 1).gather(1, columns) - windows)

    def _list_active_features(self) -> set[str]:
        if self._serves_any_request:
            return set(_FEATURES)
        return {name for features, _ in self._params.values() for name in features}

    def _get_window_width(self) -> int:
        if self._serves_any_request:
            return MAX_DRY_LAST_N
        return max((width for _, width in self._params.values()), default=0)


def _read_settings(params: SamplingParams) -> dict[str, Any]:
    settings = {name: getattr(params, name, None) for name in _COLUMNS}
    settings["is_joint"] = params.filter_order == "joint"
    settings["is_temperature_last"] = params.filter_order == "temperature_last"
    return settings | {name: off for name, off in zip(_FEATURES, _OFF_VALUES, strict=True) if settings[name] is None}


def _encode_settings(params: SamplingParams) -> list[float]:
    return [float(value) for value in _read_settings(params).values()]
