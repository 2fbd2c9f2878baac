"""From runs to verdicts and tables. `.ci/python` runs these."""

import tempfile
import unittest
from pathlib import Path

from . import install, plan, tables, targets, units
from .placement import FAR, MIXED, NEAR
from .results import Results, Spread
from .turns import Turns

METHOD: dict[str, object] = dict.fromkeys(
    "date commit runs seconds warmup_seconds flink_warmup_seconds machine versions".split(), 1
)


class Report(unittest.TestCase):
    def setUp(self) -> None:
        directory = tempfile.TemporaryDirectory()
        self.addCleanup(directory.cleanup)
        self.directory = Path(directory.name)

    def store(self, case: str, key: str, errors: dict[str, str] | None = None, **sides: list[float]) -> None:
        runs = {side: [{key: value, "records": 500} for value in values] for side, values in sides.items()}
        Results(self.directory).store(case, METHOD, {NEAR: runs}, errors or {})

    def judged(self, title: str) -> dict[object, tuple[object, object]]:
        rows = targets.as_json(Results(self.directory))
        return {row["against"]: (row["ratio"], row["verdict"]) for row in rows if row["case"] == title}

    def test_a_rate_is_judged_by_the_ratio_of_medians(self) -> None:
        self.store("sizes/shm-8", targets.RATE, tidegate=[1, 150, 900], flink=[9, 10, 50], aeron=[60, 60, 1])
        self.assertEqual(self.judged("shm, 8 B"), {"Flink": (15, "met"), "Aeron": (2.5, "short")})

    def test_a_longer_round_trip_is_short(self) -> None:
        self.store("latency/tcp", "p50_ns", tidegate=[60], flink=[100], socket=[80])
        self.assertEqual(
            self.judged("tcp round trip, default wait, p50"), {"Flink": (0.6, "short"), "Bare socket": (0.75, "met")}
        )

    def test_a_channel_beside_neighbours_is_judged_against_a_socket_only_with_delay(self) -> None:
        rates: dict[str, list[float]] = {"tidegate": [100], "tidegate-stalled-10": [75], "socket": [150]}
        for round_trip_ms in (0, 20):
            self.store(plan.gates_case(round_trip_ms), targets.BYTE_RATE, None, **rates)
        self.assertEqual(self.judged("Loopback, beside 10 stalled gates"), {"Itself, alone": (0.75, "short")})
        self.assertEqual(self.judged("20 ms, beside 10 stalled gates"), {"Bare socket": (0.5, "short")})

    def test_a_side_that_failed_has_no_figure(self) -> None:
        self.store("sizes/tcp-8", targets.RATE, {"tidegate": "lost"}, tidegate=[100], flink=[1])
        self.assertEqual(self.judged("tcp, 8 B"), {"Flink": (None, "not measured")})

    def test_a_new_run_of_a_case_replaces_all_its_sides_and_no_other_case(self) -> None:
        self.store("sizes/tcp-8", targets.RATE, tidegate=[8], flink=[1])
        self.store("sizes/tcp-64", targets.RATE, tidegate=[8], flink=[1])
        self.store("sizes/tcp-8", targets.RATE, tidegate=[9])
        self.assertEqual(self.judged("tcp, 8 B"), {"Flink": (None, "not measured")})
        self.assertEqual(self.judged("tcp, 64 B"), {"Flink": (8, "met")})

    def test_each_placement_has_its_own_ratio(self) -> None:
        def runs(rate: float) -> dict[str, list[dict[str, float]]]:
            return {"tidegate": [{targets.RATE: rate}], "flink": [{targets.RATE: 1}]}

        Results(self.directory).store("sizes/tcp-8", METHOD, {NEAR: runs(8), FAR: runs(2)}, {})
        self.assertEqual(self.judged("tcp, 8 B"), {"Flink": (8, "met")})
        far = tables.TABLES["far-targets"](Results(self.directory))
        self.assertIn("0 of 1 targets", far)
        self.assertIn("| 2x | ≥ 6x | **short** | far |", far)

    def test_a_target_may_have_another_bound_with_the_cpus_far_apart(self) -> None:
        runs = {"tidegate": [{targets.RATE: 3.0}], "aeron": [{targets.RATE: 2.0}]}
        for placement, verdict in ((NEAR, "short"), (FAR, "met")):
            Results(self.directory).store("sizes/shm-1024", METHOD, {placement: runs}, {})
            self.assertEqual(self.judged("shm, 1 KiB")["Aeron"], (1.5, verdict))
        Results(self.directory).store("sizes/shm-1024", METHOD, {NEAR: runs, FAR: runs}, {})
        self.assertIn("| 1.5x | ≥ 1.3x | met | far |", tables.TABLES["far-targets"](Results(self.directory)))

    def test_a_cost_grows_as_the_rate_falls(self) -> None:
        rates: dict[str, list[float]] = {"tidegate-consumers-1": [1e8], "tidegate-consumers-1000": [5e6]}
        self.store("costs/broadcast", targets.RATE, None, **rates)
        self.assertEqual(self.judged("A broadcast to 1,000 consumers"), {"To one": (20, "short")})
        self.assertIn("| 200 ns | 10 ns | 20x | ≤ 10x |", tables.TABLES["cost-targets"](Results(self.directory)))

    def test_a_count_is_judged_as_it_is(self) -> None:
        self.store("costs/instructions", "before_answer", tidegate=[301])
        self.assertIn("| 301 | ≤ 300 | **short** |", tables.TABLES["cost-targets"](Results(self.directory)))

    def test_a_percentile_needs_enough_samples(self) -> None:
        self.store("latency/shm", "p99_ns", aeron=[7])
        self.store("latency/tcp", "p999_ns", socket=[7])
        results = Results(self.directory)
        self.assertEqual(units.percentile(results, "latency/shm", "aeron", "p99_ns"), Spread(7, 7, 7))
        self.assertIsNone(units.percentile(results, "latency/tcp", "socket", "p999_ns"))

    def test_every_target_names_sides_that_are_measured(self) -> None:
        measured = {(case.name, side) for case in plan.CASES for side in case.sides}
        for target in targets.ALL:
            for figure in filter(None, (target.ours, target.theirs)):
                self.assertIn(figure[:2], measured)

    def test_rewriting_changes_the_tables_alone(self) -> None:
        empty = tables.rewrite((install.REPOSITORY / "docs/performance/tables.md").read_text(), Results(self.directory))
        self.store("sizes/shm-8", targets.RATE, rtrb=[1e6, 2e6, 4e6])
        filled = tables.rewrite(empty, Results(self.directory))
        self.assertIn("| shm | rtrb | 2 (1–4) |", filled)
        self.assertEqual(tables.rewrite(filled, Results(self.directory / "none")), empty)


