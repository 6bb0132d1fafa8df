"""The cases of `sample` under each extra filter, beside transformers' processor or plain torch and then a draw."""

import math
from functools import partial

import torch

import fastsample as fs
from tests.support.filter_reference import compute_reference_dry, compute_reference_probs

from . import baselines
from .case import Case, make_binder

HISTORY_LENGTH = 1024
WARPER_NAMES = {"typical_p": "Typical", "epsilon_cutoff": "Epsilon", "eta_cutoff": "Eta"}


def bind_transformers(logits, **settings):
    import transformers

    [(name, value)] = settings.items()
    options = {"device": logits.device} if name == "eta_cutoff" else {}
    warper = getattr(transformers, f"{WARPER_NAMES[name]}LogitsWarper")(value, **options)
    return lambda: baselines.sample_unsorted(warper(None, logits.float()))


def sample_within_sigma(logits, top_n_sigma):
    """For finite logits only, which saves masking the others."""
    scores = logits.float()
    floor = scores.amax(1, True) - top_n_sigma * scores.std(1, correction=0, keepdim=True)
    return baselines.sample_unsorted(scores.masked_fill(scores < floor, -math.inf))


def sample_with_xtc(logits, xtc_probability, xtc_threshold):
    probs = logits.float().softmax(1)
    top_probs, ids = probs.topk(int(1 / xtc_threshold) + 1)
    is_dropped = (top_probs[:, 1:] >= xtc_threshold) & (torch.rand_like(probs[:, :1]) < xtc_probability)
    return probs.scatter_(1, ids[:, :-1], top_probs[:, :-1].masked_fill(is_dropped, 0)).multinomial(1).squeeze(1)


def sample_in_order(logits, filter_order, temperature, top_k, top_p):
    sorted_logits, ids = logits.topk(top_k)
    if filter_order == "joint":
        probs = (logits.float() / temperature).softmax(1).gather(1, ids)
        weights = probs.masked_fill(probs.cumsum(1) - probs >= top_p, 0)
    else:
        weights = baselines.truncate_sorted(sorted_logits, top_p=top_p).pow(1 / temperature)
    return ids.gather(1, weights.multinomial(1)).squeeze(1)


def make_history_arguments(logits):
    """Each history repeats its first 100 tokens at its end."""
    token_ids = torch.randint(logits.shape[1], (len(logits), HISTORY_LENGTH), device=logits.device)
    token_ids[:, -100:] = token_ids[:, :100]
    return {"logits": logits, "token_ids": token_ids}


def sample_with_dry(logits, token_ids, multiplier, **seeding):
    return fs.sample(logits, bias=fs.compute_dry_bias(token_ids, multiplier=multiplier), **seeding)


def sample_with_dry_in_torch(logits, token_ids, multiplier, max_length=50):
    """Matches are cut off at `max_length`, as is usual, where the penalty already amounts to a ban."""
    windows = torch.nn.functional.pad(token_ids, (max_length, 0), value=-1).unfold(1, max_length, 1)
    lengths = (windows[:, :-1] == windows[:, -1:]).flip(2).cumprod(2, dtype=torch.int32).sum(2)
    penalties = torch.where(lengths >= 2, multiplier * 1.75 ** (lengths - 2), 0.0)
    dense = torch.zeros_like(logits, dtype=torch.float32).scatter_reduce_(1, token_ids, penalties, "amax")
    return baselines.sample_unsorted(logits - dense)


def make_support_check(logits, seed, position, token_ids=None, multiplier=None, **settings):
    """Every token has a probability above 0 under the reference."""
    logits = logits.to(torch.float64, copy=True)
    for row, tokens in zip(logits, [] if token_ids is None else token_ids.tolist(), strict=False):
        for token, bias in compute_reference_dry(tokens, multiplier).items():
            row[token] += bias
    probs = torch.stack([compute_reference_probs(row, **settings) for row in logits])
    return lambda actual, _: (probs.gather(1, actual.unsqueeze(1)) > 0).all()


def make_filter_case(name, baseline=None, **settings):
    compared = {"transformers": bind_transformers} if baseline is None else {"torch": make_binder(baseline)}
    implementations = {"fastsample": make_binder(fs.sample), **compared}
    return Case(name, implementations, make_support_check, settings, seeded=("fastsample",))


make_order_case = partial(make_filter_case, baseline=sample_in_order, temperature=0.8, top_k=40, top_p=0.95)
CASES = [
    make_filter_case("top-n-sigma", sample_within_sigma, top_n_sigma=1.0),
    make_filter_case("typical-p", typical_p=0.9),
    make_filter_case("epsilon", epsilon_cutoff=3e-4),
    make_filter_case("eta", eta_cutoff=3e-4),
    make_filter_case("XTC", sample_with_xtc, xtc_probability=0.5, xtc_threshold=0.1),
    Case(
        "DRY",
        {"fastsample": make_binder(sample_with_dry), "torch": make_binder(sample_with_dry_in_torch)},
        make_support_check,
        {"multiplier": 0.8},
        make_history_arguments,
        seeded=("fastsample",),
    ),
    make_order_case("joint order", filter_order="joint"),
    make_order_case("temperature last", filter_order="temperature_last"),
]
