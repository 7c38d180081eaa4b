"""Exports of explicitly constructed deliveries, so that each expected value in the files is known."""

import json
import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from benchmarks.export_check import find_limit_violations
from kbp_core.case.dicom import read_dicom, write_dicom
from kbp_core.case.dicom.delivery import read_delivery
from kbp_core.case.dicom.export import export_plan
from kbp_core.case.dicom.exported import list_exported_files
from kbp_core.case.dicom.study import create_dataset
from kbp_core.delivery.dose import delivered_dose
from kbp_core.domain.case import Arc, Structure
from kbp_core.domain.delivery import Delivery, DeliveryBeam
from kbp_core.domain.machine_limits import MachineLimits
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.setup import Beams, Setup
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from tests.support.dicom_phantom import (
    LABEL,
    PhantomDirectory,
    assert_is_phantom,
    get_codes,
    make_phantom,
    make_prism,
    make_rectangle,
)
from tests.support.export_checks import find_dciodvfy_errors

LIMITS = MachineLimits(leaf_pairs=5)
needs_dciodvfy = pytest.mark.skipif(
    not shutil.which("dciodvfy"), reason="dciodvfy (dicom3tools) is not installed"
)


def make_beam(direction, gantry_deg, cumulative_mu, shifts_mm):
    n = len(gantry_deg)
    leaves_mm = np.array([[-10, -12.25, -8, -9, -10], [7, 11, 9.5, 6, 10]]) + np.reshape(shifts_mm, (n, 1, 1))
    jaws_mm = np.tile([[-30.0, 35], [-12.5, 7.5]], (n, 1, 1))
    return DeliveryBeam(
        direction,
        np.array(gantry_deg, float),
        leaves_mm,
        jaws_mm,
        np.array(cumulative_mu, float),
        np.full(n, 300.0),
    )


ARCS = (
    make_beam("CW", [352, 356, 0, 4], [0, 10, 25, 31.5], [0, 5, 9, 3]),
    replace(make_beam("CC", [4, 0, 356, 352], [0, 7, 14, 30], [3, 0, -4, 0]), collimator_deg=330),
)
SEGMENTS = (
    make_beam("NONE", [40] * 4, [0, 12, 12, 15.5], [0, 0, 8, 8]),
    replace(
        make_beam("NONE", [250] * 2, [0, 20], [1, 1]),
        collimator_deg=30,
        couch_deg=345,
        isocenter_mm=(1, 2, 3),
    ),
)


def make_delivery(beams=ARCS, position="HFS", isocenter_mm=(20.0, -15.0, 8.0), sad_mm=1000):
    return Delivery(
        beams,
        LIMITS.leaf_edges_mm,
        isocenter_mm,
        5,
        position,
        sad_mm,
        leaf_transmission=0.001,
        machine_name="Linac 2",
    )


def make_setup(case):
    structures = dict(zip(("body", "ptv"), case.structures, strict=False))
    beams, objectives = Beams((0,), (0, 0, 0), 5), (Objective("ptv", "SquaredDeviation", 1, 50),)
    water = ((-1000, 0), (0, 1), (3000, 2.5))
    return Setup(
        case.ct or make_phantom().ct, water, structures, ("ptv",), Prescription(50, 5), beams, 2.5, objectives
    )


def export_case(case, directory, beams=ARCS):
    directory.parent.mkdir(exist_ok=True)
    export_plan(
        directory,
        case,
        make_setup(case),
        make_delivery(beams, case.position, sad_mm=800),
        make_phantom().dose,
    )
    return PhantomDirectory(directory)


def read_rt_datasets(files):
    return [dcmread(files.directory / f"{name}.dcm") for name in ("RS", "RP", "RD")]


@pytest.mark.parametrize("beams", [ARCS, SEGMENTS])
def test_delivery_round_trip_satisfies_limits(tmp_path, beams):
    files = export_case(make_phantom(position="FFS"), tmp_path / "out", beams)
    actual = read_delivery(files.directory / "RP.dcm")
    assert (actual.fractions, actual.position, actual.isocenter_mm) == (5, "FFS", (20, -15, 8))
    assert (actual.sad_mm, actual.leaf_transmission, actual.machine_name) == (800, 0.001, "Linac 2")
    np.testing.assert_array_equal(actual.leaf_edges_mm, LIMITS.leaf_edges_mm)
    for read, expected in zip(actual.beams, beams, strict=True):
        assert (read.direction, read.isocenter_mm) == (expected.direction, expected.isocenter_mm)
        for name in vars(expected).keys() - {"direction", "isocenter_mm"}:
            np.testing.assert_allclose(getattr(read, name), getattr(expected, name), rtol=1e-9)
    assert find_limit_violations(files.directory / "RP.dcm", LIMITS.as_json()) == []
    assert {b.BeamType for b in read_rt_datasets(files)[1].BeamSequence} == {
        "DYNAMIC" if beams is ARCS else "STATIC"
    }