class TakingTurns(unittest.TestCase):
    def play(self, placements: list[str], may_repeat: bool = True) -> tuple[Turns[str], str]:
        turns, order = Turns("ab", 5), ""
        for placement in placements:
            if not (side := turns.next(placement, may_repeat)):
                return turns, order
            turns.runs[side].append({"placement": placement})
            order += side
        self.fail("the turns did not end")

    def test_a_steady_machine_needs_no_repeats(self) -> None:
        turns, order = self.play([FAR] * 11)
        self.assertEqual((order, turns.placements()), ("abbaabbaab", [FAR]))

    def test_runs_are_repeated_until_one_placement_is_complete(self) -> None:
        turns, order = self.play([NEAR] * 5 + [FAR] * 11)
        self.assertEqual(len(order), 15)
        for side in "ab":
            self.assertEqual(turns.counted(side, FAR), [{"placement": FAR}] * 5)

    def test_without_a_placement_all_runs_count_as_mixed(self) -> None:
        for turns, order in self.play([NEAR] * 5 + [FAR] * 6, may_repeat=False), self.play([MIXED] * 31):
            self.assertEqual((turns.placements(), len(turns.counted("a", MIXED))), ([MIXED], len(order) // 2))

    def test_the_other_placement_catches_up_only_while_it_lasts(self) -> None:
        turns, _ = self.play([NEAR] * 11)
        self.assertEqual((turns.lacking(), turns.catch_up(NEAR), turns.catch_up(MIXED)), ([FAR], None, None))
        for expected in "abbaab":
            self.assertEqual((turns.placements(), turns.catch_up(FAR)), ([NEAR], expected))
            turns.runs[expected].append({"placement": FAR})
        self.assertEqual((turns.lacking(), turns.placements()), ([], [NEAR, FAR]))
