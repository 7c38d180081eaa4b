"""The trade-off slider's plans: optima of the stock objectives, on the built-in engine."""

import numpy as np

from kbp_core.domain.dose import PENCIL_BEAM
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.dose.correction import CorrectedInfluence
from kbp_core.geometry.grid import FloatArray
from kbp_core.optimize.stock import StockProblem
from kbp_core.planning.predict import Prediction
from kbp_core.progress import Progress
from kbp_plugin.gui.prediction_presenter import find_tradeoff_terms
from kbp_plugin.gui.presenters import assign_colours, list_role_numbers
from kbp_plugin.gui.view_models import SampledDoses, TradeoffView
from kbp_plugin.reports.tables import format_structure

_RATIOS = (0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99)  # the plan changes fastest near 0 and 1
_MAX_SAMPLED_VOXELS = 4000  # per structure, for its DVH
_TOLERANCE = 5e-3


def compute_tradeoff_view(
    prediction: Prediction, algorithm_name: str | None, progress: Progress
) -> TradeoffView:
    """Solve at the current ratio of the two trade-off weights and at `_RATIOS`, each from its nearest solution."""
    patient, (first, second) = prediction.patient, find_tradeoff_terms(prediction)
    total = prediction.values[first] + prediction.values[second]
    current_ratio = prediction.values[first] / total

    def apply_ratio(ratio: float) -> Prediction:
        return prediction.edited({first: total * ratio, second: total * (1 - ratio)})

    setup = apply_ratio(0.5).build_setup()
    algorithm = BuiltinEngine(algorithm=algorithm_name).select_algorithm(setup)
    influence = algorithm.create_influence(setup, lambda *_: progress("Trade-off", 0.0))
    if algorithm.name != PENCIL_BEAM:
        influence = CorrectedInfluence(algorithm, influence, StockProblem(influence).create_uniform_fluence())
    problem, ratios = StockProblem(influence), sorted({current_ratio, *_RATIOS})
    fluences: dict[float, FloatArray] = {}
    for ratio in sorted(ratios, key=lambda ratio: abs(ratio - current_ratio)):
        nearest = min(fluences, key=lambda solved: abs(solved - ratio), default=None)
        fluences[ratio] = problem.solve(
            apply_ratio(ratio).objectives,
            start=None if nearest is None else fluences[nearest],
            tolerance=_TOLERANCE,
            progress=lambda *_: progress("Trade-off", len(fluences) / len(ratios)),
        ).fluence
    sample = StockProblem(influence, sample=_MAX_SAMPLED_VOXELS)
    structures = [
        SampledDoses(
            format_structure(role, patient.structures[role].name),
            colour,
            np.array([sample.dose_gy(role, fluences[r]) for r in ratios]),
            list_role_numbers(patient, role),
        )
        for role, colour in assign_colours(patient.protocol).items()
        if role in patient.contoured_structures and role != "body" and len(sample.get_voxels(role))
    ]
    fixed_values = {name: value for name, value in prediction.values.items() if name not in (first, second)}
    return TradeoffView(ratios, fixed_values, structures)
