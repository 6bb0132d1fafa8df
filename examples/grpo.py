"""A few GRPO steps that reward capital letters. Rollouts use top-k and top-p, and training replays their kept sets."""

import argparse
from typing import Any, NamedTuple

import torch
from hub_model import DEVICE, CachedStep, encode_prompt, load_model
from torch import Tensor

import fastsample as fs

TEMPERATURE, TOP_K, TOP_P = 1.0, 50, 0.9
CLIP_RANGE, ENTROPY_BONUS = 0.2, 0.001


class Rollout(NamedTuple):
    sequences: Tensor  # [group, prompt + new]
    tokens: Tensor  # [group, new], and -100 after a row's EOS
    logprobs: Tensor  # [group, new]
    kept: Tensor  # [group, new, TOP_K]


@torch.no_grad()
def generate_rollout(model: Any, prompt: Tensor, length: int, eos_id: int, seed: int) -> Rollout:
    settings: dict[str, Any] = {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
    step, sequences, finished = CachedStep(model), prompt, torch.zeros_like(prompt[:, 0], dtype=torch.bool)
    tokens, logprobs, kept = [], [], []
    for position in range(length):
        logits = step(sequences)
        output = fs.sample_with_logprobs(logits, mode="filtered", seed=seed, position=position, **settings)
        kept.append(fs.kept_tokens(logits, **settings))
        tokens.append(output.tokens.masked_fill(finished, -100))
        logprobs.append(output.logprobs.masked_fill(finished, 0.0))
        sequences = torch.cat([sequences, output.tokens.masked_fill(finished, eos_id).unsqueeze(1)], 1)
        finished = finished | (output.tokens == eos_id)
    return Rollout(sequences, torch.stack(tokens, 1), torch.stack(logprobs, 1), torch.stack(kept, 1))


def compute_reward(text: str) -> float:
    return sum(character.isupper() for character in text) / max(len(text), 1)


def compute_grpo_loss(model: Any, rollout: Rollout, rewards: Tensor) -> tuple[Tensor, Tensor]:
    """Return the clipped loss, and each token's importance ratio."""
    logits = model(rollout.sequences[:, :-1], use_cache=False, logits_to_keep=rollout.tokens.shape[1]).logits
    # These logits differ from the rollout's in their last bits, so filtering them again could drop a sampled token.
    logprobs, entropy = fs.logprobs_and_entropy(
        logits, rollout.tokens, temperature=TEMPERATURE, kept=rollout.kept, inplace_backward=True
    )
    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-6)).unsqueeze(1)
    ratios = (logprobs - rollout.logprobs).exp()
    objectives = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)
    loss_mask = rollout.tokens >= 0
    return -(objectives + ENTROPY_BONUS * entropy)[loss_mask].mean(), ratios.detach()[loss_mask]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Write a slogan for a bakery.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--group", type=int, default=8, help="rollouts of the prompt in each step")
    parser.add_argument("--max-new-tokens", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument(
        "--bfloat16",
        action=argparse.BooleanOptionalAction,
        default=DEVICE.type == "cuda",
        help="run the model under autocast; the default on a GPU only, since most CPUs emulate bfloat16 slowly",
    )
    args = parser.parse_args(argv)
    if args.group < 2 or args.max_new_tokens < 1:
        parser.error("--group must be at least 2, and --max-new-tokens at least 1")

    model, tokenizer = load_model(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    prompt = encode_prompt(tokenizer, args.prompt).repeat(args.group, 1)
    for step in range(args.steps):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=args.bfloat16):
            rollout = generate_rollout(model, prompt, args.max_new_tokens, tokenizer.eos_token_id, seed=step)
        texts = tokenizer.batch_decode(rollout.sequences[:, prompt.shape[1] :], skip_special_tokens=True)
        rewards = torch.tensor([compute_reward(text) for text in texts], device=DEVICE)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=args.bfloat16):
            loss, ratios = compute_grpo_loss(model, rollout, rewards)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(
            f"step {step}: reward {rewards.mean():.3f}, loss {loss.item():.4f}, "
            f"ratio {ratios.mean():.3f} (from {ratios.min():.3f} to {ratios.max():.3f}), {texts[0]!r}"
        )


if __name__ == "__main__":
    main()
