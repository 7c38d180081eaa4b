"""Access to the elements of datasets that may be corrupt.

Numbers and strings are parsed from an element's raw bytes: pydicom's conversion validates each value,
which takes longer than reading the file.
"""

import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag, Tag
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from kbp_core.errors import InputError, KbpError
from kbp_core.geometry.grid import FloatArray

Elements = Dataset | dict[int, bytes]  # a dataset, or the unparsed values of one by tag
_ITEM_TAG = 0xFFFEE000
_IMPLICIT_HEADER, _SHORT_HEADER, _LONG_LENGTH = map(struct.Struct, ("<HHI", "<HH2sH", "<I"))
_LONG_VRS = {vr.encode() for vr in EXPLICIT_VR_LENGTH_32}


class DicomParseError(Exception):
    """Invalid content in a DICOM file. `translate_parse_errors` adds the path and the remedy."""


@contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Translate any exception from parsing the file at `path` into an `InputError` that names it."""
    try:
        with warnings.catch_warnings():
            # pydicom's warnings and errors quote values, which may be a patient's name.
            warnings.filterwarnings("ignore", module="pydicom")
            yield
    except KbpError:
        raise
    except Exception as error:  # pydicom raises nearly every exception type on corrupt input
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from None
        cause = (
            error if isinstance(error, DicomParseError) else f"it cannot be parsed ({type(error).__name__})"
        )
        raise InputError(f"{path} is truncated or damaged: {cause}. Export or copy it again.") from None


@cache
def get_tag(keyword: str) -> BaseTag:
    return Tag(keyword)


@cache
def _get_tag_number(keyword: str) -> int:
    """Return the tag as a plain integer, which is compared faster."""
    return int(Tag(keyword))


def get_bytes(dataset: Elements, keyword: str) -> bytes:
    """Return a text element's bytes without padding, or b"" if it is absent."""
    if isinstance(dataset, dict):
        return dataset.get(_get_tag_number(keyword), b"").strip(b" \0")
    element = dataset.get_item(get_tag(keyword), keep_deferred=True)
    value = b"" if element is None or element.value is None else element.value
    return (value if isinstance(value, bytes) else str(value).encode()).strip(b" \0")


def get_string(dataset: Elements, keyword: str) -> str:
    """Return a code string or a UID, or "" if it is absent."""
    return get_bytes(dataset, keyword).decode("latin-1")


def parse_numbers(dataset: Elements, keyword: str, count: int | None = None) -> FloatArray:
    """Parse a required decimal or integer string as finite numbers, exactly `count` of them if specified."""
    try:
        values = np.array(get_bytes(dataset, keyword).split(b"\\"), float)
    except ValueError:
        raise DicomParseError(f"its {keyword} is missing or is not a number") from None
    if not np.isfinite(values).all() or count not in (None, len(values)):
        raise DicomParseError(f"its {keyword} does not hold {count or 'only'} finite numbers")
    return values


def parse_number(dataset: Elements, keyword: str) -> float:
    return float(parse_numbers(dataset, keyword, 1)[0])


def parse_optional_number(dataset: Elements, keyword: str) -> float | None:
    return parse_number(dataset, keyword) if get_bytes(dataset, keyword) else None


def split_sequence(dataset: Dataset, keyword: str) -> Sequence[Elements]:
    """Return the items of a long sequence. Where possible they are not made datasets, which takes ten times longer."""
    element = dataset.get_item(get_tag(keyword), keep_deferred=True)
    if (
        isinstance(element, RawDataElement)
        and element.value
        and element.is_little_endian
        and element.VR in (None, "SQ")
    ):
        with suppress(DicomParseError, struct.error):  # pydicom then decides
            items = _split_elements(element.value, is_implicit=True)
            if all(tag == _ITEM_TAG for tag, _ in items):
                return [dict(_split_elements(item, is_implicit=element.is_implicit_VR)) for _, item in items]
    return get_sequence_items(dataset, keyword)


def _split_elements(data: bytes, *, is_implicit: bool) -> list[tuple[int, bytes]]:
    """Return each element's tag and value. Their lengths must be defined, and add up to that of `data`."""
    elements, offset = [], 0
    while offset < len(data):
        if is_implicit:
            group, number, length = _IMPLICIT_HEADER.unpack_from(data, offset)
        else:
            group, number, vr, length = _SHORT_HEADER.unpack_from(data, offset)
            if not (vr.isalpha() and vr.isupper()):
                raise DicomParseError("an element has no value representation")
            if vr in _LONG_VRS:
                (length,), offset = _LONG_LENGTH.unpack_from(data, offset + 8), offset + 4
        start, offset = offset + 8, offset + 8 + length
        elements.append((group << 16 | number, data[start:offset]))
    if offset > len(data):
        raise DicomParseError("an element is longer than its parent")
    return elements


def get_sequence_items(dataset: Dataset, *keywords: str) -> Sequence[Dataset]:
    """Return the items of the nested sequence at the path `keywords`. An absent sequence has none."""
    datasets = [dataset]
    for key in map(get_tag, keywords):
        datasets = [item for parent in datasets if key in parent for item in parent[key].value or ()]
    return datasets
