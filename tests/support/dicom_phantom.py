"""A small asymmetric phantom, and helpers that modify its DICOM files to imitate other systems."""

import copy
import shutil

import numpy as np
from pydicom import dcmread
from pydicom.uid import generate_uid

from kbp_core.case.dicom import read_dicom
from kbp_core.case.dicom.study import create_dataset
from kbp_core.domain.case import Case, PastPlan, Structure
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape

LABEL = "Secret-4711"
GRID = Grid(np.arange(24) * 4.0 - 40, np.arange(20) * 5.0 - 55, np.arange(12) * 3.0 - 10)
DOSE_GRID = Grid(np.arange(9) * 10.0 - 38, np.arange(13) * 7.0 - 50, np.arange(8) * 5.0 - 11)
PLAN = PastPlan(
    39, 78.0, (40.0, 110.0, 355.0), None, "static", ((20.0, -15.0, 8.0),), ("irregular beam set",)
)


def make_rectangle(x0, x1, y0, y1):
    return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], float)


def compute_linear_field(grid, per_x, per_y, per_z, offset):
    return offset + per_x * grid.x_mm + per_y * grid.y_mm[:, None] + per_z * grid.z_mm[:, None, None]


def compute_hu(grid):
    return compute_linear_field(grid, 1, 7, 29, 0)


def compute_dose_gy(grid):
    return compute_linear_field(grid, 0.1, 0.2, 0.5, 40)


def make_prism(ring, slices, z_mm=GRID.z_mm):
    return Shape.from_slices(z_mm, [[ring] if k in slices else [] for k in range(len(z_mm))])


def make_phantom(z_mm=GRID.z_mm, **changes):
    """Build the phantom. On the default slices, the PTV is 20 x 10 x 15 mm and centred at (20, -15, 8)."""
    grid = Grid(GRID.x_mm, GRID.y_mm, z_mm)
    structures = (
        Structure(
            "Body", make_prism(make_rectangle(-36, 48, -50, 35), range(len(z_mm)), z_mm), kind="EXTERNAL"
        ),
        Structure("PTV", make_prism(make_rectangle(10, 30, -20, -10), range(4, 9), z_mm), kind="PTV"),
        Structure("Rectum", make_prism(make_rectangle(-5, 5, 0, 30), range(1, 8), z_mm), kind="ORGAN"),
    )
    parts = {
        "ct": Image(grid, compute_hu(grid)),
        "plan": PLAN,
        "dose": Image(DOSE_GRID, compute_dose_gy(DOSE_GRID)),
    }
    return Case(**{"structures": structures} | parts | changes)


def get_shape(case, name="PTV"):
    (shape,) = (structure.shape for structure in case.structures if structure.name == name)
    return shape


def get_codes(case):
    return [diagnostic.code for diagnostic in case.diagnostics]


def get_messages(case):
    """Map each diagnostic's code to its message."""
    return {diagnostic.code: diagnostic.message for diagnostic in case.diagnostics}


def assert_is_phantom(case):
    ptv = get_shape(case)
    np.testing.assert_allclose([ptv.volume_cc, *ptv.centre_mm], [3, 20, -15, 8], atol=1e-6)
    for image, grid, formula in ((case.ct, GRID, compute_hu), (case.dose, DOSE_GRID, compute_dose_gy)):
        for actual_mm, expected_mm in zip(image.grid.axes_mm, grid.axes_mm, strict=True):
            np.testing.assert_allclose(actual_mm, expected_mm, atol=1e-6)
        np.testing.assert_allclose(image.values, formula(grid), atol=1e-3)


def make_contour(ring, z_mm, kind="CLOSED_PLANAR"):
    points = np.column_stack([ring, np.broadcast_to(z_mm, len(ring))])
    data = [f"{value:.4f}" for value in points.ravel()]
    return create_dataset(ContourGeometricType=kind, NumberOfContourPoints=len(ring), ContourData=data)


class PhantomDirectory:
    """A directory with the phantom's DICOM files."""

    def __init__(self, directory):
        self.directory = directory

    def read(self, *names):
        return read_dicom([self.directory / name for name in names or [""]])

    def edit(self, pattern, modify=None, *, to=None, **values):
        """Modify the matching files, or save a new object as `to`. A value of None removes the element."""
        for path in sorted(self.directory.glob(pattern)):
            dataset = dcmread(path, force=True)
            if to:
                dataset.SOPInstanceUID = generate_uid()
            for keyword, value in values.items():
                delattr(dataset, keyword) if value is None else setattr(dataset, keyword, value)
            if modify:
                modify(dataset)
            dataset.save_as(self.directory / (to or path.name))
        return dataset

    def remove(self, *patterns):
        for path in [path for pattern in patterns for path in self.directory.glob(pattern)]:
            path.unlink()

    def copy_directory(self, source, name):
        shutil.copytree(source, self.directory / name)

    def set_ptv_contours(self, contours, *, ptv_only=False):
        """Replace the PTV's contours and, if `ptv_only`, remove those of the other structures."""

        def modify(dataset):
            dataset.ROIContourSequence[1].ContourSequence = contours
            if ptv_only:
                dataset.ROIContourSequence = [dataset.ROIContourSequence[1]]

        self.edit("RS.dcm", modify)

    def set_beams(self, *beams, metersets=None):
        """Replace the beams. Each is a list of control point attributes; the first entry overrides the defaults."""

        def modify(plan):
            template, plan.BeamSequence = plan.BeamSequence[0], []
            for n, points in enumerate(beams, 1):
                beam = copy.deepcopy(template)
                beam.BeamNumber, beam.NumberOfControlPoints = n, len(points)
                beam.BeamType = "DYNAMIC" if "GantryAngle" in points[1] else "STATIC"
                beam.ControlPointSequence[0].update(points[0])
                beam.ControlPointSequence[1:] = [create_dataset(**values) for values in points[1:]]
                plan.BeamSequence.append(beam)
            plan.FractionGroupSequence[0].ReferencedBeamSequence = [
                create_dataset(ReferencedBeamNumber=n, BeamMeterset=meterset)
                for n, meterset in enumerate(metersets or [100] * len(beams), 1)
            ]

        self.edit("RP.dcm", modify)


def create_references(*plans):
    return [create_dataset(ReferencedSOPInstanceUID=plan.SOPInstanceUID) for plan in plans]


def write_scaled_dose(files, factor, **values):
    scale_gy = float(dcmread(files.directory / "RD.dcm").DoseGridScaling)
    files.edit("RD.dcm", DoseGridScaling=f"{scale_gy * factor:.9g}", **values)


def split_into_phases(files, *, summed, courses=((46, 23), (32, 16))):
    plans = []
    for number, (dose_gy, fractions) in enumerate(courses, 1):

        def modify(plan, dose_gy=dose_gy, fractions=fractions):
            plan.FractionGroupSequence[0].NumberOfFractionsPlanned = fractions
            plan.DoseReferenceSequence[0].TargetPrescriptionDose = dose_gy

        plans.append(files.edit("RP.dcm", modify, to=f"RP{number}.dcm"))
        write_scaled_dose(
            files, dose_gy / 78, to=f"RD{number}.dcm", ReferencedRTPlanSequence=create_references(plans[-1])
        )
    files.edit("RD.dcm", DoseSummationType="MULTI_PLAN", ReferencedRTPlanSequence=create_references(*plans))
    files.remove("RP.dcm", *[] if summed else ["RD.dcm"])
