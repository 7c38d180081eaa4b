"""The pixel geometry of an axial image, and pixel decoding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread, uid
from pydicom.pixels import get_decoder, pixel_array

from kbp_core import limits
from kbp_core.case.dicom.elements import (
    DicomParseError,
    get_string,
    get_tag,
    parse_numbers,
    translate_parse_errors,
)
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid

# The direction of a row, then of a column, as a scanner stores each Patient Position.
ORIENTATIONS = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0),
    "HFDR": (0, 1, 0, -1, 0, 0),
    "FFDL": (0, 1, 0, 1, 0, 0),
    "FFDR": (0, -1, 0, -1, 0, 0),
}
_PIXEL_ELEMENT_PREFIXES: dict[str, bytes] = {  # the bytes of Pixel Data before its length, by transfer syntax
    uid.ImplicitVRLittleEndian: b"\xe0\x7f\x10\0",
    uid.ExplicitVRLittleEndian: b"\xe0\x7f\x10\0OW\0\0",
}
_COSINE_TOLERANCE = 1e-3  # half a millimetre across a 500 mm image


@dataclass(frozen=True, eq=False)
class PixelLayout:
    """The position, size and orientation of an axial image's rows and columns."""

    position: str  # a key of ORIENTATIONS
    shape: tuple[int, int]  # rows, columns
    corner_mm: FloatArray  # the first stored pixel's centre, (x, y, z)
    spacing_mm: FloatArray  # between rows, between columns

    @classmethod
    def from_file(cls, file: DicomFile) -> "PixelLayout":
        dataset = file.dataset
        cosines = parse_numbers(dataset, "ImageOrientationPatient", 6)
        errors = np.abs(np.array(list(ORIENTATIONS.values())) - cosines).max(axis=1)
        if errors.min() > _COSINE_TOLERANCE:
            raise InputError(
                f"{file.path} is oblique, tilted or not axial: its orientation is {cosines.tolist()}. "
                "Export the case on plain axial slices."
            )
        shape = int(dataset.Rows), int(dataset.Columns)
        corner_mm = parse_numbers(dataset, "ImagePositionPatient", 3)
        spacing_mm = parse_numbers(dataset, "PixelSpacing", 2)
        if min(shape) < 2 or spacing_mm.min() < 1e-3:
            raise DicomParseError("its pixels cover no area")
        limits.check_limit(file.path, max(*np.abs(corner_mm), *(spacing_mm * shape)), limits.DISTANCE_MM)
        return cls(list(ORIENTATIONS)[errors.argmin()], shape, corner_mm, spacing_mm)

    @classmethod
    def from_grid(cls, grid: Grid, position: str) -> "PixelLayout":
        """Return the layout in which a scanner stores the slices of `grid` for the Patient Position `position`."""
        is_transposed, sign_x, sign_y = _get_axis_order(position)
        corner_mm = np.array([grid.x_mm[::sign_x][0], grid.y_mm[::sign_y][0], grid.z_mm[0]])
        row_axis, column_axis = (0, 1) if is_transposed else (1, 0)
        shape = len(grid.axes_mm[row_axis]), len(grid.axes_mm[column_axis])
        return cls(position, shape, corner_mm, grid.spacing_mm[[row_axis, column_axis]])

    @property
    def normal_z(self) -> int:
        """1 if the image's normal points superior, else -1."""
        return 1 if self.position.startswith("HF") else -1

    def build_grid(self, z_mm: FloatArray) -> Grid:
        is_transposed, *signs = _get_axis_order(self.position)
        x_mm, y_mm = (
            np.sort(self.corner_mm[i] + signs[i] * self.spacing_mm[axis] * np.arange(self.shape[axis]))
            for i, axis in enumerate((0, 1) if is_transposed else (1, 0))
        )
        return Grid(x_mm, y_mm, z_mm)

    def to_patient_order(self, stored: NDArray[Any]) -> NDArray[Any]:
        """Return a view of (..., rows, columns) as (..., y, x), both ascending."""
        is_transposed, sign_x, sign_y = _get_axis_order(self.position)
        return (stored.swapaxes(-1, -2) if is_transposed else stored)[..., ::sign_y, ::sign_x]

    def to_stored_order(self, values: NDArray[Any]) -> NDArray[Any]:
        """Invert `to_patient_order`."""
        is_transposed, sign_x, sign_y = _get_axis_order(self.position)
        flipped = values[..., ::sign_y, ::sign_x]
        return flipped.swapaxes(-1, -2) if is_transposed else flipped


def _get_axis_order(position: str) -> tuple[bool, int, int]:
    """Return whether rows run along y, and the signs of the stored order along x and y."""
    row_x, row_y, _, column_x, column_y, _ = ORIENTATIONS[position]
    return row_x == 0, row_x + column_x, row_y + column_y


def _has_decoder(syntax: uid.UID) -> bool:
    try:
        return get_decoder(syntax).is_available
    except NotImplementedError:
        return False


def read_pixel_dataset(file: DicomFile) -> Dataset:
    """Read the whole file, and check that it is unchanged and that its pixels have a decoder."""
    dataset = dcmread(file.path, force=True)
    if dataset.get("SOPInstanceUID", "") != file.dataset.get("SOPInstanceUID", ""):
        raise InputError(f"{file.path} has changed since the case was opened. Open the case again.")
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    syntax = dataset.file_meta.TransferSyntaxUID
    if not _has_decoder(syntax):
        raise InputError(
            f"{file.path} is compressed as {syntax.name}, for which no decoder is installed. "
            "Export it uncompressed."
        )
    return dataset


def _attach_native_pixels(file: DicomFile) -> Dataset | None:
    """Return the parsed header with its pixels, if it is unchanged and they are uncompressed little-endian words.

    Parsing the header again would take several times as long as decoding the pixels.
    """
    prefix = _PIXEL_ELEMENT_PREFIXES.get(get_string(file.dataset.file_meta, "TransferSyntaxUID"))
    if not (prefix and file.header):
        return None
    size_bytes = 2 * file.dataset.Rows * file.dataset.Columns
    expected_header = file.header + prefix + size_bytes.to_bytes(4, "little")
    with file.path.open("rb") as stream:
        if stream.read(len(expected_header)) != expected_header:
            return None
        dataset = Dataset(dict(file.dataset.items()))
        dataset.file_meta = file.dataset.file_meta
        dataset.add_new(get_tag("PixelData"), "OW", stream.read(size_bytes))
    return dataset


def load_pixels(file: DicomFile, shape: tuple[int, ...]) -> NDArray[Any]:
    """Decode the file's pixels, which must have `shape`, without rescaling them."""
    with translate_parse_errors(file.path):
        values = pixel_array(_attach_native_pixels(file) or read_pixel_dataset(file))
        if values.shape != shape:
            raise DicomParseError("its pixels do not fit its header")
        return values
