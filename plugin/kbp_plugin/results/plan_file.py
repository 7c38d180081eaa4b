"""A plan as a matRad file. matRad gets weights only if they mean the same beams to it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from kbp_core.case.matfile import write_setup
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import PENCIL_BEAM
from kbp_core.planning.plan import Plan


def diagnose_matrad_dose(plan: Plan, *, has_custom_machine: bool = False) -> tuple[Diagnostic, ...]:
    """Return a note if matRad's own calculation would not reproduce the dose of `plan`."""
    if plan.delivery:
        message = (
            "The dose is the deliverable plan's. matRad has no model of its leaves, arcs or collimator angles, so it "
            "gets no weights and cannot recalculate it. The beams and objectives are those of the ideal plan: "
            "optimising in matRad makes another plan."
        )
        return (Diagnostic("matrad_weights_omitted", "note", message),)
    if not plan.setup.beams.is_matrad_layout:
        message = (
            "The plan's beamlets are not matRad's, so it gets no weights and cannot recalculate the dose."
        )
        return (Diagnostic("matrad_weights_omitted", "note", message),)
    causes = []
    if plan.dose_algorithm != PENCIL_BEAM:
        causes.append("its pencil beam, which overstates a target's dose in lung")
    if has_custom_machine:
        causes.append("its generic machine in place of yours")
    if not causes:
        return ()
    message = (
        f"The dose is the plugin's {plan.dose_algorithm} dose. Recalculating or optimising in matRad gives another "
        f"dose: matRad uses {', and '.join(causes)}. kbp_recalculate gives the plugin's dose for matRad's weights."
    )
    return (Diagnostic("matrad_dose_differs", "note", message),)


def write_plan_file(
    path: Path,
    plan: Plan,
    *,
    keep_identifiers: bool = False,
    back_up_plan: bool = True,
    settings: str = "",
    has_custom_machine: bool = False,
) -> tuple[str, ...]:
    """Write `plan` with `write_setup`, and return what it replaced in the case."""
    setup, solution = plan.setup, plan.solution
    if plan.delivery:
        setup, solution = (plan.ideal or plan).setup, replace(solution, fluence=np.empty(0))
    notes = diagnose_matrad_dose(plan, has_custom_machine=has_custom_machine)
    return write_setup(
        path,
        plan.patient.case,
        setup,
        solution,
        in_water=plan.patient.in_water,
        keep_identifiers=keep_identifiers,
        back_up_plan=back_up_plan,
        settings=settings,
        notice=" ".join(note.message for note in notes),
    )
