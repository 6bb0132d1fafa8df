"""The kept set that `sample` draws from: as a threshold, as masked logits and as probabilities."""

from typing import NamedTuple

from torch import Tensor

from .._arguments.extra_filters import FilterOrder, make_extra_filters
from .._arguments.request import make_request
from .._arguments.settings import Bias, FloatSetting, IntSetting, OnInvalid, Penalties
from .._filters.distribution import compute_probs, resolve_kept_set
from .._ops import primitives
from .._request import get_adjusted_dtype, get_working_dtype


class Threshold(NamedTuple):
    """The result of :func:`threshold`.

    Attributes:
        logit: The logit of each row's last kept token, ``[...]``.
        token: That token's id, int64 ``[...]``.
    """

    logit: Tensor
    token: Tensor


def threshold(
    logits: Tensor,
    *,
    temperature: FloatSetting = 1.0,
    top_k: IntSetting | None = None,
    top_p: FloatSetting | None = None,
    min_p: FloatSetting | None = None,
    top_n_sigma: FloatSetting | None = None,
    typical_p: FloatSetting | None = None,
    epsilon_cutoff: FloatSetting | None = None,
    eta_cutoff: FloatSetting | None = None,
    xtc_probability: FloatSetting | None = None,
    xtc_threshold: FloatSetting = 0.1,
    filter_order: FilterOrder = "sequential",
    bitmask: Tensor | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    on_invalid: OnInvalid = "raise",
) -> Threshold:
    """Find the last token that the filters keep in each row.

    The kept set is the tokens with a higher logit, and those with an equal logit and an id up to that token's.

    Args:
        logits (Tensor): ``[..., V]``, as in :func:`sample`.
        temperature, top_k, top_p, min_p (optional): As in :func:`sample`: each a number or one for each row.
            Default: off.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask, bias, penalties (optional): As in :func:`sample`. Default: None.
        on_invalid (str): ``"mark"`` returns NaN and -1 for an invalid row. Default: ``"raise"``.

    Returns:
        A :class:`Threshold` ``(logit, token)``, each ``[...]``. ``logit`` has the dtype of ``logits``, or at least
        float32 if it includes a bitmask, bias or penalties.

    Raises:
        TypeError: As in :func:`sample`.
        ValueError: As in :func:`sample`, if a setting requires a gradient, or if ``typical_p`` or XTC is on.

    Example:
        >>> fs.threshold(torch.tensor([3.0, 2.0, 2.0, 0.0]), top_k=2)
        Threshold(logit=tensor(2.), token=tensor(1))
    """
    request = make_request(logits, temperature, top_k, top_p, min_p, bitmask, bias, penalties, on_invalid)
    if not (
        top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
        and filter_order == "sequential"
    ):
        filters = make_extra_filters(
            logits, top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold, filter_order
        )
        if filters is not None and (filters.typical_p is not None or filters.xtc_probability is not None):
            raise ValueError(
                "threshold cannot apply typical_p or xtc_probability, which may drop the highest logits: use probs"
            )
        request = resolve_kept_set(request, filters, "threshold")
    return Threshold(*primitives.find_threshold(request))


def filter_logits(
    logits: Tensor,
    *,
    temperature: FloatSetting = 1.0,
    top_k: IntSetting | None = None,
    top_p: FloatSetting | None = None,
    min_p: FloatSetting | None = None,
    top_n_sigma: FloatSetting | None = None,
    typical_p: FloatSetting | None = None,
    epsilon_cutoff: FloatSetting | None = None,
    eta_cutoff: FloatSetting | None = None,
    xtc_probability: FloatSetting | None = None,
    xtc_threshold: FloatSetting = 0.1,
    filter_order: FilterOrder = "sequential",
    bitmask: Tensor | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    on_invalid: OnInvalid = "raise",
) -> Tensor:
    """Set the logits that :func:`sample` cannot draw to ``-inf``. The others are not divided by the temperature.

    Args:
        logits (Tensor): ``[..., V]``, as in :func:`sample`.
        temperature, top_k, top_p, min_p (optional): As in :func:`sample`: each a number or one for each row.
            Default: off.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask, bias, penalties (optional): As in :func:`sample`. Default: None.
        on_invalid (str): ``"mark"`` fills an invalid row with NaN. Default: ``"raise"``.

    Returns:
        A new tensor ``[..., V]`` in the dtype of ``logits``. With a bitmask, bias or penalties it holds the adjusted
        logits, in at least float32.

    Raises:
        TypeError: As in :func:`sample`.
        ValueError: As in :func:`sample`, if a setting requires a gradient, or if ``xtc_probability`` is neither
            0 nor 1.

    Example:
        >>> fs.filter_logits(torch.tensor([3.0, 2.0, 2.0, 0.0]), top_k=2)
        tensor([3., 2., -inf, -inf])
    """
    request = make_request(logits, temperature, top_k, top_p, min_p, bitmask, bias, penalties, on_invalid)
    if not (
        top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
        and filter_order == "sequential"
    ):
        filters = make_extra_filters(
            logits, top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold, filter_order
        )
        request = resolve_kept_set(request, filters, "filter_logits")
    return primitives.apply_filters(request, get_adjusted_dtype(request), False)


def probs(
    logits: Tensor,
    *,
    temperature: FloatSetting = 1.0,
    top_k: IntSetting | None = None,
    top_p: FloatSetting | None = None,
    min_p: FloatSetting | None = None,
    top_n_sigma: FloatSetting | None = None,
    typical_p: FloatSetting | None = None,
    epsilon_cutoff: FloatSetting | None = None,
    eta_cutoff: FloatSetting | None = None,
    xtc_probability: FloatSetting | None = None,
    xtc_threshold: FloatSetting = 0.1,
    filter_order: FilterOrder = "sequential",
    bitmask: Tensor | None = None,
    bias: Bias | None = None,
    penalties: Penalties | None = None,
    on_invalid: OnInvalid = "raise",
) -> Tensor:
    """Compute the distribution that :func:`sample` draws from under the same settings.

    Args:
        logits (Tensor): ``[..., V]``, as in :func:`sample`.
        temperature, top_k, top_p, min_p (optional): As in :func:`sample`: each a number or one for each row.
            Default: off.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask, bias, penalties (optional): As in :func:`sample`. Default: None.
        on_invalid (str): ``"mark"`` fills an invalid row with NaN. Default: ``"raise"``.

    Returns:
        The probabilities ``[..., V]``, 0 outside the kept set. They are float32, or float64 for float64 logits.

    Raises:
        TypeError: As in :func:`sample`.
        ValueError: As in :func:`sample`, or if a setting requires a gradient.

    Example:
        >>> fs.probs(torch.tensor([0.6, 0.2, 0.15, 0.05]).log(), top_p=0.8)
        tensor([0.7500, 0.2500, 0.0000, 0.0000])
    """
    request = make_request(logits, temperature, top_k, top_p, min_p, bitmask, bias, penalties, on_invalid)
    if (
        top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
        and filter_order == "sequential"
    ):
        return primitives.apply_filters(request, get_working_dtype(logits), True)
    filters = make_extra_filters(
        logits, top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold, filter_order
    )
    return compute_probs(request, filters)
