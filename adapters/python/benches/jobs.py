"""Makes one run of a job of several processes, and prints a JSON object. `benches/compare/run python` starts it.

`loader` sends dicts with a 19 MB array from a worker to a trainer, which reads all of each.
`shuffle` sends each row of an Arrow table to the one of 8 consumers that owns its key.
"""

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tidegate
from payloads import require

FORK = multiprocessing.get_context("fork")
Report = dict[str, float]

# As many bytes as 128 images of 3 x 224 x 224.
SHAPE = (128, 3, 224, 28)
ARRAY_BYTES = math.prod(SHAPE) * 8
QUEUED_BATCHES = 3

CONSUMERS, TABLE_ROWS, BATCH_ROWS = 8, 1 << 20, 1 << 16


@contextlib.contextmanager
def child(target: Callable[..., object], *arguments: object) -> Iterator[None]:
    process = FORK.Process(target=target, args=arguments)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def batches() -> Iterator[dict[str, Any]]:
    return ({"step": step, "images": np.full(SHAPE, step, np.int64)} for step in itertools.count())


def train(received: Iterator[dict[str, Any]], times: list[float]) -> Report:
    steps = itertools.count()
    for seconds in times:
        count, start = 0, time.perf_counter()
        while count <= QUEUED_BATCHES or time.perf_counter() - start < seconds:
            batch, step = next(received), next(steps)
            require((batch["step"], batch["images"].sum()) == (step, step * math.prod(SHAPE)), "damaged batch")
            count += 1
    rate = count / (time.perf_counter() - start)
    return {"records": count, "size": ARRAY_BYTES, "records_per_second": rate, "bytes_per_second": rate * ARRAY_BYTES}


def load_by_tidegate(times: list[float]) -> Report:
    def work() -> None:
        with tidegate.Node(listen="127.0.0.1:0") as node, node.partition("batches") as out:
            far.send(node.addresses[0])
            for batch in batches():
                out.write_object(0, batch)

    near, far = FORK.Pipe()
    with contextlib.ExitStack() as stack, child(work):
        node = stack.enter_context(tidegate.Node())
        gate = stack.enter_context(node.gate([(near.recv(), "batches")]))
        return train(iter(gate.read_object, None), times) | {"copied_bytes": node.metrics()["copied_bytes"]}


def load_by_queue(times: list[float]) -> Report:
    def work() -> None:
        for batch in batches():
            queue.put(batch)

    queue = FORK.Queue(QUEUED_BATCHES)
    with child(work):
        return train(iter(queue.get, None), times)


def load_by_ring(times: list[float]) -> Report:
    """Slots in shared memory. A pipe names the one that is full, and a semaphore counts the free ones."""

    def work() -> None:
        for batch in batches():
            free.acquire()
            slots[batch["step"] % QUEUED_BATCHES] = batch["images"]
            far.send(batch["step"])

    def receive() -> Iterator[dict[str, Any]]:
        for step in iter(near.recv, None):
            yield {"step": step, "images": slots[step % QUEUED_BATCHES]}
            free.release()

    memory = SharedMemory(create=True, size=QUEUED_BATCHES * ARRAY_BYTES)
    memory.unlink()
    slots: Any = np.ndarray((QUEUED_BATCHES, *SHAPE), np.int64, memory.buf)
    free, (near, far) = FORK.Semaphore(QUEUED_BATCHES), FORK.Pipe()
    with child(work):
        return train(receive(), times)


def sum_of_keys(received: Any) -> int:
    return sum(int(batch["key"].to_numpy().sum()) for batch in received)


def shuffle(consume: Callable[[int, Connection], None], connect: Callable[..., Any], times: list[float]) -> Report:
    """`connect` is a context that gives a function to send a table with. Each consumer then reports its keys' sum."""
    pipes = [FORK.Pipe() for _ in range(CONSUMERS)]
    with contextlib.ExitStack() as stack:
        for index, (_, far) in enumerate(pipes):
            stack.enter_context(child(consume, index, far))
        keys = np.random.default_rng(0).integers(1 << 20, size=TABLE_ROWS)
        names = pc.utf8_lpad(pa.array(keys).cast(pa.utf8()), 12)
        table = pa.table({"key": keys, "value": keys / 2, "name": names})
        table = pa.Table.from_batches(table.to_batches(BATCH_ROWS))
        for seconds in times:
            with connect([near for near, _ in pipes], table.schema) as send:
                count, start = 0, time.perf_counter()
                while time.perf_counter() - start < seconds:
                    send(table)
                    count += 1
            require(sum(near.recv() for near, _ in pipes) == count * int(keys.sum()), "the consumers got other rows")
            rate = count / (time.perf_counter() - start)
    rows = count * TABLE_ROWS
    return {"records": rows, "records_per_second": rate * TABLE_ROWS, "bytes_per_second": rate * table.nbytes}


def shuffle_by_tidegate(times: list[float]) -> Report:
    def consume(index: int, pipe: Connection) -> None:
        with tidegate.Node() as node:
            while True:
                pipe.send(None)
                gate = node.gate([(pipe.recv(), "rows", index)])
                pipe.send(sum_of_keys(map(pa.record_batch, iter(gate.read_arrow, None))))

    @contextlib.contextmanager
    def connect(pipes: list[Connection], _schema: Any) -> Iterator[Callable[[Any], None]]:
        with tidegate.Node(listen="127.0.0.1:0") as node, node.partition("rows", CONSUMERS) as out:
            for pipe in pipes:
                pipe.recv()
                pipe.send(node.addresses[0])
            yield lambda table: out.write_arrow_keyed(table, "key")

    return shuffle(consume, connect, times)


def shuffle_by_flight(times: list[float]) -> Report:
    """A multiplicative hash and a filter for each consumer in pyarrow, and a DoPut call to each over loopback."""
    from pyarrow import flight

    def consume(_index: int, pipe: Connection) -> None:
        class Server(flight.FlightServerBase):  # type: ignore[misc]
            def do_put(self, context: Any, descriptor: Any, reader: Any, writer: Any) -> None:
                pipe.send(sum_of_keys(chunk.data for chunk in reader))
                pipe.send(self.port)

        server = Server("grpc://127.0.0.1:0")
        pipe.send(server.port)
        server.wait()

    @contextlib.contextmanager
    def connect(pipes: list[Connection], schema: Any) -> Iterator[Callable[[Any], None]]:
        def send(table: Any) -> None:
            for batch in table.to_batches():
                hashes = pc.shift_right(pc.multiply(batch["key"], 0x5851F42D4C957F2D), 32)
                owners = pc.bit_wise_and(hashes, CONSUMERS - 1)
                for owner, writer in enumerate(writers):
                    writer.write_batch(batch.filter(pc.equal(owners, owner)))

        with contextlib.ExitStack() as stack:
            clients = [stack.enter_context(flight.connect(f"grpc://127.0.0.1:{pipe.recv()}")) for pipe in pipes]
            command = flight.FlightDescriptor.for_command(b"")
            writers = [stack.enter_context(client.do_put(command, schema)[0]) for client in clients]
            yield send

    return shuffle(consume, connect, times)


JOBS = {
    "loader": {"tidegate": load_by_tidegate, "queue": load_by_queue, "python-ring": load_by_ring},
    "shuffle": {"tidegate": shuffle_by_tidegate, "pyarrow-flight": shuffle_by_flight},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("side")
    parser.add_argument("--warmup", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=1.0)
    options = parser.parse_args()
    print(json.dumps(JOBS[options.job][options.side]([options.warmup, options.seconds])))


if __name__ == "__main__":
    main()
