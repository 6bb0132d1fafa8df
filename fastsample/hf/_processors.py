"""Reads the end of a chain of transformers' logits processors as the settings of one `sample` call."""

import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor

from .._api.bitmask import bitmask
from .._arguments.extra_filters import ExtraFilters, make_extra_filters
from .._arguments.request import make_request
from .._arguments.scalars import check_number
from .._arguments.settings import Penalties
from .._arguments.tensors import upload_tensor
from .._generation.history import PenaltyHistory
from .._request import PADDING, Request

# The order in which `sample` applies the settings. A ban gives the same result anywhere before top-k.
EXTRA_ORDER = "typical_p", "epsilon_cutoff", "eta_cutoff"
_ORDER: tuple[str, ...] = ("bias", "penalties", "temperature", "top_k", "top_p", "min_p", *EXTRA_ORDER)
# The setting of each warper, and the attribute that holds it.
_WARPERS: dict[type, tuple[str, str]] = {
    hf.TemperatureLogitsWarper: ("temperature", "temperature"),
    hf.TopKLogitsWarper: ("top_k", "top_k"),
    hf.TopPLogitsWarper: ("top_p", "top_p"),
    hf.MinPLogitsWarper: ("min_p", "min_p"),
    hf.TypicalLogitsWarper: ("typical_p", "mass"),
    hf.EpsilonLogitsWarper: ("epsilon_cutoff", "epsilon"),
    hf.EtaLogitsWarper: ("eta_cutoff", "epsilon"),
}


class OutputPenalties(NamedTuple):
    """The penalties on the tokens after the prompt, for which transformers has no processor."""

    prompt_length: int
    presence: float | Tensor
    frequency: float | Tensor


