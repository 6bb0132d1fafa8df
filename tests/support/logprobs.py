"""A float64 reference for logprobs and entropy, and inputs and assertions for the tests of their gradients."""

import torch

import fastsample as fs

from .checks import INF, NAN
from .rows import make_lm_logits


def compute_reference_scores(logits, tokens, temperature=1.0, kept=None):
    """The logprobs and entropy in plain torch, differentiable to any order."""
    ids = tokens if tokens.ndim == logits.ndim else tokens.unsqueeze(-1)
    is_padding = (ids < 0).all(-1, True)
    is_excluded = logits.isneginf()
    if kept is not None:
        is_excluded = is_excluded | (kept.unsqueeze(-1) != torch.arange(logits.shape[-1], device=kept.device)).all(-2)
    divisor = torch.as_tensor(temperature, dtype=torch.float64, device=logits.device).unsqueeze(-1)
    scaled = logits.double().masked_fill(is_excluded | is_padding, 0) / divisor
    logprobs = scaled.masked_fill(is_excluded & ~is_padding, -INF).log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.masked_fill(is_excluded, 0)).sum(-1).masked_fill(is_padding.squeeze(-1), 0)
    return logprobs.gather(-1, ids.clamp_min(0)).masked_fill(ids < 0, 0).view(tokens.shape), entropy


def compute_gradient(results, logits):
    """The gradient of a fixed, unevenly weighted sum of the results."""
    weights = [torch.arange(1, result.numel() + 1).cos().view(result.shape).to(result) for result in results]
    return torch.autograd.grad(results, logits, weights)[0]


def assert_gradient(actual, expected):
    """The tolerance is the dtype's rounding error, plus float32's in the terms that were summed."""
    torch.testing.assert_close(actual.double(), expected.double(), rtol=torch.finfo(actual.dtype).eps, atol=3e-6)


def assert_scores(logits, tokens, call=fs.logprobs_and_entropy, inplace_backward=False, **settings):
    """Compare the values and the gradient with the reference, and return the gradient."""
    float64_logits = logits.detach().double().clone().requires_grad_()
    logits = logits.detach().requires_grad_()
    expected_results = compute_reference_scores(float64_logits, tokens, **settings)
    results = call(logits, tokens, inplace_backward=inplace_backward, **settings)
    for actual, expected in zip(results, expected_results, strict=True):
        assert actual.dtype == torch.promote_types(logits.dtype, torch.float32)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4)
    gradient = compute_gradient(results, logits)
    assert gradient.dtype == logits.dtype
    assert_gradient(gradient, compute_gradient(expected_results, float64_logits))
    return gradient


def make_batch(device="cpu", dtype=torch.float32, vocab_size=301, several_tokens=False):
    """Logits `[2, 3, V]` with -inf entries and a padding row of NaNs, and their most likely tokens, some repeated."""
    logits = make_lm_logits(6, vocab_size).view(2, 3, -1)
    logits[0, :, 5::3] = -INF
    tokens = logits.topk(3).indices[..., [1, 0, 0, 2]] if several_tokens else logits.argmax(-1)
    logits[1, 1], tokens[1, 1] = NAN, -100
    if several_tokens:
        tokens[0, 1, 1], tokens[1, 0, :3] = -1, -100
    return logits.to(device, dtype), tokens.to(device)


def list_kept(logits):
    return fs.kept_tokens(logits, top_k=20, min_p=0.002, on_invalid="mark")
