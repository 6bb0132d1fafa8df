"""What the decoding loops share: the calls of the model, the settings of each step, and the EOS ids."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._api.bitmask import bitmask
from .._arguments.request import make_request, update_request
from .._arguments.scalars import check_count
from .._arguments.settings import Bias, Penalties, TokenBans
from .._arguments.tensors import check_logits, upload_tensor
from .._ops import primitives
from .._request import NO_RNG_STATE, PADDING, Adjustments, Request, get_working_dtype, repeat_rows
from .merging import merge_adjustments

type Step = Callable[[Tensor], Tensor]
type TokenIds = int | Sequence[int] | Tensor
type Source[Value] = Value | Callable[[Tensor], Value | None]
type LoopBitmask = Source[Tensor] | Sequence[Source[Tensor]]
type LoopBias = Source[Bias] | Sequence[Source[Bias]]


def check_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, got {type(value).__name__}")


def check_prompt(prompt: Tensor) -> None:
    if not isinstance(prompt, Tensor) or prompt.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"prompt must be an int64 or int32 tensor, got {getattr(prompt, 'dtype', type(prompt))}")
    if prompt.ndim != 2:
        raise ValueError(f"prompt must have shape [B, L], got {list(prompt.shape)}")


def clone_tensors[T](value: T) -> T:
    """Copy a tensor, or those in nested named tuples, so that the caller's later writes have no effect."""
    fields: Any = value
    if isinstance(value, Tensor):
        # A broadcast dimension stays one element long in memory.
        distinct = fields[tuple(slice(None if stride else 1) for stride in value.stride())]
        return distinct.clone().expand(value.shape)
    return fields._make(map(clone_tensors, fields)) if isinstance(value, tuple) else value


def make_prompt_penalties(prompt: Tensor, repetition: Any, presence: Any, frequency: Any) -> Penalties | None:
    """The penalties of a loop's plain keywords, or None if they are all off."""
    strengths = repetition, presence, frequency
    if all(type(value) in (int, float) for value in strengths) and strengths == (1, 0, 0):
        return None
    return PromptPenalties(prompt[:, :0], prompt, *strengths)


class PromptPenalties(Penalties):
    """Penalties whose prompt is the model's input, in which an id outside the vocabulary is ignored."""


def _is_list_of_sources(name: str, value: Any) -> bool:
    """A pair of tensors is a sparse bias, unless its first element holds floats, as a dense bias does."""
    if not isinstance(value, list | tuple):
        return False
    if name == "bitmask" or len(value) != 2 or any(map(callable, value)):
        return True
    return isinstance(value[0], tuple | list) or (isinstance(value[0], Tensor) and value[0].is_floating_point())


class EosOptions:
    """The validated `eos_token_id`, `pad_token_id` and `min_new_tokens`."""

    def __init__(self, eos_token_id: Any, pad_token_id: int | None, min_new_tokens: int) -> None:
        ids = eos_token_id.tolist() if hasattr(eos_token_id, "tolist") else eos_token_id
        if not isinstance(ids, list | tuple):
            ids = [] if ids is None else [ids]
        self.ids = list(dict.fromkeys(check_count("eos_token_id", token, 0) for token in ids))
        if pad_token_id is None:
            pad_token_id = self.ids[0] if self.ids else PADDING
        self.pad_token_id = check_count("pad_token_id", pad_token_id, -(2**63), 2**63 - 1)
        self.min_new_tokens = check_count("min_new_tokens", min_new_tokens, 0)


