"""Every derivative. Importing this package registers the gradient rule of each primitive that has float results."""

from . import filters, logprobs, sample_with_logprobs, softmax, topk

__all__ = ["filters", "logprobs", "sample_with_logprobs", "softmax", "topk"]
