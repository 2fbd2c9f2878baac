"""The node, and the keywords of all that is opened on it. One that is None keeps the library's default."""

import atexit
import weakref
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from . import _errors, _metrics, _native
from ._gate import Gate
from ._partition import Partition
from ._stored import Store, StoredPartition

_Pem = bytes | str | PathLike[str]


def _read_pem(*sources: _Pem) -> list[bytes]:
    return [source if isinstance(source, bytes) else Path(source).read_bytes() for source in sources]


class Certificates(_native.Certificates):
    """What a node needs for mutual TLS. Each argument is PEM as bytes, or the path of a PEM file.

    chain: This node's certificate, valid for servers and for clients, and any intermediate ones.
    key: Its private key, unencrypted.
    authorities: The authorities that sign the peers' certificates.
    """

    def __new__(cls, chain: _Pem, key: _Pem, authorities: _Pem) -> Self:
        return super().__new__(cls, *_read_pem(chain, key, authorities))

    def rotate(self, chain: _Pem, key: _Pem, authorities: _Pem) -> None:
        """Replaces all three, for the connections that open from now on."""
        self._rotate(*_read_pem(chain, key, authorities))


class Node(_native.Node):
    """One process's endpoint: its memory budget, its partitions and its connections. Any thread may use it.

    It runs until `shutdown`, the end of its `with` block or the interpreter's exit, or until nothing refers
    to it or to anything that was opened on it. After a `fork` it stays with the parent.

    listen: Where to serve partitions: "HOST:PORT", "tcp://HOST:PORT", "shm://NAME" or "shm:///PATH".
    name: Its name in the metrics, and so in `tidegate top`.
    secret: What every peer must prove it knows. It also turns on TLS on TCP.
    encrypt: With False, a secret only authenticates, and records cross TCP in the clear.
    certificates: Mutual TLS on TCP.
    insecure: With neither a secret nor certificates, admits other hosts, and other users on loopback.
    allow_users: The ids of other users whose processes may use its shared memory and its loopback ports.
    memory_budget_bytes: The ceiling on the node's buffers, 256 MiB by default.

    The other keywords tune it, as the methods of the same names on the Rust `NodeBuilder` do.
    """

    def __new__(
        cls,
        *,
        listen: str | Sequence[str] = (),
        name: str | None = None,
        secret: str | bytes | None = None,
        encrypt: bool | None = None,
        certificates: Certificates | None = None,
        insecure: bool = False,
        serve_dialed_peers: bool = False,
        allow_users: Sequence[int] = (),
        memory_budget_bytes: int | None = None,
        max_window_bytes: int | None = None,
        max_record_bytes: int | None = None,
        spill_threshold_bytes: int | None = None,
        spill_dir: str | PathLike[str] | None = None,
        huge_pages: bool = False,
        observable: bool = True,
        driver: Literal["auto", "uring", "poll"] = "auto",
        caller_driven: bool = False,
        io_threads: int | None = None,
        pin_io_threads: Sequence[int] | None = None,
        connections: int | None = None,
        zero_copy_send: bool = False,
        congestion_control: str | None = None,
        liveness_timeout: float | None = None,
        handshake_timeout: float | None = None,
    ) -> Self:
        listen = [listen] if isinstance(listen, str) else listen
        secret = secret.encode() if isinstance(secret, str) else secret
        node = super().__new__(cls, dict(locals()))
        _running.add(node)
        return node

    def partition(
        self,
        name: str,
        subpartitions: int = 1,
        *,
        flush: float | Literal["every_record", "manual"] = 0.001,
        alignment: int = 16,
        compression: Literal["lz4"] | None = None,
        store: Store | str | PathLike[str] | None = None,
        pool_bytes: int | None = None,
        max_reserve_bytes: int | None = None,
        overdraft_bytes: int | None = None,
        key_groups: int | None = None,
        random_first_turn: bool = False,
    ) -> Partition:
        """Opens a partition that consumers find under `name`. It does not wait for any.

        flush: The time within which a record becomes visible, or "every_record", or "manual".
        alignment: Every record starts at a multiple of it: a power of two up to 64.
        compression: Compresses on TCP, where it pays.
        store: Keeps it on disk, in this folder or as a `Store` says. Writes then wait for no consumer.
        pool_bytes: The memory that records may queue in.
        max_reserve_bytes: The largest record that `write_with` fills in place, 64 KiB by default.
        overdraft_bytes: What can be written without waiting once `has_room` has said yes.
        key_groups: The number of key groups, in place of Flink's default.
        random_first_turn: Starts round-robin writes at a random subpartition.
        """
        settings = dict(locals())
        if store is not None:
            settings["store"] = vars(store if isinstance(store, Store) else Store(store))
        return Partition(self, name, settings)

    def serve(self, folder: str | PathLike[str]) -> list[StoredPartition]:
        """Serves the partitions that are stored in `folder`, and fails if none can be served.

        One that is still being written or has no header is left out, and its consumers are told why.
        """
        return [self.stored(name) for name in self._serve(folder)]

    def stored(self, name: str) -> StoredPartition:
        """The stored partition that this node writes or serves under `name`. KeyError if there is none."""
        return StoredPartition(self, name)

    def gate(
        self,
        channels: Iterable[tuple[str | None, str, int] | tuple[str | None, str, int, str | None]],
        *,
        name: str | None = None,
        wait: Literal["default", "spin"] = "default",
        request_timeout: float | None = None,
        backoff: tuple[float, float] | None = None,
        reconnect: bool = False,
    ) -> Gate:
        """Opens a gate. It does not wait: a read reports a channel that cannot be opened.

        channels: Each one's address, partition and subpartition. The address None is this node.
            A stored partition's channel may add where to start: "start", "oldest", "record:N", "barrier:ID",
            or what `Gate.position` gave.
        name: Its name in the metrics.
        wait: With "spin" a blocking read never sleeps.
        request_timeout: How long a channel waits for its node and partition, 60 s by default.
        backoff: The first and the longest pause between attempts to reach a node.
        reconnect: Lets channels of stored partitions survive a lost connection, with no gap and no repeat.
        """
        settings = dict(locals())
        return Gate(self, [(*channel, None) if len(channel) == 3 else tuple(channel) for channel in channels], settings)

    def metrics(self) -> _metrics.Metrics:
        """A snapshot of the node, its partitions and its gates."""
        return _metrics.parse(self._metrics())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()


_running: weakref.WeakSet[Node] = weakref.WeakSet()


@atexit.register
def _shut_down_all() -> None:
    """Sends the last acknowledgements, and ends the waits of threads that are still running."""
    _errors.exiting = True
    for node in list(_running):
        node.shutdown()
