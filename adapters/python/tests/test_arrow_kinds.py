"""Each kind of array in Arrow's integration tests, through every slice and batch size."""

import decimal
import uuid

import pyarrow as pa
import pytest
import tidegate

ROWS = 7


def column(kind, value):
    return pa.array([None if row == 2 else value(row) for row in range(ROWS)], kind)


def kinds():
    numbers = column(pa.int32(), int)
    texts = column(pa.utf8(), lambda row: "Zürich " * row)
    point = pa.struct({"x": pa.int8(), "inner": pa.struct({"y": pa.utf8(), "deep": pa.struct({"z": pa.bool_()})})})

    def a_point(row):
        return {"x": row, "inner": None if row == 4 else {"y": str(row), "deep": {"z": row % 3 == 0}}}

    points = column(point, a_point)
    tags, offsets = pa.array([0, 1, 1, 0, 2, 2, 0], pa.int8()), pa.array([0, 0, 1, 1, 2, 3, 3], pa.int32())
    sparse = pa.UnionArray.from_sparse(tags, [numbers, texts, points])
    dense = pa.UnionArray.from_dense(tags, offsets, [numbers, texts, points])
    runs = pa.RunEndEncodedArray.from_arrays(pa.array([2, 3, 7], pa.int16()), points[1:4])
    coded = pa.DictionaryArray.from_arrays(column(pa.int8(), lambda row: row % 4), texts)

    yield from (pa.nulls(ROWS), column(pa.bool_(), lambda row: row % 3 == 0), numbers, texts, points)
    for kind in "uint8 int64 halffloat double date32 time32[s] time64[us] timestamp[ms] duration[us]".split():
        yield numbers.cast("int32" if "32" in kind else "int64").cast(kind)
    yield column(pa.timestamp("s", "Europe/Oslo"), int)
    yield column(pa.month_day_nano_interval(), lambda row: (row, -row, row))
    for kind in (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256):
        yield column(kind(7, 2), decimal.Decimal)
    yield from (texts.cast(kind) for kind in "large_string string_view binary large_binary binary_view".split())
    yield column(pa.binary(3), lambda row: bytes([row] * 3))
    yield column(pa.uuid(), lambda row: uuid.UUID(int=row).bytes)
    for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view):
        yield column(kind(point), lambda row: [a_point(item) for item in range(row % 4)])
    yield column(pa.list_(point, 2), lambda row: [a_point(row), a_point(row + 1)])
    yield column(pa.list_(pa.list_(pa.int8(), 2), 2), lambda row: [[row, 1], [2, row]])
    for is_sorted in (False, True):
        yield column(pa.map_(pa.utf8(), point, is_sorted), lambda row: [("a", a_point(row)), ("b", None)][: row % 3])
    yield pa.DictionaryArray.from_arrays(coded.indices, points)
    yield pa.array([{}] * ROWS, pa.struct([]))
    for nested in (sparse, dense, runs, coded):
        yield nested
        yield pa.StructArray.from_arrays([pa.StructArray.from_arrays([nested], ["inner"])], ["outer"])
        yield pa.ListArray.from_arrays([0, 0, 2, 3, 3, 4, 6, 7], nested)


def batches_of(array):
    """Slices of the array, slices of its batch, and its table in batches of each size."""
    table = pa.table({"row": range(ROWS), "value": array})
    for start in range(ROWS + 1):
        for length in range(ROWS - start + 1):
            yield table.to_batches()[0].slice(start, length)
            yield pa.StructArray.from_arrays([pa.array(range(ROWS)), array], table.column_names).slice(start, length)
    for size in range(1, ROWS):
        yield from table.to_batches(size)


@pytest.mark.parametrize("array", list(kinds()), ids=lambda array: str(array.type)[:40])
def test_every_slice_arrives_whole_and_by_key(node, array):
    out, gate = node.partition("whole", flush="every_record"), node.gate([(None, "whole")])
    for sent in batches_of(array):
        out.write_arrow(0, sent)
        received = pa.record_batch(gate.read_arrow())
        received.validate(full=True)
        assert (received["value"].type, received.to_pylist()) == (array.type, sent.to_pylist())

    out = node.partition("keyed", 2)
    table = pa.table({"row": range(ROWS), "value": array})[1:]
    out.write_arrow_keyed(table.to_reader(4), "row")
    out.finish()
    for owner in range(2):
        received = pa.table(node.gate([(None, "keyed", owner)]).arrow())
        received.validate(full=True)
        assert received.schema == table.schema
        assert received.to_pylist() == [row for row in table.to_pylist() if out.subpartition_of(row["row"]) == owner]


def test_an_empty_slice_of_strings_may_be_a_child(node):
    runs = pa.RunEndEncodedArray.from_arrays(pa.array([], pa.int32()), pa.array(["ab", "c"])[1:1])
    out, gate = node.partition("p"), node.gate([(None, "p")])
    out.write_arrow(0, pa.record_batch({"runs": runs}))
    assert pa.record_batch(gate.read_arrow())["runs"].type == runs.type


def test_metadata_may_be_any_bytes(node):
    metadata = {b"\xff": b"key", b"value": b"\x00\xfe", b"plain": b"text"}
    inner = pa.field("inner", pa.int8(), metadata=metadata)
    schema = pa.schema([pa.field("outer", pa.struct([inner]), metadata=metadata)], metadata)
    table = pa.table({"outer": [{"inner": 1}]}, schema)
    out, gate = node.partition("p"), node.gate([(None, "p")])
    out.write_arrow(0, table.to_batches()[0])
    out.write_arrow(0, table)
    out.finish()
    assert pa.record_batch(gate.read_arrow()).schema.equals(schema, check_metadata=True)
    assert pa.table(gate.arrow()).equals(table, check_metadata=True)


def test_an_array_that_contradicts_itself_is_an_ordinary_error(node):
    values = pa.array([1, 2, 3, 4])

    class Mismatched:
        def __arrow_c_array__(self, requested_schema=None):
            kind = pa.list_(pa.int64(), 4)
            return kind.__arrow_c_schema__(), pa.FixedSizeListArray.from_arrays(values, 2).__arrow_c_array__()[1]

    with pytest.raises(tidegate.Error):
        node.partition("p").write_arrow(0, Mismatched())
