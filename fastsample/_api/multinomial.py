"""`multinomial`, which draws from weights rather than logits."""

import math
import operator

import torch
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from .._arguments.scalars import check_count
from .._ops import primitives
from .._ops.backends import should_call_torch
from .._ops.internals import is_dtensor, is_plain
from .._request import get_accumulation_dtype
from .numpy_keywords import accept_numpy_keywords

# CPU tensors with fewer elements than these take a few torch operations in float64, in place of the primitive.
_MIN_CPU_SIZE_WITH_REPLACEMENT, _MIN_CPU_SIZE_WITHOUT_REPLACEMENT = 2**16, 2**13


@accept_numpy_keywords
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: torch.Generator | None = None
) -> Tensor:
    """Draw indices with the distribution of ``torch.multinomial``. An index of weight 0 is never drawn.

    Args:
        input: Finite, non-negative floating-point weights, ``[V]`` or ``[B, V]``. They need not sum to 1.
        num_samples: The number of indices to draw from each row.
        replacement: Whether an index may be drawn more than once. Default: False.
        generator: The source of randomness. Default: the device's default generator.

    Returns:
        The indices in the order drawn, int64 ``[num_samples]`` or ``[B, num_samples]``.

    Raises:
        TypeError: If an argument has the wrong type.
        RuntimeError: If an argument has the wrong shape, dtype or value, or a row has too few positive weights. On
            CUDA, invalid weights trigger a device-side assertion instead.

    Example:
        >>> fs.multinomial(torch.tensor([0.0, 3.0, 0.0, 1.0]), 2).sort().values
        tensor([1, 3])
    """
    count = _check_arguments(input, num_samples, replacement, generator)
    if type(input) is not Tensor and is_dtensor(input):
        # A DTensor has its own rules for randomness. In half precision, torch can draw an index of weight 0.
        weights = input.detach().to(get_accumulation_dtype(input))
        return torch.multinomial(weights, count, replacement, generator=generator)
    if input.is_cpu and is_plain(input):
        indices = _try_draw_in_float64(input, count, replacement, generator)
        if indices is not None:
            return indices
    return primitives.sample_from_weights(input, count, replacement, generator)


def _try_draw_in_float64(
    weights: Tensor, count: int, replacement: bool, generator: torch.Generator | None
) -> Tensor | None:
    """The draw for a small input, or None if the primitive must serve it or name the cause of an error."""
    if weights.dtype is torch.float64 or not weights.numel():  # no wider dtype keeps float64's sums and ratios in range
        return None
    if replacement or count == 1:
        try_draw, min_size = _try_draw_with_replacement, _MIN_CPU_SIZE_WITH_REPLACEMENT
    else:
        try_draw, min_size = _try_draw_without_replacement, _MIN_CPU_SIZE_WITHOUT_REPLACEMENT
    return try_draw(weights.double(), count, generator) if should_call_torch(weights, 0, min_size) else None


def _try_draw_with_replacement(weights: Tensor, count: int, generator: torch.Generator | None) -> Tensor | None:
    """torch's draw, or None if it fails or has an index of weight 0."""
    try:  # for one sample, torch draws a variate for every weight, which is far slower than drawing two samples
        indices = torch.multinomial(weights, max(count, 2), True, generator=generator)
    except RuntimeError:
        return None
    if count == 1:
        indices = indices.narrow_copy(-1, 0, 1)
    return indices if weights.gather(-1, indices).min().item() > 0 else None


def _try_draw_without_replacement(weights: Tensor, count: int, generator: torch.Generator | None) -> Tensor | None:
    """The indices of the highest `log(uniform) / weight`, or None unless those keys are finite and negative.

    A weight that is negative, infinite or NaN has a key above those of all valid weights, so it is always detected.
    """
    keys, indices = torch.empty_like(weights).uniform_(generator=generator).log_().div_(weights).topk(count)
    min_key, max_key = keys.aminmax()
    return indices if min_key.item() > -math.inf and max_key.item() < 0 else None


def _check_arguments(input: Tensor, num_samples: int, replacement: bool, generator: torch.Generator | None) -> int:
    """Raise the error types that torch raises. Returns `num_samples` as an integer."""
    if not isinstance(input, Tensor):
        raise TypeError(f"input must be a tensor, got {type(input).__name__}")
    if type(num_samples) is bool or type(replacement) is not bool:
        raise TypeError(f"num_samples must be an integer and replacement a bool, got {num_samples!r}, {replacement!r}")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if input.ndim not in (1, 2) or not input.shape[-1]:
        raise RuntimeError(f"input must have 1 or 2 dimensions and at least one weight, got shape {list(input.shape)}")
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"input must have a floating-point dtype, got {input.dtype}")
    if input.layout is not torch.strided:
        raise NotImplementedError(f"input must be a dense tensor, got a {input.layout} one")
    if generator is not None and generator.device.type != input.device.type:
        raise RuntimeError(f"generator must be a {input.device.type} generator, like input, got {generator.device}")
    count = num_samples
    if type(count) not in (int, SymInt):
        if is_dynamo_compiling():  # the value of a NumPy integer is unknown, so its bounds become assertions
            return check_count("num_samples", count, 1, math.inf if replacement else input.shape[-1])
        count = operator.index(count)
    if count < 1 or (not replacement and count > input.shape[-1]):
        raise RuntimeError(
            f"num_samples must be positive, and at most {input.shape[-1]} without replacement; got {count}"
        )
    return count
