"""Prints a model's text as `fs.stream` generates it, then times `fs.sample` and a sort on the same logits."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from hub_model import DEVICE, CachedStep, encode_prompt, load_model
from torch import Tensor
from transformers import TextStreamer

import fastsample as fs


def sample_by_sorting(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    probs, sorted_ids = (logits / temperature).softmax(-1).sort(descending=True)
    probs = probs.masked_fill(probs.cumsum(-1) - probs >= top_p, 0)
    return sorted_ids.gather(-1, torch.multinomial(probs, 1)).squeeze(-1)


def time_call(seconds: list[float], call: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Return the result of `call`, and append its duration to `seconds`."""
    synchronize = torch.get_device_module(DEVICE).synchronize
    synchronize()
    start = time.perf_counter()
    result = call(*args, **kwargs)
    synchronize()
    seconds.append(time.perf_counter() - start)
    return result


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Describe a lighthouse at night in two sentences.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a directory")
    parser.add_argument("--max-new-tokens", type=int, default=64, help="at least 1")
    parser.add_argument("--temperature", type=float, default=0.7, help="above 0")
    parser.add_argument("--top-p", type=float, default=0.9, help="above 0, at most 1")
    parser.add_argument("--seed", type=int, default=0, help="the same seed gives the same text")
    args = parser.parse_args(argv)
    if args.max_new_tokens < 1 or not args.temperature > 0 or not 0 < args.top_p <= 1:
        parser.error("--max-new-tokens and --temperature must be above 0, and --top-p above 0 and at most 1")

    model, tokenizer = load_model(args.model)
    cached_step, step_logits = CachedStep(model), []
    settings = {"temperature": args.temperature, "top_p": args.top_p}
    times: dict[str, list[float]] = {"model": [], "sort-based": [], "fs.sample": []}

    def run_step(tokens: Tensor) -> Tensor:
        step_logits.append(time_call(times["model"], cached_step, tokens))
        return step_logits[-1]

    print(args.prompt, end="\n\n", flush=True)
    streamer = TextStreamer(tokenizer, skip_special_tokens=True)  # buffers a word until it is complete
    prompt = encode_prompt(tokenizer, args.prompt)
    for output in fs.stream(run_step, prompt, max_new_tokens=args.max_new_tokens, seed=args.seed, **settings):
        streamer.put(output.tokens)
        if output.tokens.item() == tokenizer.eos_token_id:
            break
    streamer.end()

    for logits in step_logits:
        time_call(times["fs.sample"], fs.sample, logits, **settings)
        time_call(times["sort-based"], sample_by_sorting, logits, **settings)
    # The median ignores the first step, which processes the prompt and, on a GPU, compiles the kernels.
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    token_count, vocab_size = len(step_logits), logits.shape[-1]
    print(f"\nMedian time per token over {token_count} tokens, on {DEVICE}, with a vocabulary of {vocab_size:,}:")
    for name, median in medians.items():
        print(f"  {name:<11}{median * 1e3:8.3f} ms")
    print(f"The sort takes {medians['sort-based'] / medians['fs.sample']:.1f} times as long as fs.sample.")


if __name__ == "__main__":
    main()
