"""Shared by the examples: loads a model from the Hugging Face hub, and wraps it as a `step` with a KV cache."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_model(name: str) -> tuple[Any, Any]:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(DEVICE).eval(), AutoTokenizer.from_pretrained(name)


def encode_prompt(tokenizer: Any, text: str) -> Tensor:
    """Return the token ids `[1, L]`. For a chat model, `text` becomes a user message."""
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        return encoded.input_ids.to(DEVICE)
    return tokenizer(text, return_tensors="pt").input_ids.to(DEVICE)


class CachedStep:
    """The `step` for one call of `fs.generate` or `fs.beam_search`, on prompts without padding."""

    def __init__(self, model: Any) -> None:
        self.model, self.cache, self.cached_length = model, DynamicCache(config=model.config), 0
        # transformers renamed this argument during version 5.
        self.cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def __call__(self, tokens: Tensor) -> Tensor:
        new_tokens, self.cached_length = tokens[:, self.cached_length :], tokens.shape[1]
        output = self.model(new_tokens, use_cache=True, logits_to_keep=1, **{self.cache_keyword: self.cache})
        return output.logits[:, -1]

    def reorder_cache(self, row_indices: Any) -> None:
        """The `reorder` function for `fs.beam_search`."""
        self.cache.reorder_cache(row_indices)
