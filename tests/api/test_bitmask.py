"""`bitmask` against its definition, and the validation of packed masks."""

import functools
import math

import numpy as np
import pytest
import torch

import fastsample as fs

from ..support.checks import pack_bitmask
from ..support.hub import DEVICE
from .profiling import profile_call


def list_set_bits(words):
    return [token for token in range(32 * len(words)) if int(words[token // 32]) >> token % 32 & 1]


@pytest.mark.parametrize("vocab", [1, 31, 32, 33, 200])
def test_every_form_packs_the_same_bits(vocab):
    flags = (torch.rand(vocab, 3, 2) < 0.5).to(DEVICE).permute(2, 1, 0)
    flags[0, 0], flags[1, 1] = True, False
    lists = [[row.nonzero().flatten().tolist() for row in rows] for rows in flags]
    padded = torch.arange(vocab, device=DEVICE).where(flags, -1)
    before = flags.clone(), padded.clone()

    mask = fs.bitmask(vocab, allowed=flags)
    assert (mask.dtype, mask.shape, mask.device) == (torch.int32, (2, 3, math.ceil(vocab / 32)), flags.device)
    assert [[list_set_bits(row) for row in rows] for rows in mask.cpu()] == lists
    rows_as_tensors = [[row[row >= 0] for row in rows] for rows in padded]
    for tokens in (padded, padded.int(), rows_as_tensors):
        assert torch.equal(fs.bitmask(vocab, allowed=tokens), mask)
    for tokens in (lists, flags.tolist(), flags.cpu().numpy(), padded.cpu().numpy()[..., ::-1]):
        assert torch.equal(fs.bitmask(vocab, allowed=tokens), mask.cpu())
    assert torch.equal(fs.bitmask(vocab, banned=~flags), mask)
    assert torch.equal(fs.bitmask(vocab, banned=padded), fs.bitmask(vocab, allowed=~flags))
    assert torch.equal(flags, before[0])
    assert torch.equal(padded, before[1])


def test_bans_take_precedence_and_a_single_row_broadcasts():
    assert list_set_bits(fs.bitmask(40, allowed=range(30, 36), banned={31, np.int64(33)})) == [30, 32, 34, 35]
    mask = fs.bitmask(40, allowed=torch.tensor([[1, 2, 2], [2, 39, -1]], device=DEVICE), banned=[2])
    assert [list_set_bits(row) for row in mask] == [[1], [39]]
    assert list_set_bits(fs.bitmask(40)) == list_set_bits(fs.bitmask(40, banned=[])) == list(range(40))
    assert list_set_bits(fs.bitmask(40, allowed=[])) == []
    assert fs.bitmask(40, banned=torch.zeros(0, 3, dtype=torch.int64)).shape == (0, 2)


def test_sample_obeys_the_mask(device):
    logits = torch.arange(70.0, device=device).expand(2, -1)
    assert fs.sample(logits, temperature=0, bitmask=fs.bitmask(70, allowed=[[3, 31], [64]])).tolist() == [31, 64]
    assert fs.sample(logits, temperature=0, bitmask=fs.bitmask(70, banned=[[69, 68], []])).tolist() == [67, 69]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"allowed": [[1], [2, 40]]}, ValueError, "allowed must hold ids from 0 to 39.* got 40"),
        ({"banned": torch.tensor([[1, -2]])}, ValueError, "banned must hold ids from 0 to 39.* got -2"),
        ({"banned": [10**30]}, ValueError, "ids from 0 to 39"),
        ({"allowed": torch.ones(2, 39, dtype=torch.bool)}, ValueError, r"\[..., 40\]"),
        ({"allowed": torch.ones(2, 40, dtype=torch.int32)}, ValueError, "pass a mask as bool"),
        ({"allowed": [[True] * 40, [True]]}, ValueError, "bools"),
        ({"allowed": [True, 5]}, ValueError, "bools"),
        ({"allowed": torch.ones(2, 40)}, TypeError, "float32"),
        ({"allowed": [1.0]}, TypeError, "allowed"),
        ({"allowed": 3}, TypeError, "allowed"),
        ({"allowed": [[1], [2]], "banned": [[1], [2], [3]]}, ValueError, "leading shape"),
        ({"allowed": [[1, 2], 3]}, TypeError, "allowed"),
        ({"allowed": "12"}, TypeError, "allowed"),
        ({"allowed": [[[1], [2]], [[1]]]}, ValueError, "innermost"),
        ({"allowed": torch.zeros(2, 2, 1).long(), "banned": [[1], [2]]}, ValueError, "leading shape"),
        ({"vocab_size": 0}, ValueError, "vocab_size"),
    ],
)
def test_invalid_token_sets_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        fs.bitmask(**{"vocab_size": 40} | options)


