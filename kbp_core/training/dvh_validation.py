"""Trains a DVH model on a cohort, or scores one against it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn import dvh_fit
from kbp_core.learn.dataset import JsonObject, build_table
from kbp_core.learn.dvh_features import FEATURE_VERSION, PREDICTION_POINT_COUNT, TRAINING_POINT_COUNT
from kbp_core.learn.dvh_fit import DvhSample
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.dvh_model import CURVE_LENGTH, DvhLayout, DvhModel
from kbp_core.learn.dvh_score import METRICS
from kbp_core.progress import Progress
from kbp_core.training.cohort import Cohort
from kbp_core.training.dvh_tasks import (
    create_dvh_layout,
    deserialize_dvh_sample,
    invert_predicted_dvhs,
    read_dvh_sample,
)

MAX_TRAINING_CASES = 1000  # bounds memory and time
_CHUNK_POINT_COUNT = 64_000  # cases times points per structure, for the JSON that is in memory at once
MIN_INVERTED_CASES = 20
_READ_STAGE = "Reading DVHs"
_NO_SAMPLE_REASON = "It has no dose, or reading it failed as the notes say."


class _SampleFormat(NamedTuple):
    layout: DvhLayout
    version: int
    point_count: int


class DvhComparison(NamedTuple):
    """One structure's predicted interval, its actual curve and metrics, and the training cohort's median metrics."""

    interval: DvhPredictionInterval
    curve_gy: FloatArray
    metrics: dict[str, float]
    median_metrics: dict[str, float]
    is_worse: bool

    @property
    def errors_gy(self) -> dict[str, float]:
        return {name: abs(value - self.metrics[name]) for name, value in self.interval.metrics.items()}


@dataclass(frozen=True, eq=False)
class DvhValidationResult:
    """A DVH model's results by entry name: held-out `intervals` and `comparisons` by role, and `omissions`."""

    model: DvhModel
    intervals: dict[str, Mapping[str, DvhPredictionInterval]] = field(default_factory=dict)
    comparisons: dict[str, dict[str, DvhComparison]] = field(default_factory=dict)
    omissions: dict[str, str] = field(default_factory=dict)

    def add_case(self, entry: str, sample: DvhSample, intervals: Mapping[str, DvhPredictionInterval]) -> None:
        """Compare the `intervals` predicted for `entry` with the actual DVHs in `sample`."""
        self.intervals[entry], by_role, dose_gy = intervals, {}, sample.dose_gy
        medians_gy = dict(zip(self.model.layout.roles, dose_gy * self.model.medians.array, strict=True))
        for role, row_gy in zip(sample.anatomy.roles, dose_gy * sample.outputs, strict=True):
            if role in intervals and np.isfinite(row_gy).all():
                metrics, median_metrics = (
                    dict(zip(METRICS, r[CURVE_LENGTH:].tolist(), strict=True))
                    for r in (row_gy, medians_gy[role])
                )
                shortfall, _ = self.model.layout.compute_shortfall(
                    role, intervals[role], row_gy[:CURVE_LENGTH], dose_gy
                )
                is_worse = round(shortfall, 3) > self.model.most_shortfall
                by_role[role] = DvhComparison(
                    intervals[role], row_gy[:CURVE_LENGTH], metrics, median_metrics, is_worse
                )
        if by_role:
            self.comparisons[entry] = by_role
        if missing_roles := [role for role in sample.anatomy.roles if role not in by_role]:
            self.omissions[entry] = (
                f"{', '.join(missing_roles)}: outside the dose grid, or too rare in training."
            )

    def compute_figures(self) -> JsonObject:
        """Return the cohort's summary figures, which contain no case names."""
        if not self.comparisons:
            return {}
        cases = list(self.comparisons.values())
        overall = _compute_scores([comparison for case in cases for comparison in case.values()])
        by_role = {role: [case[role] for case in cases if role in case] for role in self.model.layout.roles}
        return {
            "dvh_score_gy": overall["score_gy"],
            "baseline_dvh_score_gy": overall["baseline_score_gy"],
            "band_coverage": overall["band_coverage"],
            "dvhs": {
                "cases": len(cases),
                "flagged_share": float(np.mean([any(c.is_worse for c in case.values()) for case in cases])),
                **overall,
                "roles": {
                    role: _compute_scores(comparisons) for role, comparisons in by_role.items() if comparisons
                },
            },
        }

    def serialize_cases(self) -> list[JsonObject]:
        return [
            {
                "case": entry,
                "predicted": {role: comparison.interval.metrics for role, comparison in by_role.items()},
                "reference": {
                    role: {n: c.metrics[n] for n in c.interval.metrics} for role, c in by_role.items()
                },
                "worse_than_bands": [role for role, comparison in by_role.items() if comparison.is_worse],
            }
            for entry, by_role in sorted(self.comparisons.items())
        ]

    @property
    def diagnostics(self) -> list[Diagnostic]:
        items = [f"{entry} ({reason.rstrip('.')})" for entry, reason in sorted(self.omissions.items())[:5]]
        suffix = f"; and {len(self.omissions) - 5} more" * (len(self.omissions) > 5)
        message = f"The DVH figures leave out: {'; '.join(items)}{suffix}."
        return [Diagnostic("dvh_cases_omitted", "note", message)] if items else []


