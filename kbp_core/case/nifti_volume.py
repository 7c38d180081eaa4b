"""One NIfTI-1 or NIfTI-2 file, reoriented to DICOM patient coordinates."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.openers import ImageOpener
from numpy.typing import NDArray

from kbp_core import limits
from kbp_core.errors import InputError, KbpError
from kbp_core.geometry.grid import FloatArray, Grid

_RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # by the header's code for metres and micrometres; else millimetres
_COSINE_TOLERANCE = 1e-3
# The label table that TotalSegmentator stores in a header extension
_LABEL_ENTRY = re.compile(
    rb'<Label Key="(\d{1,9})"[^<>]{0,200}>(?:<!\[CDATA\[)?([^<>]{1,200}?)(?:\]\]>)?</Label>'
)


class NiftiParseError(Exception):
    """Invalid content in a NIfTI file. `_translate_parse_errors` adds the path and the remedy."""


@contextmanager
def _translate_parse_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield
    except KbpError:
        raise
    except Exception as error:  # nibabel and gzip raise many exception types on corrupt input
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
        cause = (
            error if isinstance(error, NiftiParseError) else f"it cannot be parsed ({type(error).__name__})"
        )
        raise InputError(f"{path} is truncated or damaged: {cause}. Export or copy it again.") from None


@dataclass(frozen=True, eq=False)
class NiftiVolume:
    """A file's geometry and label table. `load_values` reads its voxels."""

    path: Path
    grid: Grid
    label_names: dict[int, str]
    header: Any
    orientation: FloatArray  # nibabel's: the patient axis and the direction of each stored axis

    @classmethod
    def from_file(cls, path: Path) -> "NiftiVolume":
        """Read the header. Raise `InputError` if it is corrupt, oblique, without orientation or too large."""
        with _translate_parse_errors(path), ImageOpener(str(path)) as stream:
            block = stream.read(nibabel.Nifti2Header.sizeof_hdr)
            header_types = [
                h for h in (nibabel.Nifti1Header, nibabel.Nifti2Header) if h.may_contain_header(block)
            ]
            if not header_types:
                raise NiftiParseError("it has no NIfTI header")
            header = header_types[0](block[: header_types[0].sizeof_hdr], check=False)
            # The header is parsed without its extensions, so that their size is checked first.
            limits.check_limit(path, offset := header.get_data_offset(), limits.HEADER_BYTES)
            if offset < header.single_vox_offset:
                raise NiftiParseError("its voxels begin within its header")
            entries = _LABEL_ENTRY.findall(block[:offset] + stream.read(max(offset - len(block), 0)))
            shape = _read_shape(path, header)
            affine = _read_affine(path, header)
            orientation = nibabel.io_orientation(affine)
            axes_mm = [np.empty(0)] * 3
            for stored_axis, axis in enumerate(orientation[:, 0].astype(int)):
                axes_mm[axis] = np.sort(
                    affine[axis, 3] + affine[axis, stored_axis] * np.arange(shape[stored_axis])
                )
            limits.check_limit(path, np.abs(np.concatenate(axes_mm)).max(), limits.DISTANCE_MM)
            names = {int(label): name.decode(errors="replace").strip() for label, name in entries}
        return cls(path, Grid(*axes_mm), names, header, orientation)

    @property
    def is_8_bit(self) -> bool:
        """Whether the values are unscaled bytes, as those of a mask or a label map, but never of a CT."""
        is_unscaled = self.header["scl_slope"] in (0, 1) or np.isnan(self.header["scl_slope"])
        return self.header.get_data_dtype().itemsize == 1 and is_unscaled and not self.header["scl_inter"] < 0

    def load_values(self) -> NDArray[Any]:
        """Return the scaled values (z, y, x), on ascending axes."""
        with _translate_parse_errors(self.path), ImageOpener(str(self.path)) as stream:
            dtype = self.header.get_data_dtype()
            values = np.empty(self.header.get_data_shape()[:3][::-1], dtype)
            stream.seek(self.header.get_data_offset())
            for plane in values:  # plane by plane, since gzip would hold a second copy of one large read
                if stream.readinto(plane.reshape(-1).view(np.uint8)) != plane.nbytes:
                    raise NiftiParseError("it is shorter than its header says")
            stream.read(1)  # gzip verifies its checksum at the end of the stream
            values = values.astype(dtype.newbyteorder("="), copy=False)
            slope, intercept = self.header.get_slope_inter()
            if slope is not None and (slope, intercept) != (1, 0):
                values = values.astype(np.float32, copy=False)
                values *= slope
                values += intercept
            return nibabel.apply_orientation(values.T, self.orientation).T


def _read_shape(path: Path, header: Any) -> tuple[int, ...]:
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    if (
        len(shape) < 3
        or min(shape[:3]) < 2
        or any(size != 1 for size in shape[3:])
        or dtype.kind not in "iuf"
    ):
        raise InputError(
            f"{path} is not one 3D image of real numbers: its shape is {shape}. Export each volume as its own file."
        )
    voxel_count = shape[0] * shape[1] * shape[2]
    limits.check_limit(path, voxel_count, limits.VOXELS)
    limits.check_limit(path, max(shape), limits.SLICES)
    limits.check_limit(path, voxel_count * dtype.itemsize, limits.IMAGE_BYTES)
    return shape[:3]


def _read_affine(path: Path, header: Any) -> FloatArray:
    """Return the (4, 4) transform from voxel indices to patient coordinates in mm."""
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1  # the standard reads 0 as 1
    getters = (("sform_code", header.get_sform), ("qform_code", header.get_qform))
    affines = [get_affine() for code, get_affine in getters if header[code] > 0]
    if not affines:
        raise InputError(
            f"{path} states no orientation (sform_code and qform_code are 0), so left and right are unknown. "
            "Convert it again from the original images."
        )
    affine = _RAS_TO_LPS @ affines[0]
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    if not np.isfinite(affine).all() or spacing_mm.min() < 1e-3:
        raise NiftiParseError("its voxels have no volume")
    is_on_axis = np.abs(affine[:3, :3]) / spacing_mm > _COSINE_TOLERANCE
    if (is_on_axis.sum(axis=0) != 1).any() or (is_on_axis.sum(axis=1) != 1).any():
        raise InputError(f"{path} is oblique, tilted or sheared. Export the case on plain axial slices.")
    if len({nibabel.aff2axcodes(candidate) for candidate in affines}) > 1:
        raise InputError(
            f"{path}: its sform and qform differ in orientation, so left and right are uncertain. "
            "Convert it again from the original images."
        )
    return affine
