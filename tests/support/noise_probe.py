"""A kernel that exposes `bits_to_exponential` to the tests."""

import triton
import triton.language as tl

from fastsample.kernels.common.noise import bits_to_exponential
from fastsample.kernels.common.portable import wait_for_inputs


@triton.jit
def convert_bits_kernel(bits_ptr: tl.tensor, output_ptr: tl.tensor, BLOCK_SIZE: tl.constexpr):
    wait_for_inputs()
    indices = tl.arange(0, BLOCK_SIZE)
    tl.store(output_ptr + indices, bits_to_exponential(tl.load(bits_ptr + indices).to(tl.uint64)))
