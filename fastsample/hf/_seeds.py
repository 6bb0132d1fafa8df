"""Finds the seed of a `generate` call, and gives each row of each decoding pass its random number state."""

from typing import Any

import torch
from torch import Tensor

from .._generation.rng import RngOptions, check_rng_options, make_initial_state
from .._request import RngState
from ._models import get_model_config
from ._private import find_whisper_rows


def resolve_rng_options(keywords: RngOptions, model: Any, options: dict[str, Any]) -> RngOptions:
    """Fill in each missing keyword from the config that was passed, or else from the model's."""
    sources = keywords, options.get("generation_config"), get_model_config(model)

    def find_option(name: str, default: Any = None) -> Any:
        values = (getattr(source, name, None) for source in sources)
        return next((value for value in values if value is not None), default)

    return check_rng_options(
        RngOptions(find_option("seed"), find_option("start_position", 0), find_option("stream_index"))
    )


class RngTracker:
    """Some models decode several times in one call. Each pass must continue from the positions of the one before."""

    def __init__(self, options: RngOptions) -> None:
        self._options = options
        self.step_count = 0
        # With values for each of Whisper's clips: the rows of the current pass, and every row's number of tokens.
        self._rows: Tensor | None = None
        self._token_counts: Any = None

    def start_pass(self, model: Any, input_ids: Tensor, copies: int) -> RngState | None:
        """The state of the pass's first step, or None if there is no seed. A prompt's copies are consecutive rows."""
        if self._options.seed is None:
            return None
        whisper, device = find_whisper_rows(model), input_ids.device
        prompt_count = len(input_ids) // copies
        if whisper is not None:
            prompt_count, copies = whisper.clip_count, whisper.row_count // whisper.clip_count
        state: Any = make_initial_state(self._options, torch.empty(prompt_count, 1, device=device), copies)
        if whisper is None or not any(getattr(value, "ndim", 0) for value in (state.seed, state.position)):
            return state._replace(position=state.position + self.step_count)

        # Whisper drops rows between passes. Each row keeps its seed and counts only its own tokens, as it would alone.
        if self._token_counts is None:
            self._token_counts = torch.zeros(whisper.row_count, dtype=torch.int64, device=device)
        self._rows = torch.tensor(whisper.rows, device=device)
        rows = torch.nn.functional.pad(self._rows, (0, len(input_ids) - len(self._rows)))  # for a static cache
        seeds = torch.arange(whisper.row_count, device=device) * state.row_step + state.seed
        return RngState(seeds[rows], (self._token_counts + state.position)[rows], 0)

    def finish_pass(self, new_tokens: Tensor, eos_token_id: Any) -> None:
        self.step_count += new_tokens.shape[1]
        if self._rows is not None:
            eos_ids = torch.as_tensor([] if eos_token_id is None else eos_token_id, device=new_tokens.device)
            is_eos = torch.isin(new_tokens[: len(self._rows)], eos_ids)
            self._token_counts[self._rows] += (is_eos.cumsum(1) == is_eos).sum(1)
