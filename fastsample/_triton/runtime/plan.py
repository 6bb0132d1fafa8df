"""What all calls on logits of one shape share: the layouts, and each kernel bound to its grid."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...kernels.common.arguments import RowLayout
from .launch import BoundKernel, Variant, bind_kernel, launch_kernels
from .layout import Features, make_row_layout, make_workspace_layout
from .shapes import Geometry, map_rows


@dataclass(frozen=True, eq=False)
class KernelSpec:
    """Given the logits' dtype and the kind of adjustments, a spec's launches all have arguments of the same types."""

    kernel: Any
    constants: tuple[Any, ...] = ()  # those before the geometry's
    make_geometry: Callable[[RowLayout, Features], Geometry] = map_rows
    max_registers: int | None = None  # at 8 warps, 64 fit four programs on an SM, 80 three and 128 two


class Plan(dict[KernelSpec, BoundKernel]):
    """`plan.launch({spec: arguments, ...})` launches kernels in order. A plan holds no tensor."""

    launch = launch_kernels

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        is_aligned: bool,
        workspace_level: int,
        features: tuple[Any, ...],
    ) -> None:
        self.dtype, self.device, self.features = dtype, device, Features(*features)
        self.workspace_level = workspace_level
        self.layout = make_row_layout(shape, strides, dtype.itemsize, is_aligned, self.features.draft_strides)
        self.sections = make_workspace_layout(shape[-1], workspace_level, self.features)
        self.raw_sections = self.sections._replace(maxima=self.sections.raw_maxima, sums=self.sections.raw_sums)
        self.word_count = self.layout.row_count * self.sections.word_count
        self.leading_shape: Any = shape[0] if len(shape) == 2 else tuple(shape[:-1])  # torch parses an integer faster

    def __missing__(self, spec: KernelSpec) -> BoundKernel:
        def bind_and_launch(*arguments: Any) -> None:
            grid, warp_count, constants = spec.make_geometry(self.layout, self.features)
            aligned = (bool(self.layout.is_aligned),) if "ALIGNED" in spec.kernel.arg_names else ()
            type_key = spec, self.dtype, self.features.adjustment_kind
            constants = (*spec.constants, *constants, *aligned)
            variant = Variant(spec.kernel, constants, warp_count, spec.max_registers, self.device, type_key)
            self[spec] = bind_kernel(variant, grid, arguments)
            self.launch({spec: arguments})

        return BoundKernel(bind_and_launch)


get_plan = functools.lru_cache(maxsize=4096)(Plan)
