"""The loop behind `generate` and `stream`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments.extra_filters import EXTRA_SETTING_NAMES, check_filter_order, make_extra_filters
from .._arguments.scalars import check_count
from .._ops.assertions import assert_condition
from .._request import NO_RNG_STATE, PADDING, Request, map_rows
from .history import PenaltyHistory, extend_generated, find_valid_rows, sample_stateless
from .loop import EosOptions, ModelRunner, Step, TokenIds, check_prompt, clone_tensors, make_prompt_penalties
from .rng import RngOptions, check_rng_options, make_initial_state, make_step_state
from .stop_check import StopCheck


class StepResult(NamedTuple):
    tokens: Tensor  # a finished row repeats its EOS, or its -1
    was_finished: Tensor  # before this step
    scores: Sequence[Tensor]  # the logprobs, top tokens and top logprobs, unless `top_n` is None


class SamplingLoop:
    """One call of `generate` or `stream`, with its arguments. `top_n` is None in `generate`."""

    def __init__(
        self,
        step: Step,
        prompt: Tensor,
        *,
        max_new_tokens: int,
        eos_token_id: TokenIds | None,
        pad_token_id: int | None,
        min_new_tokens: int,
        num_return_sequences: int,
        seed: Any,
        start_position: Any,
        stream_index: Any,
        generator: torch.Generator | None,
        repetition_penalty: Any,
        presence_penalty: Any,
        frequency_penalty: Any,
        top_n: int | None = None,
        mode: str = "raw",
        **settings: Any,
    ) -> None:
        check_prompt(prompt)
        self._rng_options = check_rng_options(RngOptions(seed, start_position, stream_index, generator))
        self._max_new_tokens = check_count("max_new_tokens", max_new_tokens, 0)
        self._copies = check_count("num_return_sequences", num_return_sequences, 1)
        self._eos = EosOptions(eos_token_id, pad_token_id, min_new_tokens)
        check_filter_order(settings["filter_order"])
        self._filter_settings = {name: settings.pop(name) for name in (*EXTRA_SETTING_NAMES, "filter_order")}
        if penalties := make_prompt_penalties(prompt, repetition_penalty, presence_penalty, frequency_penalty):
            if settings["penalties"] is not None:
                raise ValueError(
                    "pass penalties, or repetition_penalty, presence_penalty and frequency_penalty, not both"
                )
            settings["penalties"] = penalties
        self._model = ModelRunner(step, self._eos, self._copies, settings)
        self._history, self._mode, self._top_n = PenaltyHistory(), mode, top_n
        self._marks_invalid_rows = settings["on_invalid"] == "mark"
        self.can_finish_early = bool(self._eos.ids) or self._marks_invalid_rows

        self._prompt_length = prompt.shape[1]
        self.tokens = prompt.to(torch.int64).repeat_interleave(self._copies, 0).contiguous()
        self._last_tokens = self.tokens.new_zeros(len(self.tokens))
        self._is_finished = torch.zeros_like(self._last_tokens, dtype=torch.bool)

    def iterate_steps(self, may_look_ahead: bool) -> Iterator[StepResult]:
        """With `may_look_ahead`, a GPU may run one more step after every row has finished."""
        # A callback would see that step: a grammar, for example, would be advanced past its EOS.
        stop_check = StopCheck(self.tokens.device, may_look_ahead and not self._model.has_callbacks)
        for index in range(self._max_new_tokens if len(self.tokens) else 0):
            if index and self.can_finish_early and stop_check.should_stop(self._is_finished.all()):
                break
            yield self._run_step(index)

    def pad_finished_rows(self, tokens: Tensor, was_finished: Tensor) -> Tensor:
        is_padding = was_finished & (tokens != PADDING) if self._marks_invalid_rows else was_finished
        return tokens.masked_fill(is_padding, self._eos.pad_token_id)

    @torch.no_grad()
    def _run_step(self, index: int) -> StepResult:
        request, was_finished = self._model.run_step(self.tokens, index), self._is_finished
        if index == 0:
            self._initial_rng_state = make_initial_state(self._rng_options, self._model.template, self._copies)
            filters = clone_tensors(make_extra_filters(self._model.template, **self._filter_settings))
            self._filters = filters and filters.map_tensors(lambda rows: rows.repeat_interleave(self._copies))
            if self._top_n is not None:
                check_count("top_n", self._top_n, 0, request.logits.shape[1])
        # A finished row may be invalid, as when its grammar allows nothing, so the loop checks the others itself.
        checks_rows = self.can_finish_early and request.raise_on_invalid and index > 0
        results = self._history.sample_step(
            request._replace(raise_on_invalid=False) if checks_rows else request,
            make_step_state(self._initial_rng_state, index, request, self._filters, self._rng_options.generator),
            self._mode,
            self._top_n,
            self._get_new_tokens,
            self._filters,
        )
        if checks_rows:
            self._assert_valid_rows(find_valid_rows(results) | was_finished, request, index)
        tokens, *scores = results
        if self.can_finish_early:
            tokens = self._last_tokens = torch.where(was_finished, self._last_tokens, tokens)
            self._is_finished = self._model.is_final(tokens)
        # The model may have no embedding for the padding, or for -1.
        model_tokens = tokens.clamp(min=0) if self._marks_invalid_rows else tokens
        self.tokens = torch.cat([self.tokens, model_tokens.unsqueeze(1)], 1)
        return StepResult(tokens, was_finished, scores)

    def _get_new_tokens(self) -> Tensor:
        return self.tokens[:, self._prompt_length :]

    def _assert_valid_rows(self, is_valid: Tensor, request: Request, index: int) -> None:
        all_valid = is_valid.all()
        if is_valid.is_cpu and not all_valid:
            # Sample the row alone, so that the backend reports its cause and not a finished row's.
            row = int(is_valid.int().argmin())
            request = extend_generated(request, self._get_new_tokens())
            alone = map_rows(request, lambda rows: rows[row : row + 1])._replace(logits=request.logits[row : row + 1])
            try:
                sample_stateless(alone, NO_RNG_STATE, self._mode, self._top_n)
            except ValueError as error:
                raise ValueError(f"at step {index}, {error}".replace("row 0", f"row {row}", 1)) from None
        assert_condition(all_valid, "a row holds a NaN, allows no token or has a setting out of range")
