"""Every private API of transformers that fastsample uses. test_hf_private.py fails when one changes."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationMixin


def get_sampling_loop(model: Any) -> Callable[..., Any]:
    """The loop of greedy search and sampling. It takes any callable as its `logits_processor`."""
    return model._sample


def get_beam_loop(model: Any) -> Callable[..., Any]:
    return model._beam_search


def has_default_loop(model: Any) -> bool:
    return getattr(getattr(model, "_sample", None), "__func__", None) is GenerationMixin._sample


def is_prepared_config(generation_config: Any) -> bool:
    """Whether this is the copy that `model.generate` makes for its loop, after it has built the processors."""
    return hasattr(generation_config, "_eos_token_tensor")


class SampledTokens:
    """Replaces the scores of a greedy step, so that its `torch.argmax` returns `tokens` without any work."""

    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].tokens if function is torch.argmax else NotImplemented


class WhisperRows(NamedTuple):
    rows: list[int]  # for each row of the current pass, its index among all rows
    row_count: int  # clips times `num_return_sequences`
    clip_count: int


def find_whisper_rows(model: Any) -> WhisperRows | None:
    """Which clips Whisper is decoding, or None for another model. Only the calling frame's variables say."""
    frame = inspect.currentframe() if hasattr(model, "generate_with_fallback") else None
    while frame is not None:
        if frame.f_code.co_name == "generate_with_fallback" and "fallback_index_map" in frame.f_locals:
            variables = frame.f_locals
            rows = [variables["batch_idx_map"][index] for index in variables["fallback_index_map"]]
            return WhisperRows(rows, len(variables["seek"]), variables["batch_size"])
        frame = frame.f_back
    return None
