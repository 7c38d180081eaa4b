"""The DVH model. Networks correct an approximate dose at each point, then regressors correct whole curves.

Doses here are fractions of the prescription. A row of *outputs* holds the doses at VOLUMES_PCT, then METRICS.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, PositiveFloat

from kbp_core.domain.roles import format_role
from kbp_core.errors import InputError
from kbp_core.evaluation.dvh import Dvh
from kbp_core.geometry.grid import FloatArray, IntArray, Mask
from kbp_core.learn.dvh_estimators import (
    FeatureScaler,
    LinearRegressor,
    MlpRegressor,
    PackedArray,
    RbfRegressor,
    TreeEnsembleRegressor,
)
from kbp_core.learn.dvh_features import (
    APPROXIMATE_DOSE_COLUMNS,
    BASE_DOSE_COLUMN,
    IN_BODY_COLUMN,
    AnatomyFeatures,
    compute_volume_fractions,
)
from kbp_core.learn.dvh_intervals import VOLUMES_PCT, DvhPredictionInterval, interpolate_doses_gy
from kbp_core.learn.dvh_score import METRICS, get_scored_metrics
from kbp_core.records import Record

CURVE_LENGTH = len(VOLUMES_PCT)
CORRECTION_SCALE = 0.2  # the fraction of the prescription per unit of a network's output
_SHORTFALL_MARGIN = 0.01  # the fraction of the prescription by which intervals are widened for the shortfall
MIN_WIDTH = 0.001
_FEATURE_GROUP_WEIGHTS = (1, 2, 1, 1, 1, 2, 1, 2, 3)  # of the column groups in `build_structure_table`
_SHAPE_COLUMN_COUNT = 4  # the leading structure features: the volume and the extent along each axis


class DvhLayout(Record):
    """The structures of a DVH model.

    Attributes
    ----------
    roles
        All roles, in feature order.
    levels
        The dose of each target that beams aim at, as a fraction of the prescription.
    targets
        All roles that are evaluated as targets.
    """

    roles: tuple[str, ...] = Field(min_length=1)
    levels: dict[str, PositiveFloat] = Field(min_length=1)
    targets: tuple[str, ...]

    def compute_shortfall(
        self, role: str, band: DvhPredictionInterval, curve_gy: FloatArray, dose_gy: float
    ) -> tuple[float, int]:
        """Compute the shortfall of `curve_gy` from `band` at the prescription `dose_gy`, and its index.

        A target that is not in `levels` takes the highest level.
        """
        level = self.levels.get(role, max(self.levels.values()))
        return band.compute_shortfall(
            curve_gy, margin_gy=_SHORTFALL_MARGIN * dose_gy, sufficient_gy=level * dose_gy
        )


class StructureBatch(NamedTuple):
    """The structures of one or more cases, one per row. `roles` are indices into the layout's roles."""

    cases: IntArray
    roles: IntArray
    is_target: Mask
    point_features: FloatArray
    structure_features: FloatArray  # followed by the one-hot role

    @classmethod
    def from_anatomies(cls, layout: DvhLayout, anatomies: Sequence[AnatomyFeatures]) -> Self:
        """Concatenate the structures of `anatomies`."""
        names = [role for anatomy in anatomies for role in anatomy.roles]
        roles = np.array([layout.roles.index(role) for role in names])
        return cls(
            np.repeat(np.arange(len(anatomies)), [len(anatomy.roles) for anatomy in anatomies]),
            roles,
            np.isin(names, layout.targets),
            np.concatenate([anatomy.point_features for anatomy in anatomies]),
            np.hstack(
                [
                    np.concatenate([anatomy.structure_features for anatomy in anatomies]),
                    np.eye(len(layout.roles))[roles],
                ]
            ),
        )


