"""A NumPy array as a record, which is a file of NumPy's `.npy` format, version 1.0.

NumPy is imported only once an array is written or read.
"""

import ast
import copy
import functools
import math
import re
from typing import Any

from ._errors import CodecError

_MAGIC = b"\x93NUMPY\x01\x00"
_TEXT_START = len(_MAGIC) + 2
_ALIGNMENT = 64
_MOST_DIMENSIONS = 64
# The types of a fixed size that hold no pointer.
_PLAIN_TYPE = re.compile(r"[<>|]([biufcSUV]\d{1,10}|[mM]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?)", re.ASCII)


def _is_shape(shape: object) -> bool:
    return type(shape) is tuple and len(shape) <= _MOST_DIMENSIONS and all(type(n) is int and n >= 0 for n in shape)


def _is_plain(descr: object) -> bool:
    """Whether it is a plain type, or a list of fields: each a name, such a type, and perhaps a shape."""
    if isinstance(descr, str):
        return _PLAIN_TYPE.fullmatch(descr) is not None
    return type(descr) is list and all(
        type(field) is tuple
        and len(field) in (2, 3)
        and type(field[0]) is str
        and _is_plain(field[1])
        and all(map(_is_shape, field[2:]))
        for field in descr
    )


def _parse(text: bytes) -> tuple[Any, tuple[int, ...], Any]:
    """The type, the shape and the order in a header. NumPy sees none of it before it is checked."""
    from numpy.lib.format import descr_to_dtype

    try:
        header = ast.literal_eval(text.decode("latin-1"))
        descr, shape, is_fortran = header["descr"], header["shape"], header["fortran_order"]
        if not (_is_plain(descr) and _is_shape(shape) and type(is_fortran) is bool):
            raise ValueError("its type, shape or order is not allowed")
        return descr_to_dtype(descr), shape, "F" if is_fortran else "C"
    except (ValueError, TypeError, KeyError, SyntaxError, MemoryError, RecursionError, OverflowError) as error:
        raise CodecError(f"the array's header is not valid: {error!r}") from None


def _header(dtype: Any, shape: tuple[int, ...], is_fortran: bool) -> bytes:
    try:
        descr = None if dtype.hasobject else dtype.str if dtype.names is None else dtype.descr
        text = ascii({"descr": descr, "fortran_order": is_fortran, "shape": shape}).encode()
        text += b" " * (-(_TEXT_START + len(text) + 1) % _ALIGNMENT) + b"\n"
        if _parse(text)[0] == dtype:
            return _MAGIC + len(text).to_bytes(2, "little") + text
    except (CodecError, ValueError, OverflowError):
        pass
    raise TypeError(f"an array of {dtype} holds pointers or is not one of NumPy's own types; use write_object")


# Most arrays of a stream have the same header, and parsing one costs more than moving a small array.
_recent_header = functools.lru_cache(maxsize=64)(_header)
_recent_parse = functools.lru_cache(maxsize=64)(_parse)


def encode(array: Any) -> list[Any]:
    """The record's parts. They share the memory of a contiguous array."""
    import numpy as np

    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; use write_object")
    array = np.asarray(array)
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    header = _recent_header(array.dtype, array.shape, is_fortran)
    return [header, array.ravel("F" if is_fortran else "C").view(np.uint8)] if array.nbytes else [header]


def decode(record: memoryview) -> Any:
    """A read-only array that points into `record`."""
    import numpy as np

    if record[: len(_MAGIC)] != _MAGIC:
        raise CodecError("the record is not an array; read_array reads what write_array wrote")
    start = _TEXT_START + int.from_bytes(record[len(_MAGIC) : _TEXT_START], "little")
    dtype, shape, order = _recent_parse(bytes(record[_TEXT_START:start]))
    if math.prod(shape) * dtype.itemsize != len(record) - start:
        raise CodecError(f"an array of {dtype} and shape {shape} cannot have {len(record) - start} bytes")
    try:
        # The names of a structured type can be changed, so each array gets its own.
        return np.ndarray(shape, dtype if dtype.names is None else copy.deepcopy(dtype), record, start, order=order)
    except (ValueError, TypeError, OverflowError) as error:
        raise CodecError(f"the array's header is not valid: {error}") from None
