"""Removal of patient identifiers from a matRad file's variables."""

import re
from typing import Any

from kbp_core.matio.values import LazyValue, StructArray, create_cell, is_cell, load_value

# The fields of `ct.dicomInfo` that matRad reads for geometry, Hounsfield tables and export
_TECHNICAL_FIELDS = (
    "PixelSpacing", "SlicePositions", "SliceThickness", "ImagePositionPatient", "ImageOrientationPatient",
    "PatientPosition", "Width", "Height", "RescaleSlope", "RescaleIntercept", "Manufacturer",
    "ManufacturerModelName", "ConvolutionKernel",
)  # fmt: skip
_IDENTIFIER = re.compile(
    r"dicom_?meta|dose_?meta_?info|time_?stamp|mrn|accession_?number|.*birth_?date|.*(instance|reference)uid"
    r"|(other)?patient_?s?_?(name|id|birth|sex|age|address|info|comment).*|.*physician.*|institution.*",
    re.IGNORECASE,
)
_VOXEL_FIELDS = ("cube", "cubeHU", "cubeIV", "physicalDose")  # large, and only numbers


def remove_identifiers(variables: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `variables` without identifying fields at any depth, and the dotted names of those fields.

    A value that holds none is returned as it is, so that it is still copied byte for byte.
    """
    removed: list[str] = []
    return _filter_value(variables, "", removed), list(dict.fromkeys(removed))


def _filter_value(stored: Any, prefix: str, removed: list[str]) -> Any:
    # A result with a cube for each beam is large: decompress it only if a field name may be an identifier.
    if prefix.startswith("resultGUI") and prefix.count(".") == 1 and isinstance(stored, LazyValue):
        names = stored.get_field_names()
        if names and not any(_IDENTIFIER.fullmatch(name) or "dicom" in name.lower() for name in names):
            return stored
    value, removed_count = load_value(stored), len(removed)
    if isinstance(value, dict):
        value = {
            name: value[name]
            if name in _VOXEL_FIELDS
            else _filter_value(value[name], f"{prefix}{name}.", removed)
            for name in _select_fields(list(value), prefix, removed)
        }
    elif isinstance(value, StructArray):
        columns = {
            name: [_filter_value(entry, f"{prefix}{name}.", removed) for entry in value.columns[name]]
            for name in _select_fields(list(value.columns), prefix, removed)
        }
        value = StructArray(value.shape, columns)
    elif is_cell(value):
        value = create_cell(
            [_filter_value(entry, prefix, removed) for entry in value.ravel(order="F")], value.shape
        )
    return value if len(removed) > removed_count else stored


def _select_fields(names: list[str], prefix: str, removed: list[str]) -> list[str]:
    """Return the field names to keep. Of a DICOM header, only the known technical ones are kept."""
    is_header = prefix.lower().endswith("dicominfo.") or "SOPClassUID" in names
    kept = [
        name
        for name in names
        if (name in _TECHNICAL_FIELDS if is_header else not _IDENTIFIER.fullmatch(name))
    ]
    removed += [prefix[:-1] if is_header else prefix + name for name in names if name not in kept]
    return kept
