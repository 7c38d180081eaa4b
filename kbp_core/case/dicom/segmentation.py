"""Reading of a DICOM SEG's segments: binary, fractional or a label map. Pixels load on first use."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kbp_core import limits
from kbp_core.case.dicom import slabs
from kbp_core.case.dicom.ct import read_aligned_z_mm
from kbp_core.case.dicom.elements import (
    DicomParseError,
    get_sequence_items,
    get_string,
    parse_optional_number,
    translate_parse_errors,
)
from kbp_core.case.dicom.frames import FrameReader, split_frames
from kbp_core.case.dicom.pixels import PixelLayout
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.case.labelmap import LabelMap
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid, IntArray
from kbp_core.geometry.shape import Shape
from kbp_core.geometry.smooth_mask import create_smooth_shape

_LATTICE_TOLERANCE = 0.1  # of the slice spacing


@dataclass(frozen=True, eq=False)
class _FrameStack:
    """A SEG's frames, each on one slice of `grid`."""

    reader: FrameReader
    layout: PixelLayout
    grid: Grid
    slice_indices: IntArray  # by frame index

    def load_frame(self, index: int) -> NDArray[Any]:
        return self.layout.to_patient_order(self.reader.load_frame(index, self.layout.shape))

    def load_labels(self) -> NDArray[Any]:
        labels = np.zeros(self.grid.shape, np.uint16)
        for frame_index, slice_index in enumerate(self.slice_indices):
            np.maximum(
                labels[slice_index], self.load_frame(frame_index), out=labels[slice_index], casting="unsafe"
            )
        return labels

    def load_shape(self, frame_indices: Sequence[int], threshold: float) -> Shape:
        if not frame_indices:
            return Shape.from_slices(self.grid.z_mm, [])
        slice_indices = self.slice_indices[list(frame_indices)]
        first = max(slice_indices.min() - 1, 0)
        grid = Grid(self.grid.x_mm, self.grid.y_mm, self.grid.z_mm[first : slice_indices.max() + 2])
        mask = np.zeros(grid.shape, bool)
        for frame_index, slice_index in zip(frame_indices, slice_indices, strict=True):
            mask[slice_index - first] |= self.load_frame(frame_index) >= threshold
        return create_smooth_shape(grid, mask)


def read_segments(
    file: DicomFile, ct_z_mm: FloatArray | None, diagnostics: list[Diagnostic]
) -> tuple[Structure, ...]:
    """Read a structure for each segment, named by its label. A segment without voxels has an empty shape."""
    with translate_parse_errors(file.path):
        names = _read_segment_names(file)
        frames = split_frames(file)
        if frames[0].frame_index is None:
            raise DicomParseError("it does not give the positions of its frames")
        layout = PixelLayout.from_file(frames[0])
        z_mm = np.array([read_aligned_z_mm(frame, frames[0], layout) for frame in frames])
        slices_mm = _select_slices_mm(frames[0], z_mm, ct_z_mm)
        limits.check_limit(file.path, len(slices_mm) * layout.shape[0] * layout.shape[1], limits.VOXELS)
        stack = _FrameStack(
            FrameReader(file),
            layout,
            layout.build_grid(slices_mm),
            slabs.find_nearest_slices(slices_mm, z_mm),
        )
        segmentation_type = get_string(file.dataset, "SegmentationType")
        if segmentation_type == "LABELMAP":
            names.pop(0, None)  # the background
            load_shape = LabelMap(stack.grid, stack.load_labels).extract_shape
            return tuple(Structure(name, partial(load_shape, number)) for number, name in names.items())
        threshold = 1.0
        if segmentation_type == "FRACTIONAL":
            threshold = max(int(file.dataset.MaximumFractionalValue) / 2, threshold)
            message = (
                "The segmentation is fractional. A voxel with at least half the maximum value is inside."
            )
            diagnostics.append(Diagnostic("mask_thresholded", "note", message))
        elif segmentation_type != "BINARY":
            raise DicomParseError("its SegmentationType is not BINARY, FRACTIONAL or LABELMAP")
        frame_indices: dict[int, list[int]] = {number: [] for number in names}
        for index, frame in enumerate(frames):
            if (number := frame.dataset.get("ReferencedSegmentNumber")) not in frame_indices:
                raise DicomParseError("a frame belongs to none of its segments")
            frame_indices[number].append(index)
    return tuple(
        Structure(name, partial(stack.load_shape, frame_indices[number], threshold))
        for number, name in names.items()
    )


def _read_segment_names(file: DicomFile) -> dict[int, str]:
    items = get_sequence_items(file.dataset, "SegmentSequence")
    limits.check_limit(file.path, len(items), limits.STRUCTURES)
    names = {
        int(item.SegmentNumber): str(item.get("SegmentLabel") or "").strip()
        or f"Segment {item.SegmentNumber}"
        for item in items
    }
    if not names or len(names) < len(items):
        raise DicomParseError("it holds no segments, or two with one number")
    return names


def _select_slices_mm(frame: DicomFile, z_mm: FloatArray, ct_z_mm: FloatArray | None) -> FloatArray:
    """Return the slice positions, with those that a SEG omits because they are empty."""
    planes_mm = np.unique(z_mm.round(2))
    steps_mm = np.diff(planes_mm)
    spacing_mm = abs(parse_optional_number(frame.dataset, "SpacingBetweenSlices") or 0)
    thickness_mm = abs(parse_optional_number(frame.dataset, "SliceThickness") or 0)
    if ct_z_mm is not None and slabs.is_on_slice(ct_z_mm, planes_mm).all():
        strides = np.diff(slabs.find_nearest_slices(ct_z_mm, planes_mm))
        # A segmentation that is coarser than the CT has no frames on adjacent slices.
        if (strides == 1).any() or (spacing_mm or thickness_mm) < 1.5 * np.diff(ct_z_mm).max():
            return ct_z_mm
    # The thickness is the last resort: slices may overlap, or leave gaps.
    for step_mm in filter(None, (spacing_mm, steps_mm.min() if len(steps_mm) else thickness_mm)):
        counts = np.round(steps_mm / step_mm)
        if (counts > 0).all() and (np.abs(steps_mm / step_mm - counts) < _LATTICE_TOLERANCE).all():
            limits.check_limit(frame.path, counts.sum() + 1, limits.SLICES)
            limits.check_limit(frame.path, step_mm, limits.DISTANCE_MM)
            inner_mm = np.interp(np.arange(counts.sum() + 1), np.r_[0, counts.cumsum()], planes_mm)
            return np.r_[inner_mm[0] - step_mm, inner_mm, inner_mm[-1] + step_mm]
    if len(planes_mm) < 2:
        raise InputError(
            f"{frame.path}: all segments lie in one plane, whose thickness is not stated. Give the segmented CT."
        )
    limits.check_limit(frame.path, len(planes_mm), limits.SLICES)
    return slabs.infer_slices([planes_mm], np.empty(0))
