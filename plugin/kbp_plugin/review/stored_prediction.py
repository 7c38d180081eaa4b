"""A prediction restored from a result, without the model or the code that made it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case
from kbp_core.domain.objectives import Objective
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.model_file import Model, read_model
from kbp_core.learn.reference import FeatureRangeCheck, SimilarCase
from kbp_core.learn.sensitivity import SensitivityPrediction
from kbp_core.learn.targets import PredictionInterval
from kbp_core.planning.autoplan.template import Tuning
from kbp_core.planning.dvh_prediction import predict_dvh_intervals
from kbp_core.planning.no_model import NO_MODEL
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.predict import Prediction, ProblemOverrides, scale_penalties
from kbp_core.planning.resolve import load_patient
from kbp_core.protocols.entries import DerivedStructureRule
from kbp_core.protocols.loader import deserialize_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.sites.registry import get_site
from kbp_core.sites.site import PredictedValues
from kbp_plugin.results.provenance import hash_record

JsonMapping = Mapping[str, Any]
_NO_OBJECTIVES = Diagnostic(
    "result_without_objectives",
    "blocking",
    "The prescription was in doubt, so this result has no objectives. Plan the case again.",
)


@dataclass(frozen=True, eq=False)
class StoredPrediction(Prediction):
    """Has the objectives and beams of the result `content` until its values are edited."""

    content: JsonMapping = field(default_factory=dict, repr=False)

    def get_overrides(self) -> ProblemOverrides:
        """Return the stored objectives and beams, as far as the edits leave them valid."""
        keys = ("role", "kind", "penalty", "dose_gy", "volume_pct")
        objectives = tuple(Objective(*(entry[key] for key in keys)) for entry in self.content["objectives"])
        stored_values = get_values(self.content)
        is_stored = bool(objectives) and self.values == stored_values
        # Stored objectives stay acceptable on truncated anatomy, which is then among the review reasons.
        overrides = ProblemOverrides(
            objectives if is_stored else self._build_edited_objectives(objectives),
            accepts_truncation=is_stored,
        )
        if not (beams := self.content.get("ideal", self.content).get("beams")):
            return overrides
        angles_deg, stored_angles_deg = (
            self.site.get_gantry_angles_deg(self.patient, values) for values in (self.values, stored_values)
        )
        return overrides._replace(
            gantry_deg=tuple(beams["gantry_deg"]) if angles_deg == stored_angles_deg else None,
            isocenter_mm=tuple(beams["isocenter_mm"]),
        )

    def _build_edited_objectives(
        self, stored_objectives: Sequence[Objective]
    ) -> tuple[Objective, ...] | None:
        """Build objectives for the edited values, with the factors that refining put on the `stored_objectives`."""
        if "tuning" in self.content:  # it holds those factors, and `Prediction` applies them
            return None
        unedited = replace(self, values=get_values(self.content))
        penalties = {
            (o.role, o.kind, o.dose_gy): o.penalty
            for o in self.site.build_objectives(self.patient, unedited.objective_values)
        }
        multipliers = {
            o.role: float(f"{o.penalty / penalty:.3g}")
            for o in stored_objectives
            if (penalty := penalties.get((o.role, o.kind, o.dose_gy)))
        }
        return scale_penalties(self.site.build_objectives(self.patient, self.objective_values), multipliers)


def get_values(content: JsonMapping) -> dict[str, float]:
    """Return the values that the result `content` was planned with, by name."""
    return {name: value for group in content["suggested"] for name, value in content[group].items()}


def resolve_case_options(
    case: Case, content: JsonMapping, source: JsonMapping
) -> tuple[PlanOptions, list[Diagnostic]]:
    """Return the options that give `case` the stored protocol, roles and prescription.

    Roles and prescription are forced only if this release resolves them otherwise. The list then says why.
    """
    protocol = deserialize_protocol(source["protocol"], "The result's protocol")
    stored_rules = source["helper_rules"] | content.get("helper_structures", {})
    rules = {role: DerivedStructureRule.model_validate(rule) for role, rule in stored_rules.items()}
    if any(protocol.helper_rules.get(role) != rule for role, rule in rules.items()):
        protocol = protocol.add_derived_structures(rules)
    model = source["options"].get("model")
    if model and "model" not in source["user_files"]:  # a bundled one may have been replaced, so is not read
        protocol, model = replace(protocol, model=model), None
    # The stored protocol already holds the user's goals and targets.
    options = PlanOptions.from_json(
        source["options"]
        | {"protocol": protocol, "model": model, "site": None, "goals": None, "targets": None}
    )
    if source["options"].get("targets"):  # they may have selected the course of the case's plan
        options = replace(options, prescription=protocol.prescription)
    prescription = Prescription(content["prescription"]["dose_gy"], content["prescription"]["fractions"])
    try:
        patient = load_patient(case, options)
    except InputError as error:
        conflicts = [
            Diagnostic("result_input_rejected", "review", str(error).removeprefix(f"{case.label}: "))
        ]
    else:
        roles = {role: structure.name for role, structure in patient.contoured_structures.items()}
        conflicts = [
            Diagnostic(
                "result_roles_differ",
                "review",
                f"The result has {content['roles'].get(role, 'nothing')} as the {role}, "
                f"but this release matches {roles.get(role, 'nothing')}.",
            )
            for role in sorted({role for role, _ in roles.items() ^ content["roles"].items()})
        ]
        if content["objectives"] and patient.blocking_diagnostic:
            conflicts.append(replace(patient.blocking_diagnostic, severity="review"))
        if not conflicts and patient.prescription == prescription:
            return options, []
    names = set(content["roles"].values())  # an empty structure may have one of them too
    numbers = {s.name: f"#{n}" for n, s in enumerate(case.structures, 1) if s.name in names and s.shape}
    mapping = dict.fromkeys(protocol.contoured_roles, "")
    mapping |= {role: numbers.get(name, name) for role, name in content["roles"].items()}
    return replace(
        options, mapping={**mapping, **(options.mapping or {})}, prescription=prescription
    ), conflicts


def restore_prediction(case: Case, content: JsonMapping, source: JsonMapping) -> StoredPrediction:
    """Restore the prediction of the result `content` for its `case`. `source` has been migrated."""
    resolution = source.get("resolution") or {
        "beamlet_mm": content.get("beams", {}).get("beamlet_mm"),
        "grid_mm": content.get("grid_mm"),
    }
    options, conflicts = resolve_case_options(case, content, source)
    patient = _load_reviewable_patient(case, options).replace_resolution(**resolution)
    if not (content["objectives"] or patient.blocking_diagnostic or patient.truncated_feature_roles):
        patient = replace(patient, diagnostics=(_NO_OBJECTIVES, *patient.diagnostics))
    model = _load_model(content, source)
    suggested: PredictedValues = {
        name: v for group in content["suggested"].values() for name, v in group.items()
    }
    dvh_intervals = {
        role: DvhPredictionInterval.from_json(band)
        for role, band in content.get("predicted_dvhs", {}).items()
    }
    return StoredPrediction(
        patient,
        model,
        features={name: value for name, value in content["features"].items() if value is not None},
        suggested=suggested,
        values=get_values(content),
        fixed_diagnostics=_merge_diagnostics(patient, content, source, conflicts),
        sensitivity={
            role: SensitivityPrediction(entry["area_gy_pct"], entry["insensitive_chance"])
            for role, entry in content.get("sensitivity", {}).items()
        },
        tuning=Tuning.from_json(content["tuning"]) if "tuning" in content else Tuning(),
        uses_protocol_objectives=not content.get("goal_driven"),
        follows_predicted_dvhs=content.get("follows_predicted_dvhs", False),
        aim_low=frozenset(source["aim_low"]),
        intervals={
            name: PredictionInterval(entry["low"], entry["high"])
            for name, entry in content["intervals"].items()
        },
        feature_ranges={
            name: FeatureRangeCheck(
                *(entry[key] for key in ("value", "least", "most", "percentile", "status"))
            )
            for name, entry in content["feature_ranges"].items()
        },
        similar_cases=tuple(
            SimilarCase(entry["pseudonym"], entry["distance"], entry["values"])
            for entry in content["similar_cases"]
        ),
        predict_dvh_intervals=cache(partial(predict_dvh_intervals, patient, model.dvh, suggested))
        if model.dvh and not (dvh_intervals or patient.truncated_feature_roles)
        else dvh_intervals.copy,
        content=content,
    )


def _load_reviewable_patient(case: Case, options: PlanOptions) -> Patient:
    """Load the patient. A CT that this release refuses blocks an approval, but must not prevent a rejection."""
    try:
        return load_patient(case, options)
    except InputError as error:
        patient = load_patient(case, replace(options, density="water"))  # which reads no CT value
        refusal = Diagnostic("result_input_rejected", "blocking", str(error).removeprefix(f"{case.label}: "))
        return replace(patient, in_water=False, diagnostics=(refusal, *patient.diagnostics))


def _merge_diagnostics(
    patient: Patient, content: JsonMapping, source: JsonMapping, conflicts: Sequence[Diagnostic]
) -> tuple[Diagnostic, ...]:
    """Return the stored diagnostics, then the review reasons that only this release finds."""
    # Release 0.2.0 also stored the notes that depend on the values. `Prediction` adds their current form.
    site_messages = {d.message for d in get_site(patient.protocol).check_values(patient, get_values(content))}
    stored = [Diagnostic.from_json(entry) for entry in source["diagnostics"]]
    stored = [d for d in stored if d.code != "legacy_note" or d.message not in site_messages]
    current = [diagnostic for diagnostic in patient.diagnostics if diagnostic.needs_review]
    new_codes = Counter(d.code for d in current) - Counter(d.code for d in stored if d.needs_review)
    return (*stored, *conflicts, *(diagnostic for diagnostic in current if diagnostic.code in new_codes))


def _load_model(content: JsonMapping, source: JsonMapping) -> Model:
    """Return the result's model, for its charts, or only its name and order if a release has replaced it."""
    if content["model"] is None:
        return NO_MODEL
    is_reversed = content.get("reversed", False)
    if user_file := source["user_files"].get("model"):
        return read_model(user_file["path"]).select_order(reverse=is_reversed)
    with suppress(InputError):
        model = read_model(content["model"]).select_order(reverse=is_reversed)
        if hash_record(model) == source["model_sha256"]:
            return model
    description: dict[str, Any] = {"name": content["model"], "site": content["site"], "reversed": is_reversed}
    return Model.model_construct(**description, predictor=SimpleNamespace(features=()))