class PointDoseModel(Record):
    """An ensemble of `networks`, with the scalers of the point features and the structure features (`wholes`)."""

    points: FeatureScaler
    wholes: FeatureScaler
    networks: tuple[MlpRegressor, ...]

    def __call__(self, points: FloatArray, structure_features: FloatArray) -> FloatArray:
        """Predict the relative dose (rows, points), which is 0 outside the body."""
        table = np.hstack(
            [
                self.points(np.concatenate(points)),
                self.wholes(structure_features).repeat(points.shape[1], axis=0),
            ]
        )
        correction = np.mean([network(table) for network in self.networks], axis=0).reshape(points.shape[:2])
        return (points[..., BASE_DOSE_COLUMN] + CORRECTION_SCALE * correction).clip(0) * points[
            ..., IN_BODY_COLUMN
        ]


class RoleResidualModel(Record):
    """A constant for each role and output, plus a regression of the residuals for organs and one for targets."""

    by_role: PackedArray
    organs: RbfRegressor | TreeEnsembleRegressor | None = None
    targets: RbfRegressor | TreeEnsembleRegressor | None = None

    def __call__(self, table: FloatArray, roles: IntArray, is_target: Mask) -> FloatArray:
        """Predict values (rows, outputs) for `table` (rows, columns)."""
        predictions = self.by_role.array[roles].astype(float)
        for regression, row_mask in ((self.organs, ~is_target), (self.targets, is_target)):
            if regression and row_mask.any():
                predictions[row_mask] += regression(table[row_mask])
        return predictions


class RoleModel(Record):
    """The regressors of one role, whose predictions are averaged.

    Attributes
    ----------
    correction
        Corrects the outputs that follow from the networks' point doses.
    direct
        Predicts the outputs' differences from the role's medians, from `build_anatomy_table` alone.
    direct_weight
        The weight of `direct` in the average. It is high where anatomy explains little of the role's dose.
    """

    correction: RbfRegressor
    direct: LinearRegressor
    direct_weight: float = Field(ge=0, le=1)


class DvhModel(Record):
    """Predicts DVHs with prediction intervals. The field names are keys of the model file.

    Attributes
    ----------
    version
        The version of the features: 1 for `dvh_features_v1`, 2 for `dvh_features`.
    reaches
        For each trained role, the interval's extent below and above the prediction, in units of `widths`.
    most_shortfall
        The shortfall above which a plan is flagged as worse than predicted.
    role_models
        The regressors of each role with enough cases. Models of release 0.4.0 or earlier have none, and instead
        have one regressor for all organs and one for all targets in `curves`.
    context_roles
        The roles whose features every `RoleModel.direct` reads.
    """

    version: Literal[1, 2]
    layout: DvhLayout
    doses: PointDoseModel = Field(repr=False)
    curves: RoleResidualModel = Field(repr=False)
    widths: RoleResidualModel = Field(repr=False)
    reaches: dict[str, tuple[Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0)]]]
    most_shortfall: PositiveFloat
    medians: PackedArray = Field(
        repr=False
    )  # each role's median outputs in the training cohort, as a baseline
    # Both are omitted if empty, so that earlier models keep their digest.
    role_models: dict[str, RoleModel] = Field({}, repr=False, exclude_if=lambda models: not models)
    context_roles: tuple[str, ...] = Field((), exclude_if=lambda roles: not roles)

    def predict_intervals(self, anatomy: AnatomyFeatures, dose_gy: float) -> dict[str, DvhPredictionInterval]:
        """Predict the DVHs of one patient.

        Parameters
        ----------
        anatomy
            The patient's features.
        dose_gy
            The prescription.

        Returns
        -------
        dict[str, DvhPredictionInterval]
            The prediction interval of each of the patient's roles that the model was trained on.

        Raises
        ------
        InputError
            If the stored arrays are inconsistent with each other or with the features.
        """
        rows = StructureBatch.from_anatomies(self.layout, [anatomy])
        try:
            initial_outputs, table, _ = build_structure_table(
                rows, self.doses(rows.point_features, rows.structure_features)
            )
            inputs = table, rows.roles, rows.is_target
            outputs, widths = initial_outputs + self.curves(*inputs), self.widths(*inputs)
            anatomy_table, _ = build_anatomy_table(self.layout, rows, self.context_roles)
            for i, role in enumerate(anatomy.roles):
                if role_model := self.role_models.get(role):
                    outputs[i] += role_model.correction(table[[i]])[0]
                    direct_outputs = (
                        self.medians.array[rows.roles[i]] + role_model.direct(anatomy_table[[i]])[0]
                    )
                    outputs[i] += role_model.direct_weight * (direct_outputs - outputs[i])
        except (IndexError, ValueError) as error:
            raise InputError(
                f"The model's DVH part is damaged ({error}). Use an unmodified model file, or train the model again."
            ) from None
        return build_intervals(anatomy, self.layout, outputs, widths, self.reaches, dose_gy)

    def describe_shortfalls(
        self, bands: Mapping[str, DvhPredictionInterval], dvhs: Mapping[str, Dvh], dose_gy: float
    ) -> dict[str, str]:
        """Describe each structure whose DVH is worse than predicted.

        Parameters
        ----------
        bands, dvhs
            The prediction intervals and the plan's DVHs, by role.
        dose_gy
            The prescription.

        Returns
        -------
        dict[str, str]
            A message for each role whose shortfall exceeds `most_shortfall`.
        """
        messages = {}
        for role in (role for role in bands if role in dvhs):
            band, doses_gy = bands[role], interpolate_doses_gy(dvhs[role])
            shortfall, i = self.layout.compute_shortfall(role, band, doses_gy, dose_gy)
            if shortfall > self.most_shortfall:
                messages[role] = (
                    f"The dose to {format_role(role)} is worse than predicted: "
                    f"D{VOLUMES_PCT[i]:g} is {doses_gy[i]:.1f} Gy, "
                    f"where the model expects {band.low_gy[i]:.1f} to {band.high_gy[i]:.1f} Gy."
                )
        return messages


