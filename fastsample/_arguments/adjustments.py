"""Validates `bitmask`, `bias` and `penalties` into one `Adjustments`."""

from typing import Any

from torch import Tensor, int32, int64
from torch.compiler import is_dynamo_compiling

from .._request import PADDING, Adjustments, get_working_dtype
from .._rules import RULES
from .settings import Layout, Penalties, TokenBans, check_setting
from .tensors import check_table

_NO_BIAS, _NO_PENALTIES = (None, None, None), (None, None, 1.0, 0.0, 0.0)
_REPETITION, _PRESENCE, _FREQUENCY = RULES["repetition"], RULES["presence"], RULES["frequency"]


def make_adjustments(logits: Tensor, bitmask: Any, bias: Any, penalties: Any, layout: Layout) -> Adjustments:
    """Each of the three arguments may be None. `layout` applies to the per-row penalty values."""
    fields = (
        None if bitmask is None else check_bitmask(bitmask, logits),
        *(_NO_BIAS if bias is None else _check_bias(bias, logits)),
        *(_NO_PENALTIES if penalties is None else _check_penalties(penalties, logits, layout)),
    )
    return tuple.__new__(Adjustments, fields)


def check_bitmask(bitmask: Any, logits: Tensor) -> Tensor:
    """Return the mask as int32 `[*leading, words]` on the logits' device."""
    if not isinstance(bitmask, Tensor) or bitmask.dtype is not int32:
        actual = bitmask.dtype if isinstance(bitmask, Tensor) else type(bitmask).__name__
        raise TypeError(f"bitmask must be an int32 tensor, got {actual}. fastsample.bitmask packs a bool mask or ids")
    if bitmask.ndim == 1:
        bitmask = bitmask[(None,) * (logits.ndim - 1)]
    bitmask = check_table("bitmask", bitmask, logits, int32)
    vocab_size, word_count = logits.shape[-1], bitmask.shape[-1]
    expected = (vocab_size + 31) // 32
    # Vocabulary padding makes a mask slightly wider or narrower than the logits. An unpacked mask is much wider, and a
    # list of ids or the mask of another vocabulary is usually much narrower.
    if word_count > 2 * expected or 64 * word_count < vocab_size or expected < word_count == vocab_size:
        raise ValueError(
            f"bitmask must pack 32 tokens into each word and cover at least half the vocabulary: expected {expected} "
            f"words for {vocab_size} logits, got {word_count}. fastsample.bitmask packs a bool mask or ids"
        )
    return bitmask


def _check_bias(bias: Any, logits: Tensor) -> tuple[Tensor | None, ...]:
    """The dense bias, and the ids and values of the sparse bias."""
    dtype = get_working_dtype(logits)
    if isinstance(bias, Tensor):
        if bias.ndim == 0 or bias.shape[-1] != logits.shape[-1]:
            raise ValueError(f"a dense bias must have shape [..., {logits.shape[-1]}], got {list(bias.shape)}")
        if bias.ndim == 1:
            bias = bias[(None,) * (logits.ndim - 1)]
        return check_table("bias", bias, logits, dtype), None, None
    if not isinstance(bias, (tuple, list)) or len(bias) != 2:
        raise TypeError(f"bias must be a tensor [..., V] or a pair of tensors (ids, values), got {type(bias).__name__}")
    ids, values = check_table("bias ids", bias[0], logits, int64), check_table("bias values", bias[1], logits, dtype)
    if ids.shape != values.shape:
        raise ValueError(
            f"bias ids and values must have the same shape, got {list(ids.shape)} and {list(values.shape)}"
        )
    if type(bias) is TokenBans:
        ids = ids.where(ids < logits.shape[-1], PADDING)
    return None, ids, values


def _check_penalties(penalties: Any, logits: Tensor, layout: Layout) -> tuple[Any, ...]:
    if not isinstance(penalties, Penalties):
        raise TypeError(f"penalties must be a fastsample.Penalties, got {type(penalties).__name__}")
    generated, prompt, repetition, presence, frequency = penalties
    generated = check_table("generated", generated, logits, int64)
    prompt = None if prompt is None else check_table("prompt", prompt, logits, int64)
    if (  # as in `make_request`, numbers that `check_setting` would return unchanged skip it
        type(repetition) is type(presence) is type(frequency) is float
        and not is_dynamo_compiling()
        and _REPETITION.low <= repetition <= _REPETITION.high
        and _PRESENCE.low <= presence <= _PRESENCE.high
        and _FREQUENCY.low <= frequency <= _FREQUENCY.high
    ):
        return generated, prompt, repetition, presence, frequency
    leading = logits.shape[:-1]
    return (
        generated,
        prompt,
        check_setting("repetition", repetition, logits, leading, layout),
        check_setting("presence", presence, logits, leading, layout),
        check_setting("frequency", frequency, logits, leading, layout),
    )
