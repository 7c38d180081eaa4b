"""The `Metric` base class, and the metrics that are read from one DVH in Gy."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from kbp_core.domain.prescription import Prescription
from kbp_core.geometry.grid import FloatArray

DvhPoint = tuple[float, float]
"""A dose in Gy and a volume in %."""
ParameterRange = tuple[str, float, float]
"""What the number in a metric's name is, its value, and its plausible maximum."""

MAX_VOLUME_CC = 100_000
_MAX_DOSE_GY = 200
_UNITS = {"gy": "Gy", "pct": "%", "cc": "cc"}
_MAX_VALUES = {"Gy": _MAX_DOSE_GY, "%": 100, "cc": MAX_VOLUME_CC}
_NUMBER = r"(\d+(?:\.\d+)?)"
_MAX_HOT_SPOT_VOLUME = 2  # in cc or %
_MIN_POINT_VOLUME_CC = 0.01


class CumulativeHistogram(Protocol):
    """What metrics read from a `Dvh`."""

    @property
    def dose_gy(self) -> FloatArray: ...
    @property
    def volume_pct(self) -> FloatArray: ...
    @property
    def volume_cc(self) -> float: ...
    @property
    def mean_gy(self) -> float: ...
    def get_dose_gy(self, volume_pct: float) -> float: ...
    def get_volume_pct(self, dose_gy: float) -> FloatArray: ...


@dataclass(frozen=True)
class Metric:
    """A quantity that a goal can bound. Made by `parse_metric`; subclasses override what applies to them."""

    name: str
    is_index: ClassVar[bool] = False

    @property
    def label(self) -> str:
        """The clinical notation, such as D1cc."""
        return format_name(self.name)

    @property
    def unit(self) -> str:
        """One of "Gy", "%", "cc" and ""."""
        return get_name_unit(self.name)

    @property
    def decimals(self) -> int:
        """The least number of decimals that a value is displayed and judged with."""
        return 2 if self.unit == "cc" else 1

    @property
    def increases_with_dose(self) -> bool:
        """False for a spared volume."""
        return True

    @property
    def is_relative(self) -> bool:
        """Whether its doses are percentages of a prescribed dose."""
        return False

    @property
    def is_physical(self) -> bool:
        """Whether it is independent of the prescription: neither relative nor in EQD2."""
        return not self.is_relative

    def to_physical(self, prescription: Prescription) -> "tuple[str, Callable[[float], float]]":
        """Return the name of the equivalent metric in Gy, and the function that converts a bound to it."""
        return self.name, float

    @property
    def is_dose(self) -> bool:
        """Whether the value is a physical dose in Gy."""
        return self.unit == "Gy"

    @property
    def is_hot_spot(self) -> bool:
        """Whether it is the maximum dose, or the dose to at most 2 cc or 2 %."""
        return False

    @property
    def needs_whole_volume(self) -> bool:
        """Whether the value is unknown for a truncated structure."""
        return True

    @property
    def max_value(self) -> float:
        """The largest plausible bound."""
        return _MAX_VALUES[self.unit]

    @property
    def parameter_range(self) -> ParameterRange | None:
        """The number in the name, if there is one."""
        return None

    def exceeds_volume(self, volume_cc: float) -> bool:
        """Return whether it refers to more than a structure's `volume_cc`, as D1cc may."""
        return False

    def get_whole_volume(self, volume_cc: float) -> float | None:
        """Return the value for a whole structure of `volume_cc`, or None if the metric is no volume."""
        return None

    def get_dose_gy(self, limit: float) -> float:
        """Return the dose that a bound refers to: `limit` itself, the 70 of V70, or 0 for an index."""
        return float(limit)

    def get_dvh_point(self, limit: float, volume_cc: float) -> DvhPoint | None:
        """Return the bound `limit` as a point on the DVH of a structure of `volume_cc`, if it is one."""
        return None

    def get_objective_dose_gy(self, limit: float, prescription_gy: float) -> float | None:
        """Return the dose of an objective for the bound `limit`, or None if the bound defines no such dose."""
        return limit if self.is_dose else None

    def compute_lower_bound(self, volume_fraction: float, volume_cc: float, dose_gy: float) -> float:
        """Return the value if `volume_fraction` of a structure gets `dose_gy`, and the rest no dose."""
        return 0.0

    def convert_name(self, convert_dose_gy: Callable[[float], float]) -> str:
        """Return the name with `convert_dose_gy` applied to the dose in it, if it has one."""
        return self.name


