import gdcm
import numpy as np
import pytest
from pydicom import dcmread, dcmwrite, uid
from pydicom.encaps import encapsulate

from kbp_core.case.dicom.study import create_dataset
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid
from tests.support.dicom_phantom import (
    DOSE_GRID,
    GRID,
    assert_is_phantom,
    compute_dose_gy,
    compute_hu,
    get_messages,
)

LEFT, POSTERIOR = np.array([1, 0, 0]), np.array([0, 1, 0])
# Seen from the couch's foot: the patient's direction that points right, and the one that points down.
POSITIONS = {
    "HFS": (LEFT, POSTERIOR),
    "HFP": (-LEFT, -POSTERIOR),
    "FFS": (-LEFT, POSTERIOR),
    "FFP": (LEFT, -POSTERIOR),
    "HFDL": (-POSTERIOR, LEFT),
    "HFDR": (POSTERIOR, -LEFT),
    "FFDL": (POSTERIOR, LEFT),
    "FFDR": (-POSTERIOR, -LEFT),
}


def set_image_geometry(dataset, grid, z_mm, right, down):
    """Set the geometry attributes, and return the (x, y, z) that DICOM defines for each (frame, row, column)."""
    corner = np.append(np.where((right + down > 0), grid.low_mm, grid.high_mm)[:2], z_mm[0])
    columns, rows = (int(np.abs(direction) @ grid.shape[::-1]) for direction in (right, down))
    across, along = (float(np.abs(direction) @ grid.spacing_mm) for direction in (right, down))
    dataset.ImageOrientationPatient, dataset.ImagePositionPatient = (
        np.r_[right, down].tolist(),
        corner.tolist(),
    )
    dataset.Rows, dataset.Columns, dataset.PixelSpacing = rows, columns, [along, across]
    k, j, i = np.indices((len(z_mm), rows, columns))[..., None]
    return corner + i * across * right + j * along * down + (np.array(z_mm) - z_mm[0])[k] * [0, 0, 1]


def set_dose_pixels(dataset, position="HFS", *, descending=False, absolute=False, grid=DOSE_GRID, scale=1.0):
    right, down = POSITIONS[position]
    z_mm = grid.z_mm[::-1] if descending else grid.z_mm
    points = set_image_geometry(dataset, grid, z_mm, right, down)
    dataset.GridFrameOffsetVector = (
        z_mm if absolute else (z_mm - z_mm[0]) * np.cross(right, down)[2]
    ).tolist()
    dataset.update({"BitsAllocated": 32, "BitsStored": 32, "HighBit": 31, "DoseGridScaling": 1e-6})
    dataset.NumberOfFrames = len(z_mm)
    dataset.PixelData = np.rint(scale * (40 + points @ [0.1, 0.2, 0.5]) * 1e6).astype("<u4").tobytes()


def add_beam_dose(files, beams, scale, **options):
    def modify(dataset):
        set_dose_pixels(dataset, scale=scale, **options)
        group = create_dataset(ReferencedBeamSequence=[create_dataset(ReferencedBeamNumber=n) for n in beams])
        dataset.ReferencedRTPlanSequence[0].ReferencedFractionGroupSequence = [group]

    files.edit(
        "RD.dcm", modify, to=f"beam{len(list(files.directory.glob('beam*')))}.dcm", DoseSummationType="BEAM"
    )


@pytest.mark.parametrize("position", POSITIONS)
def test_each_position_reads_in_patient_coordinates(files, position):
    def reorient(dataset):
        points = set_image_geometry(
            dataset, GRID, [float(dataset.ImagePositionPatient[2])], *POSITIONS[position]
        )
        dataset.PixelData = (points @ [1, 7, 29]).astype("<i2").tobytes()

    files.edit("CT*", reorient, PatientPosition=position)
    files.edit("RD.dcm", lambda dataset: set_dose_pixels(dataset, position))
    files.edit("RP.dcm", PatientSetupSequence=None)
    case = files.read()
    assert_is_phantom(case)
    assert case.position == position
    assert ("not head-first supine" in case.plan.irregularities) == (position != "HFS")
    files.edit("CT*", PatientPosition=None)
    assert files.read().position == position


