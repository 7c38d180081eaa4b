"""Solids defined by implicit fields, from which the contours and CT of synthetic patients are generated."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kbp_core.domain.case import Case, Structure
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.jit import kernel

ImplicitField = Callable[[FloatArray, FloatArray, FloatArray], FloatArray]
Organ = tuple[
    str, str, "Solid", float
]  # a structure's name, its kind, its solid, and the contouring step in mm
Tissue = tuple["Solid", Sequence[tuple[float, int]]]  # a solid, and its layers as (depth in mm, HU)

FAT_HU, MUSCLE_HU, AIR_HU = -100, 45, -1000
BONE_LAYERS = ((0.0, 700), (3.0, 220))  # cortex, then marrow
_FAR_MM = 20.0  # beyond this distance, a solid does not affect another's surface


@dataclass(frozen=True, eq=False)
class Solid:
    """The region where `field(x, y, z)` is negative. Near the surface, the field approximates the distance in mm.

    The field takes ascending axes that broadcast to (z, y, x). `low_mm` and `high_mm` are the bounding box.
    """

    field: ImplicitField
    low_mm: FloatArray
    high_mm: FloatArray

    def sample_field(self, grid: Grid) -> FloatArray:
        """Evaluate the field on `grid`, as (z, y, x)."""
        return self.field(*_broadcast_axes(grid))

    def sample_near(
        self, x: FloatArray, y: FloatArray, z: FloatArray, margin_mm: float = _FAR_MM
    ) -> tuple[tuple[slice, ...], FloatArray]:
        """Return the slices (z, y, x) of the axes within `margin_mm` of the bounding box, and the field there."""
        bounds = zip((x, y, z), self.low_mm - margin_mm, self.high_mm + margin_mm, strict=True)
        i, j, k = (slice(*axis.ravel().searchsorted((low, high))) for axis, low, high in bounds)
        return (k, j, i), self.field(x[:, :, i], y[:, j], z[k])

    def create_grid(self, pixel_mm: float, slice_mm: float) -> Grid:
        """Create a grid that just covers the solid, with voxel centres at multiples of the spacing."""
        steps_mm = (pixel_mm, pixel_mm, slice_mm)
        bounds = zip(
            np.floor(self.low_mm / steps_mm), np.ceil(self.high_mm / steps_mm), steps_mm, strict=True
        )
        return Grid(*(np.arange(first, last + 1) * step_mm for first, last, step_mm in bounds))

    def subtract(self, other: "Solid", *, gap_mm: float = 1.0, round_mm: float = 4.0) -> "Solid":
        """Remove `other` and a gap of `gap_mm` around it, rounding the edges over `round_mm`."""

        def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
            values = self.field(x, y, z)
            box, other_values = other.sample_near(x, y, z)
            values[box] = -_compute_smooth_minimum(-values[box], other_values - gap_mm, round_mm)
            return values

        return Solid(evaluate_field, self.low_mm, self.high_mm)

    def intersect(self, other: "Solid", *, round_mm: float = 4.0) -> "Solid":
        """Return the part inside `other`, rounding the edges over `round_mm`."""

        def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
            return -_compute_smooth_minimum(-self.field(x, y, z), -other.field(x, y, z), round_mm)

        return Solid(
            evaluate_field, np.maximum(self.low_mm, other.low_mm), np.minimum(self.high_mm, other.high_mm)
        )

    def perturb_surface(self, rng: np.random.Generator, *, height_mm: float, wavelength_mm: float) -> "Solid":
        """Displace the surface by smooth random waves of amplitude at most `height_mm`."""
        wavenumbers = (2 * np.pi / wavelength_mm * rng.uniform(0.5, 1.3, (3, 3))).tolist()
        phases = rng.uniform(0, 2 * np.pi, (3, 3)).tolist()

        def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
            values = self.field(x, y, z)
            for (a, b, c), (p, q, r) in zip(wavenumbers, phases, strict=True):
                values = values + height_mm / 3 * np.sin(a * x + p) * np.sin(b * y + q) * np.sin(c * z + r)
            return values

        return Solid(evaluate_field, self.low_mm - height_mm, self.high_mm + height_mm)

    def expand(self, margin_mm: float, *, posterior_mm: float | None = None) -> "Solid":
        """Add an isotropic `margin_mm`. `posterior_mm`, if given, replaces it in the posterior direction."""
        back_mm = margin_mm if posterior_mm is None else posterior_mm

        def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
            x_mm, y_mm, z_mm = (axis.ravel().astype(float) for axis in (x, y, z))
            distances_mm = _compute_distances_mm(
                self._sample_surface_mm(min(1.5, margin_mm / 5)),
                x_mm,
                y_mm,
                z_mm,
                margin_mm,
                margin_mm / back_mm,
            )
            return np.where(self.field(x, y, z) < 0, -margin_mm, distances_mm - margin_mm)

        return Solid(evaluate_field, self.low_mm - margin_mm, self.high_mm + max(margin_mm, back_mm))

    def _sample_surface_mm(self, step_mm: float) -> FloatArray:
        """Return the points (n, 3) where the surface crosses the lines of a grid with spacing `step_mm`."""
        grid = self.create_grid(step_mm, step_mm)
        values = self.sample_field(grid)
        crossings = []
        for axis in range(3):
            indices = np.flatnonzero(np.diff(values < 0, axis=2 - axis, append=False))
            next_indices = indices + (1, grid.shape[2], grid.shape[2] * grid.shape[1])[axis]
            points_mm = grid.get_points_mm(indices)
            points_mm[:, axis] += (
                step_mm * values.flat[indices] / (values.flat[indices] - values.flat[next_indices])
            )
            crossings.append(points_mm)
        return np.concatenate(crossings)


@kernel()
def _compute_distances_mm(
    points_mm: FloatArray,
    x_mm: FloatArray,
    y_mm: FloatArray,
    z_mm: FloatArray,
    margin_mm: float,
    posterior_scale: float,
) -> FloatArray:
    """Compute the distance (z, y, x) to the nearest point, scaled posteriorly and capped at `margin_mm` + 3."""
    max_square = (margin_mm + 3.0) ** 2
    squares = np.full((len(z_mm), len(y_mm), len(x_mm)), max_square)
    for p in range(len(points_mm)):
        for k in range(len(z_mm)):
            axial_square = (z_mm[k] - points_mm[p, 2]) ** 2
            if axial_square >= max_square:
                continue
            for j in range(len(y_mm)):
                dy = y_mm[j] - points_mm[p, 1]
                sagittal_square = axial_square + (dy * posterior_scale if dy > 0 else dy) ** 2
                if sagittal_square < max_square:
                    for i in range(len(x_mm)):
                        squares[k, j, i] = min(
                            squares[k, j, i], sagittal_square + (x_mm[i] - points_mm[p, 0]) ** 2
                        )
    return np.sqrt(squares)


def _broadcast_axes(grid: Grid) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the grid's x, y and z axes as float32 arrays that broadcast to (z, y, x)."""
    x, y, z = (axis.astype(np.float32) for axis in grid.axes_mm)
    return x[None, None, :], y[None, :, None], z[:, None, None]


