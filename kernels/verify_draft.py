"""The last kernel of `verify_draft`, with a program for each sequence. A *slot* is one position of a sequence.

`match_draft_kernel` follows a sample at every slot. `reject_draft_kernel` follows `find_cutoff_kernel` on both models.
"""

import triton
import triton.language as tl

from .common.arguments import Adjustments, Batch, RngArguments, Table
from .common.gumbel_max import Draft, sample_gumbel_max, store_min_noise
from .common.kept_set import load_distribution
from .common.keys import INF, MAX_ID, unpack_id, unpack_value
from .common.noise import compute_noise, initialize_stream, load_seed_and_position
from .common.portable import wait_for_inputs
from .common.rows import DRAFT_LOGPROB_WORD, SUM_EXP_WORD, locate_header, locate_row

SLOT_BLOCK_SIZE = tl.constexpr(32)
PADDING = tl.constexpr(-1)

# Ids past every vocabulary give these samples noise that neither the draft nor the target has used.
ACCEPTANCE_IDS = tl.constexpr(1 << 26)
RESIDUAL_IDS = tl.constexpr(1 << 27)


@triton.jit
def match_draft_kernel(
    draft: Table, vocab_size: tl.tensor, raise_on_invalid: tl.tensor, tokens_ptr: tl.tensor, accepted_ptr: tl.tensor
) -> None:
    """`tokens_ptr` has each slot's sample. The draft is accepted while it matches them."""
    sequence = tl.program_id(0).to(tl.int64)
    samples_ptr = tokens_ptr + sequence * (draft.width + 1)
    first_slots = tl.full([SLOT_BLOCK_SIZE, 4], MAX_ID, tl.int32)
    wait_for_inputs()
    start = 0
    while start <= draft.width:
        slots = start + tl.arange(0, SLOT_BLOCK_SIZE)
        proposed = load_draft(draft, sequence, slots)
        samples = tl.load(samples_ptr + slots, mask=slots <= draft.width, other=0)
        is_rejected = samples != proposed
        first_slots = update_first_slots(first_slots, slots, proposed, vocab_size, is_rejected, samples < 0, slots < 0)
        start += SLOT_BLOCK_SIZE
    count, _ = count_accepted(first_slots, True, raise_on_invalid)
    last_token = tl.load(samples_ptr + count, mask=count >= 0, other=PADDING)
    tl.debug_barrier()
    store_verified(draft, sequence, count, last_token, tokens_ptr, accepted_ptr)


@triton.jit
def reject_draft_kernel(
    batch: Batch,
    adjustments: Adjustments,
    rng_state: RngArguments,
    draft: Table,
    raise_on_invalid: tl.tensor,
    tokens_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
) -> None:
    """Accept each token with probability min(1, p / q), and then sample from the positive part of p - q."""
    sequence, n = tl.program_id(0).to(tl.int64), draft.width.to(tl.int32)
    first_row = locate_row(batch, adjustments, sequence * batch.layout.inner_count)
    seed, position = load_seed_and_position(rng_state, first_row)
    first_slots = tl.full([SLOT_BLOCK_SIZE, 4], MAX_ID, tl.int32)
    wait_for_inputs()
    start = 0
    while start <= n:
        slots = start + tl.arange(0, SLOT_BLOCK_SIZE)
        target_ptr = locate_header(first_row, 0, tl.float32) + slots.to(tl.int64) * first_row.workspace.word_count
        draft_ptr = target_ptr + (n + 1).to(tl.int64) * first_row.workspace.word_count
        log_p = tl.load(target_ptr + DRAFT_LOGPROB_WORD, mask=slots < n, other=0.0)
        log_q = tl.load(draft_ptr + DRAFT_LOGPROB_WORD, mask=slots < n, other=0.0)
        sum_exp = tl.load(target_ptr + SUM_EXP_WORD, mask=slots <= n, other=1.0)
        # Acceptance is a Gumbel-max sample of two tokens: 0 accepts, and 1 rejects.
        accept_prob = tl.exp(tl.minimum(log_p - log_q, 0.0))
        streams, ids = initialize_stream(seed, position + slots, ACCEPTANCE_IDS), tl.zeros([SLOT_BLOCK_SIZE], tl.int32)
        is_rejected = accept_prob * compute_noise(streams, ids + 1) < (1 - accept_prob) * compute_noise(streams, ids)
        proposed = load_draft(draft, sequence, slots)
        first_slots = update_first_slots(
            first_slots, slots, proposed, first_row.vocab_size, is_rejected, sum_exp != sum_exp, (log_q > -INF) == 0
        )
        start += SLOT_BLOCK_SIZE
    count, draft_length = count_accepted(first_slots, position >= 0, raise_on_invalid)

    last_token = -1
    if count >= 0:
        row = locate_row(batch, adjustments, first_row.index + count)
        draft_row = locate_row(batch, adjustments, tl.where(count < draft_length, row.index + n + 1, row.index))
        p, q = load_distribution(row), load_distribution(draft_row)
        stream = initialize_stream(seed, position + count, RESIDUAL_IDS)
        store_min_noise(row, stream)
        factor = tl.where(count < draft_length, p.sum_exp / q.sum_exp, 0.0)
        while last_token < 0:
            # p - q is only a part of p, so its score threshold starts lower.
            expected_sum = tl.where(factor > 0, 0.25, 1.0) * p.sum_exp
            residual = Draft(draft_row, q, factor)
            best = sample_gumbel_max(row, p.softmax, stream, p.cutoff_key, expected_sum, None, residual)
            last_token = tl.where(unpack_value(best) > 0, unpack_id(best), -1)
            factor = 0.0  # p - q was empty, so p and q differ only in rounding
    store_verified(draft, sequence, count, last_token, tokens_ptr, accepted_ptr)


