"""A configuration's inputs, and its implementations bound to them, checked and ready to time."""

import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from tests.support.rows import LOGIT_GENERATORS

from ..cases.case import CONTROL
from ..cases.matrix import list_clocks, load_recording
from . import timing

CHECKED_ROW_COUNT = 4
MIN_LOOP_ROUND_COUNT = 5  # decoding loops are bound by the host, so their times vary more


class IncorrectResultError(AssertionError):
    pass


class Binding(NamedTuple):
    calls: list[Callable]  # one for each input
    reset_state: Callable | None = None


class Trial(NamedTuple):
    time_round: Callable[[], float]  # returns the seconds per call
    round_count: int
    metrics: dict  # measurements other than time


class Workload:
    def __init__(self, configuration, inputs=None):
        """`inputs` lists the batches of logits to rotate. By default they are of the configuration's kind."""
        torch.manual_seed(0)
        self.configuration, case = configuration, configuration.case
        self.inputs = inputs or _make_inputs(configuration)
        distinct_inputs = self.inputs[:1] if case.is_stateful else self.inputs
        self.arguments = [case.make_arguments(logits) | case.settings for logits in distinct_inputs]
        self.position = torch.zeros(configuration.batch_size, dtype=torch.int64, device=configuration.device)
        self.seed_arguments = [{} for _ in self.arguments]
        if case.seeded:
            # The time depends on the draw, so each call of a round has different seeds.
            self.arguments *= 1 if case.is_stateful else math.ceil(timing.MAX_CALL_COUNT / len(self.arguments))
            self.seed_arguments = [
                {"seed": torch.randint_like(self.position, 2**62), "position": self.position} for _ in self.arguments
            ]

    def bind_implementation(self, name):
        case = self.configuration.case
        bound = [
            case.implementations[name](**arguments, **(seed_arguments if name in case.seeded else {}))
            for arguments, seed_arguments in zip(self.arguments, self.seed_arguments, strict=True)
        ]
        if not case.is_stateful:
            return Binding(bound)
        ((run_step, reset_state),) = bound
        return Binding([functools.partial(run_step, logits) for logits in self.inputs], reset_state)

    def bind_and_check(self, name):
        """Bind an implementation and run its first call, which warms it up and must agree with the reference."""
        binding = self.bind_implementation(name)
        self.position.zero_()
        for result in self.run_first_call(name, binding):
            actual = self._select_rows(result)
            if name != CONTROL and not self._is_correct(actual, name in self.configuration.case.seeded):
                raise IncorrectResultError("the result disagrees with the reference")
        return binding

    def run_first_call(self, name, binding):
        """Return the result of each code path that the clocks will time."""
        results, configuration = [binding.calls[0]()], self.configuration
        if name == "fastsample" and "graph" in list_clocks(configuration, name) and not configuration.case.is_stateful:
            # On a small input, a drop-in calls torch eagerly, but its own kernel during graph capture.
            with mock.patch.dict(os.environ, FASTSAMPLE_BACKEND="triton"):
                results.append(binding.calls[0]())
        return results

    def make_timer(self, binding, clock, call_count):
        """Each round is at the next position, so that a replayed graph draws new tokens too."""
        time_calls = timing.make_timer(binding.calls, clock, self.configuration.device, call_count)

        def time_round():
            self.position += 1
            if binding.reset_state:
                binding.reset_state()
            return time_calls()

        return time_round

    def make_trial(self, binding, clock, seconds):
        configuration, metrics = self.configuration, {}
        call_count, round_count = timing.choose_counts(binding.calls, configuration.device, seconds)
        if configuration.group == "generation":
            round_count = max(round_count, MIN_LOOP_ROUND_COUNT)
        if configuration.group == "training":
            peak_bytes = timing.measure_peak_bytes(binding.calls[0], configuration.device)
            metrics["memory"] = peak_bytes / configuration.byte_count
        return Trial(self.make_timer(binding, clock, call_count), round_count, metrics)

    @functools.cached_property
    def _is_correct(self):
        return self.configuration.case.make_check(**self._select_rows(self.arguments[0] | self.seed_arguments[0]))

    def _select_rows(self, tree):
        batch_size = self.configuration.batch_size
        rows = torch.linspace(0, batch_size - 1, min(batch_size, CHECKED_ROW_COUNT)).long()
        return tree_map_only(torch.Tensor, lambda tensor: tensor[rows].cpu(), tree)


@functools.cache
def _make_row_pool(logits_kind, vocab_size):
    """Return the distinct rows that batches are made of."""
    if logits_kind not in LOGIT_GENERATORS:
        return load_recording(logits_kind)
    # Generating a row costs a sort. With an odd row count, successive batches differ.
    return LOGIT_GENERATORS[logits_kind](min(61, 2**23 // vocab_size | 1), vocab_size)


def _make_inputs(configuration):
    """Return the batches of logits to rotate. Each starts in the pool where the previous one ended."""
    device = configuration.device
    pool = _make_row_pool(configuration.logits_kind, configuration.vocab_size).to(device).to(configuration.dtype)
    input_count = timing.get_input_count(configuration.byte_count, device)
    indices = torch.arange(input_count * configuration.row_count, device=device).view(input_count, -1) % len(pool)
    return [pool[batch_indices] for batch_indices in indices]
