import numpy as np
import pytest
import torch

import fastsample as fs
from fastsample._arguments.extra_filters import EXTRA_SETTING_NAMES
from fastsample._arguments.request import make_request, update_request
from fastsample._request import Adjustments, Request, get_named_settings
from fastsample._rules import RULES

from ..support.checks import INF, NAN, run_python

LOGITS = torch.randn(2, 3, 40, generator=torch.Generator().manual_seed(0))
IDS = torch.zeros(2, 3, 1, dtype=torch.int64)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature .* -1"),
        ({"temperature": INF}, ValueError, "temperature"),
        ({"temperature": NAN}, ValueError, "temperature"),
        ({"temperature": None}, TypeError, "temperature"),
        ({"temperature": "hot"}, TypeError, "temperature"),
        ({"temperature": torch.ones(2)}, ValueError, r"temperature .*\[2, 3\].*\[2\]"),
        ({"temperature": torch.ones(3)}, ValueError, "temperature"),
        ({"temperature": torch.ones(2, 3, device="meta")}, ValueError, "temperature .* device"),
        ({"temperature": [[True] * 3] * 2}, TypeError, "temperature"),
        ({"temperature": [[0.5, 0.5, True]] * 2}, TypeError, "temperature"),
        ({"temperature": np.ones((2, 3), dtype=bool)}, TypeError, "temperature"),
        ({"temperature": [[10**400, 1, 1]] * 2}, ValueError, "temperature must be finite"),
        ({"temperature": [[1.0, 1.0, 1.0], [1.0]]}, TypeError, "temperature"),
        ({"temperature": ["1", "2"]}, TypeError, "temperature"),
        ({"topk": 5}, TypeError, "topk"),
        ({"strict": False}, TypeError, "strict"),
        ({"repetition": 1.1}, TypeError, "repetition"),
        ({"top_k": [[-(10**30)]]}, ValueError, "top_k"),
        ({"top_k": [[1, True, 1]]}, TypeError, "top_k"),
        ({"top_k": -2}, ValueError, "top_k"),
        ({"top_k": 2.0}, TypeError, "top_k"),
        ({"top_k": True}, TypeError, "top_k"),
        ({"top_k": torch.ones(2, 3)}, TypeError, "top_k"),
        ({"top_p": 1.5}, ValueError, "top_p .* 1.5"),
        ({"min_p": -0.1}, ValueError, "min_p"),
        ({"seed": 1}, ValueError, "position"),
        ({"position": 1}, ValueError, "seed"),
        ({"seed": 1, "position": 0, "generator": torch.Generator()}, ValueError, "generator"),
        ({"seed": 2**64, "position": 0}, ValueError, "seed"),
        ({"seed": [[2**64]], "position": 0}, ValueError, "seed"),
        ({"seed": [[True]], "position": 0}, TypeError, "seed"),
        ({"seed": [1, 2], "position": 0}, ValueError, "seed"),
        ({"seed": 1, "position": [[2**63]]}, ValueError, "position"),
        ({"seed": 1.5, "position": 0}, TypeError, "seed"),
        ({"seed": 1, "position": -1}, ValueError, "position"),
        ({"generator": 3}, TypeError, "generator .* integer as seed"),
        ({"seed": torch.Generator(), "position": 0}, TypeError, "seed .* as generator"),
        ({"bitmask": [1, 2]}, TypeError, "fastsample.bitmask"),
        ({"bias": ([1], [2.0])}, TypeError, "bias ids must be a tensor"),
        ({"penalties": 1.1}, TypeError, "fastsample.Penalties"),
        ({"on_invalid": "ignore"}, ValueError, "on_invalid"),
        ({"bitmask": IDS}, TypeError, "bitmask"),
        ({"bitmask": torch.zeros(2, 2, dtype=torch.int32)}, ValueError, "bitmask"),
        ({"bitmask": torch.ones(2, 3, 40, dtype=torch.int32)}, ValueError, "bitmask must pack"),
        ({"bitmask": torch.ones(37, dtype=torch.int32)}, ValueError, "bitmask must pack"),
        ({"bitmask": torch.ones(2, 3, 40, dtype=torch.bool)}, TypeError, "fastsample.bitmask"),
        ({"bias": torch.zeros(39)}, ValueError, "bias"),
        ({"bias": {1: 2.0}}, TypeError, "bias"),
        ({"bias": (IDS, torch.zeros(2, 3, 2))}, ValueError, "bias"),
        ({"penalties": (IDS,)}, TypeError, "penalties"),
        ({"penalties": fs.Penalties(IDS.float())}, TypeError, "generated"),
        ({"penalties": fs.Penalties(IDS, repetition=0)}, ValueError, "repetition"),
        ({"penalties": fs.Penalties(IDS, presence=INF)}, ValueError, "presence"),
    ],
)
def test_invalid_settings_are_rejected_by_name(settings, error, message):
    with pytest.raises(error, match=message):
        fs.sample(LOGITS, **settings)


