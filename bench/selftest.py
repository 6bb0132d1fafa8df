"""Tests that the benchmarks are fair and survive failures. `./run tests` runs this file; `pytest bench` does not."""

import json
import os
import pickle
import signal
import time
from collections import namedtuple
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fastsample as fs
from tests.support import reference
from tests.support.checks import assert_distribution
from tests.support.rows import make_flat_logits, make_lm_logits

from . import tune
from .__main__ import main
from .cases import baselines, calls, filters, loops, matrix, sampling, serving, training
from .cases.case import CONTROL, Configuration, make_binder
from .report import markdown, targets
from .runner import precompile, processes, timing
from .runner.checkpoint import Checkpoint, Job
from .runner.workload import IncorrectResultError, Workload

VOCAB_SIZE = 2100  # above the largest k
SAMPLER_CASES = [serving.make_sampler_case(128, None), serving.make_sampler_case(128, 5)]
ALL_CASES = [*matrix.STATELESS_CASES, *calls.LARGE_K_CASES, *calls.MULTI_SAMPLE_CASES, *training.CASES, *SAMPLER_CASES]
ALL_CASES += filters.CASES


@pytest.fixture(autouse=True)
def two_inputs(monkeypatch):
    """Rotating more inputs would only add setup time."""
    monkeypatch.setattr(timing, "MAX_CALL_COUNT", 2)


def make_configuration(case, dtype=torch.float32, logits_kind="lm", vocab_size=VOCAB_SIZE):
    return Configuration("calls", case, logits_kind, 4, vocab_size, dtype, "cpu")


def get_case_name(case):
    return case.name


def check_implementations(configuration):
    """Raise `IncorrectResultError` unless every implementation agrees with the reference."""
    workload = Workload(configuration)
    names = [name for name in matrix.list_implementations(configuration) if name != "compiled torch"]  # slow to build
    assert len(names) >= 2
    for name in names:
        workload.bind_and_check(name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", ALL_CASES + matrix.list_extreme_cases(VOCAB_SIZE), ids=get_case_name)
def test_every_implementation_agrees_with_the_reference(case, dtype):
    if (case, dtype) == (calls.LOG_SOFTMAX, torch.bfloat16):
        pytest.skip("torch's CPU kernel is off by up to 3e-3 here; the CPU matrix times float32")
    check_implementations(make_configuration(case, dtype))


@pytest.mark.parametrize("vocab_size", [2, 16])
def test_short_row_implementations_agree_with_the_reference(vocab_size):
    for case in matrix.list_short_cases(vocab_size):
        check_implementations(replace(make_configuration(case, torch.bfloat16, "flat", vocab_size), group="short"))


@pytest.mark.parametrize("case", ALL_CASES, ids=get_case_name)
def test_each_check_rejects_the_result_of_another_row(case):
    def shift_result(call, *arguments):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.roll(1, 0), call(*arguments))

    def bind_incorrect(**arguments):
        bound = case.implementations["fastsample"](**arguments)
        return (partial(shift_result, bound[0]), None) if case.is_stateful else partial(shift_result, bound)

    # Most tokens are banned, so a token of one row is not valid for another.
    incorrect_case = replace(case, implementations={"fastsample": bind_incorrect})
    with pytest.raises(IncorrectResultError):
        Workload(make_configuration(incorrect_case, logits_kind="banned")).bind_and_check("fastsample")


@pytest.mark.slow
@pytest.mark.parametrize("case", [loops.GREEDY, loops.BEAM_SEARCH], ids=get_case_name)
def test_deterministic_loops_generate_the_same_tokens(case):
    pytest.importorskip("transformers")
    workload = Workload(make_configuration(case.make_variant("short", max_new_tokens=6)))
    first, *others = (workload.bind_implementation(name).calls[0]() for name in case.implementations)
    assert first.shape == (4, loops.PROMPT_LENGTH + 6)
    assert all(map(first.equal, others))


