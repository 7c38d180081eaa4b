"""Writing of a `Case` as a new, unapproved DICOM-RT study."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, uid

from kbp_core.case.dicom import rings, slabs
from kbp_core.case.dicom.elements import get_tag
from kbp_core.case.dicom.pixels import ORIENTATIONS, PixelLayout
from kbp_core.case.dicom.study import (
    NOTICE,
    DicomStudy,
    create_dataset,
    create_reference,
    encode_element,
    encode_millimetres,
    format_decimals,
    generate_uid,
    save_dataset,
    set_encoded_value,
    validate_long_string,
)
from kbp_core.case.dicom.write_plan import build_open_beams, rt_plan
from kbp_core.domain.case import Case, PastPlan, Structure
from kbp_core.errors import InputError
from kbp_core.files import atomic
from kbp_core.geometry.grid import Grid, Image, compute_cell_edges
from kbp_core.geometry.shape import Shape

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # the conventional SOP class of a structure set's study reference
_ROI_TYPE_BY_KIND = {"OAR": "ORGAN", "TARGET": ""}  # matRad's structure types, which DICOM does not define
_COLOURS = ([230, 60, 60], [240, 200, 40], [60, 170, 90], [70, 130, 230], [190, 100, 210], [60, 200, 210])


class CtSeries(NamedTuple):
    """The referenced CT series: a reference to each image, and by z those whose position is known."""

    uid: str
    images: list[Dataset]
    by_z_mm: dict[float, Dataset]


def write_dicom(
    case: Case, folder: Path, *, label: str, plan: Callable[[DicomStudy, Dataset], Dataset] | None = None
) -> None:
    """Write `CT0001.dcm` ..., `RS.dcm`, `RP.dcm` and `RD.dcm`, for those parts that the case has.

    Parameters
    ----------
    case
        The case to write.
    folder
        The output directory, which must be absent or empty.
    label
        The patient ID: 1 to 64 printable characters.
    plan
        Builds the RTPLAN from the study and its structure set. The default records the angles, fractions
        and prescription, with open fields and no monitor units.

    Raises
    ------
    InputError
        If `folder` is not empty, or DICOM cannot represent the label or the case.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty. Choose a new directory.")
    check_position(case.position)
    if case.dose and case.dose_doubt:
        raise InputError(
            f"{case.dose_doubt} It would be written as a whole course in Gy, so correct that first."
        )
    study = DicomStudy(label, case.position)
    with atomic(folder) as temporary_directory:
        temporary_directory.mkdir()
        series = save_ct(study, case.ct, temporary_directory) if case.ct else None
        structure_set = build_structure_set(study, case.structures, series)
        save_dataset(structure_set, temporary_directory / "RS.dcm")
        if plan or case.plan or case.dose:  # a dose must reference a plan
            plan_dataset = (
                plan(study, structure_set)
                if plan
                else _build_open_field_plan(study, structure_set, case.plan)
            )
            save_dataset(plan_dataset, temporary_directory / "RP.dcm")
            if case.dose:
                save_dataset(build_dose(study, case.dose, plan_dataset), temporary_directory / "RD.dcm")


def check_position(position: str) -> None:
    if position not in ORIENTATIONS:
        raise InputError(f"The patient position {position!r} cannot be written on axial slices.")


def _build_open_field_plan(study: DicomStudy, structure_set: Dataset, past_plan: PastPlan | None) -> Dataset:
    past_plan = past_plan or PastPlan()
    beams = build_open_beams(past_plan)
    return rt_plan(
        study, structure_set, beams, fractions=past_plan.fractions, prescription_gy=past_plan.prescription_gy
    )


