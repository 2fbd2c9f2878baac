"""The producer's classes."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from . import _arrays, _metrics, _native, _objects
from ._asyncio import Waiters
from ._errors import ConcurrentUseError, Error, TimedOutError
from ._events import ALL, Destination, Event
from ._stored import AppendPoint

if TYPE_CHECKING:
    from ._native import _ArrowData, _Buffer, _Key

# A subpartition, and its rows of a batch.
_Share = tuple[int, _native.ArrowBatch]


def _has_ended(error: Error) -> bool:
    """Whether a write failed because its subpartition takes no more."""
    return error.channel is not None and not isinstance(error, TimedOutError | ConcurrentUseError)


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
    fails it too. One thread may use it at a time. Once a `Stage` has it, that ends it.
    """

    _finish: Finish | None = None

    @cached_property
    def _waiters(self) -> Waiters:
        return Waiters(self._wakeup_fd())

    @cached_property
    def _task_queue(self) -> tuple[_native.TaskEvents, Waiters]:
        events = self._task_events()
        return events, Waiters(events.wakeup_fd())

    def write_array(
        self, subpartition: int | Destination, array: Any, *, timestamp: int | None = None, timeout: float | None = None
    ) -> None:
        """Writes a NumPy array with its type and shape, for `read_array`. A contiguous one is copied once."""
        self.write_gather(subpartition, _arrays.encode(array), timestamp=timestamp, timeout=timeout)

    def write_object(
        self, subpartition: int | Destination, value: Any, *, timestamp: int | None = None, timeout: float | None = None
    ) -> None:
        """Writes a pickle of `value`, for `read_object`. Its contiguous arrays are copied once."""
        self.write_gather(subpartition, _objects.encode(value), timestamp=timestamp, timeout=timeout)

    def _shares(
        self, data: _ArrowData, columns: str | Sequence[str], failed: list[tuple[_Share, Error]]
    ) -> Iterator[_Share]:
        """The shares of each batch. It raises after a batch of which the caller has noted a share as `failed`."""
        columns = [columns] if isinstance(columns, str) else columns
        written = 0
        try:
            for batch in _native.ArrowSource(data):
                shares = enumerate(_native.split_by_key(batch, columns, self.key_groups))
                # The first batch has given every consumer the schema.
                yield from ((owner, rows) for owner, rows in shares if len(rows) or written == 0)
                failed[:] = [(share, error) for share, error in failed if len(share[1]) or not _has_ended(error)]
                if failed:
                    raise failed[0][1]
                written += 1
        except Error as error:
            error.written, error.unsent = written, [share for share, _ in failed]
            raise

    def write_arrow_keyed(
        self, data: _ArrowData, columns: str | Sequence[str], *, timeout: float | None = None
    ) -> None:
        """Writes each row where `write_keyed` would send its value in one column, or the tuple of several.

        A consumer that gets no row learns the schema from an empty batch. Dates and times count as their numbers.
        `timeout` is for each consumer's share of a batch. If a share fails, the others of that batch still go.
        The exception then has the batches before it as `written`, and the failed shares as `unsent`.
        """
        failed: list[tuple[_Share, Error]] = []
        for share in self._shares(data, columns, failed):
            try:
                self.write_arrow(*share, timeout=timeout)
            except Error as error:
                failed.append((share, error))

    def append_point(self, subpartition: int) -> AppendPoint | None:
        """Where this writer began in a stored subpartition, which tells one that appends where to go on."""
        point = self._append_point(subpartition)
        return None if point is None else AppendPoint(*point)

    def read_task_event(self, timeout: float | None = None) -> tuple[int, bytes] | None:
        """The next subpartition and payload that a consumer has sent back.

        It needs `task_events=True`. Any thread may call it, also during a write. Up to 1,024 events wait to be
        read. Where more were dropped, one call raises LimitError. Once the node has shut down, it gives None
        in place of waiting.
        """
        return self._task_queue[0].read(timeout)

    async def read_task_event_async(self, timeout: float | None = None) -> tuple[int, bytes] | None:
        """`read_task_event` for a task."""
        events, waiters = self._task_queue
        return await waiters.run(events.poll, timeout)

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
        await self._complete(_native.PendingWrite.record(self, subpartition, [data], timestamp), timeout)

    async def write_keyed_async(
        self, key: _Key, data: _Buffer, *, timestamp: int | None = None, timeout: float | None = None
    ) -> None:
        """`write_keyed` for a task."""
        await self.write_async(self.subpartition_of(key), data, timestamp=timestamp, timeout=timeout)

    async def write_gather_async(
        self,
        subpartition: int | Destination,
        parts: Iterable[_Buffer],
        *,
        timestamp: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """`write_gather` for a task."""
        await self._complete(_native.PendingWrite.record(self, subpartition, parts, timestamp), timeout)

    async def write_array_async(
        self, subpartition: int | Destination, array: Any, *, timestamp: int | None = None, timeout: float | None = None
    ) -> None:
        """`write_array` for a task."""
        await self.write_gather_async(subpartition, _arrays.encode(array), timestamp=timestamp, timeout=timeout)

    async def write_object_async(
        self, subpartition: int | Destination, value: Any, *, timestamp: int | None = None, timeout: float | None = None
    ) -> None:
        """`write_object` for a task."""
        await self.write_gather_async(subpartition, _objects.encode(value), timestamp=timestamp, timeout=timeout)

    async def write_many_async(
        self, subpartition: int | Destination, records: Iterable[_Buffer], *, timeout: float | None = None
    ) -> None:
        """`write_many` for a task, with `timeout` for each record."""
        for written, record in enumerate(records):
            try:
                await self.write_async(subpartition, record, timeout=timeout)
            except Error as error:
                error.written = written
                raise

    async def write_with_async(
        self, subpartition: int, size: int, fill: Callable[[memoryview], object], *, timeout: float | None = None
    ) -> None:
        """`write_with` for a task."""
        copy = await self._waiters.run(partial(self._poll_with, subpartition, size, fill), timeout)
        if copy is not None:
            await self.write_async(subpartition, copy, timeout=timeout)

    async def wait_for_room_async(self, subpartition: int, timeout: float | None = None) -> None:
        """`wait_for_room` for a task."""
        await self._waiters.run(partial(self._poll_room, subpartition), timeout)

    async def write_arrow_keyed_async(
        self, data: _ArrowData, columns: str | Sequence[str], *, timeout: float | None = None
    ) -> None:
        """`write_arrow_keyed` for a task. If it is cancelled, some consumers may have their rows."""
        failed: list[tuple[_Share, Error]] = []
        for share in self._shares(data, columns, failed):
            try:
                await self.write_arrow_async(*share, timeout=timeout)
            except Error as error:
                failed.append((share, error))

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
        """Ends the partition, unless the block or a stage has. Returns what to wait for."""
        if self._finish is None and self._belongs_to_stage():
            return None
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
