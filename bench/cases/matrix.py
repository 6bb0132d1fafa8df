"""Which cases are timed on which inputs. The full product would take hours, so each group varies a few parameters."""

import itertools
import math
import re
from functools import partial

import torch

from . import calls, filters, loops, peers, sampling, serving, sharded, training
from .case import Configuration

# In order of importance: a run that reaches its time limit omits the last ones.
GROUPS = (
    *("sample", "serving", "calls", "large-k", "filters", "short", "shapes", "small"),
    *("training", "generation", "untuned", "sharded"),
)
DEFAULT_GROUPS = tuple(group for group in GROUPS if group != "untuned")
DEFAULT_VOCAB_SIZE = 128_256
OTHER_VOCAB_SIZES = (32_000, 50_257, 151_936, 262_144)
SHORT_VOCAB_SIZES = (2, 16, 256, 2048, 8192)
DEFAULT_DTYPES = {"cuda": torch.bfloat16, "cpu": torch.float32}

# On a GPU. The groups that are not listed have both clocks, and fastsample's host time as well.
GROUP_CLOCKS = {
    **dict.fromkeys(("large-k", "short", "shapes"), ("graph",)),
    **dict.fromkeys(("small", "training", "generation", "sharded"), ("eager",)),
}
TORCH_ONLY_GROUPS = ("short", "small", "untuned")  # no other library is timed

COMMON_SAMPLING_CASES = [sampling.TEMPERATURE, sampling.TOP_K_TOP_P, sampling.TOP_P]
STATELESS_CASES = [*sampling.CASES, *sampling.LARGE_K_CASES, *calls.CASES, *serving.STATELESS_CASES]


def get_default_device():
    return "cuda" if torch.cuda.is_available() else "cpu"


def list_implementations(configuration):
    names = [name for name in configuration.case.implementations if peers.can_run(name, configuration.device)]
    if configuration.group in TORCH_ONLY_GROUPS:
        return [name for name in names if not peers.is_peer(name)]
    return names


def list_clocks(configuration, implementation):
    if configuration.device == "cpu":
        return ("eager",)
    # The graph is last: capture empties the allocator's cache, which would slow the next eager call.
    default = ("eager", "host", "graph") if implementation == "fastsample" else ("eager", "graph")
    return GROUP_CLOCKS.get(configuration.group, default)


def list_configurations(device, groups=DEFAULT_GROUPS, recordings=(), pattern=""):
    """Return the configurations whose names match `pattern`: those of the `recordings` first, then the `groups`."""
    configurations = []
    for path in recordings:
        batch_sizes, vocab_size = (1, 64 if device == "cuda" else 8), load_recording(path).shape[1]
        configurations += make_grid(device, "recorded", STATELESS_CASES, batch_sizes, [path], [vocab_size])
    configurations += [configuration for configuration in _build_matrix(device) if configuration.group in groups]
    return [configuration for configuration in configurations if re.search(pattern, str(configuration))]


def make_grid(device, group, cases, row_counts, kinds=("lm",), vocab_sizes=(DEFAULT_VOCAB_SIZE,), dtype=None):
    dtype = dtype or DEFAULT_DTYPES[device]
    return [
        Configuration(group, case, kind, _get_batch_size(case, row_count), vocab_size, dtype, device)
        for kind, case, vocab_size, row_count in itertools.product(kinds, cases, vocab_sizes, row_counts)
    ]


