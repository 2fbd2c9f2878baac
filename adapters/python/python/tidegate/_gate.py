"""The consumer's classes."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Literal, Self, cast

from . import _metrics, _native
from ._asyncio import Waiters
from ._events import Event, Records


class Gate(_native.Gate):
    """One consumer's input: any mix of local and remote channels, read fairly as one. `Node.gate` opens it.

    Iterating over it, also with `async for`, gives each record as bytes. An error that has a `channel` ends
    that channel alone, and the next read goes on with the others. One thread may use it at a time.
    """

    @cached_property
    def _waiters(self) -> Waiters:
        return Waiters(self._wakeup_fd())

    def items(self) -> Iterator[Records | Event]:
        """Iterates over what `read_item` gives."""
        return iter(self.read_item, None)

    async def read_async(self, timeout: float | None = None) -> bytes | None:
        """`read` for a task. Like the other reads for tasks, it reads nothing if it is cancelled."""
        return await self._waiters.run(self._poll_bytes, timeout)

    async def read_view_async(self, timeout: float | None = None) -> memoryview | None:
        """`read_view` for a task."""
        return await self._waiters.run(self._poll_view, timeout)

    async def read_many_async(self, max_records: int = 1024, timeout: float | None = None) -> Records | None:
        """`read_many` for a task."""
        return cast(Records | None, await self._waiters.run(partial(self._poll_run, max_records, False), timeout))

    async def read_item_async(self, max_records: int = 1024, timeout: float | None = None) -> Records | Event | None:
        """`read_item` for a task."""
        return await self._waiters.run(partial(self._poll_run, max_records, True), timeout)

    async def read_arrow_async(self, timeout: float | None = None) -> _native.ArrowBatch | None:
        """`read_arrow` for a task."""
        return await self._waiters.run(self._poll_arrow, timeout)

    def metrics(self) -> _metrics.Metrics:
        """A snapshot. Any thread may ask."""
        return _metrics.parse(self._metrics())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if (record := await self._waiters.run(self._poll_bytes, None)) is None:
            raise StopAsyncIteration
        return record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Input(_native.Input):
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
        return super().__new__(cls, gate, dict(locals()))

    @cached_property
    def _waiters(self) -> Waiters:
        return Waiters(self._wakeup_fd())

    async def read_item_async(self, max_records: int = 1024, timeout: float | None = None) -> Records | Event | None:
        """`read_item` for a task. It reads nothing if it is cancelled."""
        return await self._waiters.run(partial(self._poll_item, max_records), timeout)

    def metrics(self) -> _metrics.Metrics:
        """A snapshot of its gate. Any thread may ask."""
        return _metrics.parse(self._metrics())

    def __iter__(self) -> Iterator[Records | Event]:
        return iter(self.read_item, None)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Records | Event:
        if (item := await self.read_item_async()) is None:
            raise StopAsyncIteration
        return item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
