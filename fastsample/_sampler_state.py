"""The device memory that a `Sampler` or a decoding loop keeps between steps. Both backends read this layout.

R is the number of slots, and C the number of chunks in the vocabulary, rounded up to a multiple of 4.

Each backend has three functions that use it:

`sample_with_history(request, rng_state, history, mode, top_n)` is `sample_and_score` on logits `[R, V]` or, if `top_n`
is None, `sample_tokens` with its result in a tuple. The penalties in `request.adjustments` apply to the tokens in
`history`, after any bias; its `generated` and `prompt` are None. Each token other than -1 is then added to `history`.

`apply_history(request, history)` returns a copy of those logits in the working dtype, under the penalties and the
bitmask. The request has no bias, and its penalties are valid.

`bind_sampler(state, vocab_size)` returns `step(logits, slots, bitmask, mode, top_n)`, for valid logits `[B, V]` with
B > 0, contiguous int64 `slots [B]` and None or an int32 `bitmask [B, words]`. It samples, advances the state, and
returns `(tokens, finished, logprobs, ranks, top_tokens, top_logprobs)`, the last four None if `top_n` is.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._request import CHUNK_SIZE, VECTOR_SIZE

# The bits of a token's entry, from the lowest. Entries are non-negative only while the count is below 2**17.
IN_PROMPT = 1
IS_STOP_TOKEN = 2
IS_BANNED = 4  # by a bad word of one token, or by a longer one whose prefix ends the request's tokens
BIAS_INDEX_SHIFT = 3  # 11 bits: a column of `bias_values`, or 0 for no bias
COUNT_SHIFT = 14  # 18 bits, unsigned: the number of times that the token was generated

MAX_COUNT = 2**18 - 1  # a request finishes when it has generated one token this often
MAX_BIAS_COUNT = 1024
MAX_STOP_COUNT = 256
MAX_BAD_WORD_COUNT = 256  # of those with several tokens
MAX_BAD_WORD_LENGTH = 16


class TokenHistory(NamedTuple):
    """Which tokens each slot has seen. A step applies the entries of the flagged vectors, and reads no others."""

    entries: Tensor  # int32 [R, C * CHUNK_SIZE]
    chunk_flags: Tensor  # uint8 [R, C]: a bit for each vector of the chunk that may have an entry
    chunk_list: Tensor  # int32 [R, C]: the chunks that have a flag, in any order
    chunk_counts: Tensor  # int32 [R]: the length of each list


class FloatColumns(NamedTuple):
    """The order of the columns of `SamplerState.floats`. A filter that is off has its neutral value."""

    temperature: float
    top_p: float
    min_p: float
    repetition: float
    presence: float
    frequency: float


class IntegerColumns(NamedTuple):
    """The order of the columns of `SamplerState.integers`."""

    is_active: int  # 0 if the slot is free or its request has finished
    top_k: int  # 0 for off
    seed: int  # with the stream index applied
    position: int  # the number of output tokens so far
    min_tokens: int
    max_tokens: int  # 2**63 - 1 for no limit
    has_penalties: int  # if 0, tokens are not added to the history
    has_allowed_mask: int
    stop_count: int
    bad_word_count: int
    has_bias: int  # whether any entry has a bias index


class SamplerState(NamedTuple):
    """Contiguous tensors. The vectors of biased tokens, stop tokens and last tokens of bad words are always flagged."""

    history: TokenHistory
    floats: Tensor  # float32 [R, len(FloatColumns)]
    integers: Tensor  # int64 [R, len(IntegerColumns)]
    allowed_masks: Tensor  # int32 [R, 2 * C]: `allowed_token_ids` as a bitmask, with 0 past the vocabulary
    bias_values: Tensor  # float32 [R, 1 + MAX_BIAS_COUNT]
    stop_ids: Tensor  # int32 [R, MAX_STOP_COUNT], distinct
    # int32 [R, MAX_BAD_WORD_COUNT, MAX_BAD_WORD_LENGTH], padded on the left with -1. None ends in a token that a
    # one-token word bans, so a step may clear IS_BANNED on every last token and set it again where a prefix matches.
    bad_words: Tensor
    recent_tokens: Tensor  # int32 [R, MAX_BAD_WORD_LENGTH]: the end of prompt and output, padded on the left with -1


def allocate_history(slot_count: int, vocab_size: int, device: torch.device) -> TokenHistory:
    chunk_count = 4 * -(-vocab_size // (4 * CHUNK_SIZE))
    entries = torch.zeros(slot_count, chunk_count * CHUNK_SIZE, dtype=torch.int32, device=device)
    chunk_flags = entries.new_zeros(slot_count, chunk_count, dtype=torch.uint8)
    return TokenHistory(entries, chunk_flags, entries.new_zeros(slot_count, chunk_count), entries.new_zeros(slot_count))


def flag_vectors(ids: Tensor, is_token: Tensor, chunk_count: int) -> Tensor:
    """The `chunk_flags [..., chunk_count]` of `ids [..., n]`, where the int32 `is_token` is 1."""
    vector_count = CHUNK_SIZE // VECTOR_SIZE
    flags = is_token.new_zeros(*ids.shape[:-1], chunk_count * vector_count)
    vectors = ids // VECTOR_SIZE
    flags.scatter_reduce_(-1, vectors, is_token << (vectors % vector_count).int(), "amax")
    return flags.unflatten(-1, (chunk_count, vector_count)).sum(-1).byte()


def allocate_state(slot_count: int, vocab_size: int, device: torch.device) -> SamplerState:
    """All slots are free."""

    def allocate_table(dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.zeros(slot_count, *shape, dtype=dtype, device=device)

    history = allocate_history(slot_count, vocab_size, device)
    return SamplerState(
        history,
        floats=allocate_table(torch.float32, len(FloatColumns._fields)),
        integers=allocate_table(torch.int64, len(IntegerColumns._fields)),
        allowed_masks=allocate_table(torch.int32, 2 * history.chunk_flags.shape[1]),
        bias_values=allocate_table(torch.float32, 1 + MAX_BIAS_COUNT),
        stop_ids=allocate_table(torch.int32, MAX_STOP_COUNT),
        bad_words=allocate_table(torch.int32, MAX_BAD_WORD_COUNT, MAX_BAD_WORD_LENGTH),
        recent_tokens=allocate_table(torch.int32, MAX_BAD_WORD_LENGTH),
    )
