"""Reading of NIfTI files as a `Case`: a CT, with a mask for each structure or with label maps.

This module imports nibabel, which is slow to load: import it inside the function that uses it.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbp_core import limits
from kbp_core.case.labelmap import LabelMap
from kbp_core.case.nifti_volume import NiftiVolume
from kbp_core.case.redact import FileNote
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.density import AIR_HU
from kbp_core.domain.skipped_files import SkipDiagnostic, explain_missing_input
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.geometry.smooth_mask import create_smooth_shape

_CT_STEM = re.compile(r"ct|image|img|imaging|.*_0000", re.IGNORECASE)  # the last is nnU-Net's
_DOSE_STEM = re.compile(r"(.*[\W_])?(rt)?dose([\W_].*)?(?<!mask)", re.IGNORECASE)
_SHARED_TABLE_NAMES = ("labels.json", "dataset.json")
_MAX_AIR_HU = -500  # an image with a lower value is a CT
_MAX_ABS_HU = 1e6
_MAX_LABEL = 65_535
_MAX_UNNAMED_LABELS = 255  # an image with more values is no label map
_MAX_EAGER_MASKS = 4  # more 8-bit files are a directory of masks, of which few are used
_MIN_OVERLAP_FRACTION = 0.9


def read_nifti(files: Mapping[Path, bool], dicom_case: Case | None = None) -> Case:
    """Read NIfTI files as one case.

    Parameters
    ----------
    files
        The files, each with whether the user named it. Of several CTs, the named one is used.
    dicom_case
        A case to which the structures are added. Its CT is used.

    Returns
    -------
    Case
        A mask is named after its file, and a label by the table in the header or in a JSON file beside it.

    Raises
    ------
    InputError
        If a file is corrupt or exceeds the size limits, or the files are not one case.
    """
    limits.check_limit(next(iter(files)).parent, len(files), limits.STRUCTURES)
    if repeated := [name for name, count in Counter(path.name for path in files).items() if count > 1]:
        paths = ", ".join([str(path) for path in files if path.name == repeated[0]][:3])
        raise InputError(f"There are several files of one name: {paths}. Give only one case's files.")
    volumes = [NiftiVolume.from_file(path) for path in files]
    reader = _VolumeReader(defer_masks=sum(volume.is_8_bit for volume in volumes) > _MAX_EAGER_MASKS)
    for volume in volumes:
        reader.add_volume(volume)
    diagnostics = list(dict.fromkeys(reader.diagnostics))
    if not reader.structures and not (dicom_case and dicom_case.structures):
        remedy = explain_missing_input(diagnostics, "structures", "Give the structures' files beside the CT.")
        raise InputError(f"{volumes[0].path}: there is no NIfTI mask or label map. {remedy}")
    sources = (*(volume.path for volume in reader.masks), *dict.fromkeys(reader.table_paths))
    if dicom_case:
        if reader.cts:
            note = FileNote("A NIfTI CT was left out, as the case is DICOM.", (v.path for v in reader.cts))
            diagnostics.append(SkipDiagnostic("files_excluded", "note", note, "ct"))
        _check_overlap(reader.masks, dicom_case.ct.grid if dicom_case.ct else None)
        message = (
            "NIfTI files name no patient or frame of reference. Their structures were paired with the DICOM "
            "files because they were given together."
        )
        diagnostics.append(Diagnostic("files_paired_without_reference", "note", message))
        return replace(
            dicom_case,
            structures=(*dicom_case.structures, *reader.structures),
            diagnostics=(*dicom_case.diagnostics, *diagnostics),
            files=(*dicom_case.files, *sources),
        )
    cts = [volume for volume in reader.cts if files[volume.path]] or reader.cts
    if len(cts) > 1:
        raise InputError(
            f"There are {len(cts)} CTs: {', '.join(str(volume.path) for volume in cts[:10])}. "
            "Name the intended file in addition to the directory, or give only one case's files."
        )
    _check_overlap(reader.masks, cts[0].grid if cts else None)
    return Case(
        tuple(reader.structures),
        ct=Image(cts[0].grid, partial(_load_hounsfield_units, cts[0])) if cts else None,
        diagnostics=tuple(diagnostics),
        files=(*sources, *(volume.path for volume in cts)),
        position_assumed=True,
    )


class _VolumeReader:
    """Classifies volumes as CTs, masks and label maps, and collects their structures."""

    def __init__(self, *, defer_masks: bool) -> None:
        self._defer_masks = defer_masks
        self.cts: list[NiftiVolume] = []
        self.masks: list[NiftiVolume] = []
        self.table_paths: list[Path] = []
        self.structures: list[Structure] = []
        self.diagnostics: list[Diagnostic] = []

    def add_volume(self, volume: NiftiVolume) -> None:
        stem = _get_stem(volume.path)
        if _CT_STEM.fullmatch(stem) and not volume.is_8_bit:
            self.cts.append(volume)
        elif _DOSE_STEM.fullmatch(stem) and not volume.is_8_bit:
            note = FileNote("A NIfTI dose was left out, as the format states no dose unit.", [volume.path])
            self.diagnostics.append(SkipDiagnostic("file_unsupported", "note", note, "dose"))
        elif names := self._read_table(volume.path.with_name(f"{stem}.json")) or volume.label_names:
            self._add_labels(volume, LabelMap(volume.grid, partial(_load_labels, volume)), names)
        elif volume.is_8_bit and self._defer_masks:
            self._add_structures(volume, [Structure(stem, partial(_load_mask_shape, volume))])
        else:
            self._add_by_content(volume, volume.load_values())

    def _add_by_content(self, volume: NiftiVolume, values: NDArray[Any]) -> None:
        low, high = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
        if low < _MAX_AIR_HU:
            self.cts.append(volume)
            return
        if low >= 0 and ((is_binary := _is_binary(values)) or high <= 1):
            if not is_binary:
                message = "A mask holds probabilities. A voxel with at least 0.5 is inside."
                self.diagnostics.append(Diagnostic("mask_thresholded", "note", message))
            self._add_structures(
                volume, [Structure(_get_stem(volume.path), partial(_load_mask_shape, volume))]
            )
            return
        label_map = LabelMap(volume.grid, partial(_load_labels, volume))
        if _has_only_labels(values):
            for table_name in _SHARED_TABLE_NAMES:
                if names := self._read_table(volume.path.with_name(table_name)):
                    self._add_labels(volume, label_map, names)
                    return
            if len(label_map.boxes) <= _MAX_UNNAMED_LABELS:
                note = FileNote(
                    'A label map has no table of names, so its structures are called "label 1" and so on. '
                    'Add labels.json beside it, as in {"1": "PTV", "2": "Rectum"}, or use `mapping`.',
                    [volume.path],
                )
                self.diagnostics.append(Diagnostic("labels_unnamed", "note", note))
                self._add_labels(volume, label_map, {label: f"label {label}" for label in label_map.boxes})
                return
        note = FileNote(
            "A NIfTI file was left out: it is no mask, label map or CT in Hounsfield units.", [volume.path]
        )
        self.diagnostics.append(SkipDiagnostic("file_unsupported", "note", note))

    def _add_labels(self, volume: NiftiVolume, label_map: LabelMap, names: Mapping[int, str]) -> None:
        limits.check_limit(volume.path, len(names), limits.STRUCTURES)
        self._add_structures(
            volume,
            [Structure(name, partial(label_map.extract_shape, n)) for n, name in sorted(names.items()) if n],
        )

    def _add_structures(self, volume: NiftiVolume, structures: list[Structure]) -> None:
        self.masks.append(volume)
        self.structures += structures
        limits.check_limit(volume.path, len(self.structures), limits.STRUCTURES)

    def _read_table(self, path: Path) -> dict[int, str]:
        """Read {"1": "PTV"} or {"PTV": 1}, which may be under "labels". Any other JSON file gives {}."""
        if not path.is_file():
            return {}
        limits.check_limit(path, path.stat().st_size, limits.HEADER_BYTES)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            raise InputError(f'{path} cannot be read as JSON. Write it as in {{"1": "PTV"}}.') from None
        table = content.get("labels", content) if isinstance(content, dict) else None
        if not isinstance(table, dict):
            return {}
        if all(re.fullmatch(r"\d{1,9}", key) and isinstance(name, str) for key, name in table.items()):
            names = {int(key): name for key, name in table.items()}
        elif all(type(label) is int and label >= 0 for label in table.values()):
            names = {label: name for name, label in table.items()}
        else:
            return {}
        self.table_paths.append(path)
        return names


def _get_stem(path: Path) -> str:
    return re.sub(r"\.nii(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def _is_binary(values: NDArray[Any]) -> bool:
    """Return whether all values are 0 or one integer, such as 1 or 255."""
    high = values.max()
    return high >= 0 and high % 1 == 0 and all(((p == 0) | (p == high)).all() for p in values if p.any())


def _has_only_labels(values: NDArray[Any]) -> bool:
    is_in_range = values.min() >= 0 and values.max() <= _MAX_LABEL
    return is_in_range and (values.dtype.kind != "f" or not any((plane % 1).any() for plane in values))


def _load_labels(volume: NiftiVolume) -> NDArray[Any]:
    if not _has_only_labels(values := volume.load_values()):
        raise InputError(
            f"{volume.path} has a table of labels, but its values are not integers from 0 to {_MAX_LABEL:,}. "
            "Export it again, without interpolation."
        )
    return values if values.dtype == np.uint8 else values.astype(np.uint16)


def _load_mask_shape(volume: NiftiVolume) -> Shape:
    values = volume.load_values()
    if values.max() > 1 and not _is_binary(values):
        raise InputError(
            f"{volume.path} holds several labels, but no names for them. "
            f'Add {_get_stem(volume.path)}.json beside it, as in {{"1": "PTV", "2": "Rectum"}}.'
        )
    return create_smooth_shape(volume.grid, values >= 0.5 if values.dtype.kind == "f" else values != 0)


def _load_hounsfield_units(volume: NiftiVolume) -> NDArray[Any]:
    values = volume.load_values()
    if values.dtype == np.int16:
        return np.ascontiguousarray(values)
    if np.fmin.reduce(values, None) < -_MAX_ABS_HU or np.fmax.reduce(values, None) > _MAX_ABS_HU:
        raise InputError(f"{volume.path} holds values that are not Hounsfield units. Export the plain CT.")
    return np.nan_to_num(values.astype(np.float32, order="C"), copy=False, nan=AIR_HU)


def _check_overlap(masks: list[NiftiVolume], grid: Grid | None) -> None:
    """Reject a mask whose grid neither lies in the CT's nor contains it, as it was made on another image."""
    if grid is None:  # masks that are each cropped to their structure need not overlap
        return
    for mask in masks:
        extents_mm = np.minimum(mask.grid.high_mm - mask.grid.low_mm, grid.high_mm - grid.low_mm)
        shared_mm = np.minimum(mask.grid.high_mm, grid.high_mm) - np.maximum(mask.grid.low_mm, grid.low_mm)
        if (shared_mm + mask.grid.spacing_mm < _MIN_OVERLAP_FRACTION * extents_mm).any():
            raise InputError(
                f"{mask.path} does not lie on the CT: it spans {mask.grid.low_mm.round().tolist()} to "
                f"{mask.grid.high_mm.round().tolist()} mm, and the CT {grid.low_mm.round().tolist()} to "
                f"{grid.high_mm.round().tolist()} mm. Give the CT that was segmented."
            )
