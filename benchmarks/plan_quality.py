"""Measure prostate plan quality on simulated patients that the stock penalties were not fitted to.

python -m benchmarks.plan_quality goals        prostate-paper plans against the protocol's goals
python -m benchmarks.plan_quality round-trip   forward, inverse and forward again, from random weights
python -m benchmarks.plan_quality closed-loop  our objectives, optimised by real matRad, against the linear program
"""

import argparse
from dataclasses import replace

import numpy as np

import kbp_plugin as kbp
from benchmarks.fit_penalties import BEAMLET_MM, COMPARED_METRICS, WEIGHTS, get_compared_metrics
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.planning.planner import Planner
from kbp_core.simulate.pelvis import create_pelvis_case
from matrad_bridge import MatradEngine


def check_goals():
    passing_count = 0
    for seed in range(260, 280):
        plan = kbp.plan(kbp.predict(create_pelvis_case(seed), protocol="prostate-paper"))
        missed = [
            f"{g.role} {g.metric} {g.value:.1f} ({g.status})"
            for g in plan.scorecard.goals
            if g.status != "passed"
        ]
        passing_count += not plan.scorecard.failed
        ov, d99_gy = plan.prediction.features["ov_0.4"], plan.scorecard.metrics["ptv"]["d99_gy"]
        print(f"{seed}: OV {ov:.2f}, PTV D99 {d99_gy:.1f} Gy, missed {missed}", flush=True)
    print(f"{passing_count} of 20 meet every goal that their anatomy allows")


def check_round_trip():
    gaps, errors = [], []
    for seed in range(300, 320):
        case = create_pelvis_case(seed)
        base = kbp.predict(case, protocol="prostate-paper").replace_resolution(beamlet_mm=10, grid_mm=5)
        weights = np.random.default_rng(seed).dirichlet([1, 1, 0.2, 0.2, 0.5])
        planner = Planner(BuiltinEngine(), solver="lp")
        first = planner.plan(base.edited(dict(zip(base.values, weights, strict=True))))
        inversion = kbp.invert(replace(base.patient, case=replace(case, dose=first.solution.dose)))
        replanned = planner.plan(base.edited(inversion.weights))
        gaps.append(abs(inversion.gap_ratio - 1))
        errors.append(
            np.abs(
                np.subtract(*(get_compared_metrics(p.scorecard.metrics) for p in (first, replanned)))
            ).max()
        )
        print(
            f"{seed}: gap ratio {inversion.gap_ratio:.5f}, metrics reproduced within {errors[-1]:.3f} points",
            flush=True,
        )
    print(f"Worst: gap ratio off by {max(gaps):.4%}, a metric by {max(errors):.3f} points")


def check_closed_loop():
    print("Columns:", COMPARED_METRICS)
    with MatradEngine(warm_start=False) as matrad:
        for seed in (400, 401, 402):
            base = kbp.predict(create_pelvis_case(seed), protocol="prostate-paper").replace_resolution(
                beamlet_mm=BEAMLET_MM
            )
            planners = Planner(BuiltinEngine(), solver="lp"), Planner(matrad)
            rows = []
            for weights in WEIGHTS:
                lp_plan, matrad_plan = (planner.plan(base.edited(weights)) for planner in planners)
                rows.append([get_compared_metrics(plan.scorecard.metrics) for plan in (lp_plan, matrad_plan)])
                target_goals_met = all(
                    g.status == "passed" for g in matrad_plan.scorecard.goals if g.role in ("ptv", "ctv")
                )
                difference = np.round(np.subtract(*rows[-1][::-1]), 1)
                print(
                    f"{seed} bladder {weights['bladder']:.2f}: matRad - LP {difference}, "
                    f"target goals met: {target_goals_met}",
                    *matrad_plan.solution.warnings,
                    flush=True,
                )
            lp_range, matrad_range = np.subtract(rows[-1], rows[0])[:, 2:]
            print(
                f"{seed}: fraction of the LP range {lp_range.round(1)}: {(matrad_range / lp_range).round(2)}",
                flush=True,
            )


if __name__ == "__main__":
    checks = {"goals": check_goals, "round-trip": check_round_trip, "closed-loop": check_closed_loop}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    checks[parser.parse_args().check]()