def test_plan_position_overrides_ct_position(files):
    files.edit("RP.dcm", PatientSetupSequence=[create_dataset(PatientSetupNumber=1, PatientPosition="FFP")])
    assert files.read("RS.dcm", "RP.dcm").position == files.read().position == "FFP"
    assert files.read().warnings == ("The patient was scanned HFS but planned FFP.",)


def test_slice_order_comes_from_positions_alone(files):
    files.edit("CT*", InstanceNumber=1, SliceThickness=None)
    for path, n in zip(
        sorted(files.directory.glob("CT*")), np.random.default_rng(0).permutation(12), strict=True
    ):
        path.rename(path.with_name(f"{n}.dcm"))
    assert_is_phantom(files.read())


def test_each_slice_has_its_own_rescaling(files):
    def halve_slope(dataset):
        dataset.PixelData = (dataset.pixel_array * 2 + 3001).astype("<u2").tobytes()
        dataset.PixelRepresentation = 0

    files.edit("CT0005.dcm", halve_slope, RescaleSlope=0.5, RescaleIntercept=-1500.25)
    np.testing.assert_array_equal(
        files.read().ct.values - compute_hu(GRID),
        np.broadcast_to((np.arange(12) == 4)[:, None, None] / 4, GRID.shape),
    )


@pytest.mark.parametrize(
    ("pattern", "values", "cause"),
    [
        ("CT*", {"ImageOrientationPatient": [1, 0, 0, 0, 0.9848, 0.1736]}, "oblique, tilted"),
        ("CT*", {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}, "not axial"),
        ("RD.dcm", {"ImageOrientationPatient": [0.9848, 0.1736, 0, -0.1736, 0.9848, 0]}, "oblique"),
        ("CT0012.dcm", {"ImagePositionPatient": [-40, -52, 23]}, "tilted or sheared"),
        ("CT0012.dcm", {"ImagePositionPatient": [-40, -55, 20]}, "at one position"),
        ("CT0012.dcm", {"PixelSpacing": [5, 4.1]}, "differs from"),
        ("RD.dcm", {"GridFrameOffsetVector": list(range(3, 11))}, "start neither"),
        ("RD.dcm", {"GridFrameOffsetVector": [0, 5, 15, 10, 20, 25, 30, 35]}, "out of order"),
    ],
)
def test_unsupported_grid_geometry_is_rejected(files, pattern, values, cause):
    files.edit(pattern, **values)
    with pytest.raises(InputError, match=rf"{pattern[:2]}\d*\.dcm.*{cause}"):
        files.read()


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEG2000Lossless])
def test_compressed_pixels(files, syntax):
    def compress(dataset):
        padded = np.pad(dataset.pixel_array, ((0, 12), (0, 8)))  # the encoder needs 32 x 32
        dataset.Rows, dataset.Columns, dataset.PixelData = 32, 32, padded.tobytes()
        dataset.compress(syntax, generate_instance_uid=False)

    files.edit("CT*", compress)
    np.testing.assert_array_equal(files.read().ct.values[:, :20, :24], compute_hu(GRID))
    path = files.directory / "CT0003.dcm"
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=r"CT0003\.dcm is truncated"):
        files.read()


@pytest.mark.parametrize("syntax", [uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless])
def test_lossless_jpeg(files, syntax):
    for path in files.directory.glob("CT*"):
        reader, modify, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
        reader.SetFileName(str(path))
        assert reader.Read()
        modify.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str(syntax))))
        modify.SetInput(reader.GetImage())
        assert modify.Change()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(modify.GetOutput())
        assert writer.Write()
        assert dcmread(path).file_meta.TransferSyntaxUID == syntax
    assert_is_phantom(files.read())