@pytest.mark.parametrize(
    ("logits", "error"),
    [
        ([0.0, 1.0], TypeError),
        (torch.zeros(3, dtype=torch.int64), TypeError),
        (torch.zeros(3).to_sparse(), TypeError),
        (torch.zeros(()), ValueError),
        (torch.zeros(2, 0), ValueError),
        (torch.zeros(1).expand(2**26 + 1), ValueError),
    ],
)
@pytest.mark.parametrize("call", [fs.sample, fs.greedy])
def test_invalid_logits_are_rejected_by_name(call, logits, error):
    with pytest.raises(error, match="logits"):
        call(logits)


@pytest.mark.parametrize("call", [fs.sample, fs.sample_with_logprobs, fs.verify_draft])
@pytest.mark.parametrize(
    ("misspelled", "expected"),
    [("seeds", "seed"), ("positions", "position"), ("topk", "top_k"), ("temperatures", "temperature")],
)
def test_a_misspelled_keyword_gets_a_suggestion(call, misspelled, expected):
    with pytest.raises(TypeError, match=f"'{misspelled}'. Did you mean '{expected}'"):
        call(LOGITS, **{misspelled: 1})


def test_greedy_checks_on_invalid():
    with pytest.raises(ValueError, match="on_invalid"):
        fs.greedy(LOGITS, on_invalid="ignore")


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": np.float32(0.5), "top_k": np.int16(4), "seed": np.uint64(7), "position": np.int32(1)},
        {"temperature": torch.tensor(0.5, dtype=torch.float64), "top_k": torch.tensor(4, dtype=torch.uint8)},
        {"temperature": torch.full((2, 1), 0.5).half(), "top_k": [[4, 4, 4]], "position": np.ones((2, 3), dtype=int)},
        {"temperature": np.full((2, 3), 0.5)[::-1], "top_k": np.broadcast_to(4, (2, 3)), "position": [range(1, 2)]},
        {"temperature": [[torch.tensor(0.5), 0.5, np.float32(0.5)]], "top_k": [torch.tensor([4]), [4]]},
        {"seed": np.array(7, dtype=np.uint64), "position": torch.tensor(1)},
        {"top_p": 1, "min_p": 0},
    ],
)
def test_equivalent_forms_of_a_setting_agree(settings):
    baseline = {"temperature": 0.5, "top_k": 4, "seed": 7, "position": 1}
    assert torch.equal(fs.sample(LOGITS, **baseline | settings), fs.sample(LOGITS, **baseline))


@pytest.mark.parametrize("top_k", [None, 0, -1, 40, 10**30, [[10**30]]])
def test_off_values_of_top_k(top_k):
    assert torch.equal(fs.filter_logits(LOGITS, top_k=top_k), LOGITS)


def test_a_per_row_temperature_below_float32_is_not_greedy():
    assert fs.probs(torch.tensor([[1.0, 1.0, 0.0]]), temperature=[1e-60]).tolist() == [[0.5, 0.5, 0.0]]


