"""The primitives of `fastsample/_ops/extra_filters.py`."""

import math

from torch import Tensor, float32, int64

from .._request import Request
from ..kernels import extra_filters as kernels
from ..kernels.common.arguments import RowLayout
from ..kernels.common.rows import VECTOR_SIZE
from .reduction import MAX_SHORT_ROW
from .runtime.context import ONE, LaunchContext
from .runtime.layout import NO_WORKSPACE, Features
from .runtime.plan import KernelSpec
from .runtime.shapes import MAX_WARP_COUNT, Geometry


def _map_row_passes(layout: RowLayout, features: Features) -> Geometry:
    warp_count = MAX_WARP_COUNT if layout.vocab_size > MAX_SHORT_ROW else 4
    return Geometry((layout.row_count, 1, 1), warp_count, (32 * warp_count * VECTOR_SIZE.value,))


def _map_shifts(layout: RowLayout, features: Features) -> Geometry:
    return Geometry((layout.row_count * math.ceil(layout.vocab_size / kernels.SHIFTS_PER_PROGRAM.value), 1, 1), 4)


_FIND_SIGMA_FLOOR = KernelSpec(kernels.find_sigma_floor_kernel, (), _map_row_passes)
_COUNT_PREFIX = KernelSpec(kernels.count_prefix_kernel, (), _map_row_passes)
_FIND_TYPICAL_BAND = KernelSpec(kernels.find_typical_band_kernel, (), _map_row_passes)
_MATCH_PREFIX = KernelSpec(kernels.match_prefix_kernel, (), _map_shifts)


def find_sigma_floor(request: Request, top_n_sigma: float | Tensor) -> Tensor:
    context = LaunchContext(request.logits, NO_WORKSPACE, request.adjustments)
    floor = request.logits.new_empty(context.leading_shape, dtype=float32)
    (setting,) = context.encode_settings((top_n_sigma,), (ONE,))
    context.plan.launch({_FIND_SIGMA_FLOOR: (context.batch, context.adjustments, setting, floor)})
    return floor


def count_prefix(request: Request, logit: Tensor, token: Tensor) -> Tensor:
    logit, token = logit.float().contiguous(), token.contiguous()
    context = LaunchContext(request.logits, NO_WORKSPACE, request.adjustments)
    count = request.logits.new_empty(context.leading_shape, dtype=int64)
    context.plan.launch({_COUNT_PREFIX: (context.batch, context.adjustments, logit, token, count)})
    return count


def find_typical_band(request: Request, row_max: Tensor, center: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    context = LaunchContext(request.logits, NO_WORKSPACE)
    low, high = (request.logits.new_empty(context.leading_shape) for _ in range(2))
    (temperature,) = context.encode_settings((request.temperature,), (ONE,))
    inputs = row_max.contiguous(), center.contiguous(), target.contiguous()
    context.plan.launch({_FIND_TYPICAL_BAND: (context.batch, temperature, *inputs, low, high)})
    return low, high


def match_prefix(ids: Tensor, limit: Tensor) -> Tensor:
    context, lengths = LaunchContext(ids.contiguous(), NO_WORKSPACE), ids.new_empty(ids.shape)
    context.plan.launch({_MATCH_PREFIX: (context.batch, limit.contiguous(), lengths)})
    return lengths
