import os
import random

import numpy as np
import pytest
from pydicom.uid import ExplicitVRLittleEndian

from kbp_core.case.dicom.study import create_dataset
from kbp_core.errors import InputError
from tests.support.corruption import drop_element, flip_bytes, truncate
from tests.support.dicom_phantom import LABEL, make_contour, make_rectangle

FILE_NAMES = ["CT0002.dcm", "RS.dcm", "RP.dcm", "RD.dcm"]
ROUNDS = int(os.environ.get("KBP_FUZZ_ROUNDS", 16))


def load_all(case):
    return [s.shape.volume_cc for s in case.structures] + [i.values.sum() for i in (case.ct, case.dose) if i]


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("fraction", [0, 0.02, 0.1, 0.3, 0.6, 0.9, 0.999])
def test_truncation_is_rejected_on_open(files, name, fraction):
    path = files.directory / name
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        files.read()


@pytest.mark.parametrize(
    ("pattern", "values", "limit"),
    [
        ("CT0002.dcm", {"Rows": 60000, "Columns": 60000}, "voxels"),
        ("RD.dcm", {"NumberOfFrames": 2_000_000_000}, "voxels"),
        ("RD.dcm", {"PixelSpacing": [1e9, 1e9]}, "mm from the origin"),
        (
            "RS.dcm",
            {"StructureSetROISequence": [create_dataset(ROINumber=n) for n in range(1001)]},
            "structures",
        ),
    ],
)
def test_limits(files, pattern, values, limit):
    files.edit(pattern, **values)
    with pytest.raises(InputError, match=f"{pattern}: .* {limit}.* beyond the limit of"):
        files.read()


@pytest.mark.parametrize(
    ("declared", "cause"), [(10**9, "beyond the limit"), (40, "lacks some of its points")]
)
def test_contour_with_fewer_points_than_declared(files, declared, cause):
    truncated_contour = make_contour(make_rectangle(0, 1, 0, 1), 2)
    truncated_contour.NumberOfContourPoints = declared
    files.set_ptv_contours([truncated_contour])
    with pytest.raises(InputError, match=rf"RS\.dcm.*{cause}"):
        files.read()


@pytest.mark.parametrize("number", [b"1x.0000", b"nan    ", b"1e+300 "])
def test_corrupt_structure_fails_on_first_use(files, number):
    path = files.directory / "RS.dcm"
    path.write_bytes(path.read_bytes().replace(b"48.0000", number, 1))
    body, ptv, _ = files.read().structures
    assert ptv.shape.volume_cc == pytest.approx(3)
    with pytest.raises(InputError, match=r"RS\.dcm"):
        _ = body.shape


def test_modification_after_open_is_detected(files):
    case = files.read()
    files.remove("CT0004.dcm")
    files.edit("RD.dcm", SOPInstanceUID="1.2.3")
    for image, cause in ((case.ct, r"CT0004\.dcm: No such file"), (case.dose, r"RD\.dcm has changed")):
        with pytest.raises(InputError, match=cause):
            _ = image.values


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("corrupt", [truncate, flip_bytes, drop_element])
@pytest.mark.parametrize("name", FILE_NAMES)
def test_corruption_yields_case_or_input_error(files, name, corrupt):
    files.remove("CT000[4-9].dcm", "CT001*")
    path = files.directory / name
    encodings = [path.read_bytes()]

    def use_undefined_lengths(dataset):
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        for element in dataset.iterall():
            element.is_undefined_length = element.VR == "SQ"

    files.edit(name, use_undefined_lengths)
    encodings.append(path.read_bytes())
    expected = load_all(files.read())
    for seed in range(ROUNDS):
        path.write_bytes(encodings[seed % 2])
        corrupt(path, random.Random(seed))
        try:
            case = files.read()
            assert np.isfinite(load_all(case)).all(), seed
            assert corrupt is not truncate or load_all(case) == expected, seed
            message = " ".join(case.warnings)
        except InputError as error:
            message = str(error)
            assert str(files.directory) in message, seed
        assert LABEL not in message, seed
