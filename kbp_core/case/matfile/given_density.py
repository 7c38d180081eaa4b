"""The density cube that matRad uses instead of Hounsfield units if `useGivenEqDensityCube` is set."""

from pathlib import Path
from typing import Any

import numpy as np

from kbp_core.case.matfile.build import RECORD_FIELD
from kbp_core.case.matfile.cubes import CubeLayout
from kbp_core.domain.ct_checks import find_enclosed
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Image
from kbp_core.matio.values import get_array, get_fields, get_items, get_number

_MAX_DENSITY = 25.0


def read_given_density(
    path: Path, ct: dict[str, Any], pln: dict[str, Any], layout: CubeLayout
) -> tuple[Image | None, bool]:
    """Return `Case.given_density` and `Case.has_user_cube`.

    If `write_setup` converted the cube from `ct.cubeHU`, voxels that equal the conversion are NaN, so that
    another protocol's table or another body contour still takes effect.
    """
    if not (
        get_number(get_fields(pln.get("propDoseCalc")).get("useGivenEqDensityCube"))
        and get_items(ct.get("cube"))
    ):
        return None, False
    cube, table = get_array(get_items(ct["cube"])[0]), get_array(ct.get("hlut")).astype(float)
    is_pushed = RECORD_FIELD in pln and not get_number(get_fields(pln[RECORD_FIELD]).get("ownCube"))
    is_converted = is_pushed and "cubeHU" in ct and table.shape[1:] == (2,)
    cube_hu = get_array(get_items(ct["cubeHU"])[0]) if is_converted else cube

    def load_density() -> FloatArray:
        if cube.shape != layout.cube_shape or not 0 <= np.nanmin(cube) <= np.nanmax(cube) <= _MAX_DENSITY:
            raise InputError(
                f"{path}: invalid ct.cube: expected a relative electron density from 0 to {_MAX_DENSITY:g} for "
                "each CT voxel. Correct it in matRad, or set pln.propDoseCalc.useGivenEqDensityCube to 0."
            )
        density = layout.to_patient_order(cube).astype(np.float32, order="C")
        for plane, plane_hu in (
            zip(density, layout.to_patient_order(cube_hu), strict=True) if is_converted else ()
        ):
            plane[~find_enclosed(plane > 0) | (np.abs(plane - np.interp(plane_hu, *table.T)) < 1e-5)] = np.nan
        return density

    return Image(layout.grid, load_density), not is_converted
