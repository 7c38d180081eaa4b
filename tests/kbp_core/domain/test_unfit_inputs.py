"""CTs and plans that are refused or flagged, and identifiers that are not copied."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread, uid

import kbp_plugin as api
from kbp_core.domain.case import Structure
from kbp_core.domain.prescription import Prescription
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.training.eligibility import check_eligibility
from tests.support.pelvis import (
    ANATOMY,
    GRID,
    HU,
    PLAN,
    build_case,
    build_ellipsoid,
    build_setup,
    build_slab,
    crop_ct,
    read_variables,
    write_directory,
    write_matfile,
)

PRESCRIPTION = Prescription(78, 39)
NARROW = slice(12, None)  # cuts 30 mm off the patient's right


def load_patient(source, **options):
    return api.load(source, site="prostate", **options)


def assert_not_admitted(source, message):
    with pytest.raises(api.InputError, match=message):
        check_eligibility(load_patient(source), PRESCRIPTION)


def test_the_control_has_no_review_reason():
    assert check_eligibility(load_patient(build_case()), PRESCRIPTION) == []


@pytest.mark.parametrize("structures", [ANATOMY, ANATOMY[1:]], ids=["body", "no body"])
@pytest.mark.parametrize("offset_hu", [1024, -1024])
@pytest.mark.parametrize("write", [write_directory, write_matfile])
def test_an_offset_ct_is_refused(tmp_path, write, offset_hu, structures):
    name = "case.mat" if write is write_matfile else "case"
    path = write(tmp_path / name, build_case(hu=HU + offset_hu, structures=structures))
    with pytest.raises(api.InputError, match=f"offset: soft tissue is at {offset_hu}"):
        build_setup(path)
    assert_not_admitted(path, "offset")


@pytest.mark.parametrize("offset_hu", [300, -300])
def test_a_small_offset_within_the_body_is_refused(offset_hu):
    with pytest.raises(api.InputError, match=f"offset: soft tissue is at {offset_hu}"):
        build_setup(build_case(hu=HU + offset_hu))


def test_an_organ_with_missing_slices_is_not_taken_as_whole():
    rectum = ANATOMY[-1].shape
    rings = [[] if abs(z_mm) < 12 else ring for z_mm, ring in zip(rectum.z_mm, rectum.contours, strict=True)]
    case = build_case(structures=(*ANATOMY[:-1], Structure("Rectum", Shape.from_slices(rectum.z_mm, rings))))
    prediction = api.predict(case)
    assert any("'Rectum' has no contours over 25 mm" in reason for reason in prediction.review_reasons)
    assert prediction.objectives == ()
    assert_not_admitted(case, "no contours")


@pytest.mark.parametrize(("padding_hu", "structures"), [(-1000, ANATOMY), (-1024, ANATOMY[1:])])
def test_a_field_of_view_smaller_than_the_image_is_detected(padding_hu, structures):
    hu = np.where(np.hypot(GRID.x_mm, GRID.y_mm[:, None]) > 125, padding_hu, HU)
    with pytest.raises(api.InputError, match="beams at 270° enter"):
        build_setup(build_case(hu=hu, structures=structures), 270)


def test_a_round_patient_is_no_field_of_view():
    body = build_ellipsoid("Body", (0, 0, 0), (110, 110, 1e5), "EXTERNAL")
    case = build_case(hu=np.where(body.shape.rasterize(GRID), 0, -1000), structures=(body, *ANATOMY[1:]))
    assert load_patient(case).review_reasons == ()


def test_water_replaces_an_offset_ct():
    assert build_setup(build_case(hu=HU + 1024), density="water").ct.values.max() == 0


@pytest.mark.parametrize("axis", [1, 2])
def test_a_ct_beside_its_contours_is_refused(axis):
    with pytest.raises(api.InputError, match="disagrees with its contours"):
        build_setup(build_case(hu=np.roll(HU, 5, axis)))


def test_a_body_contour_with_a_margin_is_no_disagreement():
    loose = build_ellipsoid("Body", (0, 0, 0), (181, 121, 1e5), "EXTERNAL")
    assert load_patient(build_case(structures=(loose, *ANATOMY[1:]))).review_reasons == ()
    assert build_setup(build_case(structures=(loose, *ANATOMY[1:]))).targets == ("ptv",)


def test_an_organ_that_the_ct_cuts_off_is_named_and_not_learnt_from(tmp_path):
    path = write_matfile(tmp_path / "case.mat", crop_ct(build_case(), z=slice(26)))
    patient = load_patient(path)
    assert any("'Bladder' is truncated" in reason for reason in patient.review_reasons)
    assert "bladder" in patient.truncated_roles
    assert "rectum" not in patient.truncated_roles
    assert_not_admitted(path, "'Bladder' is truncated")


def test_a_femur_that_continues_beyond_the_ct_is_no_review_reason():
    patient = load_patient(build_case(build_ellipsoid("Femur_L", (100, 0, -50), (20, 20, 70))))
    assert "femur_l" in patient.truncated_roles
    assert patient.review_reasons == ()


def build_circular_ct():
    grid = Grid(GRID.x_mm[10:-10], GRID.y_mm[2:-2], GRID.z_mm)
    outside = np.hypot(grid.x_mm, grid.y_mm[:, None]) > 140
    return Image(grid, np.where(outside, -2000, HU[:, 2:-2, 10:-10]))


@pytest.mark.parametrize("structures", [ANATOMY, ANATOMY[1:]], ids=["body", "no body"])
@pytest.mark.parametrize(
    "ct", [crop_ct(build_case(), x=NARROW).ct, build_circular_ct()], ids=["edge", "circle"]
)
def test_beams_through_tissue_outside_the_field_of_view_are_refused(ct, structures):
    case = build_case(ct=ct, structures=structures)
    assert any("wider than the CT's field of view" in reason for reason in load_patient(case).review_reasons)
    assert build_setup(case, 0).beams.gantry_deg == (0,)
    with pytest.raises(api.InputError, match="beams at 270° enter"):
        build_setup(case, 270)
    assert_not_admitted(case, "field of view")


def test_a_beam_may_exit_through_missing_tissue():
    assert build_setup(crop_ct(build_case(), x=NARROW), 90).beams.gantry_deg == (90,)


def test_contoured_missing_tissue_with_a_density_is_not_missing(tmp_path):
    case = crop_ct(build_case(build_slab("Extension", (-163, -125), (-70, 70))), x=NARROW)
    for source, density in (
        (write_directory(tmp_path / "case", case, {"Extension": 1}), "ct"),
        (case, "water"),
    ):
        assert load_patient(source, density=density).review_reasons == ()
        assert build_setup(source, 270, density=density).ct.grid.low_mm[0] <= -160


def edit_radiation_type(plan, radiation_type):
    if radiation_type == "brachytherapy":
        plan.FractionGroupSequence[0].NumberOfBrachyApplicationSetups = 1
        return
    for beam in plan.BeamSequence:
        beam.RadiationType = radiation_type.upper()
    if radiation_type == "proton":
        plan.SOPClassUID, plan.IonBeamSequence = uid.RTIonPlanStorage, plan.BeamSequence
        del plan.BeamSequence


@pytest.mark.parametrize("radiation_type", ["proton", "electron", "brachytherapy", "carbon"])
def test_a_plan_of_other_particles_is_neither_inverted_nor_learnt_from(tmp_path, radiation_type):
    dose_gy = np.full(GRID.shape, 78.0)
    if radiation_type == "carbon":
        pln = {"radiationMode": "carbon", "numOfFractions": 39.0}
        result = {"physicalDose": dose_gy.transpose(1, 2, 0) / 39}
        path = write_matfile(tmp_path / "case.mat", build_case(), pln=pln, resultGUI=result)
    else:
        path = write_directory(tmp_path / "case", replace(build_case(plan=PLAN), dose=Image(GRID, dose_gy)))
        edit_radiation_type(plan := dcmread(path / "RP.dcm"), radiation_type)
        plan.save_as(path / "RP.dcm")
    assert_not_admitted(path, f"not a photon plan.*'{radiation_type}'")
    with pytest.raises(api.InputError, match="not a photon plan"):
        api.invert(load_patient(path))


def test_identifiers_are_left_out_unless_kept(tmp_path):
    from kbp_core.case.matfile import write_setup

    header = {"PatientName": {"FamilyName": "SECRET"}, "PatientID": "SECRET"}
    technical = {"PatientPosition": "HFS", "Manufacturer": "Maker"}
    path = write_matfile(
        tmp_path / "case.mat",
        build_case(),
        {"dicomInfo": header | technical, "dicomMeta": header},
        pln={"radiationMode": "photons", "DicomInfo": {"Meta": header}},
        resultGUI={"w": 3.0, "doseMetaInfo": {"physicalDose": {"SOPInstanceUID": "SECRET"}}},
        notes={"dose_gy": 78.0, "earlier": np.array([{"dicomMeta": header}], object)},
        patientName="SECRET",
    )
    case = load_patient(path).case
    setup = build_setup(case)
    write_setup(tmp_path / "pushed.mat", case, setup)
    pushed = read_variables(tmp_path / "pushed.mat")
    assert "SECRET" not in repr(pushed)
    assert pushed["ct"]["dicomInfo"] == technical
    assert (pushed["resultGUI_beforeKbp"]["w"], pushed["notes"]["dose_gy"]) == (3, 78)

    write_setup(tmp_path / "kept.mat", case, setup, keep_identifiers=True)
    assert read_variables(tmp_path / "kept.mat")["ct"]["dicomMeta"] == header
    again = load_patient(tmp_path / "kept.mat").case
    write_setup(tmp_path / "again.mat", again, build_setup(again))
    assert "SECRET" not in repr(read_variables(tmp_path / "again.mat"))
