"""Reading of a CT series as one image in Hounsfield units."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbp_core import limits
from kbp_core.case.dicom.acquisitions import SAME_POSITION_MM
from kbp_core.case.dicom.elements import (
    DicomParseError,
    get_bytes,
    get_string,
    parse_number,
    parse_numbers,
    translate_parse_errors,
)
from kbp_core.case.dicom.frames import FrameReader
from kbp_core.case.dicom.pixels import PixelLayout, load_pixels
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.density import AIR_HU, SlicedImage
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Image

_SHARED_KEYWORDS = ("ImageOrientationPatient", "PixelSpacing")
_POSITION_TOLERANCE_MM = 0.1
_NON_HU_RESCALE_TYPES = ("ED", "EDW", "Z_EFF", "MGML", "PCT", "OD")  # the Rescale Types of spectral CT's maps
_METAL_HU = 3000


def read_ct(files: list[DicomFile], diagnostics: list[Diagnostic]) -> tuple[Image, str]:
    """Return the CT, whose pixels load on first use, and its Patient Position."""
    first = files[0]
    with translate_parse_errors(first.path):
        layout = PixelLayout.from_file(first)
    if len(files) < 2:
        raise InputError(f"{first.path} is the only slice of its CT series. Give the whole series, or none.")
    limits.check_limit(first.path.parent, len(files), limits.SLICES)
    limits.check_limit(first.path.parent, len(files) * layout.shape[0] * layout.shape[1], limits.VOXELS)
    slice_z_mm = np.array([read_aligned_z_mm(file, first, layout) for file in files])
    files = [files[k] for k in np.argsort(slice_z_mm)]
    z_mm = np.sort(slice_z_mm)
    steps_mm = np.diff(z_mm)
    if steps_mm.min() < SAME_POSITION_MM:
        k = int(steps_mm.argmin())
        raise InputError(
            f"{files[k].path} and {files[k + 1].path} are different CT slices at one position, and the "
            "structures do not reference one of them. Export one phase or acquisition only."
        )
    if steps_mm.max() > 1.5 * steps_mm.min():
        diagnostics.append(
            Diagnostic(
                "ct_slice_spacing_uneven",
                "note",
                f"The CT's slices are {steps_mm.min():.3g} to {steps_mm.max():.3g} mm apart, and their true "
                "positions are used. If it was scanned evenly, slices are missing.",
            )
        )
    position = get_string(first.dataset, "PatientPosition") or layout.position
    load_values = partial(_load_hounsfield_units, files, layout)
    if first.frame_index is not None:  # reading one frame costs as much as reading all
        return Image(layout.build_grid(z_mm), load_values), position
    return SlicedImage(
        layout.build_grid(z_mm), load_values, lambda k: _load_hounsfield_units([files[k]], layout)[0]
    ), position


def read_aligned_z_mm(file: DicomFile, first: DicomFile, layout: PixelLayout) -> float:
    """Return the slice's z, after checking that its in-plane geometry equals that of `first`."""
    with translate_parse_errors(file.path):
        dataset = file.dataset
        is_same_layout = (dataset.Rows, dataset.Columns) == layout.shape
        if any(
            get_bytes(dataset, keyword) != get_bytes(first.dataset, keyword) for keyword in _SHARED_KEYWORDS
        ):
            slice_layout = PixelLayout.from_file(file)
            drift_mm = np.abs(slice_layout.spacing_mm - layout.spacing_mm) * layout.shape
            is_same_layout &= (
                slice_layout.position == layout.position and drift_mm.max() < _POSITION_TOLERANCE_MM
            )
        if not is_same_layout:
            raise InputError(
                f"{file.path} differs from {first.path} in size, pixel spacing or orientation, "
                "though both are of one series. Export the planning images alone."
            )
        x_mm, y_mm, z_mm = parse_numbers(dataset, "ImagePositionPatient", 3).tolist()
        if max(abs(x_mm - layout.corner_mm[0]), abs(y_mm - layout.corner_mm[1])) > _POSITION_TOLERANCE_MM:
            raise InputError(
                f"{file.path} is shifted sideways from {first.path}: the series is tilted or sheared. "
                "Export the case on plain axial slices."
            )
        limits.check_limit(file.path, abs(z_mm), limits.DISTANCE_MM)
        return z_mm


def _load_hounsfield_units(files: list[DicomFile], layout: PixelLayout) -> NDArray[Any]:
    """Load the slices as (z, y, x): int16 if that is exact, else float32."""
    shape = layout.to_patient_order(np.empty(layout.shape, bool)).shape
    volume: NDArray[Any] = np.empty((len(files), *shape), np.int16)
    readers = {file.path: FrameReader(file) for file in files}
    for k, file in enumerate(files):
        if (units := get_string(file.dataset, "RescaleType")) in _NON_HU_RESCALE_TYPES:
            raise InputError(f"{file.path} holds {units} values, not Hounsfield units. Export the plain CT.")
        stored = layout.to_patient_order(
            load_pixels(file, layout.shape)
            if file.frame_index is None
            else readers[file.path].load_frame(file.frame_index, layout.shape)
        )
        with translate_parse_errors(file.path):
            slope, intercept = (
                parse_number(file.dataset, name) for name in ("RescaleSlope", "RescaleIntercept")
            )
            # Set padding to air, unless its value is in the range of tissue and so indistinguishable from it.
            padding = file.dataset.get("PixelPaddingValue")
            if slope and isinstance(padding, int) and padding * slope + intercept > _METAL_HU:
                stored = np.where(stored == padding, round((AIR_HU - intercept) / slope), stored.astype(int))
            max_abs_hu = max(abs(int(value) * slope + intercept) for value in (stored.min(), stored.max()))
            if slope == 0 or max_abs_hu > 1e6:
                raise DicomParseError("its rescaled values are not Hounsfield units")
        if not (slope.is_integer() and intercept.is_integer() and max_abs_hu < 2**15):
            volume = volume.astype(np.float32, copy=False)
        if volume.dtype == np.int16 and slope == 1 and abs(intercept) < 2**15:
            # The sum fits, so it is right even if an unsigned value wraps around first.
            np.add(stored, int(intercept), out=volume[k], dtype=np.int16, casting="unsafe")
        else:
            volume[k] = stored * np.float32(slope) + np.float32(intercept)
    return volume
