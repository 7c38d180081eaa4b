"""Compare deliverable plans with ideal ones.

python -m benchmarks.deliverable COHORT --out DIR [--cases N] [--variants NAME ...] [--data DIR]

prostate     20 simulated patients
lung         30 simulated patients
competition  lung-sbrt/goals.csv in --data, with the lungs at density 0.26
eclipse      prostate-eclipse in --data, at 60 Gy / 20, in water
head-neck    the OpenKBP patients in --data

Each plan is exported to DIR/<case>-<variant>/, and its limits are checked from that file alone. Finished plans
are reused.
"""

import argparse
import json
import resource
import shutil
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import kbp_plugin as kbp
from benchmarks.export_check import find_limit_violations
from benchmarks.peers import ROOT, get_peak_gb
from kbp_core.case.dicom.export import export_plan
from kbp_core.case.read import read_case
from kbp_core.domain.case import Structure
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.planning.deliver import deliver
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case

SIMULATED_COHORTS = {"lung": (create_thorax_case, 30), "prostate": (create_pelvis_case, 20)}
FIRST_SEED = 7000
LUNG_DENSITY = 0.26
VARIANTS = {
    "arcs": {"technique": "arcs"},
    "one-arc": {"arc_count": 1},
    "segments": {"technique": "segments"},
    "couch": {"couch_deg": (20, 340)},
    "collimator-0": {"technique": "arcs", "collimator_deg": 0},
    "hd120": {"technique": "arcs", "mlc": "hd120"},
}


def load_competition(data_directory):
    """Return the competition's case, in water with an assigned lung density, and the options that plan it."""
    directory = data_directory / "lung-sbrt"
    case = read_case(directory / "RS.dcm")
    structures = [
        Structure(s.name, s.shape, kind=s.kind, density=LUNG_DENSITY) if s.name == "LUNGS-ITV's" else s
        for s in case.structures
    ]
    return replace(case, structures=tuple(structures)), {
        "goals": directory / "goals.csv",
        "targets": {"PTV_PRIMARY": 50, "PTV_LN": 50},
        "prescription": "50/5",
        "density": "water",
    }


def list_cases(options):
    """Yield each case's name, and a function that returns the case and its options for `kbp.predict`."""
    if options.cohort in SIMULATED_COHORTS:
        create_case, case_count = SIMULATED_COHORTS[options.cohort]
        for seed in range(FIRST_SEED, FIRST_SEED + (options.cases or case_count)):
            yield str(seed), lambda seed=seed: (create_case(seed), {})
    elif options.cohort == "competition":
        yield options.cohort, lambda: load_competition(options.data)
    elif options.cohort == "eclipse":
        arguments = {"prescription": "60/20", "density": "water"}
        yield options.cohort, lambda: (options.data / "prostate-eclipse", arguments)
    else:
        for directory in sorted(options.data.iterdir())[: options.cases]:
            yield directory.name, lambda directory=directory: (directory, {})


def deliver_and_export(ideal, variant, export_directory):
    start_s = time.process_time()
    plan = deliver(ideal, BuiltinEngine(), **VARIANTS[variant])
    seconds, result = time.process_time() - start_s, plan.as_json()
    peak_gb = get_peak_gb(resource.getrusage(resource.RUSAGE_SELF))
    shutil.rmtree(export_directory, ignore_errors=True)
    patient = plan.patient
    export_plan(
        export_directory,
        patient.case,
        plan.setup,
        plan.delivery,
        plan.solution.dose,
        in_water=patient.in_water,
    )
    for path in export_directory.glob("CT*.dcm"):
        path.unlink()
    return {
        **{key: result.get(key) for key in ("metrics", "goals", "delivery", "ideal", "score", "diagnostics")},
        "ideal_score": ideal.as_json().get("score"),
        "lost": [f"{goal.role} {goal.metric} {goal.value:.2f}" for goal in plan.lost_goals],
        "violations": find_limit_violations(export_directory / "RP.dcm", result["delivery"]["limits"]),
        "round_count": plan.goal_plan.round_count,
        "deliver_s": seconds,
        "peak_gb": peak_gb,
    }


