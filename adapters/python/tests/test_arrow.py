import decimal
import gc

import duckdb
import polars as pl
import pyarrow as pa
import pytest
import tidegate

TABLE = pa.table(
    {
        "id": [1, None, 3],
        "name": ["tide", "", None],
        "tag": pa.array(["a", "b", "a"]).dictionary_encode(),
        "path": [[1.5], None, []],
        "point": [{"x": 1}, {"x": None}, None],
        "price": [decimal.Decimal("1.10"), None, decimal.Decimal("3.00")],
        "view": pa.array(["a string that is not inlined", None, "x"], pa.string_view()),
    },
    metadata={"origin": "test"},
)


def sent(link, *sources):
    out, gate = link.open()
    for source in sources:
        out.write_arrow(0, source)
    out.finish()
    return gate


@pytest.mark.parametrize("table", [TABLE, TABLE.slice(1), TABLE.slice(0, 0)], ids=["whole", "slice", "empty"])
def test_pyarrow_gets_what_it_sent(link, table):
    received = pa.table(sent(link, table, table).arrow())
    received.validate(full=True)
    assert received.schema.equals(table.schema, check_metadata=True)
    assert received.to_pylist() == table.to_pylist() * 2


def test_polars_gets_what_it_sent(link):
    frame = pl.DataFrame({"id": [1, None], "name": ["tide", "a string that is not inlined"], "path": [[1], []]})
    assert pl.DataFrame(sent(link, frame).arrow()).equals(frame)


def test_duckdb_writes_and_queries(link):
    with duckdb.connect() as database:
        batches = sent(link, database.sql("select range as n from range(1000)")).arrow()
        assert database.from_arrow(batches).aggregate("count(*), sum(n)").fetchall() == [(1000, 499500)]


def test_an_array_outlives_its_gate_and_its_node(link):
    gate = sent(link, TABLE)
    column = pa.record_batch(gate.read_arrow())["name"]
    gate.close()
    link.consumer.shutdown()
    link.producer.shutdown()
    del gate
    gc.collect()
    assert column.to_pylist() == ["tide", "", None]


def test_each_consumer_can_decode_a_mix_of_single_and_broadcast_batches(node):
    out = node.partition("p", 2)
    for to in (0, tidegate.ALL, 1, tidegate.ROUND_ROBIN, tidegate.ROUND_ROBIN, 0):
        out.write_arrow(to, TABLE)
    out.finish()
    rows = [pa.table(node.gate([(None, "p", sub)]).arrow()).to_pylist() for sub in range(2)]
    assert rows == [TABLE.to_pylist() * 4, TABLE.to_pylist() * 3]


def test_a_failed_producer_never_looks_like_a_complete_table(link):
    out, gate = link.open()
    out.write_arrow(0, TABLE)
    out.fail("disk on fire")
    with pytest.raises(Exception, match="disk on fire"):
        pa.table(gate.arrow())


def test_a_record_that_is_no_batch_is_an_error(node):
    out = node.partition("p")
    out.write(0, b"plain bytes")
    out.finish()
    with pytest.raises(tidegate.CodecError):
        node.gate([(None, "p", 0)]).read_arrow()


def test_a_stream_refuses_a_change_of_columns(link):
    with pytest.raises(Exception, match="columns changed"):
        pa.table(sent(link, TABLE, pa.table({"other": [1]})).arrow())
