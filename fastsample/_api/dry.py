"""The DRY repetition penalty, as a sparse bias."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, int64

from .._arguments.settings import FloatSetting, IntSetting, check_setting
from .._arguments.tensors import ID_DTYPES, check_memory, check_table, make_id_dtype_error
from .._filters.dry import compute_dry_penalties
from .._logprob_math import to_column
from .._ops.assertions import assert_condition
from .._rules import RULES


def compute_dry_bias(
    token_ids: Tensor,
    *,
    multiplier: FloatSetting,
    base: FloatSetting = 1.75,
    allowed_length: IntSetting = 2,
    sequence_breaker_ids: Tensor | Collection[int] = (),
    last_n: IntSetting = 1024,
) -> tuple[Tensor, Tensor]:
    """Compute the DRY penalty on each token that would extend a repetition, for the ``bias`` of :func:`sample`.

    Let L be the length of the longest suffix of the row that occurred earlier followed by token t. If L is at least
    ``allowed_length``, the bias of t is ``-multiplier * base ** (L - allowed_length)``, limited to -1e30. Each number
    may instead have one value for each row.

    Args:
        token_ids (Tensor): The prompt and output so far, int64 or int32 ``[..., n]``. Padding (-1) is skipped wherever
            it is. An id outside the vocabulary can be part of a match, and its bias is ignored.
        multiplier (float or Tensor): The penalty of the shortest penalized match, at least 0. 0 turns DRY off.
        base (float or Tensor): The penalty's growth for each further token, at least 1. Default: 1.75.
        allowed_length (int or Tensor): The shortest match that is penalized, at least 1. Default: 2.
        sequence_breaker_ids (Collection[int] or Tensor): Ids that no match includes and that are never penalized,
            ``[m]``, or ``[..., m]`` padded with -1. Default: ().
        last_n (int or Tensor): Only this many of the last tokens are searched. Default: 1024.

    Returns:
        A sparse bias ``(ids, values)``: int64 ids padded with -1, and float32 values.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an argument has the wrong shape, device or value. On CUDA, a per-row value out of range triggers
            a device-side assertion instead.

    Example:
        >>> bias = fs.compute_dry_bias(torch.tensor([[0, 1, 2, 3, 0, 1, 2]]), multiplier=0.8)
        >>> fs.filter_logits(torch.zeros(1, 4), bias=bias)
        tensor([[ 0.0000,  0.0000,  0.0000, -1.4000]])
    """
    check_memory("token_ids", token_ids)
    if token_ids.dtype not in ID_DTYPES:
        raise make_id_dtype_error("token_ids", token_ids.dtype)
    if not token_ids.ndim:
        raise ValueError("token_ids must have shape [..., n], got a 0-d tensor")
    settings = {"multiplier": multiplier, "base": base, "allowed_length": allowed_length, "last_n": last_n}
    columns = {name: _check_column(name, value, token_ids) for name, value in settings.items()}
    breaker_ids = _check_breakers(sequence_breaker_ids, token_ids)
    return compute_dry_penalties(token_ids.long(), breaker_ids=breaker_ids, **columns)


def _check_column(name: str, value: Any, token_ids: Tensor) -> Any:
    value, rule = check_setting(name, value, token_ids, token_ids.shape[:-1]), RULES[name]
    if isinstance(value, Tensor):
        assert_condition((value.clamp(rule.low, rule.high) == value).all(), f"{name} must be {rule.requirement}")
        value = value.detach()
    return to_column(value, token_ids)


def _check_breakers(ids: Any, token_ids: Tensor) -> Tensor | None:
    if not isinstance(ids, Tensor):
        if isinstance(ids, str | bytes) or not isinstance(ids, Collection):
            raise TypeError(f"sequence_breaker_ids must be a collection or tensor of token ids, got {ids!r}")
        if not len(ids):
            return None
        try:
            ids = torch.tensor(list(ids), device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"sequence_breaker_ids must hold token ids, got {ids!r}") from None
    if ids.ndim == 1:
        ids = ids[(None,) * (token_ids.ndim - 1)]
    return check_table("sequence_breaker_ids", ids, token_ids, int64)
