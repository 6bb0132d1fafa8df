"""What only a GPU shows: graphs, streams, devices, syncs, assertions, grid limits, and data races under load."""

import re

import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.backends import use_torch_backend
from ..support.calls import call_everything, make_call_inputs
from ..support.checks import INF, ROOT, run_python
from ..support.rows import make_flat_logits, make_lm_logits

pytestmark = pytest.mark.needs_gpu

VOCAB_SIZE = 128_256


def list_kernel_names():
    return re.findall(r"def (\w+_kernel)\(", "".join(path.read_text() for path in (ROOT / "kernels").glob("*.py")))


def capture_graph(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


def make_mixed_logits(row_count):
    """bfloat16 rows of five kinds, which take different times, so that programs do not run in lockstep."""
    logits = torch.randn(row_count, VOCAB_SIZE, device="cuda")
    logits[::5] += make_lm_logits(1, VOCAB_SIZE).cuda()
    logits[1::5] = logits[1::5].sort().values
    logits[2::5, 50_000:50_700] += 8
    logits[3::5].masked_fill_(logits[3::5] < 3, -INF)
    return logits.bfloat16()


def call_repeatedly(call, count=20):
    """The result of `call`, which must have the same bits each time."""
    results = [call() for _ in range(count)]
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, equal_nan=True)
    return results[0]


def test_cuda_tensors_use_the_kernels_by_default():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fs.sample(make_flat_logits(2, 9_000).cuda(), top_p=0.9).cpu()
    assert {event.name for event in profile.events()} & set(list_kernel_names())


def test_launch_hooks_are_called_as_triton_calls_them():
    from ..support.launch_hooks import HOOK_CASES, record_hook_calls

    logits = torch.zeros(2, 200, device="cuda")
    for case, (_, _, expected) in HOOK_CASES.items():
        assert record_hook_calls(case, lambda: fs.sample(logits, top_k=2)) == expected, case


@pytest.mark.parametrize("sample", [fs.sample, lambda logits: fs.multinomial(logits.exp(), 1)])
def test_each_replay_draws_new_noise(sample):
    logits = torch.zeros(8_192, device="cuda")
    graph, token = capture_graph(lambda: sample(logits))
    tokens = set()
    for _ in range(64):
        graph.replay()
        tokens.add(token.item())
    assert len(tokens) > 55


def test_every_call_replays_with_inputs_updated_in_place():
    static_inputs = make_call_inputs(4, "cuda")

    def run_step():
        logits, ids, temperature, bitmask = static_inputs
        long_rows, slots = logits.repeat(1, 256), torch.stack([logits, logits.flip(1), logits * 2], 1)
        settings = {"temperature": temperature, "top_k": ids[:, 1]}
        adjusted = settings | {"bitmask": bitmask, "penalties": fs.Penalties(ids, presence=1)}
        seeds = {"seed": ids[:, 1], "position": ids[:, 0]}
        return (
            *fs.sample_with_logprobs(logits, top_n=2, **adjusted, **seeds),
            *fs.threshold(logits, **adjusted),
            fs.probs(logits, **adjusted),
            fs.logprobs(logits, ids),
            *fs.beam_step(slots, slots[:, :, 0], 4),
            *fs.verify_draft(slots, ids, slots[:, 1:], temperature=temperature, **seeds),
            *fs.sample_with_logprobs(long_rows, top_n=2, **settings, **seeds),
            fs.probs(long_rows, top_p=0.9),
            fs.softmax(long_rows, temperature=temperature),
            *fs.topk(long_rows, 300),
        )

    graph, results = capture_graph(run_step)
    for static_input, new_input in zip(static_inputs, make_call_inputs(5, "cuda"), strict=True):
        static_input.copy_(new_input[:4])
    graph.replay()
    torch.testing.assert_close(results, run_step(), rtol=0, atol=0)


def test_an_int_position_cannot_be_captured():
    logits = torch.zeros(200, device="cuda")
    with pytest.raises(ValueError, match="position must be a tensor"):
        capture_graph(lambda: fs.sample(logits + 1, seed=1, position=0))


