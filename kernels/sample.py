"""Samples each row's token, or -1 for an invalid row: from chunk statistics, from candidates, or from a short row."""

import triton
import triton.language as tl

from .common.arguments import SAMPLING_KERNEL, Adjustments, Batch, RngArguments, Settings, has_history
from .common.blocks import Block, load_block, locate_block
from .common.candidates import load_candidates
from .common.chunk_stats import ThreadMaxima, find_argmax, load_thread_maxima, sum_chunk_probs
from .common.gumbel_max import compute_packed_scores, sample_gumbel_max, store_min_noise
from .common.history import is_slot_usable, record_token
from .common.kept_set import NO_SEARCH, SEARCH_TOP_K, KeptSet, find_kept_set
from .common.keys import unpack_id
from .common.noise import check_position, load_stream
from .common.portable import find_max, reduce_max, wait_for_inputs
from .common.probs import Softmax, compute_kept_prob, get_finite_cutoff
from .common.registers import get_key_range, sample_registers
from .common.rows import Row, get_streaming_row_index, locate_row
from .common.settings import Filters, RowSettings, load_settings, make_filters

# The settings that a variant serves. Each also serves greedy rows and min-p, and SMALL_TOP_K also top-p.
GREEDY, TEMPERATURE, NUCLEUS, SMALL_TOP_K, ANY = map(tl.constexpr, range(5))


@triton.jit
def sample_rows_kernel(
    batch: Batch,
    adjustments: Adjustments,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    rng_state: RngArguments,
    tokens_ptr: tl.tensor,
    VARIANT: tl.constexpr,
    MARGIN: tl.constexpr,
) -> None:
    """A program for each row, after `reduce_chunks_kernel`."""
    HAS_HISTORY: tl.constexpr = has_history(adjustments)
    row = locate_row(batch, adjustments, tl.program_id(0))
    stream, position = load_stream(rng_state, row)  # these loads overlap those of the settings
    row_settings = load_settings(settings, row, raise_on_invalid, MARGIN)
    is_usable = check_position(position, raise_on_invalid)
    if HAS_HISTORY:
        is_usable &= is_slot_usable(adjustments.history, row.slot, row.index, batch.layout.row_count)
    if VARIANT != GREEDY and VARIANT != SMALL_TOP_K:
        if row_settings.k == 0:
            store_min_noise(row, stream)
    wait_for_inputs()
    thread_maxima = load_thread_maxima(row)
    filters = make_filters(row, row_settings, find_max(thread_maxima.maxima), raise_on_invalid)
    token = sample_row(row, thread_maxima, filters, stream, is_usable, VARIANT)
    tl.store(tokens_ptr + row.index, token)
    if HAS_HISTORY:
        if adjustments.history.recorder == SAMPLING_KERNEL:
            record_token(adjustments.history, row.slot, row.index, row.chunk_count, token, is_usable)


