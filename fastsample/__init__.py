"""Exact next-token sampling in about one read of the logits."""

from . import _autograd as _autograd  # registers the gradient rules
from ._api.beam_step import BeamContinuations, beam_step
from ._api.bitmask import bitmask
from ._api.dry import compute_dry_bias
from ._api.filters import Threshold, filter_logits, probs, threshold
from ._api.kept_tokens import kept_tokens
from ._api.logprobs import entropy, logprobs, logprobs_and_entropy
from ._api.multinomial import multinomial
from ._api.sample import greedy, sample
from ._api.sample_with_logprobs import ScoredTokens, sample_with_logprobs
from ._api.softmax import log_softmax, softmax
from ._api.topk import topk
from ._api.verify_draft import VerifiedDraft, verify_draft
from ._api.warmup import warmup
from ._arguments.settings import Penalties
from ._generation.beam_search import Hypotheses, beam_search
from ._generation.generate import generate, reverse_temperature, stream
from ._generation.processors import no_repeat_ngram
from ._generation.sampler import Sampler, SamplerOutput
from ._generation.sampling_params import SamplingParams

__version__ = "0.2.0"

__all__ = [
    "BeamContinuations",
    "Hypotheses",
    "Penalties",
    "Sampler",
    "SamplerOutput",
    "SamplingParams",
    "ScoredTokens",
    "Threshold",
    "VerifiedDraft",
    "beam_search",
    "beam_step",
    "bitmask",
    "compute_dry_bias",
    "entropy",
    "filter_logits",
    "generate",
    "greedy",
    "kept_tokens",
    "log_softmax",
    "logprobs",
    "logprobs_and_entropy",
    "multinomial",
    "no_repeat_ngram",
    "probs",
    "reverse_temperature",
    "sample",
    "sample_with_logprobs",
    "softmax",
    "stream",
    "threshold",
    "topk",
    "verify_draft",
    "warmup",
]
