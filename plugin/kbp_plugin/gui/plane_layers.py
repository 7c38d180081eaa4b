"""The layers of one plane: CT, dose and contours."""

from dataclasses import dataclass
from typing import Any

import contourpy
import numpy as np
from PyQt5.QtCore import QPointF, QRectF, Qt
from PyQt5.QtGui import QColor, QImage, QPainter

from kbp_core.geometry.grid import FloatArray, Grid
from kbp_plugin.gui import sections
from kbp_plugin.gui.drawing import create_pen, draw_hairlines, draw_segments, list_segments
from kbp_plugin.gui.view_models import CaseView, DoseLayer, ImageData, StructureStyle

_WASH_ALPHA, _DIFFERENCE_ALPHA = 105, 140
_MIN_DOSE_PIXEL_MM = 0.7
_LEGEND_ROW_HEIGHT = 12
_MAX_THICK_CONTOURS = 20  # if more are shown, those without a role are hairlines


@dataclass(frozen=True)
class Scene:
    """All that the planes show but their position. `window_hu` is the range of the grey scale."""

    case_view: CaseView | None = None
    styles: tuple[StructureStyle, ...] = ()
    hidden_indices: frozenset[int] = frozenset()
    layer: DoseLayer | None = None
    has_wash: bool = True
    has_isodose_lines: bool = False
    window_hu: tuple[float, float] = (-250, 350)


@dataclass(frozen=True, eq=False)
class PlaneTransform:
    """Maps millimetres in the plane at `position_mm`, normal to `axis`, to pixels."""

    axis: int
    position_mm: float
    scale: FloatArray
    offset: FloatArray

    @property
    def plane_axes(self) -> list[int]:
        return [other for other in range(3) if other != self.axis]

    def to_pixels(self, points_mm: Any) -> FloatArray:
        return np.asarray(points_mm) * self.scale + self.offset


def draw_scene(painter: QPainter, scene: Scene, transform: PlaneTransform) -> None:
    """Draw the CT, the dose and the contours."""
    if scene.case_view is None:
        return
    painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform)
    if ct := scene.case_view.ct:
        _draw_ct(painter, ct, scene.window_hu, transform)
    if scene.layer and scene.has_wash:
        _draw_wash(painter, scene.layer, transform)
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    if scene.layer and scene.has_isodose_lines:
        _draw_isodose_lines(painter, scene.layer, transform)
    if scene.case_view.contours and scene.styles:
        sections_mm = sections.slice_contours(scene.case_view.contours, transform.axis, transform.position_mm)
        _draw_contours(painter, scene, sections_mm, transform)


def draw_dose_legend(painter: QPainter, layer: DoseLayer, bottom: float) -> None:
    """Draw the colour scale as a column whose lower edge is at the pixel row `bottom`."""
    painter.save()
    font = painter.font()
    font.setPixelSize(10)
    painter.setFont(font)
    rows = _list_levels(layer)
    top = bottom - len(rows) * _LEGEND_ROW_HEIGHT
    painter.fillRect(QRectF(2, top - 14, 44, bottom - top + 16), QColor(0, 0, 0, 150))
    painter.setPen(create_pen("#e6e9ee"))
    painter.drawText(QPointF(30, top - 3), "Gy")
    for row, (level_gy, colour) in enumerate(reversed(rows)):
        y = top + row * _LEGEND_ROW_HEIGHT
        painter.fillRect(QRectF(5, y + 1, 8, _LEGEND_ROW_HEIGHT - 2), colour)
        text = f"{level_gy:{'+' * layer.is_difference}.1f}"
        box = QRectF(QPointF(13, y), QPointF(44, y + _LEGEND_ROW_HEIGHT))
        painter.drawText(box, int(Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter), text)
    painter.restore()


def _list_levels(layer: DoseLayer) -> list[tuple[float, QColor]]:
    """Return each level in Gy with the colour of the values beyond it, which for a negative one are below it."""
    return [
        (level_gy, QColor(*map(int, layer.colours[index + (level_gy > 0)][:3])))
        for index, level_gy in enumerate(layer.levels_gy.tolist())
    ]


