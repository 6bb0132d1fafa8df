"""Functions of the token history, to pass to the loops as `bias`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._arguments.scalars import check_count
from .._arguments.settings import TokenBans
from .._request import PADDING


def no_repeat_ngram(n: int) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Return a ``bias`` function that bans each token that would repeat an n-gram of its row.

    Padding (-1) is skipped wherever it is. Any other id outside the vocabulary, such as an image placeholder, is part
    of the n-grams, and needs no ban.

    Args:
        n (int): The length of the n-grams, at least 1.

    Returns:
        Callable: Maps tokens ``[..., L]`` to a sparse bias ``(ids, values)``. Pass the function to a loop as ``bias``,
        or its result to :func:`sample`.

    Raises:
        ValueError: If ``n`` is below 1.

    Example:
        >>> bias = fs.no_repeat_ngram(2)(torch.tensor([[1, 2, 1, -1]]))
        >>> fs.filter_logits(torch.zeros(1, 4), bias=bias)
        tensor([[0., 0., -inf, 0.]])
    """
    n = check_count("n", n, 1)

    def compute_bans(tokens: Tensor) -> tuple[Tensor, Tensor]:
        if tokens.shape[-1] < n:
            ids = tokens.new_full((*tokens.shape[:-1], 1), PADDING)
        else:
            # Move the padding to the left, so that every row ends with its last token.
            tokens = tokens.gather(-1, (tokens != PADDING).argsort(dim=-1, stable=True))
            ngrams = tokens.unfold(-1, n, 1)
            is_mismatch = (ngrams[..., :-1] != ngrams[..., -1:, 1:]).any(-1)
            ids = tokens[..., n - 1 :].masked_fill(is_mismatch, PADDING).clamp(min=PADDING)
        return TokenBans(ids, torch.full_like(ids, -math.inf, dtype=torch.float32))

    return compute_bans
