"""The operations that differ between GPUs, between a GPU and Triton's interpreter, or between scalars and vectors."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_cuda

from .keys import float_to_key_with_nan, key_to_float

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
IS_TRITON_3_6 = tl.constexpr(triton.__version__.startswith("3.6."))  # its reductions are already uniform
DEFAULT_POLICY = tl.constexpr("")  # for caching and eviction. A plain string cannot be a default argument
MAX_EARLY_LAUNCH_PROGRAMS = tl.constexpr(512)


@triton.jit
def wait_for_inputs() -> None:
    """Under dependent launch a kernel starts before its predecessor ends, so every kernel must call this.

    The next kernel starts only after this wait, so it may read the caller's tensors even before its own wait.
    """
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            tl.extra.cuda.gdc_wait()
            # On a full GPU, an early launch would put all of the next kernel's programs on the first idle SMs.
            if tl.num_programs(0) * tl.num_programs(1) <= MAX_EARLY_LAUNCH_PROGRAMS:
                tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def compute_maximum_with_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.where((a > b) | (a != a), a, b)
    else:
        return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def reduce_max(values: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """`tl.max` that propagates NaN."""
    if values.dtype.is_int():
        return tl.max(values, AXIS)
    elif INTERPRETED:  # a custom reduction would take a Python call for each element
        return tl.where(tl.max((values != values).to(tl.int32), AXIS) != 0, float("nan"), tl.max(values, AXIS))
    else:
        return tl.reduce(values, AXIS, compute_maximum_with_nan)


@triton.jit
def mark_uniform(scalar: tl.tensor) -> tl.tensor:
    """The same scalar, which ptxas now knows to be equal in all lanes. A vector is returned as it is.

    It does not know that of a float reduction or a .cg load. A branch on one disables uniform registers, which spills.
    """
    if INTERPRETED or IS_TRITON_3_6 or not is_cuda() or len(scalar.shape) > 0:
        return scalar
    elif scalar.dtype == tl.int64:
        high, low = broadcast_first_lane((scalar >> 32).to(tl.int32)), broadcast_first_lane(scalar.to(tl.int32))
        return (high.to(tl.int64) << 32) | low.to(tl.uint32).to(tl.int64)
    else:
        return broadcast_first_lane(scalar)


@triton.jit
def broadcast_first_lane(word: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [word], word.dtype, True, 1)


@triton.jit
def load_scalar(pointer: tl.tensor, mask: tl.tensor, other: tl.tensor) -> tl.tensor:
    """One value for each row. .cg bypasses the L1 cache, which may be stale until `wait_for_inputs`."""
    return mark_uniform(tl.load(pointer, mask=mask, other=other, cache_modifier=".cg"))


@triton.jit
def sum_to_scalar(values: tl.tensor) -> tl.tensor:
    return mark_uniform(tl.sum(values, 0))


@triton.jit
def sum_to_scalars(first: tl.tensor, second: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two float32 sums, with the barriers of one."""
    first, second = tl.split(tl.sum(tl.join(first.to(tl.float32), second.to(tl.float32)), 0))
    return mark_uniform(first), mark_uniform(second)


@triton.jit
def find_max(values: tl.tensor) -> tl.tensor:
    if values.dtype.is_int():
        return mark_uniform(tl.max(values, 0))
    else:  # a warp reduces integers in one instruction
        return mark_uniform(key_to_float(tl.max(float_to_key_with_nan(values, False), 0)))


@triton.jit
def find_min(values: tl.tensor) -> tl.tensor:
    return mark_uniform(tl.min(values, 0))


@triton.jit
def clamp_nonpositive(values: tl.tensor) -> tl.tensor:
    """NaN becomes 0."""
    if INTERPRETED:
        return tl.where(values < 0, values, 0.0)
    else:
        return tl.minimum(values, 0.0, propagate_nan=tl.PropagateNan.NONE)


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    if not INTERPRETED and is_cuda():  # the formula compiles to the same instruction, but more slowly
        return tl.extra.cuda.libdevice.popc(words)
    else:
        words = words.to(tl.uint32)
        words -= (words >> 1) & 0x55555555
        words = (words & 0x33333333) + ((words >> 2) & 0x33333333)
        return ((((words + (words >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def compute_fast_log2(values: tl.tensor) -> tl.tensor:
    """One instruction on CUDA. Its error is 2**-22 from 0.5 to 2, and 2 ulp elsewhere."""
    if not INTERPRETED and is_cuda():
        return tl.extra.cuda.libdevice.fast_log2f(values)
    else:
        return tl.log2(values)


@triton.jit
def reduce_any(flags: tl.tensor) -> tl.tensor:
    """Whether a scalar flag, or any flag of a vector, is set."""
    if len(flags.shape) == 0:
        return flags
    else:
        return find_max(flags.to(tl.int32)) != 0


@triton.jit
def to_mask(flags: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`flags` in the shape of `like`. The interpreter broadcasts a scalar flag to integers, which are not a mask."""
    return tl.broadcast_to(flags, like.shape) != 0 if len(like.shape) > 0 else flags


@triton.jit
def to_column(values: tl.tensor) -> tl.tensor:
    """A scalar as it is, or a vector as `[n, 1]`."""
    if len(values.shape) == 0:
        return values
    else:
        return values[:, None]
