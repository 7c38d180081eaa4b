"""The base class of stored formats: protocols, models and review decisions."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from kbp_core.errors import InputError


class Record(BaseModel):
    """An immutable pydantic model that rejects unknown keys, so that a misspelt setting is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def validate_content(cls, content: Any, source: object) -> Self:
        """Validate `content`, parsed from `source`. Raise `InputError` with the first invalid key."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            detail = error.errors()[0]
            location = " ".join(
                f"entry {part + 1}" if isinstance(part, int) else part for part in detail["loc"]
            )
            cause = detail["msg"].removeprefix("Value error, ")
            if detail["type"].startswith(("greater_than", "less_than")):
                cause += f", not {detail['input']!r}"
            if detail["loc"] == ("format",) and isinstance(detail["input"], int):
                cause = f"this release cannot read format {detail['input']!r}; upgrade matrad-kbp"
            kind = cls.model_config.get("title") or cls.__name__.lower()
            raise InputError(
                f"{source}: not a valid {kind} file. {location + ': ' if location else ''}{cause}."
            ) from None