def test_non_dicom_case_exports_its_ct(tmp_path):
    case = export_case(make_phantom(), tmp_path / "out").read()
    assert_is_phantom(case)
    assert (case.plan.arc, case.plan.prescription_gy, case.plan.fractions) == (Arc(352, 4), 50, 5)
    assert case.warnings == ()
    assert len(list_exported_files(tmp_path / "out")) == 15


def test_matrad_types_and_names_are_converted_to_dicom(tmp_path):
    body, ptv, rectum = (s.shape for s in make_phantom().structures)
    structures = (
        Structure("a\\b\n", body, kind="OAR"),
        Structure("é" * 40, ptv, kind="TARGET"),
        Structure("", rectum, kind="OAR"),
    )
    case = export_case(make_phantom(structures=structures), tmp_path / "out").read()
    assert [(s.name, s.kind) for s in case.structures] == [
        ("a/b", "EXTERNAL"),
        ("é" * 32, "PTV"),
        ("ROI 3", "ORGAN"),
    ]


@pytest.mark.parametrize("with_ct", [True, False])
def test_an_export_joins_the_original_study(files, tmp_path, with_ct):
    files.edit(
        "*.dcm", SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë", PatientSex="F", StudyID="7"
    )
    slices = [dcmread(path) for path in sorted(files.directory.glob("CT*"))]
    old_uids = {
        d[key].value
        for d in (*slices, *read_rt_datasets(files))
        for key in ("SOPInstanceUID", "SeriesInstanceUID")
    }
    case = files.read() if with_ct else files.read("RS.dcm")
    exported = export_case(case, tmp_path / "out")
    structure_set, plan, dose = read_rt_datasets(exported)
    assert sorted(path.name for path in exported.directory.iterdir()) == ["RD.dcm", "RP.dcm", "RS.dcm"]
    for new in (structure_set, plan, dose):
        for key in (
            "PatientID",
            "PatientName",
            "PatientSex",
            "StudyInstanceUID",
            "StudyID",
            "FrameOfReferenceUID",
        ):
            assert new[key].value == slices[0][key].value
        assert not {new.SOPInstanceUID, new.SeriesInstanceUID} & old_uids
        assert "research" in new.SeriesDescription
    assert (plan.ApprovalStatus, structure_set.ApprovalStatus, plan.PlanIntent) == (
        "UNAPPROVED",
        "UNAPPROVED",
        "RESEARCH",
    )
    assert plan.ReferencedStructureSetSequence[0].ReferencedSOPInstanceUID == structure_set.SOPInstanceUID
    assert dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == plan.SOPInstanceUID
    (study,) = structure_set.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    (series,) = study.RTReferencedSeriesSequence
    assert (study.ReferencedSOPInstanceUID, series.SeriesInstanceUID) == (
        slices[0].StudyInstanceUID,
        slices[0].SeriesInstanceUID,
    )
    z_by_uid = {d.SOPInstanceUID: d.ImagePositionPatient[2] for d in slices}
    assert [image.ReferencedSOPInstanceUID for image in series.ContourImageSequence] == list(z_by_uid)
    for contour in (c for roi in structure_set.ROIContourSequence for c in roi.ContourSequence):
        assert z_by_uid[contour.ContourImageSequence[0].ReferencedSOPInstanceUID] == contour.ContourData[2]


@pytest.mark.filterwarnings("ignore:The value length")
def test_an_invalid_id_is_copied_and_never_quoted(files, tmp_path, caplog, recwarn):
    files.edit("*.dcm", PatientID=LABEL * 8, PatientName=LABEL * 8)
    case = files.read()
    caplog.clear(), recwarn.clear()
    with caplog.at_level(logging.INFO):
        exported = export_case(case, tmp_path / "out")
    assert LABEL not in f"{caplog.text} {[str(w.message) for w in recwarn]} {case}"
    assert (LABEL * 8).encode() in (exported.directory / "RP.dcm").read_bytes()


@needs_dciodvfy
@pytest.mark.parametrize("beams", [ARCS, SEGMENTS])
def test_dciodvfy_finds_no_error(files, tmp_path, beams):
    assert (
        find_dciodvfy_errors(
            export_case(files.read() if beams is ARCS else make_phantom(), tmp_path / "out", beams).directory
        )
        == []
    )


