"""The inputs and results of a linear problem. Voxels are flat indices into the influence's dose grid."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Image, IntArray

Kind = Literal["overdose", "underdose", "max"]


@dataclass(frozen=True, eq=False)
class Term:
    """One objective, in Gy, of the dose d at some voxels.

    Parameters
    ----------
    name
        The term's key in weights and results.
    voxels
        Flat indices into the dose grid. With none, the term is 0.
    kind
        "overdose" is the mean of max(0, d - threshold), which is the mean dose at a threshold of 0;
        "underdose" is the mean of max(0, threshold - d); "max" is the largest max(0, d - threshold).
    threshold_gy
        The threshold.

    Raises
    ------
    InputError
        If `kind` is unknown, or `threshold_gy` is negative or not finite.
    """

    name: str
    voxels: IntArray
    kind: Kind
    threshold_gy: float = 0.0

    def __post_init__(self) -> None:
        if self.kind not in get_args(Kind):
            raise InputError(
                f"Invalid kind {self.kind!r} of term {self.name!r}: expected one of {get_args(Kind)}."
            )
        check_nonnegative(f"The threshold of {self.name!r}", self.threshold_gy)

    @property
    def sign(self) -> float:
        """1 if dose above the threshold counts, -1 if dose below it does."""
        return -1.0 if self.kind == "underdose" else 1.0

    def evaluate(self, dose_gy: FloatArray) -> float:
        """Return the term's value in Gy, given `dose_gy` at each of its voxels."""
        excess_gy = np.maximum(self.sign * (np.asarray(dose_gy, float) - self.threshold_gy), 0)
        if not excess_gy.size:
            return 0.0
        return float(excess_gy.max() if self.kind == "max" else excess_gy.mean())


@dataclass(frozen=True, eq=False)
class Limit:
    """Hard bounds on the dose at each of some voxels.

    Parameters
    ----------
    name
        The limit's key in a result's `relaxation`.
    voxels
        Flat indices into the dose grid.
    min_gy, max_gy
        The bounds, or None for no bound.

    Raises
    ------
    InputError
        If a bound is negative or not finite.
    """

    name: str
    voxels: IntArray
    min_gy: float | None = None
    max_gy: float | None = None

    def __post_init__(self) -> None:
        for level_gy in (self.min_gy, self.max_gy):
            check_nonnegative(f"A limit of {self.name!r}", level_gy or 0.0)


@dataclass(frozen=True)
class Relaxation:
    """How far a limit's minimum was lowered, and its maximum raised."""

    min_gy: float = 0.0
    max_gy: float = 0.0


@dataclass(frozen=True, eq=False)
class ForwardResult:
    """The optimal plan for given weights."""

    fluence: FloatArray
    values: dict[str, float]  # Gy, by term
    objective: float  # the weighted sum of `values`, with the weights as given
    relaxation: dict[str, Relaxation]  # by limit; only those that were relaxed
    dose: Image | None = None  # the influence's dose of `fluence`, if the solver had to compute it


@dataclass(frozen=True, eq=False)
class InverseResult:
    """The weights under which a past plan is nearest to optimal, and the optimal plan for them."""

    weights: dict[str, float]  # by term; they sum to 1
    gap_ratio: float  # below 1 the past plan could have been better; above 1 these beams cannot reach it
    fluence: FloatArray
    values: dict[str, float]  # Gy, by term, of `fluence`
    relaxation: dict[str, Relaxation]  # by limit; only those that were relaxed


def check_nonnegative(description: str, value: float) -> None:
    """Raise an `InputError` that starts with `description` unless `value` is finite and >= 0."""
    if not (math.isfinite(value) and value >= 0):
        raise InputError(f"{description} is {value}: expected a finite number >= 0.")
