"""Every private API of torch and of Python that fastsample uses. test_internals.py fails if one changes."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

# An assertion that a GPU checks without a host sync.
assert_async = torch._assert_async

# Whether the caller is inside vmap, grad, jvp or another torch.func transform.
is_in_transform = torch._C._are_functorch_transforms_active

# A context in which an operator skips its Autograd kernel.
skip_autograd = torch._C._AutoDispatchBelowAutograd

# torch's fused, differentiable backward passes: `(output_grad, output, dim, input_dtype)`.
compute_softmax_gradient = torch._softmax_backward_data
compute_log_softmax_gradient = torch._log_softmax_backward_data

# Whether the running backward pass has `retain_graph=True`.
is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph

# `os.environ.get` takes half a microsecond for a name that is not set. This is the dictionary behind it.
ENVIRONMENT: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]

# The modules' variables that show a dispatch mode and forward-mode AD. Reading one needs no function call.
DISPATCH_VARIABLES, IS_IN_DISPATCH_MODE = vars(_python_dispatch), "_is_in_torch_dispatch_mode"
FORWARD_AD_VARIABLES, FORWARD_AD_LEVEL = vars(forward_ad), "_current_level"

# Set while an operator runs its gradient rule. A dispatch mode must then see the operator, not the backend's work.
IS_INSIDE_OPERATOR = ContextVar("is_inside_operator", default=False)

_BACKWARD_ENTRY_POINT = torch.autograd.graph._engine_run_backward.__code__
_MODES = torch._C._TorchDispatchModeKey
_functorch = torch._C._functorch


def disable_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, but the compiler is imported at the first call."""
    return torch._disable_dynamo(lambda *arguments: function(*arguments))  # it needs a function, not a method


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel may use the tensor's memory: it has some, and no tracer or transform needs to see the call."""
    return not (
        is_dynamo_compiling()
        or is_in_transform()
        or (type(tensor) is not Tensor and is_wrapper(tensor))
        or (_python_dispatch._is_in_torch_dispatch_mode and (is_tracing() or IS_INSIDE_OPERATOR.get()))
        or forward_ad._current_level >= 0
        or tensor.is_meta
    )


def is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor's class implements torch's operations itself, as a DTensor or a fake tensor does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_dtensor(tensor: Tensor) -> bool:
    """Importing the class would take longer than importing fastsample."""
    return type(tensor) is not Tensor and hasattr(type(tensor), "full_tensor")


def is_tracing() -> bool:
    """Whether torch.compile, torch.export, make_fx or a fake tensor mode is running the caller."""
    return is_dynamo_compiling() or any(torch._C._get_dispatch_mode(mode) for mode in (_MODES.FAKE, _MODES.PROXY))


def find_joint_graph() -> torch.fx.Graph | None:
    """The graph being traced, if it is one of the compiler's graphs of a forward and a backward pass."""
    mode: Any = torch._C._get_dispatch_mode(_MODES.PROXY)
    if mode is None:
        return None
    graph = mode.tracer.graph
    return graph if any("tangents" in node.name for node in graph.find_nodes(op="placeholder")) else None


def get_data_address(tensor: Tensor) -> int | None:
    """Identifies the tensor's storage. None if it has none of its own, like a sparse tensor or a wrapper."""
    if is_wrapper(tensor) or not torch._C._has_storage(tensor):
        return None
    return tensor.untyped_storage().data_ptr()


def is_constant(number: float) -> bool:
    """Under torch.compile: whether the graph is specialized to this number. The query adds no guard."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import, and loaded by the compiler

    return has_static_value(number)


def has_tangent(tensor: Tensor) -> bool:
    # Level 0 is the only one. It is explicit because a compiled graph enters it without telling `forward_ad`.
    return not tensor.is_inference() and forward_ad.unpack_dual(tensor, level=0).tangent is not None


def is_transformed(tensor: Tensor) -> bool:
    """Whether torch.func is active, or the tensor has a tangent or belongs to a batched backward pass."""
    if is_dynamo_compiling():
        return is_in_transform() or forward_ad.unpack_dual(tensor).tangent is not None
    if is_in_transform() or _functorch.is_legacy_batchedtensor(tensor):
        return True
    return (forward_ad._current_level >= 0 or IS_INSIDE_OPERATOR.get()) and has_tangent(tensor)


def unwrap_tensor(tensor: Tensor) -> Tensor:
    """The values behind a torch.func tensor, for all entries of every vmap at once."""
    while not is_dynamo_compiling() and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def count_aliases(tensor: Tensor) -> int:
    """The number of live tensors that share this one's storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` holds one reference


def get_version(tensor: Tensor) -> int:
    """A counter that each in-place operation on the tensor, or on an alias of it, increments."""
    return tensor._version


def get_view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def get_sequence_number(node: Any) -> int:
    """Autograd numbers the nodes of each thread in order of creation."""
    return int(node._sequence_nr())


def find_backward_roots() -> list[Any]:
    """The nodes from which the running backward passes started.

    The engine does not expose them, so they are read from the arguments of its Python entry point. On a GPU that
    frame belongs to another thread.
    """
    roots = []
    frame: Any
    for frame in sys._current_frames().values():
        while frame is not None:
            if frame.f_code is _BACKWARD_ENTRY_POINT:
                outputs = frame.f_locals.get("t_outputs", ())
                roots += [output.grad_fn if isinstance(output, Tensor) else output.node for output in outputs]
            frame = frame.f_back
    return roots


def iterate_saved_tensors(node: Any) -> Iterator[Tensor | None]:
    """The tensors that an autograd node still holds, with None for each one that is behind a saved-tensor hook."""
    for name in _list_saved_attributes(node.__class__):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # the node has run and released its tensors
            continue
        for entry in saved if isinstance(saved, tuple) else [saved]:
            if entry is not None and entry.unpack_hook is not None:
                yield None
            elif entry is not None and entry.data is not None:
                yield entry.data
    # A Python node, such as a compiled graph's, may also hold tensors as attributes of its `ctx`.
    for value in getattr(node, "__dict__", {}).values():
        entries = value if isinstance(value, (list, tuple)) else [value]
        yield from (entry for entry in entries if isinstance(entry, Tensor))


@functools.lru_cache(256)
def _list_saved_attributes(node_type: Any) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]
