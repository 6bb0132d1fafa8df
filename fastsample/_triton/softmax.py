"""`softmax` and `log_softmax`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..kernels import softmax as kernels
from .runtime.context import ONE, LaunchContext
from .runtime.launch import Launches
from .runtime.layout import NO_WORKSPACE, PARTS
from .runtime.plan import KernelSpec
from .runtime.shapes import MAX_WARP_COUNT, Geometry, map_chunks, map_long_softmax, map_parts, map_short_rows

MAX_REGISTER_ROW = MAX_WARP_COUNT * 1024
MIN_FUSED_ROW_COUNT = 256  # fewer rows cannot fill the GPU with a program each


def _make_specs(
    kernel: Any, make_geometry: Callable[..., Geometry], max_registers: int | None
) -> dict[Any, KernelSpec]:
    """By the output's dtype and `log`."""
    dtypes = torch.float32, torch.bfloat16, torch.float16
    return {
        (dtype, log): KernelSpec(kernel, (log,), make_geometry, max_registers)
        for dtype in dtypes
        for log in (False, True)
    }


REDUCE_PARTS = KernelSpec(kernels.reduce_parts_kernel, (False,), map_parts)
_NORMALIZE_SHORT_ROWS = _make_specs(
    kernels.normalize_short_rows_kernel, partial(map_short_rows, values_per_thread=32), None
)
_NORMALIZE_BLOCKS = _make_specs(kernels.normalize_blocks_kernel, partial(map_chunks, name="write"), None)
_NORMALIZE_LONG_ROWS = _make_specs(kernels.normalize_long_rows_kernel, map_long_softmax, 64)


def compute_softmax(logits: Tensor, temperature: float | Tensor, dtype: torch.dtype, log: bool) -> Tensor:
    is_short = logits.shape[-1] <= MAX_REGISTER_ROW
    context = LaunchContext(logits, NO_WORKSPACE if is_short else PARTS)
    (setting,) = context.encode_settings((temperature,), (ONE,))
    launches: Launches = {}
    if is_short:
        specs = _NORMALIZE_SHORT_ROWS
    elif context.plan.layout.row_count >= MIN_FUSED_ROW_COUNT:
        specs = _NORMALIZE_LONG_ROWS
    else:
        specs = _NORMALIZE_BLOCKS
        launches[REDUCE_PARTS] = context.batch, setting
    output = logits.new_empty(*logits.shape, dtype=dtype)
    launches[specs[dtype, log]] = context.batch, setting, output
    context.plan.launch(launches)
    return output
