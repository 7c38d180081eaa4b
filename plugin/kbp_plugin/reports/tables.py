"""Results as text tables, shared by the terminal, the reports and the panel."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kbp_core.case.redact import get_case_title
from kbp_core.domain.roles import format_role
from kbp_core.evaluation.goals import GoalResult
from kbp_core.evaluation.metrics import format_metric, get_metric_unit
from kbp_core.learn.targets import COVERAGE
from kbp_core.protocols.matching import list_known_roles
from kbp_core.sites.feature_labels import describe_feature
from kbp_plugin.reports.table import Table

if TYPE_CHECKING:
    from kbp_core.domain.setup import Setup
    from kbp_core.evaluation.scorecard import Scorecard
    from kbp_core.planning.plan import Plan
    from kbp_core.planning.predict import Prediction
    from kbp_core.protocols.patient import Patient
    from kbp_core.sites.site import Site

_INTERVAL_VOLUMES_PCT = (95, 50, 2)
_SIGN_OFF_SUFFIXES = {"signed": " (signed off)", "void": " (sign-off void)", "none": ""}
_DELIVERY_ROWS = (
    ("monitor_units", "Monitor units", "{:.1f} MU"),
    ("mu_per_cgy", "MU/cGy", "{:.2f}"),
    ("delivery_time_s", "Delivery time", "{:.0f} s"),
    ("modulation_complexity_score", "Modulation complexity score (MCS)", "{:.2f}"),
    ("modulation_index", "Modulation index", "{:.2f}"),
)
_DIRECTION_LABELS = {"CW": "clockwise", "CC": "counter-clockwise"}

SOURCE_SUFFIX = " (as contoured)"


class Scores(NamedTuple):
    """The protocol's metric names, a plan's scorecard and, for a deliverable plan, the ideal plan's."""

    metric_names: Sequence[str]
    scorecard: Scorecard
    ideal: Scorecard | None = None
    structure_names: Mapping[str, str] = {}  # by role

    @classmethod
    def from_plan(cls, plan: Plan) -> Scores:
        ideal = plan.ideal.scorecard if plan.ideal else None
        names = {role: structure.name for role, structure in plan.patient.contoured_structures.items()}
        return cls(plan.scorecard.metric_names, plan.scorecard, ideal, names)


def format_structure(role: str, name: str | None) -> str:
    """Return the label of `role`, or its structure's `name` for the PTV and for a role that repeats that name."""
    if role == "ptv" and name:  # one of several, such as "PTV_68"
        return name
    role_key, name_key = (re.sub(r"[\W_]", "", text).casefold() for text in (role, name or ""))
    return name if name and role_key == name_key and role not in list_known_roles() else format_role(role)


def format_headline(prediction: Prediction) -> str:
    """Name the protocol, the prescription and the model of `prediction`."""
    if not prediction.values:
        return f"{format_protocol(prediction.patient)}, no model"
    is_invalid = any(d.code == "prediction_on_truncated_anatomy" for d in prediction.diagnostics)
    model_suffix = " (not valid for truncated anatomy)" * is_invalid
    model_suffix += " (weights from its predicted DVHs)" * prediction.model.reversed
    model_suffix += _SIGN_OFF_SUFFIXES[prediction.model.get_sign_off().status]
    return f"{format_protocol(prediction.patient)}, model {prediction.model.name}{model_suffix}"


def format_title(patient: Patient) -> str:
    """Name the case, the protocol and the prescription of `patient`."""
    return f"{get_case_title(patient.case).removesuffix('.mat')} · {format_protocol(patient)}"


def format_protocol(patient: Patient) -> str:
    """Name the protocol and the prescription of `patient`."""
    has_conflict = any(d.code == "prescription_conflict" for d in patient.diagnostics)
    if has_conflict:
        return f"{patient.protocol.title}, prescription in doubt"
    other_doses = [
        f"{format_structure(role, patient.structures[role].name)} {dose_gy:.4g} Gy"
        for role, dose_gy in patient.target_doses_gy.items()
        if dose_gy != patient.prescription.dose_gy
    ]
    return f"{patient.protocol.title}, {patient.prescription}" + f" ({', '.join(other_doses)})" * bool(
        other_doses
    )


