"""Predicates for `kbp_core.files.check_output`: whether a file is an earlier output, unmodified since.

matRad files, reports and summaries have a checksum. Those of release 0.2.0 have none, and are recognised by
their structure, as JSON files and case lists are.
"""

import csv
import json
import re
from pathlib import Path

from kbp_core.errors import InputError
from kbp_plugin.reports.checksum import CHECKSUM_PREFIX, append_checksum, hash_text
from kbp_plugin.results.file_names import RECORD_FILE, REVIEW_DIRECTORY

_MAX_TEXT_BYTES = 200_000_000
_RESULT_KEYS = {"format", "site", "model", "objectives", "needs_review", "review_reasons"}
_REPORT_FOOTER = re.compile(r"<footer>matrad-kbp [^<]*</footer>\n</body>\n</html>\n?\Z")
_SUMMARY_HEADER_0_2 = re.compile(
    r"case,status,reason,site,model,folder,seconds,reused"
    r"(,(goals_passed|goals_judged|technique|monitor_units|delivery_time_s|modulation_index|\w+\.[^,\n]+))*\n"
)


def is_own_report(path: Path) -> bool:
    if _is_in_review_directory(path):
        return False
    text = _read_text(path)
    html, separator, _ = text.rpartition(CHECKSUM_PREFIX)
    return text == append_checksum(html) if separator else bool(_REPORT_FOOTER.search(text[-1000:]))


def is_own_result(path: Path) -> bool:
    try:
        document = json.loads(_read_text(path))
    except (ValueError, RecursionError):
        return False
    return isinstance(document, dict) and document.keys() >= _RESULT_KEYS


def is_own_model(path: Path) -> bool:
    from kbp_core.learn.model_file import read_model

    try:
        read_model(path.absolute())
    except InputError:
        return False
    return True


def is_own_case_list(path: Path) -> bool:
    """Check the quotes, which a spreadsheet drops on saving, and the column count, which notes increase."""
    text = _read_text(path)
    return text.startswith('"case","pseudonym","status","reason"\n') and all(
        len(row) == 4 for row in csv.reader(text.splitlines(keepends=True))
    )


def record_summary_checksum(path: Path, new_file: Path) -> None:
    """Register the content of `new_file` as an own summary, before it is moved to `path`."""
    checksums = _get_checksum_path(path)
    checksums.parent.mkdir(exist_ok=True)
    with checksums.open("a", encoding="ascii") as file:
        file.write(f"{hash_text(_read_text(new_file))}\n")


def is_own_summary(path: Path) -> bool:
    text, checksums = _read_text(path), _get_checksum_path(path)
    if checksums.is_file():
        return hash_text(text) in _read_text(checksums).split()
    return bool(_SUMMARY_HEADER_0_2.match(text))


def is_own_objectives_file(path: Path) -> bool:
    return _is_own_setup(path, has_dose=False)


def is_own_plan_file(path: Path) -> bool:
    return _is_own_setup(path, has_dose=True)


def _is_own_setup(path: Path, *, has_dose: bool) -> bool:
    """Recognise an output of `write_setup`. Samples and simulated cases have the same header, but are inputs."""
    from kbp_core.case.matfile import dose_grid
    from kbp_core.case.matfile.build import RECORD_FIELD
    from kbp_core.matio.storage import has_kbp_header, open_variables, translate_decode_errors
    from kbp_core.matio.values import get_fields

    if _is_in_review_directory(path) or not has_kbp_header(path):
        return False
    try:
        with open_variables(path) as variables, translate_decode_errors(path):
            record = get_fields(get_fields(variables.get("pln")).get(RECORD_FIELD))
            if not record or "past" in record or {"stf", "dij"} & variables.keys():
                return False
            if "resultGUI" not in variables:
                return not has_dose
            return has_dose and dose_grid.DOSE_GRID_FIELD in variables["resultGUI"].get_field_names()
    except InputError:
        return False


def _is_in_review_directory(path: Path) -> bool:
    """Return whether `path` belongs to a review, whose files no other command may replace."""
    return any(p.name == REVIEW_DIRECTORY and (p / RECORD_FILE).is_file() for p in path.resolve().parents)


def _get_checksum_path(summary: Path) -> Path:
    from kbp_core.runner.task import STATE_DIRECTORY

    return summary.parent / STATE_DIRECTORY / f"{summary.name}.sha256"


def _read_text(path: Path) -> str:
    """Return the text with universal newlines, or "" for a file larger than any output."""
    return path.read_text("utf-8", "replace") if path.stat().st_size <= _MAX_TEXT_BYTES else ""
