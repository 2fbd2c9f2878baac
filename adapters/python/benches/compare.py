"""Makes one run between two processes, and prints a JSON object. `benches/compare/run python` starts it.

`throughput` sends one way, and stops the clock once the consumer has checked the last message.
`latency` has each message echoed whole.
"""

import argparse
import functools
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from payloads import MARK, Array, Batch, Bytes, Payload, require
from peers import PEERS, End, Recv, Send

Report = dict[str, float]
Make = Callable[[int], Any]
PAYLOADS: dict[str, Callable[[], Payload]] = {
    "64": functools.partial(Bytes, 64),
    "1024": functools.partial(Bytes, 1024),
    "array": Array,
    "arrow": Batch,
}


def throughput(payload: Payload, make: Make, seconds: float, send: Send, recv: Recv) -> Report:
    burst = 100 if payload.small else 1
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for number in range(count + 1, count + burst + 1):
            send(make(number))
        count += burst
    send(make(MARK))
    require(payload.check(recv()) == count, "the consumer counted otherwise")
    rate = count / (time.perf_counter() - start)
    return {"records": count, "records_per_second": rate, "bytes_per_second": rate * payload.size}


def latency(payload: Payload, make: Make, seconds: float, send: Send, recv: Recv) -> Report:
    check, clock = payload.check, time.perf_counter_ns
    times: list[int] = []
    deadline = clock() + seconds * 1e9
    while (start := clock()) < deadline:
        number = len(times) + 1
        send(make(number))
        echoed = check(recv())
        times.append(clock() - start)
        require(echoed == number, "the wrong echo")
    send(make(MARK))
    require(check(recv()) == len(times), "the consumer counted otherwise")
    p50, p99 = np.percentile(times, [50, 99])
    return {"records": len(times), "p50_ns": round(p50), "p99_ns": round(p99)}


def consume(payload: Payload, make: Make, echo: bool, send: Send, recv: Recv) -> None:
    check = payload.check
    for _phase in ("warm-up", "measured"):
        count = 0
        while (number := check(message := recv())) != MARK:
            count += 1
            if number != count:
                raise RuntimeError(f"expected message {count}, got {number}")
            if echo:
                send(message)
        send(make(count))


def main() -> None:
    tests = {"throughput": throughput, "latency": latency}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("test", choices=tests)
    parser.add_argument("payload", choices=PAYLOADS)
    parser.add_argument("--warmup", type=float, default=0.1)
    parser.add_argument("--seconds", type=float, default=1.0)
    options = parser.parse_args()
    peer, payload = PEERS[options.peer], PAYLOADS[options.payload]()
    make: Make = int if options.peer == "tidegate-in-place" else payload.make

    def produce(send: Send, recv: Recv) -> Report:
        tests[options.test](payload, make, options.warmup, send, recv)
        return tests[options.test](payload, make, options.seconds, send, recv)

    context = multiprocessing.get_context("fork")
    near_pipe, far_pipe = context.Pipe()
    with tempfile.TemporaryDirectory(prefix="compare_") as directory:
        work = functools.partial(consume, payload, make, options.test == "latency")
        consumer = context.Process(target=peer, args=(End(False, directory, far_pipe), payload, work), daemon=True)
        consumer.start()
        report = peer(End(True, directory, near_pipe), payload, produce)
        consumer.join()
    for leftover in Path("/dev/shm").glob(f"{Path(directory).name}*"):
        leftover.unlink()  # iceoryx2 keeps one file for each prefix
    require(consumer.exitcode == 0, "the consumer failed")
    print(json.dumps(report))


if __name__ == "__main__":
    main()
