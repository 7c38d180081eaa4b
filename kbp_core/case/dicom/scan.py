"""Discovery of DICOM-RT files, and parsing of their headers."""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.dataelem import RawDataElement
from pydicom.pixels import pixel_array

from kbp_core import limits
from kbp_core.case.dicom.elements import (
    DicomParseError,
    get_bytes,
    get_sequence_items,
    get_string,
    get_tag,
    parse_optional_number,
    translate_parse_errors,
)
from kbp_core.case.dicom.size_check import LABEL_MAP_STORAGE, check_raw_size
from kbp_core.case.input_files import list_input_files
from kbp_core.case.redact import FileNote
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.skipped_files import InputKind, SkipDiagnostic

_KIND_BY_SOP_CLASS: dict[str, str] = {
    uid.CTImageStorage: "CT",
    uid.EnhancedCTImageStorage: "CT",
    uid.LegacyConvertedEnhancedCTImageStorage: "CT",
    uid.SegmentationStorage: "SEG",
    LABEL_MAP_STORAGE: "SEG",
    uid.RTStructureSetStorage: "RTSTRUCT",
    uid.RTPlanStorage: "RTPLAN",
    uid.RTIonPlanStorage: "RTPLAN",
    uid.RTDoseStorage: "RTDOSE",
}
_KEYWORDS = """
    ImageType SOPClassUID SOPInstanceUID Modality Manufacturer PatientName PatientID PatientPosition
    SeriesInstanceUID ImagePositionPatient ImageOrientationPatient FrameOfReferenceUID NumberOfFrames Rows
    Columns PixelSpacing BitsAllocated RescaleIntercept RescaleSlope DoseUnits DoseType DoseSummationType
    GridFrameOffsetVector DoseGridScaling ReferencedFrameOfReferenceSequence StructureSetROISequence
    ROIContourSequence RTROIObservationsSequence DoseReferenceSequence FractionGroupSequence BeamSequence
    IonBeamSequence PatientSetupSequence ReferencedRTPlanSequence ReferencedStructureSetSequence
    ManufacturerModelName RescaleType PixelPaddingValue PixelRepresentation TissueHeterogeneityCorrection
    AcquisitionNumber TemporalPositionIdentifier DoseComment SharedFunctionalGroupsSequence
    PerFrameFunctionalGroupsSequence SegmentSequence SegmentationType MaximumFractionalValue
    ReferencedSeriesSequence
"""
_TAGS = [get_tag(keyword) for keyword in _KEYWORDS.split()]
_PIXEL_KEYWORDS = "SamplesPerPixel PhotometricInterpretation PlanarConfiguration BitsStored"
_HEADER_TAGS = [*_TAGS, *map(get_tag, _PIXEL_KEYWORDS.split())]
_SkipReason = tuple[str, InputKind | None]  # the end of a sentence, and what the file holds
_MAX_KEPT_HEADER_BYTES = 1 << 16
_UNDEFINED_LENGTH = 0xFFFFFFFF
_END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0\0\0\0\0"


@dataclass(frozen=True, eq=False)
class DicomFile:
    """One DICOM object without its pixels, and its references to other objects."""

    path: Path
    is_explicit: bool  # listed in `paths`, not discovered in a directory
    kind: str  # "CT", "RTSTRUCT", "SEG", "RTPLAN" or "RTDOSE"
    dataset: Dataset
    uid: str
    frame_uid: str  # the Frame of Reference UID, or ""
    references: frozenset[str]  # a dose's plans, a plan's structure set, or a structure set's series
    frame_index: int | None = None  # set by `split_frames`
    header: bytes = field(default=b"", repr=False)  # of a CT: the file's bytes before the pixels' element


def scan_files(paths: Sequence[Path], diagnostics: list[Diagnostic]) -> list[DicomFile]:
    """Return the distinct CT, RTSTRUCT, SEG, RTPLAN and RTDOSE objects under `paths`, and skip other files.

    The messages in `diagnostics` name no file, since they are stored and a file name may hold a patient ID.
    """
    skipped: dict[_SkipReason, list[Path]] = {}
    files: list[DicomFile] = []
    first_by_identity: dict[tuple[str, bytes], DicomFile] = {}
    for path, is_explicit in list_input_files(paths).items():
        with translate_parse_errors(path):
            skip_reasons: list[_SkipReason] = []
            file = _read_header(path, is_explicit, skip_reasons)
            if file is None and is_explicit and not any(kind for _, kind in skip_reasons):
                skip_reasons.append(("is not a DICOM CT slice, structure set, plan or dose grid.", None))
            for reason in skip_reasons:
                skipped.setdefault(reason, []).append(path)
            if file is not None:
                # Some systems reuse one UID for different objects, so duplicates are detected by content.
                identity = file.uid, get_bytes(file.dataset, "ImagePositionPatient")
                first = first_by_identity.setdefault(identity, file)
                if first is file or not _has_same_content(first.path, path):
                    files.append(file)
    for (text, kind), group in skipped.items():
        message = f"A file {text}" if len(group) == 1 else f"Each of {len(group)} files {text}"
        diagnostics.append(SkipDiagnostic("file_unsupported", "note", FileNote(message, group), kind))
    return files


def _has_same_content(first_path: Path, second_path: Path) -> bool:
    """Compare the elements that are read, and the pixels. Archives change the rest, and the encoding."""
    if filecmp.cmp(first_path, second_path, shallow=False):
        return True
    first, second = (dcmread(path, force=True) for path in (first_path, second_path))
    for dataset in (first, second):
        dataset.remove_private_tags()
    if any(first.get(tag) != second.get(tag) for tag in _TAGS):
        return False
    return first.get("PixelData") == second.get("PixelData") or np.array_equal(
        pixel_array(first), pixel_array(second)
    )


