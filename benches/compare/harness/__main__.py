"""The command line: chooses the cases, builds, and starts itself again inside the namespaces."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from . import install, network, plan

FEWEST_PUBLISHED_RUNS = 5

T = TypeVar("T")


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="benches/compare/run",
        description="Compares Tidegate with its peers, and rewrites the tables and charts in docs/performance/.",
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="a section, a case, or a pattern such as 'sizes/shm-*' (default: all)")
    add("--sides", type=lambda text: text.split(","), help="only these sides, such as tidegate,aeron or 'tidegate*'")
    add("--runs", type=_positive(int), default=FEWEST_PUBLISHED_RUNS, help="runs a side (default: %(default)s)")
    add("--seconds", type=_positive(float), default=0.5, help="length of a run (default: %(default)s)")
    add("--warmup", type=_positive(float), default=0.15, help="seconds before each run (default: %(default)s)")
    add("--flink-warmup", type=_positive(float), default=10, help="seconds for each new JVM (default: %(default)s)")
    add(
        "--repeat-seconds",
        type=float,
        help="the most time, in all, for more runs where the CPUs changed their placement (default: 1.5 a side)",
    )
    add(
        "--patience",
        type=float,
        default=0,
        metavar="SECONDS",
        help="how much longer a case may take for each of its sides, to get both placements (default: 0)",
    )
    add(
        "--out",
        type=Path,
        help="the directory for performance/ (default: docs, but benches/compare/target/trial "
        f"with --sides or fewer than {FEWEST_PUBLISHED_RUNS} runs)",
    )
    add("--list", action="store_true", help="print the chosen cases and their sides, and stop")
    add("--build-only", action="store_true", help="install and build, and stop")
    add("--no-build", action="store_true", help="use what is built")
    add("--report-only", action="store_true", help="measure nothing: redo the tables and charts from the JSON")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    return parser


def _matching(
    parser: argparse.ArgumentParser,
    kind: str,
    patterns: list[str] | None,
    items: Collection[T],
    names_of: Callable[[T], Iterable[str]],
) -> list[T]:
    """The items that a pattern names. A pattern that names nothing is a mistake."""

    def matches(item: T, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in names_of(item))

    for pattern in patterns or []:
        if not any(matches(item, pattern) for item in items):
            parser.error(f"no {kind} is called {pattern!r}: see --list")
    return [item for item in items if any(matches(item, pattern) for pattern in patterns or ["*"])]


def _choose(parser: argparse.ArgumentParser, options: argparse.Namespace) -> plan.Chosen:
    cases = _matching(parser, "case", options.cases, plan.CASES, lambda case: (case.name, plan.section_of(case.name)))
    sides = _matching(parser, "side", options.sides, {side for case in cases for side in case.sides}, lambda s: [s])
    return [(case, names) for case in cases if (names := [side for side in case.sides if side in sides])]


def main() -> int | str:
    parser = _parser()
    options = parser.parse_args()
    chosen = [] if options.report_only else _choose(parser, options)
    if options.list:
        for case, names in chosen:
            print(f"{case.name:32}{' '.join(names)}")
        return 0
    if options.isolated:
        # Only the Python of the virtual environment has what the charts need.
        from . import comparison

        trial = options.sides or options.runs < FEWEST_PUBLISHED_RUNS
        options.out = options.out or (install.HERE / "target/trial" if trial else install.REPOSITORY / "docs")
        return comparison.run(options, chosen)

    with_tidegate = any(name.startswith("tidegate") for _, names in chosen for name in names)
    if not options.no_build:
        install.install(with_tidegate, {plan.section_of(case.name) for case, _ in chosen})
    benches = [install.INSTRUCTIONS, install.NEIGHBOURS, install.NETWORK, install.ORDINARY, install.SHARED]
    ours = [install.TIDEGATE, install.STORED, *benches] if with_tidegate else []
    for program in [install.PYTHON, install.NATIVE, install.RELAY, install.PLACEMENT, *ours]:
        if not program.exists():
            return f"{program} is not built: leave out --no-build"
    if options.build_only:
        return 0
    os.execvp("unshare", network.isolated([str(install.PYTHON), "-m", "harness", "--isolated", *sys.argv[1:]]))


try:
    sys.exit(main())
except (subprocess.CalledProcessError, FileNotFoundError) as error:
    sys.exit(f"compare: {error}")
except KeyboardInterrupt:
    sys.exit("compare: interrupted. The finished cases are stored, and --report-only publishes them.")
