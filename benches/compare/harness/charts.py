"""The SVG charts: shared memory on the left and TCP on the right, a line a side, a bar for the range."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from . import plan, units
from .results import Results, Spread

X = TypeVar("X")

TITLES = {"shm": "Same host", "tcp": "Loopback TCP"}
# Colours that stay apart for colour-blind readers, and a marker each as well. Limits are dashed.
STYLES: dict[str, dict[str, Any]] = {
    "tidegate": {"color": "#0072b2", "marker": "o", "linewidth": 2.6, "zorder": 5},
    "tidegate-spin": {"color": "#56b4e9", "marker": "o", "linewidth": 2.6, "zorder": 5},
    "flink": {"color": "#d55e00", "marker": "s"},
    "aeron": {"color": "#009e73", "marker": "^"},
    "ucx": {"color": "#000000", "marker": "*"},
    "iceoryx2": {"color": "#cc79a7", "marker": "D"},
    "rtrb": {"color": "#e69f00", "marker": "v"},
    "ring": {"color": "#555555", "marker": "x", "linestyle": "--"},
    "socket": {"color": "#555555", "marker": "x", "linestyle": "--"},
    "socket-polled": {"color": "#999999", "marker": "+", "linestyle": "--"},
}


def _chart(
    results: Results,
    name: str,
    x_label: str,
    ticks: Mapping[X, str],
    y_label: str,
    unit: float,
    sides: Mapping[str, tuple[str, ...]],
    figure_at: Callable[[str, X], tuple[str, str]],
) -> None:
    """`ticks` maps each x to its text, and `figure_at(transport, x)` names a point's case and key."""

    def spread_at(transport: str, side: str, x: X) -> Spread | None:
        case, key = figure_at(transport, x)
        return (
            units.percentile(results, case, side, key) if key in units.PERCENTILES else results.spread(case, side, key)
        )

    logarithmic = ticks.keys() == units.PERCENTILES.keys()
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, transport in zip(figure.subplots(1, 2), plan.TRANSPORTS, strict=True):
        for side in sides[transport]:
            points = [(place, spread) for place, x in enumerate(ticks) if (spread := spread_at(transport, side, x))]
            if points:
                places, spreads = zip(*points, strict=True)
                style = {"linewidth": 1.4, "markersize": 5} | STYLES[side]
                axes.plot(places, [s.median / unit for s in spreads], label=units.label(side), **style)
                lows, highs = [s.low / unit for s in spreads], [s.high / unit for s in spreads]
                axes.vlines(places, lows, highs, color=style["color"], linewidth=3, alpha=0.35)
        placements = [results.placement(figure_at(transport, x)[0]) for x in ticks]
        title, texts = TITLES[transport], list(ticks.values())
        if len(known := set(filter(None, placements))) == 1:
            title += f" (placement: {known.pop()})"
        else:
            texts = [f"{text}\n{place or ''}" for text, place in zip(texts, placements, strict=True)]
        axes.set(title=title, xlabel=x_label, ylabel=y_label, xlim=(-0.2, len(ticks) - 0.8))
        axes.set_xticks(range(len(ticks)), texts)
        if not axes.lines:
            continue
        if logarithmic:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.yaxis.set_minor_locator(NullLocator())
        else:
            axes.set_ylim(bottom=0)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: units.number(value)))
        axes.grid(axis="y", color="#e4e4e4")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(
            loc="upper center",
            bbox_to_anchor=(0.5, -0.2),
            ncols=3 if transport == "shm" else 2,
            frameon=False,
            fontsize=9,
        )
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "tidegate", "svg.fonttype": "none"}):
        figure.savefig(results.directory / name, metadata={"Date": None, "Creator": None})


def draw(results: Results) -> None:
    _chart(
        results,
        "throughput-by-size.svg",
        "Record size",
        {size: units.size(size) for size in plan.SIZES},
        "Payload, GB/s (higher is better)",
        1e9,
        plan.THROUGHPUT_SIDES,
        lambda transport, size: (f"sizes/{transport}-{size}", "bytes_per_second"),
    )
    _chart(
        results,
        "throughput-by-channels.svg",
        "Channels",
        {count: f"{count:,}" for count in plan.CHANNELS},
        "Million 64 B records a second (higher is better)",
        1e6,
        dict.fromkeys(plan.TRANSPORTS, ("tidegate", "flink")),
        lambda transport, count: (f"channels/{transport}-64x{count}", "records_per_second"),
    )
    _chart(
        results,
        "latency-by-percentile.svg",
        "Percentile",
        {key: name for key, (name, _) in units.PERCENTILES.items()},
        "Round trip of 64 B, µs (lower is better)",
        1e3,
        plan.LATENCY_SIDES,
        lambda transport, key: (f"latency/{transport}", key),
    )
