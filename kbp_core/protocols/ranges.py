"""The plausible range of each number in a protocol. A value outside it is a typing or unit error."""

from collections.abc import Iterator

import numpy as np

from kbp_core.domain.prescription import Prescription
from kbp_core.evaluation.dvh_metrics import MAX_VOLUME_CC
from kbp_core.evaluation.metrics import parse_metric
from kbp_core.protocols.schema import Protocol

Range = tuple[str, float | None, float, float]
"""A key, its value if it is set, its minimum and its maximum."""

_MAX_DOSE_GY, _MAX_FRACTION_GY = 150, 40
_MAX_DOSE_RATIO = 2.5  # to the prescription; radiosurgery prescribes to the 50 % isodose
_MAX_DELIVERY = {
    "leaf_span_mm": 800, "leaf_speed_mm_s": 500, "max_gantry_speed_deg_s": 60, "max_dose_rate_mu_min": 10_000,
    "min_segment_mu": 100, "segment_pause_s": 60,
}  # fmt: skip


def check_prescription_range(prescription: Prescription) -> None:
    """Raise `ValueError` for a total dose, fraction count or dose per fraction that no treatment has."""
    _check_range("dose_gy", prescription.dose_gy, 1, _MAX_DOSE_GY)
    _check_range("fractions", prescription.fractions, 1, 99)
    key = f"dose_gy / fractions ({prescription})"
    _check_range(key, prescription.dose_gy / prescription.fractions, 1, _MAX_FRACTION_GY)


def check_protocol_ranges(protocol: Protocol) -> None:
    """Raise `ValueError`, naming the key and the value, for the first number outside its range."""
    for list_ranges in (_list_machine_ranges, _list_optimization_ranges, _list_goal_ranges):
        for entry in list_ranges(protocol):
            _check_range(*entry)


def _check_range(key: str, value: float | None, minimum: float, maximum: float) -> None:
    if value is not None and not minimum <= value <= maximum:
        raise ValueError(f"{key} is {value:g}, but must be from {minimum:g} to {maximum:g}")


def _list_machine_ranges(protocol: Protocol) -> Iterator[Range]:
    for hounsfield, density in protocol.machine.density_table:
        yield "a Hounsfield value in density_table", hounsfield, -32_768, 65_535
        yield f"the density at {hounsfield:g} HU in density_table", density, 0, 25 if hounsfield > 1500 else 4
    for hounsfield, minimum, maximum in ((-1000, 0, 0.2), (0, 0.8, 1.2)):  # air and water define the scale
        density = float(np.interp(hounsfield, *np.transpose(protocol.machine.density_table)))
        yield f"the density at {hounsfield} HU in density_table", density, minimum, maximum
    if protocol.machine.clearance:
        for key, length_mm in protocol.machine.clearance:
            yield f"clearance.{key}", length_mm, 0 if key in ("couch_depth_mm", "margin_mm") else 100, 2000
    for key, maximum in _MAX_DELIVERY.items():
        yield f"delivery.{key}", getattr(protocol.delivery, key), 0, maximum


def _list_optimization_ranges(protocol: Protocol) -> Iterator[Range]:
    dose_gy, max_gy = protocol.prescription.dose_gy, _MAX_DOSE_RATIO * protocol.prescription.dose_gy
    for role, target_gy in protocol.prescription.target_doses_gy.items():
        yield f"the dose of the target {role}", target_gy, 0, max_gy
    yield "normalize_pct", protocol.scoring.normalize_pct, 10, 100
    yield "limit_margin_gy", protocol.solver.limit_margin_gy, 0, dose_gy / 10
    yield "fluence_cap", protocol.solver.fluence_cap, 1, 1000
    for name, term in protocol.solver.terms.items():
        yield f"terms.{name}.threshold_gy", term.threshold_gy, 0, max_gy
    for number, limit in enumerate(protocol.solver.limits, 1):
        min_gy = dose_gy if limit.role in ("body", protocol.target) else 0
        yield f"limits entry {number} min_gy", limit.min_gy, 0, max_gy
        yield f"limits entry {number} max_gy", limit.max_gy, max(limit.min_gy or 0, min_gy), max_gy
    for number, objective in enumerate(protocol.solver.objectives, 1):
        key = f"objectives entry {number}"
        yield f"{key} dose_gy", objective.dose_gy, 0, _MAX_DOSE_GY if objective.predicted else max_gy
        yield f"{key} margin_gy", objective.margin_gy, 0, dose_gy / 2
        yield f"{key} penalty", objective.penalty, 0, 1e9
        yield f"{key} power", objective.power, 0, 10


def _list_goal_ranges(protocol: Protocol) -> Iterator[Range]:
    for metric in (*protocol.scoring.metrics, *(goal.metric for goal in protocol.goals)):
        if parameter_range := parse_metric(metric).parameter_range:
            quantity, value, maximum = parameter_range
            yield f"the {quantity} in the metric {metric}", value, 0, maximum
    for number, goal in enumerate(protocol.goals, 1):
        key = f"goals entry {number} ({goal.name})"
        min_bound, max_bound = 0.0, goal.parsed_metric.max_value
        if goal.role == protocol.target and goal.parsed_metric.is_dose:
            min_bound, max_bound = (
                protocol.prescription.dose_gy / 2,
                _MAX_DOSE_RATIO * protocol.prescription.dose_gy,
            )
        for name, bounds in goal.bounds.items():
            yield from ((f"{key} {name}", bound, min_bound, max_bound) for bound in np.ravel(bounds))
        yield from ((f"{key} target_cc", volume_cc, 0, MAX_VOLUME_CC) for volume_cc in goal.target_cc)
