"""The public function `compare`."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kbp_core.case.read import read_case
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.roles import format_role
from kbp_core.errors import InputError
from kbp_core.evaluation.comparison import PlanComparison, PlanSummary
from kbp_core.planning.compare import (
    Anatomy,
    ComparisonResult,
    describe_anatomy,
    require_same_patient,
    summarize_scorecard,
)
from kbp_core.planning.options import FilePath, PlanOptions
from kbp_core.planning.score_case import score_goals
from kbp_core.protocols.schema import Protocol
from kbp_plugin.api.report_file import check_report
from kbp_plugin.reports import write_text
from kbp_plugin.results.file_names import CASES_DIRECTORY, PLAN_FILE, RESULT_FILE
from kbp_plugin.results.score_directory import SCORE_FILE

_MAX_LISTED_NAMES = 5
_STORED_KEYS = {"goals", "metrics", "prescription", "roles"}


class _ComparedPlan(NamedTuple):
    summary: PlanSummary
    anatomy: Anatomy
    prescription: str
    diagnostics: tuple[Diagnostic, ...] = ()


def compare(
    first: FilePath,
    second: FilePath,
    *,
    report: FilePath | None = None,
    force: bool = False,
    site: str | None = None,
    protocol: FilePath | Protocol | None = None,
    prescription: str | Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    sum_phases: bool = False,
    goals: FilePath | None = None,
    targets: Mapping[str, float] | None = None,
) -> ComparisonResult:
    """Compare two plans of one patient, or the plans of one cohort in two result directories.

    Parameters
    ----------
    first, second
        Each a plan's output directory or a case with a dose; or each the output directory of `batch` or
        `score_cohort`, whose cases are paired by name. Differences are `second` minus `first`.
    report
        An HTML file to write.
    force
        Whether to overwrite a `report` that is not an output of an earlier call.
    site, protocol, prescription, mapping, sum_phases, goals, targets
        As for `score`, for both plans of one patient. By default those that a plan's directory records.

    Returns
    -------
    ComparisonResult
        Each patient's comparison and, for cohorts, the paired statistics.

    Raises
    ------
    InputError
        If a pair is of different patients, nothing can be paired, or as for `score`.
    """
    paths = Path(first), Path(second)
    options = PlanOptions(
        site=site,
        protocol=protocol,
        prescription=prescription,
        mapping=mapping,
        sum_phases=sum_phases,
        goals=goals,
        targets=targets,
    )
    check_report(report, force=force, inputs=[*paths, *options.list_input_files()])
    overrides = {
        name: v for name, v in options.get_values("case", "goals").items() if v and name != "density"
    }
    first_is_cohort, second_is_cohort = ((path / CASES_DIRECTORY).is_dir() for path in paths)
    if first_is_cohort != second_is_cohort:
        raise InputError(
            f"{paths[second_is_cohort]} holds a cohort's results, and {paths[first_is_cohort]} does not. "
            "Give two result directories, or two plans. For past plans, score their cohort first."
        )
    if first_is_cohort and overrides:
        raise InputError(
            f"`{next(iter(overrides))}` does not apply to result directories, which are compared as they were scored."
        )
    result = _compare_cohorts(paths) if first_is_cohort else _compare_cases(paths, overrides)
    if report:
        from kbp_plugin.reports.comparison import render_comparison_report

        write_text(Path(report), render_comparison_report(result))
    return result


def _compare_cases(paths: tuple[Path, Path], overrides: Mapping[str, Any]) -> ComparisonResult:
    contents = [_read_result(path / RESULT_FILE) if (path / RESULT_FILE).is_file() else {} for path in paths]
    stored_options = [content.get("source", {}).get("options") for content in contents]
    default_options: dict[str, Any] = next(filter(None, stored_options), {})
    plans = [
        _load_plan(
            path,
            content,
            replace(PlanOptions.from_json(recorded_options or default_options), **overrides),
            overrides,
        )
        for path, content, recorded_options in zip(paths, contents, stored_options, strict=True)
    ]
    try:
        comparison, diagnostics = _pair_plans(*plans)
    except InputError as error:
        raise InputError(f"{paths[0]} and {paths[1]}: {error}") from None
    diagnostics += [
        replace(diagnostic, message=f"{label}: {diagnostic.message}")
        for label, plan in zip("AB", plans, strict=True)
        for diagnostic in plan.diagnostics
    ]
    return ComparisonResult(_get_names(paths), {"": comparison}, False, tuple(diagnostics))


def _load_plan(
    path: Path, content: Mapping[str, Any], options: PlanOptions, overrides: Mapping[str, Any]
) -> _ComparedPlan:
    """Score the plan at `path`. Without `overrides`, the values in its `result.json`, `content`, take precedence."""
    from kbp_core.case.dicom.monitor_units import read_monitor_units

    case = read_case(path / PLAN_FILE if content else path, sum_phases=options.sum_phases)
    prescription, fractions = options.parse_prescription(), case.plan and case.plan.fractions
    if (
        not (content or "prescription" in overrides)
        and prescription
        and fractions not in (None, prescription.fractions)
    ):
        options = replace(
            options, prescription=None
        )  # it is the other plan's course, whose limits do not apply
    scored = score_goals(case, options)
    patient, stored = scored.patient, _summarize_result(content) if content else None
    monitor_units = stored.monitor_units if stored else read_monitor_units(patient.case)
    summary = summarize_scorecard(patient, scored.scorecard, monitor_units)
    diagnostics = [d for d in scored.diagnostics if d.needs_review and not d.code.startswith("goals_")]
    if stored and not overrides:
        metrics = {
            role: {**summary.metrics.get(role, {}), **values} for role, values in stored.metrics.items()
        }
        summary = replace(summary, goals=stored.goals, metrics=metrics)
    anatomy = content.get("anatomy") or describe_anatomy(patient.contoured_structures)
    return _ComparedPlan(summary, anatomy, str(patient.prescription), tuple(diagnostics))


def _compare_cohorts(paths: tuple[Path, Path]) -> ComparisonResult:
    first_files, second_files = (_list_result_files(path) for path in paths)
    comparisons, names_by_diagnostic, mismatches = {}, dict[Diagnostic, list[str]](), {}
    for key in (key for key in first_files if key in second_files):
        files = first_files[key], second_files[key]
        contents = [_read_result(file) for file in files]
        name, plans = contents[0].get("case", key), list(map(_restore_plan, files, contents))
        try:
            comparisons[name], diagnostics = _pair_plans(*plans)
        except InputError as error:
            mismatches[name] = str(error)
            continue
        for diagnostic in diagnostics:
            names_by_diagnostic.setdefault(diagnostic, []).append(name)
    if mismatches:
        name, reason = next(iter(mismatches.items()))
        raise InputError(
            f"{paths[0]} and {paths[1]} are not of one cohort, as these cases differ: {_format_names(mismatches)}. "
            f"{name}: {reason}"
        )
    if not comparisons:
        raise InputError(f"{paths[0]} and {paths[1]} have no case name in common, so nothing can be paired.")
    diagnostics = [
        replace(diagnostic, message=f"{_format_names(names)}: {diagnostic.message}")
        for diagnostic, names in names_by_diagnostic.items()
    ]
    unpaired = tuple(sorted(first_files.keys() ^ second_files.keys()))
    if unpaired:
        message = f"Left out, as only one directory has a plan for them: {_format_names(unpaired)}."
        diagnostics.insert(0, Diagnostic("cases_not_paired", "review", message))
    return ComparisonResult(_get_names(paths), comparisons, True, tuple(diagnostics), unpaired)


def _pair_plans(first: _ComparedPlan, second: _ComparedPlan) -> tuple[PlanComparison, list[Diagnostic]]:
    comparison, diagnostics = PlanComparison(first.summary, second.summary), []
    if roles := require_same_patient(first.anatomy, second.anatomy):
        message = f"The two plans have different contours of: {', '.join(map(format_role, roles))}."
        diagnostics.append(Diagnostic("compared_contours_differ", "review", message))
    if first.prescription != second.prescription:
        message = f"The prescriptions differ: {first.prescription} and {second.prescription}."
        diagnostics.append(Diagnostic("compared_prescriptions_differ", "review", message))
    if count := comparison.unpaired_goal_count:
        message = f"The plans were judged by different goals. Left out, as only one plan has them: {count}."
        diagnostics.append(Diagnostic("compared_goals_differ", "review", message))
    return comparison, diagnostics


def _list_result_files(directory: Path) -> dict[str, Path]:
    """Map the name of each case's directory to its `result.json` or `score.json`."""
    files = (
        file for name in (SCORE_FILE, RESULT_FILE) for file in directory.glob(f"{CASES_DIRECTORY}/*/{name}")
    )
    return {file.parent.name: file for file in sorted(files)}


