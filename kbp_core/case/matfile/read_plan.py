"""Reading of a matRad file's plan."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kbp_core.case.matfile.build import RECORD_FIELD
from kbp_core.diagnostics import Diagnostic
from kbp_core.domain import sector
from kbp_core.domain.case import Arc, PastPlan
from kbp_core.domain.fraction_dose import MIN_FRACTION_GY
from kbp_core.errors import InputError
from kbp_core.geometry.grid import Grid
from kbp_core.matio.values import (
    LazyValue,
    get_array,
    get_fields,
    get_items,
    get_number,
    get_numbers,
    get_text,
)

_PYRADPLAN_DEFAULT_GY = 60.0
_Point = tuple[float, float, float]


def read_plan(
    path: Path, pln: dict[str, Any], position: str, grid: Grid, diagnostics: list[Diagnostic]
) -> PastPlan | None:
    if not pln:
        return None
    steering = get_fields(pln.get("propStf")) or pln  # early versions had the beams in `pln` itself
    gantry_deg, couch_deg = (get_numbers(steering.get(name)) for name in ("gantryAngles", "couchAngles"))
    fractions = get_number(pln.get("numOfFractions"))
    if not np.isfinite(gantry_deg).all() or (fractions is not None and (fractions < 1 or fractions % 1)):
        raise InputError(
            f"{path}: pln needs numbers for angles, and a whole number of fractions. Correct it in matRad."
        )
    record = get_fields(pln.get(RECORD_FIELD))
    if not np.array_equal(get_numbers(record.get("madeFor")), [fractions or 0, *gantry_deg]):
        record = {}  # the plan has been edited in matRad since
    prescription_gy = get_number(record.get("prescriptionGy"))
    if plan_fields := get_fields(record.get("past")):
        return replace(_read_recorded_plan(plan_fields), prescription_gy=prescription_gy)
    if fractions is None:
        message = "pln has no numOfFractions, so that of `prescription` or of the protocol is assumed."
        diagnostics.append(Diagnostic("plan_fractions_missing", "note", message))
    prescription_gy = prescription_gy or _read_prescribed_dose_gy(pln, fractions, diagnostics)
    angles_deg = tuple((gantry_deg % 360).tolist())
    isocenters_mm = _convert_isocenters_mm(_read_points_mm(steering.get("isoCenter")), pln, grid, diagnostics)
    technique, arc, irregularities = sector.find_static_sector(angles_deg)
    flags = {
        sector.NON_COPLANAR: np.any(np.abs((couch_deg + 180) % 360 - 180) > 1),
        sector.SEVERAL_ISOCENTRES: len(isocenters_mm) > 1,
        sector.NOT_SUPINE: position != "HFS",
        sector.NOT_PHOTONS: get_text(pln.get("radiationMode")) not in ("", "photons"),
    }
    return PastPlan(
        fractions=int(fractions) if fractions else None,
        prescription_gy=prescription_gy,
        gantry_deg=angles_deg,
        arc=arc,
        technique=technique,
        isocenters_mm=isocenters_mm,
        irregularities=(*irregularities, *(flag for flag, is_set in flags.items() if is_set)),
    )


def _read_prescribed_dose_gy(
    pln: dict[str, Any], fractions: float | None, diagnostics: list[Diagnostic]
) -> float | None:
    """Return pyRadPlan's `prescribedDose` as the course's dose, unless it is the default or is too low."""
    if (dose_gy := get_number(pln.get("prescribedDose"))) is None:
        return None
    if dose_gy == _PYRADPLAN_DEFAULT_GY:
        cause = "pyRadPlan writes that value if none was set"
    elif dose_gy < MIN_FRACTION_GY * (fractions or 1):
        cause = "it is too low for the whole course"
    else:
        message = f"pln.prescribedDose, {dose_gy:g} Gy, is taken as the prescription of the whole course."
        diagnostics.append(Diagnostic("prescribed_dose_used", "note", message))
        return dose_gy
    message = f"pln.prescribedDose, {dose_gy:g} Gy, is not taken as the prescription: {cause}."
    diagnostics.append(Diagnostic("prescribed_dose_ignored", "note", message))
    return None


def _convert_isocenters_mm(
    stored_mm: tuple[_Point, ...], pln: dict[str, Any], grid: Grid, diagnostics: list[Diagnostic]
) -> tuple[_Point, ...]:
    """Return patient coordinates. matRad 2 stores cube coordinates: the 1-based voxel index times the spacing.

    A file does not state its version. The reading that lies in the CT decides, and else the fields of `pln`.
    """
    if not stored_mm or RECORD_FIELD in pln:
        return stored_mm
    converted_mm = np.array(stored_mm) + grid.low_mm - grid.spacing_mm
    low_mm, high_mm = grid.low_mm - grid.spacing_mm / 2, grid.high_mm + grid.spacing_mm / 2
    is_stored_inside, is_converted_inside = (
        bool(np.all((low_mm <= points_mm) & (points_mm <= high_mm)))
        for points_mm in (stored_mm, converted_mm)
    )
    has_version_2_fields = "bioModel" not in pln and (
        "bioOptimization" in pln | get_fields(pln.get("propOpt")) or "bioParam" in pln
    )
    if not is_converted_inside or (is_stored_inside and not has_version_2_fields):
        return stored_mm
    evidence = (
        "pln has that version's fields" if has_version_2_fields else "it would lie outside the CT otherwise"
    )
    message = f"The isocentre is read in the cube coordinates of matRad 2, as {evidence}."
    diagnostics.append(Diagnostic("isocenter_in_cube_coordinates", "note", message))
    return _read_points_mm(converted_mm)


def read_radiation_type(pln: dict[str, Any], plan: PastPlan | None, result: LazyValue | None) -> str:
    """Return `Case.radiation_type`. Without a `pln`, a particle dose shows in its RBE or LET cubes."""
    mode = get_text(pln.get("radiationMode"))
    if mode not in ("", "photons"):
        return mode
    has_particle_cubes = (
        not mode and result and any(re.match("RBE|LET", name) for name in result.get_field_names())
    )
    return (
        sector.NOT_PHOTONS
        if has_particle_cubes or (plan and sector.NOT_PHOTONS in plan.irregularities)
        else ""
    )


def _read_points_mm(value: Any) -> tuple[_Point, ...]:
    points = get_array(value).astype(float)
    rows = points.reshape(-1, 3) if points.size % 3 == 0 else np.empty((0, 3))
    return tuple(dict.fromkeys((x, y, z) for x, y, z in rows[np.isfinite(rows).all(axis=1)].tolist()))


def _read_recorded_plan(plan_fields: dict[str, Any]) -> PastPlan:
    fractions, arc_deg = get_number(plan_fields["fractions"]), get_numbers(plan_fields["arcDeg"]).tolist()
    return PastPlan(
        fractions=int(fractions) if fractions else None,
        gantry_deg=tuple(get_numbers(plan_fields["gantryDeg"]).tolist()),
        arc=Arc(*arc_deg) if arc_deg else None,
        technique=get_text(plan_fields["technique"]),
        isocenters_mm=_read_points_mm(plan_fields["isocentersMm"]),
        irregularities=tuple(map(get_text, get_items(plan_fields["irregularities"]))),
    )
