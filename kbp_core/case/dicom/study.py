"""The attributes and the encoding that all objects of a written study share."""

import struct
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydicom import DataElement, Dataset, FileMetaDataset, dcmwrite, uid
from pydicom.valuerep import format_number_as_ds

from kbp_core import __version__
from kbp_core.case.dicom.elements import get_tag
from kbp_core.errors import InputError

NOTICE = "For research only. Not for clinical use."
MANUFACTURER = "matrad-kbp"


def generate_uid() -> str:
    return uid.generate_uid(prefix=None)


def create_dataset(**values: Any) -> Dataset:
    """Create a dataset from DICOM keywords and their values."""
    dataset = Dataset()
    for keyword, value in values.items():
        setattr(dataset, keyword, value)
    return dataset


def format_decimals(values: ArrayLike) -> list[str]:
    """Format numbers as decimal strings of at most 16 characters."""
    return [format_number_as_ds(float(f"{value:.10g}")) for value in np.ravel(values)]


def set_millimetres(dataset: Dataset, keyword: str, values_mm: ArrayLike) -> None:
    """Set a long list of positions without creating a pydicom object for each."""
    set_encoded_value(dataset, keyword, encode_millimetres(values_mm))


def encode_millimetres(values_mm: ArrayLike) -> bytes:
    """Encode positions as decimal strings, rounded to 0.1 µm."""
    numbers = np.ravel(values_mm).tolist()
    return (b"%.4f\\" * len(numbers) % tuple(numbers))[:-1]


def set_encoded_value(dataset: Dataset, keyword: str, value: bytes) -> None:
    """Set the bytes of a text or a sequence. `save_dataset` uses implicit VR, so it writes them unchanged."""
    dataset.add(DataElement(get_tag(keyword), "OB", value + b" " * (len(value) % 2)))


def encode_element(keyword: str, value: bytes, padding: bytes = b" ") -> bytes:
    """Encode an element, or a sequence's "Item", in implicit VR."""
    tag, value = get_tag(keyword), value + padding * (len(value) % 2)
    return struct.pack("<HHI", tag.group, tag.element, len(value)) + value


def validate_long_string(text: str, description: str) -> str:
    if not 0 < len(text) <= 64 or "\\" in text or not text.isprintable():
        raise InputError(
            f"{description} cannot be written to DICOM. Use 1 to 64 printable characters, and no backslash."
        )
    return text


def create_reference(dataset: Dataset) -> Dataset:
    return create_dataset(
        ReferencedSOPClassUID=dataset.SOPClassUID, ReferencedSOPInstanceUID=dataset.SOPInstanceUID
    )


@dataclass(frozen=True)
class DicomStudy:
    """A study of a research subject, whose name and ID are `label`.

    `shared_attributes` are copied into every object, which adds the objects to an existing study.
    """

    label: str
    position: str = "HFS"
    uid: str = field(default_factory=generate_uid)
    frame_uid: str = field(default_factory=generate_uid)
    created_at: datetime = field(default_factory=datetime.now)
    shared_attributes: Dataset = field(default_factory=Dataset, repr=False)

    @property
    def date(self) -> str:
        return f"{self.created_at:%Y%m%d}"

    @property
    def time(self) -> str:
        return f"{self.created_at:%H%M%S}"

    def create_object(self, sop_class: str, modality: str, **values: Any) -> Dataset:
        """Create an object in a new series, with the common modules and the attributes in `values`."""
        dataset = create_dataset(
            SpecificCharacterSet="ISO_IR 192",
            SOPClassUID=sop_class,
            SOPInstanceUID=generate_uid(),
            PatientName=f"RESEARCH^{validate_long_string(self.label, 'The label')[:55]}".replace("=", "-"),
            PatientID=self.label,
            PatientBirthDate="",
            PatientSex="",
            StudyInstanceUID=self.uid,
            StudyDate=self.date,
            StudyTime=self.time,
            StudyID="RESEARCH",
            StudyDescription=NOTICE,
            AccessionNumber="",
            ReferringPhysicianName="",
            Modality=modality,
            SeriesInstanceUID=generate_uid(),
            SeriesNumber=1 + ("CT", "RTSTRUCT", "RTPLAN", "RTDOSE").index(modality),
            SeriesDescription=NOTICE,
            SeriesDate=self.date,
            SeriesTime=self.time,
            InstanceCreationDate=self.date,
            InstanceCreationTime=self.time,
            OperatorsName="",
            FrameOfReferenceUID=self.frame_uid,
            PositionReferenceIndicator="",
            Manufacturer=MANUFACTURER,
            SoftwareVersions=__version__,
            InstanceNumber=1,
        )
        dataset.update(self.shared_attributes)
        dataset.update(create_dataset(**values))
        return dataset


def save_dataset(dataset: Dataset, path: Path) -> None:
    """Write in implicit VR, which every system reads and which does not limit a contour to 64 kB."""
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dcmwrite(path, dataset, enforce_file_format=True)
