"""Reading of the dose in a matRad file's `resultGUI`."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kbp_core.case.matfile import dose_grid
from kbp_core.case.matfile.build import RECORD_FIELD
from kbp_core.case.matfile.cubes import CubeLayout
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import PastPlan
from kbp_core.domain.fraction_dose import describe_dose_extent, infer_dose_extent
from kbp_core.domain.skipped_files import SkipDiagnostic
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid, Image
from kbp_core.matio.storage import translate_decode_errors
from kbp_core.matio.v5 import Variable
from kbp_core.matio.values import LazyValue, get_array, get_fields, get_number, get_text

_MAX_DOSE_GY = 1e6
_IMPORT_FIELD = "doseMetaInfo"  # matRad's DICOM import stores each cube's header in it
# That import appends the instance number, and a counter to a repeated name.
_TOTAL_DOSE = re.compile(r"physicalDose(_\d+){0,2}")
_BEAM_DOSE = re.compile(r"physicalDose(?:_\d+)?_beam(\d+)(?:_\d+)?")
_OTHER_CUBE = re.compile("RBE|LET|BED|effect|physicalDose|doseToWater")
_NO_DOSE = "No dose was read: resultGUI has {}. Store the plan's total as resultGUI.physicalDose."


class MatfileDose(NamedTuple):
    image: Image | None = None
    caveat: str = ""  # why the values may not be the total dose in Gy
    needs_fractions: bool = False  # see `Case.dose_needs_fractions`


def read_dose(
    path: Path,
    result: LazyValue | None,
    layout: CubeLayout,
    plan: PastPlan | None,
    diagnostics: list[Diagnostic],
    *,
    is_total: bool = False,
) -> MatfileDose:
    """Read the course's dose. `is_total` means that the file says so of its cubes, as pyRadPlan's may."""
    names = result.get_field_names() if result else []
    if not (cube_names := _select_cubes(names, plan, diagnostics)):
        return MatfileDose()
    source: Any = result
    if isinstance(result, Variable) and RECORD_FIELD not in names and _IMPORT_FIELD not in names:
        result.preload()  # large if it has a cube for each beam: decompress it only if the dose is used
    else:
        source = get_fields(result)
        source |= {name: get_array(source[name]) for name in cube_names}
        source[dose_grid.DOSE_GRID_FIELD] = {
            k: get_array(v) for k, v in get_fields(source.get(dose_grid.DOSE_GRID_FIELD)).items()
        }
    loaded_fields = source if isinstance(source, dict) else {}
    record = get_fields(loaded_fields.get(RECORD_FIELD))
    fractions = int(get_number(record.get("fractions")) or (plan and plan.fractions) or 0)
    factor, caveat = fractions or 1, get_text(record.get("doubt"))

    def load_stored_cube() -> np.ndarray:
        with translate_decode_errors(path):
            fields, total = get_fields(source), None
            for name in cube_names:
                cube = get_array(fields[name])
                max_gy = _MAX_DOSE_GY / (fractions or 1)
                if cube.shape != layout.cube_shape or not (-max_gy < cube.min() and cube.max() < max_gy):
                    raise InputError(
                        f"{path}: resultGUI.{name} is not a dose for each voxel of the CT. "
                        "Compute the dose again in matRad, or save the case without resultGUI."
                    )
                total = cube if total is None else np.add(total, cube, dtype=float)
        return np.asarray(total)

    header = get_fields(get_fields(loaded_fields.get(_IMPORT_FIELD)).get(cube_names[0]))
    summation_type = get_text(header.get("DoseSummationType")).strip().upper()
    if is_total:
        factor = 1
        message = "pln.doseConvention is 'total', so the stored dose is read as the whole course's."
        diagnostics.append(Diagnostic("dose_is_whole_course", "note", message))
    elif not fractions:
        caveat = (
            "The dose may be one fraction's, as matRad stores it, and the file does not give the number of "
            "fractions."
        )
    elif header and fractions > 1:
        # The import divides only PLAN and BEAM doses by the fractions, and only if it has read the plan.
        max_gy = float(load_stored_cube().max())
        extent = infer_dose_extent(max_gy, fractions, plan.prescription_gy if plan else None)
        if extent == "course":
            factor = 1
            diagnostics.append(describe_dose_extent(extent, max_gy, fractions))
        elif extent is None and summation_type not in ("PLAN", "BEAM"):
            factor = 1
            caveat = (
                f"matRad imported the dose tagged {summation_type!r}, which may be one fraction's or the whole "
                "course's."
            )
    needs_fractions = bool(caveat) and not record
    box_mm = get_array(record["boxMm"]) if record else np.tile([-np.inf, np.inf], (3, 1))
    x, y, z = (
        slice(np.searchsorted(axis, low), np.searchsorted(axis, high, side="right"))
        for axis, (low, high) in zip(layout.grid.axes_mm, box_mm, strict=True)
    )

    def load_values_gy() -> np.ndarray:
        return (layout.to_patient_order(load_stored_cube())[z, y, x] * float(factor)).astype(
            np.float32, order="C"
        )

    grid = layout.grid
    ct_grid_dose = Image(Grid(grid.x_mm[x], grid.y_mm[y], grid.z_mm[z]), load_values_gy)

    def load_calculation_grid_dose() -> Image:
        with translate_decode_errors(path):
            return dose_grid.read_record(
                get_fields(source)[dose_grid.DOSE_GRID_FIELD], ct_grid_dose, float(factor)
            )

    image = (
        dose_grid.DeferredImage(load_calculation_grid_dose)
        if dose_grid.DOSE_GRID_FIELD in names
        else ct_grid_dose
    )
    return MatfileDose(image, caveat, needs_fractions)


def _select_cubes(names: list[str], plan: PastPlan | None, diagnostics: list[Diagnostic]) -> list[str]:
    """Return the field of the total dose, else that of each beam's dose, else [] with a diagnostic."""
    totals = ["physicalDose"] if "physicalDose" in names else list(filter(_TOTAL_DOSE.fullmatch, names))
    if len(totals) == 1:
        return totals
    beams = {name: int(match[1]) for name in names if (match := _BEAM_DOSE.fullmatch(name))}
    beam_count = len(plan.gantry_deg) if plan else 0
    if beams and not totals:
        if sorted(beams.values()) == list(range(1, (beam_count or len(beams)) + 1)):
            message = f"The dose is the sum of {len(beams)} beam doses."
            message += " The file has no plan to show that these are all its beams." * (not beam_count)
            diagnostics.append(Diagnostic("beam_doses_summed", "note", message))
            return list(beams)
        cause = f"the doses of beams {sorted(beams.values())}, not one for each beam of the plan"
        diagnostics.append(SkipDiagnostic("beam_doses_incomplete", "note", _NO_DOSE.format(cause), "dose"))
    elif unused := totals or list(filter(_OTHER_CUBE.match, names)):
        cause = f"{'several doses' if totals else 'only other cubes'} ({', '.join(unused[:5])})"
        diagnostics.append(SkipDiagnostic("dose_cubes_unused", "note", _NO_DOSE.format(cause), "dose"))
    return []
