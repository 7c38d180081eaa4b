"""A prediction whose objectives or beam angles the planner has set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, get_args

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.domain.objectives import Objective, ObjectiveKind
from kbp_core.errors import InputError
from kbp_core.planning.no_model import NO_MODEL
from kbp_core.planning.predict import Prediction, ProblemOverrides

_MAX_DOSE_GY, _MAX_PENALTY, _MAX_BEAM_COUNT = 200, 1e9, 72
_DOSE_RAISING_KINDS = ("SquaredDeviation", "SquaredUnderdosing", "MinDVH")


@dataclass(frozen=True, eq=False)
class ManualPrediction(Prediction):
    """Made by `override_prediction`. Its objectives are solved as they are: the goals only judge the plan."""

    overrides: ProblemOverrides = field(default_factory=ProblemOverrides)

    def get_overrides(self) -> ProblemOverrides:
        return self.overrides

    def _has_helper_structures(self) -> bool:
        """Keep the helper structures, which the objectives that were edited refer to."""
        return self.is_goal_driven and not self.patient.blocking_diagnostic

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | ({"model": None} if self.model is NO_MODEL else {})


def override_prediction(
    prediction: Prediction,
    *,
    objectives: Sequence[Objective] | None = None,
    gantry_deg: Sequence[float] | None = None,
) -> Prediction:
    """Replace the objectives or the beam angles that follow from a prediction.

    Parameters
    ----------
    prediction
        The result of `predict`, edited or not.
    objectives
        Stock objectives on roles of `prediction.structures`. None keeps the prediction's.
    gantry_deg
        The angles of fixed beams, for the patient lying head first and supine. None keeps the prediction's.

    Returns
    -------
    Prediction
        A copy with the replacements, or `prediction` if there are none.

    Raises
    ------
    InputError
        If an objective or an angle is invalid, or no objective raises dose.
    """
    if objectives is None and gantry_deg is None:
        return prediction
    values = {entry.name: getattr(prediction, entry.name) for entry in fields(Prediction)}
    if objectives is not None:
        _validate_objectives(objectives, prediction.structures)
        message = (
            "The objectives were edited, so they are optimised as they are. The goals only judge the plan."
        )
        values["fixed_diagnostics"] += (Diagnostic("objectives_edited", "note", message),)
    if gantry_deg is not None:
        _validate_angles(gantry_deg)
    overrides = ProblemOverrides(
        None if objectives is None else tuple(objectives), None if gantry_deg is None else tuple(gantry_deg)
    )
    return ManualPrediction(**values, overrides=overrides)


def _validate_objectives(objectives: Sequence[Objective], structures: Mapping[str, Structure]) -> None:
    for number, objective in enumerate(objectives, 1):
        if error := _describe_invalid_objective(objective, structures):
            raise InputError(f"Invalid objective {number}: {error}.")
    if not any(objective.kind in _DOSE_RAISING_KINDS and objective.dose_gy for objective in objectives):
        raise InputError("No objective raises the dose. Keep a minimum or a uniform dose on a target.")


def _describe_invalid_objective(objective: Objective, structures: Mapping[str, Structure]) -> str:
    if objective.role not in structures:
        return f"the patient has no structure with the role '{objective.role}'"
    if objective.kind not in get_args(ObjectiveKind):
        return f"the kind is '{objective.kind}', expected one of {', '.join(get_args(ObjectiveKind))}"
    if not 0 < objective.penalty <= _MAX_PENALTY:
        return f"the penalty is {objective.penalty:g}, expected above 0 and up to {_MAX_PENALTY:g}"
    max_dose_gy = 0 if objective.kind == "MeanDose" else _MAX_DOSE_GY
    if not 0 <= objective.dose_gy <= max_dose_gy:
        return f"the dose is {objective.dose_gy:g} Gy, expected 0 to {max_dose_gy} Gy"
    if objective.kind.endswith("DVH") and not (objective.volume_pct and 0 < objective.volume_pct <= 100):
        return f"the volume is {objective.volume_pct or 0:g} %, expected above 0 and up to 100 %"
    return ""


def _validate_angles(gantry_deg: Sequence[float]) -> None:
    is_in_range = all(0 <= angle_deg < 360 for angle_deg in gantry_deg)
    if not (is_in_range and 1 <= len(gantry_deg) == len({*gantry_deg}) <= _MAX_BEAM_COUNT):
        raise InputError(
            f"Invalid gantry angles {', '.join(f'{angle_deg:g}' for angle_deg in gantry_deg)}: "
            f"expected 1 to {_MAX_BEAM_COUNT} different angles from 0° to below 360°."
        )
