"""The treatment machine's collimator and limits: the protocol's `[delivery]` table."""

from typing import Any, Self

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from kbp_core.domain.collimators import COLLIMATORS, TYPICAL_COLLIMATOR
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.records import Record

DEFAULT_MLC = "millennium120"
DEFAULT_MACHINE_NAME = "RESEARCH"
_JAW_OVERTRAVEL_MM = (20.0, 100.0)
_UNIFORM, _CUSTOM = "uniform", "custom"
_GEOMETRY_KEYS = {_UNIFORM: ("leaf_width_mm", "leaf_pairs"), _CUSTOM: ("leaf_boundaries_mm",)}
_COLLIMATOR_KEYS = ("leaf_speed_mm_s", "leaf_transmission", "dosimetric_leaf_gap_mm")


class MachineLimits(Record):
    """Lengths are in the isocentre's plane, and monitor units are for one fraction.

    The leaves are given by one of `mlc`, `leaf_boundaries_mm`, or `leaf_pairs` and `leaf_width_mm`. Validation
    fills in the others, except `leaf_boundaries_mm`: read `leaf_edges_mm`.
    """

    mlc: str = DEFAULT_MLC
    leaf_boundaries_mm: tuple[float, ...] = Field(default=(), max_length=202)
    leaf_width_mm: float = Field(default=5, ge=2, le=20)  # of the narrowest pair
    leaf_pairs: int = Field(default=61, ge=3, le=201)
    leaf_travel_mm: float = Field(default=150, ge=10, le=400)  # from the axis, in either direction
    leaf_span_mm: float = Field(default=150, ge=20)  # between the extreme leaves of one bank
    leaf_gap_mm: float = Field(default=0.5, ge=0.1, le=2)  # the minimum opening of an unparked pair
    jaw_overtravel_mm: tuple[NonNegativeFloat, NonNegativeFloat] = _JAW_OVERTRAVEL_MM  # past the axis: X, Y
    leaf_speed_mm_s: PositiveFloat = TYPICAL_COLLIMATOR.leaf_speed_mm_s
    leaf_transmission: float = Field(default=TYPICAL_COLLIMATOR.leaf_transmission, ge=0, le=0.05)
    dosimetric_leaf_gap_mm: float = Field(default=TYPICAL_COLLIMATOR.dosimetric_leaf_gap_mm, ge=0, le=4)
    min_gantry_speed_deg_s: PositiveFloat = 0.5
    max_gantry_speed_deg_s: PositiveFloat = 4.8
    min_dose_rate_mu_min: PositiveFloat = 60
    max_dose_rate_mu_min: PositiveFloat = 600
    control_point_deg: float = Field(default=4, ge=1, le=6)  # the maximum step of an arc
    max_segments: int = Field(default=70, ge=1, le=500)  # of a whole plan
    min_segment_mu: float = Field(default=2, ge=0.1)
    segment_pause_s: float = Field(default=1, ge=0)  # the minimum beam-off time between segments
    # The clinical range of a plan. None stands for the technique's default.
    max_mu_per_cgy: PositiveFloat | None = None
    min_complexity_score: float | None = Field(default=None, ge=0, le=1)
    # DICOM's short string: up to 16 printable ASCII characters, without a backslash.
    machine_name: str = Field(default=DEFAULT_MACHINE_NAME, pattern=r"^[!-\[\]-~][ -\[\]-~]{0,15}$")
    energy_mv: float | None = Field(default=None, ge=1, le=30)  # None accepts the beam model's

    @property
    def leaf_edges_mm(self) -> FloatArray:
        """The pairs' boundaries along Y, (pairs + 1,)."""
        if self.mlc == _UNIFORM:
            return (np.arange(self.leaf_pairs + 1) - self.leaf_pairs / 2) * self.leaf_width_mm
        if self.mlc == _CUSTOM:
            return np.array(self.leaf_boundaries_mm, float)
        return COLLIMATORS[self.mlc].leaf_edges_mm

    @property
    def mlc_title(self) -> str:
        """The collimator's name for a report, such as "Millennium 120"."""
        if self.mlc in COLLIMATORS:
            return COLLIMATORS[self.mlc].title
        return f"{self.leaf_pairs} pairs {'of' if self.mlc == _UNIFORM else 'from'} {self.leaf_width_mm:g} mm"

    def replace_mlc(self, mlc: str) -> "MachineLimits":
        """Return the limits with the leaves of `COLLIMATORS[mlc]`. Raise `InputError` for an unknown name."""
        if mlc not in COLLIMATORS:
            raise InputError(f'Invalid `mlc="{mlc}"`: expected one of {", ".join(COLLIMATORS)}.')
        if mlc == self.mlc:
            return self
        excluded = {*_COLLIMATOR_KEYS, *_GEOMETRY_KEYS[_UNIFORM], *_GEOMETRY_KEYS[_CUSTOM]}
        return self.model_validate({key: value for key, value in self if key not in excluded} | {"mlc": mlc})

    def as_json(self) -> dict[str, Any]:
        """Return every value. `model_dump` omits those that follow from others."""
        return dict(self) | {
            "leaf_boundaries_mm": self.leaf_edges_mm.tolist(),
            "jaw_overtravel_mm": list(self.jaw_overtravel_mm),
        }

    @model_validator(mode="before")
    @classmethod
    def _fill_in_collimator(cls, content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        kinds = [kind for kind, keys in _GEOMETRY_KEYS.items() if content.keys() & keys]
        if len(kinds) + ("mlc" in content) > 1:
            raise ValueError("give only one of mlc, leaf_boundaries_mm, or leaf_pairs and leaf_width_mm")
        if "mlc" in content and content["mlc"] not in list(COLLIMATORS):
            raise ValueError(f"mlc is {content['mlc']!r}, but must be one of {', '.join(COLLIMATORS)}")
        mlc = kinds[0] if kinds else content.get("mlc", DEFAULT_MLC)
        if mlc == _UNIFORM:
            return content | {"mlc": mlc}
        collimator = COLLIMATORS.get(mlc, TYPICAL_COLLIMATOR)
        widths_mm = _compute_leaf_widths_mm(content.get("leaf_boundaries_mm", collimator.leaf_edges_mm))
        geometry = {"mlc": mlc, "leaf_pairs": len(widths_mm), "leaf_width_mm": float(widths_mm.min())}
        return {key: getattr(collimator, key) for key in _COLLIMATOR_KEYS} | content | geometry

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.leaf_span_mm < 2 * self.leaf_width_mm:
            raise ValueError("leaf_span_mm must be at least twice leaf_width_mm")
        if self.min_gantry_speed_deg_s > self.max_gantry_speed_deg_s / 1.1:
            raise ValueError("max_gantry_speed_deg_s must be at least 10 % above min_gantry_speed_deg_s")
        if self.min_dose_rate_mu_min > self.max_dose_rate_mu_min:
            raise ValueError("min_dose_rate_mu_min is above max_dose_rate_mu_min")
        return self

    @model_serializer(mode="wrap")
    def _omit_derived_keys(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Dump only what validation cannot restore. Uniform leaves keep the keys that stored digests cover."""
        collimator = COLLIMATORS.get(self.mlc, TYPICAL_COLLIMATOR)
        defaults = {key: getattr(collimator, key) for key in _COLLIMATOR_KEYS}
        defaults |= {"machine_name": DEFAULT_MACHINE_NAME, "leaf_boundaries_mm": ()}
        defaults["jaw_overtravel_mm"] = _JAW_OVERTRAVEL_MM
        omitted = {key for key, default in defaults.items() if getattr(self, key) == default}
        omitted |= {key for key, value in self if value is None}
        if self.mlc == _UNIFORM:
            omitted.discard("leaf_speed_mm_s")
        else:
            omitted.update(_GEOMETRY_KEYS[_UNIFORM])
        if self.mlc in (DEFAULT_MLC, _UNIFORM, _CUSTOM):
            omitted.add("mlc")
        return {key: value for key, value in serialize(self).items() if key not in omitted}


def _compute_leaf_widths_mm(boundaries_mm: Any) -> FloatArray:
    """Return the widths between `boundaries_mm`. Raise `ValueError` unless they describe a collimator."""
    message = "leaf_boundaries_mm must be 4 or more numbers that ascend through 0 in steps of 2 to 20 mm"
    try:
        edges_mm = np.fromiter(boundaries_mm, float)
    except (TypeError, ValueError):
        raise ValueError(message) from None
    widths_mm = np.diff(edges_mm).round(6)
    if (
        len(widths_mm) < 3
        or not ((widths_mm >= 2) & (widths_mm <= 20)).all()
        or edges_mm[0] * edges_mm[-1] >= 0
    ):
        raise ValueError(message)
    return widths_mm
