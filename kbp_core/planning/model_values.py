"""Conversion of a model's output to one patient's values and intervals."""

from collections.abc import Mapping
from dataclasses import replace

from kbp_core.diagnostics import Diagnostic
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.model_file import Model
from kbp_core.learn.reference import SimilarCase
from kbp_core.learn.targets import PredictionInterval
from kbp_core.protocols.patient import Patient
from kbp_core.sites.registry import get_site
from kbp_core.sites.site import PredictedValues


def invert_predicted_dvhs(
    patient: Patient, model: Model, dvh_intervals: Mapping[str, DvhPredictionInterval]
) -> tuple[dict[str, float], list[Diagnostic]]:
    """Return the weights that explain the DVHs at the training resolution, and a note for each relaxed limit."""
    from kbp_core.dose.builtin import BuiltinEngine
    from kbp_core.planning.reverse import invert_dvh_intervals

    if settings := model.settings:
        patient = patient.replace_resolution(beamlet_mm=settings.beamlet_mm, grid_mm=settings.grid_mm)
    inversion = invert_dvh_intervals(patient, dvh_intervals, BuiltinEngine())
    return inversion.weights, [
        Diagnostic("dvh_inversion_relaxed", "note", f"In inverting the DVHs: {diagnostic.message}")
        for diagnostic in inversion.diagnostics
        if diagnostic not in patient.diagnostics
    ]


def find_similar_cases(
    patient: Patient, model: Model, features: Mapping[str, float], model_values: PredictedValues
) -> tuple[SimilarCase, ...]:
    """Return the nearest training cases, with their values adapted to `patient`."""
    return tuple(
        replace(case, values=_adapt_subset(patient, model_values, case.values))
        for case in (model.reference.find_similar_cases(features) if model.reference else ())
    )


def _adapt_subset(
    patient: Patient, model_values: PredictedValues, subset: PredictedValues
) -> dict[str, float]:
    """Adapt `subset` to the patient. A site adapts only complete sets, so `model_values` supplies the rest."""
    values = get_site(patient.protocol).adapt_to_patient(patient, {**model_values, **subset})
    return {name: value for name, value in values.items() if name in subset}


def adapt_intervals(
    patient: Patient, model_values: PredictedValues, intervals: Mapping[str, PredictionInterval]
) -> dict[str, PredictionInterval]:
    """Adapt `intervals` to the patient. Mirroring an arc reverses the bounds of its angles."""
    site, adapted = get_site(patient.protocol), {}
    lows, highs = (
        _adapt_subset(patient, model_values, {name: interval[index] for name, interval in intervals.items()})
        for index in (0, 1)
    )
    for name, low in lows.items():
        high = highs[name]
        is_reversed = site.get_quantity(name).unit == "°" and (high - low) % 360 > 180
        adapted[name] = PredictionInterval(high, low) if is_reversed else PredictionInterval(low, high)
    return adapted
