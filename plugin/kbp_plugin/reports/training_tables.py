"""Text and tables for training and trade-off results, shared by the terminal and the reports."""

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.roles import format_role
from kbp_core.evaluation.metrics import format_metric
from kbp_core.learn.dataset import JsonObject
from kbp_core.learn.dvh_score import METRICS
from kbp_core.learn.targets import COVERAGE
from kbp_core.planning.tradeoff import MAX_COST_PCT, MIN_GAIN_PCT, TradeoffResult
from kbp_core.sites.registry import get_site
from kbp_core.training.result import TrainingResult
from kbp_core.training.spec import BASELINE, REVERSED
from kbp_plugin.reports.comparison_tables import format_p_value
from kbp_plugin.reports.table import Table
from kbp_plugin.reports.tables import format_value


def format_cohort(result: TrainingResult) -> str:
    """Name the protocol, and count the cases that were used, excluded and flagged."""
    cohort = result.cohort
    counts = {
        "simulated": cohort.simulated_count,
        "flagged as outliers": len(result.outlier_findings),
    }
    details = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
    requested_text = f", {len(cohort.requested_exclusions)} of them on request" * bool(
        cohort.requested_exclusions
    )
    return (
        f"{cohort.protocol.title}, {cohort.settings.dose_gy:g} Gy / {cohort.settings.fractions}. "
        f"Cases used: {len(cohort.examples)}{f' ({details})' * bool(details)}. "
        f"Excluded: {len(cohort.excluded)}{requested_text}."
    )


def list_other_diagnostics(result: TrainingResult) -> list[Diagnostic]:
    """Return the diagnostics except the verdict and a valid sign-off, which have their own lines."""
    shown_codes = ("commissioning_failed", "commissioning_incomplete", "model_signed_off")
    return [diagnostic for diagnostic in result.diagnostics if diagnostic.code not in shown_codes]


def format_headline(result: TrainingResult) -> str:
    """Describe the model's method and skill."""
    figures, cases = result.figures, f"{len(result.cohort.examples)} cases"
    name, score = result.model.name, ""
    if "dvh_score_gy" in figures:
        score = (
            f" Its DVH score on {figures['dvhs']['cases']} cases is {figures['dvh_score_gy']:.2f} Gy, against "
            f"{figures['baseline_dvh_score_gy']:.2f} Gy for each structure's median."
        )
    if result.cross_validation.model:
        comparison = "beats" if figures["has_skill"] else "does not clearly beat"
        aspect = " in its weights" * result.model.reversed
        return f"On {cases}, the model '{name}' {comparison} its training cohort's average{aspect}.{score}"
    names = result.model.predictor.features
    features = f"{len(names)} features" if len(names) > 4 else ", ".join(names) or "no feature"
    basis = "its predicted DVHs" if figures["chosen"] == REVERSED else features
    return f"Trained on {cases}. The model '{name}' uses the method '{figures['chosen']}', on {basis}.{score}"


def tabulate_methods(result: TrainingResult) -> Table:
    rows = [
        (
            f"{name} (chosen)" if name == result.cross_validation.chosen else name,
            f"{method['loss']:.3f}",
            "" if name == BASELINE else format_p_value(method["p_value"]),
            f"the predicted DVHs of {_count_compared_cases(method['errors'])} cases"
            if name == REVERSED
            else ", ".join(method["features"]),
        )
        for name, method in result.figures["methods"].items()
    ]
    headings = ("Method", "Loss (average = 1)", "p against average", "Features")
    return Table(
        "Methods, by nested cross-validation", headings, [] if result.cross_validation.model else rows
    )


def _count_compared_cases(errors: JsonObject) -> int:
    return max(statistics["cases"] for statistics in errors.values())


def tabulate_errors(result: TrainingResult) -> Table:
    site, figures, rows = get_site(result.cohort.protocol), result.figures, []
    coverage = figures.get("coverage")
    for name, statistics in figures["errors"].items():
        baseline = figures["baseline_errors"].get(name, statistics)
        rows.append(
            (
                site.get_quantity(name).label,
                *(
                    format_value(site, name, errors[kind])
                    for kind in ("median", "rmse")
                    for errors in (statistics, baseline)
                ),
                f"{100 * (1 - statistics['median'] / baseline['median']):z.0f} %"
                if baseline["median"]
                else "",
                *([f"{100 * coverage[name]:.0f} %" if name in coverage else ""] if coverage else []),
            )
        )
    headings = ["Quantity", "Median error", "Average's", "RMSE", "Average's", "Median lower by"]
    headings += [f"In {100 * COVERAGE:.0f} % interval"] * bool(coverage)
    held_out_text = "" if figures.get("seen_in_training") else " on cases that the model had not seen"
    subset_text = f" (the first {_count_compared_cases(figures['errors'])})" if result.model.reversed else ""
    return Table(f"Errors{held_out_text}{subset_text}", headings, rows)


