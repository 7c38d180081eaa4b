"""The worker's open case, with its cached predictions and plans."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from kbp_core.case.read import read_case
from kbp_core.errors import InputError
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.files import create_temporary_directory
from kbp_core.geometry.grid import Image
from kbp_core.planning.manual import override_prediction
from kbp_core.planning.options import PlanOptions
from kbp_core.planning.plan import Plan
from kbp_core.planning.predict import Prediction
from kbp_core.planning.resolve import predict_case
from kbp_core.protocols.goal_cells import write_goal_file
from kbp_core.runner.snapshot import FileSnapshot
from kbp_plugin.gui.view_models import PlanRequest
from kbp_plugin.review import ReviewFolder
from kbp_plugin.review.result import StoredResult

_MAX_CACHED_PREDICTIONS = 3
_GOAL_TABLE_NAME = "goals-table.csv"


class CachedPlan(NamedTuple):
    """A dose, with the request that made it. `plan` is None for a plan that was read from a result."""

    request: PlanRequest
    dose: Image
    scorecard: Scorecard
    fractions: int
    plan: Plan | None = None


class OpenCase:
    """Reads the case of `request`, or the case of the result that it reviews."""

    def __init__(self, request: PlanRequest) -> None:
        self.case_key = request.case_key
        self.plans: dict[int, CachedPlan] = {}
        self.result: StoredResult | None = None
        self._predictions: list[tuple[tuple[object, ...], Prediction]] = []  # by `patient_key`, newest first
        self._prediction_lock = threading.Lock()
        if request.review_directory:
            self.result = ReviewFolder(request.review_directory).read_result(request.review_case)
            prediction = self.result.restore_prediction()
            self._predictions, self.case = [(request.patient_key, prediction)], prediction.patient.case
        else:
            self.case = read_case(request.paths, sum_phases=request.options.sum_phases)
        self._file_stamp = FileSnapshot(self.case.files).stamp

    def check_unchanged(self) -> None:
        """Raise `InputError` if the case's files have changed since they were read."""
        if FileSnapshot(self.case.files).stamp != self._file_stamp:
            raise InputError(f"{self.case.label} has changed since it was opened. Open it again.")

    def get_prediction(self, request: PlanRequest) -> Prediction:
        """Return the prediction for the options and goals of `request`, without its other edits."""
        with self._prediction_lock:
            for key, prediction in self._predictions:
                if key == request.patient_key:
                    return prediction
            with resolve_options(request) as options:
                prediction = predict_case(self.case, options)
            self._predictions = [(request.patient_key, prediction), *self._predictions][
                :_MAX_CACHED_PREDICTIONS
            ]
            return prediction

    def get_edited_prediction(self, request: PlanRequest) -> Prediction:
        """Return the prediction with the values, objectives and beams of `request`."""
        prediction = self.get_prediction(request)
        for edit in request.edits:
            prediction = prediction.edited(edit)
        return override_prediction(prediction, objectives=request.objectives, gantry_deg=request.gantry_deg)

    def get_plan(self, plan_id: int) -> CachedPlan:
        """Return a cached plan, or raise `InputError`."""
        if (entry := self.plans.get(plan_id)) is None:
            raise InputError("That plan is no longer in memory. Press “Plan” again.")
        return entry


@contextmanager
def resolve_options(request: PlanRequest) -> Iterator[PlanOptions]:
    """Yield the options of `request`, with any edited goals in a temporary goals file.

    The table is thus read by the same code as a file that the planner saves from it.
    """
    if request.goals is None:
        yield request.options
        return
    with create_temporary_directory() as directory:
        write_goal_file(path := directory / _GOAL_TABLE_NAME, request.goals)
        try:
            yield replace(request.options, goals=str(path))
        except InputError as error:
            raise InputError(format_goal_error(str(error), path)) from None


def format_goal_error(message: str, path: Path | str) -> str:
    """Replace the path and line of the temporary goals file in `message` by the table's row."""
    pattern = rf"{re.escape(str(path))}(?:, line (\d+))?"
    return re.sub(pattern, lambda m: f"Goal {int(m[1]) - 1}" if m[1] else "The table of goals", message)
