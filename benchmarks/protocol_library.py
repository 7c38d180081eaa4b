"""Plan synthetic patients under each bundled protocol, and count those that meet every mandatory goal.

    python benchmarks/protocol_library.py OUTPUT_DIRECTORY [--patients 10] [--protocols NAME ...]

Each round plans one more patient for every protocol, at its default resolution. Each result is a file, so an
interrupted run resumes, and `--summary` only prints the table. A goal is excused only where the plan reports it
as "impossible", which is proved from the organ's overlap with a target. There is no simulated head and neck.
"""

import argparse
import json
import time
from pathlib import Path

import kbp_plugin
from kbp_core.files import atomic
from kbp_core.protocols.loader import list_bundled_protocols
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case

FIRST_SEED = 7000  # no bundled model was trained on these seeds
# The PTV's margin and its posterior margin in mm, by course. The lung's is 5 mm around the ITV.
MARGINS_MM = {"70-28": (5, 5), "60-20": (5, 5), "36.25-5": (5, 3), "bed": (7, 5)}
DEFAULT_MARGINS_MM = (10, 7)
PERIPHERAL_PROTOCOLS = ("lung-34-1", "lung-54-3", "lung-48-4")  # their trials excluded central tumours


def create_patient(protocol_id, seed):
    site, _, course = protocol_id.removesuffix("-nodes").partition("-")
    if site == "lung":
        location = {"central_probability": 0} if protocol_id in PERIPHERAL_PROTOCOLS else {}
        return create_thorax_case(seed, all_organs=True, **location)
    margin_mm, posterior_margin_mm = MARGINS_MM.get(course, DEFAULT_MARGINS_MM)
    return create_pelvis_case(
        seed,
        margin_mm=margin_mm,
        posterior_margin_mm=posterior_margin_mm,
        nodes=protocol_id.endswith("-nodes"),
        bed=course == "bed",
        all_organs=True,
    )


def plan_patient(protocol_id, seed):
    start_s = time.process_time()
    plan = kbp_plugin.plan(kbp_plugin.predict(create_patient(protocol_id, seed), protocol=protocol_id))
    return {
        "seed": seed,
        "ptv_cc": plan.patient.get_shape("ptv").volume_cc,
        "cpu_s": time.process_time() - start_s,
        "goals": [goal.as_json() for goal in plan.scorecard.goals],
    }


def list_goals(result, status):
    return [goal for goal in result["goals"] if goal["status"] == status]


def print_summary(output_directory, protocol_ids):
    print(
        "| Protocol | Patients | No failed goal | Of those, with an impossible goal | With every goal passed |"
    )
    print("|---|---|---|---|---|")
    misses = []
    for protocol_id in protocol_ids:
        results = [json.loads(p.read_text()) for p in sorted(output_directory.glob(f"{protocol_id}_*.json"))]
        successes = [result for result in results if not list_goals(result, "failed")]
        excused_count = sum(bool(list_goals(result, "impossible")) for result in successes)
        passed_count = sum(all(goal["passed"] is not False for goal in r["goals"]) for r in results)
        print(f"| `{protocol_id}` | {len(results)} | {len(successes)} | {excused_count} | {passed_count} |")
        misses += [
            f"{protocol_id}, seed {result['seed']} (PTV {result['ptv_cc']:.0f} cc): {goal['role']} {goal['metric']} "
            f"= {goal['value']:.2f}, expected {goal['relation']} {goal['minor_limit'] or goal['limit']:.4g}"
            for result in results
            for goal in list_goals(result, "failed")
        ]
    print("", *misses, sep="\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--patients", type=int, default=10)
    parser.add_argument(
        "--protocols", nargs="+", default=[n for n in list_bundled_protocols() if n != "head-neck"]
    )
    parser.add_argument("--summary", action="store_true")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    for seed in () if options.summary else range(FIRST_SEED, FIRST_SEED + options.patients):
        for protocol_id in options.protocols:
            if not (path := options.output_directory / f"{protocol_id}_{seed}.json").exists():
                result = plan_patient(protocol_id, seed)
                with atomic(path) as temporary_path:
                    temporary_path.write_text(json.dumps(result))
                print(f"{protocol_id}, seed {seed}: {result['cpu_s']:.0f} s", flush=True)
    print_summary(options.output_directory, options.protocols)


if __name__ == "__main__":
    main()
