"""A continuous-batching engine around `fs.Sampler`. On a GPU, one CUDA graph samples for every mix of requests."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch
from hub_model import CachedStep, encode_prompt, load_model
from torch import Tensor

import fastsample as fs

type Request = tuple[list[int], fs.SamplingParams]  # a prompt and its parameters


def bind_sampling_step(sampler: fs.Sampler, logits: Tensor, slots: Tensor) -> Callable[[], fs.SamplerOutput]:
    """The returned function samples from the current contents of `logits` and `slots`."""
    if not logits.is_cuda:
        return lambda: sampler.sample_tokens(logits, slots)
    sampler.sample_tokens(logits, slots)  # compiles the kernels; every slot is -1, so no state changes
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = sampler.sample_tokens(logits, slots)
    return lambda: graph.replay() or output


@torch.no_grad()
def run_engine(model: Any, requests: list[Request], batch_size: int) -> Iterator[tuple[int, list[int]]]:
    """Yield each request's index and output as it finishes. Row r of the batch belongs to the request in slot r."""
    device, cached = model.device, CachedStep(model)
    sampler = fs.Sampler(model.config.vocab_size, batch_size, device=device)
    logits = torch.zeros(batch_size, sampler.vocab_size, device=device)
    slots = torch.full((batch_size,), -1, device=device)
    run_sampling_step = bind_sampling_step(sampler, logits, slots)
    waiting, running, cache_length = list(enumerate(requests)), {}, 0

    while waiting or running:
        while waiting and len(running) < batch_size:
            index, (prompt, params) = waiting.pop(0)
            running[sampler.add_request(params, prompt)] = index, list(prompt), cache_length

        # Each row reads one token a step. A row that is idle, or still in its prompt, is padding for the sampler.
        rows = [(0, 0, -1)] * batch_size
        for slot, (_, tokens, start) in running.items():
            position = cache_length - start
            rows[slot] = tokens[position], position, slot if position == len(tokens) - 1 else -1
        input_ids, positions, row_slots = torch.tensor(rows, device=device).split(1, dim=1)
        # The mask hides a row's earlier requests. A real engine would page its cache, and free their entries.
        mask = torch.arange(cache_length + 1, device=device) >= cache_length - positions
        cache = {cached.cache_keyword: cached.cache}
        logits.copy_(model(input_ids, attention_mask=mask.long(), position_ids=positions, **cache).logits[:, -1])
        slots.copy_(row_slots[:, 0])
        cache_length += 1

        output = run_sampling_step()
        for (_, _, slot), token, finished in zip(rows, output.tokens.tolist(), output.finished.tolist(), strict=True):
            if slot != -1:
                index, tokens, _ = running[slot]
                tokens.append(token)
                if finished:
                    sampler.remove_request(slot)
                    del running[slot]
                    yield index, tokens[len(requests[index][0]) :]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The sea", "In the kitchen, the cook", "Rain", "My dog likes"])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--max-tokens", type=int, default=24)
    parser.add_argument("--batch-size", type=int, default=2)
    args = parser.parse_args(argv)

    model, tokenizer = load_model(args.model)
    common = {"repetition_penalty": 1.2, "stop_token_ids": [tokenizer.eos_token_id], "max_tokens": args.max_tokens}
    requests = [
        (encode_prompt(tokenizer, prompt)[0].tolist(), fs.SamplingParams(top_p=0.9, seed=index, **common))
        for index, prompt in enumerate(args.prompts)
    ]
    for index, tokens in run_engine(model, requests, args.batch_size):
        text = tokenizer.decode([token for token in tokens if token != -1], skip_special_tokens=True)
        print(f"{args.prompts[index]!r} -> {text!r}")


if __name__ == "__main__":
    main()
