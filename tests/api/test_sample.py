import sys
import threading

import numpy as np
import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.checks import DTYPES, INF, NAN, SETTINGS, assert_distribution, format_test_id, probs_to_logits
from ..support.rows import LOGIT_GENERATORS, make_flat_logits, make_lm_logits


def assert_matches_reference(logits, seed=11, position=5, **settings):
    original = logits.clone()
    tokens = fs.sample(logits, seed=seed, position=position, **settings)
    assert (tokens.shape, tokens.dtype, tokens.device) == (logits.shape[:-1], torch.int64, logits.device)
    assert tokens.flatten().tolist() == reference.sample_batch(logits, seed, position, **settings)
    assert torch.equal(logits, original)


@pytest.mark.parametrize("settings", SETTINGS, ids=format_test_id)
@pytest.mark.parametrize(("vocab_size", "dtype"), [(9_008, torch.bfloat16), (8_193, torch.float32)])
def test_matches_the_reference(device, vocab_size, dtype, settings):
    assert_matches_reference(
        torch.cat([make_logits(1, vocab_size) for make_logits in LOGIT_GENERATORS.values()]).to(device, dtype),
        **settings,
    )


@pytest.mark.parametrize("vocab_size", [50_257, 151_936])
def test_one_batch_mixes_every_setting(device, vocab_size):
    settings = {
        "temperature": [0.0, 1.0, 0.7, 1.0, 1.5, 0.8],
        "top_k": [0, -1, 50, 1000, vocab_size, 6000],
        "top_p": [1.0, 0.9, 0.9, 0.7, 1.0, 0.5],
        "min_p": [0.0, 0.0, 0.0, 0.001, 0.02, 0.0],
    }
    per_row = {name: torch.tensor(values, device=device) for name, values in settings.items()}
    seeds, positions = torch.tensor([1, -1, 2**62, 4, 5, 6], device=device), torch.arange(6, device=device) * 2**33
    assert_matches_reference(make_lm_logits(6, vocab_size).to(device, torch.float16), seeds, positions, **per_row)


@pytest.mark.parametrize("settings", SETTINGS, ids=format_test_id)
def test_many_rows_match_the_reference_on_the_cpu(settings):
    assert_matches_reference(
        torch.cat([make_lm_logits(100, 8_000), make_flat_logits(100, 8_000)]).bfloat16(), **settings
    )


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, -1, :],
        lambda x: x[:, :-1],
        lambda x: x[..., :2_100],
        lambda x: x[..., 1:],
        lambda x: x[0, 0].expand(3, -1),
        lambda x: x.transpose(0, 1),
        lambda x: x[..., ::2],
        lambda x: x[0].t().contiguous().t(),
        lambda x: x[0, 0],
        lambda x: x.expand(2, 2, 3, -1)[:, :, :2],
        lambda x: x[:, None, :2],
    ],
)
def test_any_strides(device, view):
    assert_matches_reference(view(make_flat_logits(6, 2_112).view(2, 3, -1).to(device)), top_k=9)


def test_element_offsets_past_2_to_the_31(device):
    logits = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device).as_strided((2, 64), (2**31, 1))
    logits.copy_(torch.eye(64)[[9, 33]])
    assert fs.greedy(logits).tolist() == [9, 33]


@pytest.mark.slow
@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
def test_a_vocabulary_of_2_to_the_25(device_type):
    logits = torch.zeros(2**25 + 1, device=device_type)
    logits[-1] = 1
    assert fs.greedy(logits) == 2**25
    assert fs.sample(logits, top_k=2, temperature=0.01) == 2**25
    assert fs.threshold(logits, top_p=0.5).token.item() == pytest.approx(2**24, rel=2e-5)


@pytest.mark.parametrize(
    ("row", "settings", "allowed"),
    [
        ([-INF] * 3 + [0] + [-INF] * 2_045, {}, {3}),
        ([-INF, 2, -INF, 1], {"top_k": 3}, {1, 3}),
        ([3, 2, 2, 2, 0], {"top_k": 2}, {0, 1}),
        ([1, 5, 5], {"top_k": 1}, {1}),
        ([-0.0, 0.0, -0.0], {"top_k": 2}, {0, 1}),
        ([0, 2, 1], {"top_p": 1e-9}, {1}),
        ([0, 2, 2], {"top_p": 0}, {1}),
        ([10, 9], {"temperature": 1e-4}, {0}),
        ([9, 10, 10], {"temperature": 1e-300}, {1, 2}),
        ([9, -INF, -60_000], {"temperature": 1e300}, {0, 2}),
        ([0, INF, 60_000, INF], {}, {1, 3}),
        ([INF, INF, 1, INF, INF], {"top_p": 0.5}, {0, 1}),
        (np.log([0.45, 0.25, 0.2, 0.1]).tolist(), {"top_k": 2, "top_p": 0.6}, {0}),
        (np.log([0.4, 0.3, 0.2, 0.1]).tolist(), {"top_p": 0.75, "min_p": 0.4}, {0, 1, 2}),
        ([0] * 10, {"top_p": 0.3}, {0, 1, 2}),
        ([7], {"top_p": 0.5}, {0}),
    ],
)
def test_edge_case_rows_keep_exactly_the_expected_tokens(device, row, settings, allowed):
    logits = torch.tensor(row, dtype=torch.float16, device=device)
    assert set(fs.sample(logits.expand(8 * len(allowed) - 7, -1), seed=1, position=0, **settings).tolist()) == allowed
    assert set(fs.probs(logits, **settings).nonzero()[:, 0].tolist()) == allowed


