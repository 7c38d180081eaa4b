"""The plans that were made for the open case, and the choice of the one to compare with."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kbp_plugin.gui.view_models import PlanRequest, PlanView, PredictionView

MAX_RECENT_PLANS = 4  # besides the kept ones
AUTOMATIC, NOTHING, IDEAL = "automatic", "nothing", "ideal"
ComparisonKey = int | str  # a plan's id, `CASE_DOSE_ID`, or one of the names above
_TECHNIQUE_LABELS = {"arcs": "VMAT", "segments": "step-and-shoot"}


def are_values_close(values: Mapping[str, float], reference: Mapping[str, float]) -> bool:
    """Return whether `reference` has each entry of `values`, up to rounding error."""
    return all(math.isclose(v, reference.get(name, math.nan), abs_tol=1e-9) for name, v in values.items())


@dataclass(eq=False)
class PlanRecord:
    """A plan, and the request that made it."""

    name: str
    request: PlanRequest
    view: PlanView
    is_kept: bool = False

    @property
    def label(self) -> str:
        """The name, with what tells the plan from the others."""
        delivery = self.view.delivery_view
        details = [_TECHNIQUE_LABELS[delivery.technique] if delivery else "ideal fluence"]
        details += ["stopped"] * self.view.is_stopped + ["kept"] * self.is_kept
        return f"{self.name} ({', '.join(details)})"


class PlanHistory:
    """`records` holds the kept and the most recent plans, newest first."""

    def __init__(self) -> None:
        self.records: list[PlanRecord] = []
        self.comparison_choice: ComparisonKey = AUTOMATIC
        self._numbers = itertools.count(1)

    def add_plan(self, request: PlanRequest, view: PlanView, name: str = "") -> None:
        """Add a plan, and drop the oldest that is neither kept nor chosen. A plan with a `name` is kept."""
        self.records.insert(0, PlanRecord(name or f"Plan {next(self._numbers)}", request, view, bool(name)))
        recent = [r for r in self.records if not r.is_kept and r.view.plan_id != self.comparison_choice]
        self.records = [record for record in self.records if record not in recent[MAX_RECENT_PLANS:]]

    def find_plan(self, request: PlanRequest, prediction_view: PredictionView) -> PlanRecord | None:
        """Return the newest plan of exactly `request`. Different edits that give the same values count as equal."""
        for record in self.records:
            if (
                replace(record.request, edits=request.edits) == request
                and are_values_close(record.view.values, prediction_view.values)
                # The goals' file may have changed. A stored plan is shown with its own goals.
                and (request.review_directory or record.view.scored.goals == prediction_view.goals)
            ):
                return record
        return None

    def select_comparison(self, current: PlanRecord | None) -> ComparisonKey:
        """Return what `current` is compared with: the user's choice, else a kept, the previous or the ideal plan."""
        others = sorted((r for r in self.records if r is not current), key=lambda record: not record.is_kept)
        has_ideal, choice = bool(current and current.view.ideal), self.comparison_choice
        is_current = current is not None and choice == current.view.plan_id
        if choice != AUTOMATIC and not is_current and (choice != IDEAL or has_ideal):
            return choice
        return others[0].view.plan_id if others else IDEAL if has_ideal else NOTHING