def test_export_locates_original_ct_or_reports_it_missing(files, tmp_path):
    source = files.read()
    exported = export_case(source, tmp_path / "plan" / "dicom")
    without_ct = exported.read()
    assert (without_ct.ct, without_ct.plan.arc) == (None, Arc(352, 4))
    assert get_codes(without_ct) == ["export_ct_missing"]
    both = read_dicom([files.directory, exported.directory])
    assert_is_phantom(both)
    assert both.plan.arc == Arc(352, 4)
    result = tmp_path / "plan" / "result.json"
    result.write_text(json.dumps({"dicom": {"ct": list(map(str, source.dicom_files[1:]))}}))
    assert_is_phantom(located := read_dicom([result.parent]))
    assert get_codes(located) == ["export_ct_located"]
    files.edit("CT*", SeriesInstanceUID="1.2.3")  # replaced by another series
    assert exported.read().ct is None


def test_export_nested_in_case_directory_is_excluded(files):
    files.remove("RP.dcm", "RD.dcm")
    before = files.read()
    export_case(before, files.directory / "plan" / "dicom")
    (files.directory / "plan" / "result.json").write_text("{}")
    assert files.read().files == before.files
    assert get_codes(files.read()) == ["export_excluded"]


@pytest.mark.parametrize("position", ["HFS", "FFP", "HFDL"])
def test_dose_centroid_matches_exported_beam_geometry(tmp_path, position):
    """IEC 61217's room axes in the patient follow from the CT's own orientation: a row is X, and a column is down."""
    axis_mm = np.arange(-60.0, 61, 2.5)
    grid = Grid(axis_mm, axis_mm, axis_mm)
    body, ptv = (make_prism(make_rectangle(-mm, mm, -mm, mm), range(1, 48), axis_mm) for mm in (56, 10))
    case = make_phantom(
        structures=(Structure("Body", body), Structure("PTV", ptv)),
        ct=Image(grid, np.zeros(grid.shape)),
        plan=None,
        dose=None,
        position=position,
    )
    write_dicom(case, tmp_path / "case", label="cube")
    source = read_dicom([tmp_path / "case"])
    lateral_beam = replace(
        make_beam("NONE", [90, 90], [0, 100], [20, 20]),
        jaws_mm=np.tile([[-30.0, 35], [2.5, 12.5]], (2, 1, 1)),
    )
    lateral = make_delivery((lateral_beam,), position, (0.0, 0.0, 0.0))
    export_plan(
        tmp_path / "out", source, make_setup(source), lateral, delivered_dose(lateral, make_setup(source))
    )

    orientation = np.array(dcmread(tmp_path / "case" / "CT0001.dcm").ImageOrientationPatient, float)
    right, up = orientation[:3], -orientation[3:]
    assert dcmread(tmp_path / "out" / "RP.dcm").PatientSetupSequence[0].PatientPosition == position
    dose = read_dicom([tmp_path / "out"]).dose
    hot = np.flatnonzero(dose.values > 0.4 * dose.values.max())
    centre_mm = np.average(dose.grid.get_points_mm(hot), axis=0, weights=dose.values.ravel()[hot])
    # At 90° the source is to the right, and the collimator's X points down.
    assert centre_mm @ right > 3
    assert [-centre_mm @ up, centre_mm @ np.cross(up, right)] == pytest.approx([19.2, 7.5], abs=1)


def test_assumed_position_is_marked_in_export(files, tmp_path):
    assert not files.read().position_assumed and not files.read("RS.dcm", "RP.dcm").position_assumed
    exported = export_case(files.read("RS.dcm"), tmp_path / "out")
    assert "assumed" in read_rt_datasets(exported)[1].PatientSetupSequence[0].SetupTechniqueDescription
    assert exported.read().position_assumed
    assert not read_dicom([files.directory, exported.directory]).position_assumed  # confirmed by the CT
    files.edit("RP.dcm", lambda plan: plan.pop("PatientSetupSequence"))
    assert files.read("RS.dcm", "RP.dcm").position_assumed


def modify_first_point(**values):
    return lambda plan: plan.BeamSequence[0].ControlPointSequence[0].update(create_dataset(**values))