def test_the_widest_float32_range_does_not_overflow(device):
    logits = torch.tensor([3e38, -3e38], device=device)
    assert fs.probs(logits, temperature=3e38).tolist() == pytest.approx(
        reference.compute_probs(logits, temperature=3e38), 1e-5
    )


def test_values_outside_a_view_are_not_read(device):
    assert fs.sample(torch.tensor([[0.0, 9, 0, 99], [9, 0, 0, 99]], device=device)[:, :3], top_k=1).tolist() == [1, 0]
    assert fs.greedy(torch.tensor([-5.0, -4, 0, 0], device=device)[:2]) == 1


def test_a_row_depends_on_nothing_else_in_the_batch(device):
    logits, seeds = make_flat_logits(4, 5_000).to(device), [5, 2**64 - 1, 7, 8]
    batched = fs.sample(logits, top_p=[0.9, 0.8, 1, 0.5], top_k=[0, 0, 3, 40], seed=seeds, position=[1, 2, 3, 4])
    assert fs.sample(logits[1], top_p=0.8, seed=-1, position=2) == batched[1]
    assert fs.sample(logits[3:], top_p=0.5, top_k=40, seed=[8], position=4) == batched[3]


def test_one_seed_gives_each_row_a_separate_stream(device):
    logits = torch.zeros(6, 3_000, device=device)
    tokens = fs.sample(logits, seed=3, position=0).tolist()
    assert len(set(tokens)) == 6
    assert fs.sample(logits, seed=torch.tensor(3, device=device), position=0).tolist() == tokens
    assert fs.sample(logits, seed=[3] * 6, position=0).tolist() == tokens[:1] * 6


def test_a_broadcast_seed_gives_each_row_a_separate_stream(device):
    logits = torch.zeros(2, 3, 3_000, device=device)

    def draw_tokens(rows, seed, position):
        return fs.sample(rows, seed=seed, position=position).tolist()

    assert draw_tokens(logits[0], [5], 0) == draw_tokens(logits[0], [5], [0]) == draw_tokens(logits[0], 5, 0)
    assert draw_tokens(logits, [[5]], 0) == draw_tokens(logits, 5, 0)
    assert draw_tokens(logits, [[5], [6]], [[0], [9]]) == [draw_tokens(logits[0], 5, 0), draw_tokens(logits[1], 6, 9)]
    assert draw_tokens(logits.transpose(0, 1), [[5, 6]], 0)[2] == [
        draw_tokens(logits[0], seed, 0)[2] for seed in (5, 6)
    ]


def test_a_broadcast_seed_selects_one_stream_where_the_position_varies(device):
    logits = torch.zeros(2, 3, 3_000, device=device)
    tokens = fs.sample(logits, seed=[[5], [6]], position=[[0, 1, 2]])
    assert tokens[1].tolist() == [fs.sample(logits[0, 0], seed=6, position=step).item() for step in range(3)]


@pytest.mark.needs_gpu
def test_unseeded_calls_do_not_rewind_another_threads_generator():
    logits, done = torch.zeros(1, 64, device="cuda"), threading.Event()

    def sample_until_done():
        while not done.is_set():
            fs.sample(logits)

    fs.sample(logits)
    interval, thread = sys.getswitchinterval(), threading.Thread(target=sample_until_done)
    sys.setswitchinterval(1e-6)
    thread.start()
    try:
        drawn = torch.stack([torch.rand(4, device="cuda") for _ in range(20_000)])
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(drawn.unique(dim=0)) == len(drawn)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [7090, 5013, 3700, 49]),
        ({"temperature": 0.7, "top_k": 50}, [3548, 3905, 193, 5041]),
        ({"top_p": 0.9}, [7090, 5013, 5291, 49]),
        ({"top_k": 1000, "min_p": 0.5}, [3548, 5013, 5291, 49]),
    ],
)
def test_seeded_tokens_are_those_of_version_0_1(device, settings, expected):
    logits = (torch.arange(4 * 9_001, device=device) * 7_919 % 1_009 / 128).view(4, -1)
    assert fs.sample(logits, seed=2**63 + 1, position=3, **settings).tolist() == expected
    assert fs.sample(logits[0], seed=2**63 + 1, position=3, **settings) == expected[0]


