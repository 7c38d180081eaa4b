"""The planning CT of a case, and what decides its density besides the Hounsfield units."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kbp_core.domain.case import EXTERNAL_KINDS, Case, Structure
from kbp_core.domain.ct_checks import check_ct, find_field_of_view_edge
from kbp_core.domain.density import (
    create_water_ct,
    extract_body_outline,
    pad_grid,
    pad_with_air,
    resample_to_even_grid,
)
from kbp_core.domain.skipped_files import explain_missing_input
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, Image, Mask
from kbp_core.geometry.shape import Shape

_MAX_DENSITY = 20.0  # gold has 14
_EXTERNAL_NAME = re.compile(r"\s*(bolus|couch|table ?top)", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Materials:
    """What a `Setup` holds besides its CT and its structures by role. The default changes nothing."""

    structures: tuple[Structure, ...] = ()  # those that attenuate even outside the body, largest first
    given_density: Image | None = None  # see `Case.given_density`
    has_user_cube: bool = False  # see `Case.has_user_cube`
    # (n, 2): the (x, y) where the patient leaves the CT's field of view, at the target's level
    field_of_view_edge_mm: FloatArray = field(default_factory=lambda: np.empty((0, 2)))
    scan_grid: Grid | None = None  # the CT's grid before padding
    contoured_roles: frozenset[str] = frozenset()

    def apply(self, density: FloatArray, grid: Grid, body: Shape) -> None:
        """Write the assigned and given densities into `density`, (z, y, x) on `grid`.

        Of overlapping structures the smallest decides. Bolus and supports never replace the body's tissue.
        """
        for structure in self.structures:
            if structure.assigned_density is None:
                continue
            (k, j, i), mask = structure.shape.rasterize_cropped(grid)
            if structure.kind in EXTERNAL_KINDS:
                mask &= ~body.rasterize(Grid(grid.x_mm[i], grid.y_mm[j], grid.z_mm[k]))
            density[k, j, i][mask] = structure.assigned_density
        if self.given_density:
            cube = self.given_density.resample(grid).values
            np.copyto(density, cube, where=~np.isnan(cube))


def find_body(case: Case) -> Shape:
    """Segment the body from the case's CT."""
    check_ct(case, {})
    body = extract_body_outline(case.ct) if case.ct else None
    if not body:
        raise InputError(
            f"{case.label}: no structure is named as the body, and no CT shows one. "
            + explain_missing_input(case.diagnostics, "ct", 'Choose one with `mapping={"body": "NAME"}`.')
        )
    return body


def build_planning_ct(case: Case, body: Structure, *, in_water: bool) -> Image:
    """Return the Hounsfield units that dose is calculated in, on an even grid.

    It is padded with air to hold the structures with an assigned density, as a couch is often wider than the CT.
    """
    ct, shapes = case.ct and resample_to_even_grid(case.ct), case.get_assigned_shapes()
    if in_water:
        return create_water_ct(
            body.shape, pad_grid((ct or create_water_ct(body.shape)).grid, [body.shape, *shapes])
        )
    if ct is None:
        raise InputError(
            f"{case.label}: there is no CT, which dose and a matRad file need. "
            + explain_missing_input(
                case.diagnostics, "ct", 'Add its files, or use `density="water"` to treat the body as water.'
            )
        )
    return pad_with_air(ct, pad_grid(ct.grid, shapes))


def build_materials(
    case: Case,
    planning_ct: Image,
    contoured_structures: Mapping[str, Structure],
    target: str,
    *,
    in_water: bool,
) -> Materials:
    """Collect the case's materials. `in_water` replaces the CT and a given cube, but no assigned density.

    Raises `InputError` for an assigned density that no material has.
    """
    has_user_cube = case.has_user_cube and not in_water
    # matRad counts a given cube inside every structure.
    structures = [s for s in case.structures if (has_user_cube or _is_material(s)) and s.shape]
    for structure in structures:
        if not 0 <= (structure.assigned_density or 0) <= _MAX_DENSITY:
            raise InputError(
                f"{case.label}: invalid relative electron density {structure.assigned_density:g} of "
                f"'{structure.name}': expected 0 to {_MAX_DENSITY:g}. Correct the structure set."
            )
    return Materials(
        structures=tuple(sorted(structures, key=lambda structure: -structure.shape.volume_cc)),
        given_density=None if in_water else case.given_density,
        has_user_cube=has_user_cube,
        field_of_view_edge_mm=find_field_of_view_edge(case, contoured_structures, target, in_water=in_water),
        scan_grid=(case.ct if case.ct and not in_water else planning_ct).grid,
        contoured_roles=frozenset(contoured_structures),
    )


def compute_union_mask(structures: Sequence[Structure], grid: Grid) -> Mask:
    """Return the voxels (z, y, x) that lie in any of `structures`."""
    union = np.zeros(grid.shape, bool)
    for structure in structures:
        box, mask = structure.shape.rasterize_cropped(grid)
        union[box] |= mask
    return union


def _is_material(structure: Structure) -> bool:
    """Test for an assigned density, or a device whose density the CT shows. matRad has only its name."""
    return (
        structure.assigned_density is not None
        or structure.kind in EXTERNAL_KINDS
        or bool(_EXTERNAL_NAME.match(structure.name))
    )
