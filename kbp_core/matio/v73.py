"""Reader for the HDF5 format of `save -v7.3`. There is no writer, because Octave cannot open this format."""

import math
from typing import Any

import h5py
import numpy as np

from kbp_core import limits
from kbp_core.matio.values import CLASS_DTYPES, LazyValue, StructArray, create_cell


def _read_dataset(dataset: h5py.Dataset) -> np.ndarray:
    """Read `dataset` in MATLAB's axis order."""
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} points to another file")
    limits.require_within_limit(dataset.size, limits.ENTRIES if dataset.dtype == object else limits.VOXELS)
    limits.require_within_limit(dataset.nbytes, limits.FILE_BYTES)
    data = np.atleast_2d(dataset[()])
    return (data["real"] + 1j * data["imag"] if data.dtype.names else data).T


def _get_matlab_class(item: h5py.HLObject) -> str:
    return np.bytes_(item.attrs.get("MATLAB_class", b"")).decode()


def _get_members(group: h5py.Group) -> dict[str, Any]:
    declared_names = [name.tobytes().decode() for name in group.attrs.get("MATLAB_fields", ())]
    names = [name for name in dict.fromkeys([*declared_names, *group]) if not name.startswith("#")]
    return {name: group[name] for name in names if isinstance(group.get(name, getlink=True), h5py.HardLink)}


class Hdf5Value(LazyValue):
    """A group or dataset of an open file."""

    def __init__(self, item: h5py.HLObject) -> None:
        self._item = item

    def load(self) -> Any:
        item, kind = self._item, _get_matlab_class(self._item)
        if kind not in (*CLASS_DTYPES, "logical", "char", "cell", "struct", "canonical empty"):
            return None
        if isinstance(item, h5py.Group):
            return self._load_sparse() if "MATLAB_sparse" in item.attrs else self._load_struct()
        if item.attrs.get("MATLAB_empty"):
            shape = tuple(int(size) for size in _read_dataset(item).ravel())
            shape = (0, 0) if math.prod(shape) else shape
            if kind == "struct":
                return StructArray(shape, {})
            dtype = {"cell": "O", "logical": "?", **CLASS_DTYPES}.get(kind, "f8")
            return "" if kind == "char" else np.empty(shape, dtype)
        data = _read_dataset(item)
        if kind == "cell":
            return create_cell(self._resolve_references(data), data.shape)
        if kind == "char" and data.size == data.shape[1]:
            return data.astype("<u2").tobytes().decode("utf-16-le", "replace")
        if kind == "char":
            return data.astype("u4").view("U1")
        return data.astype(bool) if kind == "logical" else data

    def _resolve_references(self, references: np.ndarray) -> list["Hdf5Value"]:
        file = self._item.file
        return [Hdf5Value(file[reference]) for reference in references.ravel(order="F")]

    def _load_struct(self) -> dict[str, "Hdf5Value"] | StructArray:
        members = _get_members(self._item)
        if not members or any(map(_get_matlab_class, members.values())):
            return {name: Hdf5Value(member) for name, member in members.items()}
        # In a struct array, each field is a dataset of references without a class of its own.
        columns = {name: self._resolve_references(_read_dataset(member)) for name, member in members.items()}
        return StructArray(next(iter(members.values())).shape[::-1], columns)

    def _load_sparse(self) -> Any:
        from scipy.sparse import csc_array

        group = self._item
        data, rows, starts = (
            _read_dataset(group[n]).ravel() if n in group else np.empty(0, int) for n in ("data", "ir", "jc")
        )
        shape = int(group.attrs["MATLAB_sparse"]), len(starts) - 1
        dtype = bool if _get_matlab_class(group) == "logical" else np.result_type(data, float)
        return csc_array((data, rows, starts), shape, dtype=dtype)


def read_variables(file: h5py.File) -> dict[str, LazyValue]:
    return {name: Hdf5Value(member) for name, member in _get_members(file).items()}


def load_recursively(value: Any, name: str, dropped_names: list[str]) -> Any:
    """Load `value` at every depth. MATLAB objects become [], and their names are appended to `dropped_names`."""
    if isinstance(value, Hdf5Value) and (value := value.load()) is None:
        dropped_names.append(name)
        return np.empty((0, 0))
    if isinstance(value, dict):
        return {key: load_recursively(entry, f"{name}.{key}", dropped_names) for key, entry in value.items()}
    if isinstance(value, StructArray):
        columns = value.columns.items()
        return StructArray(
            value.shape,
            {k: [load_recursively(e, f"{name}.{k}", dropped_names) for e in c] for k, c in columns},
        )
    if isinstance(value, np.ndarray) and value.dtype == object:
        return create_cell(
            [load_recursively(entry, name, dropped_names) for entry in value.ravel(order="F")], value.shape
        )
    return value
