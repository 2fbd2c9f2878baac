"""The node, and the keywords of all that is opened on it. One that is None keeps the library's default."""

import asyncio
import atexit
import weakref
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from . import _errors, _metrics, _native, _settings
from ._gate import Gate
from ._partition import Partition
from ._stored import Store, StoredPartition

_Pem = bytes | str | PathLike[str]


def _read_pem(*sources: _Pem) -> tuple[bytes, ...]:
    return tuple(source if isinstance(source, bytes) else Path(source).read_bytes() for source in sources)


class Certificates(_native.Certificates):
    """What a node needs for mutual TLS. Each argument is PEM as bytes, or the path of a PEM file.

    chain: This node's certificate, valid for servers and for clients, and any intermediate ones.
    key: Its private key, unencrypted.
    authorities: The authorities that sign the peers' certificates.
    """

    def __new__(cls, chain: _Pem, key: _Pem, authorities: _Pem) -> Self:
        return super().__new__(cls, _read_pem(chain, key, authorities))

    @classmethod
    def from_files(cls, chain: str | PathLike[str], key: str | PathLike[str], authorities: str | PathLike[str]) -> Self:
        """Follows these files: when they are renewed, new connections use the new ones."""
        return super().__new__(cls, (Path(chain), Path(key), Path(authorities)))

    def rotate(self, chain: _Pem, key: _Pem, authorities: _Pem) -> None:
        """Replaces all three, for the connections that open from now on."""
        self._rotate(*_read_pem(chain, key, authorities))


class Node(_native.Node):
    """One process's endpoint: its memory budget, its partitions and its connections. Any thread may use it.

    It runs until `shutdown`, the end of its `with` block or the interpreter's exit, or until nothing refers
    to it or to anything that was opened on it. After a `fork` it stays with the parent.

    listen: Where to serve partitions: "HOST:PORT", "tcp://HOST:PORT", "shm://NAME" or "shm:///PATH".
    name: Its name in the metrics, and so in `tidegate top`.
    secret: What every peer must prove it knows. It also turns on TLS on TCP. White space at either end does not
        count, so it can be the content of a key file.
    encrypt: With False, a secret only authenticates, and records cross TCP in the clear.
    certificates: Mutual TLS on TCP.
    tls_name: The name to check in a listener's certificate, in place of the host that was dialed.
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
        tls_name: str | None = None,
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
        settings = _settings.of(locals(), "listen", "allow_users", "certificates")
        for address in [listen] if isinstance(listen, str) else listen or ():
            settings += _settings.of({"listen": address})
        for user in allow_users or ():
            settings += _settings.of({"allow_user": user})
        node = super().__new__(cls, settings, certificates)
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
        shared: bool = False,
        store: Store | str | PathLike[str] | None = None,
        pool_bytes: int | None = None,
        max_reserve_bytes: int | None = None,
        overdraft_bytes: int | None = None,
        key_groups: int | None = None,
        random_first_turn: bool = False,
        consumer_timeout: float | None = None,
        task_events: bool = False,
        open: bool = True,
    ) -> Partition:
        """Opens a partition that consumers find under `name`. It does not wait for any.

        flush: The time within which a record becomes visible, or "every_record", or "manual".
        alignment: Every record starts at a multiple of it: a power of two up to 64.
        compression: Compresses on TCP, where it pays.
        shared: Lets any number of subscribers join and leave each subpartition. With none, the writer runs on.
        store: Keeps it on disk, in this folder or as a `Store` says. Writes then wait for no consumer.
        pool_bytes: The memory that records may queue in.
        max_reserve_bytes: The largest record that `write_with` fills in place, 64 KiB by default.
        overdraft_bytes: What can be written without waiting once `has_room` has said yes.
        key_groups: The number of key groups, in place of Flink's default.
        random_first_turn: Starts round-robin writes at a random subpartition.
        consumer_timeout: How long from now a consumer may still come. Past that, a write or a finish that would
            wait for a subpartition without one raises UnreachableError. By default they wait for ever.
        task_events: Keeps what consumers send back, for `read_task_event`.
        open: With False, the `Stage` that gets it opens it.
        """
        settings = _settings.of(locals(), "name", "store", "open")
        if store is not None:
            fields = dict(vars(store if isinstance(store, Store) else Store(store)))
            folder = fields.pop("folder")
            settings += _settings.of({"store": folder} | {f"store_{field}": value for field, value in fields.items()})
        return Partition(self, name, settings, open)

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
        channels: Iterable[_settings.Channel],
        *,
        name: str | None = None,
        wait: Literal["default", "spin"] = "default",
        request_timeout: float | None = None,
        backoff: tuple[float, float] | None = None,
        reconnect: bool = False,
        when_behind: Literal["wait", "fail", "skip"] = "wait",
        defer_acknowledgements: bool = False,
    ) -> Gate:
        """Opens a gate. It does not wait: a read reports a channel that cannot be opened.

        channels: Each one's address, partition and subpartition, which is 0 if it is left out. The address None is
            this node, and "unknown" leaves it to `locate`. A stored or shared partition's channel may add where to
            start: "start", "oldest", "latest", "record:N", "barrier:ID", "time:2026-12-31T09:00:00Z", or what
            `Gate.position` gave.
        name: Its name in the metrics.
        wait: With "spin" a blocking read never sleeps.
        request_timeout: How long a channel waits for its node and partition, 60 s by default.
        backoff: The first and the longest pause between attempts to reach a node.
        reconnect: Lets channels of stored or shared partitions survive a lost connection, with no gap and no repeat.
        when_behind: What a subscriber does when the writer needs its room: holds it back, fails, or skips and
            reports a `Gap`.
        defer_acknowledgements: Tells a producer that its channel was read to the end only at `acknowledge`.
        """
        settings = _settings.of(locals(), "channels")
        return Gate(self, list(map(_settings.channel, channels)), settings)

    async def connect_async(self, address: str, timeout: float | None = None) -> str:
        """`connect` for a task, on the loop's executor."""
        return await asyncio.to_thread(self.connect, address, timeout)

    async def shutdown_async(self, timeout: float | None = None) -> None:
        """`shutdown` for a task, on the loop's executor."""
        await asyncio.to_thread(self.shutdown, timeout)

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
