"""matRad's stock objectives, as they are written to its `cst`."""

from dataclasses import dataclass
from typing import Literal

ObjectiveKind = Literal[
    "SquaredDeviation", "SquaredOverdosing", "SquaredUnderdosing", "MeanDose", "MaxDVH", "MinDVH"
]


@dataclass(frozen=True)
class Objective:
    """One row of matRad's table: the class `DoseObjectives.matRad_<kind>` on the structure of a role.

    `penalty` is the number in that table, and `dose_gy` is for the whole course. As in matRad, the value
    is taken on the dose per fraction. `MeanDose` is the linear kind, whose `dose_gy` must be 0.
    """

    role: str
    kind: ObjectiveKind
    penalty: float
    dose_gy: float
    volume_pct: float | None = None  # for the DVH kinds
