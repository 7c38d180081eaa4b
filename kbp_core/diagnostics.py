"""Notes and review reasons. Code tests a diagnostic's `code` and `severity`, never its message."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypedDict

Severity = Literal["note", "review", "blocking"]
"""A "note" informs, "review" needs a physicist, and "blocking" also withholds the objectives."""

# Notes about how the model was made, which are the same for many patients.
_MODEL_DETAIL_CODES = frozenset(
    {
        "model_note",
        "simulated_cohort",
        "training_resolution_differs",
        "sensitivity_reference",
        "sensitivity_not_classified",
    }
)


class DiagnosticJson(TypedDict):
    """One entry of the JSON key `diagnostics`."""

    code: str
    severity: Severity
    message: str


@dataclass(frozen=True)
class Diagnostic:
    """A finding about a case, a prediction or a plan.

    Attributes:
        code: A stable identifier in snake_case. docs/diagnostics.md lists all of them.
        severity: What the finding requires of the user.
        message: The text for users, which may change between releases.
    """

    code: str
    severity: Severity
    message: str

    @classmethod
    def from_json(cls, content: DiagnosticJson | Mapping[str, str]) -> Self:
        """Deserialise the result of `as_json`."""
        return cls(content["code"], content["severity"], content["message"])  # type: ignore[arg-type]

    @property
    def needs_review(self) -> bool:
        """Whether the severity is "review" or "blocking"."""
        return self.severity != "note"

    @property
    def is_model_detail(self) -> bool:
        """Whether this is a note on the model itself, which is displayed under "Model details"."""
        return not self.needs_review and self.code in _MODEL_DETAIL_CODES

    def as_json(self) -> DiagnosticJson:
        """Serialise with the keys `code`, `severity` and `message`."""
        return {"code": self.code, "severity": self.severity, "message": self.message}


class DiagnosticGroups(NamedTuple):
    """Messages by heading, in display order."""

    review_reasons: tuple[str, ...]
    notes: tuple[str, ...]
    model_details: tuple[str, ...]


def group_diagnostics(diagnostics: Iterable[Diagnostic]) -> DiagnosticGroups:
    """Group the messages of `diagnostics` for display. Blocking reasons precede the other review reasons."""
    ordered = sorted(diagnostics, key=lambda diagnostic: diagnostic.severity != "blocking")
    return DiagnosticGroups(
        get_review_reasons(ordered),
        get_notes(diagnostic for diagnostic in ordered if not diagnostic.is_model_detail),
        tuple(diagnostic.message for diagnostic in ordered if diagnostic.is_model_detail),
    )


def get_notes(diagnostics: Iterable[Diagnostic]) -> tuple[str, ...]:
    """Return the messages of the diagnostics that need no review."""
    return tuple(diagnostic.message for diagnostic in diagnostics if not diagnostic.needs_review)


def get_review_reasons(diagnostics: Iterable[Diagnostic]) -> tuple[str, ...]:
    """Return the messages of the diagnostics that need review."""
    return tuple(diagnostic.message for diagnostic in diagnostics if diagnostic.needs_review)
