"""The cases of the drop-ins, the filters, logprobs, `beam_step` and `verify_draft`."""

from dataclasses import replace
from functools import partial

import torch

import fastsample as fs

from . import baselines, checks, peers
from .case import Case, make_binder, make_logits_argument

BEAM_WIDTH = DRAFT_LENGTH = 4
KEPT_SETTINGS = {"top_k": 50, "top_p": 0.9}


def make_input_argument(logits):
    return {"input": logits}


def make_weights_argument(logits):
    return {"input": logits.softmax(-1)}


def make_logprobs_arguments(logits):
    return {"logits": logits, "tokens": logits.argmax(-1)}


def make_kept_arguments(logits):
    kept = baselines.list_kept_tokens(logits, **KEPT_SETTINGS)
    return {"logits": logits, "tokens": kept[:, 0].contiguous(), "kept": kept}


def make_beam_arguments(logits):
    logits = logits.view(-1, BEAM_WIDTH, logits.shape[1])
    return {"logits": logits, "scores": -3 * torch.rand(logits.shape[:2], device=logits.device)}


def make_draft_arguments(logits):
    """The draft logits are the target logits plus Gaussian noise."""
    target = logits.view(-1, 2 * DRAFT_LENGTH + 1, logits.shape[1])[:, : DRAFT_LENGTH + 1].contiguous()
    draft = target[:, :-1] + 0.5 * torch.randn_like(target[:, :-1])
    return {"target_logits": target, "draft_tokens": fs.sample(draft, top_p=0.9), "draft_logits": draft}


def make_torch_case(name, baseline, make_check, make_arguments=make_logits_argument, **settings):
    """Compare the function `name` of fastsample with a plain torch baseline that does not sort."""
    implementations = {"fastsample": make_binder(getattr(fs, name)), "torch": make_binder(baseline)}
    return Case(name, implementations, make_check, settings, make_arguments)


def make_sort_case(name, baseline, make_check, make_arguments=make_logits_argument):
    """Compare the function `name` of fastsample, under top-p, with a baseline that sorts."""
    implementations = {"fastsample": make_binder(getattr(fs, name)), "sort": make_binder(baseline)}
    return Case(name, implementations, make_check, {"top_p": 0.9}, make_arguments)


# Division by 0.5 is exact, so torch's bfloat16 result can pass the same check as fastsample's.
SOFTMAX = make_torch_case(
    "softmax", baselines.compute_softmax, checks.make_softmax_check, make_input_argument, temperature=0.5
)
LOG_SOFTMAX = make_torch_case(
    "log_softmax", baselines.compute_log_softmax, checks.make_log_softmax_check, make_input_argument, temperature=0.5
)
TOPK = make_torch_case("topk", torch.topk, checks.make_topk_check, make_input_argument, k=50)
TOPK.implementations["flashinfer"] = peers.bind_flashinfer_topk
TOPK.implementations["flashinfer deterministic"] = partial(peers.bind_flashinfer_topk, deterministic=True)
MULTINOMIAL = make_torch_case(
    "multinomial", torch.multinomial, checks.make_multinomial_check, make_weights_argument, num_samples=1
)
THRESHOLD = make_sort_case("threshold", baselines.compute_threshold, checks.make_threshold_check)
FILTER_LOGITS = make_sort_case("filter_logits", baselines.filter_logits, checks.make_filter_logits_check)
PROBS = make_sort_case("probs", baselines.compute_probs, checks.make_probs_check)
KEPT_TOKENS = make_torch_case("kept_tokens", baselines.list_kept_tokens, checks.make_kept_tokens_check, **KEPT_SETTINGS)
LOGPROBS = make_torch_case("logprobs", baselines.compute_logprobs, checks.make_logprobs_check, make_logprobs_arguments)
KEPT_LOGPROBS = make_torch_case(
    "logprobs", baselines.compute_kept_logprobs, checks.make_logprobs_check, make_kept_arguments
).make_variant("kept")
BEAM_STEP = replace(
    make_torch_case(
        "beam_step", baselines.extend_beams, checks.make_beam_step_check, make_beam_arguments, n=2 * BEAM_WIDTH
    ),
    rows_per_sequence=BEAM_WIDTH,
)
VERIFY_DRAFT = replace(
    make_sort_case("verify_draft", baselines.verify_draft, checks.make_verify_draft_check, make_draft_arguments),
    seeded=("fastsample",),
    rows_per_sequence=2 * DRAFT_LENGTH + 1,
)

CASES = [
    *(SOFTMAX, LOG_SOFTMAX, TOPK, MULTINOMIAL),
    *(THRESHOLD, FILTER_LOGITS, PROBS, KEPT_TOKENS),
    *(LOGPROBS, KEPT_LOGPROBS, BEAM_STEP, VERIFY_DRAFT),
]
LARGE_K_CASES = [
    TOPK.make_variant(f"k={k}" if is_sorted else f"k={k}, unsorted", k=k, sorted=is_sorted)
    for k in (512, 2048)
    for is_sorted in (True, False)
]
MULTI_SAMPLE_CASES = [
    MULTINOMIAL.make_variant("4 with replacement", num_samples=4, replacement=True),
    MULTINOMIAL.make_variant("4 without replacement", num_samples=4),
]
SMALL_CASES = [
    SOFTMAX.make_variant("T=1", temperature=1.0),
    SOFTMAX,
    LOG_SOFTMAX,
    TOPK.make_variant("k=5", k=5),
    MULTINOMIAL,
]
