"""Size limits checked on a file's raw bytes, because parsing an oversized file takes minutes or gigabytes."""

import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import uid

from kbp_core import limits

_CHUNK_BYTES = 1 << 24
_MAX_UNCHECKED_BYTES = 2_000_000
_META_START = 144  # after the preamble and the element that gives the length of the rest of the meta group
LABEL_MAP_STORAGE = "1.2.840.10008.5.1.4.1.1.66.7"  # not in pydicom 3.0's dictionary
_MULTI_FRAME_CLASSES = (
    uid.SegmentationStorage,
    LABEL_MAP_STORAGE,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
)
_PLANE_POSITION, _SEGMENT_NUMBER = b"\x20\x00\x13\x91", b"\x62\x00\x04\x00"
_SHORT_VALUE_HEADERS = b"US\2\0", b"\2\0\0\0"  # explicit and implicit; the tag alone occurs among pixels
_ROI_NUMBER, _CONTOUR_DATA = b"\x06\x30\x22\x00", b"\x06\x30\x50\x00"


def check_raw_size(path: Path, stream: BinaryIO, header: bytes, size_bytes: int) -> None:
    """Check approximate element counts in `stream`, whose first bytes are `header`. The parser counts exactly."""
    is_deflated = uid.DeflatedExplicitVRLittleEndian.encode() in header
    is_structure_set = (
        uid.RTStructureSetStorage.encode() in header and uid.RTDoseStorage.encode() not in header
    )
    is_multi_frame = any(sop_class.encode() in header for sop_class in _MULTI_FRAME_CLASSES)
    if is_multi_frame:
        limits.check_limit(path, size_bytes, limits.IMAGE_BYTES)
    if not (is_deflated or ((is_structure_set or is_multi_frame) and size_bytes > _MAX_UNCHECKED_BYTES)):
        return
    stream.seek(_META_START + int.from_bytes(header[140:_META_START], "little") if is_deflated else 0)
    inflated_bytes = structure_count = contour_count = separator_count = frame_count = 0
    for chunk in (
        _iter_inflated_chunks(stream) if is_deflated else iter(partial(stream.read, _CHUNK_BYTES), b"")
    ):
        if is_deflated:
            limits.check_limit(path, inflated_bytes := inflated_bytes + len(chunk), limits.DEFLATED_BYTES)
        if is_multi_frame:
            limits.check_limit(path, frame_count := frame_count + chunk.count(_PLANE_POSITION), limits.FRAMES)
            structure_count += sum(chunk.count(_SEGMENT_NUMBER + suffix) for suffix in _SHORT_VALUE_HEADERS)
            limits.check_limit(path, structure_count, limits.STRUCTURES)
        if is_structure_set:
            limits.check_limit(
                path, structure_count := structure_count + chunk.count(_ROI_NUMBER), limits.STRUCTURES
            )
            limits.check_limit(
                path, contour_count := contour_count + chunk.count(_CONTOUR_DATA), limits.CONTOURS
            )
            separator_count += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\\")))
            limits.check_limit(path, separator_count // 3, limits.CONTOUR_POINTS)


def _iter_inflated_chunks(stream: BinaryIO) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (compressed := inflater.unconsumed_tail or stream.read(_CHUNK_BYTES)):
        yield inflater.decompress(compressed, _CHUNK_BYTES)
