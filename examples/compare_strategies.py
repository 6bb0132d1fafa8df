"""Continues the same prompts under each decoding strategy, and reports perplexity, repetition and diversity."""

import argparse
import math
from typing import Any, NamedTuple

import torch
from hub_model import DEVICE, CachedStep, load_model
from matplotlib.figure import Figure
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

import fastsample as fs

STRATEGIES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "beam, width 4": {"beam_width": 4},
    "temperature 0.7": {"temperature": 0.7},
    "reverse temperature 0.5 x 1.007^step": {"temperature": fs.reverse_temperature(0.5, 1.007)},
    "top-k 40": {"top_k": 40},
    "top-p 0.9": {"top_p": 0.9},
    "top-n-sigma 1, temperature 1.5": {"top_n_sigma": 1.0, "temperature": 1.5},
    "typical-p 0.9": {"typical_p": 0.9},
    "epsilon 0.0003": {"epsilon_cutoff": 3e-4},
    "eta 0.0003": {"eta_cutoff": 3e-4},
    "XTC 0.5, min-p 0.02": {"xtc_probability": 0.5, "min_p": 0.02},
    "greedy, DRY 0.8": {"temperature": 0, "bias": lambda tokens: fs.compute_dry_bias(tokens, multiplier=0.8)},
    "pure sampling": {},
}
PROMPTS = [
    "The town council met on Tuesday evening to decide what",
    "When the storm finally passed, the crew of the",
    "Scientists studying the deep ocean have found that the",
    "My grandmother kept a small wooden box under her",
    "The company said on Friday that its profits had",
    "To make a good loaf of bread at home,",
    "In the last minute of the game, the young",
    "The history of the printing press begins with a",
    "She had never seen the city at night, and",
    "The new law, which takes effect next year, will",
    "One of the hardest things about learning a language",
    "After three weeks on the road, the band was",
    "Doctors have long known that a lack of sleep",
    "The old house at the end of the street",
    "If you want to understand how computers store numbers,",
    "Farmers across the region are worried that this year's",
]
PROMPT_LENGTH = 8  # every prompt is truncated to this length, so none needs padding


class Metrics(NamedTuple):
    perplexity: float
    repetition: float
    diversity: float


def generate_continuations(
    model: Any, prompts: Tensor, length: int, seed: int, settings: dict[str, Any], progress_bar: Any
) -> Tensor:
    cached_step = CachedStep(model)

    def run_step(tokens: Tensor) -> Tensor:
        progress_bar.update()
        logits = cached_step(tokens)
        logits[:, model.config.eos_token_id] = -math.inf  # so that all texts have the same length
        return logits

    if "beam_width" in settings:
        beams = fs.beam_search(run_step, prompts, max_new_tokens=length, reorder=cached_step.reorder_cache, **settings)
        return beams.sequences[:, 0]
    return fs.generate(run_step, prompts, max_new_tokens=length, seed=seed, **settings)


def list_ngrams(text: list[int], n: int) -> list[tuple[int, ...]]:
    return [tuple(text[start : start + n]) for start in range(len(text) - n + 1)]


def compute_repetition(texts: list[list[int]]) -> float:
    """The fraction of 4-grams that occurred earlier in the same text."""
    ngrams = [list_ngrams(text, 4) for text in texts]
    return 1 - sum(len(set(text_ngrams)) for text_ngrams in ngrams) / sum(map(len, ngrams))


def compute_diversity(texts: list[list[int]]) -> float:
    """The number of distinct 2-grams divided by the number of 2-grams, over all texts."""
    ngrams = [ngram for text in texts for ngram in list_ngrams(text, 2)]
    return len(set(ngrams)) / len(ngrams)


@torch.no_grad()
def compute_perplexity(model: Any, tokens: Tensor, start: int) -> float:
    """The perplexity of the tokens from index `start` on, under the model's unfiltered distribution."""
    logprobs = [fs.logprobs(model(row[None, :-1]).logits[0, start - 1 :], row[start:]) for row in tokens]
    return math.exp(-torch.cat(logprobs).mean().item())


def write_plot(results: dict[str, Metrics], path: str) -> None:
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    titles = ("Perplexity (log scale)", "Repeated 4-grams", "Distinct 2-grams")
    columns = zip(*results.values(), strict=True)
    for axes, title, values in zip(figure.subplots(1, 3, sharey=True), titles, columns, strict=True):
        is_log_scale = title == titles[0]
        axes.bar_label(
            axes.barh(list(results), values, log=is_log_scale), fmt="{:.1f}" if is_log_scale else "{:.0%}", padding=3
        )
        axes.set(title=title, xlim=(1, 3 * max(values)) if is_log_scale else (0, 1.15), ylim=(len(results) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> dict[str, Metrics]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--prompts", type=int, default=len(PROMPTS), choices=range(1, len(PROMPTS) + 1), metavar="N")
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="strategies.png", help="the output path of the plot")
    args = parser.parse_args(argv)
    if args.max_new_tokens < 4:
        parser.error("--max-new-tokens must be at least 4, to count 4-grams")

    model, tokenizer = load_model(args.model)
    encoded = tokenizer(PROMPTS[: args.prompts]).input_ids
    prompts = torch.tensor([ids[:PROMPT_LENGTH] for ids in encoded], device=DEVICE)
    results, sample_texts = {}, {}
    with tqdm(total=len(STRATEGIES) * args.max_new_tokens, unit="step") as progress_bar:
        for name, settings in STRATEGIES.items():
            progress_bar.set_description(name)
            tokens = generate_continuations(model, prompts, args.max_new_tokens, args.seed, settings, progress_bar)
            texts = tokens[:, PROMPT_LENGTH:].tolist()
            results[name] = Metrics(
                compute_perplexity(model, tokens, PROMPT_LENGTH), compute_repetition(texts), compute_diversity(texts)
            )
            sample_texts[name] = tokenizer.decode(tokens[0])

    for name, text in sample_texts.items():
        print(f"{name}: {text!r}\n")
    print("| Strategy | Perplexity | Repetition | Diversity |\n|---|---:|---:|---:|")
    for name, metrics in results.items():
        print(f"| {name} | {metrics.perplexity:.1f} | {metrics.repetition:.1%} | {metrics.diversity:.1%} |")
    write_plot(results, args.plot)
    print(f"\nThe plot is in {args.plot}")
    return results


if __name__ == "__main__":
    main()
