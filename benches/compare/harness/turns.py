"""Decides whose turn it is, and which runs count: those of one placement."""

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
        order = list(self.runs)
        open_to = [side for side in order if len(self.runs[side]) < 3 * self.wanted]

        def rank(side: Side) -> tuple[int, int]:
            # Each round starts one side later than the last.
            rounds = self._count(side, placement)
            return rounds, (order.index(side) - rounds) % len(order)

        return min(open_to, key=rank, default=None)

    def placement(self) -> str:
        """The placement with the most runs of every side, or MIXED if neither has enough."""
        best = max((NEAR, FAR), key=self._fewest)
        return best if self._fewest(best) >= min(FEWEST_RUNS, self.wanted) else MIXED

    def counted(self, side: Side) -> list[Report]:
        placement = self.placement()
        return [run for run in self.runs[side] if placement in (MIXED, run["placement"])]
