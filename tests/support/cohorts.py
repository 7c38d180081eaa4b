"""Cohorts with known ground truth: labels from a formula, and small planned cases."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from kbp_core.domain.case import PastPlan
from kbp_core.dose.builtin import BuiltinEngine
from kbp_core.learn.dataset import TrainingCase
from kbp_core.learn.model_file import TrainingSettings
from kbp_core.optimize.stock import StockProblem
from kbp_core.protocols.loader import load_bundled_protocol
from kbp_core.protocols.patient import Patient
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.sites.registry import get_site
from kbp_core.training.cohort import Cohort
from kbp_core.training.specs.prostate import BALANCE_FEATURES

PROTOCOL = load_bundled_protocol("prostate")
SETTINGS = TrainingSettings(dose_gy=78, fractions=39, engine="builtin", beamlet_mm=10, grid_mm=5)
COARSE = {"beamlet_mm": 20, "grid_mm": 8}


def create_formula_cohort(count, seed, *, shuffled=False):
    """Make the bladder's weight logistic in log ov_0.4, with noise. The other features are uninformative."""

    rng = np.random.default_rng(seed)
    rows = [
        dict(zip(BALANCE_FEATURES, rng.lognormal(0, 0.3, len(BALANCE_FEATURES)).tolist(), strict=True))
        for _ in range(count)
    ]
    bladder_fractions = expit(-10 * np.log([row["ov_0.4"] for row in rows]) + rng.normal(0, 0.7, count))
    bladder_fractions = rng.permutation(bladder_fractions) if shuffled else bladder_fractions
    examples = []
    for i, (row, bladder_fraction) in enumerate(zip(rows, bladder_fractions, strict=True)):
        minor = np.array([0.003, 0.003, 0.05]) * rng.lognormal(0, 0.2, 3)
        weights = [*(np.array([bladder_fraction, 1 - bladder_fraction]) * (1 - minor.sum())), *minor]
        labels = dict(zip(PROTOCOL.solver.terms, map(float, weights), strict=True))
        examples.append(
            TrainingCase(f"case-{seed}-{i}", f"Smith {i}", row, labels, {"gap_ratio": 1.0, "fluence": []})
        )
    return Cohort(PROTOCOL, SETTINGS, examples)


def create_small_case(seed):
    """Return a coarse pelvis case, planned at a loose tolerance with the published model's weights."""
    from kbp_core.learn.model_file import read_model

    patient, site = (
        Patient.from_case(
            create_pelvis_case(seed, pixel_mm=5, slice_mm=5), PROTOCOL.replace_resolution(**COARSE)
        ),
        get_site(PROTOCOL),
    )
    weights = read_model("boutilier2015").predictor.predict(site.compute_features(patient))
    setup = patient.build_setup(PROTOCOL.beams.gantry_deg, site.build_objectives(patient, weights))
    influence = BuiltinEngine().influence(setup)
    fluence = StockProblem(influence, sample=2000).solve(setup.objectives, tolerance=0.1).fluence
    plan = PastPlan(
        39, 78, PROTOCOL.beams.gantry_deg, technique="static", isocenters_mm=(setup.beams.isocenter_mm,)
    )
    return replace(patient.case, plan=plan, dose=influence.dose(fluence))
