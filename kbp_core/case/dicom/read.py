"""Reading of DICOM-RT files as a `Case`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydicom import uid

from kbp_core import limits
from kbp_core.case.dicom.ct import read_ct
from kbp_core.case.dicom.dose import read_dose
from kbp_core.case.dicom.elements import get_sequence_items, get_string, translate_parse_errors
from kbp_core.case.dicom.exported import filter_exports, find_original_ct
from kbp_core.case.dicom.plan import read_plan
from kbp_core.case.dicom.scan import DicomFile, scan_files
from kbp_core.case.dicom.segmentation import read_segments
from kbp_core.case.dicom.selection import select_files
from kbp_core.case.dicom.structures import read_structures
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Case


def read_dicom(paths: Sequence[Path], *, sum_phases: bool = False, require_structures: bool = True) -> Case:
    """Read one case: a structure set or segmentations, with its CT, plan and dose if they are present.

    Parameters
    ----------
    paths
        Files, and directories to search recursively. A listed file has priority over one in a directory.
    sum_phases
        Whether several plans, each with its own dose, are the phases of one course.
    require_structures
        If False, a CT without structures is a case too.

    Returns
    -------
    Case
        Its shapes and pixels load on first use. Its `diagnostics` report the files that were paired or
        excluded, and any caveat about the dose.

    Raises
    ------
    InputError
        If the files are corrupt, ambiguous or exceed the size limits. Deferred loads raise it too.
    """
    diagnostics: list[Diagnostic] = []
    files = filter_exports(paths, scan_files(paths, diagnostics), diagnostics)
    selection = select_files(
        paths, files, diagnostics, sum_phases=sum_phases, require_structures=require_structures
    )
    if not selection.ct:
        selection = replace(selection, ct=find_original_ct(selection.structure_set, diagnostics))
    ct, scanned_position = read_ct(selection.ct, diagnostics) if selection.ct else (None, "HFS")
    ct_z_mm, structure_set = ct.grid.z_mm if ct else None, selection.structure_set
    structures = (
        read_structures(structure_set, ct_z_mm, diagnostics) if structure_set.kind == "RTSTRUCT" else ()
    )
    for segmentation in selection.segmentations:
        structures += read_segments(segmentation, ct_z_mm, diagnostics)
        limits.check_limit(segmentation.path, len(structures), limits.STRUCTURES)
    dose_files = [file for group in selection.doses for file in group]
    phase_count = max(1, len(selection.doses), *(len(file.references) for file in dose_files))
    plan = read_plan(selection.plans, phase_count, scanned_position, diagnostics) if selection.plans else None
    position = plan.position if plan else scanned_position
    if ct and position != scanned_position:
        diagnostics.append(
            Diagnostic(
                "position_mismatch",
                "note",
                f"The patient was scanned {scanned_position} but planned {position}.",
            )
        )
    dose = read_dose(selection.doses, plan.phases if plan else {}, diagnostics)
    if dose and dose.caveat:
        diagnostics.append(
            Diagnostic("dose_units_uncertain", "note", f"{dose.caveat} It is shown as stored.")
        )
    source_files = (
        structure_set,
        *selection.plans,
        *(dose.files if dose else ()),
        *selection.segmentations,
        *selection.ct,
    )
    return Case(
        structures,
        ct=ct,
        plan=plan.past_plan if plan else None,
        dose=dose.image if dose else None,
        dose_doubt=dose.caveat if dose else "",
        position=position,
        diagnostics=tuple(dict.fromkeys(diagnostics)),
        files=tuple(dict.fromkeys(file.path for file in source_files)),
        dicom_files=(structure_set.path, *dict.fromkeys(file.path for file in selection.ct)),
        position_assumed=not ((plan and plan.has_explicit_position) or (ct and position == scanned_position)),
        dose_in_water=bool(dose and dose.in_water),
        radiation_type=(plan and plan.radiation_type)
        or "ion" * any(map(_has_ion_plan_reference, dose_files)),
        dose_needs_fractions=bool(dose and dose.needs_fractions),
        phase_count=phase_count,
    )


def _has_ion_plan_reference(dose: DicomFile) -> bool:
    with translate_parse_errors(dose.path):
        plans = get_sequence_items(dose.dataset, "ReferencedRTPlanSequence")
        return any(get_string(plan, "ReferencedSOPClassUID") == uid.RTIonPlanStorage for plan in plans)
