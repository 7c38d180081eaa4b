"""Checks of whether a model applies to a patient, a protocol and a prescription."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.prescription import Prescription
from kbp_core.learn.lung_predictors import MirroredPredictor
from kbp_core.learn.model_file import Model
from kbp_core.learn.reference import FeatureRangeCheck, SimilarCase
from kbp_core.learn.sensitivity import SensitivityPrediction
from kbp_core.planning.dvh_prediction import describe_target_mismatch, diagnose_dvh_model
from kbp_core.planning.fingerprint import compute_anatomy_fingerprint, create_pseudonym
from kbp_core.planning.model_protocol import get_model_protocol
from kbp_core.protocols.loader import list_site_protocols, serialize_scaled_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.sites.feature_labels import describe_feature
from kbp_core.sites.registry import get_site

# The keys of a protocol file that a model's labels depend on.
_LABEL_KEYS = (
    "gantry_deg", "terms", "limits", "limit_margin_gy", "fluence_cap", "inverse_floor", "normalize_pct",
)  # fmt: skip
_MAX_LISTED_FEATURES = 3
_MAX_DUPLICATE_DISTANCE = 0.01  # in feature space; only nearer training cases are compared by fingerprint


def check_feature_ranges(model: Model, features: Mapping[str, float]) -> dict[str, FeatureRangeCheck]:
    """Compare `features` with the training ranges of `model`. The result is empty if it stores none."""
    reference = model.reference_model.reference
    if reference is None:
        return {}
    checks = reference.check_feature_ranges(
        features, model.predictor.features if model.range_from else reference.features
    )
    if isinstance(model.predictor, MirroredPredictor):  # it learns its inputs' effect from both sides' cases
        names = [name for name in model.predictor.features if name != reference.regime]
        checks |= reference.model_copy(update={"regime": None}).check_feature_ranges(features, names)
    return checks


def diagnose_model_scope(patient: Patient, model: Model) -> Iterator[Diagnostic]:
    """Yield how the targets, the course and the protocol of `patient` differ from the model's training."""
    yield from get_site(patient.protocol).check_model_scope(patient, get_model_protocol(model))
    for message in check_training_settings(model, patient.protocol, patient.prescription):
        yield Diagnostic("training_settings_differ", "review", message)
    yield from diagnose_dvh_model(model.dvh)
    if model.dvh and (mismatch := describe_target_mismatch(patient, model.dvh.layout)):
        yield Diagnostic(
            "dvh_model_not_applicable",
            "note",
            f"The model '{model.name}' predicts no DVHs here, because {mismatch}. Low doses are therefore spared "
            "as without a model. For such plans, train a model under a protocol with these targets.",
        )


def check_training_settings(model: Model, protocol: Protocol, prescription: Prescription) -> list[str]:
    """Describe how `protocol` and `prescription` differ from those that `model` was trained under."""
    training_protocol = get_model_protocol(model)
    training_prescription = (
        Prescription(model.settings.dose_gy, model.settings.fractions)
        if model.settings
        else training_protocol.prescription
    )
    messages = []
    if training_prescription != prescription:
        message = (
            f"The model '{model.name}' was trained on plans of {training_prescription}, not {prescription}."
        )
        if model.dvh and (scale := prescription.dose_gy / training_prescription.dose_gy) != 1:
            message += f" The doses that it predicts are multiplied by {scale:.2f}."
        messages.append(message)
    # Doses that only follow another course are covered by the message above.
    settings = serialize_scaled_protocol(protocol, protocol.prescription)
    training_settings = serialize_scaled_protocol(training_protocol, protocol.prescription)
    changed_keys = [
        key for key in _LABEL_KEYS if not _is_close(settings.get(key), training_settings.get(key))
    ]
    if "limits" in changed_keys and _has_library_limits(protocol, training_settings["limits"]):
        changed_keys.remove("limits")
    # A further target joins the first in rings and subtractions, and has a diagnostic of its own.
    added_targets = {*protocol.structures.targets} - {*training_protocol.structures.targets}
    rules = _collect_label_rules(protocol, added_targets)
    changed_keys += [
        f"derived.{role}"
        for role, rule in _collect_label_rules(training_protocol, ()).items()
        if rules.get(role) != rule
    ]
    if changed_keys:
        messages.append(
            f"The model '{model.name}' was trained under a protocol with other {', '.join(changed_keys)}. "
            "Give that protocol with `protocol`, or train again under this one."
        )
    return messages


