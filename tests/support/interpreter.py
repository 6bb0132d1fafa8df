"""Runs kernels on the CPU under Triton's interpreter: in shuffled order, with every access checked and counted."""

import itertools
import random
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Builder = interpreter.InterpreterBuilder


@dataclass
class Launch:
    name: str
    grid: tuple
    tensors: list
    read: dict = field(default_factory=dict)  # byte counts, by the address of the storage
    written: dict = field(default_factory=dict)


def patch_interpreter(patch=setattr):
    """Make bfloat16 conversions exact, and patch `triton.language` once for each launch, not each call.

    A constexpr as the left operand of a tensor breaks only some releases' interpreters, so here it fails on all.
    """
    cast, patch_language, wrap = Builder.cast_impl, interpreter._patch_lang, tl.constexpr.__init__

    def wrap_constant(self, value):
        assert not isinstance(value, tl.tensor), "a constexpr is the left operand of a tensor"
        wrap(self, value)

    def cast_exactly(self, source, target):
        if source.dtype.scalar == tl.bfloat16 and target.scalar == tl.float32:
            widened = torch.from_numpy(source.data.copy()).view(torch.bfloat16).float()
            return interpreter.TensorHandle(widened.numpy(), tl.float32)
        if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
            narrowed = torch.from_numpy(source.data.copy()).to(torch.bfloat16).view(torch.uint16)
            return interpreter.TensorHandle(narrowed.numpy(), tl.bfloat16)
        return cast(self, source, target)

    patched_packages = set()

    def patch_language_once(function):
        if function.__name__.endswith("_kernel"):
            patched_packages.clear()
        package = function.__module__.split(".")[0]
        if package in patched_packages:
            return interpreter._LangPatchScope()
        patched_packages.add(package)
        return patch_language(function)

    patch(tl.constexpr, "__init__", wrap_constant)
    patch(Builder, "cast_impl", cast_exactly)
    patch(interpreter, "_patch_lang", patch_language_once)
    # Off as in a real launch. The interpreter spends a third of its time on these checks, then drops their results.
    patch(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))


def record_launches(patch):
    """Patch the interpreter with `patch(target, name, value)`, and return the list that collects each launch."""
    launches, programs, rng = [], [], random.Random(0)
    run, set_index = interpreter.GridExecutor.__call__, Builder.set_grid_idx

    def record_launch(self, *arguments, **options):
        launches.append(Launch(self.fn.__name__, tuple(self.grid), list(iterate_tensors(arguments))))
        programs[:] = itertools.product(*map(range, self.grid))
        rng.shuffle(programs)
        # As on a GPU, masked elements and invalid rows may compute anything.
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return run(self, *arguments, **options)

    def check_accesses(name, mask_index, counter_name):
        original = getattr(Builder, name)

        def check_access(self, *arguments, **options):
            pointers = arguments[name == "create_atomic_rmw"]
            active = pointers.data[np.broadcast_to(arguments[mask_index].data, pointers.data.shape).astype(bool)]
            if active.size:
                width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
                assert not (active % width).any(), "misaligned access"
                address = find_storage_address(launches[-1].tensors, int(active.min()), int(active.max()) + width)
                counts = getattr(launches[-1], counter_name)
                counts[address] = counts.get(address, 0) + active.size * width
            return original(self, *arguments, **options)

        patch(Builder, name, check_access)

    patch(interpreter.GridExecutor, "__call__", record_launch)
    patch(Builder, "set_grid_idx", lambda self, *_: set_index(self, *programs.pop()))
    check_accesses("create_masked_load", 1, "read")
    check_accesses("create_masked_store", 2, "written")
    check_accesses("create_atomic_rmw", 3, "written")
    return launches


def iterate_tensors(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from iterate_tensors(argument)
        elif isinstance(argument, torch.Tensor) and argument.numel():
            yield argument


def find_storage_address(tensors, start, end):
    for tensor in tensors:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if tensor.data_ptr() <= start and end <= tensor.data_ptr() + extent * tensor.element_size():
            return tensor.untyped_storage().data_ptr()
    raise AssertionError("an access is outside every tensor that the kernel was given")
