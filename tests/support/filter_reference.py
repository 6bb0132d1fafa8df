"""The definitions of the extra filters and of DRY, applied literally to one sorted row in float64."""

import math

import torch


def compute_reference_probs(row, temperature=1.0, filter_order="sequential", **settings):
    """The distribution of one row's draw. `settings` are the filters of `sample`."""
    logits, ids = row.cpu().double().sort(descending=True, stable=True)
    is_kept, get = logits > -math.inf, settings.get

    def compute_probs(is_kept, divisor=1.0 if filter_order == "temperature_last" else temperature):
        if divisor == 0:
            return (is_kept & (is_kept.cumsum(0) == 1)).double()
        return (logits / divisor).masked_fill(~is_kept, -math.inf).softmax(0)

    if temperature == 0 and filter_order != "temperature_last":
        is_kept = compute_probs(is_kept) > 0
    if get("top_n_sigma", math.inf) < math.inf:
        is_kept &= logits >= logits[0] - get("top_n_sigma") * logits[logits.isfinite()].std(correction=0)
    whole_row = compute_probs(is_kept)
    if get("top_k", 0) > 0:
        is_kept[get("top_k") :] = False
    if get("top_p", 1) < 1:
        probs = whole_row if filter_order == "joint" else compute_probs(is_kept)
        is_kept &= probs.cumsum(0) - probs < get("top_p")
    probs = compute_probs(is_kept)
    is_kept &= probs >= get("min_p", 0) * probs[0]
    if get("typical_p", 1) < 1:
        probs = compute_probs(is_kept)
        distances, order = (-probs.log() - torch.special.entr(probs).sum()).abs().sort()
        is_kept[order[distances > distances[(probs[order].cumsum(0) < get("typical_p")).sum()]]] = False
    probs = compute_probs(is_kept)
    is_kept &= probs >= min(get("epsilon_cutoff", 0), probs.max())
    probs, eta = compute_probs(is_kept), get("eta_cutoff", 0)
    is_kept &= probs >= min(eta, math.sqrt(eta) * math.exp(-torch.special.entr(probs).sum()))

    is_top_choice = is_kept & (compute_probs(is_kept) >= get("xtc_threshold", 0.1))
    after_xtc = is_kept & ~(is_top_choice & (is_top_choice.cumsum(0) < is_top_choice.sum()))
    mixture = compute_probs(is_kept, temperature).lerp(compute_probs(after_xtc, temperature), get("xtc_probability", 0))
    return torch.zeros_like(mixture).index_copy(0, ids, mixture)


def compute_reference_dry(tokens, multiplier, base=1.75, allowed_length=2, sequence_breaker_ids=(), last_n=1024):
    """A dict from token id to bias."""
    tokens = [token for token in tokens if token != -1]
    tokens, biases = tokens[max(len(tokens) - last_n, 0) :], {}
    for end, token in enumerate(tokens):
        length = 0
        while length < end and tokens[end - 1 - length] == tokens[-1 - length] not in sequence_breaker_ids:
            length += 1
        if length >= allowed_length and token not in sequence_breaker_ids and multiplier:
            biases[token] = min(biases.get(token, 0), max(-multiplier * base ** (length - allowed_length), -1e30))
    return biases
