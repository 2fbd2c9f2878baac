"""One exception for each of the library's error kinds."""

import threading
from collections.abc import Sequence
from typing import Any

# Set once the interpreter has begun to shut the nodes down.
exiting = False


class Error(Exception):
    """The base of every exception that Tidegate raises, apart from TypeError."""

    channel: int | None = None
    """The channel of a gate, or the subpartition of a partition, that the error belongs to."""
    reason: str | None = None
    """The producer's own words, for a ProducerFailedError."""
    written: int = 0
    """How many records or batches `write_many` or `write_arrow` had written."""
    unsent: Sequence[tuple[int, Any]] = ()
    """The subpartitions that did not get their rows of the batch at which `write_arrow_keyed` stopped, with those."""


class InvalidAddressError(Error, ValueError):
    """An address has none of the known forms."""


class InvalidArgumentError(Error, ValueError):
    """A setting or an argument is out of range, a name is taken, or the object is closed."""


class ListenError(Error):
    """The node cannot listen on an address."""


class BudgetError(Error):
    """The memory budget cannot cover a minimum."""


class RecordTooLargeError(Error):
    """A record or a payload is over its limit. Nothing was written."""


class FullError(Error):
    """There is no room, and waiting would not help. Backpressure raises TimedOutError instead."""


class TimedOutError(Error, TimeoutError):
    """A wait ran out of time. Nothing was lost, and the call can be made again."""


class UnreachableError(Error):
    """No node answered at the address, or no consumer came, before the deadline."""


class DeniedError(Error):
    """The secret, the certificate, the user or the protocol version was refused."""


class PartitionNotFoundError(Error):
    """The partition did not appear before the deadline, or has no such subpartition."""


class AlreadyConsumedError(Error):
    """The subpartition has, or had, another consumer."""


class ProducerFailedError(Error):
    """The producer gave up. `reason` has its own words."""


class CancelledError(Error):
    """The consumer left before the end."""


class PeerLostError(Error):
    """The peer died, shut down, or fell silent."""


class ProtocolError(Error):
    """The peer broke the protocol."""


class LimitError(Error):
    """A stated limit, or one of the operating system's, was reached."""


class ShutdownError(Error):
    """This node has shut down."""


class PanickedError(Error):
    """The library has a bug: a call, or one of the node's threads, panicked."""


class CodecError(Error):
    """An array, an object or Arrow data could not be encoded or decoded."""


class InvalidStateError(Error):
    """Stored checkpoint state is damaged, or does not fit."""


class OsError(Error, OSError):
    """The operating system refused something."""


class ForkedError(Error):
    """The object was inherited through `fork`, and only the parent process can use it."""


class NoSuchPositionError(Error):
    """A stored or shared partition no longer holds the position, or never will."""


class FellBehindError(Error):
    """A subscriber that chose to fail was so far behind that the writer took its room."""


class ConcurrentUseError(Error, RuntimeError):
    """The object is in another call, on another thread or further up this one's stack."""


_CLASSES = {cls.__name__.removesuffix("Error"): cls for cls in Error.__subclasses__()}


def of_kind(kind: str, message: str, channel: int | None, reason: str | None) -> BaseException:
    """The exception for a failure in the native module."""
    if exiting and threading.current_thread().daemon:
        # It ends the thread quietly, where any other exception would print a traceback during the exit.
        return SystemExit()
    error = _CLASSES.get(kind, Error)(message)
    error.channel, error.reason = channel, reason
    return error
