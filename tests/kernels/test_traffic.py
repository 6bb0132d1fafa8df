"""Limits on launches and bytes moved, counted under the interpreter. They bound GPU time where there is no GPU."""

import math

import pytest
import torch

import fastsample as fs

from ..support.checks import format_test_id, pack_bitmask
from ..support.rows import make_flat_logits, make_lm_logits
from ..support.traffic import count_bytes, count_reads, measure_largest_temporary, measure_traffic, needs_interpreter

pytestmark = [needs_interpreter, pytest.mark.slow]

VOCAB_SIZE = 128_256
LOGITS = make_lm_logits(8, VOCAB_SIZE).bfloat16()


@pytest.mark.parametrize("measure", [count_reads, measure_traffic])
def test_the_counts_fail_for_logits_that_were_copied(launches, measure):
    every_other = LOGITS[:1, :9_000:2]
    fs.greedy(every_other)
    with pytest.raises(AssertionError, match="was copied"):
        measure(launches, every_other)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {},
        {"top_k": 64},
        {"top_k": 50, "top_p": 0.9},
        {"top_p": 0.9},
        {"top_p": 0.95, "min_p": 0.05},
    ],
    ids=format_test_id,
)
def test_sample_reads_language_model_rows_about_once(launches, settings):
    fs.sample(LOGITS, **settings)
    assert len(launches) <= 2
    assert count_reads(launches, LOGITS) <= 1.25
    assert measure_traffic(launches, LOGITS) <= 1.6
    assert measure_largest_temporary(launches, LOGITS) < 1 / 3


@pytest.mark.parametrize(
    "settings", [{}, {"top_k": 50}, {"top_p": 0.9}, {"top_k": torch.tensor(1_024), "top_p": 0.9}], ids=format_test_id
)
def test_sample_has_bounded_traffic_on_flat_rows(launches, settings):
    logits = make_flat_logits(6, VOCAB_SIZE).bfloat16()
    fs.sample(logits, **settings)
    assert measure_traffic(launches, logits) <= 3.5


def test_a_collected_top_k_reads_about_once(launches):
    fs.sample(LOGITS[:2], top_k=1_024, top_p=0.9)
    assert count_reads(launches, LOGITS[:2]) <= 1.1


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE, 65_536])
def test_one_row_is_split_over_many_programs(launches, vocab_size):
    fs.greedy(LOGITS[:1, :vocab_size])
    assert math.prod(launches[0].grid) >= 16


@pytest.mark.parametrize("vocab_size", [200, 9_000])
def test_views_with_two_leading_strides_are_read_in_place(launches, vocab_size):
    view = LOGITS.view(2, 4, -1)[:, :-1, :vocab_size]
    fs.greedy(view)
    assert count_reads(launches, view) <= 1.1


def test_the_chunk_statistics_predict_a_wide_nucleus(launches):
    sorted_probs = LOGITS.double().softmax(1).sort(descending=True).values
    nucleus_sizes = (sorted_probs.cumsum(1) < 0.95).sum(1)
    logits = LOGITS[(nucleus_sizes > 128) & (nucleus_sizes < 1_000)]
    fs.threshold(logits, top_p=0.95)
    assert count_reads(launches, logits) <= 1.2


@pytest.mark.parametrize(
    "call",
    [lambda logits: fs.topk(logits, 64), lambda logits: fs.beam_step(logits[None], torch.zeros(1, 4), 32)],
    ids=["topk", "beam_step"],
)
def test_topk_and_beam_step_read_about_once(launches, call):
    call(LOGITS[:4])
    assert len(launches) <= 3
    assert count_reads(launches, LOGITS[:4]) <= 1.25


@pytest.mark.parametrize(
    ("call", "settings"),
    [(fs.softmax, {"temperature": 0.7}), (fs.filter_logits, {"top_p": 0.9}), (fs.probs, {"top_k": 50, "top_p": 0.9})],
)
def test_whole_rows_are_read_twice_and_written_once(launches, call, settings):
    output = call(LOGITS[:3], **settings)
    assert count_reads(launches, LOGITS[:3]) <= 2.4
    assert launches[-1].written == {output.untyped_storage().data_ptr(): output.nbytes}


def test_logprobs_read_once_and_their_gradient_reads_and_writes_once(launches):
    logits = LOGITS[:2].clone().requires_grad_()
    results = fs.logprobs_and_entropy(logits, torch.tensor([1, 2]))
    assert len(launches) == 2
    assert count_reads(launches, logits) <= 1.01
    assert measure_largest_temporary(launches, logits) < 1 / 4
    sum(results).sum().backward()
    assert measure_traffic(launches[2:], logits) <= 2.01


@pytest.mark.parametrize("mode", ["raw", "tempered"])
def test_a_stateless_serving_step_takes_at_most_four_launches(launches, mode):
    logits = LOGITS[:4]
    fs.sample_with_logprobs(
        logits,
        top_n=5,
        mode=mode,
        temperature=torch.tensor([0, 1, 0.7, 0.8]),
        top_k=torch.tensor([0, 0, 50, 0]),
        top_p=torch.tensor([1, 1, 1, 0.9]),
        seed=torch.arange(4),
        position=torch.arange(4),
        bitmask=pack_bitmask(torch.rand(4, VOCAB_SIZE) < 0.9),
        penalties=fs.Penalties(torch.randint(VOCAB_SIZE, (4, 1_024)), repetition=1.1, frequency=0.1),
    )
    assert len(launches) <= 4
    assert count_reads(launches, logits) <= 1.4
    assert measure_largest_temporary(launches, logits) < 1.1


@pytest.mark.parametrize("vocab_size", [32_000, VOCAB_SIZE])
def test_the_workspace_of_a_search_is_smaller_than_the_logits(launches, vocab_size):
    logits = LOGITS[:1, :vocab_size]
    fs.sample(logits, top_k=5_000)
    fs.threshold(logits, top_p=0.99)
    assert measure_largest_temporary(launches, logits) < 1


@pytest.mark.parametrize("has_draft_logits", [False, True])
def test_verify_draft_writes_no_probabilities(launches, has_draft_logits):
    target, draft = LOGITS[None, :3], LOGITS[None, 3:5]
    fs.verify_draft(target, draft.argmax(2), draft if has_draft_logits else None, top_k=50, top_p=0.9)
    assert len(launches) <= 3
    assert count_reads(launches, LOGITS[: 5 if has_draft_logits else 3]) <= 1.25
    assert sum(sum(launch.written.values()) for launch in launches) < target.nbytes / 4


def test_a_sampler_steps_traffic_depends_only_on_the_vectors_in_its_history(launches):
    logits, chunk_count = LOGITS[:1, :32_768], 100

    def count_step_bytes(history):
        sampler, start = fs.Sampler(logits.shape[1], 1), len(launches)
        slot = sampler.add_request(fs.SamplingParams(temperature=0, frequency_penalty=0.1), output_token_ids=history)
        sampler.sample_tokens(logits, [slot])
        count_reads(launches[start:], logits)
        return count_bytes(launches[start:])

    first_ids, all_ids = torch.arange(chunk_count) * 64, torch.arange(chunk_count * 64)
    first_vectors = all_ids[all_ids % 64 < 8].repeat(8)
    empty, short, long, full = map(count_step_bytes, ((), first_ids, first_vectors, all_ids))
    assert long == pytest.approx(short, abs=64)  # the two steps may record different tokens
    assert 0 < short - empty <= chunk_count * 64 * 5  # 2 bytes for each logit, one vector, and the lists
    assert full - short == pytest.approx(chunk_count * 56 * 8, abs=512)  # an entry and an override for each token
