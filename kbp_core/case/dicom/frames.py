"""Multi-frame images (enhanced CT and SEG), presented as one `DicomFile` per frame."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from pydicom import Dataset

from kbp_core.case.dicom.elements import (
    DicomParseError,
    get_sequence_items,
    get_tag,
    parse_number,
    translate_parse_errors,
)
from kbp_core.case.dicom.pixels import read_pixel_dataset
from kbp_core.case.dicom.scan import DicomFile

_FUNCTIONAL_GROUPS = (
    "PlanePositionSequence",
    "PlaneOrientationSequence",
    "PixelMeasuresSequence",
    "PixelValueTransformationSequence",
    "SegmentIdentificationSequence",
)
_PER_FRAME = "PerFrameFunctionalGroupsSequence"


def split_frames(file: DicomFile) -> list[DicomFile]:
    """Return each frame of `file` with its functional groups at the top level, or `[file]` if it has none."""
    if get_tag(_PER_FRAME) not in file.dataset:
        return [file]
    groups = _FUNCTIONAL_GROUPS + ("FrameContentSequence",) * (file.kind == "CT")
    with translate_parse_errors(file.path):
        items = get_sequence_items(file.dataset, _PER_FRAME)
        if not items or len(items) != parse_number(file.dataset, "NumberOfFrames"):
            raise DicomParseError("it does not describe each of its frames")
        shared = dict(file.dataset.items())
        for item in get_sequence_items(file.dataset, "SharedFunctionalGroupsSequence"):
            shared |= _collect_elements(item, groups)
        return [
            replace(file, dataset=Dataset(shared | _collect_elements(item, groups)), frame_index=index)
            for index, item in enumerate(items)
        ]


def _collect_elements(item: Dataset, groups: tuple[str, ...]) -> dict[Any, Any]:
    """Return the elements of `item`'s functional `groups` by tag, still unparsed."""
    return {
        tag: element
        for keyword in groups
        for group in get_sequence_items(item, keyword)[:1]
        for tag, element in group.items()
    }


class FrameReader:
    """Decodes single frames of a multi-frame file, which it reads on first use."""

    def __init__(self, file: DicomFile) -> None:
        self._file = file

    @cached_property
    def _decode_frame(self) -> Callable[..., NDArray[Any]]:
        import highdicom

        dataset = read_pixel_dataset(self._file)
        return highdicom.Image.from_dataset(dataset, copy=False).get_stored_frame

    def load_frame(self, index: int, shape: tuple[int, int]) -> NDArray[Any]:
        """Return the stored values of frame `index`, which must have `shape`."""
        with translate_parse_errors(self._file.path):
            values = self._decode_frame(index, as_index=True)
            if values.shape != shape:
                raise DicomParseError("its pixels do not fit its header")
            return values
