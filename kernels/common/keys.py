"""The order of tokens as integers: highest logit first, and equal logits by lower id.

A key is an int32 that sorts as its float does. A packed key is an int64 with a key in the high half and an inverted id
in the low half, so the token that comes first has the greatest. A cutoff key stands for all tokens at or above it.
"""

import triton
import triton.language as tl

CHUNK_SIZE = tl.constexpr(64)
INF = tl.constexpr(float("inf"))
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)

INF_KEY = tl.constexpr(0x7F800000)
NAN_KEY = tl.constexpr(0x7F810000)  # its low 16 bits are 0, as in the key of every bfloat16
MIN_KEY = tl.constexpr(-0x7FC00000)  # below every token
MIN_PACKED_KEY = tl.constexpr(-0x7FC00000 << 32)
MAX_PACKED_KEY = tl.constexpr(0x7FC00000 << 32)  # above every token
MAX_ID = tl.constexpr(0x7FFFFFFF)


@triton.jit
def float_to_key(values: tl.tensor) -> tl.tensor:
    """For floats other than NaN; keys are returned unchanged. Negating the magnitude makes -0.0 equal to 0.0."""
    if values.dtype.is_int():
        return values
    else:
        bits = values.to(tl.int32, bitcast=True)
        return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def float_to_key_with_nan(values: tl.tensor, reverse: tl.tensor) -> tl.tensor:
    """Every NaN gets one key, above +inf. `reverse` negates the keys."""
    magnitudes = tl.where(values != values, NAN_KEY, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return tl.where((values < 0) != reverse, -magnitudes, magnitudes)


@triton.jit
def key_to_float(keys: tl.tensor) -> tl.tensor:
    return tl.where(keys < 0, -keys | -0x80000000, keys).to(tl.float32, bitcast=True)


@triton.jit
def round_up_to_key(exact: tl.tensor) -> tl.tensor:
    """The key of the lowest finite float32 that is at least the float64 `exact`."""
    exact = tl.maximum(exact, -FLOAT_MAX)
    nearest = exact.to(tl.float32)
    return float_to_key(nearest) + (nearest.to(tl.float64) < exact).to(tl.int32)


@triton.jit
def pack_key(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return (float_to_key(values).to(tl.int64) << 32) | (tl.cast(ids, tl.int32) ^ MAX_ID).to(tl.uint32).to(tl.int64)


@triton.jit
def unpack_key(packed_keys: tl.tensor) -> tl.tensor:
    return (packed_keys >> 32).to(tl.int32)


@triton.jit
def unpack_value(packed_keys: tl.tensor) -> tl.tensor:
    return key_to_float(unpack_key(packed_keys))


@triton.jit
def unpack_id(packed_keys: tl.tensor) -> tl.tensor:
    """-1 for the cutoff just above token 0."""
    return packed_keys.to(tl.int32) ^ MAX_ID


@triton.jit
def round_cutoff_to_chunk(cutoff_key: tl.tensor) -> tl.tensor:
    """Include the ties in the rest of the cutoff's chunk, so that each chunk needs only one threshold."""
    return cutoff_key & -CHUNK_SIZE


@triton.jit
def get_threshold(cutoff_key: tl.tensor, ids: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The lowest value that the cutoff keeps at each id, as a key if `like` holds keys."""
    keeps_ties = ids <= unpack_id(cutoff_key)
    if like.dtype.is_int():
        return tl.where(keeps_ties, unpack_key(cutoff_key), unpack_key(cutoff_key) + 1)
    else:  # the float after +inf is a NaN, which no value reaches
        return tl.where(keeps_ties, unpack_value(cutoff_key), key_to_float(unpack_key(cutoff_key) + 1))


@triton.jit
def get_vector_bit(ids: tl.tensor) -> tl.tensor:
    """The bit of each id's vector, among the 8 of its chunk."""
    return 1 << ((ids >> 3) & 7)
