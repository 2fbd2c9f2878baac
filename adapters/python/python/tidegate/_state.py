"""The states of checkpoints, for a job that goes on at another scale."""

import json
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import _native
from ._errors import InvalidArgumentError


@dataclass(frozen=True)
class Place:
    """Where a record in flight waits: on a `channel` of the input, or else in an `output` of a stage."""

    _: KW_ONLY
    channel: int | None = None
    output: int | None = None
    subpartition: int | None = None
    """Its destination in the output. None is every subpartition."""

    def __post_init__(self) -> None:
        if (self.channel is None) == (self.output is None):
            raise InvalidArgumentError("a place is either a channel or an output")


@dataclass(frozen=True)
class InFlight:
    """A record or a user event that a checkpoint has overtaken."""

    data: bytes
    state: int
    """The index of the state that holds it."""
    place: Place
    timestamp: int | None
    is_user_event: bool


def describe_state(state: bytes) -> dict[str, Any]:
    """What the `state` of a `Completed` knows of its checkpoint and its channels, added ones included."""
    description: dict[str, Any] = json.loads(_native.describe(state))
    return description


def rescale(states: Iterable[bytes], consumers: int) -> list[bytes]:
    """Deals the states of all consumers of one checkpoint out to `consumers` new ones, by subpartition.

    New consumer `i` reads the subpartitions `KeyGroups(consumers, subpartitions).owned_by(i)` of each producer.
    The producers keep their number of subpartitions, so stored ones can run on.
    """
    return _native.rescale(list(states), consumers)


def redistribute(
    states: Iterable[bytes],
    consumers: int,
    route: Callable[[InFlight], int | Iterable[tuple[int, Place]]],
    *,
    key_groups: int | None = None,
) -> list[bytes]:
    """Like `rescale`, but by record, for producers that restart with other subpartitions.

    route: Gives a record's new consumer, where it keeps its place. Or it gives any number, each with a place.
    key_groups: The job's fixed number of key groups, if it has one that the states do not know.
    """

    def owners(data: bytes, state: int, at: tuple[Any, ...], timestamp: int | None, is_event: bool) -> list[Any]:
        place = Place(channel=at[0], output=at[1], subpartition=at[2])
        routed = route(InFlight(data, state, place, timestamp, is_event))
        pairs = routed if isinstance(routed, Iterable) else [(routed, place)]
        return [(consumer, (new.channel, new.output, new.subpartition)) for consumer, new in pairs]

    return _native.redistribute(list(states), consumers, key_groups, owners)