def test_a_missing_decoder_is_named_when_the_pixels_are_needed(files):
    def set_unsupported_syntax(dataset):
        dataset.file_meta.TransferSyntaxUID = uid.JPEG2000MCLossless
        dataset.PixelData = encapsulate([b"\0\0"])
        dataset["PixelData"].VR = "OB"

    files.edit("CT*", set_unsupported_syntax)
    case = files.read()
    with pytest.raises(InputError, match=r"CT0001\.dcm is compressed as JPEG.*no decoder.*uncompressed"):
        _ = case.ct.values


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.ExplicitVRBigEndian]
)
def test_other_encodings(files, syntax):
    for path in files.directory.iterdir():
        dataset = dcmread(path)
        list(dataset.iterall())
        if "PixelData" in dataset and not syntax.is_little_endian:
            dataset.PixelData = dataset.pixel_array.byteswap().tobytes()
        dataset.file_meta.TransferSyntaxUID = syntax
        dcmwrite(path, dataset, implicit_vr=False, little_endian=syntax.is_little_endian, force_encoding=True)
    assert_is_phantom(files.read())


@pytest.mark.parametrize("position", ["HFS", "FFS"])
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("absolute", [False, True])
def test_frame_offsets(files, position, descending, absolute):
    files.edit(
        "RD.dcm",
        lambda d: set_dose_pixels(d, position, descending=descending, absolute=absolute),
        SliceThickness=None,
    )
    assert_is_phantom(files.read())


def test_the_plans_dose_is_preferred_to_its_beams(files):
    for n in (1, 2, 3):
        add_beam_dose(files, [n], 0.1)
    assert_is_phantom(files.read())


def test_beam_doses_are_summed_only_if_complete(files):
    add_beam_dose(files, [1], 0.5)
    add_beam_dose(files, [2], 0.3, descending=True)
    add_beam_dose(files, [3], 0.2, grid=Grid.from_bounds(DOSE_GRID.low_mm - 3, DOSE_GRID.high_mm + 8, 6.0))
    add_beam_dose(files, [1, 2, 3], 0.0)
    files.remove("RD.dcm")
    assert_is_phantom(files.read())
    without_plan = files.read("RS.dcm", "beam0.dcm", "beam1.dcm", "beam2.dcm")
    assert without_plan.dose is None
    assert "plan is not here" in get_messages(without_plan)["beam_doses_incomplete"]
    files.remove("beam1.dcm")
    assert files.read().dose is None
    assert "none for beam 2" in get_messages(files.read())["beam_doses_incomplete"]


def test_planar_dose_is_skipped(files):
    files.edit("RD.dcm", to="plane.dcm", NumberOfFrames=None, GridFrameOffsetVector=None)
    case = files.read()
    assert_is_phantom(case)
    assert "only DVHs or one plane" in get_messages(case)["file_unsupported"]
    assert case.warnings[0].paths == (files.directory / "plane.dcm",)


def test_a_beam_is_never_counted_twice(files):
    for n in (1, 2, 3, 3):
        add_beam_dose(files, [n], 0.1)
    files.remove("RD.dcm")
    with pytest.raises(InputError, match=r"beam doses.*beam2\.dcm.*beam3\.dcm"):
        files.read()


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("DoseSummationType", "FRACTION"),
        ("DoseSummationType", "MULTI_PLAN"),
        ("DoseUnits", "RELATIVE"),
        ("DoseType", "EFFECTIVE"),
    ],
)
def test_dose_with_caveat_is_not_rescaled(files, keyword, value):
    files.edit("RD.dcm", **{keyword: value})
    case = files.read()
    np.testing.assert_allclose(case.dose.values, compute_dose_gy(DOSE_GRID), atol=1e-3)
    assert value in case.dose_doubt
    assert case.dose_doubt in case.warnings[0]
