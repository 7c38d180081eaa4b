"""Codec for the level 5 MAT format of `save -v6` and `save -v7`.

SciPy's reader and writer are unsuitable: they lose MATLAB objects, cannot skip the fields of a struct,
and write non-ASCII text in an encoding that Octave truncates.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np
from isal import isal_zlib

from kbp_core import limits
from kbp_core.matio.values import CLASS_DTYPES, Doubles, LazyValue, StructArray, create_cell

HEADER = b"MATLAB 5.0 MAT-file, written by matrad-kbp"
SUBSYSTEM = ""  # the nameless variable that holds the contents of a file's MATLAB objects

_INT8, _INT32, _UINT32, _MATRIX, _COMPRESSED, _UTF8, _UTF16, _UTF32 = 1, 5, 6, 14, 15, 16, 17, 18
_CELL, _STRUCT, _CHAR, _SPARSE, _DOUBLE, _OPAQUE = 1, 2, 4, 5, 6, 17
_COMPLEX, _LOGICAL = 0x800, 0x200
_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_DTYPES |= {_UTF8: "u1", _UTF16: "u2", _UTF32: "u4"}
_TYPES = {dtype: code for code, dtype in _DTYPES.items() if code < _UTF8}
_CLASSES = {dtype: code for code, dtype in enumerate(CLASS_DTYPES.values(), _DOUBLE)}
_CHUNK_BYTES = 1 << 22


@dataclass(frozen=True)
class _DeferredBytes:
    """The data of a `Doubles`, whose size is known before it is computed."""

    value: Doubles

    def __len__(self) -> int:
        return math.prod(self.value.shape) * np.dtype(self.value.dtype).itemsize

    def __iter__(self) -> Iterator[np.ndarray]:
        size_bytes = 0
        for chunk in self.value.iter_chunks():
            yield (flat := np.ascontiguousarray(chunk, self.value.dtype).ravel())
            size_bytes += flat.nbytes
        if size_bytes != len(self):
            raise ValueError(
                f"An array of shape {self.value.shape} has {size_bytes} bytes: expected {len(self)}."
            )


Bytes = bytes | memoryview | _DeferredBytes


def _iter_elements(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Yield each element's type code, its data, and the remaining bytes."""
    while len(data):
        kind, size = struct.unpack_from("<II", data)
        start, end = 8, 8 + size + -size % 8
        if kind >> 16:  # up to four bytes are packed into the tag
            kind, size, start, end = kind & 0xFFFF, kind >> 16, 4, 8
        yield kind, data[start : start + size], data[end:]
        data = data[end:]


def _decode_numbers(element: tuple[int, memoryview, memoryview]) -> np.ndarray:
    return np.frombuffer(element[1], "<" + _DTYPES[element[0]])


class Matrix(LazyValue):
    """One array: its flags and shape, its name, and its undecoded body."""

    def __init__(self, data: memoryview) -> None:
        parts = _iter_elements(data)
        _, flags, rest = next(parts)
        self.flags = struct.unpack_from("<I", flags)[0]
        self.shape: tuple[int, ...] = ()
        if self.flags & 0xFF != _OPAQUE:
            dimensions = next(parts)
            self.shape, rest = tuple(_decode_numbers(dimensions).tolist()), dimensions[2]
        self.head = data[: len(data) - len(rest)]
        _, name, self.body = next(parts)
        self.name = bytes(name).decode("latin-1")

    def get_field_names(self) -> list[str]:
        if self.flags & 0xFF != _STRUCT:
            return []
        parts = _iter_elements(self.body)
        width, names = int(_decode_numbers(next(parts))[0]), bytes(next(parts)[1])
        return [names[i : i + width].split(b"\0")[0].decode() for i in range(0, len(names), max(width, 1))]

    def load(self) -> Any:
        kind, count, parts = self.flags & 0xFF, math.prod(self.shape), _iter_elements(self.body)
        if kind == _CELL:
            return create_cell(_decode_children(parts, count), self.shape)
        if kind == _STRUCT:
            names = self.get_field_names()
            next(parts), next(parts)
            children = _decode_children(parts, count * len(names))
            if count == 1:
                return dict(zip(names, children, strict=True))
            return StructArray(self.shape, {name: children[i :: len(names)] for i, name in enumerate(names)})
        if kind == _CHAR and (not count or self.shape[0] == 1):
            return _decode_text(next(parts)) if count else ""
        if kind in _CLASSES.values() and not self.flags & _COMPLEX:
            return (
                _decode_numbers(next(parts)).reshape(self.shape, order="F") if count else np.empty(self.shape)
            )
        return None


