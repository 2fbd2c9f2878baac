import asyncio
import io
import pickle

import numpy as np
import pytest
import tidegate

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
PADDED = np.dtype([("größe", "u1"), ("at", "<f8", (2,)), ("inner", [("when", "M8[s]")])], align=True)
ARRAYS = [
    GRID,
    GRID.T,
    GRID[:, ::2, ::-1],
    GRID.astype(">i2"),
    GRID[0, 0, ::2],
    np.empty((0, 5), np.complex128),
    np.array(7),
    np.array([True, False]),
    np.array(["tide", "Zürich"]),
    np.array(["2026-12-31", "NaT", "2027-01-01"], "M8[ns]")[::2],
    np.ones(3, PADDED),
    np.arange(1 << 20),
]


def test_an_array_keeps_its_type_its_shape_and_its_values(link, background):
    def produce():
        with out:
            for array in ARRAYS:
                out.write_array(0, array)

    out, gate = link.open()
    producer = background(produce)
    for sent in ARRAYS:
        received = gate.read_array()
        np.testing.assert_array_equal(received, sent, strict=True)
        assert received.flags.aligned and not received.flags.writeable
    assert gate.read_array() is None
    producer.result()


def test_renaming_the_fields_of_one_array_leaves_the_next_alone(node):
    out, gate = node.partition("p", shared=np.False_), node.gate([(None, "p")])
    for _ in range(2):
        out.write_array(0, np.array([(1, 2)], [("x", "i4"), ("y", "i4")]))
    gate.read_array().dtype.names = ("y", "x")
    assert gate.read_array()["x"].tolist() == [1]


def test_an_array_is_a_npy_file(node):
    out, gate = node.partition("p"), node.gate([(None, "p")])
    out.write_array(0, GRID.T)
    np.testing.assert_array_equal(np.load(io.BytesIO(gate.read())), GRID.T, strict=True)
    np.save(file := io.BytesIO(), GRID)
    out.write(0, file.getbuffer())
    np.testing.assert_array_equal(gate.read_array(), GRID, strict=True)


@pytest.mark.parametrize(
    "array", [np.array([{}]), np.array(["a"], np.dtypes.StringDType()), np.zeros(1, "O,i4"), np.ma.array([1], mask=[1])]
)
def test_an_array_that_would_not_arrive_whole_is_refused(node, array):
    with pytest.raises(TypeError, match="write_object"):
        node.partition("p").write_array(0, array)


def npy(descr="'<i8'", shape="(1,)", data=bytes(8)):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text + data


def test_a_faulty_header_is_an_error_of_its_record_alone(node):
    faulty = [
        *(
            npy(descr=descr)
            for descr in ("'|O'", "'|O8'", "[('a', '|O')]", "'T'", "'<i3'", "'<M8[0s]'", "print()", "[" * 5000)
        ),
        *(npy(shape=shape) for shape in ("(2,)", "(-1,)", "(-1, -1)", "(1.0,)", "(True,)", "1", str((1,) * 65))),
        npy(shape=f"(0, {1 << 70})", data=b""),
        npy(data=bytes(9)),
        npy()[:20],
        b"",
    ]
    out, gate = node.partition("p"), node.gate([(None, "p")])
    out.write_many(0, [*faulty, npy()])
    for _ in faulty:
        with pytest.raises(tidegate.CodecError) as raised:
            gate.read_array()
        assert raised.value.channel == 0
    assert gate.read_array().tolist() == [0]


def test_objects_arrive_with_their_arrays_and_none_is_not_the_end(link):
    out, gate = link.open()
    out.write_object(0, {"name": "tide", "arrays": ARRAYS[:-1], "empty": b""})
    out.write_object(0, None)
    out.finish()
    received = gate.read_object()
    assert (received["name"], received["empty"]) == ("tide", b"")
    for array, sent in zip(received["arrays"], ARRAYS[:-1], strict=True):
        np.testing.assert_array_equal(array, sent, strict=True)
        assert array.flags.aligned
    assert gate.read_object() is None
    with pytest.raises(EOFError):
        gate.read_object()


@pytest.mark.parametrize("link", ["local", "shm"], indirect=True)
@pytest.mark.parametrize("size", [3 << 19, 6 << 20, 19 << 20])
def test_a_large_array_is_read_in_place_while_the_last_is_held(link, background, size):
    def produce():
        with out:
            for step in range(6):
                out.write_object(0, {"step": step, "images": np.full(size, step, np.uint8)})

    out, gate = link.open()
    producer = background(produce)
    for step in range(6):
        batch = gate.read_object()
        assert not batch["images"].flags.owndata and batch["images"].min() == batch["images"].max() == step
    assert gate.read() is None
    producer.result()
    assert [node.metrics()["copied_bytes"] for node in (link.producer, link.consumer)] == [0, 0]


class Witness:
    unpickled = 0

    def __reduce__(self):
        return witness, ()


def witness():
    Witness.unpickled += 1


def test_only_a_read_of_an_object_unpickles(node):
    out, gate = node.partition("p"), node.gate([(None, "p")])
    for _ in range(5):
        out.write_object(0, Witness())
    with pytest.raises(tidegate.CodecError):
        gate.read_array()
    assert gate.read() and gate.read_view() and gate.read_item(1)
    assert Witness.unpickled == 0
    gate.read_object()
    assert Witness.unpickled == 1


def test_a_faulty_object_never_looks_like_the_end(node):
    out, gate = node.partition("p"), node.gate([(None, "p")])
    out.write_object(0, GRID)
    good = gate.read()
    no_pickle = good[:8] + (1).to_bytes(8, "little") + bytes(48)
    faulty = [good[:-1], good + b"x", good[:8], good[:8] + b"\xff" * 8, no_pickle, pickle.dumps(1)]
    out.write_many(0, faulty)
    for _ in faulty:
        with pytest.raises(tidegate.CodecError):
            gate.read_object()


def test_a_gather_write_is_one_record(link):
    out, gate = link.open()
    out.write_gather(0, (part for part in [b"ti", bytearray(), np.frombuffer(b"de", np.uint8)]), timestamp=5)
    with pytest.raises(TypeError):
        out.write_gather(0, [b"never sent", "text"])
    out.write_gather(0, [])
    out.flush()
    records = gate.read_many(1)
    assert (records, records.timestamps, gate.read()) == ([b"tide"], [5], b"")


def test_arrays_and_objects_have_async_forms(node):
    async def main():
        out, gate = node.partition("p"), node.gate([(None, "p")])
        await out.write_array_async(0, GRID)
        await out.write_object_async(0, [1])
        out.finish()
        assert (await gate.read_array_async()).tolist() == GRID.tolist()
        assert [await gate.read_object_async(), await gate.read_array_async()] == [[1], None]

    asyncio.run(main())


def test_objects_need_neither_numpy_nor_pyarrow(spawn):
    child = spawn("""
        import sys, tidegate
        with tidegate.Node() as node:
            out = node.partition("p")
            out.write_object(0, [1])
            print(node.gate([(None, "p")]).read_object(), {"numpy", "pyarrow"} & sys.modules.keys())
    """)
    assert child.communicate() == ("[1] set()\n", "")
