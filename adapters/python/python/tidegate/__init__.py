"""Moves records between the threads, processes and hosts of a streaming pipeline.

A `Node` is one process's endpoint. A producer opens a `Partition` on it, with one subpartition for each
consumer. A consumer opens a `Gate` over the subpartitions that it wants, wherever they are.

    with tidegate.Node(listen="127.0.0.1:0") as node:
        out = node.partition("words")
        out.write(0, b"tide")
        finish = out.finish()
        print(list(node.gate([(node.addresses[0], "words", 0)])))
        finish.wait()

Times are in seconds. A timeout of None waits for ever, and one of 0 never waits.
"""

from ._errors import (
    AlreadyConsumedError,
    BudgetError,
    CancelledError,
    CodecError,
    ConcurrentUseError,
    DeniedError,
    Error,
    FellBehindError,
    ForkedError,
    FullError,
    InvalidAddressError,
    InvalidArgumentError,
    InvalidStateError,
    LimitError,
    ListenError,
    NoSuchPositionError,
    OsError,
    PanickedError,
    PartitionNotFoundError,
    PeerLostError,
    ProducerFailedError,
    ProtocolError,
    RecordTooLargeError,
    ShutdownError,
    TimedOutError,
    UnreachableError,
)
from ._events import (
    ALL,
    ROUND_ROBIN,
    Aborted,
    Active,
    Barrier,
    CancelCheckpoint,
    Completed,
    Destination,
    End,
    EndOfData,
    Event,
    Gap,
    Idle,
    Reconnected,
    Reconnecting,
    Records,
    Snapshot,
    Timer,
    UserEvent,
    Watermark,
)
from ._gate import Gate, Input, Stage
from ._native import ArrowBatch, ArrowStream, KeyGroups
from ._native import __version__ as __version__
from ._node import Certificates, Node
from ._partition import Finish, Partition
from ._state import InFlight, Place, describe_state, redistribute, rescale
from ._stored import AppendPoint, Store, StoredPartition

__all__ = [
    "ALL",
    "Aborted",
    "Active",
    "AlreadyConsumedError",
    "AppendPoint",
    "ArrowBatch",
    "ArrowStream",
    "Barrier",
    "BudgetError",
    "CancelCheckpoint",
    "CancelledError",
    "Certificates",
    "CodecError",
    "Completed",
    "ConcurrentUseError",
    "DeniedError",
    "Destination",
    "End",
    "EndOfData",
    "Error",
    "Event",
    "FellBehindError",
    "Finish",
    "ForkedError",
    "FullError",
    "Gap",
    "Gate",
    "Idle",
    "InFlight",
    "Input",
    "InvalidAddressError",
    "InvalidArgumentError",
    "InvalidStateError",
    "KeyGroups",
    "LimitError",
    "ListenError",
    "NoSuchPositionError",
    "Node",
    "OsError",
    "PanickedError",
    "Partition",
    "PartitionNotFoundError",
    "PeerLostError",
    "Place",
    "ProducerFailedError",
    "ProtocolError",
    "ROUND_ROBIN",
    "Reconnected",
    "Reconnecting",
    "RecordTooLargeError",
    "Records",
    "ShutdownError",
    "Snapshot",
    "Stage",
    "Store",
    "StoredPartition",
    "TimedOutError",
    "Timer",
    "UnreachableError",
    "UserEvent",
    "Watermark",
    "describe_state",
    "redistribute",
    "rescale",
]
