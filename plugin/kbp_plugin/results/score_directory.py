"""A scored case's directory within a cohort's results."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from kbp_plugin.results.file_names import REPORT_FILE

if TYPE_CHECKING:
    from kbp_core.planning.score_case import ScoredCase

SCORE_FILE = "score.json"


def write_score_directory(result: ScoredCase, name: str, directory: Path) -> None:
    """Create `directory` with the report and the JSON of the case `name`."""
    from kbp_core.case.dicom.monitor_units import read_monitor_units
    from kbp_core.planning.compare import describe_anatomy
    from kbp_plugin.reports.score import render_score_report

    content = {
        "format": 1,
        "case": name,
        **result.as_json(),
        "anatomy": describe_anatomy(result.patient.contoured_structures),
        "monitor_units": read_monitor_units(result.patient.case),
    }
    directory.mkdir()
    (directory / REPORT_FILE).write_text(render_score_report(result, name), "utf-8")
    (directory / SCORE_FILE).write_text(json.dumps(content, indent=2), "utf-8")
