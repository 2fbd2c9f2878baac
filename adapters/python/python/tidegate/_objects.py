"""A Python object as a record: a pickle of protocol 5, and its buffers out of band.

    record = magic, count, a size for each part, the pickle, its buffers

The numbers have 8 bytes and are little-endian. Each part starts at a multiple of 64.
"""

import pickle
import struct
from typing import Any

from ._errors import CodecError

_MAGIC = b"\x93PICKLE5"
_ALIGNMENT = 64
_PADDING = bytes(_ALIGNMENT)


def encode(value: object) -> list[Any]:
    """The record's parts. They share the memory of the value's contiguous arrays."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    contents = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    parts: list[Any] = [struct.pack(f"<8s{1 + len(contents)}Q", _MAGIC, len(contents), *map(len, contents))]
    for content in contents:
        parts += _PADDING[: -len(parts[-1]) % _ALIGNMENT], content
    return parts


def decode(record: memoryview) -> Any:
    """Unpickles `record`. The value's arrays point into it, and are read-only."""
    if record[: len(_MAGIC)] != _MAGIC:
        raise CodecError("the record is not an object; read_object reads what write_object wrote")
    count = int.from_bytes(record[8:16], "little")
    end = 16 + 8 * count
    contents = []
    for size in struct.unpack_from(f"<{count}Q", record, 16) if end <= len(record) else ():
        start = end + -end % _ALIGNMENT
        end = start + size
        contents.append(record[start:end])
    if not contents or end != len(record):
        raise CodecError("the sizes in the object's header do not add up to its record")
    try:
        return pickle.loads(contents[0], buffers=contents[1:])
    except Exception as error:
        # Among others it may be an EOFError, which must not look like the end of the channels.
        raise CodecError(f"the object cannot be unpickled: {error!r}") from error
