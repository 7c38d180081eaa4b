"""The plan's set-up: protocol, model, prescription, beams and dose calculation."""

from functools import partial
from pathlib import Path
from typing import Any

from PyQt5.QtWidgets import QCheckBox, QFileDialog, QWidget

from kbp_core.planning.options import PlanOptions
from kbp_core.protocols.goal_cells import GoalCells
from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.beams_widget import BeamsWidget
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.targets_widget import TargetsWidget
from kbp_plugin.gui.view_models import MatchView

_FROM_FILE, _GENERIC_SITE = "/", "generic"
_ALGORITHM_LABELS = {None: "Automatic", "collapsed-cone": "Collapsed cone", "pencil-beam": "Pencil beam"}
_RESOLUTION_RANGES_MM = {"beamlet_mm": (2, 30), "grid_mm": (1, 15)}


def create_phases_check_box(state: PanelState) -> QCheckBox:
    """Create the control of the option `sum_phases`."""
    tooltip = "Several DICOM plans, each with its own dose, are the phases of one course"
    check_box = QCheckBox("Sum the plans as phases", toolTip=tooltip)
    check_box.clicked.connect(state.set_sum_phases)
    state.changed.connect(lambda: check_box.setChecked(state.request.options.sum_phases))
    return check_box


class SettingsWidget(QWidget):
    def __init__(self, state: PanelState) -> None:
        super().__init__()
        self._state = state
        self.site = w.ComboBox(self._choose_site)
        self.protocol = w.ComboBox(self._choose_protocol)
        self.model = w.ComboBox(self._choose_model)
        self.sign_off = w.create_label("", "quiet", wrap=True)
        self.targets, self.beams = TargetsWidget(state), BeamsWidget(state)
        self.engine = w.ComboBox(self._choose_engine)
        self.algorithm = w.ComboBox(partial(self._set_option, "algorithm"))
        self.resolution = {}
        for name, (min_mm, max_mm) in _RESOLUTION_RANGES_MM.items():
            self.resolution[name] = number = w.NumberInput(lambda _: None, "mm", 1, max_mm)
            number.setMinimum(min_mm)
            number.valueChanged.connect(partial(self._set_option, name))
        self.water = QCheckBox("Treat the body as water")
        self.water.clicked.connect(
            lambda is_water: self._set_option("density", "water" if is_water else "ct")
        )
        self.sum_phases = create_phases_check_box(state)
        beamlet, grid = self.resolution.values()
        page = w.create_column(
            w.FormWidget({"Site": self.site, "Protocol": self.protocol, "Model": self.model}),
            self.sign_off,
            4,
            w.create_label("Prescription", "heading"),
            self.targets,
            4,
            w.create_label("Beams", "heading"),
            self.beams,
            4,
            w.create_label("Dose calculation", "heading"),
            w.FormWidget(
                {"Engine": self.engine, "Algorithm": self.algorithm, "Beamlet": beamlet, "Grid": grid}
            ),
            self.water,
            self.sum_phases,
            None,
            margin=10,
        )
        self.setLayout(w.create_column(w.create_scroll_area(page)))

    def refresh_widgets(self) -> None:
        state, options = self._state, self._state.request.options
        self.setEnabled(bool(state.match_view) and not state.client.find_job("write"))
        match_view = state.match_view or MatchView()
        self._fill_choices()
        w.set_text(self.sign_off, match_view.sign_off)
        self.targets.refresh_widgets()
        self.beams.refresh_widgets()
        self.engine.set_items({"builtin": "Built-in (quick)", "matrad": "matRad"}, options.engine)
        self.algorithm.set_items(_ALGORITHM_LABELS, options.algorithm)
        for name, number in self.resolution.items():
            if value_mm := getattr(options, name) or match_view.resolution.get(name):
                number.show_value(value_mm)
            number.setEnabled(bool(value_mm))
        self.water.setChecked(options.density == "water")
        self.sum_phases.setVisible(bool(state.case_view and state.case_view.is_dicom))

    def _fill_choices(self) -> None:
        """Fill the lists of sites, protocols and models."""
        state, from_file = self._state, {_FROM_FILE: "From a file…"}
        view, options = state.match_view or MatchView(), state.request.options
        sites = {**(state.case_view.sites if state.case_view else {}), _GENERIC_SITE: "Other site"}
        if view.site:
            sites.setdefault(view.site, view.site.capitalize())  # one that no bundled protocol defines
        self.site.set_items(sites, view.site or _GENERIC_SITE)
        protocol = str(options.protocol or "")
        is_selected = not protocol and view.protocol in view.protocols
        protocols = {
            "": f"Auto: {view.protocols[view.protocol]}" if is_selected else "Automatic",
            **view.protocols,
        }
        protocols.setdefault(protocol, Path(protocol).name)
        self.protocol.set_items(protocols | from_file, protocol)
        models = {model: Path(model).name for model in view.models} or {"": "none"}
        self.model.set_items(models | from_file, next(iter(models)))

    def _set_option(self, name: str, value: object) -> None:
        self._state.update_options({name: value})

    def _choose_site(self, site: str) -> None:
        options: dict[str, Any] = {"site": site, "model": None, "protocol": None, "mapping": {}}
        if site != _GENERIC_SITE or not (view := self._state.match_view):
            return self._state.update_options(options)
        # Goals, targets and a prescription without a site select the generic protocol.
        doses_gy = {target.key: target.dose_gy for target in view.targets if target.dose_gy}
        if not (doses_gy and view.dose_gy):
            return self._state.show_message("First give the targets their doses under `targets`.", "error")
        options |= {"site": None, "targets": doses_gy, "prescription": f"{view.dose_gy:g}/{view.fractions}"}
        goals = [GoalCells(key, "D95%[%]", "≥ 100") for key in doses_gy]
        request = self._state.request.replace_options(**options)
        self._state.update_request(options=request.options, goals=goals, edits=[], objectives=None)

    def _choose_protocol(self, protocol: str) -> None:
        # A protocol brings its own prescription, and may lack the roles of the previous one.
        options: dict[str, Any] = {"protocol": protocol, "prescription": None, "targets": None}
        if protocol == _FROM_FILE:
            if not (path := self._prompt_input_file("Choose a protocol", "Protocols (*.toml)")):
                return
            options |= {"protocol": path, "site": None, "model": None, "mapping": {}}
        self._state.update_options(options)

    def _choose_model(self, model: str) -> None:
        if model != _FROM_FILE or (model := self._prompt_input_file("Choose a model", "Models (*.json)")):
            self._set_option("model", model)

    def _choose_engine(self, engine: str) -> None:
        # Only the built-in engine optimises apertures.
        names = (
            () if engine == "builtin" else ("deliverable", "technique", *PlanOptions.list_names("delivery"))
        )
        self._state.update_options({"engine": engine, **dict.fromkeys(names)})

    def _prompt_input_file(self, title: str, name_filter: str) -> str:
        """Return the path that the user chooses, or "". The lists show the current choices again."""
        path = QFileDialog.getOpenFileName(self, title, filter=f"{name_filter};;All files (*)")[0]
        self._fill_choices()
        return path
