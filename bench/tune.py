"""Sweeps the launch table on the current GPU, and prints the fastest entries."""

import argparse
import functools
import os
import pprint
import statistics
import sys

from .cases import calls, matrix, sampling, serving, training
from .runner import timing
from .runner.workload import Workload

# The kernels need at least 8 chunks per warp.
CANDIDATES = [
    {"warp_count": warp_count, "chunk_count": chunk_count}
    for warp_count in (1, 2, 4, 8)
    for chunk_count in (32, 64, 128)
    if chunk_count >= 8 * warp_count
]
KERNEL_CASES = {
    "reduce": [sampling.TEMPERATURE, sampling.TOP_P],
    "adjusted reduce": [serving.SERVING_STEP],
    "write": [calls.PROBS, calls.FILTER_LOGITS],
    "gradient": [training.LOGPROBS_AND_ENTROPY],
}
MIN_GAIN = 0.02  # a smaller gain is within the noise
NO_GPU_MESSAGE = (
    "No CUDA GPU was found, and the launch table applies only to one. "
    "To test the sweep on small inputs, set FASTSAMPLE_BACKEND=triton and TRITON_INTERPRET=1."
)


def find_fastest_shape(current, time_shape):
    """Return the fastest launch shape. `time_shape(shape)` returns seconds, or None if that shape failed."""
    candidates = (current._replace(**fields) for fields in CANDIDATES)
    times = {shape: time_shape(shape) for shape in dict.fromkeys([current, *candidates])}
    fastest = min(filter(times.get, times), key=times.get, default=None)
    if fastest is None:
        sys.exit("Every launch shape failed, so the cause is not the table. Run the tests.")
    return current if times[current] and times[fastest] > (1 - MIN_GAIN) * times[current] else fastest


def time_workloads(table, kernel, workloads, seconds, shape):
    """Set `table[kernel]` to `shape`, then check and time each workload. Return the geometric mean of the times."""
    from fastsample._triton.runtime.plan import get_plan

    table[kernel], times = shape, []
    get_plan.cache_clear()  # a cached plan holds the previous shape
    try:
        for workload in workloads:
            clock = matrix.list_clocks(workload.configuration, "fastsample")[-1]
            trial = workload.make_trial(workload.bind_and_check("fastsample"), clock, seconds)
            times.append(timing.measure_median(trial.time_round, trial.round_count))
    except Exception as error:
        print(f"{kernel}: {shape}  {type(error).__name__}: {error}"[:200], flush=True)
        return None
    print(f"{kernel}: {shape} ", *(f"{time * 1e6:9,.1f}" for time in times), "µs", flush=True)
    return statistics.geometric_mean(times)


def main():
    device = matrix.get_default_device()
    parser = argparse.ArgumentParser("python -m bench.tune", description=__doc__)
    parser.add_argument("--kernels", nargs="+", choices=KERNEL_CASES, default=list(KERNEL_CASES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 64, 1024] if device == "cuda" else [1])
    # Shorter rows fit in registers, and do not use the table.
    parser.add_argument("--vocab", type=int, default=matrix.DEFAULT_VOCAB_SIZE if device == "cuda" else 10_000)
    parser.add_argument("--seconds", type=float, default=0.05, help="the duration of each measurement")
    options = parser.parse_args()
    if device != "cuda":
        if (os.environ.get("FASTSAMPLE_BACKEND"), os.environ.get("TRITON_INTERPRET")) != ("triton", "1"):
            sys.exit(NO_GPU_MESSAGE)
        print("Running in Triton's interpreter: these times do not predict a GPU's.")
    from fastsample._triton.runtime.shapes import SHAPES

    for kernel in options.kernels:
        # Training is timed eagerly, so it needs enough rows for the device time to exceed the host time.
        group, batches = ("training", [4 * max(options.batches)]) if kernel == "gradient" else ("tune", options.batches)
        configurations = matrix.make_grid(device, group, KERNEL_CASES[kernel], batches, vocab_sizes=[options.vocab])
        print(f"\n{kernel}, timed on", *configurations, sep="\n  ")
        workloads = list(map(Workload, configurations))
        time_shape = functools.partial(time_workloads, SHAPES, kernel, workloads, options.seconds)
        SHAPES[kernel] = find_fastest_shape(SHAPES[kernel], time_shape)
    print("\nFor fastsample/_triton/runtime/shapes.py:\n\nSHAPES =", pprint.pformat(SHAPES, sort_dicts=False))


if __name__ == "__main__":
    main()
