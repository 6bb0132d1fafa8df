"""Validates the logits and the settings of a public call into a `Request`."""

from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._request import Adjustments, Request
from .adjustments import make_adjustments
from .settings import (
    MAX_UNCLAMPED_TEMPERATURE,
    MIN_UNCLAMPED_TEMPERATURE,
    Layout,
    Penalties,
    check_setting,
    flatten_per_row,
)
from .tensors import check_logits

ON_INVALID = ("raise", "mark")

# The fields of `Adjustments` that each keyword sets.
_ADJUSTMENT_FIELDS = {
    "bitmask": ("bitmask",),
    "bias": ("dense_bias", "bias_ids", "bias_values"),
    "penalties": Penalties._fields,
}


def make_request(
    logits: Tensor,
    temperature: Any = 1.0,
    top_k: Any = None,
    top_p: Any = None,
    min_p: Any = None,
    bitmask: Any = None,
    bias: Any = None,
    penalties: Any = None,
    on_invalid: Any = "raise",
    layout: Layout = flatten_per_row,
) -> Request:
    """Validate the arguments that determine each row's distribution. They are those of `sample`."""
    vocab_size = check_logits(logits)
    if on_invalid not in ON_INVALID:
        raise make_on_invalid_error(on_invalid)
    # Host time bounds an eager call on a GPU, so numbers that `check_setting` would return unchanged skip it.
    is_eager = not is_dynamo_compiling()
    if not (
        is_eager and type(temperature) is float and MIN_UNCLAMPED_TEMPERATURE < temperature < MAX_UNCLAMPED_TEMPERATURE
    ):
        temperature = check_setting("temperature", temperature, logits, logits.shape[:-1], layout)
    if top_k is not None and not (is_eager and type(top_k) is int and 0 < top_k < vocab_size):
        top_k = check_setting("top_k", top_k, logits, logits.shape[:-1], layout)
    if top_p is not None and not (is_eager and type(top_p) is float and 0 < top_p < 1):
        top_p = check_setting("top_p", top_p, logits, logits.shape[:-1], layout)
    if min_p is not None and not (is_eager and type(min_p) is float and 0 < min_p < 1):
        min_p = check_setting("min_p", min_p, logits, logits.shape[:-1], layout)
    adjustments = None
    if bitmask is not None or bias is not None or penalties is not None:
        adjustments = make_adjustments(logits, bitmask, bias, penalties, layout)
    # This takes a third of the time of the NamedTuple's constructor.
    return tuple.__new__(Request, (logits, temperature, top_k, top_p, min_p, adjustments, on_invalid == "raise"))


def update_request(request: Request, **settings: Any) -> Request:
    """Replace some of the arguments of `make_request`. Only those are validated."""
    new = make_request(request.logits, **settings)
    fields = {name: getattr(new, name) for name in settings if name in Request._fields}
    if "on_invalid" in settings:
        fields["raise_on_invalid"] = new.raise_on_invalid
    if replaced := [field for name in settings for field in _ADJUSTMENT_FIELDS.get(name, ())]:
        source = new.adjustments or Adjustments()
        merged = (request.adjustments or source)._replace(**{field: getattr(source, field) for field in replaced})
        fields["adjustments"] = merged if any(isinstance(value, Tensor) for value in merged) else None
    return request._replace(**fields)


def make_on_invalid_error(value: Any) -> ValueError:
    return ValueError(f'on_invalid must be "raise" or "mark", got {value!r}')
