"""The directory format of the OpenKBP challenge (Babier et al., Med. Phys. 48, 5549, 2021).

Each CSV file lists flat indices into a 128 x 128 x 128 cube, whose axes point posterior, left and inferior.
`ct.csv` is not read: some patients lack it, and it may not cover the irradiated volume.
"""

import io
import re
from functools import partial
from pathlib import Path

import numpy as np

from kbp_core import limits
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.density import AIR_HU
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray, Mask
from kbp_core.geometry.shape import Shape

_CUBE_SIZE = 128
_SPACING, _BODY, _DOSE, _CT = "voxel_dimensions", "possible_dose_mask", "dose", "ct"
_SPACING_RANGE_MM = (0.1, 20)
_PADDING_VOXELS = 4  # of air around all structures, for margins
_FILE_BYTES = limits.SizeLimit(100_000_000, "bytes in a list of voxels")


def is_openkbp(directory: Path) -> bool:
    return directory.is_dir() and any(name in _find_csv_files(directory) for name in (_SPACING, _BODY))


def read_openkbp(directory: Path) -> Case:
    """Read one patient's directory.

    Parameters
    ----------
    directory
        Contains `voxel_dimensions.csv`, `possible_dose_mask.csv`, a file for each structure, and any dose.

    Returns
    -------
    Case
        Its CT is water inside `possible_dose_mask`, which is also the body. The CT and the dose share a grid,
        on which each structure's mask equals its file's voxels.

    Raises
    ------
    InputError
        If a required file is missing, or a file is malformed.
    """
    paths = {name: path for name, path in _find_csv_files(directory).items() if name != _CT}
    limits.check_limit(directory, len(paths), limits.STRUCTURES)
    for name in (_SPACING, _BODY):
        if name not in paths:
            raise InputError(f"{directory}: there is no {name}.csv, which an OpenKBP case needs. Add it.")
    spacing_mm = _read_spacing_mm(paths[_SPACING])
    voxels = {name: _read_mask_voxels(path) for name, path in paths.items() if name not in (_SPACING, _DOSE)}
    if not len(voxels[_BODY]):
        raise InputError(f"{paths[_BODY]}: it lists no voxel, so there is no body. Copy the file again.")
    dose_voxels, doses_gy = _read_dose(paths[_DOSE]) if _DOSE in paths else (voxels[_BODY][:0], None)

    indices = _convert_to_indices(np.concatenate([dose_voxels, *voxels.values()]))
    first, last = indices.min(axis=1) - _PADDING_VOXELS, indices.max(axis=1) + _PADDING_VOXELS
    grid = Grid(*(spacing_mm[axis] * np.arange(first[axis], last[axis] + 1) for axis in (2, 1, 0)))

    def build_volume(voxel_numbers: IntArray, values: FloatArray | bool = True) -> FloatArray | Mask:
        volume = np.zeros(grid.shape, np.asarray(values).dtype)
        volume[tuple(_convert_to_indices(voxel_numbers) - first[:, None])] = values
        return volume

    def load_shape(name: str) -> Shape:
        return Shape.from_mask(grid, build_volume(voxels[name]).astype(bool))

    return Case(
        structures=tuple(
            Structure(
                paths[name].stem, partial(load_shape, name), kind="DOSE_REGION" if name == _BODY else ""
            )
            for name in voxels
        ),
        ct=Image(grid, lambda: np.where(build_volume(voxels[_BODY]), np.int16(0), np.int16(AIR_HU))),
        dose=None if doses_gy is None else Image(grid, build_volume(dose_voxels, doses_gy)),
        diagnostics=(
            Diagnostic(
                "ct_not_read",
                "note",
                f"In an OpenKBP case, dose is calculated in water inside {_BODY}. Its CT is not read.",
            ),
        ),
        files=tuple(paths.values()),
    )


def _find_csv_files(directory: Path) -> dict[str, Path]:
    """Map the lower-case stem of each CSV file to its path."""
    paths: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*.[cC][sS][vV]")):
        if paths.setdefault(path.stem.lower(), path) != path:
            raise InputError(f"{path}: another file has this name in other letter case. Keep one of them.")
    return paths


