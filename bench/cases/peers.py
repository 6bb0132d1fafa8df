"""Other libraries' samplers, from logits to token ids. Each `bind_*` function does the setup and returns the call."""

import functools
import importlib.util
import math
from functools import partial

import torch

from . import baselines

PACKAGE_DEVICES = {"transformers": ("cpu", "cuda"), "flashinfer": ("cuda",), "vllm": ("cuda",)}


def is_peer(implementation):
    """The first word of a peer's name is the name of its package, which is optional."""
    return implementation.split()[0] in PACKAGE_DEVICES


@functools.cache
def can_run(implementation, device):
    if not is_peer(implementation):
        return True
    package = implementation.split()[0]
    return device in PACKAGE_DEVICES[package] and importlib.util.find_spec(package) is not None


def _make_transformers_sampler(temperature=1.0, top_k=None, top_p=None, min_p=None):
    """Return the function that `model.generate` applies to float32 scores."""
    from transformers.generation import logits_process

    if temperature == 0:
        return partial(torch.argmax, dim=1)
    candidates = [
        (logits_process.TemperatureLogitsWarper, temperature, temperature != 1),
        (logits_process.TopKLogitsWarper, top_k, top_k),
        (logits_process.TopPLogitsWarper, top_p, top_p not in (None, 1)),
        (logits_process.MinPLogitsWarper, min_p, min_p),
    ]
    warpers = [warper_class(value) for warper_class, value, is_enabled in candidates if is_enabled]

    def sample_tokens(scores):
        for warper in warpers:
            scores = warper(None, scores)
        return scores.softmax(-1).multinomial(1).squeeze(1)

    return sample_tokens


def bind_transformers(logits, **settings):
    sample_tokens = _make_transformers_sampler(**settings)
    return lambda: sample_tokens(logits.float())


def bind_transformers_serving(logits, bitmask, penalties, top_n, temperature, top_k, top_p):
    """A logits processor has one value for the batch, so rows with equal settings are sampled together."""
    from transformers import RepetitionPenaltyLogitsProcessor

    apply_repetition = RepetitionPenaltyLogitsProcessor(penalties.repetition)
    rows_by_settings = {}
    for row, settings in enumerate(zip(temperature.tolist(), top_k.tolist(), top_p.tolist(), strict=True)):
        rows_by_settings.setdefault(settings, []).append(row)
    groups = [
        (torch.tensor(rows, device=logits.device), _make_transformers_sampler(*settings))
        for settings, rows in rows_by_settings.items()
    ]

    def run_step():
        scores = apply_repetition(penalties.generated, baselines.apply_bitmask(logits, bitmask).float())
        scores = baselines.apply_count_penalties(scores, penalties)
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        for rows, sample_tokens in groups:
            tokens.index_copy_(0, rows, sample_tokens(scores[rows]))
        return baselines.attach_logprobs(logits, tokens, top_n)

    return run_step


def _draw_philox_seed():
    """FlashInfer is given a seed, because it would otherwise read torch's generator during graph capture."""
    return int(torch.randint(2**31, ()))


