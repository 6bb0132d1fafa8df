"""Applies a bias, penalties and a bitmask to a copy of a block of logits."""

import math

import torch
from torch import Tensor

from ..._request import get_working_dtype
from .selection import SAME_WIDTH_INT

_UNPACKED_BITS = 2**17  # a bitmask is unpacked this many bits at a time


def apply_adjustments(
    logits: Tensor,
    *,
    bitmask: Tensor | None,
    dense_bias: Tensor | None,
    bias_ids: Tensor | None,
    bias_values: Tensor | None,
    generated: Tensor | None,
    prompt: Tensor | None,
    repetition: float | Tensor,
    presence: float | Tensor,
    frequency: float | Tensor,
) -> Tensor:
    """The keywords are the fields of `Adjustments`. Tables are `[rows, n]` and per-row settings `[rows, 1]`."""
    row_count, vocab_size = logits.shape
    # An extra column receives the writes for padding and out-of-range ids.
    padded = torch.empty(row_count, vocab_size + 1, dtype=get_working_dtype(logits), device=logits.device)
    adjusted = padded[:, :vocab_size].copy_(logits)
    if dense_bias is not None and adjusted.add_(dense_bias).sum().isnan():
        # -inf in either operand takes precedence over +inf and NaN.
        adjusted.masked_fill_(logits == -math.inf, -math.inf).masked_fill_(dense_bias == -math.inf, -math.inf)
    if bias_ids is not None and bias_values is not None:
        columns = _to_columns(bias_ids, vocab_size)
        original = padded.gather(1, columns)
        padded.scatter_(1, columns, original + bias_values)
        # Bans are written last, since a ban may have the same id as another entry.
        padded.scatter_(1, columns.where(torch.fmin(original, bias_values) == -math.inf, vocab_size), -math.inf)
    if generated is not None:
        columns = _to_columns(generated if prompt is None else torch.cat([generated, prompt], 1), vocab_size)
        original = padded.gather(1, columns)
        counts = _count_occurrences(padded, columns, generated.shape[1])
        scaled = torch.where(original > 0, original / repetition, original * repetition)
        penalty = (counts * frequency + presence).masked_fill_(counts == 0, 0.0)
        padded.scatter_(1, columns, torch.where(original.isinf(), original, scaled - penalty))
    if bitmask is not None:
        _apply_bitmask(adjusted, bitmask)
    return adjusted


def _to_columns(ids: Tensor, vocab_size: int) -> Tensor:
    return ids.masked_fill((ids < 0) | (ids > vocab_size), vocab_size)


def _count_occurrences(counters: Tensor, columns: Tensor, prefix_length: int) -> Tensor:
    """How often each of `columns` occurs in the first `prefix_length`. Overwrites `counters` at `columns`."""
    prefix = columns[:, :prefix_length]
    counters.scatter_(1, columns, 0.0).scatter_add_(1, prefix, counters.new_ones(()).expand_as(prefix))
    return counters.gather(1, columns)


def _apply_bitmask(logits: Tensor, bitmask: Tensor) -> None:
    """Writes -inf with bitwise operations: `masked_fill` branches, and a grammar's mask defeats branch prediction."""
    logits[:, 32 * bitmask.shape[1] :] = -math.inf
    bits = logits[:, : 32 * bitmask.shape[1]].view(SAME_WIDTH_INT[logits.element_size()])
    negative_infinity = logits.new_full((), -math.inf).view(bits.dtype)
    shifts_to_sign_bit = torch.arange(31, -1, -1, dtype=torch.int32, device=logits.device)
    words_per_tile = _UNPACKED_BITS // (32 * len(logits)) + 1
    for tile, words in zip(bits.split(32 * words_per_tile, 1), bitmask.split(words_per_tile, 1), strict=False):
        allowed = (words.unsqueeze(2) << shifts_to_sign_bit).bitwise_right_shift_(31).flatten(1)[:, : tile.shape[1]]
        tile.bitwise_xor_(negative_infinity).bitwise_and_(allowed).bitwise_xor_(negative_infinity)
