"""The worker's requests and responses: plain data, which the window can draw without heavy imports."""

from dataclasses import dataclass, field, replace

import numpy as np

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.objectives import Objective
from kbp_core.geometry.grid import FloatArray, Grid, Image, IntArray
from kbp_core.planning.options import PlanOptions
from kbp_core.protocols.goal_cells import GoalCells
from kbp_plugin.reports.table import Table

CASE_DOSE_ID = -1  # in place of a plan's id


@dataclass(frozen=True)
class PlanRequest:
    """All inputs of a job. The `edits` apply in order to the prediction, or to the result under review.

    `goals`, `objectives` and `gantry_deg` are None unless the planner has edited them.
    """

    paths: list[str] = field(default_factory=list)
    options: PlanOptions = field(default_factory=PlanOptions)
    edits: list[dict[str, float]] = field(default_factory=list)
    goals: list[GoalCells] | None = None
    objectives: list[Objective] | None = None
    gantry_deg: list[float] | None = None
    file_stamp: int = (
        0  # the modification time of the last file that was chosen, so that a changed one is reread
    )
    review_directory: str = ""
    review_case: str = ""

    @property
    def case_key(self) -> tuple[object, ...]:
        """The fields that identify the case."""
        return (*self.paths, self.options.sum_phases, self.review_directory, self.review_case)

    @property
    def patient_key(self) -> tuple[object, ...]:
        """The fields that decide the matched patient and the unedited prediction."""
        return (
            *self.case_key,
            self.options.get_values("case", "goals", "resolution"),
            self.goals,
            self.file_stamp,
        )

    @property
    def prediction_key(self) -> tuple[object, ...]:
        """The fields that decide the objectives and the beams."""
        return (*self.patient_key, self.edits, self.objectives, self.gantry_deg)

    def replace_options(self, **options: object) -> "PlanRequest":
        """Return a copy with other `options`. Raise `InputError` if they are invalid."""
        return replace(self, options=replace(self.options, **options))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class ImageData:
    """The arrays of an `Image`."""

    axes_mm: list[FloatArray]
    values: np.ndarray

    @property
    def image(self) -> Image:
        return Image(Grid(*self.axes_mm), self.values)


@dataclass(frozen=True, eq=False)
class ContourSet:
    """The contours of all structures. A slab is one structure's contours on one slice."""

    edges_mm: FloatArray  # (4, edges): x0, y0, x1, y1
    start: IntArray  # (slabs + 1): the index of each slab's first edge
    bottom_mm: FloatArray
    top_mm: FloatArray
    structure_indices: IntArray  # (slabs), ascending


@dataclass(frozen=True, eq=False)
class CaseView:
    """A case as read, before structure matching."""

    name: str
    ct: ImageData | None
    structures: dict[str, str]  # names by number, as in "#3"
    sites: dict[str, str]  # titles by name
    contours: ContourSet | None = None
    volumes_cc: list[float] = field(default_factory=list)
    centres_mm: list[list[float]] = field(default_factory=list)  # empty for an empty structure
    bounds_mm: FloatArray | None = None  # (2, 3): the corners of the box around all structures
    structure_keys: list[str] = field(default_factory=list)  # for `targets` and goals: a name, or a number
    has_dose: bool = False
    is_dicom: bool = False
    fractions: int | None = None  # of the case's own plan


@dataclass(frozen=True)
class StructureStyle:
    """How one of the case's structures is drawn."""

    colour: str
    role: str = ""
    is_target: bool = False


@dataclass(frozen=True)
class RoleView:
    """One row of the structure list."""

    name: str
    label: str
    colour: str
    required: bool
    number: str  # of the matched structure, as in "#3", or ""
    is_ambiguous: bool = False  # the user must choose between several targets
    is_hidden: bool = False  # unmatched, and seldom contoured


@dataclass(frozen=True)
class TargetView:
    """One row of the prescription. `key` is its key in the option `targets`."""

    key: str
    label: str
    colour: str
    dose_gy: float | None = None  # None if it is not planned
    is_primary: bool = False  # its dose is the prescription's
    can_be_primary: bool = False


@dataclass(frozen=True, eq=False)
class MatchView:
    """A case matched to a protocol. While there is an `error`, no prediction is made."""

    site: str = ""
    error: str = ""
    roles: list[RoleView] = field(default_factory=list)
    styles: list[StructureStyle] = field(default_factory=list)  # in the order of the case's structures
    centre_mm: list[float] = field(default_factory=list)  # of the primary target
    models: list[str] = field(default_factory=list)  # the selected one comes first
    sign_off: str = ""  # of the selected model, as a sentence
    dose_gy: float | None = None
    fractions: int | None = None
    is_prescription_unconfirmed: bool = False
    targets: list[TargetView] = field(default_factory=list)
    resolution: dict[str, float | None] = field(default_factory=dict)
    protocol: str = ""  # the id of the protocol in force, or "" for a model's own
    protocols: dict[str, str] = field(default_factory=dict)  # the site's bundled ones: labels by id
    site_prescriptions: list[list[float]] = field(default_factory=list)  # their doses and fraction counts
    goals: list[GoalCells] = field(default_factory=list)
    role_labels: dict[str, str] = field(default_factory=dict)  # of the roles that a goal may name
    goals_converted_from: str = ""  # the prescription that some of `goals` were stated for, if another


@dataclass(frozen=True)
class ValueField:
    """One editable value of a prediction."""

    name: str
    label: str
    unit: str
    decimals: int
    interval: list[float]  # empty if the model has none
    interval_text: str


