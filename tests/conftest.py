"""Runs each test that takes `device` on both backends: the kernels on CUDA if there is one, or else interpreted."""

import contextlib
import importlib.util
import os
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

HAS_PASSED = pytest.StashKey()
HAS_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
os.environ.pop("FASTSAMPLE_BACKEND", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# A kernel loop that never ends fails its test. A signal cannot interrupt a thread that waits for the GPU.
KERNEL_TIMEOUT = pytest.mark.timeout(300, method="thread" if HAS_GPU else None)
SLOW_IF_INTERPRETED = [] if HAS_GPU else [pytest.mark.slow]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all-variants", action="store_true", help="compile every kernel variant for every GPU")


def pytest_collection_modifyitems(items):
    for item in items:
        if "launches" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("needs_gpu"):
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))
        if item.get_closest_marker("gpu") and not item.get_closest_marker("download"):
            item.add_marker(KERNEL_TIMEOUT)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    item.stash[HAS_PASSED] = True
    return result


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def launches(request, monkeypatch):
    """Forces the Triton backend, lists its launches, and fails the test if there are none.

    Each launch has the kernel's `name`. Without a GPU it is an `interpreter.Launch`, which also counts bytes.
    """
    if not HAS_TRITON:
        pytest.skip("needs Triton")
    monkeypatch.setenv("FASTSAMPLE_BACKEND", "triton")
    if HAS_GPU:
        from triton import knobs

        recorded = []
        hooks = [lambda metadata: recorded.append(SimpleNamespace(name=metadata.get()["name"]))]
        monkeypatch.setattr(knobs.runtime.launch_enter_hook, "calls", hooks)
    else:
        from .support import interpreter

        interpreter.patch_interpreter(monkeypatch.setattr)
        recorded = interpreter.record_launches(monkeypatch.setattr)
    # New memory often holds zeros or an earlier correct result, which would hide a missing store.
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kwargs: fill_with_poison(new_empty(*args, **kwargs)))
    yield recorded
    assert recorded or not request.node.stash.get(HAS_PASSED, False), "no kernel ran"


def fill_with_poison(tensor):
    if tensor.dtype is torch.bool:
        return tensor.fill_(True)
    return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max - 1)


@pytest.fixture
def kernel_device(launches):
    """The device of a test that runs on the Triton backend only."""
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def assert_kernels(launches):
    """`with assert_kernels("a", "b"):` checks that the block launches exactly `a_kernel` and then `b_kernel`."""

    @contextlib.contextmanager
    def check_block(*names):
        start = len(launches)
        yield
        assert tuple(launch.name.removesuffix("_kernel") for launch in launches[start:]) == names

    return check_block


@pytest.fixture(params=["torch", pytest.param("triton", marks=[pytest.mark.gpu, *SLOW_IF_INTERPRETED])])
def device(request):
    return "cpu" if request.param == "torch" else request.getfixturevalue("kernel_device")


@pytest.fixture(params=["torch"] if HAS_GPU else ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def on_host(request):
    """Both backends on CPU tensors, for errors that on CUDA are assertions and end the process."""
    if request.param == "triton":
        request.getfixturevalue("launches")


@pytest.fixture
def launches_are_slow(device):
    """Interpreted kernels take about 0.1 s for each row."""
    return device == "cpu" and "FASTSAMPLE_BACKEND" in os.environ
