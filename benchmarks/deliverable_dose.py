"""Compare a deliverable plan's dose with that of four times as many gantry angles.

python -m benchmarks.deliverable_dose
"""

from dataclasses import replace

import numpy as np

import kbp_plugin as kbp
from benchmarks.dose_vs_matrad import compute_gamma_pass_pct
from kbp_core.delivery.dose import delivered_dose
from kbp_core.planning.plan import Plan
from kbp_core.planning.score import score_dose
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case

SEED = 7100


def print_gamma(name, reference, plan: Plan):
    dose, grid_mm = plan.solution.dose.values, plan.setup.grid_mm
    pass_rates_pct = [
        compute_gamma_pass_pct(reference, dose, grid_mm, pct=limit, mm=limit) for limit in (2, 1)
    ]
    print(f"{name}: gamma 2 %/2 mm {pass_rates_pct[0]:.2f} %, 1 %/1 mm {pass_rates_pct[1]:.2f} %", flush=True)


def subdivide_beam(beam, subdivisions):
    """Return `beam` with the same motion and each control point interval split into `subdivisions`."""
    if beam.direction == "NONE":
        return beam
    count = len(beam.gantry_deg)
    lower_indices, fraction = np.divmod(np.arange((count - 1) * subdivisions + 1) / subdivisions, 1)
    lower_indices = lower_indices.astype(int)

    def interpolate(values):
        return (
            values[lower_indices]
            + (np.diff(values, axis=0, append=values[-1:])[lower_indices].T * fraction).T
        )

    return replace(
        beam,
        gantry_deg=interpolate(np.unwrap(beam.gantry_deg, period=360)).round(4) % 360,
        dose_rate_mu_min=beam.dose_rate_mu_min[lower_indices],
        **{name: interpolate(getattr(beam, name)) for name in ("leaves_mm", "jaws_mm", "cumulative_mu")},
    )


def main():
    for case in create_thorax_case(SEED), create_pelvis_case(SEED):
        plan = kbp.plan(kbp.predict(case), deliverable=True)
        delivery = replace(
            plan.delivery, beams=tuple(subdivide_beam(beam, 4) for beam in plan.delivery.beams)
        )
        dose = delivered_dose(delivery, plan.setup, algorithm=plan.dose_algorithm)
        print_gamma(plan.patient.protocol.site, dose.values, plan)
        for goal, fine_goal in zip(plan.scorecard.goals, score_dose(plan.patient, dose).goals, strict=True):
            if goal.role in ("ptv", "ctv") or goal.status != fine_goal.status:
                print(
                    f"  {goal.role} {goal.metric}: {goal.value:.2f} becomes {fine_goal.value:.2f}, {fine_goal.status}"
                )


if __name__ == "__main__":
    main()
