"""The middle of the window: the slices, and below them the DVHs, the dose tables and the apertures."""

from dataclasses import replace

import numpy as np
from PyQt5.QtCore import Qt
from PyQt5.QtWidgets import QSplitter, QTabWidget

from kbp_plugin.gui import widgets as w
from kbp_plugin.gui.apertures import ApertureViewer
from kbp_plugin.gui.dvh_chart import DvhChart
from kbp_plugin.gui.plane_widget import ARC_ENDS, BeamOverlay
from kbp_plugin.gui.prediction_widget import compute_weight_ratio
from kbp_plugin.gui.slices import DIFFERENCE, SliceViewer
from kbp_plugin.gui.state import PanelState
from kbp_plugin.gui.table_widgets import TableView
from kbp_plugin.gui.view_models import ChartSeries, ScoredDose

_FULL_ARC_DEG = tuple(np.linspace(0, 360, 25).tolist())


class DoseArea(QSplitter):
    def __init__(self, state: PanelState) -> None:
        super().__init__(Qt.Orientation.Vertical, childrenCollapsible=False)
        self._state = state
        self.slices, self.dvhs, self.apertures = SliceViewer(), DvhChart(), ApertureViewer()
        self.tables = {name: TableView() for name in ("Doses", "Comparison", "Other targets")}
        self.tabs = QTabWidget()
        for name, page in {"DVH": self.dvhs, **self.tables, "Apertures": self.apertures}.items():
            self.tabs.addTab(page, name)
        self.addWidget(self.slices)
        self.addWidget(self.tabs)
        self.setSizes([545, 455])
        self.slices.edited.connect(state.apply_edit)

    def refresh_widgets(
        self,
        doses: dict[str, ScoredDose | None],
        hidden_indices: frozenset[int],
        slider_ratio: float | None,
        placeholder: str,
    ) -> None:
        """Show `doses` by name: the current one, then any that it is compared with.

        `slider_ratio` selects the trade-off preview, which stands in for a missing current dose.
        `placeholder` is shown if there is no DVH.
        """
        state = self._state
        (name, current), (other_name, other) = [*doses.items(), ("", None)][:2]
        plan_view = state.plan_view if state.plan_view and state.plan_view.scored is current else None
        comparison = state.comparison if plan_view else None
        layers = {key: scored.layer for key, scored in doses.items() if scored and scored.layer}
        self.slices.set_case(state.case_view, state.match_view, hidden_indices)
        self.slices.set_doses(
            layers | ({DIFFERENCE: comparison.difference} if comparison and comparison.difference else {})
        )
        self.slices.set_beams(self._create_beam_overlay())
        if pairs := comparison.metric_pairs if comparison else None:
            pairs = replace(pairs, headings=(*pairs.headings[:2], other_name, name, DIFFERENCE))
        tables = (
            plan_view.scored.metrics if plan_view else None,
            pairs,
            plan_view.other_targets if plan_view else None,
        )
        for view, table in zip(self.tables.values(), tables, strict=True):
            view.set_table(table)
            w.set_page_visible(self.tabs, view, bool(table and table.rows))
        self.apertures.set_delivery(delivery_view := plan_view.delivery_view if plan_view else None)
        w.set_page_visible(self.tabs, self.apertures, bool(delivery_view))
        lines, dashed = current.dvhs if current else [], other.dvhs if other else []
        if not lines and slider_ratio is not None and state.tradeoff:
            lines, name = (
                state.tradeoff.interpolate_dvhs(slider_ratio),
                "a preview, before the goals are applied",
            )
            dashed = [series for series in dashed if not series.is_thin]  # the preview has none of those
            if not dashed:
                dashed, other_name = self._list_unedited_dvhs(slider_ratio), "unedited"
        elif not (lines or dashed):
            lines, name = state.bands, "predicted, not yet a plan's"
        if not (lines or dashed):
            return self.dvhs.set_series(caption=placeholder)
        hidden_numbers = {f"#{index + 1}" for index in hidden_indices}
        self.dvhs.set_dvhs(
            lines, dashed, state.bands, names=(name, other_name), hidden_numbers=hidden_numbers
        )

    def _list_unedited_dvhs(self, slider_ratio: float) -> list[ChartSeries]:
        """Return the preview at the predicted ratio, if the slider alone has changed the prediction."""
        view, tradeoff = self._state.prediction_view, self._state.tradeoff
        assert view and tradeoff
        ratio = compute_weight_ratio(view, view.unedited)
        is_rest_unedited = all(
            abs(v - view.unedited[name]) < 1e-9 for name, v in tradeoff.fixed_values.items()
        )
        return (
            tradeoff.interpolate_dvhs(ratio) if abs(ratio - slider_ratio) > 1e-6 and is_rest_unedited else []
        )

    def _create_beam_overlay(self) -> BeamOverlay:
        state, view, plan_view = self._state, self._state.prediction_view, self._state.plan_view
        if not (view and state.match_view):
            return BeamOverlay()
        technique = state.request.options.technique
        if plan_view:
            technique = plan_view.delivery_view.technique if plan_view.delivery_view else None  # type: ignore[assignment]
        arc_ends_deg = tuple(view.values[name] for name in ARC_ENDS if name in view.values)
        is_arc = technique == "arcs"
        gantry_deg = _FULL_ARC_DEG if is_arc and not arc_ends_deg else tuple(view.gantry_deg)
        return BeamOverlay(
            tuple(view.isocenter_mm or state.match_view.centre_mm), gantry_deg, arc_ends_deg, is_arc
        )
