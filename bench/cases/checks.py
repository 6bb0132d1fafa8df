"""Correctness checks against the float64 reference.

Each `make_*_check` takes a few rows of a call's arguments, on the CPU. It returns `is_correct(actual, is_seeded)`, a
predicate on the same rows of a result, so that the reference runs once for all implementations.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support import reference

# Float32 sums move the boundary of the nucleus slightly.
TOLERANCE = 1e-3


def _map_rows(function, logits, settings):
    """Call `function(row, **row_settings)` for each row. NumPy's sort releases the GIL, so threads help."""
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(function, row, **reference.get_row_settings(settings, index))
            for index, row in enumerate(logits)
        ]
    return [future.result() for future in futures]


def _find_cutoff(row, margin, top_k=None, top_p=None, min_p=None, temperature=1.0):
    """Return the lowest kept logit, with the filters widened by `margin`. Some samplers keep all ties with the k-th."""
    if top_k and margin > 0:
        top_k = int((row >= row.topk(min(top_k, len(row))).values[-1]).sum())
    top_p, min_p = top_p and top_p + margin, min_p and min_p * (1 - margin)
    ids, _ = reference.compute_kept_set(row, temperature, top_k, top_p, min_p)
    return row[ids[-1]]


def _find_cutoffs(logits, margin, settings):
    return torch.stack(_map_rows(_find_cutoff, logits, settings | {"margin": margin}))


def _gather_tokens(values, ids):
    return values.gather(-1, ids.long().unsqueeze(-1)).squeeze(-1)


def _is_close(actual, expected, rtol=0.0):
    return actual.shape == expected.shape and torch.allclose(actual.double(), expected, rtol=rtol, atol=TOLERANCE)


def _is_same_distribution(actual, expected):
    return ((actual.double() - expected).abs().sum(-1) <= 2 * TOLERANCE + torch.finfo(actual.dtype).eps).all()


def _has_distinct_ids(ids):
    return (ids.sort().values.diff() != 0).all()


def make_tokens_check(logits, seed, position, bitmask=None, bias=None, penalties=None, **settings):
    """Every token is in the kept set, and a seeded token equals the reference's."""
    logits = reference.apply_adjustments(logits, bitmask, bias, penalties)
    cutoffs = _find_cutoffs(logits, TOLERANCE, settings)
    draws = _map_rows(reference.sample_row, logits, settings | {"seed": seed, "position": position})
    expected = [int(draw[0]) for draw in draws]

    def is_correct(actual, is_seeded):
        return (_gather_tokens(logits, actual) >= cutoffs).all() and (not is_seeded or actual.tolist() == expected)

    return is_correct


def make_softmax_check(input, temperature=1.0):
    expected = (input.double() / temperature).softmax(-1)
    return lambda actual, _: _is_same_distribution(actual, expected)


def make_log_softmax_check(input, temperature):
    expected = (input.double() / temperature).log_softmax(-1)
    return lambda actual, _: _is_close(actual, expected, 2 * torch.finfo(input.dtype).eps)


def make_topk_check(input, k, sorted=True):
    expected = input.topk(k).values

    def is_correct(actual, _):
        values, indices = actual
        sorted_values = values if sorted else values.sort(descending=True).values
        return sorted_values.equal(expected) and input.gather(1, indices).equal(values) and _has_distinct_ids(indices)

    return is_correct


def make_multinomial_check(input, num_samples, replacement=False):
    def is_correct(actual, _):
        has_positive_weights = actual.shape == (len(input), num_samples) and (input.gather(1, actual) > 0).all()
        return has_positive_weights and (replacement or _has_distinct_ids(actual))

    return is_correct


def make_threshold_check(logits, **settings):
    lowest, highest = _find_cutoffs(logits, TOLERANCE, settings), _find_cutoffs(logits, -TOLERANCE, settings)

    def is_correct(actual, _):
        values, ids = actual
        return values.equal(_gather_tokens(logits, ids)) and ((lowest <= values) & (values <= highest)).all()

    return is_correct


def make_probs_check(logits, **settings):
    expected = torch.stack(list(map(torch.from_numpy, _map_rows(reference.compute_probs, logits, settings))))
    return lambda actual, _: _is_same_distribution(actual, expected)


def make_filter_logits_check(logits, temperature=1.0, **settings):
    is_correct = make_probs_check(logits, temperature=temperature, **settings)
    return lambda actual, is_seeded: is_correct((actual.double() / temperature).softmax(-1), is_seeded)


def make_kept_tokens_check(logits, top_k, **settings):
    """The listed logits are compared, since `torch.topk` orders ties differently."""
    expected = torch.full((len(logits), top_k), -math.inf, dtype=logits.dtype)
    for index, (ids, _) in enumerate(_map_rows(reference.compute_kept_set, logits, settings | {"top_k": top_k})):
        expected[index, : len(ids)] = logits[index, ids]
    return lambda actual, _: logits.gather(1, actual.clamp_min(0)).masked_fill(actual < 0, -math.inf).equal(expected)


