"""Compiles and launches kernels: one variant for any batch size and setting values, in little host time.

This is the only module that uses Triton's private API: a compiled kernel's `run`, `function` and `packed_metadata`.
"""

import inspect
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton import knobs
from triton.knobs import HookChain
from triton.runtime import driver

# Other releases get the public launch call, which takes a few microseconds longer.
TESTED_RELEASES = ("3.6", "3.9")

type Launches = dict[Any, tuple[Any, ...]]  # the arguments of each kernel


class Variant(NamedTuple):
    """Everything that determines the compiled code. `type_key` must differ wherever the argument types do."""

    kernel: Any
    constants: tuple[Any, ...]
    warp_count: int
    max_registers: int | None
    device: torch.device
    type_key: Any


class BoundKernel(NamedTuple):
    """A variant and its grid. The fields after `launch` let `launch_kernels` bypass that public call."""

    launch: Callable[..., None]
    code: tuple[Any, ...] | None = None
    get_stream: Any = None
    device: Any = None
    has_several_devices: bool = False


class Pointer(int):
    """The address of a tensor that many launches use. For each tensor argument, the launcher would query the driver."""

    base: Tensor
    dtype: torch.dtype

    def __new__(cls, base: Tensor) -> "Pointer":
        self = super().__new__(cls, base.data_ptr())
        self.base, self.dtype = base, base.dtype
        return self


class _UnalignedPointer:
    """Replaces a tensor at compile time, so that the compiler assumes nothing about its address."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return self.dtype.itemsize


_runtime = knobs.runtime
_compiled: dict[Variant, Any] = {}
_locks: dict[Variant, threading.Lock] = {}


def bind_kernel(variant: Variant, grid: tuple[int, int, int], example: tuple[Any, ...]) -> BoundKernel:
    """Compile the kernel for arguments that are typed like `example`."""
    kernel, constants = variant.kernel, variant.constants
    if _runtime.interpret:
        return BoundKernel(
            lambda *arguments: kernel[grid](*_convert_arguments(kernel, arguments, _to_interpreted), *constants)
        )

    device_index = -1 if variant.device.index is None else variant.device.index
    # Threads that need the same variant wait for one of them to compile it.
    with _locks.setdefault(variant, threading.Lock()), torch.cuda.device(device_index):
        if variant not in _compiled:
            _compiled[variant] = _compile_variant(variant, example)
        compiled, device = _compiled[variant], driver.active.get_current_device()

    def launch_through_triton(*arguments: Any) -> None:
        with torch.cuda.device(device_index):
            compiled[grid](*arguments, *constants)

    if ".".join(triton.__version__.split(".")[:2]) not in TESTED_RELEASES:
        return BoundKernel(launch_through_triton)
    code = compiled.run, grid, compiled.function, compiled.packed_metadata, constants
    return BoundKernel(
        launch_through_triton, code, driver.active.get_current_stream, device, torch.cuda.device_count() > 1
    )


def launch_kernels(kernels: Mapping[Any, BoundKernel], launches: Launches) -> None:
    """Launch `kernels[key]` for each key in order, on the current stream of their device, which they all share."""
    # A profiler adds its hooks to these chains, or replaces them.
    on_enter, on_exit = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    has_enter_hook = on_enter.calls if type(on_enter) is HookChain else on_enter is not None
    has_hooks = has_enter_hook or (on_exit.calls if type(on_exit) is HookChain else on_exit is not None)
    stream = None
    for key in launches:
        launch, code, get_stream, device, has_several_devices = kernels[key]
        if (
            stream is None
            and code
            and not (has_hooks or (has_several_devices and device != torch.cuda.current_device()))
        ):
            stream = get_stream(device)
        if stream is None or code is None:
            launch(*launches[key])
        else:
            run, (x, y, z), function, metadata, constants = code
            run(x, y, z, stream, function, metadata, None, None, None, *launches[key], *constants)


def _compile_variant(variant: Variant, example: tuple[Any, ...]) -> Any:
    # `debug` keeps the assertions on invalid rows. The hashes overflow on purpose.
    options: dict[str, Any] = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}
    target = driver.active.get_current_target()
    if target.backend == "cuda":
        options |= {"maxnreg": variant.max_registers, "launch_pdl": target.arch >= 90}
    arguments = *_convert_arguments(variant.kernel, example, _to_unspecialized), *variant.constants
    compiled = variant.kernel.warmup(*arguments, grid=(1,), num_warps=variant.warp_count, **options)
    compiled[1, 1, 1]  # loads the binary, before another thread can find it half loaded
    return compiled


def _convert_arguments(annotated: Any, values: tuple[Any, ...], convert: Callable[[Any], Any]) -> list[Any]:
    """Apply `convert` to each leaf, and give each plain tuple the type of its annotation in a kernel or a tuple."""
    annotations = inspect.get_annotations(getattr(annotated, "fn", annotated)).values()
    return [
        kind(*_convert_arguments(kind, value, convert)) if isinstance(value, tuple) and value else convert(value)
        for kind, value in zip(annotations, values, strict=False)
    ]


def _to_unspecialized(value: Any) -> Any:
    """Triton specializes on integer widths, on 1 and on multiples of 16. Inside a tuple that cannot be disabled."""
    if isinstance(value, Tensor | Pointer):
        return _UnalignedPointer(value.dtype)
    return 2**32 + 1 if isinstance(value, int) else value


def _to_interpreted(value: Any) -> Any:
    return value.base if isinstance(value, Pointer) else value
