"""A run's subprocesses: compilation, the GPU tests and the benchmarks. A crash or a hang does not end the run."""

import contextlib
import multiprocessing
import operator
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from .checkpoint import Checkpoint

ROOT = Path(__file__).parents[2]
PROCESS_COUNT = min(os.cpu_count(), 16)  # each process holds a CUDA context
BENCHMARK_ARGUMENTS = ["bench/runner/test_calls.py", "--benchmark-quiet", "--tb=short", "-p", "no:warnings"]
# Inductor's compile workers would compete with the timed process for the cores.
CHILD_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def run_in_parallel(jobs, timeout):
    """Call each job in a process pool. Exceptions are ignored, and jobs are terminated after `timeout` seconds."""
    with multiprocessing.get_context("spawn").Pool(PROCESS_COUNT) as pool:
        pool.map_async(operator.call, jobs, chunksize=1).wait(timeout)


def run_pytest(arguments, timeout):
    """Return the exit code, or None after `timeout` seconds. pytest's own subprocesses are killed with it."""
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | CHILD_ENVIRONMENT, start_new_session=True) as process:
        try:
            return process.wait(timeout)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def run_gpu_tests(timeout):
    """Return the outcome, as text for the report."""
    exit_code = run_pytest(["tests", "-m", "gpu", f"--numprocesses={PROCESS_COUNT}", "--dist=worksteal"], timeout)
    return {0: "passed", None: f"timed out after {timeout:.0f} s"}.get(exit_code, f"FAILED (exit code {exit_code})")


def run_with_restarts(arguments, checkpoint_path, timeout, deadline):
    """Run the benchmarks, and resume after each crash or hang. Return "finished", "timed out" or "failed"."""
    arguments = [
        *BENCHMARK_ARGUMENTS,
        *arguments,
        f"--checkpoint={checkpoint_path}",
        f"--measurement-timeout={timeout}",
    ]
    while True:
        previous_count = len(Checkpoint(checkpoint_path).results)
        exit_code = run_pytest(arguments, deadline - time.monotonic())
        checkpoint = Checkpoint(checkpoint_path)
        if exit_code is None:
            return "timed out"
        if job := checkpoint.running_job:
            is_timeout = exit_code == -signal.SIGALRM
            message = f"timed out after {timeout:g} s" if is_timeout else f"crashed with exit code {exit_code}"
            checkpoint.record_failure(job, message, is_fatal=True)
        elif exit_code in (0, 1) and checkpoint.results:  # 1 means that there were failures, none of them fatal
            return "finished"
        if len(checkpoint.results) == previous_count:
            return "failed"
