"""One call's plan, workspace and kernel arguments. Arguments are plain tuples, which are the fastest to build."""

from typing import Any

import torch
from torch import Tensor, float32, int32, int64

from ..._request import Adjustments
from ...kernels import logit_overrides
from ...kernels.common.arguments import ABSENT
from ...kernels.common.loads import MAX_INLINE_BIAS_COUNT
from .launch import Pointer
from .layout import DENSE, HISTORY, INLINE, UNADJUSTED, split_leading_dims
from .plan import KernelSpec, get_plan

_DTYPES = float32, torch.bfloat16, torch.float16, int64, int32, torch.uint8, torch.bool
NULL = {dtype: Pointer(torch.empty(0, dtype=dtype, device="cpu")) for dtype in _DTYPES}
NULL_FLOATS, NULL_INTEGERS = NULL[float32], NULL[int64]
NO_TABLE = {dtype: (pointer, 0, 0, -1) for dtype, pointer in NULL.items()}

# Scalar settings. Each stands for None, and gives the type of its setting.
ONE, ZERO, INTEGER = (NULL_FLOATS, -1, 0, 1.0), (NULL_FLOATS, -1, 0, 0.0), (NULL_INTEGERS, -1, 0, 0)
DEFAULT_SETTINGS = ONE, INTEGER, ONE, ZERO  # temperature, top_k, top_p and min_p
DEFAULT_PENALTIES = ONE, ZERO, ZERO

NO_REQUESTS = 0, NULL_INTEGERS, NULL[int32], NULL_FLOATS, NULL[int32], NULL[int32], NULL[int32]
NO_DENSE_ADJUSTMENTS = NO_TABLE[float32], 0
_NO_TABLES = NULL[int32], NULL[torch.uint8], NULL[int32], NULL[int32]
_NO_HISTORY = *_NO_TABLES, DEFAULT_PENALTIES, NO_REQUESTS, NULL_INTEGERS, NULL[torch.bool], ABSENT.value

_BUILD_OVERRIDES = KernelSpec(logit_overrides.build_overrides_kernel, max_registers=128)
_MAX_INLINE_BIAS_COUNT: int = MAX_INLINE_BIAS_COUNT.value


