"""Forked `multiprocessing` workers. Each test runs in a new interpreter, which has no threads of pytest's."""

import pytest

PRELUDE = """
import multiprocessing, sys, numpy as np, tidegate
fork = multiprocessing.get_context("fork")
"""

KEEPERS = {
    "view": "out.write(0, ones); kept = np.frombuffer(gate.read_view(), np.int64)",
    "batch": "import pyarrow as pa; out.write_arrow(0, pa.array(ones)); "
    "kept = pa.record_batch(gate.read_arrow())[0].to_numpy()",
    "spilled": "big = np.ones(1 << 19, np.int64); writing = pool.submit(out.write, 0, big); "
    "kept = np.frombuffer(gate.read_view(), np.int64); writing.result()",
    "escaped fill": "views = []; out.write_with(0, ones.nbytes, views.append); "
    "kept = np.frombuffer(views.pop(), np.int64); kept.fill(1); gate.read()",
}


@pytest.mark.parametrize("listen", ["127.0.0.1:0", "tcp://127.0.0.1:0"], ids=["shm", "tcp"])
@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_an_array_keeps_its_bytes_in_a_worker_while_the_parent_reads_on(spawn, keep, listen):
    child = spawn(f"""{PRELUDE}
from concurrent.futures import ThreadPoolExecutor
producer, consumer = tidegate.Node(listen="{listen}"), tidegate.Node(spill_threshold_bytes=1 << 20)
out = producer.partition("p", pool_bytes=1 << 20, flush="every_record")
gate, pool = consumer.gate([(producer.addresses[0], "p", 0)]), ThreadPoolExecutor()
ones, overwritten = np.ones(1000, np.int64), fork.Event()
{keep}

def check(array):
    overwritten.wait(60)
    print(np.unique(array))

worker = fork.Process(target=check, args=(kept,), daemon=True)
worker.start()
print(np.unique(kept))
del kept
writing = pool.submit(out.write_many, 0, [np.full(1000, 7)] * 1000)
for _ in range(1000):
    gate.read()
writing.result()
overwritten.set()
worker.join()""")
    assert child.communicate() == ("[1]\n[1]\n", "")


def test_a_worker_that_exits_after_the_end_without_closing_its_node_has_received_everything(spawn):
    child = spawn(f"""{PRELUDE}
def consume(address, name):
    global node, gate  # A worker leaves by `os._exit`, so these are never dropped.
    node = tidegate.Node()
    gate = node.gate([(address, name, 0)])
    assert len(list(gate)) == 100

with tidegate.Node(listen="tcp://127.0.0.1:0") as producer:
    for name in map(str, range(30)):
        worker = fork.Process(target=consume, args=(producer.addresses[0], name), daemon=True)
        worker.start()
        with producer.partition(name) as out:
            out.write_many(0, [bytes(100)] * 100)
        worker.join()
        assert worker.exitcode == 0""")
    assert (child.communicate()[1], child.returncode) == ("", 0)