def _convert_to_indices(voxel_numbers: IntArray) -> IntArray:
    """Convert OpenKBP's flat voxel numbers to (3, n) indices along z, y and x."""
    posterior, left, inferior = np.unravel_index(voxel_numbers, (_CUBE_SIZE,) * 3)
    return np.array([_CUBE_SIZE - 1 - inferior, posterior, left])


def _read_text(path: Path) -> str:
    try:
        limits.check_limit(path, path.stat().st_size, _FILE_BYTES)
        return path.read_text("utf-8-sig").replace('"', "").strip()
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Save it as CSV in UTF-8.") from None


def _read_spacing_mm(path: Path) -> FloatArray:
    """Read the voxel size along z, y and x."""
    try:
        posterior_mm, left_mm, inferior_mm = map(float, _read_text(path).replace(",", ".").split())
    except ValueError:
        posterior_mm = left_mm = inferior_mm = np.nan
    spacing_mm = np.array([inferior_mm, posterior_mm, left_mm])
    if not ((spacing_mm >= _SPACING_RANGE_MM[0]) & (spacing_mm <= _SPACING_RANGE_MM[1])).all():
        raise InputError(
            f"{path}: not a voxel's size. It must hold three lines, each a number of mm from "
            f"{_SPACING_RANGE_MM[0]} to {_SPACING_RANGE_MM[1]}."
        )
    return spacing_mm


def _read_rows(path: Path) -> tuple[IntArray, FloatArray]:
    """Read the voxel numbers and their values. A blank value is NaN."""
    header, _, text = _read_text(path).partition("\n")
    separator = header.lower().replace(" ", "").removesuffix("data")
    if separator not in (",", ";"):
        raise InputError(
            f"{path}: its first line is not ',data', as in OpenKBP's files. "
            "Restore that line or, if this is no structure or dose, move the file out of the directory."
        )
    if separator != ",":  # as spreadsheets save it where the comma is the decimal mark
        text = text.replace(",", ".").replace(separator, ",")
    text = re.sub(r"(?<! ) +\n", "\n", f"\n{text}\n")
    text = text.replace(",\n", ",nan\n").replace("\n,nan", "")  # blank values, and blank rows
    try:
        rows = (
            np.loadtxt(io.StringIO(text), delimiter=",", comments=None, ndmin=2)
            if text.strip()
            else np.empty((0, 2))
        )
        voxel_numbers, values = rows.T
    except ValueError:
        raise InputError(
            f"{path}: a line is not a voxel's number, a comma and its value, if any. Copy the file again."
        ) from None
    ordered = np.sort(voxel_numbers)
    if (
        not (
            (voxel_numbers >= 0)
            & (voxel_numbers < _CUBE_SIZE**3)
            & (voxel_numbers == np.floor(voxel_numbers))
        ).all()
        or (ordered[1:] == ordered[:-1]).any()
    ):
        raise InputError(
            f"{path}: its voxel numbers must be whole, from 0 to {_CUBE_SIZE**3 - 1}, and each listed once. "
            "A spreadsheet may have rounded them: copy the file again."
        )
    return voxel_numbers.astype(np.intp), values


def _read_mask_voxels(path: Path) -> IntArray:
    voxel_numbers, values = _read_rows(path)
    if not (np.isnan(values) | (values == 1)).all():
        raise InputError(
            f"{path}: it holds values, which a structure does not. "
            "Name it dose.csv if it is the dose, or move it out of the directory."
        )
    return voxel_numbers


def _read_dose(path: Path) -> tuple[IntArray, FloatArray]:
    voxel_numbers, doses_gy = _read_rows(path)
    if not len(voxel_numbers) or not (np.isfinite(doses_gy) & (doses_gy >= 0)).all():
        raise InputError(
            f"{path}: each line needs a dose of at least 0 Gy. Copy the file again, or remove it."
        )
    return voxel_numbers, doses_gy.astype(np.float32)
