"""The case in three planes, with the controls of the dose display and the CT window."""

from dataclasses import replace
from typing import Any

import numpy as np
from PyQt5.QtCore import pyqtSignal
from PyQt5.QtWidgets import QAbstractSpinBox, QGridLayout, QWidget

from kbp_core.geometry.grid import FloatArray
from kbp_plugin.gui import sections
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.plane_layers import Scene
from kbp_plugin.gui.plane_widget import BeamOverlay, PlaneWidget
from kbp_plugin.gui.view_models import CaseView, DoseLayer, MatchView

_PRESETS = {"Soft tissue": (600, 50), "Lung": (1700, -150), "Bone": (1700, 450)}  # window and level in HU
_MAX_WINDOW_HU, _LEVEL_RANGE_HU = 4096, (-1024, 3071)
# By name: whether it has the colour wash, and whether it has isodose lines.
_DOSE_STYLES = {"Colour wash": (True, False), "Isodose lines": (False, True), "Wash + lines": (True, True)}
DIFFERENCE, _NO_DOSE = "Difference", "No dose"


class SliceViewer(QWidget):
    """Three orthogonal planes through `position_mm`. Dragging an end of the arc emits `edited`."""

    edited = pyqtSignal(dict)

    def __init__(self) -> None:
        super().__init__()
        self.scene, self.beams = Scene(), BeamOverlay()
        self.layers: dict[str, DoseLayer] = {}
        self.position_mm: FloatArray = np.zeros(3)
        self.box_mm = np.array([[-1.0] * 3, [1.0] * 3])
        self._centre_mm: list[float] = []
        self._chosen_layer = ""
        self.planes = {axis: PlaneWidget(self, axis) for axis in (2, 1, 0)}
        self.dose_source = w.ComboBox(self._choose_layer)
        self.dose_source.setToolTip("The dose that is drawn")
        self.dose_style = w.ComboBox(self._choose_style)
        self._choose_style(next(iter(_DOSE_STYLES)))
        self.hot_spot = w.create_button("", self._select_peak, "small")
        self.preset = w.ComboBox(lambda name: self.set_window(*_PRESETS[name]))
        self.preset.setToolTip("The CT's grey scale")
        self.window_width, self.level = (
            w.NumberInput(
                lambda _: self.set_window(self.window_width.value(), self.level.value()), "", 0, maximum
            )
            for maximum in (_MAX_WINDOW_HU, _LEVEL_RANGE_HU[1])
        )
        for number, prefix, minimum in ((self.window_width, "W ", 1), (self.level, "L ", _LEVEL_RANGE_HU[0])):
            number.blockSignals(True)
            number.setMinimum(minimum)
            number.blockSignals(False)
            number.setPrefix(prefix)
            number.setButtonSymbols(QAbstractSpinBox.ButtonSymbols.NoButtons)
            number.setFixedWidth(55)
            number.setToolTip("Window and level in HU. Or drag in a slice with the right button")
        for combo_box, width in ((self.dose_source, 102), (self.dose_style, 108), (self.preset, 92)):
            combo_box.setFixedWidth(width)
        self._ct_controls = w.wrap_layout(w.create_row(self.preset, self.window_width, self.level))
        self._dose_controls = w.wrap_layout(w.create_row(self.dose_source, self.dose_style, self.hot_spot))
        toolbar = w.create_row(self._dose_controls, None, self._ct_controls)
        for layout in (toolbar, self._ct_controls.layout(), self._dose_controls.layout()):
            layout.setSpacing(3)
        grid = QGridLayout(spacing=2)
        grid.addWidget(self.planes[2], 0, 0, 2, 1)
        grid.addWidget(self.planes[1], 0, 1)
        grid.addWidget(self.planes[0], 1, 1)
        grid.setColumnStretch(0, 13)
        grid.setColumnStretch(1, 7)
        self.setLayout(page := w.create_column(toolbar, grid))
        page.setSpacing(3)
        page.setStretch(1, 1)
        self.setMinimumWidth(360)
        self.set_window(*_PRESETS["Soft tissue"])

    def set_case(
        self, case_view: CaseView | None, match_view: MatchView | None, hidden_indices: frozenset[int]
    ) -> None:
        """Show the case. The zoom is reset only for another case or target."""
        is_new_case, centre_mm = (
            case_view is not self.scene.case_view,
            match_view.centre_mm if match_view else [],
        )
        styles = tuple(match_view.styles if match_view else ())
        self._update_scene(case_view=case_view, styles=styles, hidden_indices=hidden_indices)
        if is_new_case or centre_mm != self._centre_mm:
            is_first_target, self._centre_mm = is_new_case or not self._centre_mm, centre_mm
            self.reset_view()
            if is_first_target:
                self._select_preset()

    def set_doses(self, layers: dict[str, DoseLayer]) -> None:
        """Offer the doses `layers` by name. The first is drawn, unless the user has chosen another of them."""
        self.layers = layers
        is_available = self._chosen_layer in (*layers, _NO_DOSE)
        name = self._chosen_layer if is_available else next(iter(layers), _NO_DOSE)
        self.dose_source.set_items({key: key for key in (*layers, _NO_DOSE)}, name)
        self._dose_controls.setVisible(bool(layers))
        self._update_scene(layer=(layer := layers.get(name)))
        self.hot_spot.setVisible(bool(layer))
        if layer:
            text = f"Peak {layer.peak_gy:+.1f} Gy" if layer.is_difference else f"Max {layer.peak_gy:.1f} Gy"
            self.hot_spot.setText(text)
            self.hot_spot.setToolTip(
                f"Go to the {'largest difference' if layer.is_difference else 'hot spot'}"
            )

    def set_beams(self, beams: BeamOverlay) -> None:
        if beams != self.beams:
            self.beams = beams
            self.planes[2].update()

    def set_position(self, position_mm: FloatArray, *, snaps: bool = True) -> None:
        """Move the planes to `position_mm` or, with `snaps`, to the nearest CT voxel."""
        if snaps and (ct := self.scene.case_view and self.scene.case_view.ct):
            axes = zip(ct.axes_mm, position_mm, strict=True)
            # A coordinate that has not moved stays, so that a plane through the hot spot keeps it.
            snapped_mm = np.array([axis_mm[np.abs(axis_mm - mm).argmin()] for axis_mm, mm in axes])
            self.position_mm = np.where(position_mm == self.position_mm, position_mm, snapped_mm)
        else:
            self.position_mm = position_mm.clip(*self.box_mm) if snaps else position_mm
        self._redraw_planes()

    def set_window(self, width_hu: float, level_hu: float) -> None:
        """Set the CT's window and level."""
        width_hu = round(min(max(width_hu, 1), _MAX_WINDOW_HU))
        level_hu = round(min(max(level_hu, _LEVEL_RANGE_HU[0]), _LEVEL_RANGE_HU[1]))
        self.window_width.show_value(width_hu)
        self.level.show_value(level_hu)
        name = next((name for name, window in _PRESETS.items() if window == (width_hu, level_hu)), "Custom")
        self.preset.set_items({key: key for key in (*_PRESETS, name)}, name)
        self._update_scene(window_hu=(level_hu - width_hu / 2, level_hu + width_hu / 2))

    def reset_view(self) -> None:
        """Centre the planes on the target, and fit the body into them."""
        case_view = self.scene.case_view
        ct, has_body = case_view and case_view.ct, any(style.role == "body" for style in self.scene.styles)
        if case_view and case_view.bounds_mm is not None and (has_body or not ct):
            self.box_mm = case_view.bounds_mm + np.array([[-12], [12]])
        elif ct:
            self.box_mm = np.array([ct.image.grid.low_mm, ct.image.grid.high_mm])
        centre_mm = np.array(self._centre_mm or self.box_mm.mean(axis=0))
        self.set_position(centre_mm)
        for plane in self.planes.values():
            plane.fit_view(centre_mm)

    def describe_point(self, point_mm: FloatArray) -> str:
        """Return each dose and the CT number at `point_mm`, one per line."""
        lines = [
            f"{name}: {value_gy:{'+' * layer.is_difference}.1f} Gy"
            for name, layer in self.layers.items()
            if (value_gy := sections.sample_image(layer.dose.image, point_mm)) is not None
        ]
        ct = self.scene.case_view and self.scene.case_view.ct
        if ct and (value_hu := sections.sample_image(ct.image, point_mm)) is not None:
            lines.append(f"{round(value_hu)} HU")
        return "\n".join(lines)

    def _select_preset(self) -> None:
        ct = self.scene.case_view and self.scene.case_view.ct
        self._ct_controls.setVisible(bool(ct))
        if ct:
            is_near = [np.abs(axis - mm) < 50 for axis, mm in zip(ct.axes_mm, self.position_mm, strict=True)]
            is_in_lung = np.mean(ct.values[np.ix_(*is_near[::-1])] < -500) > 0.25
            self.set_window(*_PRESETS["Lung" if is_in_lung else "Soft tissue"])

    def _choose_layer(self, name: str) -> None:
        self._chosen_layer = name if name != next(iter(self.layers), "") else ""
        self.set_doses(self.layers)

    def _choose_style(self, name: str) -> None:
        self.dose_style.set_items({key: key for key in _DOSE_STYLES}, name)
        self._update_scene(has_wash=_DOSE_STYLES[name][0], has_isodose_lines=_DOSE_STYLES[name][1])

    def _select_peak(self) -> None:
        if self.scene.layer:
            self.set_position(np.array(self.scene.layer.peak_mm), snaps=False)

    def _update_scene(self, **fields: Any) -> None:
        if (scene := replace(self.scene, **fields)) != self.scene:
            self.scene = scene
            self._redraw_planes()

    def _redraw_planes(self) -> None:
        for plane in self.planes.values():
            plane.update()
