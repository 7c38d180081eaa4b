"""Finds the cases whose anatomy, dose or labels are unlike the rest of their cohort."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from kbp_core.diagnostics import get_review_reasons
from kbp_core.domain.roles import format_role
from kbp_core.geometry.grid import FloatArray
from kbp_core.learn.dataset import TrainingCase
from kbp_core.learn.model_file import Model
from kbp_core.learn.reference import get_regime
from kbp_core.planning.model_checks import check_feature_ranges, diagnose_feature_ranges
from kbp_core.planning.sparing import assess_sparing
from kbp_core.protocols.matching import list_known_roles
from kbp_core.sites.registry import get_site
from kbp_core.training.cohort import Cohort
from kbp_core.training.dvh_validation import DvhValidationResult
from kbp_core.training.spec import CrossValidationResult

_LABEL_ERROR_FACTOR = 2  # times an interval's half-width
_MAX_ROBUST_Z_SCORE = 4
_MAD_TO_SD = 1.4826
_MIN_CASES = 10  # for a median absolute deviation
# Lower bounds on the standard deviations, which a small or uniform cohort underestimates.
_MIN_LOG_VOLUME_SD, _MIN_DISTANCE_SD_MM = 0.15, 5.0


class Outlier(NamedTuple):
    """One finding. "data" is a doubt about the case's files, structures or labels."""

    kind: Literal["geometric", "dosimetric", "data"]
    reason: str


def find_outliers(
    model: Model,
    cross_validation: CrossValidationResult,
    losses: FloatArray,
    dvhs: DvhValidationResult | None,
) -> dict[str, list[Outlier]]:
    """Return the findings of each flagged case, by pseudonym. `losses` are those of the chosen method."""
    examples, outliers = cross_validation.examples, defaultdict(list)
    for example in examples:
        for reason in get_review_reasons(example.outlier_diagnostics):
            outliers[example.pseudonym].append(Outlier("data", reason))
    for example, reason in _find_unusual_structures(examples):
        outliers[example.pseudonym].append(Outlier("geometric", reason))
    for example in examples if cross_validation.model else ():
        diagnostics = diagnose_feature_ranges(check_feature_ranges(model, example.features))
        for reason in get_review_reasons(diagnostics):
            outliers[example.pseudonym].append(Outlier("geometric", reason))
    for example, reason in (
        *(_find_unusual_doses(model, cross_validation.cohort, dvhs) if dvhs else ()),
        *_find_unusual_labels(model, cross_validation, losses),
    ):
        outliers[example.pseudonym].append(Outlier("dosimetric", reason))
    return dict(outliers)


def _find_unusual_structures(examples: Sequence[TrainingCase]) -> Iterator[tuple[TrainingCase, str]]:
    """Flag each structure whose volume, or distance from the target, has an extreme robust z-score."""
    fingerprints = [example.metadata.get("fingerprint", {}) for example in examples]
    for role in dict.fromkeys(role for fingerprint in fingerprints for role in fingerprint):
        rows = np.array([fingerprint.get(role, [np.nan] * 4) for fingerprint in fingerprints])
        log_volumes, distances_mm = rows[:, 0], np.linalg.norm(rows[:, 1:], axis=1)
        for i in _find_extreme_indices(log_volumes, _MIN_LOG_VOLUME_SD):
            volume_cc, median_cc = np.exp([log_volumes[i], np.nanmedian(log_volumes)])
            yield (
                examples[i],
                f"{format_role(role)} has {volume_cc:,.1f} cc, against a median of {median_cc:,.1f}.",
            )
        for i in _find_extreme_indices(distances_mm, _MIN_DISTANCE_SD_MM):
            reason = f"{format_role(role)} is centred {distances_mm[i]:.0f} mm from the target"
            yield examples[i], f"{reason}, against a median of {np.nanmedian(distances_mm):.0f}."


def _find_extreme_indices(values: FloatArray, min_sd: float) -> list[int]:
    if np.isfinite(values).sum() < _MIN_CASES:
        return []
    deviations = np.abs(values - np.nanmedian(values))
    sd = max(_MAD_TO_SD * float(np.nanmedian(deviations)), min_sd)
    return np.flatnonzero(deviations > _MAX_ROBUST_Z_SCORE * sd).tolist()


def _find_unusual_doses(
    model: Model, cohort: Cohort, dvhs: DvhValidationResult
) -> Iterator[tuple[TrainingCase, str]]:
    """Flag each organ or target that `kbp score` would flag against its held-out DVH."""
    known_roles = {*cohort.protocol.contoured_roles, *list_known_roles()} - {"body"}
    for example in cohort.examples:
        comparisons = {r: c for r, c in dvhs.comparisons.get(example.entry, {}).items() if r in known_roles}
        means_gy = {role: c.metrics["mean_gy"] for role, c in comparisons.items() if not c.interval.is_target}
        intervals = {role: comparison.interval for role, comparison in comparisons.items()}
        organs = assess_sparing(model, means_gy, intervals, cohort.settings.dose_gy)
        reasons = {
            role: f"{format_role(role)}'s DVH is worse than predicted."
            for role, c in comparisons.items()
            if c.is_worse
        }
        reasons |= {organ.role: organ.format_message() for organ in organs if organ.is_flagged}
        yield from ((example, reason) for reason in reasons.values())


def _find_unusual_labels(
    model: Model, cross_validation: CrossValidationResult, losses: FloatArray
) -> Iterator[tuple[TrainingCase, str]]:
    """Flag each label of the worst decile of cases whose error exceeds twice its interval's half-width."""
    regime, site = model.reference and model.reference.regime, get_site(cross_validation.cohort.protocol)
    predicted = cross_validation.predicted[cross_validation.chosen]
    for i in np.flatnonzero(losses >= np.nanquantile(losses, 0.9)).tolist():
        example = cross_validation.examples[i]
        for name, value in zip(cross_validation.scales, predicted[i], strict=True):
            if name in example.labels and (target := model.targets.get(name)):
                actual = example.labels[name]
                half_width = target.half_widths[get_regime(example.features, regime or None)]
                if (
                    half_width
                    and target.compute_nonconformity(actual, value) > _LABEL_ERROR_FACTOR * half_width
                ):
                    yield (
                        example,
                        f"{site.get_quantity(name).label} is {actual:.3g}, against {value:.3g} predicted.",
                    )
