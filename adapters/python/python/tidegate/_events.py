"""The plain values that writes take and reads give."""

import enum
from dataclasses import dataclass, field
from typing import Any, Final


class Destination(enum.Enum):
    """What may stand for a subpartition's number in a write."""

    ALL = "all"
    ROUND_ROBIN = "round_robin"


ALL: Final = Destination.ALL
ROUND_ROBIN: Final = Destination.ROUND_ROBIN


class Records(list[Any]):
    """A list of records from one channel, in order. They are bytes, unless the read asked for another form."""

    __slots__ = ("channel", "timestamps")

    channel: int
    timestamps: list[int | None]
    """Each record's timestamp, if it has one."""


@dataclass(frozen=True)
class Event:
    """The base of all that travels in order with the records, and of what an `Input` makes of that."""

    channel: int | None = field(default=None, compare=False, kw_only=True)
    """The channel that it came on. None if it is for all channels, or is yet to be emitted."""


@dataclass(frozen=True)
class Barrier(Event):
    """Divides a stream into what belongs to checkpoint `id` and what follows it. Ids must rise."""

    id: int
    timestamp: int = 0
    payload: bytes = b""
    """Up to 16 KiB for the consumers, such as where to store the checkpoint."""
    aligned: bool = False
    """Asks every input to align it, whatever its mode, as for a savepoint."""


@dataclass(frozen=True)
class CancelCheckpoint(Event):
    """The checkpoint with this id is given up."""

    id: int


@dataclass(frozen=True)
class Watermark(Event):
    """No record with an earlier timestamp follows."""

    timestamp: int


@dataclass(frozen=True)
class Idle(Event):
    """The producer has nothing to say for now, and must not hold watermarks back."""


@dataclass(frozen=True)
class Active(Event):
    """The producer is no longer idle."""


@dataclass(frozen=True)
class EndOfData(Event):
    """No more records follow, but barriers may, for a final checkpoint."""


@dataclass(frozen=True)
class UserEvent(Event):
    """The application's own event, of at most 16 KiB."""

    payload: bytes


@dataclass(frozen=True)
class End(Event):
    """The channel is finished. `Partition.finish` sends it."""


@dataclass(frozen=True)
class Gap(Event):
    """A subscriber that skips has missed so many records here, and any events among them."""

    records: int


@dataclass(frozen=True)
class Reconnecting(Event):
    """The channel has lost its connection, and dials again."""


@dataclass(frozen=True)
class Reconnected(Event):
    """The channel has a producer again, and goes on with no gap and no repeat."""


@dataclass(frozen=True)
class Timer(Event):
    """A stage's timer is due."""


@dataclass(frozen=True)
class Snapshot(Event):
    """Snapshot the application's state now, before reading on, and emit the barrier downstream."""

    barrier: Barrier


@dataclass(frozen=True)
class Completed(Event):
    """The checkpoint of the last `Snapshot` is complete at this input."""

    id: int
    state: bytes = field(repr=False)
    """What to store beside the snapshot, and to pass as `restore` after a restart."""
    alignment: float
    """The seconds from its first barrier to its last."""
    unaligned: bool
    """Whether the snapshot was taken ahead of the barriers."""


@dataclass(frozen=True)
class Aborted(Event):
    """A checkpoint will never complete here. Discard its snapshot, and emit `CancelCheckpoint` downstream."""

    id: int
    reason: str
    alignment: float
    """The seconds since it began here."""
