"""Makes a later backward pass raise if it reaches logits that an earlier pass overwrote with their gradient.

No API lists a tensor's users outside the running pass, and autograd checks no version behind a saved-tensor hook.
"""

import weakref
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from .._ops import internals

_HANDLES: Any = WeakIdKeyDictionary()  # the guard of each tensor that has one


class OverwriteGuard:
    """A gradient hook. Create it before the logits are written, since a write gives a view a new autograd node."""

    def __init__(self, logits: Tensor) -> None:
        tensors = [logits] if (base := internals.get_view_base(logits)) is logits else [logits, base]
        self._references = [weakref.ref(tensor) for tensor in tensors]
        self._root_numbers, self.version = _find_root_numbers(), 0  # the logits' version once they are written
        remove_guard(logits)
        for tensor in tensors:
            if tensor.requires_grad:
                _HANDLES[tensor] = tensor.register_hook(unserializable_hook(self))

    def __call__(self, gradient: Tensor | None) -> None:
        # The gradient is None if a pass reaches only another output of the logits' node.
        if gradient is None or self._root_numbers & _find_root_numbers():  # or the overwriting pass is still running
            return
        tensors = [tensor for reference in self._references if (tensor := reference()) is not None]
        is_refilled = any(internals.get_version(tensor) != self.version for tensor in tensors)
        starts_at_logits = set(internals.find_backward_roots()) <= {tensor.grad_fn for tensor in tensors}
        if not (is_refilled or starts_at_logits):
            raise RuntimeError(
                "the logits that this backward pass depends on were modified by an inplace operation: an earlier pass "
                "with inplace_backward=True overwrote them. Add the losses and call backward once, or pass False"
            )


def remove_guard(logits: Tensor) -> None:
    """A new call on the logits accepts the values that they hold now."""
    for tensor in (logits, internals.get_view_base(logits)) if _HANDLES else ():
        if tensor in _HANDLES:
            _HANDLES.pop(tensor).remove()


def _find_root_numbers() -> set[int]:
    return {internals.get_sequence_number(root) for root in internals.find_backward_roots() if root is not None}
