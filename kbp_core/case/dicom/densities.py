"""Densities in DICOM: those that a structure set assigns, and a matRad cube expressed as CT and structures."""

import re
from typing import Any

import numpy as np
from pydicom import Dataset

from kbp_core.case.dicom.elements import get_sequence_items, get_string, parse_optional_number
from kbp_core.domain.case import EXTERNAL_KINDS, Case, Structure
from kbp_core.domain.materials import compute_union_mask
from kbp_core.domain.setup import Setup
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape

# (relative mass density, relative electron density): water, cortical bone, aluminium, titanium, iron, gold
_MASS_TO_ELECTRON = ((0, 0), (1, 1), (1.92, 1.78), (2.7, 2.34), (4.54, 3.76), (7.87, 6.6), (19.32, 13.96))
_OVERRIDE_NAME = re.compile(
    r"contrast|art[ei]fact|overrid|densit|metal|prosthe|implant|bolus|couch|table", re.IGNORECASE
)


def read_assigned_density(observation: Dataset) -> float | None:
    """Return an ROI observation's relative electron density, converted from its mass density if need be."""
    values: dict[str, Any] = {
        get_string(entry, "ROIPhysicalProperty"): parse_optional_number(entry, "ROIPhysicalPropertyValue")
        for entry in get_sequence_items(observation, "ROIPhysicalPropertiesSequence")
    }
    if (electron_density := values.get("REL_ELEC_DENSITY")) is not None:
        return electron_density
    mass_density = values.get("REL_MASS_DENSITY")
    if mass_density is None or not 0 <= mass_density <= 23:  # `build_materials` rejects a value out of range
        return mass_density
    return float(np.interp(mass_density, *np.transpose(_MASS_TO_ELECTRON)))


def is_override_roi(name: str, kind: str) -> bool:
    """Return whether an ROI is contoured to assign a density, rather than as anatomy."""
    return kind in (*EXTERNAL_KINDS, "CONTRAST_AGENT") or bool(_OVERRIDE_NAME.search(name))


def build_export_ct(case: Case, setup: Setup, *, in_water: bool) -> tuple[Image, list[Structure]]:
    """Return the CT to export for a non-DICOM case, and the structures to append to the case's.

    DICOM has no density cube, so `given_density` is converted to Hounsfield units by the setup's table. Voxels
    above the table's range, or outside the plan's structures, become structures with an assigned density.
    """
    if in_water or case.ct is None:
        return setup.ct, []
    if setup.materials.given_density is None:
        return case.ct, []
    grid, density_cube = case.ct.grid, setup.materials.given_density.values
    table_hu, table_density = np.transpose(setup.density_table)
    hu = np.where(np.isnan(density_cube), case.ct.values, np.interp(density_cube, table_density, table_hu))
    dose_mask = compute_union_mask(setup.dose_structures, grid)
    external = dose_mask & ~compute_union_mask(list(setup.structures.values()), grid) & (density_cube > 0.01)
    structures = [Structure("KBP support", Shape.from_mask(grid, external), kind="SUPPORT")] * bool(
        external.any()
    )
    levels = np.where(dose_mask & (density_cube > table_density[-1] + 0.01), np.ceil(density_cube * 4), 0)
    for level in np.unique(levels[levels > 0]):
        density = float(density_cube[levels == level].mean())
        shape = Shape.from_mask(grid, levels == level)
        structures.append(Structure(f"KBP density {density:.2f}", shape, density=density))
    return Image(grid, hu.astype(np.float32)), structures