def _decode_children(parts: Iterator[tuple[int, memoryview, memoryview]], count: int) -> list[Any]:
    if count < 0:
        raise ValueError("an array has a negative size")
    limits.require_within_limit(count, limits.ENTRIES)
    return [Matrix(data) if len(data := next(parts)[1]) else np.empty((0, 0)) for _ in range(count)]


def _check_array_sizes(matrix: Matrix) -> None:
    """Check the size of each dense array whose header is in `matrix`, which may be truncated."""
    if matrix.flags & 0xFF in _CLASSES.values():
        limits.require_within_limit(math.prod(matrix.shape), limits.VOXELS)
    elif matrix.flags & 0xFF in (_CELL, _STRUCT):
        with suppress(struct.error, StopIteration, ValueError):  # at the end of the prefix
            for kind, data, _ in _iter_elements(matrix.body):
                if kind == _MATRIX and len(data):
                    _check_array_sizes(Matrix(data))


def _decode_text(element: tuple[int, memoryview, memoryview]) -> str:
    codec = {1: "utf-8", 2: "utf-16-le", 4: "utf-32-le"}[_decode_numbers(element).itemsize]
    return bytes(element[1]).decode(codec, "replace")


@dataclass(eq=False)
class Variable(LazyValue):
    """A top-level element. Only a prefix is read until the value is loaded."""

    file: BinaryIO
    offset: int
    size: int  # in the file, with its tag
    is_compressed: bool
    _preloaded: bytes | None = field(default=None, repr=False)

    def preload(self) -> None:
        """Read the compressed bytes into memory, so that the value can be loaded after the file is closed."""
        self._preloaded = self._read(self.size)

    def _read(self, size: int) -> bytes:
        if self._preloaded is not None:
            return self._preloaded[:size]
        self.file.seek(self.offset)
        return self.file.read(min(size, self.size))

    @cached_property
    def _prefix(self) -> memoryview:
        return self._read_prefix(1 << 16)

    def _read_prefix(self, size: int) -> memoryview:
        data = self._read(size)
        return memoryview(
            isal_zlib.decompressobj().decompress(data[8:], size) if self.is_compressed else data
        )

    @property
    def name(self) -> str:
        return Matrix(self._prefix[8:]).name

    def get_field_names(self) -> list[str]:
        return Matrix(self._prefix[8:]).get_field_names()

    def read_matrix(self) -> Matrix:
        size = 8 + struct.unpack_from("<II", self._prefix)[1]  # under 4 GB by the format
        if size > limits.VOXELS.maximum:
            _check_array_sizes(Matrix(self._read_prefix(_CHUNK_BYTES)[8:]))
        data = self._read(self.size)
        if self.is_compressed:
            inflater = isal_zlib.decompressobj()
            data = inflater.decompress(memoryview(data)[8:], size + 1024)
            if not inflater.eof:
                raise ValueError(f"the variable {self.name} does not end where it should")
        return Matrix(memoryview(data)[8:])

    def load(self) -> Any:
        return self.read_matrix().load()

    def copy_to(self, output_file: BinaryIO) -> None:
        self.file.seek(self.offset)
        for copied_bytes in range(0, self.size, _CHUNK_BYTES):
            output_file.write(self.file.read(min(_CHUNK_BYTES, self.size - copied_bytes)))


def read_variables(file: BinaryIO) -> dict[str, LazyValue]:
    """Index the variables of an open little-endian file."""
    variables: dict[str, LazyValue] = {}
    offset, end = 128, file.seek(0, 2)
    while offset < end:
        file.seek(offset)
        kind, size = struct.unpack("<II", file.read(8))
        if kind not in (_MATRIX, _COMPRESSED) or offset + 8 + size > end:
            raise ValueError("it is truncated, or a variable is corrupt")
        variable = Variable(file, offset, 8 + size, kind == _COMPRESSED)
        variables[variable.name] = variable
        offset += 8 + size
    return variables


def _encode_element(kind: int, *parts: Bytes) -> list[Bytes]:
    size = sum(map(len, parts))
    if size >= 2**31:
        raise OverflowError
    if 0 < size <= 4:  # Octave needs the packed form for the width of a struct's field names
        return [struct.pack("<HH", kind, size), *parts, bytes(4 - size)]
    return [struct.pack("<II", kind, size), *parts, bytes(-size % 8)]


