import pytest
import tidegate

RECORDS = [b"%d" % number for number in range(1000)]


@pytest.fixture
def folder(tmp_path):
    """Holds a partition whose writer has gone, with a barrier before its last record."""
    with tidegate.Node() as writer, writer.partition("log", store=tmp_path) as out:
        out.write_many(0, RECORDS[:-1])
        out.emit(tidegate.Barrier(7))
        out.write(0, RECORDS[-1])
    return tmp_path


def test_another_node_serves_it_from_any_position(link, folder):
    assert [stored.name for stored in link.producer.serve(folder)] == ["log"]
    gate = link.gate("log")
    assert [gate.read() for _ in range(10)] == RECORDS[:10]
    for position, first in [(gate.position(0), 10), ("start", 0), ("record:500", 500), ("barrier:7", 999)]:
        assert list(link.consumer.gate([(link.address, "log", 0, position)])) == RECORDS[first:]
    with pytest.raises(tidegate.NoSuchPositionError):
        link.consumer.gate([(link.address, "log", 0, "barrier:8")]).read()


def test_only_replace_writes_over_it(node, folder):
    with pytest.raises(tidegate.Error, match="log"):
        node.partition("log", store=folder)
    with node.partition("log", store=tidegate.Store(folder, replace=True)) as out:
        out.write(0, b"new")
    assert list(node.gate([(None, "log", 0)])) == [b"new"]
    node.stored("log").delete()
    assert not list(folder.glob("*.segment"))
    with pytest.raises(KeyError):
        node.stored("log")


def test_sync_puts_flushed_records_in_the_files_while_the_writer_stays_open(node, tmp_path):
    out = node.partition("log", store=tmp_path)
    out.write(0, b"on the disk")
    out.flush()
    node.stored("log").sync()
    assert any(b"on the disk" in file.read_bytes() for file in tmp_path.glob("*.segment"))


def test_the_quota_is_an_error(node, tmp_path):
    with (
        pytest.raises(tidegate.LimitError),
        node.partition("p", store=tidegate.Store(tmp_path, max_bytes=4 << 20)) as out,
    ):
        out.write_many(0, [bytes(1024)] * 20_000)
