"""Recognition of the files that `export_plan` wrote, and lookup of the CT that they reference."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydicom import Dataset, dcmread

from kbp_core.case.dicom.acquisitions import select_slices
from kbp_core.case.dicom.elements import get_string, translate_parse_errors
from kbp_core.case.dicom.scan import DicomFile, scan_files
from kbp_core.case.dicom.study import MANUFACTURER
from kbp_core.case.redact import FileNote
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.delivery import Delivery
from kbp_core.domain.skipped_files import SkipDiagnostic
from kbp_core.errors import InputError

MODEL_NAME = "Deliverable plan"
_FILE_NAME_PATTERN = re.compile(r"(RS|RP|RD|CT\d{4})\.dcm")
_RESULT_FILE_NAME = "result.json"  # in the parent of the export directory
_PRIVATE_GROUP = 0x4B51
_PHYSICS, _LEAVES = 1, 2  # its elements


def list_exported_files(directory: Path) -> list[Path]:
    """List the files in `directory` that `export_plan` wrote and that still have their original names."""
    return [
        path
        for path in sorted(directory.glob("*.dcm"))
        if _FILE_NAME_PATTERN.fullmatch(path.name) and _is_exported_file(path)
    ]


def filter_exports(
    paths: Sequence[Path], files: list[DicomFile], diagnostics: list[Diagnostic]
) -> list[DicomFile]:
    """Mark exports whose directory is in `paths` as explicit, and drop those nested in a case's directory."""
    exported = {file for file in files if _has_export_marker(file.dataset)}
    export_directories = {file.path.parent for file in exported} - {
        f.path.parent for f in files if f not in exported
    }
    requested_directories = export_directories & {*paths}
    if any(file.kind == "RTSTRUCT" and file not in exported for file in files):
        excluded_directories = {
            directory
            for directory in export_directories - requested_directories
            if (directory.parent / _RESULT_FILE_NAME).is_file()
        }
        excluded_directories -= {file.path.parent for file in exported if file.is_explicit}
        if excluded_directories:
            count = f"{len(excluded_directories)} director{'y' if len(excluded_directories) == 1 else 'ies'}"
            diagnostics.append(
                Diagnostic(
                    "export_excluded",
                    "note",
                    FileNote(
                        f"Left out, as a plan's export: {count} beside a {_RESULT_FILE_NAME}. "
                        "To read one, give it alone.",
                        sorted(excluded_directories),
                    ),
                )
            )
        files = [file for file in files if file.path.parent not in excluded_directories]
    return [
        replace(file, is_explicit=True) if file.path.parent in requested_directories else file
        for file in files
    ]


def find_original_ct(structure_set: DicomFile, diagnostics: list[Diagnostic]) -> list[DicomFile]:
    """Return the CT slices that an export references but does not contain, at the paths in its result.json."""
    if not (_has_export_marker(structure_set.dataset) and structure_set.references):
        return []
    try:
        result = json.loads((structure_set.path.resolve().parent.parent / _RESULT_FILE_NAME).read_bytes())
        ct_paths = list(map(Path, result["dicom"]["ct"]))  # directories, or slices in older results
        count = result["dicom"].get("ct_slices", len(ct_paths))
        files = scan_files(
            [p for ct_path in ct_paths for p in (sorted(ct_path.glob("[!.]*")) or [ct_path]) if p.is_file()],
            [],
        )
        files = [replace(file, is_explicit=False) for file in files]
    except (OSError, ValueError, LookupError, TypeError, InputError):
        count, files = 0, []
    slices = [
        f
        for f in files
        if f.kind == "CT" and get_string(f.dataset, "SeriesInstanceUID") in structure_set.references
    ]
    slices = select_slices(slices, structure_set, [])
    if not slices or len({file.path for file in slices}) != count:
        diagnostics.append(
            SkipDiagnostic(
                "export_ct_missing",
                "note",
                "This export has no CT of its own. To add the original one, give its directory too.",
                "ct",
            )
        )
        return []
    diagnostics.append(
        Diagnostic(
            "export_ct_located",
            "note",
            FileNote(
                f"The CT that this export references was read from the directory that {_RESULT_FILE_NAME} names.",
                [slices[0].path.parent],
            ),
        )
    )
    return slices


def write_export_physics(plan: Dataset, physics: Mapping[str, Any]) -> None:
    """Store `physics` in a private element: DICOM has no attribute for a density table or a beam model."""
    plan.private_block(_PRIVATE_GROUP, MANUFACTURER, create=True).add_new(_PHYSICS, "UT", json.dumps(physics))


def read_export_physics(path: Path) -> dict[str, Any]:
    """Return the settings that `write_export_physics` stored in an RTPLAN, or {} for any other plan."""
    with translate_parse_errors(path):
        return dict(_read_private_json(dcmread(path, force=True), _PHYSICS) or {})


def write_leaf_physics(plan: Dataset, delivery: Delivery) -> None:
    """Store the leaves' transmission and dosimetric gap in a private element."""
    values = [delivery.leaf_transmission, delivery.dosimetric_leaf_gap_mm]
    plan.private_block(_PRIVATE_GROUP, MANUFACTURER, create=True).add_new(_LEAVES, "UT", json.dumps(values))


def read_leaf_physics(path: Path) -> tuple[float, float] | None:
    """Return the values of `write_leaf_physics`, zeros for an export from before it, or None for any other plan."""
    plan = dcmread(path, force=True)
    if values := _read_private_json(plan, _LEAVES):
        transmission, gap_mm = map(float, values)
        return transmission, gap_mm
    return (0.0, 0.0) if _has_export_marker(plan) else None


def _read_private_json(plan: Dataset, element: int) -> Any:
    if MANUFACTURER not in plan.private_creators(_PRIVATE_GROUP):
        return None
    block = plan.private_block(_PRIVATE_GROUP, MANUFACTURER)
    return json.loads(block[element].value) if element in block else None


def _is_exported_file(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    try:
        with translate_parse_errors(path):
            tags = ["Manufacturer", "ManufacturerModelName"]
            return _has_export_marker(dcmread(path, stop_before_pixels=True, specific_tags=tags))
    except InputError:
        return False


def _has_export_marker(dataset: Dataset) -> bool:
    return (get_string(dataset, "Manufacturer"), get_string(dataset, "ManufacturerModelName")) == (
        MANUFACTURER,
        MODEL_NAME,
    )