class LaunchContext:
    """Creating one launches `build_overrides_kernel`, if the adjustments need it.

    `adjustment_kind` is the one to use if there are adjustments. With `workspaces`, the caller owns the workspace.
    `row_adjustments` is for the kernels that are slowest to compile: all but the inline adjustments have one type.
    """

    __slots__ = ("adjustments", "batch", "leading_shape", "logits", "plan", "row_adjustments")

    def __init__(
        self,
        logits: Tensor,
        workspace_level: int,
        adjustments: Adjustments | None = None,
        raise_on_invalid: bool = False,
        adjustment_kind: int = DENSE,
        item_count: int = 0,
        draft_logits: Tensor | None = None,
        workspaces: dict[tuple[int, int], Pointer] | None = None,
    ) -> None:
        original, strides, dtype = logits, logits.stride(), logits.dtype
        if strides[-1] != 1 or logits.ndim > 3:
            logits = _to_unit_stride(logits.reshape(*split_leading_dims(logits), -1) if logits.ndim > 3 else logits)
            strides = logits.stride()
        self.logits, address = logits, logits.data_ptr()
        self.adjustments: Any = None
        self.row_adjustments: Any = None
        override_count, has_sparse_bias, draft_strides = 0, False, None
        if adjustments is None:
            adjustment_kind = HISTORY if adjustment_kind == HISTORY else UNADJUSTED
        else:
            bitmask = self.encode_table(adjustments.bitmask, int32)
            if adjustment_kind == INLINE:
                self.adjustments = self.row_adjustments = bitmask, self._encode_sparse_bias(adjustments), (), ()
            elif adjustment_kind == HISTORY:
                self.adjustments = bitmask, (), (), ()
            else:
                override_count, has_sparse_bias = _count_overrides(adjustments), adjustments.bias_ids is not None
                bias: Any = NO_TABLE[float32]
                if adjustments.dense_bias is not None:
                    bias = self.encode_table(adjustments.dense_bias, float32)
                    address |= bias[0].data_ptr() | 4 * bias[1] | 4 * bias[2]
                self.adjustments = bitmask, (), (bias, override_count), ()
                self.row_adjustments = bitmask, (), (bias, override_count), _NO_HISTORY
        if draft_logits is not None:
            draft_logits = _to_unit_stride(draft_logits)
            address, draft_strides = address | draft_logits.data_ptr(), draft_logits.stride()

        features = adjustment_kind, override_count, has_sparse_bias, item_count, draft_strides
        plan = get_plan(logits.shape, strides, dtype, logits.device, address % 16 == 0, workspace_level, features)
        self.plan, self.leading_shape = plan, plan.leading_shape if original is logits else original.shape[:-1]
        workspace: Any = NULL[int32]
        if workspaces is not None:
            workspace = workspaces[plan.layout.row_count, plan.sections.word_count]
        elif plan.word_count:
            workspace = logits.new_empty(plan.word_count, dtype=int32)
        draft = NULL[dtype] if draft_logits is None else draft_logits
        self.batch = logits, draft, workspace, plan.layout, plan.sections
        if adjustments is not None and override_count:
            generated, prompt = self.encode_table(adjustments.generated), self.encode_table(adjustments.prompt)
            lists = self._encode_sparse_bias(adjustments), generated, prompt
            penalties = adjustments.repetition, adjustments.presence, adjustments.frequency
            encoded = self.encode_settings(penalties, DEFAULT_PENALTIES)
            plan.launch({_BUILD_OVERRIDES: (self.batch, self.adjustments, lists, encoded, +raise_on_invalid)})

    def encode_settings(self, values: tuple[Any, ...], defaults: tuple[Any, ...]) -> tuple[Any, ...]:
        """Each number, None, or 0-d or per-row tensor as a kernel's `Setting`."""
        encoded: tuple[Any, ...] = ()
        for value, default in zip(values, defaults):  # noqa: B905 (`strict` would double this loop's time)
            if value is None:
                encoded += (default,)
            elif type(value) is float or type(value) is int:
                encoded += ((default[0], -1, 0, value),)
            else:
                strides, layout = (*value.stride(), 0, 0), self.plan.layout
                if layout.inner_count > 1 and value.ndim == 1 and value.shape[0] == layout.row_count:
                    strides = strides[0] * layout.inner_count, strides[0]
                encoded += ((value, strides[0], strides[1], default[3]),)
        return encoded

    def encode_table(self, tensor: Tensor | None, dtype: torch.dtype = int64) -> tuple[Any, ...]:
        if tensor is None:
            return NO_TABLE[dtype]
        if tensor.dtype is not dtype:  # a compiled kernel would take any pointer
            raise TypeError(f"the kernels need a table of {dtype}, got {tensor.dtype}")
        if tensor.ndim > 3:
            tensor = tensor.reshape(*self.logits.shape[:2], tensor.shape[-1])
        strides, width = tensor.stride(), tensor.shape[-1]
        if strides[-1] != 1 and width > 1:
            return self.encode_table(tensor.contiguous(), dtype)
        strides = (*strides[:-1], 0, 0)
        return tensor, strides[0], strides[1], width

    def _encode_sparse_bias(self, adjustments: Adjustments) -> tuple[Any, ...]:
        if adjustments.bias_ids is None:
            return NO_TABLE[int64], NO_TABLE[float32]
        return self.encode_table(adjustments.bias_ids), self.encode_table(adjustments.bias_values, float32)


def can_inline(adjustments: Adjustments) -> bool:
    """Whether these are only a bitmask and a few biased ids, which need no overrides."""
    if adjustments.dense_bias is not None or adjustments.generated is not None:
        return False
    return adjustments.bias_ids is None or adjustments.bias_ids.shape[-1] <= _MAX_INLINE_BIAS_COUNT


def _to_unit_stride(logits: Tensor) -> Tensor:
    return logits if logits.stride(-1) == 1 else logits.contiguous()


def _count_overrides(adjustments: Adjustments) -> int:
    """Rounded up, so that a growing history seldom needs a new plan. Even empty lists have penalties to validate."""
    count = 0
    for ids in (adjustments.bias_ids, adjustments.generated, adjustments.prompt):
        count += 0 if ids is None else ids.shape[-1] or 1
    return count and 1 << (count - 1).bit_length()
