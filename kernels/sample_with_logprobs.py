"""The logprobs of each row's sampled token and of its first `top_n` tokens. An invalid row gets NaN and -1."""

import triton
import triton.language as tl

from .common.arguments import Adjustments, Batch, RngArguments, Setting, Settings
from .common.blocks import load_block, locate_block
from .common.chunk_stats import load_thread_maxima, sum_chunk_probs
from .common.kept_set import Distribution
from .common.keys import INF, float_to_key, pack_key
from .common.portable import find_max, reduce_max, wait_for_inputs
from .common.probs import (
    LOG2_E,
    Softmax,
    compute_log_prob,
    compute_prob,
    compute_scale,
    get_finite_cutoff,
    to_column_softmax,
)
from .common.registers import flag_kept, get_key_range, pop_first_maximum, select_value
from .common.rows import get_streaming_row_index, load_setting, locate_row
from .common.scores import FILTERED, RAW, TEMPERED, Scores, store_scores
from .common.settings import check_row_max, load_settings, make_filters
from .sample import sample_block


@triton.jit
def score_tokens_kernel(batch: Batch, temperature: Setting, raise_on_invalid: tl.tensor, scores: Scores) -> None:
    """A program for each row, after `sample_rows_kernel`. `find_cutoff_kernel` scores filtered or adjusted rows."""
    row = locate_row(batch, None, tl.program_id(0))
    row_temperature = load_setting(temperature, row)
    wait_for_inputs()
    token, thread_maxima = tl.load(scores.tokens_ptr + row.index).to(tl.int32), load_thread_maxima(row)
    softmax = Softmax(find_max(thread_maxima.maxima), compute_scale(row_temperature))
    token = tl.where(check_row_max(softmax.row_max, raise_on_invalid), token, -1)
    cutoff_key, sum_exp = pack_key(softmax.row_max, token), 1.0  # those of a greedy row
    if row_temperature > 0:
        cutoff_key, sum_exp = get_finite_cutoff(softmax.row_max), sum_chunk_probs(row, softmax, None)
    store_scores(row, thread_maxima, Distribution(softmax, cutoff_key, sum_exp), token, scores)


@triton.jit
def sample_and_score_short_rows_kernel(
    batch: Batch,
    adjustments: Adjustments,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    rng_state: RngArguments,
    scores: Scores,
    SAMPLE_MARGIN: tl.constexpr,
    FILTER_MARGIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for ROWS rows."""
    block = locate_block(batch, adjustments, get_streaming_row_index(), 0, ROWS, BLOCK_SIZE, ALIGNED)
    rows, ids, mode = block.rows, block.ids, scores.mode
    wait_for_inputs()
    raw, values = load_block(block)
    row_settings = load_settings(settings, rows, raise_on_invalid, SAMPLE_MARGIN)
    tokens, filters = sample_block(block, values, row_settings, raise_on_invalid, rng_state, scores.tokens_ptr)
    row_max, scale, is_valid = filters.softmax.row_max, filters.softmax.scale, tokens >= 0
    if mode == RAW:
        values, row_max, scale = raw, reduce_max(raw, 1), tl.full([ROWS], 2 * LOG2_E, tl.float32)
        is_valid &= check_row_max(row_max, raise_on_invalid)
    is_kept = (values > -INF) & ((row_max < INF)[:, None] | (values == INF))
    if mode == FILTERED:
        filters = make_filters(rows, load_settings(settings, rows, raise_on_invalid, FILTER_MARGIN), row_max, mode * 0)
        is_kept = flag_kept(values, filters, get_key_range(rows))
    elif mode == TEMPERED:
        is_kept &= (row_settings.temperature > 0)[:, None] | (ids == tokens[:, None])
    softmax = to_column_softmax(Softmax(row_max, scale))
    log_sum_exp = tl.log(tl.sum(tl.where(is_kept, compute_prob(softmax, values), 0.0), 1))
    logprobs = tl.where(is_kept, compute_log_prob(softmax, values) - log_sum_exp[:, None], -INF)
    token_logprobs = tl.where(is_valid, select_value(logprobs, ids, tokens), float("nan"))
    tl.store(scores.logprobs_ptr + rows.index, token_logprobs, mask=block.in_batch)

    keys, kept_count = float_to_key(values), tl.where(mode == FILTERED, tl.sum(is_kept.to(tl.int32), 1), BLOCK_SIZE)
    rank = 0
    while rank < scores.top_n:
        top_tokens, keys = pop_first_maximum(keys, ids)
        offsets, top_logprobs = rows.index * scores.top_n + rank, select_value(logprobs, ids, top_tokens)
        top_tokens = tl.where(is_valid & (kept_count > rank), top_tokens, -1)
        tl.store(scores.top_tokens_ptr + offsets, top_tokens, mask=block.in_batch)
        tl.store(scores.top_logprobs_ptr + offsets, tl.where(is_valid, top_logprobs, float("nan")), mask=block.in_batch)
        rank += 1
