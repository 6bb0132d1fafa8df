"""The Triton backend: the launches behind each function that `_primitives.py` describes."""

from .filters import apply_filters, find_threshold
from .kept_tokens import list_kept_tokens
from .logprobs import compute_logits_gradient, compute_logprobs, compute_softmax
from .multinomial import sample_from_weights
from .sample import sample_and_score, sample_tokens, verify_tokens
from .topk import extend_beams, select_topk

__all__ = [
    "apply_filters",
    "compute_logits_gradient",
    "compute_logprobs",
    "compute_softmax",
    "extend_beams",
    "find_threshold",
    "list_kept_tokens",
    "sample_and_score",
    "sample_from_weights",
    "sample_tokens",
    "select_topk",
    "verify_tokens",
]
