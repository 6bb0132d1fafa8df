"""Converts between a primitive's arguments, which include named tuples, and the flat arguments of its operator."""

import types
import typing
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A per-row setting is a number or a tensor, so it takes two operator arguments. The tensor's name has this suffix.
PER_ROW_SUFFIX = "_tensor"

_SCHEMA_TYPES = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.Generator: "Generator",
}


class Parameter(NamedTuple):
    """A parameter of a primitive, or a field of a named tuple among its parameters."""

    name: str
    value_type: Any  # for a per-row setting, the type of the number
    is_optional: bool
    is_per_row: bool
    fields: tuple["Parameter", ...]


def parse_parameters(annotated: Any) -> tuple[Parameter, ...]:
    """Read the type annotations of a function or a named tuple."""
    parameters = []
    for name, annotation in typing.get_type_hints(annotated).items():
        if name == "return":
            continue
        members = typing.get_args(annotation) or (annotation,)
        value_types = [member for member in members if member is not types.NoneType]
        is_per_row = len(value_types) > 1
        (value_type,) = [member for member in value_types if not (is_per_row and member is Tensor)]
        fields = () if value_type in _SCHEMA_TYPES else parse_parameters(value_type)
        parameters.append(Parameter(name, value_type, types.NoneType in members, is_per_row, fields))
    return tuple(parameters)


def list_declarations(parameters: Sequence[Parameter]) -> list[str]:
    """The operator's arguments in torch's schema language, such as `float? top_p` and `Tensor? top_p_tensor`."""
    declarations = []
    for name, value_type, is_optional, is_per_row, fields in parameters:
        if fields:
            declarations += list_declarations(fields)
        elif is_per_row:
            declarations += [f"{_SCHEMA_TYPES[value_type]}? {name}", f"Tensor? {name}{PER_ROW_SUFFIX}"]
        else:
            declarations.append(f"{_SCHEMA_TYPES[value_type]}{'?' if is_optional else ''} {name}")
    return declarations


def flatten_arguments(parameters: Sequence[Parameter], arguments: Sequence[Any]) -> list[Any]:
    flat_arguments = []
    for parameter, value in zip(parameters, arguments, strict=True):
        if parameter.fields:
            flat_arguments += flatten_arguments(parameter.fields, parameter.value_type() if value is None else value)
        elif parameter.is_per_row:
            flat_arguments += [None, value] if isinstance(value, Tensor) else [value, None]
        else:
            flat_arguments.append(value)
    return flat_arguments


def unpack_arguments(parameters: Sequence[Parameter], flat_arguments: Iterator[Any]) -> list[Any]:
    """The inverse of `flatten_arguments`. An optional named tuple that holds no tensor becomes None."""
    arguments = []
    for _, value_type, is_optional, is_per_row, fields in parameters:
        if fields:
            values = unpack_arguments(fields, flat_arguments)
            is_absent = is_optional and not any(isinstance(value, Tensor) for value in values)
            arguments.append(None if is_absent else value_type(*values))
        elif is_per_row:
            number, tensor = next(flat_arguments), next(flat_arguments)
            arguments.append(number if tensor is None else tensor)
        else:
            arguments.append(next(flat_arguments))
    return arguments


def detach_arguments(*arguments: Any) -> list[Any]:
    """The arguments with every floating-point tensor detached, inside named tuples too."""
    detached = []
    for value in arguments:
        if isinstance(value, tuple):
            value = type(value)(*detach_arguments(*value))
        elif isinstance(value, Tensor) and value.is_floating_point():
            value = value.detach()
        detached.append(value)
    return detached
