"""Conversion of an edit of the prescription table to the options `targets` and `prescription`."""

from typing import Any

from kbp_core.planning.options import PlanOptions
from kbp_plugin.gui.view_models import MatchView, TargetView


def get_prescription_values(match_view: MatchView, options: PlanOptions) -> tuple[float | None, int | None]:
    """Return the primary target's dose in Gy and the fraction count, each None if it is not yet known."""
    if prescription := options.parse_prescription():
        return prescription.dose_gy, prescription.fractions
    return match_view.dose_gy or max((options.targets or {}).values(), default=None), match_view.fractions


def set_target_dose(
    match_view: MatchView,
    options: PlanOptions,
    target: TargetView,
    dose_gy: float | None,
    fixed_fractions: int | None,
) -> dict[str, Any]:
    """Return the options that give `target` the dose `dose_gy`, or with None remove the user's dose.

    The target with the highest dose among those that can be the primary one gives the prescription its dose.
    Without `fixed_fractions`, a new prescription has the fractions of the site's course of that dose, or else keeps
    the dose per fraction.
    """
    doses_gy, (prescription_gy, fractions) = (
        dict(options.targets or {}),
        get_prescription_values(match_view, options),
    )
    primary = next((view for view in match_view.targets if view.is_primary), None)
    if dose_gy is None:
        doses_gy.pop(target.key, None)
    elif not target.is_primary or target.key in doses_gy or target.dose_gy is None:
        doses_gy[target.key] = dose_gy
    views = (*match_view.targets, target)
    candidates_gy = [
        doses_gy[v.key] for v in views if v.can_be_primary and not v.is_primary and v.key in doses_gy
    ]
    primary_gy = primary and doses_gy.get(primary.key, (target.is_primary and dose_gy) or prescription_gy)
    new_prescription_gy = max([*candidates_gy, primary_gy or 0])
    if primary and primary_gy and primary_gy < new_prescription_gy:
        doses_gy[primary.key] = primary_gy
    if not new_prescription_gy or (new_prescription_gy == prescription_gy and fractions):
        return {"targets": doses_gy}
    site_fractions = [count for gy, count in match_view.site_prescriptions if gy == new_prescription_gy]
    if fixed_fractions:
        fractions = fixed_fractions
    elif site_fractions:
        fractions = int(min(site_fractions, key=lambda count: abs(count - (fractions or 0))))
    elif fractions and prescription_gy:
        fractions = max(round(fractions * new_prescription_gy / prescription_gy), 1)
    return {
        "targets": doses_gy,
        "prescription": f"{new_prescription_gy:g}/{fractions}" if fractions else None,
    }