def _encode_array(array: np.ndarray) -> list[Bytes]:
    flat = np.ascontiguousarray(array.ravel(order="F"), "<u1" if array.dtype == bool else None)
    return _encode_element(_TYPES[flat.dtype.str[1:]], flat.view(np.uint8).data)


def _encode_numeric(array: np.ndarray) -> tuple[int, list[Bytes]]:
    """Return the array flags and the data elements of a numeric or logical array."""
    if array.dtype.kind == "c":
        return _COMPLEX, _encode_array(array.real) + _encode_array(array.imag)
    return _LOGICAL if array.dtype == bool else 0, _encode_array(array)


def _encode_body(value: Any) -> tuple[int, tuple[int, ...], list[Bytes]]:
    """Return the array flags, the shape and the encoded body of `value`."""
    if isinstance(value, str):
        if value.isascii():
            return _CHAR, (int(bool(value)), len(value)), _encode_element(_UTF8, value.encode())
        data = value.encode("utf-16-le", "replace")
        return _CHAR, (1, len(data) // 2), _encode_element(_UTF16, data)
    if isinstance(value, dict):
        value = StructArray((1, 1), {name: [entry] for name, entry in value.items()})
    if isinstance(value, StructArray):
        body = _encode_array(np.array([64], "i4"))
        body += _encode_element(_INT8, *(name.encode()[:63].ljust(64, b"\0") for name in value.columns))
        for row in zip(*value.columns.values(), strict=True):
            body += [part for entry in row for part in _encode_matrix(entry)]
        return _STRUCT, value.shape, body
    if isinstance(value, Doubles):
        return (
            _DOUBLE,
            value.shape,
            _encode_element(_TYPES[np.dtype(value.dtype).str[1:]], _DeferredBytes(value)),
        )
    if hasattr(value, "indptr"):
        flags, body = _encode_numeric(value.data)
        body = _encode_array(value.indices.astype("i4")) + _encode_array(value.indptr.astype("i4")) + body
        return _SPARSE | flags | max(value.nnz, 1) << 32, value.shape, body
    # Python numbers become doubles, since MATLAB's integer arithmetic rounds and saturates.
    array = np.atleast_2d(value if isinstance(value, np.ndarray | bool) else np.asarray(value, float))
    if array.dtype == object:
        return (
            _CELL,
            array.shape,
            [part for entry in array.ravel(order="F") for part in _encode_matrix(entry)],
        )
    if array.dtype.kind == "U":
        return _CHAR, array.shape, _encode_array(array.view("u4").astype("u2"))
    flags, body = _encode_numeric(array)
    return _CLASSES["u1" if array.dtype == bool else array.real.dtype.str[1:]] | flags, array.shape, body


def _encode_matrix(value: Any, name: str = "") -> list[Bytes]:
    if isinstance(value, Variable):
        value = value.read_matrix()
    if isinstance(value, Matrix):
        return _encode_element(_MATRIX, value.head, *_encode_element(_INT8, name.encode()), value.body)
    flags, shape, body = _encode_body(value)
    head = _encode_element(_UINT32, struct.pack("<Q", flags)) + _encode_array(np.array(shape, "i4"))
    return _encode_element(_MATRIX, *head, *_encode_element(_INT8, name.encode()), *body)


def write_variables(
    output_file: BinaryIO, variables: Mapping[str, Any], *, compression_level: int = 1
) -> None:
    """Write a compressed file. Raises OverflowError, with its name, for a variable of 2 GB or more."""
    from kbp_core.matio.deflate import compress

    output_file.write(HEADER.ljust(116) + bytes(8) + b"\x00\x01IM")
    for name in sorted(variables, key=lambda name: name == SUBSYSTEM):
        value, start = variables[name], output_file.tell()
        if name == SUBSYSTEM:
            output_file.seek(116)
            output_file.write(struct.pack("<Q", start))
            output_file.seek(start)
        if isinstance(value, Variable) and value.name == name:
            value.copy_to(output_file)
            continue
        try:
            parts = _encode_matrix(value, name)
        except OverflowError:
            raise OverflowError(name) from None
        output_file.write(bytes(8))
        chunks = (chunk for part in parts for chunk in (part if isinstance(part, _DeferredBytes) else [part]))
        output_file.writelines(compress(chunks, compression_level))
        end = output_file.tell()
        output_file.seek(start)
        output_file.write(struct.pack("<II", _COMPRESSED, end - start - 8))
        output_file.seek(end)
