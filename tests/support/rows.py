"""Generators of `[row_count, vocab_size]` float32 logits, for tests and benchmarks."""

import math

import torch


def make_lm_logits(row_count, vocab_size, seed=0):
    """Zipf-distributed rows of varying entropy. As with a BPE tokenizer, probable tokens tend to have low ids."""
    generator = torch.Generator().manual_seed(seed)
    log_rank = torch.arange(1, vocab_size + 1).log()
    exponents = 1.2 + 0.9 * torch.rand(row_count, generator=generator)
    logits = torch.empty(row_count, vocab_size)
    for row, exponent in zip(logits, exponents, strict=True):
        ids_by_rank = (log_rank + 2 * torch.randn(vocab_size, generator=generator)).argsort()
        row[ids_by_rank] = 16 - exponent * log_rank + 0.3 * torch.randn(vocab_size, generator=generator)
    return logits


def make_flat_logits(row_count, vocab_size, seed=0):
    """Standard normal logits: a high-entropy distribution."""
    return torch.randn(row_count, vocab_size, generator=torch.Generator().manual_seed(seed))


def make_sorted_logits(row_count, vocab_size, seed=0):
    return make_lm_logits(row_count, vocab_size, seed).sort().values


def make_constant_logits(row_count, vocab_size, seed=0):
    return torch.zeros(row_count, vocab_size)


def make_masked_logits(row_count, vocab_size, seed=0):
    """About 20 finite logits per row, as under a grammar. The others are -inf."""
    logits = make_flat_logits(row_count, vocab_size, seed)
    allowed = torch.rand(row_count, vocab_size, generator=torch.Generator().manual_seed(seed + 1)) < 20 / vocab_size
    allowed[:, vocab_size // 2] = True
    return logits.masked_fill(~allowed, -math.inf)


LOGIT_GENERATORS = {
    "lm": make_lm_logits,
    "flat": make_flat_logits,
    "sorted": make_sorted_logits,
    "constant": make_constant_logits,
    "banned": make_masked_logits,
}
