"""`model.generate` for transformers models, with the tokens sampled by fastsample."""

import warnings
from collections.abc import Callable
from typing import Any, Self

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError("fastsample.hf needs transformers: pip install 'fastsample[hf]'") from error

from .._arguments.settings import IntSetting
from .._generation.rng import RngOptions
from ._hook import GenerateHook, make_seed_error
from ._keywords import find_keywords, make_keyword_error, remove_keywords
from ._models import (
    bind_options,
    can_change_decoding_mode,
    find_unsupported_loop,
    find_unsupported_method,
    merge_configs,
    unwrap_model,
)
from ._private import is_prepared_config
from ._seeds import resolve_rng_options

__all__ = ["Patch", "generate", "patch"]


def generate(
    model: Any,
    *args: Any,
    seed: IntSetting | None = None,
    start_position: IntSetting | None = None,
    stream_index: IntSetting | None = None,
    **kwargs: Any,
) -> Any:
    """Run ``model.generate(*args, **kwargs)`` with the tokens sampled by fastsample.

    Greedy search, beam search and assisted decoding are left to transformers. As with any generation option, a keyword
    overrides the attribute of that name in ``generation_config``, which overrides the model's config.

    Args:
        model: A transformers model, or a wrapper around one such as PEFT's.
        *args, **kwargs: The arguments of ``model.generate``. The keywords may also include ``top_n_sigma``,
            ``xtc_probability``, ``xtc_threshold``, ``filter_order``, ``presence_penalty``, ``frequency_penalty`` and
            the ``dry_`` settings of :class:`fastsample.SamplingParams`, each a number or one for each prompt. These are
            not read from the model's config, where transformers ignores them.
        seed (int or Tensor, optional): One seed, or one for each prompt. Default: the config's, or else None, which
            uses torch's generator.
        start_position (int or Tensor, optional): The number of tokens that earlier turns sampled under ``seed``.
            Default: the config's, or else 0.
        stream_index (int or Tensor, optional): As in :func:`fastsample.generate`. Default: the config's, or else None.

    Returns:
        What ``model.generate`` returns.

    Raises:
        TypeError: If ``model`` is not a transformers model.
        ValueError: If there is a seed or one of those keywords, and only transformers can run the call.

    Example:
        >>> import fastsample.hf
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> sizes = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 1}
        >>> model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=None, **sizes)).eval()
        >>> fastsample.hf.generate(model, torch.tensor([[5, 6]]), do_sample=True, max_new_tokens=4, seed=1).shape
        torch.Size([1, 6])
    """
    if is_prepared_config(kwargs.get("generation_config")) and kwargs.get("logits_processor") is not None:
        raise ValueError(
            "fastsample.hf.generate cannot serve as custom_generate, where it would apply each setting twice: "
            "call fastsample.hf.generate(model, ...), or fastsample.hf.patch(model) and then model.generate(...)"
        )
    return _run_generate(model, args, kwargs, RngOptions(seed, start_position, stream_index))


def patch(model: Any) -> "Patch":
    """Make ``model.generate`` act as :func:`generate`, for code that calls it, such as a pipeline or a trainer.

    Args:
        model: A transformers model, or a wrapper around one. Only this object changes.

    Returns:
        Patch: A context manager, with an ``undo`` method.

    Raises:
        TypeError: If ``model`` is not a transformers model.

    Example:
        >>> import fastsample.hf
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> sizes = {"vocab_size": 50, "n_embd": 8, "n_layer": 1, "n_head": 1}
        >>> model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=None, **sizes)).eval()
        >>> with fastsample.hf.patch(model):
        ...     model.generate(torch.tensor([[5, 6]]), do_sample=True, max_new_tokens=4, seed=1).shape
        torch.Size([1, 6])
    """
    unwrap_model(model)
    is_new = not isinstance(vars(model).get("generate"), _PatchedGenerate)
    if is_new:
        vars(model)["generate"] = _PatchedGenerate(model)
    return Patch(model, is_new)


class Patch:
    """The result of :func:`patch`. As a context manager, it leaves the model as it was before that call."""

    def __init__(self, model: Any, is_new: bool) -> None:
        self._model, self._is_new = model, is_new

    def undo(self) -> None:
        """Restore the model's original ``generate``, however often it was patched."""
        attributes = vars(self._model)
        if isinstance(attributes.get("generate"), _PatchedGenerate):
            replaced = attributes.pop("generate").replaced
            if replaced is not None:
                attributes["generate"] = replaced

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_new:
            self.undo()


class _PatchedGenerate:
    """An object rather than a closure, so that a copied or pickled model gets one that calls the copy."""

    def __init__(self, model: Any) -> None:
        self.model, self.replaced = model, vars(model).get("generate")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The original `generate`, under the name that `inspect.signature` follows."""
        if self.replaced is not None:
            return self.replaced
        if hasattr(type(self.model), "generate"):
            return type(self.model).generate.__get__(self.model)
        return self.model.__getattr__("generate")  # a wrapper that forwards it, such as torch.compile's

    def __call__(
        self, *args: Any, seed: Any = None, start_position: Any = None, stream_index: Any = None, **kwargs: Any
    ) -> Any:
        rng_options = RngOptions(seed, start_position, stream_index)
        return _run_generate(self.model, args, kwargs, rng_options, self.__wrapped__)


def _run_generate(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    rng_options: RngOptions,
    method: Callable[..., Any] | None = None,
) -> Any:
    inner_model = unwrap_model(model)
    method = method or model.generate
    if isinstance(kwargs.get("custom_generate"), GenerateHook):  # an outer call has handled the seed
        return method(*args, **kwargs)
    all_kwargs, kwargs = kwargs, remove_keywords(kwargs)
    options = bind_options(method, args, kwargs)
    keywords = find_keywords(all_kwargs, options.get("generation_config"))
    rng_options = resolve_rng_options(rng_options, model, options)
    is_seeded = rng_options.seed is not None
    instance_method = vars(inner_model).get("generate")
    if isinstance(instance_method, _PatchedGenerate):
        instance_method = instance_method.replaced
    if reason := find_unsupported_method(inner_model, instance_method, options, is_seeded or bool(keywords)):
        if keywords:
            raise make_keyword_error(keywords, reason)
        if is_seeded:
            raise make_seed_error(reason)
        return method(*args, **kwargs)

    config = merge_configs(model, options)
    # Whisper, for one, turns sampling on and beam search off by itself. The hook sees the final config.
    may_switch = can_change_decoding_mode(inner_model)
    reason = find_unsupported_loop(inner_model, config, options.get("assistant_model"), allow_beams=may_switch)
    if reason and is_seeded and config.do_sample:
        raise make_seed_error(reason)
    if reason and keywords:
        raise make_keyword_error(keywords, reason)
    hook = None
    if not reason and (config.do_sample or is_seeded or may_switch or keywords):
        hook = GenerateHook(options, config.stop_strings, rng_options, keywords)
        if config.stop_strings is not None:
            options["stop_strings"] = None  # with a hook, transformers drops the tokenizer that they need
        output = method(*args[:1], **options | {"custom_generate": hook})
        if keywords and not hook.was_called:
            raise make_keyword_error(keywords, f"the generate method of {type(model).__name__}")
        if is_seeded and not hook.was_called:
            raise make_seed_error(f"the generate method of {type(model).__name__}")
    else:
        output = method(*args, **kwargs)
    if is_seeded and not (hook and hook.rng_tracker.step_count):
        warnings.warn("seed has no effect, since no token was sampled. Is do_sample=True missing?", stacklevel=3)
    return output
