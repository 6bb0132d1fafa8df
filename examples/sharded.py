"""Samples from an output layer that is sharded across ranks, without gathering its logits.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded.py
"""

import os

import torch
import torch.distributed as dist

import fastsample as fs
import fastsample.distributed

VOCAB_SIZE, HIDDEN_SIZE, STEP_COUNT = 50_257, 16, 8
SETTINGS = {"top_k": 50, "top_p": 0.9, "seed": 7}


def main() -> None:
    use_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if use_gpus else "cpu")
    if use_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if use_gpus else "gloo")

    # A toy model, the same on every rank: a token's embedding times the output layer.
    generator = torch.Generator().manual_seed(0)
    embedding, lm_head = torch.randn(2, VOCAB_SIZE, HIDDEN_SIZE, generator=generator).to(device)
    shard_size = -(-VOCAB_SIZE // dist.get_world_size())
    vocab_start = dist.get_rank() * shard_size

    tokens = prompt = torch.tensor([[1], [2]], device=device)
    for position in range(STEP_COUNT):
        shard = embedding[tokens[:, -1]] @ lm_head[vocab_start : vocab_start + shard_size].T
        token = fastsample.distributed.sample(
            shard, vocab_start=vocab_start, vocab_size=VOCAB_SIZE, position=position, **SETTINGS
        )
        tokens = torch.cat([tokens, token[:, None]], 1)

    expected = fs.generate(
        lambda tokens: embedding[tokens[:, -1]] @ lm_head.T, prompt, max_new_tokens=STEP_COUNT, **SETTINGS
    )
    is_same = torch.equal(tokens, expected)
    print(f"rank {dist.get_rank()}: {tokens[0].tolist()}, same as unsharded: {is_same}\n", end="")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
