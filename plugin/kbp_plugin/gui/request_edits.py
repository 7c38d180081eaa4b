"""What a change of the options or goals does to the planner's earlier edits."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.view_models import CaseView, MatchView, PlanRequest

_EDIT_LABELS = {
    "goals": "goals",
    "objectives": "objectives",
    "edits": "predicted values",
    "gantry_deg": "beams",
}


def apply_options(
    request: PlanRequest, options: Mapping[str, Any], case_view: CaseView | None, match_view: MatchView | None
) -> PlanRequest:
    """Return `request` with `options`, and without the edits that they invalidate.

    Raises
    ------
    InputError
        If `options` are invalid.
    """
    updated, match_view = request.replace_options(**options), match_view or MatchView()
    changed = {name for name in options if getattr(updated.options, name) != getattr(request.options, name)}
    for path in (Path(options[name]) for name in ("goals", "protocol", "model") if options.get(name)):
        if path.is_file():
            updated = replace(updated, file_stamp=path.stat().st_mtime_ns)
    prescription = updated.options.parse_prescription()
    displayed_values = match_view.dose_gy, match_view.fractions
    if prescription and (prescription.dose_gy, prescription.fractions) == displayed_values:
        changed.discard("prescription")  # a confirmation
    if changed & {*PlanOptions.list_names("case"), "targets"}:
        updated = replace(updated, edits=[])
    if changed & {"site", "protocol"}:
        updated = replace(updated, gantry_deg=None)
    # Limits that came from the protocol hold for its course only.
    is_from_protocol = not request.options.goals and bool(case_view and match_view.site in case_view.sites)
    if "goals" in options or (is_from_protocol and changed & {"site", "protocol", "prescription"}):
        updated = replace(updated, goals=None)
    if updated.patient_key == request.patient_key:
        return updated
    updated = replace(updated, objectives=None)
    return updated if "site" in options else set_explicit_site(updated, case_view, match_view)


def set_explicit_site(
    request: PlanRequest, case_view: CaseView | None, match_view: MatchView | None
) -> PlanRequest:
    """Make the displayed site explicit, so that neither a mapping nor goals with targets change it."""
    is_chosen = request.options.site or request.options.protocol
    if case_view and match_view and match_view.site in case_view.sites and not is_chosen:
        return request.replace_options(site=match_view.site)
    return request


def describe_dropped_edits(before: PlanRequest, after: PlanRequest) -> str:
    """Name the kinds of edits that `before` has and `after` lacks, or return ""."""
    names = [label for key, label in _EDIT_LABELS.items() if getattr(before, key) and not getattr(after, key)]
    return f"Your edits of the {' and '.join(names)} were reset. “Undo” restores them." if names else ""
