"""The indices of a target, and the parser of every metric's name.

To add a DVH metric, subclass `DvhMetric` and list it in `_DVH_METRIC_TYPES`. To add an index, extend `INDICES`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache

from kbp_core.evaluation import dvh_metrics
from kbp_core.evaluation.dvh_metrics import CumulativeHistogram, DvhMetric, Metric, ParameterRange
from kbp_core.evaluation.notation import convert_notation
from kbp_core.evaluation.scaled_metrics import Eqd2Metric, RelativeMetric


@dataclass(frozen=True)
class TargetMeasurements:
    """What indices are computed from. Only dose within the body counts."""

    dvh: CumulativeHistogram
    target_cc: float
    prescription_gy: float
    prescription_isodose_cc: float
    half_isodose_cc: float
    distant_max_gy: float  # 2 cm or more from the target
    spill_cc: float  # of the 105 % isodose, outside the target


@dataclass(frozen=True)
class IndexMetric(Metric):
    """An index of how a dose fits its target.

    Attributes
    ----------
    isodose_fraction
        For the ratio of an isodose's volume to the target's that a MaxDVH objective can
        serve, that isodose over the prescription.
    isodose
        The dose that replaces the prescribed one, and its unit, "gy" or "pct".
    """

    title: str
    max_bound: float
    formula: Callable[[TargetMeasurements], float]
    isodose_fraction: float | None = None
    isodose: tuple[float, str] | None = None
    is_index = True

    @property
    def key(self) -> str:
        """Its key in `INDICES`."""
        return "ci" if self.isodose else self.name

    @property
    def label(self) -> str:
        return self.title

    @property
    def decimals(self) -> int:
        return 3 if self.key in ("ci", "hi") else 1 if self.unit else 2

    @property
    def parameter_range(self) -> ParameterRange | None:
        return ("dose", self.isodose[0], 200) if self.isodose else None

    def get_reference_gy(self, prescription_gy: float) -> float:
        """Return the `prescription_gy` to pass to `compute_indices`: the 50 of CI50Gy, or the target's dose."""
        dose, unit = self.isodose or (100, "pct")
        return dose if unit == "gy" else prescription_gy * (dose / 100)

    @property
    def max_value(self) -> float:
        return self.max_bound

    def get_dose_gy(self, limit: float) -> float:
        return 0.0

    def get_objective_dose_gy(self, limit: float, prescription_gy: float) -> float | None:
        if self.isodose_fraction:
            return prescription_gy * self.isodose_fraction
        return limit * (prescription_gy / 100) if self.name == "d2cm_pct" else None


def _compute_homogeneity_index(target: TargetMeasurements) -> float:
    dvh = target.dvh
    return (dvh.get_dose_gy(2) - dvh.get_dose_gy(98)) / max(dvh.get_dose_gy(50), 1e-9)


def _compute_paddick_index(target: TargetMeasurements) -> float:
    covered_cc = float(target.dvh.get_volume_pct(target.prescription_gy)) / 100 * target.dvh.volume_cc
    isodose_cc = target.prescription_isodose_cc
    return covered_cc**2 / (target.target_cc * isodose_cc) if isodose_cc else 0.0


INDICES = {
    index.name: index
    for index in (
        IndexMetric("r100", "R100", 10, lambda t: t.prescription_isodose_cc / t.target_cc),
        IndexMetric("r50", "R50", 50, lambda t: t.half_isodose_cc / t.target_cc, isodose_fraction=0.5),
        IndexMetric("d2cm_pct", "D2cm", 200, lambda t: 100 * t.distant_max_gy / t.prescription_gy),
        IndexMetric("hi", "HI (ICRU 83)", 2, _compute_homogeneity_index),
        IndexMetric("ci", "CI (Paddick)", 1, _compute_paddick_index),
        IndexMetric("spill105_pct", "V105% outside", 1000, lambda t: 100 * t.spill_cc / t.target_cc),
    )
}
_DVH_METRIC_TYPES = (
    dvh_metrics.MeanDoseMetric,
    dvh_metrics.MinDoseMetric,
    dvh_metrics.MaxDoseMetric,
    dvh_metrics.DoseAtVolumeMetric,
    dvh_metrics.VolumeAtDoseMetric,
    dvh_metrics.SparedVolumeMetric,
    dvh_metrics.ColdVolumeDoseMetric,
    dvh_metrics.GeudMetric,
)


@lru_cache(maxsize=1024)
def parse_metric(name: str) -> Metric:
    """Parse a metric's name.

    Parameters
    ----------
    name
        Such as "mean_gy", "d0.1cc_gy", "v70_pct" or "r50", or the TG-263 notation, such as "V95%[%]".

    Returns
    -------
    Metric
        A `DvhMetric` or an `IndexMetric`. Its `name` is never in TG-263 notation.

    Raises
    ------
    ValueError
        If `name` is no metric.
    """
    if metric := _parse_canonical_name(name) or _parse_canonical_name(convert_notation(name)):
        return metric
    raise ValueError(f"'{name}' is not a valid combination of a metric and its units")


def _parse_canonical_name(name: str) -> Metric | None:
    if name in INDICES:
        return INDICES[name]
    if parts := re.fullmatch(r"ci(\d+(?:\.\d+)?)(gy|pct)", name):
        title = f"CI{parts[1]}{'Gy' if parts[2] == 'gy' else '%'} (Paddick)"
        return replace(INDICES["ci"], name=name, title=title, isodose=(float(parts[1]), parts[2]))
    if parts := re.fullmatch(r"eqd2_(\d+(?:\.\d+)?)_(.*)", name):
        base = _parse_physical_name(parts[2])
        return base and Eqd2Metric(name, base, float(parts[1]))
    if metric := _parse_physical_name(name):
        return metric
    base_name = name.replace("pct_", "_") if name.startswith(("v", "cv")) else re.sub("_pct$", "_gy", name)
    base = _parse_physical_name(base_name)
    return base and RelativeMetric(name, base)


def _parse_physical_name(name: str) -> DvhMetric | None:
    return next((kind(name) for kind in _DVH_METRIC_TYPES if re.fullmatch(kind.pattern, name)), None)


def parse_dvh_metric(name: str) -> DvhMetric:
    """Like `parse_metric`, but raise `ValueError` for an index too."""
    if not isinstance(metric := parse_metric(name), DvhMetric):
        raise ValueError(f"'{name}' is an index, not a DVH metric")
    return metric


def format_metric(name: str) -> str:
    """Return the clinical notation of a metric or a predicted value: "d1cc_gy" is D1cc, and "mean_gy" is mean."""
    metric = _parse_canonical_name(name)
    return metric.label if metric else dvh_metrics.format_name(name)


def get_metric_unit(name: str) -> str:
    """Return the unit that the suffix of a metric or a predicted value states, or ""."""
    return dvh_metrics.get_name_unit(name)
