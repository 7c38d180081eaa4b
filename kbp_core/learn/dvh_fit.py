"""Fitting of the DVH model. Each stage is calibrated on cross-validated predictions of the previous one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kbp_core.geometry.grid import FloatArray, IntArray, Mask
from kbp_core.learn.dvh_estimators import (
    FeatureScaler,
    LinearRegressor,
    MlpRegressor,
    PackedArray,
    RbfRegressor,
    TreeEnsembleRegressor,
)
from kbp_core.learn.dvh_features import BASE_DOSE_COLUMN, FEATURE_VERSION, IN_BODY_COLUMN, AnatomyFeatures
from kbp_core.learn.dvh_intervals import DvhPredictionInterval
from kbp_core.learn.dvh_model import (
    CORRECTION_SCALE,
    CURVE_LENGTH,
    MIN_WIDTH,
    DvhLayout,
    DvhModel,
    PointDoseModel,
    RoleModel,
    RoleResidualModel,
    StructureBatch,
    build_anatomy_table,
    build_intervals,
    build_structure_table,
    sort_curves,
)
from kbp_core.learn.dvh_score import METRICS, get_scored_metrics
from kbp_core.learn.targets import COVERAGE
from kbp_core.progress import Progress, ignore_progress

MIN_CASES = 10
UNFLAGGED_FRACTION = 0.95  # of plans like the cohort's, the fraction not flagged as worse than predicted
_MIN_CASES_PER_ROLE, _MIN_CASES_FOR_ROLE_CALIBRATION = 3, 40
_NETWORK_COUNT, _FOLD_COUNT = 10, 5
_STEPS_PER_CASE, _MAX_STEPS = 30, 10_000
_MAX_WIDTH_TREES = 50
_MAX_CONTEXT_ROLES = 12  # keeps the model's size linear in its role count
_DIRECT_WEIGHTS = np.arange(11) / 10
# Noise on the standardised structure features, from which a network could otherwise memorise the case.
_NOISE_STD = 0.5


class DvhSample(NamedTuple):
    """The training data from one past plan.

    Attributes
    ----------
    doses
        The dose (roles, points) at the points of `anatomy`, as a fraction of `dose_gy`.
    outputs
        Each role's DVH and metrics, as fractions of `dose_gy`. Like `doses`, they are NaN for a structure
        that the dose grid does not cover.
    """

    anatomy: AnatomyFeatures
    doses: FloatArray
    outputs: FloatArray
    dose_gy: float


class _Regression(NamedTuple):
    """A regressor's inputs, and the outputs (rows, outputs) to which its predictions are added."""

    table: FloatArray
    column_weights: FloatArray
    offsets: FloatArray


