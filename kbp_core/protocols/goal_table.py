"""The reader of goals files: CSV tables of clinical goals in TG-263 notation."""

import difflib
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from kbp_core.csv_table import read_csv_table
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh_metrics import Metric
from kbp_core.evaluation.goals import ClinicalGoal
from kbp_core.evaluation.metrics import parse_metric

MAX_BYTES, MAX_GOALS, MAX_CELL_LENGTH = 1_000_000, 500, 1000
_REQUIRED_COLUMNS = ("structure", "metric", "goal")
_COLUMNS = (*_REQUIRED_COLUMNS, "variation", "priority", "points", "source")
_SYNONYMS = {
    "roi": "structure", "organ": "structure", "structure name": "structure", "constraint": "goal",
    "acceptable variation": "variation",
}  # fmt: skip
_NOTE_HEADING = re.compile(r"|#.*|(note|comment|remark)s?")
_RELATIONS = {"≤": "<=", "=<": "<=", "≥": ">=", "=>": ">="}
_BOUND_KEYS = {"<=": "at_most", "<": "below", ">=": "at_least", ">": "at_least"}
_BOUND = re.compile(
    r"'?(?P<relation><=|>=|=<|=>|[<>≤≥])?(?P<number>\+?[\d.,'’]+(?:e[+-]?\d{1,2})?)(?P<unit>%|c?gy|cc|cm3)?"
)
_UNITS = {"%": "%", "gy": "Gy", "cgy": "Gy", "cc": "cc", "cm3": "cc"}
_EMPTY_CELLS = ("", "-", "–", "—", "n/a", "na")


class GoalRow(NamedTuple):
    """One row. `structure` is a structure's name or a role, and the role of `goal` is not yet set."""

    line: int
    structure: str
    goal: ClinicalGoal


class GoalTable(NamedTuple):
    """The goals of the file at `path` in its order, and the headings of the columns that were not read."""

    path: Path
    rows: tuple[GoalRow, ...]
    ignored_headings: tuple[str, ...]

    def serialize(self) -> list[dict[str, Any]]:
        """Return what the file states, independently of its layout."""
        return [row.goal.model_dump(exclude_defaults=True) | {"role": row.structure} for row in self.rows]


class _Bound(NamedTuple):
    relation: str
    value: float
    unit: str


def read_goal_table(path: Path) -> GoalTable:
    """Read a goals file.

    Parameters
    ----------
    path
        A UTF-8 CSV file with the columns structure, metric and goal, and optionally variation, priority, points
        and source. It holds at most `MAX_GOALS` goals in `MAX_BYTES`.

    Returns
    -------
    GoalTable
        The goals, in the file's order.

    Raises
    ------
    InputError
        If the file is unreadable, or a value is invalid or ambiguous. The message names its line.
    """
    table = read_csv_table(
        path,
        lambda cells: len({*map(_normalize_heading, cells)} & {*_REQUIRED_COLUMNS}) > 1,
        max_bytes=MAX_BYTES,
    )
    if table is None:
        raise InputError(
            f"{path}: no row has the headings {', '.join(_REQUIRED_COLUMNS)}, which a goals file needs."
        )
    columns = [*map(_normalize_heading, table.headings)]
    ignored_headings = _check_headings(columns, f"{path}, line {table.heading_line}")
    rows: list[GoalRow] = []
    for line, cells in table.rows:
        row = dict.fromkeys(_COLUMNS, "") | dict(zip(columns, cells, strict=False))
        is_label = not (row["metric"] or row["goal"] or re.search("[<>≤≥]", row["structure"]))
        if is_label and (not row["variation"] or row["structure"].casefold() in ("", "total", "sum")):
            continue  # a section's title, a row of units or the totals
        if columns[0] in _COLUMNS and re.match(r"#(?!\d)", cells[0]):
            continue
        if len(rows) == MAX_GOALS:
            raise InputError(f"{path}, line {line}: the file exceeds the limit of {MAX_GOALS} goals.")
        try:
            rows.append(GoalRow(line, row["structure"], _parse_goal(row, table.separator)))
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}.") from None
    if not rows:
        raise InputError(f"{path}: there is no goal below the headings on line {table.heading_line}.")
    return GoalTable(path, tuple(rows), ignored_headings)


def _normalize_heading(heading: str) -> str:
    heading = " ".join(heading.casefold().replace("_", " ").split()).rstrip(":*")
    return _SYNONYMS.get(heading, heading)


def _check_headings(columns: list[str], location: str) -> tuple[str, ...]:
    """Return the unknown headings. Raise `InputError` for one that is missing, repeated or probably misspelt."""
    unknown = tuple(name for name in columns if name not in _COLUMNS and not _NOTE_HEADING.fullmatch(name))
    for name in _COLUMNS:
        if columns.count(name) > 1:
            raise InputError(f"{location}: the heading '{name}' is given twice.")
        similar = [h for h in unknown if name in h] + difflib.get_close_matches(name, unknown, cutoff=0.65)
        if similar and name not in columns:
            raise InputError(
                f"{location}: the heading '{similar[0]}' is unknown. Write '{name}', or start it with # to ignore it."
            )
        if name in _REQUIRED_COLUMNS and name not in columns:
            raise InputError(f"{location}: no column is headed '{name}'.")
    return unknown


