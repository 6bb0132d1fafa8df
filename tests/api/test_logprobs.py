"""Logprobs and entropy for trainers, against plain float64 torch."""

import importlib
import itertools
import math
import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import fastsample as fs

from ..support.checks import DTYPES, INF, NAN, ROOT
from ..support.hub import load_pretrained, make_byte_tokenizer, make_tiny_gpt2
from ..support.logprobs import (
    assert_gradient,
    assert_scores,
    compute_gradient,
    compute_reference_scores,
    list_kept,
    make_batch,
)
from ..support.rows import make_flat_logits


class OperationRecorder(TorchDispatchMode):
    """Records operations other than views, allocations, and the interpreter's copies to and from the host."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and not re.search("empty|fill_|copy_|set_", func.__name__):
            self.operations.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("several_tokens", [False, True])
def test_values_and_gradients_match_float64(device, dtype, several_tokens):
    logits, tokens = make_batch(device, dtype, 9_001, several_tokens)
    temperature = torch.tensor([[0.6], [1.7]], device=device)
    actual = assert_scores(logits, tokens, temperature=temperature)
    assert not actual[~logits.isfinite()].any()


@pytest.mark.parametrize(
    ("shape", "dtype"), [((1,), torch.float32), ((700, 90), torch.float64), ((3, 2, 70_001), torch.bfloat16)]
)
def test_rows_that_share_a_tile_or_span_several(shape, dtype):
    logits = (3 * torch.randn(shape) - 5e3).to(dtype)
    assert_scores(logits, logits.argmax(-1), temperature=torch.rand(shape[:-1]) + 0.5, inplace_backward=True)


def test_separate_calls_match_the_combined_call(device):
    logits, tokens = (result[0] for result in make_batch(device))
    logits.requires_grad_()
    separate = fs.logprobs(logits, tokens[:, None], temperature=0.8), fs.entropy(logits, temperature=0.8)
    expected = compute_reference_scores(logits, tokens[:, None], 0.8)
    for index, result in enumerate(separate):
        torch.testing.assert_close(result.double(), expected[index], rtol=0, atol=1e-4)
        expected_gradient = compute_gradient([compute_reference_scores(logits, tokens[:, None], 0.8)[index]], logits)
        assert_gradient(compute_gradient([result], logits), expected_gradient)
        combined = fs.logprobs_and_entropy(logits, tokens[:, None], temperature=0.8)
        assert_gradient(compute_gradient([combined[index]], logits), expected_gradient)
    assert torch.equal(fs.entropy(logits.detach(), temperature=0.8), separate[1])


def test_greedy_rows_and_extreme_values(device):
    logits = torch.tensor([[1, 5, 5], [1, 5, 5], [INF, 0, INF], [3e38, -3e38, -INF], [1, 2, 3]], device=device)
    logits.requires_grad_()
    tokens = torch.tensor([1, 2, 0, 1, 2], device=device)
    logprobs, entropy = fs.logprobs_and_entropy(logits, tokens, temperature=[0, 0, 1, 3e38, 1e-45])
    assert logprobs.tolist() == pytest.approx([0, -INF, -math.log(2), -math.log(1 + math.e**2), 0], abs=1e-4)
    assert entropy.tolist() == pytest.approx([0, 0, math.log(2), 0.36533, 0], abs=1e-4)
    actual = torch.autograd.grad((logprobs, entropy), logits, [torch.full_like(entropy, 8)] * 2)[0]
    assert actual.flatten().tolist() == pytest.approx([0] * 6 + [4, 0, -4] + [0] * 6, abs=1e-5)


@pytest.mark.parametrize("with_kept", [False, True])
def test_padding_rows_are_not_validated(device, with_kept):
    logits = torch.tensor([[NAN, 0], [-INF, -INF], [INF, 0], [0, 0]], device=device, requires_grad=True)
    tokens = torch.tensor([-100, -1, -100, -1], device=device)
    kept = torch.tensor([[0], [-1], [9], [-100]], device=device) if with_kept else None
    results = fs.logprobs_and_entropy(logits, tokens, temperature=[1, 1, 1, -1], kept=kept)
    actual = torch.autograd.grad(results, logits, [torch.full_like(results[0], NAN)] * 2)[0]
    assert [result.any().item() for result in (*results, actual)] == [False] * 3


def test_marked_rows_are_nan_and_have_no_gradient(device):
    logits = torch.tensor([[NAN, 0], [-INF, -INF], [0, 0], [0, 0], [0, 0]], device=device, requires_grad=True)
    tokens = torch.tensor([[1, -1], [1, 1], [2, 0], [0, 0], [1, -1]], device=device)
    logprobs, entropy = fs.logprobs_and_entropy(logits, tokens, temperature=[1, 1, 1, -1, 1], on_invalid="mark")
    assert logprobs.isnan().all(1).tolist() == entropy.isnan().tolist() == [True] * 4 + [False]
    (logprobs.sum() + entropy.sum()).backward()
    assert logits.grad.tolist() == [[0, 0]] * 4 + [pytest.approx([-0.5, 0.5], abs=1e-6)]


def test_invalid_rows_are_named(on_host):
    logits = torch.tensor([[[NAN, 0], [0, NAN]]])
    with pytest.raises(ValueError, match=r"row \(0, 1\) .* NaN"):
        fs.logprobs(logits, torch.tensor([[-100, 0]]))
    with pytest.raises(ValueError, match=r"row \(0, 0\) .* NaN"):
        fs.entropy(logits)


@pytest.mark.parametrize(
    ("tokens", "settings", "error", "message"),
    [
        ((1, 3), {}, ValueError, "tokens"),  # a forgotten squeeze
        ((1,), {}, ValueError, "tokens"),
        ((), {}, ValueError, "tokens"),
        ((3, 1, 1), {}, ValueError, "tokens"),
        (None, {}, TypeError, "tokens"),
        ((3,), {"kept": torch.zeros(1, 3, dtype=torch.int64)}, ValueError, "kept"),
        ((3,), {"kept": torch.zeros(3, dtype=torch.int64)}, ValueError, "kept"),
        ((3,), {"kept": torch.zeros(3, 0, dtype=torch.int64)}, ValueError, "kept"),
        ((3,), {"kept": torch.zeros(3, 2)}, TypeError, "kept"),
        ((3,), {"kept": torch.ones(3, 100, dtype=torch.uint8)}, TypeError, "kept must hold int32 or int64"),
        ((3,), {"inplace_backward": "no"}, TypeError, "inplace_backward"),
        ((3,), {"temperature": torch.ones(3, requires_grad=True)}, ValueError, "temperature"),
    ],
)
def test_bad_arguments(tokens, settings, error, message):
    tokens = None if tokens is None else torch.zeros(tokens, dtype=torch.int64)
    for call in (fs.logprobs, fs.logprobs_and_entropy):
        with pytest.raises(error, match=message):
            call(torch.zeros(3, 100), tokens, **settings)


@pytest.mark.parametrize("kept", [None, torch.zeros(2, 0, 3, dtype=torch.int64)])
def test_an_empty_batch(kept):
    logits = torch.zeros(2, 0, 5, requires_grad=True)
    results = fs.logprobs_and_entropy(logits, torch.zeros(2, 0, dtype=torch.int64), kept=kept)
    assert [result.shape for result in (*results, compute_gradient(results, logits))] == [(2, 0), (2, 0), (2, 0, 5)]
    assert fs.kept_tokens(logits, top_k=3).shape == (2, 0, 3)


@pytest.mark.parametrize("with_kept", [False, True])
def test_the_backward_pass_is_one_launch_and_no_other_operation(launches, with_kept):
    logits, tokens = make_batch("cuda" if torch.cuda.is_available() else "cpu")
    kept = list_kept(logits) if with_kept else None
    results = fs.logprobs_and_entropy(logits.requires_grad_(), tokens, temperature=0.8, kept=kept)
    launch_count, result_grads = len(launches), [torch.ones_like(result) for result in results]
    with OperationRecorder() as recorder:
        torch.autograd.grad(results, logits, result_grads)
    assert (len(launches), recorder.operations) == (launch_count + 1, [])


@pytest.mark.parametrize("call", [fs.logprobs, fs.logprobs_and_entropy])
def test_logprobs_over_a_kept_list_are_one_launch_and_no_other_operation(launches, call):
    logits, tokens = make_batch("cuda" if torch.cuda.is_available() else "cpu")
    kept = list_kept(logits)
    launch_count = len(launches)
    with OperationRecorder() as recorder:
        call(logits.requires_grad_(), tokens, kept=kept, on_invalid="mark")
    assert (len(launches), recorder.operations) == (launch_count + 1, [])


@pytest.mark.parametrize("used", [0, 1])
def test_results_may_be_modified_in_place(device, used):
    assert_masked_gradient(fs.logprobs_and_entropy, used, device)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_results_may_be_modified_in_place(backend):
    torch.compiler.reset()
    assert_masked_gradient(torch.compile(fs.logprobs_and_entropy, fullgraph=True, backend=backend), 1, "cpu")


def assert_masked_gradient(call, used, device):
    logits, tokens = make_flat_logits(3, 30).to(device).requires_grad_(), torch.arange(3, device=device)
    mask = torch.tensor([1.0, 0.0, 0.5], device=device)
    gradients = []
    for results in (call(logits, tokens), compute_reference_scores(logits, tokens)):
        for result in results:
            result *= mask
        gradients.append(compute_gradient([results[used]], logits))
    assert_gradient(*gradients)


# Derivatives of other kinds


def make_loss(call, tokens, **settings):
    return lambda logits: sum(result.square().sum() for result in call(logits, tokens, **settings))


def compute_second_order(compute_loss, logits):
    logits = logits.clone().requires_grad_()
    value = compute_loss(logits * 1)
    first_order = torch.autograd.grad(value, logits, create_graph=True)[0]
    return torch.autograd.grad(value + first_order.square().sum(), logits)[0]


def compute_tangent(compute_loss, logits):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(compute_loss(forward_ad.make_dual(logits, logits.nan_to_num().cos()))).tangent


def compute_batched_gradient(compute_loss, logits):
    logits = logits.clone().requires_grad_()
    return torch.autograd.grad(
        compute_loss(logits * 1), logits, torch.arange(2.0).to(logits.device), is_grads_batched=True
    )[0]


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize(
    "differentiate",
    [
        compute_second_order,
        compute_tangent,
        compute_batched_gradient,
        lambda compute_loss, logits: torch.func.grad(compute_loss)(logits),
        lambda compute_loss, logits: torch.func.hessian(compute_loss)(logits),
    ],
    ids=["second order", "forward mode", "batched backward", "grad", "hessian"],
)
def test_every_kind_of_derivative(device, differentiate, with_kept):
    logits, tokens = make_batch(device, vocab_size=12, several_tokens=True)
    settings = {"temperature": 1.5, "kept": logits.topk(5).indices if with_kept else None}
    actual = differentiate(make_loss(fs.logprobs_and_entropy, tokens, inplace_backward=True, **settings), logits)
    expected = differentiate(lambda x: make_loss(compute_reference_scores, tokens, **settings)(x).float(), logits)
    assert expected.abs().max() > 0.1
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_second_order_with_a_constant_upstream():
    logits = make_flat_logits(2, 5).double().requires_grad_()
    actual, expected = (
        compute_second_order(lambda x, f=f: f(x, torch.arange(2))[0].sum(), logits.detach())
        for f in (fs.logprobs_and_entropy, compute_reference_scores)
    )
    torch.testing.assert_close(actual, expected)
    assert torch.autograd.gradgradcheck(lambda x: fs.entropy(x, temperature=0.7), logits)


@pytest.mark.parametrize("with_kept", [False, True])
def test_vmap(device, with_kept):
    logits, tokens = make_batch(device)
    temperature = torch.rand(2, 3, device=device) + 0.5

    def compute_scores(logits, tokens, temperature):
        kept = list_kept(logits) if with_kept else None
        return fs.logprobs_and_entropy(logits, tokens, temperature=temperature, kept=kept)

    def compute_loss(*arguments):
        return sum(compute_scores(*arguments)).sum()

    expected = torch.autograd.grad(compute_loss(logits.requires_grad_(), tokens, temperature), logits)[0]
    torch.testing.assert_close(
        torch.vmap(compute_scores)(logits, tokens, temperature), compute_scores(logits, tokens, temperature)
    )
    torch.testing.assert_close(torch.vmap(torch.func.grad(compute_loss))(logits, tokens, temperature), expected)
    torch.testing.assert_close(
        torch.autograd.grad(torch.vmap(compute_loss)(logits, tokens, temperature).sum(), logits)[0], expected
    )


def test_invalid_rows_are_errors_under_transforms_too():
    logits, tokens = torch.tensor([[0, 0], [0, NAN]]), torch.tensor([0, 0])
    with pytest.raises(ValueError, match="NaN"):
        torch.vmap(torch.func.grad(fs.logprobs))(logits, tokens)
    with pytest.raises(ValueError, match="kept"):
        torch.vmap(lambda *row: fs.logprobs(*row, kept=torch.tensor([1])))(torch.zeros(2, 2), tokens)


def test_fake_and_meta_tensors_give_shapes():
    for context in (torch._subclasses.FakeTensorMode(), torch.device("meta")):
        with context:
            logits, tokens = torch.zeros(3, 50, requires_grad=True), torch.zeros(3, dtype=torch.int64)
            for kept in (None, fs.kept_tokens(logits, top_k=4)):
                results = fs.logprobs_and_entropy(logits, tokens, kept=kept)
                assert [result.shape for result in (*results, compute_gradient(results, logits))] == [
                    (3,),
                    (3,),
                    (3, 50),
                ]


# Compiled


@pytest.mark.parametrize(
    ("several_tokens", "with_kept", "inplace"), [(False, False, False), (True, False, True), (False, True, True)]
)
@pytest.mark.slow
def test_compiled(device, several_tokens, with_kept, inplace):
    torch.compiler.reset()
    compiled = torch.compile(fs.logprobs_and_entropy, fullgraph=True, backend="aot_eager")
    logits, tokens = make_batch(device, torch.bfloat16, several_tokens=several_tokens)
    kept = torch.cat([list_kept(logits), logits.topk(3).indices], -1) if with_kept else None
    assert_scores(logits, tokens, compiled, inplace, temperature=0.7, kept=kept)


@pytest.mark.slow
def test_compiled_calls_serve_any_temperature_and_batch():
    def compute_loss(logits, temperature):
        kept = fs.kept_tokens(logits, top_k=4, temperature=temperature)
        return (
            fs.logprobs(logits, kept[:, 0], temperature=temperature, kept=kept)
            + fs.entropy(logits, temperature=temperature)
        ).sum()

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    for rows, temperature in zip(itertools.cycle([2, 3, 5]), [0.5, 0.7, 0.0, *(1 + step / 10 for step in range(9))]):
        logits = make_flat_logits(rows, 20).requires_grad_()
        torch.testing.assert_close(
            *(compute_gradient([run(logits, temperature)], logits) for run in (compiled, compute_loss))
        )


@pytest.mark.slow
def test_a_compiled_graph_rejects_a_second_derivative():
    torch.compiler.reset()
    compiled = torch.compile(fs.logprobs, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        compute_second_order(lambda x: compiled(x, torch.arange(2)).sum(), make_flat_logits(2, 30))


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.slow
def test_a_graph_that_runs_eagerly_has_its_second_derivatives(with_kept):
    logits, tokens = make_flat_logits(2, 30), torch.arange(2)
    kept = torch.arange(5).expand(2, -1) if with_kept else None

    def compute_loss(logits):
        return sum(fs.logprobs_and_entropy(logits, tokens, temperature=0.7, kept=kept)).sum()

    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="eager")
    torch.testing.assert_close(compute_second_order(compiled, logits), compute_second_order(compute_loss, logits))


# On a GPU


@pytest.mark.needs_gpu
@pytest.mark.parametrize("several_tokens", [False, True])
@pytest.mark.parametrize("with_kept", [False, True])
def test_a_step_never_waits_for_the_gpu_and_replays_from_a_graph(with_kept, several_tokens):
    logits, tokens = make_batch("cuda", torch.bfloat16, 9_001, several_tokens)

    def run_step():
        copy = logits.clone().requires_grad_()
        kept = fs.kept_tokens(copy, top_k=20, on_invalid="mark") if with_kept else None
        results = fs.logprobs_and_entropy(copy, tokens, temperature=0.8, kept=kept, inplace_backward=True)
        return *(result.detach() for result in results), torch.autograd.grad(
            sum(result.sum() for result in results), copy
        )[0]

    run_step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_step()
    logits *= 0.5
    graph.replay()
    torch.testing.assert_close(results, run_step())


# The example


def run_grpo(monkeypatch, capsys, *arguments):
    """Each step's reward, loss, and mean, lowest and highest ratio."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    importlib.import_module("grpo").main(list(arguments))
    pattern = r"^step \d+: reward (\S+), loss (\S+), ratio (\S+) \(from (\S+) to (\S+)\)"
    steps = torch.tensor([list(map(float, step)) for step in re.findall(pattern, capsys.readouterr().out, re.M)])
    assert steps.isfinite().all()
    assert (steps[:, 2] - 1).abs().max() < 0.03
    assert (steps[:, 3:] - 1).abs().max() < 0.4
    return steps


@pytest.mark.slow
def test_grpo_raises_the_reward(monkeypatch, capsys, tmp_path):
    make_tiny_gpt2(257, initializer_range=0.1).save_pretrained(tmp_path)
    make_byte_tokenizer().save_pretrained(tmp_path)
    options = ("--steps", "10", "--group", "48", "--max-new-tokens", "8", "--learning-rate", "0.02", "--bfloat16")
    steps = run_grpo(monkeypatch, capsys, "Hi", "--model", str(tmp_path), *options)
    assert steps[-1, 0] > steps[0, 0] + 0.2


@pytest.mark.slow
@pytest.mark.download
def test_grpo_on_a_real_model(monkeypatch, capsys):
    load_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert len(run_grpo(monkeypatch, capsys, "--steps", "2", "--group", "3", "--max-new-tokens", "6")) == 2