class DvhMetric(Metric, ABC):
    """A metric that is read from one structure's DVH. Its name matches `pattern`."""

    pattern: ClassVar[str]

    @abstractmethod
    def compute_value(self, dvh: CumulativeHistogram) -> float:
        """Return the value on `dvh`, in `unit`. Raise `ValueError` unless it `is_physical`."""

    def evaluate(self, dvh: CumulativeHistogram, prescription: Prescription) -> float:
        """Return the value on `dvh`. Relative doses and EQD2 refer to `prescription`."""
        return self.compute_value(dvh)


class MeanDoseMetric(DvhMetric):
    """`mean_gy`."""

    pattern = "mean_gy"

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        return dvh.mean_gy

    def compute_lower_bound(self, volume_fraction: float, volume_cc: float, dose_gy: float) -> float:
        return volume_fraction * dose_gy


class MinDoseMetric(DvhMetric):
    """`min_gy`."""

    pattern = "min_gy"

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        return float(dvh.dose_gy[0])

    def get_dvh_point(self, limit: float, volume_cc: float) -> DvhPoint:
        return limit, 100.0


class MaxDoseMetric(DvhMetric):
    """`max_gy`."""

    pattern = "max_gy"
    is_hot_spot = True
    needs_whole_volume = False

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        return float(dvh.dose_gy[-1])

    def get_dvh_point(self, limit: float, volume_cc: float) -> DvhPoint:
        return limit, 0.0

    def compute_lower_bound(self, volume_fraction: float, volume_cc: float, dose_gy: float) -> float:
        return dose_gy if volume_fraction * volume_cc > _MIN_POINT_VOLUME_CC else 0.0


