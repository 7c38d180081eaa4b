"""A physicist's sign-offs of a model. They are stored beside its file, so that signing never changes the model."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, NonNegativeInt

from kbp_core.diagnostics import Diagnostic
from kbp_core.errors import InputError
from kbp_core.files import atomic
from kbp_core.records import Record

Verdict = Literal["passed", "failed", "incomplete"]


class SignOff(Record):
    """One sign-off: who accepted which model, on the evidence of which report."""

    model_sha256: str
    reviewer: str = Field(min_length=1)
    time: str
    reason: str
    verdict: Verdict
    cases: NonNegativeInt
    criteria: dict[str, Any]
    report_sha256: str


class SignOffFile(Record):
    """All sign-offs of a model file, oldest first, including those of its earlier contents."""

    model_config = ConfigDict(title="sign-off")

    format: Literal[1]
    sign_offs: tuple[SignOff, ...]


class SignOffStatus(NamedTuple):
    """Whether a model is signed off. `sign_off` is the one that applies or, if "void", the last one."""

    status: Literal["signed", "void", "none"]
    sign_off: SignOff | None = None

    @property
    def message(self) -> str:
        """The status as a sentence for the terminal, reports and the panel."""
        if (record := self.sign_off) is None:
            return "The model is not signed off."
        origin = f"by {record.reviewer} on {record.time[:10]}"
        if self.status == "void":
            return f"The sign-off {origin} is void: this model differs from the one that was signed."
        return (
            f"The model was signed off {origin} (digest {record.model_sha256[:12]}). "
            f"Commissioning on {record.cases} cases: {record.verdict}."
        ) + f" Reason: {record.reason}" * bool(record.reason)

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        if self.status == "void":
            return (Diagnostic("model_sign_off_void", "review", self.message),)
        return (Diagnostic("model_signed_off", "note", self.message),) if self.sign_off else ()

    def as_json(self) -> dict[str, Any]:
        """Serialise as the JSON key `sign_off`."""
        return {"status": self.status, **(self.sign_off.model_dump(mode="json") if self.sign_off else {})}


def get_sign_off_path(model_path: Path) -> Path:
    """Return the file of the sign-offs of the model at `model_path`."""
    return model_path.with_name(f"{model_path.name.removesuffix('.json')}.sign-off.json")


def read_sign_offs(model_path: Path) -> tuple[SignOff, ...]:
    """Read the sign-offs of the model at `model_path`. Raises `InputError` if their file is invalid."""
    if not (path := get_sign_off_path(model_path)).exists():
        return ()
    try:
        return SignOffFile.validate_content(json.loads(path.read_bytes()), path).sign_offs
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: cannot be read as sign-offs ({error}). Restore it, or move it away."
        ) from None


def append_sign_off(model_path: Path, sign_off: SignOff) -> None:
    """Add `sign_off` to those of the model at `model_path`, atomically."""
    content = SignOffFile(format=1, sign_offs=(*read_sign_offs(model_path), sign_off))
    with atomic(get_sign_off_path(model_path)) as temporary_path:
        temporary_path.write_text(content.model_dump_json(indent=1) + "\n", "utf-8")