def _mask_outside(logits, kept):
    """Set the logits whose ids are not in `kept` to -inf."""
    if kept is None:
        return logits
    is_kept = torch.stack([torch.isin(torch.arange(logits.shape[1]), row) for row in kept])
    return logits.masked_fill(~is_kept, -math.inf)


def make_logprobs_check(logits, tokens, kept=None):
    expected = _gather_tokens(_mask_outside(logits.double(), kept).log_softmax(-1), tokens)
    return lambda actual, _: _is_close(actual, expected)


def make_training_check(logits, tokens, kept=None):
    """The result is the logprobs, the entropy if the call returns one, and the gradient of their sum."""
    exact_logits = logits.double().requires_grad_()
    distribution = torch.distributions.Categorical(logits=_mask_outside(exact_logits, kept))
    outputs = distribution.log_prob(tokens), distribution.entropy()

    def is_correct(actual, _):
        expected = outputs[: len(actual) - 1]
        (gradient,) = torch.autograd.grad(sum(expected).sum(), exact_logits, retain_graph=True)
        rtol = 2 * torch.finfo(logits.dtype).eps
        return all(map(_is_close, actual, expected)) and _is_close(actual[-1], gradient, rtol)

    return is_correct


def make_softmax_gradient_check(input, output_gradient, temperature):
    exact_input = input.double().requires_grad_()
    probs = (exact_input / temperature).softmax(-1)
    (gradient,) = torch.autograd.grad(probs, exact_input, output_gradient.double())
    # The gradient is a difference of two terms, each rounded to the input's dtype, so the error scales with the terms.
    term_size = (probs.detach() * output_gradient.abs()).sum(-1) / temperature
    max_error = (TOLERANCE + 4 * torch.finfo(input.dtype).eps) * term_size

    def is_correct(actual, _):
        return _is_same_distribution(actual[0], probs) and ((actual[1] - gradient).abs().sum(-1) <= max_error).all()

    return is_correct


def make_continuation_check(model, prompt, max_new_tokens, **settings):
    """Every loop must do the same work. The tokens may differ, since 16-bit rounding decides near ties."""
    batch_size, length = prompt.shape
    return lambda actual, _: actual.shape == (batch_size, length + max_new_tokens) and actual[:, :length].equal(prompt)


def make_beam_step_check(logits, scores, n):
    totals = (logits.double().log_softmax(-1) + scores.unsqueeze(-1)).flatten(1)
    expected = totals.topk(n).values

    def is_correct(actual, _):
        new_scores, beams, tokens = actual
        selected_totals = totals.gather(1, beams * logits.shape[-1] + tokens)
        return _is_close(new_scores, expected) and _is_close(selected_totals, expected)

    return is_correct


def make_serving_check(logits, top_n, **arguments):
    """The result is `(tokens,)` if `top_n` is None, and otherwise `(tokens, logprobs, top_tokens, top_logprobs)`."""
    has_correct_tokens = make_tokens_check(logits, **arguments)
    if top_n is None:
        return lambda actual, is_seeded: has_correct_tokens(actual[0], is_seeded)
    raw_logprobs = logits.double().log_softmax(-1)
    expected_top = raw_logprobs.topk(top_n).values

    def is_correct(actual, is_seeded):
        tokens, logprobs, top_tokens, top_logprobs = actual
        return (
            has_correct_tokens(tokens, is_seeded)
            and _is_close(logprobs, _gather_tokens(raw_logprobs, tokens))
            and _is_close(top_logprobs, expected_top)
            and _is_close(raw_logprobs.gather(1, top_tokens), expected_top)
        )

    return is_correct


def make_sampler_check(penalties, position, **arguments):
    """A request's position is the length of its history."""
    return make_serving_check(penalties=penalties, position=penalties.generated.shape[1], **arguments)


def make_verify_draft_check(target_logits, draft_tokens, draft_logits, seed, position, **settings):
    """The result is a prefix of the draft and one more token, all in the target's kept sets, and then padding."""
    cutoffs = _find_cutoffs(target_logits.flatten(0, 1), TOLERANCE, settings).view(target_logits.shape[:2])
    columns = torch.arange(target_logits.shape[1])

    def is_correct(actual, _):
        tokens, accepted = actual[0], actual[1].unsqueeze(1)
        is_padding = columns > accepted
        is_kept = _gather_tokens(target_logits, tokens.clamp_min(0)) >= cutoffs
        matches_draft = (tokens[:, :-1] == draft_tokens) | (columns[:-1] >= accepted)
        is_padded = (tokens == -1).equal(is_padding)
        return (accepted >= 0).all() and is_padded and matches_draft.all() and (is_kept | is_padding).all()

    return is_correct
