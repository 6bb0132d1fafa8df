"""Runs the GPU tests and the benchmarks within a time limit, and writes the results as JSON, Markdown and a plot."""

import argparse
import contextlib
import json
import re
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

from .cases import matrix
from .cases.case import is_fastsample
from .report import markdown
from .runner import machine, precompile, processes
from .runner.checkpoint import Checkpoint, remove_directories

DEFAULTS = {
    "cuda": {"minutes": 7.5, "timeout": 60.0, "seconds": 0.02},
    "cpu": {"minutes": 30.0, "timeout": 240.0, "seconds": 0.15},
}
# Upper bounds, as fractions of the time limit. Unfinished tests fail a run, so they have the largest.
COMPILE_FRACTION, TESTS_FRACTION = 0.3, 0.6


def parse_arguments(arguments, device):
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="*", choices=matrix.GROUPS, default=matrix.DEFAULT_GROUPS, help="default: all but untuned")
    add("--untuned", action="store_true", help="add the untuned group")
    add("--logits", nargs="+", default=[], metavar="FILE", help="also time logits saved by bench.record")
    add("--only", default="", metavar="REGEX", help="only the configurations whose names match, as in 'top-p, lm'")
    add("--skip-tests", action="store_true", help="do not run the GPU tests")
    add("--minutes", type=float, help="the time limit of the whole run (default: %(default)s)")
    add("--timeout", type=float, help="seconds for one measurement, including compilation (default: %(default)s)")
    add("--seconds", type=float, help="the duration of each measurement (default: %(default)s)")
    add("--commit", help="the commit to name in the results (default: from git)")
    add("--out", type=Path, metavar="STEM", help="the output path without a suffix (default: bench/results/DEVICE)")
    add("--render", type=Path, metavar="JSON", help="only render the page and the plot of an earlier run")
    parser.set_defaults(**DEFAULTS[device])
    options = parser.parse_args(arguments)
    options.groups = [*options.groups, *["untuned"] * options.untuned]
    try:
        configurations = matrix.list_configurations(device, options.groups, options.logits, options.only)
    except (OSError, ValueError, re.error) as error:
        parser.error(str(error))
    if not configurations:
        parser.error("--groups and --only select no configuration")
    return options, configurations


def build_records(configurations, checkpoint, bandwidth):
    """Return the JSON record of each configuration that has results."""
    results = {}
    for job, result in checkpoint.results.items():
        results.setdefault(job.configuration, {}).setdefault(job.implementation, {}).update(result)
    return [
        {
            "group": configuration.group,
            "configuration": configuration.to_dict(),
            "settings": configuration.case.settings,
            "read_seconds": configuration.byte_count / bandwidth,
            "implementations": results[str(configuration)],
        }
        for configuration in configurations
        if str(configuration) in results
    ]


def run_benchmarks(options, configurations, device, checkpoint_path):
    """Return the content of the JSON file. `checkpoint_path` names an empty file."""
    start, time_limit = time.monotonic(), 60 * options.minutes
    run = {"machine": machine.describe_machine(device, options.commit), "gpu_tests": "not run"}
    outcome = "interrupted"
    with contextlib.suppress(KeyboardInterrupt):
        if device == "cuda":
            print("Compiling the kernels", flush=True)
            compile_jobs = precompile.list_jobs(configurations, for_tests=not options.skip_tests)
            processes.run_in_parallel(compile_jobs, COMPILE_FRACTION * time_limit)
            if not options.skip_tests:
                run["gpu_tests"] = processes.run_gpu_tests(TESTS_FRACTION * time_limit)
        print(f"Timing {len(configurations)} configurations, {time.monotonic() - start:.0f} s into the run", flush=True)
        arguments = [f"--groups={','.join(options.groups)}", f"--only={options.only}", f"--seconds={options.seconds}"]
        arguments += [f"--logits={Path(path).resolve()}" for path in options.logits]
        outcome = processes.run_with_restarts(arguments, checkpoint_path, options.timeout, start + time_limit)
    records = build_records(configurations, Checkpoint(checkpoint_path), run["machine"]["bandwidth"])
    return run | {
        "outcome": outcome,
        "seconds": time.monotonic() - start,
        "planned_count": len(configurations),
        # The last record of an unfinished run may lack its fastest baseline.
        "records": records if outcome == "finished" else records[:-1],
    }


def main(arguments):
    device = matrix.get_default_device()
    options, configurations = parse_arguments(arguments, device)
    if options.render:
        run, stem = json.loads(options.render.read_text()), options.out or options.render.with_suffix("")
    else:
        command = shlex.join(["python", "-m", "bench", *map(remove_directories, arguments)])
        with tempfile.NamedTemporaryFile() as checkpoint_file:
            run = {"command": command} | run_benchmarks(options, configurations, device, checkpoint_file.name)
        device_name = "-".join(re.findall(r"\w+", run["machine"]["name"].lower()))
        stem = options.out or processes.ROOT / "bench" / "results" / device_name
    paths = markdown.write_report(run, stem)
    print(f"\n{markdown.format_summary(run)}\n\n{markdown.format_progress(run)}\nWrote", *paths)
    has_fastsample_failure = any(is_fastsample(name) for name, _ in markdown.group_failures(run))
    return int(has_fastsample_failure or run["outcome"] == "failed" or run["gpu_tests"] not in ("passed", "not run"))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the results are still written
    sys.exit(main(sys.argv[1:]))
