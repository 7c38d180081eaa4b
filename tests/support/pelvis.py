"""An analytic pelvis that tests give one trait each. It uses only names that release 0.2.0 has."""

from dataclasses import replace

import numpy as np
from pydicom import Dataset, dcmread
from scipy.io import loadmat, savemat

import kbp_plugin as api
from kbp_core.case.dicom.write import write_dicom
from kbp_core.case.matfile import write_case
from kbp_core.domain.case import Case, PastPlan, Structure
from kbp_core.domain.objectives import Objective
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape

GRID = Grid(np.arange(-190, 191, 5.0), np.arange(-150, 151, 5.0), np.arange(-70, 81, 5.0))
ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)
CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def build_ellipsoid(name, centre_mm, radii_mm, kind="ORGAN"):
    scales = 1 - ((GRID.z_mm - centre_mm[2]) / radii_mm[2]) ** 2
    rings = [[centre_mm[:2] + CIRCLE * radii_mm[:2] * s**0.5] if s > 0.01 else [] for s in scales]
    return Structure(name, Shape.from_slices(GRID.z_mm, rings), kind=kind)


def build_slab(name, x_mm, y_mm, kind=""):
    ring = np.array([(x_mm[i], y_mm[j]) for i, j in ((0, 0), (1, 0), (1, 1), (0, 1))], float)
    return Structure(name, Shape.from_slices(GRID.z_mm, [[ring]] * len(GRID.z_mm)), kind=kind)


BODY = build_ellipsoid("Body", (0, 0, 0), (161, 101, 1e5), "EXTERNAL")
ANATOMY = (
    BODY,
    build_ellipsoid("PTV", (0, 0, 0), (31, 31, 31), "PTV"),
    build_ellipsoid("CTV", (0, 0, 0), (21, 21, 21), "CTV"),
    build_ellipsoid("Bladder", (0, -25, 37), (36, 31, 31)),
    build_ellipsoid("Rectum", (0, 39, 0), (16, 16, 52)),
)
HU = np.where(BODY.shape.rasterize(GRID), 0, -1000).astype(np.int16)
PLAN = PastPlan(39, 78.0, (40.0, 80.0, 250.0), isocenters_mm=((0.0, 0.0, 0.0),))


def build_case(*extra, hu=HU, **changes):
    return replace(Case((*ANATOMY, *extra), Image(GRID, hu)), **changes)


def crop_ct(case, x=slice(None), z=slice(None)):
    return replace(case, ct=Image(Grid(GRID.x_mm[x], GRID.y_mm, GRID.z_mm[z]), case.ct.values[z, :, x]))


def write_directory(directory, case, densities=None, quantity="REL_ELEC_DENSITY"):
    """Write DICOM files, with `densities` by ROI name added by pydicom."""
    write_dicom(case, directory, label="phantom")
    dataset = dcmread(directory / "RS.dcm")
    for roi, observation in zip(
        dataset.StructureSetROISequence, dataset.RTROIObservationsSequence, strict=True
    ):
        if roi.ROIName in (densities or {}):
            entry = Dataset()
            entry.ROIPhysicalProperty, entry.ROIPhysicalPropertyValue = quantity, densities[roi.ROIName]
            observation.ROIPhysicalPropertiesSequence = [entry]
    dataset.save_as(directory / "RS.dcm")
    return directory


def read_variables(path):
    return {name: value for name, value in loadmat(path, simplify_cells=True).items() if name[0] != "_"}


def write_matfile(path, case, ct=None, **others):
    """Write a matRad file, with the fields `ct` and the variables `others` added by SciPy."""
    write_case(path, case)
    fields = read_variables(path)["ct"] | (ct or {})
    for name in fields.keys() & {"cubeHU", "cube"}:
        cube, fields[name] = fields[name], np.empty((1, 1), object)
        fields[name][0, 0] = cube.astype(float)
    savemat(path, {"ct": fields, "cst": loadmat(path)["cst"], **others})
    return path


def build_setup(source, gantry_deg=0.0, **options):
    patient = api.load(source, site="prostate", **options).replace_resolution(beamlet_mm=15, grid_mm=10)
    return patient.build_setup([gantry_deg], [Objective("ptv", "SquaredDeviation", 1, 78)])


def compute_isocentre_dose(source, gantry_deg=0.0, engine="builtin", **options):
    """Return one open beam's dose at the target's centre."""
    with api.open_engine(engine) as opened:
        influence = opened.influence(build_setup(source, gantry_deg, **options))
    return influence.dose(np.ones(influence.beamlet_count)).resample(Grid(*np.zeros((3, 1)))).values.item()
