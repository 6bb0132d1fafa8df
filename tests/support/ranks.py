"""One rank of test_distributed.py. Usage: python -m tests.support.ranks RANK WORLD_SIZE RENDEZVOUS_FILE CHECKS"""

import contextlib
import datetime
import itertools
import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import fastsample as fs
from fastsample.distributed import _sample, logprobs_and_entropy, sample

from .checks import INF, NAN, assert_distribution, pack_bitmask
from .logprobs import assert_gradient, compute_gradient, make_batch
from .rows import make_flat_logits, make_lm_logits

CANDIDATE_SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": [0, 0.5, 2]},
    {"top_k": 50},
    {"top_k": 50, "top_p": [0.5, 0.9, 1], "min_p": 0.01},
]
GATHERING_SETTINGS = [{"top_p": 0.9}, {"min_p": 0.1}, {"top_k": [1, 0, 70]}, {"top_k": 2_000}]
GATHERING_SETTINGS += [{"top_k": 9, "top_n_sigma": 2.0, "typical_p": [0.5, 0.9, 1], "xtc_probability": 0.5}]


class Rank:
    def __init__(self, rank, world_size, device):
        self.rank, self.world_size, self.device = rank, world_size, device

    def make_shard(self, logits, starts=None):
        """Shards are uneven and unaligned unless `starts` says otherwise. The last is padded with NaN."""
        vocab_size = logits.shape[-1]
        starts = starts or [0, *(vocab_size * part // (self.world_size + 1) + 3 for part in range(1, self.world_size))]
        start, stop = [*starts, vocab_size + 9][self.rank : self.rank + 2]
        shard = torch.nn.functional.pad(logits, (0, 99), value=NAN)[..., start:stop].to(self.device)
        return shard, {"vocab_start": start, "vocab_size": vocab_size}

    def list_layouts(self, vocab_size):
        """Uneven shards, a narrow one, ones that are all padding, and an empty one."""
        return [
            None,
            *(starts[: self.world_size] for starts in ([0, 128, 130], [0, vocab_size + 2, vocab_size + 4], [0, 0, 9])),
        ]

    def sample_tokens(self, logits, starts=None, call=sample, **settings):
        shard, shard_arguments = self.make_shard(logits, starts)
        return call(shard, **shard_arguments, **settings).cpu()

    def compute_scores(self, logits, tokens, starts=None, call=logprobs_and_entropy, **settings):
        shard, shard_arguments = self.make_shard(logits, starts)
        return [part.cpu() for part in call(shard, tokens, **shard_arguments, **settings)]

    def assert_scores(self, logits, tokens, starts=None, call=logprobs_and_entropy, **settings):
        """The values of the full rows, bit for bit on every rank, and gradients that add up to the full rows'."""
        logits = logits.detach().requires_grad_()
        results = self.compute_scores(logits, tokens, starts, call, **settings)
        expected = fs.logprobs_and_entropy(logits, tokens, **settings)
        torch.testing.assert_close(results, list(expected), rtol=1e-6, atol=1e-5, equal_nan=True)
        assert len(set(map(str, self.gather_lists(torch.cat([part.flatten() for part in results]))))) == 1
        with record_collectives() as sent:
            actual = compute_gradient(results, logits).double().to(self.device)
        assert not sent
        dist.all_reduce(actual)
        assert_gradient(actual.to("cpu", logits.dtype), compute_gradient(expected, logits))

    def gather_lists(self, tokens):
        gathered = [None] * self.world_size
        dist.all_gather_object(gathered, tokens.tolist())
        return gathered


@contextlib.contextmanager
def record_collectives():
    """The bytes that this rank sends in each collective."""
    sent = []

    def patch_collective(name, index):
        original = getattr(dist, name)
        return mock.patch.object(
            dist, name, lambda *args, **kwargs: (sent.append(args[index].nbytes), original(*args, **kwargs))
        )

    with patch_collective("all_gather", 1), patch_collective("all_reduce", 0), patch_collective("broadcast", 0):
        yield sent


def check_seeded_tokens(rank, is_quick=False):
    logits = torch.cat([make_lm_logits(1, 3_001), make_flat_logits(1, 3_001), torch.zeros(1, 3_001)]).bfloat16()
    adjustments = {"bitmask": pack_bitmask(logits < 9), "penalties": fs.Penalties(logits.topk(9).indices, presence=2)}
    layouts = [None] if is_quick else rank.list_layouts(3_001)
    for settings, starts, position in itertools.product(
        [*CANDIDATE_SETTINGS, *GATHERING_SETTINGS, adjustments], layouts, range(1 if is_quick else 4)
    ):
        settings = settings | {"seed": 7, "position": position}
        assert torch.equal(rank.sample_tokens(logits, starts, **settings), fs.sample(logits, **settings)), (
            settings,
            starts,
        )
    for other in (logits[0], logits.double().view(1, 3, -1), logits[:0]):
        assert torch.equal(
            rank.sample_tokens(other, top_k=5, seed=1, position=1), fs.sample(other, top_k=5, seed=1, position=1)
        )


def check_unseeded_tokens(rank):
    torch.manual_seed(rank.rank)
    row = make_flat_logits(1, 200)[0]
    for settings in ({}, {"top_k": 20}, {"top_p": 0.8}):
        tokens = rank.sample_tokens(row.expand(4_000, -1), **settings)
        assert rank.gather_lists(tokens) == [tokens.tolist()] * rank.world_size
        assert_distribution(tokens, fs.probs(row, **settings))
        assert not torch.equal(tokens, rank.sample_tokens(row.expand(4_000, -1), **settings))


def check_collectives(rank):
    for settings in CANDIDATE_SETTINGS:
        with record_collectives() as small:
            rank.sample_tokens(make_flat_logits(3, 1_000), **settings)
        with record_collectives() as large:
            rank.sample_tokens(make_flat_logits(3, 50_000), **settings)
        assert 1 <= len(small) <= 2
        assert small == large
    with record_collectives() as sent:
        for vocab_size in (1_000, 50_000):
            rank.compute_scores(make_flat_logits(3, vocab_size), torch.arange(3))
    assert sent == [32, sent[1]] * 2


def check_invalid_rows(rank):
    logits = make_flat_logits(5, 500)
    logits[0, -1], logits[1], logits[2, :-1], logits[3, [5, 490]] = NAN, -INF, -INF, INF
    for settings in ({"temperature": 0}, {}, {"top_k": 9}, {"top_p": 0.9}):
        settings = settings | {"seed": 1, "position": 1}
        assert torch.equal(
            rank.sample_tokens(logits, on_invalid="mark", **settings), fs.sample(logits, on_invalid="mark", **settings)
        )
        if rank.device == "cpu":
            with pytest.raises(ValueError, match=r"row 0 .* NaN"):
                rank.sample_tokens(logits, **settings)
            with pytest.raises(ValueError, match="exactly once"):
                sample(logits[4], vocab_start=0, vocab_size=1_500, **settings)


def check_dtensors(rank):
    logits = make_lm_logits(2, 1_001).to(rank.device)
    mesh = init_device_mesh(logits.device.type, (rank.world_size,))
    for vocab_size in (None, 990):
        tokens = sample(distribute_tensor(logits, mesh, [Shard(1)]), vocab_size=vocab_size, seed=1, position=1)
        assert torch.equal(tokens, fs.sample(logits[:, :vocab_size], seed=1, position=1))
        sharded, full = distribute_tensor(logits, mesh, [Shard(1)]).requires_grad_(), logits.clone().requires_grad_()
        results = logprobs_and_entropy(sharded, tokens, vocab_size=vocab_size, temperature=0.7)
        expected = fs.logprobs_and_entropy(full[:, :vocab_size], tokens, temperature=0.7)
        torch.testing.assert_close(results, expected)
        actual = compute_gradient(results, sharded)
        assert actual.placements == sharded.placements
        assert_gradient(actual.full_tensor(), compute_gradient(expected, full))
    with pytest.raises(ValueError, match="last dimension"):
        sample(distribute_tensor(logits, mesh, [Shard(0)]))
    for call in (fs.entropy, lambda x: fs.logprobs(x, tokens), lambda x: fs.kept_tokens(x, top_k=2)):
        with pytest.raises(TypeError, match="DTensor"):
            call(sharded)
    with pytest.raises(TypeError, match=r"kept .* DTensor"):
        fs.entropy(logits, kept=distribute_tensor(logits.topk(4).indices, mesh, [Shard(1)]))


def check_scores(rank, is_quick=False):
    for starts, several_tokens in itertools.product([None] if is_quick else rank.list_layouts(301), [False, True]):
        logits, tokens = make_batch(
            dtype=torch.float32 if several_tokens else torch.bfloat16, several_tokens=several_tokens
        )
        logits[1, 0, [20, 290]] = 30  # a tie across shards, in a greedy row
        logits[0, 0, 1:], tokens[1, 0], tokens[0, 0] = -INF, 20, 0
        rank.assert_scores(logits, tokens, starts, temperature=[[0.7, 1, 2], [0, 1, 0.5]])
    for other in (make_flat_logits(1, 50)[0].double(), make_flat_logits(0, 50)):
        rank.assert_scores(other, other.argmax(-1))


def check_invalid_scores(rank):
    logits, tokens = make_flat_logits(7, 500), torch.tensor([1, 1, 499, 5, 500, 1, 499])
    logits[0, -1], logits[1], logits[2, :-1], logits[3, [5, 490]], logits[6] = NAN, -INF, -INF, INF, 0
    rank.assert_scores(logits, tokens, temperature=[1, 1, 1, 1, 1, -1, 0], on_invalid="mark")
    if rank.device == "cpu":
        for row, cause in ((0, "NaN"), (1, "-inf"), (4, "from 0 to 499")):
            with pytest.raises(ValueError, match=f"row 1 .*{cause}"):
                rank.compute_scores(logits[[2, row]], tokens[[2, row]])
    logits, tokens = logits[2:4].requires_grad_(), tokens[2:4]
    with pytest.raises(RuntimeError, match="first derivatives"):
        torch.autograd.grad(rank.compute_scores(logits, tokens)[0].sum(), logits, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives"):
        torch.func.jvp(lambda x: rank.compute_scores(x, tokens), (logits,), (logits,))


def check_disagreement(rank):
    """Only the last rank differs. Every rank must raise, and the group must still work afterwards."""
    if rank.device != "cpu" or rank.world_size == 1:
        return
    logits, ids, is_last = make_flat_logits(2, 300), torch.tensor([[1], [2]]), rank.rank == rank.world_size - 1
    seeded = {"seed": 1, "position": 0}
    for common, other in [
        (seeded, {"seed": 2}),
        (seeded, {"position": 1}),
        ({"seed": [1, 2], "position": 0}, {"seed": [2, 1]}),
        ({}, seeded),
        ({}, {"temperature": 0}),
        ({"temperature": [1, 2]}, {"temperature": [1, 3]}),
        ({"top_k": 5}, {"top_k": 50}),
        ({"top_k": 5}, {"top_k": None, "top_p": 0.9}),
        ({"top_k": 5}, {"eta_cutoff": 0.1}),
        ({"min_p": 0.1}, {"min_p": 0.2}),
        ({"bias": logits[0]}, {"bias": logits[0].flip(0)}),
        ({"bitmask": pack_bitmask(logits < 1)}, {"bitmask": pack_bitmask(logits < 2)}),
        ({"penalties": fs.Penalties(ids)}, {"penalties": fs.Penalties(ids.flip(0))}),
        ({"penalties": fs.Penalties(ids)}, {"penalties": fs.Penalties(ids, presence=1)}),
        ({}, {"on_invalid": "mark"}),
    ]:
        with pytest.raises(ValueError, match="ranks disagree"):
            rank.sample_tokens(logits, **(common | other if is_last else common))
    for other in (logits[:1], logits[:0], logits.half()):
        with pytest.raises(ValueError, match="ranks disagree"):
            rank.sample_tokens(other if is_last else logits, top_k=5)
    for tokens, temperature in ((ids + is_last, 1), (ids, 1 + is_last)):
        with pytest.raises(ValueError, match="ranks disagree"):
            rank.compute_scores(logits, tokens, temperature=temperature)
    for other_logits, other_ids in ((logits[:1], ids[:1]), (logits, ids.repeat(1, 3)), (logits[:0], ids[:0])):
        with pytest.raises(ValueError, match="ranks disagree"):
            rank.compute_scores(*((other_logits, other_ids) if is_last else (logits, ids)))
    with pytest.raises(ValueError, match="exactly once"):
        logprobs_and_entropy(logits, ids, vocab_start=0, vocab_size=300)


def check_invalid_arguments(rank):
    """Only the last rank's arguments are invalid. Every rank must raise ValueError, and that one names the cause."""
    if rank.device != "cpu" or rank.world_size == 1:
        return
    logits, tokens, is_last = make_flat_logits(2, 300), torch.tensor([1, 2]), rank.rank == rank.world_size - 1
    shard, common = rank.make_shard(logits)
    for call, name, value in [
        (sample, "top_p", 1.5),
        (sample, "top_k", "50"),
        (sample, "seed", 1),
        (sample, "vocab_start", -1),
        (sample, "shard", None),
        (logprobs_and_entropy, "tokens", tokens[:1]),
        (logprobs_and_entropy, "temperature", torch.ones(2, requires_grad=True)),
    ]:
        arguments = {"shard": shard} | common | ({} if call is sample else {"tokens": tokens})
        with pytest.raises(ValueError, match=name if is_last else "another rank's arguments are invalid"):
            call(**arguments | ({name: value} if is_last else {}))
    with pytest.raises(TypeError, match="top_k"):
        rank.sample_tokens(logits, top_k="50")


def check_a_new_setting_gathers(rank):
    """A setting that the sharded sampler does not know must make it gather the logits."""
    original = _sample.get_named_settings
    with mock.patch.object(_sample, "get_named_settings", lambda request: original(request) | {"typical_p": 0.5}):
        for settings in CANDIDATE_SETTINGS:
            with record_collectives() as sent:
                rank.sample_tokens(make_flat_logits(3, 1_000), **settings)
            assert sent[-1] == make_flat_logits(3, 1_000).nbytes


def check_compiled(rank):
    torch.manual_seed(rank.rank)
    logits, tokens = make_batch(several_tokens=True)
    compiled = torch.compile(logprobs_and_entropy, fullgraph=True, backend="aot_eager")
    rank.assert_scores(logits, tokens, call=compiled, temperature=0.7)
    compiled, logits = torch.compile(sample, fullgraph=True, backend="aot_eager"), make_flat_logits(20, 200)
    for settings in ({}, {"top_k": 20}, {"top_p": 0.8}):
        first, second = (rank.sample_tokens(logits, call=compiled, **settings) for _ in range(2))
        assert rank.gather_lists(first) == [first.tolist()] * rank.world_size
        assert fs.probs(logits, **settings).gather(1, first[:, None]).all()
        assert not torch.equal(first, second)
    for step in range(10):
        settings = {"seed": 3, "position": step, "temperature": 1 + step / 10, "top_k": 9}
        assert torch.equal(rank.sample_tokens(logits, call=compiled, **settings), fs.sample(logits, **settings))


def check_compiled_errors(rank):
    if rank.device != "cpu" or rank.world_size == 1:
        return
    torch.compiler.reset()
    logits, tokens = make_flat_logits(3, 50), torch.arange(3)
    compiled = torch.compile(logprobs_and_entropy, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="ranks disagree"):
        rank.compute_scores(logits[rank.rank :], tokens[rank.rank :], call=compiled)
    with pytest.raises(ValueError, match="this rank's arguments" if rank.rank else "another rank"):
        rank.compute_scores(logits, tokens[rank.rank :], call=compiled)
    compiled = torch.compile(sample, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="top_p" if rank.rank else "another rank"):
        rank.sample_tokens(logits, call=compiled, top_p=0.5 + rank.rank)


def check_no_sync(rank):
    shard, shard_arguments = rank.make_shard(make_flat_logits(3, 9_001).requires_grad_())
    shard, ids = shard.detach().requires_grad_(), torch.arange(3, device=rank.device)
    torch.cuda.set_sync_debug_mode("error")
    for settings in ({}, {"top_k": 50, "seed": ids, "position": ids}, {"top_p": 0.9}):
        sample(shard, **shard_arguments, **settings)
    sum(logprobs_and_entropy(shard, ids, **shard_arguments)).sum().backward()
    torch.cuda.set_sync_debug_mode("default")
    assert shard.grad.any()


def main(rank, world_size, rendezvous, checks):
    rank, world_size = int(rank), int(world_size)
    device = f"cuda:{rank}" if checks == "nccl" else "cpu"
    if checks == "nccl":
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("nccl" if checks == "nccl" else "gloo", f"file://{rendezvous}", timeout, world_size, rank)
    if checks == "interpreted":
        from . import interpreter

        interpreter.patch_interpreter()
        launches = interpreter.record_launches(setattr)
        check_seeded_tokens(Rank(rank, world_size, device), is_quick=True)
        check_scores(Rank(rank, world_size, device), is_quick=True)
        assert launches
    else:
        for check in (
            check_seeded_tokens,
            check_unseeded_tokens,
            check_collectives,
            check_invalid_rows,
            check_dtensors,
            check_scores,
            check_invalid_scores,
            check_disagreement,
            check_invalid_arguments,
            check_a_new_setting_gathers,
        ):
            check(Rank(rank, world_size, device))
        if world_size < 3:  # compiling is slow, and a third rank adds nothing to it
            check_compiled(Rank(rank, world_size, device))
            check_compiled_errors(Rank(rank, world_size, device))
        if checks == "nccl":
            check_no_sync(Rank(rank, world_size, device))
    dist.destroy_process_group()
    print("checked", flush=True)
    # torch's DTensor and compiler caches keep the group's threads alive, and one that frees a tensor while Python
    # shuts down aborts the process. A failed check has raised before this line.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
