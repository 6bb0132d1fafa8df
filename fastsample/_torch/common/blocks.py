"""Runs a function over a request one block of rows at a time, so that temporaries stay small."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._request import CHUNK_SIZE, Request, map_request, mark_invalid
from ..._rules import RULES
from .adjustments import apply_adjustments
from .chunks import compute_chunk_max
from .row_block import CHUNKS_PER_ITERATION, MAX_CANDIDATES, RowBlock, has_extreme_value
from .validation import find_validation_errors, raise_first_error

_MAX_BLOCK_LOGITS = 5 * 2**20
_MIN_WORKSPACE_BYTES = 2**20
_BYTES_PER_SORTED_TOKEN, _BYTES_PER_UNSORTED_TOKEN = 64, 40
_MAX_COPIED_LOGITS = 2**16  # above this, a strided slice is processed as a separate block rather than copied

# `RowBlock` takes these by keyword, so it rejects a new setting until it has a field for it.
SETTING_NAMES = [name for name in Request._fields if name in RULES]
SCALAR_TYPES = {int, float, type(None)}

type Index = tuple[int | slice, ...]


def map_blocks(
    request: Request, function: Callable[..., Sequence[Tensor]], *per_row: Any, position: int | Tensor = 0
) -> Sequence[Tensor]:
    """Concatenate the results of `function(block, *per_row)` over all blocks. Tensors in both are `[rows, n]`.

    `position` is only validated. The results are inference tensors, with -1 or NaN in invalid rows.
    """
    logits, leading = request.logits, request.logits.shape[:-1]
    row_count = leading.numel()
    with torch.inference_mode():  # it reduces the overhead of each small operation by a fifth
        if logits.ndim == 2 and (row_count == 1 or row_count <= _get_rows_per_block(request)):
            return _run_block(request, function, per_row, position, leading, 0)
        results: list[Tensor] = []
        rows = slice(0, 0)
        for index in split_rows(logits, _get_rows_per_block(request)):
            rows = slice(rows.stop, rows.stop + logits[index].shape[:-1].numel())
            block_request, arguments = _slice_request(request, index, rows), [_slice_rows(a, rows) for a in per_row]
            parts = _run_block(block_request, function, arguments, _slice_rows(position, rows), leading, rows.start)
            if rows.stop - rows.start == row_count:
                return parts
            results = results or [part.new_empty(row_count, part.shape[1]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[rows] = part
        return results


def copy_column(column: Tensor, request: Request) -> Tensor:
    """`copy_result` from `[rows, 1]` to the logits' leading shape."""
    logits = request.logits
    return torch.squeeze_copy(column, 1) if logits.ndim == 2 else copy_result(column, logits.shape[:-1])


def copy_result(result: Tensor, shape: Sequence[int]) -> Tensor:
    """A normal tensor of `shape`. Autograd and in-place updates reject tensors that were made in inference mode."""
    return torch.view_copy(result, shape)