@triton.jit
def load_draft(draft: Table, sequence: tl.tensor, slots: tl.tensor) -> tl.tensor:
    pointers = draft.pointer + sequence * draft.outer_stride + slots.to(tl.int64) * draft.inner_stride
    return tl.load(pointers, mask=slots < draft.width, other=PADDING)


@triton.jit
def update_first_slots(
    first_slots: tl.tensor,
    slots: tl.tensor,
    proposed: tl.tensor,
    vocab_size: tl.tensor,
    is_rejected: tl.tensor,
    invalid_target: tl.tensor,
    invalid_draft: tl.tensor,
) -> tl.tensor:
    """The first slots with padding, a rejection, an invalid target and an invalid draft, as `[SLOT_BLOCK_SIZE, 4]`."""
    invalid_draft = invalid_draft | (proposed < PADDING) | (proposed >= vocab_size)
    flags = tl.join(tl.join(proposed == PADDING, invalid_target), tl.join(is_rejected, invalid_draft))
    return tl.minimum(first_slots, tl.where(tl.reshape(flags, [SLOT_BLOCK_SIZE, 4]), slots[:, None], MAX_ID))


@triton.jit
def count_accepted(
    first_slots: tl.tensor, valid_position: tl.tensor, raise_on_invalid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The number accepted, or -1 for an invalid sequence; and the draft's length. Later slots may hold anything."""
    even_columns, odd_columns = tl.split(tl.reshape(tl.min(first_slots, 0), [2, 2]))
    length, invalid_target = tl.split(even_columns)
    rejected, invalid_draft = tl.split(odd_columns)
    valid_target, valid_draft = (invalid_target > length) & valid_position, invalid_draft >= length
    if raise_on_invalid != 0:
        tl.device_assert(
            valid_target, "fastsample: a target row holds a NaN or only -inf, or a setting is out of range"
        )
        tl.device_assert(valid_draft, "fastsample: a draft token is out of range, or its draft_logits cannot give it")
    return tl.where(valid_target & valid_draft, tl.minimum(rejected, length), -1), length


@triton.jit
def store_verified(
    draft: Table,
    sequence: tl.tensor,
    count: tl.tensor,
    last_token: tl.tensor,
    tokens_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
) -> None:
    start = 0
    while start <= draft.width:
        slots = start + tl.arange(0, SLOT_BLOCK_SIZE)
        tokens = tl.where(
            slots < count, load_draft(draft, sequence, slots), tl.where(slots == count, last_token, PADDING)
        )
        tl.store(tokens_ptr + sequence * (draft.width + 1) + slots, tokens, mask=slots <= draft.width)
        start += SLOT_BLOCK_SIZE
    tl.store(accepted_ptr + sequence, count)
