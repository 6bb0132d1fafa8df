"""Plots the time of `sample` and of each library's fastest implementation against the batch size."""

import math

from . import targets

PANEL_TITLES = {"top-k + top-p": "top-k 50 and top-p 0.9", "top-p": "top-p 0.9"}
# The first word of an implementation's name -> the label and style of its line.
SERIES = {
    "sort": ("sorting", {"color": "#555555"}),
    "torch": ("torch.topk", {"color": "#999999"}),
    "vllm": ("vLLM", {"color": "#d98a00"}),
    "flashinfer": ("FlashInfer", {"color": "#2a9d5c"}),
    "fastsample": ("fastsample", {"color": "#0b5fd6", "linewidth": 3.5}),
    "read": ("one read", {"color": "black", "linestyle": ":", "marker": ""}),
}
LABEL_GAP = 0.055  # as a fraction of a panel's height


def write_plot(run, path):
    """Return whether the run had any data to plot."""
    panels = {}
    for record in run["records"]:
        call, logits_kind = record["configuration"]["call"], record["configuration"]["logits"]
        if record["group"] == "sample" and logits_kind == "lm" and call in PANEL_TITLES:
            panels.setdefault(call, []).append(record)
    if not panels:
        return False
    from matplotlib.figure import Figure

    clock = targets.get_main_clock(run["machine"]["device"])
    figure = Figure((10, 4.4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, subplot_kw={"yscale": "log"})[0]
    last_values = [_draw_panel(axes, records, clock) for axes, records in zip(all_axes, panels.values(), strict=True)]
    if clock == "graph":  # reading a few rows takes far less time than any launch
        all_axes[0].set_ylim(bottom=1)
    for axes, values in zip(all_axes, last_values, strict=True):
        _draw_labels(axes, values)
    all_axes[0].set_ylabel("µs per call (lower is better)")
    all_axes[0].yaxis.set_major_formatter(lambda value, _: f"{value:,g}")
    first = next(iter(panels.values()))[0]["configuration"]
    mode = "from a CUDA graph" if clock == "graph" else "eager"
    figure.suptitle(f"Sampling from {first['V']:,} {first['dtype']} logits on {run['machine']['name']}, {mode}")
    figure.savefig(path, dpi=100)
    return True


def _draw_panel(axes, records, clock):
    """Return the last y value of each series."""
    series = {}  # series name -> batch size -> µs
    for record in records:
        for name, seconds in (targets.get_values(record, clock) | {"read": record["read_seconds"]}).items():
            if name != "fastsample unseeded" and name.split()[0] in SERIES:
                points, batch_size = series.setdefault(name.split()[0], {}), record["configuration"]["B"]
                points[batch_size] = min(seconds * 1e6, points.get(batch_size, math.inf))
    for name, points in series.items():
        axes.plot(list(points), list(points.values()), **{"marker": "o", "markersize": 4} | SERIES[name][1])
    axes.set(title=PANEL_TITLES[records[0]["configuration"]["call"]], xlabel="batch size", xscale="log")
    axes.set_xticks(list(series["read"]), map(str, series["read"]))
    axes.minorticks_off()
    axes.grid(axis="y", color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    return {name: points[max(points)] for name, points in series.items()}


def _draw_labels(axes, last_values):
    """Label each series at its right end. A label that would overlap the one below it is moved up."""
    (y_min, y_max), y = axes.get_ylim(), -math.inf
    for name in sorted(last_values, key=last_values.get):
        y = max(math.log(last_values[name] / y_min, y_max / y_min), y + LABEL_GAP)
        (label, style), font_weight = SERIES[name], "bold" if name == "fastsample" else "normal"
        axes.text(0.99, y, label, color=style["color"], weight=font_weight, va="center", transform=axes.transAxes)
