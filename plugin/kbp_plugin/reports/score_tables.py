"""The score of a case's own dose as text, shared by the terminal and the report."""

from kbp_core.domain.roles import format_role
from kbp_core.planning.score_case import ScoredCase
from kbp_plugin.reports import tables
from kbp_plugin.reports.table import Table

SPARING_CAPTION = (
    "The expected dose is what the planners of the model's training cases achieved for such an anatomy. "
    "The more their plans varied, the wider the tolerance. Plan the case again to confirm a gain."
)


def get_scores(result: ScoredCase) -> tables.Scores:
    names = {role: structure.name for role, structure in result.patient.contoured_structures.items()}
    return tables.Scores(result.scorecard.metric_names, result.scorecard, structure_names=names)


def format_headline(result: ScoredCase) -> str:
    return tables.format_protocol(result.patient) + (f", model {result.model.name}" if result.model else "")


def format_conclusion(result: ScoredCase) -> str:
    """Count the passed goals, and name the organs that could have been spared more."""
    gains = [f"{format_role(organ.role)} by {organ.excess_gy:.1f} Gy" for organ in result.flagged_organs]
    sparing_text = "Organ sparing was not assessed."
    if gains:
        sparing_text = f"Could have been spared more: {', '.join(gains)}."
    elif result.sparing:
        sparing_text = "No organ's mean dose is clearly above the prediction."
    return f"{tables.summarize_goals(result.scorecard.goals)}. {sparing_text}"


def tabulate_sparing(result: ScoredCase) -> Table:
    rows = [
        (
            format_role(organ.role),
            f"{organ.mean_gy:.1f}",
            f"{organ.expected_gy:.1f}",
            f"{organ.excess_gy:+z.1f}",
            f"{organ.threshold_gy:.1f}",
            "could be spared more" if organ.is_flagged else "mean within tolerance",
        )
        for organ in result.sparing
    ]
    return Table(
        "Mean organ doses (Gy)", ("Organ", "Plan", "Expected", "Excess", "Flagged above", "Result"), rows
    )
