"""Monte Carlo of an exported RTPLAN, beside the export's RTDOSE.

    python -m benchmarks.rtplan_monte_carlo --cache DIR [--batches N] PLAN_DIRECTORY

This reads the DICOM files with pydicom and shares no code with the planner. The export must hold its CT, with the
patient head first and supine. Photons are sampled continuously in gantry angle and leaf position. ompmc is
calibrated in its own 10 x 10 cm field, so the comparison is absolute. Gamma is global, above 10 % of the maximum,
and unsmoothed. Monte Carlo is its reference, so noise lowers the pass rate.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from pydicom import dcmread
from scipy.interpolate import RegularGridInterpolator, interp1d
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation

SAD_MM, SPLITTING, HISTORIES_PER_BATCH = 1000.0, 10, 100_000
# The bundled machine's penumbra and head scatter as Gaussians in the isocentre plane.
BLUR_SIGMAS_MM, BLUR_WEIGHTS = (1.17, 2.12, 18.0), (0.256, 0.656, 0.088)
ROOM_TO_PATIENT = np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]])


def read_control_points(beam, meterset_mu):
    """Return arrays over the control points of `beam`. An omitted attribute keeps its previous value."""
    states = [{}]
    for point in beam.ControlPointSequence:
        state = states[-1] | {
            "mu": meterset_mu * point.CumulativeMetersetWeight / beam.FinalCumulativeMetersetWeight
        }
        state |= {"gantry": point.GantryAngle} if "GantryAngle" in point else {}
        for device in point.get("BeamLimitingDevicePositionSequence", ()):
            state[device.RTBeamLimitingDeviceType] = list(device.LeafJawPositions)
        states.append(state)
    series = {key: np.array([state[key] for state in states[1:]], float) for key in states[1]}
    return series | {"gantry": np.unwrap(series["gantry"], period=360)}


def sample_beam(beam, meterset_mu, transmission, gap_mm, count, generator):
    """Return `count` photons' sources, their points in the isocentre plane, and their weights in MU mm²."""
    series, first = read_control_points(beam, meterset_mu), beam.ControlPointSequence[0]
    mu = generator.uniform(0, meterset_mu, count)
    gantry_deg, jaws_x, jaws_y = (
        interp1d(series["mu"], series[k].T)(mu) for k in ("gantry", "ASYMX", "ASYMY")
    )
    x_mm, y_mm = generator.uniform(*jaws_x), generator.uniform(*jaws_y)
    (boundaries_mm,) = (
        d.LeafPositionBoundaries for d in beam.BeamLimitingDeviceSequence if "LeafPositionBoundaries" in d
    )
    pairs, is_open = np.digitize(y_mm, np.array(boundaries_mm, float)) - 1, np.zeros(count, bool)
    for pair in np.unique(pairs):
        rows = pairs == pair
        left_mm, right_mm = (
            np.interp(mu[rows], series["mu"], series["MLCX"][:, pair + k])
            for k in (0, len(boundaries_mm) - 1)
        )
        is_open[rows] = (x_mm[rows] > left_mm - gap_mm / 2) & (x_mm[rows] < right_mm + gap_mm / 2)
    areas_mm2 = np.ptp(jaws_x, axis=0) * np.ptp(jaws_y, axis=0)
    weights = np.where(is_open, 1, transmission) * areas_mm2 * meterset_mu / count

    # IEC 61217: the collimator turns about the gantry's Z, the gantry about the room's Y, and the couch about its Z.
    angles_deg = np.broadcast_arrays(
        float(first.BeamLimitingDeviceAngle), gantry_deg, -float(first.PatientSupportAngle)
    )
    rotations = Rotation.from_euler("zyz", np.transpose(angles_deg), degrees=True)
    points_mm = rotations.apply([0, 0, SAD_MM]), rotations.apply(blur_points(x_mm, y_mm, generator))
    return *(mm @ ROOM_TO_PATIENT.T + np.array(first.IsocenterPosition, float) for mm in points_mm), weights


