"""Self-contained HTML reports, text tables and CSV files."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kbp_core.files import atomic


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with atomic(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def write_csv(path: Path, rows: Iterable[Iterable[Any]], **dialect: Any) -> None:
    """Write `rows` to `path` atomically, with formulas escaped. `dialect` is passed to `csv.writer`."""
    with (
        atomic(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        csv.writer(file, **dialect).writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, also after a semicolon or a tab."""
    return re.sub(r"""(^|[;\t\r\n])(?=[ "]*[=+@-])""", r"\1'", cell) if isinstance(cell, str) else cell
