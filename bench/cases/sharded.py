"""The cases of `distributed.sample`, against an all-gather of the logits followed by `sample`."""

from functools import partial

import torch.distributed as dist

import fastsample as fs
import fastsample.distributed

from . import checks, sampling
from .case import Case

# torch 2.11, on which the GPU benchmarks also run, has only the second name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def _get_local_shard(logits):
    return logits.chunk(2, dim=1)[dist.get_rank()].contiguous()


def bind_sharded(logits, **settings):
    shard = _get_local_shard(logits)
    vocab_start = dist.get_rank() * shard.shape[1]
    return partial(
        fastsample.distributed.sample, shard, vocab_start=vocab_start, vocab_size=logits.shape[1], **settings
    )


def bind_gathered(logits, **settings):
    shard = _get_local_shard(logits)

    def gather_and_sample():
        shards = shard.new_empty(2, *shard.shape)
        _all_gather(shards.flatten(0, 1), shard)
        return fs.sample(shards.transpose(0, 1).flatten(1), **settings)

    return gather_and_sample


IMPLEMENTATIONS = {"fastsample": bind_sharded, "gather": bind_gathered}
CASES = [
    Case(f"sharded {case.name}", IMPLEMENTATIONS, checks.make_tokens_check, case.settings, seeded=(*IMPLEMENTATIONS,))
    for case in (sampling.GREEDY, sampling.TEMPERATURE, sampling.TOP_K_TOP_P, sampling.TOP_P)
]
