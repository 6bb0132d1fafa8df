"""A beam step, which is a top-k over all of a batch entry's beams."""

import math

from torch import Tensor, int64

from .._ops.internals import assert_async
from .._request import Request
from ..kernels import beam_step as kernels
from .logprobs import compute_logprobs
from .reduction import MAX_SMALL_K, REDUCE_SUMS
from .runtime.context import INTEGER, ONE, ZERO, LaunchContext
from .runtime.launch import Launches
from .runtime.layout import SMALL_K
from .runtime.plan import KernelSpec
from .runtime.shapes import map_continuations
from .topk import select_topk

_MAX_MERGED_COUNT = 2048  # continuations of one batch entry, which are ranked pairwise

_EXTEND_BEAMS = KernelSpec(kernels.extend_beams_kernel, max_registers=64)
_MERGE_BEAMS = KernelSpec(kernels.merge_beams_kernel, (), map_continuations)


def extend_beams(request: Request, scores: Tensor, n: int) -> tuple[Tensor, Tensor, Tensor]:
    logits, raise_on_invalid = request.logits, +request.raise_on_invalid
    batch_size, beam_width, vocab_size = logits.shape
    per_beam = n if n < vocab_size else vocab_size
    if per_beam > MAX_SMALL_K or beam_width * per_beam > _MAX_MERGED_COUNT:
        return _extend_wide_beams(request, scores, n, per_beam)
    context = LaunchContext(logits, SMALL_K, item_count=per_beam)
    candidates = logits.new_empty(2 * batch_size * beam_width * per_beam, dtype=int64)
    (setting,) = context.encode_settings((scores,), (ZERO,))
    results = scores.new_empty(batch_size, n), candidates.new_empty(batch_size, n), candidates.new_empty(batch_size, n)
    launches: Launches = {
        REDUCE_SUMS: (context.batch, None, ONE, INTEGER, None),
        _EXTEND_BEAMS: (context.batch, setting, raise_on_invalid, per_beam, candidates),
        _MERGE_BEAMS: (candidates, beam_width, per_beam, n, raise_on_invalid, *results),
    }
    context.plan.launch(launches)
    return results


def _extend_wide_beams(request: Request, scores: Tensor, n: int, per_beam: int) -> tuple[Tensor, Tensor, Tensor]:
    tokens = select_topk(request.logits, per_beam, True)[1]
    totals = compute_logprobs(request, tokens, False, False)[0].add_(scores.unsqueeze(2))
    best, indices = select_topk(totals.flatten(1), n, True, is_specialized=False)
    is_valid = best[:, :1] < math.inf  # NaN ranks first
    if request.raise_on_invalid and is_valid.is_cuda:
        assert_async(is_valid.all(), "scores must not hold NaN or +inf")
    beams, tokens = indices // per_beam, tokens.flatten(1).gather(1, indices)
    return best.where(is_valid, math.nan), beams.where(is_valid, -1), tokens.where(is_valid, -1)