def fit_dvh_model(
    layout: DvhLayout, samples: Sequence[DvhSample], progress: Progress = ignore_progress
) -> tuple[DvhModel, list[dict[str, DvhPredictionInterval]]]:
    """Fit a DVH model and calibrate its prediction intervals.

    Parameters
    ----------
    layout
        The roles and the targets' dose levels.
    samples
        The past plans, in effectively random order, since folds are assigned by index.
    progress
        Receives the fraction completed.

    Returns
    -------
    tuple[DvhModel, list[dict[str, DvhPredictionInterval]]]
        The model, and each sample's cross-validated prediction intervals by role.
    """
    rows = StructureBatch.from_anatomies(layout, [sample.anatomy for sample in samples])
    actual = np.concatenate([sample.outputs for sample in samples])
    is_labelled = np.isfinite(actual).all(axis=1)
    point_model, held_out = _fit_point_model(
        rows, np.concatenate([sample.doses for sample in samples]), is_labelled, progress
    )
    progress("Fitting DVHs", 1.0)
    initial_outputs, table, column_weights = build_structure_table(rows, held_out)
    medians, corrections = (
        _compute_role_medians(layout, rows.roles[is_labelled], values[is_labelled])
        for values in (actual, actual - initial_outputs)
    )
    outputs = initial_outputs + corrections[rows.roles]
    masks = {role: is_labelled & (rows.roles == index) for index, role in enumerate(layout.roles)}
    masks = {role: mask for role, mask in masks.items() if _can_fit_role(rows.cases[mask])}
    context_roles, role_models = tuple(masks)[:_MAX_CONTEXT_ROLES], {}
    anatomy_table, anatomy_weights = build_anatomy_table(layout, rows, context_roles)
    for role, mask in masks.items():
        role_models[role], outputs[mask] = _fit_role_model(
            _Regression(table[mask], column_weights, outputs[mask]),
            _Regression(anatomy_table[mask], anatomy_weights, medians[rows.roles[mask]]),
            actual[mask],
            folds=rows.cases[mask] % _FOLD_COUNT,
            is_target=role in layout.targets,
        )
    residuals = actual[:, :CURVE_LENGTH] - sort_curves(outputs)
    widths, held_out_widths = _fit_width_model(layout, rows, table, np.abs(residuals), is_labelled)
    width_multipliers = _calibrate_width_multipliers(
        layout, rows, residuals / held_out_widths.clip(MIN_WIDTH), is_labelled
    )

    bands, shortfalls = [], []
    for case, (anatomy, _, actual_outputs, dose_gy) in enumerate(samples):
        case_mask = rows.cases == case
        bands.append(
            build_intervals(
                anatomy, layout, outputs[case_mask], held_out_widths[case_mask], width_multipliers, dose_gy
            )
        )
        role_shortfalls = (
            layout.compute_shortfall(role, bands[-1][role], dose_gy * row[:CURVE_LENGTH], dose_gy)[0]
            for role, row in zip(anatomy.roles, actual_outputs, strict=True)
            if role in width_multipliers and np.isfinite(row).all()
        )
        shortfalls.append(max(role_shortfalls, default=0))
    rank = min(math.ceil(UNFLAGGED_FRACTION * (len(samples) + 1)), len(samples))
    model = DvhModel(
        version=FEATURE_VERSION,
        layout=layout,
        doses=point_model,
        curves=RoleResidualModel(by_role=PackedArray.from_array(corrections)),
        widths=widths,
        reaches=width_multipliers,
        most_shortfall=max(round(sorted(shortfalls)[rank - 1], 3), 1),
        medians=PackedArray.from_array(medians),
        role_models=role_models,
        context_roles=context_roles,
    )
    return model, bands


