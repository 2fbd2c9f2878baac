"""The transports. Each is a function that connects, and calls `work(send, recv)`."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import tidegate
from payloads import Batch, Payload

Send = Callable[[Any], object]
Recv = Callable[[], Any]
Work = Callable[[Send, Recv], Any]


@dataclass
class End:
    """What one of the two processes knows of the other."""

    near: bool
    directory: str
    pipe: Connection

    def swap(self, value: object = None) -> Any:
        self.pipe.send(value)
        return self.pipe.recv()


def over_buffers(payload: Payload, work: Work, send: Send, recv: Recv) -> Any:
    """Runs `work` over a transport that carries only buffers."""
    if payload.small:
        return work(send, recv)
    encode, decode = payload.encode, payload.decode
    return work(lambda message: send(encode(message)), lambda: decode(recv()))


def tidegate_peer(end: End, payload: Payload, work: Work, in_place: bool = False) -> Any:
    """Shared memory on the default wait, with a flush after each message. Large payloads are read in place.

    With `in_place`, a message is its number, and the array is made in the pool.
    """
    with tidegate.Node(listen="127.0.0.1:0") as node:
        out = node.partition("p", flush="every_record", max_reserve_bytes=payload.size if in_place else None)
        gate = node.gate([(end.swap(node.addresses[0]), "p", 0)])

        def fill_in_place(number: int) -> None:
            out.write_with(0, payload.size, lambda view: np.frombuffer(view, np.int64).fill(number))

        if in_place:
            result = work(fill_in_place, lambda: payload.decode(gate.read_view()))
        elif isinstance(payload, Batch):
            result = work(functools.partial(out.write_arrow, 0), lambda: pa.record_batch(gate.read_arrow()))
        else:
            recv = gate.read if payload.small else gate.read_view
            result = over_buffers(payload, work, functools.partial(out.write, 0), recv)
        end.swap()  # neither leaves while the other still reads
        return result


def zmq_peer(end: End, payload: Payload, work: Work) -> Any:
    import zmq

    with zmq.Context() as context, context.socket(zmq.PAIR) as socket:
        socket.hwm = payload.depth
        if end.near:
            socket.bind(f"ipc://{end.directory}/socket")
            end.swap(socket.last_endpoint.decode())
        else:
            socket.connect(end.swap())
        if payload.small:
            return work(socket.send, socket.recv)
        send = functools.partial(socket.send, copy=False)
        return over_buffers(payload, work, send, lambda: socket.recv(copy=False).buffer)


def iceoryx2_peer(end: End, payload: Payload, work: Work, sleep: bool) -> Any:
    """Polls without pause, or sleeps on an event. Large payloads are read in place."""
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Error)
    config = iox.config.default()
    config.global_cfg.root_path = iox.Path.new(end.directory)
    config.global_cfg.prefix = iox.FileName.new(Path(end.directory).name)
    node = iox.NodeBuilder.new().config(config).create(iox.ServiceType.Ipc)

    def services(name: Any) -> tuple[Any, Any]:
        name = iox.ServiceName.new(name)
        data = (
            node.service_builder(name)
            .publish_subscribe(iox.Slice[ctypes.c_uint8])
            .payload_alignment(iox.Alignment.new(64))
            .max_subscribers(1)
            .subscriber_max_buffer_size(payload.depth)
            .enable_safe_overflow(False)
            .open_or_create()
        )
        return data, node.service_builder(name).event().open_or_create()

    if not end.near:
        end.swap()  # one end creates the services, and then the other opens them
    down, up = services("down"), services("up")
    if end.near:
        end.swap()
    (data_out, events_out), (data_in, events_in) = (down, up) if end.near else (up, down)
    publisher = (
        data_out.publisher_builder()
        .initial_max_slice_len(payload.size if payload.small else payload.size + 4096)
        .backpressure_strategy(iox.BackpressureStrategy.RetryUntilDelivered)
        .create()
    )
    subscriber = data_in.subscriber_builder().create()
    notifier = events_out.notifier_builder().create()
    listener = events_in.listener_builder().create()
    end.swap()
    small = payload.small
    patience = iox.Duration.from_millis(100)  # blocking_wait can miss a notification
    held: Any = None  # a view does not keep its sample alive

    def send(buffer: Any) -> None:
        size = len(buffer)
        sample = publisher.loan_slice_uninit(size)
        source = buffer if small else pa.py_buffer(buffer).address
        ctypes.memmove(sample.payload_ptr, source, size)
        sample.assume_init().send()
        if sleep:
            notifier.notify()

    def recv() -> Any:
        nonlocal held
        while (held := subscriber.receive()) is None:
            if sleep:
                listener.timed_wait(patience)
        if small:
            return ctypes.string_at(held.payload_ptr, payload.size)
        return held.payload().as_memory_view()

    result = over_buffers(payload, work, send, recv)
    end.swap()  # neither leaves while the other still reads its memory
    return result


def flight_peer(end: End, payload: Payload, work: Work) -> Any:
    """One DoExchange call over loopback TCP."""
    from pyarrow import flight

    def exchange(reader: Any, writer: Any) -> Any:
        writer.begin(Batch.schema)
        return work(writer.write_batch, lambda: reader.read_chunk().data)

    class Server(flight.FlightServerBase):  # type: ignore[misc]
        def do_exchange(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
            exchange(reader, writer)

    if not end.near:
        with Server("grpc://127.0.0.1:0") as server:
            end.swap(server.port)
            return end.swap()
    with flight.connect(f"grpc://127.0.0.1:{end.swap()}") as client:
        writer, reader = client.do_exchange(flight.FlightDescriptor.for_command(b""))
        with writer:
            result = exchange(reader, writer)
    end.swap()
    return result


Peer = Callable[[End, Payload, Work], Any]
PEERS: dict[str, Peer] = {
    "tidegate": tidegate_peer,
    "tidegate-in-place": functools.partial(tidegate_peer, in_place=True),
    "pyzmq": zmq_peer,
    "iceoryx2": functools.partial(iceoryx2_peer, sleep=False),
    "iceoryx2-wait": functools.partial(iceoryx2_peer, sleep=True),
    "flight": flight_peer,
}