def _has_library_limits(protocol: Protocol, training_limits: Any) -> bool:
    """Return whether the limits differ only as a bundled protocol's do from its site's default's.

    That is for another course or for nodes, each of which has its own diagnostic.
    """
    bundled = list_site_protocols(protocol.site)
    return any(other.solver.limits == protocol.solver.limits for other in bundled) and _is_close(
        serialize_scaled_protocol(bundled[0], protocol.prescription)["limits"], training_limits
    )


def _is_close(first: Any, second: Any) -> bool:
    """Compare two JSON values, allowing for the rounding of scaled doses."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_is_close(first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_is_close, first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, abs_tol=1e-4)
    return bool(first == second)


def _collect_label_rules(protocol: Protocol, ignored_roles: Container[str]) -> dict[str, dict[str, Any]]:
    """Return the rules of the derived structures that labels depend on. Stock objectives' helpers are omitted."""
    roles = {*protocol.contoured_roles, *(term.role for term in protocol.solver.terms.values())}
    roles.update(limit.role for limit in protocol.solver.limits)
    rules = {}
    for role, rule in reversed(protocol.structures.derived.items()):  # each is derived from earlier ones
        if role in roles:
            roles.update(rule.of, rule.minus, filter(None, [rule.within]))
            rules[role] = rule.model_dump(exclude={"name"}) | {
                key: [source for source in getattr(rule, key) if source not in ignored_roles]
                for key in ("of", "minus", "else_minus")
            }
    return rules


def check_resolution(patient: Patient, model: Model) -> Iterator[Diagnostic]:
    """Yield a note if the beamlet width or the dose grid differs from that of the model's labels."""
    settings, protocol = model.settings, patient.protocol
    if settings is None or not protocol.solver.terms:
        return
    if (settings.beamlet_mm, settings.grid_mm) != (protocol.beams.beamlet_mm, protocol.solver.grid_mm):
        yield Diagnostic(
            "training_resolution_differs",
            "note",
            f"The model learnt from {settings.beamlet_mm:g} mm beamlets on a {settings.grid_mm:g} mm grid; "
            f"this plan has {protocol.beams.beamlet_mm:g} and {protocol.solver.grid_mm:g} mm.",
        )


def diagnose_feature_ranges(checks: Mapping[str, FeatureRangeCheck]) -> Iterator[Diagnostic]:
    """Yield one review reason for all features outside the training range, and a note for each at its edge."""
    sentences = [
        _describe_range_check(name, check) for name, check in checks.items() if check.status == "outside"
    ]
    if (unlisted_count := len(sentences) - _MAX_LISTED_FEATURES) > 0:
        sentences[_MAX_LISTED_FEATURES:] = [f"Further features outside the range: {unlisted_count}."]
    if sentences:
        message = " ".join(["The anatomy is unlike the model's training cases.", *sentences])
        yield Diagnostic("outside_training_range", "review", message)
    for name, check in checks.items():
        if check.status == "edge":
            yield Diagnostic("edge_of_training_range", "note", _describe_range_check(name, check))


def _describe_range_check(name: str, check: FeatureRangeCheck) -> str:
    feature = describe_feature(name)
    side = f"{'just ' * (check.status == 'edge')}{'below' if check.value < check.minimum else 'above'}"
    return (
        f"{feature.label} is {feature.format_value(check.value)}, {side} the training range "
        f"({feature.format_number(check.minimum)} to {feature.format_value(check.maximum)})."
    )


def diagnose_training_overlap(patient: Patient, similar_cases: Iterable[SimilarCase]) -> Iterator[Diagnostic]:
    """Yield a note if `patient` is one of the model's training cases."""
    for case in similar_cases:
        if case.distance < _MAX_DUPLICATE_DISTANCE and case.pseudonym == create_pseudonym(
            compute_anatomy_fingerprint(patient)
        ):
            yield Diagnostic(
                "patient_in_training_set",
                "note",
                f"This patient is the training case {case.pseudonym}, so the prediction is no test of the model.",
            )


def diagnose_sensitivity(sensitivity: Mapping[str, SensitivityPrediction]) -> Iterator[Diagnostic]:
    """Yield a note for each organ whose dose probably does not depend on the weights."""
    for role, prediction in sensitivity.items():
        if prediction.insensitive_probability > 0.5:
            yield Diagnostic(
                "organ_insensitive",
                "note",
                f"By the anatomy, the {role}'s dose will probably depend little on the weights. "
                "kbp tradeoff shows it.",
            )


def remove_repeated_messages(diagnostics: Iterable[Diagnostic]) -> tuple[Diagnostic, ...]:
    """Return the first diagnostic of each message, in order."""
    by_message: dict[str, Diagnostic] = {}
    for diagnostic in diagnostics:
        by_message.setdefault(diagnostic.message, diagnostic)
    return tuple(by_message.values())
