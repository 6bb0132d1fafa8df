"""Differentiable logprobs and entropy, for a trainer."""

from typing import Any

import torch
from torch import Tensor, int64

from .._arguments.request import make_request
from .._arguments.settings import FloatSetting, OnInvalid
from .._arguments.tensors import ID_DTYPES, check_values, make_id_dtype_error
from .._autograd import logprobs as gradient_rules
from .._ops import primitives
from .._ops.internals import is_plain
from .._request import MAX_VOCAB_SIZE, Request


def logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: FloatSetting = 1.0,
    kept: Tensor | None = None,
    inplace_backward: bool = False,
    on_invalid: OnInvalid = "raise",
) -> Tensor:
    """Compute ``log_softmax(logits / temperature)`` at ``tokens``, with a gradient, in one read of the logits.

    Args:
        logits: float32, bfloat16, float16 or float64, ``[..., V]``.
        tokens: Integer ids, ``[...]`` or ``[..., n]``. A token of -1 or -100 gives 0. A row with only such tokens is
            padding: it is valid whatever its logits hold, and its gradient is 0.
        temperature: A number or one for each row. At 0 the distribution is one-hot. Default: 1.0.
        kept: Ids ``[..., m]`` padded with -1, as :func:`kept_tokens` returns. Each row is renormalized over its
            list, which must hold its tokens. Default: None.
        inplace_backward: Lets the backward pass write the gradient over ``logits``, which saves their size in memory.
            It uses new memory if autograd still needs them, and under ``torch.compile``. Default: False.
        on_invalid: ``"mark"`` gives an invalid row NaN results and a gradient of 0. Default: ``"raise"``.

    Returns:
        The logprobs, shaped like ``tokens``. They are float32, or float64 for float64 logits.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an argument has the wrong shape, device or value, if ``temperature`` requires a gradient, or if
            a row is invalid under ``on_invalid="raise"``. On CUDA, an invalid row triggers a device-side assertion.

    Example:
        >>> logits = torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]).log()
        >>> fs.logprobs(logits, torch.tensor([1, 2])).exp()
        tensor([0.3000, 0.8000])
    """
    request = make_request(logits, temperature, on_invalid=on_invalid)
    return _compute_scores(request, check_values("tokens", tokens, logits, int64), kept, False, inplace_backward)[0]


def entropy(
    logits: Tensor, *, temperature: FloatSetting = 1.0, kept: Tensor | None = None, on_invalid: OnInvalid = "raise"
) -> Tensor:
    """Compute the entropy of ``softmax(logits / temperature)`` in nats, with a gradient, in one read of the logits.

    Args:
        logits: float32, bfloat16, float16 or float64, ``[..., V]``.
        temperature, kept, on_invalid: As in :func:`logprobs`. Defaults: 1.0, None and ``"raise"``.

    Returns:
        The entropy of each row, ``[...]``. It is float32, or float64 for float64 logits.

    Raises:
        TypeError: As in :func:`logprobs`.
        ValueError: As in :func:`logprobs`.

    Example:
        >>> fs.entropy(torch.tensor([0.0, 0.0, -torch.inf]))
        tensor(0.6931)
    """
    return _compute_scores(make_request(logits, temperature, on_invalid=on_invalid), None, kept, True, False)[1]


def logprobs_and_entropy(
    logits: Tensor,
    tokens: Tensor,
    *,
    temperature: FloatSetting = 1.0,
    kept: Tensor | None = None,
    inplace_backward: bool = False,
    on_invalid: OnInvalid = "raise",
) -> tuple[Tensor, Tensor]:
    """Compute :func:`logprobs` and :func:`entropy` in one read of the logits, with one backward pass for both.

    Args:
        logits: float32, bfloat16, float16 or float64, ``[..., V]``.
        tokens: Integer ids, ``[...]`` or ``[..., n]``. A row whose tokens are all -1 or -100 has entropy 0.
        temperature, kept, inplace_backward, on_invalid: As in :func:`logprobs`, with the same defaults.

    Returns:
        The logprobs, shaped like ``tokens``, and the entropy ``[...]``.

    Raises:
        TypeError: As in :func:`logprobs`.
        ValueError: As in :func:`logprobs`.

    Example:
        >>> fs.logprobs_and_entropy(torch.zeros(2, 4), torch.tensor([3, -100]))
        (tensor([-1.3863,  0.0000]), tensor([1.3863, 0.0000]))
    """
    request = make_request(logits, temperature, on_invalid=on_invalid)
    return _compute_scores(request, check_values("tokens", tokens, logits, int64), kept, True, inplace_backward)[:2]


def check_token_shape(tokens: Tensor, logits: Tensor) -> None:
    """Tokens never broadcast: a forgotten squeeze would then silently score every row's tokens in every row."""
    leading = logits.shape[:-1]
    if tokens.shape[:-1] != leading if tokens.ndim == logits.ndim else tokens.shape != leading:
        raise ValueError(
            f"tokens must have the logits' leading shape {list(leading)}, with or without one more dimension, "
            f"got {list(tokens.shape)}"
        )


def _compute_scores(request: Request, tokens: Tensor | None, kept: Any, with_entropy: bool, inplace: bool) -> Any:
    logits = request.logits
    if tokens is not None:
        shape = logits.shape
        if tokens.shape != ((shape[0],) if logits.ndim == 2 else shape[:-1]):  # slicing a `torch.Size` is slow
            check_token_shape(tokens, logits)
    if kept is not None:
        kept = _check_kept(kept, logits)
    if inplace is not False:
        if inplace is not True:
            raise TypeError(f"inplace_backward must be True or False, got {inplace!r}")
        # Only an eager backward pass can see what else has saved the logits.
        if is_plain(logits) and logits.requires_grad and torch.is_grad_enabled():
            return gradient_rules.compute_logprobs(request, tokens, with_entropy, False, kept, inplace_backward=True)
    return primitives.compute_logprobs(request, tokens, with_entropy, False, kept)


def _check_kept(kept: Any, logits: Tensor) -> Tensor:
    ids = check_values("kept", kept, logits, int64)
    if kept.dtype not in ID_DTYPES:
        raise make_id_dtype_error("kept", kept.dtype)
    if ids.ndim != logits.ndim or ids.shape[:-1] != logits.shape[:-1] or not 1 <= ids.shape[-1] <= MAX_VOCAB_SIZE:
        raise ValueError(
            f"kept must have the logits' leading shape {list(logits.shape[:-1])} and then one more dimension, "
            f"of 1 to 2**26 ids, got {list(ids.shape)}"
        )
    return ids