def split_rows(logits: Tensor, max_rows: int) -> Iterator[Index]:
    """Consecutive indices of at most `max_rows` rows each. Unevenly strided rows share one only if they are small."""
    if logits.ndim == 1:
        yield ()
        return
    dims = [(size, stride) for size, stride in zip(logits.shape[:-1], logits.stride(), strict=False) if size > 1]
    can_flatten = all(outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(dims))
    limit = max_rows if can_flatten else min(max_rows, _MAX_COPIED_LOGITS // logits.shape[-1])
    if step := limit // logits.shape[1:-1].numel():
        yield from ((slice(start, start + step),) for start in range(0, len(logits), step))
    else:
        inner_indices = list(split_rows(logits[0], max_rows))
        yield from ((outer, *inner) for outer in range(len(logits)) for inner in inner_indices)


def _run_block(
    request: Request,
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[Any],
    position: int | Tensor,
    leading: torch.Size,
    first_row: int,
) -> Sequence[Tensor]:
    """`request` has logits `[rows, V]`, and starts at `first_row` of a batch whose leading shape is `leading`."""
    logits, adjustments = request.logits, request.adjustments
    row_count, vocab_size = logits.shape
    settings = {name: getattr(request, name) for name in SETTING_NAMES}
    to_validate = {} if type(position) is int else {"position": _to_column(position, row_count)}
    if not SCALAR_TYPES.issuperset(map(type, settings.values())):
        settings = {name: _to_column(value, row_count) for name, value in settings.items()}
        to_validate |= settings
    if adjustments is not None:
        fields = {name: _to_column(value, row_count) for name, value in adjustments._asdict().items()}
        logits = apply_adjustments(logits, **fields)
        to_validate |= fields
    chunk_max = compute_chunk_max(logits)
    row_max = chunk_max.amax(1, True)
    is_extreme = has_extreme_value(row_max)
    errors = []
    if is_extreme or to_validate:
        errors = find_validation_errors(row_max if is_extreme else None, vocab_size, to_validate)
    if not errors:
        return function(RowBlock(logits, chunk_max, row_max, is_extreme, **settings), *arguments)
    if request.raise_on_invalid:
        raise_first_error(errors, leading, first_row)

    # Each invalid row is replaced by a valid one, and its results are overwritten.
    is_invalid = torch.stack([error.rows for error in errors]).any(0)
    logits = (logits.clone() if adjustments is None else logits).index_fill_(0, is_invalid.nonzero()[:, 0], -math.inf)
    logits[:, :1].masked_fill_(is_invalid, 0.0)
    for name, value in settings.items():
        settings[name] = value.masked_fill(is_invalid, 1) if isinstance(value, Tensor) else value
    block = RowBlock(logits, compute_chunk_max(logits), row_max.masked_fill_(is_invalid, 0.0), is_extreme, **settings)
    return [mark_invalid(result, is_invalid) for result in function(block, *arguments)]


def _get_rows_per_block(request: Request) -> int:
    logits = request.logits
    workspace_bytes = max((5 if request.adjustments is None else 3) * logits.numel(), _MIN_WORKSPACE_BYTES)
    return max(min(_MAX_BLOCK_LOGITS // logits.shape[-1], workspace_bytes // _estimate_row_bytes(request)), 1)


def _estimate_row_bytes(request: Request) -> int:
    """The workspace of one row. It is large relative to a short row, all of whose tokens may be candidates."""
    vocab_size, top_k = request.logits.shape[-1], request.top_k
    loaded_count = min(vocab_size, CHUNKS_PER_ITERATION * CHUNK_SIZE)
    if type(request.temperature) is float and request.temperature == 0:
        top_k = 1
    if type(top_k) is int and top_k <= MAX_CANDIDATES:
        # Resolving ties takes 6 bytes for each logit of a row that is too short to prune.
        return min(6 * vocab_size + 100 * top_k, (max(top_k, loaded_count) + 8) * _BYTES_PER_SORTED_TOKEN)
    if top_k is not None or (request.top_p is not None and vocab_size <= MAX_CANDIDATES):
        return (min(vocab_size, MAX_CANDIDATES) + 8) * _BYTES_PER_SORTED_TOKEN
    return (loaded_count + 8) * _BYTES_PER_UNSORTED_TOKEN


def _slice_request(request: Request, index: Index, rows: slice) -> Request:
    """The request for the logits at `index`, as `[rows, V]`. `rows` is their range in the flattened batch."""

    def slice_table(table: Tensor) -> Tensor:
        # Reshaping may copy, so indexing comes first: a broadcast table must not be copied whole for every block.
        return table[index].reshape(rows.stop - rows.start, table.shape[-1])

    return map_request(request, slice_table, lambda setting: _slice_rows(setting, rows))


def _slice_rows(value: Any, rows: slice) -> Any:
    return value[rows] if isinstance(value, Tensor) and value.ndim else value


def _to_column(value: Any, row_count: int) -> Any:
    """Reshape a tensor setting to `[rows, 1]`. Tables and numbers are returned unchanged."""
    if not isinstance(value, Tensor) or value.ndim == 2:
        return value
    return value.unsqueeze(1) if value.ndim else value.expand(row_count, 1)