def _read_header(path: Path, is_explicit: bool, skip_reasons: list[_SkipReason]) -> DicomFile | None:
    if is_explicit and not path.is_file():
        return None
    with path.open("rb") as stream:
        header, has_dcm_suffix = stream.read(1024), path.suffix.lower() == ".dcm"
        # Without a preamble, a file opens with group 2 or 8, and soon names a standard SOP class.
        has_no_preamble = header[:2] in (b"\2\0", b"\x08\0") and (
            has_dcm_suffix or b"1.2.840.10008." in header
        )
        if header[128:132] != b"DICM" and not has_no_preamble:
            if has_dcm_suffix:
                if not header[:128].strip(b"\0"):
                    raise DicomParseError("it ends before its content begins, or begins with zeros")
                skip_reasons.append(("is not in DICOM format, and was left out.", None))
            return None
        size_bytes = os.fstat(stream.fileno()).st_size
        limits.check_limit(path, size_bytes, limits.FILE_BYTES)
        check_raw_size(path, stream, header, size_bytes)
        stream.seek(0)
        dataset = dcmread(stream, force=True, stop_before_pixels=True, specific_tags=_HEADER_TAGS)
        if not (kind := _detect_kind(dataset, skip_reasons)):
            return None
        header_size = stream.tell() if kind == "CT" else 0
        _check_complete(path, dataset, kind, stream, size_bytes)
        stream.seek(0)
        header = stream.read(header_size) if header_size <= _MAX_KEPT_HEADER_BYTES else b""
    frame_uid, references = get_string(dataset, "FrameOfReferenceUID"), _read_referenced_uids(dataset, kind)
    return DicomFile(
        path,
        is_explicit,
        kind,
        dataset,
        get_string(dataset, "SOPInstanceUID"),
        frame_uid,
        references,
        header=header,
    )


def _detect_kind(dataset: Dataset, skip_reasons: list[_SkipReason]) -> str:
    """Return the `DicomFile.kind` of `dataset`, or "" for an unsupported object."""
    sop_class = get_string(dataset, "SOPClassUID") or get_string(dataset.file_meta, "MediaStorageSOPClassUID")
    modality = get_string(dataset, "Modality")
    if not modality and sop_class not in uid.UID_dictionary:
        raise DicomParseError("it does not say what kind of object it holds")
    # Some planning systems have SOP classes of their own.
    kind = _KIND_BY_SOP_CLASS.get(sop_class, "" if sop_class in uid.UID_dictionary else modality)
    if kind == "CT" and "LOCALIZER" in get_string(dataset, "ImageType"):
        return ""
    if kind == "RTDOSE" and get_bytes(dataset, "DoseSummationType") and not _is_volume(dataset):
        skip_reasons.append(("holds only DVHs or one plane of dose, and was left out.", "dose"))
        return ""
    return kind if kind in _KIND_BY_SOP_CLASS.values() else ""


def _is_volume(dose: Dataset) -> bool:
    frame_count = parse_optional_number(dose, "NumberOfFrames") or 1
    return frame_count > 1 or b"\\" in get_bytes(dose, "GridFrameOffsetVector")


def _check_complete(path: Path, dataset: Dataset, kind: str, stream: BinaryIO, size_bytes: int) -> None:
    """Detect truncation, which pydicom ignores. `stream` must be positioned at the pixel data, if any."""
    syntax = get_string(dataset.file_meta, "TransferSyntaxUID")
    if syntax == uid.DeflatedExplicitVRLittleEndian:  # truncation would have failed decompression
        return
    remaining_bytes = size_bytes - stream.tell()
    is_complete = remaining_bytes >= 0 and all(
        element.length == _UNDEFINED_LENGTH or element.value_tell + element.length <= size_bytes
        for element in dataset.values()
        if isinstance(element, RawDataElement)
    )
    if is_complete and kind in ("CT", "RTDOSE", "SEG"):
        if remaining_bytes == 0:
            raise DicomParseError("it ends before its pixels")
        frame_count = parse_optional_number(dataset, "NumberOfFrames") or 1
        voxel_count = dataset.Rows * dataset.Columns * frame_count
        if kind == "SEG":  # its frames are decoded one at a time
            limits.check_limit(path, frame_count, limits.FRAMES)
            limits.check_limit(path, dataset.Rows * dataset.Columns, limits.VOXELS)
        else:
            limits.check_limit(path, voxel_count, limits.VOXELS)
        if syntax and syntax not in uid.UncompressedTransferSyntaxes:
            stream.seek(size_bytes - min(remaining_bytes, 65536))
            is_complete = _END_OF_FRAGMENTS in stream.read()
        else:
            header_bytes = 8 if dataset.original_encoding[0] else 12
            is_complete = remaining_bytes >= header_bytes + voxel_count * dataset.BitsAllocated // 8
    if not is_complete:
        raise DicomParseError("it is shorter than its header says")


def _read_referenced_uids(dataset: Dataset, kind: str) -> frozenset[str]:
    if kind in ("RTSTRUCT", "SEG"):
        path = [
            "ReferencedFrameOfReferenceSequence",
            "RTReferencedStudySequence",
            "RTReferencedSeriesSequence",
        ]
        path = ["ReferencedSeriesSequence"] if kind == "SEG" else path
        return frozenset(
            get_string(series, "SeriesInstanceUID") for series in get_sequence_items(dataset, *path)
        ) - {""}
    sequence = "ReferencedRTPlanSequence" if kind == "RTDOSE" else "ReferencedStructureSetSequence"
    return frozenset(
        get_string(item, "ReferencedSOPInstanceUID") for item in get_sequence_items(dataset, sequence)
    ) - {""}
