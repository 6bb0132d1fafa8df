"""The ids of the kept set."""

from functools import partial

from torch import Tensor, int64

from .._composite import compose_kept_tokens
from .._request import FILTER_MARGIN, Request
from ..kernels import kept_tokens as kernels
from .filters import apply_filters
from .reduction import MAX_SHORT_ROW, MAX_SMALL_K, REDUCE_MAXIMA
from .runtime.context import DEFAULT_SETTINGS, LaunchContext
from .runtime.layout import SMALL_K
from .runtime.plan import KernelSpec
from .topk import select_topk

_LIST_KEPT_TOKENS = KernelSpec(kernels.list_kept_tokens_kernel, (FILTER_MARGIN,), max_registers=80)


def list_kept_tokens(request: Request, top_k: int) -> Tensor:
    logits = request.logits
    if logits.shape[-1] <= MAX_SHORT_ROW:
        return compose_kept_tokens(select_topk, apply_filters, request, top_k, filters_first=True)
    if request.adjustments is not None or request.top_k is None or top_k > MAX_SMALL_K:
        return compose_kept_tokens(select_topk, partial(apply_filters, is_specialized=False), request, top_k)
    context = LaunchContext(logits, SMALL_K)
    settings = context.encode_settings(request[1:5], DEFAULT_SETTINGS)
    tokens = logits.new_empty(*logits.shape[:-1], top_k, dtype=int64)
    listing = context.batch, settings, +request.raise_on_invalid, top_k, tokens
    context.plan.launch({REDUCE_MAXIMA: (context.batch, None, *settings[:2], None), _LIST_KEPT_TOKENS: listing})
    return tokens
