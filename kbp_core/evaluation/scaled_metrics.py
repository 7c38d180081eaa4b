"""DVH metrics on another dose scale than Gy: percentages of the prescribed dose, and EQD2."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kbp_core.domain.prescription import Prescription
from kbp_core.evaluation.dvh_metrics import (
    CumulativeHistogram,
    DvhMetric,
    ParameterRange,
    compute_differential_dvh,
)
from kbp_core.geometry.grid import FloatArray

_MAX_DOSE_PCT = 250
_MAX_EQD2_GY = 1000


@dataclass(frozen=True, eq=False)
class _ScaledHistogram:
    """A `CumulativeHistogram` whose dose axis is converted."""

    dose_gy: FloatArray
    volume_pct: FloatArray
    volume_cc: float
    mean_gy: float

    def get_dose_gy(self, volume_pct: float) -> float:
        return float(np.interp(-volume_pct, -self.volume_pct, self.dose_gy))

    def get_volume_pct(self, dose_gy: float) -> FloatArray:
        return np.asarray(
            np.interp(dose_gy * (1 - 1e-6), self.dose_gy, self.volume_pct)
        )  # "at least", in float32


class ScaledMetric(DvhMetric):
    """The metric `base`, with each of its doses read on another scale. `to_physical` gives its DVH point."""

    def __init__(self, name: str, base: DvhMetric) -> None:
        super().__init__(name)
        self.base = base

    @abstractmethod
    def convert_from_gy(self, dose_gy: FloatArray, prescription: Prescription) -> FloatArray:
        """Convert total physical doses to this scale."""

    @abstractmethod
    def convert_to_gy(self, dose: float, prescription: Prescription) -> float:
        """Invert `convert_from_gy`."""

    @property
    def is_physical(self) -> bool:
        return False

    @property
    def is_dose(self) -> bool:
        return False

    @property
    def is_hot_spot(self) -> bool:
        return self.base.is_hot_spot

    @property
    def increases_with_dose(self) -> bool:
        return self.base.increases_with_dose

    @property
    def needs_whole_volume(self) -> bool:
        return self.base.needs_whole_volume

    @property
    def max_value(self) -> float:
        if not self.base.is_dose:
            return self.base.max_value
        return _MAX_DOSE_PCT if self.is_relative else _MAX_EQD2_GY

    @property
    def parameter_range(self) -> ParameterRange | None:
        return self.base.parameter_range

    def exceeds_volume(self, volume_cc: float) -> bool:
        return self.base.exceeds_volume(volume_cc)

    def compute_value(self, dvh: CumulativeHistogram) -> float:
        raise ValueError(f"'{self.name}' depends on the prescription, which a DVH does not have")

    def evaluate(self, dvh: CumulativeHistogram, prescription: Prescription) -> float:
        doses = self.convert_from_gy(dvh.dose_gy, prescription)
        centres, fractions = compute_differential_dvh(doses, dvh.volume_pct)
        return self.base.compute_value(
            _ScaledHistogram(doses, dvh.volume_pct, dvh.volume_cc, float(centres @ fractions))
        )

    def to_physical(self, prescription: Prescription) -> tuple[str, Callable[[float], float]]:
        """The result is exact, except for the mean and gEUD of EQD2, which convert as a uniform dose does."""

        def convert(dose: float) -> float:
            return round(self.convert_to_gy(dose, prescription), 4)

        return self.base.convert_name(convert), convert if self.base.is_dose else float


class RelativeMetric(ScaledMetric):
    """Doses in % of the prescribed dose: `v95pct_pct`, `cv50pct_cc`, `d95_pct` or `max_pct`."""

    is_relative = True

    @property
    def label(self) -> str:
        return self.base.label + ("" if self.base.is_dose else "%")

    def convert_from_gy(self, dose_gy: FloatArray, prescription: Prescription) -> FloatArray:
        return dose_gy * (100 / prescription.dose_gy)

    def convert_to_gy(self, dose: float, prescription: Prescription) -> float:
        return dose * prescription.dose_gy / 100


class Eqd2Metric(ScaledMetric):
    """Each point's equivalent dose in 2 Gy fractions: `eqd2_3_d2cc_gy` is D2cc at an α/β of 3 Gy."""

    def __init__(self, name: str, base: DvhMetric, alpha_beta_gy: float) -> None:
        super().__init__(name, base)
        if not 0.5 <= alpha_beta_gy <= 50:
            raise ValueError(f"α/β is {alpha_beta_gy:g} Gy, but must be from 0.5 to 50")
        self.alpha_beta_gy = alpha_beta_gy

    @property
    def label(self) -> str:
        return f"{self.base.label} EQD2 (α/β {self.alpha_beta_gy:g})"

    def convert_from_gy(self, dose_gy: FloatArray, prescription: Prescription) -> FloatArray:
        return dose_gy * (dose_gy / prescription.fractions + self.alpha_beta_gy) / (2 + self.alpha_beta_gy)

    def convert_to_gy(self, dose: float, prescription: Prescription) -> float:
        ratio_gy, fractions = self.alpha_beta_gy, prescription.fractions
        return float(
            fractions / 2 * (np.sqrt(ratio_gy**2 + 4 * dose * (2 + ratio_gy) / fractions) - ratio_gy)
        )