class ProcessorChain:
    """Splits `processors` in two: the longest tail that `sample` can apply, and the head that must run before it.

    transformers reads a processor's attributes at every step, so the tail is read again whenever one is replaced.
    """

    def __init__(
        self, processors: Iterable[Any], user_processors: Iterable[Any], output_penalties: OutputPenalties | None
    ) -> None:
        self._output_penalties = output_penalties
        self._head, self._tail = hf.LogitsProcessorList(), list(processors)
        self._user_processor_ids = {id(processor) for processor in user_processors}
        self._request: Any = None
        self.filters: ExtraFilters | None = None  # of the latest request
        self.history = PenaltyHistory()
        self._history_key: tuple[Any, ...] = (None, None, 0)

    def make_request(self, input_ids: Any, logits: Any) -> Request:
        """Run the head, and put its scores under the tail's settings for the token that follows `input_ids`."""
        scores = self._head(input_ids, logits)
        while self._is_stale(input_ids, scores):
            unfused = self._split_tail(input_ids, scores)
            self._head += unfused
            scores = hf.LogitsProcessorList(unfused)(input_ids, scores)
        return self._request._replace(logits=scores)

    def find_unfused_warper(self) -> Any:
        """A warper that runs in the head, and thus before every setting of the request, or None."""
        return next((processor for processor in self._head if type(processor) in _WARPERS), None)

    def list_new_ids(self, input_ids: Tensor) -> Tensor:
        """The tokens since `history` began. A finished row's padding may have no logit."""
        return self._drop_unknown_ids(input_ids[:, self._counted_ids.shape[1] :])

    def _is_stale(self, input_ids: Tensor, scores: Tensor) -> bool:
        if self._request is None or input_ids.shape[1] >= self._next_ban_end:
            return True
        attributes = self._list_attributes()
        is_unchanged = len(attributes) == len(self._attributes) and all(map(operator.is_, attributes, self._attributes))
        return not is_unchanged or (scores.shape, scores.dtype) != self._scores_type

    def _list_attributes(self) -> list[Any]:
        return [value for processor in self._tail for value in vars(processor).values()]

    def _split_tail(self, input_ids: Tensor, scores: Tensor) -> list[Any]:
        """Build the request from the end of the tail. Removes and returns the processors before that."""
        self._vocab_size, self._device = scores.shape[-1], scores.device
        settings: dict[str, Any] = {}
        bans: list[tuple[Tensor, float]] = []  # ids, and the sequence length from which they are allowed
        fusable_names, start = _ORDER, len(self._tail)
        while start:
            name, value = self._read_processor(self._tail[start - 1], input_ids, fusable_names)
            if name == "ban":
                bans += [value] if input_ids.shape[1] < value[1] else []
                fusable_names = fusable_names[: _ORDER.index("top_k")]
            elif name in fusable_names:
                settings[name] = value
                fusable_names = fusable_names[: fusable_names.index(name)]
            else:
                break
            start -= 1
        unfused, self._tail = self._tail[:start], self._tail[start:]

        if self._output_penalties is not None:
            settings["penalties"] = self._add_output_penalties(settings.get("penalties"), input_ids)
        if bans:
            banned_ids = self._drop_unknown_ids(torch.cat([self._to_device(ids).flatten() for ids, _ in bans]))
            settings["bitmask"] = bitmask(self._vocab_size, banned=banned_ids)
        filter_settings = {name: settings.pop(name) for name in EXTRA_ORDER if name in settings}
        self._request, self.filters = make_request(scores, **settings), make_extra_filters(scores, **filter_settings)
        self._attributes, self._scores_type = self._list_attributes(), (scores.shape, scores.dtype)
        self._next_ban_end = min((end for _, end in bans), default=math.inf)
        return unfused

    def _read_processor(
        self, processor: Any, input_ids: Tensor, fusable_names: tuple[str, ...]
    ) -> tuple[str | None, Any]:
        """The setting that means the same as `processor`, if there is one."""
        kind = type(processor)  # a subclass may mean anything
        # The caller can write into a tensor or dict between steps, which `_is_stale` would not detect.
        if id(processor) in self._user_processor_ids and not _has_only_scalars(processor):
            return None, None
        if kind in _WARPERS:
            (name, attribute), keeps_one = _WARPERS[kind], getattr(processor, "min_tokens_to_keep", 1) == 1
            value = getattr(processor, attribute)
            if kind is hf.EtaLogitsWarper and isinstance(value, Tensor) and not value.ndim:
                value = value.item()
            removes = getattr(processor, "filter_value", -math.inf) == -math.inf
            if keeps_one and removes and _is_valid_setting(name, value):
                return name, value
        elif kind is hf.RepetitionPenaltyLogitsProcessor and "penalties" in fusable_names:
            if _is_valid_setting("repetition", processor.penalty) and self._start_history(processor, input_ids):
                return "penalties", Penalties(self._counted_ids[:, :0], self._counted_ids, processor.penalty)
        elif kind is hf.SuppressTokensLogitsProcessor:
            return "ban", (processor.suppress_tokens, math.inf)
        elif kind is hf.MinLengthLogitsProcessor:
            return "ban", (processor.eos_token_id, processor.min_length)
        elif kind is hf.MinNewTokensLengthLogitsProcessor:
            return "ban", (processor.eos_token_id, processor.prompt_length_to_skip + processor.min_new_tokens)
        elif kind in (hf.SequenceBiasLogitsProcessor, hf.NoBadWordsLogitsProcessor):
            biases = processor.sequence_bias
            if all(len(sequence) == 1 and sequence[0] < self._vocab_size for sequence in biases):
                ids = torch.tensor([[int(sequence[0]) for sequence in biases]], dtype=torch.int64, device="cpu")
                if kind is hf.NoBadWordsLogitsProcessor:
                    return "ban", (ids, math.inf)
                return "bias", (ids, torch.tensor([list(biases.values())], dtype=torch.float32, device="cpu"))
        return None, None

    def _add_output_penalties(self, penalties: Penalties | None, input_ids: Tensor) -> Penalties:
        """`penalties` are those of the tail's repetition penalty, if it has one."""
        strengths: Any = self._output_penalties
        if penalties is None:
            self._start_history(None, input_ids)
            penalties = Penalties(input_ids[:, :0])
        generated = self._drop_unknown_ids(input_ids[:, strengths.prompt_length : self._counted_ids.shape[1]])
        return penalties._replace(generated=generated, presence=strengths.presence, frequency=strengths.frequency)

    def _start_history(self, processor: Any, input_ids: Tensor) -> bool:
        """Count `input_ids`, unless `history` already follows the processor. False if it ignores future tokens too."""
        ignore_length = getattr(processor, "prompt_ignore_length", None)
        counted_processor, counted_ignore_length, vocab_size = self._history_key
        if processor is counted_processor and ignore_length is counted_ignore_length and vocab_size == self._vocab_size:
            return True
        start = torch.as_tensor(0 if ignore_length is None else ignore_length).reshape(-1, 1)
        if not ((start >= 0) & (start <= input_ids.shape[1])).all():
            return False
        is_counted = torch.arange(input_ids.shape[1], device=self._device) >= self._to_device(start)
        self._counted_ids = self._drop_unknown_ids(input_ids).where(is_counted, PADDING)
        self._history_key, self.history = (processor, ignore_length, self._vocab_size), PenaltyHistory()
        return True

    def _drop_unknown_ids(self, ids: Tensor) -> Tensor:
        """Replace by -1 the ids that have no logit, such as a multimodal prompt's placeholders."""
        return ids.where(ids.clamp(0, self._vocab_size - 1) == ids, PADDING)

    def _to_device(self, ids: Tensor) -> Tensor:
        return upload_tensor(ids, self._device, torch.int64) if ids.is_cpu else ids.to(self._device, torch.int64)


def _has_only_scalars(processor: Any) -> bool:
    return all(
        value is None or isinstance(value, numbers.Real) for value in getattr(processor, "__dict__", {}).values()
    )


def _is_valid_setting(name: str, value: Any) -> bool:
    """Whether `sample` takes the value, and reads it as transformers does."""
    try:
        return check_number(name, value) > 0 or name in ("top_p", "min_p")
    except (TypeError, ValueError):
        return False
