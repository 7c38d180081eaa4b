"""The append-only record of decisions: one JSON line each, with the digest of all preceding lines."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from kbp_core.errors import InputError
from kbp_core.files import atomic
from kbp_core.records import Record

DecisionOutcome = Literal["accepted", "overridden", "rejected"]


class Decision(Record):
    """`version` counts the decisions on one case. A rejection has no `final` values and no file."""

    format: Literal[1]
    case: str
    version: PositiveInt
    outcome: DecisionOutcome
    reason: str
    reviewer: str
    account: str  # of the operating system, whatever name the reviewer gave
    time: str
    software: str
    model: str
    model_sha256: str
    protocol_sha256: str
    input_sha256: str
    input_stamp: str  # of the files' sizes and times, to avoid hashing them again
    result_sha256: str
    suggested: dict[str, float]
    final: dict[str, float] | None
    objectives: tuple[dict[str, Any], ...]
    file_sha256: str | None
    earlier_sha256: str = ""


def read_record(path: Path) -> list[Decision]:
    """Read all decisions. Raises `InputError` if a line is damaged or the digest chain is broken."""
    decisions, chain_digest = [], hashlib.sha256()
    for line_number, line in enumerate(_read_lines(path), 1):
        try:
            content = json.loads(line)
        except ValueError:
            raise InputError(
                f"{path}: line {line_number} is damaged. Restore the file from a backup."
            ) from None
        decisions.append(Decision.validate_content(content, f"{path}, line {line_number}"))
        if decisions[-1].earlier_sha256 != chain_digest.hexdigest():
            raise InputError(
                f"{path}: a line before line {line_number} was changed or removed. Restore the file from a backup."
            )
        chain_digest.update(line)
    return decisions


def append_decision(path: Path, decision: Decision) -> Decision:
    """Append `decision` atomically, and return it with its `earlier_sha256`. The caller holds the lock."""
    lines = _read_lines(path)
    decision = decision.model_copy(update={"earlier_sha256": hashlib.sha256(b"".join(lines)).hexdigest()})
    with atomic(path) as temporary_path:
        temporary_path.write_bytes(b"\n".join([*lines, decision.model_dump_json().encode(), b""]))
    return decision


def _read_lines(path: Path) -> list[bytes]:
    return list(filter(None, path.read_bytes().splitlines())) if path.exists() else []
