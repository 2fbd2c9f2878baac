"""The Markdown tables, and their places between the markers of a page."""

import itertools
import re
from collections.abc import Callable

from . import plan, targets, units
from .results import Key, Results, Spread
from .targets import BYTE_RATE, RATE

MILLION, MIB = 1e6, 2**20
NONE = "–"


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def _spread(spread: Spread | None, unit: float) -> str:
    if not spread:
        return NONE
    median, low, high = (units.number(value / unit) for value in spread)
    return median if low == high else f"{median} ({low}–{high})"


def _cell(results: Results, case: str, side: str, key: Key, unit: float = 1) -> str:
    return "failed" if "error" in results.side(case, side) else _spread(results.spread(case, side, key), unit)


def _percentiles(results: Results, case: str, side: str) -> list[str]:
    if "error" in results.side(case, side):
        return ["failed"] * len(units.PERCENTILES)
    return [_spread(units.percentile(results, case, side, key), 1e3) for key in units.PERCENTILES]


PERCENTILE_HEADER = [f"{name}, µs" for name, _ in units.PERCENTILES.values()]


def _ratio(results: Results, target: targets.Target) -> str:
    ratio = target.ratio(results)
    return NONE if ratio is None else units.number(ratio) + target.suffix


def _verdict(results: Results, target: targets.Target) -> str:
    return target.verdict(results).replace("short", "**short**")


def _median(results: Results, figure: targets.Figure | None) -> str:
    """One of a target's two figures, with its unit."""
    spread = results.spread(*figure) if figure else None
    kinds: dict[Key, tuple[float, str]] = {
        RATE: (MILLION, "M/s"),
        "memory_bytes": (MIB, "MiB"),
        "p50_ns": (1e3, "µs"),
        "p99_ns": (1e3, "µs"),
        "p999_ns": (1e3, "µs"),
        "seconds": (1, "s"),
        targets.record_ns: (1, "ns"),
        targets.CPU: (1, "ns"),
        "instructions": (1, "instructions"),
        "before_answer": (1, "instructions"),
    }
    kinds |= {BYTE_RATE: (MILLION, "MB/s"), "records": (1, "records"), "syscalls_per_mib": (1, "calls")}
    if not figure or not spread or figure[2] not in kinds:
        return NONE
    unit, name = kinds[figure[2]]
    return f"{units.number(spread.median / unit)} {name}"


def of_targets(results: Results, chosen: list[targets.Target]) -> str:
    rows = [
        [
            target.title,
            target.against,
            _median(results, target.ours),
            _median(results, target.theirs),
            _ratio(results, target),
            f"{'≥' if target.at_least else '≤'} {units.number(target.bound_for(results))}{target.suffix}",
            _verdict(results, target),
            results.placement(target.ours[0]) or NONE,
        ]
        for target in chosen
    ]
    met = sum(target.verdict(results) == "met" for target in chosen)
    header = ["Case", "Against", "Tidegate", "The other", "Ratio", "Target", "Verdict", "Placement"]
    return f"{met} of {len(rows)} targets are met.\n\n{_table(header, rows)}"


def _all_targets(results: Results) -> str:
    met = sum(target.verdict(results) == "met" for target in targets.ALL)
    return f"On the whole page, {met} of {len(targets.ALL)} targets are met. The last section counts for itself."


def of_far_targets(results: Results, chosen: list[targets.Target]) -> str:
    far = results.far()
    return of_targets(far, [target for target in chosen if target.ratio(far) is not None])


def _sizes(results: Results) -> str:
    rows = [
        [transport, units.label(side)]
        + [_cell(results, f"sizes/{transport}-{size}", side, RATE, MILLION) for size in plan.SIZES]
        for transport, sides in plan.THROUGHPUT_SIDES.items()
        for side in sides
    ]
    return _table(["Transport", "Side", *map(units.size, plan.SIZES)], rows)


