"""Jobs that fill the compilers' disk caches in parallel. A kernel that they miss is compiled on first use."""

import os
from functools import partial

import torch

import fastsample as fs

from ..cases import matrix
from ..cases.case import CONTROL, is_fastsample
from .processes import CHILD_ENVIRONMENT
from .workload import Workload


def list_jobs(configurations, for_tests):
    """Return picklable calls, slowest first. Calls that mostly share their kernels are in the same job."""
    baseline_calls, fastsample_calls = {}, {}
    for configuration in configurations:
        case, vocab_size = configuration.case, configuration.vocab_size
        for name in matrix.list_implementations(configuration) if configuration.group != "sharded" else ():
            if name == "compiled torch":
                job_calls = baseline_calls.setdefault((name, case), {})
            elif name == "vllm":
                # Its top-k and top-p kernel is slow to compile, and has one variant for each alignment.
                has_filter = "top_k" in case.settings or "top_p" in case.settings
                job_calls = baseline_calls.setdefault((name, has_filter, case.is_stateful, vocab_size % 16 == 0), {})
            elif is_fastsample(name) or name == CONTROL:
                job_calls = fastsample_calls.setdefault((case, vocab_size, configuration.dtype), {})
            else:
                continue
            job_calls[name, case, vocab_size, configuration.dtype, configuration.batch_size] = configuration, name
    jobs = [partial(run_calls, [*calls.values()]) for calls in (baseline_calls | fastsample_calls).values()]
    dtypes = (torch.bfloat16, torch.float32, torch.float16) if for_tests else ()
    return [partial(fs.warmup, matrix.DEFAULT_VOCAB_SIZE, dtype, "cuda", "all") for dtype in dtypes] + jobs


def run_calls(calls):
    """Run each `(configuration, implementation)` once, unchecked, on random logits."""
    os.environ.update(CHILD_ENVIRONMENT)
    for configuration, name in calls:
        shape = configuration.row_count, configuration.vocab_size
        try:
            logits = torch.randn(shape, dtype=configuration.dtype, device=configuration.device)
            workload = Workload(configuration, [logits])
            workload.run_first_call(name, workload.bind_implementation(name))
        except Exception as error:  # the measurement fails too, and the report lists it
            print(f"{configuration}, {name}: {type(error).__name__}: {error}"[:300], flush=True)
    torch.cuda.empty_cache()  # the processes share the GPU's memory
