"""A plan's DVHs as SVG."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from markupsafe import Markup

from kbp_core.evaluation.dvh import Dvh
from kbp_core.evaluation.metrics import parse_metric
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.geometry.grid import FloatArray
from kbp_core.planning.plan import Plan
from kbp_plugin.reports.figure_style import (
    format_dvh_label,
    get_dvh_colours,
    get_other_colours,
    shorten_label,
)
from kbp_plugin.reports.page import format_svg_path, render_svg
from kbp_plugin.reports.tables import SOURCE_SUFFIX
from kbp_plugin.reports.ticks import compute_ticks

_POINT_COUNT = 400
_MAX_VOLUME_PCT = 102


class _Curve(NamedTuple):
    points: FloatArray  # (n, 2) in Gy and per cent
    colour: str
    style: Literal["solid", "dashed", "dotted", "band"]
    label: str = ""


class _Marker(NamedTuple):
    point: tuple[float, float]
    colour: str
    is_minimum: bool  # whether the curve should pass above it


@dataclass(frozen=True)
class _Chart:
    """One pair of axes. The template gives its size in pixels."""

    curves: list[_Curve] = field(default_factory=list)
    markers: list[_Marker] = field(default_factory=list)

    @property
    def max_gy(self) -> float:
        doses_gy = [curve.points[:, 0].max() for curve in self.curves]
        return 1.04 * max([1, *doses_gy, *(marker.point[0] for marker in self.markers)])

    def list_ticks_gy(self, max_count: int) -> FloatArray:
        return compute_ticks(0, self.max_gy, max_count)

    def to_pixels(self, points: FloatArray, width: float, height: float) -> FloatArray:
        """Convert `points` (..., 2) in Gy and per cent to pixels from the top left corner."""
        return np.multiply(points, [width / self.max_gy, -height / _MAX_VOLUME_PCT]) + np.array([0, height])

    def format_path(self, curve: _Curve, width: float, height: float) -> str:
        return format_svg_path([self.to_pixels(curve.points, width, height)])


def plot_dvhs(plan: Plan, reference: Scorecard | None = None) -> Markup:
    """Plot every structure's DVH, over the dashed ones of `reference`.

    The legend marks those that are worse than their prediction interval.
    """
    colours, other_colours = get_dvh_colours(plan), get_other_colours(plan)
    chart = _create_chart(plan, colours, _find_worse_roles(plan), reference.dvhs if reference else {})
    other_curves = [
        _Curve(
            _sample_dvh(entry.dvh),
            colour,
            "dotted",
            shorten_label(entry.structure.name) + SOURCE_SUFFIX * entry.is_source,
        )
        for entry in plan.scorecard.other_structures
        if entry.dvh and (colour := other_colours.get(entry.structure))
    ]
    entries = [curve for curve in (*chart.curves, *other_curves) if curve.label]
    chart.curves[:0] = other_curves  # drawn first, so that they do not hide the curves that have goals
    return render_svg("dvhs.svg", chart=chart, entries=entries)


def plot_dvh_intervals(plan: Plan) -> Markup:
    """Plot each DVH prediction interval with the plan's curve, on separate axes, since they overlap."""
    bands, worse_roles = plan.prediction.bands if plan.prediction else {}, _find_worse_roles(plan)
    charts = []
    for role, colour in get_dvh_colours(plan).items():
        if band := bands.get(role):
            chart = _create_chart(plan, {role: colour}, worse_roles, {})
            outline = np.r_[band.low_gy, band.high_gy[::-1]], np.r_[band.volume_pct, band.volume_pct[::-1]]
            chart.curves.insert(0, _Curve(np.column_stack(outline), colour, "band"))
            charts.append((format_dvh_label(role, None, worse_roles), role in worse_roles, chart))
    return render_svg("dvh_intervals.svg", charts=charts)


def _find_worse_roles(plan: Plan) -> Container[str]:
    return plan.prediction.compare_with_dvh_intervals(plan.scorecard.dvhs) if plan.prediction else ()


def _create_chart(
    plan: Plan, colours: Mapping[str, str], worse_roles: Container[str], reference_dvhs: Mapping[str, Dvh]
) -> _Chart:
    """Create the DVHs of the roles in `colours`, over the dashed `reference_dvhs`, and mark their goals."""
    dvhs, chart = plan.scorecard.dvhs, _Chart()
    for role, colour in colours.items():
        if dvh := reference_dvhs.get(role):
            chart.curves.append(_Curve(_sample_dvh(dvh), colour, "dashed"))
        label = format_dvh_label(role, plan.patient.structures[role].name, worse_roles)
        chart.curves.append(_Curve(_sample_dvh(dvhs[role]), colour, "solid", label))
    for goal in plan.scorecard.goals:
        if goal.role in colours and (point := goal.get_dvh_point(dvhs[goal.role].volume_cc)):
            # A lower bound on a spared volume is an upper bound on the curve.
            is_minimum = (goal.relation in "≥>") == parse_metric(goal.metric).increases_with_dose
            chart.markers.append(_Marker(point, colours[goal.role], is_minimum))
    return chart


def _sample_dvh(dvh: Dvh) -> FloatArray:
    """Return points (n, 2) in Gy and per cent, from 0 Gy to the maximum dose."""
    dose_gy = np.r_[0, np.linspace(dvh.dose_gy[0], dvh.dose_gy[-1] + 0.01, _POINT_COUNT)]
    return np.column_stack([dose_gy, dvh.get_volume_pct(dose_gy)])
