"""The tuples that kernels take as arguments. The host may pass plain tuples with the same fields."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .portable import load_scalar, to_mask


class RowLayout(NamedTuple):
    """Rows are `[outer, inner]`. In `verify_draft`, the inner rows from `first_draft` on are the draft model's."""

    row_count: Any
    inner_count: Any
    vocab_size: Any
    outer_stride: Any
    inner_stride: Any
    first_draft: Any
    draft_outer_stride: Any
    draft_inner_stride: Any
    is_aligned: Any  # for 128-bit loads: V is a multiple of 8, and each row starts at a multiple of 16 bytes


class Workspace(NamedTuple):
    """The sections of a row's workspace: offsets in int32 words as an argument, and pointers in a `Row`."""

    maxima: Any  # of each chunk. `topk` must order NaN too, so its maxima and loaded values are keys
    sums: Any  # of each chunk's probs, relative to the chunk's maximum
    raw_maxima: Any  # the same two before adjustments, at temperature 1
    raw_sums: Any
    min_noise: Any  # of each chunk, as a lower bound on its log2
    chunk_list: Any
    token_list: Any
    header: Any  # the few scalars that one kernel passes to the next
    override_index: Any  # for each chunk: the index of its first override << 8, and a bit for each overridden vector
    override_vectors: Any
    override_biases: Any
    combined_mask: Any  # a request's two masks. A history's overrides follow, at negative indices of the next section
    overrides: Any  # the adjusted logits of each vector that a penalty or a sparse bias changes
    capacity: Any  # of the token list
    word_count: Any


class Batch(NamedTuple):
    logits_ptr: Any
    draft_logits_ptr: Any
    workspace_ptr: Any
    layout: RowLayout
    sections: Workspace


class Table(NamedTuple):
    """`[outer, inner, width]` with a last stride of 1. An absent table has the width -1."""

    pointer: Any
    outer_stride: Any
    inner_stride: Any
    width: Any


class Setting(NamedTuple):
    """One value for each row, or `scalar` if `outer_stride` is negative. One compiled kernel serves both."""

    pointer: Any
    outer_stride: Any
    inner_stride: Any
    scalar: Any


class Settings(NamedTuple):
    temperature: Setting
    top_k: Setting
    top_p: Setting
    min_p: Setting


class PenaltySettings(NamedTuple):
    repetition: Setting
    presence: Setting
    frequency: Setting


class RngArguments(NamedTuple):
    """Row r has the seed `seed + r * row_step`, and column 0 has the token id `first_id`."""

    seed: Setting
    position: Setting
    row_step: Any
    first_id: Any
    is_sequence: Any  # if not 0, the inner rows share the outer row's seed and have consecutive positions


class SparseBias(NamedTuple):
    ids: Table
    biases: Table


class DenseAdjustments(NamedTuple):
    bias: Table
    has_id_lists: Any  # whether `build_overrides_kernel` has run


class Requests(NamedTuple):
    """The rest of a `SamplerState`. A decoding loop has none, and passes a `slot_count` of 0."""

    slot_count: Any
    integers_ptr: Any
    allowed_masks_ptr: Any
    bias_values_ptr: Any
    stop_ids_ptr: Any
    bad_words_ptr: Any
    recent_tokens_ptr: Any


# The kernel that adds each token to the history. ABSENT lets one compiled kernel also serve calls that have none.
ABSENT, SAMPLING_KERNEL, SCORING_KERNEL = map(tl.constexpr, range(3))


class History(NamedTuple):
    """A `TokenHistory`. Row r uses the slot `slots[r]`, or r if there are no `requests`."""

    entries_ptr: Any
    chunk_flags_ptr: Any
    chunk_list_ptr: Any
    chunk_counts_ptr: Any
    penalties: PenaltySettings
    requests: Requests
    slots_ptr: Any
    finished_ptr: Any
    recorder: Any


class Adjustments(NamedTuple):
    """A field that is an empty tuple is compiled out."""

    bitmask: Table
    inline_bias: SparseBias  # a few ids, which each load compares with its own
    dense: DenseAdjustments
    history: History


@triton.constexpr_function
def has_history(adjustments: Adjustments | None) -> bool:
    return adjustments is not None and len(adjustments[-1]) > 0  # Triton 3.6 drops the field names here


@triton.jit
def compute_row_offset(table: Table, outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    """For any tuple that has the two strides."""
    return outer.to(tl.int64) * table.outer_stride + inner.to(tl.int64) * table.inner_stride


@triton.jit
def load_setting_at(setting: Setting, outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    # The interpreter stores integers from 2**31 to 2**32 in too few bytes; a sum has the right width.
    scalar = tl.zeros([], setting.pointer.dtype.element_ty) + setting.scalar
    pointer = setting.pointer + compute_row_offset(setting, outer, inner)
    return load_scalar(pointer, to_mask(setting.outer_stride >= 0, pointer), scalar)