def test_a_negative_temperature_too_small_for_float32_is_not_greedy():
    assert fs.sample(torch.zeros(2, 3), temperature=[-1e-60, 0.0], on_invalid="mark").tolist() == [-1, 0]


def test_every_per_row_setting_has_a_rule():
    per_row = set(Request._fields) - {"logits", "adjustments", "raise_on_invalid"}
    per_row |= {*EXTRA_SETTING_NAMES, "multiplier", "base", "allowed_length", "last_n"}
    assert RULES.keys() == per_row | set(fs.Penalties._fields[2:]) | {"seed", "position", "stream_index"}
    assert set(fs.Penalties._fields) < set(Adjustments._fields)


@pytest.mark.parametrize(
    "new",
    [
        {"temperature": [[0.5]], "top_k": None},
        {"bias": torch.ones(40), "on_invalid": "mark"},
        {"penalties": fs.Penalties(IDS, presence=1.0)},
        {"bias": None},
    ],
)
def test_updating_a_request_equals_making_a_new_one(new):
    old = {"top_k": 3, "top_p": 0.5, "bias": (IDS, IDS.float())}
    actual, expected = update_request(make_request(LOGITS, **old), **new), make_request(LOGITS, **old | new)
    torch.testing.assert_close(get_named_settings(actual), get_named_settings(expected))
    assert actual.raise_on_invalid == expected.raise_on_invalid


def test_an_invalid_row_is_reported_by_its_full_index():
    logits = LOGITS.clone()
    logits[1, 2, 0] = NAN
    with pytest.raises(ValueError, match=r"row \(1, 2\)"):
        fs.sample(logits)


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("FASTSAMPLE_BACKEND", "cuda")
    with pytest.raises(ValueError, match="FASTSAMPLE_BACKEND"):
        fs.sample(LOGITS)


@pytest.mark.slow
def test_the_default_dtype_and_device_do_not_matter():
    script = """
import torch
torch.set_default_dtype(torch.bfloat16)
torch.set_default_device("meta")
import fastsample as fs
from fastsample._arguments.extra_filters import EXTRA_SETTING_NAMES
x = torch.arange(9000, dtype=torch.float32, device="cpu").sin() * 5
print(fs.sample(x, top_p=0.9, seed=1, position=1).item(), fs.threshold(x, top_p=0.9).token.item())
print(fs.sample(x[:9], top_k=1).item(), fs.bitmask(9, allowed=[[1, 2], [3]]).tolist())
"""
    x = torch.arange(9000.0).sin() * 5
    expected = (
        f"{fs.sample(x, top_p=0.9, seed=1, position=1)} {fs.threshold(x, top_p=0.9).token}\n{x[:9].argmax()} [[6], [8]]"
    )
    assert run_python("-c", script).stdout.strip() == expected


@pytest.mark.needs_gpu
def test_cpu_arguments_are_uploaded_without_waiting_for_the_gpu():
    logits = torch.randn(16, 2**17, device="cuda")
    bias, ids = torch.randn(logits.shape), torch.randint(2**17, (16, 9_000))
    settings = {"bias": bias, "bitmask": fs.bitmask(2**17, banned=ids), "penalties": fs.Penalties(ids, presence=1.0)}
    settings |= {"temperature": [0.7] * 16, "top_k": torch.tensor(50), "seed": np.arange(16), "position": 0}
    expected = fs.sample(logits, **settings)
    fs.sample(logits, **settings)  # pinned buffers are now cached: allocating one may wait for the GPU
    torch.cuda.synchronize()

    torch.cuda._sleep(10**9)  # about half a second
    earlier_work = torch.cuda.current_stream().record_event()
    tokens = fs.sample(logits, **settings)
    assert not earlier_work.query()
    bias.neg_()  # the copy is still pending, and must not read the caller's memory
    assert torch.equal(tokens, expected)
