"""The machine-readable verdict that a commissioning report embeds, and that a sign-off records."""

import json
import re
from pathlib import Path
from typing import Any

from kbp_core.errors import InputError
from kbp_core.hashing import hash_file
from kbp_plugin.reports.checksum import CHECKSUM_PREFIX, append_checksum

_EVIDENCE_PATTERN = re.compile(r'<script type="application/json" id="evidence">([^<]*)</script>')


def read_evidence(report: Path) -> dict[str, Any]:
    """Return the report's embedded evidence, with `report_sha256`. Raises `InputError` if it has none or is edited."""
    if not report.is_file():
        raise InputError(f"{report}: no such report. Give the HTML report of kbp train or kbp validate.")
    text = report.read_text("utf-8", "replace")
    if not (match := _EVIDENCE_PATTERN.search(text)):
        raise InputError(f"{report} holds no commissioning verdict. Write a report with kbp validate.")
    if text != append_checksum(text.rpartition(CHECKSUM_PREFIX)[0]):
        raise InputError(f"{report} was edited after it was written. Run kbp train or kbp validate again.")
    return json.loads(match[1]) | {"report_sha256": hash_file(report)}
