import json
import random
import shutil

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kbp_core.case.read import read_case
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid
from tests.support.corruption import flip_bytes, truncate
from tests.support.dicom_phantom import GRID, compute_hu, get_codes, get_shape, make_phantom
from tests.support.segmentations import write_nifti

MASKS = {structure.name: structure.shape.rasterize(GRID) for structure in make_phantom().structures}
LABELS = (MASKS["PTV"] + 7 * MASKS["Rectum"]).astype(np.uint8)
HU = compute_hu(GRID).astype(np.int16)


def assert_has_masks(case, names=("PTV", "Rectum")):
    for name in names:
        assert np.array_equal(get_shape(case, name).rasterize(GRID), MASKS[name])


@pytest.fixture
def directory(tmp_path):
    write_nifti(tmp_path / "masks" / "scan.nii.gz", GRID, HU)
    for name, mask in MASKS.items():
        write_nifti(tmp_path / "masks" / f"{name}.nii.gz", GRID, mask, "RAS")
    return tmp_path / "masks"


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.tuples(*map(st.sampled_from, ("LR", "PA", "SI"))).flatmap(st.permutations),
    st.sampled_from(["u1", ">i2", "i4", "f4", "f8"]),
    st.sampled_from([nibabel.Nifti1Image, nibabel.Nifti2Image]),
    st.integers(0, 2**16),
)
def test_any_orientation_and_type_gives_the_same_voxels(tmp_path_factory, axes, dtype, image_type, seed):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("nifti")
    grid = Grid(*(rng.uniform(-300, 300) + rng.uniform(0.5, 5) * np.arange(n) for n in rng.integers(2, 9, 3)))
    mask, hu = rng.random(grid.shape) < 0.4, rng.integers(-1000, 2000, grid.shape).astype(np.int16)
    write_nifti(directory / "ct.nii", grid, hu, "".join(axes), image_type)
    write_nifti(directory / "PTV.nii.gz", grid, mask.astype(dtype), "".join(axes), image_type)
    case = read_case(directory)
    np.testing.assert_allclose(np.concatenate(case.ct.grid.axes_mm), np.concatenate(grid.axes_mm), atol=1e-3)
    assert np.array_equal(case.ct.values, hu)
    assert np.array_equal(get_shape(case).rasterize(grid), mask)


def test_nifti_x_runs_to_the_patients_right(tmp_path):
    values = np.zeros((9, 9, 9), np.uint8)
    values[7, 5, 2] = 1
    nibabel.Nifti1Image(values, np.diag([2, 3, 4, 1.0])).to_filename(tmp_path / "PTV.nii")
    assert get_shape(read_case(tmp_path)).centre_mm == pytest.approx([-14, -15, 8])


def test_ct_is_recognised_by_its_values_and_rescaled(directory):
    image = write_nifti(directory / "scan.nii.gz", GRID, ((HU + 1024) * 2).astype(np.uint16))
    image.header.set_slope_inter(0.5, -1024)
    image.to_filename(directory / "scan.nii.gz")
    (directory / "scan.json").write_text('{"Modality": "CT", "SeriesNumber": 2}')
    case = read_case(directory)
    assert np.array_equal(case.ct.values, HU)
    assert (case.warnings, case.position_assumed, len(case.files)) == ((), True, 4)
    assert_has_masks(case, MASKS)


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("seg.json", {"1": "PTV", "7": "Rectum", "9": "Absent"}),
        ("labels.json", {"PTV": 1, "Rectum": 7, "Absent": 9}),
        ("dataset.json", {"name": "x", "labels": {"background": 0, "PTV": 1, "Rectum": 7, "Absent": 9}}),
    ],
)
def test_label_map_is_named_by_a_json_table(tmp_path, name, table):
    write_nifti(tmp_path / "seg.nii.gz", GRID, LABELS)
    (tmp_path / name).write_text(json.dumps(table))
    case = read_case(tmp_path)
    assert_has_masks(case)
    assert len(case.structures) == 3 and not get_shape(case, "Absent") and tmp_path / name in case.files


def test_label_map_is_named_by_totalsegmentators_header_extension(tmp_path):
    image = write_nifti(tmp_path / "seg.nii.gz", GRID, LABELS)
    case = read_case(tmp_path)
    assert ([s.name for s in case.structures], get_codes(case)) == (
        ["label 1", "label 7"],
        ["labels_unnamed"],
    )
    entries = (
        f'<Label Key="{n}" Red="1.0" Alpha="1"><![CDATA[{s}]]></Label>\n'
        for n, s in ((1, "PTV"), (7, "Rectum"))
    )
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension(0, "".join(entries).encode()))
    image.to_filename(tmp_path / "seg.nii.gz")
    assert_has_masks(read_case(tmp_path))


