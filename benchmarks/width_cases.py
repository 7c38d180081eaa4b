"""The inputs of `benchmarks.width`: a case of ten times the usual size, and a table of 3,000 cases."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import kbp_plugin as kbp
from kbp_core.case.dicom import write_dicom
from kbp_core.case.read import read_case
from kbp_core.domain.case import PastPlan, Structure
from kbp_core.geometry.distance import compute_signed_distance_mm
from kbp_core.geometry.grid import Grid, Image
from kbp_core.geometry.shape import Shape
from kbp_core.learn.reference import get_regime
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.solids import create_ellipsoid
from kbp_core.simulate.thorax import create_thorax_case
from kbp_core.training.registry import get_training_spec
from kbp_core.training.spec import Cohort

STRUCTURE_COUNT, TARGET_CC, TABLE_CASE_COUNT = 100, 350, 3000
_SEED = 90210
_NOISE_HU = 15  # a real CT does not compress as well as a noise-free one
_ANATOMY = {
    "prostate": lambda: create_pelvis_case(_SEED),
    "lung": lambda: create_thorax_case(_SEED, ptv_cc=TARGET_CC),
}


def write_large_case(site, small_case, output_directory):
    """Job: write DICOM with 512 x 512 pixels, 1 mm slices, 100 structures, a 350 cc target, a plan and a dose."""
    patient = kbp.load(_ANATOMY[site]() if site in _ANATOMY else read_case(small_case), site=site)
    case, rng = patient.case, np.random.default_rng(_SEED)
    low_mm, high_mm = case.ct.grid.low_mm, case.ct.grid.high_mm
    offsets_mm = np.linspace(-250, 250, 512)
    x_mm, y_mm, _ = (low_mm + high_mm) / 2
    grid = Grid(x_mm + offsets_mm, y_mm + offsets_mm, np.arange(np.ceil(low_mm[2]), high_mm[2]))
    target = patient.contoured_structures[patient.target]
    structures = [
        Structure(
            s.name, _resample_shape(s.shape, grid.z_mm, TARGET_CC if s is target else None), kind=s.kind
        )
        for s in case.structures
        if s.shape
    ]
    prediction = kbp.predict(replace(case, structures=tuple(structures), plan=None, dose=None), site=site)
    plan = kbp.plan(prediction, beamlet_mm=10, grid_mm=5)
    dose, beams, prescription = plan.solution.dose, plan.setup.beams, plan.setup.prescription
    body = patient.get_shape("body")
    structures += [
        Structure(f"Aux {n}", _generate_random_shape(rng, body, grid.z_mm))
        for n in range(len(structures), STRUCTURE_COUNT)
    ]
    hu = case.ct.resample(grid).values
    for plane in hu:
        plane += _NOISE_HU * rng.standard_normal(plane.shape, np.float32)
    large = replace(
        case,
        structures=tuple(structures),
        ct=Image(grid, hu),
        plan=PastPlan(
            prescription.fractions,
            prescription.dose_gy,
            beams.gantry_deg,
            isocenters_mm=(beams.isocenter_mm,),
        ),
        dose=dose.resample(Grid.from_bounds(dose.grid.low_mm, dose.grid.high_mm, np.array([2, 2, 1]))),
    )
    write_dicom(large, Path(output_directory), label="large")
    return {}


def _resample_shape(shape: Shape, z_mm, volume_cc):
    """Resample `shape` to about 1 mm on the slices `z_mm`, and expand it to `volume_cc` unless that is None."""
    margin_mm = 30 if volume_cc else 4
    step_mm = max(1, (shape.high_mm - shape.low_mm)[0] / 200)
    grid = _make_bounding_grid(shape.low_mm - margin_mm, shape.high_mm + margin_mm, step_mm, z_mm)
    field = compute_signed_distance_mm(shape, grid, margin_mm)
    level_mm = np.quantile(field, 1000 * volume_cc / step_mm**2 / field.size) if volume_cc else 0
    return Shape.from_field(grid, field, level_mm)


def _generate_random_shape(rng, body: Shape, z_mm):
    """Return an irregular ellipsoid of 1 to 1,000 cc, like organs, margins and isodose structures."""
    radii_mm = np.exp(rng.uniform(np.log(6), np.log(60))) * rng.lognormal(0, 0.25, 3)
    centre_mm = body.centre_mm + rng.uniform(-0.2, 0.2, 3) * (body.high_mm - body.low_mm)
    solid = create_ellipsoid(centre_mm, radii_mm).perturb_surface(rng, height_mm=3, wavelength_mm=50)
    grid = _make_bounding_grid(solid.low_mm - 1, solid.high_mm + 1, 1, z_mm)
    return Shape.from_field(grid, solid.sample_field(grid))


def _make_bounding_grid(low_mm, high_mm, step_mm, z_mm):
    box = Grid.from_bounds(low_mm, high_mm, step_mm)
    return Grid(box.x_mm, box.y_mm, z_mm[(low_mm[2] <= z_mm) & (z_mm <= high_mm[2])])


def make_large_cohort(cohort: Cohort):
    """Return `cohort` with 3,000 examples, each a noisy blend of two originals. None can be replanned."""
    rng, regime = np.random.default_rng(_SEED), get_training_spec(cohort.protocol).regime

    def blend(base, partner, ratio, noise):
        return {
            name: ((1 - ratio) * value + ratio * partner.get(name, value)) * rng.lognormal(0, noise)
            for name, value in base.items()
        }

    examples = []
    for n in range(TABLE_CASE_COUNT):
        base = rng.choice(cohort.examples)
        side = get_regime(base.features, regime)
        partner = rng.choice([e for e in cohort.examples if get_regime(e.features, regime) == side])
        ratio = rng.uniform(0, 0.5)
        features = blend(base.features, partner.features, ratio, 0.03)
        labels = blend(base.labels, partner.labels, ratio, 0.1)
        if cohort.protocol.solver.terms:
            labels = {name: weight / sum(labels.values()) for name, weight in labels.items()}
        examples.append(
            replace(base, pseudonym=f"case-{n:04}", entry=str(n), features=features, labels=labels)
        )
    return replace(cohort, examples=examples, executor=None)
