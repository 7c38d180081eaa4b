"""Compare one patient's features across formats, and measure how the mask readers' cost grows.

python -m benchmarks.segmentations [agreement|scaling]
"""

import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import kbp_plugin as kbp
from kbp_core.case.dicom import write_dicom
from kbp_core.case.read import read_case
from kbp_core.domain.case import Case, Structure
from kbp_core.geometry.grid import Grid, Image
from kbp_core.simulate.pelvis import create_pelvis_case
from kbp_core.simulate.thorax import create_thorax_case
from tests.support.segmentations import (
    read_ct_slices,
    write_enhanced_ct,
    write_in_all_formats,
    write_nifti,
    write_seg,
)
from tests.support.shapes import make_circle, make_prism


def measure_agreement(directory):
    for create_case, seed_count in ((create_pelvis_case, 3), (create_thorax_case, 2)):
        for seed in range(seed_count):
            case_directory = Path(tempfile.mkdtemp(dir=directory))
            paths = write_in_all_formats(create_case(seed, pixel_mm=1, slice_mm=3), case_directory)
            expected = kbp.predict(paths.pop("RTSTRUCT"))
            for name, path in paths.items():
                prediction = kbp.predict(path)
                error, feature = max(
                    (abs(prediction.features[key] / value - 1), key)
                    for key, value in expected.features.items()
                    if value
                )
                shift_mm = max(
                    np.linalg.norm(
                        prediction.patient.contoured_structures[role].shape.centre_mm - s.shape.centre_mm
                    )
                    for role, s in expected.patient.contoured_structures.items()
                )
                print(
                    f"{create_case.__name__} {seed} {name}: {100 * error:.1f} % ({feature} = "
                    f"{expected.features[feature]:.3g}), centres within {shift_mm:.2f} mm",
                    flush=True,
                )


def write_scaling_inputs(directory, slice_count):
    """Write four cylinders through a 512 x 512 CT, and return the path of each format."""
    grid = Grid(np.arange(512.0), np.arange(512.0), 2.0 * np.arange(slice_count))
    shapes = {f"S{n}": make_prism([make_circle(100 * n, 250, 20)], -1, 1e4, grid.z_mm) for n in range(1, 5)}
    masks = {name: shape.rasterize(grid) for name, shape in shapes.items()}
    ct = Image(grid, np.full(grid.shape, -1000, np.int16))
    write_dicom(Case((Structure("S1", shapes["S1"]),), ct), directory / "dicom", label="x")
    ct_slices = read_ct_slices(directory / "dicom")
    labels = np.zeros(grid.shape, np.uint8)
    for label, (name, mask) in enumerate(masks.items(), 1):
        write_nifti(directory / "masks" / f"{name}.nii.gz", grid, mask)
        labels[mask] = label
    write_nifti(directory / "masks" / "ct.nii.gz", grid, ct.values)
    write_nifti(directory / "labels" / "labels.nii.gz", grid, labels)
    write_seg(directory / "SEG.dcm", ct_slices, masks)
    write_enhanced_ct(directory / "enhanced.dcm", ct_slices)
    return {
        "NIfTI CT and masks": [directory / "masks"],
        "NIfTI label map": [directory / "labels"],
        "SEG": [directory / "SEG.dcm"],
        "enhanced CT": [directory / "enhanced.dcm", directory / "dicom" / "RS.dcm"],
    }


def load_case(paths):
    case = read_case(paths)
    return [structure.shape for structure in case.structures], case.ct and case.ct.values


def measure_scaling(directory):
    for slice_count in (10, 100, 1000):  # the first also loads the libraries
        for name, paths in write_scaling_inputs(Path(tempfile.mkdtemp(dir=directory)), slice_count).items():
            start_s = time.process_time()
            load_case(paths)
            cpu_s = time.process_time() - start_s
            tracemalloc.start()
            load_case(paths)
            peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            print(f"{name:20}{slice_count:5} slices {cpu_s:6.2f} s {peak_mb:6.0f} MB", flush=True)


if __name__ == "__main__":
    measurements = {"agreement": measure_agreement, "scaling": measure_scaling}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for measurement in sys.argv[1:] or measurements:
            measurements[measurement](Path(temporary_directory))
