"""`no_repeat_ngram` against its definition."""

import math

import pytest
import torch

import fastsample as fs

from ..support.checks import list_finite_ids
from ..support.hub import DEVICE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("n", [1, 2, 3, 5])
@pytest.mark.parametrize("length", [0, 1, 2, 4, 5, 60])
def test_bans_are_the_tokens_that_would_repeat_an_ngram(n, length):
    """Ids 0 and 1 are in the vocabulary, -1 is padding, and 2 and -2 are placeholders."""
    tokens = torch.tensor([0, 0, 1, 1, -1, -1, 2, -2], device=DEVICE)[torch.randint(8, (32, length))]
    logits = torch.zeros(32, 2, device=DEVICE)
    filtered = fs.filter_logits(logits, bias=fs.no_repeat_ngram(n)(tokens), on_invalid="mark")
    for row, filtered_row in zip(tokens.tolist(), filtered, strict=True):
        row = [token for token in row if token != -1]
        ngrams = [row[start : start + n] for start in range(len(row) - n + 1)]
        assert list_finite_ids(filtered_row) == [token for token in range(2) if [*row, token][-n:] not in ngrams]


def test_sample_obeys_repeated_bans(device):
    tokens = torch.tensor([[0, 3, 0, 3, 0, 2, 0], [0, 3, 0, 3, 0, 2, 1], [1, 3, 1, *[-1] * 4]], device=device)
    logits = torch.arange(4.0, device=device).expand(3, -1)
    assert fs.sample(logits, temperature=0, bias=fs.no_repeat_ngram(2)(tokens)).tolist() == [1, 3, 2]


def test_the_loops_ignore_placeholders_in_the_prompt():
    def compute_logits(tokens):
        return torch.tensor([0, 1, 2, -math.inf], device=DEVICE).expand(len(tokens), -1)

    prompt = torch.tensor([[1, 70, 70, 1, 2, 1]], device=DEVICE)
    options = {"max_new_tokens": 1, "bias": fs.no_repeat_ngram(2)}
    assert fs.generate(compute_logits, prompt, temperature=0, **options)[0, -1] == 1
    assert fs.beam_search(compute_logits, prompt, beam_width=2, **options).sequences[0, 0, -1] == 1


@pytest.mark.parametrize(("n", "error"), [(0, ValueError), (2.0, TypeError)])
def test_invalid_ngram_size(n, error):
    with pytest.raises(error, match="n must"):
        fs.no_repeat_ngram(n)
