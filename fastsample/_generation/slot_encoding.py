"""Encodes a request on the host, in the layout of `_sampler_state.py`, and writes it to a slot."""

import array
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._api.bitmask import bitmask
from .._arguments.request import make_request
from .._arguments.tensors import upload_tensor
from .._request import PADDING
from .._sampler_state import (
    BIAS_INDEX_SHIFT,
    COUNT_SHIFT,
    IN_PROMPT,
    IS_BANNED,
    IS_STOP_TOKEN,
    MAX_BAD_WORD_LENGTH,
    MAX_COUNT,
    FloatColumns,
    IntegerColumns,
    SamplerState,
    TokenHistory,
    flag_vectors,
)
from .sampling_params import SamplingParams

_MIN_MASK_LENGTH = 8  # a shorter list of 0s and 1s may well hold ids


def to_id_tensor(name: str, ids: Any) -> Tensor:
    """A sequence, array or tensor of integers, as int64 `[n]` on the CPU."""
    if not isinstance(ids, Tensor):
        values = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(values, Sequence) or isinstance(values, str | bytes | bytearray):
            raise TypeError(f"{name} must be a sequence or tensor of integers, got {type(ids).__name__}")
        try:
            # Ten times faster than torch.tensor on a long prompt.
            return torch.frombuffer(array.array("q", values), dtype=torch.int64) if values else _to_tensor([])
        except TypeError as error:
            raise TypeError(f"{name} must hold integers: {error}") from None
        except OverflowError:
            raise ValueError(f"{name} must hold integers in the range of int64") from None
    if ids.is_floating_point() or ids.is_complex() or ids.dtype is torch.bool:
        raise TypeError(f"{name} must hold integers, got {ids.dtype}")
    if ids.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {list(ids.shape)}")
    return ids.to("cpu", torch.int64)