def format_method(plan: Plan) -> str:
    """Describe the solver, the engine, the run time, the resolution and the dose algorithm of `plan`."""
    beams = plan.setup.beams
    solver = {"stock": "matRad's stock objectives", "lp": "the linear program"}[plan.solver]
    engine = {"builtin": "the built-in engine", "matrad": "matRad"}[plan.engine]
    dose = f"{plan.setup.grid_mm:g} mm grid, {plan.dose_algorithm} dose"
    if plan.delivery:
        count, segments = len(plan.delivery.beams), plan.delivery.segment_count
        description = (
            f"{segments} step-and-shoot segments in {count} beams"
            if segments
            else f"{count} arc{'s' * (count > 1)}"
        )
        return (
            f"Planned as {description}, with {solver} on {engine} in {plan.seconds:.1f} s: "
            f"{plan.patient.protocol.delivery.mlc_title}, {dose}."
        )
    return (
        f"Planned with {solver} on {engine} in {plan.seconds:.1f} s: {len(beams.gantry_deg)} beams, "
        f"{len(plan.solution.fluence):,} beamlets of {beams.beamlet_mm:g} mm, {dose}."
    )


def tabulate_structures(source: Prediction | Plan) -> Table:
    """Tabulate the role, name and volume of each matched structure."""
    patient = source.patient
    rows = [
        (
            format_role(role),
            s.name + " (truncated)" * (role in patient.truncated_roles),
            f"{s.shape.volume_cc:.1f}",
        )
        for role, s in patient.contoured_structures.items()
    ]
    return Table("Structures", ("Role", "Name", "Volume (cc)"), rows)


def tabulate_features(prediction: Prediction) -> Table:
    """Tabulate the features that the model uses or monitors, each with its training range."""
    names = dict.fromkeys([*prediction.model.predictor.features, *prediction.feature_ranges])
    if prediction.patient.truncated_feature_roles:
        names = {}
    rows = []
    for name in (name for name in names if name in prediction.features):
        feature = describe_feature(name)
        row = [feature.label, feature.format_value(prediction.features[name]), "", ""]
        if check := prediction.feature_ranges.get(name):
            position_text = f"percentile {check.percentile:.0f}" if check.status == "inside" else check.status
            row[2:] = (
                f"{feature.format_number(check.minimum)} to {feature.format_value(check.maximum)}",
                position_text,
            )
        rows.append(row)
    columns = 4 if prediction.feature_ranges else 2
    headings = ("Feature", "Value", "Training range", "Position")
    return Table("Features", headings[:columns], [row[:columns] for row in rows])


def format_value(site: Site, name: str, *numbers: float) -> str:
    """Format a predicted value, or an interval's two bounds, with the unit of the quantity `name`."""
    _, unit, decimals = site.get_quantity(name)
    return f"{' to '.join(f'{number:.{decimals}f}' for number in numbers)} {unit}".strip()


def tabulate_values(prediction: Prediction) -> Table:
    """Tabulate the predicted values, their intervals and, after edits, the values that are used."""
    site, intervals = prediction.site, prediction.intervals
    columns = {"Predicted": {name: format_value(site, name, v) for name, v in prediction.suggested.items()}}
    if intervals:
        columns[f"{100 * COVERAGE:.0f} % interval"] = {
            n: format_value(site, n, *i) for n, i in intervals.items()
        }
    if prediction.values != prediction.suggested:
        columns["Used"] = {name: format_value(site, name, value) for name, value in prediction.values.items()}
    rows = [
        (site.get_quantity(name).label, *(column.get(name, "") for column in columns.values()))
        for name in list_value_names(prediction)
    ]
    return Table("Prediction", ("Quantity", *columns), rows)


def list_value_names(prediction: Prediction) -> list[str]:
    """List the names of the values, except zero weights of structures that the patient lacks."""
    patient = prediction.patient
    absent = {
        name for name, term in patient.protocol.solver.terms.items() if term.role not in patient.structures
    }
    return [
        n for n, value in prediction.values.items() if value or prediction.suggested[n] or n not in absent
    ]


def tabulate_similar_cases(prediction: Prediction) -> Table:
    """Tabulate the nearest training cases with their first three values. A published model has none."""
    site, names = prediction.site, list_value_names(prediction)[:3]
    rows = [
        (
            case.pseudonym,
            f"{case.distance:.2f}",
            *(format_value(site, name, case.values[name]) if name in case.values else "-" for name in names),
        )
        for case in prediction.similar_cases
    ]
    headings = ("Pseudonym", "Distance (SD)", *(site.get_quantity(name).label for name in names))
    return Table("Similar training cases", headings, rows)