def _fit_point_model(
    rows: StructureBatch, doses: FloatArray, is_labelled: Mask, progress: Progress
) -> tuple[PointDoseModel, FloatArray]:
    """Fit one network per fold, and return their ensemble and the held-out doses (rows, points)."""
    base_model = PointDoseModel(
        points=FeatureScaler.fit(np.concatenate(rows.point_features[:, ::5])),
        wholes=FeatureScaler.fit(rows.structure_features),
        networks=(),
    )
    points = np.array([base_model.points(row_points) for row_points in rows.point_features]).reshape(
        doses.size, -1
    )
    structure_features = base_model.wholes(rows.structure_features)
    labels = ((doses - rows.point_features[..., BASE_DOSE_COLUMN]) / CORRECTION_SCALE).astype(np.float32)
    noise_std = np.where(np.isin(rows.structure_features, (0, 1)).all(axis=0), 0, _NOISE_STD).astype(
        np.float32
    )
    noise = noise_std * np.random.default_rng(0).standard_normal((4096, len(noise_std)), np.float32)
    steps = min(_STEPS_PER_CASE * int(rows.cases[-1] + 1), _MAX_STEPS)
    networks, held_out = [], np.empty(doses.shape)
    for fold in range(_NETWORK_COUNT):
        progress("Fitting DVHs", fold / _NETWORK_COUNT)
        test_mask = rows.cases % _NETWORK_COUNT == fold
        training_indices = np.flatnonzero(
            (is_labelled & ~test_mask)[:, None] & (rows.point_features[..., IN_BODY_COLUMN] > 0)
        )

        def sample_batch(
            rng: np.random.Generator, count: int, training_indices: IntArray = training_indices
        ) -> tuple[FloatArray, FloatArray]:
            indices = rng.choice(training_indices, count)
            return np.hstack(
                [points[indices], structure_features[indices // doses.shape[1]] + rng.choice(noise, count)]
            ), labels.ravel()[indices]

        networks.append(
            MlpRegressor.fit(
                sample_batch, points.shape[1] + structure_features.shape[1], steps=steps, seed=fold
            )
        )
        fold_model = base_model.model_copy(update={"networks": (networks[-1],)})
        held_out[test_mask] = fold_model(rows.point_features[test_mask], rows.structure_features[test_mask])
    return base_model.model_copy(update={"networks": tuple(networks)}), held_out


def _can_fit_role(cases: IntArray) -> bool:
    """Return whether the indices `cases` are enough to cross-validate a `RoleModel`."""
    return len(cases) >= MIN_CASES and len(np.unique(cases % _FOLD_COUNT)) > 1


def _fit_role_model(
    correction: _Regression, direct: _Regression, actual: FloatArray, *, folds: IntArray, is_target: bool
) -> tuple[RoleModel, FloatArray]:
    """Fit one role's regressors to its `actual` outputs, and return them with the held-out outputs."""
    output_weights = np.r_[np.ones(CURVE_LENGTH), 3 * np.isin(METRICS, get_scored_metrics(is_target))]
    rbf, corrected_outputs = RbfRegressor.fit(
        correction.table,
        actual - correction.offsets,
        output_weights,
        column_weights=correction.column_weights,
        folds=folds,
    )
    linear, direct_outputs = LinearRegressor.fit(
        direct.table,
        actual - direct.offsets,
        output_weights,
        column_weights=direct.column_weights,
        folds=folds,
    )
    corrected_outputs += correction.offsets
    differences = direct_outputs + direct.offsets - corrected_outputs
    candidates = corrected_outputs + np.multiply.outer(_DIRECT_WEIGHTS, differences)
    errors = np.abs(candidates - actual) @ output_weights
    # Each row takes the weight that the other folds choose, so that its error remains a held-out one.
    best_indices = (errors @ (folds[:, None] != folds)).argmin(axis=0)
    model = RoleModel(
        correction=rbf, direct=linear, direct_weight=_DIRECT_WEIGHTS[errors.sum(axis=1).argmin()]
    )
    return model, candidates[best_indices, np.arange(len(actual))]


def _fit_width_model(
    layout: DvhLayout, rows: StructureBatch, table: FloatArray, labels: FloatArray, is_labelled: Mask
) -> tuple[RoleResidualModel, FloatArray]:
    """Fit the intervals' widths to the labelled rows, and return the model with its held-out predictions."""
    tree_count = min(_MAX_WIDTH_TREES, int(rows.cases[-1] + 1))  # fewer trees for a small cohort

    def fit_rows(training_mask: Mask) -> RoleResidualModel:
        by_role, trees = _compute_role_medians(layout, rows.roles[training_mask], labels[training_mask]), []
        for is_target in (False, True):
            row_mask = training_mask & (rows.is_target == is_target)
            residuals = labels[row_mask] - by_role[rows.roles[row_mask]]
            trees.append(
                TreeEnsembleRegressor.fit(table[row_mask], residuals, tree_count=tree_count)
                if row_mask.any()
                else None
            )
        return RoleResidualModel(by_role=PackedArray.from_array(by_role), organs=trees[0], targets=trees[1])

    held_out = np.empty(labels.shape)
    for fold in range(_FOLD_COUNT):
        row_mask = rows.cases % _FOLD_COUNT == fold
        held_out[row_mask] = fit_rows(is_labelled & ~row_mask)(
            table[row_mask], rows.roles[row_mask], rows.is_target[row_mask]
        )
    return fit_rows(is_labelled), held_out


def _compute_role_medians(layout: DvhLayout, roles: IntArray, values: FloatArray) -> FloatArray:
    """Return the medians (roles, outputs) of `values`. A role with under two rows gets the medians of all rows."""
    role_masks = (roles == role for role in range(len(layout.roles)))
    return np.array([np.median(values[mask] if mask.sum() > 1 else values, axis=0) for mask in role_masks])


def _calibrate_width_multipliers(
    layout: DvhLayout, rows: StructureBatch, residuals: FloatArray, is_labelled: Mask
) -> dict[str, tuple[float, float]]:
    """Compute each role's conformal quantiles of the signed `residuals`, which are in units of the width.

    A rare role uses the pooled residuals of all organs or of all targets.
    """
    multipliers = {}
    for index, role in enumerate(layout.roles):
        row_mask = is_labelled & (rows.roles == index)
        if row_mask.sum() >= _MIN_CASES_PER_ROLE:
            if row_mask.sum() < _MIN_CASES_FOR_ROLE_CALIBRATION:
                row_mask = is_labelled & (rows.is_target == (role in layout.targets))
            # The errors along one curve are correlated, so a curve counts as little more than one sample.
            tail = max(1 - COVERAGE * (1 + 0.5 / row_mask.sum()), 0) / 2
            lower, upper = np.quantile(residuals[row_mask], [tail, 1 - tail]).round(3).tolist()
            multipliers[role] = (max(-lower, 0.0), max(upper, 0.0))
    return multipliers
