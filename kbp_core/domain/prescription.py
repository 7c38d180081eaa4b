"""The prescribed course: its fractions and the dose of each target."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from kbp_core.errors import InputError


class PrescriptionJson(TypedDict):
    """The JSON key `prescription`."""

    dose_gy: float
    fractions: int


@dataclass(frozen=True)
class Prescription:
    """The fractions and the total doses of a course.

    Attributes
    ----------
    dose_gy
        The total dose of the primary target.
    fractions
        The number of fractions.
    target_doses_gy
        The total dose of each target role, in descending order. It is empty until a protocol
        supplies the roles, and so is ignored by `==`: a user's "78/39" equals a protocol's.
    """

    dose_gy: float
    fractions: int
    target_doses_gy: Mapping[str, float] = field(default_factory=dict, compare=False, kw_only=True)

    @classmethod
    def parse(cls, text: str) -> "Prescription":
        """Parse a total dose and a fraction count.

        Parameters
        ----------
        text
            Such as "78/39", "78 Gy / 39" or "36,25/5".

        Raises
        ------
        InputError
            If `text` has another form, or implausible values.
        """
        match = re.fullmatch(
            r"\s*(\d+(?:[.,]\d+)?)\s*(?:gy)?\s*/\s*(\d{1,2})\s*(?:fx|#)?\s*", text, re.IGNORECASE
        )
        dose_gy, fractions = (float(match[1].replace(",", ".")), int(match[2])) if match else (0, 0)
        # Under 1 Gy a fraction, a dose per fraction was meant; over 150 Gy, centigray.
        if not (1 <= fractions <= dose_gy <= 150):
            raise InputError(
                f"The prescription '{text}' is not a whole course's Gy and its fractions. Write it as in 78/39."
            )
        return cls(dose_gy, fractions)

    def scale_to(self, other: "Prescription") -> "Prescription":
        """Return `other` with a dose for each target of this prescription.

        Doses that `other` does not state keep their ratio to `dose_gy`.
        """
        scale = other.dose_gy / self.dose_gy
        scaled_gy = {
            role: other.dose_gy if dose_gy == self.dose_gy else round(dose_gy * scale, 9)
            for role, dose_gy in self.target_doses_gy.items()
        }
        doses_gy = [(role, other.target_doses_gy.get(role, dose_gy)) for role, dose_gy in scaled_gy.items()]
        doses_gy.sort(key=lambda item: -item[1])
        return Prescription(other.dose_gy, other.fractions, target_doses_gy=dict(doses_gy))

    def for_role(self, role: str) -> "Prescription":
        """Return the course that relative doses of `role` refer to: a target's own dose, else `dose_gy`."""
        return Prescription(self.target_doses_gy.get(role, self.dose_gy), self.fractions)

    def as_json(self) -> PrescriptionJson:
        """Serialise with the keys `dose_gy` and `fractions`."""
        return {"dose_gy": self.dose_gy, "fractions": self.fractions}

    def __str__(self) -> str:
        return f"{self.dose_gy:g} Gy / {self.fractions}"


def parse_target_doses(entries: Iterable[str]) -> dict[str, float]:
    """Parse entries such as "PTV_56=56" or "ptv = 36,25 Gy" into doses in Gy by name.

    Raises
    ------
    InputError
        If an entry has another form, or a name has two doses.
    """
    doses_gy: dict[str, float] = {}
    for entry in entries:
        name, _, text = (part.strip() for part in entry.rpartition("="))
        if not (name and (number := re.fullmatch(r"(\d+(?:[.,]\d+)?)\s*(?:gy)?", text, re.IGNORECASE))):
            raise InputError(
                f"Invalid `targets` entry '{entry}': expected a name and a dose in Gy, as in PTV_56=56."
            )
        dose_gy = float(number[1].replace(",", "."))
        if doses_gy.setdefault(name, dose_gy) != dose_gy:
            raise InputError(
                f"Invalid `targets`: '{name}' is given two doses, {doses_gy[name]:g} and {dose_gy:g} Gy."
            )
    return doses_gy