def blur_points(x_mm, y_mm, generator):
    """Return the points (n, 3) of the collimator's plane, displaced by penumbra and head scatter."""
    sigmas_mm = generator.choice(BLUR_SIGMAS_MM, len(x_mm), p=BLUR_WEIGHTS)
    return np.column_stack([generator.normal(x_mm, sigmas_mm), generator.normal(y_mm, sigmas_mm), 0 * x_mm])


def transport_photons(edges_mm, density, sources_mm, points_mm, total_mu_mm2, seed):
    """Return ompmc's dose (x, y, z) in water of `density`, for photons of equal weight."""
    import ompmc

    cube, count = np.asfortranarray(np.maximum(density, 0.001), float), len(points_mm)
    geometry = ompmc.Geometry(
        *(e / 10 for e in edges_mm), ["H2O700ICRU"], cube, np.ones(cube.shape, np.int32, order="F")
    )
    sides_cm = (np.tile(side, (count, 1)) for side in ([1e-4, 0, 0], [0, 0, 1e-4]))
    source = ompmc.BeamletSource(np.arange(count), sources_mm / 10, points_mm / 10, *sides_cm)
    physics = ompmc.Physics(n_split=SPLITTING, esave=2.5, seeds=(97, seed + 1))
    weights = np.full(count, total_mu_mm2 / count)
    return ompmc.calc_forward(geometry, source, weights, physics=physics, n_histories=2 * count, n_batches=2)[
        0
    ]


