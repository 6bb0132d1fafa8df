"""Verifies speculative drafts."""

from functools import partial

from torch import Tensor, int64

from .._request import Request, RngState
from ..kernels import verify_draft as kernels
from .filters import FIND_CUTOFF, encode_distribution
from .reduction import REDUCE_SUMS
from .runtime.context import LaunchContext
from .runtime.launch import Launches
from .runtime.layout import NO_WORKSPACE, SEARCH
from .runtime.plan import KernelSpec, get_plan
from .runtime.shapes import map_sequences
from .sample import encode_sampling, sample_tokens

_MATCH_DRAFT = KernelSpec(kernels.match_draft_kernel, (), partial(map_sequences, warp_count=1))
_REJECT_DRAFT = KernelSpec(kernels.reject_draft_kernel, (), partial(map_sequences, warp_count=8), 128)


def verify_tokens(
    request: Request, rng_state: RngState, draft_tokens: Tensor, draft_logits: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Slots past a draft's end may hold anything, so only the last kernel decides which sequences are invalid."""
    logits, raise_on_invalid = request.logits, +request.raise_on_invalid
    batch_size, slot_count, vocab_size = logits.shape
    draft = draft_tokens, *draft_tokens.stride(), slot_count - 1
    accepted = logits.new_empty(batch_size, dtype=int64)
    if draft_logits is None:
        tokens = sample_tokens(request._replace(raise_on_invalid=False), rng_state, is_sequence=1)
        plan = get_plan(logits.shape, logits.stride(), logits.dtype, logits.device, False, NO_WORKSPACE, ())
        plan.launch({_MATCH_DRAFT: (draft, vocab_size, raise_on_invalid, tokens, accepted)})
        return tokens, accepted

    if draft_logits.dtype is not logits.dtype:  # one launch reads both
        logits, draft_logits = logits.float(), draft_logits.float()
    context = LaunchContext(logits, SEARCH, request.adjustments, draft_logits=draft_logits)
    plan, batch, adjustments = context.plan, context.batch, context.adjustments
    settings, rng_arguments = encode_sampling(context, request, rng_state, is_sequence=1)
    tokens = logits.new_empty(batch_size, slot_count, dtype=int64)
    launches: Launches = {
        REDUCE_SUMS: (batch, adjustments, *settings[:2], None),
        FIND_CUTOFF: encode_distribution(context, settings, draft),
        _REJECT_DRAFT: (batch, adjustments, rng_arguments, draft, raise_on_invalid, tokens, accepted),
    }
    plan.launch(launches)
    return tokens, accepted
