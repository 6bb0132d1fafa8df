"""`inplace_backward` saves memory where that is safe, and gives the right gradient everywhere."""

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import fastsample as fs

from ..support.logprobs import (
    assert_scores,
    compute_gradient,
    make_batch,
)
from ..support.rows import make_flat_logits
from .profiling import profile_call


@pytest.mark.parametrize("several_tokens", [False, True])
def test_in_place_writes_the_view_and_nothing_else(device, several_tokens):
    logits, tokens = make_batch(device, torch.bfloat16, several_tokens=several_tokens)
    last = logits[:, -1].clone()
    actual = assert_scores(logits[:, :-1], tokens[:, :-1], inplace_backward=True)
    assert torch.equal(logits[:, :-1], actual)
    assert torch.equal(logits[:, -1], last)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:1].expand(3, -1),
        lambda x: x.T,
        lambda x: x[0].unfold(0, 5, 2),
        lambda x: x.view(3, 2, 4, 4)[:, :, :3, :3].transpose(0, 1),
    ],
    ids=["expanded", "transposed", "overlapping", "three strides"],
)
def test_logits_that_cannot_hold_their_gradient_are_unchanged(device, view):
    base = make_flat_logits(4, 24).to(device)
    assert_scores(view(base), view(base).argmax(-1), inplace_backward=True)
    assert torch.equal(base.cpu(), make_flat_logits(4, 24))


TOKENS = torch.arange(4)


def compute_loss(logits, inplace, tokens=TOKENS, **settings):
    return fs.logprobs(logits, tokens.to(logits.device), inplace_backward=inplace, **settings).sum()


def assert_same_gradient(run_backward, device="cpu"):
    """`run_backward(hidden, inplace)` must leave the same gradient in a leaf `[4, 30]` for both values of `inplace`."""
    gradients = []
    for inplace in (True, False):
        hidden = make_flat_logits(4, 30).to(device).requires_grad_()
        run_backward(hidden, inplace)
        gradients.append(hidden.grad)
    assert gradients[1].abs().max() > 0.1
    torch.testing.assert_close(*gradients)


class UncheckedSquare(torch.autograd.Function):
    """Keeps its input where autograd's version check does not see it."""

    @staticmethod
    def forward(ctx, values):
        ctx.values = values
        return values.square()

    @staticmethod
    def backward(ctx, result_grad):
        return 2 * ctx.values * result_grad


def run_under_hooks(function):
    def run_function(values):
        with saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor):
            return function(values)

    return run_function


BRANCHES = {
    "saved": torch.sin,
    "saved under hooks": run_under_hooks(torch.sin),
    "detached under hooks": run_under_hooks(lambda logits: logits.detach() * (logits + 1)),
    "checkpoint input": lambda logits: checkpoint(torch.sin, logits, use_reentrant=False),
    "checkpoint closure": lambda logits: checkpoint(lambda: logits.sin(), use_reentrant=False),
    "ctx attribute": UncheckedSquare.apply,
    "another in-place loss": lambda logits: compute_loss(logits, True, temperature=0.5),
}


@pytest.mark.parametrize("branch", BRANCHES)
def test_another_branch_keeps_the_logits(branch):
    def run_backward(hidden, inplace):
        logits = 2 * hidden
        (BRANCHES[branch](logits).sum() + compute_loss(logits, inplace)).backward()

    assert_same_gradient(run_backward)


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize("activation", [torch.tanh, run_under_hooks(torch.tanh)], ids=["saved", "under hooks"])
def test_an_operation_that_saved_its_result_keeps_the_logits(device, activation, with_kept):
    kept = torch.arange(9, device=device).expand(4, -1) if with_kept else None
    assert_same_gradient(
        lambda x, inplace: compute_loss(activation(x).view(4, 30), inplace, kept=kept).backward(), device
    )


def test_hooks_on_earlier_layers_do_not_prevent_overwriting(device):
    hidden = make_flat_logits(4, 30).to(device).requires_grad_()
    logits = 2 * checkpoint(torch.tanh, hidden, use_reentrant=False)
    copy = logits.detach().clone().requires_grad_()
    compute_loss(logits.view(4, 30), True).backward()
    assert torch.equal(logits.detach(), torch.autograd.grad(compute_loss(copy, False), copy)[0])


