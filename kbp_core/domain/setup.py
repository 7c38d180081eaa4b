"""The input of a dose engine: CT, structures, beams and objectives. It is also what is pushed to matRad."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np

from kbp_core.domain.case import Structure
from kbp_core.domain.coverage import check_body, check_within_ct
from kbp_core.domain.ct_checks import check_beam_entry
from kbp_core.domain.materials import Materials, compute_union_mask
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray
from kbp_core.geometry.shape import Shape

# Planning makes many setups of one patient, which differ only in their objectives.
_VOXEL_CACHE: WeakKeyDictionary[Shape, dict[tuple[bytes, ...], IntArray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Beams:
    """Static beams, in IEC 61217 degrees for a patient lying head first and supine.

    `collimator_deg` and `couch_deg` have one angle for each beam, or are empty if all are 0°.
    """

    gantry_deg: tuple[float, ...]
    isocenter_mm: tuple[float, float, float]
    beamlet_mm: float
    collimator_deg: tuple[float, ...] = ()
    couch_deg: tuple[float, ...] = ()

    @property
    def orientations_deg(self) -> FloatArray:
        """Each beam's (gantry, collimator, couch) angles, (beams, 3)."""
        zeros = (0.0,) * len(self.gantry_deg)
        return np.column_stack(
            [self.gantry_deg, self.collimator_deg or zeros, self.couch_deg or zeros]
        ).astype(float)

    @property
    def is_matrad_layout(self) -> bool:
        """Whether the beamlets are those that matRad generates for `gantry_deg`."""
        return not (any(self.collimator_deg) or any(self.couch_deg))


@dataclass(frozen=True, eq=False)
class Setup:
    """A patient, beams and objectives. All structures have one priority, so overlaps count in each."""

    ct: Image  # HU, on an even grid
    density_table: tuple[tuple[float, float], ...]  # (HU, relative electron density), ascending
    structures: Mapping[str, Structure]  # by role: the case's own and the derived ones; always a "body"
    targets: tuple[str, ...]  # the roles that beamlets are laid out for; each has an objective
    prescription: Prescription
    beams: Beams
    grid_mm: float
    objectives: tuple[Objective, ...]
    materials: Materials = field(default_factory=Materials)

    def __post_init__(self) -> None:
        if self.targets:
            check_body(self.structures["body"], self.structures[self.targets[0]])
        for role in self.materials.contoured_roles & set(self.targets):
            check_within_ct(role, self.structures[role].shape, self.materials.scan_grid or self.ct.grid)
        targets = [self.structures[role].shape for role in self.targets]
        gantry, _, couch = np.radians(self.beams.orientations_deg.T)
        axial_deg = np.degrees(np.arctan2(np.sin(gantry) * np.cos(couch), np.cos(gantry))).round(6) % 360
        check_beam_entry(
            list(dict.fromkeys(axial_deg.tolist())), targets, self.materials.field_of_view_edge_mm
        )

    @property
    def dose_structures(self) -> list[Structure]:
        """The structures by role, then the materials. As in matRad, all outside of them is air without dose."""
        return list(dict.fromkeys([*self.structures.values(), *self.materials.structures]))

    def compute_density(self, box: tuple[slice, ...] = (slice(None),) * 3) -> FloatArray:
        """Return the relative electron density, float32 (z, y, x), in the part `box` of the CT."""
        grid = Grid(*(axis[part] for axis, part in zip(self.ct.grid.axes_mm, box[::-1], strict=True)))
        inside, table = compute_union_mask(self.dose_structures, grid), np.transpose(self.density_table)
        density = np.zeros(grid.shape, np.float32)
        hu = self.ct.values[box]
        # A table of all int16 values, with the negative ones last, is faster than interpolating each voxel.
        lookup = np.interp(np.arange(2**16).astype(np.int16), *table).astype(np.float32)
        for plane, plane_hu, within in zip(density, hu, inside, strict=True):
            values = plane_hu[within]
            plane[within] = (
                lookup.take(values.view(np.uint16)) if hu.dtype == np.int16 else np.interp(values, *table)
            )
        if not np.isfinite(density).all():
            raise InputError("The CT holds values that are not numbers (NaN or infinity). Export it again.")
        self.materials.apply(density, grid, self.structures["body"].shape)
        density *= inside
        return density

    @property
    def dose_grid(self) -> Grid:
        """matRad's dose grid, which starts at the CT's first voxel."""
        return Grid.from_bounds(self.ct.grid.low_mm, self.ct.grid.high_mm, self.grid_mm)

    def voxels(self, role: str) -> IntArray:
        """Return the flat indices in `dose_grid` of a structure. As in matRad, the nearest CT voxel decides."""
        grid = Grid(*map(_find_nearest_mm, self.ct.grid.axes_mm, self.dose_grid.axes_mm))
        shape, key = self.structures[role].shape, tuple(axis.tobytes() for axis in grid.axes_mm)
        if key not in (voxels_by_grid := _VOXEL_CACHE.setdefault(shape, {})):
            voxels_by_grid[key] = np.flatnonzero(shape.rasterize(grid))
        return voxels_by_grid[key].copy()

    def require_voxels(self, role: str) -> None:
        """Refuse an objective's structure that the dose grid misses: matRad would divide by zero."""
        if not len(self.voxels(role)):
            raise InputError(
                f"{self.structures[role].name} has an objective, but no voxel in a {self.grid_mm:g} mm dose grid on "
                "the CT. Choose a finer `grid_mm`, or check that the structure lies within the CT."
            )


def _find_nearest_mm(ct_mm: FloatArray, dose_mm: FloatArray) -> FloatArray:
    """Return the CT position nearest to each dose position, breaking ties as Octave does."""
    below = np.clip(np.searchsorted(ct_mm, dose_mm, side="right") - 1, 0, len(ct_mm) - 2)
    return ct_mm[below + (dose_mm - ct_mm[below] >= ct_mm[below + 1] - dose_mm)]
