"""Assertions and inputs that several test files share."""

import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from . import reference

ROOT = Path(__file__).parents[2]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
INF, NAN = math.inf, math.nan

SETTINGS = [
    {"temperature": 0},
    {},
    {"temperature": 0.7, "min_p": 0.05},
    {"top_k": 50},
    {"top_k": 50, "top_p": 0.9, "temperature": 1.3},
    {"top_p": 0.9},
    {"top_p": 0.2, "min_p": 0.01, "temperature": 2.0},
    {"top_k": 110},
    {"top_k": 1000, "top_p": 0.8},
    {"top_k": 5000, "top_p": 0.95},
]


def format_test_id(value):
    """The `ids=` function for a test that is parametrized by a dict of settings."""
    return "-".join(f"{name}={setting}" for name, setting in value.items()) if isinstance(value, dict) else None


def probs_to_logits(probabilities, device="cpu"):
    return torch.tensor(probabilities, device=device).log()


def assert_distribution(tokens, probabilities):
    """A chi-square test at a significance level of 1e-6. Bins with an expected count under 10 are merged."""
    probabilities = reference.to_float64(probabilities)
    counts = np.bincount(
        np.ravel(tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens), minlength=len(probabilities)
    )
    assert counts[probabilities == 0].sum() == 0
    expected = probabilities * counts.sum()
    rare = expected < 10
    counts, expected = np.append(counts[~rare], counts[rare].sum()), np.append(expected[~rare], expected[rare].sum())
    statistic = ((counts - expected) ** 2 / np.maximum(expected, 10)).sum()
    degrees_of_freedom = max((expected > 0).sum() - 1, 1)
    assert torch.special.gammaincc(torch.tensor(degrees_of_freedom / 2), torch.tensor(statistic / 2)) > 1e-6


def assert_kept(row, ids, **settings):
    """Assert that `ids` is the float64 kept set for some `top_p` and `min_p` within 1e-5 of those in `settings`.

    Returns the ids by descending logit, and their unnormalized probabilities.
    """
    narrowest, widest = dict(settings), dict(settings)
    if settings.get("top_p") is not None and settings["top_p"] < 1:
        narrowest["top_p"], widest["top_p"] = max(settings["top_p"] - 1e-5, 0), settings["top_p"] + 1e-5
    if settings.get("min_p"):
        narrowest["min_p"], widest["min_p"] = min(settings["min_p"] * (1 + 1e-5), 1), settings["min_p"] * (1 - 1e-5)
    sorted_ids, unnormalized_probs = reference.compute_kept_set(row, **widest)
    assert len(reference.compute_kept_set(row, **narrowest)[0]) <= len(ids) <= len(sorted_ids)
    assert sorted(ids) == sorted(sorted_ids[: len(ids)])
    return sorted_ids[: len(ids)], unnormalized_probs[: len(ids)]


def list_finite_ids(filtered_row):
    return (filtered_row > -INF).nonzero()[:, 0].tolist()


def pack_bitmask(allowed):
    """Pack `[..., V]` booleans into xgrammar's int32 layout."""
    padded = torch.nn.functional.pad(allowed.cpu(), (0, -allowed.shape[-1] % 32))
    return torch.from_numpy(np.packbits(padded.numpy(), -1, "little").view(np.int32)).to(allowed.device)


def run_python(*arguments, cwd=ROOT, check=True, **variables):
    """Run Python in a subprocess with the environment `variables`. `TRITON_INTERPRET` is not inherited."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "FASTSAMPLE_BACKEND")
    }
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0 or not check, result.stdout[-2000:] + result.stderr[-4000:]
    return result
