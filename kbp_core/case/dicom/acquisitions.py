"""Selection of one acquisition from a CT series that holds several, such as breathing or contrast phases."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from pydicom import Dataset

from kbp_core import limits
from kbp_core.case.dicom.elements import (
    get_bytes,
    get_sequence_items,
    get_string,
    parse_numbers,
    translate_parse_errors,
)
from kbp_core.case.dicom.frames import split_frames
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.diagnostics import Diagnostic

SAME_POSITION_MM = 0.01
_ACQUISITION_KEYWORDS = ("AcquisitionNumber", "TemporalPositionIdentifier")
_FRAME_ACQUISITION_KEYWORDS = ("FrameAcquisitionNumber", "TemporalPositionIndex", "StackID")
# From the most specific: the images under the contours or the segments, then those listed for the series.
_IMAGE_REFERENCE_PATHS = (
    ("ROIContourSequence", "ContourSequence", "ContourImageSequence"),
    ("PerFrameFunctionalGroupsSequence", "DerivationImageSequence", "SourceImageSequence"),
    (
        "ReferencedFrameOfReferenceSequence",
        "RTReferencedStudySequence",
        "RTReferencedSeriesSequence",
        "ContourImageSequence",
    ),
    ("ReferencedSeriesSequence", "ReferencedInstanceSequence"),
)


def select_slices(
    series: Sequence[DicomFile], structure_set: DicomFile, diagnostics: list[Diagnostic]
) -> list[DicomFile]:
    """Return the slices of `series`. Of acquisitions that overlap, keep the named or referenced one.

    If nothing settles the choice, all slices are returned, and `read_ct` rejects those at one position.
    """
    slices: list[DicomFile] = []
    for file in series:
        slices += split_frames(file)
        limits.check_limit(file.path.parent, len(slices), limits.FRAMES)
    z_mm = {file: read_slice_z_mm(file) for file in slices}
    keys = {file: _get_acquisition_key(file) for file in slices}

    def has_repeated_position(files: list[DicomFile]) -> bool:
        return bool((np.diff(sorted(z_mm[file] for file in files)) < SAME_POSITION_MM).any())

    # A scan in axial mode numbers each couch position, but never returns to an earlier number.
    run_count = 1 + sum(keys[a] != keys[b] for a, b in pairwise(sorted(slices, key=z_mm.__getitem__)))
    if not slices or not (has_repeated_position(slices) or run_count > len(set(keys.values()))):
        return slices

    def expand_to_acquisitions(files: list[DicomFile]) -> list[DicomFile]:
        selected_keys = {keys[file] for file in files}
        return [file for file in slices if keys[file] in selected_keys]

    referenced = list(_iter_referenced_slices(slices, structure_set))
    explicit = [file for file in slices if file.is_explicit]
    is_named = len({keys[file] for file in explicit}) == 1
    for selected in (*map(expand_to_acquisitions, [explicit] * is_named + referenced), *referenced[::-1]):
        if len(selected) > 1 and not has_repeated_position(selected):
            if len(selected) < len(slices):
                message = (
                    f"The CT series holds several acquisitions. Of its {len(slices)} slices, the {len(selected)} "
                    "of the acquisition that was named, or that the structures reference, are used."
                )
                diagnostics.append(Diagnostic("ct_acquisition_selected", "note", message))
            return selected
    return slices


def read_slice_z_mm(file: DicomFile) -> float:
    with translate_parse_errors(file.path):
        return float(parse_numbers(file.dataset, "ImagePositionPatient", 3)[2])


def _get_acquisition_key(file: DicomFile) -> tuple[object, ...]:
    key: list[object] = [get_bytes(file.dataset, keyword) for keyword in _ACQUISITION_KEYWORDS]
    if file.frame_index is not None:
        with translate_parse_errors(file.path):
            key += [file.uid, *(str(file.dataset.get(keyword)) for keyword in _FRAME_ACQUISITION_KEYWORDS)]
    return tuple(key)


def _iter_referenced_slices(slices: list[DicomFile], structure_set: DicomFile) -> Iterator[list[DicomFile]]:
    for keywords in _IMAGE_REFERENCE_PATHS:
        with translate_parse_errors(structure_set.path):
            references = {
                reference
                for item in get_sequence_items(structure_set.dataset, *keywords)
                for reference in _parse_reference(item)
            }
        yield [f for f in slices if (f.uid, None) in references or (f.uid, f.frame_index or 0) in references]


def _parse_reference(item: Dataset) -> list[tuple[str, int | None]]:
    """Return the instance UID with each referenced frame's index, or with None for the whole instance."""
    instance_uid = get_string(item, "ReferencedSOPInstanceUID")
    if not get_bytes(item, "ReferencedFrameNumber"):
        return [(instance_uid, None)]
    indices = [int(number) - 1 for number in parse_numbers(item, "ReferencedFrameNumber")]
    return [(instance_uid, index) for index in indices]