def test_every_timed_call_has_a_different_seed_or_position():
    def record_draw(logits, seed, position, **settings):
        draws.append((int(seed[0]), int(position[0])))

    draws = []
    case = replace(sampling.TOP_P, implementations={CONTROL: make_binder(record_draw)}, seeded=[CONTROL])
    workload = Workload(make_configuration(case), [torch.zeros(4, 8)])
    time_round = workload.make_timer(workload.bind_implementation(CONTROL), "eager", call_count=2)
    for _ in range(3):
        time_round()
    assert len(set(draws)) == len(draws) == 6


def test_the_path_of_a_graph_capture_is_checked_too(monkeypatch):
    def compute_softmax(input, temperature):
        is_forced = os.environ.get("FASTSAMPLE_BACKEND") == "triton"
        return torch.zeros_like(input) if is_forced else baselines.compute_softmax(input, temperature)

    monkeypatch.delenv("FASTSAMPLE_BACKEND", raising=False)
    case = replace(calls.SOFTMAX, implementations={"fastsample": make_binder(compute_softmax)})
    workload = Workload(make_configuration(case))
    workload.bind_and_check("fastsample")
    monkeypatch.setattr("bench.runner.workload.list_clocks", lambda configuration, name: ("graph",))
    with pytest.raises(IncorrectResultError):
        workload.bind_and_check("fastsample")
    assert "FASTSAMPLE_BACKEND" not in os.environ


def test_each_round_starts_from_the_initial_sampler_state():
    workload = Workload(make_configuration(SAMPLER_CASES[0], logits_kind="flat"))
    binding = workload.bind_implementation("fastsample")
    first_tokens, second_tokens = (binding.calls[0]()[0] for _ in range(2))
    assert not first_tokens.equal(second_tokens)
    tokens = []
    recording_binding = binding._replace(calls=[lambda: tokens.append(binding.calls[0]()[0])])
    workload.make_timer(recording_binding, "eager", call_count=2)()
    assert torch.stack(tokens).equal(torch.stack([first_tokens, second_tokens]))


def test_peak_memory_is_the_largest_simultaneous_allocation():
    ones = torch.ones(1000)
    peak_bytes = timing.measure_peak_bytes(lambda: (ones + 1).sum() + ones.double().sum(), "cpu")
    assert peak_bytes == pytest.approx(8000, abs=50)


@pytest.mark.parametrize("case", sampling.CASES[1:], ids=get_case_name)
def test_sampling_implementations_have_the_reference_distribution(case):
    torch.manual_seed(0)
    row = make_flat_logits(1, 80)[0]
    for name in matrix.list_implementations(make_configuration(case)):
        tokens = case.implementations[name](logits=row.expand(4000, -1), **case.settings)()
        assert_distribution(tokens, reference.compute_probs(row, **case.settings))


def test_the_verify_draft_baseline_has_the_target_distribution():
    torch.manual_seed(0)
    target, draft = make_flat_logits(2, 12), make_flat_logits(1, 12, seed=1).expand(8000, 1, -1)
    draft_tokens = fs.sample(draft, top_p=0.9)
    tokens, accepted = baselines.verify_draft(target.expand(8000, -1, -1), draft_tokens, draft, top_p=0.9)
    assert_distribution(tokens[:, 0], reference.compute_probs(target[0], top_p=0.9))
    assert_distribution(tokens[accepted == 1, 1], reference.compute_probs(target[1], top_p=0.9))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_configurations_have_distinct_names_and_are_in_group_order(device):
    configurations = matrix.list_configurations(device, matrix.GROUPS)
    assert len(set(map(str, configurations))) == len(configurations)
    group_indices = [matrix.GROUPS.index(configuration.group) for configuration in configurations]
    assert group_indices == sorted(group_indices)


def make_record(group, case, microseconds):
    """`microseconds` maps each implementation to its `(graph, eager)` times."""
    results = {name: {"graph": graph * 1e-6, "eager": eager * 1e-6} for name, (graph, eager) in microseconds.items()}
    configuration = make_configuration(case).to_dict()
    return {"group": group, "configuration": configuration, "read_seconds": 10e-6, "implementations": results}


