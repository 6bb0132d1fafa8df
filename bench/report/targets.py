"""The limits that a record is compared with: its fastest baseline, and the speed targets. Times are in seconds."""

from typing import NamedTuple

from ..cases.case import CONTROL, is_fastsample

MICROSECOND = 1e-6
FASTEST = "the fastest baseline"

# Call -> device -> (baseline, target speedup). A call's variants, named after a comma, share its entry.
SPEEDUPS = {
    "greedy": {"cpu": ("torch", 2)},
    "temperature": {"cpu": ("torch", 10)},
    "top-k": {"cpu": ("torch", 2)},
    "top-k + top-p": {"cpu": ("torch", 2)},
    "top-p": {"cpu": ("sort", 20), "cuda": ("sort", 20)},
    "softmax": {"cuda": ("torch", 1.5)},
    "topk": {"cpu": ("torch", 2), "cuda": ("torch", 3)},
    "multinomial": {"cpu": ("torch", 5), "cuda": ("torch", 5)},
    "multinomial, 4 with replacement": {"cuda": ("torch", 2)},
    "multinomial, 4 without replacement": {"cuda": ("torch", 2)},
    "filter_logits": {"cpu": ("sort", 10), "cuda": ("sort", 10)},
    "kept_tokens": {"cuda": ("torch", 3)},
    "logprobs, kept": {"cuda": ("torch", 2)},
    "beam_step": {"cpu": ("torch", 1.5), "cuda": ("torch", 4)},
    "verify_draft": {"cpu": ("sort", 3), "cuda": ("sort", 5)},
    "one banned id": {"cuda": (CONTROL, 1 / 1.5)},
    "bitmask": {"cuda": (CONTROL, 1 / 1.25)},
    "serving step": {"cpu": ("transformers", 5), "cuda": (CONTROL, 1 / 1.5)},
    **{call: {"cpu": ("torch", 2), "cuda": ("torch", 5)} for call in ("top-n-sigma", "XTC", "DRY")},
    **{call: {"cpu": ("transformers", 2), "cuda": ("transformers", 5)} for call in ("typical-p", "epsilon", "eta")},
    "Sampler": {"cuda": (FASTEST, 2)},
    "Sampler + logprobs": {"cuda": (FASTEST, 2)},
    "logprobs_and_entropy + backward": {"cpu": ("torch", 1.5)},
    "softmax + backward": {"cuda": ("torch", 1.5)},
}
FLAT_SPEEDUPS = {"top-p": {"cpu": ("sort", 5)}, "threshold": {"cuda": ("sort", 2)}}
# (logits, call) -> a factor on the GPU time limit of `sample`. Other calls on `lm` logits have a factor of 1.
SAMPLE_LIMIT_FACTORS = {("flat", "top-p"): 2.5, ("lm", "top-k 100 + top-p"): 2, ("lm", "top-k 1000 + top-p"): 2.5}


class Limit(NamedTuple):
    description: str
    clock: str
    seconds: float


def get_main_clock(device):
    return "graph" if device == "cuda" else "eager"


def get_values(record, key):
    """Return each implementation's value for `key`, which is a clock, a metric or "error"."""
    return {name: result[key] for name, result in record["implementations"].items() if key in result}


def find_fastest_baseline(record, clock):
    """Return its name and time, or None."""
    times = {name: time for name, time in get_values(record, clock).items() if not is_fastsample(name)}
    times.pop(CONTROL, None)
    return min(times.items(), key=lambda item: item[1], default=None)


def list_baseline_limits(record, device):
    fastest = {clock: find_fastest_baseline(record, clock) for clock in ("graph", "eager")}
    return [Limit(baseline[0], clock, baseline[1]) for clock, baseline in fastest.items() if baseline]


def list_target_limits(record, device):
    group, call = record["group"], record["configuration"]["call"]
    limits = _list_speedup_limits(record, device)
    if group == "small" and (torch_seconds := get_values(record, "eager").get("torch")):
        if device == "cuda":
            limits.append(Limit("torch + 5 µs", "eager", torch_seconds + 5 * MICROSECOND))
        else:
            percent = 20 if call == "top-k" else 10
            seconds = (1 + percent / 100) * torch_seconds + 20 * MICROSECOND
            limits.append(Limit(f"torch + {percent}% + 20 µs", "eager", seconds))
    if device == "cuda" and (group == "sample" or (group == "large-k" and call.startswith("top-k"))):
        limits += _list_sample_limits(record)
    return limits


def _get_target_speedup(record, device):
    """Return `(baseline, speedup)`, or None if the record has no such target."""
    group, call = record["group"], record["configuration"]["call"]
    base_call = call.partition(",")[0]
    if group in ("sample", "serving", "calls", "training") or (group, call) == ("shapes", "softmax"):
        speedups = SPEEDUPS if record["configuration"]["logits"] == "lm" else FLAT_SPEEDUPS
        return speedups.get(call, speedups.get(base_call, {})).get(device)
    if device == "cuda" and group == "short":
        return FASTEST, 2
    if device == "cuda" and (group, base_call) == ("large-k", "topk"):
        return "torch", 2
    return None


def _list_speedup_limits(record, device):
    clock = "eager" if record["group"] == "training" else get_main_clock(device)
    baseline, speedup = _get_target_speedup(record, device) or (None, None)
    if baseline == FASTEST and (fastest := find_fastest_baseline(record, clock)):
        baseline = fastest[0]
    times = get_values(record, clock)
    return [Limit(f"{speedup:.2g}x {baseline}", clock, times[baseline] / speedup)] if baseline in times else []


def _list_sample_limits(record):
    key = record["configuration"]["logits"], record["configuration"]["call"]
    factor = SAMPLE_LIMIT_FACTORS.get(key, 1)
    seconds = factor * (8 * MICROSECOND + 1.2 * record["read_seconds"])
    limits = [Limit("25 µs on the host", "host", 25 * MICROSECOND)]
    if key[0] == "lm" or key in SAMPLE_LIMIT_FACTORS:
        limits.append(Limit("8 µs + 1.2 reads" if factor == 1 else f"{factor} x (8 µs + 1.2 reads)", "graph", seconds))
    if fastest := find_fastest_baseline(record, "graph"):
        # If the baseline is itself within twice the absolute limit, meeting that limit is sufficient.
        limits.append(Limit(f"2x {fastest[0]}", "graph", max(fastest[1] / 2, seconds)))
    return limits
