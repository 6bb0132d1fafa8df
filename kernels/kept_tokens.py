"""The ids of a long row's kept set, for a small top-k."""

import triton
import triton.language as tl

from .common.arguments import Batch, Settings
from .common.chunk_stats import load_thread_maxima
from .common.kept_set import NO_SEARCH, find_kept_set
from .common.keys import unpack_id
from .common.portable import find_max, wait_for_inputs
from .common.rows import locate_row
from .common.settings import load_settings, make_filters
from .common.small_topk import CANDIDATE_COUNT


@triton.jit
def list_kept_tokens_kernel(
    batch: Batch,
    settings: Settings,
    raise_on_invalid: tl.tensor,
    top_k: tl.tensor,
    tokens_ptr: tl.tensor,
    MARGIN: tl.constexpr,
) -> None:
    """A program for each row, after `reduce_chunks_kernel`. It writes `top_k` ids, padded with -1."""
    row = locate_row(batch, None, tl.program_id(0))
    row_settings = load_settings(settings, row, raise_on_invalid, MARGIN)
    tokens_ptr += row.index * top_k
    wait_for_inputs()
    thread_maxima = load_thread_maxima(row)
    filters = make_filters(row, row_settings, find_max(thread_maxima.maxima), raise_on_invalid)
    kept_count = 0
    if filters.is_valid:
        kept = find_kept_set(row, thread_maxima, filters, tl.zeros([], tl.float32), filters.is_valid, NO_SEARCH)
        is_kept = kept.packed_keys >= kept.cutoff_key
        tl.store(tokens_ptr + kept.ranks, unpack_id(kept.packed_keys), mask=is_kept)
        kept_count = tl.sum(is_kept.to(tl.int32), 0)
    indices = tl.arange(0, CANDIDATE_COUNT)
    tl.store(tokens_ptr + indices, -1, mask=(indices >= kept_count) & (indices < top_k))
