"""Statistics of paired samples. Differences are the second sample minus the first."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

CONFIDENCE = 0.95
_DECIMALS = 6  # smaller differences are rounding errors, which must not be ranked


class SampleJson(TypedDict):
    mean: float
    sd: float | None


class PairedStatistics(TypedDict):
    """`confidence_interval` is Student's, of the mean difference. `p_value` is Wilcoxon's, two-sided."""

    cases: int
    first: SampleJson
    second: SampleJson
    difference: SampleJson
    confidence_interval: tuple[float, float] | None
    p_value: float | None


def compute_paired_statistics(first: Sequence[float], second: Sequence[float]) -> PairedStatistics:
    """Summarise two non-empty samples of equal length. One pair has no spread, interval or p-value."""
    from scipy import stats

    differences, interval, p_value = np.subtract(second, first).round(_DECIMALS), None, None
    if (count := len(differences)) > 1:
        half_width = stats.t.ppf((1 + CONFIDENCE) / 2, count - 1) * differences.std(ddof=1) / np.sqrt(count)
        interval = float(differences.mean() - half_width), float(differences.mean() + half_width)
        # Wilcoxon's test discards zeros. Given any, SciPy would enumerate permutations, which is slow.
        nonzero = differences[differences != 0]
        p_value = float(stats.wilcoxon(nonzero).pvalue) if len(nonzero) else 1.0
    return {
        "cases": count,
        "first": _summarize_sample(first),
        "second": _summarize_sample(second),
        "difference": _summarize_sample(differences.tolist()),
        "confidence_interval": interval,
        "p_value": p_value,
    }


def compute_mcnemar_p_value(first_only_count: int, second_only_count: int) -> float:
    """Return the two-sided p-value of McNemar's exact test, from the counts of discordant pairs."""
    from scipy.stats import binomtest

    count = first_only_count + second_only_count
    return float(binomtest(first_only_count, count).pvalue) if count else 1.0


def adjust_p_values(p_values: Sequence[float | None]) -> list[float | None]:
    """Adjust the p-values of one table for the false discovery rate (Benjamini-Hochberg). None is kept."""
    if all(p is None for p in p_values):  # saves importing scipy.stats
        return list(p_values)
    from scipy.stats import false_discovery_control

    adjusted = iter(np.atleast_1d(false_discovery_control([p for p in p_values if p is not None])).tolist())
    return [None if p is None else next(adjusted) for p in p_values]


def _summarize_sample(values: Sequence[float]) -> SampleJson:
    return {"mean": float(np.mean(values)), "sd": float(np.std(values, ddof=1)) if len(values) > 1 else None}
