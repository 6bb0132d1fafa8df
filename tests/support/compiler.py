"""Compiles kernels through their real launch code without a GPU, and reads their machine code.

It replaces Triton's driver, so it needs a process of its own, without TRITON_INTERPRET.
"""

import itertools
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastsample._triton.runtime import launch, plan

POINTEE_DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "i64": torch.int64,
    "i32": torch.int32,
    "u8": torch.uint8,
    "u1": torch.bool,
}
SCALAR_TYPES = {"constexpr": (int, float, bool, type(None)), "i64": (int,), "fp32": (float,)}

_device_indices = itertools.count()


class FakeDriver:
    """A Triton driver that loads nothing, and checks and records each launch instead of making it."""

    def __init__(self, arch):
        self.arch, self.utils, self.launches = arch, self, []
        self.device_index = next(_device_indices)  # Triton caches kernels by device
        self.unload_module = mock.Mock()

    def get_current_target(self):
        return GPUTarget("cuda", int(self.arch), 32) if self.arch.isdigit() else GPUTarget("hip", self.arch, 64)

    def get_current_device(self):
        return self.device_index

    def get_current_stream(self, device):
        return "stream"

    def get_device_properties(self, device):
        return {"max_shared_mem": 64 * 1024}  # that of sm_75, which has the least

    def load_binary(self, *arguments):
        return "module", "function", 0, 0, 1024

    def create_launcher(self, source, metadata):
        def record_launch(x, y, z, stream, function, packed_metadata, hook_metadata, enter_hook, exit_hook, *arguments):
            assert 0 < x < 2**31
            assert 0 < min(y, z) <= max(y, z) < 2**16
            check_types(tuple(source.signature.values()), arguments)
            self.launches.append((x, y, z, stream, function, packed_metadata))
            self.was_given_hooks = enter_hook is not None  # only the public launch call passes them
            for hook in (enter_hook, exit_hook):
                if hook is not None:
                    hook(hook_metadata)

        return record_launch

    launcher_cls = create_launcher


class DeferredKernel:
    """Stands in for a compiled kernel. Its launches are checked, but only `compile_source` runs the compiler."""

    def __init__(self, source, target, options):
        self.source, self.target, self.options = source, target, options
        self.run, self.function, self.packed_metadata = triton.runtime.driver.active.create_launcher(source, None), 0, 0

    def __getitem__(self, grid):
        return lambda *arguments: self.run(*grid, "stream", 0, 0, None, None, None, *arguments)

    def compile_source(self):
        return triton.compile(self.source, target=self.target, options=self.options)


def check_types(signature, value):
    """A launch must pass the types that its variant was compiled for. The real launcher would take any pointer."""
    if isinstance(signature, tuple):
        for field_signature, field in zip(signature, value, strict=True):
            check_types(field_signature, field)
    elif signature.startswith("*"):
        assert value.dtype is POINTEE_DTYPES[signature[1:]]
    else:
        assert type(value) in SCALAR_TYPES[signature]


def install_fake_driver(arch):
    """Start with no compiled kernel. No kernel runs, and some results are used as indices, so results are zeros."""
    driver = FakeDriver(arch)
    triton.runtime.driver.set_active(driver)
    torch.Tensor.new_empty = torch.Tensor.new_zeros
    launch._compiled.clear()
    plan.get_plan.cache_clear()
    return driver


def patch_compiler():
    """A context in which Triton makes a `DeferredKernel` wherever it would compile. Its mock counts them."""
    return mock.patch("triton.compiler.compile", side_effect=DeferredKernel)


def read_resource_usage(kernel):
    """The registers, and the bytes of spills, of each thread."""
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", run_cuobjdump(kernel, "-res-usage")))
    return {"registers": int(usage["REG"]), "stack": int(usage["STACK"])}


def count_wide_loads(kernel):
    """The number of instructions that load 16 bytes from global memory."""
    return len(re.findall(r"\bld\.global\S*\.(?:v4\.b32|v2\.b64)", kernel.asm["ptx"]))


def run_cuobjdump(kernel, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
