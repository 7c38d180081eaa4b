"""A model's commissioning or validation report. `_SITE_SECTIONS` registers each site's own sections."""

from collections.abc import Callable

import numpy as np

from kbp_core.learn.dataset import JsonObject
from kbp_core.learn.targets import COVERAGE
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.registry import get_site
from kbp_core.sites.site import Site
from kbp_core.training.commissioning import CommissioningResult
from kbp_core.training.result import TrainingResult
from kbp_core.training.spec import BASELINE, CrossValidationResult
from kbp_plugin.reports import (
    commissioning_dvhs,
    commissioning_lung,
    commissioning_prostate,
    commissioning_tables,
)
from kbp_plugin.reports import training_tables as tables
from kbp_plugin.reports.blocks import Block, Picture, create_subplots
from kbp_plugin.reports.comparison_figures import plot_cohort_dvhs, plot_dvh_pairs, plot_mean_dose_differences
from kbp_plugin.reports.comparison_tables import (
    STATISTICS_CAPTION,
    tabulate_paired_metrics,
    tabulate_pass_rates,
)
from kbp_plugin.reports.sections import Conclusion, ConclusionStyle, Section, render_sections
from kbp_plugin.reports.table import Table
from kbp_plugin.reports.tables import format_value

_POINT_COLOUR, _OUTLIER_COLOUR = "#1f77b4", "#c01818"
_LISTED_CASE_COUNT, _PLOTTED_CASE_COUNT = 10, 3
_VERDICT_STYLES: dict[str, ConclusionStyle] = {"passed": "good", "failed": "bad", "incomplete": "uncertain"}
_SITE_SECTIONS: dict[str, Callable[[CrossValidationResult, JsonObject], list[Block]]] = {
    "lung": commissioning_lung.build_sections,
    "prostate": commissioning_prostate.build_sections,
}


def render_commissioning_report(result: TrainingResult) -> str:
    """Return the HTML report for the result of the API's `train` or `validate`."""
    commissioning, site = result.commissioning, get_site(result.cohort.protocol)
    assert commissioning is not None
    is_training = result.cross_validation.model is None
    sections = [
        Section(
            "",
            [
                commissioning_tables.tabulate_criteria(commissioning),
                commissioning_tables.tabulate_failures(commissioning),
            ],
        ),
        Section(
            "Automatic plans beside the past plans", _build_plan_blocks(commissioning, result.cohort.protocol)
        ),
        Section("Outliers and excluded cases", _build_outlier_blocks(result)),
        Section("Predicted DVHs", commissioning_dvhs.build_sections(result)),
        Section("Record", [_tabulate_provenance(result)]),
        Section("Appendix: predicted values, and the papers' tables", _build_appendix(result, site)),
    ]
    sign_off = result.model.get_sign_off()
    introduction = [
        tables.format_cohort(result),
        *([sign_off.message] if sign_off.status == "signed" else []),
        "This report names the cohort's cases, so keep it in the clinic. The model file names none.",
    ]
    return render_sections(
        f"{'Commissioning' if is_training else 'Validation'} of the model {result.model.name}",
        Conclusion(
            commissioning_tables.format_verdict(commissioning), _VERDICT_STYLES[commissioning.verdict]
        ),
        introduction,
        tables.list_other_diagnostics(result),
        sections,
        evidence=commissioning.serialize_evidence(),
    )


def _build_plan_blocks(result: CommissioningResult, protocol: Protocol) -> list[Block]:
    if not result.cases:
        return []
    cases, labels = result.cases.values(), commissioning_tables.LABELS
    comparisons = [case.comparison for case in cases]
    all_roles = dict.fromkeys(role for case in cases for role in (*case.target_roles, *case.organ_roles))
    roles = [role for role in all_roles if role in result.summary["dvh_distances_gy"]]
    worst_cases = {name: case.comparison for name, case in list(result.cases.items())[:_PLOTTED_CASE_COUNT]}
    normalization = " Both plans are normalised alike." * (protocol.scoring.normalize_pct is not None)
    return [
        f"Each case was planned from a prediction that had not seen it: {'; '.join(result.methods)}.{normalization} "
        "A past plan has its own system's dose, so a difference may also be one of dose calculation or delivery.",
        tabulate_pass_rates(result.summary, labels),
        *(
            [
                plot_cohort_dvhs(comparisons, roles, labels),
                plot_mean_dose_differences(comparisons, roles, labels),
            ]
            if roles
            else []
        ),
        commissioning_tables.tabulate_monitor_units(result),
        commissioning_tables.tabulate_worst_cases(result, _LISTED_CASE_COUNT),
        plot_dvh_pairs("DVHs of the worst cases", worst_cases, roles, labels),
        tabulate_paired_metrics(result.summary, labels),
        STATISTICS_CAPTION,
    ]


def _build_outlier_blocks(result: TrainingResult) -> list[Block]:
    advice = (
        "Look at each outlier's contours and plan. To leave one out, train again with its name in `exclude`. "
        "Up to one ordinary plan in ten is a dosimetric outlier by chance."
    )
    return [
        tables.tabulate_outliers(result),
        advice * bool(result.outlier_findings),
        tables.tabulate_excluded_cases(result),
    ]


def _build_appendix(result: TrainingResult, site: Site) -> list[Block]:
    blocks: list[Block] = [
        tables.format_headline(result),
        tables.tabulate_errors(result),
        _plot_residuals(result, site),
    ]
    if result.cross_validation.model is None:
        blocks += [
            tables.tabulate_methods(result),
            "Each method chose its features and settings anew in each of five folds, and was scored on the cases "
            "left out. The lowest loss is kept if it is significantly below the average's (paired t-test), "
            "or under half of it.",
            _plot_learning_curve(result, site),
        ]
    if build_sections := _SITE_SECTIONS.get(result.model.site):
        blocks += build_sections(result.cross_validation, result.figures["site_figures"])
    return [*blocks, _tabulate_cases(result, site)]


