"""Speculative decoding: DistilGPT2 drafts a few tokens, and GPT-2 verifies them all in one forward pass."""

import argparse
from typing import Any

import torch
from hub_model import encode_prompt, load_model
from torch import Tensor

import fastsample as fs


def generate_speculatively(
    target: Any, draft_model: Any, prompt: Tensor, length: int, lookahead: int, use_rejection: bool, **settings: Any
) -> tuple[Tensor, float]:
    """Continue `prompt [1, L]` under a seed. Return the tokens and the acceptance rate.

    For brevity there is no KV cache. With one, truncate both models' caches to the accepted tokens.
    """
    tokens, accepted_count, drafted_count = prompt, 0, 0
    while (position := tokens.shape[1] - prompt.shape[1]) < length:
        draft, draft_logits = tokens, []
        for offset in range(lookahead):
            draft_logits.append(draft_model(draft, logits_to_keep=1).logits[:, -1])
            token = fs.sample(draft_logits[-1], position=position + offset, **settings)
            draft = torch.cat([draft, token[:, None]], 1)
        verified = fs.verify_draft(
            target(draft, logits_to_keep=lookahead + 1).logits,
            draft[:, -lookahead:],
            torch.stack(draft_logits, 1) if use_rejection else None,
            position=position,
            **settings,
        )
        count = int(verified.accepted)
        tokens = torch.cat([tokens, verified.tokens[:, : count + 1]], 1)
        accepted_count, drafted_count = accepted_count + count, drafted_count + lookahead
    return tokens[:, : prompt.shape[1] + length], accepted_count / drafted_count


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="The lighthouse keeper opened the door and")
    parser.add_argument("--target", default="openai-community/gpt2")
    parser.add_argument("--draft", default="distilbert/distilgpt2", help="must have the target's vocabulary")
    parser.add_argument("--max-new-tokens", type=int, default=32)
    parser.add_argument("--lookahead", type=int, default=4, help="tokens in each draft")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    if args.max_new_tokens < 1 or args.lookahead < 1:
        parser.error("--max-new-tokens and --lookahead must be at least 1")

    (target, tokenizer), (draft_model, _) = load_model(args.target), load_model(args.draft)
    prompt, settings = encode_prompt(tokenizer, args.prompt), {"temperature": 0.8, "top_p": 0.9, "seed": args.seed}
    expected = fs.generate(
        lambda tokens: target(tokens, logits_to_keep=1).logits[:, -1],
        prompt,
        max_new_tokens=args.max_new_tokens,
        **settings,
    )
    print(f"no draft: {tokenizer.decode(expected[0])!r}")
    for name, use_rejection in (("matching", False), ("rejection sampling", True)):
        tokens, acceptance_rate = generate_speculatively(
            target, draft_model, prompt, args.max_new_tokens, args.lookahead, use_rejection, **settings
        )
        print(f"{name}, {acceptance_rate:.0%} accepted: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    main()
