import array
import itertools

import numpy as np
import pytest
import tidegate


def test_records_of_every_size_arrive_whole_and_in_order(link, background):
    records = [bytes([size % 251]) * size for size in (0, 1, 64, 4096, 70_000, 3 << 20, 5)]
    out, gate = link.open()
    received = background(list, gate)
    with out:
        for record in records:
            out.write(0, record)
    assert received.result() == records


def test_any_buffer_is_written_in_c_order(node):
    matrix = np.arange(12, dtype=np.int32).reshape(3, 4)
    dates = np.array(["2020-01-01"], dtype="datetime64[D]")
    buffers = [bytearray(b"ab"), memoryview(b"abcd")[::2], array.array("h", [1, 2]), matrix, matrix.T, dates]
    out = node.partition("p")
    out.write_many(0, buffers)
    out.finish()
    expected = [b"ab", b"ac", buffers[2].tobytes(), matrix.tobytes(), matrix.T.tobytes(), dates.tobytes()]
    assert list(node.gate([(None, "p", 0)])) == expected


def test_text_is_refused_and_the_count_of_written_records_is_kept(node):
    out = node.partition("p")
    with pytest.raises(TypeError) as raised:
        out.write_many(0, [b"a", b"b", "text", b"c"])
    assert raised.value.written == 2
    out.finish()
    assert list(node.gate([(None, "p", 0)])) == [b"a", b"b"]


def test_a_batch_read_keeps_its_limit_and_the_timestamps(link):
    out, gate = link.open(flush="manual")
    for number in range(10):
        out.write(0, bytes([number]), timestamp=number if number % 2 else None)
    out.finish()
    runs = list(iter(lambda: gate.read_many(4), None))
    assert all(1 <= len(run) <= 4 and run.channel == 0 for run in runs)
    assert sum(runs, []) == [bytes([number]) for number in range(10)]
    assert sum((run.timestamps for run in runs), []) == [n if n % 2 else None for n in range(10)]


def test_keyed_round_robin_and_broadcast_writes_reach_their_subpartitions(node):
    out = node.partition("p", 3)
    expected = [[], [], []]
    for key in (7, -1, "tide", b"gate"):
        out.write_keyed(key, repr(key).encode())
        expected[out.subpartition_of(key)].append(repr(key).encode())
    for turn in range(3):
        out.write_round_robin(bytes([turn]))
        expected[turn] += [bytes([turn]), b"all"]
    out.broadcast(b"all")
    out.finish()
    assert [list(node.gate([(None, "p", sub)])) for sub in range(3)] == expected


@pytest.mark.parametrize(("key", "error"), [(1 << 63, ValueError), (1.5, TypeError), (((1,), 2), TypeError)])
def test_a_key_that_rust_cannot_hash_is_refused(node, key, error):
    with pytest.raises(error):
        node.partition("p", 3).write_keyed(key, b"")


def test_events_keep_their_place_among_the_records(link):
    events = [
        tidegate.Watermark(-5),
        tidegate.Barrier(1, 2, b"where", aligned=True),
        tidegate.CancelCheckpoint(2),
        tidegate.Idle(),
        tidegate.Active(),
        tidegate.UserEvent(b"mine"),
        tidegate.EndOfData(),
    ]
    out, gate = link.open()
    for event in events:
        out.write(0, b"r")
        out.emit(event)
    out.finish()
    assert list(gate.items()) == [item for event in events for item in ([b"r"], event)] + [tidegate.End()]


def test_a_timeout_loses_nothing(link):
    out, gate = link.open(pool_bytes=1 << 20)
    with pytest.raises(TimeoutError):
        gate.read(timeout=0.01)
    with pytest.raises(tidegate.TimedOutError):
        for written in itertools.count():
            out.write(0, written.to_bytes(1000), timeout=0.01)
    finish = out.finish()
    with pytest.raises(tidegate.TimedOutError):
        finish.wait(timeout=0)
    assert [int.from_bytes(record) for record in gate] == list(range(written))
    finish.wait()


def test_an_exception_in_the_block_fails_the_channel_after_its_records(link):
    out, gate = link.open()
    with pytest.raises(KeyError), out:
        out.write(0, b"opens the channel")
        gate.read()
        out.write(0, b"last")
        raise KeyError("no such user")
    assert gate.read() == b"last"
    with pytest.raises(tidegate.ProducerFailedError) as raised:
        gate.read()
    assert (raised.value.channel, raised.value.reason) == (0, "KeyError: 'no such user'")


def test_a_consumer_that_leaves_is_reported(link):
    out, gate = link.open()
    out.write(0, b"a")
    assert gate.read() == b"a"
    gate.close()
    with pytest.raises(tidegate.CancelledError):
        out.finish().wait()
    with pytest.raises(ValueError, match="closed"):
        gate.read()


def test_metrics_count_the_records(node):
    out, gate = node.partition("p"), node.gate([(None, "p", 0)], name="reader")
    out.write_many(0, [b"abc"] * 5)
    out.flush()
    assert len(gate.read_many()) == 5
    assert out.metrics()["name"] == node.metrics()["partitions"][0]["name"] == "p"
    assert out.metrics()["subpartitions"][0]["records"] == 5
    assert gate.metrics()["name"] == "reader"
