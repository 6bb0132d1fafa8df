"""Validation accepts the numbers that torch.export and torch.compile substitute for Python and NumPy scalars."""

import numpy as np
import pytest
import torch

import fastsample as fs

pytestmark = pytest.mark.slow


class LengthDependentHead(torch.nn.Module):
    def forward(self, logits, history):
        length = logits.shape[1]
        settings = {"temperature": 4 / length, "top_k": length, "bitmask": fs.bitmask(70, banned=history)}
        return (
            fs.sample(logits[:, -1], seed=7, position=length),
            fs.sample(logits[:, -1], seed=length, position=[length, length - 1], stream_index=length, **settings),
            fs.verify_draft(logits[:, :2], history[:, :1], seed=7, position=length - 2).tokens,
            fs.sample_with_logprobs(logits[:, -1], top_n=length, temperature=0).top_tokens,
        )


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_numbers_derived_from_a_dynamic_size(strict):
    def make_inputs(length):
        return torch.randn(2, length, 70), torch.randint(70, (2, length))

    dynamic = {1: torch.export.Dim("length", min=3, max=70)}
    program = torch.export.export(
        LengthDependentHead(), make_inputs(5), dynamic_shapes=(dynamic, dynamic), strict=strict
    )
    for inputs in map(make_inputs, (3, 70)):
        torch.testing.assert_close(program.module()(*inputs), LengthDependentHead()(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_position_of_unbounded_size(strict):
    class Head(torch.nn.Module):
        def forward(self, logits):
            return fs.sample(logits[:, -1], seed=logits.shape[1], position=logits.shape[1])

    dynamic = ({1: torch.export.Dim("length")},)
    program = torch.export.export(Head(), (torch.zeros(2, 5, 900),), dynamic_shapes=dynamic, strict=strict)
    assert torch.equal(program.module()(torch.zeros(2, 9, 900)), Head()(torch.zeros(2, 9, 900)))


@pytest.mark.parametrize("integer_type", [np.int64, np.int32])
def test_numpy_scalars_compile(integer_type):
    def run_calls(logits, count, fraction):
        settings = {"top_k": count, "top_p": fraction, "temperature": fraction, "seed": count, "position": count}
        return (
            *fs.sample_with_logprobs(logits, top_n=count, stream_index=count, **settings),
            *fs.beam_step(logits[None], logits[None, :, 0], count),
            fs.kept_tokens(logits, top_k=count),
        )

    torch.compiler.reset()
    compiled, logits = torch.compile(run_calls, fullgraph=True, backend="aot_eager"), torch.randn(3, 40)
    for count in (3, 5):
        arguments = logits, integer_type(count), np.float64(count / 6)
        torch.testing.assert_close(compiled(*arguments), run_calls(*arguments))


def test_bitmask_compiles_for_lists_and_numpy_scalars():
    def pack_masks(ids, vocab_size):
        return fs.bitmask(vocab_size, allowed=[[1, 2, 39], [3]], banned=ids), fs.bitmask(40, banned=[1, np.int64(2)])

    torch.compiler.reset()
    arguments = torch.tensor([[2], [-1]]), np.int64(40)
    torch.testing.assert_close(
        torch.compile(pack_masks, fullgraph=True, backend="aot_eager")(*arguments), pack_masks(*arguments)
    )
