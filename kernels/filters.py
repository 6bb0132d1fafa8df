"""The kept set as its last token, as masked logits or as probabilities.

On a long row one kernel finds the cutoff, and `write_filtered_kernel` writes the row. A short row takes one kernel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .common.arguments import SCORING_KERNEL, Adjustments, Batch, Settings, Table, has_history
from .common.blocks import load_block, locate_block, store_contiguous
from .common.candidates import load_candidates
from .common.chunk_stats import load_thread_maxima
from .common.history import is_slot_usable, record_token
from .common.kept_set import Distribution, compute_logprobs, find_distribution, load_distribution, store_distribution
from .common.keys import CHUNK_SIZE, INF, MAX_PACKED_KEY, get_threshold, pack_key, unpack_id, unpack_value
from .common.lists import can_reach_cutoff
from .common.loads import load_logits, load_token, load_tokens
from .common.portable import find_max, load_scalar, reduce_max, wait_for_inputs
from .common.probs import Softmax, compute_prob, to_column_softmax
from .common.registers import find_last_kept, flag_kept, get_key_range
from .common.rows import (
    DRAFT_LOGPROB_WORD,
    Row,
    get_streaming_row_index,
    get_vector_width,
    locate_header,
    locate_row,
    locate_table_row,
)
from .common.scores import Scores, store_scores
from .common.settings import load_settings, make_filters

# What the caller needs. ADJUSTED_LOGITS has no filter, and needs no cutoff.
KEPT_LOGITS, KEPT_PROBS, LAST_TOKEN, ADJUSTED_LOGITS, SCORES = map(tl.constexpr, range(5))


class LastTokens(NamedTuple):
    logits_ptr: Any
    tokens_ptr: Any


@triton.jit
def find_cutoff_kernel(
    batch: Batch,
    adjustments: Adjustments,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    result: tl.tensor,
    last: LastTokens,
    draft_tokens: Table,
    scores: Scores,
    MARGIN: tl.constexpr,
) -> None:
    """A program for each row, after `reduce_chunks_kernel`. It also scores the row's draft token, or its sample."""
    row = locate_row(batch, adjustments, tl.program_id(0))
    row_settings = load_settings(settings, row, raise_on_invalid, MARGIN)
    wait_for_inputs()
    is_needed = load_scalar(scores.tokens_ptr + row.index, result == SCORES, 0) >= 0
    thread_maxima = load_thread_maxima(row)
    filters = make_filters(row, row_settings, find_max(thread_maxima.maxima), raise_on_invalid)
    # An inexact cutoff may save a pass.
    is_exact = (result == LAST_TOKEN) | ((result != KEPT_LOGITS) & (row_settings.min_p > 0))
    kept = find_distribution(row, thread_maxima, filters, is_exact, is_needed)
    store_cutoff(row, kept, result, last)
    if row.inner.to(tl.int64) < draft_tokens.width:
        token = tl.load(locate_table_row(draft_tokens, row))
        token = tl.where((token >= 0) & (token < row.vocab_size), token, row.vocab_size).to(tl.int32)
        logprob = compute_logprobs(kept, pack_key(load_token(row, token), token))
        tl.store(locate_header(row, DRAFT_LOGPROB_WORD, tl.float32), logprob)
    if result == SCORES:
        score_sample(batch, adjustments, kept, scores)


@triton.jit
def score_sample(batch: Batch, adjustments: Adjustments, kept: Distribution, scores: Scores) -> None:
    row = locate_row(batch, adjustments, tl.program_id(0))  # again, which frees registers during the search
    token = tl.load(scores.tokens_ptr + row.index).to(tl.int32)
    store_scores(row, load_thread_maxima(row), kept, token, scores)
    if has_history(adjustments):
        if adjustments.history.recorder == SCORING_KERNEL:
            is_usable = is_slot_usable(adjustments.history, row.slot, row.index, batch.layout.row_count)
            record_token(adjustments.history, row.slot, row.index, row.chunk_count, token, is_usable)


