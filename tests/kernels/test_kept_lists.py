"""`kept_tokens` in two launches, and logprobs over a `kept` list in one launch forward and one backward."""

import pytest
import torch

import fastsample as fs

from ..support import reference
from ..support.checks import INF
from ..support.rows import make_flat_logits
from ..support.traffic import needs_interpreter

VOCAB_SIZE = 4_200  # two blocks of the gradient


def make_inputs(list_length, device):
    """Each list has a repeated id, padding, and the vocabulary's last id."""
    kept = torch.randint(VOCAB_SIZE, (2, list_length))
    kept[:, 1], kept[:, 2], kept[:, -1] = kept[:, 0], -1, VOCAB_SIZE - 1
    return make_flat_logits(2, VOCAB_SIZE).to(device), kept[:, 0].to(device), kept.to(device)


def compute_gradient(logprobs, entropy, leaf):
    return torch.autograd.grad(logprobs.sum() + 0.5 * entropy.sum(), leaf)[0]


@pytest.mark.parametrize(("list_length", "inplace_backward"), [(5, False), (64, True), (65, True), (1_024, False)])
def test_values_and_gradients_match_float64(kernel_device, assert_kernels, list_length, inplace_backward):
    logits, tokens, kept = make_inputs(list_length, kernel_device)
    leaf, exact_leaf = logits.requires_grad_(), logits.detach().double().requires_grad_()
    with assert_kernels("compute_logprobs"):
        results = fs.logprobs_and_entropy(
            leaf * 1, tokens, kept=kept, temperature=0.7, inplace_backward=inplace_backward
        )
    with assert_kernels("write_gradient"):
        gradient = compute_gradient(*results, leaf)

    is_kept = (torch.arange(VOCAB_SIZE, device=kernel_device) == kept[:, :, None]).any(1)
    logprobs = (exact_leaf / 0.7).masked_fill(~is_kept, -INF).log_softmax(1)
    expected = logprobs.gather(1, tokens[:, None])[:, 0], -(logprobs.exp() * logprobs.masked_fill(~is_kept, 0)).sum(1)
    torch.testing.assert_close(tuple(results), tuple(value.float() for value in expected))
    torch.testing.assert_close(gradient, compute_gradient(*expected, exact_leaf).float())


@needs_interpreter
def test_only_the_kept_logits_are_read(launches):
    logits, tokens, kept = make_inputs(50, "cpu")
    compute_gradient(*fs.logprobs_and_entropy(logits.requires_grad_(), tokens, kept=kept), logits)
    for launch in launches:
        assert 0 < launch.read[logits.untyped_storage().data_ptr()] <= kept.numel() * logits.element_size()


def test_kept_tokens_takes_two_launches(kernel_device, assert_kernels):
    logits = make_flat_logits(2, VOCAB_SIZE).to(kernel_device)
    with assert_kernels("reduce_chunks", "list_kept_tokens"):
        kept = fs.kept_tokens(logits, top_k=96, top_p=0.7)
    for row, actual in zip(logits, kept.tolist(), strict=True):
        expected = reference.compute_kept_set(row, top_k=96, top_p=0.7)[0].tolist()
        assert actual == expected + [-1] * (96 - len(expected))
