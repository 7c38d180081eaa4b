"""The file that "Push objectives" and "Push plan" load into matRad's workspace."""

from pathlib import Path

from kbp_core.case.matfile import write_setup
from kbp_core.diagnostics import Diagnostic
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.plan import Plan
from kbp_core.planning.predict import Prediction
from kbp_plugin.matrad.settings import serialize_settings
from kbp_plugin.results.plan_file import diagnose_matrad_dose, write_plan_file


def write_push(path: Path, source: Prediction | Plan, options: PlanOptions) -> tuple[Diagnostic, ...]:
    """Write a case for the user's own matRad workspace, so with its patient identifiers.

    Parameters
    ----------
    path
        The temporary `.mat` file to write.
    source
        A prediction, for beams and objectives; or a plan, which adds its dose and weights.
    options
        The options that made `source`. They are stored in `pln.kbp`, and the button starts from them next time.

    Returns
    -------
    tuple[Diagnostic, ...]
        Notes on why matRad would calculate another dose than the pushed one.

    Raises
    ------
    InputError
        A blocking diagnostic withholds the objectives, or the case's file has changed since it was read.
    """
    patient = source.patient
    settings = serialize_settings(options, patient)
    if isinstance(source, Plan):
        has_custom_machine = bool(options.machine)
        write_plan_file(
            path, source, keep_identifiers=True, settings=settings, has_custom_machine=has_custom_machine
        )
        return diagnose_matrad_dose(source, has_custom_machine=has_custom_machine)
    setup = source.build_setup()
    write_setup(
        path, patient.case, setup, in_water=patient.in_water, keep_identifiers=True, settings=settings
    )
    return ()
