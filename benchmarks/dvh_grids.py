"""Measure how far a model's predicted DVHs move when one patient is stored in another way.

python -m benchmarks.dvh_grids MODEL CASE [CASE ...]

contours    The same contours, with a CT of 1.1 x 1.1 x 2 mm voxels.
body        The body contour cut off 10 mm beyond the targets.
split       Each structure's mask on the CT's voxels, with every voxel split into eight.
halved      Each structure's contours, rasterised on those smaller voxels. Contours that came from a mask pass just
            outside the centres of the corner voxels, so this enlarges the structures.
resampled   Each structure as a mask on unrelated voxels of 1.1 x 1.1 x 1 mm, which moves its surface by up to 0.5 mm.

"Own dose" is the change of the same metrics in the case's own dose. Like the change of the structures' volumes,
it shows how much the anatomy itself changed.
"""

import argparse
from dataclasses import replace

import numpy as np

import kbp_plugin as kbp
from kbp_core.domain.case import Structure
from kbp_core.evaluation.dvh import compute_dvh
from kbp_core.geometry.grid import Grid
from kbp_core.geometry.shape import Shape
from kbp_core.learn.model_file import read_model
from kbp_core.planning.dvh_prediction import predict_dvh_intervals


def replace_shapes(case, convert_shape):
    return replace(
        case, structures=tuple(Structure(s.name, convert_shape(s), kind=s.kind) for s in case.structures)
    )


def store_as_masks(case, grid):
    return replace_shapes(case, lambda structure: Shape.from_mask(grid, structure.shape.rasterize(grid)))


def split_voxels(case, halved_grid):
    def convert_shape(structure):
        mask = structure.shape.rasterize(case.ct.grid)
        return Shape.from_mask(halved_grid, mask.repeat(2, axis=0).repeat(2, axis=1).repeat(2, axis=2))

    return replace_shapes(case, convert_shape)


def crop_body(patient, margin_mm):
    targets = [
        patient.get_shape(r) for r in patient.protocol.prescription.target_doses_gy if r in patient.structures
    ]
    body, targets = patient.structures["body"], [target for target in targets if target]
    low_mm, high_mm = (
        min(t.low_mm[2] for t in targets) - margin_mm,
        max(t.high_mm[2] for t in targets) + margin_mm,
    )
    shape, kept = body.shape, slice(*body.shape.z_mm.searchsorted((low_mm, high_mm)))
    cropped = Shape(shape.z_mm[kept], shape.bottom_mm[kept], shape.top_mm[kept], shape.contours[kept])
    return replace_shapes(patient.case, lambda structure: cropped if structure is body else structure.shape)


def create_variants(patient):
    case, grid = patient.case, patient.case.ct.grid
    contour_grid, unrelated_grid = (
        Grid.from_bounds(grid.low_mm + 0.37, grid.high_mm, np.array([1.1, 1.1, slice_mm]))
        for slice_mm in (2, 1)
    )
    halved_grid = Grid(
        *(
            np.add.outer(axis_mm, [-step_mm / 4, step_mm / 4]).ravel()
            for axis_mm, step_mm in zip(grid.axes_mm, grid.spacing_mm, strict=True)
        )
    )
    return {
        "contours": replace(case, ct=case.ct.resample(contour_grid)),
        "body": crop_body(patient, 10),
        "split": split_voxels(case, halved_grid),
        "halved": store_as_masks(case, halved_grid),
        "resampled": store_as_masks(case, unrelated_grid),
    }


def compute_metrics(patient, model):
    """Return (3, metrics): each metric in Gy, predicted and in the case's dose, and its structure's log volume."""
    rows = []
    for role, interval in predict_dvh_intervals(patient, model.dvh, {}).items():
        own = compute_dvh(patient.get_shape(role), patient.case.dose)
        log_volume = np.log(interval.volume_cc)
        rows += [(dose_gy, own.metric(name), log_volume) for name, dose_gy in interval.metrics.items()]
    return np.transpose(rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a model for fixed beams")
    parser.add_argument("cases", nargs="+")
    options = parser.parse_args()
    model, changes = read_model(options.model), {}
    for path in options.cases:
        patient = kbp.load(path, site=model.site)
        reference = compute_metrics(patient, model)
        for name, case in create_variants(patient).items():
            metrics = compute_metrics(kbp.load(case, site=model.site), model)
            changes.setdefault(name, []).append(np.abs(metrics - reference))
    print(
        "| Stored as | Metrics | Over 0.5 Gy | Mean change (Gy) | Largest | Own dose: mean | Largest "
        "| Largest volume change (%) |\n" + "|---" * 8 + "|"
    )
    for name, parts in changes.items():
        predicted, own, log_volumes = np.hstack(parts)
        figures = " | ".join(f"{gy:.2f}" for gy in (predicted.mean(), predicted.max(), own.mean(), own.max()))
        volume_pct = 100 * np.expm1(log_volumes.max())
        print(f"| {name} | {len(predicted)} | {(predicted > 0.5).sum()} | {figures} | {volume_pct:.1f} |")


if __name__ == "__main__":
    main()
