"""Validates a set of tokens for each row, given as a bool mask, a tensor of ids or nested lists."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.assertions import assert_condition
from .._ops.internals import is_plain
from .._request import PADDING
from .scalars import is_number, is_symbolic
from .tensors import ID_DTYPES, check_memory, move_to_device

type TokenSet = Tensor | Collection[Any]

_MIN_MASK_LENGTH = 16  # a shorter list of 0s and 1s is plausible as ids


class RaggedIds(NamedTuple):
    """Rows of ids that differ in length."""

    ids: Tensor  # int64 [sum(row_lengths)]
    row_lengths: list[int]
    leading: list[int]


def check_token_set(name: str, value: Any, vocab_size: int) -> Tensor | RaggedIds:
    """Return a bool mask `[..., vocab_size]`, or int64 ids from -1 to `vocab_size - 1`: `[..., n]` or ragged."""
    if _is_array(value):
        tokens = _to_token_tensor(name, value)
    else:
        leading, rows = _split_rows(name, value, vocab_size)
        tokens, row_lengths = _concatenate_rows(name, rows), [len(row) for row in rows]
        if min(row_lengths) < max(row_lengths):
            if tokens.dtype is torch.bool:
                raise ValueError(f"{name} must be a bool mask [..., {vocab_size}] or ids, got ragged lists of bools")
            return RaggedIds(_check_id_range(name, tokens, vocab_size), row_lengths, leading)
        tokens = tokens.view(*leading, row_lengths[0])
    if not tokens.ndim or (tokens.dtype is torch.bool and tokens.shape[-1] != vocab_size):
        raise ValueError(
            f"{name} must be a bool mask [..., {vocab_size}] or ids [..., n], got shape {list(tokens.shape)}"
        )
    if tokens.dtype is torch.bool:
        return tokens
    ids = _check_id_range(name, tokens, vocab_size)
    if _has_mask_length(ids.shape[-1], vocab_size) and ids.numel():
        assert_condition(((ids < 0) | (ids > 1)).any(), f"{name} holds only 0s and 1s: pass a mask as bool")
    return ids


def _has_mask_length(length: int, vocab_size: int) -> bool:
    """Whether a row could have an entry for each token of this vocabulary, with or without its padding."""
    if is_symbolic(length):
        return False
    return length == vocab_size >= 8 or (length >= _MIN_MASK_LENGTH and vocab_size <= 2 * length <= 4 * vocab_size)


def _check_id_range(name: str, ids: Tensor, vocab_size: int) -> Tensor:
    ids = ids.long()
    is_in_range = (ids >= PADDING) & (ids < vocab_size)
    if not (ids.is_cpu and is_plain(ids)):
        assert_condition(is_in_range.all(), f"{name} holds an id outside the vocabulary")
    elif not is_in_range.all():
        raise _make_range_error(name, int(ids[~is_in_range][0]), vocab_size)
    return ids


def _make_range_error(name: str, token: int, vocab_size: int) -> ValueError:
    return ValueError(f"{name} must hold ids from 0 to {vocab_size - 1}, or -1 as padding, got {token}")


def _is_array(value: Any) -> bool:
    """Whether `value` is a tensor, or a NumPy array or scalar."""
    return isinstance(value, Tensor) or hasattr(value, "dtype")


def _to_token_tensor(name: str, value: Any) -> Tensor:
    tokens = value if isinstance(value, Tensor) else torch.as_tensor(value.copy(), device="cpu")
    check_memory(name, tokens, wrapper_allowed=True)
    if tokens.dtype is not torch.bool and tokens.dtype not in ID_DTYPES:
        raise TypeError(f"{name} must be a bool mask, or int32 or int64 ids, got {tokens.dtype}")
    return tokens


def _split_rows(name: str, value: Any, vocab_size: int) -> tuple[list[int], list[Tensor]]:
    """The leading shape of nested lists, and each innermost list as a 1-D tensor."""
    if _is_array(value) and value.ndim:
        tokens = _to_token_tensor(name, value)
        return list(tokens.shape[:-1]), list(tokens.unsqueeze(0).flatten(0, -2))
    if not isinstance(value, (list, tuple, range, set, frozenset)):
        raise TypeError(f"{name} must be a bool mask, or a tensor or list of ids, got {value!r}")
    items = list(value)
    if {*map(type, items)} <= {int} or all(_is_scalar(item) for item in items):
        return [], [_convert_row(name, items, vocab_size)]
    parts = [_split_rows(name, item, vocab_size) for item in items]
    if any(shape != parts[0][0] or not rows for shape, rows in parts):
        raise ValueError(f"only the innermost lists of {name} may be empty or differ in length")
    return [len(parts), *parts[0][0]], [row for _, rows in parts for row in rows]


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int) or (_is_array(value) and not value.ndim)


def _convert_row(name: str, items: Sequence[Any], vocab_size: int) -> Tensor:
    types = {*map(type, items)}
    if types == {bool}:
        return torch.tensor(items, device="cpu")
    if not types <= {int}:
        if not all(is_number(item, int) for item in items):  # 0-d tensors stay on their device
            rows = [_to_token_tensor(name, item if _is_array(item) else torch.tensor(item)).view(1) for item in items]
            return _concatenate_rows(name, rows)
        items = [int(item) for item in items]
    for token in (min(items), max(items)) if items else ():
        if not PADDING <= token < vocab_size:
            raise _make_range_error(name, token, vocab_size)
    return torch.tensor(items, dtype=torch.int64, device="cpu")


def _concatenate_rows(name: str, rows: Sequence[Tensor]) -> Tensor:
    """The result is on the accelerator if any row is."""
    is_mask = rows[0].dtype is torch.bool
    if any((row.dtype is torch.bool) != is_mask for row in rows):
        raise ValueError(f"{name} must be a bool mask or ids, got a mix of bools and integers")
    like = next((row for row in rows if not row.is_cpu), rows[0])
    return torch.cat([move_to_device(name, row, row.dtype, like) for row in rows])
