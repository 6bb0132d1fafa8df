"""A custom decoding loop for GPT-2: a static KV cache, and on a GPU one CUDA graph for the model and sampling."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from hub_model import encode_prompt, load_model
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import fastsample as fs


class Decoder:
    """All state is in tensors that are updated in place, so a captured `run_step` can be replayed."""

    def __init__(self, model: Any, prompt: Tensor, max_new_tokens: int, seeds: Tensor, **settings: Any) -> None:
        config, (batch_size, self.prompt_length) = model.config, prompt.shape
        length = self.prompt_length + max_new_tokens
        if not self.prompt_length < length <= config.n_positions:
            raise ValueError(f"max_new_tokens must be from 1 to {config.n_positions - self.prompt_length}")
        self.model, self.seeds, self.settings = model, seeds, settings
        self.tokens = torch.nn.functional.pad(prompt, (0, max_new_tokens))
        self.all_indices = torch.arange(length, device=prompt.device)
        shape = (config.n_layer, 2, batch_size, config.n_head, length, config.n_embd // config.n_head)
        self.cache = torch.zeros(shape, dtype=model.dtype, device=prompt.device)
        # A tensor: a Python int would be a constant in the graph, so every replay would use the same noise.
        self.position = torch.zeros(1, dtype=torch.int64, device=prompt.device)

    def compute_logits(self, indices: Tensor) -> Tensor:
        """Run the model on the tokens at `indices`, and store their keys and values in the cache."""
        transformer, head_count = self.model.transformer, self.model.config.n_head
        hidden = transformer.wte(self.tokens.index_select(1, indices)) + transformer.wpe(indices)
        attention_mask = self.all_indices <= indices.unsqueeze(1)
        for block, (keys, values) in zip(transformer.h, self.cache, strict=True):
            query, key, value = (
                block.attn.c_attn(block.ln_1(hidden)).unflatten(2, (3, head_count, -1)).permute(2, 0, 3, 1, 4)
            )
            keys.index_copy_(2, indices, key)
            values.index_copy_(2, indices, value)
            attended = scaled_dot_product_attention(query, keys, values, attention_mask)
            hidden = hidden + block.attn.c_proj(attended.transpose(1, 2).flatten(2).contiguous())
            hidden = hidden + block.mlp(block.ln_2(hidden))
        return self.model.lm_head(transformer.ln_f(hidden[:, -1]))

    def sample_token(self, logits: Tensor) -> None:
        token = fs.sample(logits, seed=self.seeds, position=self.position, **self.settings)
        self.tokens.index_copy_(1, self.prompt_length + self.position, token.unsqueeze(1))
        self.position += 1

    def run_step(self) -> None:
        self.sample_token(self.compute_logits(self.prompt_length - 1 + self.position))


def capture_graph(run_step: Callable[[], None]) -> Callable[[], None]:
    """Run one step, which compiles the kernels, then capture the next. Return the function that replays it."""
    side_stream = torch.cuda.Stream()
    side_stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side_stream):
        run_step()
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_step()
    return graph.replay


@torch.no_grad()
def generate_tokens(model: Any, prompt: Tensor, max_new_tokens: int, seeds: Tensor, **settings: Any) -> Tensor:
    decoder = Decoder(model, prompt, max_new_tokens, seeds, **settings)
    decoder.sample_token(decoder.compute_logits(decoder.all_indices[: decoder.prompt_length]))
    run_step: Callable[[], None] = decoder.run_step
    remaining_steps = max_new_tokens - 1
    if prompt.is_cuda and remaining_steps:
        run_step, remaining_steps = capture_graph(run_step), remaining_steps - 1
    for _ in range(remaining_steps):
        run_step()
    return decoder.tokens


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door and")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="any model with GPT-2's architecture")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3], help="one text is generated for each seed")
    args = parser.parse_args(argv)

    model, tokenizer = load_model(args.model)
    if model.config.model_type != "gpt2":
        parser.error(f"--model must have GPT-2's architecture, got {model.config.model_type}")
    prompt = encode_prompt(tokenizer, args.prompt).repeat(len(args.seeds), 1)
    seeds = torch.tensor(args.seeds, device=prompt.device)
    tokens = generate_tokens(model, prompt, args.max_new_tokens, seeds, temperature=0.8, top_p=0.9)
    for seed, text in zip(args.seeds, tokenizer.batch_decode(tokens), strict=True):
        print(f"seed {seed}: {text!r}")


if __name__ == "__main__":
    main()
