"""The torch backend never sorts a whole row, and its temporaries stay under twice the float32 size of the logits."""

import pytest
import torch

import fastsample as fs

from ..support.checks import SETTINGS, format_test_id, pack_bitmask
from ..support.rows import LOGIT_GENERATORS
from .profiling import profile_call

pytestmark = pytest.mark.slow  # the profiler takes seconds to import


@pytest.mark.parametrize("settings", SETTINGS, ids=format_test_id)
@pytest.mark.parametrize("kind", ["lm", "flat", "constant"])
@pytest.mark.parametrize(
    ("batch_size", "vocab_size", "dtype"), [(1, 128_256, torch.float32), (8, 32_001, torch.bfloat16)]
)
def test_sample(batch_size, vocab_size, dtype, kind, settings):
    logits = LOGIT_GENERATORS[kind](batch_size, vocab_size).to(dtype)
    profile = profile_call(lambda: fs.sample(logits, seed=1, position=1, **settings))
    assert profile.peak_bytes < 2 * 4 * logits.numel()
    assert profile.longest_sorted_row < vocab_size / 8


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 3}], ids=format_test_id)
@pytest.mark.parametrize("shape", [(20_000, 50), (300, 4_000)])
def test_many_short_rows(shape, settings):
    logits = LOGIT_GENERATORS["flat"](*shape)
    assert profile_call(lambda: fs.sample(logits, **settings)).peak_bytes < 2 * logits.nbytes


@pytest.mark.parametrize(
    "settings",
    [{"filter_order": "joint"}, {"filter_order": "temperature_last"}, {"top_n_sigma": 1.0}],
    ids=format_test_id,
)
def test_filters_that_copy_no_logits(settings):
    logits = LOGIT_GENERATORS["lm"](4, 128_256).repeat(16, 1)
    profile = profile_call(lambda: fs.sample(logits, top_k=40, top_p=0.9, temperature=0.8, **settings))
    assert profile.peak_bytes < logits.numel()  # the size of a bool mask
    assert profile.longest_sorted_row < 128_256 / 8


def test_adjusted_rows():
    logits = LOGIT_GENERATORS["flat"](4, 128_256)
    adjustments = {
        "bitmask": pack_bitmask(logits < 2),
        "bias": logits[0],
        "penalties": fs.Penalties(logits.topk(999).indices),
    }
    assert profile_call(lambda: fs.sample(logits, top_p=0.9, **adjustments)).peak_bytes < 2 * logits.nbytes


@pytest.mark.parametrize("settings", [{}, {"top_k": 50}, {"min_p": 0.05}, {"top_p": 0.9}], ids=format_test_id)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_filters_allocate_little_besides_their_result(dtype, settings):
    logits = LOGIT_GENERATORS["flat"](32, 50_257).to(dtype)
    assert profile_call(lambda: fs.filter_logits(logits, **settings)).peak_bytes < logits.nbytes + 2 * logits.numel()
    assert profile_call(lambda: fs.probs(logits, **settings)).peak_bytes < (4 + 2) * logits.numel()


@pytest.mark.parametrize("softmax", [fs.softmax, fs.log_softmax])
def test_softmax_makes_no_float32_copy(softmax):
    logits = LOGIT_GENERATORS["flat"](64, 50_257).bfloat16()
    assert profile_call(lambda: softmax(logits, temperature=0.7)).peak_bytes < 1.5 * logits.nbytes


def test_a_sliced_sequence_is_not_copied():
    logits = LOGIT_GENERATORS["flat"](32, 50_257).view(4, 8, -1)[:, :-1]
    assert (
        profile_call(lambda: fs.logprobs(logits, torch.zeros(4, 7, dtype=torch.int64))).peak_bytes < logits.nbytes / 2
    )
