"""The valid range of each per-row setting. Validation applies it to numbers, and the torch backend to tensors."""

import math
import sys
from typing import Any, NamedTuple

import torch


class Rule(NamedTuple):
    """The type and the inclusive bounds of a setting."""

    kind: Any  # int or float
    low: float
    high: float
    requirement: str  # completes "NAME must be ..."
    off: float | None = None  # the value that is equivalent to None, if the setting accepts None


_FLOAT32 = torch.finfo(torch.float32)
RULES = {
    "temperature": Rule(float, 0, sys.float_info.max, "finite and at least 0"),
    "top_k": Rule(int, -1, math.inf, "positive, or 0 or -1 for no limit", off=0),
    "top_p": Rule(float, 0, 1, "between 0 and 1", off=1),
    "min_p": Rule(float, 0, 1, "between 0 and 1", off=0),
    "top_n_sigma": Rule(float, 0, math.inf, "at least 0, or inf for no limit", off=math.inf),
    "typical_p": Rule(float, 0, 1, "between 0 and 1", off=1),
    "epsilon_cutoff": Rule(float, 0, 1, "between 0 and 1", off=0),
    "eta_cutoff": Rule(float, 0, 1, "between 0 and 1", off=0),
    "xtc_probability": Rule(float, 0, 1, "between 0 and 1", off=0),
    "xtc_threshold": Rule(float, 0, 1, "between 0 and 1"),
    "multiplier": Rule(float, 0, _FLOAT32.max, "finite and at least 0"),
    "base": Rule(float, 1, _FLOAT32.max, "finite and at least 1"),
    "allowed_length": Rule(int, 1, 2**31 - 1, "from 1 to 2**31 - 1"),
    "last_n": Rule(int, 0, 2**63 - 1, "at least 0 and below 2**63"),
    "repetition": Rule(float, _FLOAT32.tiny, _FLOAT32.max, "finite and above 0"),
    "presence": Rule(float, -_FLOAT32.max, _FLOAT32.max, "finite"),
    "frequency": Rule(float, -_FLOAT32.max, _FLOAT32.max, "finite"),
    "seed": Rule(int, -(2**63), 2**64 - 1, "a signed or unsigned 64-bit integer"),
    "position": Rule(int, 0, 2**63 - 1, "at least 0 and below 2**63"),
    "stream_index": Rule(int, 0, 2**63 - 1, "at least 0 and below 2**63"),
}
