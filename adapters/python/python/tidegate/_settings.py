"""Turns keywords and channels into what the native module takes."""

import os
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

Settings = list[tuple[str, bytes]]
Channel = tuple[str | None, str] | tuple[str | None, str, int] | tuple[str | None, str, int, str | None]
"""An address, a partition, a subpartition and a position. The last two are optional."""

_TEXT = frozenset(
    "compression congestion_control driver listen mode name secret spill_dir store tls_name wait when_behind".split()
)
_LISTS = frozenset(("backoff", "pin_io_threads"))


def _value(name: str, value: Any) -> bytes:
    if name in _TEXT or (name == "flush" and isinstance(value, str)):
        if name in ("spill_dir", "store") and isinstance(value, str | os.PathLike):
            return os.fsencode(value)
        if isinstance(value, str | bytes | bytearray):
            return value.encode() if isinstance(value, str) else bytes(value)
    elif type(value).__name__ in ("bool", "bool_"):  # also NumPy's
        return b"true" if value else b"false"
    elif isinstance(value, Integral):
        return b"%d" % int(value)
    elif isinstance(value, Real):
        return repr(float(value)).encode()
    elif name in _LISTS and isinstance(value, Iterable):
        return b",".join(_value(f"an item of {name}", item) for item in value)
    raise TypeError(f"{name} cannot be {type(value).__name__}")


def of(keywords: Mapping[str, Any], *others: str) -> Settings:
    """The `keywords` of a call, except `others`. One that is None keeps the library's default."""
    skipped = {"self", "cls", "__class__", *others}
    return [
        (name, _value(name, value)) for name, value in keywords.items() if name not in skipped and value is not None
    ]


def channel(given: Channel) -> tuple[Any, ...]:
    if not isinstance(given, tuple | list) or not 2 <= len(given) <= 4:
        raise TypeError(f"a channel is (address, partition, subpartition) and perhaps a position, not {given!r}")
    return (*given, *(0, None)[len(given) - 2 :])
