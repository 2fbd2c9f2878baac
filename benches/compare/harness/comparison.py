"""Measures the chosen cases, inside the namespaces, and publishes what is then known."""

import contextlib
import sys
import time

from . import charts, host, install, network, sides, tables, targets, units
from .results import Results, write_json

PAGE = "performance.md"


def _say(message):
    print(message, file=sys.stderr, flush=True)


def _take_turns(conditions, names, rounds):
    """Each round runs every side once, and starts one side later than the round before."""
    runs, errors, runners = {name: [] for name in names}, {}, {}

    @contextlib.contextmanager
    def attempt(name):
        try:
            yield
        except sides.SideFailed as error:
            errors[name] = str(error)
            _say(f"{conditions.case.name}: {name} failed: {error}")

    with contextlib.ExitStack() as stack:
        for name in names:
            with attempt(name):
                runners[name] = stack.enter_context(sides.open_side(name, conditions))
        for turn in range(rounds):
            first = turn % len(names)
            for name in names[first:] + names[:first]:
                if name not in errors:
                    with attempt(name):
                        runs[name].append(runners[name]())
    return runs, errors


def _summary(results, case, names):
    key, unit, text = ("p50_ns", 1e3, "p50, µs") if case.test == "latency" else (targets.RATE, 1e6, "M/s")
    spreads = {name: results.spread(case.name, name, key) for name in names}
    return f"{case.name} ({text}): " + ", ".join(f"{n} {units.number(s.median / unit)}" for n, s in spreads.items() if s)


def _publish(results, out):
    page = tables.rewrite((install.REPOSITORY / "docs" / PAGE).read_text(), results)
    results.directory.mkdir(parents=True, exist_ok=True)
    (out / PAGE).write_text(page)
    write_json(results.directory / "targets.json", targets.as_json(results))
    charts.draw(results)
    print(tables.TABLES["targets"](results))
    _say(f"The tables are in {out / PAGE}.")


def run(options, chosen):
    """`chosen` pairs each case with the names of its sides. Returns the exit status."""
    network.prepare()
    results = Results(options.out / "performance")
    times = {"seconds": options.seconds, "warmup_seconds": options.warmup, "flink_warmup_seconds": options.flink_warmup}
    method = host.describe() | times | {"runs": options.runs}
    start, failed = time.monotonic(), False
    for case, names in chosen:
        with network.limited_link() if case.transport == "link" else contextlib.nullcontext() as namespace:
            conditions = sides.Conditions(case, far_namespace=namespace, results=results, **times)
            runs, errors = _take_turns(conditions, names, options.runs)
        results.store(case.name, method, runs, errors)
        failed |= bool(errors)
        _say(f"{time.monotonic() - start:4.0f} s  {_summary(results, case, names)}")
    _publish(results, options.out)
    return int(failed)
