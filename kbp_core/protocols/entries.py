"""The entries of a protocol's lists and tables. Their field names are the keys of protocol files."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from kbp_core.domain.objectives import ObjectiveKind
from kbp_core.evaluation.metrics import INDICES
from kbp_core.records import Record


class DerivedStructureRule(Record):
    """The union of the roles `of`, expanded by a margin, minus the roles `minus`, and cropped to the role `within`.

    `else_minus` is used where the case has none of `minus`. A rule that is made `of` its own role replaces
    the contoured structure in objectives and scores.
    """

    name: str
    of: tuple[str, ...] = Field(min_length=1)
    margin_mm: float = Field(default=0, ge=-50, le=100)
    margin_voxels: float = Field(default=0, ge=0, le=3)  # of the dose grid, on top of `margin_mm`
    minus: tuple[str, ...] = ()
    else_minus: tuple[str, ...] = ()
    within: str | None = None


class ProtocolTerm(Record):
    """One weighted term of the linear problem. Its weight has the term's name."""

    role: str
    kind: Literal["overdose", "underdose", "max"]
    threshold_gy: NonNegativeFloat = 0


class DoseLimit(Record):
    """Hard bounds on every voxel of a role, in the linear problem."""

    role: str
    min_gy: PositiveFloat | None = None
    max_gy: PositiveFloat | None = None


class ObjectiveTemplate(Record):
    """A matRad objective. With a `weight`, its penalty is `penalty * weight ** power`.

    With a `goal` ("cord.max_gy"), its dose lies `margin_gy` below that goal's; R50 gives MaxDVH its volume too.
    One that `yields` is dropped where covering the target rules its goal out. A `predicted` value gives
    a DVH kind its volume, divides the penalty of MeanDose, and lowers any other kind's dose to itself.
    matRad averages over a structure, so `by_volume` multiplies the penalty by its volume over the target's:
    a voxel then weighs the same in every patient.
    """

    role: str
    kind: ObjectiveKind
    dose_gy: NonNegativeFloat = 0
    volume_pct: float | None = Field(None, gt=0, lt=100)
    penalty: PositiveFloat
    weight: str | None = None
    power: PositiveFloat = 1
    goal: str | None = None
    margin_gy: NonNegativeFloat = 0
    predicted: str | None = None
    by_volume: bool = False
    yields: bool = False

    def scale_doses(self, dose_ratio: float, fraction_dose_ratio: float) -> Self:
        """Adapt to `dose_ratio` times the total dose, and `fraction_dose_ratio` times the dose per fraction."""
        if self.kind == "MeanDose":
            # matRad evaluates objectives per fraction, where squared terms shrink faster than linear ones.
            return self.model_copy(
                update={"penalty": self.penalty * fraction_dose_ratio * (dose_ratio if self.predicted else 1)}
            )
        if self.predicted and self.volume_pct:  # a predicted V20 is at 20 Gy, whatever is prescribed
            return self
        return self.model_copy(
            update={"dose_gy": self.dose_gy * dose_ratio, "margin_gy": self.margin_gy * dose_ratio}
        )

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if not {"dose_gy", "goal", "predicted"} & self.model_fields_set:
            raise ValueError("an objective needs a dose_gy")
        index = INDICES.get((self.goal or "").rpartition(".")[2])
        has_volume = self.volume_pct is not None or bool(index and index.isodose_fraction)
        if self.kind.endswith("DVH") != has_volume:
            raise ValueError("volume_pct belongs to the kinds MaxDVH and MinDVH, which need it")
        if self.kind == "MeanDose" and (self.dose_gy != 0 or self.goal):
            raise ValueError("MeanDose needs dose_gy = 0, since matRad's gradient is wrong for any other")
        return self


class Clearance(Record):
    """The machine's dimensions for the collision check."""

    gantry_mm: PositiveFloat  # from the isocentre to the head's face
    head_width_mm: PositiveFloat
    couch_width_mm: PositiveFloat
    couch_depth_mm: NonNegativeFloat  # from the patient's back to the couch's lower edge
    margin_mm: NonNegativeFloat
