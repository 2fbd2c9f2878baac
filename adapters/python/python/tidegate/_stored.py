"""Partitions on disk."""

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
    segment_bytes: int | None = None
    """About how large each file grows. Only whole files are freed."""
    replace: bool = False
    """Removes what the folder holds under the partition's name, which is otherwise an error."""


class StoredPartition(_native.StoredPartition):
    """A stored partition that a node serves, until it is closed or the node shuts down. Any thread may use it."""

    def metrics(self) -> _metrics.Metrics:
        """A snapshot."""
        return _metrics.parse(self._metrics())
