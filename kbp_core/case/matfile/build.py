"""Construction of matRad's `ct`, `cst`, `pln` and `resultGUI` variables."""

import colorsys
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from kbp_core.case.matfile import dose_grid
from kbp_core.case.matfile.cubes import MIN_COMPACT_VOXELS, to_double_cube, to_indices, transpose_plane
from kbp_core.domain.case import EXTERNAL_KINDS, Structure
from kbp_core.domain.dose import Solution
from kbp_core.domain.materials import compute_union_mask
from kbp_core.domain.objectives import Objective
from kbp_core.domain.setup import Setup
from kbp_core.geometry.grid import Grid, Image, Mask
from kbp_core.matio.values import Doubles, create_cell

RECORD_FIELD = "kbp"  # the field of `pln`, `resultGUI` and `cst{i,5}` for data that matRad does not define
RECORD_VERSION = 1
MATERIAL_FIELD = "kbpMaterial"  # the field of `cst{i,5}` for a structure's DICOM kind and assigned density
SETTINGS_FIELD = "settings"  # the field of `pln.kbp` for the options of the last push, as JSON
NOTICE_FIELD = "kbpNotice"  # the field of `resultGUI` that says why matRad would calculate another dose
_DENSITY_SLICES = 32
CstRow = list[Any]


def build_ct_struct(ct: Image, position: str = "HFS", *, compact: bool = False) -> dict[str, Any]:
    """Build `ct` from an image on an evenly spaced grid."""
    cube = to_double_cube(ct.values, compact=compact)
    struct = {
        "cubeHU": create_cell([cube]),
        "cubeDim": cube.shape,
        "resolution": dict(zip("xyz", ct.grid.spacing_mm, strict=True)),
        "numOfCtScen": 1,
        **dict(zip("xyz", ct.grid.axes_mm, strict=True)),
    }
    return struct if position == "HFS" else struct | {"dicomInfo": {"PatientPosition": position}}


def build_setup_mask(setup: Setup, roles: Iterable[str]) -> Mask:
    """Return the mask of the CT voxels inside any structure of `roles`."""
    return compute_union_mask([setup.structures[role] for role in roles], setup.ct.grid)


def add_density_cubes(ct: Mapping[str, Any], setup: Setup, phases_hu: Sequence[np.ndarray]) -> dict[str, Any]:
    """Return `ct` with a density cube for each (z, y, x) phase in `phases_hu`.

    matRad ignores `ct.hlut`, so it needs the converted cube. It treats voxels outside all structures as air.
    The cube applies that rule to `setup.dose_structures` only, so that other structures do not affect the dose.
    """
    grid, table = setup.ct.grid, np.array(setup.density_table, float)
    phase_setups = [setup, *(replace(setup, ct=Image(grid, hu)) for hu in phases_hu[1:])]
    cubes = [_build_density_cube(phase) for phase in phase_setups]
    # Prevent rounding from removing the last plane of matRad's dose grid.
    pairs = zip(grid.axes_mm, setup.dose_grid.axes_mm, strict=True)
    axes_mm = [np.append(ct_mm[:-1], max(ct_mm[-1], dose_mm[-1])) for ct_mm, dose_mm in pairs]
    return {**ct, **dict(zip("xyz", axes_mm, strict=True)), "cube": create_cell(cubes), "hlut": table}


def _build_density_cube(setup: Setup) -> Doubles:
    """Build `setup.compute_density()`, which is computed a few slices at a time, within the structures' box."""
    grid = setup.ct.grid
    slice_count, row_count, column_count = grid.shape
    boxes = [structure.shape.find_box(grid) for structure in setup.dose_structures]
    rows, columns = (slice(min(b[n].start for b in boxes), max(b[n].stop for b in boxes)) for n in (1, 2))
    dtype = np.float32 if math.prod(grid.shape) >= MIN_COMPACT_VOXELS else np.float64

    def iter_planes() -> Iterator[np.ndarray]:
        transposed = np.zeros((column_count, row_count), dtype)
        for first in range(0, slice_count, _DENSITY_SLICES):
            for plane in setup.compute_density((slice(first, first + _DENSITY_SLICES), rows, columns)):
                transposed[columns, rows] = plane.T
                yield transposed

    return Doubles((row_count, column_count, slice_count), dtype, iter_planes)


