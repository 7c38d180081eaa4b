"""A cohort listed in a CSV file, with each case's own site, prescription and structure names."""

import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from kbp_core.csv_table import read_csv_table
from kbp_core.domain.prescription import parse_target_doses
from kbp_core.errors import InputError
from kbp_core.planning.options import is_bundled_protocol, parse_couch_angles
from kbp_core.runner.entry import Entry, check_case_count, get_case_name

MAX_BYTES = 20_000_000
_COLUMNS = (
    "case", "path", "site", "protocol", "prescription", "map", "sum_phases", "goals", "targets", "algorithm",
    "technique", "mlc", "arcs", "collimator", "couch", "note",
)  # fmt: skip
_NOTE_HEADING = re.compile(r"#.*|(note|comment|remark)s?")
_SYNONYMS = {
    "name": "case",
    "mapping": "map",
    "target": "targets",
    "arc_count": "arcs",
    "collimator_deg": "collimator",
    "couch_deg": "couch",
}
_BOOLEANS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


def read_manifest(path: Path) -> list[Entry]:
    """Read the entries of a CSV manifest. A row's own options are validated when its case is run.

    Parameters
    ----------
    path
        The manifest. Paths in it are relative to its directory.

    Returns
    -------
    list[Entry]
        One entry for each row, in order.

    Raises
    ------
    InputError
        If the file is malformed or too large, or a case name is repeated.
    """
    table = read_csv_table(
        path, lambda cells: bool({"path", "case"} & {*map(str.lower, cells)}), max_bytes=MAX_BYTES
    )
    if table is None:
        raise InputError(
            f"{path}: no column is headed 'path'. A manifest's headings are: {', '.join(_COLUMNS)}."
        )
    columns, rows = [_normalize_heading(heading.lower()) for heading in table.headings], table.rows
    _check_headings(columns, f"{path}, line {table.heading_line}")
    check_case_count(path, len(rows))
    entries: dict[str, Entry] = {}
    for line, cells in rows:
        location = f"{path}, line {line}"
        for (left, _), (right, cell) in pairwise(zip(columns, cells, strict=False)):
            if (left, right) == ("map", "note") and re.match(r"\w+\s*=", cell):
                raise InputError(f"{location}: the map runs on into the note. Put quotes around it.")
        entry = _parse_entry(dict(zip(columns, cells, strict=False)), path.parent, location)
        if entries.setdefault(entry.name, entry) is not entry:
            raise InputError(
                f"{location}: '{entry.name}' is listed twice. Give each row its own name under 'case'."
            )
    return list(entries.values())


def _normalize_heading(heading: str) -> str:
    return "note" if _NOTE_HEADING.fullmatch(heading) else _SYNONYMS.get(heading, heading)


def _check_headings(columns: list[str], location: str) -> None:
    for column in (column for column in columns if column not in ("", "note")):
        if column not in _COLUMNS or columns.count(column) > 1:
            cause = "is given twice" if column in _COLUMNS else "is unknown"
            raise InputError(
                f"{location}: the heading '{column}' {cause}. Choose from: {', '.join(_COLUMNS)}. "
                "To ignore a column, start its heading with #."
            )


def _parse_entry(row: dict[str, str], directory: Path, location: str) -> Entry:
    path_text = row.get("path", row.get("case", ""))
    if not (
        paths := tuple(directory / p.strip().replace("\\", "/") for p in path_text.split("|") if p.strip())
    ):
        raise InputError(
            f"{location}: there is no path. Give the case's file or directory, or delete the row."
        )

    def parse_cell(column: str, parse: Callable[[str], object], expected: str) -> object:
        text = row.get(column, "")
        try:
            return parse(text) if text else None
        except (ValueError, KeyError, InputError):
            raise InputError(f"{location}: invalid {column} '{text}': expected {expected}.") from None

    def resolve_path(column: str) -> str | None:
        return row.get(column) and str(directory / row[column].replace("\\", "/"))

    protocol = row.get("protocol")
    options: dict[str, Any] = {
        **{name: row.get(name, "").lower() for name in ("site", "algorithm", "technique", "mlc")},
        "protocol": protocol if protocol and is_bundled_protocol(protocol) else resolve_path("protocol"),
        "prescription": row.get("prescription"),
        "mapping": _parse_mapping(row.get("map", ""), location),
        "goals": resolve_path("goals"),
        "targets": _parse_targets(row.get("targets", ""), location),
        "sum_phases": parse_cell("sum_phases", lambda text: _BOOLEANS[text.lower()], "yes or no"),
        "arc_count": parse_cell("arcs", int, "a whole number"),
        "collimator_deg": parse_cell("collimator", lambda text: float(text.replace(",", ".")), "an angle"),
        "couch_deg": parse_cell("couch", lambda text: list(parse_couch_angles(text) or ()), "angles"),
    }
    name = row.get("case") if "path" in row else ""
    return Entry(
        name or get_case_name(paths[0]) or path_text,
        paths,
        {key: value for key, value in options.items() if value not in (None, "", {}, [])},
    )


def _parse_targets(text: str, location: str) -> dict[str, float]:
    """Parse "PTV_68=68; PTV_56=56". A comma before a digit is a decimal comma."""
    try:
        return parse_target_doses(entry for entry in re.split(r"[;|\n]|,(?!\d)", text) if entry.strip())
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def _parse_mapping(text: str, location: str) -> dict[str, str]:
    """Parse "ptv=PTV 68; rectum=Rect; ctv=", in which an empty name means no structure.

    A separator counts only before a role, so a structure name may contain one.
    """
    mapping: dict[str, str] = {}
    for pair in re.split(r"[;,|\n](?=\s*\w+\s*=)", text) if text else ():
        role, equals, name = (part.strip() for part in pair.partition("="))
        if not (equals and role) or mapping.setdefault(role.lower(), name) != name:
            raise InputError(
                f"{location}: cannot read the map '{text}'. Write it as in ptv=PTV_68; rectum=Rect."
            )
    return mapping
