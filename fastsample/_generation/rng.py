"""The random number state of each step of a loop."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.extra_filters import ExtraFilters
from .._arguments.seeds import make_repeated_rng_state, make_rng_state
from .._filters.distribution import get_noise_temperature
from .._request import Request, RngState
from .loop import clone_tensors


class RngOptions(NamedTuple):
    seed: Any
    start_position: Any
    stream_index: Any
    generator: torch.Generator | None = None


def check_rng_options(options: RngOptions) -> RngOptions:
    if options.seed is not None and options.generator is not None:
        raise ValueError("pass seed or generator, not both")
    starts_at_zero = isinstance(options.start_position, int) and options.start_position == 0
    if options.seed is None and not (starts_at_zero and options.stream_index is None):
        name = "stream_index" if starts_at_zero else "start_position"
        raise ValueError(f"{name} needs a seed: without one, random numbers come from the generator")
    return options


def make_initial_state(options: RngOptions, template: Tensor, copies: int) -> RngState | None:
    """The state of the first step, for `copies` of each row of `template [B, V]`, or None if there is no seed."""
    seed = options.seed
    if seed is None:
        return None
    # One seed for all prompts gives each a separate stream, also when their start positions differ.
    if getattr(seed, "shape", None) == (1,) or (isinstance(seed, list | tuple) and len(seed) == 1):
        seed = seed[0]
    return clone_tensors(make_repeated_rng_state(template, copies, seed, options.start_position, options.stream_index))


def make_step_state(
    initial_state: RngState | None,
    index: int,
    request: Request,
    filters: ExtraFilters | None,
    generator: torch.Generator | None = None,
) -> RngState:
    if initial_state is None:
        return make_rng_state(request.logits, None, None, generator, get_noise_temperature(request, filters))
    return initial_state._replace(position=initial_state.position + index)