def _channels(results: Results) -> str:
    rows = [
        [case.transport, units.size(case.size), f"{case.channels:,}"]
        + [_cell(results, case.name, side, RATE, MILLION) for side in ("tidegate", "flink")]
        + [
            _cell(results, case.name, "tidegate", "setup_ns", 1e6),
            _cell(results, case.name, "tidegate", "memory_bytes", MIB),
        ]
        for case in plan.CASES
        if plan.section_of(case.name) == "channels"
    ]
    figures = ["Tidegate, M/s", "Flink, M/s", "Tidegate's set-up, ms", "Tidegate's memory, MiB"]
    return _table(["Transport", "Size", "Channels", *figures], rows)


def _growth(results: Results) -> str:
    steps = [list(step) for _, step in itertools.groupby(targets.GROWTH, lambda target: target.title)]
    rows = [[step[0].title, *(f"{_ratio(results, t)}, {_verdict(results, t)}" for t in step)] for step in steps]
    return _table(["Step", *(f"{target.against}, ≤ {target.bound}x" for target in steps[0])], rows)


def _memory(results: Results) -> str:
    columns = [("tidegate", "memory_bytes"), ("flink", "memory_bytes"), ("flink", "pool_bytes")]
    rows = [
        [transport, *(_cell(results, f"channels/{transport}-64x1000", side, key, MIB) for side, key in columns)]
        for transport in plan.TRANSPORTS
    ]
    return _table(["Transport", "Tidegate, MiB", "Flink, MiB", "Of that, Flink's network buffers"], rows)


def _latency(results: Results) -> str:
    rows = [
        [transport, units.label(side), *_percentiles(results, f"latency/{transport}", side)]
        for transport, sides in plan.LATENCY_SIDES.items()
        for side in sides
    ]
    return _table(["Transport", "Side", *PERCENTILE_HEADER], rows)


def _paced(results: Results) -> str:
    rows = [
        [transport, units.label(side)]
        + [_cell(results, f"paced/{transport}", side, key, MILLION) for key in ("rate", RATE)]
        + _percentiles(results, f"paced/{transport}", side)
        for transport in plan.TRANSPORTS
        for side in plan.PACED_SIDES
    ]
    return _table(["Transport", "Load", "Offered, M/s", "Achieved, M/s", *PERCENTILE_HEADER], rows)


def _processes(results: Results) -> str:
    columns = [(RATE, MILLION), ("setup_ns", 1e6), ("memory_bytes", MIB)]
    rows = [
        [transport, units.label(side), *(_cell(results, f"processes/{transport}", side, *column) for column in columns)]
        for transport in plan.TRANSPORTS
        for side in plan.PROCESS_SIDES
    ]
    return _table(["Transport", "Processes", "In all, M/s", "Set-up, ms", "Memory, MiB"], rows)


def _link(results: Results) -> str:
    columns: list[tuple[Key, float]] = [("bytes_per_second", MILLION), (targets.link_share, 0.01)]
    throughput = [
        [units.label(side), *(_cell(results, "link/throughput", side, *column) for column in columns)]
        for side in ("tidegate", "socket")
    ]
    latency = [
        [units.label(side), _cell(results, "link/latency", side, "bulk_bytes_per_second", MILLION)]
        + _percentiles(results, "link/latency", side)
        for side in ("tidegate", "tidegate-beside-bulk")
    ]
    return "\n\n".join(
        [
            _table(["32 KiB records", "Payload, MB/s", "Share of the link, %"], throughput),
            _table(["64 B round trip", "Other channel, MB/s", *PERCENTILE_HEADER], latency),
        ]
    )


def _drivers(results: Results) -> str:
    columns: list[tuple[Key, float]] = [
        ("bytes_per_second", 1e9),
        ("syscalls_per_mib", 1),
        (targets.copied_share, 0.01),
        (targets.registered_share, 0.01),
    ]
    rows = [
        [title, units.label(side), *(_cell(results, case, side, *column) for column in columns)]
        for case, title in plan.DRIVER_CASES.items()
        for side in plan.DRIVER_SIDES
    ]
    figures = ["GB/s", "System calls per MiB", "Payload copied, %", "Read into registered buffers, %"]
    return _table(["Case", "Driver", *figures], rows)


