"""Each private API that fastsample uses still means what it did, and no other file uses one."""

import os
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import functionalize, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from fastsample._ops import internals

from ..support.checks import ROOT

ONES = torch.ones(2, 3)


def call_with_tangent(function):
    with forward_ad.dual_level():
        function(forward_ad.make_dual(ONES, ONES))


def call_in_mode(function, mode):
    with mode:
        function(ONES)


def call_in_batched_backward(function):
    leaf = ONES.clone().requires_grad_()
    result = leaf * 2
    result.register_hook(lambda result_grad: function(result_grad) * 0 + result_grad)
    torch.autograd.grad(result, leaf, ONES[None], is_grads_batched=True)


# A way to call a function, and the predicates that hold for its argument there.
CONTEXTS = {
    "eager": (lambda f: f(ONES), {"is_plain"}),
    "parameter": (lambda f: f(torch.nn.Parameter(ONES)), {"is_plain"}),
    "a mode that only observes": (lambda f: call_in_mode(f, FlopCounterMode(display=False)), {"is_plain"}),
    "tangent": (call_with_tangent, {"is_transformed"}),
    "vmap": (lambda f: vmap(f)(ONES), {"is_transformed"}),
    "functionalize": (lambda f: functionalize(f)(ONES), {"is_transformed"}),
    "grad": (lambda f: grad(f)(ONES), {"is_transformed"}),
    "batched backward": (call_in_batched_backward, {"is_plain", "is_transformed"}),
    "fake tensor": (lambda f: f(FakeTensorMode().from_tensor(ONES)), {"is_wrapper"}),
    "fake mode": (lambda f: call_in_mode(f, FakeTensorMode(allow_non_fake_inputs=True)), {"is_tracing"}),
    "make_fx": (lambda f: make_fx(f)(ONES), {"is_tracing"}),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_the_predicates_on_a_tensor(context):
    call, expected = CONTEXTS[context]
    actual = set()

    def evaluate_predicates(tensor):
        actual.update(name for name in ("is_plain", "is_wrapper", "is_transformed") if getattr(internals, name)(tensor))
        actual.update(["is_tracing"] * internals.is_tracing())
        return tensor.sum()

    call(evaluate_predicates)
    assert actual == expected


def test_unwrapping_shows_every_entry_of_a_vmap():
    unwrapped = []
    vmap(lambda row: unwrapped.append(internals.unwrap_tensor(row)) or row)(ONES)
    assert torch.equal(unwrapped[0], ONES)


@pytest.mark.slow
def test_a_number_is_constant_until_it_changes():
    torch.compiler.reset()
    compiled = torch.compile(lambda x, n: x * n * internals.is_constant(n), fullgraph=True, backend="eager")
    assert [compiled(torch.ones(()), number).item() for number in (2, 3)] == [2, 0]


def test_the_assertion_carries_its_message():
    internals.assert_async(torch.tensor(True), "unused")
    with pytest.raises(RuntimeError, match="the cause"):
        internals.assert_async(torch.tensor(False), "the cause")


def test_the_environment_is_the_live_one(monkeypatch):
    monkeypatch.setenv("FASTSAMPLE_PROBE", "set")
    assert internals.ENVIRONMENT[os.environ.encodekey("FASTSAMPLE_PROBE")] == os.environ.encodevalue("set")


def test_the_module_variables_are_the_live_ones():
    def read_state(_=None):
        is_in_mode = internals.DISPATCH_VARIABLES[internals.IS_IN_DISPATCH_MODE]
        states.append((is_in_mode, internals.FORWARD_AD_VARIABLES[internals.FORWARD_AD_LEVEL]))

    states = []
    read_state()
    call_in_mode(read_state, FlopCounterMode(display=False))
    call_with_tangent(read_state)
    assert states == [(False, -1), (True, -1), (False, 0)]


def test_aliases_are_counted_and_share_a_version():
    base = torch.zeros(4)
    assert internals.count_aliases(base) == 1
    views = base.chunk(2)
    assert internals.count_aliases(base) == 3
    version = internals.get_version(base)
    views[0].add_(1)
    assert internals.get_version(base) > version
    assert internals.get_view_base(views[1]) is base
    assert internals.get_data_address(views[1]) == base.data_ptr()
    assert internals.get_data_address(base.to_sparse()) is None


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_running_backward_pass_is_visible(device_type, retain_graph):
    inner = torch.ones(3, device=device_type, requires_grad=True).sin()
    loss, observed = inner.sum(), []
    inner.register_hook(lambda _: observed.append((internals.find_backward_roots(), internals.is_graph_retained())))
    loss.backward(retain_graph=retain_graph)
    assert observed == [([loss.grad_fn], retain_graph)]
    assert internals.get_sequence_number(inner.grad_fn) < internals.get_sequence_number(loss.grad_fn)


def test_saved_tensors_are_visible_until_they_are_released():
    leaf = ONES.clone().requires_grad_()
    with torch.autograd.graph.save_on_cpu():
        hooked = leaf.sin()
    results = leaf.sin(), hooked
    assert [list(internals.iterate_saved_tensors(result.grad_fn)) for result in results] == [[leaf], [None]]
    sum(results).sum().backward()
    assert [list(internals.iterate_saved_tensors(result.grad_fn)) for result in results] == [[], []]


def test_no_other_file_uses_a_private_part_of_torch():
    # Despite its name, `torch._check` is documented.
    private = re.compile(r"(?<![\w.])torch(\.\w+)*\._(?!check\b)[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    files = (ROOT / "fastsample").rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text())] == ["internals.py"]
