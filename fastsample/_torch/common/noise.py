"""Noise for Gumbel-max sampling: an Exp(1) variate for each (seed, position, token id).

Each chunk draws its minimum variate and the offset that holds it; every other offset adds an independent Exp(1) to that
minimum. The variates are exactly independent, and one hash bounds a whole chunk. `kernels/common/noise.py` computes the
same numbers. Here they are multiplied by -CHUNK_SIZE, which saves two operations, so the sampled token is the one with
the lowest `unnormalized_prob / noise`.
"""

import array
import functools

import torch
from torch import Tensor

from ..._request import CHUNK_SIZE, RngState, to_signed_int64
from .chunks import CPU
from .constants import get_constant
from .scalar_noise import GAMMA, LAST_SHIFT, ROUNDS, TOKEN_BIT, UNIFORM_SCALE, derive_stream, mix_int

_CHUNK_STEP = to_signed_int64(CHUNK_SIZE * GAMMA)
_MAX_PYTHON_ROWS = 16  # up to this many streams, Python integers are faster than a dozen tensor operations

_TENSOR_ROUNDS = [
    (get_constant(shift), get_constant(2 ** (64 - shift) - 1), get_constant(to_signed_int64(multiplier)))
    for shift, multiplier in ROUNDS
]
_TENSOR_LAST_SHIFT, _LAST_LOW_BITS = get_constant(LAST_SHIFT), get_constant(2 ** (64 - LAST_SHIFT) - 1)
_TENSOR_GAMMA = get_constant(GAMMA)
_SIGN_BIT, _OFFSET_MASK = get_constant(-(2**63)), get_constant(CHUNK_SIZE - 1)
_TENSOR_UNIFORM_SCALE = get_constant(UNIFORM_SCALE, torch.float32)


def derive_streams(rng_state: RngState, row_count: int, device: torch.device) -> Tensor:
    """The SplitMix64 state of each row, `[rows, 1]`."""
    seed, position, row_step, first_id, _ = rng_state.resolve_seed()
    offset = to_signed_int64(first_id * GAMMA)
    if row_count > _MAX_PYTHON_ROWS or device != CPU:
        step = _mix_tensor(position + _TENSOR_GAMMA) if isinstance(position, Tensor) else mix_int(position + GAMMA)
        if row_step or not (isinstance(seed, Tensor) and seed.ndim):
            seed = torch.arange(row_count, device=device).mul_(get_constant(row_step)).add_(seed)
        states = _mix_tensor(seed + step)
        return (states.add_(offset) if offset else states).unsqueeze_(1)
    row_seeds, positions = _to_list(seed, row_count), _to_list(position, row_count)
    streams = [
        to_signed_int64(derive_stream(row_seeds[row] + row * row_step, positions[row]) + offset)
        for row in range(row_count)
    ]
    return torch.frombuffer(array.array("q", streams), dtype=torch.int64).unsqueeze_(1)  # `torch.tensor` is slower


def compute_noise_bounds(streams: Tensor, chunk_count: int) -> Tensor:
    """For each chunk, `[rows, chunks]`, a negative number that its noise never exceeds: log(1 - u) is at most -u."""
    return _to_negative_uniform(hash_counters(streams, _get_last_ids(chunk_count, streams.device)))


def compute_token_noise(streams: Tensor, ids: Tensor) -> Tensor:
    """The noise of arbitrary tokens, `[rows, n]`."""
    bits = hash_counters(streams, ids | _get_counter_masks(ids.device))
    chunk_noise, excess = to_log_uniform(bits).unbind()
    has_excess = bits[0].bitwise_xor_(ids).bitwise_and_(_OFFSET_MASK).sign_()
    return chunk_noise.addcmul_(excess, has_excess, value=CHUNK_SIZE)


def compute_row_noise(streams: Tensor, vocab_size: int) -> Tensor:
    """The noise of every token, `[rows, vocab_size]`."""
    if 2 * vocab_size <= CHUNK_SIZE:
        return compute_token_noise(streams, torch.arange(vocab_size, device=streams.device).unsqueeze_(0))
    noise = compute_noise_in_chunks(streams, torch.arange(-(-vocab_size // CHUNK_SIZE), device=streams.device))
    return noise[:, :vocab_size] if vocab_size % CHUNK_SIZE else noise


def compute_noise_in_chunks(streams: Tensor, chunks: Tensor) -> Tensor:
    """`compute_token_noise` for every id of `chunks [rows, n]`, `[rows, n * CHUNK_SIZE]`, with half as many hashes."""
    chunk_streams = torch.add(streams, chunks, alpha=_CHUNK_STEP).unsqueeze_(2)
    bits = hash_counters(chunk_streams, _get_first_chunk_counters(chunks.device))
    excess, chunk_noise = to_log_uniform(bits).split_with_sizes((CHUNK_SIZE, 1), 2)
    excess.scatter_(2, bits.narrow(2, CHUNK_SIZE, 1).bitwise_and_(_OFFSET_MASK), 0.0)
    return torch.add(chunk_noise, excess, alpha=CHUNK_SIZE).flatten(1)


def hash_counters(streams: Tensor, counters: Tensor) -> Tensor:
    """SplitMix64's outputs at `counters`, without the last xor-shift, which does not change the top 31 bits."""
    return _apply_rounds(torch.add(streams, counters, alpha=GAMMA))


def to_log_uniform(bits: Tensor) -> Tensor:
    """A negated Exp(1) variate, finite and nonzero. Values near 0 select rare tokens, so they use all 63 bits."""
    return _to_negative_uniform(bits).log1p_()


def _to_negative_uniform(bits: Tensor) -> Tensor:
    return bits.bitwise_or(_SIGN_BIT).float().mul_(_TENSOR_UNIFORM_SCALE)


def _to_list(value: int | Tensor, row_count: int) -> list[int]:
    values = value if isinstance(value, int) else value.tolist()
    return values if isinstance(values, list) else [values] * row_count


@functools.lru_cache(8)
def _get_last_ids(chunk_count: int, device: torch.device) -> Tensor:
    return torch.arange(CHUNK_SIZE - 1, chunk_count * CHUNK_SIZE, CHUNK_SIZE, device=device)


@functools.cache
def _get_counter_masks(device: torch.device) -> Tensor:
    return torch.tensor([CHUNK_SIZE - 1, TOKEN_BIT], device=device).view(2, 1, 1)


@functools.cache
def _get_first_chunk_counters(device: torch.device) -> Tensor:
    """The counters of the tokens of chunk 0, and then that of the chunk."""
    return torch.tensor([*range(TOKEN_BIT, TOKEN_BIT + CHUNK_SIZE), CHUNK_SIZE - 1], device=device)


def _apply_rounds(state: Tensor) -> Tensor:
    for shift, low_bits, multiplier in _TENSOR_ROUNDS:
        state.bitwise_xor_(state.bitwise_right_shift(shift).bitwise_and_(low_bits)).mul_(multiplier)
    return state


def _mix_tensor(state: Tensor) -> Tensor:
    state = _apply_rounds(state)
    return state.bitwise_xor_(state.bitwise_right_shift(_TENSOR_LAST_SHIFT).bitwise_and_(_LAST_LOW_BITS))
