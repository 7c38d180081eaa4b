"""Resolve `PlanOptions` into a protocol, a model, a `Patient` and a `Prediction`."""

from dataclasses import replace
from pathlib import Path

from kbp_core.case.read import Paths, read_case
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case
from kbp_core.domain.fraction_dose import apply_fraction_count
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.learn.model_file import Model, list_bundled_models, read_model
from kbp_core.planning.model_protocol import get_model_prescription, get_model_protocol
from kbp_core.planning.no_model import create_empty_prediction
from kbp_core.planning.options import FilePath, PlanOptions, is_bundled_protocol
from kbp_core.planning.predict import Prediction, predict
from kbp_core.protocols.adaptation import adapt_protocol, create_generic_protocol
from kbp_core.protocols.detection import detect_protocol
from kbp_core.protocols.goal_table import read_goal_table
from kbp_core.protocols.loader import load_bundled_protocol, read_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.selection import select_protocol


def resolve_case(case: Paths | Case, options: PlanOptions | None = None) -> Case:
    """Read `case`, unless it is a `Case` already. A given prescription supplies the dose's missing fractions."""
    options = options or PlanOptions()
    case = case if isinstance(case, Case) else read_case(case, sum_phases=options.sum_phases)
    return apply_fraction_count(case, options.parse_prescription())


def resolve_model(model: FilePath | Model) -> Model:
    """Read `model` from its file or its bundled name, unless it is a `Model` already."""
    return model if isinstance(model, Model) else read_model(model)


def load_protocol(protocol: FilePath) -> Protocol:
    """Load a protocol from the library by its id, or else from its file."""
    return (
        load_bundled_protocol(str(protocol))
        if is_bundled_protocol(protocol)
        else read_protocol(Path(protocol))
    )


def resolve_protocol(options: PlanOptions) -> Protocol | None:
    """Return the protocol that `options` names or implies, or None if it must be detected from the case.

    Raises
    ------
    InputError
        A file is invalid, or `site` contradicts `protocol`.
    """
    site, protocol = options.site, options.protocol
    if protocol is not None:
        protocol = protocol if isinstance(protocol, Protocol) else load_protocol(protocol)
        if site not in (None, protocol.site):
            raise InputError(
                f'The protocol is for the site {protocol.site}, which contradicts `site="{site}"`. Leave one out.'
            )
        return protocol
    if options.model:
        model = resolve_model(options.model)
        # A clinic's model stores its training protocol. A bundled model follows the bundled protocol.
        if model.protocol and model.name not in list_bundled_models() and site in (None, model.site):
            return get_model_protocol(model)
        site = site or model.site
    return load_bundled_protocol(site) if site else None


def load_patient(case: Paths | Case, options: PlanOptions) -> Patient:
    """Read `case`, match its structures and prescription to the protocol, and apply the resolution.

    Raises
    ------
    InputError
        The case cannot be read, or does not fit the protocol or the options.
    """
    case = resolve_case(case, options)
    patient = _match_patient(case, resolve_case_protocol(case, options), options)
    return patient.replace_resolution(**options.get_values("resolution"))


def predict_case(case: Paths | Case, options: PlanOptions) -> Prediction:
    """Predict the starting objectives of `case`, to be planned at the resolution of `options`.

    Raises
    ------
    InputError
        The case cannot be read, or does not fit the protocol, the model or the options.
    """
    case = resolve_case(case, options)
    protocol = resolve_case_protocol(case, options)
    model = resolve_model(name) if (name := options.model or protocol.model) else None
    patient = _match_patient(case, protocol, replace(options, model=model))
    prediction = predict(patient, model) if model else create_empty_prediction(patient)
    # The resolution is applied last, so that it never changes the predicted values.
    return prediction.replace_resolution(**options.get_values("resolution"))


def resolve_case_protocol(case: Case, options: PlanOptions) -> Protocol:
    """Return the protocol for `case`, before it is adapted to `goals` and `targets`.

    With those two and a prescription, and no site, protocol or model, it is the generic one. So it is for
    `targets` in a case whose site cannot be detected.

    Raises
    ------
    InputError
        The site cannot be detected, or as for `resolve_protocol`.
    """
    protocol, prescription = resolve_protocol(options), _get_prescription(case, options)
    if protocol is None and options.targets and options.goals and prescription:
        return create_generic_protocol(prescription)
    try:
        protocol = protocol or detect_protocol(case, options.mapping)
    except InputError as error:
        if options.targets and prescription:
            return create_generic_protocol(prescription)
        raise InputError(f"{error} For any other site, give `targets`, `prescription` and `goals`.") from None
    if options.protocol is not None:
        return protocol
    return select_protocol(
        case,
        protocol,
        prescription=prescription,
        default_prescription=get_model_prescription(resolve_model(options.model), protocol)
        if options.model
        else None,
        mapping=options.mapping,
        target_names=options.targets or (),
    )


def _get_prescription(case: Case, options: PlanOptions) -> Prescription | None:
    """Return the user's prescription, else that of the case's plan if one of `targets` has its dose."""
    if (prescription := options.parse_prescription()) or not (case.plan and case.plan.prescription_gy):
        return prescription
    courses = (
        Prescription(gy, case.plan.fractions)
        for gy in (options.targets or {}).values()
        if case.plan.fractions
    )
    return next(filter(case.plan.matches_prescription, courses), None)


def _match_patient(case: Case, protocol: Protocol, options: PlanOptions) -> Patient:
    model = resolve_model(options.model) if options.model else None
    prescription = _get_prescription(case, options)
    default_prescription = get_model_prescription(model, protocol) if model else None
    diagnostics: list[Diagnostic] = []
    if options.goals or options.targets:
        protocol, diagnostics = adapt_protocol(
            case,
            protocol,
            prescription or default_prescription or protocol.prescription,
            mapping=options.mapping or {},
            targets=options.targets or {},
            goal_table=read_goal_table(Path(options.goals)) if options.goals else None,
        )
    patient = Patient.from_case(
        case,
        protocol,
        default_prescription=default_prescription,
        mapping=options.mapping,
        prescription=prescription,
        in_water=options.density == "water",
    )
    return replace(
        patient,
        diagnostics=(*patient.diagnostics, *diagnostics),
        requested_targets=tuple(options.targets or ()),
    )
