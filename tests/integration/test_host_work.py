"""On a GPU the host time of each torch operation bounds a decoding loop, so the loops must use few, and no sync."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fastsample as fs
from fastsample._generation import history
from fastsample._ops import extra_filters, primitives
from fastsample._ops.backends import select_backend

from ..support.hub import DEVICE, make_tiny_gpt2

VOCAB_SIZE = 70
PROMPT = torch.tensor([[1, 2, 3], [4, 5, 6]], device=DEVICE)
LOGITS = torch.randn(VOCAB_SIZE, VOCAB_SIZE, generator=torch.Generator().manual_seed(0)).to(DEVICE)
LOGITS[:, 0] = -1e4  # EOS is never sampled, so each run takes all its steps

# Host costs, in operations called from Python. `torch.multinomial` calls 13 more from C++.
BACKEND_CALL_COST, MULTINOMIAL_COST = 3, 8
PRIMITIVES = "sample_tokens", "sample_and_score", "apply_filters", "extend_beams", "compute_softmax", "select_topk"


class OperationCounter(TorchDispatchMode):
    """Counts operations other than views, outside the backend."""

    def __init__(self):
        super().__init__()
        self.count, self.is_paused = 0, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (self.is_paused or func.is_view):
            self.count += MULTINOMIAL_COST if func is torch.ops.aten.multinomial.default else 1
        return func(*args, **kwargs or {})

    def assign_cost(self, function, cost):
        def call_paused(*args):
            self.is_paused = True
            result = function(*args)
            self.count, self.is_paused = self.count + cost, False
            return result

        return call_paused


def count_operations_per_step(run_steps, backend_call_cost):
    """The difference between two runs leaves out the work of starting and finishing."""
    counts, backend = [], select_backend(LOGITS)
    for step_count in (8, 16):
        with pytest.MonkeyPatch.context() as patch, OperationCounter() as counter:
            calls = [(primitives, name) for name in (*PRIMITIVES, "compute_logprobs")]
            for module, name in [*calls, (extra_filters, "find_typical_band"), (backend, "sample_with_history")]:
                patch.setattr(module, name, counter.assign_cost(getattr(module, name), backend_call_cost))
            # This check runs only on the CPU.
            patch.setattr(history, "_has_marked_rows", counter.assign_cost(history._has_marked_rows, 0))
            run_steps(step_count)
        counts.append(counter.count)
    return (counts[1] - counts[0]) / 8


def get_logits(tokens):
    return LOGITS[: len(tokens)]


def list_stream(*args, **options):
    return list(fs.stream(*args, **options))


SAMPLING = {"seed": [1, 2], "top_p": [0.8, 0.9], "penalties": fs.Penalties(PROMPT[:, :0], PROMPT, 1.2)}
BANS = {"eos_token_id": 0, "min_new_tokens": 99, "bias": fs.no_repeat_ngram(3)}


@pytest.mark.parametrize(
    ("loop", "options", "limit"),
    [
        (fs.generate, SAMPLING, 1),
        (fs.generate, SAMPLING | {"eos_token_id": 0}, 10),
        (list_stream, SAMPLING | {"eos_token_id": 0}, 12),
        (fs.generate, SAMPLING | BANS, 21),
        (fs.beam_search, {"beam_width": 3}, 9),
        (fs.beam_search, {"beam_width": 3, "eos_token_id": 0}, 27),
        (fs.beam_search, {"beam_width": 3} | BANS, 57),
    ],
)
def test_operations_per_step(loop, options, limit):
    assert (
        count_operations_per_step(lambda count: loop(get_logits, PROMPT, max_new_tokens=count, **options), 0) <= limit
    )


CPU_TABLES = {"bitmask": fs.bitmask(VOCAB_SIZE, banned=[1]), "bias": lambda tokens: torch.zeros(VOCAB_SIZE)}


@pytest.mark.needs_gpu
@pytest.mark.parametrize(
    ("loop", "options"),
    [
        (fs.generate, SAMPLING | {"bias": fs.no_repeat_ngram(3)}),
        (fs.generate, {"temperature": lambda index: [1.0, 2.0], "num_return_sequences": 2, **CPU_TABLES}),
        (list_stream, SAMPLING | {"top_n": 2}),
        (fs.beam_search, {"beam_width": 3}),
    ],
)
def test_loops_without_eos_never_sync(loop, options):
    loop(get_logits, PROMPT, max_new_tokens=2, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = loop(get_logits, PROMPT, max_new_tokens=5, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(result) == 5 if loop is list_stream else result[0].shape[-1] == 8


@pytest.mark.needs_gpu
@pytest.mark.parametrize(("loop", "options"), [(fs.generate, SAMPLING), (fs.beam_search, {"beam_width": 3})])
def test_loops_with_eos_wait_for_the_whole_stream_only_to_trim_the_result(loop, options):
    options = options | {"eos_token_id": 0, "min_new_tokens": 3, "bitmask": CPU_TABLES["bitmask"]}
    loop(get_logits, PROMPT, max_new_tokens=5, **options)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as warnings:
            loop(get_logits, PROMPT, max_new_tokens=20, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(warnings) == 1


@pytest.mark.parametrize("output_scores", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"top_k": 0, "temperature": 0.7},
        {},
        {"top_p": 0.9, "min_p": 0.05, "temperature": 0.7},
        {"top_k": 0, "repetition_penalty": 1.2},
        {"top_k": 0, "suppress_tokens": [3]},
        {"top_k": 0, "sequence_bias": [[[5], 1.0]]},
        {"typical_p": 0.9},
        {"no_repeat_ngram_size": 3},
    ],
    ids=lambda options: "-".join(options),
)
def test_hf_generate_does_less_than_transformers(options, output_scores):
    hf, model = pytest.importorskip("fastsample.hf", exc_type=ImportError), make_tiny_gpt2()
    options = options | {"do_sample": True, "eos_token_id": None}
    options |= {"output_scores": output_scores, "return_dict_in_generate": True}
    actual = count_operations_per_step(
        lambda count: hf.generate(model, PROMPT, max_new_tokens=count, **options), BACKEND_CALL_COST
    )
    assert actual < count_operations_per_step(lambda count: model.generate(PROMPT, max_new_tokens=count, **options), 0)
