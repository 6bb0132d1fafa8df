"""The noise of Gumbel-max sampling: an Exp(1) variate for each (seed, position, token id), generated hierarchically.

A chunk draws its minimum variate, which is Exp(CHUNK_SIZE), and the token that has it. Every other token adds an
Exp(1) to that minimum. The variates are exactly independent, and one hash bounds a whole chunk.
"""

import triton
import triton.language as tl

from .arguments import RngArguments
from .keys import CHUNK_SIZE
from .portable import compute_fast_log2, reduce_any
from .probs import LN_2, estimate_log2
from .rows import Row, load_setting

# SplitMix64 (Steele, Lea and Flood, 2014), with Stafford's "Mix13" constants.
GAMMA = tl.constexpr(0x9E3779B97F4A7C15)
FIRST_MULTIPLIER = tl.constexpr(0xBF58476D1CE4E5B9)
SECOND_MULTIPLIER = tl.constexpr(0x94D049BB133111EB)

# A chunk hashes its last id. A token hashes its id with this bit set.
TOKEN_BIT = tl.constexpr(1 << 30)


@triton.jit
def load_seed_and_position(rng_state: RngArguments, row: Row) -> tuple[tl.tensor, tl.tensor]:
    """In a sequence, the position is that of its first row."""
    stream_index = tl.where(rng_state.is_sequence != 0, row.outer.to(tl.int64), row.index)
    offset = stream_index.to(tl.uint64) * rng_state.row_step.to(tl.int64).to(tl.uint64)
    return load_setting(rng_state.seed, row).to(tl.uint64) + offset, load_setting(rng_state.position, row)


@triton.jit
def initialize_stream(seed: tl.tensor, position: tl.tensor, first_id: tl.tensor) -> tl.tensor:
    return mix_bits(seed + mix_bits(position.to(tl.uint64) + GAMMA)) + tl.cast(first_id, tl.uint64) * GAMMA


@triton.jit
def load_stream(rng_state: RngArguments, row: Row) -> tuple[tl.tensor, tl.tensor]:
    """The state of the row's generator, and its position."""
    seed, position = load_seed_and_position(rng_state, row)
    offset = tl.where(rng_state.is_sequence != 0, row.inner, 0)
    return initialize_stream(seed, position + offset, rng_state.first_id), position


@triton.jit
def check_position(position: tl.tensor, raise_on_invalid: tl.tensor) -> tl.tensor:
    if reduce_any(position < 0) & (raise_on_invalid != 0):
        tl.device_assert(position >= 0, "fastsample: a row's position and stream_index must be at least 0")
    return position >= 0


@triton.jit
def compute_noise(stream: tl.tensor, ids: tl.tensor) -> tl.tensor:
    chunk_bits = hash_counters(stream, ids | (CHUNK_SIZE - 1))
    is_chunk_minimum = (ids & (CHUNK_SIZE - 1)) == (chunk_bits & (CHUNK_SIZE - 1)).to(tl.int32)
    excess = tl.where(is_chunk_minimum, 0.0, compute_token_noise(stream, ids))
    return bits_to_exponential(chunk_bits) * (1.0 / CHUNK_SIZE) + excess


@triton.jit
def compute_token_noise(stream: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return bits_to_exponential(hash_counters(stream, ids | TOKEN_BIT))


@triton.jit
def estimate_log2_min_noise(stream: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """A cheap lower bound: `bits_to_exponential` gives at least its u, and these are the top 31 bits of u."""
    high = (hash_counters(stream, chunks * CHUNK_SIZE + (CHUNK_SIZE - 1)) >> 32).to(tl.int32)
    return estimate_log2(((high & 0x7FFFFFFF) ^ 0x7FFFFFFF).to(tl.float32) * (2.0**-31 / CHUNK_SIZE))


@triton.jit
def hash_counters(stream: tl.tensor, counters: tl.tensor) -> tl.tensor:
    """SplitMix64's outputs at `counters`, without the last xor-shift, which would not change the top 31 bits."""
    return multiply_rounds(stream + counters.to(tl.uint32).to(tl.uint64) * GAMMA)


@triton.jit
def bits_to_exponential(bits: tl.tensor) -> tl.tensor:
    """Exp(1), finite and never 0. Small values decide rare tokens, and `1 - u` would lose their precision."""
    u = (bits | 0x8000000000000000).to(tl.int64, bitcast=True).to(tl.float32) * (-(2.0**-63) * (1 - 2.0**-24))
    series = u * (1.0 + u * (0.5 + u * (1.0 / 3 + u * (0.25 + u * (0.2 + u * (1.0 / 6))))))
    return tl.where(u < 1.0 / 8, series, compute_fast_log2(1.0 - u) * -LN_2)


@triton.jit
def multiply_rounds(state: tl.tensor) -> tl.tensor:
    state = (state ^ (state >> 30)) * FIRST_MULTIPLIER
    return (state ^ (state >> 27)) * SECOND_MULTIPLIER


@triton.jit
def mix_bits(state: tl.tensor) -> tl.tensor:
    state = multiply_rounds(state)
    return state ^ (state >> 31)