def _compute_scores(comparisons: Sequence[DvhComparison]) -> JsonObject:
    errors_gy = build_table([comparison.errors_gy for comparison in comparisons], METRICS)
    baseline_errors_gy = [
        abs(c.median_metrics[name] - c.metrics[name]) for c in comparisons for name in c.interval.metrics
    ]
    return {
        "structures": len(comparisons),
        "score_gy": float(np.nanmean(errors_gy)),
        "baseline_score_gy": float(np.mean(baseline_errors_gy)),
        "errors_gy": {
            name: float(np.nanmean(column))
            for name, column in zip(METRICS, errors_gy.T, strict=True)
            if np.isfinite(column).any()
        },
        "band_coverage": float(np.mean([c.interval.contains(c.curve_gy.round(3)) for c in comparisons])),
        "band_width_gy": float(np.mean([c.interval.high_gy - c.interval.low_gy for c in comparisons])),
    }


def train_dvh_model(
    cohort: Cohort, values: Sequence[Mapping[str, float]], progress: Progress
) -> DvhValidationResult | None:
    """Fit a DVH model, or return None if too few cases have a dose.

    `values` holds each example's predicted values, which may determine its beams.
    """
    layout = create_dvh_layout(cohort.protocol)
    all_samples = dict(
        _read_samples(
            cohort, _SampleFormat(layout, FEATURE_VERSION, TRAINING_POINT_COUNT), values[:MAX_TRAINING_CASES]
        )
    )
    samples = {
        entry: sample for entry, sample in all_samples.items() if sample and np.isfinite(sample.outputs).any()
    }
    if len(samples) < dvh_fit.MIN_CASES:
        return None
    model, intervals = dvh_fit.fit_dvh_model(layout, list(samples.values()), progress)
    result = DvhValidationResult(
        model, omissions={entry: _NO_SAMPLE_REASON for entry in all_samples if entry not in samples}
    )
    for (entry, sample), case_intervals in zip(samples.items(), intervals, strict=True):
        result.add_case(entry, sample, case_intervals)
    return result


def validate_dvh_model(
    model: DvhModel, cohort: Cohort, values: Sequence[Mapping[str, float]]
) -> DvhValidationResult:
    """Score `model` on every example, and on the excluded cases that OpenKBP's score counts."""
    result = DvhValidationResult(model)
    sample_format = _SampleFormat(model.layout, model.version, PREDICTION_POINT_COUNT)
    excluded_contents = cohort.map_excluded_openkbp_cases(
        read_dvh_sample, _build_sample_arguments(cohort, sample_format, {}), stage=_READ_STAGE
    )
    excluded_samples = (
        (entry, deserialize_dvh_sample(content) if content else None)
        for entry, content in excluded_contents.items()
    )
    for entry, sample in chain(_read_samples(cohort, sample_format, values), excluded_samples):
        if sample:
            result.add_case(entry, sample, model.predict_intervals(sample.anatomy, sample.dose_gy))
        else:
            result.omissions[entry] = cohort.excluded.get(entry, _NO_SAMPLE_REASON)
    return result


def compute_reversed_weights(
    cohort: Cohort, result: DvhValidationResult, names: Sequence[str], max_count: int
) -> FloatArray:
    """Return the weights (examples, names) that explain the first cases' predicted DVHs. Other rows are NaN."""
    entry_names = [e.entry for e in cohort.examples if e.entry in result.intervals][
        : max(max_count, MIN_INVERTED_CASES)
    ]
    arguments = {
        entry: {role: interval.as_json() for role, interval in result.intervals[entry].items()}
        for entry in entry_names
    }
    results = cohort.map_cases(
        invert_predicted_dvhs,
        [arguments.get(example.entry) for example in cohort.examples],
        stage="Inverting predicted DVHs",
    )
    return build_table([weights or {} for weights in results], names)


def _build_sample_arguments(
    cohort: Cohort, sample_format: _SampleFormat, values: Mapping[str, float]
) -> JsonObject:
    """Omit `values` if the beams are fixed, and otherwise round them, so that a refit keeps the cache valid."""
    has_fixed_beams = cohort.protocol.beams.arc_step_deg is None
    rounded_values = (
        {}
        if has_fixed_beams
        else {name: round(value, 1) for name, value in values.items() if np.isfinite(value)}
    )
    layout, version, point_count = sample_format
    return {
        "layout": layout.model_dump(mode="json"),
        "version": version,
        "point_count": point_count,
        "values": rounded_values,
    }


def _read_samples(
    cohort: Cohort, sample_format: _SampleFormat, values: Sequence[Mapping[str, float]]
) -> Iterator[tuple[str, DvhSample | None]]:
    """Yield the entry name and the sample of each of the first `len(values)` examples."""
    chunk_size = _CHUNK_POINT_COUNT // sample_format.point_count
    for start in range(0, len(values), chunk_size):
        arguments = {
            i: _build_sample_arguments(cohort, sample_format, values[i])
            for i in range(start, min(start + chunk_size, len(values)))
        }
        contents = cohort.map_cases(
            read_dvh_sample, [arguments.get(i) for i in range(len(cohort.examples))], stage=_READ_STAGE
        )
        for i in arguments:
            yield (
                cohort.examples[i].entry,
                deserialize_dvh_sample(content) if (content := contents[i]) else None,
            )
