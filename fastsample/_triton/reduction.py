"""The first launches on long rows, which several operations share: chunk statistics, or the candidates of a large k."""

import functools
import math
from typing import NamedTuple

from torch import Tensor

from ..kernels import collect_candidates as collection
from ..kernels import reduce_chunks
from ..kernels.common import candidates, small_topk
from .runtime.context import LaunchContext
from .runtime.launch import Launches
from .runtime.layout import CANDIDATES
from .runtime.plan import KernelSpec
from .runtime.shapes import map_chunks, map_segments

MAX_SMALL_K: int = small_topk.MAX_SMALL_K.value
MAX_COLLECTED_K = 2048

# The longest rows that are processed in registers. A small k on longer ones is faster from chunk statistics.
MAX_SHORT_ROW = 4096
MAX_SHORT_ROW_AT_LARGE_K = 8192

_CAPACITIES = 1024, 2048, 4096, 8192
# Standard deviations by which a pivot's count clears k and the capacity. At most about one row in 300 needs a retry.
_LOWER_DEVIATIONS, _UPPER_DEVIATIONS = 3.5, 3.0


def _make_reduce_spec(stats: int) -> KernelSpec:
    return KernelSpec(reduce_chunks.reduce_chunks_kernel, (stats,), functools.partial(map_chunks, name="reduce"))


REDUCE_MAXIMA = _make_reduce_spec(reduce_chunks.MAXIMA.value)
REDUCE_KEYS = _make_reduce_spec(reduce_chunks.MAXIMA.value)  # it takes `reverse`, so it has other types
REDUCE_SUMS = _make_reduce_spec(reduce_chunks.SUMS.value)
REDUCE_RAW_SUMS = _make_reduce_spec(reduce_chunks.RAW_SUMS.value)
_FIND_PIVOT = KernelSpec(collection.find_pivot_kernel, max_registers=80)
_COLLECT = KernelSpec(collection.collect_candidates_kernel, (), map_segments, max_registers=64)


class Collection(NamedTuple):
    pivot_rank: int
    capacity: int


@functools.lru_cache(maxsize=4096)
def plan_collection(vocab_size: int, k: int) -> Collection | None:
    """None unless k is large, and a sample gives a pivot that very probably keeps from k to `capacity` tokens."""
    max_vocab_size = candidates.COLLECT_BLOCK_SIZE.value * candidates.MAX_SEGMENT_COUNT.value
    if not (MAX_SMALL_K < k <= MAX_COLLECTED_K and MAX_SHORT_ROW_AT_LARGE_K < vocab_size <= max_vocab_size):
        return None
    stride = math.ceil(vocab_size / collection.SAMPLE_SIZE.value)
    pivot_rank = math.ceil(k / stride + _LOWER_DEVIATIONS * math.sqrt(k / stride) + 3)
    likely_count = (pivot_rank + _UPPER_DEVIATIONS * math.sqrt(pivot_rank)) * stride
    max_count = max(likely_count, 2 * k)  # a sort takes half the list
    return next((Collection(pivot_rank, capacity) for capacity in _CAPACITIES if capacity >= max_count), None)


def prepare_collection(logits: Tensor, k: int, plan: Collection, reverse: int = 0) -> tuple[LaunchContext, Launches]:
    """The launches that list the candidates, to which the caller adds its own."""
    context = LaunchContext(logits, CANDIDATES, item_count=plan.capacity)
    arguments = context.batch, reverse, plan.pivot_rank
    return context, {_FIND_PIVOT: arguments, _COLLECT: (*arguments, k)}
