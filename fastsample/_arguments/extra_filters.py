"""Validates the filters that a `Request` has no field for into an `ExtraFilters`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor

from .settings import Layout, check_setting, flatten_per_row

type FilterOrder = Literal["sequential", "joint", "temperature_last"]

EXTRA_SETTING_NAMES = "top_n_sigma", "typical_p", "epsilon_cutoff", "eta_cutoff", "xtc_probability", "xtc_threshold"


class ExtraFilters(NamedTuple):
    """Each setting is a number, None for off, or a 0-d or `[rows]` tensor. Each flag is a bool or a `[rows]` tensor."""

    top_n_sigma: Any
    typical_p: Any
    epsilon_cutoff: Any
    eta_cutoff: Any
    xtc_probability: Any
    xtc_threshold: Any
    is_joint: Any
    is_temperature_last: Any

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "ExtraFilters":
        """Apply `function` to each field that has a value for each row."""
        return ExtraFilters(*[function(value) if isinstance(value, Tensor) and value.ndim else value for value in self])


def make_extra_filters(
    logits: Tensor,
    top_n_sigma: Any = None,
    typical_p: Any = None,
    epsilon_cutoff: Any = None,
    eta_cutoff: Any = None,
    xtc_probability: Any = None,
    xtc_threshold: Any = 0.1,
    filter_order: Any = "sequential",
    layout: Layout = flatten_per_row,
) -> ExtraFilters | None:
    """The arguments are those of `sample`. Returns None if they are all off."""
    check_filter_order(filter_order)
    values = top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold
    settings = [
        check_setting(name, value, logits, logits.shape[:-1], layout)
        for name, value in zip(EXTRA_SETTING_NAMES, values, strict=True)
    ]
    if filter_order == "sequential" and all(setting is None for setting in settings[:-1]):
        return None
    return ExtraFilters(*settings, filter_order == "joint", filter_order == "temperature_last")  # type: ignore[call-arg]


def check_filter_order(filter_order: Any) -> None:
    if filter_order not in ("sequential", "joint", "temperature_last"):
        raise ValueError(f'filter_order must be "sequential", "joint" or "temperature_last", got {filter_order!r}')
