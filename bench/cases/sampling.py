"""The cases of `sample` and `greedy`."""

from functools import partial

import fastsample as fs

from . import baselines, checks, peers
from .case import Case, make_binder


def make_sampling_case(name, **settings):
    implementations = {"fastsample": make_binder(fs.sample), "fastsample unseeded": make_binder(fs.sample)}
    if "top_k" in settings:
        implementations["torch"] = make_binder(baselines.sample_by_topk)
    if "top_k" in settings or "top_p" in settings:
        implementations["sort"] = make_binder(baselines.sample_by_sort)
    else:
        implementations["torch"] = make_binder(baselines.sample_unsorted)
    implementations |= {"transformers": peers.bind_transformers, "flashinfer": peers.bind_flashinfer}
    if set(settings) <= {"temperature", "top_k"}:
        implementations["flashinfer logits"] = peers.bind_flashinfer_logits
    if "top_k" in settings:
        implementations["flashinfer cake"] = peers.bind_flashinfer_cake
    implementations["vllm"] = peers.bind_vllm
    return Case(name, implementations, checks.make_tokens_check, settings, seeded=("fastsample",))


def bind_greedy(logits, temperature):
    return partial(fs.greedy, logits)


GREEDY = Case(
    "greedy",
    {"fastsample": bind_greedy, "torch": make_binder(baselines.select_argmax), "vllm": peers.bind_vllm_greedy},
    partial(checks.make_tokens_check, seed=0, position=0),
    {"temperature": 0.0},
)
TEMPERATURE = make_sampling_case("temperature", temperature=0.8)
TOP_K = make_sampling_case("top-k", top_k=50)
TOP_K_TOP_P = make_sampling_case("top-k + top-p", top_k=50, top_p=0.9)
TOP_P = make_sampling_case("top-p", top_p=0.9)
MIN_P = make_sampling_case("min-p", min_p=0.05)
CASES = [GREEDY, TEMPERATURE, TOP_K, TOP_K_TOP_P, TOP_P, MIN_P]
LARGE_K_CASES = [make_sampling_case(f"top-k {top_k} + top-p", top_k=top_k, top_p=0.9) for top_k in (100, 1000)]
