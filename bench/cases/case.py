"""The description of a timed call, and of one input configuration for it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

CONFIGURATION_NAME = "{call}, {logits}, {dtype}, V={V}, B={B}"
# `sample` with no adjustments or logprobs. It does less work than its case, so it is not checked and is no baseline.
CONTROL = "plain sample"


def is_fastsample(implementation):
    return implementation.startswith("fastsample")


def make_logits_argument(logits):
    return {"logits": logits}


def make_binder(function):
    """Return the `bind` function of an implementation that needs no setup."""
    return partial(partial, function)


@dataclass(frozen=True, eq=False)
class Case:
    """A call and the implementations that are compared on it.

    An implementation is a function `bind(**arguments)` that does any setup and returns the call to time. In a stateful
    case it is bound once, and returns `(step, reset)`: `step(logits)` is timed, and `reset()` restores the state.
    """

    name: str
    implementations: dict[str, Callable]
    make_check: Callable  # from the arguments to a predicate on the result: see `checks`
    settings: dict = field(default_factory=dict)
    make_arguments: Callable = make_logits_argument  # from logits `[rows, V]` to tensors with the batch dimension first
    seeded: tuple[str, ...] = ()  # the implementations that are given `seed` and `position`
    rows_per_sequence: int = 1
    min_batch_size: int = 1
    is_stateful: bool = False

    def make_variant(self, label, **settings):
        return replace(self, name=f"{self.name}, {label}", settings=self.settings | settings)


@dataclass(frozen=True)
class Configuration:
    """A case on one kind of logits, in one shape and dtype."""

    group: str
    case: Case
    logits_kind: str  # a key of `LOGIT_GENERATORS`, or the path of recorded logits
    batch_size: int
    vocab_size: int
    dtype: torch.dtype
    device: str

    @property
    def row_count(self):
        return self.batch_size * self.case.rows_per_sequence

    @property
    def byte_count(self):
        return self.row_count * self.vocab_size * self.dtype.itemsize

    def to_dict(self):
        dtype, logits = str(self.dtype).removeprefix("torch."), Path(self.logits_kind).stem
        return {"call": self.case.name, "logits": logits, "dtype": dtype, "V": self.vocab_size, "B": self.batch_size}

    def __repr__(self):
        return CONFIGURATION_NAME.format(**self.to_dict())
