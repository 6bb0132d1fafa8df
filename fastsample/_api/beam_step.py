"""One step of beam search: log-softmax, the running scores and the top n, fused."""

from typing import NamedTuple

from torch import Tensor

from .._arguments.request import make_request
from .._arguments.scalars import check_count
from .._arguments.settings import OnInvalid
from .._arguments.tensors import check_values
from .._ops import primitives
from .._request import get_working_dtype


class BeamContinuations(NamedTuple):
    """The result of :func:`beam_step`, in descending order of score.

    Attributes:
        scores: The beam's score plus the token's log-probability, ``[B, n]``.
        beams: The index of the beam that each continuation extends, int64 ``[B, n]``.
        tokens: The token that it appends, int64 ``[B, n]``.
    """

    scores: Tensor
    beams: Tensor
    tokens: Tensor


def beam_step(logits: Tensor, scores: Tensor, n: int, *, on_invalid: OnInvalid = "raise") -> BeamContinuations:
    """Select the ``n`` highest values of ``log_softmax(logits) + scores`` over all beams and tokens.

    Args:
        logits (Tensor): The next-token logits of W beams for each batch entry, ``[B, W, V]``.
        scores (Tensor): Each beam's cumulative log-probability, ``[B, W]``, on the logits' device.
        n (int): The number of continuations, from 1 to ``W * V``.
        on_invalid (str): ``"mark"`` returns NaN and -1 for a batch entry that has an invalid beam.
            Default: ``"raise"``.

    Returns:
        A :class:`BeamContinuations` ``(scores, beams, tokens)``, each ``[B, n]``. Ties go to the lower beam index.
        Scores are float32, or float64 for float64 logits.

    Raises:
        TypeError: If an argument has the wrong type or dtype.
        ValueError: If an argument has the wrong shape, device or value, or if a beam is invalid under
            ``on_invalid="raise"``: its logits hold a NaN or only ``-inf``, or its score is NaN or ``+inf``. On CUDA,
            an invalid beam triggers a device-side assertion instead.

    Example:
        >>> logits = torch.tensor([[[0.9, 0.1], [0.4, 0.6]]]).log()
        >>> scores, beams, tokens = fs.beam_step(logits, torch.tensor([[0.5, 0.5]]).log(), 2)
        >>> scores.exp(), beams, tokens
        (tensor([[0.4500, 0.3000]]), tensor([[0, 1]]), tensor([[0, 1]]))
    """
    request = make_request(logits, on_invalid=on_invalid)
    shape = logits.shape
    if logits.ndim != 3 or not shape[1]:
        raise ValueError(f"logits must have shape [B, W, V] with W at least 1, got {list(shape)}")
    if not isinstance(scores, Tensor) or not scores.dtype.is_floating_point:
        raise TypeError(
            f"scores must be a floating-point tensor, got {getattr(scores, 'dtype', type(scores).__name__)}"
        )
    if scores.shape != shape[:2] or scores.device != logits.device:
        raise ValueError(
            f"scores must have shape {list(shape[:2])} on {logits.device}, got {list(scores.shape)} on {scores.device}"
        )
    scores = check_values("scores", scores, logits, get_working_dtype(logits))
    n = check_count("n", n, 1, shape[1] * shape[2])
    return BeamContinuations(*primitives.extend_beams(request, scores, n))
