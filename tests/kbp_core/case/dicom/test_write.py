import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from pydicom import dcmread

from kbp_core.case.dicom import read_dicom, write_dicom
from kbp_core.case.dicom.study import create_dataset
from kbp_core.case.dicom.write_plan import photon_beam, rt_plan
from kbp_core.domain.case import Arc, PastPlan, Structure
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Image
from kbp_core.geometry.shape import Shape
from tests.support.dicom_phantom import (
    DOSE_GRID,
    GRID,
    PLAN,
    assert_is_phantom,
    get_shape,
    make_phantom,
    make_prism,
    make_rectangle,
)

ARC_PLAN = PastPlan(5, 50.0, (), Arc(200.0, 80.0), "arc", ((1.0, 2.0, 3.0),))


def write_and_read(case, directory, **options):
    write_dicom(case, directory / "out", label="case 1", **options)
    return read_dicom([directory / "out"])


def build_mlc_plan(study, structure_set):
    def build_control_point(weight, opening_mm, **values):
        positions = {"ASYMX": [-20, 20], "ASYMY": [-5, 5], "MLCX": [-opening_mm] * 2 + [opening_mm] * 2}
        devices = [
            create_dataset(RTBeamLimitingDeviceType=k, LeafJawPositions=v) for k, v in positions.items()
        ]
        return create_dataset(
            CumulativeMetersetWeight=weight, BeamLimitingDevicePositionSequence=devices, **values
        )

    mlc = create_dataset(
        RTBeamLimitingDeviceType="MLCX", NumberOfLeafJawPairs=2, LeafPositionBoundaries=[-5, 0, 5]
    )
    points = [
        build_control_point(0, 10, GantryAngle=30, GantryRotationDirection="NONE"),
        build_control_point(1, 15),
    ]
    beam = photon_beam(1, points, isocenter_mm=(0, 0, 0), dynamic=True, devices=[mlc])
    return rt_plan(study, structure_set, [beam], fractions=5, prescription_gy=50, metersets_mu=[123.4])


def test_round_trip_has_no_diagnostics(files):
    case = files.read()
    assert_is_phantom(case)
    assert (case.plan, case.warnings, case.dose_doubt, case.position) == (PLAN, (), "", "HFS")
    assert [(s.name, s.kind) for s in case.structures] == [
        (s.name, s.kind) for s in make_phantom().structures
    ]
    assert len(case.files) == 15


@pytest.mark.parametrize("position", ["HFP", "FFS", "FFP", "HFDL", "HFDR", "FFDL", "FFDR"])
def test_every_position_reads_back(tmp_path, position):
    case = write_and_read(make_phantom(position=position), tmp_path)
    assert_is_phantom(case)
    assert case.position == position


@pytest.mark.parametrize("arc", [Arc(200.0, 80.0), Arc(181.0, 179.0), Arc(180.0, 180.0), Arc(10.0, 20.0)])
def test_an_arc_reads_back(tmp_path, arc):
    plan = replace(ARC_PLAN, arc=arc)
    assert write_and_read(make_phantom(ct=None, dose=None, plan=plan), tmp_path).plan == plan


def test_names_and_partly_overlapping_rings_read_back(tmp_path):
    crossed = Shape.from_slices(
        GRID.z_mm[:2], [[make_rectangle(0, 20, 0, 10), make_rectangle(10, 30, 0, 10)]] * 2
    )
    structures = (Structure("Vessie é 膀胱", crossed), Structure("Empty", make_prism(None, [])))
    case = write_and_read(make_phantom(structures=structures, ct=None), tmp_path)
    assert get_shape(case, "Vessie é 膀胱").volume_cc == pytest.approx(1.2)
    assert not get_shape(case, "Empty")


def test_objects_are_new_unapproved_and_marked_as_research(phantom_directory, tmp_path):
    write_dicom(make_phantom(), tmp_path / "again", label="case 1")
    datasets = [
        dcmread(path) for directory in (phantom_directory, tmp_path / "again") for path in directory.iterdir()
    ]
    assert len({d.SOPInstanceUID for d in datasets}) == len(datasets)
    assert all(d.file_meta.MediaStorageSOPInstanceUID == d.SOPInstanceUID for d in datasets)
    assert len({d.FrameOfReferenceUID for d in datasets}) == 2
    assert all("research" in d.SeriesDescription for d in datasets)
    assert {d.ApprovalStatus for d in datasets if d.Modality in ("RTPLAN", "RTSTRUCT")} == {"UNAPPROVED"}
    z_by_uid = {d.SOPInstanceUID: d.ImagePositionPatient[2] for d in datasets if d.Modality == "CT"}
    for contour in dcmread(phantom_directory / "RS.dcm").ROIContourSequence[1].ContourSequence:
        assert z_by_uid[contour.ContourImageSequence[0].ReferencedSOPInstanceUID] == contour.ContourData[2]


@pytest.mark.skipif(not shutil.which("dciodvfy"), reason="dciodvfy (dicom3tools) is not installed")
@pytest.mark.parametrize(
    ("changes", "plan"),
    [
        ({}, None),
        ({"plan": ARC_PLAN, "position": "FFP"}, None),
        ({"plan": None, "ct": None}, None),
        ({}, build_mlc_plan),
    ],
)
def test_dciodvfy_finds_no_error(tmp_path, changes, plan):
    write_and_read(make_phantom(**changes), tmp_path, plan=plan)
    for path in sorted((tmp_path / "out").iterdir())[-4:]:
        run = subprocess.run(["dciodvfy", path], capture_output=True, text=True)
        assert [line for line in run.stderr.splitlines() if "Error" in line] == [], path.name
        assert run.returncode == 0, run.stderr


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dose_doubt": "Relative."}, "Relative"),
        ({"dose": Image(DOSE_GRID, np.full(DOSE_GRID.shape, np.nan))}, "undefined"),
        ({"plan": replace(PLAN, irregularities=("non-coplanar",))}, "non-coplanar"),
        ({"structures": (Structure("a\\b", make_prism(None, [])),)}, "backslash"),
    ],
)
def test_failed_write_leaves_no_files(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        write_and_read(make_phantom(**changes), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_non_empty_directory_is_not_modified(files):
    with pytest.raises(InputError, match="already exists"):
        write_dicom(make_phantom(), files.directory, label="other")
    assert_is_phantom(files.read())
