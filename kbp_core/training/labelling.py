"""Computes the features and labels of a cohort's cases, and excludes those that are ineligible or duplicates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.dose import Engine
from kbp_core.domain.prescription import Prescription
from kbp_core.errors import InputError, KbpError, RunError
from kbp_core.learn.dataset import JsonObject, TrainingCase
from kbp_core.learn.model_file import TrainingSettings
from kbp_core.planning.fingerprint import compute_anatomy_fingerprint, create_pseudonym
from kbp_core.planning.options import PlanOptions
from kbp_core.protocols.patient import Patient
from kbp_core.protocols.schema import Protocol
from kbp_core.runner import TaskResult
from kbp_core.sites.registry import get_site
from kbp_core.training.cohort import Cohort
from kbp_core.training.eligibility import check_eligibility, find_duplicate_cases
from kbp_core.training.executor import CaseExecutor
from kbp_core.training.registry import get_training_spec
from kbp_core.training.simulated_cases import is_simulated

_MAX_CASES = 5000
_MAX_LISTED_REASONS = 20


def resolve_label_options(
    protocol: Protocol, options: PlanOptions, model_settings: TrainingSettings | None = None
) -> tuple[PlanOptions, TrainingSettings]:
    """Fill in the prescription and the resolution with which a cohort is labelled.

    Parameters
    ----------
    protocol
        The cohort's protocol.
    options
        The caller's options.
    model_settings
        In a validation, the model's settings. They replace the `TrainingSpec`'s defaults.

    Returns
    -------
    tuple[PlanOptions, TrainingSettings]
        The completed options, and the record of them for the model file.

    Raises
    ------
    InputError
        If the resolution is out of range.
    """
    spec, prescription = get_training_spec(protocol), options.parse_prescription()
    if model_settings and not prescription:
        model_prescription = Prescription(model_settings.dose_gy, model_settings.fractions)
        prescription = model_prescription if model_prescription != protocol.prescription else None
    defaults = model_settings or spec
    resolution = protocol.replace_resolution(
        beamlet_mm=defaults.beamlet_mm if options.beamlet_mm is None else options.beamlet_mm,
        grid_mm=defaults.grid_mm if options.grid_mm is None else options.grid_mm,
    )
    settings = TrainingSettings(
        **(prescription or protocol.prescription).as_json(),
        engine=options.engine,
        beamlet_mm=resolution.beams.beamlet_mm,
        grid_mm=resolution.solver.grid_mm,
        density=options.density or "ct",
        choices=spec.choices,
        dose_algorithm=options.algorithm or "automatic",
    )
    options = replace(
        options, prescription=prescription, beamlet_mm=settings.beamlet_mm, grid_mm=settings.grid_mm
    )
    return options, settings


def label_cohort(
    executor: CaseExecutor,
    protocol: Protocol,
    settings: TrainingSettings,
    *,
    source: str,
    min_case_count: int,
) -> Cohort:
    """Label every eligible case of a cohort.

    Parameters
    ----------
    executor
        Runs `label_case` on the cohort's entries.
    protocol
        The cohort's protocol.
    settings
        From `resolve_label_options`.
    source
        The cohort's path, for error messages.
    min_case_count
        The number of usable cases that is required.

    Returns
    -------
    Cohort
        The cohort, which uses `executor` for further per-case work.

    Raises
    ------
    InputError
        If there are too many cases, or too few usable ones.
    RunError
        If too few are usable only because of failures that may be transient.
    """
    entries = executor.entries
    if len(entries) > _MAX_CASES:
        raise InputError(f"{source}: {len(entries):,} cases exceed the limit of {_MAX_CASES:,}. Use fewer.")
    if len(entries) < min_case_count:
        raise InputError(
            f"{source}: too few cases. It holds {len(entries)}, and at least {min_case_count} are needed."
        )
    arguments = {"dose_gy": settings.dose_gy, "fractions": settings.fractions}
    results = executor.run_cases(label_case, dict.fromkeys(entries, arguments), stage="Labelling")
    excluded = {result.name: result.reason for result in results if not result.ok}
    records = {result.name: result.value for result in results if result.ok}
    names = list(records)
    for index, first_index in find_duplicate_cases([r["fingerprint"] for r in records.values()]).items():
        excluded[names[index]] = f"A duplicate: it has the anatomy of {names[first_index]}, which is used."
    names_by_pseudonym = {
        create_pseudonym(records[name]["fingerprint"]): name for name in names if name not in excluded
    }
    if len(names_by_pseudonym) < min_case_count:
        raise _create_case_count_error(source, results, excluded, min_case_count)
    examples = [
        deserialize_training_case(pseudonym, name, records[name])
        for pseudonym, name in sorted(names_by_pseudonym.items())
    ]
    return Cohort(
        protocol,
        settings,
        examples,
        excluded={name: executor.redact_reason(name, reason) for name, reason in sorted(excluded.items())},
        simulated_count=sum(is_simulated(entries[example.entry]) for example in examples),
        executor=executor,
    )


def label_case(patient: Patient, engine: Engine, arguments: JsonObject) -> JsonObject:
    """Return one case's features and labels. `arguments` has the cohort's `dose_gy` and `fractions`."""
    review_diagnostics = check_eligibility(
        patient, Prescription(arguments["dose_gy"], arguments["fractions"])
    )
    features = get_site(patient.protocol).compute_features(patient)
    fingerprint = compute_anatomy_fingerprint(patient)
    labels = get_training_spec(patient.protocol).label_case(patient, engine)
    return {
        "features": features,
        "fingerprint": fingerprint,
        "labels": labels.values,
        "metadata": labels.metadata,
        "diagnostics": [diagnostic.as_json() for diagnostic in labels.diagnostics],
        "outlier_diagnostics": [d.as_json() for d in (*labels.outlier_diagnostics, *review_diagnostics)],
    }


def deserialize_training_case(pseudonym: str, entry_name: str, record: JsonObject) -> TrainingCase:
    """Convert the result of `label_case` to a `TrainingCase`."""
    return TrainingCase(
        pseudonym,
        entry_name,
        record["features"],
        record["labels"],
        record["metadata"] | {"fingerprint": record["fingerprint"]},
        diagnostics=tuple(map(Diagnostic.from_json, record["diagnostics"])),
        outlier_diagnostics=tuple(map(Diagnostic.from_json, record["outlier_diagnostics"])),
    )


def _create_case_count_error(
    source: str, results: Sequence[TaskResult], excluded: Mapping[str, str], min_case_count: int
) -> KbpError:
    usable_count = len(results) - len(excluded)
    transient_count = sum(not (result.ok or result.bad_input) for result in results)
    lines = [f"\n  {name}: {reason}" for name, reason in sorted(excluded.items())]
    if len(lines) > _MAX_LISTED_REASONS:
        lines[_MAX_LISTED_REASONS:] = [f"\n  and {len(lines) - _MAX_LISTED_REASONS} more"]
    error_type = RunError if usable_count + transient_count >= min_case_count else InputError
    return error_type(
        f"{source}: too few cases. {usable_count} of its {len(results)} can be used, and at least "
        f"{min_case_count} {'is' if min_case_count == 1 else 'are'} needed. Add cases, or fix these:{''.join(lines)}"
    )
