"""Measures the memory and the sorting work of a call on the CPU."""

import itertools
import math
from typing import NamedTuple

import torch


class Profile(NamedTuple):
    peak_bytes: int
    allocated_bytes: int
    longest_sorted_row: int
    most_ranked_values: int  # in one call of sort or topk


def profile_call(call):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True, record_shapes=True) as run:
        call()
    events = sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    byte_changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    sorted_shapes, topk_shapes = (
        [event.shapes()[0] for event in events if event.name() == name] for name in ("aten::sort", "aten::topk")
    )
    return Profile(
        peak_bytes=max(itertools.accumulate(byte_changes)),
        allocated_bytes=sum(max(change, 0) for change in byte_changes),
        longest_sorted_row=max((shape[-1] for shape in sorted_shapes), default=0),
        most_ranked_values=max(map(math.prod, sorted_shapes + topk_shapes), default=0),
    )