def bind_flashinfer(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    from flashinfer import sampling

    rng_state = {"seed": _draw_philox_seed(), "offset": 0}
    if top_k and top_p:
        sample_tokens = partial(sampling.top_k_top_p_sampling_from_logits, top_k=top_k, top_p=top_p, **rng_state)
        return lambda: sample_tokens(logits if temperature == 1 else logits.float() / temperature)
    if top_k:
        sample_tokens = partial(sampling.top_k_sampling_from_probs, top_k=top_k, **rng_state)
    elif top_p:
        sample_tokens = partial(sampling.top_p_sampling_from_probs, top_p=top_p, **rng_state)
    elif min_p:
        sample_tokens = partial(sampling.min_p_sampling_from_probs, min_p=min_p, **rng_state)
    else:
        sample_tokens = partial(sampling.sampling_from_probs, **rng_state)
    return lambda: sample_tokens(sampling.softmax(logits, temperature))


def bind_flashinfer_logits(logits, temperature=1.0, top_k=None):
    """The functions that write no probabilities. `bind_flashinfer` already uses one for top-k with top-p."""
    from flashinfer import sampling

    if top_k:
        return bind_flashinfer(logits, temperature, top_k, top_p=1.0)
    sample_tokens = partial(sampling.sampling_from_logits, seed=_draw_philox_seed(), offset=0)
    return lambda: sample_tokens(logits.float() / temperature)


def bind_flashinfer_topk(input, k, sorted=True, deterministic=False):
    from flashinfer.topk import top_k

    return partial(top_k, input, k, sorted=sorted, deterministic=deterministic)


def bind_flashinfer_cake(logits, top_k, temperature=1.0, top_p=1.0):
    from flashinfer import cake_sampling, sampling

    route = cake_sampling.cake_sampling_route(torch.empty_like(logits, dtype=torch.float32), top_k)
    if route != "pipeline":  # the fallback would be timed under this name
        raise NotImplementedError(f"cake_sampling does not support this call ({route})")
    sample_tokens = partial(
        cake_sampling.top_k_top_p_sampling_from_probs, philox_seed=_draw_philox_seed(), philox_offset=0
    )
    return lambda: sample_tokens(sampling.softmax(logits, temperature), top_k, top_p)


def bind_vllm_greedy(logits, temperature):
    from vllm.v1.worker.gpu.sample.greedy_argmax import greedy_argmax

    return partial(greedy_argmax, logits)


def _bind_vllm_gumbel(slots, temperature):
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    positions = torch.zeros_like(slots, dtype=torch.int64)
    seeds = torch.randint_like(positions, 2**62)
    return partial(
        gumbel_sample, expanded_idx_mapping=slots, temperature=temperature, seed=seeds, pos=positions, is_drafting=False
    )


def bind_vllm(logits, temperature=1.0, top_k=None, top_p=None, min_p=None):
    """The Triton kernels that vLLM's sampler runs for seeded requests."""
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton, reserve_workspace
    from vllm.v1.worker.gpu.sample.gumbel import apply_temperature
    from vllm.v1.worker.gpu.sample.min_p import apply_min_p

    def expand_to_rows(value, dtype=torch.float32):
        return None if value is None else logits.new_full((len(logits),), value, dtype=dtype)

    slots = torch.arange(len(logits), dtype=torch.int32, device=logits.device)
    row_temperature, row_top_p, row_min_p = map(expand_to_rows, (temperature, top_p, min_p))
    row_top_k = expand_to_rows(top_k, torch.int32)
    sample_gumbel = _bind_vllm_gumbel(slots, row_temperature)
    if not (top_k or top_p or min_p):
        return partial(sample_gumbel, logits, apply_temperature=True)
    reserve_workspace(logits.device, *logits.shape)

    def run_step():
        scores = logits.to(torch.float32, copy=True)  # the kernels work in place
        if temperature != 1:
            apply_temperature(scores, slots, row_temperature)
        if min_p:
            apply_min_p(scores, slots, row_min_p)
        return sample_gumbel(apply_top_k_top_p_triton(scores, row_top_k, row_top_p), apply_temperature=False)

    return run_step


def bind_vllm_sampler(logits, penalties, top_n, temperature, top_k, top_p):
    """vLLM's step: penalties, temperature, top-k and top-p, Gumbel sampling, and logprobs with ranks.

    vLLM updates its token counts in a later kernel, outside its sampler. That kernel is not timed.
    """
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton, reserve_workspace
    from vllm.v1.worker.gpu.sample.gumbel import apply_temperature
    from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
    from vllm.v1.worker.gpu.sample.penalties import apply_penalties

    (batch_size, vocab_size), history = logits.shape, penalties.generated
    slots = torch.arange(batch_size, dtype=torch.int32, device=logits.device)
    counts = slots.new_zeros(logits.shape).scatter_add_(1, history, slots.new_ones(history.shape))
    penalty_arguments = {
        "expanded_idx_mapping": slots,
        "token_ids": torch.zeros_like(slots),  # read only for draft tokens
        "expanded_local_pos": torch.zeros_like(slots),
        "repetition_penalty": torch.full_like(temperature, penalties.repetition),
        "frequency_penalty": torch.full_like(temperature, penalties.frequency),
        "presence_penalty": torch.full_like(temperature, penalties.presence),
        "prompt_bin_mask": slots.new_zeros((batch_size, math.ceil(vocab_size / 32))),
        "output_bin_counts": counts,
    }
    top_k = top_k.masked_fill(top_k == 0, vocab_size).int()
    sample_gumbel = _bind_vllm_gumbel(slots, temperature)
    reserve_workspace(logits.device, batch_size, vocab_size)

    def run_step(logits):
        scores = logits.to(torch.float32, copy=True)
        apply_penalties(scores, **penalty_arguments)
        apply_temperature(scores, slots, temperature)
        tokens = sample_gumbel(apply_top_k_top_p_triton(scores, top_k, top_p), apply_temperature=False)
        if top_n is None:
            return (tokens,)
        ids, logprobs, *_ = compute_topk_scores(logits, top_n, tokens)  # column 0 is the sampled token
        return tokens, logprobs[:, 0], ids[:, 1:], logprobs[:, 1:]

    return run_step, None