def test_label_map_among_many_masks_is_never_read_as_one_structure(directory):
    for name in ("a", "b"):
        write_nifti(directory / f"{name}.nii", GRID, LABELS)
    case = read_case(directory)
    assert_has_masks(case)
    with pytest.raises(InputError, match="several labels"):
        get_shape(case, "a")


def test_probabilities_are_thresholded_and_other_images_are_skipped(directory):
    write_nifti(directory / "PTV.nii.gz", GRID, np.where(MASKS["PTV"], 0.6, 0.4))
    write_nifti(directory / "dose.nii", GRID, 70.0 * MASKS["PTV"])
    write_nifti(directory / "pet.nii", GRID, np.abs(HU) / 7)
    case = read_case(directory)
    assert_has_masks(case)
    assert get_codes(case) == ["mask_thresholded", "file_unsupported", "file_unsupported"]
    assert len(case.structures) == 3


def test_masks_join_a_dicom_ct_or_structure_set(files, directory):
    (directory / "scan.nii.gz").unlink()
    case = read_case([files.directory, directory])
    assert len(case.structures) == 6 and case.dose and case.plan
    shutil.copytree(directory, files.directory / "masks")
    case = read_case(files.directory)
    assert (len(case.structures), get_codes(case)) == (3, ["files_excluded"])
    files.remove("R*")
    case = read_case(files.directory)
    assert_has_masks(case)
    assert np.array_equal(case.ct.values, HU) and get_codes(case) == ["files_paired_without_reference"]


def set_shear(image):
    image.set_sform(image.affine + np.diag([0.5, 0, 0], 1), 1)


@pytest.mark.parametrize(
    ("modify", "cause"),
    [
        (set_shear, "oblique"),
        (lambda image: (image.set_sform(None, 0), image.set_qform(None, 0)), "states no orientation"),
        (
            lambda image: image.set_qform(np.diag([-1, 1, 1, 1]), 1, update_affine=False),
            "sform and qform differ",
        ),
        (lambda image: image.set_sform(image.affine + np.diag([500], 3), 1), "does not lie on the CT"),
    ],
)
def test_uncertain_geometry_is_rejected(directory, modify, cause):
    image = write_nifti(directory / "PTV.nii.gz", GRID, MASKS["PTV"], "RAS")
    modify(image)
    image.to_filename(directory / "PTV.nii.gz")
    with pytest.raises(InputError, match=f"PTV.nii.gz.*{cause}"):
        read_case(directory)


def test_two_cases_are_never_mixed(directory):
    shutil.copytree(directory, directory.with_name("second"))
    with pytest.raises(InputError, match="several files of one name"):
        read_case(directory.parent)
    write_nifti(directory / "ct.nii", GRID, HU + 1)
    with pytest.raises(InputError, match="2 CTs"):
        read_case(directory)
    assert np.array_equal(read_case([directory, directory / "scan.nii.gz"]).ct.values, HU)


@pytest.mark.parametrize(
    ("field", "value"),
    [("dim", [3, 2000, 2000, 2000, 1, 1, 1, 1]), ("vox_offset", 2**31), ("srow_x", [1e4, 0, 0, 0])],
)
def test_header_beyond_a_limit_is_rejected_before_the_voxels_are_read(tmp_path, field, value):
    header = write_nifti(tmp_path / "PTV.nii", GRID, MASKS["PTV"]).header
    header["vox_offset"], header[field] = 352, value
    (tmp_path / "PTV.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(InputError, match="beyond the limit"):
        read_case(tmp_path)


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_corrupt_file_is_read_or_rejected_by_name(tmp_path, suffix):
    path, grid = tmp_path / f"PTV{suffix}", Grid(*[np.arange(5.0 if suffix == ".nii" else 10.0)] * 3)
    for seed in range(150):
        write_nifti(path, grid, np.random.default_rng(seed).random(grid.shape) < 0.5)
        is_truncated = seed % 3 == 0
        (truncate if is_truncated else flip_bytes)(path, random.Random(seed))
        try:
            assert all(structure.shape.volume_cc >= 0 for structure in read_case(tmp_path).structures)
        except InputError as error:
            assert path.name in str(error)
        else:
            assert not is_truncated
