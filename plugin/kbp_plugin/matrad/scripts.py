"""`kbp_predictObjectives` and `kbp_plan`. The caller keeps its own variables, so nothing is backed up or removed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kbp_core.case.matfile import write_setup
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.predict import Prediction
from kbp_core.planning.resolve import predict_case
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_plugin.matrad.settings import serialize_settings


def predict_file(
    case_path: Path, options: PlanOptions, edits: Mapping[str, float] | None, reply_path: Path
) -> dict[str, Any]:
    """Write the case with predicted beams and objectives to `reply_path`, and return the output `info`."""
    prediction = _predict_with_edits(case_path, options, edits)
    patient = prediction.patient
    replaced = write_setup(
        reply_path,
        patient.case,
        prediction.build_setup(),
        in_water=patient.in_water,
        keep_identifiers=True,
        back_up_plan=False,
        settings=serialize_settings(options, patient),
    )
    return prediction.as_json() | {"replaced": replaced}


def plan_file(
    case_path: Path, options: PlanOptions, edits: Mapping[str, float] | None, reply_path: Path
) -> dict[str, Any]:
    """Write the case with a finished plan to `reply_path`, and return the output `info`."""
    from kbp_plugin.api.planning import plan_prediction
    from kbp_plugin.results.plan_file import write_plan_file

    plan = plan_prediction(_predict_with_edits(case_path, options, edits), options)
    replaced = write_plan_file(
        reply_path,
        plan,
        keep_identifiers=True,
        back_up_plan=False,
        settings=serialize_settings(options, plan.patient),
        has_custom_machine=bool(options.machine),
    )
    matrad_table = load_bundled_protocol("prostate").machine.density_table  # equal to matRad's default
    has_custom_density = bool(plan.setup.materials.structures) or plan.setup.density_table != matrad_table
    return plan.as_json() | {"replaced": replaced, "has_custom_density": has_custom_density}


def _predict_with_edits(
    case_path: Path, options: PlanOptions, edits: Mapping[str, float] | None
) -> Prediction:
    prediction = predict_case(case_path, options)
    return prediction.edited(edits) if edits else prediction
