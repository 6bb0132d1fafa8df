"""Samples the tokens inside the decoding loop of transformers.

transformers prepares the inputs, the cache, the logits processors and the stopping criteria, and passes them to a
`custom_generate` callable. This one runs the greedy loop, under a processor that has already sampled each token.
"""

import copy
import dataclasses
import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from .._filters.chain import mask_logits
from .._filters.distribution import compute_probs, resolve_request
from .._generation.history import extend_generated
from .._generation.rng import RngOptions, make_step_state
from .._ops import primitives
from .._request import Request, RngState
from ._keywords import ExtraKeywords, StepSettings, make_keyword_error
from ._models import find_unsupported_loop
from ._private import SampledTokens, get_beam_loop, get_sampling_loop
from ._processors import ProcessorChain
from ._seeds import RngTracker


class GenerateHook:
    """The `custom_generate` callable. It keeps the arguments that transformers does not pass on to one."""

    def __init__(
        self, options: dict[str, Any], stop_strings: Any, rng_options: RngOptions, keywords: ExtraKeywords
    ) -> None:
        self._keywords = keywords
        self._streamer, self._synced_gpus = options.get("streamer"), options.get("synced_gpus")
        self._user_processors = options.get("logits_processor") or ()
        self._is_seeded, self.rng_tracker = rng_options.seed is not None, RngTracker(rng_options)
        self.was_called = False
        self._stop_strings = None
        if stop_strings is not None:
            if options.get("tokenizer") is None:
                raise ValueError("stop_strings needs the model's tokenizer: pass tokenizer=")
            self._stop_strings = transformers.StopStringCriteria(options["tokenizer"], stop_strings)

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        self.was_called = True
        criteria = _ScoredCriteria(stopping_criteria)
        # As in transformers, the caller's criterion replaces the one that the config asks for.
        if self._stop_strings is not None and type(self._stop_strings) not in map(type, criteria):
            criteria.append(self._stop_strings)
        model_kwargs.setdefault("synced_gpus", _is_sharded(model) if self._synced_gpus is None else self._synced_gpus)
        if self._streamer is not None:
            model_kwargs.setdefault("streamer", self._streamer)

        # An override of `generate` may have changed the config, or called an inner model with another one.
        reason = find_unsupported_loop(model, generation_config)
        if reason and self._keywords:
            raise make_keyword_error(self._keywords, reason)
        if reason or not (generation_config.do_sample or self._keywords):
            if self._is_seeded and generation_config.do_sample:
                raise make_seed_error(reason)
            loop = _select_builtin_loop(model, generation_config, reason)
            return loop(input_ids, logits_processor, criteria, generation_config, **model_kwargs)

        config = copy.copy(generation_config)
        keeps_scores = bool(config.return_dict_in_generate and config.output_scores)
        config.do_sample = config.output_scores = False
        copies = config.num_return_sequences or 1
        rng_state = self.rng_tracker.start_pass(model, input_ids, copies)
        prompt_mask = _get_prompt_mask(model, input_ids, model_kwargs) if self._keywords else None
        step_settings = StepSettings(self._keywords, input_ids, prompt_mask, copies, bool(generation_config.do_sample))
        chain = ProcessorChain(logits_processor, self._user_processors, step_settings.output_penalties)
        processor = criteria.processor = _SamplingProcessor(chain, rng_state, keeps_scores, step_settings)
        output = get_sampling_loop(model)(input_ids, processor, criteria, config, **model_kwargs)
        # On a GPU, transformers may run one extra step and then remove it from the output.
        new_tokens = getattr(output, "sequences", output)[:, input_ids.shape[1] :]
        self.rng_tracker.finish_pass(new_tokens, config.eos_token_id)
        if processor.scores is None:
            return output
        return dataclasses.replace(output, scores=processor.scores[: new_tokens.shape[1]])


def make_seed_error(reason: str) -> ValueError:
    return ValueError(f"seed cannot be used with {reason}, which transformers samples: use torch.manual_seed")


def _get_prompt_mask(model: Any, input_ids: Tensor, model_kwargs: dict[str, Any]) -> Tensor | None:
    """The attention mask of `input_ids`, unless the prompt was passed in another form, such as embeddings."""
    mask = model_kwargs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    return mask.to(input_ids.device) if isinstance(mask, Tensor) and mask.shape == input_ids.shape else None


def _select_builtin_loop(model: Any, config: Any, reason: str) -> Any:
    mode = config.get_generation_mode().value
    if mode in ("greedy_search", "sample"):
        return get_sampling_loop(model)
    if mode in ("beam_search", "beam_sample"):
        return get_beam_loop(model)
    raise ValueError(f"this model's generate switched to {reason}: call it without fastsample")


class _SamplingProcessor:
    """Replaces the whole chain of logits processors."""

    def __init__(
        self,
        chain: ProcessorChain,
        initial_rng_state: RngState | None,
        keeps_scores: bool,
        step_settings: StepSettings,
    ) -> None:
        self._step_settings = step_settings
        self._chain, self._initial_rng_state, self._index = chain, initial_rng_state, 0
        self.scores: tuple[Tensor, ...] | None = () if keeps_scores else None

    def __call__(self, input_ids: Tensor, logits: Tensor) -> SampledTokens:
        chain, settings = self._chain, self._step_settings
        request = chain.make_request(input_ids, settings.apply_dry(input_ids, logits))
        filters = settings.merge_filters(chain)
        sampled = request if settings.do_sample else request._replace(temperature=0.0)
        rng_state = make_step_state(self._initial_rng_state, self._index, sampled, filters)
        self._index += 1
        if self.scores is None:
            get_new_ids = functools.partial(chain.list_new_ids, input_ids)
            return SampledTokens(chain.history.sample_step(sampled, rng_state, "raw", None, get_new_ids, filters)[0])
        # The filters are stateless, and a finished row's scores must count its padding.
        if request.adjustments is not None and request.adjustments.generated is not None:
            request = extend_generated(request, chain.list_new_ids(input_ids))
        resolved = resolve_request(request, filters, rng_state)
        has_xtc = filters is not None and filters.xtc_probability is not None
        self.scores += (compute_probs(request, filters).log() if has_xtc else _compute_scores(resolved),)
        return SampledTokens(primitives.sample_tokens(resolved._replace(temperature=sampled.temperature), rng_state))


def _compute_scores(request: Request) -> Tensor:
    """What the chain of processors would have returned."""
    scores = mask_logits(request)
    return scores if request.temperature == 1 else scores / request.temperature


class _ScoredCriteria(transformers.StoppingCriteriaList):
    """Passes the real scores to the stopping criteria, since the loop has none."""

    processor: _SamplingProcessor | None = None

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return super().__call__(input_ids, self.processor.scores if self.processor else scores, **kwargs)


def _is_sharded(model: Any) -> bool:
    """The default of `synced_gpus`: ranks that share a model's weights must all run the same number of steps."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    has_several_ranks = is_distributed and torch.distributed.get_world_size() > 1
    return has_several_ranks and (is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model))
