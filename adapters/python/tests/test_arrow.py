import decimal
import gc

import duckdb
import numpy as np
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
    out.write(0, b"opens the channel")
    gate.read()
    out.write_arrow(0, TABLE)
    out.fail("disk on fire")
    with pytest.raises(OSError, match="ProducerFailedError: channel 0.*disk on fire"):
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


CITIES = pa.array([f"city {number:04}" for number in range(1000)])


def coded(codes, values=CITIES, ordered=False):
    return pa.record_batch({"city": pa.DictionaryArray.from_arrays(codes, values, ordered=ordered)})


def test_an_ordered_dictionary_keeps_its_order_and_its_codes(link):
    batches = [coded([900, 950], ordered=True), coded([1, 2], ordered=True)]
    assert pa.table(sent(link, *batches).arrow()).to_batches() == batches


def test_a_polars_enum_keeps_its_order(link):
    frame = pl.DataFrame({"city": ["city 0900", "city 0002"]}, {"city": pl.Enum(CITIES.to_pylist()[::-1])})
    received = pl.DataFrame(sent(link, frame[:1], frame[1:]).arrow())
    assert received.schema == frame.schema and received["city"].max() == "city 0002"


def test_a_dictionary_may_become_ordered_but_not_within_a_stream(link):
    gate = sent(link, *[coded([900], ordered=ordered) for ordered in (False, True, True, False)])
    assert [pa.record_batch(gate.read_arrow())["city"].type.ordered for _ in range(2)] == [False, True]
    with pytest.raises(Exception, match="columns changed"):
        pa.table(gate.arrow())


def test_a_reused_buffer_behind_a_dictionary_is_sent_anew(link):
    out, gate = link.open()
    values = np.zeros(2, np.int64)
    for number in range(3):
        values[:] = number, -number
        out.write_arrow(0, coded([0, 1], pa.array(values)))
    out.finish()
    assert pa.table(gate.arrow())["city"].to_pylist() == [0, 0, 1, -1, 2, -2]


def test_stored_batches_can_be_read_from_any_position(link, tmp_path):
    batches = [coded([number], CITIES[:3]) for number in range(3)]
    with link.producer.partition("log", store=tmp_path) as out:
        out.write_arrow(0, batches[0])
        out.emit(tidegate.Barrier(1))
        out.write_arrow(0, pa.Table.from_batches(batches[1:]))
    gate = link.gate("log")
    gate.read_arrow()
    for position in ("barrier:1", "record:1", gate.position(0)):
        assert pa.table(link.consumer.gate([(link.address, "log", 0, position)]).arrow()).to_batches() == batches[1:]


def test_a_record_is_an_ipc_stream_that_pyarrow_opens(link):
    assert [pa.ipc.open_stream(record).read_all() for record in sent(link, TABLE, TABLE)] == [TABLE, TABLE]


@pytest.mark.parametrize(
    "queries",
    [
        ["select n from batches where n > (select avg(n) from batches)"],
        ["select count(*) from batches a join batches b using (n)"],
        ["select count(*) from batches a join same_gate b using (n)"],
        ["select sum(n) from batches", "select sum(n) from batches"],
        ["select n from batches limit 1", "select sum(n) from batches"],
    ],
    ids=["subquery", "self-join", "two streams", "second query", "after a limit"],
)
def test_a_second_scan_by_duckdb_raises(node, queries):
    out, gate = node.partition("p"), node.gate([(None, "p", 0)])
    for start in range(0, 100, 10):
        out.write_arrow(0, pa.table({"n": range(start, start + 10)}))
    out.finish()
    with duckdb.connect() as database:
        database.register("batches", gate.arrow())
        database.register("same_gate", gate.arrow())
        for query in queries[:-1]:
            assert database.sql(query).fetchall() in ([(4950,)], [(0,)])
        with pytest.raises(Exception, match="scanned only once"):
            database.sql(queries[-1]).fetchall()


@pytest.mark.parametrize("scan", [pa.table, pl.DataFrame])
def test_a_second_scan_by_a_data_frame_raises(link, scan):
    batches = sent(link, pa.table({"n": [1, 2]})).arrow()
    assert len(scan(batches)) == 2
    with pytest.raises(tidegate.InvalidArgumentError, match="scanned only once"):
        scan(batches)


def test_a_new_stream_takes_over_the_batches_that_are_left(link):
    gate = sent(link, *[pa.table({"n": [number]}) for number in range(3)])
    earlier = pa.RecordBatchReader.from_stream(gate.arrow())
    assert earlier.read_next_batch()["n"].to_pylist() == [0]
    assert pa.table(gate.arrow())["n"].to_pylist() == [1, 2]
    with pytest.raises(Exception, match="scanned only once"):
        earlier.read_next_batch()


@pytest.mark.parametrize("use", [tidegate.Gate.read, tidegate.Gate.read_view, tidegate.Gate.read_many, tidegate.Input])
def test_no_other_read_passes_over_the_batch_that_gave_a_streams_schema(node, use):
    out, gate = node.partition("p"), node.gate([(None, "p", 0)])
    for number in range(2):
        out.write_arrow(0, pa.table({"n": [number]}))
    out.finish()
    reader = pa.RecordBatchReader.from_stream(gate.arrow())
    with pytest.raises(tidegate.InvalidArgumentError, match="read_arrow"):
        use(gate)
    assert reader.read_all()["n"].to_pylist() == [0, 1]


@pytest.mark.parametrize("scan", [pa.table, pl.DataFrame, lambda batches: duckdb.from_arrow(batches).fetchall()])
def test_a_with_block_raises_the_failure_of_a_scan_with_its_channel(node, scan):
    node.partition("empty").finish()
    out, gate = node.partition("p"), node.gate([(None, "empty"), (None, "p")])
    out.write_arrow(0, pa.table({"n": [1]}))
    out.flush()
    gate.read_arrow()
    out.write_arrow(0, pa.table({"n": [2]}))
    out.fail("disk on fire")
    with pytest.raises(tidegate.ProducerFailedError) as raised, gate.arrow() as batches:
        scan(batches)
    assert (raised.value.channel, raised.value.reason) == (1, "disk on fire")
