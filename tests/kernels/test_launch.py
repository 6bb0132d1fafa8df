"""The launch code, on a fake driver: `warmup`, argument types, Triton's private launch call, and launch hooks."""

import json

import pytest

from ..support.checks import run_python

pytest.importorskip("triton")

from fastsample._api.warmup import FEATURES

from ..support.launch_hooks import HOOK_CASES

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report():
    result = run_python("-m", "tests.support.launch_report", FASTSAMPLE_BACKEND="triton", CUDA_VISIBLE_DEVICES="")
    return json.loads(result.stdout)


def test_no_call_compiles_after_warmup_of_its_features(report):
    compilations = report["compilations"]
    assert {name for features in compilations for name in features.split()} == set(FEATURES)
    assert all(warmup_count for results in compilations.values() for warmup_count, _ in results)
    assert not {features: results for features, results in compilations.items() if any(late for _, late in results)}


def test_the_private_launch_call_passes_what_the_public_one_does(report):
    installed, untested = report["launch_paths"]["installed"], report["launch_paths"]["untested"]
    assert not installed["is_public"], "the installed Triton is not in TESTED_RELEASES, so its launches are slower"
    assert untested["is_public"]
    assert installed["launch"] == untested["launch"]


def test_launch_hooks_are_called_as_triton_calls_them(report):
    for path in report["launch_paths"].values():
        assert path["hook_calls"] == {case: expected for case, (_, _, expected) in HOOK_CASES.items()}
