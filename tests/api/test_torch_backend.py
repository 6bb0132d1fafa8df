"""Regression tests of the torch backend, and tests of the code paths that only it has."""

import functools
import itertools
import math
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastsample as fs
from fastsample._request import Adjustments, Request
from fastsample._rules import RULES

from ..support.checks import INF, run_python
from ..support.rows import make_lm_logits
from .profiling import profile_call


@pytest.mark.parametrize(
    ("draft_logits", "settings"),
    [
        ([0.0, -INF, 0.0], {}),
        ([2.0, 0.0, 1.0], {"top_k": 2}),
        ([9.0, 0.0, 1.0], {"top_p": 0.5}),
        ([9.0, 0.0, 1.0], {"min_p": 0.1}),
        ([2.0, 1.0, 0.0], {"temperature": 0}),
        ([0.0, 0.0, 0.0], {"bias": torch.tensor([0.0, -INF, 0.0])}),
        ([INF, 0.0, 0.0], {}),
    ],
)
def test_a_draft_token_outside_the_drafts_kept_set_is_invalid(draft_logits, settings):
    target, draft_rows = (
        torch.tensor([0.9, 0.05, 0.05]).log().expand(3, 3, 3),
        torch.tensor(draft_logits).expand(3, 2, 3),
    )
    draft = torch.tensor([[0, 0], [0, 1], [-1, 1]])  # the last one ends before its token of probability 0
    tokens, accepted = fs.verify_draft(target, draft, draft_rows, on_invalid="mark", **settings)
    assert (accepted < 0).tolist() == (tokens < 0).all(1).tolist() == [False, True, False]
    with pytest.raises(ValueError, match=r"row 1 is invalid: a draft token cannot be drawn from its draft_logits"):
        fs.verify_draft(target, draft, draft_rows, **settings)


@pytest.mark.parametrize("with_logits", [False, True])
def test_verify_draft_reports_the_sequence_and_the_cause(with_logits):
    target, draft = torch.zeros(3, 3, 5), torch.zeros(3, 2, dtype=torch.int64)
    draft_rows = torch.zeros(3, 2, 5) if with_logits else None
    with pytest.raises(ValueError, match=r"row 2 is invalid: a draft token is not -1 or from 0 to 4"):
        fs.verify_draft(target, torch.tensor([[0, 0], [-1, 7], [0, -100]]), draft_rows)
    with pytest.raises(ValueError, match=r"row 1 is invalid: its position must be"):
        fs.verify_draft(target, draft, draft_rows, seed=1, position=torch.tensor([0, -1, 0]))
    (target if draft_rows is None else draft_rows)[2, 1, 3] = math.nan
    with pytest.raises(ValueError, match=r"row 2 is invalid: it holds a NaN"):
        fs.verify_draft(target, draft, draft_rows)


@pytest.mark.parametrize("values", [[-INF, -INF, -INF], [-INF, -INF, 50.0], [50.0, -INF, -INF], [-INF, -INF, math.nan]])
def test_a_ban_may_repeat_an_id_and_takes_precedence(values):
    logits, bias = torch.tensor([[0.0, 9, 8, 1]]), (torch.tensor([[1, 2, 1]]), torch.tensor([values]))
    assert fs.filter_logits(logits, bias=bias).tolist() == [[0, -INF, -INF, 1]]
    assert fs.sample(logits, temperature=0, bias=bias).tolist() == [3]


def test_other_biases_may_not_repeat_an_id():
    with pytest.raises(ValueError, match="a bias id is repeated"):
        fs.sample(torch.zeros(1, 4), bias=(torch.tensor([[1, 1, 1]]), torch.tensor([[1.0, -INF, 2.0]])))


@pytest.mark.parametrize("name", [name for name in (*Request._fields, *Adjustments._fields) if name in RULES])
def test_every_declared_setting_is_checked_in_every_block(name):
    values = torch.ones(3, 400, dtype=torch.int64 if RULES[name].kind is int else torch.float32)
    values[2, 399] = -2 if RULES[name].kind is int else math.nan
    settings = {name: values}
    if name in Adjustments._fields:
        settings = {"penalties": fs.Penalties(torch.tensor([[[0]]]), **settings)}
    with pytest.raises(ValueError, match=rf"row \(2, 399\) is invalid: its {name} must be"):
        fs.sample(torch.zeros(3, 400, 100), **settings)


