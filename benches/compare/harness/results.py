"""The results on disk: one JSON file a section, in which a case is always replaced whole.

    {"sizes/shm-8": {"method": {...}, "sides": {"aeron": {"records_per_second": [one value a run]}}}}

A side that failed has the single key "error". A case that was measured in both placements has the near runs under
"sides", and the others under "far".
"""

import copy
import json
import re
import statistics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import plan
from .placement import FAR

# The figures of one run, as a side prints them in JSON.
Report = dict[str, Any]
# Picks a figure from a report: by its name, or by computing it.
Key = str | Callable[[Report], float]


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))


def write_json(path: Path, value: object) -> None:
    """Indented, but with each list of plain values on one line."""
    text = json.dumps(value, indent=2)
    path.write_text(re.sub(r"\[\n[^\[\]{}]*\]", lambda found: json.dumps(json.loads(found[0])), text) + "\n")


class Results:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        stored: dict[str, Any] = {}
        for section in {plan.section_of(case.name) for case in plan.CASES}:
            if self._file(section).exists():
                stored |= json.loads(self._file(section).read_text())
        self.cases = {case.name: stored[case.name] for case in plan.CASES if case.name in stored}

    def _file(self, section: str) -> Path:
        return self.directory / f"{section}.json"

    def store(
        self,
        case_name: str,
        method: Mapping[str, object],
        placed: dict[str, dict[str, list[Report]]],
        errors: dict[str, str],
    ) -> None:
        """Replaces the case. `placed` holds each side's reports by placement, and `errors` why a side failed."""

        def columns(runs: dict[str, list[Report]]) -> dict[str, object]:
            return {side: {key: [run[key] for run in made] for key in made[0]} for side, made in runs.items() if made}

        first, *others = placed
        sides = columns(placed[first]) | {side: {"error": error} for side, error in errors.items()}
        self.cases[case_name] = {"method": {**method, "placement": first}, "sides": sides}
        self.cases[case_name] |= {placement: columns(placed[placement]) for placement in others}
        section = plan.section_of(case_name)
        self.directory.mkdir(parents=True, exist_ok=True)
        write_json(self._file(section), {k: v for k, v in self.cases.items() if plan.section_of(k) == section})

    def far(self) -> "Results":
        """The far runs of the cases that were measured in both placements, only for reading."""
        view = copy.copy(self)
        view.cases = {
            name: {"method": case["method"] | {"placement": FAR}, "sides": case[FAR]}
            for name, case in self.cases.items()
            if FAR in case
        }
        return view

    def side(self, case_name: str, side: str) -> dict[str, Any]:
        return self.cases.get(case_name, {}).get("sides", {}).get(side, {})

    def was_placed(self, case_name: str, placement: str) -> bool:
        return case_name in self.cases and self.cases[case_name]["method"]["placement"] == placement

    def placement(self, case_name: str) -> str | None:
        """Where the CPUs were, and how many runs that left if they are fewer than were wanted."""
        case = self.cases.get(case_name)
        if not case:
            return None
        wanted, placement = case["method"]["runs"], case["method"]["placement"]
        fewest = min((len(side["records"]) for side in case["sides"].values() if "records" in side), default=wanted)
        return placement if fewest >= wanted else f"{placement}, {fewest} runs"

    def spread(self, case_name: str, side: str, key: Key) -> Spread | None:
        """None if it was not measured. A key may be a function of one run's report."""
        columns = self.side(case_name, side)
        if not columns or "error" in columns:
            return None
        runs = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        try:
            values = [key(run) if callable(key) else run[key] for run in runs]
        except (KeyError, ZeroDivisionError):
            return None
        return None if None in values else Spread.of(values)
