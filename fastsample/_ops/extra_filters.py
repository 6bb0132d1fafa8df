"""The primitives that `fastsample/_filters/` needs beyond those of `primitives.py`.

They have no derivatives. They report no invalid row, and their results for one are arbitrary.
"""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, int64

from .._request import Request, get_working_dtype
from .backends import select_backend
from .dispatch import ResultSpecs, define_primitive


def _find_implementation(name: str) -> Callable[..., Any]:
    def call_backend(backend: ModuleType, first: Any, *arguments: Any) -> Any:
        if isinstance(first, Tensor):  # token ids, which get the backend of float32 logits on their device
            backend = select_backend(first.new_empty(0, dtype=torch.float32))
        return getattr(importlib.import_module(".extra_filters", backend.__name__), name)(first, *arguments)

    return call_backend


@define_primitive(implementation=_find_implementation("find_sigma_floor"))
def find_sigma_floor(request: Request, top_n_sigma: float | Tensor, /) -> ResultSpecs:
    """The lowest finite float of at least `max - top_n_sigma * sigma`, over each row's adjusted logits."""
    return [(request.logits.shape[:-1], get_working_dtype(request.logits))]


@define_primitive(implementation=_find_implementation("count_prefix"))
def count_prefix(request: Request, logit: Tensor, token: Tensor, /) -> ResultSpecs:
    """The number of adjusted logits that are above `logit [...]`, or equal to it with an id up to `token [...]`.

    `logit` is above -inf.
    """
    return [(request.logits.shape[:-1], int64)]


@define_primitive(2, implementation=_find_implementation("find_typical_band"))
def find_typical_band(request: Request, row_max: Tensor, center: Tensor, target: Tensor, /) -> ResultSpecs:
    """The lowest and the highest logit that typical-p keeps. The only setting is the temperature.

    With `z = (logit - row_max) / temperature`, tokens are kept by ascending `abs(z - center)`, with ties, until their
    `exp(z)` sums to `target`. The three tensors are `[...]`.
    """
    return [(request.logits.shape[:-1], request.logits.dtype)] * 2


@define_primitive(implementation=_find_implementation("match_prefix"))
def match_prefix(ids: Tensor, limit: Tensor, /) -> ResultSpecs:
    """At each index k > 0, the length of the common prefix of `ids[..., k:]` and `ids`, up to `limit [...]`."""
    return [(ids.shape, int64)]
