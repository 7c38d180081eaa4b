"""How often `kbp score` finds an organ that was left 5 Gy of mean dose too hot, and how often it flags a good plan.

kbp simulate prostate --cases 100 --seed 0 --out train     # the model's training cohort, for the baselines
kbp simulate prostate --cases 40 --seed 1 --out test
python -m benchmarks.score_sparing prostate train test --model prostate-sim --work DIR

A good plan is the simulated planner's. For a hot plan, the same planner optimises again without that organ's costs,
and with its mean dose held 5 Gy above the good plan's. Plans are kept in DIR, so that a run resumes.
"""

import argparse
import json
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
from scipy.stats import binomtest

import kbp_plugin as kbp
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Grid, Image
from kbp_core.learn.model_file import read_model
from kbp_core.planning.compare import list_organ_roles
from kbp_core.runner import read_cohort
from kbp_core.simulate.cohort import derive_patient_seed
from kbp_core.simulate.optimizer import GeudCost

EXCESS_GY, EXCESS_TOLERANCE_GY = 5.0, 0.5
HOT_ROLES = {
    "prostate": (("rectum", "femur_l"), ("bladder", "femur_r"), ("rectum", "bladder")),
    "lung": (("heart",), ("esophagus",), ("lungs",)),
}  # patients take turns
FLAG_CODES = ("organ_could_be_spared", "dvh_worse_than_predicted")


class MeanDoseTarget(GeudCost):
    """`weight` times the squared difference of the mean dose from `reference_gy`."""

    def evaluate(self, dose_gy, voxel_fraction):
        error_gy = voxel_fraction * float(dose_gy.sum()) - self.reference_gy
        return self.weight * error_gy**2, np.full_like(dose_gy, 2 * self.weight * error_gy * voxel_fraction)


def compute_mean_doses_gy(patient, dose):
    dvhs = {role: compute_dvh(patient.get_shape(role), dose) for role in list_organ_roles(patient)}
    return {role: float(dvh.mean_gy) for role, dvh in dvhs.items() if dvh}


def plan_hot_dose(site, clinic, name, patient, role, mean_gy):
    """Plan with the mean dose of `role` held at `mean_gy`. A second plan corrects for the optimiser's voxel sample."""
    planner = import_module(f"kbp_core.simulate.{site}_planner")
    seed, reference_gy = derive_patient_seed(*map(int, name.split("-")[-2:])), mean_gy
    costs = [replace(c, weight=0) if c.role == role else c for c in planner.CLINIC_PREFERENCES[clinic]]
    for _ in range(2):
        with patch.dict(
            planner.CLINIC_PREFERENCES, {clinic: (*costs, MeanDoseTarget(role, 1, reference_gy, 0.2))}
        ):
            dose = planner.simulate_planned_case(seed, clinic)[0].dose
        if (
            abs(error_gy := compute_dvh(patient.get_shape(role), dose).mean_gy - mean_gy)
            <= EXCESS_TOLERANCE_GY
        ):
            break
        reference_gy -= error_gy
    return dose


def load_hot_dose(path, plan):
    if not path.exists():
        dose = plan()
        np.savez_compressed(path, dose.values, *dose.grid.axes_mm)
    values, *axes_mm = np.load(path).values()
    return Image(Grid(*axes_mm), values)


def load_json(path, compute):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def score_plan(case, model):
    result = kbp.score(case, model=model)
    return {
        "sparing": {organ.role: organ.as_json() for organ in result.sparing},
        "codes": [diagnostic.code for diagnostic in result.diagnostics],
    }


