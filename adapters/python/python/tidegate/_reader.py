"""What gates, inputs and stages share."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

from . import _arrays, _metrics, _native, _objects, _settings
from ._asyncio import Waiters
from ._errors import CodecError
from ._events import Event, Records

if TYPE_CHECKING:
    _Form = Literal["bytes", "view", "array", "object", "arrow"]
_Item = TypeVar("_Item")

_DECODERS: dict[str, Callable[[memoryview], Any]] = {"array": _arrays.decode, "object": _objects.decode}


def _native_form(form: _Form) -> str:
    return "view" if form in _DECODERS else form


def _decoded(item: _Item, form: _Form) -> _Item:
    if form in _DECODERS and isinstance(item, Records):
        try:
            item[:] = map(_DECODERS[form], item)
        except CodecError as error:
            error.channel = item.channel
            raise
    return item


class Reader(_native.Reader):
    @cached_property
    def _waiters(self) -> Waiters:
        return Waiters(self._wakeup_fd())

    def _next(self, form: _Form, max_records: int, events: bool, timeout: float | None) -> Any:
        return _decoded(self._read_item(_native_form(form), max_records, events, timeout), form)

    async def _next_async(self, form: _Form, max_records: int, events: bool, timeout: float | None) -> Any:
        poll = partial(self._poll_item, _native_form(form), max_records, events)
        return _decoded(await self._waiters.run(poll, timeout), form)

    def read_item(
        self, max_records: int = 1024, timeout: float | None = None, *, form: _Form = "bytes"
    ) -> Records | Event | None:
        """The next `Records` of one channel, or an event. None at the end.

        form: With "bytes" they are up to `max_records` copies. With "view", "array", "object" or "arrow" they are
            one record in place, as the gate's read of that name gives it. Only "object" unpickles.
        """
        item: Records | Event | None = self._next(form, max_records, True, timeout)
        return item

    async def read_item_async(
        self, max_records: int = 1024, timeout: float | None = None, *, form: _Form = "bytes"
    ) -> Records | Event | None:
        """`read_item` for a task. Like the other reads for tasks, it reads nothing if it is cancelled."""
        item: Records | Event | None = await self._next_async(form, max_records, True, timeout)
        return item

    def items(self, form: _Form = "bytes") -> Iterator[Records | Event]:
        """Iterates over what `read_item` gives. It can go on after an error."""
        return iter(partial(self.read_item, form=form), None)

    async def items_async(self, form: _Form = "bytes") -> AsyncIterator[Records | Event]:
        """`items` for `async for`."""
        while (item := await self.read_item_async(form=form)) is not None:
            yield item

    def add_channel(self, channel: _settings.Channel) -> int:
        """Adds a channel, as `Node.gate` takes it, and returns its number. Any thread may call it."""
        return self._add_channel(_settings.channel(channel))

    def replace_channel(self, number: int, channel: _settings.Channel, resume: int | Literal["accept_gap"]) -> None:
        """Gives channel `number` a new producer, once a read has come to its error. Any thread may call it.

        resume: After how many of the channel's records that goes on, which must be its `resume_position`.
            With "accept_gap" it may start anywhere, and `channel` may have a position.
        """
        self._replace_channel(number, _settings.channel(channel), None if resume == "accept_gap" else resume)

    def metrics(self) -> _metrics.Metrics:
        """A snapshot of the gate. Any thread may ask."""
        return _metrics.parse(self._metrics())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
