"""The cases of whole decoding loops, on a Llama with random weights."""

import functools

import torch

import fastsample as fs

from . import checks
from .calls import BEAM_WIDTH
from .case import Case, make_binder

PROMPT_LENGTH = 8
EOS_ID = 0  # never sampled, so every loop checks for it and still generates the same number of tokens
MODEL_SIZES = {
    "cuda": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32},
    "cpu": {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 8},
}


@functools.cache
def build_llama(vocab_size, dtype, device):
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(vocab_size=vocab_size, num_key_value_heads=8, eos_token_id=EOS_ID, **MODEL_SIZES[device.type])
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    # Random logits are nearly uniform. At a standard deviation of 3, a few percent of the tokens hold most probability.
    model.lm_head.weight.normal_(std=3 / config.hidden_size**0.5)[EOS_ID] = 0
    return model


def make_prompt_arguments(logits):
    batch_size, vocab_size = logits.shape
    prompt = torch.randint(1, vocab_size, (batch_size, PROMPT_LENGTH), device=logits.device)
    return {"model": build_llama(vocab_size, logits.dtype, logits.device), "prompt": prompt}


def make_cached_step(model):
    """Return the model as a `step` function with a KV cache, and that cache's `reorder` function."""
    from transformers import DynamicCache

    cache = DynamicCache(config=model.config)

    def run_step(tokens):
        new_tokens = tokens[:, cache.get_seq_length() :]
        # The cache is passed by position, since its keyword was renamed within transformers 5.
        return model(new_tokens, None, None, cache, use_cache=True, logits_to_keep=1).logits[:, -1]

    return run_step, cache.reorder_cache


def run_generate(model, prompt, repetition=None, **settings):
    penalties = fs.Penalties(prompt[:, :0], prompt, repetition) if repetition else None
    return fs.generate(make_cached_step(model)[0], prompt, eos_token_id=EOS_ID, penalties=penalties, **settings)


def run_beam_search(model, prompt, **settings):
    step, reorder = make_cached_step(model)
    return fs.beam_search(step, prompt, eos_token_id=EOS_ID, reorder=reorder, **settings).sequences[:, 0]


def run_hf_generate(model, prompt, **settings):
    from fastsample import hf

    return hf.generate(model, prompt, **_make_generate_options(prompt, **settings))


def run_transformers(model, prompt, **settings):
    return model.generate(prompt, **_make_generate_options(prompt, **settings))


def _make_generate_options(prompt, max_new_tokens, temperature=0.0, top_k=0, top_p=1.0, repetition=1.0, beam_width=1):
    sampling = {"do_sample": True, "temperature": temperature, "top_k": top_k, "top_p": top_p} if temperature else {}
    options = {"max_new_tokens": max_new_tokens, "repetition_penalty": repetition, "num_beams": beam_width}
    return {"attention_mask": torch.ones_like(prompt), "pad_token_id": EOS_ID, **options, **sampling}


def make_loop_case(name, functions, **settings):
    implementations = {name: make_binder(function) for name, function in functions.items()}
    settings["max_new_tokens"] = 16
    return Case(name, implementations, checks.make_continuation_check, settings, make_prompt_arguments)


GENERATE_FUNCTIONS = {"fastsample": run_generate, "fastsample hf": run_hf_generate, "transformers": run_transformers}
GREEDY = make_loop_case("generate, greedy", GENERATE_FUNCTIONS, temperature=0.0)
TOP_P = make_loop_case("generate, top-p", GENERATE_FUNCTIONS, temperature=0.8, top_p=0.9)
CHAT = make_loop_case("generate, chat", GENERATE_FUNCTIONS, temperature=0.8, top_k=50, top_p=0.9, repetition=1.1)
BEAM_SEARCH = make_loop_case(
    "beam_search", {"fastsample": run_beam_search, "transformers": run_transformers}, beam_width=BEAM_WIDTH
)
CASES = [CHAT, TOP_P, GREEDY, BEAM_SEARCH]
