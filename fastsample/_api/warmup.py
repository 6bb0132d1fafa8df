"""Compiles kernels before their first use."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from .._arguments.scalars import check_count
from .._arguments.tensors import LOGIT_DTYPES
from .._ops.backends import select_backend, uses_kernels
from .._request import MAX_VOCAB_SIZE

FEATURES = (
    *("sample", "filters", "logprobs", "adjustments", "softmax", "topk"),
    *("multinomial", "beam", "speculative", "training", "sampler", "extra_filters"),
)


def warmup(
    vocab_size: int, dtype: torch.dtype, device: torch.device | str | int, features: Iterable[str] | str = ("sample",)
) -> None:
    """Compile the kernels of the named features, for any batch size and settings, on all cores.

    It advances no generator, and does nothing where the torch backend is used.

    Args:
        vocab_size: V, the last dimension of the logits.
        dtype: The dtype of the logits.
        device: The device of the logits.
        features: ``"all"``, or any of ``"sample"``, ``"filters"``, ``"logprobs"``, ``"softmax"``, ``"topk"``,
            ``"multinomial"``, ``"beam"``, ``"speculative"``, ``"training"``, ``"sampler"``, ``"extra_filters"``
            and ``"adjustments"``. The last adds ``bitmask``, ``bias`` and ``penalties`` to ``sample`` and to the other
            features named. Default: ``("sample",)``.

    Returns:
        None.

    Raises:
        TypeError: If ``vocab_size`` is not an integer, or ``dtype`` is not a dtype of logits.
        ValueError: If ``vocab_size`` is out of range, or a feature is unknown.

    Example:
        >>> fs.warmup(32_000, torch.bfloat16, "cpu", features=["sample", "logprobs"])
    """
    vocab_size = check_count("vocab_size", vocab_size, 1, MAX_VOCAB_SIZE)
    if dtype not in LOGIT_DTYPES:
        raise TypeError(f"dtype must be float32, bfloat16, float16 or float64, got {dtype!r}")
    names = set(FEATURES if features == "all" else [features] if isinstance(features, str) else features)
    if unknown := names.difference(FEATURES):
        raise ValueError(f'features must be "all" or among {FEATURES}, got {sorted(unknown, key=str)}')
    probe = torch.empty(1, dtype=dtype, device=device)
    if not uses_kernels(probe):
        return
    if "adjustments" in names:  # `generate` keeps its penalties as a `Sampler` does
        names.add("sampler")
    if "extra_filters" in names:  # they are composed of these
        names |= {"sample", "filters", "logprobs"}
    calls = list(select_backend(probe).list_warmup_calls(vocab_size, dtype, probe.device, names))
    stream = torch.cuda.current_stream(probe.device) if probe.is_cuda else None

    def run_call(call: Callable[[], object]) -> None:
        with torch.cuda.stream(stream):
            call()

    # The compiler releases the GIL, so threads use every core. Triton's interpreter runs one kernel at a time.
    with ThreadPoolExecutor(1 if os.environ.get("TRITON_INTERPRET") == "1" else None) as pool:
        list(pool.map(run_call, calls))
