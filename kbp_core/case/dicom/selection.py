"""Selection of one case's files by their references. An ambiguous selection is an error that lists the candidates.

Errors name files. Diagnostics do not, since they are stored and a file name may hold a patient ID.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kbp_core.case.dicom.acquisitions import select_slices
from kbp_core.case.dicom.elements import get_bytes, get_sequence_items, get_string, translate_parse_errors
from kbp_core.case.dicom.scan import DicomFile
from kbp_core.case.redact import FileNote, format_note_for_terminal
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.skipped_files import InputKind, SkipDiagnostic
from kbp_core.errors import InputError

_PLURAL_NAMES = {"CT": "CT series", "RTSTRUCT": "structure sets", "RTPLAN": "plans", "RTDOSE": "doses"}
_INPUT_KINDS: dict[str, InputKind] = {"CT": "ct", "SEG": "structures", "RTPLAN": "plan", "RTDOSE": "dose"}


@dataclass(frozen=True)
class FileSelection:
    structure_set: DicomFile  # an RTSTRUCT; without one, the first SEG or else a CT slice
    segmentations: list[DicomFile]
    ct: list[DicomFile]  # one for each slice
    plans: list[DicomFile]  # one, or the phases of a course
    doses: list[list[DicomFile]]  # to be summed; each has a total dose, its beam doses or both


def select_files(
    paths: Sequence[Path],
    files: list[DicomFile],
    diagnostics: list[Diagnostic],
    *,
    sum_phases: bool = False,
    require_structures: bool = True,
) -> FileSelection:
    """Select the structures among `files`, and the CT series, plans and doses that belong to them."""
    if _filter_by_kind(files, "RTSTRUCT") or (require_structures and not _filter_by_kind(files, "SEG")):
        structure_set = _select_structure_set(paths, files, diagnostics)
    else:
        structure_set = _select_reference_image(files)
    matching, mismatches = [], []
    for file in files:
        if file.kind == "RTSTRUCT":
            continue
        if not _is_same_patient(file, structure_set):
            mismatches.append((file, "another patient"))
        elif file.frame_uid and structure_set.frame_uid and file.frame_uid != structure_set.frame_uid:
            mismatches.append((file, "another frame of reference"))
        else:
            matching.append(file)
    for file, reason in mismatches:
        if file.is_explicit:
            raise InputError(
                f"{file.path} belongs to {reason} than {structure_set.path}. Give the files of one case."
            )
    for kind, reason in dict.fromkeys((file.kind, reason) for file, reason in mismatches):
        excluded = [file for file, file_reason in mismatches if (file.kind, file_reason) == (kind, reason)]
        diagnostics.append(_describe_excluded_files(f"of {reason} than the structure set", excluded))

    plans, doses = _select_course(matching, sum_phases, diagnostics)
    if not plans and not doses:
        plans, doses = _select_single_plan(files, matching, structure_set, diagnostics)
    series = _select_series(_filter_by_kind(matching, "CT"), structure_set, diagnostics)
    selection = FileSelection(
        structure_set,
        _select_segmentations(_filter_by_kind(matching, "SEG"), structure_set, diagnostics),
        select_slices(series, structure_set, diagnostics),
        plans,
        doses,
    )
    # If the structure set has no frame of reference, the other files may still differ from each other.
    selected = (*selection.segmentations, *series, *plans, *(file for group in doses for file in group))
    file_by_frame = {file.frame_uid: file for file in selected if file.frame_uid}
    if len(file_by_frame) > 1:
        raise create_ambiguity_error("frames of reference", list(file_by_frame.values()))
    return selection


def create_ambiguity_error(description: str, files: Sequence[DicomFile]) -> InputError:
    phases_hint = " If they are phases of one course, use `sum_phases=True`." * (description == "plans")
    return InputError(
        f"There are {len(files)} {description}, and no reference settles which is meant: {_format_paths(files)}. "
        f"Name the intended file in addition to the directory, or give only one case's files.{phases_hint}"
    )


def filter_preferred(files: list[DicomFile], *predicates: Callable[[DicomFile], object]) -> list[DicomFile]:
    """Filter `files` by each predicate in turn, skipping a predicate that no file satisfies."""
    for predicate in predicates:
        files = [file for file in files if predicate(file)] or files
    return files


def _format_paths(files: Sequence[DicomFile], max_count: int = 10) -> str:
    suffix = f" and {len(files) - max_count} more" if len(files) > max_count else ""
    return ", ".join(str(file.path) for file in files[:max_count]) + suffix


def _describe_excluded_files(reason: str, files: Sequence[DicomFile]) -> Diagnostic:
    count = f"{len(files)} {files[0].kind} file{'s' * (len(files) > 1)}"
    message = FileNote(f"Left out, as {reason}: {count}.", (file.path for file in files))
    return SkipDiagnostic("files_excluded", "note", message, _INPUT_KINDS[files[0].kind])


def _filter_by_kind(files: list[DicomFile], kind: str) -> list[DicomFile]:
    return [file for file in files if file.kind == kind]


def _is_same_patient(candidate: DicomFile, other: DicomFile) -> bool:
    """Compare patient IDs, or patient names if an ID is blank."""
    for keyword in ("PatientID", "PatientName"):
        first, second = (get_bytes(file.dataset, keyword).rstrip(b"^") for file in (candidate, other))
        if first and second:
            return first == second
    return True


def _require_single(
    selected: list[DicomFile], all_files: list[DicomFile], diagnostics: list[Diagnostic]
) -> DicomFile:
    plural_name = _PLURAL_NAMES[selected[0].kind]
    if len(selected) > 1:
        raise create_ambiguity_error(plural_name, selected)
    if len(all_files) > 1 and not selected[0].is_explicit:
        diagnostics.append(
            Diagnostic(
                "file_selected_by_reference",
                "note",
                FileNote(
                    f"Of {len(all_files)} {plural_name}, the references lead to one.", [selected[0].path]
                ),
            )
        )
    return selected[0]


def _select_structure_set(
    paths: Sequence[Path], files: list[DicomFile], diagnostics: list[Diagnostic]
) -> DicomFile:
    candidates = _filter_by_kind(files, "RTSTRUCT")
    if not candidates:
        locations = ", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else "")
        remedy = "Export the structures too, or give their file beside the others."
        raise InputError(
            " ".join(
                [
                    f"{locations}: there is no DICOM structure set (RTSTRUCT), DICOM SEG or NIfTI mask.",
                    *(format_note_for_terminal(diagnostic.message) for diagnostic in diagnostics),
                    remedy,
                ]
            )
        )
    explicit_files = [file for file in files if file.is_explicit]
    structure_sets = filter_preferred(
        candidates,
        lambda s: s.is_explicit,
        lambda s: all(_is_same_patient(s, file) for file in explicit_files),
    )
    if not all(_is_same_patient(candidate, structure_sets[0]) for candidate in structure_sets):
        raise create_ambiguity_error("structure sets, of more than one patient", structure_sets)
    plan_uids_with_dose = {
        uid
        for dose in filter_preferred(_filter_by_kind(files, "RTDOSE"), lambda d: d.is_explicit)
        for uid in dose.references
    }
    plans = filter_preferred(
        _filter_by_kind(files, "RTPLAN"),
        lambda p: p.is_explicit,
        lambda p: p.uid in plan_uids_with_dose and _filter_by_kind(explicit_files, "RTDOSE"),
    )
    structure_sets = filter_preferred(
        structure_sets, lambda s: any(s.uid in plan.references for plan in plans)
    )
    selected = _require_single(structure_sets, candidates, diagnostics)
    with translate_parse_errors(selected.path):
        rois = get_sequence_items(selected.dataset, "StructureSetROISequence")
        frames = [get_string(roi, "ReferencedFrameOfReferenceUID") for roi in rois]
        if not any(frames):
            frame_items = get_sequence_items(selected.dataset, "ReferencedFrameOfReferenceSequence")
            frames = [get_string(item, "FrameOfReferenceUID") for item in frame_items]
    most_common = Counter(filter(None, frames)).most_common(1)
    return replace(selected, frame_uid=most_common[0][0]) if most_common else selected


def _select_reference_image(files: list[DicomFile]) -> DicomFile:
    """Return the SEG, or else the CT slice, whose patient and frame of reference define the case."""
    candidates = filter_preferred(
        _filter_by_kind(files, "SEG") or _filter_by_kind(files, "CT"), lambda file: file.is_explicit
    )
    first = candidates[0]
    if others := [f for f in candidates if not _is_same_patient(f, first) or f.frame_uid != first.frame_uid]:
        raise create_ambiguity_error("patients or frames of reference", [first, others[0]])
    return first


def _select_segmentations(
    candidates: list[DicomFile], structure_set: DicomFile, diagnostics: list[Diagnostic]
) -> list[DicomFile]:
    """Return the named SEGs. If none is named and there is no RTSTRUCT, return all."""
    selected = [file for file in candidates if file.is_explicit]
    if not selected and structure_set.kind == "SEG":
        selected = candidates
        # Phases of a 4D CT share a frame of reference, but their anatomy differs.
        if len(by_series := {file.references: file for file in selected if file.references}) > 1:
            raise create_ambiguity_error("segmentations, of different series", list(by_series.values()))
    if excluded := [file for file in candidates if file not in selected]:
        reason = "other structures were found (name a segmentation to add it)"
        diagnostics.append(_describe_excluded_files(reason, excluded))
    return selected


def _select_course(
    files: list[DicomFile], sum_phases: bool, diagnostics: list[Diagnostic]
) -> tuple[list[DicomFile], list[list[DicomFile]]]:
    """Return the plans and doses of a course of several phases, or two empty lists if there is none."""
    all_plans, all_doses = _filter_by_kind(files, "RTPLAN"), _filter_by_kind(files, "RTDOSE")
    doses = filter_preferred(all_doses, lambda dose: dose.is_explicit)
    named_plan_uids = {plan.uid for plan in all_plans if plan.is_explicit}
    summed_doses = [
        dose
        for dose in doses
        if len(dose.references) > 1
        and (dose.is_explicit or not named_plan_uids or named_plan_uids == dose.references)
    ]
    if summed_doses:
        phase_uids = summed_doses[0].references
        if others := [dose for dose in doses if not dose.references <= phase_uids]:
            raise create_ambiguity_error("doses", [summed_doses[0], *others])
        plans = [plan for plan in all_plans if plan.uid in phase_uids]
        if len({plan.uid for plan in plans}) < len(plans):
            raise create_ambiguity_error("plans, of which two have one UID", plans)
        if other_plans := [plan for plan in all_plans if plan not in plans]:
            diagnostics.append(_describe_excluded_files("no part of the summed dose", other_plans))
        return plans, [[dose for dose in summed_doses if dose.references == phase_uids]]
    if not sum_phases:
        return [], []
    plans = filter_preferred(
        all_plans,
        lambda plan: plan.is_explicit,
        lambda plan: any(dose.is_explicit and plan.uid in dose.references for dose in doses),
    )
    phase_uids = frozenset(plan.uid for plan in plans) or frozenset().union(*(d.references for d in doses))
    if len(phase_uids) < 2:
        return [], []
    groups = {uid: [dose for dose in doses if dose.references == {uid}] for uid in sorted(phase_uids)}
    if plans_without_dose := [plan for plan in plans if not groups[plan.uid]]:
        raise InputError(
            f"`sum_phases=True` needs the dose of each plan, but there is none for "
            f"{_format_paths(plans_without_dose)}. Add it, or name the plans of the course."
        )
    return plans, list(groups.values())


def _select_single_plan(
    files: list[DicomFile], matching: list[DicomFile], structure_set: DicomFile, diagnostics: list[Diagnostic]
) -> tuple[list[DicomFile], list[list[DicomFile]]]:
    """Select at most one plan and its doses from `matching`, the part of `files` that fits `structure_set`."""
    doses = _filter_by_kind(matching, "RTDOSE")
    if summed_doses := [dose for dose in doses if len(dose.references) > 1]:
        diagnostics.append(_describe_excluded_files("the sum of several plans", summed_doses))
        doses = [dose for dose in doses if dose not in summed_doses]
    other_set_uids = {file.uid for file in _filter_by_kind(files, "RTSTRUCT")} - {structure_set.uid}
    plan = _select_plan(
        _filter_by_kind(matching, "RTPLAN"), structure_set, other_set_uids, doses, diagnostics
    )
    other_plan_uids = {file.uid for file in _filter_by_kind(files, "RTPLAN")} - {plan.uid if plan else ""}
    doses = _select_doses(doses, plan, other_plan_uids, diagnostics)
    return [plan] if plan else [], [doses] if doses else []


def _describe_pairing(description: str, file: DicomFile, partner: str) -> Diagnostic:
    message = FileNote(
        f"No reference ties {description} to {partner}. They were paired because they were given together, "
        "share a patient and do not differ in frame of reference.",
        [file.path],
    )
    return Diagnostic("files_paired_without_reference", "note", message)


def _select_plan(
    candidates: list[DicomFile],
    structure_set: DicomFile,
    other_set_uids: set[str],
    doses: list[DicomFile],
    diagnostics: list[Diagnostic],
) -> DicomFile | None:
    plans = [plan for plan in candidates if plan.is_explicit or not plan.references & other_set_uids]
    if not plans:
        if candidates:
            diagnostics.append(_describe_excluded_files("made on another structure set", candidates))
        return None
    plans = filter_preferred(
        plans,
        lambda plan: plan.is_explicit,
        lambda plan: any(plan.uid in dose.references for dose in doses if dose.is_explicit),
        lambda plan: structure_set.uid in plan.references,
    )
    if all(structure_set.uid in plan.references for plan in plans):
        plans = filter_preferred(plans, lambda plan: any(plan.uid in dose.references for dose in doses))
    plan = _require_single(plans, candidates, diagnostics)
    if structure_set.uid not in plan.references:
        diagnostics.append(_describe_pairing("the plan", plan, "the structure set"))
    return plan


def _select_doses(
    candidates: list[DicomFile],
    plan: DicomFile | None,
    other_plan_uids: set[str],
    diagnostics: list[Diagnostic],
) -> list[DicomFile]:
    def is_plan_dose(dose: DicomFile) -> bool:
        return plan is not None and plan.uid in dose.references

    doses = []
    for dose in filter_preferred(candidates, lambda dose: dose.is_explicit):
        if is_plan_dose(dose) or not dose.references & other_plan_uids:
            doses.append(dose)
        elif dose.is_explicit:
            raise InputError(f"{dose.path} is the dose of another plan than the one read. Give its own plan.")
    doses = filter_preferred(doses, is_plan_dose)
    if candidates and not doses:
        diagnostics.append(_describe_excluded_files("the dose of another plan", candidates))
    if doses and not is_plan_dose(doses[0]):
        if len({dose.references for dose in doses}) > 1:
            raise create_ambiguity_error("doses", doses)
        diagnostics.append(
            _describe_pairing("the dose", doses[0], "the plan" if plan else "the structure set")
        )
    return doses


def _select_series(
    slices: list[DicomFile], structure_set: DicomFile, diagnostics: list[Diagnostic]
) -> list[DicomFile]:
    series: dict[str, list[DicomFile]] = {}
    for file in slices:
        series.setdefault(get_string(file.dataset, "SeriesInstanceUID"), []).append(file)
    if not series:
        return []
    uids = {members[0]: uid for uid, members in series.items()}  # explicitly listed files come first
    first_slices = filter_preferred(
        list(uids), lambda ct: ct.is_explicit, lambda ct: uids[ct] in structure_set.references
    )
    first = _require_single(first_slices, list(uids), diagnostics)
    if structure_set.kind != "CT" and uids[first] not in structure_set.references:
        diagnostics.append(_describe_pairing("the CT series", first, "the structure set"))
    return series[uids[first]]
