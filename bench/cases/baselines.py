"""Each call in plain torch: batched, in float32, with no host synchronization and no redundant pass."""

import math

import torch
from torch.nn.functional import pad


def apply_temperature(logits, temperature):
    return logits.float() if isinstance(temperature, float) and temperature == 1 else logits.float() / temperature


def truncate_sorted(sorted_logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """Return unnormalized probabilities, 0 outside the kept set. A per-row setting is a `[B, 1]` tensor."""
    scores = apply_temperature(sorted_logits[..., :top_k] if isinstance(top_k, int) else sorted_logits, temperature)
    if isinstance(top_k, torch.Tensor):
        scores = scores.masked_fill(torch.arange(scores.shape[-1], device=scores.device) >= top_k, -math.inf)
    probs = scores.softmax(-1)
    if top_p is not None:
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= top_p, 0)
    if min_p is not None:
        probs = probs.masked_fill(probs < min_p * probs[..., :1], 0)
    return probs


def sort_and_truncate(logits, **settings):
    # Sorting before the cast halves the number of radix passes for 16-bit logits.
    sorted_logits, ids = logits.sort(dim=-1, descending=True, stable=True)
    probs = truncate_sorted(sorted_logits, **settings)
    return probs, ids[..., : probs.shape[-1]]


def sample_by_sort(logits, **settings):
    probs, ids = sort_and_truncate(logits, **settings)
    return ids.gather(-1, probs.multinomial(1)).squeeze(-1)


def sample_by_topk(logits, top_k, **settings):
    sorted_logits, ids = logits.topk(top_k)
    return ids.gather(-1, truncate_sorted(sorted_logits, **settings).multinomial(1)).squeeze(-1)


def sample_unsorted(logits, temperature=1.0, min_p=None):
    probs = apply_temperature(logits, temperature).softmax(-1)
    if min_p is not None:
        probs = probs.masked_fill(probs < min_p * probs.amax(-1, True), 0)
    return probs.multinomial(1).squeeze(-1)


def select_argmax(logits, temperature):
    return logits.argmax(-1)


def compute_softmax(input, temperature=1.0):
    return torch.softmax(input if temperature == 1 else input / temperature, -1)


def compute_log_softmax(input, temperature):
    return torch.log_softmax(input / temperature, -1)


def compute_threshold(logits, **settings):
    probs, ids = sort_and_truncate(logits, **settings)
    last_id = ids.gather(-1, (probs > 0).sum(-1, keepdim=True) - 1)
    return logits.gather(-1, last_id).squeeze(-1), last_id.squeeze(-1)


def filter_logits(logits, **settings):
    probs, ids = sort_and_truncate(logits, **settings)
    return logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).scatter_(-1, ids, probs == 0), -math.inf)


def compute_probs(logits, **settings):
    probs, ids = sort_and_truncate(logits, **settings)
    return probs.new_zeros(logits.shape).scatter_(-1, ids, probs / probs.sum(-1, keepdim=True))


def list_kept_tokens(logits, top_k, **settings):
    sorted_logits, ids = logits.topk(top_k)
    return ids.masked_fill_(truncate_sorted(sorted_logits, **settings) == 0, -1)


def compute_logprobs(logits, tokens):
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def compute_kept_logprobs(logits, tokens, kept):
    kept_logits = logits.gather(-1, kept.clamp_min(0)).masked_fill(kept < 0, -math.inf)
    column = (kept == tokens.unsqueeze(-1)).max(-1).indices
    return compute_logprobs(kept_logits, column)


def compute_logprobs_and_entropy(logits, tokens):
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    return logprobs.gather(-1, tokens.unsqueeze(-1)).squeeze(-1), -(logprobs.exp() * logprobs).sum(-1)


def extend_beams(logits, scores, n):
    top_scores, indices = logits.log_softmax(-1, dtype=torch.float32).add_(scores.unsqueeze(-1)).flatten(1).topk(n)
    return top_scores, indices // logits.shape[-1], indices % logits.shape[-1]


def verify_draft(target_logits, draft_tokens, draft_logits, **settings):
    p, q = compute_probs(target_logits, **settings), compute_probs(draft_logits, **settings)
    ratio = (p.gather(2, draft_tokens.unsqueeze(2)) / q.gather(2, draft_tokens.unsqueeze(2))).squeeze(2)
    accepted = (torch.rand_like(ratio) < ratio).cumprod(1).sum(1)
    sequences, draft_length = torch.arange(len(p), device=p.device), q.shape[1]
    rejected_q = q[sequences, accepted.clamp_max(draft_length - 1)] * (accepted < draft_length).unsqueeze(1)
    last_token = (p[sequences, accepted] - rejected_q).clamp_min_(0).multinomial(1)
    tokens = pad(draft_tokens, (0, 1)).scatter_(1, accepted.unsqueeze(1), last_token)
    return tokens.masked_fill_(torch.arange(draft_length + 1, device=p.device) > accepted.unsqueeze(1), -1), accepted


def apply_bitmask(logits, bitmask):
    bits = bitmask.unsqueeze(-1) >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
    return logits.masked_fill(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def sample_adjusted(logits, bitmask=None, bias=None, **settings):
    """Top-k sampling with either a bitmask or a sparse bias."""
    if bias is None:
        return sample_by_topk(apply_bitmask(logits, bitmask), **settings)
    ids, values = bias
    return sample_by_topk(logits.scatter_add(1, ids, values.to(logits.dtype)), **settings)


def apply_count_penalties(scores, penalties):
    """Subtract the presence and frequency penalties in place."""
    history = penalties.generated
    scores.scatter_(1, history, scores.gather(1, history) - penalties.presence)
    return scores.scatter_add_(1, history, scores.new_full(history.shape, -penalties.frequency))


def attach_logprobs(logits, tokens, top_n):
    if top_n is None:
        return (tokens,)
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    top_logprobs, top_tokens = logprobs.topk(top_n)
    return tokens, logprobs.gather(1, tokens.unsqueeze(1)).squeeze(1), top_tokens, top_logprobs


def run_serving_step(logits, penalties, top_n, temperature, top_k, top_p, bitmask=None):
    scores = logits.to(torch.float32, copy=True) if bitmask is None else apply_bitmask(logits, bitmask).float()
    repeated = scores.gather(1, penalties.generated)
    repeated = torch.where(repeated > 0, repeated / penalties.repetition, repeated * penalties.repetition)
    scores = apply_count_penalties(scores.scatter_(1, penalties.generated, repeated), penalties)
    is_greedy = temperature == 0
    tokens = sample_by_sort(
        scores,
        temperature=temperature.masked_fill(is_greedy, 1).unsqueeze(1),
        top_k=top_k.masked_fill(top_k == 0, logits.shape[1]).masked_fill_(is_greedy, 1).unsqueeze(1),
        top_p=top_p.unsqueeze(1),
    )
    return attach_logprobs(logits, tokens, top_n)
