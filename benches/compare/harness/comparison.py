"""Measures the chosen cases, inside the namespaces, and publishes what is then known."""

import argparse
import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from . import charts, host, install, network, placement, plan, running, sections, tables, targets, units
from .results import Report, Results, write_json
from .turns import Turns

PAGE = "performance/tables.md"
REPEAT_SECONDS_PER_SIDE = 1.5
PROBE_INTERVAL_SECONDS = 0.02

# A case and the name of one of its sides.
Entry = tuple[plan.Case, str]


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _take_turns(
    group: list[Entry], times: dict[str, float], wanted_runs: int, repeat_seconds: float, patience_seconds: float
) -> tuple[Turns[Entry], dict[Entry, str], float]:
    """Runs each (case, side) of a group. Returns the turns, the errors, and the time spent on repeats."""
    turns = Turns(group, wanted_runs)
    errors: dict[Entry, str] = {}
    runners: dict[Entry, running.Run] = {}
    shared: dict[str, Callable[..., Report]] = {}
    repeated_seconds = 0.0

    @contextlib.contextmanager
    def attempt(entry: Entry) -> Iterator[None]:
        try:
            yield
        except running.SideFailed as error:
            errors[entry] = str(error)
            del turns.runs[entry]
            _say(f"{entry[0].name}: {entry[1]} failed: {error}")

    def take_turn(entry: Entry, before: str) -> str:
        """Returns the placement after the run."""
        with attempt(entry):
            report = runners[entry](before)
            after = placement.probe()
            turns.runs[entry].append(report | {"placement": before if before == after else placement.MIXED})
            return after
        return placement.probe()

    with contextlib.ExitStack() as stack:
        first = group[0][0]
        namespace = stack.enter_context(network.link(first.transport, first.round_trip_ms))
        for case, name in group:
            with attempt((case, name)):
                conditions = running.Conditions(case, far_namespace=namespace, stack=stack, shared=shared, **times)
                runners[case, name] = stack.enter_context(sections.open_side(name, conditions))
        before = placement.probe()
        while entry := turns.next(before, may_repeat=repeated_seconds < repeat_seconds):
            start, is_repeat = time.monotonic(), len(turns.runs[entry]) >= wanted_runs
            before = take_turn(entry, before)
            repeated_seconds += is_repeat * (time.monotonic() - start)
        deadline = time.monotonic() + patience_seconds
        while turns.lacking() and time.monotonic() < deadline:
            if entry := turns.catch_up(before):
                before = take_turn(entry, before)
            else:
                time.sleep(PROBE_INTERVAL_SECONDS)
                before = placement.probe()
    return turns, errors, repeated_seconds


def _summary(results: Results, case: plan.Case, names: list[str]) -> str:
    is_in_bytes = plan.section_of(case.name) in ("neighbours", "network", "stored", "command")
    key, unit, text = {
        "latency": ("p50_ns", 1e3, "p50, µs"),
        "idle": ("cpu_percent", 1, "% of a core"),
        "capacity": ("records", 1, "records"),
        "instructions": ("instructions", 1, "instructions"),
    }.get(case.test, (targets.BYTE_RATE, 1e6, "MB/s") if is_in_bytes else (targets.RATE, 1e6, "M/s"))
    spreads = {name: results.spread(case.name, name, key) for name in names}
    figures = ", ".join(f"{name} {units.number(spread.median / unit)}" for name, spread in spreads.items() if spread)
    also = " and far" * (case.name in results.far().cases)
    return f"{case.name} [{results.placement(case.name)}{also}] ({text}): {figures}"


def _publish(results: Results, out: Path, chosen: plan.Chosen) -> None:
    page = tables.rewrite((install.REPOSITORY / "docs" / PAGE).read_text(), results)
    results.directory.mkdir(parents=True, exist_ok=True)
    (out / PAGE).write_text(page)
    write_json(results.directory / "targets.json", targets.as_json(results))
    charts.draw(results)
    shown = [target for target in targets.ALL if not chosen or target.ours[0] in {case.name for case, _ in chosen}]
    print(tables.of_targets(results, shown))
    if any(target.ratio(results.far()) is not None for target in shown):
        print(f"\nWith the CPUs far apart, {tables.of_far_targets(results, shown)}")
    _say(f"The tables are in {out / PAGE}.")


def run(options: argparse.Namespace, chosen: plan.Chosen) -> int:
    """`chosen` pairs each case with the names of its sides. Returns the exit status."""
    network.prepare()
    results = Results(options.out / "performance")
    warmups = {"warmup_seconds": options.warmup, "flink_warmup_seconds": options.flink_warmup}
    facts = host.describe()
    start, failed = time.monotonic(), False
    sides_left = sum(len(names) for _, names in chosen)
    repeat_seconds = REPEAT_SECONDS_PER_SIDE * sides_left if options.repeat_seconds is None else options.repeat_seconds
    for _, grouped in itertools.groupby(chosen, lambda member: member[0].group or member[0].name):
        members = list(grouped)
        group = [(case, name) for case, names in members for name in names]
        # Most groups need no repeats, so one that does may take more than an even share.
        share_seconds = repeat_seconds * min(1, 3 * len(group) / sides_left)
        first, patience_seconds = group[0][0], options.patience * len(group)
        times = {"seconds": max(options.seconds, first.least_seconds), **warmups}
        times["warmup_seconds"] = max(options.warmup, first.least_warmup_seconds)
        method = facts | times | {"runs": options.runs}
        is_count = first.test in ("capacity", "idle", "instructions")
        if is_count or first.round_trip_ms or first.transport in ("link", "flows"):
            # The link or a count decides these, and not the placement.
            share_seconds = patience_seconds = 0
        turns, errors, repeated_seconds = _take_turns(group, times, options.runs, share_seconds, patience_seconds)
        repeat_seconds, sides_left = repeat_seconds - repeated_seconds, sides_left - len(group)
        failed |= bool(errors)
        for case, names in members:
            ran = [name for name in names if (case, name) in turns.runs]
            placed = {place: {name: turns.counted((case, name), place) for name in ran} for place in turns.placements()}
            reasons = {name: errors[case, name] for name in names if (case, name) in errors}
            results.store(case.name, method, placed, reasons)
            _say(f"{time.monotonic() - start:4.0f} s  {_summary(results, case, names)}")
    _publish(results, options.out, chosen)
    return int(failed)
