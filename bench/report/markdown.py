"""Renders a run's JSON as a Markdown page."""

import importlib.util
import itertools
import json

from ..cases.case import CONFIGURATION_NAME, is_fastsample
from . import targets
from .plot import write_plot

TITLES = {
    "recorded": "Logits recorded from a model",
    "sample": "`sample`",
    "serving": "Serving",
    "calls": "The other calls",
    "large-k": "Large k",
    "filters": "More filters",
    "short": "Short rows",
    "shapes": "Other vocabularies and dtypes",
    "small": "Eager calls on small inputs",
    "training": "Training",
    "generation": "Decoding loops",
    "untuned": "Untuned inputs",
    "sharded": "Two ranks",
}
CAPTIONS = {
    "graph": "µs per call, from a CUDA graph",
    "eager": "µs per call, eager",
    "tokens": "New tokens per second",
    "memory": "Peak memory in addition to the inputs, in multiples of the logits' size",
    "bytes": "Bytes that a rank receives per call",
}


def write_report(run, stem):
    """Write `stem` with the suffixes .json, .md and, if there is data to plot, .png. Return the paths."""
    json_path, page_path, plot_path = (stem.with_name(stem.name + suffix) for suffix in (".json", ".md", ".png"))
    stem.parent.mkdir(parents=True, exist_ok=True)
    json_path.write_text(json.dumps(run, indent=1) + "\n")
    has_plot = importlib.util.find_spec("matplotlib") and write_plot(run, plot_path)
    page_path.write_text(format_page(run, plot_path.name if has_plot else None), encoding="utf-8")
    return [json_path, page_path, plot_path] if has_plot else [json_path, page_path]


def format_page(run, plot_name):
    machine = run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [
        f"# Benchmarks on {machine['name']}",
        f"`{run['command']}` at commit {machine['commit']}, {machine['date']}, with {machine['threads']} CPU threads. "
        f"{versions}. {format_progress(run)}",
        f"A read is the time to read the logits at {machine['bandwidth'] / 1e9:,.0f} GB/s, as measured in this run. "
        "The figure in parentheses is the speedup over the fastest baseline in the same row.",
        plot_name and f"![Time against batch size]({plot_name})",
        format_summary(run),
    ]
    for group, group_records in itertools.groupby(run["records"], lambda record: record["group"]):
        records = list(group_records)
        metrics = ["tokens"] if group == "generation" else ["graph", "eager", "memory", "bytes"]
        parts += [f"## {TITLES[group]}", *(_format_group_table(records, metric) for metric in metrics)]
    return "\n\n".join(filter(None, parts)) + "\n"


def format_progress(run):
    progress = f"{len(run['records'])} of {run['planned_count']} configurations in {run['seconds']:.0f} s"
    return f"GPU tests: {run['gpu_tests']}. Benchmarks: {run['outcome']}, {progress}."


def format_summary(run):
    # The GPU's targets are for seeded calls. On the CPU they apply to unseeded calls too, like the baselines.
    exempt = ["fastsample unseeded"] if run["machine"]["device"] == "cuda" else []
    losses = list_exceeded_limits(run, targets.list_baseline_limits)
    missed_targets = list_exceeded_limits(run, targets.list_target_limits, exempt)
    loss_counts = ", and ".join(
        f"{sum(row['clock'] == clock for row in losses)} of {count} configurations {description}"
        for clock, description in (("graph", "from a graph"), ("eager", "eagerly"))
        if (count := sum(bool(targets.find_fastest_baseline(record, clock)) for record in run["records"]))
    )
    failures = [
        {"implementation": name, "first configuration": names[0], "count": len(names), "error": error.replace("|", "/")}
        for (name, error), names in group_failures(run).items()
    ]
    parts = ["## Losses", loss_counts and f"A baseline is faster in {loss_counts}.", _format_table(losses)]
    parts += ["## Missed targets", _format_table(missed_targets) or "None."]
    parts += [failures and "## Failures", _format_table(failures)]
    return "\n\n".join(filter(None, parts))


def list_exceeded_limits(run, list_limits, exempt=()):
    """Return a table row for each configuration and clock: the limit that fastsample exceeds by the largest ratio."""
    exceeded = [
        (seconds / limit.seconds, _format_name(record), name, limit, seconds)
        for record in run["records"]
        for limit in list_limits(record, run["machine"]["device"])
        for name, seconds in targets.get_values(record, limit.clock).items()
        if is_fastsample(name) and seconds > limit.seconds and name not in exempt
    ]
    rows = {}
    for ratio, configuration, name, limit, seconds in sorted(exceeded, reverse=True):
        row = {
            "configuration": configuration,
            "clock": limit.clock,
            "implementation": name,
            "µs": _format_microseconds(seconds),
            "limit": limit.description,
            "limit in µs": _format_microseconds(limit.seconds),
            "ratio": f"{ratio:.2f}x",
        }
        rows.setdefault((configuration, limit.clock), row)
    return sorted(rows.values(), key=lambda row: ("graph", "eager", "host").index(row["clock"]))


def group_failures(run):
    """Return the names of the configurations in which each `(implementation, error)` occurred."""
    failures = {}
    for record in run["records"]:
        for name, error in targets.get_values(record, "error").items():
            failures.setdefault((name, error), []).append(_format_name(record))
    return failures


def _format_group_table(records, metric):
    """The table has a column for each implementation. Fields that all records share are in its caption."""
    key = "eager" if metric == "tokens" else metric
    names = dict.fromkeys(name for record in records for name in targets.get_values(record, key))
    if not names:
        return None
    shared_fields = {
        field: value
        for field, value in records[0]["configuration"].items()
        if field != "call" and all(record["configuration"][field] == value for record in records)
    }
    has_host_times = metric == "eager" and any(targets.get_values(record, "host") for record in records)
    rows = []
    for record in records:
        row = {field: value for field, value in record["configuration"].items() if field not in shared_fields}
        if metric in ("graph", "eager"):
            row["read"] = _format_microseconds(record["read_seconds"])
        for name in sorted(names, key=is_fastsample, reverse=True):
            row[name] = _format_entry(record, name, key, metric)
        if has_host_times:
            row["fastsample on the host"] = _format_entry(record, "fastsample", "host", metric)
        rows.append(row)
    caption = "; ".join([CAPTIONS[metric], *(f"{field}: {value}" for field, value in shared_fields.items())])
    return f"{caption}\n\n{_format_table(rows)}"


def _format_entry(record, name, key, metric):
    result = record["implementations"].get(name, {})
    if key not in result:
        return "failed" if "error" in result else ""
    if metric in ("memory", "bytes"):
        return f"{result[key]:,.{2 if metric == 'memory' else 0}f}"
    text = _format_microseconds(result[key])
    if metric == "tokens":
        text = f"{record['configuration']['B'] * record['settings']['max_new_tokens'] / result[key]:,.0f}"
    fastest = is_fastsample(name) and targets.find_fastest_baseline(record, key)
    return f"{text} ({fastest[1] / result[key]:.2f}x)" if fastest else text


def _format_table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)] if rows else []
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _format_name(record):
    return CONFIGURATION_NAME.format(**record["configuration"])


def _format_microseconds(seconds):
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"
