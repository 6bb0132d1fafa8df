"""The kernels compile without a GPU, and their machine code stays within limits."""

import itertools
import json
import re

import pytest

from ..support.checks import ROOT, run_python

pytest.importorskip("triton")

pytestmark = pytest.mark.slow

# Each case is one process: its targets, dtype, selection of variants, shard index and shard count.
DEFAULT_CASES = [
    *(("90", "bfloat16", "each", index, 3) for index in range(3)),
    ("80,120,gfx942", "float32", "small", 0, 1),
]
ALL_CASES = list(
    itertools.product(("90", "80", "120", "gfx942"), ("bfloat16", "float16", "float32"), ["all"], range(16), [16])
)

# These search a row with one program. More shared memory means that Triton moves a block of logits between threads.
SEARCH_KERNELS = "sample_rows", "find_cutoff", "score_tokens", "select_small_topk", "extend_beams", "reject_draft"


def pytest_generate_tests(metafunc):
    cases = ALL_CASES if metafunc.config.getoption("--all-variants") else DEFAULT_CASES
    metafunc.parametrize(("archs", "dtype", "selection", "shard_index", "shard_count"), cases)


def list_violations(kernel):
    arch, constants = kernel["arch"], kernel["constants"]
    checks = {
        "has over 1,024 threads": kernel["thread_count"] > 1_024,
        "needs more shared memory than sm_75 has": kernel["shared_bytes"] > 64 * 1_024,
    }
    if arch.isdigit():
        checks["has lost its assertions"] = kernel["validates_rows"] and not kernel["has_assertions"]
        checks["must wait for its inputs from sm_90 on"] = not (
            kernel["waits_for_inputs"] == kernel["is_dependent_launch"] == (int(arch) >= 90)
        )
        if constants.get("ALIGNED") and "CHUNK_COUNT" in constants:
            bytes_per_thread = constants["CHUNK_COUNT"] * 64 * kernel["itemsize"] // kernel["thread_count"]
            checks["loads under 128 bits at a time"] = kernel["wide_load_count"] < bytes_per_thread // 16
    if arch == "90":
        checks[f"spills {kernel['stack']} bytes"] = kernel["stack"] > 0
        if kernel["name"].startswith(SEARCH_KERNELS):
            checks[f"has {kernel['registers']} registers"] = kernel["registers"] > 128
            checks[f"has {kernel['shared_bytes']} bytes of shared memory"] = kernel["shared_bytes"] > 2_048
    return [f"{arch}: {kernel['name']} {message}" for message, is_violated in checks.items() if is_violated]


def test_variants_compile_within_limits(archs, dtype, selection, shard_index, shard_count):
    arguments = "-m", "tests.support.compile_variants", archs, dtype, selection, shard_index, shard_count
    report = json.loads(run_python(*arguments, FASTSAMPLE_BACKEND="triton", CUDA_VISIBLE_DEVICES="").stdout)
    assert report["compiled"]
    if selection != "small":
        source = "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py"))
        assert set(report["selected"]) == set(re.findall(r"def (\w+_kernel)\(", source))
    violations = [violation for kernel in report["compiled"] for violation in list_violations(kernel)]
    assert not violations, "\n".join(violations)