def test_every_bit_of_a_seed_affects_the_token(device):
    seeds = [0, 1, 2**31, 2**32, 2**62, 2**63, 2**64 - 1]
    tokens = [fs.sample(torch.zeros(3_000, device=device), seed=seed, position=2**31).item() for seed in seeds]
    assert tokens == reference.sample_row(np.zeros(3_000), seeds, 2**31).tolist()
    assert len(set(tokens)) == len(seeds)


def test_repeated_calls_agree(device, launches_are_slow):
    logits = make_flat_logits(1, 3_000).to(device)
    repeats = 5 if launches_are_slow else 100
    assert len({fs.sample(logits, top_p=0.9, seed=1, position=1).item() for _ in range(repeats)}) == 1


@pytest.mark.parametrize("settings", [{}, {"top_k": 2}], ids=format_test_id)
def test_generators_repeat_and_advance(device, settings):
    logits = torch.tensor([0.0, 0.0, -INF], device=device)

    def draw_tokens(**generator):
        return [fs.sample(logits, **settings, **generator).item() for _ in range(12)]

    torch.manual_seed(1)
    first = draw_tokens()
    assert set(first) == {0, 1}
    torch.manual_seed(1)
    explicit = draw_tokens(generator=torch.Generator(device).manual_seed(2))
    assert draw_tokens() == first
    assert draw_tokens(generator=torch.Generator(device).manual_seed(2)) == explicit != first


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.7}, {"min_p": 0.1}], ids=format_test_id
)
@pytest.mark.parametrize("device_type", ["cpu", pytest.param("cuda", marks=pytest.mark.needs_gpu)])
@pytest.mark.slow
def test_unseeded_draws_have_the_right_distribution(device_type, settings):
    row = make_lm_logits(1, 4_200)[0].to(device_type) / 2
    assert_distribution(fs.sample(row.expand(4_000, -1), **settings), reference.compute_probs(row, **settings))


@pytest.mark.needs_gpu
def test_a_tail_of_probability_1e_4_is_drawn_at_that_rate():
    row = torch.full((2**17 + 16,), -21.0, device="cuda")
    row[0] = 0
    tail_count = sum((fs.sample(row.expand(20_000, -1)) > 0).sum() for _ in range(500))
    assert tail_count.item() == pytest.approx(994, abs=150)


@pytest.mark.parametrize("dtype", DTYPES)
def test_invalid_rows_are_marked_and_the_others_unaffected(device, dtype):
    logits = make_lm_logits(9, 3_000).to(device, dtype)
    expected = fs.sample(logits, top_p=0.9, seed=1, position=0)
    logits[0, 2_999], logits[1], logits[2, 5] = NAN, -INF, -NAN
    settings = {
        "temperature": [1, 1, 1, -1, 1, 1, 1, 1, 1],
        "top_k": [0, 0, 0, 0, -2, 0, 0, 0, 0],
        "top_p": [0.9] * 5 + [NAN] + [0.9] * 3,
        "min_p": [0] * 6 + [1.5, 0, 0],
        "position": [0] * 7 + [-1, 0],
    }
    assert fs.sample(logits, seed=1, on_invalid="mark", **settings).tolist() == [-1] * 8 + [expected[8].item()]
    assert fs.greedy(torch.tensor([[NAN, 0], [-INF, 0]], device=device), on_invalid="mark").tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        ([0, NAN], {}, "NaN"),
        ([INF, NAN], {"temperature": 0}, "NaN"),
        ([-INF, -INF], {"top_p": 0.5}, "-inf"),
        ([0, 0], {"temperature": [1, INF]}, "temperature"),
        ([0, 0], {"top_k": [1, -2]}, "top_k"),
        ([0, 0], {"top_p": [1, 1.1]}, "top_p"),
        ([0, 0], {"min_p": [0, -0.1]}, "min_p"),
        ([0, 0], {"seed": 1, "position": [0, -1]}, "position"),
    ],
)
def test_an_invalid_row_raises_with_its_index_and_cause(on_host, row, settings, cause):
    with pytest.raises(ValueError, match=f"row 1 is invalid: .*{cause}"):
        fs.sample(torch.tensor([[0.0, 0.0], row]), **settings)


def test_float64_logits_keep_their_precision():
    logits = torch.tensor([1.0, 1.0 + 1e-12, 1.0], dtype=torch.float64)
    assert fs.greedy(logits) == 1
    assert fs.sample(logits, temperature=1e-15) == 1
    assert_matches_reference(make_lm_logits(3, 9_000).double(), top_p=0.9)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5)])
def test_an_empty_batch_gives_an_empty_result(shape):
    assert fs.sample(torch.zeros(shape), top_k=2).shape == shape[:-1]
    assert fs.probs(torch.zeros(shape)).shape == shape


def test_tokens_are_not_inference_tensors(device):
    tokens = fs.sample(probs_to_logits([[0.5, 0.5]], device).requires_grad_())
    embedding = torch.nn.Embedding(3, 1, device=device)
    embedding(tokens.add_(1)).sum().backward()
    assert embedding.weight.grad.sum() == 1
