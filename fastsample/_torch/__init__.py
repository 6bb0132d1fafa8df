"""The torch backend, for any device. `fastsample/_ops/primitives.py` specifies its functions."""

from .beam_step import extend_beams
from .filters import apply_filters, find_threshold
from .kept_tokens import list_kept_tokens
from .logprobs import compute_logits_gradient, compute_logprobs
from .multinomial import sample_from_weights
from .sample import sample_tokens
from .sample_with_logprobs import sample_and_score
from .sampler import apply_history, bind_sampler, sample_with_history
from .softmax import compute_softmax
from .topk import select_topk
from .verify_draft import verify_tokens

__all__ = [
    "apply_filters",
    "apply_history",
    "bind_sampler",
    "compute_logits_gradient",
    "compute_logprobs",
    "compute_softmax",
    "extend_beams",
    "find_threshold",
    "list_kept_tokens",
    "sample_and_score",
    "sample_from_weights",
    "sample_tokens",
    "sample_with_history",
    "select_topk",
    "verify_tokens",
]
