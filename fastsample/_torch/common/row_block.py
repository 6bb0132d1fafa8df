"""A block of valid rows with their settings, and the unnormalized probabilities of their tokens."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._request import get_accumulation_dtype
from .chunks import get_rows_per_tile, reduce_chunks
from .constants import to_operand

LOG2_E = math.log2(math.e)

# The largest number of candidates that are sorted. Above it, a radix select on one row at a time is faster.
MAX_CANDIDATES = 4096
# The chunks that Gumbel-max sampling loads at once. The median language-model row needs about ten.
CHUNKS_PER_ITERATION = 32
_EXTREME_LOGIT = 1e30  # subtracting a smaller magnitude from a finite float32 cannot overflow


class Cutoff(NamedTuple):
    """Keeps each row's tokens whose logit is above `logit`, or equal to it with an id up to `token`. `[rows, 1]`."""

    logit: Tensor
    token: Tensor

    def compute_kept_flags(self, logits: Tensor, ids: Tensor) -> Tensor:
        """1 if kept and 0 if not, in the dtype of `logits`: comparisons that write bool are not vectorized."""
        is_equal = torch.eq(logits, self.logit, out=torch.empty_like(logits))
        flags = torch.le(ids.expand_as(logits), self.token, out=torch.empty_like(logits))
        return is_equal.mul_(flags).add_(torch.gt(logits, self.logit, out=flags))

    def mask_logits(self, logits: Tensor) -> None:
        """Overwrite the logits that are not kept with -inf."""
        vocab_size = logits.shape[1]
        if vocab_size <= MAX_CANDIDATES:  # short rows get here only for min-p, which keeps all ties
            logits.masked_fill_(logits < self.logit, -math.inf)
            return
        predecessors = self.logit.nextafter(self.logit.new_full((), -math.inf))
        for row, [logit], [predecessor], [token] in zip(
            logits, self.logit.tolist(), predecessors.tolist(), self.token.tolist(), strict=True
        ):
            # `predecessor` can equal `logit` on a CPU that flushes denormals.
            torch.threshold_(row[: token + 1], predecessor if predecessor < logit else logit - 2.0**-126, -math.inf)
            if token < vocab_size:
                torch.threshold_(row[token + 1 :], logit, -math.inf)

    def combine_with(self, other: "Cutoff") -> "Cutoff":
        """The cutoff of the tokens that both keep."""
        is_stricter = (self.logit > other.logit) | ((self.logit == other.logit) & (self.token < other.token))
        return Cutoff(self.logit.where(is_stricter, other.logit), self.token.where(is_stricter, other.token))

    def select_rows(self, index: Tensor | slice) -> "Cutoff":
        return Cutoff(self.logit[index], self.token[index])


class RowBlock(NamedTuple):
    """Logits `[rows, V]`, the maximum of each chunk and of each row, and settings: numbers, None or `[rows, 1]`."""

    logits: Tensor
    chunk_max: Tensor
    row_max: Tensor
    is_extreme: bool  # see `has_extreme_value`
    temperature: Any = 1.0
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    row_indices: Tensor | None = None  # the rows of `logits` that the other fields describe, or None for all

    def select_rows(self, indices: Tensor) -> "RowBlock":
        """The rows at the ascending `indices`. The logits are not copied."""
        if indices.shape[0] == self.row_max.shape[0]:
            return self
        fields: dict[str, Any] = {
            name: value[indices]
            for name, value in self._asdict().items()
            if isinstance(value, Tensor) and name != "logits"
        }
        fields.setdefault("row_indices", indices)
        return self._replace(**fields)

    def compute_exponents(self, logits: Tensor, rows: int | slice | None = None, out: Tensor | None = None) -> Tensor:
        """The base-2 logarithms of the unnormalized probabilities. `logits` are from all rows, or those at `rows`."""
        row_max, temperature = self.row_max, self.temperature
        if rows is not None:
            row_max, temperature = row_max[rows], temperature if type(temperature) is float else temperature[rows]
        if not self.is_extreme:
            return torch.sub(logits, row_max, out=out).mul_(to_operand(LOG2_E / temperature, row_max.dtype))
        is_max = logits == row_max
        halved = torch.add(row_max * -0.5, logits, alpha=0.5, out=out).masked_fill_(is_max, 0.0)
        return halved.mul_(LOG2_E / temperature).mul_(2)

    def compute_exp(self, logits: Tensor, rows: int | slice | None = None, out: Tensor | None = None) -> Tensor:
        """The unnormalized probabilities `exp((logits - row_max) / temperature)`. On the CPU, exp2 is the faster."""
        return self.compute_exponents(logits, rows, out).exp2_()

    def iterate_tiles(
        self, cutoff: Cutoff | None, as_probs: bool, out: Tensor | None = None
    ) -> Iterator[tuple[Any, Tensor]]:
        """Yield a few rows at a time: their index in `logits`, and their unnormalized probabilities or their logits.

        Tokens that `cutoff` drops are 0 or -inf. The tiles are in the working dtype, and the caller may overwrite
        them. They are slices of `out`, or share one buffer.
        """
        row_count, tile_rows = self.row_max.shape[0], get_rows_per_tile(self.logits)
        buffer = self.row_max.new_empty(min(tile_rows, row_count), self.logits.shape[1]) if out is None else out
        for start in range(0, row_count, tile_rows):
            rows = slice(start, start + tile_rows)
            tile = buffer[: row_count - start] if out is None else buffer[rows]
            needs_cast = self.logits.dtype is not tile.dtype
            index: Any = rows if self.row_indices is None else self.row_indices[rows]
            if self.row_indices is None:
                logits = self.logits[index]
            else:
                logits = torch.index_select(self.logits, 0, index, out=None if needs_cast else tile)
            if needs_cast or cutoff is not None or not as_probs:
                logits = tile.copy_(logits)
            if cutoff is not None:
                cutoff.select_rows(rows).mask_logits(tile)
            yield index, self.compute_exp(logits, rows, tile) if as_probs else tile

    def compute_chunk_sum_exp(self, cutoff: Cutoff | None = None) -> Tensor:
        sums = [reduce_chunks(tile, torch.sum) for _, tile in self.iterate_tiles(cutoff, as_probs=True)]
        return torch.cat(sums) if len(sums) > 1 else sums[0]


def has_extreme_value(row_max: Tensor) -> bool:
    """Whether some row's maximum is NaN, infinite, or so large in magnitude that subtracting it could overflow."""
    magnitude = row_max if row_max.numel() == 1 else torch.linalg.vector_norm(row_max, math.inf)
    return not abs(magnitude.item()) < _EXTREME_LOGIT


def sum_rows(values: Tensor) -> Tensor:
    """Sum in float64, so that the order of the additions, which depends on the batch, does not affect the result."""
    return values.sum(1, keepdim=True, dtype=get_accumulation_dtype(values))
