"""The launches that adjustments and a `Sampler`'s state take on long rows, and the layout of that state."""

import pytest
import torch

import fastsample as fs
from fastsample import _sampler_state
from fastsample._request import Adjustments, Request, RngState
from fastsample._sampler_math import append_tokens

from ..support import reference
from ..support.backends import use_torch_backend
from ..support.checks import INF, format_test_id, pack_bitmask
from ..support.rows import make_lm_logits

VOCAB_SIZE = 8_200
SAMPLING_KERNELS = "reduce_chunks", "sample_rows"
TOPK_KERNELS = "find_pivot", "collect_candidates", "rank_candidates"


@pytest.fixture
def logits(kernel_device):
    return make_lm_logits(2, VOCAB_SIZE).to(kernel_device, torch.bfloat16)


@pytest.mark.parametrize(
    ("bias_count", "settings"),
    [(0, {"top_p": 0.9}), (2, {"temperature": 0}), (8, {"top_k": 50}), (8, {"top_k": 300}), (9, {"top_k": 50})],
    ids=format_test_id,
)
def test_a_bitmask_and_up_to_8_biased_ids_need_no_overrides(assert_kernels, logits, bias_count, settings):
    top_ids = logits.cpu().topk(10).indices
    adjustments = {
        "bitmask": pack_bitmask(torch.ones(2, VOCAB_SIZE, dtype=torch.bool).scatter(1, top_ids[:, :1], False))
    }
    if bias_count:  # bans, and then a large bias on the last id
        ids, values = top_ids[:, 1 : 1 + bias_count].clone(), torch.full((2, bias_count), -INF)
        ids[1, -1], values[1, -1] = VOCAB_SIZE - 1, 30.0
        adjustments["bias"] = ids, values
    with assert_kernels(*["build_overrides"] * (bias_count > 8), *SAMPLING_KERNELS):
        tokens = fs.sample(logits, seed=1, position=2, **settings, **adjustments)
    assert tokens.tolist() == reference.sample_batch(
        reference.apply_adjustments(logits, **adjustments), 1, 2, **settings
    )


@pytest.mark.slow
@pytest.mark.parametrize(("top_n", "mode"), [(None, "raw"), (3, "raw"), (3, "tempered"), (3, "filtered")])
def test_a_sampler_step_takes_two_launches_and_three_with_logprobs(assert_kernels, logits, top_n, mode):
    top_ids = logits.topk(3).indices.tolist()
    requests = [
        fs.SamplingParams(top_p=0.9, seed=1, presence_penalty=3.0, logit_bias={top_ids[0][1]: 2.0}),
        fs.SamplingParams(
            top_k=20, seed=2, stop_token_ids=top_ids[1][:1], min_tokens=5, bad_words_ids=[top_ids[1][1:]]
        ),
    ]

    def run_two_steps():
        sampler = fs.Sampler(VOCAB_SIZE, 2, device=logits.device)
        slots = [sampler.add_request(params, [7], ids[1:2]) for params, ids in zip(requests, top_ids, strict=True)]
        return [sampler.sample_tokens(logits, slots, top_n=top_n, mode=mode) for _ in range(2)]

    scoring_kernel = "score_tokens" if mode == "raw" else "find_cutoff"
    with assert_kernels(*[*SAMPLING_KERNELS, *[scoring_kernel] * (top_n is not None)] * 2):
        actual = run_two_steps()
    with use_torch_backend():
        torch.testing.assert_close(actual, run_two_steps())


def test_the_kernels_and_the_host_agree_on_the_layout_of_the_state():
    """`kernels/` imports nothing from the host, so it repeats these constants."""
    pytest.importorskip("triton")
    from fastsample.kernels.common import history, rows

    expected = {name: value for name, value in vars(_sampler_state).items() if name.isupper()}
    columns = _sampler_state.IntegerColumns._fields
    expected |= {name.upper(): index for index, name in enumerate(columns) if name not in ("top_k", "seed")}
    expected["COLUMN_COUNT"] = len(columns)
    expected["COUNT_UNIT"] = 1 << _sampler_state.COUNT_SHIFT
    expected["BIAS_INDEX_MASK"] = (1 << _sampler_state.COUNT_SHIFT - _sampler_state.BIAS_INDEX_SHIFT) - 1
    assert {name: (vars(rows) | vars(history))[name].value for name in expected} == expected
    assert expected["MAX_BIAS_COUNT"] <= expected["BIAS_INDEX_MASK"]


@pytest.mark.slow
@pytest.mark.parametrize(("has_dense_bias", "top_n"), [(False, 7), (True, 7), (False, 100)])
def test_a_history_and_a_bias_may_share_chunks_and_vectors(assert_kernels, logits, has_dense_bias, top_n):
    """Each backend's step, whose `top_n` reveals the adjusted logits of the biased and the penalized tokens."""
    from fastsample import _torch, _triton

    logits, vocab_size = logits.clone(), logits.shape[1]
    generated, bias_ids = torch.tensor([[3, 3, 70, 130, 300]] * 2), torch.tensor([[3, 5, 90, 200]] * 2)
    logits[:, [3, 5, 70, 90, 130, 200, 300]] = 30.0
    bias = {"bias_ids": bias_ids, "bias_values": torch.tensor([[1.0, 2.0, 3.0, 4.0]] * 2)}
    if has_dense_bias:
        bias = {"dense_bias": torch.zeros(2, vocab_size).scatter(1, bias_ids, bias["bias_values"])}
    adjustments = Adjustments(
        **{name: table.to(logits.device) for name, table in bias.items()}, repetition=1.1, frequency=0.25
    )

    def run_two_steps(backend):
        history = _sampler_state.allocate_history(2, vocab_size, logits.device)
        append_tokens(history, torch.arange(2, device=logits.device), generated.to(logits.device))
        request = Request(logits, adjustments=adjustments)
        steps = [
            backend.sample_with_history(request, RngState(1, step, 1), history, "tempered", top_n) for step in range(2)
        ]
        return [list(step) for step in steps], history.entries, history.chunk_flags

    kernels = [*["build_overrides"] * (not has_dense_bias), *SAMPLING_KERNELS, "find_cutoff"]
    if top_n > 96:
        kernels[1:1] = "build_overrides", "reduce_chunks", "write_filtered"  # an adjusted copy
        kernels += *TOPK_KERNELS, "reduce_parts", "compute_logprobs"
    with assert_kernels(*kernels * 2):
        actual = run_two_steps(_triton)
    torch.testing.assert_close(actual, run_two_steps(_torch))
