"""Lets tasks wait for a partition or a gate, on the event loop's own thread.

A poll either does its whole work or none of it, and a task is suspended only between polls. So cancelling
it loses nothing.
"""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Literal, TypeVar

from ._errors import ConcurrentUseError, InvalidArgumentError, TimedOutError

T = TypeVar("T")

# A task that never has to wait lets the others run once in this many calls.
_CALLS_PER_YIELD = 128


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Waiters:
    """The tasks that wait for one object, whose eventfd becomes readable when they should poll again."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._futures: dict[asyncio.Future[None], None] = {}
        self._calls = 0

    async def run(self, poll: Callable[[], T | Literal[False]], timeout: float | None) -> T:
        """Calls `poll` until it gives anything but False."""
        if timeout is not None and not timeout >= 0:
            raise InvalidArgumentError(f"a time must be 0 or more seconds, not {timeout}")
        self._calls += 1
        if self._calls % _CALLS_PER_YIELD == 0:
            await asyncio.sleep(0)
        deadline = None
        while (outcome := poll()) is False:
            loop = asyncio.get_running_loop()
            if timeout is not None:
                deadline = loop.time() + timeout if deadline is None else deadline
                if loop.time() >= deadline:
                    raise TimedOutError(f"the call did not complete within {timeout} s")
            await self._wait(loop, deadline)
        return outcome

    async def _wait(self, loop: asyncio.AbstractEventLoop, deadline: float | None) -> None:
        if not self._futures:
            loop.add_reader(self._fd, self._wake_all)
        elif next(iter(self._futures)).get_loop() is not loop:
            raise ConcurrentUseError("a task of another event loop waits for this object")
        future = loop.create_future()
        self._futures[future] = None
        timer = None if deadline is None else loop.call_at(deadline, _resolve, future)
        try:
            await future
        finally:
            del self._futures[future]
            if timer is not None:
                timer.cancel()
            if not self._futures:
                loop.remove_reader(self._fd)

    def _wake_all(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._fd)
        for future in self._futures:
            _resolve(future)
