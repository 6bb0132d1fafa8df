"""The ids of the kept set, for a trainer to replay."""

from torch import Tensor

from .._arguments.extra_filters import FilterOrder, make_extra_filters
from .._arguments.request import make_request
from .._arguments.scalars import check_count
from .._arguments.settings import Bias, FloatSetting, OnInvalid, Penalties
from .._filters.chain import mask_logits
from .._filters.distribution import resolve_kept_set
from .._ops import primitives
from .._ops.schemas import detach_arguments
from .._request import MAX_VOCAB_SIZE


def kept_tokens(
    logits: Tensor,
    *,
    temperature: FloatSetting = 1.0,
    top_k: int | None = None,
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
    """List the ids that :func:`sample` can draw under the same settings, for the ``kept`` argument of :func:`logprobs`.

    Args:
        logits: ``[..., V]``, as in :func:`sample`.
        top_k: Required: one positive integer for all rows. It is also the length of each list, and may exceed V.
        temperature, top_p, min_p: As in :func:`sample`: each a number or one for each row. Default: off.
        top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff (optional): As in :func:`sample`. Default: None.
        xtc_probability, xtc_threshold, filter_order: As in :func:`sample`. Defaults: None, 0.1 and ``"sequential"``.
        bitmask, bias, penalties: As in :func:`sample`. Default: None.
        on_invalid: ``"mark"`` fills an invalid row's list with -1. Default: ``"raise"``.

    Returns:
        The ids, int64 ``[..., top_k]``, in descending order of probability and padded with -1.

    Raises:
        TypeError: If ``top_k`` is missing or not an integer, or as in :func:`sample`.
        ValueError: If ``top_k`` is not from 1 to 2**26, or as in :func:`filter_logits`.

    Example:
        >>> fs.kept_tokens(torch.tensor([0.1, 0.5, 0.05, 0.35]).log(), top_k=3, top_p=0.8)
        tensor([ 1,  3, -1])
    """
    if top_k is None:
        raise TypeError(
            "kept_tokens requires top_k, which is the length of each list. Pass the top_k that you sample with; "
            "to list a set that only top_p or min_p limits, pass the vocabulary size"
        )
    count = check_count("top_k", top_k, 1, MAX_VOCAB_SIZE)
    request = make_request(logits, temperature, count, top_p, min_p, bitmask, bias, penalties, on_invalid)
    if not (
        top_n_sigma is typical_p is epsilon_cutoff is eta_cutoff is xtc_probability is None
        and filter_order == "sequential"
    ):
        filters = make_extra_filters(
            logits, top_n_sigma, typical_p, epsilon_cutoff, eta_cutoff, xtc_probability, xtc_threshold, filter_order
        )
        masked = mask_logits(resolve_kept_set(detach_arguments(request)[0], filters, "kept_tokens"))
        request = request._replace(logits=masked, top_p=None, min_p=None, adjustments=None)
    return primitives.list_kept_tokens(request, count)
