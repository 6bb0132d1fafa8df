"""Tells the host when every row of a loop has finished."""

import collections

import torch
from torch import Tensor


def get_max_lookahead(device: torch.device) -> int:
    """The number of steps to queue before reading a flag, so that a GPU has work while the host waits."""
    return 1 if device.type == "cuda" else 0


class StopCheck:
    """Reads one flag a step. With `may_look_ahead` on CUDA it reads the previous step's, so one more step runs."""

    def __init__(self, device: torch.device, may_look_ahead: bool) -> None:
        self._lookahead = get_max_lookahead(device) if may_look_ahead else 0
        self._pending: collections.deque[tuple[Tensor, torch.Event | None]] = collections.deque()

    def should_stop(self, is_finished: Tensor) -> bool:
        event = None
        if is_finished.is_cuda:
            stream = torch.cuda.current_stream(is_finished.device)
            is_finished = is_finished.to("cpu", non_blocking=True)
            event = stream.record_event()
        self._pending.append((is_finished, event))
        if len(self._pending) <= self._lookahead:
            return False
        is_finished, event = self._pending.popleft()
        if event is not None:
            event.synchronize()
        return bool(is_finished)
