"""Conversion of a prediction to the view models that the window draws."""

import numpy as np

from kbp_core.domain.roles import format_role
from kbp_core.domain.skipped_files import explain_missing_input
from kbp_core.geometry.grid import FloatArray
from kbp_core.planning.predict import Prediction
from kbp_core.protocols.goal_cells import list_goal_cells
from kbp_core.sites.feature_labels import describe_feature
from kbp_plugin.gui import view_models as views
from kbp_plugin.gui.presenters import get_dvh_colours, list_role_numbers
from kbp_plugin.reports import tables
from kbp_plugin.reports.table import Table

_NO_CT_MESSAGE = 'There is no CT, which dose and matRad need. Open it too, or use `density="water"`.'
_MAX_PLOTTED_CASES, _MIN_SMOOTHED_CASES, _CURVE_POINT_COUNT = 400, 5, 60


def find_tradeoff_terms(prediction: Prediction) -> list[str]:
    """Return the terms of the protocol's required roles if there are exactly two, with a positive sum."""
    protocol = prediction.patient.protocol
    names = [
        name for name, term in protocol.solver.terms.items() if term.role in protocol.structures.required
    ]
    return names if len(names) == 2 and sum(prediction.values[name] for name in names) > 0 else []


def create_prediction_view(prediction: Prediction, unedited: Prediction) -> views.PredictionView:
    site, patient, intervals = prediction.site, prediction.patient, prediction.intervals
    fields = [
        views.ValueField(
            name,
            *site.get_quantity(name),
            list(intervals.get(name, ())),
            tables.format_value(site, name, *intervals[name]) if name in intervals else "",
        )
        for name in tables.list_value_names(prediction)
    ]
    blocking_reasons = [d.message for d in prediction.diagnostics if d.severity == "blocking"]
    if patient.case.ct is None and not patient.in_water:
        blocking_reasons.append(explain_missing_input(patient.case.diagnostics, "ct", _NO_CT_MESSAGE))
    similar = tables.tabulate_similar_cases(prediction)  # the window has room for two of its values
    model, overrides = prediction.model, prediction.get_overrides()
    has_curve = fields and patient.protocol.solver.terms and not model.reversed
    return views.PredictionView(
        headline=tables.format_headline(prediction),
        fields=fields,
        suggested=dict(prediction.suggested),
        unedited=dict(unedited.values),
        values=dict(prediction.values),
        tradeoff_terms=find_tradeoff_terms(prediction),
        diagnostics=list(prediction.diagnostics),
        goals=list_goal_cells(patient),
        objectives=list(prediction.objectives),
        structure_names={role: structure.name for role, structure in prediction.structures.items()},
        model_description=f"{model.name}. {getattr(model, 'description', '')}" if fields else "",
        features=tables.tabulate_features(prediction),
        similar_cases=Table(similar.title, similar.headings[:4], [row[:4] for row in similar.rows]),
        curve=_compute_feature_curve(prediction) if has_curve else None,
        gantry_deg=list(overrides.gantry_deg or site.get_gantry_angles_deg(patient, prediction.values)),
        isocenter_mm=list(overrides.isocenter_mm or patient.isocenter_mm or ()),
        blocking_reason=next(iter(blocking_reasons), ""),
        is_goal_driven=prediction.is_goal_driven,
    )


def _compute_feature_curve(prediction: Prediction) -> views.FeatureCurve | None:
    """Return the first value against the model's first feature.

    The features are correlated, so varying one alone leaves the training cases. Where the model stores those,
    the curve is therefore the local mean of its predictions for them.
    """
    model, name, features = prediction.model, tables.list_value_names(prediction)[0], prediction.features
    feature = next((f for f in model.predictor.features if f in features), None)
    if feature is None or prediction.patient.truncated_feature_roles:
        return None
    patient_x, (cases, labels) = features[feature], _list_training_cases(prediction, feature, name)
    case_x = np.array([case[feature] for case in cases])
    if len(cases) >= _MIN_SMOOTHED_CASES and np.ptp(case_x):
        x = np.linspace(case_x.min(), np.quantile(case_x, 0.98), _CURVE_POINT_COUNT)
        y = _compute_local_mean(x, case_x, np.array([model.predictor.predict(case)[name] for case in cases]))
    else:
        x = np.linspace(min(0, patient_x), max(2, 1.1 * patient_x), _CURVE_POINT_COUNT)
        y = np.array([model.predictor.predict({**features, feature: v})[name] for v in x.tolist()])
    display = describe_feature(feature)
    markers = np.column_stack([display.factor * case_x, labels]).tolist()
    series = views.ChartSeries(
        prediction.site.get_quantity(name).label, "#2563c9", display.factor * x, y, markers
    )
    axis_label = display.label + f" ({display.unit})" * bool(display.unit)
    return views.FeatureCurve(axis_label, series, [display.factor * patient_x, prediction.suggested[name]])


def _list_training_cases(
    prediction: Prediction, feature: str, name: str
) -> tuple[list[dict[str, float]], list[float]]:
    """Return the features and the value `name` of the training cases. The patient's features fill any gaps."""
    reference = prediction.model.reference
    if not (reference and feature in reference.features and name in reference.targets):
        return [], []
    columns = {column: reference.get_column(column) for column in (*reference.features, name)}
    indices = np.flatnonzero(np.isfinite(columns[feature] + columns[name]))[:_MAX_PLOTTED_CASES]
    cases = [
        {
            **prediction.features,
            **{f: columns[f][i] for f in reference.features if np.isfinite(columns[f][i])},
        }
        for i in indices
    ]
    return cases, columns[name][indices].tolist()


def _compute_local_mean(x: FloatArray, case_x: FloatArray, case_y: FloatArray) -> FloatArray:
    """Return the Gaussian-weighted mean of `case_y` at each `x`. The bandwidth spans a tenth of the cases."""
    distances = np.abs(x[:, None] - case_x)
    bandwidths = np.maximum(np.quantile(distances, 0.1, axis=1, keepdims=True), np.ptp(x) / 50 + 1e-12)
    weights = np.exp(-0.5 * (distances / bandwidths) ** 2)
    return weights @ case_y / weights.sum(axis=1)


def create_interval_series(prediction: Prediction) -> list[views.ChartSeries]:
    """Return the predicted DVHs, each with its prediction interval."""
    colours = get_dvh_colours(prediction.patient.protocol)
    return [
        views.ChartSeries(
            format_role(role),
            colours[role],
            np.r_[0, interval.dose_gy],
            np.r_[100, interval.volume_pct],
            interval=np.column_stack(
                [
                    np.r_[interval.low_gy, interval.high_gy[::-1]],
                    np.r_[interval.volume_pct, interval.volume_pct[::-1]],
                ]
            ),
            numbers=list_role_numbers(prediction.patient, role),
        )
        for role, interval in prediction.bands.items()
        if role in colours
    ]