def tabulate_objectives(source: Prediction | Setup) -> Table:
    """Tabulate the matRad objectives of `source`."""
    rows = [
        (
            source.structures[o.role].name,
            re.sub(r"(?<=[a-z])(?=[A-Z])", " ", o.kind) + (f" at {o.volume_pct:g} %" if o.volume_pct else ""),
            f"{o.dose_gy:.1f}",
            f"{o.penalty:g}",
        )
        for o in source.objectives
    ]
    return Table("matRad objectives", ("Structure", "Objective", "Dose (Gy)", "Penalty"), rows)


def tabulate_dvh_intervals(prediction: Prediction) -> Table:
    """Tabulate each structure's predicted doses, with their prediction intervals."""
    rows = []
    for role, interval in prediction.bands.items():
        curves = interval.dose_gy, interval.low_gy, interval.high_gy
        cells = [
            "{:.1f} ({:.1f}–{:.1f})".format(*(np.interp(-pct, -interval.volume_pct, gy) for gy in curves))
            for pct in _INTERVAL_VOLUMES_PCT
        ]
        rows.append((format_role(role), f"{interval.dvh.metric('mean_gy'):.1f}", *cells))
    headings = ("Structure", "Mean (Gy)", *(f"D{pct} (Gy)" for pct in _INTERVAL_VOLUMES_PCT))
    return Table(f"Predicted doses, with {100 * COVERAGE:.0f} % bands", headings, rows)


def tabulate_goals(scores: Scores) -> Table:
    """Tabulate the goal results of `scores`, beside the ideal plan's if there is one."""
    return tabulate_goal_results(scores.scorecard.goals, scores.ideal.goals if scores.ideal else ())


def summarize_goals(goals: Sequence[GoalResult], noun: str = "goals ") -> str:
    """Count the passed goals among all, as in "4 of 13 goals passed, 9 not evaluated", and add any points."""
    statuses = [goal.status for goal in goals]
    summary = f"{statuses.count('passed')} of {len(goals)} {noun}passed"
    if count := statuses.count("not evaluated"):
        summary += f", {count} not evaluated"
    if max_points := sum(goal.max_points for goal in goals):
        summary += f"; {sum(goal.points for goal in goals):.1f} of {max_points:g} points"
    return summary


def tabulate_other_targets(scores: Scores) -> Table:
    """Tabulate the dose of the targets that the plan leaves out."""
    from kbp_core.planning.score import OTHER_TARGET_METRICS

    rows = [
        (entry["name"], *(_format_metric(entry, name) for name in ("volume_cc", *OTHER_TARGET_METRICS)))
        for entry in scores.scorecard.other_targets
    ]
    headings = ("Structure", "Volume (cc)", *map(format_column_heading, OTHER_TARGET_METRICS))
    return Table("Targets that are not planned", headings, rows)


def format_goal_value(goal: GoalResult) -> str:
    """Format the achieved value of `goal` with its unit, so that a miss never reads as equal to its limit."""
    if goal.value is None:
        return ""
    is_near_miss = goal.status != "passed" and round(goal.value - goal.limit, goal.decimals) == 0
    return f"{goal.value:.{goal.decimals + 2 * is_near_miss}f} {get_metric_unit(goal.metric)}".strip()


def tabulate_goal_results(goals: Sequence[GoalResult], ideal: Sequence[GoalResult] = ()) -> Table:
    """Tabulate `goals`. If the `ideal` plan's results are given, `goals` are those of a deliverable plan."""

    def format_bounds(goal: GoalResult) -> str:
        def format_limit(limit: float) -> str:
            # An interpolated limit has more decimals than the value, which matter only if the two are close.
            is_close = goal.value is not None and abs(goal.value - limit) < 10**-goal.decimals
            return str(round(float(limit), goal.decimals + 2 * is_close))

        text = f"{goal.relation} {format_limit(goal.limit)} {get_metric_unit(goal.metric)}".strip()
        if goal.minor_limit is None:
            return text
        return f"{text} (minor {goal.relation} {format_limit(goal.minor_limit)})"

    columns = {
        "Structure": [format_structure(goal.role, goal.structure) for goal in goals],
        "Metric": [format_metric(goal.metric) for goal in goals],
        "Goal": [*map(format_bounds, goals)],
        **({"Ideal": [*map(format_goal_value, ideal)]} if ideal else {}),
        "Deliverable" if ideal else "Plan": [*map(format_goal_value, goals)],
        "Result": [goal.status for goal in goals],
    }
    optional_columns = {
        "Priority": [str(goal.priority or "") for goal in goals],
        "Points": [f"{goal.points:.1f} of {goal.max_points:g}" * bool(goal.max_points) for goal in goals],
        "Note": [goal.note for goal in goals],
    }
    columns |= {heading: cells for heading, cells in optional_columns.items() if any(cells)}
    return Table("Goals", tuple(columns), list(zip(*columns.values(), strict=True)))


