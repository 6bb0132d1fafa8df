"""Sampling and logprobs for a vocabulary that is sharded over the ranks of a process group."""

from ._logprobs import logprobs_and_entropy
from ._sample import sample

__all__ = ["logprobs_and_entropy", "sample"]
