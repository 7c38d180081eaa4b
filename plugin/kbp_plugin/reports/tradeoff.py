"""The report of one patient's DVH envelopes and trade-off curve."""

from matplotlib.figure import Figure

from kbp_core.case.redact import get_case_title
from kbp_core.domain.roles import format_role
from kbp_core.planning.dvh_envelope import compute_volumes_pct
from kbp_core.planning.tradeoff import TradeoffResult
from kbp_plugin.reports import tables, training_tables
from kbp_plugin.reports.blocks import Block, Picture, create_subplots, render_blocks
from kbp_plugin.reports.figure_style import get_role_colours


def render_tradeoff_report(result: TradeoffResult) -> str:
    """Return the HTML report for the result of `tradeoff`."""
    prediction, protocol = result.prediction, result.prediction.patient.protocol
    caption = (
        f"Each thin line is one of {len(result.envelope.weights)} plans of the linear program, with "
        f"{protocol.beams.beamlet_mm:g} mm beamlets on a {protocol.solver.grid_mm:g} mm grid. "
        f"{'Most are blends of six. ' * result.quick}Black is the plan from the current weights."
    )
    blocks: list[Block] = [
        tables.format_headline(prediction),
        Picture("DVH clouds and the trade-off", _plot_tradeoff(result), caption),
        training_tables.tabulate_sensitivity(result),
        training_tables.tabulate_weight_sweep(result),
        *result.notes,
    ]
    title = f"Trade-off for {get_case_title(prediction.patient.case)}"
    return render_blocks(
        title, training_tables.format_advice(result), ("Needs review", prediction.review_reasons), blocks
    )


def _plot_tradeoff(result: TradeoffResult) -> Figure:
    figure, (*envelope_axes, curve_axes) = create_subplots(3, height_in=3.4)
    for axes, (role, colour) in zip(envelope_axes, get_role_colours(result.organs).items(), strict=True):
        dose_axis_gy, members_pct = result.envelope.compute_curves(role)
        axes.fill_between(
            dose_axis_gy, members_pct.min(axis=0), members_pct.max(axis=0), color=colour, alpha=0.2
        )
        axes.plot(dose_axis_gy, members_pct.T, color=colour, linewidth=0.5)
        axes.plot(
            dose_axis_gy,
            compute_volumes_pct(result.predicted_doses[role], dose_axis_gy),
            color="black",
            linewidth=1,
        )
        axes.set(title=format_role(role), xlabel="Dose (Gy)", ylabel="Volume (%)", xlim=0, ylim=(0, 102))
    current_metrics, member_metrics = (
        result.compute_metrics(result.predicted_doses),
        [result.compute_metrics(doses) for doses in result.envelope.doses],
    )
    x_metric, y_metric = (
        next(name for name in current_metrics if name.startswith(f"{role}.")) for role in result.organs
    )
    curve_axes.plot(
        [m[x_metric] for m in member_metrics], [m[y_metric] for m in member_metrics], ".-", color="#7f7f7f"
    )
    curve_axes.plot(current_metrics[x_metric], current_metrics[y_metric], "o", color="black", label="Current")
    if suggestion := result.suggestion:
        suggested_metrics = member_metrics[result.envelope.weights.index(suggestion.weights)]
        curve_axes.plot(
            suggested_metrics[x_metric],
            suggested_metrics[y_metric],
            "*",
            color="#14733a",
            markersize=12,
            label="Suggested",
        )
    curve_axes.set(
        title="Trade-off",
        xlabel=f"{training_tables.format_metric_heading(x_metric)} (%)",
        ylabel=f"{training_tables.format_metric_heading(y_metric)} (%)",
    )
    curve_axes.set_aspect("equal", "datalim")
    curve_axes.legend(frameon=False)
    return figure
