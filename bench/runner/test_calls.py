"""Every configuration of the matrix as a pytest-benchmark table. `python -m bench` runs this file in a subprocess."""

import functools
import signal

import pytest
import torch

from ..cases import matrix
from . import ranks
from .checkpoint import Checkpoint, Job
from .workload import Workload


class RoundClock:
    """pytest-benchmark's timer. It advances by each round's time per call, which on a GPU is not wall time."""

    seconds = 0.0

    def get_time(self):
        return self.seconds

    def run_round(self, time_round):
        self.seconds += time_round()


ROUND_CLOCK = RoundClock()
get_workload = functools.lru_cache(maxsize=1)(Workload)  # consecutive tests share their inputs


@functools.lru_cache(maxsize=1)
def get_binding(configuration, name):
    return get_workload(configuration).bind_and_check(name)


def is_device_usable():
    """Return False after an error that invalidated the CUDA context or left a graph capture unfinished."""
    if not torch.cuda.is_available():
        return True
    try:
        torch.rand(1, device="cuda").item()
    except Exception:
        return False
    return torch.cuda.current_stream() == torch.cuda.default_stream()


def pytest_generate_tests(metafunc):
    get_option = metafunc.config.getoption
    groups = list(filter(None, get_option("groups").split(",")))
    if not set(groups) <= set(matrix.GROUPS):
        raise pytest.UsageError(f"--groups takes any of {','.join(matrix.GROUPS)}, got {','.join(groups)}")
    device = matrix.get_default_device()
    jobs = [
        (configuration, name, clock)
        for configuration in matrix.list_configurations(device, groups, get_option("logits"), get_option("only"))
        for name in matrix.list_implementations(configuration)
        for clock in matrix.list_clocks(configuration, name)
    ]
    ids = [", ".join(map(str, job)).replace(", ", "/").replace(" + ", "+").replace(" ", "_") for job in jobs]
    metafunc.parametrize(("configuration", "name", "clock"), jobs, ids=[name.replace("=", "") for name in ids])


@pytest.fixture(scope="module")
def checkpoint(pytestconfig, tmp_path_factory):
    return Checkpoint(pytestconfig.getoption("checkpoint") or tmp_path_factory.mktemp("bench") / "checkpoint")


@pytest.fixture(autouse=True)
def measurement_timeout(pytestconfig):
    """SIGALRM has no handler, so it ends the process even if that is blocked outside Python."""
    signal.setitimer(signal.ITIMER_REAL, pytestconfig.getoption("measurement_timeout"))
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


@pytest.mark.benchmark(timer=ROUND_CLOCK.get_time, disable_gc=True)
def test_call(benchmark, request, tmp_path_factory, checkpoint, configuration, name, clock):
    job = Job(configuration.case.name, str(configuration), name, clock)
    if checkpoint.should_skip(job):
        pytest.skip("already timed, or the implementation failed earlier")
    checkpoint.record_result(job, {})
    try:
        if configuration.group == "sharded":
            trial = ranks.make_trial(configuration, name, tmp_path_factory.getbasetemp())
        else:
            binding, seconds = get_binding(configuration, name), request.config.getoption("seconds")
            trial = get_workload(configuration).make_trial(binding, clock, seconds)
        benchmark.group = f"{configuration} ({clock})"
        benchmark.extra_info.update(trial.metrics)
        benchmark.pedantic(ROUND_CLOCK.run_round, (trial.time_round,), rounds=trial.round_count)
    except Exception as error:
        # A rank that raised leaves the other one blocked in a collective.
        is_fatal = configuration.group == "sharded" or not is_device_usable()
        message = f"{type(error).__name__}: {error}"
        checkpoint.record_failure(job, message, is_fatal)
        if is_fatal and request.config.getoption("checkpoint"):
            request.session.shouldstop = "restarting after a fatal failure"
        raise
    if benchmark.enabled:
        checkpoint.record_result(job, {clock: benchmark.stats["median"], **trial.metrics})
