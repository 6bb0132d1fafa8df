"""The NumPy spellings of keywords that torch's argument parser accepts, for the drop-ins."""

import functools
from collections.abc import Callable
from typing import Any, cast

_TORCH_NAMES = {"axis": "dim", "x": "input", "a": "input", "x1": "input"}


def accept_numpy_keywords[Function: Callable[..., Any]](function: Function) -> Function:
    """A decorator that accepts `axis` for `dim`, and `x`, `a` or `x1` for `input`."""

    @functools.wraps(function)
    def call_function(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            for alias in _TORCH_NAMES:
                if alias in keywords:
                    if (name := _TORCH_NAMES[alias]) in keywords:
                        raise TypeError(f"{function.__name__}() got both {name!r} and its alias {alias!r}")
                    keywords[name] = keywords.pop(alias)
        return function(*arguments, **keywords)

    return cast(Function, call_function)