def test_no_call_synchronizes_with_the_device():
    arguments = make_call_inputs(4, "cuda")
    expected = call_everything(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = call_everything(*arguments)
        fs.sample(arguments[0], top_p=[0.5, 0.6, 0.7, 0.8])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


def test_kernels_use_the_current_stream():
    logits, stream = torch.zeros(2, 9_000, device="cuda"), torch.cuda.Stream()
    fs.greedy(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        logits[:, 77] = 1
        assert fs.greedy(logits).tolist() == [77, 77]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_use_the_device_of_their_tensors():
    logits = make_lm_logits(2, 9_000)
    assert fs.sample(logits.to("cuda:1"), seed=1, position=1).tolist() == reference.sample_batch(logits, 1, 1)


@pytest.mark.parametrize(
    ("row_count", "vocab_size", "top_k"), [(140_001, 200, 50), (70_001, 4_200, 50), (70_001, 8_200, 200)]
)
def test_a_batch_past_the_grid_limit_matches_smaller_ones(row_count, vocab_size, top_k):
    """An axis of a grid has at most 65,535 programs."""
    logits = torch.randn(row_count, vocab_size, device="cuda", dtype=torch.bfloat16)
    seeds = torch.arange(row_count, device="cuda")

    def sample_rows(rows, row_seeds):
        return fs.sample(rows, top_k=top_k, top_p=0.9, seed=row_seeds, position=row_seeds)

    expected = torch.cat(list(map(sample_rows, logits.split(30_000), seeds.split(30_000))))
    assert torch.equal(sample_rows(logits, seeds), expected)


def test_a_batch_past_the_grid_limit_is_differentiated_in_place():
    leaf = torch.randn(70_001, 2_048, device="cuda", requires_grad=True)
    tokens = torch.randint(2_048, (70_001,), device="cuda")
    actual = torch.autograd.grad(fs.logprobs(leaf * 1, tokens, inplace_backward=True).sum(), leaf)
    torch.testing.assert_close(actual, torch.autograd.grad(leaf.log_softmax(1).gather(1, tokens[:, None]).sum(), leaf))


@pytest.mark.parametrize("batch_size", [1, 64])
def test_a_dependent_launch_reads_what_the_previous_kernel_wrote(batch_size):
    """Calls run back to back, each on logits, settings and a workspace at the addresses that the last one used."""
    sources = make_lm_logits(8, 40_000).cuda()
    logits = torch.empty(batch_size, 40_000, device="cuda")
    seeds = torch.empty(batch_size, dtype=torch.int64, device="cuda")

    def run_steps(synchronize):
        results = []
        for step in range(48):
            logits.copy_(sources[step % 8])
            seeds.fill_(step)
            synchronize()
            scored = fs.sample_with_logprobs(logits, top_k=seeds, top_p=0.9, top_n=2, seed=seeds, position=seeds)
            synchronize()
            tokens = fs.sample(logits, top_k=300, seed=scored.tokens, position=seeds)
            synchronize()
            probs = fs.softmax(logits, temperature=0.5)
            synchronize()
            results += [*scored, *fs.topk(probs, 300), fs.sample(logits, seed=tokens, position=seeds)]
        return results

    graph, results = capture_graph(lambda: run_steps(lambda: None))
    graph.replay()
    torch.testing.assert_close(results, run_steps(torch.cuda.synchronize), rtol=0, atol=0)


@pytest.mark.parametrize("top_k", [[0, 50, 1_000, 20_000] * 128, 100, 1_000], ids=["for each row", "100", "1000"])
def test_sample_under_load(top_k):
    logits, settings = make_mixed_logits(512), {"top_k": top_k, "top_p": 0.9, "seed": 1, "position": 1}
    tokens = call_repeatedly(lambda: fs.sample(logits, **settings))
    with use_torch_backend():
        assert (tokens != fs.sample(logits, **settings)).sum() <= 1  # rounding may decide a near tie


def test_probs_at_a_large_k_under_load():
    logits = make_mixed_logits(300)
    probs = call_repeatedly(lambda: fs.probs(logits, top_k=1_000), 8)
    assert torch.equal(probs[7:9], fs.probs(logits[7:9], top_k=1_000))
    with use_torch_backend():
        torch.testing.assert_close(probs, fs.probs(logits, top_k=1_000))


@pytest.mark.parametrize("k", [100, 2_048])
def test_topk_under_load(k):
    values = make_mixed_logits(512)
    expected = values.sort(stable=True, descending=True).indices[:, :k]
    assert torch.equal(call_repeatedly(lambda: fs.topk(values, k).indices), expected)
    assert torch.equal(call_repeatedly(lambda: fs.topk(values[2:3], k).indices), expected[2:3])
    unsorted = call_repeatedly(lambda: fs.topk(values, k, sorted=False).indices)
    assert torch.equal(unsorted.sort().values, expected.sort().values)
    assert torch.equal(unsorted[:3], fs.topk(values[:3], k, sorted=False).indices)


def test_short_rows_under_load():
    logits, settings = torch.randn(32_768, 200, device="cuda").bfloat16(), {"top_k": 50, "top_p": 0.9}
    tokens = call_repeatedly(lambda: fs.sample(logits, seed=1, position=1, **settings))
    indices = call_repeatedly(lambda: fs.topk(logits, 50).indices)
    assert torch.equal(indices, logits.sort(stable=True, descending=True).indices[:, :50])
    with use_torch_backend():
        assert (tokens != fs.sample(logits, seed=1, position=1, **settings)).sum() <= 3  # rounding may decide near ties


def test_softmax_has_the_same_bits_in_small_and_large_batches():
    logits = make_mixed_logits(300)

    def normalize_rows(rows):
        return fs.softmax(rows, dtype=torch.float32, temperature=0.7)

    probs = call_repeatedly(lambda: normalize_rows(logits), 8)
    assert torch.equal(probs[:5], normalize_rows(logits[:5]))
    torch.testing.assert_close(probs, (logits.double() / 0.7).softmax(1).float(), rtol=2e-5, atol=1e-30)


def test_an_inplace_gradient_over_kept_lists_under_load():
    leaf = make_mixed_logits(512).requires_grad_()
    kept = fs.kept_tokens(leaf.detach(), top_k=50, top_p=0.9)

    def compute_gradient(inplace_backward):
        results = fs.logprobs_and_entropy(leaf * 1, kept[:, 0], kept=kept, inplace_backward=inplace_backward)
        return torch.autograd.grad(sum(results).sum(), leaf)[0]

    gradient = call_repeatedly(lambda: compute_gradient(True), 8)
    assert torch.equal(gradient, compute_gradient(False))
    with use_torch_backend():
        torch.testing.assert_close(gradient, compute_gradient(False))


@pytest.mark.parametrize("top_n", [None, 2])
def test_a_sampler_under_load_with_padding_rows(top_n):
    """Padding rows read the state of slot 0 while it advances, here past its `min_tokens`."""
    logits = make_mixed_logits(1_024)
    slots = torch.arange(1_024, device="cuda")
    slots = (slots // 8).masked_fill(slots % 8 != 0, -1)

    def run_steps():
        sampler = fs.Sampler(VOCAB_SIZE, 128, device="cuda")
        for seed in range(128):
            params = fs.SamplingParams(top_k=20, seed=seed, presence_penalty=9.0, stop_token_ids=[5], min_tokens=3)
            sampler.add_request(params)
        return torch.stack(
            [sampler.sample_tokens(logits, slots, top_n=top_n, mode="filtered").tokens for _ in range(6)]
        )

    tokens = call_repeatedly(run_steps, 5)
    with use_torch_backend():
        assert torch.equal(tokens, run_steps())


def test_multinomial_samples_a_tail_of_probability_1e_4():
    weights = torch.full((2**17 + 1,), -21.0, device="cuda").exp()
    weights[0] = 1
    assert 850 < fs.multinomial(weights, 10**7, True).count_nonzero() < 1_140  # 994, with a deviation of 32


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("fs.sample(x / 0)", "holds a NaN"),
        ("fs.probs(x, top_p=x[:, 0] + 2)", "top_p must be between 0 and 1"),
        ("fs.multinomial(torch.eye(2, 200, device='cuda'), 2)", "positive weights"),
    ],
)
def test_an_invalid_row_fails_an_assertion_that_names_its_cause(call, cause):
    script = f"import torch, fastsample as fs; x = torch.zeros(2, 200, device='cuda'); {call}.cpu()"
    result = run_python("-c", script, check=False)
    assert result.returncode != 0
    assert cause in result.stdout + result.stderr