def _format_axis_label(site: Site, name: str, label: str) -> str:
    return f"{label} ({unit})" if (unit := site.get_quantity(name).unit) else label


def _plot_residuals(result: TrainingResult, site: Site) -> Picture:
    cross_validation = result.cross_validation
    figure, axes = create_subplots(
        len(cross_validation.scales),
        column_count=4 if len(cross_validation.scales) > 12 else 3,
        height_in=2.7,
    )
    colours = [
        _OUTLIER_COLOUR if example.pseudonym in result.outliers else _POINT_COLOUR
        for example in cross_validation.examples
    ]
    for subplot, name, predicted, actual in zip(
        axes,
        cross_validation.scales,
        cross_validation.predicted[cross_validation.chosen].T,
        cross_validation.labels.T,
        strict=True,
    ):
        target = result.model.targets.get(name)
        if (
            target
            and np.isfinite(predicted).any()
            and (widths := [w for w in target.half_widths if w is not None])
        ):
            span = np.linspace(np.nanmin(predicted), np.nanmax(predicted), 80)
            low, high = np.array([target.create_interval(value, max(widths)) for value in span]).T
            subplot.fill_between(span, low - span, high - span, color=_POINT_COLOUR, alpha=0.12, linewidth=0)
        subplot.axhline(0, color="#566070", linewidth=0.8)
        subplot.scatter(predicted, actual - predicted, s=14, c=colours, alpha=0.7, linewidths=0)
        subplot.set(
            title=site.get_quantity(name).label,
            xlabel=_format_axis_label(site, name, "Predicted"),
            ylabel=_format_axis_label(site, name, "Actual less predicted"),
        )
        subplot.locator_params(nbins=4)
    held_out_text = (
        "" if result.figures.get("seen_in_training") else "No case was seen by the model that predicts it. "
    )
    interval_text = f" The band is the {100 * COVERAGE:.0f} % interval." if result.model.targets else ""
    return Picture(
        "Residuals",
        figure,
        f"{held_out_text}Outliers are red.{interval_text}",
    )


def _plot_learning_curve(result: TrainingResult, site: Site) -> Picture:
    curve, names = result.figures["learning_curve"], list(result.figures["errors"])[:3]
    if result.cohort.protocol.solver.terms:
        names = names[:2]
    figure, axes = create_subplots(len(names), height_in=2.6)
    for subplot, name in zip(axes, names, strict=True):
        points = [
            (point["cases"], point["errors"][name]["rmse"]) for point in curve if name in point["errors"]
        ]
        subplot.plot(
            *np.reshape(points, (-1, 2)).T, "o-", color=_POINT_COLOUR, label=result.figures["direct"]
        )
        if baseline := result.figures["methods"][BASELINE]["errors"].get(name):
            subplot.axhline(baseline["rmse"], color="#7f7f7f", linestyle="--", label=BASELINE)
        subplot.set(
            title=site.get_quantity(name).label,
            xlabel="Cases learnt from",
            ylabel=_format_axis_label(site, name, "RMSE"),
            xlim=0,
            ylim=(0, 1.1 * subplot.get_ylim()[1]),
        )
    axes[0].legend(frameon=False)
    return Picture(
        "Learning curve", figure, "Where the curve still falls at its right end, more cases would help."
    )


def _tabulate_provenance(result: TrainingResult) -> Table:
    model, settings, protocol = result.model, result.cohort.settings, result.cohort.protocol
    rows = [
        ("Model", f"{model.name}: {model.description}"),
        ("Model's digest", model.compute_digest()),
        ("Protocol", f"{protocol.title}, {settings.dose_gy:g} Gy / {settings.fractions}"),
    ]
    if protocol.solver.terms:
        beams = ", ".join(f"{angle:g}°" for angle in protocol.beams.gantry_deg)
        resolution = f"{settings.beamlet_mm:g} mm beamlets, {settings.grid_mm:g} mm grid"
        rows.append(
            (
                "Labels",
                f"Engine {settings.engine}, density {settings.density}, {resolution}, beams at {beams}",
            )
        )
    if provenance := model.provenance:
        rows.append(
            ("Trained", f"{provenance.date}, with {provenance.software}, on {provenance.cases} cases")
        )
        rows.append(("Cohort's digest", provenance.cohort_sha256))
    if "outside_range" in result.figures:
        rows.append(("Outside the range", f"{result.figures['outside_range']} of these cases"))
    return Table(
        "The model and its cohort",
        ("Item", "Value"),
        [*rows, *(("Choice", choice) for choice in settings.choices)],
    )


def _tabulate_cases(result: TrainingResult, site: Site) -> Table:
    cross_validation, names = result.cross_validation, list(result.cross_validation.scales)[:5]
    has_gap_ratios = all("gap_ratio" in example.metadata for example in cross_validation.examples)
    rows = [
        (
            example.entry,
            example.pseudonym,
            *(
                format_value(site, name, example.labels[name]) if name in example.labels else ""
                for name in names
            ),
            *([f"{example.metadata['gap_ratio']:.3f}"] if has_gap_ratios else []),
            " ".join(example.warnings),
        )
        for example in cross_validation.examples
    ]
    headings = [
        "Case",
        "Pseudonym",
        *(site.get_quantity(name).label for name in names),
        *["Gap ratio"] * has_gap_ratios,
        "Notes",
    ]
    column_count = len(headings) - (not any(row[-1] for row in rows))
    return Table(
        "Cases and their labels", headings[:column_count], sorted(row[:column_count] for row in rows)
    )