@pytest.mark.parametrize("table", ["bias", "bitmask", "penalties"])
@pytest.mark.slow
def test_broadcast_tables_cost_time_linear_in_the_batch(table):
    def measure_allocated_bytes(batch_size):
        logits = torch.randn(batch_size, 4, 8, 2000)
        tables = {
            "bias": torch.randn(batch_size, 4, 1, 2000),
            "bitmask": torch.full((batch_size, 4, 1, 63), -1, dtype=torch.int32),
            "penalties": fs.Penalties(torch.randint(2000, (batch_size, 1, 8, 500))),
        }
        return profile_call(lambda: fs.sample(logits, temperature=0, **{table: tables[table]})).allocated_bytes

    assert measure_allocated_bytes(8) < 4.2 * measure_allocated_bytes(2)


@pytest.mark.parametrize("shape", [(2, 3, 700), (40, 3, 5), (3, 1, 2)], ids=str)
def test_blocks_keep_each_row_with_its_settings_and_tables(shape):
    logits = torch.randn(*shape[:2], shape[2] + 1, 90)[:, :, 1:].transpose(0, 1)
    leading = logits.shape[:-1]
    bias, top_k = torch.randn(*leading[:2], 1, 90), torch.randint(1, 9, leading)
    expected = (logits + bias).sort(descending=True).indices.gather(-1, top_k.unsqueeze(-1) - 1).squeeze(-1)
    assert torch.equal(fs.threshold(logits, top_k=top_k, bias=bias).token, expected)


def make_tied_rows(kind, dtype, vocab_size):
    rows = torch.randint(100, (3, vocab_size))
    if kind == "constant":
        rows.zero_()
    elif kind == "rare":  # the tie at rank k has members throughout the row, including its partial last chunk
        rows.clamp_(10, 90)[:, 7::997] = 99
        rows[:, 11::997] = 0
        rows[:, -1] = torch.tensor([99, 0, 100])
    rows = rows.to(dtype)
    if kind == "special" and dtype.is_floating_point:
        rows[:, 5::1009], rows[:, 9::1013], rows[:, 3::1019], rows[:, 2::7] = math.nan, -math.nan, -INF, -0.0
    return rows


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["dense", "constant", "rare", "special"])
@pytest.mark.slow
def test_topk_of_tied_rows_is_stable_and_ranks_few_values(kind, dtype, largest):
    rows = make_tied_rows(kind, dtype, 33_001)
    order = rows.sort(stable=True, descending=largest).indices
    for k in (1, 2, 20, 300, 5000):
        values, indices = fs.topk(rows, k, largest=largest)
        assert torch.equal(indices, order[:, :k])
        torch.testing.assert_close(values, rows.gather(1, indices), rtol=0, atol=0, equal_nan=True)
    assert profile_call(lambda: fs.topk(rows, 20, largest=largest)).most_ranked_values < rows.numel() / 8


def test_the_smallest_values_of_many_tiles():
    rows = torch.randint(1000, (40, 33_001))
    assert torch.equal(fs.topk(rows, 5, largest=False).indices, rows.sort(stable=True).indices[:, :5])


@pytest.mark.slow
def test_rounding_does_not_need_fused_multiply_add():
    program = """
import torch, fastsample as fs
for offset in (-5e5, -3e3, -40.0, 3e3):
    logits = torch.rand(2, 50_257, generator=torch.manual_seed(0)) + offset
    exact, tokens = (logits.double() / 0.7).log_softmax(-1), torch.arange(9).expand(2, 9)
    errors = [
        fs.log_softmax(logits, temperature=0.7) - exact,
        fs.softmax(logits, temperature=0.7).log() - exact,
        fs.probs(logits, temperature=0.7).log() - exact,
        fs.logprobs(logits, tokens, temperature=0.7) - exact[:, :9],
        fs.sample_with_logprobs(logits, temperature=0.7, mode="tempered", top_n=1)[3] - exact.amax(1, True),
    ]
    print(*(error.abs().max().item() for error in errors))
"""
    errors = [float(error) for error in run_python("-c", program, ATEN_CPU_CAPABILITY="default").stdout.split()]
    assert len(errors) == 20
    assert max(errors) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 5, 40_001), (9, 400, 101)], ids=str)
def test_softmax_of_many_tiles(shape, dtype):
    logits = (torch.randn(shape) * 3).to(dtype)[:, 1:]
    logits[..., 7] = torch.finfo(dtype).min  # a common mask, which must stay finite where torch's does
    temperature = torch.rand(logits.shape[:-1]) + 1.1
    exact = logits.double() / temperature.unsqueeze(-1)
    torch.testing.assert_close(fs.log_softmax(logits, temperature=temperature), exact.log_softmax(-1).to(dtype))
    torch.testing.assert_close(fs.softmax(logits, temperature=temperature), exact.softmax(-1).to(dtype))