def build_structure_table(
    rows: StructureBatch, doses: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Summarise the point `doses` (rows, points) as features of whole structures.

    Return the uncorrected outputs, the table (rows, columns), and each column's weight in distances. Stored
    trees refer to columns by index, so new columns must be appended.
    """
    initial_outputs = _compute_outputs(doses, rows.structure_features)
    metrics = initial_outputs[:, CURVE_LENGTH:]
    metric_differences = np.hstack([values - metrics for values in _compute_approximate_metrics(rows)])
    order, point_count = np.argsort(doses, axis=1)[..., None], doses.shape[1]
    tail_features = [
        np.take_along_axis(rows.point_features, order[:, tail], axis=1).mean(axis=1, dtype=np.float32)
        for tail in (slice(point_count // 24, point_count // 6), slice(-point_count // 8, None))
    ]
    main_target_rows = np.searchsorted(rows.cases, rows.cases)  # a case's first structure is its main target
    means = _compute_mean_features(rows)
    row_features = np.hstack([initial_outputs, metric_differences, means])
    # The errors of a case's structures are correlated, and its targets' features predict them.
    targets = [
        row_features[rows.is_target & (rows.cases == case)].mean(axis=0) for case in np.unique(rows.cases)
    ]
    groups = (
        initial_outputs,
        metric_differences,
        means,
        *tail_features,
        rows.structure_features,
        metrics[main_target_rows],
        metric_differences[main_target_rows],
        np.array(targets)[rows.cases],
    )
    return initial_outputs, *_stack_column_groups(groups, _FEATURE_GROUP_WEIGHTS)


def build_anatomy_table(
    layout: DvhLayout, rows: StructureBatch, context_roles: Sequence[str]
) -> tuple[FloatArray, FloatArray]:
    """Describe each structure and its case's `context_roles`, without the networks' doses.

    Return the table (rows, columns), with NaN for a role that the case lacks, and each column's weight.
    """
    means = _compute_mean_features(rows)
    summaries = np.hstack([means, rows.structure_features[:, :_SHAPE_COLUMN_COUNT]])
    by_case = np.full((rows.cases[-1] + 1, len(layout.roles), summaries.shape[1]), np.nan)
    by_case[rows.cases, rows.roles] = summaries
    context = by_case[:, [layout.roles.index(role) for role in context_roles]][rows.cases]
    groups = (
        np.hstack([means, rows.structure_features]),
        np.hstack(_compute_approximate_metrics(rows)),
        context.reshape(len(means), -1),
    )
    return _stack_column_groups(groups, (1, 1, 1))


def _stack_column_groups(
    groups: Sequence[FloatArray], weights: Sequence[float]
) -> tuple[FloatArray, FloatArray]:
    """Concatenate `groups` (rows, columns), and divide each group's weight among its columns."""
    column_weights = [
        np.full(group.shape[1], weight) / group.shape[1]
        for group, weight in zip(groups, weights, strict=True)
    ]
    return np.hstack(groups), np.concatenate(column_weights)


def _compute_mean_features(rows: StructureBatch) -> FloatArray:
    """Average the point features over each structure's volume, as (rows, features)."""
    volume_fractions = compute_volume_fractions(rows.point_features.shape[1])
    return np.array([volume_fractions @ points for points in rows.point_features])


def _compute_approximate_metrics(rows: StructureBatch) -> list[FloatArray]:
    """Compute the METRICS (rows, metrics) of each approximate dose."""
    in_body = rows.point_features[..., IN_BODY_COLUMN]
    return [
        _compute_outputs(rows.point_features[..., k] * in_body, rows.structure_features)[:, CURVE_LENGTH:]
        for k in APPROXIMATE_DOSE_COLUMNS
    ]


def _compute_outputs(doses: FloatArray, structure_features: FloatArray) -> FloatArray:
    """Compute each row's DVH and metrics from its point `doses` (rows, points)."""
    outputs, volume_fractions = [], compute_volume_fractions(doses.shape[1])
    for point_doses, volume_cc in zip(doses.astype(float), np.exp(structure_features[:, 0]), strict=True):
        order = np.argsort(point_doses)
        cumulative_volumes = np.cumsum(volume_fractions[order]) - volume_fractions[order] / 2
        *quantiles, near_max = np.interp(
            [*(1 - VOLUMES_PCT / 100), 0.01, 0.05, 0.99, 1 - 0.1 / volume_cc],
            cumulative_volumes,
            point_doses[order],
        )
        outputs.append([*quantiles, volume_fractions @ point_doses, near_max])
    return np.array(outputs)


def sort_curves(outputs: FloatArray) -> FloatArray:
    """Return non-negative ascending curves (rows, CURVE_LENGTH). Sorting never increases the error of a DVH."""
    return np.sort(outputs[:, :CURVE_LENGTH].clip(0), axis=1)


def build_intervals(
    anatomy: AnatomyFeatures,
    layout: DvhLayout,
    outputs: FloatArray,
    widths: FloatArray,
    width_multipliers: Mapping[str, tuple[float, float]],
    dose_gy: float,
) -> dict[str, DvhPredictionInterval]:
    """Build one case's prediction intervals in Gy, for the roles in `width_multipliers`.

    `outputs` and `widths` have one row per role of `anatomy`, as fractions of the prescription `dose_gy`.
    """
    bands, curves, widths = {}, sort_curves(outputs), widths.clip(MIN_WIDTH)
    for i, role in enumerate(anatomy.roles):
        if role in width_multipliers:
            (lower, upper), is_target = width_multipliers[role], role in layout.targets
            edges = sort_curves(curves[i] + np.outer([0, -lower, upper], widths[i]))
            metrics_gy = (dose_gy * outputs[i, CURVE_LENGTH:].clip(0)).round(3).tolist()
            # The metrics are corrected independently, so restore D99 <= D95 <= D1 and mean <= D0.1cc.
            ordered_gy = [*sorted(metrics_gy[:3]), metrics_gy[3], max(metrics_gy[3:])]
            metrics = dict(zip(METRICS, ordered_gy, strict=True))
            expected_gy, low_gy, high_gy = (dose_gy * edges).round(3)
            volume_cc = float(f"{np.exp(anatomy.structure_features[i, 0]):.5g}")
            scored_metrics = {name: metrics[name] for name in get_scored_metrics(is_target)}
            bands[role] = DvhPredictionInterval(
                expected_gy, low_gy, high_gy, volume_cc, is_target, scored_metrics
            )
    return bands