def _read_result(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}). Plan or score the case again.") from None
    if not (isinstance(content, dict) and content.keys() >= _STORED_KEYS):
        raise InputError(f"{path} holds no scored dose. Plan the case without `predict_only`.")
    return content


def _summarize_result(content: Mapping[str, Any]) -> PlanSummary:
    monitor_units = content.get("delivery", content).get("monitor_units")
    return PlanSummary(content["goals"], content["metrics"], monitor_units=monitor_units)


def _restore_plan(path: Path, content: Mapping[str, Any]) -> _ComparedPlan:
    anatomy = content.get("anatomy") or describe_anatomy(
        dict(_read_structures(path.with_name(PLAN_FILE), content))
    )
    prescription = Prescription(content["prescription"]["dose_gy"], content["prescription"]["fractions"])
    return _ComparedPlan(_summarize_result(content), anatomy, str(prescription))


def _read_structures(plan_file: Path, content: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the structures by role, for a result of a release up to 0.3.0, which records no anatomy."""
    by_name = {structure.name: structure for structure in read_case(plan_file).structures}
    yield from ((role, by_name[name]) for role, name in content["roles"].items() if name in by_name)


def _get_names(paths: tuple[Path, Path]) -> tuple[str, str]:
    """Return the paths as given, but a DICOM file's directory, since the file's name may hold a patient's ID."""
    first, second = (str(p if p.is_dir() or p.suffix.lower() == ".mat" else p.parent) for p in paths)
    return first, second


def _format_names(names: Iterable[str]) -> str:
    names = list(names)
    overflow_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {overflow_count} more" * (overflow_count > 0)
