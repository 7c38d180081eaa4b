import pytest
from pydicom import dcmread, uid

from kbp_core.case.dicom.source_study import read_source_study
from kbp_core.domain.materials import build_planning_ct
from kbp_core.errors import InputError
from tests.support.dicom_phantom import assert_is_phantom, get_codes
from tests.support.segmentations import read_ct_slices, write_enhanced_ct


def add_acquisition(files, shift_mm=0.0, **values):
    def modify(dataset):
        dataset.ImagePositionPatient[2] += shift_mm
        dataset.RescaleIntercept += 100

    for path in sorted(files.directory.glob("CT*")):
        files.edit(path.name, modify, to=f"A{path.name}", **values)


@pytest.mark.parametrize("encoding", ["same", "implicit", "compressed"])
def test_same_instance_counts_once(files, encoding):
    for path in list(files.directory.iterdir()):
        dataset = dcmread(path)
        dataset.file_meta.SourceApplicationEntityTitle = "ARCHIVE"
        dataset.private_block(0x0009, "Archive", create=True).add_new(1, "LO", "stored")
        if encoding == "implicit":
            dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        elif encoding == "compressed" and dataset.Modality == "CT":
            dataset.compress(uid.RLELossless, encoding_plugin="pydicom", generate_instance_uid=False)
        dataset.save_as(path.with_name(f"copy-{path.name}"))
    case = files.read()
    assert_is_phantom(case)
    assert case.warnings == ()


def test_one_uid_with_other_pixels_is_no_copy(files):
    dataset = dcmread(files.directory / "CT0003.dcm")
    dataset.PixelData = bytes(len(dataset.PixelData))
    dataset.save_as(files.directory / "other.dcm")
    with pytest.raises(InputError, match="different CT slices at one position"):
        files.read()


@pytest.mark.parametrize(
    ("shift_mm", "values"), [(0, {"AcquisitionNumber": 7}), (1, {"AcquisitionNumber": 7}), (0, {})]
)
def test_referenced_acquisition_is_selected(files, shift_mm, values):
    add_acquisition(files, shift_mm, **values)
    case = files.read()
    assert_is_phantom(case)
    assert get_codes(case) == ["ct_acquisition_selected"]
    assert len(read_source_study(case)[1].images) == 12


def test_unreferenced_acquisitions_need_a_named_slice(files):
    add_acquisition(files, AcquisitionNumber=7)
    for path in list(files.directory.glob("CT*")):
        files.edit(path.name, SOPInstanceUID=uid.generate_uid())
    with pytest.raises(InputError, match="do not reference one"):
        files.read()
    assert_is_phantom(files.read("", "CT0002.dcm"))


def test_consecutive_acquisitions_are_one_ct(files):
    for index, path in enumerate(sorted(files.directory.glob("CT*"))):
        files.edit(path.name, AcquisitionNumber=index // 4)
    assert_is_phantom(files.read())
    assert files.read().warnings == ()


def test_enhanced_copy_in_the_series_is_not_mixed_with_the_slices(files):
    write_enhanced_ct(files.directory / "enhanced.dcm", read_ct_slices(files.directory))
    assert_is_phantom(files.read())


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"FrameOfReferenceUID": "1.2.3"}, "another frame of reference"),
        ({"PatientID": "B"}, "another patient"),
    ],
)
def test_missing_ct_error_says_why_it_was_skipped(files, values, cause):
    files.edit("CT*", **values)
    files.edit("RD.dcm", **values)
    case = files.read()
    with pytest.raises(InputError, match=f"there is no CT.*{cause}.*12 CT files") as error_info:
        build_planning_ct(case, case.structures[0], in_water=False)
    assert "RTDOSE" not in str(error_info.value)
