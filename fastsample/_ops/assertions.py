"""Checks of tensor values that never make the host wait for a GPU."""

from torch import Tensor

from .._request import make_invalid_row_error
from .internals import assert_async, is_in_transform, is_tracing, is_wrapper, unwrap_tensor


def assert_condition(condition: Tensor, message: str) -> None:
    """Raise `ValueError` if the 0-d `condition` is false. On a GPU, and when traced, use an asynchronous assertion."""
    if is_in_transform():
        condition = unwrap_tensor(condition).all()
    if not _is_readable(condition):
        assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def assert_valid_rows(is_invalid: Tensor, cause: str) -> None:
    """Assert that `is_invalid [...]` is false for every row. On the CPU, the error names the first invalid row."""
    if not _is_readable(is_invalid):
        assert_async(~is_invalid.any(), f"a row is invalid: {cause}")
    elif is_invalid.any():
        raise make_invalid_row_error(is_invalid.nonzero()[0].tolist(), cause)


def _is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and not is_tracing() and not is_wrapper(tensor)
