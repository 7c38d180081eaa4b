"""Reading of a matRad file's CT and structures."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from kbp_core import limits
from kbp_core.case.matfile.build import MATERIAL_FIELD, RECORD_FIELD
from kbp_core.case.matfile.contours import load_contour_field, read_shape
from kbp_core.case.matfile.cubes import CubeLayout
from kbp_core.case.matfile.given_density import read_given_density
from kbp_core.case.matfile.read_dose import read_dose
from kbp_core.case.matfile.read_plan import read_plan, read_radiation_type
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.density import SlicedImage
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape
from kbp_core.matio.storage import open_variables, translate_decode_errors
from kbp_core.matio.values import (
    StructArray,
    get_array,
    get_fields,
    get_items,
    get_number,
    get_numbers,
    get_text,
    is_cell,
    load_value,
)

OPTIMIZATION_KIND = "CONTROL"  # DICOM's type for a structure that only steers the optimiser
_MAX_ABS_HU = 1e6
_CLASS_NAME = re.compile(r"[A-Za-z]\w*(\.[A-Za-z]\w*)*", re.ASCII)
# (HU, relative electron density) that matRad assumes where a file has no table of its own
_DEFAULT_HLUT = ((-999, 0.001), (-90, 0.95), (-45, 0.99), (0, 1), (100, 1.095), (350, 1.199), (3000, 2.505))


def read_matfile(path: Path) -> Case:
    """Read a matRad file of MAT version 5, 7 or 7.3.

    Parameters
    ----------
    path
        A file with `ct` and `cst`, and optionally `pln` and `resultGUI`.

    Returns
    -------
    Case
        Has a structure for each row of `cst`, and the first phase of a 4D CT. Voxels and contours load on
        first use.

    Raises
    ------
    InputError
        If the file is corrupt, is not a matRad case, or exceeds the size limits.
    """
    diagnostics: list[Diagnostic] = []
    with open_variables(path) as variables, translate_decode_errors(path):
        if missing := [name for name in ("ct", "cst") if name not in variables]:
            raise InputError(
                f"{path} is not a matRad case: it has no {' and no '.join(missing)}. "
                "Save it from matRad with both ct and cst."
            )
        ct = get_fields(variables["ct"])
        layout = read_layout(path, ct)
        if (phase_count := len(get_items(ct.get("cubeHU", ct.get("cube"))))) > 1:
            diagnostics.append(
                Diagnostic(
                    "ct_first_phase_used", "note", f"The CT has {phase_count} phases; the first is used."
                )
            )
        if get_number(get_fields(ct.get(RECORD_FIELD)).get("water")):
            diagnostics.append(
                Diagnostic(
                    "ct_is_water", "note", "This file's CT is not the patient's: it is water inside the body."
                )
            )
        structures = tuple(
            _read_structure(path, row, layout) for row in read_cst_rows(path, variables["cst"])
        )
        position = get_text(get_fields(ct.get("dicomInfo")).get("PatientPosition")).strip() or "HFS"
        pln = get_fields(variables.get("pln"))
        plan = read_plan(path, pln, position, layout.grid, diagnostics)
        given_density, has_user_cube = read_given_density(path, ct, pln, layout)
        is_total = get_text(pln.get("doseConvention")) == "total"
        dose = read_dose(path, variables.get("resultGUI"), layout, plan, diagnostics, is_total=is_total)
        return Case(
            structures,
            ct=_read_ct_image(path, ct, layout),
            plan=plan,
            dose=dose.image,
            dose_doubt=dose.caveat,
            dose_needs_fractions=dose.needs_fractions,
            position=position,
            diagnostics=tuple(diagnostics),
            files=(path,),
            matrad_file=path,
            given_density=given_density,
            has_user_cube=has_user_cube,
            radiation_type=read_radiation_type(pln, plan, variables.get("resultGUI")),
        )


def read_layout(path: Path, ct: dict[str, Any]) -> CubeLayout:
    """Read and validate the axes of `ct`. Missing axes are computed as matRad computes them."""
    cube = _get_first_cube(ct)
    shape = get_numbers(ct.get("cubeDim")) if "cubeDim" in ct else np.array(cube.shape)
    if len(shape) != 3 or not np.all(np.isfinite(shape) & (shape >= 2)):
        raise InputError(
            f"{path}: ct is not a cube of at least 2 x 2 x 2 voxels. Save the case again from matRad."
        )
    rows, columns, slices = (int(size) for size in shape)
    limits.check_limit(path, rows * columns * slices, limits.VOXELS)
    limits.check_limit(path, max(shape), limits.SLICES)
    if cube.size and cube.shape != (rows, columns, slices):
        raise InputError(f"{path}: ct.cubeDim is not the size of the CT, {cube.shape}. Correct it in matRad.")
    counts = columns, rows, slices
    steps_mm = [get_number(get_fields(ct.get("resolution")).get(name)) for name in "xyz"]
    axes_mm = [get_numbers(ct.get(name)) for name in "xyz"]
    if not all(map(len, axes_mm)):
        steps = np.array(steps_mm, float)
        if not np.all(steps > 0):
            raise InputError(f"{path}: ct.resolution needs a positive x, y and z in mm. Set them in matRad.")
        first_mm = get_numbers(get_fields(ct.get("dicomInfo")).get("ImagePositionPatient"))
        first_mm = first_mm if len(first_mm) == 3 else -np.array(counts) / 2 * steps
        axes_mm = [
            first + step * np.arange(n) for first, step, n in zip(first_mm, steps, counts, strict=True)
        ]
    for name, axis, n, step_mm in zip("xyz", axes_mm, counts, steps_mm, strict=True):
        gaps_mm = np.diff(axis)
        if len(axis) != n or not np.isfinite(axis).all() or not (np.all(gaps_mm > 0) or np.all(gaps_mm < 0)):
            raise InputError(
                f"{path}: ct.{name} is not {n} positions in order. Correct it in matRad, or remove it."
            )
        limits.check_limit(path, np.abs(axis).max(), limits.DISTANCE_MM)
        if (
            step_mm
            and np.ptp(gaps_mm) < 0.05
            and not np.isclose(abs(gaps_mm.mean()), abs(step_mm), rtol=0.01)
        ):
            raise InputError(
                f"{path}: ct.{name} has steps of {abs(gaps_mm.mean()):g} mm, but ct.resolution.{name} is "
                f"{step_mm:g}. Correct the wrong one in matRad."
            )
    return CubeLayout(tuple(axes_mm))


def _get_first_cube(ct: dict[str, Any]) -> np.ndarray:
    return get_array(next(iter(get_items(ct.get("cubeHU", ct.get("cube")))), None))


def _read_ct_image(path: Path, ct: dict[str, Any], layout: CubeLayout) -> Image | None:
    cube, is_density = _get_first_cube(ct), "cubeHU" not in ct
    if not cube.size:
        return None
    table = get_array(ct["hlut"]) if is_density and "hlut" in ct else np.array(_DEFAULT_HLUT)
    if (
        table.ndim != 2
        or table.shape[1] != 2
        or len(table) < 2
        or np.any(np.diff(table.astype(float), axis=0) < 0)
    ):
        raise InputError(f"{path}: ct.hlut cannot turn the densities back into HU. Add ct.cubeHU in matRad.")

    def load_values_hu(index: int | slice = slice(None)) -> np.ndarray:
        values = layout.to_patient_order(cube)[index]
        values = np.interp(values, table[:, 1], table[:, 0]) if is_density else values
        if np.fmin.reduce(values, None) < -_MAX_ABS_HU or np.fmax.reduce(values, None) > _MAX_ABS_HU:
            raise InputError(
                f"{path}: ct.cubeHU holds values that are not Hounsfield units. Correct it in matRad."
            )
        # matRad's resampling leaves NaN beyond the scanned field.
        return np.nan_to_num(values.astype(np.float32, order="C"), copy=False, nan=-1000)

    return SlicedImage(layout.grid, load_values_hu, load_values_hu)


def read_cst_rows(path: Path, stored: Any) -> list[list[Any]]:
    """Read and validate the rows of `cst`, each padded to at least six entries."""
    cst = load_value(stored)
    if not is_cell(cst) or cst.ndim != 2 or (cst.size and cst.shape[1] < 4):
        raise InputError(f"{path}: cst is not matRad's table of structures. Save the case again from matRad.")
    limits.check_limit(path, len(cst), limits.STRUCTURES)
    rows = [[*row, *[np.empty((0, 0))] * (6 - len(row))] for row in cst]
    for row in rows:
        if not all(_CLASS_NAME.fullmatch(get_text(name)) for name in _iter_class_names(row[5])):
            raise InputError(
                f"{path}: an objective of {get_text(row[1])!r} has a className that is not a plain class name. "
                "matRad would run it as code, so do not open this file there. Ask for a clean copy."
            )
    return rows


def _iter_class_names(value: Any) -> Iterator[Any]:
    value = load_value(value)
    if isinstance(value, dict):
        if "className" in value:
            yield value["className"]
    elif is_cell(value) or isinstance(value, StructArray):
        for entry in get_items(value):
            yield from _iter_class_names(entry)


def _read_structure(path: Path, row: list[Any], layout: CubeLayout) -> Structure:
    name = get_text(row[1])
    indices = load_value(next(iter(get_items(row[3])), np.empty(0)))
    if not (isinstance(indices, np.ndarray) and indices.dtype.kind in "iuf") or (
        indices.size
        and not (
            indices.min() >= 1
            and indices.max() <= np.prod(layout.cube_shape)
            and np.all(np.floor(indices) == indices)
        )
    ):
        raise InputError(
            f"{path}: the voxels of {name!r} are not indices into the CT. Check that cst belongs to ct."
        )
    contour_field = load_contour_field(row[4])
    material = get_fields(get_fields(row[4]).get(MATERIAL_FIELD))
    kind = get_text(material.get("kind")) or ("TARGET" if get_text(row[2]) == "TARGET" else "OAR")
    if RECORD_FIELD in get_fields(row[4]):  # an earlier push derived it for its objectives
        kind = OPTIMIZATION_KIND
    return Structure(
        name,
        partial(_load_shape, layout, indices, contour_field),
        kind=kind,
        density=get_number(material.get("density")),
    )


def _load_shape(layout: CubeLayout, indices: np.ndarray, contour_field: dict[str, Any]) -> Shape:
    return read_shape(contour_field, layout.grid, layout.build_mask(indices))
