"""CSV tables as spreadsheets save them: any of three separators, title rows, empty rows and repeated headings."""

import csv
import io
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kbp_core.errors import InputError

_MAX_LINES = 2**20  # the row limit of a spreadsheet
_MAX_TITLE_ROWS = 100


class CsvTable(NamedTuple):
    """The headings, and each non-empty row below them with its line number. Cells are stripped."""

    separator: str
    heading_line: int
    headings: list[str]
    rows: list[tuple[int, list[str]]]


def read_csv_table(
    path: Path, is_heading_row: Callable[[list[str]], bool], *, max_bytes: int
) -> CsvTable | None:
    """Read the table that starts at the first row for which `is_heading_row` is true. Return None if none is.

    Raises
    ------
    InputError
        If the file is unreadable, larger than `max_bytes`, not UTF-8, or has an unclosed quote or a cell
        without a heading.
    """
    text = _read_text(path, max_bytes)
    for separator in ",;\t":
        # Without `strict`, an unclosed quote would consume all following rows.
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
        rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
        heading_line = 0
        try:
            for line, headings in islice(rows, _MAX_TITLE_ROWS):
                if is_heading_row(headings):
                    heading_line = line
                    body = [row for row in rows if any(row[1]) and row[1] != headings]
                    return _check_cells(path, CsvTable(separator, line, headings, body))
        except csv.Error as error:
            if heading_line:
                raise InputError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
    return None


def _check_cells(path: Path, table: CsvTable) -> CsvTable:
    for line, cells in table.rows:
        for index, cell in enumerate(cells):
            if cell and not any(table.headings[index : index + 1]):
                raise InputError(
                    f"{path}, line {line}: a cell has no heading, '{cell[:80]}'. "
                    "Put quotes around text that holds a separator."
                )
    return table


def _read_text(path: Path, max_bytes: int) -> str:
    size_message = f"{path} exceeds the limit of {max_bytes:,} bytes or {_MAX_LINES:,} lines."
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(size_message)
        text = path.read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from None
    if "\0" in text or "\N{REPLACEMENT CHARACTER}" in text:
        raise InputError(f"{path}: this is not UTF-8 text. Save it as 'CSV UTF-8'.")
    if text.count("\n") > _MAX_LINES:
        raise InputError(size_message)
    return text