def _draw_ct(
    painter: QPainter, ct: ImageData, window_hu: tuple[float, float], transform: PlaneTransform
) -> None:
    (low_hu, high_hu), axis = window_hu, transform.axis
    index = int(np.abs(ct.axes_mm[axis] - transform.position_mm).argmin())
    grey = (np.moveaxis(ct.values, 2 - axis, 0)[index] - np.float32(low_hu)) * np.float32(
        255 / (high_hu - low_hu)
    )
    _draw_image(painter, ct.image.grid, grey.clip(0, 255).astype(np.uint8), transform)


def _draw_wash(painter: QPainter, layer: DoseLayer, transform: PlaneTransform) -> None:
    pixel_mm = max(1 / transform.scale[0], _MIN_DOSE_PIXEL_MM)
    if plane := sections.slice_dose(layer.dose.image, transform.axis, transform.position_mm, pixel_mm):
        values_gy = np.nan_to_num(plane.values.squeeze(2 - transform.axis), copy=False)
        bands = sum((values_gy >= np.float32(level_gy)).view(np.uint8) for level_gy in layer.levels_gy)
        alpha = _DIFFERENCE_ALPHA if layer.is_difference else _WASH_ALPHA
        colours = [QColor(*map(int, rgba[:3]), alpha if rgba[3] else 0).rgba() for rgba in layer.colours]
        _draw_image(painter, plane.grid, np.asarray(bands, np.uint8), transform, colours)


def _draw_isodose_lines(painter: QPainter, layer: DoseLayer, transform: PlaneTransform) -> None:
    if plane := sections.slice_dose(layer.dose.image, transform.axis, transform.position_mm):
        x_mm, y_mm = (plane.grid.axes_mm[axis] for axis in transform.plane_axes)
        generator = contourpy.contour_generator(x_mm, y_mm, plane.values.squeeze(2 - transform.axis))
        for level_gy, colour in _list_levels(layer):
            lines_mm: Any = generator.lines(level_gy)
            if lines_mm:
                segments = transform.to_pixels(np.concatenate([*map(list_segments, lines_mm)]))
                # The darkest colours of the scale would vanish on the CT.
                draw_segments(
                    painter, segments, colour.lighter(160 if colour.value() < 140 else 100).name(), 1
                )


def _draw_contours(
    painter: QPainter, scene: Scene, segments_by_index: dict[int, FloatArray], transform: PlaneTransform
) -> None:
    """Draw the structures without a role first, and the targets last."""
    indices = sorted(
        segments_by_index.keys() - scene.hidden_indices,
        key=lambda index: (scene.styles[index].is_target, bool(scene.styles[index].role)),
    )
    is_crowded = len(scene.styles) - len(scene.hidden_indices) > _MAX_THICK_CONTOURS
    entries = [(scene.styles[index], segments_by_index[index]) for index in indices]

    def is_thin(style: StructureStyle) -> bool:
        return style.role == "body" or (is_crowded and not (style.role or style.is_target))

    thin_entries = ((style.colour, segments_mm) for style, segments_mm in entries if is_thin(style))
    draw_hairlines(painter, thin_entries, transform.to_pixels)
    for style, segments_mm in (entry for entry in entries if not is_thin(entry[0])):
        segments = transform.to_pixels(segments_mm)
        if style.is_target and scene.layer and scene.has_wash:  # a halo contrasts with the high dose
            draw_segments(painter, segments, "white", 3.4, alpha=150)
        draw_segments(painter, segments, style.colour, 1.6)


def _draw_image(
    painter: QPainter, grid: Grid, values: np.ndarray, transform: PlaneTransform, colours: Any = None
) -> None:
    values = np.ascontiguousarray(values)
    image_format = QImage.Format.Format_Grayscale8 if colours is None else QImage.Format.Format_Indexed8
    image = QImage(values.data, values.shape[1], values.shape[0], values.strides[0], image_format)
    if colours is not None:
        image.setColorTable(colours)
    axes_mm = [grid.axes_mm[axis] for axis in transform.plane_axes]
    steps_mm = np.array([axis[1] - axis[0] for axis in axes_mm])
    painter.save()
    painter.translate(*transform.to_pixels([axis[0] for axis in axes_mm] - steps_mm / 2))
    painter.scale(*(transform.scale * steps_mm))
    painter.drawImage(0, 0, image.convertToFormat(QImage.Format.Format_ARGB32_Premultiplied))
    painter.restore()
