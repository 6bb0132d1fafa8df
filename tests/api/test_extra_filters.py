"""Top-n-sigma, typical-p, epsilon, eta, XTC and `filter_order`, against their definitions."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import fastsample as fs

from ..support.checks import INF, NAN, assert_distribution, format_test_id, list_finite_ids, probs_to_logits
from ..support.filter_reference import compute_reference_probs

EVERY_FILTER = {
    "temperature": 1.4,
    "top_n_sigma": 3.0,
    "top_k": 40,
    "top_p": 0.97,
    "min_p": 0.004,
    "typical_p": 0.93,
    "epsilon_cutoff": 0.004,
    "eta_cutoff": 0.02,
    "xtc_probability": 0.4,
    "xtc_threshold": 0.06,
}
SETTINGS = [
    {"top_n_sigma": 1.5, "temperature": 3.0},
    {"top_n_sigma": 2.0, "top_k": 30, "top_p": 0.8},
    {"typical_p": 0.6, "temperature": 0.8},
    {"typical_p": 0.0},
    {"epsilon_cutoff": 0.003, "top_k": 25},
    {"epsilon_cutoff": 0.9},
    {"eta_cutoff": 0.01, "temperature": 1.3, "min_p": 0.001},
    {"xtc_probability": 0.3, "xtc_threshold": 0.02},
    {"xtc_probability": 1.0, "xtc_threshold": 0.0, "top_k": 7},
    {"filter_order": "joint", "top_k": 12, "top_p": 0.4, "temperature": 1.2},
    {"filter_order": "temperature_last", "top_k": 40, "top_p": 0.7, "min_p": 0.02, "temperature": 2.5},
    {"filter_order": "temperature_last", "xtc_probability": 0.5, "xtc_threshold": 0.02, "temperature": 0.0},
    EVERY_FILTER | {"temperature": 0.0},
    *[EVERY_FILTER | {"filter_order": order} for order in ("sequential", "joint", "temperature_last")],
]
EACH_SETTING = pytest.mark.parametrize("settings", SETTINGS, ids=format_test_id)
OFF = {"top_n_sigma": INF, "typical_p": 1.0, "epsilon_cutoff": 0.0, "eta_cutoff": 0.0, "xtc_probability": 0.0}


def make_logits(row_count, vocab_size, dtype=torch.float32):
    logits = 2.5 * torch.randn(row_count, vocab_size)
    logits[:, 3::7] = -INF
    return logits.to(dtype)


def compute_expected(logits, settings):
    return torch.stack([compute_reference_probs(row, **settings) for row in logits])


def assert_probs(actual, expected):
    assert torch.equal(actual.cpu() > 0, expected > 0)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-4, atol=1e-7)


@EACH_SETTING
def test_probs_match_the_definition(settings):
    for vocab_size, dtype in (1, torch.float32), (60, torch.float64), (300, torch.float16), (5000, torch.bfloat16):
        logits = make_logits(3, vocab_size, dtype)
        assert_probs(fs.probs(logits, **settings), compute_expected(logits, settings))


@EACH_SETTING
def test_draws_follow_the_definition(settings):
    [row] = make_logits(1, 50)
    assert_distribution(fs.sample(row.expand(3000, -1), **settings), compute_reference_probs(row, **settings))


@pytest.mark.parametrize(
    ("vocab_size", "dtype", "settings"),
    [
        (200, torch.float32, EVERY_FILTER | {"filter_order": "temperature_last"}),
        (9001, torch.bfloat16, {"top_n_sigma": 1.5, "top_k": 12, "top_p": 0.4, "filter_order": "joint"}),
        (8200, torch.float16, {"typical_p": 0.6, "temperature": 0.8}),
    ],
)
@pytest.mark.slow
def test_both_backends_match_the_definition(device, launches_are_slow, vocab_size, dtype, settings):
    logits = make_logits(1 if launches_are_slow else 5, vocab_size, dtype)
    bias, ids = torch.randn(vocab_size).round(), logits.argmax(1, keepdim=True)
    adjustments = {"bias": bias.to(device), "penalties": fs.Penalties(ids.to(device), presence=2.0)}
    adjusted = (logits + bias).scatter_add(1, ids, torch.full(ids.shape, -2.0))
    assert_probs(fs.probs(logits.to(device), **adjustments, **settings), compute_expected(adjusted, settings))


@pytest.mark.slow
def test_xtc_decides_alike_on_both_backends(device):
    logits = probs_to_logits([0.6, 0.4 - 1e-9, 1e-9], device).expand(16, -1)
    settings = {"xtc_probability": 0.5, "filter_order": "temperature_last", "temperature": 0.0}
    tokens = fs.sample(logits, seed=3, position=5, **settings)
    assert torch.equal(tokens.cpu(), fs.sample(logits.cpu().double(), seed=3, position=5, **settings))
    assert set(tokens.tolist()) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "warper", "value"),
    [("typical_p", "Typical", 0.7), ("epsilon_cutoff", "Epsilon", 2e-3), ("eta_cutoff", "Eta", 4e-3)],
)
def test_kept_sets_match_transformers(name, warper, value):
    transformers = pytest.importorskip("transformers")
    logits = make_logits(8, 3000, torch.bfloat16).double()
    expected = getattr(transformers, f"{warper}LogitsWarper")(value)(None, logits)
    assert torch.equal(fs.filter_logits(logits.float(), **{name: value}).double(), expected)


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ([1.0, -1.0, -INF], {"top_n_sigma": 2.0}, [0, 1]),  # the floor is exactly -1
        ([1.0, -1.0, -INF], {"top_n_sigma": 2 - 2**-22, "temperature": 1e6}, [0]),
        ([300.0, 100.0, -400.0], {"top_n_sigma": 1.0, "temperature": 0.01}, [0, 1]),  # its min_p would underflow
        ([2.0, 1.0, 2.0], {"top_n_sigma": 0.0}, [0, 2]),
        ([2.0, 1.0, -3e38], {"top_n_sigma": 1.0}, [0, 1]),
        ([INF, 1.0, INF], {"top_n_sigma": 5.0, "typical_p": 0.3, "eta_cutoff": 0.1}, [0, 2]),
        (probs_to_logits([0.5, 0.25, 0.125, 0.125]), {"epsilon_cutoff": 0.25}, [0, 1]),
        ([0.0] * 10, {"epsilon_cutoff": 0.1, "eta_cutoff": 1.0, "typical_p": 0.05}, list(range(10))),
        (probs_to_logits([0.5, 0.25, 0.125, 0.125]), {"typical_p": 0.75}, [0, 1]),
        (probs_to_logits([0.5, 0.25, 0.125, 0.125]), {"typical_p": 0.25}, [1]),
        (probs_to_logits([0.5, 0.2, 0.2, 0.1]), {"xtc_probability": 1, "xtc_threshold": 0.2}, [2, 3]),
        ([0.0] * 4, {"xtc_probability": 1, "xtc_threshold": 0.3}, [0, 1, 2, 3]),
        ([0.0] * 4, {"top_p": 0.5, "filter_order": "temperature_last", "temperature": 9.0}, [0, 1]),
        (probs_to_logits([0.45, 0.25, 0.2, 0.1]), {"top_k": 2, "top_p": 0.6, "filter_order": "joint"}, [0, 1]),
    ],
)
def test_boundaries_and_ties(row, settings, expected):
    row = torch.as_tensor(row)
    assert list_finite_ids(fs.filter_logits(row, **settings)) == expected
    kept = fs.kept_tokens(row, **{"top_k": 12} | settings)
    assert sorted(kept[kept >= 0].tolist()) == expected


def test_threshold_serves_the_filters_that_keep_a_prefix():
    logits, settings = make_logits(4, 200), {"top_n_sigma": 2.0, "eta_cutoff": 0.01}
    lowest = fs.filter_logits(logits, **settings).nan_to_num(neginf=INF).amin(1)
    assert torch.equal(fs.threshold(logits, **settings).logit, lowest)
    for call, settings in (fs.threshold, {"typical_p": 0.5}), (fs.filter_logits, {"xtc_probability": 0.5}):
        with pytest.raises(ValueError, match=next(iter(settings))):
            call(logits, **settings)


def test_a_kept_set_takes_an_xtc_probability_of_0_or_1_for_each_row():
    logits, settings = probs_to_logits([0.5, 0.3, 0.2]).expand(3, -1), {"xtc_probability": [0, 1, 0.5], "top_k": 2}
    assert fs.kept_tokens(logits, on_invalid="mark", **settings).tolist() == [[0, 1], [1, -1], [-1, -1]]
    with pytest.raises(ValueError, match="row 2 is invalid: its xtc_probability must be 0 or 1"):
        fs.filter_logits(logits, **settings)


@pytest.mark.parametrize("order", ["sequential", "joint", "temperature_last"])
def test_a_row_depends_on_no_other_row(order):
    rows = [settings for settings in SETTINGS if "filter_order" not in settings] + [{"top_p": 0.8}]
    defaults = OFF | {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "xtc_threshold": 0.1}
    per_row = {name: [[row.get(name, off)] for row in rows] for name, off in defaults.items()}
    logits, seeds = make_logits(4 * len(rows), 120).view(len(rows), 4, -1), torch.randint(99, (len(rows), 4))
    tokens = fs.sample(logits, seed=seeds, position=2, filter_order=order, **per_row)
    probs = fs.probs(logits, filter_order=order, **per_row)
    for index, row in enumerate(rows):
        expected = fs.sample(logits[index], seed=seeds[index], position=2, filter_order=order, **row)
        assert torch.equal(tokens[index], expected)
        assert_probs(probs[index], compute_expected(logits[index], row | {"filter_order": order}))


@pytest.mark.parametrize("name", [*OFF, "xtc_threshold"])
def test_bad_values(name):
    logits, settings = make_logits(3, 40), EVERY_FILTER | {"seed": 1, "position": 0}
    for value in -0.5, NAN, [0.5, -1.0, 0.5]:
        with pytest.raises(ValueError, match=f"{name} must be"):
            fs.sample(logits, **settings | {name: value})
    tokens = fs.sample(logits, on_invalid="mark", **settings | {name: [settings[name], NAN, settings[name]]})
    assert torch.equal(tokens, fs.sample(logits, **settings).index_fill(0, torch.tensor(1), -1))
    with pytest.raises(ValueError, match=f"{name} must not require a gradient"):
        fs.probs(logits, **{"xtc_probability": 0.5, name: torch.tensor(0.5, requires_grad=True)})
    with pytest.raises(ValueError, match="filter_order must be"):
        fs.sample(logits, filter_order="last")


@EACH_SETTING
def test_invalid_rows_stay_invalid(settings):
    logits = make_logits(6, 40)
    logits[1, 5], logits[2] = NAN, -INF
    invalid = {"top_k": [9, 9, 9, -2, 9, 9], "top_p": [0.9] * 4 + [1.5, 0.9], "min_p": [0.0] * 5 + [-1.0]}
    original = logits.clone()
    scored = fs.sample_with_logprobs(logits, top_n=1, mode="filtered", on_invalid="mark", **settings | invalid)
    assert (scored.tokens >= 0).tolist() == scored.logprobs.isfinite().tolist() == [True] + [False] * 5
    assert fs.probs(logits, on_invalid="mark", **settings | invalid)[1:].isnan().all()
    assert fs.sample(logits[1:3], on_invalid="mark", **settings).tolist() == [-1, -1]
    with pytest.raises(ValueError, match="row 1 is invalid: it holds a NaN"):
        fs.sample(logits, **settings)
    torch.testing.assert_close(logits, original, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.0}, SETTINGS[1], *SETTINGS[-3:]], ids=format_test_id)
@pytest.mark.parametrize("mode", ["raw", "adjusted", "tempered", "filtered"])
def test_logprobs_of_each_mode(settings, mode):
    logits, bias = make_logits(5, 80), torch.randn(80).index_fill(0, torch.tensor([0, 1]), -INF)
    arguments = {"bias": bias, "seed": 4, "position": 1, **settings}
    scored = fs.sample_with_logprobs(logits, top_n=20, mode=mode, **arguments)
    assert torch.equal(scored.tokens, fs.sample(logits, **arguments))
    scoring = {"tempered": {"temperature": settings.get("temperature", 1.0)}, "filtered": settings}.get(mode, {})
    expected = compute_expected(logits if mode == "raw" else logits + bias, scoring).log().float()
    torch.testing.assert_close(scored.logprobs, expected.gather(1, scored.tokens[:, None])[:, 0])
    torch.testing.assert_close(scored.top_logprobs, expected.topk(20).values)
    is_listed = scored.top_logprobs > -INF
    assert torch.equal(scored.top_tokens[is_listed], expected.topk(20).indices[is_listed])
    assert mode != "filtered" or (scored.top_tokens[~is_listed] == -1).all()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [SETTINGS[1], SETTINGS[2], SETTINGS[-1]], ids=format_test_id)
def test_gradients(settings):
    def compute_results(logits):
        scored = fs.sample_with_logprobs(logits, mode="filtered", seed=1, position=0, **settings)
        return fs.probs(logits, **settings), scored.logprobs

    logits = make_logits(2, 12, torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(compute_results, logits, fast_mode=True)


def test_a_traced_graph_has_the_eager_gradient():
    def compute_loss(logits):
        return fs.probs(logits, **EVERY_FILTER).square().sum()

    logits = make_logits(3, 90).requires_grad_()
    (expected,) = torch.autograd.grad(compute_loss(logits), logits)
    (actual,) = torch.autograd.grad(make_fx(compute_loss)(logits)(logits), logits)
    assert expected.any()
    torch.testing.assert_close(actual, expected)


@pytest.mark.slow
def test_compile_and_vmap():
    def sample_tokens(logits, history, typical_p):
        bias = fs.compute_dry_bias(history, multiplier=0.8, sequence_breaker_ids=[2])
        settings = EVERY_FILTER | {"typical_p": typical_p, "bias": bias, "filter_order": "temperature_last"}
        return fs.sample_with_logprobs(logits, mode="filtered", top_n=2, seed=5, position=0, **settings)

    inputs = make_logits(6, 90).view(2, 3, 90), torch.randint(3, (2, 3, 20)), torch.rand(2, 3)
    expected = [sample_tokens(*entry) for entry in zip(*inputs, strict=True)]
    compiled = torch.compile(sample_tokens, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*(tensor[0] for tensor in inputs)), expected[0])
    torch.testing.assert_close(list(zip(*torch.vmap(sample_tokens)(*inputs), strict=True)), expected)


@pytest.mark.parametrize("draft_kind", ["none", "logits", "probs", "argmax"])
@pytest.mark.parametrize("settings", [{"top_k": 6}, SETTINGS[-1]], ids=format_test_id)
def test_verified_drafts_have_the_target_distribution(draft_kind, settings):
    target, count = make_logits(2, 16), 3000
    draft_logits = (target[:1] + torch.randn(16)).expand(count, 1, -1)
    draft_settings = {"logits": settings, "argmax": {"temperature": 0}}.get(draft_kind, {"temperature": 2.0})
    probs = fs.probs(draft_logits, **draft_settings)
    draft = {"none": {}, "logits": {"draft_logits": draft_logits}}.get(draft_kind, {"draft_probs": probs})
    per_sequence = settings | {"top_k": [settings["top_k"]] * count}
    tokens, accepted = fs.verify_draft(target.expand(count, -1, -1), fs.sample(probs.log()), **draft, **per_sequence)
    expected = compute_expected(target, settings)
    assert_distribution(tokens[:, 0], expected[0])
    if accepted.any():
        assert_distribution(tokens[accepted == 1, 1], expected[1])
    if draft:
        assert abs(accepted.float().mean() - expected[0].minimum(probs[0, 0]).sum()) < 0.04


def test_a_matching_draft_gives_the_tokens_of_sample():
    logits, seeds = make_logits(24, 40).view(8, 3, 40), torch.arange(8)
    expected = fs.sample(logits, seed=seeds[:, None], position=torch.arange(4, 7).expand(8, 3), **EVERY_FILTER)
    assert torch.equal(
        fs.verify_draft(logits, expected[:, :2], seed=seeds, position=4, **EVERY_FILTER).tokens, expected
    )


def test_bad_draft_probs():
    logits, tokens, probs = torch.zeros(3, 2, 4), torch.tensor([[0], [1], [-1]]), torch.eye(4)[0].repeat(3, 1, 1)
    probs[2] = NAN  # in an unused slot
    accepted = fs.verify_draft(logits, tokens, draft_probs=probs, on_invalid="mark").accepted
    assert (accepted >= 0).tolist() == [True, False, True]
    with pytest.raises(ValueError, match="not both"):
        fs.verify_draft(logits, tokens, probs, draft_probs=probs)
    with pytest.raises(ValueError, match="draft_probs must have shape"):
        fs.verify_draft(logits, tokens, draft_probs=logits)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"typical_p": [0.5, -1.0]}, "typical_p must be"),
        ({"temperature": [1.0, INF], "draft_probs": torch.ones(2, 1, 4)}, "temperature must be"),
        ({"draft_probs": torch.tensor([[[1.0, 0, 0, 0]], [[1.0, 1, -1, 0]]])}, "negative"),
        ({"draft_probs": torch.eye(4)[0].expand(2, 1, 4)}, "probability 0 in draft_probs"),
    ],
)
def test_verify_draft_names_the_cause(settings, cause):
    with pytest.raises(ValueError, match=f"row 1 is invalid: .*{cause}"):
        fs.verify_draft(torch.zeros(2, 2, 4), torch.tensor([[0], [1]]), **settings)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("order", ["joint", "temperature_last"])
def test_a_captured_call_reads_new_inputs_and_does_not_sync(order):
    logits, history = make_logits(8, 40_000, torch.bfloat16).cuda(), torch.randint(4, (8, 300), device="cuda")
    position, breakers = torch.zeros(8, dtype=torch.int64, device="cuda"), history[0, :1].clone()
    settings = EVERY_FILTER | {"typical_p": torch.rand(8, device="cuda"), "filter_order": order}

    def sample_tokens():
        bias = fs.compute_dry_bias(history, multiplier=0.8, sequence_breaker_ids=breakers)
        return fs.sample_with_logprobs(logits, mode="filtered", bias=bias, seed=1, position=position, **settings)

    sample_tokens()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = sample_tokens()
    logits.copy_(logits.roll(1, 0))
    position += 1
    torch.cuda.set_sync_debug_mode("error")
    try:
        graph.replay()
        expected = sample_tokens()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(captured, expected, rtol=0, atol=0)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("settings", [SETTINGS[index] for index in (0, 2, 6, 7, 10)], ids=format_test_id)
def test_long_rows_on_a_gpu(settings):
    logits = make_logits(3, 128_256, torch.bfloat16)
    assert_probs(fs.probs(logits.cuda(), **settings), compute_expected(logits, settings))