def get_target_microseconds(record, device):
    return {limit.description: limit.seconds * 1e6 for limit in targets.list_target_limits(record, device)}


@pytest.mark.parametrize(("vllm_time", "expected"), [(100, 50), (30, 20)])
def test_a_record_is_compared_with_its_fastest_baseline_on_each_clock(vllm_time, expected):
    record = make_record(
        "sample", sampling.TOP_P, {"fastsample": (18, 60), "sort": (2000, 55), "vllm": (vllm_time, 58)}
    )
    assert get_target_microseconds(record, "cuda") == pytest.approx(
        {"25 µs on the host": 25, "8 µs + 1.2 reads": 20, "2x vllm": expected, "20x sort": 100}
    )
    run = {"machine": {"device": "cuda"}, "records": [record]}
    (loss,) = markdown.list_exceeded_limits(run, targets.list_baseline_limits)
    assert (loss["clock"], loss["limit"], loss["ratio"]) == ("eager", "sort", "1.09x")


@pytest.mark.parametrize(
    ("group", "case", "device", "expected"),
    [
        ("short", sampling.TOP_K, "cuda", {"2x sort": 20}),
        ("large-k", calls.LARGE_K_CASES[0], "cuda", {"2x torch": 30}),
        ("calls", calls.MULTI_SAMPLE_CASES[0], "cuda", {"2x torch": 30}),
        ("serving", SAMPLER_CASES[1], "cuda", {"2x sort": 20}),
        ("training", training.SOFTMAX, "cuda", {"1.5x torch": 100 / 1.5}),
        ("small", calls.SOFTMAX, "cuda", {"torch + 5 µs": 105}),
        ("small", sampling.TOP_K, "cpu", {"torch + 20% + 20 µs": 140}),
        ("untuned", calls.TOPK, "cuda", {}),
    ],
)
def test_targets_depend_on_the_group(group, case, device, expected):
    record = make_record(group, case, {"fastsample": (1, 1), "torch": (60, 100), "sort": (40, 200)})
    assert get_target_microseconds(record, device) == pytest.approx(expected)


def test_the_sweep_finds_the_fastest_shape_that_works():
    def time_shape(shape):
        return None if shape.chunk_count == 128 else shape.warp_count / shape.chunk_count

    current = namedtuple("Shape", "warp_count chunk_count")(8, 32)
    assert tune.find_fastest_shape(current, time_shape) == (1, 64)
    assert tune.find_fastest_shape(current, lambda shape: 1 if shape == current else 0.99) == current


@pytest.mark.slow
def test_parallel_jobs_that_fail_or_hang_do_not_block_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "PROCESS_COUNT", 1)
    processes.run_in_parallel([partial(int, "x"), partial(os.mkdir, tmp_path / "done")], timeout=60)
    assert (tmp_path / "done").exists()
    start = time.monotonic()
    processes.run_in_parallel([partial(time.sleep, 60)], timeout=0.1)
    assert time.monotonic() - start < 30


