"""Writing of cases and setups as files that unmodified matRad opens."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from itertools import chain, count
from pathlib import Path
from typing import Any

import numpy as np

from kbp_core.case.matfile import build, contours, dose_grid, read
from kbp_core.case.matfile.build import RECORD_FIELD, RECORD_VERSION, SETTINGS_FIELD, CstRow
from kbp_core.case.matfile.cubes import to_cube, to_stored_indices
from kbp_core.case.matfile.identifiers import remove_identifiers
from kbp_core.domain.case import Case, Structure
from kbp_core.domain.density import resample_to_even_grid
from kbp_core.domain.dose import Solution
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.domain.setup import Setup
from kbp_core.domain.skipped_files import explain_missing_input
from kbp_core.domain.target_names import is_target_name
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image, compute_cell_edges
from kbp_core.matio.storage import open_variables, save_variables, translate_decode_errors
from kbp_core.matio.v5 import Variable
from kbp_core.matio.values import (
    create_cell,
    get_array,
    get_fields,
    get_items,
    get_number,
    get_numbers,
    get_text,
)

_TARGET_KINDS = ("TARGET", "PTV", "CTV", "GTV", "ITV")
_BACKUP_SUFFIX = "_beforeKbp"
_ARC_STEP_DEG = 10
_BEAM_VARIABLES = ("stf", "dij")  # never copied
_PLAN_VARIABLES = ("pln", "resultGUI")


def write_case(path: Path, case: Case) -> None:
    """Write a case, with its plan and dose if present, as a matRad file without objectives.

    Parameters
    ----------
    path
        The output file.
    case
        The case. matRad has no arcs, so an arc is written as static beams; `read_matfile` restores it.

    Raises
    ------
    InputError
        If `case` has no CT, or `path` is one of its source files.
    """
    _check_not_input(path, case)
    if case.ct is None:
        raise InputError(
            f"{path} cannot be written: a matRad file needs a CT. "
            + explain_missing_input(case.diagnostics, "ct", 'Add one, or use `density="water"`.')
        )
    ct = resample_to_even_grid(case.ct)
    rows: list[CstRow] = []
    for i, structure in enumerate(case.structures):
        kind = "TARGET" if structure.kind in _TARGET_KINDS else "OAR"
        rows.append([i, structure.name, kind, build.build_voxel_cell(structure, ct.grid, compact=True)])
        rows[-1] += [
            build.build_structure_properties(i) | build.build_material_field(structure),
            np.empty((0, 0)),
        ]
    variables = {
        "ct": build.build_ct_struct(ct, case.position, compact=True),
        "cst": build.build_cst_cell(rows),
    }
    if case.plan:
        variables["pln"] = _build_past_pln(case, ct.grid)
    if case.dose:
        variables["resultGUI"] = _build_past_result(case, case.dose, ct.grid)
    save_variables(path, variables, compression_level=4)


def write_setup(
    path: Path,
    case: Case,
    setup: Setup,
    solution: Solution | None = None,
    *,
    in_water: bool = False,
    keep_identifiers: bool = False,
    back_up_plan: bool = True,
    settings: str = "",
    notice: str = "",
) -> tuple[str, ...]:
    """Write a case with the beams and objectives of `setup` as a matRad file.

    Parameters
    ----------
    path
        The output file.
    case
        The case. If it was read from a matRad file, that file's other variables are copied.
    setup
        The planning CT, structures, beams and objectives.
    solution
        The fluence and dose to write as `resultGUI`, if any.
    in_water
        Whether to record that the CT of `setup` is water instead of the patient's.
    keep_identifiers
        Whether to copy the source file's patient identifiers.
    back_up_plan
        Whether to keep the source file's `pln` and `resultGUI` under other names.
    settings
        Text to store as `pln.kbp.settings`.
    notice
        Text to store as `resultGUI.kbpNotice`.

    Returns
    -------
    tuple[str, ...]
        A description of each item of the source file that was replaced or removed.

    Raises
    ------
    InputError
        If `path` is a source file of `case`, or the source file has changed since it was read.
    RunError
        If `path` cannot be written.
    """
    _check_not_input(path, case)
    source_path, change_log, identifier_names = case.matrad_file, list[str](), list[str]()
    with ExitStack() as stack:
        variables: dict[str, Any] = (
            dict(stack.enter_context(open_variables(source_path))) if source_path else {}
        )
        is_v73 = bool(variables) and not isinstance(variables["ct"], Variable)
        with translate_decode_errors(source_path) if source_path else nullcontext():
            for name in _BEAM_VARIABLES:
                if variables.pop(name, None) is not None:
                    change_log.append(
                        f"{name}: left out, as it belongs to the earlier beams; matRad recomputes it"
                    )
            if not keep_identifiers:
                variables, identifier_names = remove_identifiers(variables)
            previous_plan = {name: variables.pop(name) for name in _PLAN_VARIABLES if name in variables}
            if back_up_plan:
                variables |= _build_backups(previous_plan, variables, change_log)
            variables |= _merge_anatomy(variables, case, setup, change_log)
            variables["pln"] = _merge_pln(get_fields(previous_plan.get("pln")), setup)
        if in_water:
            variables["ct"][RECORD_FIELD] = {"version": RECORD_VERSION, "water": 1}
        if settings:
            variables["pln"][RECORD_FIELD][SETTINGS_FIELD] = settings
        if solution:
            variables["resultGUI"] = build.build_result_struct(setup, solution, notice)
        if source_path and is_v73:
            variables = _load_v73_variables(source_path, variables, change_log)
        save_variables(path, variables)
    return (*change_log, *(f"{name}: patient identifiers are left out" for name in identifier_names))


def _check_not_input(path: Path, case: Case) -> None:
    for source in filter(None, (*case.files, case.matrad_file)):
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(
                f"{path} is one of the case's own files, which are never changed. Choose another name."
            )


def _build_past_pln(case: Case, grid: Grid) -> dict[str, Any]:
    plan = case.plan
    assert plan is not None
    gantry_deg: Sequence[float] = plan.gantry_deg or (0.0,)
    if plan.arc and not plan.gantry_deg:
        steps_deg = np.linspace(0, plan.arc.span_deg, round(plan.arc.span_deg / _ARC_STEP_DEG) + 1)
        gantry_deg = ((plan.arc.start_deg + steps_deg[steps_deg < 360]) % 360).tolist()
    targets = (s.shape.centre_mm for s in case.structures if s.kind in _TARGET_KINDS and s.shape)
    isocenter_mm = next(chain(plan.isocenters_mm, targets, [(grid.low_mm + grid.high_mm) / 2]))
    pln = build.build_base_pln(plan.fractions or 1, gantry_deg, isocenter_mm)
    pln[RECORD_FIELD] = build.build_plan_record(
        plan.fractions or 1,
        gantry_deg,
        prescriptionGy=plan.prescription_gy,
        past={
            "fractions": plan.fractions or (),
            "gantryDeg": plan.gantry_deg,
            "arcDeg": (plan.arc.start_deg, plan.arc.stop_deg) if plan.arc else (),
            "technique": plan.technique,
            "isocentersMm": np.reshape(plan.isocenters_mm, (-1, 3)).astype(float),
            "irregularities": create_cell(plan.irregularities),
        },
    )
    return pln


def _build_past_result(case: Case, dose: Image, grid: Grid) -> dict[str, Any]:
    fractions = (case.plan and case.plan.fractions) or 1
    cube = build.build_fraction_dose_cube(dose, grid, fractions)
    box_mm = np.array([compute_cell_edges(axis)[[0, -1]] for axis in dose.grid.axes_mm])
    x, y, z = ((a < low) | (a > high) for a, (low, high) in zip(grid.axes_mm, box_mm, strict=True))
    cube[y] = cube[:, x] = cube[:, :, z] = 0
    record = {"version": RECORD_VERSION, "fractions": fractions, "doubt": case.dose_doubt, "boxMm": box_mm}
    return {
        "physicalDose": cube,
        RECORD_FIELD: record,
        dose_grid.DOSE_GRID_FIELD: dose_grid.build_record(dose, fractions),
    }


def _load_v73_variables(path: Path, variables: dict[str, Any], change_log: list[str]) -> dict[str, Any]:
    """Decode the values that come from the v7.3 file `path`, as they cannot be copied byte for byte."""
    from kbp_core.matio import v73

    dropped_names: list[str] = []
    with translate_decode_errors(path):
        variables = {
            name: v73.load_recursively(value, name, dropped_names) for name, value in variables.items()
        }
    change_log += [
        f"{name}: emptied, as a MATLAB object cannot be copied from a v7.3 file"
        for name in dict.fromkeys(dropped_names)
    ]
    return variables


def _build_backups(
    previous_plan: dict[str, Any], variables: dict[str, Any], change_log: list[str]
) -> dict[str, Any]:
    """Return `previous_plan` under its backup names, unless `variables` has the backup of a first push."""
    if any(name + _BACKUP_SUFFIX in variables for name in _PLAN_VARIABLES):
        change_log += [
            f"{name}: the earlier one is left out; the input file still has it" for name in previous_plan
        ]
        return {}
    change_log += [
        f"{name}: the earlier one is kept as {name}{_BACKUP_SUFFIX}, which matRad does not use"
        for name in previous_plan
    ]
    return {name + _BACKUP_SUFFIX: value for name, value in previous_plan.items()}


def _merge_anatomy(
    variables: dict[str, Any], case: Case, setup: Setup, change_log: list[str]
) -> dict[str, Any]:
    """Return `ct` and `cst` for `setup`, with all that can be kept of those in `variables`."""
    previous_ct, previous_rows, is_same_grid = get_fields(variables.get("ct")), [], False
    if case.matrad_file:
        previous_rows = read.read_cst_rows(case.matrad_file, variables["cst"])
        is_same_grid = read.read_layout(case.matrad_file, previous_ct).is_stored_as(setup.ct.grid)
    ct = _merge_ct(previous_ct, case, setup, is_same_grid, change_log)
    rows = _merge_cst_rows(previous_rows, case, setup, is_same_grid, ct["cube"].size, change_log)
    return {"ct": ct, "cst": build.build_cst_cell(rows)}


def _merge_ct(
    previous: dict[str, Any], case: Case, setup: Setup, is_same_grid: bool, change_log: list[str]
) -> dict[str, Any]:
    phases_hu = [setup.ct.values]
    if is_same_grid and setup.ct is case.ct and "cubeHU" in previous:
        cubes = get_items(previous["cubeHU"])
        phases_hu += [get_array(cube).transpose(2, 0, 1) for cube in cubes[1:]]
        shape = to_cube(setup.ct.values).shape
        resolution = dict(zip("xyz", setup.ct.grid.spacing_mm, strict=True))
        ct = {"cubeDim": shape, "resolution": resolution, "numOfCtScen": len(cubes)} | previous
        ct["cubeHU"] = create_cell(cubes)
    else:
        ct = build.build_ct_struct(setup.ct, case.position)
        ct = previous | ct | {name: previous[name] for name in ("dicomInfo",) if name in previous}
        if previous and not is_same_grid:
            ct.pop("cubeIV", None)
            change_log.append("ct: the CT and the structures are resampled to the planning grid")
        elif "cubeHU" in previous:
            change_log.append("ct.cubeHU: replaced by the planning CT")
    ct = build.add_density_cubes(ct, setup, phases_hu)
    if setup.materials.has_user_cube and is_same_grid:
        setup.compute_density((slice(0, 1), slice(None), slice(None)))  # which validates the whole cube
        original_table = {name: previous[name] for name in ("hlut",) if name in previous}
        return ct | original_table | {"cube": create_cell(get_items(previous["cube"])[: len(phases_hu)])}
    if case.has_user_cube:
        ct["cube" + _BACKUP_SUFFIX] = previous["cube"]
        change_log.append(
            f"ct.cube: the earlier one is kept as ct.cube{_BACKUP_SUFFIX}, which matRad does not use"
        )
    elif case.given_density is None and ("cube" in previous or "hlut" in previous):
        change_log.append("ct.cube and ct.hlut: replaced by the densities of the protocol's table")
    return ct


def _merge_pln(previous: dict[str, Any], setup: Setup) -> dict[str, Any]:
    new = build.build_setup_pln(setup)
    pyradplan_fields = {"prescribedDose": setup.prescription.dose_gy, "doseConvention": "per_fraction"}
    new |= {name: value for name, value in pyradplan_fields.items() if name in previous}
    return (
        previous | new | {name: get_fields(previous.get(name)) | new[name] for name in ("propOpt", "propSeq")}
    )


def _merge_cst_rows(
    previous: list[CstRow],
    case: Case,
    setup: Setup,
    is_same_grid: bool,
    phase_count: int,
    change_log: list[str],
) -> list[CstRow]:
    if case.matrad_file and [get_text(row[1]) for row in previous] != [s.name for s in case.structures]:
        raise InputError(f"{case.matrad_file} has changed since it was read. Open the case again.")
    setup_structures, grid = list(dict.fromkeys(setup.structures.values())), setup.ct.grid
    rows: list[CstRow] = []

    def build_row(structure: Structure, name: str) -> CstRow:
        kind, objectives = _build_type_and_objectives(structure, setup)
        label = max((get_number(row[0]) or 0 for row in rows), default=-1) + 1.0
        voxels = build.build_voxel_cell(structure, grid, phase_count)
        settings = build.build_structure_properties(len(rows)) | build.build_material_field(structure)
        return [label, name, kind, voxels, settings, objectives]

    for i, structure in enumerate(case.structures):
        if not previous:
            rows.append(build_row(structure, structure.name))
            if any(structure in (used, *used.parts) for used in setup.dose_structures):
                rows[-1][4] |= contours.build_contour_field(structure.shape)
            continue
        label, _, old_kind, voxels, settings, old_objectives, *extra = previous[i]
        settings = build.build_structure_properties(i) | get_fields(settings)
        if RECORD_FIELD in settings and structure not in setup_structures:
            change_log.append(f"{structure.name}: removed, as it was derived for the earlier objectives")
            continue
        kind, objectives = _build_type_and_objectives(structure, setup)
        changes = [_format_objective(get_fields(objective)) for objective in get_items(old_objectives)]
        if get_text(old_kind) != kind:
            changes.append(f"type {get_text(old_kind)} (now {kind})")
        if (priority := get_number(settings["Priority"])) not in (1, None):
            changes.append(f"priority {priority:g} (now 1)")
        if changes:
            change_log.append(f"{structure.name}: replaced {'; '.join(changes)}")
        if is_same_grid and len(stored := get_items(voxels)) >= phase_count:
            voxels = create_cell([to_stored_indices(get_array(phase)) for phase in stored[:phase_count]])
        else:
            voxels, extra = (
                build.build_voxel_cell(structure, grid, phase_count),
                [],
            )  # the extra ones are cached contours
        rows.append([label, structure.name, kind, voxels, settings | {"Priority": 1}, objectives, *extra])
    for structure in setup_structures:
        if structure not in case.structures:
            names = chain([structure.name], (f"{structure.name} {n}" for n in count(2)))
            existing_names = {row[1] for row in rows}
            rows.append(build_row(structure, next(name for name in names if name not in existing_names)))
            # Hidden, so that matRad's slices and DVHs show the anatomy.
            rows[-1][4] |= {"Visible": 0, RECORD_FIELD: {"version": RECORD_VERSION, "derived": 1}}
    return rows


def _build_type_and_objectives(structure: Structure, setup: Setup) -> tuple[str, np.ndarray]:
    """Return `cst{i,3}` and `cst{i,6}`. A target without objectives stays "TARGET": matRad gives it no beamlets."""
    kind, objectives = build.build_structure_objectives(structure, setup)
    roles = {role for role, other in setup.structures.items() if other is structure}
    if roles:
        is_target = not roles.isdisjoint(TARGET_ROLES)
    else:
        is_target = structure.kind in _TARGET_KINDS or any(
            is_target_name(structure.name, t) for t in TARGET_ROLES
        )
    return "TARGET" if is_target and not objectives.size else kind, objectives


def _format_objective(objective: dict[str, Any]) -> str:
    """An objective or constraint in either of matRad's forms, such as "MaxDVH(50, 20), penalty 300"."""
    kind = get_text(objective.get("className")).rpartition("matRad_")[2] or get_text(objective.get("type"))
    parameters = get_items(objective["parameters"]) if "parameters" in objective else [objective.get("dose")]
    arguments = ", ".join(f"{value:g}" for parameter in parameters for value in get_numbers(parameter))
    if not kind:
        return "an objective stored as a MATLAB object"
    if "DoseConstraints" in get_text(objective.get("className")):
        return f"constraint {kind}({arguments})"
    penalty = get_number(objective.get("penalty"))
    return f"{kind}({arguments})" + ("" if penalty is None else f", penalty {penalty:g}")
