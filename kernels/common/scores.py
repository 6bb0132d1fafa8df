"""The logprobs of a long row's sampled token and of its first `top_n` tokens. An invalid row gets NaN and -1."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .chunk_stats import ThreadMaxima
from .kept_set import Distribution, compute_logprobs
from .keys import CHUNK_SIZE, pack_key, unpack_id
from .lists import (
    flag_ties_in_chunk,
    get_block_chunk_count,
    get_lowest_value,
    is_ahead_of_chunk,
    list_chunks,
    load_listed_chunks,
    sum_flagged_by_thread,
)
from .loads import load_token
from .rows import Row
from .small_topk import CANDIDATE_COUNT, rank_top_tokens

RAW, TEMPERED, FILTERED = map(tl.constexpr, range(3))


class Scores(NamedTuple):
    mode: Any
    tokens_ptr: Any
    logprobs_ptr: Any
    top_n: Any  # at most MAX_SMALL_K
    top_tokens_ptr: Any
    top_logprobs_ptr: Any
    has_ranks: Any
    ranks_ptr: Any


@triton.jit
def store_scores(row: Row, thread_maxima: ThreadMaxima, kept: Distribution, token: tl.tensor, scores: Scores) -> None:
    n = scores.top_n.to(tl.int32)
    top_offset, logprob, rank = row.index * n, tl.full([], float("nan"), tl.float32), -1
    if token >= 0:
        token_key = pack_key(load_token(row, token), token)
        logprob = compute_logprobs(kept, token_key)
        if n > 0:
            top = rank_top_tokens(row, thread_maxima, n, get_lowest_value(row), HALF_BLOCK=True)
            is_dropped = (scores.mode == FILTERED) & (top.packed_keys < kept.cutoff_key)
            top_tokens = tl.where(is_dropped, -1, unpack_id(top.packed_keys))
            top_logprobs = compute_logprobs(kept, top.packed_keys)
            tl.store(scores.top_tokens_ptr + top_offset + top.ranks, top_tokens, mask=top.ranks < n)
            tl.store(scores.top_logprobs_ptr + top_offset + top.ranks, top_logprobs, mask=top.ranks < n)
            if scores.has_ranks != 0:
                rank = tl.max(tl.where(top.packed_keys == token_key, top.ranks + 1, -1), 0)
        if (scores.has_ranks != 0) & (rank < 0):
            rank = count_tokens_ahead(row, token_key) + 1
    else:
        indices = tl.arange(0, CANDIDATE_COUNT)
        tl.store(scores.top_tokens_ptr + top_offset + indices, -1, mask=indices < n)
        tl.store(scores.top_logprobs_ptr + top_offset + indices, float("nan"), mask=indices < n)
    tl.store(scores.logprobs_ptr + row.index, logprob)
    tl.store(scores.ranks_ptr + row.index, rank, mask=scores.has_ranks != 0)


@triton.jit
def count_tokens_ahead(row: Row, token_key: tl.tensor) -> tl.tensor:
    counts, chunk_count = flag_ties_in_chunk(row, token_key).to(tl.float32), list_chunks(row, token_key)
    start = 0
    while start < chunk_count:
        chunks, block = load_listed_chunks(row, chunk_count, start, get_block_chunk_count(row.adjustments))
        counts += sum_flagged_by_thread(is_ahead_of_chunk(token_key, chunks, block), 1.0)
        start += block.numel // CHUNK_SIZE
    return tl.sum(counts.to(tl.int32), 0)
