"""A view never changes or dangles, whatever is dropped first."""

import gc

import numpy as np
import pytest
import tidegate


def churn(out, gate, background):
    """Sends many times the pool through the channel, so that any free buffer is overwritten."""
    writing = background(out.write_many, 0, [b"\xee" * 4096] * 4096)
    assert all(gate.read() == b"\xee" * 4096 for _ in range(4096))
    writing.result()


def test_a_view_outlives_later_records_its_gate_and_its_node(link, background):
    out, gate = link.open(pool_bytes=1 << 20)
    out.write(0, np.arange(100))
    view = gate.read_view()
    assert view.readonly
    # This constructor releases its export at once, and keeps only a reference.
    kept = np.ndarray(100, np.int64, buffer=view)
    del view
    churn(out, gate, background)
    gate.close()
    link.consumer.shutdown()
    link.producer.shutdown()
    del out, gate
    gc.collect()
    assert kept.tolist() == list(range(100))


@pytest.mark.parametrize("size", [0, 800, 1 << 20])
def test_an_array_is_filled_in_place(link, background, size):
    out, gate = link.open()
    reading = background(gate.read)
    out.write_with(0, size, lambda view: np.frombuffer(view, np.int64).fill(7))
    assert reading.result() == np.full(size // 8, 7).tobytes()


@pytest.mark.parametrize("wrap", [memoryview, lambda view: np.ndarray(64, np.uint8, buffer=view)])
def test_a_buffer_that_escapes_its_fill_touches_no_record(link, background, wrap):
    out, gate = link.open(pool_bytes=1 << 20)
    escaped = []

    def fill(view):
        view[:] = b"a" * 64
        escaped.append(wrap(view))

    out.write_with(0, 64, fill)
    escaped[0][0] = ord("z")
    assert gate.read() == b"a" * 64
    churn(out, gate, background)
    del out
    link.producer.shutdown()
    assert bytes(escaped[0]) == b"z" + b"a" * 63


def test_a_fill_that_raises_writes_nothing(link):
    out, gate = link.open()
    with pytest.raises(ZeroDivisionError):
        out.write_with(0, 64, lambda view: 1 / 0)
    out.write(0, b"next")
    out.finish()
    assert list(gate) == [b"next"]


def test_a_fill_cannot_use_its_own_partition(node):
    out = node.partition("p")
    with pytest.raises(tidegate.ConcurrentUseError):
        out.write_with(0, 8, lambda view: out.finish())


def test_any_number_of_escaped_buffers_never_stops_the_writer(node):
    out, gate = node.partition("p", pool_bytes=1 << 20, flush="every_record"), node.gate([(None, "p", 0)])
    escaped = []
    for number in range(500):
        out.write_with(0, 8000, lambda view, n=number: (np.frombuffer(view, np.int64).fill(n), escaped.append(view)))
        assert gate.read() == np.full(1000, number).tobytes()
    assert [np.frombuffer(view, np.int64)[-1] for view in escaped] == list(range(500))
