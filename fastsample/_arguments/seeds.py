"""Validates `seed`, `position`, `stream_index` and `generator` into an `RngState`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, int64, strided
from torch.compiler import is_dynamo_compiling

from .._ops.internals import is_plain
from .._ops.random import draw_random_bits
from .._request import NO_RNG_STATE, ROW_STEP, RngState, to_signed_int64
from .settings import IntSetting, check_broadcastable, check_setting, flatten_per_row


def make_rng_state(
    logits: Tensor,
    seed: IntSetting | None,
    position: IntSetting | None,
    generator: torch.Generator | None,
    temperature: float | Tensor = 1.0,
    stream_index: IntSetting | None = None,
    leading: Sequence[int] | None = None,
) -> RngState:
    """Select a stream for each index of the shape `leading`, which defaults to that of the rows."""
    if seed is None:
        if position is not None or stream_index is not None:
            name = "position" if stream_index is None else "stream_index"
            raise ValueError(f"{name} needs a seed: without one, random numbers come from the generator")
        if generator is not None:
            check_generator(generator, logits)
        if type(temperature) is float and temperature == 0:
            return NO_RNG_STATE
        if logits.is_cpu and is_plain(logits):
            return tuple.__new__(RngState, (0, 0, ROW_STEP, 0, generator or torch.default_generator))
        # A seed that torch draws on the device advances the generator atomically, is drawn again at each replay of a
        # CUDA graph, and prevents a compiler from merging two identical calls.
        return tuple.__new__(RngState, (draw_random_bits((), logits, generator), 0, ROW_STEP, 0, None))
    if generator is not None:
        raise ValueError("pass seed or generator, not both")
    if leading is None:
        shape = logits.shape
        leading = (shape[0],) if logits.ndim == 2 else shape[:-1]  # slicing a `torch.Size` is slow
    if (  # the tensors that an inference engine passes need no conversion
        stream_index is None
        and type(seed) is Tensor
        and type(position) is Tensor
        and seed.dtype is position.dtype is int64
        and seed.layout is position.layout is strided
        and seed.ndim == position.ndim == 1
        and seed.shape == position.shape == leading
        and seed.device == position.device == logits.device
    ):
        return tuple.__new__(RngState, (seed, position, 0, 0, None))
    return _make_seeded_state(logits, leading, seed, position, stream_index)


def make_repeated_rng_state(
    prompts: Tensor, copies: int, seed: IntSetting, position: IntSetting | None, stream_index: IntSetting | None
) -> RngState:
    """The seeded state for `copies` consecutive rows for each row of `prompts [B, V]`.

    Copy c gets stream `j * copies + c` of its prompt's seed. j is `stream_index` if given. Otherwise it is the prompt's
    index under a shared seed, and 0 under per-prompt seeds.
    """
    state = _make_seeded_state(prompts, prompts.shape[:1], seed, position, stream_index, copies)
    if copies == 1:
        return state
    if not state.row_step:
        seeds = state.seed.reshape(-1, 1) if isinstance(state.seed, Tensor) else state.seed
        offsets = torch.arange(copies, device=prompts.device) * ROW_STEP
        state = state._replace(seed=(offsets + seeds).expand(len(prompts), -1).flatten())
    if isinstance(state.position, Tensor) and state.position.ndim:
        state = state._replace(position=state.position.repeat_interleave(copies))
    return state


def check_generator(generator: torch.Generator, logits: Tensor) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}. Pass an integer as seed")
    if generator.device.type != logits.device.type:
        raise ValueError(f"generator must be a {logits.device.type} generator, like the logits, got {generator.device}")


def _make_seeded_state(
    logits: Tensor, leading: Sequence[int], seed: Any, position: Any, stream_index: Any, stream_stride: int = 1
) -> RngState:
    if position is None:
        raise ValueError("seed needs a position, the decoding step: without it every step would use the same noise")
    seed = check_setting("seed", seed, logits, leading, check_broadcastable)
    position = check_setting("position", position, logits, leading, check_broadcastable)
    if (
        type(position) is int
        and logits.is_cuda
        and not is_dynamo_compiling()
        and torch.cuda.is_current_stream_capturing()
    ):
        raise ValueError(
            f"position must be a tensor while a CUDA graph is captured, or each replay repeats its draw; got {position}"
        )
    if stream_index is not None:
        stream_index = check_setting("stream_index", stream_index, logits, leading, check_broadcastable)
        seed, row_step = _advance_seed(seed, stream_index, to_signed_int64(stream_stride * ROW_STEP)), 0
        if type(stream_index) is not int:
            position = torch.where(stream_index < 0, -1, position)  # the backend reports the row as invalid
    elif type(seed) is int or not seed.ndim:
        row_step = ROW_STEP
    else:
        seed, row_step = _split_broadcast_streams(seed, position, leading)
    if type(seed) is not int:
        seed = flatten_per_row("seed", seed, leading)
    if type(position) is not int:
        position = flatten_per_row("position", position, leading)
    return tuple.__new__(RngState, (seed, position, row_step, 0, None))


def _advance_seed(seed: Any, stream_index: Any, step: int) -> int | Tensor:
    """`seed + stream_index * step`, modulo 2**64."""
    if type(stream_index) is not int:
        return stream_index * step + seed
    offset = to_signed_int64(stream_index * step)
    return to_signed_int64(seed + offset) if type(seed) is int else seed + offset if offset else seed


def _split_broadcast_streams(seeds: Tensor, position: int | Tensor, leading: Sequence[int]) -> tuple[Tensor, int]:
    """The seeds and the row step that give separate streams to rows whose seed and position are both broadcast."""
    position_shape = position.shape if isinstance(position, Tensor) and position.ndim else [1] * len(leading)
    shared_shape = [
        size if seed_size == 1 and position_size == 1 else 1
        for seed_size, position_size, size in zip(seeds.shape, position_shape, leading, strict=True)
    ]
    if shared_shape == list(leading) and seeds.numel():
        return seeds.reshape(()), ROW_STEP
    if (stream_count := math.prod(shared_shape)) > 1:
        seeds = torch.add(seeds, torch.arange(stream_count, device=seeds.device).view(shared_shape), alpha=ROW_STEP)
    return seeds, 0
