"""Fit the prostate protocol's stock objectives, so that they give the linear program's plan.

python -m benchmarks.fit_penalties --cache DIR

It prints the numbers for `objectives` in kbp_core/protocols/library/prostate.toml. All patients are simulated.
The fixed objectives are not fitted: they are set so that the target goals pass with 5 mm beamlets.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import lsq_linear

import kbp_plugin as kbp
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.evaluation.scorecard import Scorecard
from kbp_core.optimize.stock import StockProblem
from kbp_core.planning.planner import Planner
from kbp_core.planning.score import score_dose
from kbp_core.protocols.format_v1 import replace_keys
from kbp_core.protocols.schema import Protocol
from kbp_core.simulate.pelvis import create_pelvis_case

SEEDS = (100, 101, 102, 103)
BEAMLET_MM = 8
# The published model's extremes and midpoint. Its bladder and rectum weights sum to 0.944.
WEIGHTS = [{"bladder": ratio * 0.944, "rectum": (1 - ratio) * 0.944} for ratio in (0.01, 0.5, 0.99)]
COMPARED_METRICS = [(role, metric) for role in ("bladder", "rectum") for metric in ("v54.3_pct", "v70_pct")]
GOAL_MARGIN_GY = 0.25  # so that the dose goals also pass for other patients

# Each entry: the objectives (by weight name), their field, and a step size that changes plans noticeably.
FREE_PARAMETERS = [
    (("bladder", "rectum", "ring"), "dose_gy", 3.0),
    (("bladder", "rectum"), "penalty", 0.4),
    (("bladder",), "power", 0.1),
    (("rectum",), "power", 0.1),
    (("ring",), "penalty", 0.4),
]


def get_compared_metrics(metrics):
    return [metrics[role][metric] for role, metric in COMPARED_METRICS]


class PenaltyFitCase:
    """One patient's LP plans, and a problem on which to try stock objectives."""

    def __init__(self, seed: int, cache: Path) -> None:
        base = kbp.predict(create_pelvis_case(seed), protocol="prostate-paper").replace_resolution(
            beamlet_mm=BEAMLET_MM
        )
        self.predictions = [base.edited(weights) for weights in WEIGHTS]
        file = cache / f"lp-{seed}.json"
        if not file.exists():
            planner = Planner(BuiltinEngine(), solver="lp")
            file.write_text(json.dumps([planner.plan(p).scorecard.metrics for p in self.predictions]))
        self.lp_metrics = json.loads(file.read_text())
        self.problem = StockProblem(BuiltinEngine().influence(base.build_setup()))
        self.fluences = [None] * len(WEIGHTS)

    def compute_scorecards(self, protocol: Protocol) -> Iterator[Scorecard]:
        for i, prediction in enumerate(self.predictions):
            objectives = prediction.site.build_objectives(
                replace(prediction.patient, protocol=protocol), prediction.values
            )
            self.fluences[i] = self.problem.solve(objectives, start=self.fluences[i]).fluence
            yield score_dose(prediction.patient, self.problem.influence.dose(self.fluences[i]))

    def compute_residuals(self, protocol):
        for scorecard, lp_metrics in zip(self.compute_scorecards(protocol), self.lp_metrics, strict=True):
            yield from np.subtract(get_compared_metrics(scorecard.metrics), get_compared_metrics(lp_metrics))
            for goal in scorecard.goals:
                if goal.metric.endswith("_gy"):
                    excess_gy = (goal.value - goal.limit) * (-1 if goal.relation == "≥" else 1)
                    yield 5 * max(excess_gy + GOAL_MARGIN_GY, 0)


def apply_steps(protocol: Protocol, steps) -> Protocol:
    objectives = list(protocol.solver.objectives)
    for (names, field, step_size), step in zip(FREE_PARAMETERS, steps, strict=True):
        for i, objective in enumerate(objectives):
            if objective.weight in names:
                old = getattr(objective, field)
                new = old * np.exp(step_size * step) if field == "penalty" else old + step_size * step
                objectives[i] = objective.model_copy(update={field: float(new)})
    return replace_keys(protocol, objectives=tuple(objectives))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    cases = [PenaltyFitCase(seed, options.cache) for seed in SEEDS]
    protocol = cases[0].predictions[0].patient.protocol

    def compute_residuals(steps):
        values = np.array([r for case in cases for r in case.compute_residuals(apply_steps(protocol, steps))])
        print(
            f"steps {np.round(steps, 2)}: rms {np.sqrt(np.mean(values**2)):.3f}, worst {np.abs(values).max():.2f}",
            flush=True,
        )
        return values

    # Gauss-Newton with unit finite differences: smaller ones are below the solver's tolerance.
    steps = np.zeros(len(FREE_PARAMETERS))
    current_residuals = compute_residuals(steps)
    for _ in range(options.rounds):
        jacobian = np.column_stack(
            [compute_residuals(steps + unit) - current_residuals for unit in np.eye(len(steps))]
        )
        steps = steps + lsq_linear(jacobian, -current_residuals, bounds=(-1, 1)).x
        current_residuals = compute_residuals(steps)
    for objective in apply_steps(protocol, steps).solver.objectives:
        numbers = (f"{field} {getattr(objective, field):.3g}" for field in ("dose_gy", "penalty", "power"))
        print(objective.role, objective.kind, *numbers)


if __name__ == "__main__":
    main()
