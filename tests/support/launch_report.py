"""Runs the launch code on a fake driver, and prints a JSON report: python -m tests.support.launch_report"""

import contextlib
import itertools
import json
from functools import partial
from unittest import mock

import torch

import fastsample as fs
from fastsample._triton.runtime.launch import Variant, bind_kernel, launch_kernels

from . import compiler
from .launch_hooks import HOOK_CASES, record_hook_calls
from .noise_probe import convert_bits_kernel

MARK = {"on_invalid": "mark"}
MODES = "raw", "tempered", "filtered"


def list_keywords(logits, is_adjusted):
    """Settings for each route, and a few batch-dependent values."""
    (batch_size, vocab_size), ids = logits.shape, torch.zeros(len(logits), 16, dtype=torch.int64)
    settings = [{"temperature": 0}, {"min_p": 0.1}, {"top_p": [0.5] * batch_size}, {"top_k": ids[:, 0]}]
    settings += [{"top_k": k, "top_p": 0.5} for k in (1, 16, 100 * batch_size)]
    adjustments = [
        {"bitmask": torch.zeros(vocab_size // 32 + 1, dtype=torch.int32), "bias": (ids[:, :1], logits[:, :1].float())},
        {"bias": logits[0].float(), "penalties": fs.Penalties(ids[:, :1], ids, ids[:, 0] + 1.0)},
    ]
    return [one | other | MARK for one in settings for other in (adjustments if is_adjusted else [{}])]


def call_sample(logits, is_adjusted):
    for keywords in list_keywords(logits, is_adjusted):
        fs.sample(logits, seed=2**40, position=len(logits), **keywords)
    if is_adjusted:
        prompt = torch.zeros(len(logits), 2, dtype=torch.int64)
        fs.generate(
            lambda tokens: logits, prompt, max_new_tokens=2, penalties=fs.Penalties(prompt, repetition=1.2), **MARK
        )


def call_filters(logits, is_adjusted):
    for keywords in list_keywords(logits, is_adjusted):
        for call in (fs.filter_logits, fs.probs, fs.threshold):
            call(logits, **keywords)


def call_logprobs(logits, is_adjusted):
    for keywords, mode in zip(list_keywords(logits, is_adjusted), itertools.cycle(MODES), strict=False):
        for top_n in (1, 100):
            fs.sample_with_logprobs(logits, top_n=top_n, mode=mode, **keywords)
    fs.logprobs_and_entropy(logits[:, None], torch.zeros(len(logits), 1, dtype=torch.int64), **MARK)


def call_softmax(logits, is_adjusted):
    for batch in (logits, logits[:1].expand(300 if len(logits) > 1 else 2, -1)):
        fs.softmax(batch, temperature=0.5)
        fs.log_softmax(batch, dtype=torch.float32, temperature=0.5)


def call_topk(logits, is_adjusted):
    for k, is_sorted in itertools.product((1, 16, 17, 100, 600, 2_000, 3_000), (False, True)):
        fs.topk(logits, min(k, logits.shape[1]), largest=is_sorted, sorted=is_sorted)


def call_multinomial(logits, is_adjusted):
    for count, replacement in itertools.product((1, 16, 17, 200), (False, True)):
        fs.multinomial(logits, count, replacement)


def call_beam(logits, is_adjusted):
    for n in (1, 200):
        fs.beam_step(logits[None], torch.zeros(1, len(logits)), n, **MARK)
    prompt, bias = torch.zeros(1, 2, dtype=torch.int64), torch.zeros(logits.shape[1]) if is_adjusted else None
    fs.beam_search(lambda tokens: logits, prompt, beam_width=len(logits), max_new_tokens=1, bias=bias)


def call_speculative(logits, is_adjusted):
    target, draft = logits[:, None].expand(-1, 3, -1), torch.zeros(len(logits), 2, dtype=torch.int64)
    for keywords in list_keywords(logits, is_adjusted)[-2:]:
        for draft_logits in (None, target[:, 1:]):
            fs.verify_draft(target, draft, draft_logits, **keywords)


def call_training(logits, is_adjusted):
    tokens = torch.zeros(len(logits), 3, dtype=torch.int64)
    lists = [fs.kept_tokens(logits, **list_keywords(logits, is_adjusted)[0] | {"top_k": k}) for k in (8, 100, 1_100)]
    for kept, scored in itertools.product((None, *lists), (tokens[:, 0], tokens)):
        leaf = logits.detach().requires_grad_()
        sum(result.sum() for result in fs.logprobs_and_entropy(leaf, scored, kept=kept, **MARK)).backward()


def call_sampler(logits, is_adjusted):
    sampler = fs.Sampler(logits.shape[1], len(logits))
    slots = [sampler.add_request(fs.SamplingParams(top_k=5, presence_penalty=1.0), [1], [2]) for _ in logits]
    for top_n, mode in itertools.product((None, 1, 100), MODES):
        sampler.sample_tokens(logits, slots, top_n=top_n, mode=mode)
    sampler.verify_draft(logits[:, None].expand(-1, 2, -1), slots, torch.zeros(len(logits), 1, dtype=torch.int64))


def call_extra_filters(logits, is_adjusted):
    filters = {"top_n_sigma": 1.0}, {"typical_p": 0.5}, {"eta_cutoff": 0.01}, {"xtc_probability": 0.5}
    for keywords, extra in itertools.product(list_keywords(logits, is_adjusted)[-2:], filters):
        fs.sample(logits, **keywords, **extra)


# The features to warm up, and the calls that must then compile nothing.
FEATURE_CALLS = {
    "sample": call_sample,
    "filters": call_filters,
    "logprobs": call_logprobs,
    "softmax": call_softmax,
    "topk": call_topk,
    "multinomial": call_multinomial,
    "beam": call_beam,
    "extra_filters": call_extra_filters,
    "speculative": call_speculative,
    "training": call_training,
    "sampler logprobs speculative": call_sampler,
    "adjustments sample": call_sample,
    "adjustments filters": call_filters,
    "adjustments logprobs": call_logprobs,
    "adjustments beam": call_beam,
    "adjustments speculative": call_speculative,
    "adjustments training": call_training,
}


def count_compilations(features, vocab_size):
    """The number of variants that `warmup` compiles, and the names of those that are compiled after it."""
    compiler.install_fake_driver("90")
    with compiler.patch_compiler() as compile_mock:
        fs.warmup(vocab_size, torch.bfloat16, "cpu", features.split())
        warmup_count = compile_mock.call_count
        # One aligned row, and a batch of unaligned rows.
        for logits in (torch.ones(1, vocab_size).bfloat16(), torch.ones(17, vocab_size + 1).bfloat16()[:, 1:]):
            FEATURE_CALLS[features](logits, "adjustments" in features)
    sources = [call.args[0] for call in compile_mock.call_args_list[warmup_count:]]
    return warmup_count, [f"{source.name} on {str(source.signature)[:20]}" for source in sources]


def report_launch_paths():
    """One small kernel is really compiled, so that the public launch call is Triton's."""
    driver, arguments = compiler.install_fake_driver("90"), (torch.zeros(32, dtype=torch.int64), torch.zeros(32))
    variant, report = Variant(convert_bits_kernel, (32,), 1, None, torch.device("cpu"), None), {}
    for name, context in (
        ("installed", contextlib.nullcontext()),
        ("untested", mock.patch("triton.__version__", "99.0")),
    ):
        with context:
            launch = partial(launch_kernels, {0: bind_kernel(variant, (3, 2, 1), arguments)}, {0: arguments})
        launch()
        report[name] = {"launch": driver.launches[-1], "is_public": driver.was_given_hooks}
        report[name]["hook_calls"] = {case: record_hook_calls(case, launch) for case in HOOK_CASES}
    return report


def main():
    compilations = {
        features: [count_compilations(features, vocab_size) for vocab_size in (256, 6_000, 33_000)]
        for features in FEATURE_CALLS
    }
    print(json.dumps({"compilations": compilations, "launch_paths": report_launch_paths()}))


if __name__ == "__main__":
    main()