def tabulate_metrics(scores: Scores) -> Table:
    """Tabulate the dose metrics of each role, then of each structure without one."""

    def list_rows(scorecard: Scorecard) -> list[tuple[object, str, Mapping[str, float]]]:
        return [
            *(
                (role, format_structure(role, scores.structure_names.get(role)), metrics)
                for role, metrics in scorecard.metrics.items()
            ),
            *(
                (index, entry.structure.name + SOURCE_SUFFIX * entry.is_source, entry.metrics)
                for index, entry in enumerate(scorecard.other_structures)
            ),
        ]

    ideal = {key: metrics for key, _, metrics in list_rows(scores.ideal)} if scores.ideal else {}
    rows = [
        (
            label,
            *(
                _format_metric(metrics, n) + (f" ({ideal[key][n]:.1f})" if n in ideal.get(key, ()) else "")
                for n in scores.metric_names
            ),
        )
        for key, label, metrics in list_rows(scores.scorecard)
    ]
    title = "Deliverable doses, with the ideal plan's in brackets" if ideal else "Doses"
    return Table(title, ("Structure", *map(format_column_heading, scores.metric_names)), rows)


def tabulate_indices(scores: Scores) -> Table:
    """Tabulate the conformity and homogeneity indices."""
    scorecards = (
        {"Ideal": scores.ideal, "Deliverable": scores.scorecard}
        if scores.ideal
        else {"Value": scores.scorecard}
    )
    rows = [
        (
            format_metric(name),
            *(
                f"{scorecard.indices[name]:.2f} {get_metric_unit(name)}".strip()
                for scorecard in scorecards.values()
            ),
        )
        for name in scores.scorecard.indices
    ]
    return Table("Conformity and homogeneity", ("Index", *scorecards), rows)


def tabulate_delivery(summary: Mapping[str, Any]) -> tuple[Table, Table]:
    """Tabulate the totals and the beams of `summary`, the "delivery" of a plan's JSON."""
    has_arcs, beams = summary["technique"] == "arcs", summary["beams"]
    count_label, count_key = ("Control points", "control_points") if has_arcs else ("Segments", "segments")
    # A result of an earlier release lacks some keys.
    totals = [(label, form.format(summary[key])) for key, label, form in _DELIVERY_ROWS if key in summary]
    totals.append((count_label, str(summary[count_key])))
    columns = {
        "Beam": [str(number) for number in range(1, len(beams) + 1)],
        "Gantry": [
            f"{beam['start_deg']:g}°"
            + f" to {beam['stop_deg']:g}°, {_DIRECTION_LABELS.get(beam['direction'])}" * has_arcs
            for beam in beams
        ],
        "Collimator": [f"{beam.get('collimator_deg', 0):g}°" for beam in beams],
        "Couch": [f"{beam.get('couch_deg', 0):g}°" for beam in beams],
        count_label: [str(beam["control_points"] // (1 if has_arcs else 2)) for beam in beams],
        "MU": [f"{beam['monitor_units']:.1f}" for beam in beams],
    }
    return (
        Table("Delivery of one fraction", ("Quantity", "Value"), totals),
        Table("Arcs" if has_arcs else "Beams", tuple(columns), list(zip(*columns.values(), strict=True))),
    )


def _format_metric(values: Mapping[str, float], name: str) -> str:
    return f"{values[name]:.1f}" if name in values else "-"


def format_column_heading(metric: str) -> str:
    """Return the column heading of `metric`, with its unit."""
    label = format_metric(metric)
    return f"{label[0].upper()}{label[1:]} ({get_metric_unit(metric)})"