def _build_image_attributes(
    study: DicomStudy, grid: Grid, bits: int, *, signed: bool
) -> tuple[PixelLayout, dict[str, Any]]:
    """Return the pixel layout, and the attributes that a CT slice and a dose grid share."""
    if not Grid(grid.x_mm, grid.y_mm, np.arange(2.0)).is_even:
        raise InputError("DICOM needs evenly spaced pixels within a slice. Resample the image first.")
    layout = PixelLayout.from_grid(grid, study.position)
    return layout, {
        "ImageOrientationPatient": list(ORIENTATIONS[study.position]),
        "PixelSpacing": format_decimals(layout.spacing_mm),
        "Rows": layout.shape[0],
        "Columns": layout.shape[1],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(signed),
    }


def save_ct(study: DicomStudy, ct: Image, output_directory: Path) -> CtSeries:
    layout, image_attributes = _build_image_attributes(study, ct.grid, 16, signed=True)
    dataset = study.create_object(
        uid.CTImageStorage,
        "CT",
        ImageType=["DERIVED", "SECONDARY", "AXIAL"],
        PatientPosition=study.position,
        Laterality="",
        KVP=None,
        AcquisitionNumber=None,
        RescaleIntercept=0,
        RescaleSlope=1,
        RescaleType="HU",
        **image_attributes,
    )
    images = []
    for k, thickness_mm in enumerate(np.diff(compute_cell_edges(ct.grid.z_mm))):
        values = np.rint(ct.values[k], dtype=np.float32)
        if not np.abs(values).max() < 2**15:
            raise InputError("The CT holds values that are not Hounsfield units, so it cannot be written.")
        dataset.SOPInstanceUID, dataset.InstanceNumber = generate_uid(), k + 1
        dataset.ImagePositionPatient = format_decimals([*layout.corner_mm[:2], ct.grid.z_mm[k]])
        dataset.SliceThickness = format_decimals(thickness_mm)
        dataset.add_new("PixelData", "OW", layout.to_stored_order(values).astype("<i2").tobytes())
        save_dataset(dataset, output_directory / f"CT{k + 1:04}.dcm")
        images.append(create_reference(dataset))
    return CtSeries(dataset.SeriesInstanceUID, images, dict(zip(ct.grid.z_mm.tolist(), images, strict=True)))


def build_structure_set(
    study: DicomStudy, structures: Sequence[Structure], series: CtSeries | None
) -> Dataset:
    frame = create_dataset(FrameOfReferenceUID=study.frame_uid)
    if series:
        frame.RTReferencedStudySequence = [
            create_dataset(
                ReferencedSOPClassUID=_STUDY_CLASS,
                ReferencedSOPInstanceUID=study.uid,
                RTReferencedSeriesSequence=[
                    create_dataset(SeriesInstanceUID=series.uid, ContourImageSequence=series.images)
                ],
            )
        ]
    roi_items, contour_items, observation_items = [], [], []
    for n, structure in enumerate(structures, 1):
        name = validate_long_string(structure.name, f"The structure name {structure.name!r}")
        roi_items.append(
            create_dataset(
                ROINumber=n,
                ROIName=name,
                ReferencedFrameOfReferenceUID=study.frame_uid,
                ROIGenerationAlgorithm="",
            )
        )
        observation_items.append(
            create_dataset(
                ObservationNumber=n,
                ReferencedROINumber=n,
                RTROIInterpretedType=_ROI_TYPE_BY_KIND.get(structure.kind, structure.kind),
                ROIInterpreter="",
            )
        )
        if structure.density is not None:
            observation_items[-1].ROIPhysicalPropertiesSequence = [
                create_dataset(
                    ROIPhysicalProperty="REL_ELEC_DENSITY",
                    ROIPhysicalPropertyValue=format_decimals(structure.density),
                )
            ]
        contour_items.append(
            create_dataset(ReferencedROINumber=n, ROIDisplayColor=_COLOURS[(n - 1) % len(_COLOURS)])
        )
        if structure.shape:
            set_encoded_value(contour_items[-1], "ContourSequence", _encode_contours(structure.shape, series))
    return study.create_object(
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        StructureSetLabel="RESEARCH",
        StructureSetDescription=NOTICE,
        StructureSetDate=study.date,
        StructureSetTime=study.time,
        ReferencedFrameOfReferenceSequence=[frame],
        StructureSetROISequence=roi_items,
        ROIContourSequence=contour_items,
        RTROIObservationsSequence=observation_items,
        ApprovalStatus="UNAPPROVED",
    )