def build_voxel_cell(
    structure: Structure, grid: Grid, phase_count: int = 1, *, compact: bool = False
) -> np.ndarray:
    return create_cell([to_indices(structure.shape, grid, compact=compact)] * phase_count)


def build_structure_properties(row_index: int) -> dict[str, Any]:
    """Build `cst{i,5}`. Hues advance by the golden angle, so that adjacent rows have distinct colours."""
    colour = colorsys.hsv_to_rgb(row_index * 0.382 % 1, 0.8, 0.95)
    return {
        "TissueClass": 1,
        "alphaX": 0.1,
        "betaX": 0.05,
        "Priority": 1,
        "Visible": 1,
        "visibleColor": colour,
    }


def build_material_field(structure: Structure) -> dict[str, Any]:
    """Return the field of `cst{i,5}` from which a structure's material is read back, if it has one."""
    if structure.density is None and structure.kind not in EXTERNAL_KINDS:
        return {}
    kind = structure.kind if structure.kind in EXTERNAL_KINDS else ""
    return {MATERIAL_FIELD: {"kind": kind, "density": () if structure.density is None else structure.density}}


def build_objective_struct(objective: Objective) -> dict[str, Any]:
    parameters = [objective.dose_gy]
    if objective.kind == "MeanDose":
        parameters.append(1)  # the linear kind
    elif objective.volume_pct is not None:
        parameters.append(objective.volume_pct)
    return {
        "className": f"DoseObjectives.matRad_{objective.kind}",
        "penalty": objective.penalty,
        "parameters": create_cell(parameters),
        "robustness": "none",
    }


def build_structure_objectives(structure: Structure, setup: Setup) -> tuple[str, np.ndarray]:
    """Return a structure's type and objectives: `cst{i,3}` and `cst{i,6}`."""
    roles = [role for role, other in setup.structures.items() if other is structure]
    objectives = [objective for objective in setup.objectives if objective.role in roles]
    if objectives:
        setup.require_voxels(roles[0])
    kind = "TARGET" if set(roles) & set(setup.targets) else "OAR"
    return kind, create_cell([build_objective_struct(o) for o in objectives]) if objectives else np.empty(
        (0, 0)
    )


def build_cst_cell(rows: Sequence[CstRow]) -> np.ndarray:
    width = max(map(len, rows), default=6)
    entries = [row[j] if j < len(row) else np.empty((0, 0)) for j in range(width) for row in rows]
    return create_cell(entries, (len(rows), width))


def build_base_pln(fractions: int, gantry_deg: Sequence[float], isocenters_mm: Any) -> dict[str, Any]:
    """Build a `pln` of coplanar photon beams, with all fields that matRad's GUI requires."""
    return {
        "radiationMode": "photons",
        "machine": "Generic",
        "numOfFractions": fractions,
        "bioModel": "none",
        "multScen": "nomScen",
        "propStf": {
            "gantryAngles": tuple(gantry_deg),
            "couchAngles": np.zeros(len(gantry_deg)),
            "numOfBeams": len(gantry_deg),
            "bixelWidth": 5,
            "isoCenter": np.resize(np.asarray(isocenters_mm, float), (len(gantry_deg), 3)),
        },
        "propOpt": {"quantityOpt": "physicalDose", "runDAO": 0, "runVMAT": 0, "conf3D": 0},
        "propSeq": {"runSequencing": 0},
    }