@pytest.mark.parametrize(
    ("modify", "cause"),
    [
        (
            lambda plan: setattr(plan.BeamSequence[0].ControlPointSequence[1], "BeamLimitingDeviceAngle", 5),
            "turns within",
        ),
        (lambda plan: setattr(plan.BeamSequence[0], "RadiationType", "ELECTRON"), "photon"),
        (
            lambda plan: plan.BeamSequence[0].BeamLimitingDeviceSequence.append(
                create_dataset(RTBeamLimitingDeviceType="MLCX2")
            ),
            "two layers",
        ),
        (
            lambda plan: plan.BeamSequence[0].add_new(
                "ApplicatorSequence", "SQ", [create_dataset(ApplicatorID="C10")]
            ),
            "applicator",
        ),
        (
            lambda plan: plan.FractionGroupSequence[0].ReferencedBeamSequence[1].pop("BeamMeterset"),
            "beam 2 has no monitor units",
        ),
        (modify_first_point(TableTopRollAngle=2.0), "tilted"),
        (modify_first_point(NominalBeamEnergy=15), "several energies"),
        (
            lambda plan: setattr(
                plan.BeamSequence[0].ControlPointSequence[1], "IsocenterPosition", [0, 0, 0]
            ),
            "isocentre moves",
        ),
        (modify_first_point(GantryRotationDirection="CC"), "turns back"),
        (modify_first_point(CumulativeMetersetWeight=0.5), "do not rise"),
        (lambda plan: setattr(plan.BeamSequence[1], "NumberOfWedges", 1), "wedge"),
        (lambda plan: plan.BeamSequence[1].BeamLimitingDeviceSequence.pop(), "leaves"),
        (lambda plan: plan.BeamSequence[1].ControlPointSequence.pop(), "lacks control points"),
    ],
)
def test_unsupported_plan_is_rejected(files, tmp_path, modify, cause):
    exported = export_case(files.read(), tmp_path / "out")
    exported.edit("RP.dcm", modify)
    with pytest.raises(InputError, match=f"RP.dcm.*{cause}"):
        read_delivery(exported.directory / "RP.dcm")


def test_another_program_s_plan_needs_no_x_jaws_or_dose_rate(files, tmp_path):
    def convert_to_foreign_plan(plan):
        plan.remove_private_tags()
        plan.Manufacturer = "Another"
        for beam in plan.BeamSequence:
            del beam.BeamLimitingDeviceSequence[0]
            del beam.ControlPointSequence[0].BeamLimitingDevicePositionSequence[0]
            for point in beam.ControlPointSequence:
                del point.DoseRateSet

    exported = export_case(files.read(), tmp_path / "out")
    exported.edit("RP.dcm", convert_to_foreign_plan)
    delivery = read_delivery(exported.directory / "RP.dcm")
    assert delivery.beams[1].jaws_mm[-1].tolist() == [[-200, 200], [-12.5, 7.5]]
    assert (delivery.leaf_transmission, delivery.dosimetric_leaf_gap_mm) == (0.015, 1.4)


@pytest.mark.parametrize(
    ("beams", "limit", "boundary_value", "violating_value"),
    [
        (ARCS, "leaf_travel_mm", 20, 19.9),
        (ARCS, "leaf_span_mm", 5, 4.9),
        (ARCS, "leaf_gap_mm", 15, 15.1),
        (ARCS, "leaf_boundaries_mm", LIMITS.leaf_edges_mm, 0.8 * LIMITS.leaf_edges_mm),
        (ARCS, "leaf_pairs", 5, 7),
        (ARCS, "leaf_speed_mm_s", 6 / 1.3, 4.6),
        (ARCS, "max_gantry_speed_deg_s", 4 / 1.3, 3.07),
        (ARCS, "min_gantry_speed_deg_s", 4 / 3.2, 1.26),
        (ARCS, "max_dose_rate_mu_min", 300, 299),
        (ARCS, "min_dose_rate_mu_min", 300, 301),
        (ARCS, "control_point_deg", 4, 3.9),
        (SEGMENTS, "max_segments", 3, 2),
        (SEGMENTS, "min_segment_mu", 3.5, 3.6),
    ],
)
def test_checker_detects_each_limit_violation(files, tmp_path, beams, limit, boundary_value, violating_value):
    path = export_case(files.read(), tmp_path / "out", beams).directory / "RP.dcm"
    assert find_limit_violations(path, LIMITS.as_json() | {limit: boundary_value}) == []
    violations = find_limit_violations(path, LIMITS.as_json() | {limit: violating_value})
    assert violations
    assert all(limit in violation for violation in violations)


@pytest.mark.parametrize(
    ("invalid_beam", "violation"),
    [
        (make_beam("CW", [178, 182], [0, 10], [0, 0]), "180°"),
        (make_beam("NONE", [0, 0], [0, 10], [0, 1]), "moves"),
    ],
)
def test_checker_detects_impossible_motion(files, tmp_path, invalid_beam, violation):
    (actual,) = find_limit_violations(
        export_case(files.read(), tmp_path / "out", (invalid_beam,)).directory / "RP.dcm", LIMITS.as_json()
    )
    assert violation in actual
