"""The path from a primitive to a backend.

An eager call on ordinary tensors goes directly to the backend, because torch's dispatcher would cost more host time
than the rest of the call. Under torch.compile, a tracer or a transform, the call goes through the primitive's custom
operator `fastsample::<name>`. Both paths use the same gradient rule.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import _torch
from .._request import MAX_VOCAB_SIZE, Request
from .backends import BACKEND_VARIABLE, BACKENDS, select_backend
from .batching import merge_batch_dim
from .internals import (
    DISPATCH_VARIABLES,
    ENVIRONMENT,
    FORWARD_AD_LEVEL,
    FORWARD_AD_VARIABLES,
    IS_IN_DISPATCH_MODE,
    IS_INSIDE_OPERATOR,
    disable_dynamo,
    has_tangent,
    is_in_transform,
    is_plain,
    skip_autograd,
)
from .random import draw_random_bits, restore_rng_on_recompute
from .schemas import flatten_arguments, list_declarations, parse_parameters, unpack_arguments

# The shape and dtype of each result, or None for a result that was not requested.
type ResultSpecs = Sequence[tuple[Sequence[int], torch.dtype] | None]

_LIBRARY = torch.library.Library("fastsample", "FRAGMENT")
PRIMITIVES: dict[str, "Primitive"] = {}
_CONSTANT_TYPES = frozenset({type(None), bool, int, float, torch.dtype})


def define_primitive[**Arguments](
    result_count: int = 1, **options: Any
) -> Callable[[Callable[Arguments, ResultSpecs]], Callable[Arguments, Any]]:
    """A decorator that replaces a function that describes a call's results by that call. See `Primitive`."""

    def define_call(describe_results: Callable[..., ResultSpecs]) -> Any:
        primitive = PRIMITIVES[describe_results.__name__] = Primitive(describe_results, result_count, **options)
        return functools.update_wrapper(_make_call(primitive), describe_results)

    return define_call


