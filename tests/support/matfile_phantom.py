"""A small pelvis-like phantom with distinct left, anterior and superior structures, and its matRad variables."""

import numpy as np
from scipy import sparse

from kbp_core.domain.case import Case, Structure
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.matio.values import create_cell

CENTRE_MM = np.array([11.5, -203.3, 40.7])
GRID = Grid(
    *(
        c + step * (np.arange(n) - n // 2)
        for c, step, n in zip(CENTRE_MM, (4, 5, 6), (37, 25, 15), strict=True)
    )
)
OFFSETS_MM = {"Left": (44, 0, 0), "Rückenmark 脊髄": (0, -35, 0), "é": (0, 0, 30)}  # left, front, top


def make_ellipsoid(name, offset_mm, radii_mm, kind="ORGAN"):
    points = GRID.get_points_mm(np.arange(np.prod(GRID.shape)))
    mask = np.linalg.norm((points - CENTRE_MM - offset_mm) / radii_mm, axis=1) < 1
    return Structure(name, Shape.from_mask(GRID, mask.reshape(GRID.shape)), kind=kind)


def make_case():
    structures = [
        make_ellipsoid("Body", (0, 0, 0), (66, 54, 1e3), "EXTERNAL"),
        make_ellipsoid("PTV", (0, 0, 0), 19, "PTV"),
    ]
    structures.append(make_ellipsoid("Rectum", (0, 20, 0), (13, 13, 32)))
    structures += [make_ellipsoid(name, offset, 9) for name, offset in OFFSETS_MM.items()]
    structures.append(Structure("Empty PTV", Shape.from_slices(GRID.z_mm, []), kind="PTV"))
    hu = np.where(structures[0].shape.rasterize(GRID), 0, -1000).astype(np.int16)
    hu[structures[3].shape.rasterize(GRID)] = 700
    return Case(tuple(structures), Image(GRID, hu))


def make_setup(case, *, gantry_deg=(0, 90, 230), rectum_penalty=30, grid_mm=8, beamlet_mm=12):
    body, ptv, rectum = case.structures[:3]
    return Setup(
        ct=case.ct,
        density_table=((-1000, 0), (0, 1), (1000, 1.5)),
        structures={
            "body": body,
            "ptv": ptv,
            "rectum": rectum,
            "ring": make_ellipsoid("Ring", (0, 0, 0), 34),
        },
        targets=("ptv",),
        prescription=Prescription(78, 39),
        beams=Beams(gantry_deg, tuple(CENTRE_MM), beamlet_mm),
        grid_mm=grid_mm,
        objectives=(
            Objective("ptv", "SquaredDeviation", 3000, 78),
            Objective("rectum", "SquaredOverdosing", rectum_penalty, 20),
            Objective("ring", "SquaredOverdosing", 10, 60),
            Objective("body", "MeanDose", 1, 0),
        ),
    )


def build_matrad_variables(class_name="DoseObjectives.matRad_MaxDVH"):
    """Build matRad's variables for the phantom, independently of `write_case`."""
    case = make_case()
    ct = {
        "cubeHU": create_cell([np.moveaxis(case.ct.values, 0, 2).astype(float)]),
        "cubeDim": np.array([25.0, 37, 15]),
    }
    ct |= {"resolution": {"x": 4.0, "y": 5.0, "z": 6.0}, "x": GRID.x_mm, "y": GRID.y_mm, "z": GRID.z_mm}
    cst = np.empty((len(case.structures), 6), object)
    for i, structure in enumerate(case.structures):
        k, j, n = np.nonzero(structure.shape.rasterize(GRID))
        indices = np.sort(1.0 + j + 25 * (n + 37 * k))[:, None]
        objective = {"className": class_name, "penalty": 300.0, "parameters": create_cell([50.0, 20.0])}
        kind = "TARGET" if "TV" in structure.name else "OAR"
        row = (
            float(i),
            structure.name,
            kind,
            create_cell([indices]),
            {"Priority": 2.0, "alphaX": 0.3},
            create_cell([objective]),
        )
        for column, value in enumerate(row):
            cst[i, column] = value
    pln = {"numOfFractions": 5.0, "propStf": {"gantryAngles": np.array([0.0, -120, 120])}, "note": "mine"}
    result = {"physicalDose": np.fromfunction(lambda j, n, k: n / 8, (25, 37, 15))}
    extra = {
        "count": np.array([[1, 2, 3]], np.int32),
        "matrix": sparse.csc_array(np.array([[0, 2.5], [1, 0]])),
    }
    variables = {"ct": ct | {"scanner": "mine"}, "cst": cst, "pln": pln, "resultGUI": result, "extra": extra}
    return variables | {"stf": {"a": 1.0}, "dij": {"a": 1.0}}
