"""Quality, time and memory of plans made to the goals.

    python -m benchmarks.goal_plans WORK_DIRECTORY SUITE CASE... [--data DIR] [--release DIR]

A CASE is a simulated patient's seed, or sample, eclipse or cort. Finished cases are kept in WORK_DIRECTORY and
skipped. Times are processor seconds on one thread.

release    78 Gy / 39 by the `kbp plan` of release 0.2.0, which is unpacked at --release
command    the time and memory of the same command of this tree, beside that release's
prostate   the doses of the same plan, beside that release's
weights    the favoured organ's V54.3 at both extreme weights, beside the linear program's
dose-free  the objectives of `kbp predict`, solved once
matrad     the final objectives solved by matRad and to convergence, at --beamlet and --grid
70/28      against the regression lines of a clinic's approved plans
lung       50 Gy / 5 for peripheral tumours, with Hoffman's gradient measure
nodes      CORT with both of its targets; CASE is only a label
score      lung-sbrt/goals.csv in water; CASE is only a label
head-neck  a CASE is an OpenKBP directory
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import kbp_plugin as kbp
from benchmarks.peers import ROOT, get_peak_gb, get_thread_limits
from kbp_core.case.dicom.write import write_dicom
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.overlap import compute_overlap_curve
from kbp_core.optimize.stock import StockProblem
from kbp_core.planning.planner import Planner
from kbp_core.planning.score import score_dose
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case
from matrad_bridge import MatradEngine

ORGANS = ("rectum", "bladder")
# The organ, the metric, and the intercept and slope over the percentage of the organ in the PTV.
APPROVED_LINES = (
    ("rectum", "v65_pct", 7.53, 0.499),
    ("rectum", "v55_pct", 16.81, 0.515),
    ("bladder", "v65_pct", 2.85, 0.973),
)
NODAL_GOALS = """structure,metric,goal,priority
PTV_68,V68Gy[%],>=95,1
PTV_56,V56Gy[%],>=95,1
PTV_68,D1cc[Gy],<=72.8,2
Rectum,V50Gy[%],<=50,2
Bladder,V65Gy[%],<=50,2
"""


def run_plan_command(options, tree, *arguments):
    """Run `kbp plan` from the source directory `tree`. Return its result, and its time and memory."""
    environment = os.environ | get_thread_limits(1) | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'plugin'}"}
    output_directory = options.work / ("plan" if tree == ROOT else "release-plan")
    command = [
        sys.executable,
        "-m",
        "kbp_plugin",
        "plan",
        *map(str, arguments),
        "--out",
        str(output_directory),
    ]
    process = subprocess.Popen(command, cwd=options.work, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(command)} failed.")
    result = json.loads((output_directory / "result.json").read_text("utf-8"))
    return result, {
        "seconds": usage.ru_utime + usage.ru_stime,
        "peak_gb": get_peak_gb(usage),
        "missed": list_missed(result),
    }


def list_missed(result):
    goals = [goal for goal in result["goals"] if goal["passed"] is False]
    return [f"{goal['role']} {goal['metric']} {goal['value']:.3f} {goal['status']}" for goal in goals]


def get_prostate_arguments(name, options):
    if name == "sample":
        return [kbp.sample_case()]
    if name == "eclipse":
        return [options.data / "prostate-eclipse", "--density=water", "--prescription=78/39"]
    if name == "cort":
        return [options.data / "prostate-cort/case.mat", "--map=ptv=PTV_68", "--prescription=78/39"]
    if not (directory := options.work / f"pelvis-{name}").exists():
        write_dicom(create_pelvis_case(int(name)), directory, label=f"pelvis-{name}")
    return [directory]


def read_organs(metrics, metric):
    return [metrics[role][metric] for role in ORGANS]


def run_release(name, options, tree=None):
    result, record = run_plan_command(
        options, tree or options.release, *get_prostate_arguments(name, options)
    )
    return record | {
        "mean_gy": read_organs(result["metrics"], "mean_gy"),
        "ptv_min_gy": result["metrics"]["ptv"]["min_gy"],
    }


def run_command(name, options):
    baseline, record = run_release(name, options), run_release(name, options, ROOT)
    return record | {"time_ratio": record["seconds"] / baseline["seconds"]}


def run_prostate(name, options):
    baseline, (path, *arguments) = get_record("release", name, options), get_prostate_arguments(name, options)
    keywords = dict(argument.removeprefix("--").split("=", 1) for argument in arguments)
    if mapping := keywords.pop("map", None):
        keywords["mapping"] = dict([mapping.split("=")])
    prediction, start_time = kbp.predict(path, **keywords), time.process_time()
    plan = kbp.plan(prediction)
    seconds, metrics, dose = time.process_time() - start_time, plan.scorecard.metrics, plan.solution.dose
    is_distant = compute_signed_distance_mm(plan.patient.get_shape("ptv"), dose.grid, 32) >= 30
    return {
        "plan_seconds": seconds,
        "missed": list_missed(plan.scorecard.as_json()),
        "change_pct": list(100 * (np.divide(read_organs(metrics, "mean_gy"), baseline["mean_gy"]) - 1)),
        "ptv_min_gy": metrics["ptv"]["min_gy"],
        "ptv_min_change_gy": metrics["ptv"]["min_gy"] - baseline["ptv_min_gy"],
        "streak_pct": 100 * float(dose.values[is_distant].max()) / 78,
    }


def predict_prostate(name, **options):
    return kbp.predict(kbp.sample_case() if name == "sample" else create_pelvis_case(int(name)), **options)


def run_weights(name, options):
    prediction, record = predict_prostate(name).replace_resolution(**options.resolution), {}
    for favoured, other in (ORGANS, ORGANS[::-1]):
        edited = prediction.edited(
            {favoured: 0.94, other: 0.004, "femur_l": 0.003, "femur_r": 0.003, "ring": 0.05}
        )
        plan, linear_plan = (kbp.plan(edited, solver=solver) for solver in ("stock", "lp"))
        record[f"{favoured}_v54.3_and_lp"] = [
            p.scorecard.metrics[favoured]["v54.3_pct"] for p in (plan, linear_plan)
        ]
        record[f"{favoured}_missed"] = list_missed(plan.as_json())
    return record


def run_dose_free(name, options):
    prediction = predict_prostate(name)
    plan = Planner(BuiltinEngine()).plan_setup(prediction.patient, prediction.build_setup())
    metrics = plan.scorecard.metrics
    return {
        "missed": list_missed(plan.as_json()),
        "ptv_d99_gy": metrics["ptv"]["d99_gy"],
        "mean_gy": read_organs(metrics, "mean_gy"),
    }


def run_matrad(name, options):
    plan = kbp.plan(predict_prostate(name), **options.resolution)
    with MatradEngine(warm_start=False) as engine:
        matrad = engine.optimize(plan.setup)
    problem = StockProblem(BuiltinEngine().influence(plan.setup))
    optimum = problem.solve(plan.setup.objectives, start=plan.solution.fluence, tolerance=1e-5)
    matrad_scorecard = score_dose(plan.patient, matrad.dose)
    optimum_scorecard = score_dose(plan.patient, problem.influence.dose(optimum.fluence))

    def find_max_difference(first, second, suffix):
        return max(
            (abs(value - second.metrics[role][metric]), role)
            for role in plan.patient.contoured_structures
            for metric, value in first.metrics[role].items()
            if metric.endswith(suffix)
        )

    mean_difference_gy, role = find_max_difference(plan.scorecard, matrad_scorecard, "mean_gy")
    scorecards = plan.scorecard, matrad_scorecard, optimum_scorecard
    return {
        "mean_difference_gy": mean_difference_gy,
        "role": role,
        "mean_gy_plan_matrad_optimum": [scorecard.metrics[role]["mean_gy"] for scorecard in scorecards],
        "cost_plan_matrad_optimum": [plan.solution.objective_value, matrad.objective_value, optimum.value],
        "plan_to_optimum_gy": find_max_difference(plan.scorecard, optimum_scorecard, "mean_gy")[0],
        "matrad_to_optimum_gy": find_max_difference(matrad_scorecard, optimum_scorecard, "mean_gy")[0],
        "volume_difference_pct": find_max_difference(plan.scorecard, matrad_scorecard, "_pct")[0],
        "missed": list_missed(matrad_scorecard.as_json()),
    }


def run_approved_lines(name, options):
    case = create_pelvis_case(int(name), margin_mm=7, posterior_margin_mm=5)
    plan = kbp.plan(kbp.predict(case, prescription="70/28"))
    record, ptv = {"missed": list_missed(plan.as_json())}, plan.patient.get_shape("ptv")
    for role, metric, intercept, slope in APPROVED_LINES:
        overlap_pct = 100 * compute_overlap_curve(plan.patient.get_shape(role), ptv, [0])[0]
        record[f"{role}_{metric}_over_line"] = (
            plan.scorecard.metrics[role][metric] - intercept - slope * overlap_pct
        )
    return record | {"meets_lines": all(value <= 0 for key, value in record.items() if key.endswith("_line"))}


def run_lung(name, options):
    prediction = kbp.predict(create_thorax_case(int(name), central_probability=0))
    start_time = time.process_time()
    plan = kbp.plan(prediction)
    volume_cc, indices = plan.patient.get_shape("ptv").volume_cc, plan.scorecard.indices
    radii_cm = np.cbrt(0.75 / math.pi * volume_cc * np.array([indices["r50"], indices["r100"]]))
    return {
        "seconds": time.process_time() - start_time,
        "rounds": plan.goal_plan.round_count,
        "ptv_cc": volume_cc,
        "missed": list_missed(plan.as_json()),
        "has_major_deviation": any(goal.status == "failed" for goal in plan.scorecard.goals),
        "gradient_over_fit_cm": radii_cm[0] - radii_cm[1] - 0.564 * volume_cc**0.215,
        "meets_fit": bool(radii_cm[0] - radii_cm[1] <= 0.564 * volume_cc**0.215),
        "lung_mean_gy": plan.scorecard.metrics["lungs"]["mean_gy"],
        "peak_in_itv": bool(
            plan.scorecard.metrics["itv"]["max_gy"] >= plan.scorecard.metrics["ptv"]["max_gy"] - 0.01
        ),
        "normalization": plan.normalization,
    }


def run_nodes(name, options):
    (goals_path := options.work / "nodal-goals.csv").write_text(NODAL_GOALS, "utf-8")
    arguments = "--target=PTV_68=68", "--target=PTV_56=56", "--prescription=68/34", f"--goals={goals_path}"
    result, record = run_plan_command(options, ROOT, options.data / "prostate-cort/case.mat", *arguments)
    return record | {"values": [goal["value"] for goal in result["goals"]]}


def run_score(name, options):
    directory = options.data / "lung-sbrt"
    arguments = "--target=PTV_PRIMARY=50", "--target=PTV_LN=50", "--prescription=50/5", "--density=water"
    result, record = run_plan_command(
        options, ROOT, directory / "RS.dcm", f"--goals={directory / 'goals.csv'}", *arguments
    )
    return record | result["score"]


def run_head_neck(name, options):
    prediction, record = kbp.predict(name, density="water"), {}
    for key, variant in (
        ("goals", prediction),
        ("terms", replace(prediction, uses_protocol_objectives=True)),
    ):
        start_time = time.process_time()
        plan = kbp.plan(variant)
        record |= {
            f"{key}_seconds": time.process_time() - start_time,
            f"{key}_missed": list_missed(plan.as_json()),
        }
    return record


SUITES = {
    "release": run_release,
    "command": run_command,
    "prostate": run_prostate,
    "weights": run_weights,
    "dose-free": run_dose_free,
    "matrad": run_matrad,
    "70/28": run_approved_lines,
    "lung": run_lung,
    "nodes": run_nodes,
    "score": run_score,
    "head-neck": run_head_neck,
}


def get_record(suite, name, options):
    """Return the stored record of a case, after running it if there is none."""
    path = options.work / "records" / f"{suite.replace('/', '-')}_{Path(name).name}.json"
    if not path.exists():
        content = json.dumps(SUITES[suite](name, options))
        path.write_text(content, "utf-8")
    return json.loads(path.read_text("utf-8"))


def format_record(record):
    return str(json.loads(json.dumps(record), parse_float=lambda text: round(float(text), 3)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=lambda text: Path(text).absolute())
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("cases", nargs="+")
    parser.add_argument(
        "--data", type=lambda text: Path(text).absolute(), default=ROOT.parent / "shared/data"
    )
    parser.add_argument("--release", type=lambda text: Path(text).absolute())
    parser.add_argument("--beamlet", type=float)
    parser.add_argument("--grid", type=float)
    options = parser.parse_args()
    options.resolution = {"beamlet_mm": options.beamlet, "grid_mm": options.grid}
    (options.work / "records").mkdir(parents=True, exist_ok=True)
    records = []
    for name in options.cases:
        records.append(get_record(options.suite, name, options))
        print(name, format_record(records[-1]), flush=True)
    keys = [
        key for key, value in records[0].items() if np.size(value) and np.asarray(value).dtype.kind in "bif"
    ]
    for statistic in (np.mean, np.min, np.max):
        values = {key: statistic([record[key] for record in records], axis=0).tolist() for key in keys}
        print(statistic.__name__, format_record(values))


if __name__ == "__main__":
    main()
