"""Real processes on loopback; support/ranks.py has the checks that each one runs."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ..support.checks import run_python

pytestmark = pytest.mark.slow

LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


def run_ranks(world_size, directory, checks, **variables):
    def run_rank(rank):
        return run_python(
            "-m", "tests.support.ranks", rank, world_size, directory / "rendezvous", checks, **LOOPBACK, **variables
        ).stdout

    with ThreadPoolExecutor(world_size) as pool:
        return [output.split()[-1] for output in pool.map(run_rank, range(world_size))]


@pytest.mark.parametrize("world_size", [2, 3])
def test_gloo(world_size, tmp_path):
    assert run_ranks(world_size, tmp_path, "gloo") == ["checked"] * world_size


def test_interpreted_kernels(tmp_path):
    pytest.importorskip("triton")
    assert run_ranks(2, tmp_path, "interpreted", TRITON_INTERPRET="1", FASTSAMPLE_BACKEND="triton") == ["checked"] * 2


@pytest.mark.needs_gpu
@pytest.mark.parametrize("world_size", [1, 2])
def test_nccl(world_size, tmp_path):
    if torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} GPUs")
    assert run_ranks(world_size, tmp_path, "nccl") == ["checked"] * world_size


def test_the_torchrun_example():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    options = ("--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    output = run_python(
        "-m", "torch.distributed.run", *options, "examples/sharded.py", PYTHONPATH=".", **LOOPBACK
    ).stdout
    first, second = (line.split(": ", 1)[1] for line in output.splitlines() if line.startswith("rank"))
    assert first == second
    assert first.endswith("same as unsharded: True")