def tabulate_dvh_errors(result: TrainingResult) -> Table:
    figures = result.figures.get("dvhs")
    parts = (
        {format_role(role): statistics for role, statistics in figures["roles"].items()} | {"All": figures}
        if figures
        else {}
    )
    rows = [
        (
            label,
            str(statistics["structures"]),
            *(
                f"{statistics['errors_gy'][name]:.2f}" if name in statistics["errors_gy"] else ""
                for name in METRICS
            ),
            f"{statistics['score_gy']:.2f}",
            f"{statistics['baseline_score_gy']:.2f}",
            f"{100 * statistics['band_coverage']:.0f} %",
            f"{statistics['band_width_gy']:.1f}",
        )
        for label, statistics in parts.items()
    ]
    headings = ("Structure", "Count", *map(format_metric, METRICS), "Score", "Median's", "In band", "Width")
    return Table("Predicted DVHs: mean errors and bands (Gy)", headings, rows)


def tabulate_excluded_cases(result: TrainingResult) -> Table:
    return Table("Excluded", ("Case", "Reason"), list(result.cohort.excluded.items()))


def tabulate_outliers(result: TrainingResult) -> Table:
    rows = [
        (e.entry, ", ".join(dict.fromkeys(o.kind for o in findings)), " ".join(o.reason for o in findings))
        for e in result.cross_validation.examples
        if (findings := result.outlier_findings.get(e.pseudonym))
    ]
    return Table("Outliers, which are kept", ("Case", "Kind", "Reason"), sorted(rows))


def format_metric_heading(name: str) -> str:
    role, _, metric = name.partition(".")
    return f"{format_role(role)} {format_metric(metric)}"


def tabulate_sensitivity(result: TradeoffResult) -> Table:
    rows, predicted = [], result.prediction.sensitivity
    for role in result.organs:
        limit, is_insensitive = result.limits_gy_pct.get(role), result.is_insensitive(role)
        rows.append(
            (
                format_role(role),
                f"{result.envelope.compute_area_gy_pct(role):.1f}",
                f"{predicted[role].area_gy_pct:.1f}" if role in predicted else "-",
                f"{limit:.1f}" if limit else "",
                {True: "insensitive", False: "sensitive", None: "not classed"}[is_insensitive],
            )
        )
    return Table(
        "DVH clouds", ("Organ", "Area (Gy·%)", "Predicted from anatomy", "Insensitive below", "Class"), rows
    )


def tabulate_weight_sweep(result: TradeoffResult) -> Table:
    terms, current_metrics = (
        list(result.prediction.patient.protocol.solver.terms)[:2],
        result.compute_metrics(result.predicted_doses),
    )
    plans = [
        (weights, result.compute_metrics(doses), "")
        for weights, doses in zip(result.envelope.weights, result.envelope.doses, strict=True)
    ]
    plans.append(
        (
            dict(result.prediction.values),
            current_metrics,
            "predicted" if result.prediction.values == result.prediction.suggested else "given",
        )
    )
    suggested = (suggestion := result.suggestion) and suggestion.weights
    rows = [
        (
            *(f"{weights[name]:.3f}" for name in terms),
            *(f"{value:.1f}" for value in metrics.values()),
            "suggested" if weights is suggested else mark,
        )
        for weights, metrics, mark in sorted(plans, key=lambda plan: plan[0][terms[0]])
    ]
    headings = [
        *(f"{format_role(name)} weight" for name in terms),
        *(f"{format_metric_heading(name)} (%)" for name in current_metrics),
        "",
    ]
    return Table("Plans along the trade-off", headings, rows)


def format_advice(result: TradeoffResult) -> str:
    """Describe the suggested weights and their effect, or state that there are none."""
    low_metric, high_metric = (f"V{dose_gy:g}" for dose_gy in result.metric_doses_gy)
    if (suggestion := result.suggestion) is None:
        return (
            f"No split of the weights lowers an organ's {low_metric} by {MIN_GAIN_PCT:g} point "
            f"for under {MAX_COST_PCT:g} points elsewhere."
        )
    weights = ",".join(f"{name}={weight:.3f}" for name, weight in suggestion.weights.items())
    return (
        f"In the linear program, the {suggestion.spared}'s {low_metric} can fall by {suggestion.gain_pct:.1f} "
        f"points, while the {suggestion.other}'s {low_metric} and {high_metric} rise by at most "
        f"{suggestion.cost_pct:.2f}. Plan with the weights {weights}"
    )
