"""The Python representation of MATLAB values, for all MAT versions.

Text is `str`, a scalar struct a `dict`, a cell an object array, and a numeric array an array of MATLAB's
shape. A file's values are `LazyValue`s until loaded, so unused ones are not decoded and are copied unchanged.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

CLASS_DTYPES = {
    "double": "f8",
    "single": "f4",
    "int8": "i1",
    "uint8": "u1",
    "int16": "i2",
    "uint16": "u2",
    "int32": "i4",
    "uint32": "u4",
    "int64": "i8",
    "uint64": "u8",
}


class LazyValue(ABC):
    """A value that has not been decoded yet."""

    @abstractmethod
    def load(self) -> Any:
        """Decode the outermost level, whose children stay lazy. Return None for a MATLAB object."""

    def get_field_names(self) -> list[str]:
        """Return a struct's field names without loading the fields."""
        return list(get_fields(self))


@dataclass(frozen=True)
class StructArray:
    """A non-scalar struct array. Each field lists its values in column-major order."""

    shape: tuple[int, ...]
    columns: dict[str, list[Any]]


@dataclass(frozen=True)
class Doubles:
    """An array that MATLAB loads as doubles, stored as `dtype` and computed in chunks while it is written.

    `iter_chunks` yields all values in column-major order, as row-major arrays. It may reuse one buffer.
    """

    shape: tuple[int, ...]
    dtype: type[np.number[Any]]
    iter_chunks: Callable[[], Iterable[NDArray[Any]]]


def load_value(value: Any) -> Any:
    return value.load() if isinstance(value, LazyValue) else value


def create_cell(values: Sequence[Any], shape: tuple[int, ...] | None = None) -> NDArray[np.object_]:
    """Create a cell array of `shape` (default: one row), filled in column-major order."""
    return np.fromiter(values, object, len(values)).reshape(shape or (1, len(values)), order="F")


def is_cell(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def get_items(value: Any) -> list[Any]:
    """Return the entries of a cell or struct array, [] for an empty array, and else `[value]`."""
    value = load_value(value)
    if isinstance(value, StructArray):
        return [
            dict(zip(value.columns, row, strict=True)) for row in zip(*value.columns.values(), strict=True)
        ]
    if is_cell(value):
        return list(value.ravel(order="F"))
    return [] if isinstance(value, np.ndarray) and not value.size else [value]


def get_fields(value: Any) -> dict[str, Any]:
    """Return a copy of a scalar struct's fields, or {} for any other value."""
    value = load_value(value)
    return dict(value) if isinstance(value, dict) else {}


def get_text(value: Any) -> str:
    """Return the text of a string or a one-element cell, or "" for any other value."""
    entries = get_items(value)
    value = load_value(entries[0]) if len(entries) == 1 else None
    return value if isinstance(value, str) else ""


def get_array(value: Any) -> NDArray[Any]:
    """Return a real array in MATLAB's shape, or an empty array for any other value."""
    value = load_value(value)
    if isinstance(value, int | float) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
        return np.asarray(value)
    return np.empty((0, 0))


def get_numbers(value: Any) -> NDArray[np.float64]:
    return get_array(value).ravel(order="F").astype(float)


def get_number(value: Any) -> float | None:
    """Return the value of a finite real scalar, or None for any other value."""
    numbers = get_numbers(value)
    return float(numbers[0]) if len(numbers) == 1 and np.isfinite(numbers[0]) else None