@dataclass(frozen=True, eq=False)
class ChartSeries:
    """A curve in a chart, with its markers (x, y)."""

    label: str
    colour: str
    x: FloatArray
    y: FloatArray
    markers: list[list[float]] = field(default_factory=list)
    interval: FloatArray | None = None  # the polygon (n, 2) of a prediction interval
    is_thin: bool = False
    numbers: list[str] = field(default_factory=list)  # of the case's structures that a DVH is made of
    volume_cc: float | None = None


@dataclass(frozen=True, eq=False)
class FeatureCurve:
    """A predicted value against one feature. The markers are training cases."""

    feature: str
    series: ChartSeries
    patient: list[float]


@dataclass(frozen=True, eq=False)
class PredictionView:
    """A prediction with its edits."""

    headline: str
    fields: list[ValueField]
    suggested: dict[str, float]
    unedited: dict[str, float]  # differs from `suggested` for a result that was stored with edits
    values: dict[str, float]
    tradeoff_terms: list[str]  # the two weights of the trade-off slider, or none
    diagnostics: list[Diagnostic]
    goals: list[GoalCells]
    objectives: list[Objective]
    structure_names: dict[str, str]  # by each role that an objective may have
    model_description: str
    features: Table
    similar_cases: Table
    curve: FeatureCurve | None
    gantry_deg: list[float]  # for a patient lying head first and supine
    isocenter_mm: list[float]
    blocking_reason: str  # why it cannot be planned or pushed, or ""
    is_goal_driven: bool = True


@dataclass(frozen=True, eq=False)
class DeliveryView:
    """A deliverable plan's n apertures, in collimator coordinates."""

    technique: str
    leaf_edges_mm: FloatArray
    leaves_mm: FloatArray  # (n, 2, pairs)
    jaws_mm: FloatArray  # (n, 2, 2)
    targets_mm: dict[str, FloatArray]  # by colour: (n, points, 2)
    captions: list[str]
    totals: Table
    calibration: str


@dataclass(frozen=True, eq=False)
class DoseLayer:
    """A dose, or a difference of two, with its colour scale."""

    dose: ImageData  # NaN where a difference is undefined
    levels_gy: FloatArray  # ascending
    colours: np.ndarray  # (levels + 1, 4): RGBA below the first level, then from each level to the next
    peak_gy: float  # the value of the largest magnitude
    peak_mm: list[float]
    is_difference: bool = False


@dataclass(frozen=True)
class GoalOutcome:
    """The result of one goal. `status` is a `GoalStatus`, or "" if the value is not judged."""

    value: str
    status: str
    note: str = ""
    points: str = ""


@dataclass(frozen=True, eq=False)
class ScoredDose:
    """A dose with its DVHs. `outcomes[i]` is the result of `goals[i]`."""

    layer: DoseLayer | None  # None for the ideal plan of a stored result
    dvhs: list[ChartSeries]
    goals: list[GoalCells]
    outcomes: list[GoalOutcome]
    goal_summary: str  # "4 of 13 goals passed, 9 not evaluated"
    metrics: Table


@dataclass(frozen=True, eq=False)
class ComparisonView:
    """Another dose, judged by the current goals. `difference` is the current plan's dose minus that."""

    scored: ScoredDose
    difference: DoseLayer | None = None
    metric_pairs: Table | None = None
    note: str = ""


@dataclass(frozen=True, eq=False)
class PlanView:
    """A plan's dose and scores."""

    values: dict[str, float]  # that it was planned with
    scored: ScoredDose
    other_targets: Table
    method: str
    diagnostics: list[Diagnostic]
    objectives: list[Objective] = field(default_factory=list)  # the final ones; empty for a stored plan
    ideal: ComparisonView | None = None
    delivery_view: DeliveryView | None = None
    plan_id: int = 0  # in the worker's cache
    is_stopped: bool = False


@dataclass(frozen=True, eq=False)
class RoundView:
    """The result of a round of an optimisation that is still running."""

    round_number: int
    scored: ScoredDose


@dataclass(frozen=True, eq=False)
class SampledDoses:
    """One structure's dose in each plan of a trade-off."""

    label: str
    colour: str
    dose_gy: FloatArray  # (plans, voxels)
    numbers: list[str] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class TradeoffView:
    """Optimal plans at ascending `ratios` of the first of two weights to their sum."""

    ratios: list[float]
    fixed_values: dict[str, float]
    structures: list[SampledDoses]

    def interpolate_dvhs(self, ratio: float) -> list[ChartSeries]:
        """Return the DVHs between the two nearest plans. They are achievable, since dose is linear in fluence."""
        position = float(np.interp(ratio, self.ratios, np.arange(len(self.ratios))))
        lower, upper, weight = int(position), min(int(position) + 1, len(self.ratios) - 1), position % 1
        volume_pct, dvhs = np.linspace(100, 0, 201), []
        for structure in self.structures:
            voxel_gy = np.sort((1 - weight) * structure.dose_gy[lower] + weight * structure.dose_gy[upper])
            dose_gy = np.interp(100 - volume_pct, np.linspace(0, 100, len(voxel_gy)), voxel_gy)
            curve = np.r_[0, dose_gy], np.r_[100, volume_pct]
            dvhs.append(ChartSeries(structure.label, structure.colour, *curve, numbers=structure.numbers))
        return dvhs


SERIALIZABLE_TYPES = (
    *(
        PlanRequest,
        ImageData,
        ContourSet,
        CaseView,
        StructureStyle,
        RoleView,
        TargetView,
        MatchView,
        ValueField,
    ),
    *(
        ChartSeries,
        FeatureCurve,
        PredictionView,
        DeliveryView,
        DoseLayer,
        GoalOutcome,
        ScoredDose,
        ComparisonView,
    ),
    *(PlanView, RoundView, SampledDoses, TradeoffView, Table, Diagnostic, PlanOptions, GoalCells, Objective),
)