def build_plan_record(fractions: int, gantry_deg: Sequence[float], **fields: Any) -> dict[str, Any]:
    """Build `pln.kbp` from `fields`, which are valid only while `pln` has these fractions and angles."""
    defined_fields = {name: value for name, value in fields.items() if value is not None}
    return {"version": RECORD_VERSION, "madeFor": (fractions, *gantry_deg), **defined_fields}


def build_setup_pln(setup: Setup) -> dict[str, Any]:
    beams, prescription = setup.beams, setup.prescription
    pln = build_base_pln(prescription.fractions, beams.gantry_deg, beams.isocenter_mm)
    pln["propStf"]["bixelWidth"] = beams.beamlet_mm
    pln["propStf"]["couchAngles"] = beams.orientations_deg[:, 2] % 360
    pln["propDoseCalc"] = {
        "engine": "SVDPB",
        "doseGrid": {"resolution": dict.fromkeys("xyz", setup.grid_mm)},
        "useGivenEqDensityCube": 1,
    }
    custom_cube_flag = 1 if setup.materials.has_user_cube else None
    record = build_plan_record(
        prescription.fractions,
        beams.gantry_deg,
        prescriptionGy=prescription.dose_gy,
        ownCube=custom_cube_flag,
    )
    return pln | {RECORD_FIELD: record}


def build_fraction_dose_cube(dose: Image, grid: Grid, fractions: int) -> np.ndarray:
    """Build `resultGUI.physicalDose`: the dose of one fraction on the CT's `grid`."""
    cube = np.zeros(grid.shape[1:] + grid.shape[:1], order="F")
    for plane, values in zip(cube.T, _iter_fraction_dose_planes(dose, grid, fractions), strict=True):
        np.copyto(plane, values, where=values != 0)  # pages that are never written are not allocated
    return cube


def _iter_fraction_dose_planes(dose: Image, grid: Grid, fractions: int) -> Iterator[np.ndarray]:
    """Yield the dose of one fraction on each slice of `grid`, as (x, y)."""
    for z_mm in grid.z_mm:
        total_gy = transpose_plane(dose.resample(Grid(grid.x_mm, grid.y_mm, z_mm[None])).values[0])
        plane = np.divide(total_gy, fractions, dtype=float)
        plane *= 2**20  # quantising to about a microgray halves the compressed size
        np.rint(plane, out=plane)
        plane /= 2**20
        yield plane


def build_result_struct(setup: Setup, solution: Solution, notice: str = "") -> dict[str, Any]:
    """Build `resultGUI` for one fraction. It has weights only if they are on matRad's own beamlets."""
    fractions = setup.prescription.fractions
    weights = np.asarray(solution.fluence, float).reshape(-1, 1) / fractions
    grid = setup.ct.grid
    iter_planes = partial(_iter_fraction_dose_planes, solution.dose, grid, fractions)
    return {
        "physicalDose": Doubles(grid.shape[1:] + grid.shape[:1], np.float64, iter_planes),
        **({"w": weights, "wUnsequenced": weights} if weights.size and setup.beams.is_matrad_layout else {}),
        dose_grid.DOSE_GRID_FIELD: dose_grid.build_record(solution.dose, fractions),
        **({NOTICE_FIELD: notice} if notice else {}),
    }


def build_setup_ct(setup: Setup) -> dict[str, Any]:
    return add_density_cubes(build_ct_struct(setup.ct), setup, [setup.ct.values])


def build_setup_cst(setup: Setup) -> np.ndarray:
    """Build `cst` as `write_setup` does, without the rows that `setup` does not use."""
    rows = []
    for i, structure in enumerate(setup.dose_structures):
        kind, objectives = build_structure_objectives(structure, setup)
        rows.append(
            [
                i,
                structure.name,
                kind,
                build_voxel_cell(structure, setup.ct.grid),
                build_structure_properties(i),
                objectives,
            ]
        )
    return build_cst_cell(rows)