def simulate_plan(plan, edges_mm, density, seed):
    """Return one batch of the whole course's dose, in ompmc's unit."""
    generator, (group,) = np.random.default_rng(seed), plan.FractionGroupSequence
    leaves = json.loads(plan.private_block(0x4B51, plan.Manufacturer)[2].value)
    photons = [
        sample_beam(beam, float(item.BeamMeterset), *leaves, 5 * HISTORIES_PER_BATCH, generator)
        for beam, item in zip(plan.BeamSequence, group.ReferencedBeamSequence, strict=True)
    ]
    sources_mm, points_mm, weights = map(np.concatenate, zip(*photons, strict=True))
    drawn = generator.choice(len(weights), HISTORIES_PER_BATCH // 2, p=weights / weights.sum())
    total_mu_mm2 = weights.sum() * group.NumberOfFractionsPlanned
    return transport_photons(edges_mm, density, sources_mm[drawn], points_mm[drawn], total_mu_mm2, seed)


def simulate_calibration(seed):
    """Return the dose of 100 MU, which is 1 Gy: 10 x 10 cm, at the isocentre and the depth of the maximum."""
    generator, count = np.random.default_rng(seed), HISTORIES_PER_BATCH
    points_mm = blur_points(*generator.uniform(-50, 50, (2, count)), generator) @ ROOM_TO_PATIENT.T
    lateral_mm, depths_mm = np.array([-150.0, -25, 25, 150]), np.array([-16.0, -4, 4, 120])
    edges_mm, sources_mm = (lateral_mm, depths_mm, lateral_mm), np.tile([0, -SAD_MM, 0], (count, 1))
    return transport_photons(edges_mm, np.ones((3, 3, 3)), sources_mm, points_mm, 100 * 100**2, seed)[1, 1, 1]


def read_dose(path):
    """Return the axes (x, y, z) of an RTDOSE, and its values in Gy in that order."""
    dose = dcmread(path)
    offsets_mm = (
        np.arange(dose.Columns) * dose.PixelSpacing[1],
        np.arange(dose.Rows) * dose.PixelSpacing[0],
        np.array(dose.GridFrameOffsetVector, float),
    )
    axes_mm = [first + mm for first, mm in zip(dose.ImagePositionPatient, offsets_mm, strict=True)]
    return axes_mm, dose.pixel_array.T * float(dose.DoseGridScaling)


def read_density(directory, plan, axes_mm):
    """Return the CT's density, averaged over eight points in each voxel of `axes_mm`."""
    slices = sorted(map(dcmread, directory.glob("CT*.dcm")), key=lambda ct: ct.ImagePositionPatient[2])
    first = slices[0]
    hu = np.array([ct.pixel_array * float(ct.RescaleSlope) + float(ct.RescaleIntercept) for ct in slices]).T
    ct_axes_mm = [
        first.ImagePositionPatient[i] + np.arange(hu.shape[i]) * first.PixelSpacing[1 - i] for i in (0, 1)
    ]
    table = json.loads(plan.private_block(0x4B51, plan.Manufacturer)[1].value)["protocol"]["density_table"]
    z_mm = [float(ct.ImagePositionPatient[2]) for ct in slices]
    interpolate = RegularGridInterpolator(
        (*ct_axes_mm, z_mm), np.interp(hu, *np.transpose(table)), bounds_error=False, fill_value=0
    )
    fine_mm = [(mm[:, None] + np.array([-0.25, 0.25]) * (mm[1] - mm[0])).ravel() for mm in axes_mm]
    fine = interpolate(tuple(np.meshgrid(*fine_mm, indexing="ij")))
    return fine.reshape(len(axes_mm[0]), 2, len(axes_mm[1]), 2, -1, 2).mean(axis=(1, 3, 5))


def compute_gamma_pct(reference, dose, mask, spacing_mm, tolerance):
    """Return the pass rate within `mask` at the dose difference `tolerance` and 2 mm."""
    failing = np.argwhere(mask)
    steps = (np.indices((11,) * 3).reshape(3, -1).T - 5) / 5
    for step in sorted(steps[(steps**2).sum(axis=1) <= 1], key=lambda step: step @ step):
        shifted = map_coordinates(dose, (failing + 2 * step / spacing_mm).T, order=1, mode="nearest")
        failing = failing[((shifted - reference[tuple(failing.T)]) / tolerance) ** 2 + step @ step > 1]
    return 100 * (1 - len(failing) / mask.sum())


def load_batches(stem, count, simulate):
    """Return `count` results of `simulate(seed)`, each kept in a file that starts with the path `stem`."""
    paths = [Path(f"{stem}-{seed}.npy") for seed in range(count)]
    for seed, path in enumerate(paths):
        if not path.exists():
            np.save(path, simulate(seed))
    return np.array([np.load(path) for path in paths])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--batches", type=int, default=8)
    parser.add_argument(
        "--doses", type=Path, nargs="*", default=[], help="further RTDOSE files on the same grid"
    )
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    directory = arguments.directory / "dicom"
    plan, (axes_mm, exported_gy) = dcmread(directory / "RP.dcm"), read_dose(directory / "RD.dcm")
    spacing_mm, density = axes_mm[0][1] - axes_mm[0][0], read_density(directory, plan, axes_mm)
    edges_mm = [np.r_[mm, mm[-1] + spacing_mm] - spacing_mm / 2 for mm in axes_mm]
    units = load_batches(arguments.cache / "calibration", 12, simulate_calibration)
    batches = load_batches(
        arguments.cache / plan.SOPInstanceUID,
        arguments.batches,
        lambda seed: simulate_plan(plan, edges_mm, density, seed),
    )
    reference, errors = (
        batches.mean(axis=0) / units.mean(),
        batches.std(axis=0, ddof=1) / units.mean() / np.sqrt(len(batches)),
    )
    max_gy = exported_gy.max()  # the noisy maximum would widen the tolerance
    mask, is_high = (reference > 0.1 * max_gy) & (density > 0.05), exported_gy > 0.8 * max_gy
    print(f"Calibration error {100 * units.std(ddof=1) / units.mean() / np.sqrt(len(units)):.1f} %.")
    print(f"Noise above 80 % of the maximum {100 * np.sqrt(np.mean(errors[is_high] ** 2)) / max_gy:.1f} %.")
    for path in directory / "RD.dcm", *arguments.doses:
        dose_gy = read_dose(path)[1]
        gamma_pct = compute_gamma_pct(reference, dose_gy, mask, spacing_mm, 0.03 * max_gy)
        ratio = dose_gy[is_high].sum() / reference[is_high].sum()
        print(
            f"{path.name}: gamma {gamma_pct:.1f} % of {mask.sum()} voxels; mean above 80 % {ratio - 1:+.1%}"
        )


if __name__ == "__main__":
    main()
