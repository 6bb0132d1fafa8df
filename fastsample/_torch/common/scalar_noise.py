"""The noise of `noise.py` in Python numbers, which are faster than tensor operations for a few tokens."""

import array
import functools
import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._request import CHUNK_SIZE, to_signed_int64

# SplitMix64 (Steele, Lea and Flood, 2014), with Stafford's "Mix13" constants.
_UNSIGNED_GAMMA = 0x9E3779B97F4A7C15
GAMMA = to_signed_int64(_UNSIGNED_GAMMA)
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
LAST_SHIFT = 31

# A chunk's counter is its last id. A token's counter is its id with this bit set.
TOKEN_BIT = 1 << 30

UNIFORM_SCALE = 2.0**-63 * (1 - 2.0**-24)  # keeps a float32 uniform variate below 1
_SCORE_MARGIN = 1 - 1e-3  # its distance from 1 is far above the relative error of a float32 score

_FIELD_SIZE = 16  # in bytes: a little-endian int64, and padding for a product
_read_hash = struct.Struct("<q").unpack_from
# A token's excess noise, -CHUNK_SIZE * log(1 - u), is at least this times 255 less the high byte of its hash.
_MIN_EXCESS_STEP = CHUNK_SIZE * UNIFORM_SCALE * 2**56

_MAX_UNPRUNED_VOCAB = 40
_MAX_SCANNED_VOCAB = 640  # up to this length, Python compares a row with its thresholds faster than torch
# The best score is below `sum(probs) / (factor * CHUNK_SIZE)` with probability `exp(-factor)`.
_THRESHOLD_FACTORS = (2, 8)


def derive_stream(seed: int, position: int) -> int:
    return mix_int(seed + mix_int(position + GAMMA))


def mix_int(state: int) -> int:
    state = _apply_rounds(state, 2**64 - 1) % 2**64
    return to_signed_int64(state ^ state >> LAST_SHIFT)


def select_token_by_noise(
    stream: int, ids: Sequence[int], probs: Sequence[float], min_score: float = 0.0
) -> int | None:
    """Gumbel-max sampling over a few tokens. It is fastest if `probs` are in descending order.

    Returns None if no score exceeds `min_score`, or if the best is so close to that or to the second best that the
    rounding of the tensor functions could swap them.
    """
    best_id, best_score, rounding_limit = None, min_score, min_score * _SCORE_MARGIN
    skip_factor = rounding_limit * _MIN_EXCESS_STEP
    chunk_hashes, token_hashes = _hash_ids(stream, ids, (CHUNK_SIZE - 1, TOKEN_BIT))
    # Two bytes rule out most tokens, and Python's arithmetic is far faster on bytes than on 64-bit integers.
    low_bytes, high_bytes = chunk_hashes[::_FIELD_SIZE], token_hashes[7::_FIELD_SIZE]
    offsets = range(0, len(chunk_hashes), _FIELD_SIZE)
    for token, prob, low_byte, high_byte, offset in zip(ids, probs, low_bytes, high_bytes, offsets, strict=False):
        has_excess = (low_byte ^ token) % CHUNK_SIZE
        if has_excess and prob <= skip_factor * (255 - high_byte):
            continue
        noise = -math.log1p(_read_hash(chunk_hashes, offset)[0] * UNIFORM_SCALE)
        if has_excess:
            noise -= CHUNK_SIZE * math.log1p(_read_hash(token_hashes, offset)[0] * UNIFORM_SCALE)
        if (score := prob / noise) > rounding_limit:
            best_id = token if score * _SCORE_MARGIN >= best_score else None
            if score > best_score:
                best_score, rounding_limit = score, score * _SCORE_MARGIN
                skip_factor = rounding_limit * _MIN_EXCESS_STEP
    return best_id


def select_token_in_row(stream: int, probs: Tensor | list[float], total: float) -> int | None:
    """`select_token_by_noise` for the float64 `probs [V]` of a whole row, whose sum is `total`.

    A token is hashed only if its score would reach a threshold under the smallest noise of its chunk.
    """
    vocab_size = len(probs)
    if isinstance(probs, Tensor):
        probs = probs.tolist() if vocab_size <= _MAX_SCANNED_VOCAB else probs
    elif vocab_size <= _MAX_UNPRUNED_VOCAB:
        return select_token_by_noise(stream, range(vocab_size), probs)
    start_ids = range(0, vocab_size, CHUNK_SIZE)
    [chunk_hashes] = _hash_ids(stream, start_ids, [CHUNK_SIZE - 1])
    chunk_bits = _get_field_layout(len(start_ids))[0].unpack(chunk_hashes)
    for factor in _THRESHOLD_FACTORS:
        min_score = total / (factor * CHUNK_SIZE)
        min_probs = [-min_score * math.log1p(bits * UNIFORM_SCALE) for bits in chunk_bits]
        token = select_token_by_noise(stream, *_list_candidates(probs, min_probs), min_score)
        if token is not None:
            return token
    return None


def _list_candidates(probs: Tensor | list[float], min_probs: list[float]) -> tuple[list[int], list[float]]:
    """The ids and values of the `probs` that reach their chunk's entry of `min_probs`."""
    if isinstance(probs, Tensor):
        by_chunk = torch.frombuffer(array.array("d", min_probs), dtype=torch.float64)  # faster than `torch.tensor`
        [indices] = (probs >= by_chunk.index_select(0, _get_chunk_indices(probs.shape[0]))).nonzero(as_tuple=True)
        return indices.tolist(), probs.index_select(0, indices).tolist()
    ids = [
        token
        for start, min_prob in zip(range(0, len(probs), CHUNK_SIZE), min_probs, strict=True)
        for token, prob in enumerate(probs[start : start + CHUNK_SIZE], start)
        if prob >= min_prob
    ]
    return ids, [probs[token] for token in ids]


@functools.lru_cache(8)
def _get_chunk_indices(vocab_size: int) -> Tensor:
    return torch.arange(vocab_size, device="cpu") // CHUNK_SIZE


def _hash_ids(stream: int, ids: Sequence[int], counter_masks: Sequence[int]) -> list[bytes]:
    """For each mask, the hashes of the counters `id | mask` as fields, with the sign bit set as in `to_log_uniform`.

    The ids are hashed together, as the fields of one Python integer, which is several times faster than a loop.
    """
    layout, ones, low_bits, sign_bits = _get_field_layout(len(ids))
    packed_ids, packed_stream = int.from_bytes(layout.pack(*ids), "little"), ones * (stream % 2**64)
    results = []
    for mask in counter_masks:
        bits = _apply_rounds(packed_stream + (packed_ids | ones * mask) * _UNSIGNED_GAMMA, low_bits)
        results.append((bits | sign_bits).to_bytes(layout.size, "little"))
    return results


@functools.lru_cache(256)
def _get_field_layout(count: int) -> tuple[struct.Struct, int, int, int]:
    """The layout of `count` fields, and the masks of their lowest, all and sign bits."""
    layout = struct.Struct("<" + "q8x" * count)
    ones = int.from_bytes(layout.pack(*[1] * count), "little")
    return layout, ones, ones * (2**64 - 1), ones << 63


def _apply_rounds(state: int, low_bits: int) -> int:
    """`low_bits` masks the low 64 bits of each field of `state`. The other bits of the result are arbitrary."""
    for shift, multiplier in ROUNDS:
        state &= low_bits
        state = ((state ^ state >> shift) & low_bits) * multiplier
    return state
