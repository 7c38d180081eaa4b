"""The prescription: a dose for each target, and the fraction count."""

from functools import partial

from PyQt5.QtCore import Qt
from PyQt5.QtWidgets import QAbstractSpinBox, QPushButton, QWidget

from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.prescription_edits import get_prescription_values, set_target_dose
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.view_models import CaseView, MatchView, TargetView

_MAX_FRACTIONS = 99


class TargetsWidget(QWidget):
    """Edits the options `targets` and `prescription`. `doses` has the input of each target, by its label."""

    def __init__(self, state: PanelState) -> None:
        super().__init__()
        self._state = state
        self._case_view: CaseView | None = None
        self._targets: dict[str, TargetView] = {}
        self._added_targets: list[TargetView] = []  # they have no dose yet
        self._typed_fractions: int | None = None
        self._assumed_prescriptions: set[object] = set()  # their fraction count followed from the dose
        self.doses: dict[str, w.TextInput] = {}
        self._swatches: dict[str, QWidget] = {}
        self._remove_buttons: dict[str, QPushButton] = {}
        self.add = w.ComboBox(self._add_target)
        self.fractions = w.NumberInput(self._set_fractions, "", 0, _MAX_FRACTIONS)
        self.fractions.setSpecialValueText("?")
        self.fractions.setButtonSymbols(QAbstractSpinBox.ButtonSymbols.NoButtons)
        self.fractions.setFixedWidth(40)
        self.fraction_dose = w.create_label("", "quiet")
        self.assumption = w.create_label(
            "The fractions follow from the dose. Check them.", "review", wrap=True
        )
        self._grid = w.create_grid(4, stretch_column=1)
        title = w.create_label("Fractions")
        title.setFixedWidth(w.FORM_LABEL_WIDTH)
        fraction_row = w.create_row(title, self.fractions, self.fraction_dose, None)
        self.setLayout(w.create_column(self._grid, fraction_row, self.assumption, self.add))

    def refresh_widgets(self) -> None:
        state, match_view, options = (
            self._state,
            self._state.match_view or MatchView(),
            self._state.request.options,
        )
        if state.case_view is not self._case_view:
            self._case_view, self._added_targets, self._typed_fractions = state.case_view, [], None
            self._assumed_prescriptions.clear()
        keys = {target.key for target in match_view.targets}
        self._added_targets = [target for target in self._added_targets if target.key not in keys]
        targets = {}
        for target in (*match_view.targets, *self._added_targets):
            targets[f"{target.label} ({target.key})" if target.label in targets else target.label] = target
        if list(targets) != list(self._targets):  # otherwise the input that has the focus stays
            self._build_rows(list(targets))
        self._targets, user_doses_gy = targets, options.targets or {}
        prescription_gy, fractions = get_prescription_values(match_view, options)
        for label, target in targets.items():
            has_prescribed_dose = target.is_primary and options.prescription
            dose_gy = user_doses_gy.get(
                target.key, prescription_gy if has_prescribed_dose else target.dose_gy
            )
            self.doses[label].show_text(f"{dose_gy:g}" if dose_gy else "")
            self._swatches[label].setStyleSheet(f"background: {target.colour}; border-radius: 2px")
            self._remove_buttons[label].setVisible(target.key in user_doses_gy and not target.is_primary)
        self.fractions.show_value(fractions or self._typed_fractions or 0)
        self.assumption.setVisible(options.prescription in self._assumed_prescriptions)
        has_dose = prescription_gy and fractions and any(field.text() for field in self.doses.values())
        self.fraction_dose.setText(f"{prescription_gy / fractions:.3g} Gy each" if has_dose else "")  # type: ignore[operator]
        self.add.set_items({"": "Add a target…"} | self._list_other_structures(), "")

    def _list_other_structures(self) -> dict[str, str]:
        if not (view := self._case_view):
            return {}
        entries = zip(view.structure_keys, view.structures.values(), view.volumes_cc, strict=True)
        return {key: name for key, name, volume_cc in entries if volume_cc and key not in self._targets}

    def _build_rows(self, labels: list[str]) -> None:
        w.clear_layout(self._grid)
        self.doses, self._swatches, self._remove_buttons = {}, {}, {}
        previous: QWidget | None = None
        for row, label in enumerate(labels):
            self.doses[label] = field = w.TextInput(partial(self._set_dose, label), "The whole course's dose")
            field.setPlaceholderText("no dose")
            field.setFixedWidth(62)
            self._swatches[label] = w.create_swatch("white")
            self._remove_buttons[label] = remove = w.create_button("×", partial(self._set_dose, label, ""))
            remove.setToolTip("Remove this dose")
            remove.setStyleSheet("padding: 1px 5px")
            remove.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
            widgets = (
                self._swatches[label],
                w.create_label(label, wrap=True),
                field,
                w.create_label("Gy"),
                remove,
            )
            for column, widget in enumerate(widgets):
                self._grid.addWidget(widget, row, column)
            self.setTabOrder(previous or self.fractions, field)
            previous = field
        self._grid.setColumnMinimumWidth(4, 22)
        if previous:
            self.setTabOrder(previous, self.fractions)

    def _add_target(self, key: str) -> None:
        match_view, label = self._state.match_view or MatchView(), self.add.currentText()
        self._added_targets.append(TargetView(key, label, "white", can_be_primary=not match_view.protocols))
        self.refresh_widgets()
        list(self.doses.values())[-1].setFocus()

    def _set_dose(self, label: str, text: str) -> None:
        state, dose_gy = self._state, w.parse_number(text.lower().removesuffix("gy"))
        if not (state.match_view and state.case_view and label in self._targets):
            return
        if text and dose_gy is None:
            return state.show_message(f"Invalid dose '{text}' for {label}: expected a number of Gy.", "error")
        match_view, options = state.match_view, state.request.options
        fractions = get_prescription_values(match_view, options)[1]
        stated_counts = [count for count in (self._typed_fractions, state.case_view.fractions) if count]
        if options.prescription or options.protocol:  # a later choice has replaced any other count
            stated_counts = [count for count in stated_counts if count == fractions]
        changes = set_target_dose(
            match_view, options, self._targets[label], dose_gy, next(iter(stated_counts), None)
        )
        if changes.get("prescription") and not stated_counts:
            self._assumed_prescriptions.add(changes["prescription"])
        state.update_options(changes)

    def _set_fractions(self, count: float) -> None:
        self._typed_fractions, match_view = int(count) or None, self._state.match_view or MatchView()
        self._assumed_prescriptions.clear()
        dose_gy, _ = get_prescription_values(match_view, self._state.request.options)
        if dose_gy:
            self._state.update_options({"prescription": f"{dose_gy:g}/{count:.0f}" if count else None})
