import asyncio

import duckdb
import polars as pl
import pyarrow as pa
import pytest
import tidegate

NUMBERS = [None if number % 9 == 0 else number for number in range(-100, 100)]
TABLE = pa.table(
    {
        "small": pa.array(NUMBERS, pa.int8()),
        "large": [number and number << 40 for number in NUMBERS],
        "flag": [number and number > 0 for number in NUMBERS],
        "text": [number and f"Zürich 🌊 {number}" for number in NUMBERS],
        "bytes": [number and b"\xff%d" % number for number in NUMBERS],
        "coded": pa.array([number and str(number % 20) for number in NUMBERS]).dictionary_encode(),
    }
)


@pytest.mark.parametrize("columns", [*TABLE.column_names, ["text"], ["small", "coded", "bytes"]], ids=str)
def test_each_row_goes_where_write_keyed_sends_its_key(node, columns):
    def key(row):
        return row[columns] if isinstance(columns, str) else tuple(row[column] for column in columns)

    out = node.partition("p", 5)
    out.write_arrow_keyed(TABLE.to_reader(70), columns)
    out.finish()
    for owner in range(5):
        rows = pa.table(node.gate([(None, "p", owner)]).arrow()).to_pylist()
        assert rows == [row for row in TABLE.to_pylist() if out.subpartition_of(key(row)) == owner]


@pytest.mark.parametrize("rows", [0, 1])
def test_a_consumer_with_no_rows_has_the_columns(link, rows):
    out = link.producer.partition("p", 3)
    asyncio.run(out.write_arrow_keyed_async(pa.table({"n": [7]})[:rows], "n"))
    out.finish()
    first, second, third = (link.gate("p", sub).arrow() for sub in range(3))
    with duckdb.connect() as database:
        counts = [len(pl.DataFrame(first)["n"]), len(database.from_arrow(second).select("n").fetchall())]
    assert sum(counts) + len(pa.table(third)["n"]) == rows


@pytest.mark.parametrize(("columns", "words"), [("missing", "missing"), ("price", "Float64"), ([], "no column")])
def test_a_column_that_is_no_key_is_named(node, columns, words):
    with pytest.raises(tidegate.InvalidArgumentError, match=words):
        node.partition("p").write_arrow_keyed(pa.table({"price": [1.5]}), columns)


def test_a_share_that_fails_is_handed_back_and_the_others_go(node):
    out, table = node.partition("p", 2), pa.table({"n": range(100)})
    out.finish_subpartition(0)
    with pytest.raises(tidegate.InvalidArgumentError) as raised:
        out.write_arrow_keyed(table, "n")
    out.finish()
    [(owner, unsent)] = raised.value.unsent
    sent = pa.table(node.gate([(None, "p", 1)]).arrow())
    assert (owner, raised.value.written) == (0, 0)
    assert sorted(sent["n"].to_pylist() + pa.record_batch(unsent)["n"].to_pylist()) == list(range(100))


def test_a_consumer_with_no_rows_has_the_columns_after_a_barrier_too(node, tmp_path):
    with node.partition("p", 2, store=tmp_path) as out:
        out.write_arrow_keyed(pa.table({"n": [7]}), "n")
        out.emit(tidegate.Barrier(1))
        out.write_arrow_keyed(pa.table({"n": [7]}), "n")
    table = pa.table(node.gate([(None, "p", 1 - out.subpartition_of(7), "barrier:1")]).arrow())
    assert table.to_pydict() == {"n": []}


def test_an_ended_subpartition_that_owns_no_row_fails_nothing(node):
    out = node.partition("p", 2)
    out.finish_subpartition(1 - out.subpartition_of(7))
    out.write_arrow_keyed(pa.table({"n": [7, 7]}).to_reader(1), "n")
    out.finish()
    assert pa.table(node.gate([(None, "p", out.subpartition_of(7))]).arrow()).to_pydict() == {"n": [7, 7]}
