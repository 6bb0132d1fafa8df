"""Recompilation, randomness and CUDA graphs under `torch.compile`, and calls from several threads."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastsample as fs

from ..support.calls import call_everything, make_call_inputs
from ..support.checks import INF, NAN
from ..support.rows import make_flat_logits

pytestmark = pytest.mark.slow

LOGITS = make_flat_logits(3, 99)


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def test_every_call_passes_through_inductor(device_type):
    arguments = make_call_inputs(4, device_type)
    torch.testing.assert_close(
        torch.compile(call_everything, fullgraph=True, dynamic=True)(*arguments), call_everything(*arguments)
    )


def draw_four_times(logits):
    """Two equal calls of each kind, and a loss whose gradient depends on all of their tokens."""
    constant = logits.detach()
    draws = [fs.sample(constant) for _ in range(2)] + [fs.multinomial(constant.exp(), 1)[:, 0] for _ in range(2)]
    return compute_loss(logits, draws), *draws


def compute_loss(logits, draws):
    return sum(fs.logprobs(logits * 2, tokens).sum() for tokens in draws)


@pytest.mark.parametrize(
    ("backend", "memory_budget", "device_type"),
    [
        ("aot_eager", 1.0, "cpu"),
        ("aot_eager", 0.5, "cpu"),
        ("aot_eager", 0.0, "cpu"),
        ("inductor", 0.0, "cpu"),
        pytest.param("inductor", 0.0, "cuda", marks=pytest.mark.needs_gpu),
    ],
)
def test_unseeded_draws_are_independent_and_the_same_in_the_backward_pass(backend, memory_budget, device_type):
    logits = make_flat_logits(16, 50).to(device_type).requires_grad_()
    compiled = torch.compile(draw_four_times, fullgraph=True, backend=backend)
    with torch._functorch.config.patch(activation_memory_budget=memory_budget):
        (loss, *draws), (_, *later_draws) = compiled(logits), compiled(logits)
        actual = torch.autograd.grad(loss, logits)
    assert len({tuple(tokens.tolist()) for tokens in draws + later_draws}) == 8
    torch.testing.assert_close(actual, torch.autograd.grad(compute_loss(logits, draws), logits))


def test_unseeded_draws_are_independent_without_a_backward_pass():
    _, *draws = torch.compile(draw_four_times, fullgraph=True, backend="aot_eager")(make_flat_logits(16, 50))
    assert len({tuple(tokens.tolist()) for tokens in draws}) == 4


@pytest.mark.needs_gpu
@pytest.mark.parametrize("as_tensor", [False, True])
def test_compiled_cuda_graphs_follow_a_changing_position(as_tensor):
    def draw_tokens(logits, position):
        return fs.sample(logits, top_p=0.9, seed=7, position=position)

    logits = make_flat_logits(8, 9_000).cuda()
    compiled = torch.compile(draw_tokens, fullgraph=True, mode="reduce-overhead")
    # An int is warmed up, recorded and replayed separately for each of its values.
    with torch._inductor.config.patch({"triton.cudagraph_trees_history_recording": True}):
        for position in (0, 1, 2, 3, 3, 3, 0, 0, 0, 2, 4):
            actual = compiled(logits, torch.tensor(position, device="cuda") if as_tensor else position)
            assert torch.equal(actual, draw_tokens(logits, position))


def count_graphs(function, calls):
    """The number of graphs that the calls compile. Each result must equal the eager one."""
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for arguments in calls:
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    return counter.frame_count


@pytest.mark.parametrize("call", [functools.partial(fs.sample, seed=1, position=0), fs.threshold])
def test_off_and_greedy_values_compile_no_separate_graphs(call):
    def run_step(temperature, top_k, top_p, min_p):
        return call(LOGITS, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)

    values = itertools.product((0.7, 0.0, 1e-60, 1e300), (50, 0, -1, 1, 99), (0.9, 1.0, 0.0), (0.05, 0.0))
    assert count_graphs(run_step, values) == 5  # the first, and one as each number first changes


@pytest.mark.parametrize(
    "call",
    [
        lambda n, x: fs.sample(LOGITS, seed=n, position=n),
        lambda n, x: fs.probs(LOGITS, temperature=[x, 1.0, x], top_k=[n, n, 3]),
        lambda n, x: fs.probs(LOGITS, penalties=fs.Penalties(LOGITS.argmax(1, True), None, x, x, x)),
        lambda n, x: fs.sample_with_logprobs(LOGITS, top_n=n + 2, temperature=x, seed=1, position=n),
        lambda n, x: fs.logprobs(LOGITS, LOGITS.argmax(1), temperature=x),
        lambda n, x: fs.softmax(LOGITS, temperature=x),
        lambda n, x: fs.topk(LOGITS, n + 2),
        lambda n, x: fs.beam_step(LOGITS[None], LOGITS[None, :, 0], n + 2),
        lambda n, x: fs.verify_draft(LOGITS[None], LOGITS[None, :2].argmax(2), top_k=n, min_p=x, seed=n, position=n),
    ],
)
def test_new_numbers_compile_no_new_graphs(call):
    assert count_graphs(call, [(n, (n + 4) / 8) for n in (2, 3, 0, 1, 4)]) == 2


def test_constant_settings_reach_the_backend_as_numbers(monkeypatch):
    requests, draw = [], fs._torch.sample_tokens
    monkeypatch.setattr(
        fs._torch, "sample_tokens", lambda request, rng_state: requests.append(request) or draw(request, rng_state)
    )
    torch.compile(lambda x: fs.sample(x, temperature=0, top_k=5, top_p=1), fullgraph=True, backend="aot_eager")(LOGITS)
    assert [(type(request.temperature), request.top_k, request.top_p) for request in requests] == [(float, 5, None)]


def test_a_broadcast_seed_compiles_once_for_any_batch():
    def draw_tokens(logits, seeds):
        return fs.sample(logits, seed=seeds[:, None], position=0), fs.sample(logits[:, 0], seed=seeds[:1], position=0)

    calls = [(torch.zeros(batch, 4, 999), torch.arange(batch)) for batch in (2, 3, 5, 4)]
    assert count_graphs(draw_tokens, calls) == 2


@pytest.mark.needs_gpu
def test_a_setting_on_the_cpu_is_rejected_during_capture():
    logits = LOGITS.cuda()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        scaled = logits * 2
        with pytest.raises(ValueError, match="temperature must be on the GPU"):
            fs.sample(scaled, temperature=[1.0, 0.5, 0.0])


def test_compiled_calls_still_reject_invalid_rows():
    with pytest.raises(ValueError, match=r"row 1 .* NaN"):
        torch.compile(fs.greedy, fullgraph=True, backend="aot_eager")(torch.tensor([[0, -INF], [0, NAN]]))


@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def test_threads_get_independent_results(device_type):
    logits = make_flat_logits(8, 9_000).to(device_type)

    def draw_tokens(seed):
        return fs.sample(logits, top_p=0.9, seed=seed, position=0).tolist(), tuple(fs.sample(logits).tolist())

    with ThreadPoolExecutor(4) as pool:
        seeded, unseeded = zip(*pool.map(draw_tokens, range(40)), strict=True)
    assert list(seeded) == [draw_tokens(seed)[0] for seed in range(40)]
    assert len(set(unseeded)) == 40