def _compute_smooth_minimum(a: FloatArray, b: FloatArray, round_mm: float) -> FloatArray:
    """Return the minimum of two fields, blended where they differ by less than `round_mm`."""
    if not round_mm:
        return np.minimum(a, b)
    return np.minimum(a, b) - np.maximum(round_mm - np.abs(a - b), 0) ** 2 / (4 * round_mm)


def unite_solids(*solids: Solid, round_mm: float = 0.0) -> Solid:
    """Return the union of `solids`, rounding concave edges over about `round_mm`."""

    def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
        values = np.full((z.size, y.size, x.size), _FAR_MM, np.float32)
        for solid in solids:
            box, solid_values = solid.sample_near(x, y, z)
            values[box] = _compute_smooth_minimum(values[box], solid_values, round_mm)
        return values

    low_mm, high_mm = np.min([s.low_mm for s in solids], 0), np.max([s.high_mm for s in solids], 0)
    return Solid(evaluate_field, low_mm - round_mm / 2, high_mm + round_mm / 2)


def create_ellipsoid(centre_mm: ArrayLike, radii_mm: ArrayLike, axes: FloatArray | None = None) -> Solid:
    """Create an ellipsoid whose radii lie along the rows of the rotation matrix `axes` (default: x, y and z)."""
    centre, radii = np.asarray(centre_mm, float), np.broadcast_to(np.asarray(radii_mm, float), 3)
    rows = (np.eye(3) if axes is None else axes) / radii[:, None]

    def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
        offsets = [axis - c for axis, c in zip((x, y, z), centre.tolist(), strict=True)]
        squares = [
            sum(w * d for w, d in zip(row, offsets, strict=True) if w) ** 2 + 1e-9 for row in rows.tolist()
        ]
        level = np.sqrt(sum(squares))
        slope = np.sqrt(sum(s / r**2 for s, r in zip(squares, radii.tolist(), strict=True)))
        return level * (level - 1) / slope

    half_mm = np.linalg.norm(rows * radii[:, None] ** 2, axis=0)
    return Solid(evaluate_field, centre - half_mm, centre + half_mm)


def create_rotation_matrix(
    *, pitch_deg: float = 0.0, yaw_deg: float = 0.0, roll_deg: float = 0.0
) -> FloatArray:
    """Create a matrix whose rows are the rotated axes.

    Pitch is about x (superior moves posteriorly), yaw is about z (left moves posteriorly), and roll is about
    y.
    """
    axes = np.eye(3)
    for (i, j), angle in zip(
        ((2, 1), (0, 1), (0, 2)), np.radians([pitch_deg, yaw_deg, roll_deg]), strict=True
    ):
        plane_rotation = np.eye(3)
        plane_rotation[[i, i, j, j], [i, j, i, j]] = (
            np.cos(angle),
            np.sin(angle),
            -np.sin(angle),
            np.cos(angle),
        )
        axes = axes @ plane_rotation
    return axes