def _get_batch_size(case, row_count):
    """If a sequence has several rows, return the largest power of two that has at most `row_count` rows in all."""
    if case.rows_per_sequence > 1:
        return 2 ** int(math.log2(max(1, row_count // case.rows_per_sequence)))
    return max(row_count, case.min_batch_size)


def _build_matrix(device):
    """Yield every configuration, in the order of `GROUPS`."""
    is_gpu, grid = device == "cuda", partial(make_grid, device)
    all_sizes = (1, 8, 64, 256, 1024) if is_gpu else (1, 32)
    main_sizes = (1, 64, 1024) if is_gpu else (1, 32)
    medium_size = (64,) if is_gpu else (8,)
    other_dtype = torch.float32 if is_gpu else torch.bfloat16

    yield from grid("sample", sampling.CASES, all_sizes)
    yield from grid("sample", COMMON_SAMPLING_CASES, main_sizes, ["flat"])
    yield from grid("serving", serving.SAMPLER_CASES, (4, 64, 256) if is_gpu else (4, 32))
    yield from grid("serving", serving.STATELESS_CASES, main_sizes)
    yield from grid("calls", calls.CASES, main_sizes)
    yield from grid("calls", calls.MULTI_SAMPLE_CASES, main_sizes, dtype=torch.float32)
    yield from grid("calls", [calls.THRESHOLD], main_sizes, ["flat"])
    yield from grid("large-k", [*sampling.LARGE_K_CASES, *calls.LARGE_K_CASES], main_sizes)
    yield from grid("large-k", calls.LARGE_K_CASES, main_sizes, ["flat"], (16_384, 131_072), torch.float32)
    yield from grid("filters", filters.CASES, (64,))
    for vocab_size in SHORT_VOCAB_SIZES:
        yield from grid("short", list_short_cases(vocab_size), (64, 32_768 if is_gpu else 1024), ["flat"], [vocab_size])
    yield from grid("shapes", [calls.SOFTMAX], (8, 64, 2048) if is_gpu else medium_size, vocab_sizes=(32_000, 50_257))
    yield from grid("shapes", COMMON_SAMPLING_CASES, medium_size, vocab_sizes=OTHER_VOCAB_SIZES)
    yield from grid("shapes", COMMON_SAMPLING_CASES, medium_size, dtype=other_dtype)
    yield from grid("small", calls.SMALL_CASES, (1, 32), vocab_sizes=(5, 1000, 32_000))
    if not is_gpu:
        yield from grid("small", [sampling.TOP_K], [1], vocab_sizes=(256, 2048, 8192, 32_000))
    yield from grid("training", training.CASES, [8192 if is_gpu else 128], vocab_sizes=[151_936])
    if peers.can_run("transformers", device) and is_gpu:
        yield from grid("generation", [loops.CHAT, loops.TOP_P], (1, 256))
        yield from grid("generation", [loops.BEAM_SEARCH], (1, 64))
    elif peers.can_run("transformers", device):
        yield from grid("generation", loops.CASES, (1, 16), vocab_sizes=[32_000])
    yield from grid("untuned", STATELESS_CASES, medium_size, ["sorted", "constant", "banned"])
    yield from grid("untuned", list_extreme_cases(DEFAULT_VOCAB_SIZE), medium_size)
    scaled_cases = [*COMMON_SAMPLING_CASES, calls.TOPK, calls.FILTER_LOGITS]
    yield from grid("untuned", scaled_cases, medium_size, vocab_sizes=[10 * DEFAULT_VOCAB_SIZE])
    yield from grid("untuned", scaled_cases, [10 * all_sizes[-1]])
    if not is_gpu or torch.cuda.device_count() >= 2:
        yield from grid("sharded", sharded.CASES, [32])


def list_short_cases(vocab_size):
    top_k, k = min(vocab_size // 2, 250), min(vocab_size // 2, 8)
    return [
        *(sampling.GREEDY, sampling.TEMPERATURE, sampling.TOP_P),
        *(case.make_variant(f"k={top_k}", top_k=top_k) for case in (sampling.TOP_K, sampling.TOP_K_TOP_P)),
        *(calls.PROBS, calls.LOGPROBS, calls.TOPK.make_variant(f"k={k}", k=k), calls.SOFTMAX, calls.MULTINOMIAL),
    ]


def list_extreme_cases(vocab_size):
    temperature_cases = (sampling.TEMPERATURE, sampling.TOP_P, sampling.MIN_P, calls.FILTER_LOGITS)
    top_k_cases = (sampling.TOP_K, sampling.TOP_K_TOP_P, calls.FILTER_LOGITS)
    k_values = {"k=100": 100, "k=200": 200, "k=V-10": vocab_size - 10}
    return [
        *(case.make_variant("T=100", temperature=100.0) for case in temperature_cases),
        *(case.make_variant("p=1e-6", top_p=1e-6) for case in (sampling.TOP_P, calls.FILTER_LOGITS)),
        *(case.make_variant(label, top_k=k) for label, k in k_values.items() for case in top_k_cases),
        *(calls.TOPK.make_variant(label, k=k) for label, k in k_values.items()),
    ]


def load_recording(path):
    """Load logits `[..., V]` that `torch.save` wrote, as `[rows, V]`."""
    logits = torch.load(path, map_location="cpu", weights_only=True)
    if not (isinstance(logits, torch.Tensor) and logits.is_floating_point() and logits.ndim and logits.numel()):
        raise ValueError(f"{path} must hold one floating-point tensor [..., V], as `python -m bench.record` writes")
    return logits.reshape(-1, logits.shape[-1])
