"""The study that a case was read from, so that exported objects can be added to it.

A `Case` holds no patient name or ID. They are copied from its files directly into the exported ones.
"""

import numpy as np
from pydicom import DataElement, Dataset, config, dcmread, uid
from pydicom.datadict import dictionary_VR

from kbp_core.case.dicom.acquisitions import read_slice_z_mm, select_slices
from kbp_core.case.dicom.elements import (
    get_bytes,
    get_sequence_items,
    get_string,
    get_tag,
    translate_parse_errors,
)
from kbp_core.case.dicom.scan import scan_files
from kbp_core.case.dicom.study import DicomStudy, generate_uid
from kbp_core.case.dicom.write import CtSeries
from kbp_core.domain.case import Case
from kbp_core.errors import InputError

# The attributes by which importers match a patient and a study. All may be empty.
_IDENTITY_KEYWORDS = """
    PatientName PatientID IssuerOfPatientID PatientBirthDate PatientSex StudyDate StudyTime StudyID
    StudyDescription AccessionNumber ReferringPhysicianName PositionReferenceIndicator
""".split()  # noqa: SIM905
_SERIES_KEYWORDS = (
    "ReferencedFrameOfReferenceSequence",
    "RTReferencedStudySequence",
    "RTReferencedSeriesSequence",
)


def read_source_study(case: Case) -> tuple[DicomStudy, CtSeries | None]:
    """Return the study and the CT series of a DICOM case, from its structure set if it has no CT."""
    path, *slices = case.dicom_files
    with translate_parse_errors(path):
        structure_set = dcmread(path, force=True, stop_before_pixels=True)
        rois = get_sequence_items(structure_set, "StructureSetROISequence")
        frames = [get_string(roi, "ReferencedFrameOfReferenceUID") for roi in rois]
        frames += [
            get_string(entry, "FrameOfReferenceUID")
            for entry in get_sequence_items(structure_set, _SERIES_KEYWORDS[0])
        ]
        frame_uid = max(filter(None, frames), key=frames.count, default="")
        frame_uid = frame_uid or get_string(structure_set, "FrameOfReferenceUID")
        if not slices:
            studies = get_sequence_items(structure_set, *_SERIES_KEYWORDS[:2])
            study_uid = get_string(studies[0], "ReferencedSOPInstanceUID") if studies else ""
            study_uid = study_uid or get_string(structure_set, "StudyInstanceUID")
            return _create_study(structure_set, case.position, study_uid, frame_uid), _read_referenced_series(
                structure_set
            )
    by_z_mm = {}
    for file in select_slices(scan_files(slices, []), scan_files([path], [])[0], []):
        reference = _create_image_reference(get_string(file.dataset, "SOPClassUID"), file.uid)
        if file.frame_index is not None:
            reference.ReferencedFrameNumber = file.frame_index + 1
        by_z_mm[read_slice_z_mm(file)] = reference
    if case.ct and not np.array_equal(sorted(by_z_mm), case.ct.grid.z_mm):
        raise InputError(f"{case.label}: the CT has changed since the case was opened. Open the case again.")
    with translate_parse_errors(slices[-1]):
        image = dcmread(slices[-1], force=True, stop_before_pixels=True)
        frame_uid = get_string(image, "FrameOfReferenceUID") or frame_uid
        series = CtSeries(
            get_string(image, "SeriesInstanceUID"), [by_z_mm[z] for z in sorted(by_z_mm)], by_z_mm
        )
        return _create_study(image, case.position, get_string(image, "StudyInstanceUID"), frame_uid), series


def _create_study(source: Dataset, position: str, study_uid: str, frame_uid: str) -> DicomStudy:
    identity = _create_unvalidated_dataset(
        **{keyword: str(source.get(keyword) or "") for keyword in _IDENTITY_KEYWORDS}
    )
    return DicomStudy(
        "joined",
        position,
        study_uid or generate_uid(),
        frame_uid or generate_uid(),
        shared_attributes=identity,
    )


def _read_referenced_series(structure_set: Dataset) -> CtSeries | None:
    series_items = get_sequence_items(structure_set, *_SERIES_KEYWORDS)
    if len(series_items) != 1:
        return None
    images = {
        instance_uid: _create_image_reference(get_string(image, "ReferencedSOPClassUID"), instance_uid)
        for image in get_sequence_items(series_items[0], "ContourImageSequence")
        if (instance_uid := get_string(image, "ReferencedSOPInstanceUID"))
    }
    by_z_mm = {
        float(get_bytes(contour, "ContourData").split(b"\\", 3)[2]): images[instance_uid]
        for contour in get_sequence_items(structure_set, "ROIContourSequence", "ContourSequence")
        for image in get_sequence_items(contour, "ContourImageSequence")[:1]
        if get_string(contour, "ContourGeometricType").startswith("CLOSED")
        and get_bytes(contour, "ContourData")
        if (instance_uid := get_string(image, "ReferencedSOPInstanceUID")) in images
    }
    return (
        CtSeries(get_string(series_items[0], "SeriesInstanceUID"), list(images.values()), by_z_mm)
        if images
        else None
    )


def _create_image_reference(sop_class: str, instance: str) -> Dataset:
    return _create_unvalidated_dataset(
        ReferencedSOPClassUID=sop_class or uid.CTImageStorage, ReferencedSOPInstanceUID=instance
    )


def _create_unvalidated_dataset(**values: str) -> Dataset:
    """Create a dataset without validation: copies must be exact, and pydicom's warnings would quote them."""
    dataset = Dataset()
    for keyword, value in values.items():
        dataset.add(
            DataElement(get_tag(keyword), dictionary_VR(keyword), value, validation_mode=config.IGNORE)
        )
    return dataset
