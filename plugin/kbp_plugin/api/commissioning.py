"""The commissioning step that `train` and `validate` share, and the task that plans one held-out case."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kbp_core.case.dicom.monitor_units import read_monitor_units
from kbp_core.domain.case import require_photon_plan
from kbp_core.domain.dose import Engine
from kbp_core.errors import InputError
from kbp_core.learn.dataset import JsonObject
from kbp_core.planning.compare import list_organ_roles, summarize_plan, summarize_scorecard
from kbp_core.planning.deliver import check_delivery_method
from kbp_core.planning.options import FilePath, PlanOptions
from kbp_core.planning.score import normalize_dose, score_dose
from kbp_core.protocols.goal_table import read_goal_table
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.training.acceptance import AcceptanceCriteria, read_criteria
from kbp_core.training.commissioning import commission_model, predict_held_out_case
from kbp_core.training.result import TrainingResult
from kbp_plugin.api.planning import plan_prediction


def check_commissioning_inputs(
    criteria: FilePath | Mapping[str, Any] | None, protocol: Protocol, options: PlanOptions
) -> AcceptanceCriteria:
    """Read `criteria`, and raise `InputError` for whatever would otherwise fail only after the labelling."""
    result = read_criteria(Path(criteria) if isinstance(criteria, str | os.PathLike) else criteria)
    roles = dict.fromkeys([*protocol.contoured_roles, *(goal.role for goal in protocol.goals)])
    if options.goals:  # its structures may have any role
        read_goal_table(Path(options.goals))
    elif unknown_roles := [role for role in result.optional_structures if role not in roles]:
        raise InputError(
            f"Invalid `criteria`: optional_structures has '{unknown_roles[0]}', but the protocol's roles are "
            f"{', '.join(roles)}."
        )
    if options.deliverable:
        check_delivery_method(options.engine, options.solver, options.technique)
    elif result.max_monitor_units or result.max_monitor_units_ratio:
        raise InputError("`criteria` limits the monitor units, which needs `deliverable=True`.")
    return result


def add_commissioning(
    result: TrainingResult, options: PlanOptions, criteria: AcceptanceCriteria
) -> TrainingResult:
    """Plan the held-out cases of `result`, whose cohort must still be open."""
    commissioning = commission_model(
        result.model,
        result.cross_validation,
        result.dvhs,
        plan_case=plan_held_out_case,
        options=options,
        criteria=criteria,
    )
    diagnostics = (*commissioning.diagnostics, *result.diagnostics)
    return replace(result, commissioning=commissioning, diagnostics=diagnostics)


def plan_held_out_case(patient: Patient, engine: Engine, arguments: JsonObject) -> JsonObject:
    """Plan a case as `kbp plan` does, and score its past plan alike. A `CaseFunction` of `commission_model`."""
    case = patient.case
    if case.dose is None:
        return {}
    require_photon_plan(case)
    options = PlanOptions.from_json(arguments["options"])
    plan = plan_prediction(predict_held_out_case(patient, arguments), options, engine=engine)
    past_scorecard = score_dose(patient, normalize_dose(patient, case.dose)[0])
    technique = f"deliverable {plan.delivery.technique}" if plan.delivery else "ideal fluence"
    return {
        "past": summarize_scorecard(patient, past_scorecard, read_monitor_units(case)).as_json(),
        "automatic": summarize_plan(plan).as_json(),
        "organ_roles": list_organ_roles(patient),
        "target_roles": list(patient.target_doses_gy),
        "method": f"{technique}, {plan.setup.beams.beamlet_mm:g} mm beamlets, {plan.setup.grid_mm:g} mm grid, "
        f"{plan.dose_algorithm} dose, {plan.engine} engine",
    }
