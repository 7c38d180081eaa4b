"""Diagnostics of input that a reader skipped, which later errors quote when that input is missing."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from kbp_core.diagnostics import Diagnostic

InputKind = Literal["structures", "ct", "plan", "dose"]


@dataclass(frozen=True)
class SkipDiagnostic(Diagnostic):
    """Why a file or a variable was not read. `kind` is what it holds, or None if that is unknown."""

    kind: InputKind | None = None


def explain_missing_input(diagnostics: Iterable[Diagnostic], kind: InputKind, remedy: str) -> str:
    """Return why any input that may be of `kind` was skipped, followed by `remedy`."""
    reasons = [d.message for d in diagnostics if isinstance(d, SkipDiagnostic) and d.kind in (kind, None)]
    return " ".join([*reasons, remedy])