SPLITS = {
    "chunk": lambda logits: logits.chunk(2),
    "slices": lambda logits: (logits[:3], logits[3:]),
    "unbind": torch.unbind,
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("separately", [False, True])
def test_a_loss_on_each_view(split, separately):
    def run_backward(hidden, inplace):
        logits = hidden if separately else 2 * hidden
        losses = (compute_loss(view, inplace, view.argmin(-1)) for view in SPLITS[split](logits))
        for loss in losses if separately else [sum(losses)]:
            loss.backward()

    assert_same_gradient(run_backward)


def test_a_retained_graph_keeps_the_logits():
    def run_backward(hidden, inplace):
        loss = compute_loss(2 * hidden, inplace)
        loss.backward(retain_graph=True)
        loss.backward()

    assert_same_gradient(run_backward)


@pytest.mark.parametrize("branch", BRANCHES)
def test_an_earlier_branch_with_a_later_backward_pass_keeps_the_logits(branch):
    def run_backward(hidden, inplace):
        logits = hidden + 1
        other_loss = BRANCHES[branch](logits).sum()
        compute_loss(logits, inplace).backward()
        other_loss.backward()

    assert_same_gradient(run_backward)


def test_a_later_alias_in_another_graph_keeps_the_logits():
    def run_backward(hidden, inplace):
        logits = hidden + 1
        loss = compute_loss(logits, inplace)
        distillation_loss = run_under_hooks(lambda teacher: teacher.detach() * hidden)(logits).sum()
        loss.backward()
        distillation_loss.backward()

    assert_same_gradient(run_backward)


@pytest.mark.parametrize("branch", ["saved", "checkpoint closure", "ctx attribute", "another in-place loss"])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_a_later_backward_pass_that_needs_overwritten_logits_is_an_error(branch, is_leaf):
    hidden = make_flat_logits(4, 30).requires_grad_()
    logits = hidden if is_leaf else (hidden + 1).view(4, 30)
    loss, other_loss = compute_loss(logits, True), BRANCHES[branch](logits).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other_loss.backward()


def test_a_later_backward_pass_may_start_at_overwritten_logits():
    def run_backward(hidden, inplace):
        logits = (2 * hidden).view(4, 30)
        [gradient] = torch.autograd.grad(compute_loss(logits, inplace), logits)
        assert (gradient.data_ptr() == logits.data_ptr()) == inplace
        logits.backward(gradient)

    assert_same_gradient(run_backward)


def test_an_overwritten_leaf_may_be_used_again():
    values = make_flat_logits(4, 30)
    logits = values.clone().requires_grad_()
    for _ in range(2):
        assert torch.autograd.grad(compute_loss(logits, True), logits)[0].data_ptr() == logits.data_ptr()
    logits.detach().copy_(values)
    assert torch.equal(torch.autograd.grad(logits.sin().sum(), logits)[0], values.cos())


@pytest.mark.slow
def test_a_compiled_loss_inside_a_checkpoint():
    torch.compiler.reset()
    compiled = torch.compile(compute_loss, fullgraph=True, backend="aot_eager")
    compiled(2 * make_flat_logits(4, 30).requires_grad_(), True).backward()

    def compute_total(hidden, inplace):
        logits = 2 * hidden
        return logits.logsumexp(1).square().sum() + (compiled if inplace else compute_loss)(logits, inplace)

    assert_same_gradient(lambda *arguments: checkpoint(compute_total, *arguments, use_reentrant=False).backward())


@pytest.mark.slow
def test_a_checkpoint_inside_a_compiled_loss():
    def compute_total(hidden, inplace):
        return checkpoint(lambda x: compute_loss(2 * x, inplace), hidden, use_reentrant=False)

    torch.compiler.reset()
    compiled = torch.compile(compute_total, fullgraph=True, backend="aot_eager")
    assert_same_gradient(lambda x, inplace: (compiled if inplace else compute_total)(x, inplace).backward())


@pytest.mark.slow
def test_a_compiled_model_that_saved_the_logits():
    torch.compiler.reset()
    model = torch.compile(lambda x: x.view(2, 2, 30).tanh().view(4, 30), fullgraph=True, backend="aot_eager")
    assert_same_gradient(lambda x, inplace: compute_loss(model(x), inplace).backward())


@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing(device, reentrant):
    hidden, head = torch.randn(3, 8, device=device, requires_grad=True), torch.randn(8, 99, device=device)

    def compute_total(hidden, inplace):
        with torch.autocast(device, torch.bfloat16):
            logits = hidden @ head
            branch = logits.sin().sum()
            logprobs, entropy = fs.logprobs_and_entropy(logits, torch.arange(3), inplace_backward=inplace)
            assert logprobs.dtype == entropy.dtype == torch.float32
            return branch + (logprobs + entropy).sum()

    checkpoint(compute_total, hidden, True, use_reentrant=reentrant).backward()
    assert torch.equal(hidden.grad, torch.autograd.grad(compute_total(hidden, False), hidden)[0])


@pytest.mark.parametrize("with_kept", [False, True])
@pytest.mark.parametrize(("inplace", "limit"), [(False, 1.05), (True, 0.05)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_extra_memory_on_the_cpu(dtype, inplace, limit, with_kept):
    logits = torch.randn(4, 33, 32_001, dtype=dtype)[:, :-1].requires_grad_()
    tokens, kept = logits.argmax(-1), logits.topk(20).indices if with_kept else None
    profile = profile_call(
        lambda: compute_gradient(fs.logprobs_and_entropy(logits, tokens, kept=kept, inplace_backward=inplace), logits)
    )
    assert profile.peak_bytes < limit * logits.nbytes


@pytest.mark.needs_gpu
@pytest.mark.parametrize(("inplace", "limit"), [(False, 1.05), (True, 0.05)])
def test_extra_memory_on_a_gpu(inplace, limit):
    logits = torch.randn(4, 129, 151_936, device="cuda", dtype=torch.bfloat16)[:, :-1].requires_grad_()
    tokens = logits.argmax(-1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    compute_gradient(fs.logprobs_and_entropy(logits, tokens, inplace_backward=inplace), logits)
    assert torch.cuda.max_memory_allocated() - before < limit * logits.nbytes