def collect_plans(options, model):
    """Return the scores of the good plans, and (role, score) of each hot plan that reached its excess."""
    good_scores, hot_scores = [], []
    for index, entry in enumerate(read_cohort(options.test)[: options.cases]):
        patient = kbp.load(entry.paths, site=options.site)
        means_gy, doses = compute_mean_doses_gy(patient, patient.case.dose), {"good": patient.case.dose}
        for role in HOT_ROLES[options.site][index % 3] if index < options.hot_cases else ():
            if role in means_gy:
                arguments = (
                    options.site,
                    options.clinic,
                    entry.name,
                    patient,
                    role,
                    means_gy[role] + EXCESS_GY,
                )
                doses[role] = load_hot_dose(
                    options.work / f"{entry.name}-{role}.npz", lambda a=arguments: plan_hot_dose(*a)
                )
        for key, dose in doses.items() if model else ():
            path = options.work / f"{entry.name}-{key}-{model.compute_digest()[:8]}.json"
            case = replace(patient.case, dose=dose)
            score = load_json(path, lambda case=case: score_plan(case, model))
            if key == "good":
                good_scores.append(score)
            elif (
                abs((excess_gy := score["sparing"][key]["mean_gy"] - means_gy[key]) - EXCESS_GY)
                <= EXCESS_TOLERANCE_GY
            ):
                hot_scores.append((key, score))
            else:
                print(f"Left out: {entry.name}, whose {key} rose by {excess_gy:.1f} Gy")
    return good_scores, hot_scores


def compute_cohort_means_gy(options):
    patients = (kbp.load(entry.paths, site=options.site) for entry in read_cohort(options.train))
    rows = [compute_mean_doses_gy(patient, patient.case.dose) for patient in patients]
    return {
        role: np.mean([row[role] for row in rows if role in row]) for role in {r for row in rows for r in row}
    }


def format_rate(flags):
    if not flags:
        return "-"
    low, high = binomtest(sum(flags), len(flags)).proportion_ci()
    return f"{sum(flags)}/{len(flags)} = {np.mean(flags):.0%} ({low:.0%} to {high:.0%})"


def print_results(good_scores, hot_scores, cohort_means_gy):
    """A hot plan is found only if its hot organ is named. A good plan is flagged if anything in it is."""
    rules = {
        "kbp score": lambda role, organ: organ["flagged"],
        "cohort's mean": lambda role, organ: organ["mean_gy"] > cohort_means_gy[role],
        "cohort's mean + 2.5 Gy": lambda role, organ: (
            organ["mean_gy"] > cohort_means_gy[role] + EXCESS_GY / 2
        ),
    }
    for name, rule in rules.items():
        found = [rule(role, score["sparing"][role]) for role, score in hot_scores]
        flagged = [
            any(rule(*item) for item in score["sparing"].items())
            or (name == "kbp score" and any(code in FLAG_CODES for code in score["codes"]))
            for score in good_scores
        ]
        print(f"{name:24}found {format_rate(found):32}good plans flagged {format_rate(flagged)}")
    for role in dict.fromkeys(role for score in good_scores for role in score["sparing"]):
        good = [score["sparing"][role] for score in good_scores if role in score["sparing"]]
        hot = [score["sparing"][role] for key, score in hot_scores if key == role]
        excesses_gy = [organ["excess_gy"] for organ in good]
        print(
            f"  {role:10}good plans: excess {np.mean(excesses_gy):+.2f} ± {np.std(excesses_gy):.2f} Gy, "
            f"{sum(organ['flagged'] for organ in good)} flagged; found {format_rate([o['flagged'] for o in hot])}"
        )
    if hot_scores:
        excesses_gy = [score["sparing"][role]["excess_gy"] for role, score in hot_scores]
        print(f"Reported excess of the hot organs: {np.mean(excesses_gy):.2f} ± {np.std(excesses_gy):.2f} Gy")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", choices=HOT_ROLES)
    for name in ("train", "test"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", help="without one, the hot plans are only made")
    parser.add_argument("--clinic", default="a")
    parser.add_argument("--cases", type=int, default=1000, help="the maximum number of test patients")
    parser.add_argument("--hot-cases", type=int, default=1000, help="how many of them get hot plans")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    scores = collect_plans(options, options.model and read_model(options.model))
    cohort_means_gy = load_json(options.work / "cohort-means.json", lambda: compute_cohort_means_gy(options))
    if options.model:
        print_results(*scores, cohort_means_gy)


if __name__ == "__main__":
    main()
