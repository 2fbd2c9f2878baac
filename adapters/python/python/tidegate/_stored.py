"""Partitions on disk."""

import asyncio
from dataclasses import KW_ONLY, dataclass
from os import PathLike

from . import _metrics, _native


@dataclass(frozen=True)
class Store:
    """Where a partition is stored, and how much of it is kept."""

    folder: str | PathLike[str]
    """It is created if it is missing. Partitions of different names may share one."""
    _: KW_ONLY
    max_bytes: int | None = None
    """The disk quota. Past it the writer gets LimitError."""
    keep_bytes: int | None = None
    """Frees the oldest files while this much would remain, whether or not they have been read."""
    keep_for: float | None = None
    """Frees the files whose last record is older than this, whether or not they have been read."""
    segment_bytes: int | None = None
    """About how large each file grows. Only whole files are freed."""
    replace: bool = False
    """Removes what the folder holds under the partition's name, which is otherwise an error."""
    append: bool = False
    """Goes on with what the folder holds under that name, or starts it. `Partition.append_point` says where."""
    append_after_barrier: int | None = None
    """Like `append`, but takes back all that follows the barrier of this checkpoint."""


@dataclass(frozen=True)
class AppendPoint:
    """Where a writer began in one stored subpartition."""

    position: str
    """A consumer that starts here gets exactly what this writer has written."""
    records: int
    """The records before it, freed ones included."""
    barrier: int | None
    """The id of the last barrier before it."""


class StoredPartition(_native.StoredPartition):
    """A stored partition that a node serves, until it is closed or the node shuts down. Any thread may use it."""

    async def sync_async(self) -> None:
        """`sync` for a task, on the loop's executor."""
        await asyncio.to_thread(self.sync)

    async def free_before_checkpoint_async(self, id: int) -> None:
        """`free_before_checkpoint` for a task, on the loop's executor."""
        await asyncio.to_thread(self.free_before_checkpoint, id)

    def metrics(self) -> _metrics.Metrics:
        """A snapshot."""
        return _metrics.parse(self._metrics())
