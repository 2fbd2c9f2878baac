"""What is sent. Every message is made anew, and its receiver checks its number and reads all of its data."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa

QUEUED_BYTES = 4 << 20  # the bound on a queue, where a peer has one to set
MARK = 0  # ends a phase; messages count from 1


def require(condition: object, what: str) -> None:
    if not condition:
        raise RuntimeError(what)


class Payload(ABC):
    """`make` builds message N, and `check` reads a message and returns its N."""

    size: int

    @abstractmethod
    def make(self, number: int) -> Any: ...

    @abstractmethod
    def check(self, message: Any, /) -> int: ...

    def encode(self, message: Any, /) -> Any:
        """For a transport that carries only buffers."""
        return message

    def decode(self, buffer: Any) -> Any:
        return buffer

    @property
    def small(self) -> bool:
        return self.size <= 1024

    @property
    def depth(self) -> int:
        return min(1000, QUEUED_BYTES // self.size)


class Bytes(Payload):
    def __init__(self, size: int) -> None:
        self.size = size
        self.body = bytes(i % 251 for i in range(size - 8))

    def make(self, number: int) -> Any:
        return number.to_bytes(8, "little") + self.body

    def check(self, message: bytes) -> int:
        if message[8:] != self.body:
            raise RuntimeError("damaged bytes")
        return int.from_bytes(message[:8], "little")


class Array(Payload):
    size = 1 << 20
    length = size // 8

    def make(self, number: int) -> Any:
        return np.full(self.length, number, np.int64)

    def check(self, array: Any) -> int:
        number = int(array[0])
        require(array.sum() == number * self.length, "damaged array")
        return number

    def encode(self, array: Any) -> Any:
        return array.view(np.uint8)

    def decode(self, buffer: Any) -> Any:
        return np.frombuffer(buffer, np.int64)


class Batch(Payload):
    """Rows of an int64, a float64 and a string of 12 bytes: 256 KiB in all."""

    rows = 8192
    schema = pa.schema({"number": pa.int64(), "value": pa.float64(), "name": pa.utf8()})

    def __init__(self) -> None:
        self.values = pa.array(np.arange(self.rows, dtype=np.float64))
        self.names = pa.array(f"user-{i:07}" for i in range(self.rows))
        self.size = self.make(MARK).nbytes
        self.constant_sums = self.sums(self.make(MARK))[1:]

    def make(self, number: int) -> Any:
        numbers = pa.array(np.full(self.rows, number, np.int64))
        return pa.record_batch([numbers, self.values, self.names], schema=self.schema)

    def sums(self, batch: Any) -> list[int]:
        buffers = (column.buffers()[-1] for column in batch.columns)
        return [int(np.frombuffer(buffer, np.uint64).sum()) for buffer in buffers]

    def check(self, batch: Any) -> int:
        total, *others = self.sums(batch)
        number, rest = divmod(total, self.rows)
        require(rest == 0 and others == self.constant_sums, "damaged batch")
        return number

    def encode(self, batch: Any) -> Any:
        return batch.serialize()

    def decode(self, buffer: Any) -> Any:
        return pa.ipc.read_record_batch(pa.py_buffer(buffer), self.schema)
