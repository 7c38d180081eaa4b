"""One patient gives one answer through the API, however a department's systems exported it."""

from dataclasses import replace

import numpy as np
import pytest

import kbp_plugin as kbp
from kbp_core.case.dicom import write_dicom
from kbp_core.domain.case import Case, PastPlan, Structure
from kbp_core.errors import InputError
from kbp_core.geometry.derive import combine_shapes
from kbp_core.geometry.grid import Grid, Image
from kbp_core.planning.recalculate import serialize_physics
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_plugin.results.plan_directory import check_plan_directory
from tests.conftest import SHARED
from tests.support.dicom_phantom import PhantomDirectory, make_phantom, split_into_phases
from tests.support.segmentations import write_in_all_formats
from tests.support.shapes import make_prism, make_rectangle


@pytest.fixture(scope="module")
def pelvis():
    return create_pelvis_case(0, pixel_mm=4, slice_mm=4)


def test_rtstruct_seg_and_nifti_give_the_same_features_and_sides(tmp_path):
    paths = write_in_all_formats(create_pelvis_case(2, pixel_mm=1.5, slice_mm=3), tmp_path)
    expected, *predictions = (kbp.predict(path) for path in paths.values())
    for prediction in predictions:
        assert prediction.features == pytest.approx(expected.features, rel=0.03)
        for role, structure in expected.patient.contoured_structures.items():
            assert prediction.patient.get_shape(role).centre_mm == pytest.approx(
                structure.shape.centre_mm, abs=0.5
            )


def test_union_is_inspected_and_planned(pelvis, tmp_path):
    ptv = next(structure for structure in pelvis.structures if structure.kind == "PTV")
    x_mm = ptv.shape.centre_mm[0]
    box = make_prism([make_rectangle(x_mm, 999, -999, 999)], -9999, 9999, pelvis.ct.grid.z_mm)
    halves = [
        Structure(name, combine_shapes(ptv.shape, operation, box), kind="PTV")
        for name, operation in (("PTV_A", "intersection"), ("PTV_B", "difference"))
    ]
    case = Case((*(s for s in pelvis.structures if s is not ptv), *halves), pelvis.ct)
    write_dicom(case, tmp_path / "case", label="x")
    mapping = {"ptv": "PTV_A+PTV_B"}
    union = kbp.inspect(tmp_path / "case", mapping=mapping)["structures"][-1]
    assert (union["role"], union["volume_cc"]) == ("ptv", pytest.approx(ptv.shape.volume_cc, rel=0.005))
    plan = kbp.plan(kbp.predict(tmp_path / "case", mapping=mapping), beamlet_mm=20, grid_mm=10)
    assert plan.patient.other_targets == ()
    count = len(case.structures)
    assert serialize_physics(plan)["mapping"]["ptv"] == f"#{count - 1}+#{count}"


def test_sum_phases_reaches_the_reader(tmp_path):
    write_dicom(make_phantom(), tmp_path / "case", label="x")
    expected = kbp.inspect(tmp_path / "case")
    split_into_phases(PhantomDirectory(tmp_path / "case"), summed=False)
    result = kbp.inspect(tmp_path / "case", sum_phases=True)
    assert result["plan"] == expected["plan"]
    assert result["structures"][1]["dose"] == pytest.approx(expected["structures"][1]["dose"], abs=0.01)


def test_prescription_supplies_the_fractions_of_a_dose_without_a_plan(pelvis, tmp_path):
    dose = Image(pelvis.ct.grid, np.full(pelvis.ct.grid.shape, 2.0))
    write_dicom(replace(pelvis, plan=PastPlan(39, 78, (0.0,)), dose=dose), tmp_path / "case", label="x")
    files = PhantomDirectory(tmp_path / "case")
    files.edit("RD.dcm", DoseSummationType="FRACTION")
    files.remove("RP.dcm")
    result = kbp.inspect(files.directory, prescription="78/39")
    assert result["structures"][1]["dose"]["mean_gy"] == pytest.approx(78, abs=0.01)
    assert "dose_scale_uncertain" not in [diagnostic["code"] for diagnostic in result["diagnostics"]]


def test_missing_input_errors_say_why_it_was_skipped(pelvis, tmp_path):
    dose = Image(pelvis.ct.grid, np.ones(pelvis.ct.grid.shape))
    write_dicom(replace(pelvis, plan=PastPlan(39, 78, (0.0,)), dose=dose), tmp_path / "case", label="x")
    files = PhantomDirectory(tmp_path / "case")
    for pattern, command in (
        ("RD.dcm", lambda path: kbp.invert(kbp.load(path))),
        ("RP.dcm", kbp.recalculate),
        ("CT*", lambda path: kbp.plan(kbp.predict(path))),
    ):
        files.edit(pattern, FrameOfReferenceUID="1.2.3")
        with pytest.raises(InputError, match=r"there is no .* another frame of reference"):
            command(files.directory)


def test_ct_too_large_for_matrad_is_rejected_before_planning(pelvis, tmp_path):
    grid = Grid(*(0.5 * np.arange(count) for count in (1024, 1024, 210)))
    with pytest.raises(InputError, match=r"1024 x 1024 x 210 voxels needs 2\.2 GB"):
        check_plan_directory(Case(pelvis.structures, Image(grid, pytest.fail)), tmp_path, deliverable=False)


@pytest.mark.shared
@pytest.mark.parametrize("name", ["plan-sum", "matrad-beam-doses.mat", "matrad-fraction-dose.mat"])
def test_shared_courses_have_their_known_dose(name):
    result = kbp.inspect(SHARED / "faults" / name)
    (ctv,) = (structure for structure in result["structures"] if structure["role"] == "ctv")
    assert (result["plan"]["fractions"], ctv["dose"]["mean_gy"]) == (39, pytest.approx(79, abs=0.1))


@pytest.mark.shared
def test_shared_lobes_and_duplicates_have_their_known_answers():
    structures = kbp.inspect(SHARED / "faults" / "lung-lobes")["structures"]
    assert [s["volume_cc"] for s in structures if s["role"] == "lungs"] == pytest.approx([4470], rel=0.01)
    duplicated, control = (
        kbp.predict(SHARED / "faults" / n) for n in ("duplicate-instances", "control-pelvis")
    )
    assert duplicated.features == control.features
