import shutil

import pytest
from pydicom import dcmread, dcmwrite, uid

from kbp_core.case.dicom import read_dicom, write_dicom
from kbp_core.case.dicom.study import create_dataset
from kbp_core.errors import InputError
from tests.support.dicom_phantom import LABEL, PLAN, assert_is_phantom, get_codes, make_phantom


def create_reference_sequence(dataset):
    return [create_dataset(ReferencedSOPInstanceUID=dataset.SOPInstanceUID)]


def get_error_message(files, *names):
    with pytest.raises(InputError) as error_info:
        files.read(*names)
    assert LABEL not in str(error_info.value)
    return str(error_info.value)


@pytest.mark.parametrize("implicit", [True, False])
def test_nested_files_without_preamble_or_extension(files, implicit):
    files.edit("CT0001.dcm", to="scout.dcm", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    files.edit("CT0001.dcm", to="mr.dcm", Modality="MR", SOPClassUID=uid.MRImageStorage)
    for n, path in enumerate(sorted(files.directory.glob("[CR]*"))):
        dataset = dcmread(path)
        del dataset.file_meta
        dataset.preamble = None
        target = files.directory / f"é {n % 3}" / "deeper" / f"IM{n}"
        target.parent.mkdir(parents=True, exist_ok=True)
        dcmwrite(target, dataset, implicit_vr=implicit, little_endian=True)
        path.unlink()
    unrelated_files = {
        "notes.txt": b"hello",
        "empty": b"",
        "._RS.dcm": b"\0\5\26\7",
        "raw.bin": b"\x08\0\1\0" * 99,
        "a.dcm": b"text",
    }
    for name, content in unrelated_files.items():
        (files.directory / name).write_bytes(content)
    (files.directory / "loop").symlink_to(files.directory)
    before = {path: path.read_bytes() for path in files.directory.glob("*/deeper/*")}
    case = files.read()
    assert_is_phantom(case)
    assert case.plan == PLAN
    assert case.warnings == ("A file is not in DICOM format, and was left out.",)
    assert case.warnings[0].paths == (files.directory / "a.dcm",)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_copies_count_once(files, phantom_directory):
    files.copy_directory(phantom_directory, "backup")
    case = files.read("", "RS.dcm", "backup")
    assert_is_phantom(case)
    assert case.warnings == ()


def test_two_objects_with_one_uid_are_not_copies(files):
    shutil.copy(files.directory / "RD.dcm", files.directory / "other.dcm")
    files.edit("other.dcm", DoseGridScaling=1)
    assert "2 doses" in get_error_message(files)
    assert_is_phantom(files.read("", "RD.dcm"))


def test_two_patients_are_never_mixed(files):
    write_dicom(make_phantom(position="FFS"), files.directory / "second", label="other")
    files.remove("second/RP.dcm")
    message = get_error_message(files)
    assert all(part in message for part in ("more than one patient", "case/RS.dcm", "second/RS.dcm"))
    assert_is_phantom(files.read("", "RS.dcm"))
    assert files.read("", "second/RS.dcm").position == "FFS"
    assert "another patient" in get_error_message(files, "RS.dcm", "second/RD.dcm")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"PatientID": "other"}, "another patient"),
        ({"PatientID": "", "PatientName": "B"}, "another patient"),
        ({"FrameOfReferenceUID": "1.2.3"}, "another frame"),
    ],
)
def test_mismatched_file_is_excluded_although_referenced(files, values, cause):
    files.edit("RD.dcm", **values)
    files.edit("CT*", **values)
    case = files.read()
    assert (case.ct, case.dose) == (None, None)
    assert [cause in warning and LABEL not in warning for warning in case.warnings] == [True, True]
    assert get_codes(case) == ["files_excluded"] * 2
    assert cause in get_error_message(files, "", "RD.dcm")


def test_structure_set_is_selected_by_plan_reference(files):
    files.edit("RS.dcm", lambda d: d.StructureSetROISequence[1].update({"ROIName": "Old"}), to="old.dcm")
    assert_is_phantom(files.read())
    old = files.read("", "old.dcm")
    assert (old.structures[1].name, old.plan, old.dose) == ("Old", None, None)
    files.remove("RP.dcm")
    assert all(part in get_error_message(files) for part in ("2 structure sets", "RS.dcm", "old.dcm"))


def test_plan_is_selected_by_dose_reference(files):
    second = files.edit(
        "RP.dcm", lambda d: d.FractionGroupSequence[0].update({"NumberOfFractionsPlanned": 5}), to="boost.dcm"
    )
    assert files.read().plan == PLAN
    assert get_codes(files.read()) == ["file_selected_by_reference"]
    boost = files.read("", "boost.dcm")
    assert (boost.plan.fractions, boost.dose) == (5, None)
    assert "another plan" in get_error_message(files, "", "boost.dcm", "RD.dcm")
    files.edit(
        "RD.dcm",
        to="boost-dose.dcm",
        ReferencedRTPlanSequence=create_reference_sequence(second),
        DoseGridScaling=1,
    )
    assert "2 plans" in get_error_message(files)
    assert_is_phantom(files.read("", "RP.dcm"))
    assert files.read("", "boost-dose.dcm").plan.fractions == 5


def test_ct_series_is_selected_by_structure_set_reference(files):
    for n in (1, 2):
        files.edit(f"CT000{n}.dcm", to=f"A{n}.dcm", SeriesInstanceUID="1.2.3")
    assert_is_phantom(files.read())
    files.edit("RS.dcm", ReferencedFrameOfReferenceSequence=None)
    assert "2 CT series" in get_error_message(files)
    assert_is_phantom(files.read("", "CT0005.dcm"))


def test_unreferenced_files_are_paired_with_a_diagnostic(files):
    files.edit(
        "RP.dcm", SOPInstanceUID="1.2.3", ReferencedStructureSetSequence=None, FrameOfReferenceUID=None
    )
    files.edit("CT*", SeriesInstanceUID="1.2.4")
    case = files.read()
    assert_is_phantom(case)
    assert get_codes(case) == ["files_paired_without_reference"] * 3


def test_input_without_structure_set_is_rejected(files):
    (files.directory / "notes.txt").write_text("hello")
    assert f"or dose grid. ({files.directory / 'notes.txt'})" in get_error_message(files, "notes.txt")
    assert files.read("RS.dcm", "notes.txt").warnings[0].paths == (files.directory / "notes.txt",)
    assert "no DICOM structure set" in get_error_message(files, "RP.dcm")
    with pytest.raises(InputError, match="absent: No such file"):
        read_dicom([files.directory / "absent"])