@triton.jit
def sample_row(
    row: Row,
    thread_maxima: ThreadMaxima,
    filters: Filters,
    stream: tl.tensor,
    is_usable: tl.tensor,
    VARIANT: tl.constexpr,
) -> tl.tensor:
    """The cheapest method that the row's settings allow. Early returns compile much faster than nested branches."""
    if (filters.is_valid & is_usable) == 0:
        return tl.full([], -1, tl.int32)
    softmax, cutoff_key, nucleus_fraction = filters.softmax, filters.floor_key, filters.nucleus_fraction
    sum_exp = 1.0
    is_greedy = filters.k == 1
    is_exact = tl.full([], 0, tl.int1)
    if VARIANT != GREEDY and VARIANT != SMALL_TOP_K:
        if filters.k == 0:
            # Top-p is a fraction of the whole row. Without it, any upper bound on the kept sum will do.
            summed_key = tl.where(nucleus_fraction < 1, get_finite_cutoff(softmax.row_max), cutoff_key)
            sum_exp = sum_chunk_probs(row, softmax, summed_key)
            is_greedy = nucleus_fraction * sum_exp <= 1
    if VARIANT != GREEDY:
        if is_greedy:
            return find_argmax(row, thread_maxima, softmax.row_max)
    if VARIANT == ANY:
        if filters.k > 0:
            kept = find_kept_set(row, thread_maxima, filters, sum_exp, is_exact, SEARCH_TOP_K)
            if kept.is_ranked:
                return sample_ranked(softmax, stream, kept)
            store_min_noise(row, stream)
            cutoff_key, sum_exp = kept.cutoff_key, kept.sum_exp
    if VARIANT == GREEDY:
        return find_argmax(row, thread_maxima, softmax.row_max)
    elif VARIANT == SMALL_TOP_K:
        return sample_ranked(softmax, stream, find_kept_set(row, thread_maxima, filters, sum_exp, is_exact, NO_SEARCH))
    else:
        fraction = None if VARIANT == TEMPERATURE else nucleus_fraction
        return unpack_id(sample_gumbel_max(row, softmax, stream, cutoff_key, sum_exp, fraction, None))


@triton.jit
def sample_ranked(softmax: Softmax, stream: tl.tensor, kept: KeptSet) -> tl.tensor:
    probs = compute_kept_prob(softmax, kept.cutoff_key, kept.packed_keys)
    return unpack_id(find_max(compute_packed_scores(stream, kept.packed_keys, probs)))


@triton.jit
def sample_candidates_kernel(
    batch: Batch,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    rng_state: RngArguments,
    tokens_ptr: tl.tensor,
    MARGIN: tl.constexpr,
    CAPACITY: tl.constexpr,
) -> None:
    """A program for each row, after `collect_candidates_kernel`."""
    row, rows = locate_row(batch, None, tl.program_id(0)), locate_row(batch, None, tl.program_id(0) + tl.arange(0, 1))
    stream, position = load_stream(rng_state, rows)
    row_settings = load_settings(settings, rows, raise_on_invalid, MARGIN)
    valid_position = check_position(position, raise_on_invalid)
    wait_for_inputs()
    values, ids, key_range = load_candidates(row, CAPACITY)
    filters = make_filters(rows, row_settings, reduce_max(values, 1), raise_on_invalid)
    tokens = sample_registers(values, ids, stream, filters, key_range)
    tl.store(tokens_ptr + rows.index, tl.where(filters.is_valid & valid_position, tokens, -1))


@triton.jit
def sample_short_rows_kernel(
    batch: Batch,
    adjustments: Adjustments,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    rng_state: RngArguments,
    tokens_ptr: tl.tensor,
    MARGIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """A program for ROWS rows."""
    block = locate_block(batch, adjustments, get_streaming_row_index(), 0, ROWS, BLOCK_SIZE, ALIGNED)
    wait_for_inputs()
    values = load_block(block)[1]
    row_settings = load_settings(settings, block.rows, raise_on_invalid, MARGIN)
    sample_block(block, values, row_settings, raise_on_invalid, rng_state, tokens_ptr)


@triton.jit
def sample_block(
    block: Block,
    values: tl.tensor,
    row_settings: RowSettings,
    raise_on_invalid: tl.tensor,
    rng_state: RngArguments,
    tokens_ptr: tl.tensor,
) -> tuple[tl.tensor, Filters]:
    stream, position = load_stream(rng_state, block.rows)
    valid_position = check_position(position, raise_on_invalid)
    filters = make_filters(block.rows, row_settings, reduce_max(values, 1), raise_on_invalid)
    tokens = sample_registers(values, block.ids, stream, filters, get_key_range(block.rows))
    tokens = tl.where(filters.is_valid & valid_position, tokens, -1)
    tl.store(tokens_ptr + block.rows.index, tokens, mask=block.in_batch)
    return tokens, filters