@pytest.mark.parametrize("vocab_size", [3, 5000])
@pytest.mark.parametrize(
    ("dtype", "weights"),
    [(torch.float64, [1e300, 1e-300]), (torch.float64, [1.7e308, 5e-324]), (torch.float32, [3e38, 1e-45])],
)
def test_multinomial_draws_weights_of_any_ratio(dtype, weights, vocab_size):
    rows = torch.zeros(4, vocab_size, dtype=dtype)
    rows[:, -1], rows[:, 0] = weights
    assert fs.multinomial(rows, 2).tolist() == [[vocab_size - 1, 0]] * 4
    assert fs.multinomial(rows, 2, replacement=True).tolist() == [[vocab_size - 1] * 2] * 4
    with pytest.raises(RuntimeError, match="needs num_samples positive weights"):
        fs.multinomial(rows, 3)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.slow
def test_multinomial_of_long_rows_compiles_with_dynamic_shapes(replacement):
    draw = torch.compile(
        lambda rows: fs.multinomial(rows, 2, replacement), fullgraph=True, dynamic=True, backend="eager"
    )
    for rows in (torch.zeros(9, 5001), torch.zeros(11, 7003)):
        rows[:, -2:] = 1
        assert draw(rows).min() == rows.shape[1] - 2


def test_float64_draws_without_replacement_have_the_right_distribution():
    pairs = fs.multinomial(torch.tensor([5e307, 3e307, 2e307], dtype=torch.float64).expand(40_000, 3), 2)
    frequencies = torch.bincount(pairs[:, 0] * 3 + pairs[:, 1], minlength=9).view(3, 3) / len(pairs)
    p = torch.tensor([0.5, 0.3, 0.2])
    torch.testing.assert_close(frequencies, torch.outer(p / (1 - p), p).fill_diagonal_(0), rtol=0, atol=0.01)


@pytest.mark.parametrize("settings", [{"top_k": 6000}, {"top_p": 0.5}, {"min_p": 1.0}], ids=str)
def test_ties_at_zero_are_kept_when_denormals_are_flushed(settings):
    logits = torch.zeros(1, 9000)
    expected = fs.filter_logits(logits, **settings)
    torch.set_flush_denormal(True)
    try:
        assert torch.equal(fs.filter_logits(logits, **settings), expected)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("shape", [(12,), (3, 12), (2, 2, 12), (40, 12)], ids=str)
@pytest.mark.parametrize("repeated_value", [None, 100.0, -100.0, float("nan")])
def test_topk_of_a_small_input_equals_a_stable_sort(shape, largest, repeated_value):
    values = torch.randperm(torch.Size(shape).numel()).view(shape) / 10
    if repeated_value is not None:
        values.view(-1, 12)[-1, 1::2] = repeated_value
    for k in (2, 6, 9, 12):
        expected = [part[..., :k] for part in values.sort(stable=True, descending=largest)]
        actual = fs.topk(values, k, largest=largest)
        torch.testing.assert_close(list(actual), expected, rtol=0, atol=0, equal_nan=True)
        assert all(part.is_contiguous() for part in actual)


@pytest.mark.parametrize("settings", [{}, {"top_k": 4}], ids=str)
@pytest.mark.parametrize("variate", [0.0, 1 - 2.0**-53])
def test_extreme_variates_select_no_banned_token_in_a_batch(monkeypatch, variate, settings):
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.full(shape, variate, dtype=torch.float64))
    logits = torch.tensor([[0.0, 3, 0, 1, 0], [0, 1, 1, 0, 0]]).log()
    assert logits.gather(1, fs.sample(logits, **settings).unsqueeze(1)).isfinite().all()


def test_a_sampler_returns_no_inference_tensor():
    sampler = fs.Sampler(5, 1, device="cpu")
    output = sampler.sample_tokens(torch.zeros(1, 5), [sampler.add_request(fs.SamplingParams())], top_n=2)
    assert not any(tensor.is_inference() for tensor in output)


class Float64Detector(TorchDispatchMode):
    def __torch_dispatch__(self, func, tensor_types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) is not torch.float64, f"{func} returned float64"
        return result


