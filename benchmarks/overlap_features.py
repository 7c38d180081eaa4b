"""Time the 76 overlap features from DICOM with a 512 x 512 CT, against rt-utils and a SciPy distance transform.

Each side is timed on its second run in a fresh process, so imports are excluded on both. Neither makes a mask that
the features do not need. `--real` adds a thorax, whose heart and left lung substitute for rectum and bladder.
"""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import peers


def write_input(directory, real_case):
    """Job: write the case as DICOM. A real one is rewritten, as rt-utils needs contours to reference images."""
    from kbp_core.case.dicom import read_dicom, write_dicom
    from kbp_core.domain.case import Case
    from kbp_core.geometry.grid import Grid
    from kbp_core.simulate.pelvis import create_pelvis_case

    if real_case:
        case = read_dicom([Path(real_case)])
    else:
        small = create_pelvis_case(7, slice_mm=2.0)
        x_mm, y_mm = (axis.mean() + 0.977 * (np.arange(512) - 255.5) for axis in small.ct.grid.axes_mm[:2])
        case = Case(small.structures, small.ct.resample(Grid(x_mm, y_mm, small.ct.grid.z_mm)))
    write_dicom(case, Path(directory), label="Benchmark")
    return {"voxels": case.ct.grid.shape}


def measure_kbp(directory, names):
    import kbp_plugin as kbp
    from kbp_core.sites.prostate.site import ProstateSite

    record = {}
    for _ in range(2):
        with peers.measure_time(record, "features"):
            features = ProstateSite().compute_features(kbp.load(directory, site="prostate", mapping=names))
    return record | {"ov_2.0": features["ov_2.0"]}


def measure_peer(directory, names):
    from rt_utils import RTStructBuilder
    from scipy.ndimage import distance_transform_edt

    record = {}
    for _ in range(2):
        with peers.measure_time(record, "features"):
            structures = RTStructBuilder.create_from(directory, str(next(Path(directory).glob("RS*"))))
            masks = {role: structures.get_roi_mask_by_name(name) for role, name in names.items()}
            first, second = structures.series_data[:2]
            spacing_mm = [
                *map(float, first.PixelSpacing),
                abs(second.ImagePositionPatient[2] - first.ImagePositionPatient[2]),
            ]
            distance_mm = distance_transform_edt(~masks["ptv"], spacing_mm)
            rectum, bladder = (
                (distance_mm[masks[r]] <= np.arange(26)[:, None]).mean(axis=1) for r in ("rectum", "bladder")
            )
    return record | {"ov_2.0": rectum[20] / bladder[20]}


def generate_rows(options):
    cases = {None: {"ptv": "PTV", "rectum": "Rectum", "bladder": "Bladder"}}
    if options.real:
        cases[options.real] = {"ptv": "PTV-1", "rectum": "Heart", "bladder": "Lung L"}
    for real_case, names in cases.items():
        with tempfile.TemporaryDirectory() as temporary_directory:
            job_options = {"threads": options.threads, "directory": f"{temporary_directory}/case"}
            voxels = peers.run_job("overlap_features.write_input", real_case=real_case, **job_options)[
                "voxels"
            ]
            record = peers.run_job("overlap_features.measure_kbp", names=names, **job_options)
            peer_record = peers.run_job(
                "overlap_features.measure_peer", python=options.peer_python, names=names, **job_options
            )
        size = " by ".join(map(str, voxels[::-1]))
        description = (
            f"DICOM files to overlap features, {'real thorax' if real_case else 'pelvis'} of {size} voxels"
        )
        overlap_labels = [f"OV at 2 cm {measurement['ov_2.0']:.3g}" for measurement in (record, peer_record)]
        yield peers.format_row(
            f"{description} ({overlap_labels[0]})",
            record,
            f"rt-utils and SciPy ({overlap_labels[1]})",
            peer_record,
            "features",
        )
