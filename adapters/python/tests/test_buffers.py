"""A buffer's bytes are a record only if they mean the same in another process."""

import array
import asyncio
import ctypes

import numpy as np
import pytest
import tidegate


class Named(ctypes.Structure):
    _fields_ = [("id", ctypes.c_int), ("name", ctypes.c_char_p)]


OBJECTS = np.array(["tide", 1, None, 2.5], object)
WITH_POINTERS = {
    "objects": OBJECTS,
    "strided objects": OBJECTS[::2],
    "no objects": OBJECTS[:0],
    "memoryview": memoryview(OBJECTS),
    "StringDType": np.array(["a string too long to be inlined"], np.dtypes.StringDType()),
    "object field": np.zeros(2, [("id", "i4"), ("inner", [("value", "O", 2)])]),
    "object field beside a date": np.zeros(2, [("day", "M8[D]"), ("value", "O")]),
    "void pointers": (ctypes.c_void_p * 2)(),
    "typed pointer": ctypes.pointer(ctypes.c_int()),
    "wide string": ctypes.c_wchar_p("tide"),
    "string field": Named(1, b"tide"),
    "function": ctypes.CFUNCTYPE(None)(print),
}
PLAIN = {
    "complex": np.ones(2, np.complex128),
    "dates": np.array(["2026-01-01"], "M8[D]"),
    "fixed strings": np.array(["tide"]),
    "fields named like pointers": np.ones(2, [("O", "i4"), ("Pz&X", "c8"), ("Z", "f8")]),
    "array": array.array("q", [1, 2]),
}


@pytest.mark.parametrize("data", WITH_POINTERS.values(), ids=WITH_POINTERS)
def test_every_write_refuses_a_buffer_that_holds_pointers(node, data):
    out = node.partition("p")
    for write in (
        lambda: out.write(0, data),
        lambda: out.write_many(0, [data]),
        lambda: asyncio.run(out.write_async(0, data)),
        lambda: out.emit(tidegate.UserEvent(data)),
    ):
        with pytest.raises(TypeError, match="holds pointers"):
            write()
    out.finish()
    assert list(node.gate([(None, "p", 0)])) == []


@pytest.mark.parametrize("data", PLAIN.values(), ids=PLAIN)
def test_a_buffer_of_plain_values_is_written(node, data):
    out = node.partition("p")
    out.write(0, data)
    assert node.gate([(None, "p", 0)]).read() == data.tobytes()