class ModelRunner:
    """Calls the user's `step` on `copies` rows for each prompt, and puts its logits under the loop's settings.

    Constant settings are validated and copied once, at the first step. `temperature` may instead be a function of the
    step index, and `bitmask` and `bias` functions of the tokens, or lists of constants and functions.
    """

    def __init__(self, step: Step, eos: EosOptions, copies: int, settings: dict[str, Any]) -> None:
        check_callable("step", step)
        self._step, self._eos, self._copies = step, eos, copies
        self._constants = constants = dict(settings)
        self._schedule = constants.pop("temperature") if callable(settings.get("temperature")) else None
        self._callbacks = {name: constants.pop(name) for name in ("bitmask", "bias") if callable(settings.get(name))}
        self._sources = [
            (name, source)
            for name in ("bitmask", "bias")
            if _is_list_of_sources(name, settings.get(name))
            for source in constants.pop(name)
        ]
        self._listed_callbacks = [(name, source) for name, source in self._sources if callable(source)]
        self.has_callbacks = self._schedule is not None or bool(self._callbacks or self._listed_callbacks)

    def run_step(self, tokens: Tensor, index: int) -> Request:
        logits = self._step(tokens)
        vocab_size = check_logits(logits, "the result of step")
        if logits.shape[:-1] != tokens.shape[:1] or logits.device != tokens.device:
            raise ValueError(
                f"step must return the last position's logits, [{len(tokens)}, V] on {tokens.device}, "
                f"got {list(logits.shape)} on {logits.device}"
            )
        if index == 0:
            self._initialize_settings(logits)
        elif vocab_size != self.template.shape[1] or get_working_dtype(logits) is not self.template.dtype:
            raise ValueError(
                f"step must keep to its first logits' size {self.template.shape[1]} and precision, "
                f"got {vocab_size} in {logits.dtype} at step {index}"
            )

        request = self._request._replace(logits=logits)
        if self._schedule is not None:
            scheduled = repeat_rows(make_request(self.template, temperature=self._schedule(index)), self._copies)
            request = request._replace(temperature=scheduled.temperature)
        values = {name: callback(tokens) for name, callback in self._callbacks.items()}
        if values:
            request = update_request(request, **values)
        # Whether the ids of a sparse bias may be invalid and have not been seen before.
        self.has_new_bias_ids = type(values["bias"]) is not TokenBans if "bias" in values else index == 0
        if self._sources:
            additions = [make_request(logits, **{name: function(tokens)}) for name, function in self._listed_callbacks]
            request = merge_adjustments(request, [part.adjustments for part in self._listed_constants + additions])
            self.has_new_bias_ids = True
        return self._ban_eos(request) if self._eos.ids and index < self._eos.min_new_tokens else request

    def is_final(self, tokens: Tensor) -> Tensor:
        """Whether each token is an EOS, or the -1 of an invalid row."""
        return self._is_final[tokens]

    def _initialize_settings(self, logits: Tensor) -> None:
        (row_count, vocab_size), eos_ids = logits.shape, self._eos.ids
        if eos_ids and max(eos_ids) >= vocab_size:
            raise ValueError(f"eos_token_id must be below the {vocab_size} logits of step, got {max(eos_ids)}")
        # Zeros shaped like one row of logits for each prompt. The real logits may be a view of a whole prefill's.
        self._zeros = logits.new_zeros(vocab_size, dtype=get_working_dtype(logits))
        self.template = self._zeros.expand(row_count // self._copies, -1)
        penalties = self._constants.get("penalties")
        if type(penalties) is PromptPenalties:
            prompt: Any = penalties.prompt
            known_ids = prompt.where((prompt >= 0) & (prompt < vocab_size), PADDING)
            self._constants["penalties"] = penalties._replace(prompt=known_ids)
        self._request = self._make_constant_request(self._constants)
        self._listed_constants = [
            self._make_constant_request({name: source}) for name, source in self._sources if not callable(source)
        ]

        is_final = torch.zeros(vocab_size + 1, dtype=torch.bool, device="cpu")
        is_final[[*eos_ids, PADDING]] = True
        self._is_final = upload_tensor(is_final, logits.device)
        if eos_ids and self._eos.min_new_tokens:
            self._non_eos_mask = bitmask(vocab_size, banned=self._is_final[:-1]).expand(row_count, -1)

    def _make_constant_request(self, settings: dict[str, Any]) -> Request:
        return repeat_rows(clone_tensors(make_request(self.template, **settings)), self._copies)

    def _ban_eos(self, request: Request) -> Request:
        """A row whose bitmask and bias allow nothing but EOS, as a finished grammar's do, keeps EOS."""
        adjustments = request.adjustments or Adjustments()
        user_mask, mask = adjustments.bitmask, self._non_eos_mask
        if user_mask is not None:
            word_count = min(mask.shape[1], user_mask.shape[1])
            user_mask = user_mask[:, :word_count]
            mask = mask[:, :word_count] & user_mask

        bias = adjustments.bias_ids if adjustments.dense_bias is None else adjustments.dense_bias
        max_ban_count = len(self._eos.ids) + (0 if bias is None else bias.shape[1])
        if user_mask is not None or max_ban_count >= len(self._zeros):
            bans = Adjustments(mask, adjustments.dense_bias, adjustments.bias_ids, adjustments.bias_values)
            probe = Request(self._zeros.expand(len(mask), -1), 0.0, adjustments=bans, raise_on_invalid=False)
            has_alternative = primitives.sample_tokens(probe, NO_RNG_STATE).unsqueeze(1) != PADDING
            mask = mask.where(has_alternative, -1 if user_mask is None else user_mask)
        return request._replace(adjustments=adjustments._replace(bitmask=mask))
