"""The sampling contract in float64 NumPy: sort, truncate, Gumbel-max. It shares no code with the package."""

import numpy as np
import torch

GAMMA = 0x9E3779B97F4A7C15
ROW_STEP = 0x2545F4914F6CDD1D


def to_uint64(values):
    return np.array([int(value) % 2**64 for value in np.ravel(np.array(values, dtype=object))], dtype=np.uint64)


def multiply_rounds(state):
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    return (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)


def mix_bits(state):
    """SplitMix64's finalizer."""
    state = multiply_rounds(state)
    return state ^ state >> np.uint64(31)


def derive_stream(seed, position):
    return mix_bits(to_uint64(seed) + mix_bits(to_uint64(position) + np.uint64(GAMMA)))[:, None]


def compute_noise(seed, position, ids):
    """Exp(1) variates `[streams, ids]`: the chunk's minimum, plus a second variate unless the token is the argmin."""

    def hash_counters(counters):
        return multiply_rounds(derive_stream(seed, position) + counters * np.uint64(GAMMA))

    def to_exponential(bits):
        return -np.log1p((bits | np.uint64(2**63)).view(np.int64) / 2.0**63 * (1 - 2.0**-24))

    ids = np.asarray(ids, dtype=np.uint64)
    chunk_bits = hash_counters(ids | np.uint64(63))
    is_argmin = chunk_bits % np.uint64(64) == ids % np.uint64(64)
    excess = to_exponential(hash_counters(ids | np.uint64(2**30)))
    return to_exponential(chunk_bits) / 64 + np.where(is_argmin, 0.0, excess)


def to_float64(row):
    return row.detach().cpu().double().numpy() if isinstance(row, torch.Tensor) else np.asarray(row, dtype=np.float64)


def compute_kept_set(row, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """Return the kept ids by descending logit, and their unnormalized probabilities."""
    row = to_float64(row)
    ids = np.argsort(-row, kind="stable")
    row_max = row[ids[0]]
    ids = ids[row[ids] == np.inf] if row_max == np.inf else ids[row[ids] > -np.inf]
    if temperature == 0:
        return ids[:1], np.ones(1)
    if top_k is not None and top_k > 0:
        ids = ids[:top_k]
    with np.errstate(over="ignore"):
        unnormalized_probs = np.ones(len(ids)) if row_max == np.inf else np.exp((row[ids] - row_max) / temperature)
    kept_count = len(ids)
    if top_p is not None and top_p < 1:
        kept_count = np.searchsorted(unnormalized_probs.cumsum(), top_p * unnormalized_probs.sum() * (1 - 1e-12)) + 1
    if min_p:
        kept_count = min(kept_count, (unnormalized_probs >= min_p).sum())
    return ids[:kept_count], unnormalized_probs[:kept_count]


def compute_probs(row, **settings):
    ids, unnormalized_probs = compute_kept_set(row, **settings)
    probabilities = np.zeros(len(row))
    probabilities[ids] = unnormalized_probs / unnormalized_probs.sum()
    return probabilities


def sample_row(row, seed, position, **settings):
    """Return one token for each of several seeds or positions."""
    ids, unnormalized_probs = compute_kept_set(row, **settings)
    return ids[(unnormalized_probs / compute_noise(seed, position, ids)).argmax(1)]


def get_row_value(value, row_index):
    if isinstance(value, torch.Tensor):
        return value.reshape(-1)[row_index].item()
    return value[row_index] if isinstance(value, list) else value


def get_row_settings(settings, row_index):
    return {name: get_row_value(value, row_index) for name, value in settings.items()}


def sample_batch(logits, seed, position, **settings):
    """Return one token per row, as a flat list."""
    tokens = []
    for index, row in enumerate(logits.reshape(-1, logits.shape[-1])):
        row_seed = seed + index * ROW_STEP if isinstance(seed, int) else get_row_value(seed, index)
        row_position = get_row_value(position, index)
        tokens.append(int(sample_row(row, row_seed, row_position, **get_row_settings(settings, index))[0]))
    return tokens


def apply_adjustments(logits, bitmask=None, bias=None, penalties=None):
    """Return the `[B, V]` logits after the adjustments, in float32 as the contract specifies."""
    output = logits.detach().float().cpu().clone()
    banned = output == -np.inf
    if isinstance(bias, tuple):
        ids, values = (part.cpu() for part in bias)
        bias = torch.zeros_like(output)
        for row, column in (ids >= 0).nonzero():
            bias[row, ids[row, column]] = values[row, column]
    if bias is not None:
        output += bias.cpu()
        banned |= bias.cpu() == -np.inf
    for index, row in enumerate(output if penalties else ()):
        counts = torch.bincount(penalties.generated[index].cpu() + 1, minlength=len(row) + 1)[1:]
        seen = counts > 0
        if penalties.prompt is not None:
            seen |= torch.bincount(penalties.prompt[index].cpu() + 1, minlength=len(row) + 1)[1:] > 0
        repetition, presence, frequency = (get_row_value(value, index) for value in penalties[2:])
        row.copy_(torch.where(seen, torch.where(row > 0, row / repetition, row * repetition), row))
        row -= torch.where(counts > 0, presence + frequency * counts, 0)
    if bitmask is not None:
        allowed = np.unpackbits(bitmask.cpu().contiguous().numpy().view(np.uint8), 1, output.shape[1], "little")
        banned |= torch.from_numpy(allowed == 0)
    return output.masked_fill(banned, -np.inf)
