"""Measure what a model and the goal loop each add to a plan, on held-out cases that have a clinic's own dose.

python -m benchmarks.ablation MODEL COHORT --work DIR [--cases 10] [--beamlet MM] [--grid MM]
                              [--arms ARM ...] [--other-model MODEL]

MODEL must not have been trained on COHORT. A run resumes from the plans in DIR, so empty it after a change of code.

template    The protocol's objectives with the training cohort's average weights, or its average arc for that side.
prediction  The protocol's objectives with the model's values, solved once.
goals       Planning to goals without a model. A lung case gets the average arc.
both        Planning to goals with the model, as `kbp plan` does.
other       The same with --other-model, such as another clinic's.
clinic      The case's own dose.

The DVH distance is the mean absolute difference in dose between two DVHs over all volumes, averaged over the organs.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import kbp_plugin as kbp
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.evaluation.comparison import PlanComparison, PlanSummary
from kbp_core.files import atomic
from kbp_core.hashing import hash_json
from kbp_core.learn.model_file import read_model
from kbp_core.planning.compare import list_organ_roles, summarize_scorecard
from kbp_core.planning.planner import Planner
from kbp_core.planning.predict import predict
from kbp_core.planning.score import score_dose
from kbp_core.runner import read_cohort
from kbp_core.sites.registry import get_site

ARMS = ("template", "prediction", "goals", "both", "other", "clinic")


def create_plan(arm, patient, model):
    planner, site = Planner(BuiltinEngine()), get_site(patient.protocol)
    if arm in ("prediction", "both", "other"):
        return planner.plan(replace(predict(patient, model), uses_protocol_objectives=arm == "prediction"))
    average = site.adapt_to_patient(patient, model.baseline.predict(site.compute_features(patient)))
    gantry_deg = site.get_gantry_angles_deg(patient, average)
    if arm == "goals":
        return planner.plan_goals(patient, gantry_deg)
    weights = {name: value for name, value in average.items() if name in patient.protocol.solver.terms}
    return planner.plan_setup(
        patient, patient.build_setup(gantry_deg, site.build_objectives(patient, weights))
    )


def measure_arm(arm, patient, model):
    """Return one plan's goals, organ DVHs, review codes and processor time, which includes the prediction."""
    start_s = time.process_time()
    plan = None if arm == "clinic" else create_plan(arm, patient, model)
    seconds = time.process_time() - start_s
    scorecard = plan.scorecard if plan else score_dose(patient, patient.case.dose)
    organs = [role for role in list_organ_roles(patient) if role in scorecard.dvhs]
    organs = [role for role in organs if role not in ("lung_l", "lung_r")]  # the role "lungs" has both
    return {
        "seconds": seconds,
        "summary": summarize_scorecard(patient, scorecard).as_json(),
        "goal_count": sum(goal.status != "not evaluated" for goal in scorecard.goals),
        "missed": [
            f"{g.role}.{g.metric}" for g in scorecard.goals if g.status not in ("passed", "not evaluated")
        ],
        "mean_gy": {role: scorecard.dvhs[role].metric("mean_gy") for role in organs},
        "max_gy": {role: scorecard.dvhs[role].metric("d0.1cc_gy") for role in organs},
        "review": [d.message for d in plan.diagnostics if d.code == "dvh_worse_than_predicted"]
        if plan
        else [],
    }


def measure_case(entry, models, options):
    """Return each arm's result, from the work directory if it is there."""
    case, results = None, {}
    for arm in dict.fromkeys([*options.arms, "clinic"]):
        model = models["other" if arm == "other" else "own"]
        key = hash_json(
            [str(entry.paths[0].resolve()), model.compute_digest(), options.beamlet, options.grid]
        )
        if not (path := options.work / f"{entry.name}-{arm}-{key[:8]}.json").exists():
            case = case or kbp.load(entry.paths, site=model.site).case
            # A new patient for each arm, so that none reuses another's derived structures.
            patient = kbp.load(case, site=model.site).replace_resolution(
                beamlet_mm=options.beamlet, grid_mm=options.grid
            )
            with atomic(path) as scratch:
                scratch.write_text(json.dumps(measure_arm(arm, patient, model)))
        results[arm] = json.loads(path.read_text())
    return results


def compute_distance_gy(result, clinic_result):
    distances_gy = PlanComparison(
        *(PlanSummary.from_json(r["summary"]) for r in (clinic_result, result))
    ).dvh_distances_gy
    return np.mean([distances_gy[role] for role in clinic_result["mean_gy"] if role in distances_gy])


def print_table(cases):
    roles = list(dict.fromkeys(role for case in cases for role in case["clinic"]["mean_gy"]))
    print(f"{len(cases)} patients. Organ doses are the mean / D0.1cc in Gy, averaged over patients.\n")
    columns = [
        "Plan",
        "Goals met",
        "Plans with all",
        "DVH distance (Gy)",
        "Flagged",
        "Median time (s)",
        *roles,
    ]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for arm in cases[0]:
        results = [case[arm] for case in cases]
        goal_count = sum(result["goal_count"] for result in results)
        cells = [
            arm,
            f"{goal_count - sum(len(result['missed']) for result in results)} of {goal_count}",
            str(sum(not result["missed"] for result in results)),
            f"{np.mean([compute_distance_gy(case[arm], case['clinic']) for case in cases]):.2f}",
            str(sum(bool(result["review"]) for result in results)),
            f"{np.median([result['seconds'] for result in results]):.1f}",
            *(
                " / ".join(
                    f"{np.mean([r[metric][role] for r in results if role in r[metric]]):.1f}"
                    for metric in ("mean_gy", "max_gy")
                )
                for role in roles
            ),
        ]
        print("|", " | ".join(cells), "|")
    for arm in (arm for arm in ("goals", "other") if {arm, "both"} <= cases[0].keys()):
        model_gy, other_gy = (
            np.array([compute_distance_gy(case[name], case["clinic"]) for case in cases])
            for name in ("both", arm)
        )
        gains = np.array([len(case[arm]["missed"]) - len(case["both"]["missed"]) for case in cases])
        print(
            f"\nboth against {arm}: {model_gy.mean() / other_gy.mean():.2f} times the distance, and nearer for "
            f"{(model_gy < other_gy).sum()} patients. "
            f"More goals met for {(gains > 0).sum()}, fewer for {(gains < 0).sum()}."
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--cases", type=int, default=10, help="the first ones, by name")
    parser.add_argument("--beamlet", type=float)
    parser.add_argument("--grid", type=float)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS[:4])
    parser.add_argument("--other-model")
    options = parser.parse_args()
    if ("other" in options.arms) != bool(options.other_model):
        parser.error("--other-model and the arm 'other' need each other")
    options.work.mkdir(parents=True, exist_ok=True)
    models = {"own": read_model(options.model), "other": read_model(options.other_model or options.model)}
    print_table(
        [measure_case(entry, models, options) for entry in read_cohort(options.cohort)[: options.cases]]
    )


if __name__ == "__main__":
    main()
