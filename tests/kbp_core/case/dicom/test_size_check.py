import pytest
from pydicom.uid import DeflatedExplicitVRLittleEndian

from kbp_core import limits
from kbp_core.case.dicom import size_check
from kbp_core.errors import InputError
from tests.support.dicom_phantom import assert_is_phantom

ACTUAL_COUNTS = {"STRUCTURES": 3, "CONTOURS": 24, "CONTOUR_POINTS": 96}


def deflate(dataset):
    dataset.file_meta.TransferSyntaxUID = DeflatedExplicitVRLittleEndian


@pytest.fixture(params=[None, deflate])
def path(request, files, monkeypatch):
    monkeypatch.setattr(size_check, "_MAX_UNCHECKED_BYTES", 0)
    files.edit("RS.dcm", request.param)
    return files.directory / "RS.dcm"


def check_file_size(path):
    with path.open("rb") as stream:
        size_check.check_raw_size(path, stream, stream.read(1024), path.stat().st_size)


def test_a_structure_set_at_the_limits_is_read(files, path, monkeypatch):
    for name, count in ACTUAL_COUNTS.items():
        monkeypatch.setattr(limits, name, limits.SizeLimit(count, name))
    assert_is_phantom(files.read())


@pytest.mark.parametrize("name", ACTUAL_COUNTS)
def test_oversized_structure_set_is_rejected_before_parsing(path, monkeypatch, name):
    monkeypatch.setattr(limits, name, limits.SizeLimit(ACTUAL_COUNTS[name] * 3 // 4, name))
    with pytest.raises(InputError, match=f"{name} is beyond the limit"):
        check_file_size(path)


def test_a_deflated_file_is_measured_before_it_is_inflated(files, monkeypatch):
    files.edit("RD.dcm", deflate)
    monkeypatch.setattr(limits, "DEFLATED_BYTES", limits.SizeLimit(1500, "bytes"))
    with pytest.raises(InputError, match=r"RD\.dcm: .* beyond the limit of 1,500"):
        files.read()
