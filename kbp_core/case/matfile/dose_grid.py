"""The dose on its calculation grid, stored in addition to the copy on the CT grid that matRad displays.

Reading that copy would interpolate a second time, which blurs gradients and lowers a target's D99.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbp_core.case.matfile.cubes import to_cube
from kbp_core.geometry.grid import Grid, Image
from kbp_core.matio.values import get_array, get_fields, get_number, get_numbers

DOSE_GRID_FIELD = "kbpDoseGrid"  # of `resultGUI`
_VERSION = 1
_TOLERANCE_GY = 1e-4  # in one fraction; far above rounding


def build_record(dose: Image, fractions: int) -> dict[str, Any]:
    """Build the record of one fraction's dose, as in `physicalDose`, and its axes."""
    cube = to_cube(dose.values / fractions).astype(np.float32, order="F")
    return {"version": _VERSION, "cube": cube, **dict(zip("xyz", dose.grid.axes_mm, strict=True))}


def read_record(stored: Any, ct_grid_dose: Image, fractions: float) -> Image:
    """Return the recorded total dose, or `ct_grid_dose` if the record is invalid or matRad has replaced the dose."""
    fields = get_fields(stored)
    grid, cube = Grid(*(get_numbers(fields.get(name)) for name in "xyz")), get_array(fields.get("cube"))
    if (
        get_number(fields.get("version")) != _VERSION
        or cube.ndim != 3
        or cube.transpose(2, 0, 1).shape != grid.shape
        or not all(len(axis) > 1 and (np.diff(axis) > 0).all() for axis in grid.axes_mm)
        or not np.isfinite(np.concatenate([cube.ravel(), *grid.axes_mm])).all()
    ):
        return ct_grid_dose
    dose = Image(grid, (cube.transpose(2, 0, 1) * fractions).astype(np.float32, order="C"))
    is_current = (
        np.abs(dose.resample(ct_grid_dose.grid).values - ct_grid_dose.values).max(initial=0)
        <= _TOLERANCE_GY * fractions
    )
    return dose if is_current else ct_grid_dose


class DeferredImage(Image):
    """An image whose grid and values both load on first use."""

    def __init__(self, load_image: Callable[[], Image]) -> None:
        self._load_image = load_image

    @cached_property
    def _image(self) -> Image:
        return self._load_image()

    @cached_property
    def grid(self) -> Grid:  # type: ignore[override]
        return self._image.grid

    @cached_property
    def values(self) -> NDArray[Any]:
        return self._image.values