def _parse_goal(row: Mapping[str, str], separator: str) -> ClinicalGoal:
    for column in _COLUMNS:
        if len(row[column]) > MAX_CELL_LENGTH:
            raise ValueError(f"the {column} exceeds the limit of {MAX_CELL_LENGTH:,} characters")
    if empty_columns := [column for column in _REQUIRED_COLUMNS if not row[column]]:
        raise ValueError(
            f"the {empty_columns[0]} is empty in the row of '{row['structure'] or row['metric']}'"
        )
    is_optimal = row["variation"].casefold() == "any"
    row = {**row, "variation": ""} if is_optimal else row
    bounds = {
        column: _parse_bound(column, row[column], separator)
        for column in ("goal", "variation", "priority", "points")
        if column == "goal" or row[column].casefold() not in _EMPTY_CELLS
    }
    if not (relation := bounds["goal"].relation):
        raise ValueError(f"the goal '{row['goal']}' needs <=, <, >= or > before its number")
    metric, default_unit = _parse_metric(row["metric"], bounds["goal"].unit)
    content: dict[str, Any] = {
        "role": "",
        "metric": metric.name,
        "strict": relation == ">",
        "source": row["source"],
        "optimal": is_optimal,
    }
    for column, bound in bounds.items():
        if column in ("priority", "points"):
            if bound.relation or bound.unit:
                raise ValueError(f"the {column} '{row[column]}' must be a plain number")
            content[column] = bound.value
            continue
        if bound.unit and _UNITS[bound.unit] != metric.unit:
            raise ValueError(
                f"the {column} '{row[column]}' has another unit than the metric '{row['metric']}'"
            )
        if bound.relation and bound.relation[0] != relation[0]:
            raise ValueError(
                f"the variation '{row[column]}' has the opposite direction to the goal '{row['goal']}'"
            )
        value = round(bound.value / (100 if (bound.unit or default_unit) == "cgy" else 1), 6)
        if value > metric.max_value:
            maximum = f"{metric.max_value:g} {metric.unit}".strip()
            raise ValueError(
                f"the {column} '{row[column]}' exceeds {maximum}, the limit for '{row['metric']}'"
            )
        content["minor" if column == "variation" else _BOUND_KEYS[relation]] = value
    try:
        return ClinicalGoal.model_validate(content)
    except ValidationError as error:
        detail = error.errors()[0]
        if not detail["loc"]:
            raise ValueError(
                f"the variation '{row['variation']}' must be looser than the goal '{row['goal']}'"
            ) from None
        column = str(detail["loc"][0])
        raise ValueError(f"the {column} '{row[column]}' is invalid: {detail['msg'].lower()}") from None


def _parse_metric(text: str, goal_unit: str) -> tuple[Metric, str]:
    """Return the metric, and the unit of a bound that has none. `goal_unit` completes a metric such as V20Gy."""
    text = unicodedata.normalize("NFKC", text)
    if re.search(r"(?<![\d.,])[1-9]\d{0,2},\d{3}(?!\d)", text):
        raise ValueError(f"the number in '{text}' is ambiguous. Write it without a thousands separator")
    text, centigray_count = re.subn(r"(?i)\[\s*cgy\s*\]", "[Gy]", re.sub(r"(?<=\d),(?=\d)", ".", text))
    try:
        metric, unit = parse_metric(text), "cgy" * centigray_count
    except ValueError:
        if "[" in text or not goal_unit:
            raise
        metric, unit = parse_metric(f"{text}[{_UNITS[goal_unit]}]"), goal_unit
    if (parameter := metric.parameter_range) and parameter[1] > parameter[2]:
        raise ValueError(f"the {parameter[0]} in '{text}' exceeds {parameter[2]:g}")
    return metric, unit


def _parse_bound(column: str, text: str, separator: str) -> _Bound:
    compact = re.sub(
        r"(?<!\d)\s+|\s+(?!\d)|\s(?=\d{3}(?!\d))", "", unicodedata.normalize("NFKC", text).casefold()
    )
    if not (parts := _BOUND.fullmatch(compact)):
        example = "<= 20" if column == "goal" else "2"
        raise ValueError(f"the {column} '{text}' is not a number of at least 0, written as in {example}")
    number = re.sub(r"['’](?=\d{3}(?!\d))|^\+", "", parts["number"])
    # Only a comma-separated file is known to have a point in decimals.
    if re.fullmatch(rf"[1-9]\d{{0,2}}[,{'.' * (separator != ',')}]\d{{3}}", number):
        raise ValueError(
            f"the {column} '{text}' is ambiguous. Write {re.sub('[.,]', '', number)}, "
            "or another number of decimals than three"
        )
    if grouped := re.fullmatch(r"\d{1,3}([.,])\d{3}(?!\1)[.,]\d+", number):
        number = number.replace(grouped[1], "")
    try:
        value = float(number.replace(",", "."))
    except ValueError:
        raise ValueError(f"the {column} '{text}' is not a number") from None
    return _Bound(_RELATIONS.get(parts["relation"], parts["relation"] or ""), value, parts["unit"] or "")
