"""The planning CT: resampling to an even grid, padding, water substitution and body segmentation."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image
from kbp_core.geometry.shape import Shape

AIR_HU = -1000
TISSUE_HU = -400
_WATER_PIXEL_MM = 1.5
_MAX_PADDING_MM = 300.0  # wider than any couch; bounds the memory for a stray contour


class SlicedImage(Image):
    """An image of which single slices can be read without loading `values`."""

    def __init__(
        self, grid: Grid, load_values: Callable[[], NDArray[Any]], load_slice: Callable[[int], NDArray[Any]]
    ) -> None:
        super().__init__(grid, load_values)
        self.load_slice = cache(load_slice)


def read_slice(image: Image, index: int) -> NDArray[Any]:
    """Return the values (y, x) of one slice."""
    return image.load_slice(int(index)) if isinstance(image, SlicedImage) else image.values[index]


def pad_grid(grid: Grid, shapes: Sequence[Shape]) -> Grid:
    """Extend an even `grid` in x and y by whole voxels until it holds `shapes`. Return it as is if it does."""
    axes_mm = list(grid.axes_mm)
    for n, step_mm in enumerate(grid.spacing_mm[:2]):
        first_mm, last_mm = axes_mm[n][[0, -1]]
        excess_mm = [(first_mm - shape.low_mm[n], shape.high_mm[n] - last_mm) for shape in shapes]
        before, after = np.ceil(
            np.max([(0, 0), *excess_mm], axis=0).clip(max=_MAX_PADDING_MM) / step_mm - 0.6
        )
        before_mm, after_mm = step_mm * np.arange(-before, 0), step_mm * np.arange(1, after + 1)
        axes_mm[n] = np.r_[first_mm + before_mm, axes_mm[n], last_mm + after_mm]
    padded = Grid(*axes_mm)
    return grid if padded.shape == grid.shape else padded


def pad_with_air(ct: Image, grid: Grid) -> Image:
    """Return `ct` on `grid`, which `pad_grid` made from its own."""
    if grid is ct.grid:
        return ct
    pairs = zip(grid.axes_mm[::-1], ct.grid.axes_mm[::-1], strict=True)
    widths = [(int((new < old[0]).sum()), int((new > old[-1]).sum())) for new, old in pairs]
    return Image(grid, lambda: np.pad(ct.values, widths, constant_values=AIR_HU))


def resample_to_even_grid(ct: Image) -> Image:
    """Resample each unevenly spaced axis at its finest spacing, since matRad has one spacing per axis."""
    if ct.grid.is_even:
        return ct
    grid = Grid(*map(_create_even_axis_mm, ct.grid.axes_mm))
    return Image(grid, lambda: ct.resample(grid).values)


def create_water_ct(body: Shape, grid: Grid | None = None) -> Image:
    """Create a CT of water inside the body and air around it."""
    if grid is None:
        if len(body.z_mm) < 2:
            raise InputError(
                "The body is contoured on one slice only. Add the CT, or choose another contour with "
                '`mapping={"body": "NAME"}`.'
            )
        box = Grid.from_bounds(
            body.low_mm - 4 * _WATER_PIXEL_MM, body.high_mm + 4 * _WATER_PIXEL_MM, _WATER_PIXEL_MM
        )
        grid = Grid(box.x_mm, box.y_mm, _create_even_axis_mm(body.z_mm))
    return Image(grid, lambda: np.where(body.rasterize(grid), np.int16(0), np.int16(AIR_HU)))


def extract_body_outline(ct: Image) -> Shape:
    """Segment the largest connected tissue region, with cavities filled and without the couch's thin shell."""
    from scipy import ndimage

    stride = max(1, round(2 / ct.grid.spacing_mm[0]))
    tissue = ndimage.binary_opening(ct.values[:, ::stride, ::stride] > TISSUE_HU, np.ones((1, 3, 3), bool))
    labels, _ = ndimage.label(tissue)
    largest = labels == 1 + np.bincount(labels.ravel(), minlength=2)[1:].argmax()
    filled = np.array([ndimage.binary_fill_holes(plane) for plane in largest])
    return Shape.from_mask(Grid(ct.grid.x_mm[::stride], ct.grid.y_mm[::stride], ct.grid.z_mm), filled)


def _create_even_axis_mm(axis_mm: FloatArray) -> FloatArray:
    steps_mm = np.diff(axis_mm)
    if np.ptp(steps_mm) < 1e-6:
        return axis_mm
    # Steps that differ only by rounding keep their number: the smallest would add slices to a long CT.
    step_mm = max(steps_mm[steps_mm < steps_mm.min() + 0.11].mean(), min(np.median(steps_mm), 1.0))
    return np.linspace(axis_mm[0], axis_mm[-1], round((axis_mm[-1] - axis_mm[0]) / step_mm) + 1)
