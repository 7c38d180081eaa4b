"""The delivery technique, and the beams or arcs."""

import re
from functools import partial
from typing import Any

from PyQt5.QtWidgets import QWidget

from kbp_core.errors import InputError
from kbp_core.planning.options import MAX_ARC_COUNT, PlanOptions, parse_couch_angles
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.state import PanelState

_TECHNIQUE_LABELS = {"": "Ideal fluence", "arcs": "VMAT", "segments": "Step-and-shoot IMRT"}
_MLC_LABELS = {
    None: "The protocol's",
    "millennium120": "Millennium 120",
    "hd120": "HD120",
    "agility": "Agility",
}
_DEFAULT_ARC_COUNT, _DEFAULT_ARC_COLLIMATOR_DEG = 2, 30


class BeamsWidget(QWidget):
    """Shows only the fields that apply to the technique."""

    def __init__(self, state: PanelState) -> None:
        super().__init__()
        self._state = state
        self.technique = w.ComboBox(self._choose_technique)
        self.technique.setToolTip("An ideal fluence is the quickest, but no machine can deliver it")
        self.gantry = w.TextInput(self._set_gantry_angles, "Angles in degrees. Empty restores the protocol's")
        self.mlc = w.ComboBox(lambda mlc: state.update_options({"mlc": mlc}))
        self.arc_count = w.ComboBox(
            lambda count: state.update_options({"arc_count": count, "couch_deg": None})
        )
        self.collimator = w.TextInput(
            partial(self._set_angles, "collimator_deg"), "In degrees. Every second arc has 360° minus it"
        )
        self.couch = w.TextInput(
            partial(self._set_angles, "couch_deg"), "One angle for each arc, as in 15, 345"
        )
        self._form = w.FormWidget(
            {
                "Technique": self.technique,
                "Arcs": self.arc_count,
                "MLC": self.mlc,
                "Collimator": self.collimator,
                "Couch": self.couch,
            }
        )
        self._gantry_box = w.wrap_layout(w.create_column(w.create_label("Gantry angles"), self.gantry))
        self.setLayout(w.create_column(self._form, self._gantry_box))

    def refresh_widgets(self) -> None:
        request, view = self._state.request, self._state.prediction_view
        options = request.options
        technique = options.technique or ("default" if options.deliverable else "")
        labels = _TECHNIQUE_LABELS | ({"default": "The site's default"} if technique == "default" else {})
        self.technique.set_items(labels, technique)
        has_arcs, has_predicted_arc = technique == "arcs", bool(view and "start_deg" in view.values)
        self.gantry.show_text(_format_angles(request.gantry_deg or (view.gantry_deg if view else ())))
        self._gantry_box.setVisible(bool(view) and not (has_arcs or has_predicted_arc))
        arc_count = len(options.couch_deg or ()) or options.arc_count or _DEFAULT_ARC_COUNT
        self.arc_count.set_items({count: str(count) for count in range(1, MAX_ARC_COUNT + 1)}, arc_count)
        self.mlc.set_items(_MLC_LABELS, options.mlc)
        self.collimator.show_text("" if options.collimator_deg is None else f"{options.collimator_deg:g}")
        self.collimator.setPlaceholderText(f"{_DEFAULT_ARC_COLLIMATOR_DEG * has_arcs}°")
        self.couch.show_text(_format_angles(options.couch_deg or ()))
        self.couch.setPlaceholderText("0°")
        for field, is_visible in {
            self.arc_count: has_arcs,
            self.couch: has_arcs,
            self.mlc: bool(technique),
            self.collimator: bool(technique),
        }.items():
            self._form.set_field_visible(field, is_visible)

    def _choose_technique(self, technique: str) -> None:
        options: dict[str, Any] = dict.fromkeys(PlanOptions.list_names("delivery"))
        if technique:  # only the built-in engine optimises apertures
            options |= {"engine": "builtin", "mlc": self._state.request.options.mlc}
        self._state.update_options(options | {"technique": technique or None, "deliverable": bool(technique)})

    def _set_gantry_angles(self, text: str) -> None:
        angles_deg = [w.parse_number(part) for part in re.split(r"[,;°\s]+", text) if part]
        if None in angles_deg:
            return self._state.show_message(
                f"Invalid gantry angles '{text}': expected, say, 0, 72, 144.", "error"
            )
        self._state.update_request(gantry_deg=[angle_deg % 360 for angle_deg in angles_deg] or None)  # type: ignore[operator]

    def _set_angles(self, name: str, text: str) -> None:
        text = text.replace("°", "")
        if name == "collimator_deg":  # `PlanOptions` reports text that is not a number
            angle_deg = w.parse_number(text)
            return self._state.update_options({name: text if angle_deg is None else angle_deg})
        try:
            self._state.update_options({name: parse_couch_angles(text), "arc_count": None})
        except InputError as error:
            self._state.show_message(str(error), "error")


def _format_angles(angles_deg: Any) -> str:
    return ", ".join(f"{angle_deg:g}" for angle_deg in angles_deg)
