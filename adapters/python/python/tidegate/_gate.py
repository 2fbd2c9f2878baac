"""The consumer's classes."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, Self

from . import _native, _settings
from ._events import Event, Records
from ._partition import Partition
from ._reader import Reader


def _object_of(records: Records | None) -> Any:
    if records is None:
        raise EOFError("every channel has ended")
    return records[0]


class Gate(_native.Gate, Reader):
    """One consumer's input: any mix of local and remote channels, read fairly as one. `Node.gate` opens it.

    Iterating over it, also with `async for`, gives each record as bytes. An error that has a `channel` ends
    that channel alone, and the next read goes on with the others. One thread may use it at a time.
    """

    def read_array(self, timeout: float | None = None) -> Any:
        """Like `read`, for what `write_array` wrote: a read-only NumPy array in place. It never unpickles."""
        return (self._next("array", 1, False, timeout) or [None])[0]

    def read_object(self, timeout: float | None = None) -> Any:
        """Unpickles what `write_object` wrote, with its arrays in place and read-only. EOFError at the end.

        A pickle can run any code, so use it only with producers that you trust.
        """
        return _object_of(self._next("object", 1, False, timeout))

    async def read_array_async(self, timeout: float | None = None) -> Any:
        """`read_array` for a task."""
        return (await self._next_async("array", 1, False, timeout) or [None])[0]

    async def read_object_async(self, timeout: float | None = None) -> Any:
        """`read_object` for a task."""
        return _object_of(await self._next_async("object", 1, False, timeout))

    async def read_async(self, timeout: float | None = None) -> bytes | None:
        """`read` for a task. Like the other reads for tasks, it reads nothing if it is cancelled."""
        return await self._waiters.run(self._poll_bytes, timeout)

    async def read_view_async(self, timeout: float | None = None) -> memoryview | None:
        """`read_view` for a task."""
        return await self._waiters.run(self._poll_view, timeout)

    async def read_many_async(self, max_records: int = 1024, timeout: float | None = None) -> Records | None:
        """`read_many` for a task."""
        records: Records | None = await self._next_async("bytes", max_records, False, timeout)
        return records

    async def read_arrow_async(self, timeout: float | None = None) -> _native.ArrowBatch | None:
        """`read_arrow` for a task."""
        return await self._waiters.run(self._poll_arrow, timeout)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (record := await self._waiters.run(self._poll_bytes, None)) is None:
            raise StopAsyncIteration
        return record


class _Items(Reader):
    def __iter__(self) -> Iterator[Records | Event]:
        return self.items()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Records | Event:
        if (item := await self.read_item_async()) is None:
            raise StopAsyncIteration
        return item


class Input(_native.Input, _Items):
    """Takes over a gate, and turns its barriers into checkpoints and its watermarks into one clock.

    Iterating over it, also with `async for`, gives `Records` and events. Take the application's snapshot at
    `Snapshot`, and store it with the `state` of `Completed`. If the settings are refused, the gate stays usable.

    mode: "exactly_once" pauses each channel at its barrier, "at_least_once" none, and with "unaligned"
        barriers overtake records, which become part of the state.
    consumers: How many consumers share these producers. "unaligned" needs it.
    restore: The `state` of the checkpoint to start from.
    partial_restart: The first barrier id to honour, for a stage that restarts while its producers run on.
    alignment_timeout: Aborts a checkpoint whose barriers take longer.
    aligned_first: How long an unaligned checkpoint tries to align first.
    max_state_bytes: Aborts an unaligned checkpoint with more than this in flight.
    debloat: Keeps only as much data in flight as is read in this time.
    """

    def __new__(
        cls,
        gate: Gate,
        *,
        mode: Literal["exactly_once", "at_least_once", "unaligned"] = "exactly_once",
        consumers: int | None = None,
        restore: bytes | None = None,
        partial_restart: int | None = None,
        alignment_timeout: float | None = None,
        aligned_first: float | None = None,
        max_state_bytes: int | None = None,
        debloat: float | None = None,
    ) -> Self:
        return super().__new__(cls, gate, _settings.of(locals(), "gate", "restore"), restore)


class Stage(_native.Stage, _Items):
    """Takes over an input that has not been read, and its outputs, in a loop that never blocks in front of a barrier.

    It is read like an `Input`, also gives `Timer`, and passes barriers, watermarks and the end on by itself.
    Write to the outputs as before: those writes now never wait. What finds no room is queued, and until that is
    sent reads give checkpoints but no records. Reads end once the outputs are finished and read.

    outputs: Partitions, or none for a sink. If they have `open=False`, the stage opens them, and a stored one goes
        on after the checkpoint that the input restores. So the same code starts a stage and restarts it.
        If the state does not fit them, they fail and the input stays usable.
    pass_time_on: With False, the application emits its own watermarks and idleness.
    """

    outputs: tuple[Partition, ...]

    def __new__(cls, input: Input, outputs: Iterable[Partition] = (), *, pass_time_on: bool = True) -> Self:
        outputs = tuple(outputs)
        stage = super().__new__(cls, input, outputs, pass_time_on)
        stage.outputs = outputs
        return stage
