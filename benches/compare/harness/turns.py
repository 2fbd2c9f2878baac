"""Decides whose turn it is, and which runs count: those of one placement count together."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from .placement import FAR, MIXED, NEAR
from .results import Report

Side = TypeVar("Side")

# With fewer runs of a side than this, a placement gives no median worth having.
FEWEST_RUNS = 3


class Turns(Generic[Side]):
    """The runs of some sides that are compared with each other. Each report has its "placement"."""

    def __init__(self, sides: Iterable[Side], wanted: int) -> None:
        self.runs: dict[Side, list[Report]] = {side: [] for side in sides}
        self.wanted = wanted

    def _count(self, side: Side, placement: str) -> int:
        return sum(placement in (MIXED, run["placement"]) for run in self.runs[side])

    def _fewest(self, placement: str) -> int:
        return min((self._count(side, placement) for side in self.runs), default=self.wanted)

    def next(self, placement: str, may_repeat: bool) -> Side | None:
        """The side that is furthest behind in this placement, or None when it is time to stop.

        `may_repeat` allows more runs than wanted, up to three times as many, to complete a placement.
        """
        if max(map(self._fewest, (NEAR, FAR))) >= self.wanted:
            return None
        if self._fewest(MIXED) < self.wanted:
            placement = MIXED
        elif not may_repeat:
            return None
        return self._furthest_behind(
            placement, [side for side, runs in self.runs.items() if len(runs) < 3 * self.wanted]
        )

    def lacking(self) -> list[str]:
        """The placements that more runs would complete. FAR gets no more than it needs for a median."""
        goals = {NEAR: self.wanted, FAR: min(FEWEST_RUNS, self.wanted)}
        return [placement for placement, goal in goals.items() if self._fewest(placement) < goal]

    def catch_up(self, placement: str) -> Side | None:
        """The side to run if this placement is lacking."""
        return self._furthest_behind(placement, self.runs) if placement in self.lacking() else None

    def _furthest_behind(self, placement: str, sides: Iterable[Side]) -> Side | None:
        order = list(self.runs)

        def rank(side: Side) -> tuple[int, int]:
            # Each round starts one side later than the last.
            rounds = self._count(side, placement)
            return rounds, (order.index(side) - rounds) % len(order)

        return min(sides, key=rank, default=None)

    def placements(self) -> list[str]:
        """Those with enough runs of every side, NEAR first, or only MIXED if neither has enough."""
        enough = min(FEWEST_RUNS, self.wanted)
        return [placement for placement in (NEAR, FAR) if self._fewest(placement) >= enough] or [MIXED]

    def counted(self, side: Side, placement: str) -> list[Report]:
        return [run for run in self.runs[side] if placement in (MIXED, run["placement"])]
