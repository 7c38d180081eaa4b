"""The one-page HTML report of a decision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kbp_plugin.reports import tables
from kbp_plugin.reports.page import render_template
from kbp_plugin.reports.table import Table

if TYPE_CHECKING:
    from kbp_core.planning.plan import Plan
    from kbp_core.planning.predict import Prediction
    from kbp_plugin.review.record import Decision
    from kbp_plugin.review.result import StoredResult

_MAX_EARLIER_DECISIONS = 3  # more would not fit on one page
_EXPORT_NOTE = "The decision is on the objectives. The DICOM export stays unapproved, and holds no override."


def render_decision_report(
    decision: Decision,
    earlier_decisions: Sequence[Decision],
    result: StoredResult,
    final: Prediction,
    override_plan: Plan | None,
    label: str,
) -> str:
    """Render `decision` on `result`, with the `final` values and the last of the `earlier_decisions`."""
    values, delivery = tables.tabulate_values(final), result.content.get("delivery")
    headings = ["Final" if heading == "Used" else heading for heading in values.headings]
    if override_plan:
        goals, review_reasons = _tabulate_override(result, override_plan), override_plan.review_reasons
        delivery = override_plan.as_json().get("delivery")
    else:
        goals = _drop_optional_columns(tables.tabulate_goals(result.get_scores(final)))
        review_reasons = (*result.review_reasons, *final.review_reasons)
    digests = {
        "Input": decision.input_sha256,
        "Model": decision.model_sha256,
        "Protocol": decision.protocol_sha256,
        "Approved file": decision.file_sha256,
    }
    return render_template(
        "decision.html",
        title=f"Review of {label or result.path.parent.name}",
        headline=tables.format_headline(final),
        decision=decision,
        review_reasons=dict.fromkeys(review_reasons),
        left=[goals, *(tables.tabulate_delivery(delivery)[:1] if delivery else ())],
        right=[Table(values.title, headings, values.rows), tables.tabulate_structures(final)],
        objectives=tables.tabulate_objectives(final) if decision.final else None,
        notes=[*final.notes, *([delivery["calibration"], _EXPORT_NOTE] if delivery else ())],
        earlier=[
            f"{d.version}. {d.outcome.capitalize()} by {d.reviewer}, {d.time}. {d.reason}"
            for d in earlier_decisions[-_MAX_EARLIER_DECISIONS:]
        ],
        digests={name: digest for name, digest in digests.items() if digest},
    )


def _tabulate_override(result: StoredResult, plan: Plan) -> Table:
    """Tabulate the goals of `plan`, beside the stored values if `result` was judged by the same goals."""
    assert plan.prediction
    before, after = result.get_scores(plan.prediction).scorecard.goals, plan.scorecard.goals
    has_same_goals = [(g.role, g.metric) for g in before] == [(g.role, g.metric) for g in after]
    table = _drop_optional_columns(tables.tabulate_goal_results(after, before if has_same_goals else ()))
    headings = {"Ideal": "Before", "Deliverable": "After", "Plan": "After"}
    return Table("Goals after the override", [headings.get(h, h) for h in table.headings], table.rows)


def _drop_optional_columns(goals: Table) -> Table:
    column_count = goals.headings.index("Result") + 1
    return Table(goals.title, goals.headings[:column_count], [row[:column_count] for row in goals.rows])