def _ordinary(results: Results) -> str:
    rows = [
        [transport, "Buffered sockets" if side == "socket" else units.label(side)]
        + [_cell(results, f"ordinary/{transport}-{work}", side, RATE, MILLION) for work in plan.ORDINARY_WORK]
        for transport in plan.TRANSPORTS
        for side in plan.ORDINARY_SIDES
    ]
    return _table(["Transport", "Side", *plan.ORDINARY_WORK.values()], rows)


def _neighbours(results: Results) -> str:
    links = [*plan.ROUND_TRIPS_MS, plan.LONG_ROUND_TRIP_MS]
    names = {side: None for case in plan.CASES if case.name in map(plan.gates_case, links) for side in case.sides}
    systems = ["socket", "tidegate", "flink"]
    rows = [
        [units.label(side.split("-")[0]), units.neighbours(side)]
        + [_cell(results, plan.gates_case(ms), side, BYTE_RATE, MILLION) for ms in links]
        for side in sorted(names, key=lambda side: systems.index(side.split("-")[0]))
    ]
    return _table(["Side", "One channel, in MB/s", *map(units.link, links)], rows)


def _hardware(results: Results) -> str:
    """One paragraph for each way in which cases were measured, so a section run again shows as such."""
    sections: dict[str, dict[str, None]] = {}
    for name, case in results.cases.items():
        text = (
            "Measured on {date} at commit {commit}: {runs} runs of {seconds} s a side, each after {warmup_seconds} s "
            "of warm-up, and {flink_warmup_seconds} s more for each JVM. {machine}. {versions}."
        ).format(**case["method"])
        sections.setdefault(text, {})[plan.section_of(name)] = None
    return "\n".join(f"- `{'`, `'.join(names)}`: {text}" for text, names in sections.items())


TABLES: dict[str, Callable[[Results], str]] = {
    "all-targets": _all_targets,
    "targets": lambda results: of_targets(results, targets.MAIN),
    "sizes": _sizes,
    "channels": _channels,
    "growth": _growth,
    "memory": _memory,
    "latency": _latency,
    "paced": _paced,
    "processes": _processes,
    "link": _link,
    "paced-targets": lambda results: of_targets(results, targets.PACED),
    "driver-targets": lambda results: of_targets(results, targets.DRIVERS),
    "drivers": _drivers,
    "conversation-targets": lambda results: of_targets(results, targets.CONVERSATIONS),
    "network-targets": lambda results: of_targets(results, targets.NETWORK),
    "ordinary-targets": lambda results: of_targets(results, targets.ORDINARY),
    "ordinary": _ordinary,
    "neighbour-targets": lambda results: of_targets(results, targets.NEIGHBOURS),
    "neighbours": _neighbours,
    "cost-targets": lambda results: of_targets(results, targets.COSTS),
    "shared-targets": lambda results: of_targets(results, targets.SHARED),
    "stored-targets": lambda results: of_targets(results, targets.STORED),
    "language-targets": lambda results: of_targets(results, targets.LANGUAGES),
    "command-targets": lambda results: of_targets(results, targets.COMMAND),
    "far-targets": lambda results: of_far_targets(results, targets.ALL),
    "far-sizes": lambda results: _sizes(results.far()),
    "far-latency": lambda results: _latency(results.far()),
    "hardware": _hardware,
}


def _placements(results: Results, section: str) -> str:
    """A line for below a section's table."""
    cases: dict[str | None, list[str]] = {}
    for name in results.cases:
        if plan.section_of(name) == section:
            cases.setdefault(results.placement(name), []).append(f"`{name.split('/')[1]}`")
    parts = [f"{place}" if len(cases) == 1 else f"{place} for {', '.join(names)}" for place, names in cases.items()]
    return f"\n\nPlacement: {'; '.join(parts)}." if parts else ""


def rewrite(page: str, results: Results) -> str:
    """The page, with each table put between `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    for name, table in TABLES.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        block = f"{begin}\n{table(results)}{_placements(results, name)}\n\n{end}"
        page, found = re.subn(f"{begin}.*?{end}", block.replace("\\", r"\\"), page, flags=re.DOTALL)
        if not found:
            raise SystemExit(f"the page has no place for a table: put back `{begin}` and `{end}`")
    return page
