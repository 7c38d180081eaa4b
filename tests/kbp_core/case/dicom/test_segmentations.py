import random
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

from kbp_core.case.dicom import read_dicom, write_dicom
from kbp_core.case.dicom.pixels import ORIENTATIONS, PixelLayout
from kbp_core.case.dicom.source_study import read_source_study
from kbp_core.domain.case import Case
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from tests.support.corruption import drop_element, flip_bytes, truncate
from tests.support.dicom_phantom import GRID, assert_is_phantom, get_codes, get_shape, make_phantom
from tests.support.segmentations import read_ct_slices, write_enhanced_ct, write_seg

MASKS = {structure.name: structure.shape.rasterize(GRID) for structure in make_phantom().structures[1:]}


@pytest.fixture
def seg_files(files):
    write_seg(files.directory / "SEG.dcm", read_ct_slices(files.directory), MASKS)
    return files


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    st.sampled_from(list(ORIENTATIONS)),
    st.sampled_from(["BINARY", "FRACTIONAL", "LABELMAP"]),
    st.booleans(),
    st.integers(0, 2**16),
)
def test_any_position_and_type_gives_the_same_voxels(tmp_path_factory, position, seg_type, with_ct, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("seg") / "case"
    steps_mm = rng.choice([0.75, 1, 2.5], 3)
    grid = Grid(*(rng.integers(-99, 99) + step * np.arange(rng.integers(3, 10)) for step in steps_mm))
    labels = rng.integers(0, 3, grid.shape) * (rng.random((grid.shape[0], 1, 1)) < 0.6)  # with empty slices
    labels[0, 0, :2] = 1, 2
    ct = Image(grid, np.zeros(grid.shape))
    write_dicom(Case(make_phantom().structures, ct, position=position), directory, label="x")
    stored = PixelLayout.from_grid(grid, position).to_stored_order(labels)
    write_seg(directory / "SEG", read_ct_slices(directory), {"A": stored == 1, "B": stored == 2}, seg_type)
    (directory / "RS.dcm").unlink()
    case = read_dicom([directory if with_ct else directory / "SEG"])
    assert [structure.name for structure in case.structures] == ["A", "B"]
    for label, structure in enumerate(case.structures, 1):
        assert np.array_equal(structure.shape.rasterize(grid), labels == label)
        assert structure.shape.volume_cc == pytest.approx(
            (labels == label).sum() * steps_mm.prod() / 1000, rel=0.1
        )


def test_segmentation_beside_a_structure_set_is_added_only_if_named(seg_files):
    assert (len(seg_files.read().structures), get_codes(seg_files.read())) == (3, ["files_excluded"])
    case = seg_files.read("", "SEG.dcm")
    assert [structure.name for structure in case.structures] == ["Body", "PTV", "Rectum", "PTV", "Rectum"]
    assert case.dose and case.plan


def test_segmentations_of_one_series_are_joined(seg_files):
    seg_files.remove("R*")
    write_seg(seg_files.directory / "more.dcm", read_ct_slices(seg_files.directory), {"Copy": MASKS["PTV"]})
    case = seg_files.read()
    assert (len(case.structures), case.warnings) == (3, ())
    study, series = read_source_study(case)
    assert (
        len(series.images) == len(GRID.z_mm)
        and study.frame_uid == read_ct_slices(seg_files.directory)[0].FrameOfReferenceUID
    )
    seg_files.edit("more.dcm", PatientID="other")
    with pytest.raises(InputError, match="2 patients or frames"):
        seg_files.read()


@pytest.mark.parametrize("syntax", [uid.DeflatedExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_other_encodings_are_read(seg_files, syntax):
    seg_files.edit("SEG.dcm", lambda dataset: setattr(dataset.file_meta, "TransferSyntaxUID", syntax))
    assert np.array_equal(get_shape(seg_files.read("SEG.dcm")).rasterize(GRID), MASKS["PTV"])


def test_fractional_segment_is_thresholded_at_half(files):
    masks = {"PTV": np.where(MASKS["PTV"], 0.55, 0.45)}
    write_seg(files.directory / "SEG.dcm", read_ct_slices(files.directory), masks, "FRACTIONAL")
    case = files.read("SEG.dcm")
    assert np.array_equal(get_shape(case).rasterize(GRID), MASKS["PTV"])
    assert get_codes(case) == ["mask_thresholded"]


def test_frame_count_beyond_the_limit_is_rejected(seg_files):
    seg_files.edit("SEG.dcm", NumberOfFrames=10**6)
    with pytest.raises(InputError, match="frames is beyond the limit"):
        seg_files.read("SEG.dcm")


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.sampled_from(list(ORIENTATIONS)), st.randoms(use_true_random=False), st.booleans())
def test_enhanced_ct_equals_its_slices(tmp_path_factory, position, rng, is_compressed):
    directory = tmp_path_factory.mktemp("enhanced") / "case"
    write_dicom(make_phantom(position=position), directory, label="x")
    ct_slices = read_ct_slices(directory)
    for number, ct in enumerate(rng.sample(ct_slices, len(ct_slices))):
        ct.InstanceNumber = number
        ct.PixelData = (ct.pixel_array + number).astype(ct.pixel_array.dtype).tobytes()
        ct.RescaleIntercept -= number  # so each frame has its own
    for path in directory.glob("CT*"):
        path.unlink()
    image = write_enhanced_ct(directory / "enhanced.dcm", ct_slices)
    if is_compressed:
        image.compress(uid.RLELossless, encoding_plugin="pydicom")
        image.save_as(directory / "enhanced.dcm")
    case = read_dicom([directory])
    assert_is_phantom(case)
    assert (case.warnings, case.position, len(case.files)) == ((), position, 4)
    frame_numbers = [reference.ReferencedFrameNumber for reference in read_source_study(case)[1].images]
    frames = [image.PerFrameFunctionalGroupsSequence[number - 1] for number in frame_numbers]
    assert [frame.PlanePositionSequence[0].ImagePositionPatient[2] for frame in frames] == GRID.z_mm.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["SEG.dcm", "enhanced.dcm"])
def test_corrupt_multi_frame_file_is_read_or_rejected(seg_files, name, tmp_path):
    write_enhanced_ct(seg_files.directory / "enhanced.dcm", read_ct_slices(seg_files.directory))
    seg_files.remove("CT*", "R*")
    original = shutil.copy(seg_files.directory / name, tmp_path)
    for seed in range(45):
        path = seg_files.directory / name
        shutil.copy(original, path)
        corrupt = (truncate, flip_bytes, drop_element)[seed % 3]
        corrupt(path, random.Random(seed))
        try:
            case = seg_files.read()
            assert all(structure.shape.volume_cc >= 0 for structure in case.structures)
            assert case.ct is None or np.isfinite(case.ct.values).all()
        except InputError as error:
            assert str(seg_files.directory) in str(error)
        else:
            assert corrupt is not truncate
