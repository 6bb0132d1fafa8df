"""Beam search around a user's model, with the scores and stopping rules of transformers."""

import math
import numbers
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._arguments.scalars import check_count
from .._arguments.settings import FloatSetting
from .._ops.assertions import assert_condition
from .._request import PADDING
from .beam_candidates import assert_valid_bias_ids, select_candidates
from .history import extend_generated
from .loop import (
    EosOptions,
    LoopBias,
    LoopBitmask,
    ModelRunner,
    Step,
    TokenIds,
    check_callable,
    check_prompt,
    make_prompt_penalties,
)
from .stop_check import StopCheck

_VALIDATION_INTERVAL = 8  # steps between checks for invalid logits, which cost host time


class Hypotheses(NamedTuple):
    """The result of :func:`beam_search`, best first. R is ``num_return_sequences``.

    Attributes:
        sequences: int64 ``[B, R, L + new]``, the prompts and their continuations.
        scores: ``[B, R]``, the summed log-probability over ``generated_length ** length_penalty``.
    """

    sequences: Tensor
    scores: Tensor


@torch.no_grad()
def beam_search(
    step: Step,
    prompt: Tensor,
    *,
    beam_width: int,
    max_new_tokens: int,
    eos_token_id: TokenIds | None = None,
    pad_token_id: int | None = None,
    min_new_tokens: int = 0,
    length_penalty: float = 1.0,
    early_stopping: bool | Literal["never"] = False,
    num_return_sequences: int = 1,
    reorder: Callable[[Tensor], object] | None = None,
    bitmask: LoopBitmask | None = None,
    bias: LoopBias | None = None,
    repetition_penalty: FloatSetting = 1.0,
    presence_penalty: FloatSetting = 0.0,
    frequency_penalty: FloatSetting = 0.0,
) -> Hypotheses:
    """Search for the most probable continuations of each prompt.

    Args:
        step (Callable): Maps the tokens ``[B * beam_width, length]`` to the logits ``[B * beam_width, V]``.
        prompt (Tensor): int64 or int32 ``[B, L]``.
        beam_width (int): The number of beams for each prompt.
        max_new_tokens (int): The most tokens to add.
        eos_token_id, pad_token_id, min_new_tokens: As in :func:`generate`.
        length_penalty (float): A score is divided by ``generated_length ** length_penalty``. Default: 1.0.
        early_stopping (bool or str): When a prompt with ``beam_width`` finished sequences stops: at once (True), when
            its best beam at its current length is no better than all of them (False), or when that holds at every
            length (``"never"``). Default: False.
        num_return_sequences (int): R, at most ``beam_width``. Default: 1.
        reorder (Callable, optional): Called between steps with int64 ``rows``: row ``i`` now continues the previous
            row ``rows[i]``. Default: None.
        bitmask, bias (optional): As in :func:`generate`, applied to the log-probabilities. Default: None.
        repetition_penalty, presence_penalty, frequency_penalty: Likewise. Defaults: 1.0, 0.0 and 0.0.

    Returns:
        Hypotheses: ``sequences [B, R, L + new]`` and ``scores [B, R]``, best first. If fewer than R sequences are
        possible, the rest hold the prompt and padding, and score ``-inf``.

    Raises:
        ValueError: If an argument is malformed, a beam's logits hold a NaN or only ``-inf``, or the bias holds a NaN
            or ``+inf``. On CUDA the last two are device-side assertions.

    Example:
        >>> next_logits = torch.tensor([[0.1, 0.5, 0.4], [0.4, 0.3, 0.3], [0.9, 0.05, 0.05]]).log()
        >>> step = lambda tokens: next_logits[tokens[:, -1]]
        >>> fs.beam_search(step, torch.tensor([[0]]), beam_width=2, max_new_tokens=2).sequences
        tensor([[[0, 2, 0]]])
    """
    check_prompt(prompt)
    width = check_count("beam_width", beam_width, 1)
    max_length = check_count("max_new_tokens", max_new_tokens, 1)
    return_count = check_count("num_return_sequences", num_return_sequences, 1, width)
    _check_options(length_penalty, early_stopping, reorder)
    eos = EosOptions(eos_token_id, pad_token_id, min_new_tokens)
    penalties = make_prompt_penalties(prompt, repetition_penalty, presence_penalty, frequency_penalty)
    model = ModelRunner(step, eos, width, {"bitmask": bitmask, "bias": bias, "penalties": penalties})
    (batch_size, prompt_length), device = prompt.shape, prompt.device

    # A score of -inf marks an empty entry, among the beams and among the finished sequences.
    empty = torch.full((), -math.inf, dtype=torch.float32, device=device)
    beams = sequences = prompt.to(torch.int64).unsqueeze(1).repeat(1, width, 1)
    beam_scores, scores = empty.repeat(batch_size, width), empty.expand(batch_size, width)
    beam_scores[:, 0].zero_()
    if not batch_size:
        return Hypotheses(sequences[:, :return_count], beam_scores[:, :return_count])
    rows = torch.arange(batch_size * width, device=device).view(batch_size, width)
    prompt_indices = torch.arange(batch_size, device=device).unsqueeze(1)
    is_running, max_score = None, empty
    stop_check = StopCheck(device, may_look_ahead=reorder is None and not model.has_callbacks)

    for length in range(1, max_length + 1):
        request = model.run_step(beams.flatten(0, 1), length - 1)
        if penalties is not None:
            request = extend_generated(request, beams.flatten(0, 1)[:, prompt_length:])
        if model.has_new_bias_ids:
            assert_valid_bias_ids(request)
        candidate_scores, parents, tokens = select_candidates(request, beam_scores, len(eos.ids))
        del request  # frees the logits before the next call of the model
        if is_running is not None:  # a finished prompt stays in the batch, and its logits are ignored
            candidate_scores = candidate_scores.where(is_running, empty)
        max_score = torch.maximum(max_score, candidate_scores)  # propagates NaN
        new_tokens = tokens.clamp(min=0).unsqueeze(2)

        if eos.ids or length == max_length:
            is_final = model.is_final(tokens)
            # As in transformers, a sequence can finish only if it is among the `width` best candidates.
            final_scores = candidate_scores if length == max_length else candidate_scores.where(is_final, empty)
            final_scores = _apply_length_penalty(final_scores[:, :width], length, length_penalty)
            final_sequences = torch.cat([beams[prompt_indices, parents[:, :width]], new_tokens[:, :width]], 2)
            scores, indices = _select_best(torch.cat([scores, final_scores], 1), width)
            sequences = pad(sequences, (0, prompt_length + length - sequences.shape[2]), value=PADDING)
            sequences = torch.cat([sequences, final_sequences], 1)[prompt_indices, indices]
        if length == max_length:
            break

        if eos.ids:
            beam_scores, indices = _select_best(empty.where(is_final, candidate_scores), width)
        else:
            beam_scores, indices = candidate_scores, rows[:1]
        # Empty beams copy the best one, so that the model never sees a banned sequence.
        indices = indices.where(beam_scores > empty, indices[:, :1])
        parents = parents.gather(1, indices)
        beams = torch.cat([beams[prompt_indices, parents], new_tokens[prompt_indices, indices]], 2)

        if length % _VALIDATION_INTERVAL == 0:
            _assert_valid_scores(max_score)
        if eos.ids:
            worst_score = scores[:, -1:]
            if early_stopping is True:
                is_running = (worst_score == empty) & (beam_scores[:, :1] > empty)
            else:
                best_length = max_length if early_stopping == "never" and length_penalty > 0 else length
                is_running = _apply_length_penalty(beam_scores[:, :1], best_length, length_penalty) > worst_score
            if stop_check.should_stop(~is_running.any()):
                break
        if reorder is not None:
            reorder(rows[prompt_indices, parents].flatten())

    _assert_valid_scores(max_score)
    sequences = sequences[:, :return_count]
    is_token = sequences[..., prompt_length:] != PADDING
    sequences[..., prompt_length:].masked_fill_(~is_token, eos.pad_token_id)
    if eos.ids or bitmask is not None or bias is not None:  # otherwise the best sequence has `max_length` tokens
        sequences = sequences[..., : prompt_length + int(is_token.flatten(0, 1).any(0).sum())]
    return Hypotheses(sequences.contiguous(), scores[:, :return_count].contiguous())


def _check_options(length_penalty: object, early_stopping: object, reorder: object) -> None:
    if not isinstance(length_penalty, numbers.Real) or isinstance(length_penalty, bool):
        raise TypeError(f"length_penalty must be a number, got {length_penalty!r}")
    if not math.isfinite(length_penalty):
        raise ValueError(f"length_penalty must be finite, got {length_penalty}")
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise ValueError(f'early_stopping must be True, False or "never", got {early_stopping!r}')
    if reorder is not None:
        check_callable("reorder", reorder)


def _assert_valid_scores(max_score: Tensor) -> None:
    message = "step returned logits that hold a NaN or only -inf, or the bias holds a NaN or +inf"
    assert_condition((max_score < math.inf).all(), message)


def _apply_length_penalty(scores: Tensor, length: int, length_penalty: float) -> Tensor:
    if abs(length_penalty) * math.log10(length) > 30:
        raise ValueError(f"length_penalty {length_penalty} takes scores out of float32's range at length {length}")
    return scores / length ** float(length_penalty)


def _select_best(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The sort is stable, so ties go to the lower index, and an empty entry is never replaced by another."""
    values, indices = scores.sort(dim=1, descending=True, stable=True)
    return values[:, :count], indices[:, :count]
