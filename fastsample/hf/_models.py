"""Decides whether fastsample can sample the tokens of a `generate` call, or must leave it to transformers."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.generation import GenerationMode

from ._private import has_default_loop

# The overrides of `generate` in transformers that pass their keywords to the base method and sample nothing.
# The others have a custom loop (MusicGen) or further sampled stages (Bark), and so may any that a later release adds.
PASS_THROUGH = {
    "Blip2ForConditionalGeneration",
    "BlipForConditionalGeneration",
    "BlipForQuestionAnswering",
    "CohereAsrV2ForConditionalGeneration",
    "GraniteSpeechForConditionalGeneration",
    "GraniteSpeechPlusForConditionalGeneration",
    "InstructBlipForConditionalGeneration",
    "InstructBlipVideoForConditionalGeneration",
    "JanusForConditionalGeneration",  # for text
    "Kosmos2ForConditionalGeneration",
    "KyutaiSpeechToTextForConditionalGeneration",
    "Molmo3GenerationMixin",
    "Nemotron3_5AsrGenerationMixin",
    "Nemotron3_5TranscribeForConditionalGeneration",
    "NemotronAsrStreamingGenerationMixin",
    "ParakeetRNNTGenerationMixin",
    "Pop2PianoForConditionalGeneration",
    "SeamlessM4TForSpeechToText",
    "SeamlessM4TForTextToText",
    "SeamlessM4Tv2ForSpeechToText",
    "SeamlessM4Tv2ForTextToText",
    "WhisperGenerationMixin",
}


def unwrap_model(model: Any) -> Any:
    """The transformers model itself, which may be inside a wrapper such as PEFT's."""
    modules = model.modules() if hasattr(model, "modules") else [model]
    inner = next((module for module in modules if isinstance(module, PreTrainedModel | GenerationMixin)), None)
    if inner is None or not hasattr(model, "generate"):
        raise TypeError(f"model must be a transformers model with a generate method, got {type(model).__name__}")
    return inner


def bind_options(generate: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments but the first positional one, by name."""
    if len(args) < 2:
        return dict(kwargs)
    signature = inspect.signature(generate)
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in signature.parameters.values()):
        signature = inspect.signature(GenerationMixin().generate)  # a wrapper, such as PEFT's
    signature.bind_partial(*args, **kwargs)  # raises if an argument is given twice
    return dict(zip(list(signature.parameters)[1:], args[1:], strict=False)) | kwargs


def get_model_config(model: Any) -> Any:
    """The model's generation config, or None."""
    return getattr(model, "generation_config", None) or getattr(unwrap_model(model), "generation_config", None)


def merge_configs(model: Any, options: dict[str, Any]) -> Any:
    """Keyword arguments override the config that was passed, which overrides the model's."""
    config = copy.copy(get_model_config(model) or GenerationConfig())
    if (passed := options.get("generation_config")) is not None:
        vars(config).update({name: value for name, value in vars(passed).items() if value is not None})
    vars(config).update({name: value for name, value in options.items() if name in vars(config)})
    return config


def find_unsupported_method(
    model: Any, instance_method: Callable[..., Any] | None, options: dict[str, Any], is_seeded: bool
) -> str:
    """Describe the override of `generate` that keeps the call from the base method, or return ""."""
    overrides = [(cls.__name__, cls.__module__, vars(cls)["generate"]) for cls in _list_overriding_classes(model)]
    if instance_method is not None:
        overrides.append((type(model).__name__, "", instance_method))
    for name, module, method in overrides:
        if module.startswith("transformers."):
            is_supported = name in PASS_THROUGH and options.get("generation_mode", "text") == "text"
        else:  # an unknown method might mishandle the hook, so it gets one only if a seed requires that
            parameters = inspect.signature(method).parameters.values()
            is_supported = is_seeded and any(p.kind is p.VAR_KEYWORD or p.name == "custom_generate" for p in parameters)
        if not is_supported:
            return f"the generate method of {name}"
    return "" if options.get("custom_generate") is None else "custom_generate"


def can_change_decoding_mode(model: Any) -> bool:
    """Whether an override in transformers runs first, which may change the config or use an inner model's."""
    return any(cls.__name__ in PASS_THROUGH for cls in _list_overriding_classes(model))


def find_unsupported_loop(model: Any, config: Any, assistant_model: Any = None, allow_beams: bool = False) -> str:
    """Describe what keeps the base `generate` from choosing one token a step in its default loop, or return ""."""
    mode = config.get_generation_mode(assistant_model)
    is_beam_mode = mode in (GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
    if mode not in (GenerationMode.SAMPLE, GenerationMode.GREEDY_SEARCH) and not (allow_beams and is_beam_mode):
        return mode.value.replace("_", " ")
    if config.cache_implementation == "paged":
        return "the paged cache"
    if config.token_healing:
        return "token healing"
    return "" if has_default_loop(model) else f"the decoding loop of {type(model).__name__}"


def _list_overriding_classes(model: Any) -> list[type]:
    return [cls for cls in type(model).__mro__ if "generate" in vars(cls) and cls is not GenerationMixin]
