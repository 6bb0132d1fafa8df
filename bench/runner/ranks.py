"""Times the sharded cases on two ranks of this machine."""

import atexit
import multiprocessing
import os
import socket
from functools import cache

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .workload import Trial, Workload

CALL_COUNT, ROUND_COUNT = 4, 7  # fixed, since both ranks must make the same calls


class CollectiveByteCounter(TorchDispatchMode):
    """Sums the sizes of the buffers that collectives fill on this rank."""

    byte_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self.byte_count += sum(tensor.nbytes for tensor in tree_leaves(args[0]))
        return op(*args, **(kwargs or {}))


def make_trial(configuration, name, directory):
    """Return a trial with the times of one rank. The ranks rendezvous through a file in `directory`."""
    pool = _start_ranks(configuration.device, directory)
    (times, byte_count), _ = pool.starmap(_time_rounds, [(configuration, name)] * 2)
    return Trial(iter(times).__next__, ROUND_COUNT, {"bytes": byte_count})


@cache
def _start_ranks(device, directory):
    # Each task blocks in a collective until the other starts, so the two never run in the same process.
    pool = multiprocessing.get_context("spawn").Pool(2)
    atexit.register(pool.terminate)
    pool.starmap(_join_group, [(rank, (directory / "store").as_uri(), device) for rank in (0, 1)])
    return pool


def _join_group(rank, store_uri, device):
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    loopback = socket.if_indextoname(1)
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if device == "cuda":
        torch.cuda.set_device(rank)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store_uri, world_size=2, rank=rank)


def _time_rounds(configuration, name):
    workload = Workload(configuration)
    binding = workload.bind_and_check(name)
    with CollectiveByteCounter() as counter:
        binding.calls[0]()
    time_round = workload.make_timer(binding, "eager", CALL_COUNT)
    return [time_round() for _ in range(ROUND_COUNT)], counter.byte_count