def print_range(name, values, digits=2):
    low, median, high = (f"{value:.{digits}f}" for value in np.percentile(values, [0, 50, 100]))
    print(f"  {name}: median {median}, from {low} to {high}")


def print_changes(records, references, description):
    """Print the relative change of each organ's mean dose and of R50 from the `references`' metrics."""
    organs = ("rectum", "bladder", "lungs", "parotid_l", "parotid_r")
    for role, metric in (*((organ, "mean_gy") for organ in organs), ("ptv", "r50")):
        if all(metric in record["metrics"].get(role, ()) for record in records):
            pairs = zip(records, references, strict=True)
            ratios = np.array([a["metrics"][role][metric] / b["metrics"][role][metric] for a, b in pairs])
            print_range(f"{role} {metric} above {description} (%)", 100 * (ratios - 1), 1)


def print_summary(records):
    def print_count(name, predicate):
        print(f"  {name}: {sum(map(predicate, records))} of {len(records)}")

    def has_no_failed_goal(plan):
        return all(goal["status"] != "failed" for goal in plan["goals"])

    print_count("Within the limits, from the file alone", lambda r: not r["violations"])
    print_count("Keep every goal of the ideal plan", lambda r: not r["lost"])
    print_count("No major deviation", has_no_failed_goal)
    print_count("No major deviation in the ideal plan", lambda r: has_no_failed_goal(r["ideal"]))
    print_changes(records, [record["ideal"] for record in records], "the ideal plan's")
    for key in ("mu_per_cgy", "modulation_complexity_score", "segments", "delivery_time_s"):
        print_range(key, [r["delivery"][key] for r in records])
    print_range("Rounds", [r["round_count"] for r in records], 0)
    ideal_s, deliver_s = np.array([[r["ideal_s"], r["deliver_s"]] for r in records]).T
    print_range("CPU seconds, including the ideal plan", ideal_s + deliver_s, 1)
    print_range("CPU time relative to the ideal plan alone", 1 + deliver_s / ideal_s)
    print(f"  Peak memory: {max(r['peak_gb'] for r in records):.2f} GB")
    for record in filter(lambda r: r["score"], records):
        print(f"  Score: {record['score']}; of the ideal plan: {record['ideal_score']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cohort", choices=[*SIMULATED_COHORTS, "competition", "eclipse", "head-neck"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=["arcs"])
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.cohort in SIMULATED_COHORTS:  # so that the timings exclude imports and kernel loading
        case = SIMULATED_COHORTS[options.cohort][0](0, pixel_mm=4, slice_mm=4)
        kbp.plan(kbp.predict(case), arc_count=1, grid_mm=10, beamlet_mm=15)
    records = {variant: [] for variant in options.variants}
    for name, load_case in list_cases(options):
        ideal = None
        for variant in options.variants:
            path = options.out / f"{name}-{variant}.json"
            if not path.exists():
                if ideal is None:
                    case, arguments = load_case()
                    prediction, start_s = kbp.predict(case, **arguments), time.process_time()
                    ideal, ideal_s = kbp.plan(prediction), time.process_time() - start_s
                record = deliver_and_export(ideal, variant, path.with_suffix(""))
                path.write_text(json.dumps(record | {"ideal_s": ideal_s}))
            records[variant].append(record := json.loads(path.read_text()))
            print(f"{path.stem}: lost {record['lost']}, violations {record['violations'][:3]}", flush=True)
    for variant, variant_records in records.items():
        print(variant)
        print_summary(variant_records)
        if variant != "arcs" and "arcs" in records:
            print_changes(variant_records, records["arcs"], "the default arcs'")


if __name__ == "__main__":
    main()