def create_tube(*knots_mm: Sequence[float]) -> Solid:
    """Create a tube with rounded ends through two or more knots, each (x, y, z, radius)."""

    def create_segment(ends: FloatArray) -> Solid:
        (x0, y0, z0, radius), (a, b, c, widening) = ends[0].tolist(), (ends[1] - ends[0]).tolist()
        scale = 1 / (a * a + b * b + c * c)

        def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
            dx, dy, dz = x - x0, y - y0, z - z0
            t = np.clip(dx * (a * scale) + dy * (b * scale) + dz * (c * scale), 0, 1)
            return np.sqrt((dx - t * a) ** 2 + (dy - t * b) ** 2 + (dz - t * c) ** 2) - (
                radius + t * widening
            )

        return Solid(evaluate_field, (ends[:, :3] - ends[:, 3:]).min(0), (ends[:, :3] + ends[:, 3:]).max(0))

    return unite_solids(*(create_segment(np.array(ends, float)) for ends in pairwise(knots_mm)))


def create_loft(*sections_mm: Sequence[float], squareness: float = 2.0) -> Solid:
    """Create a flat-ended solid through ascending axial sections, each (z, x, y, radius in x, radius in y).

    The sections are superellipses with the exponent `squareness`; 2 gives ellipses.
    """
    knots = np.array(sections_mm, float)
    bottom_mm, top_mm = knots[[0, -1], 0].tolist()
    # Averaging shifted copies of the polyline rounds its corners without overshooting.
    shifts_mm = np.linspace(-0.5, 0.5, 9) * np.diff(knots[:, 0]).min()

    def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
        cx, cy, a, b = (
            np.interp(z[..., None] + shifts_mm, knots[:, 0], values).mean(-1).astype(np.float32)
            for values in knots.T[1:]
        )
        level = (np.abs((x - cx) / a) ** squareness + np.abs((y - cy) / b) ** squareness) ** (1 / squareness)
        axial_distance = np.maximum(bottom_mm - z, z - top_mm)
        # The steep slope preserves the size and the interior depth of the last slices at a flat end.
        return np.maximum((level - 1) * np.sqrt(a * b), 1000 * axial_distance)

    low_mm, high_mm = (knots[:, 1:3] - knots[:, 3:]).min(0), (knots[:, 1:3] + knots[:, 3:]).max(0)
    return Solid(evaluate_field, np.append(low_mm, bottom_mm), np.append(high_mm, top_mm))


def sample_log_normal(
    rng: np.random.Generator, median: float, log_sd: float, low: float, high: float
) -> float:
    """Sample a log-normal distribution truncated to [`low`, `high`], by rejection."""
    while not low <= (value := float(rng.lognormal(np.log(median), log_sd))) <= high:
        pass
    return value


def create_case(
    organs: Sequence[Organ],
    tissues: Callable[[], Sequence[Tissue]],
    *,
    origin_mm: FloatArray,
    pixel_mm: float,
    slice_mm: float,
) -> Case:
    """Create a case whose contours and CT are computed on first use.

    Parameters
    ----------
    organs
        (name, kind, solid, contouring step in mm) for each structure, the body first.
    tissues
        Returns the tissues, which are rendered in order over the body's skin and fat.
    origin_mm
        The patient coordinates of the solids' origin.
    pixel_mm, slice_mm
        The CT's spacing.

    Returns
    -------
    Case
        The case, without a plan or a dose.

    Raises
    ------
    InputError
        If `pixel_mm` or `slice_mm` is outside 0.5 to 10 mm.
    """
    if not (0.5 <= pixel_mm <= 10 and 0.5 <= slice_mm <= 10):
        raise InputError(
            f"Invalid pixel_mm = {pixel_mm} or slice_mm = {slice_mm}: expected 0.5 to 10 mm for both."
        )
    body = organs[0][2]
    padding_mm = np.array([10.0, 10.0, -slice_mm])  # the scan ends inside the patient
    ct_grid = Solid(body.field, body.low_mm - padding_mm, body.high_mm + padding_mm).create_grid(
        pixel_mm, slice_mm
    )

    def translate_grid(grid: Grid) -> Grid:
        return Grid(*(axis + shift for axis, shift in zip(grid.axes_mm, origin_mm, strict=True)))

    def contour_solid(solid: Solid, step_mm: float) -> Shape:
        grid = solid.create_grid(step_mm, slice_mm)
        grid = Grid(grid.x_mm, grid.y_mm, np.intersect1d(grid.z_mm, ct_grid.z_mm))
        return Shape.from_field(translate_grid(grid), solid.sample_field(grid))

    def render_ct() -> NDArray[np.int16]:
        body_field = body.sample_field(ct_grid)
        hu = np.where(body_field < -2, np.int16(FAT_HU), np.int16(MUSCLE_HU))
        for solid, layers in tissues():
            box, values = solid.sample_near(*_broadcast_axes(ct_grid), 0)
            for depth_mm, value_hu in layers:
                hu[box][values < -depth_mm] = value_hu
        hu[body_field >= 0] = AIR_HU
        return hu

    structures = (
        Structure(name, partial(contour_solid, solid, step), kind=kind) for name, kind, solid, step in organs
    )
    return Case(tuple(structures), ct=Image(translate_grid(ct_grid), render_ct))