class _ParameterizedMetric(DvhMetric):
    """Its `pattern` has two groups: the number, and "cc" if the volume is absolute."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        match = re.fullmatch(self.pattern, name)
        assert match is not None
        self.parameter, self.is_absolute = float(match[1]), match[2] == "cc"

    @property
    def needs_whole_volume(self) -> bool:
        return not self.is_absolute

    def _convert_to_pct(self, volume: float, volume_cc: float) -> float:
        return volume * (100 / volume_cc if self.is_absolute else 1)


class DoseAtVolumeMetric(_ParameterizedMetric):
    """The minimum dose in the hottest part of a structure: `d95_gy` (95 % of it) or `d0.1cc_gy`."""

    pattern = rf"d{_NUMBER}(cc)?_gy"

    @property
    def is_hot_spot(self) -> bool:
        return self.parameter <= _MAX_HOT_SPOT_VOLUME

    @property
    def parameter_range(self) -> ParameterRange:
        return "volume", self.parameter, MAX_VOLUME_CC if self.is_absolute else 100

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        return dvh.get_dose_gy(self._convert_to_pct(self.parameter, dvh.volume_cc))

    def exceeds_volume(self, volume_cc: float) -> bool:
        return self.is_absolute and self.parameter > volume_cc

    def get_dvh_point(self, limit: float, volume_cc: float) -> DvhPoint:
        return limit, self._convert_to_pct(self.parameter, volume_cc)

    def compute_lower_bound(self, volume_fraction: float, volume_cc: float, dose_gy: float) -> float:
        return dose_gy if volume_fraction * (volume_cc if self.is_absolute else 100) > self.parameter else 0.0


class VolumeAtDoseMetric(_ParameterizedMetric):
    """The volume that gets at least a dose in Gy: `v54.3_pct` or `v50_cc`."""

    pattern = rf"v{_NUMBER}_(pct|cc)"

    @property
    def parameter_range(self) -> ParameterRange:
        return "dose", self.parameter, _MAX_DOSE_GY

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        return float(dvh.get_volume_pct(self.parameter)) * (dvh.volume_cc / 100 if self.is_absolute else 1)

    def get_whole_volume(self, volume_cc: float) -> float:
        return volume_cc if self.is_absolute else 100

    def get_dose_gy(self, limit: float) -> float:
        return self.parameter

    def get_dvh_point(self, limit: float, volume_cc: float) -> DvhPoint:
        return self.parameter, self._convert_to_pct(limit, volume_cc)

    def compute_lower_bound(self, volume_fraction: float, volume_cc: float, dose_gy: float) -> float:
        return volume_fraction * self.get_whole_volume(volume_cc) if dose_gy >= self.parameter else 0.0

    def convert_name(self, convert_dose_gy: Callable[[float], float]) -> str:
        return f"v{round(convert_dose_gy(self.parameter), 4):g}_{'cc' if self.is_absolute else 'pct'}"


class SparedVolumeMetric(_ParameterizedMetric):
    """The volume that gets less than a dose in Gy: `cv12.5_cc` or `cv12.5_pct`. Its lower bound limits dose."""

    pattern = rf"cv{_NUMBER}_(pct|cc)"
    needs_whole_volume = True
    increases_with_dose = False

    @property
    def parameter_range(self) -> ParameterRange:
        return "dose", self.parameter, _MAX_DOSE_GY

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        return (1 - float(dvh.get_volume_pct(self.parameter)) / 100) * self.get_whole_volume(dvh.volume_cc)

    def get_whole_volume(self, volume_cc: float) -> float:
        return volume_cc if self.is_absolute else 100

    def get_dose_gy(self, limit: float) -> float:
        return self.parameter

    def get_dvh_point(self, limit: float, volume_cc: float) -> DvhPoint:
        return self.parameter, 100 - self._convert_to_pct(limit, volume_cc)

    def convert_name(self, convert_dose_gy: Callable[[float], float]) -> str:
        return f"cv{round(convert_dose_gy(self.parameter), 4):g}_{'cc' if self.is_absolute else 'pct'}"


class ColdVolumeDoseMetric(_ParameterizedMetric):
    """The maximum dose in the coldest part of a structure: `dc1500cc_gy` or `dc30_gy` (30 % of it)."""

    pattern = rf"dc{_NUMBER}(cc)?_gy"
    needs_whole_volume = True

    @property
    def parameter_range(self) -> ParameterRange:
        return "volume", self.parameter, MAX_VOLUME_CC if self.is_absolute else 100

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        return dvh.get_dose_gy(100 - self._convert_to_pct(self.parameter, dvh.volume_cc))

    def exceeds_volume(self, volume_cc: float) -> bool:
        return self.is_absolute and self.parameter > volume_cc

    def get_dvh_point(self, limit: float, volume_cc: float) -> DvhPoint:
        return limit, 100 - self._convert_to_pct(self.parameter, volume_cc)


class GeudMetric(DvhMetric):
    """The generalised equivalent uniform dose with the exponent `parameter`: `geud8_gy` or `geud-10_gy`."""

    pattern = r"geud(-?\d+(?:\.\d+)?)_gy"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.parameter = float(name.removeprefix("geud").removesuffix("_gy"))
        if not 0.01 <= abs(self.parameter) <= 100:
            raise ValueError(
                f"the exponent of gEUD is {self.parameter:g}, but its magnitude must be from 0.01 to 100"
            )

    @property
    def label(self) -> str:
        return f"gEUD(a={self.parameter:g})"

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        dose_gy, fractions = compute_differential_dvh(dvh.dose_gy, dvh.volume_pct)
        scale_gy = dose_gy[-1 if self.parameter > 0 else 0]  # keeps every power at or below 1
        if scale_gy <= 0:
            return 0.0
        return float(scale_gy * (fractions @ (dose_gy / scale_gy) ** self.parameter) ** (1 / self.parameter))


def compute_differential_dvh(dose_gy: FloatArray, volume_pct: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the central dose and the volume fraction of each non-empty bin of a cumulative DVH."""
    fractions = (volume_pct[:-1] - volume_pct[1:]) / 100
    return ((dose_gy[:-1] + dose_gy[1:]) / 2).clip(min=0)[fractions > 0], fractions[fractions > 0]


def format_name(name: str) -> str:
    """Return the clinical notation that follows from a name alone: "d1cc_gy" is D1cc, and "mean_gy" is mean."""
    stem = name.rpartition("_")[0] or name
    return stem if stem.isalpha() else re.sub(r"^(cv|dc|.)", lambda prefix: prefix[0].upper(), stem)


def get_name_unit(name: str) -> str:
    """Return the unit that the suffix of a metric or a predicted value states, or ""."""
    return _UNITS.get(name.rpartition("_")[2], "")