def check_request(params: SamplingParams, output: Tensor, vocab_size: int) -> None:
    """Validate what depends on the vocabulary or on the output so far."""
    named_ids = {
        "logit_bias": params.logit_bias or (),
        "allowed_token_ids": params.allowed_token_ids or (),
        "bad_words_ids": itertools.chain.from_iterable(params.bad_words_ids or ()),
        "stop_token_ids": params.stop_token_ids,
        "dry_sequence_breaker_ids": params.dry_sequence_breaker_ids,
        "output_token_ids": [int(bound) for bound in output.aminmax()] if len(output) else (),
    }
    for name, ids in named_ids.items():
        for token in ids:
            if not 0 <= token < vocab_size:
                raise ValueError(f"{name} must hold ids from 0 to {vocab_size - 1}, got {token}")
    for name in ("allowed_token_ids", "stop_token_ids", "dry_sequence_breaker_ids"):
        listed = getattr(params, name) or ()
        if len(listed) >= max(_MIN_MASK_LENGTH, vocab_size // 2) and max(listed) <= 1:
            raise ValueError(f"{name} must list token ids, got a mask of {len(listed)} 0s and 1s: pass its nonzero()")
    if params.max_tokens is not None and len(output) >= params.max_tokens:
        raise ValueError(f"output_token_ids must be shorter than max_tokens={params.max_tokens}, got {len(output)} ids")
    if len(output) >= MAX_COUNT and _has_penalties(params) and output.bincount().max() >= MAX_COUNT:
        raise ValueError(f"with penalties, output_token_ids must hold each id fewer than {MAX_COUNT} times")


def write_slot(
    state: SamplerState, slot: int, vocab_size: int, params: SamplingParams, prompt: Tensor, output: Tensor, seed: int
) -> None:
    """Overwrite the slot with a request that `check_request` accepted, in stream order."""
    is_in_vocabulary = (prompt >= 0) & (prompt < vocab_size)
    biases = {token: bias for token, bias in (params.logit_bias or {}).items() if bias != -math.inf}
    stop_ids = sorted(set(params.stop_token_ids))
    banned_ids = {token for token in params.logit_bias or () if token not in biases}
    banned_ids.update(word[0] for word in params.bad_words_ids or () if len(word) == 1)
    words = sorted({tuple(word) for word in params.bad_words_ids or () if word[-1] not in banned_ids})

    if words:
        # An id outside the vocabulary is part of no word, so it interrupts a match as padding does.
        context = torch.cat([prompt.where(is_in_vocabulary, PADDING), output])
        recent = _pad_word(context[-MAX_BAD_WORD_LENGTH:].tolist())
        banned_ids.update(word[-1] for word in words if recent[1 - len(word) :] == word[:-1])
        write_prefix(state.recent_tokens[slot], recent)
        write_prefix(state.bad_words[slot], [_pad_word(word) for word in words])
    if biases:
        write_prefix(state.bias_values[slot], [0.0, *biases.values()])
    if stop_ids:
        write_prefix(state.stop_ids[slot], stop_ids)
    if params.allowed_token_ids is not None:
        mask_size, allowed_ids = 32 * state.allowed_masks.shape[1], _to_tensor(list(set(params.allowed_token_ids)))
        write_prefix(state.allowed_masks[slot], bitmask(mask_size, allowed=allowed_ids))

    # Each pair is some ids and what they add to their entries. Adding 0 only flags the vector.
    terms: list[tuple[Tensor, Any]] = [
        (_to_tensor(list(biases)), _to_tensor(range(1, len(biases) + 1)) << BIAS_INDEX_SHIFT),
        (_to_tensor(stop_ids), IS_STOP_TOKEN),
        (_to_tensor(list(banned_ids)), IS_BANNED),
        (_to_tensor([word[-1] for word in words]), 0),
    ]
    if _has_penalties(params):
        terms += [(prompt[is_in_vocabulary].unique(sorted=False), IN_PROMPT), (output, 1 << COUNT_SHIFT)]
    _write_history(state.history, slot, terms)

    # `sample` rounds extreme temperatures, and turns off a top_k that keeps the whole row, in the same way.
    logits = torch.empty((), dtype=torch.float32, device="cpu").expand(vocab_size)
    request: Any = make_request(logits, temperature=params.temperature, top_k=params.top_k)
    floats = FloatColumns(
        temperature=request.temperature,
        top_p=1.0 if params.top_p is None else params.top_p,
        min_p=params.min_p or 0.0,
        repetition=params.repetition_penalty,
        presence=params.presence_penalty,
        frequency=params.frequency_penalty,
    )
    integers = IntegerColumns(
        is_active=1,
        top_k=request.top_k or 0,
        seed=seed,
        position=len(output),
        min_tokens=params.min_tokens,
        max_tokens=params.max_tokens or 2**63 - 1,
        has_penalties=int(_has_penalties(params)),
        has_allowed_mask=int(params.allowed_token_ids is not None),
        stop_count=len(stop_ids),
        bad_word_count=len(words),
        has_bias=int(bool(biases)),
    )
    write_prefix(state.floats[slot], floats)
    write_prefix(state.integers[slot], integers)


def _write_history(history: TokenHistory, slot: int, terms: Sequence[tuple[Tensor, Any]]) -> None:
    ids = torch.cat([ids for ids, _ in terms])
    values = torch.cat([torch.zeros_like(ids) + value for ids, value in terms])
    entries = history.entries[slot].zero_()
    if len(ids):
        device_ids, device_values = upload_tensor(torch.stack([ids, values]), entries.device, torch.int32)
        entries.index_add_(0, device_ids, device_values)
    chunk_flags = flag_vectors(ids, torch.ones_like(ids, dtype=torch.int32), history.chunk_flags.shape[1])
    chunk_list = chunk_flags.nonzero()[:, 0]
    write_prefix(history.chunk_flags[slot], chunk_flags)
    write_prefix(history.chunk_list[slot], chunk_list)
    history.chunk_counts[slot].fill_(len(chunk_list))


def write_prefix(destination: Tensor, values: Any) -> None:
    """The allocator keeps fresh pinned memory until the copy has run, so the host need not wait."""
    source = torch.as_tensor(values, dtype=destination.dtype, device="cpu")
    is_cuda = destination.is_cuda
    destination[: len(source)].copy_(source.pin_memory() if is_cuda else source, non_blocking=is_cuda)


def _has_penalties(params: SamplingParams) -> bool:
    return (params.repetition_penalty, params.presence_penalty, params.frequency_penalty) != (1, 0, 0)


def _pad_word(ids: Sequence[int]) -> tuple[int, ...]:
    return (PADDING,) * (MAX_BAD_WORD_LENGTH - len(ids)) + tuple(ids)


def _to_tensor(ids: Sequence[int]) -> Tensor:
    return torch.tensor(ids, dtype=torch.int64, device="cpu")