def _encode_contours(shape: Shape, series: CtSeries | None) -> bytes:
    """Encode the items of a Contour Sequence. As datasets, they take several times as long to write."""
    # CLOSED_PLANAR is the most widely supported, but only XOR contours exclude a partial overlap.
    xor = any(len(plane) > 1 and rings.compute_nesting(plane)[1] for plane in shape.contours)
    images: list[Dataset | None] = [None] * len(shape.z_mm)
    if series and len(series.by_z_mm) > 1:
        ct_z_mm = np.array(sorted(series.by_z_mm))
        slice_matches = zip(
            slabs.find_nearest_slices(ct_z_mm, shape.z_mm),
            slabs.is_on_slice(ct_z_mm, shape.z_mm),
            strict=True,
        )
        images = [series.by_z_mm[ct_z_mm[k]] if on_slice else None for k, on_slice in slice_matches]
    items = []
    for z_mm, plane, image in zip(shape.z_mm, shape.contours, images, strict=True):
        head = _encode_image_reference(image) if image else b""
        head += encode_element("ContourGeometricType", b"CLOSEDPLANAR_XOR" if xor else b"CLOSED_PLANAR")
        point_format = b"%.4f\\%.4f\\" + encode_millimetres(z_mm) + b"\\"
        for ring_mm in plane:
            count = encode_element("NumberOfContourPoints", b"%d" % len(ring_mm))
            points = (point_format * len(ring_mm) % tuple(ring_mm.ravel().tolist()))[:-1]
            items.append(encode_element("Item", head + count + encode_element("ContourData", points)))
    return b"".join(items)


def _encode_image_reference(image: Dataset) -> bytes:
    """Encode a Contour Image Sequence. `image` holds UIDs and, for a multi-frame CT, a frame number."""
    elements = (
        encode_element(
            element.keyword, str(element.value).encode("latin-1"), b"\0" if element.VR == "UI" else b" "
        )
        for element in image
    )
    return encode_element("ContourImageSequence", encode_element("Item", b"".join(elements)))


def build_dose(study: DicomStudy, dose: Image, plan: Dataset) -> Dataset:
    layout, image_attributes = _build_image_attributes(study, dose.grid, 16, signed=False)
    if not (np.isfinite(dose.values).all() and dose.values.min() > -1e-3):
        raise InputError("The dose holds negative or undefined values, so it cannot be written.")
    # Frames follow the image's normal, so that their offsets ascend.
    z_mm, values_gy = (
        dose.grid.z_mm[:: layout.normal_z],
        layout.to_stored_order(dose.values)[:: layout.normal_z],
    )
    scale_gy = float(f"{max(float(values_gy.max()), 1e-3) / 65000:.3e}")
    dataset = study.create_object(
        uid.RTDoseStorage,
        "RTDOSE",
        ImagePositionPatient=format_decimals([*layout.corner_mm[:2], z_mm[0]]),
        SliceThickness=None,
        NumberOfFrames=len(z_mm),
        FrameIncrementPointer=get_tag("GridFrameOffsetVector"),
        GridFrameOffsetVector=format_decimals(np.abs(z_mm - z_mm[0])),
        DoseUnits="GY",
        DoseType="PHYSICAL",
        DoseSummationType="PLAN",
        DoseComment=NOTICE,
        DoseGridScaling=format_decimals(scale_gy),
        ReferencedRTPlanSequence=[create_reference(plan)],
        **image_attributes,
    )
    stored = np.rint(np.maximum(values_gy, 0, dtype=np.float64) / scale_gy)
    dataset.add_new("PixelData", "OW", stored.astype("<u2").tobytes())
    return dataset
