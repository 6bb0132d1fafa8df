"""The torch operations around the kernels of the extra filters: host syncs, sorts and copies of the logits."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fastsample as fs

from ..support.checks import format_test_id

LOGITS = torch.zeros(4, 128_256, dtype=torch.bfloat16)
IDS = torch.zeros(4, 50, dtype=torch.int64)
ADJUSTMENTS = {"bitmask": fs.bitmask(128_256, banned=[3]), "penalties": fs.Penalties(IDS, presence=1.0)}
EVERY_FILTER = {"top_n_sigma": 2.0, "top_k": 50, "top_p": 0.9, "typical_p": 0.9, "eta_cutoff": 0.01}
EVERY_FILTER |= {"epsilon_cutoff": 0.01, "xtc_probability": 0.5, "filter_order": "temperature_last"}
SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.syncs, self.sorts, self.copy_count = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, vocab_size = func.overloadpacket.__name__, LOGITS.shape[1]
        has_mask_index = name.startswith("index") and any(
            getattr(leaf, "dtype", None) is torch.bool for leaf in tree_leaves(args[1])
        )
        if has_mask_index or (name != "index" and SYNCING_TAGS & set(func.tags)):
            self.syncs.append(name)
        if name in ("sort", "topk", "kthvalue") and args[0].shape[-1] >= vocab_size:
            self.sorts.append(name)
        result = func(*args, **kwargs or {})
        if name == "new_empty":  # no kernel will write it
            result.zero_()
        row_lengths = [leaf.shape[-1] for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.ndim]
        self.copy_count += vocab_size in row_lengths and not func.is_view
        return result


@pytest.fixture
def recorder(monkeypatch):
    """Selects the Triton backend for CPU tensors, and skips its launches."""
    pytest.importorskip("triton")
    from fastsample._triton.runtime import plan

    monkeypatch.setenv("FASTSAMPLE_BACKEND", "triton")
    monkeypatch.setattr(plan, "bind_kernel", lambda *_: plan.BoundKernel(lambda *arguments: None))
    plan.get_plan.cache_clear()
    yield OperationRecorder()
    plan.get_plan.cache_clear()


def test_the_recorder_detects_each_kind_of_operation(recorder):
    with recorder:
        LOGITS.sort().values.max().item()
    assert (recorder.syncs, recorder.sorts, recorder.copy_count) == (["_local_scalar_dense"], ["sort"], 1)


@pytest.mark.parametrize(
    ("settings", "mode"),
    [
        ({"filter_order": "joint", "top_k": 50, "top_p": 0.9}, "filtered"),
        ({"filter_order": "temperature_last", "top_p": 0.9, "min_p": 0.05, "temperature": 0.7}, "tempered"),
        ({"top_n_sigma": 1.0}, "raw"),
        ({"temperature": 0}, "adjusted"),
    ],
    ids=format_test_id,
)
def test_calls_that_write_no_copy_of_the_logits(recorder, settings, mode):
    with recorder:
        fs.sample(LOGITS, seed=1, position=0, on_invalid="mark", **ADJUSTMENTS, **settings)
        fs.sample_with_logprobs(
            LOGITS, top_n=5, mode=mode, seed=1, position=0, on_invalid="mark", **ADJUSTMENTS, **settings
        )
    assert (recorder.syncs, recorder.sorts, recorder.copy_count) == ([], [], 0)


@pytest.mark.parametrize("is_per_row", [False, True])
def test_stateless_calls_neither_sync_nor_sort(recorder, is_per_row):
    settings = {
        name: torch.tensor([value] * 4) if is_per_row and name != "filter_order" else value
        for name, value in EVERY_FILTER.items()
    }
    settings |= {"on_invalid": "mark", "seed": 1, "position": IDS[:, 0]}
    slots = LOGITS[:, None].expand(-1, 2, -1)
    with recorder:
        bias = fs.compute_dry_bias(IDS, multiplier=0.8, sequence_breaker_ids=IDS[0, :2])
        for mode in ("raw", "adjusted", "tempered", "filtered"):
            fs.sample_with_logprobs(LOGITS, top_n=5, mode=mode, bias=bias, **ADJUSTMENTS, **settings)
        for draft in ({}, {"draft_logits": slots[:, 1:]}, {"draft_probs": slots[:, 1:]}):
            fs.verify_draft(slots, IDS[:, :1], **draft, **settings)
    assert (recorder.syncs, recorder.sorts) == ([], [])


def test_a_sampler_neither_syncs_nor_sorts(recorder):
    sampler, slots = fs.Sampler(LOGITS.shape[1], 4), torch.arange(4)
    sampler.add_request(fs.SamplingParams(dry_multiplier=0.8, presence_penalty=1.0, **EVERY_FILTER), [1, 2, 1])
    with recorder:
        sampler.sample_tokens(LOGITS, slots, top_n=5, mode="filtered")
        sampler.verify_draft(LOGITS[:, None].expand(-1, 2, -1), slots, IDS[:, :1])
    assert (recorder.syncs, recorder.sorts) == ([], [])
