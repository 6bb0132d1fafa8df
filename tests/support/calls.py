"""Every public call on tensors in one function, for the tests of compilers, transforms and CUDA graphs."""

import torch

import fastsample as fs

from .checks import pack_bitmask
from .rows import make_flat_logits

VOCAB_SIZE = 150


def make_call_inputs(batch_size, device="cpu"):
    logits = make_flat_logits(batch_size, VOCAB_SIZE, seed=batch_size).to(device)
    ids = torch.randint(VOCAB_SIZE - 1, (batch_size, 2), device=device)
    return logits, ids, torch.rand(batch_size, device=device) + 0.5, pack_bitmask(logits < 2)


def call_everything(logits, ids, temperature, bitmask):
    """The results are deterministic, although `multinomial` advances the generator."""
    settings = {"temperature": temperature, "top_k": 20, "top_p": 0.9, "bitmask": bitmask}
    settings["penalties"] = fs.Penalties(ids, repetition=1.2, presence=temperature)
    slots = torch.stack([logits, logits.flip(1), logits * 2], 1)
    draft = slots[:, 1:].argmax(2)
    one_hot = (logits == logits.amax(1, True)).float()
    kept = fs.kept_tokens(logits, top_k=9, top_p=0.9)
    return (
        fs.greedy(logits),
        fs.sample(logits, seed=2**63 + 5, position=ids[:, 0], **settings),
        fs.sample(logits[:, :-1], min_p=0.1, bias=(ids[:, :1], temperature[:, None]), seed=ids[:, 1], position=3),
        *fs.threshold(logits, **settings),
        fs.filter_logits(logits, **settings),
        fs.probs(logits, **settings),
        *fs.sample_with_logprobs(logits, top_n=2, seed=1, position=ids[:, 0], **settings),
        fs.logprobs(logits, ids, temperature=0.5),
        fs.entropy(logits, temperature=temperature),
        kept,
        *fs.logprobs_and_entropy(logits, kept[:, 1], kept=kept),
        fs.softmax(logits, temperature=0.7),
        fs.log_softmax(logits, temperature=temperature),
        *fs.topk(logits, 3),
        fs.multinomial(one_hot, 1),
        fs.multinomial(one_hot, 2, True),
        *fs.beam_step(slots, slots[:, :, 0], 4),
        *fs.verify_draft(slots, ids, seed=4, position=ids[:, 0], temperature=temperature),
        *fs.verify_draft(slots, draft, slots[:, 1:], seed=4, position=2, top_p=0.9, penalties=settings["penalties"]),
    )