@triton.jit
def filter_candidates_kernel(
    batch: Batch,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    result: tl.tensor,
    last: LastTokens,
    MARGIN: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    """A program for each row, after `collect_candidates_kernel`."""
    row, rows = locate_row(batch, None, tl.program_id(0)), locate_row(batch, None, tl.program_id(0) + tl.arange(0, 1))
    row_settings = load_settings(settings, rows, raise_on_invalid, MARGIN)
    wait_for_inputs()
    values, ids, key_range = load_candidates(row, CAPACITY)
    filters = make_filters(rows, row_settings, reduce_max(values, 1), raise_on_invalid)
    is_kept = flag_kept(values, filters, key_range) & filters.is_valid[:, None]
    packed_keys = pack_key(values, ids)
    cutoff_key = tl.min(tl.where(is_kept, packed_keys, MAX_PACKED_KEY), 1)
    kept_values = tl.where(is_kept, unpack_value(packed_keys), -INF)  # `values` would take more registers
    sum_exp = tl.sum(compute_prob(to_column_softmax(filters.softmax), kept_values), 1)
    softmax = Softmax(tl.reshape(filters.softmax.row_max, []), tl.reshape(filters.softmax.scale, []))
    sum_exp = tl.reshape(tl.where(filters.is_valid, sum_exp, float("nan")), [])
    store_cutoff(row, Distribution(softmax, tl.reshape(cutoff_key, []), sum_exp), result, last)


@triton.jit
def store_cutoff(row: Row, kept: Distribution, result: tl.tensor, last: LastTokens) -> None:
    store_distribution(row, kept)
    if result == LAST_TOKEN:
        is_valid = kept.sum_exp == kept.sum_exp
        token = tl.where(is_valid, unpack_id(kept.cutoff_key), -1)
        logit = load_token(row, tl.maximum(token, 0))  # the key does not have the sign of a zero
        tl.store(last.logits_ptr + row.index, tl.where(is_valid, logit, float("nan")))
        tl.store(last.tokens_ptr + row.index, token)


@triton.jit
def write_filtered_kernel(
    batch: Batch,
    adjustments: Adjustments,
    has_maxima: tl.tensor,
    output_ptr: tl.tensor,
    RESULT: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for each row and CHUNK_COUNT chunks."""
    WIDTH: tl.constexpr = get_vector_width(batch.logits_ptr.dtype.element_ty, ALIGNED)
    SIZE: tl.constexpr = CHUNK_COUNT * CHUNK_SIZE
    if has_history(adjustments):
        wait_for_inputs()  # locating the row reads its slot
    block = locate_block(
        batch, adjustments, get_streaming_row_index(), tl.program_id(0) * SIZE, 1, SIZE, ALIGNED, WIDTH
    )
    row, start_ids = block.vectors, block.start_ids
    if not has_history(adjustments):
        wait_for_inputs()
    if RESULT == ADJUSTED_LOGITS:
        values = load_block(block)[1]
    else:
        kept, chunks = load_distribution(row), start_ids >> 6
        maxima = tl.load(
            row.workspace.maxima + chunks, mask=chunks < tl.where(has_maxima != 0, row.chunk_count, 0), other=INF
        )
        # A chunk that has no kept token is not loaded.
        loaded_ids = tl.where(
            can_reach_cutoff(kept.cutoff_key, chunks, maxima), start_ids, row.chunk_count * CHUNK_SIZE
        )
        values = load_logits(row, loaded_ids // WIDTH * WIDTH, WIDTH)[1]
        is_kept = values >= get_threshold(kept.cutoff_key, start_ids[:, None] + tl.arange(0, WIDTH)[None, :], values)
        values = format_kept(values, is_kept, kept.softmax, kept.sum_exp, RESULT)
    store_contiguous(block, output_ptr, values)


@triton.jit
def format_kept(
    values: tl.tensor, is_kept: tl.tensor, softmax: Softmax, sum_exp: tl.tensor, RESULT: tl.constexpr
) -> tl.tensor:
    """An invalid row keeps no token, and its `sum_exp` is NaN."""
    if RESULT == KEPT_PROBS:
        values = compute_prob(softmax, values) * (1.0 / sum_exp)
    return tl.where(is_kept, values, tl.where(sum_exp != sum_exp, float("nan"), 0.0 if RESULT == KEPT_PROBS else -INF))


@triton.jit
def filter_short_rows_kernel(
    batch: Batch,
    adjustments: Adjustments,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    output_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    RESULT: tl.constexpr,
    MARGIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for ROWS rows. Only LAST_TOKEN uses `tokens_ptr`."""
    block = locate_block(batch, adjustments, get_streaming_row_index(), 0, ROWS, BLOCK_SIZE, ALIGNED)
    rows = block.rows
    wait_for_inputs()
    values = load_block(block)[1]
    row_settings = load_settings(settings, rows, raise_on_invalid, MARGIN)
    filters = make_filters(rows, row_settings, reduce_max(values, 1), raise_on_invalid)
    is_kept = flag_kept(values, filters, get_key_range(rows)) & filters.is_valid[:, None]
    if RESULT == LAST_TOKEN:
        tokens = find_last_kept(values, block.ids, is_kept)
        logits = tl.where(filters.is_valid, load_tokens(rows, tokens), float("nan"))
        tl.store(output_ptr + rows.index, logits, mask=block.in_batch)
        tl.store(tokens_ptr + rows.index, tl.where(filters.is_valid, tokens, -1), mask=block.in_batch)
    else:
        softmax, sum_exp = to_column_softmax(filters.softmax), 1.0
        if RESULT == KEPT_PROBS:
            sum_exp = tl.sum(tl.where(is_kept, compute_prob(softmax, values), 0.0), 1)
        sum_exp = tl.where(filters.is_valid, sum_exp, float("nan"))[:, None]
        store_contiguous(block, output_ptr, format_kept(values, is_kept, softmax, sum_exp, RESULT))
