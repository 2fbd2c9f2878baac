import pytest
import tidegate
from tidegate import Barrier, Completed, Input, Records, Snapshot, Watermark


def two_producers(node, prefix):
    outs = [node.partition(f"{prefix}{index}") for index in range(2)]
    return outs, node.gate([(None, f"{prefix}{index}", 0) for index in range(2)])


def records(items):
    return [record for item in items if isinstance(item, Records) for record in item]


def test_an_aligned_snapshot_divides_both_channels_at_their_barriers(node):
    outs, gate = two_producers(node, "p")
    for index, out in enumerate(outs):
        out.write_many(0, [b"before"] * (1 + 50 * index))
        out.emit(Watermark(10 + index))
        out.emit(Barrier(1))
        out.write(0, b"after")
        out.finish()
    items = list(Input(gate))
    cut = items.index(Snapshot(Barrier(1)))
    assert (records(items[:cut]), records(items[cut:])) == ([b"before"] * 52, [b"after"] * 2)
    assert Watermark(10) in items[:cut] and Watermark(11) not in items[:cut]
    assert [item.id for item in items if isinstance(item, Completed)] == [1]


def test_overtaken_records_come_back_after_a_restore(node):
    outs, gate = two_producers(node, "first")
    first = Input(gate, mode="unaligned", consumers=1)
    first.hold_records(True)
    for index, out in enumerate(outs):
        out.write(0, b"queued %d" % index)
        out.emit(Barrier(1))
    assert first.read_item() == Snapshot(Barrier(1))
    completed = first.read_item()
    assert completed.unaligned

    outs, gate = two_producers(node, "second")
    for out in outs:
        out.finish()
    with pytest.raises(tidegate.InvalidStateError):
        Input(gate, restore=completed.state[:-1])
    restored = Input(gate, mode="unaligned", consumers=1, restore=completed.state)
    assert sorted(records(restored)) == [b"queued 0", b"queued 1"]


def test_refused_settings_leave_the_gate_usable(node):
    out, gate = node.partition("p"), node.gate([(None, "p", 0)])
    with pytest.raises(ValueError, match="consumers"):
        Input(gate, mode="unaligned")
    out.write(0, b"kept")
    assert gate.read() == b"kept"