@pytest.mark.parametrize("name", ["allowed", "banned"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("length", [950, 1_000, 1_024])
def test_an_integer_mask_is_not_read_as_ids(name, dtype, length):
    mask = (torch.arange(length) % 3 == 0).to(dtype)
    error, message = (ValueError, "pass a mask as bool") if dtype.itemsize >= 4 else (TypeError, "int32 or int64")
    for value in (mask, mask.numpy(), [mask, mask]):
        with pytest.raises(error, match=message):
            fs.bitmask(1_000, **{name: value})
    with pytest.raises(ValueError, match="pass a mask as bool"):
        fs.bitmask(1_000, **{name: mask.tolist()})


def test_a_mask_is_not_read_as_a_list_of_ids():
    logits, mask = torch.zeros(1, 50), torch.ones(1, 50, dtype=torch.uint8)
    for settings in ({"bias": (mask, logits - math.inf)}, {"penalties": fs.Penalties(mask, presence=1.0)}):
        with pytest.raises(TypeError, match="int32 or int64 token ids"):
            fs.sample(logits, **settings)


@pytest.mark.parametrize(
    "call",
    [
        fs.sample,
        fs.sample_with_logprobs,
        fs.probs,
        functools.partial(fs.kept_tokens, top_k=3),
        lambda logits, bitmask: fs.verify_draft(logits[None], torch.zeros(1, 0, dtype=torch.int64), bitmask=bitmask),
    ],
)
def test_a_packed_mask_must_cover_half_the_vocabulary(call):
    logits, mask = torch.zeros(1, 640), torch.full((10,), -1, dtype=torch.int32)
    call(logits, bitmask=mask)
    for word_count in (0, 1, 9):
        with pytest.raises(ValueError, match="at least half the vocabulary"):
            call(logits, bitmask=mask[:word_count])


def test_allowed_and_banned_broadcast():
    assert fs.bitmask(8, allowed=[[1, 2], [1, 3]], banned=[[1]]).tolist() == [[4], [8]]
    assert fs.bitmask(8, allowed=[[1, 2]], banned=[[1], [2]]).tolist() == [[4], [2]]
    allowed, banned = torch.rand(2, 1, 40) < 0.5, torch.rand(1, 3, 40) < 0.5
    assert torch.equal(fs.bitmask(40, allowed=allowed, banned=banned), pack_bitmask(allowed & ~banned))
    assert torch.equal(fs.bitmask(40, allowed=allowed, banned=banned[0, :1]), pack_bitmask(allowed & ~banned[0, :1]))


def test_few_ids_may_repeat_and_be_padded():
    ids = torch.tensor([[31, -1, 31, 999, 0, 0], [-1] * 6, [63, 62, 64, 63, 5, -1]], device=DEVICE)
    expected = [[0, 31, 999], [], [5, 62, 63, 64]]
    for tokens in (ids, [ids[0], [-1], ids[2, :5].tolist()], [list(row) for row in ids]):
        assert [list_set_bits(row) for row in fs.bitmask(1_000, allowed=tokens).cpu()] == expected


@pytest.mark.slow
def test_ragged_lists_are_not_padded_to_the_longest():
    lists = [list(range(50_000))] + [[row] for row in range(250)]
    mask = fs.bitmask(50_304, allowed=lists)
    assert list_set_bits(mask[0].tolist()) == lists[0]
    assert list_set_bits(mask[-1].tolist()) == lists[-1]
    assert profile_call(lambda: fs.bitmask(50_304, allowed=lists)).peak_bytes < 4 * mask.nbytes


@pytest.mark.parametrize("name", ["allowed", "banned"])
def test_vmap_equals_the_batched_call(name):
    ids = torch.randint(-1, 200, (3, 4))
    for tokens in (ids, torch.rand(3, 200) < 0.5):
        assert torch.equal(
            torch.vmap(lambda row: fs.bitmask(200, **{name: row}))(tokens), fs.bitmask(200, **{name: tokens})
        )
    with pytest.raises(ValueError, match="outside the vocabulary"):
        torch.vmap(lambda row: fs.bitmask(200, **{name: row}))(ids + 200)


@pytest.mark.needs_gpu
def test_packing_does_not_sync():
    ids = torch.randint(2, 1_000, (4, 100), device="cuda")
    forms = [ids, ids[:, :3], [ids[0], ids[1, :3], [5], [ids[3, 0], 6]], [7, 8], torch.rand(4, 1_000) < 0.5]
    torch.cuda.set_sync_debug_mode("error")
    try:
        masks = [fs.bitmask(1_000, allowed=ids, banned=tokens) for tokens in forms]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    for mask, tokens in zip(masks, forms, strict=True):
        assert torch.equal(mask.cpu(), fs.bitmask(1_000, allowed=ids.cpu()) & fs.bitmask(1_000, banned=tokens).cpu())
