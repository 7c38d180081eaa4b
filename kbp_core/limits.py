"""Input size limits, well above any real patient's. They are checked before memory is allocated."""

from pathlib import Path
from typing import NamedTuple

from kbp_core.errors import InputError


class SizeLimit(NamedTuple):
    """The largest allowed count, and what is counted, in words for the error message."""

    maximum: int
    description: str


FILES = SizeLimit(20_000, "files")
FILE_BYTES = SizeLimit(4_000_000_000, "bytes")
DEFLATED_BYTES = SizeLimit(1_000_000_000, "bytes in a deflated file")
VOXELS = SizeLimit(600_000_000, "voxels")  # 512 x 512 x 2,288, or 1,024 x 1,024 x 572
SLICES = SizeLimit(5_000, "slices")
FRAMES = SizeLimit(30_000, "frames")  # of a SEG, or of all acquisitions in a CT series
IMAGE_BYTES = SizeLimit(1_200_000_000, "bytes of one multi-frame or NIfTI image")
HEADER_BYTES = SizeLimit(10_000_000, "bytes of a NIfTI header or a label table")
STRUCTURES = SizeLimit(1_000, "structures")
CONTOURS = SizeLimit(200_000, "contours")
SLICE_CONTOURS = SizeLimit(2_000, "contours of one structure on one slice")
CONTOUR_POINTS = SizeLimit(20_000_000, "contour points")
ENTRIES = SizeLimit(200_000, "entries in one cell or struct array")
DISTANCE_MM = SizeLimit(10_000, "mm from the origin to a position")


class LimitError(Exception):
    """Raised with a count and its limit by code that does not know the file's name. Its caller adds that."""


def require_within_limit(count: int, limit: SizeLimit) -> None:
    """Raise `LimitError` if `count` exceeds `limit`."""
    if count > limit.maximum:
        raise LimitError(count, limit)


def check_limit(path: Path, count: float, limit: SizeLimit) -> None:
    """Raise `InputError` if `count`, found in the file or directory `path`, is beyond `limit` or is NaN."""
    if not count <= limit.maximum:
        raise InputError(
            f"{path}: {count:,.0f} {limit.description} is beyond the limit of {limit.maximum:,}. "
            "Check that this is one patient's data and is not damaged, or export a smaller part of it."
        )
