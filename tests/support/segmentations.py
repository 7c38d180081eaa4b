"""Writers of DICOM SEG, enhanced CT and NIfTI files, through highdicom and nibabel."""

import highdicom
import nibabel
import numpy as np
from pydicom import dcmread
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid

from kbp_core.case.dicom import write_dicom
from kbp_core.domain.case import Case


def read_ct_slices(directory):
    """Return the CT's datasets in ascending z."""
    return sorted(map(dcmread, directory.glob("CT*")), key=lambda ct: float(ct.ImagePositionPatient[2]))


def write_seg(path, ct_slices, masks, segmentation_type="BINARY", **options):
    """Write `masks`, by name and each (slices, rows, columns) in the order of `ct_slices`."""
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack(list(masks.values()), axis=-1)
    highdicom.seg.Segmentation(
        ct_slices,
        pixels.astype(np.float32 if segmentation_type == "FRACTIONAL" else np.uint8),
        segmentation_type,
        descriptions,
        generate_uid(),
        2,
        generate_uid(),
        1,
        *["test"] * 4,
        **options,
    ).save_as(path)


def write_enhanced_ct(path, ct_slices):
    """Write `ct_slices` as one multi-frame object of the same series."""
    series_uid = ct_slices[0].SeriesInstanceUID
    image = highdicom.legacy.LegacyConvertedEnhancedCTImage(ct_slices, series_uid, 1, generate_uid(), 1)
    image.save_as(path)
    return image


def write_nifti(path, grid, values, axis_codes="LPS", image_type=nibabel.Nifti1Image):
    """Write `values` (z, y, x) with stored axes that run towards `axis_codes`."""
    affine = np.diag([*(grid.spacing_mm * [-1, -1, 1]), 1])  # NIfTI's x runs right, and its y anterior
    affine[:3, 3] = grid.low_mm * [-1, -1, 1]
    image = image_type(np.asarray(values, np.uint8 if values.dtype == bool else None).T, affine)
    orientations = map(nibabel.orientations.axcodes2ornt, ("LPS", axis_codes))
    image = image.as_reoriented(nibabel.orientations.ornt_transform(*orientations))
    assert "".join(nibabel.aff2axcodes(image.affine)) == axis_codes
    path.parent.mkdir(exist_ok=True)
    image.to_filename(path)
    return image


def write_in_all_formats(case, directory):
    """Write a head-first supine case's CT and structures, and return the directory of each format."""
    paths = {name: directory / name for name in ("RTSTRUCT", "SEG", "RAS", "LPS")}
    grid = case.ct.grid
    masks = {structure.name: structure.shape.rasterize(grid) for structure in case.structures}
    for name in ("RTSTRUCT", "SEG"):
        write_dicom(Case(case.structures, case.ct), paths[name], label="x")
    (paths["SEG"] / "RS.dcm").unlink()
    write_seg(paths["SEG"] / "SEG.dcm", read_ct_slices(paths["SEG"]), masks)
    for axis_codes in ("RAS", "LPS"):
        for name, values in {"ct": case.ct.values, **masks}.items():
            write_nifti(paths[axis_codes] / f"{name}.nii.gz", grid, values, axis_codes)
    return paths
