"""Clinical goals as the text cells of a goals file, and the writer of such files.

The panel's window imports this module, so it must not import pydantic at module level.
"""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from kbp_core.files import atomic

if TYPE_CHECKING:
    from kbp_core.domain.case import Structure
    from kbp_core.evaluation.goals import ClinicalGoal
    from kbp_core.protocols.patient import Patient

_INDEX_NOTATIONS = {"d2cm_pct": "D2cm[%]", "spill105_pct": "Spill105%[%]"}
_METRIC_NAME = re.compile(
    r"(?:eqd2_(?P<alpha_beta>[\d.]+)_)?(?P<kind>[a-z]+)(?P<number>-?[\d.]+)?(?P<input>cc|pct|gy)?(?:_(?P<output>\w+))?"
)
_UNITS = {"gy": "Gy", "pct": "%", "cc": "cc"}
_FORMULA_PREFIXES = ("=", "+", "-", "@")  # a spreadsheet evaluates a cell that starts with one


@dataclass(frozen=True)
class GoalCells:
    """One row of a goals file. The field names are its headings."""

    structure: str
    metric: str
    goal: str
    variation: str = ""
    priority: str = ""
    points: str = ""
    source: str = ""


def write_goal_file(path: Path, rows: Iterable[GoalCells]) -> None:
    """Write a goals file atomically. `read_goal_table` validates it.

    Parameters
    ----------
    path
        The CSV file to create or replace.
    rows
        The goals. The row at index i is on line i + 2.
    """
    with atomic(path) as temporary_path, temporary_path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(field.name for field in fields(GoalCells))
        for row in rows:
            cells = astuple(replace(row, goal=row.goal.replace("≤", "<=").replace("≥", ">=")))
            writer.writerow("'" * cell.startswith(_FORMULA_PREFIXES) + cell for cell in cells)


def list_goal_cells(patient: Patient) -> list[GoalCells]:
    """Restate each of `patient.goals` for the patient's prescription and target volume.

    Parameters
    ----------
    patient
        The case, matched to a protocol.

    Returns
    -------
    list[GoalCells]
        Rows that, as a goals file, state the same goals. A goal that was stated for another prescription has
        the converted dose that the optimiser aims at, rounded to 0.1 Gy towards the stricter side.
    """
    rows = []
    for index, goal in enumerate(patient.goals):
        if index in patient.inapplicable_goal_indices:
            goal = _round_goal_dose(patient.planning_goals[index])
        limit, variation = (f"{goal.get_limit(patient.dose_scale, minor=minor):g}" for minor in (False, True))
        rows.append(
            GoalCells(
                _get_structure_cell(patient, goal.role),
                format_notation(goal.metric),
                f"{goal.relation} {limit}",
                "any" if goal.optimal else "" if goal.minor is None else variation,
                str(goal.priority or ""),
                f"{goal.points:g}" if goal.points else "",
                goal.source,
            )
        )
    return rows


def format_notation(metric_name: str) -> str:
    """Return a metric's name in the notation of TG-263.

    Examples
    --------
    >>> [format_notation(name) for name in ("v20_pct", "d0.03cc_gy", "eqd2_3_d2cc_gy", "ci95pct")]
    ['V20Gy[%]', 'D0.03cc[Gy]', 'D2cc(3)[EQD2Gy]', 'CI95%']
    """
    if metric_name in _INDEX_NOTATIONS or not (parts := _METRIC_NAME.fullmatch(metric_name)):
        return _INDEX_NOTATIONS.get(metric_name, metric_name)
    kind, number, input_unit = parts["kind"], parts["number"] or "", _UNITS.get(parts["input"], "")
    if not parts["output"]:
        return f"{kind.upper()}{number}{input_unit}"
    if kind == "geud":
        stem = f"gEUD(a={number})"
    elif number:
        stem = f"{kind.upper()}{number}{input_unit or ('%' if kind.startswith('d') else 'Gy')}"
    else:
        stem = kind.capitalize()
    if parts["alpha_beta"]:
        return f"{stem}({parts['alpha_beta']})[{_UNITS[parts['output']]}]".replace("Gy", "EQD2Gy")
    return f"{stem}[{_UNITS[parts['output']]}]"


def _round_goal_dose(goal: ClinicalGoal) -> ClinicalGoal:
    def round_dose_gy(dose_gy: float) -> float:
        return (math.ceil if goal.is_coverage else math.floor)(round(10 * dose_gy, 6)) / 10

    if goal.parsed_metric.is_dose:
        return goal.map_bounds(round_dose_gy)
    return goal.model_copy(update={"metric": goal.parsed_metric.convert_name(round_dose_gy)})


def get_structure_key(structures: Sequence[Structure], structure: Structure) -> str:
    """Return the name of one of `structures`, or its number, as in "#3", if the name would be misread."""
    from kbp_core.protocols.unions import format_structure_numbers

    name = structure.name
    is_readable = name and name == name.strip() and not name.startswith(("#", *_FORMULA_PREFIXES))
    is_unique = sum(other.name == name for other in structures) == 1 and not structure.parts
    return name if is_readable and is_unique else format_structure_numbers(structures, structure)


def _get_structure_cell(patient: Patient, role: str) -> str:
    """Return the key of the role's contour. A role that is derived, or has no contour, names itself."""
    structure = patient.contoured_structures.get(role)
    if structure is None or role in patient.protocol.structures.derived:
        return patient.protocol.structures.named.get(role, role) if structure is None else role
    return get_structure_key(patient.case.structures, structure)