def register_gradient[Rule: Callable[..., Any]](call: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """A decorator for the function that replaces the primitive `call` when one of its arguments needs a derivative."""

    def register_rule(rule: Rule) -> Rule:
        PRIMITIVES[call.__name__].gradient_rule = rule
        return rule

    return register_rule


def needs_gradient(value: Any) -> bool:
    """Whether `value` is a tensor whose dependents need derivatives, in reverse or forward mode."""
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return False
    return (value.requires_grad and torch.is_grad_enabled()) or has_tangent(value)


def _get_logits(arguments: Sequence[Any]) -> Tensor:
    return arguments[0].logits if type(arguments[0]) is Request else arguments[0]


def _make_call(primitive: "Primitive") -> Callable[..., Any]:
    name, implementation, marked_results = primitive.name, primitive.implementation, primitive.marked_results
    has_other_tensors = any(entry.is_per_row or entry.value_type is Tensor for entry in primitive.parameters[1:])

    def call_primitive(*arguments: Any) -> Any:
        """The usual case of `is_plain` and `Primitive.call_eagerly`, without their function calls."""
        first = arguments[0]
        logits = first.logits if type(first) is Request else first
        if is_dynamo_compiling() or is_in_transform() or FORWARD_AD_VARIABLES[FORWARD_AD_LEVEL] >= 0:
            return primitive.call_operator(arguments)
        cuda_device = logits.is_cuda and logits.device
        if (
            type(logits) is not Tensor
            or DISPATCH_VARIABLES[IS_IN_DISPATCH_MODE]
            or (not cuda_device and logits.is_meta)
        ) and not is_plain(logits):
            return primitive.call_operator(arguments)
        shape = logits.shape
        if 0 in shape or shape[-1] > MAX_VOCAB_SIZE or (logits.requires_grad and torch.is_grad_enabled()):
            return primitive.call_eagerly(arguments)
        if primitive.gradient_rule is not None:
            values = () if first is logits else first[1:-2] + (first.adjustments or ())
            for value in values + arguments[1:] if has_other_tensors else values:
                if type(value) not in _CONSTANT_TYPES and Tensor in type(value).__mro__ and value.requires_grad:
                    return primitive.call_eagerly(arguments)
        forced_name = ENVIRONMENT[BACKEND_VARIABLE] if BACKEND_VARIABLE in ENVIRONMENT else None
        backend = BACKENDS[forced_name, cuda_device, logits.dtype]
        results = implementation(backend, *arguments) if implementation else backend.__dict__[name](*arguments)
        if marked_results and backend is not _torch and logits.is_cpu and (first is logits or first.raise_on_invalid):
            primitive.raise_for_marked_rows(arguments, results)
        return results

    return call_primitive


class Primitive:
    """A function of the backends, and its custom operator.

    Args:
        describe_results: has the primitive's name and annotated parameters, the first being the logits or a `Request`.
        result_count: the number of results. Several are returned as a tuple.
        marked_results: the indices of the results that hold -1 or NaN for an invalid row.
        implementation: takes a backend and the arguments. By default it is the backend's function of the same name.
        max_ndim: the most dimensions that the logits may have.
        is_random: whether the backends draw from a torch generator. The operator then takes one more argument, a
            random number, which stops a compiler from merging equal calls and lets vmap apply its `randomness`.
    """

    def __init__(
        self,
        describe_results: Callable[..., ResultSpecs],
        result_count: int,
        *,
        marked_results: Sequence[int] = (),
        implementation: Callable[..., Any] | None = None,
        max_ndim: float = math.inf,
        is_random: bool = False,
    ) -> None:
        self.name, self.describe_results, self.result_count = describe_results.__name__, describe_results, result_count
        self.marked_results, self.implementation = marked_results, implementation
        self.max_ndim, self.is_random = max_ndim, is_random
        self.gradient_rule: Callable[..., Any] | None = None
        self.parameters = parse_parameters(describe_results)
        self.defaults = tuple(entry.default for entry in inspect.signature(describe_results).parameters.values())

        declarations = list_declarations(self.parameters) + ["Tensor nonce"] * is_random
        schema = f"{self.name}({', '.join(declarations)}) -> ({', '.join(['Tensor'] * result_count)})"
        _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag] + [torch.Tag.nondeterministic_seeded] * is_random)
        self.operator = getattr(torch.ops.fastsample, self.name).default
        _LIBRARY.impl(self.name, disable_dynamo(self._run_kernel), "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, disable_dynamo(self._run_autograd_kernel), "Autograd")
        torch.library.register_fake(self.operator, self._run_fake_kernel, lib=_LIBRARY)
        torch.library.register_vmap(self.operator, disable_dynamo(self._run_batching_rule), lib=_LIBRARY)

    def call_eagerly(self, arguments: tuple[Any, ...]) -> Any:
        arguments += self.defaults[len(arguments) :]
        if not torch.is_grad_enabled():
            return self._call_backend(arguments)
        if self.gradient_rule is not None and (
            _get_logits(arguments).requires_grad
            or any(map(needs_gradient, flatten_arguments(self.parameters, arguments)))
        ):
            return self.gradient_rule(*arguments)
        with torch.no_grad():
            return self._call_backend(arguments)

    def call_operator(self, arguments: tuple[Any, ...]) -> Any:
        arguments += self.defaults[len(arguments) :]
        flat_arguments = flatten_arguments(self.parameters, arguments)
        if self.is_random:
            return self.operator(*flat_arguments, draw_random_bits((), flat_arguments[0], None))
        outputs = self.operator(*flat_arguments)
        if self.result_count == 1:
            return outputs
        specs = self.describe_results(*arguments)
        return tuple([None if spec is None else output for output, spec in zip(outputs, specs, strict=True)])

    def raise_for_marked_rows(self, arguments: Sequence[Any], results: Any) -> None:
        """Interpreted kernels cannot assert, so the torch backend raises the error for a row that they marked."""
        logits = _get_logits(arguments)
        for index in self.marked_results:
            result = results if self.result_count == 1 else results[index]
            if result is None:
                continue
            if result.is_floating_point():
                is_marked = result.isnan()
            else:  # after the first entry of a row's list, -1 is padding
                is_marked = (result[..., 0] if result.ndim == logits.ndim else result) < 0
            if is_marked.any():
                self._get_implementation(_torch)(*arguments)
                raise RuntimeError(f"the kernels marked a row in {self.name} that the torch backend finds valid")

    def _get_implementation(self, backend: ModuleType) -> Callable[..., Any]:
        return functools.partial(self.implementation, backend) if self.implementation else getattr(backend, self.name)

    def _call_backend(self, arguments: Sequence[Any]) -> Any:
        first, logits = arguments[0], _get_logits(arguments)
        if not logits.numel():
            return self._allocate_results(arguments, logits.device)
        backend = select_backend(logits)
        results = self._get_implementation(backend)(*arguments)
        if backend is not _torch and logits.is_cpu and (first is logits or first.raise_on_invalid):
            self.raise_for_marked_rows(arguments, results)
        return results

    def _allocate_results(self, arguments: Sequence[Any], device: torch.device) -> Any:
        specs = self.describe_results(*arguments)
        results = tuple(spec and torch.empty(spec[0], dtype=spec[1], device=device) for spec in specs)
        return results[0] if self.result_count == 1 else results

    def _to_outputs(self, results: Any) -> Any:
        """An operator returns an empty tensor in place of None."""
        if self.result_count == 1:
            return results
        return tuple(results[0].new_empty(0) if result is None else result for result in results)

    def _run_kernel(self, *flat_arguments: Any) -> Any:
        return self._to_outputs(self._call_backend(unpack_arguments(self.parameters, iter(flat_arguments))))

    def _run_fake_kernel(self, *flat_arguments: Any) -> Any:
        arguments = unpack_arguments(self.parameters, iter(flat_arguments))
        return self._to_outputs(self._allocate_results(arguments, flat_arguments[0].device))

    def _run_autograd_kernel(self, *flat_arguments: Any) -> Any:
        """torch.func calls this once for each of its levels, and an exported graph each time that it runs."""
        if self.gradient_rule is not None and any(map(needs_gradient, flat_arguments)):
            token = IS_INSIDE_OPERATOR.set(True)
            try:
                return self._to_outputs(self.gradient_rule(*unpack_arguments(self.parameters, iter(flat_arguments))))
            finally:
                IS_INSIDE_OPERATOR.reset(token)
        with skip_autograd(), restore_rng_on_recompute() if self.is_random else contextlib.nullcontext():
            return self.operator(*flat_arguments)

    def _run_batching_rule(self, info: Any, batch_dims: Sequence[int | None], *flat_arguments: Any) -> Any:
        if self.is_random and info.randomness != "different":
            raise RuntimeError('vmap of multinomial over batched weights needs randomness="different", as in torch')
        arguments, sizes = merge_batch_dim(self.parameters, flat_arguments, batch_dims, info.batch_size, self.max_ndim)
        nonce = flat_arguments[-1:] if self.is_random else ()
        outputs = self.operator(*flatten_arguments(self.parameters, arguments), *nonce)
        if self.result_count == 1:
            return outputs.unflatten(0, sizes), 0
        dims = tuple(None if spec is None else 0 for spec in self.describe_results(*arguments))
        return tuple(
            out if dim is None else out.unflatten(0, sizes) for out, dim in zip(outputs, dims, strict=True)
        ), dims