@pytest.mark.parametrize("settings", [{}, {"top_k": 5_000, "min_p": 1e-4}, {"top_k": 9}, {"top_p": 0.9}], ids=str)
def test_an_xpu_without_float64_gets_no_float64_tensor(monkeypatch, settings):
    logits, tokens = make_lm_logits(2, 6_000), torch.tensor([[3], [4]])
    slots, seeded = torch.stack([logits, logits.flip(0)], 1), {"seed": 1, "position": 2, **settings}

    def run_calls():
        draft_tokens = fs.sample(slots[:, 1:], **seeded)
        return (
            *fs.sample_with_logprobs(logits, top_n=2, mode="filtered", **seeded),
            *fs.verify_draft(slots, draft_tokens, slots[:, 1:], **seeded),
            *fs.logprobs_and_entropy(logits, tokens),
            *fs.beam_step(slots, slots[:, :, 0], 3),
            fs.probs(logits, **settings),
            fs.multinomial((logits == logits.amax(1, True)).float().repeat(6, 1), 2, replacement=True),
        )

    expected = run_calls()
    monkeypatch.setattr(torch.Tensor, "is_xpu", True)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: types.SimpleNamespace(has_fp64=False))
    with Float64Detector():
        torch.testing.assert_close(run_calls(), expected)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("shape", [(300,), (1, 1, 9_001), (1, 40_000)], ids=str)
def test_topk_of_a_single_row_equals_a_stable_sort(shape, dtype, largest):
    flat = torch.randn(*shape, 2, generator=torch.Generator().manual_seed(0)) * (1 if largest else -1)
    rows = [(flat * scale).round().to(dtype)[..., 0] for scale in (1, 30, 1e6)]  # from many ties to few
    if dtype.is_floating_point:
        rows += [rows[2].index_fill(-1, torch.tensor([7, shape[-1] - 1]), math.nan)]
        rows += [(-flat[..., 0].abs() if largest else flat[..., 0].abs()).to(dtype)]
        rows[-1][..., 3:6] = torch.tensor([-0.0, 0.0, -0.0])
    for row, k in itertools.product(rows, (2, 5, 100)):
        values, indices = fs.topk(row, k, largest=largest)
        assert torch.equal(indices, row.sort(stable=True, descending=largest).indices[..., :k])
        assert torch.equal(values.view(torch.uint8), row.gather(-1, indices).view(torch.uint8))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("vocab_size", [5, 128, 129])
def test_logprobs_have_the_same_bits_on_every_path(vocab_size, dtype, temperature):
    logits = (3 * torch.randn(6, vocab_size, generator=torch.Generator().manual_seed(0))).to(dtype)
    tokens = torch.arange(6) % 5
    compute_logprobs = functools.partial(fs.logprobs, temperature=temperature)
    expected = compute_logprobs(logits, tokens)
    assert torch.equal(compute_logprobs(logits.clone().requires_grad_(), tokens), expected)
    assert torch.equal(fs.logprobs_and_entropy(logits, tokens, temperature=temperature)[0], expected)
    assert torch.equal(compute_logprobs(logits.repeat(400, 1), tokens.repeat(400))[-6:], expected)
    assert torch.equal(compute_logprobs(logits, tokens.index_fill(0, torch.tensor(0), -100))[1:], expected[1:])
    assert torch.equal(compute_logprobs(logits.index_fill(0, torch.tensor(0), math.inf), tokens)[1:], expected[1:])


@pytest.mark.parametrize(
    ("kept", "token", "cause"),
    [([-1, -1], 0, "is empty"), ([-1, 2], 0, "not in its kept list"), ([-2, 0], 0, "kept id"), ([0, 4], 0, "kept id")],
)
def test_an_invalid_kept_list_is_named(kept, token, cause):
    with pytest.raises(ValueError, match=cause):
        fs.logprobs(torch.zeros(4), torch.tensor(token), kept=torch.tensor(kept))


def test_a_padding_token_does_not_match_the_padding_of_a_kept_list():
    assert fs.logprobs(torch.zeros(4), torch.tensor(-1), kept=torch.tensor([1, -1, 2])) == 0


def test_a_constant_from_inference_mode_serves_later_calls():
    logits = torch.tensor([0.0, 1.0])
    with torch.inference_mode():
        fs.softmax(logits, temperature=0.123)
    probs = fs.softmax(logits, temperature=0.123)
    assert not probs.is_inference()
    torch.testing.assert_close(probs, fs.softmax(logits.requires_grad_(), temperature=0.123), rtol=0, atol=0)