def test_precompile_jobs_can_be_pickled_and_run_each_shape_once(monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    gpu_jobs = precompile.list_jobs(matrix.list_configurations("cuda"), for_tests=True)
    assert len(pickle.loads(pickle.dumps(gpu_jobs))) == len(gpu_jobs)

    shapes = []
    bind = make_binder(lambda logits, tokens: shapes.append(logits.shape))
    base = make_configuration(replace(calls.LOGPROBS, implementations={"fastsample": bind, "torch": bind}))
    variants = [replace(base, logits_kind="flat"), replace(base, batch_size=8), replace(base, vocab_size=16)]
    for job in precompile.list_jobs([base, *variants], for_tests=False):
        job()
    assert shapes == [(4, VOCAB_SIZE), (8, VOCAB_SIZE), (4, 16)]
    assert not capsys.readouterr().out


def test_a_crash_excludes_an_implementation_from_its_call_and_two_exclude_a_peer(tmp_path, monkeypatch):
    def run_fake_pytest(arguments, timeout):
        checkpoint = Checkpoint(tmp_path / "checkpoint")
        for job in jobs:
            if not checkpoint.should_skip(job):
                checkpoint.record_result(job, {})
                if job.call != "c":
                    return 7
                checkpoint.record_result(job, {"eager": 1.0})
        return 0

    jobs = [Job(call, call + size, name, "eager") for call in "abc" for size in "12" for name in ("fastsample", "vllm")]
    monkeypatch.setattr(processes, "run_pytest", run_fake_pytest)
    assert processes.run_with_restarts([], tmp_path / "checkpoint", 1, time.monotonic() + 60) == "finished"
    results = Checkpoint(tmp_path / "checkpoint").results
    assert {(job.configuration, job.implementation): result.get("error") for job, result in results.items()} == {
        **{(size, name): "crashed with exit code 7" for size in ("a1", "b1") for name in ("fastsample", "vllm")},
        **{(size, "fastsample"): None for size in ("c1", "c2")},
    }


def pytest_configure():
    """Add failing baselines to `topk`, in a process that loads this file as a plugin."""

    def raise_error(input, k):
        raise RuntimeError(f"CUDA error in {__file__}\nand more")

    def wait_for_timeout(input, k):
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.setitimer(signal.ITIMER_REAL, 0.01)  # shortens a timeout that is set
        time.sleep(5)

    functions = {
        "hangs": wait_for_timeout,
        "raises": raise_error,
        "incorrect": lambda input, k: input.topk(k, 1, False),
    }
    calls.TOPK.implementations.update({name: make_binder(function) for name, function in functions.items()})


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    """Runs `python -m bench` with the failing baselines and recorded logits, and returns its JSON."""
    monkeypatch.setenv("PYTEST_PLUGINS", __name__)
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)  # it would disable pytest-benchmark
    monkeypatch.setattr(processes, "run_in_parallel", lambda jobs, timeout: None)
    monkeypatch.setattr(timing, "measure_bandwidth", lambda device: 1e10)
    torch.save(make_lm_logits(3, VOCAB_SIZE), tmp_path / "model.pt")

    def run_main(*arguments):
        files = ["--logits", str(tmp_path / "model.pt"), "--out", str(tmp_path / "run")]
        assert main(["--skip-tests", "--seconds", "0.01", "--groups", *files, *arguments]) == 0
        return json.loads((tmp_path / "run.json").read_text())

    return run_main


@pytest.mark.slow
def test_a_run_that_reaches_its_time_limit_writes_a_report(run_command):
    assert run_command("--minutes", "0")["outcome"] == "timed out"


@pytest.mark.slow
def test_the_command_survives_failing_baselines_and_reports_them(run_command, tmp_path):
    run = run_command("--commit", "abc1234", "--only", "^topk", "--timeout", "100")
    page = (tmp_path / "run.md").read_text(encoding="utf-8")
    assert (run["outcome"], [record["configuration"]["logits"] for record in run["records"]]) == (
        "finished",
        ["model", "model"],
    )
    assert all(0 < record["implementations"]["fastsample"]["eager"] < 1 for record in run["records"])
    assert {failure: len(names) for failure, names in markdown.group_failures(run).items()} == {
        ("hangs", "timed out after 100 s"): 1,
        ("raises", "RuntimeError: CUDA error in selftest.py"): 2,
        ("incorrect", "IncorrectResultError: the result disagrees with the reference"): 2,
    }
    assert tmp_path.name not in json.dumps(run) + page
    assert all(text in page for text in ("abc1234", "| topk |", "timed out after 100 s"))


@pytest.mark.slow
def test_stored_results_render_to_the_stored_pages(tmp_path):
    pytest.importorskip("matplotlib")
    paths = sorted((processes.ROOT / "bench" / "results").glob("*.json"))
    assert paths
    for path in paths:
        run = json.loads(path.read_text())
        assert markdown.format_page(run, f"{path.stem}.png") == path.with_suffix(".md").read_text(encoding="utf-8")
    assert markdown.write_report(run, tmp_path / "run")[-1] == tmp_path / "run.png"
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
