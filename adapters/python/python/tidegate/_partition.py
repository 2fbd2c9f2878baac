"""The producer's classes."""

from __future__ import annotations

import traceback
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Self

from . import _metrics, _native
from ._asyncio import Waiters
from ._errors import Error
from ._events import ALL, Destination, Event

if TYPE_CHECKING:
    from ._native import _ArrowData, _Buffer


class Finish(_native.Finish):
    """The end of a partition, on its way to the consumers. Dropping it withdraws nothing."""

    @cached_property
    def _waiters(self) -> Waiters:
        return Waiters(self._wakeup_fd())

    async def wait_async(self, timeout: float | None = None) -> None:
        """`wait` for a task."""
        await self._waiters.run(self._poll, timeout)


class Partition(_native.Partition):
    """One producer's output, with a subpartition for each consumer. `Node.partition` opens it.

    `with` finishes it and waits for the consumers, or fails it on an exception. Dropping it unfinished
    fails it too. One thread may use it at a time.
    """

    _finish: Finish | None = None

    @cached_property
    def _waiters(self) -> Waiters:
        return Waiters(self._wakeup_fd())

    async def _complete(self, write: _native.PendingWrite, timeout: float | None) -> None:
        try:
            await self._waiters.run(write.poll, timeout)
        finally:
            write.cancel()

    async def write_async(
        self,
        subpartition: int | Destination,
        data: _Buffer,
        *,
        timestamp: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """`write` for a task. If it is cancelled, nothing of the record arrives."""
        await self._complete(_native.PendingWrite.record(self, subpartition, data, timestamp), timeout)

    async def write_arrow_async(
        self, subpartition: int | Destination, data: _ArrowData, *, timeout: float | None = None
    ) -> None:
        """`write_arrow` for a task, with `timeout` for each batch. A stream is pulled on the loop's thread."""
        written = 0
        try:
            for batch in _native.ArrowSource(data):
                await self._complete(_native.PendingWrite.batch(self, subpartition, batch), timeout)
                written += 1
        except Error as error:
            error.written = written
            raise

    async def emit_async(self, event: Event, subpartition: int | None = None, *, timeout: float | None = None) -> None:
        """`emit` for a task."""
        to = ALL if subpartition is None else subpartition
        await self._complete(_native.PendingWrite.event(self, to, event), timeout)

    def finish(self) -> Finish:
        """Ends every channel after its last record. It never waits."""
        self._finish = Finish(self, None)
        return self._finish

    def fail(self, reason: str) -> Finish:
        """Fails every channel after its last record. Consumers get the first 4 KiB of `reason`."""
        self._finish = Finish(self, reason.encode(errors="backslashreplace").decode())
        return self._finish

    def metrics(self) -> _metrics.Metrics:
        """A snapshot. Other threads get the same from `Node.metrics`."""
        return _metrics.parse(self._metrics())

    def _leave(self, error: BaseException | None) -> Finish | None:
        """Ends the partition, unless the block has. Returns what to wait for."""
        if error is None:
            return self._finish or self.finish()
        if self._finish is None:
            self.fail("".join(traceback.format_exception_only(error)).strip())
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if finish := self._leave(error):
            finish.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if finish := self._leave(error):
            await finish.wait_async()
