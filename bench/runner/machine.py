"""The hardware and software of a run."""

import contextlib
import datetime
import importlib.metadata
import platform
import subprocess

import cpuinfo  # installed with pytest-benchmark
import torch

from . import timing

GIT_COMMAND = "git describe --always --dirty --exclude='*' 2>/dev/null"


def describe_machine(device, commit=None):
    is_gpu = device == "cuda"
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    if is_gpu:
        versions["CUDA"] = torch.version.cuda
    for package in ("triton", "transformers", "flashinfer-python", "vllm"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    name = torch.cuda.get_device_name() if is_gpu else cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    return {
        "device": device,
        "name": name,
        "threads": torch.get_num_threads(),
        "bandwidth": timing.measure_bandwidth(device),
        "versions": versions,
        "commit": commit or subprocess.getoutput(GIT_COMMAND) or "unknown",
        "date": datetime.date.today().isoformat(),
    }
