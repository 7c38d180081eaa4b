import json

import numpy as np
import pytest
from scipy.io import savemat

from benchmarks.dose_vs_matrad import GENERIC_MACHINE
from benchmarks.fit_machine import fit_kernel_weights
from kbp_core.dose.machine import MODEL_FILE, load_bundled_machine, read_machine
from kbp_core.errors import InputError


def write_machine(path, *, version=None, scale=1.0, mode="photons", distances=2, **changes):
    bundled = load_bundled_machine()
    kernels = np.array(
        [(bundled.ssd_mm[i], *(scale * bundled.kernels_per_mm2[i])) for i in range(distances)],
        [(name, object) for name in ("SSD", "kernel1", "kernel2", "kernel3")],
    )
    data = {
        "m": 0.005,
        "betas": [0.3, 0.02, 0.006],
        "kernelPos": bundled.radius_mm,
        "kernel": kernels,
    } | changes
    machine = {
        "meta": {"radiationMode": mode, "SAD": 1000},
        "data": {k: v for k, v in data.items() if v is not None},
    }
    savemat(path, {"machine": machine | ({"version": version} if version else {})})
    return path


@pytest.mark.parametrize("distances", [1, 2])
@pytest.mark.parametrize(("version", "scale"), [(None, 0.25), (1, 0.25), (2, 1.0)])
def test_both_versions_give_the_same_kernels(tmp_path, version, scale, distances):
    machine = read_machine(
        write_machine(tmp_path / "m.mat", version=version, scale=scale, distances=distances)
    )
    np.testing.assert_allclose(machine.kernels_per_mm2, load_bundled_machine().kernels_per_mm2[:distances])
    assert machine.penumbra_fwhm_mm == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "version 3"),
        ({"mode": "protons"}, "protons"),
        ({"betas": None}, "lacks 'betas'"),
        ({"betas": [0.3, 0.02]}, "not laid out"),
        ({"m": 0.006}, "impossible"),
        ({"scale": np.nan}, "impossible"),
    ],
)
def test_invalid_machine_raises_input_error(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"m.mat.*{message}"):
        read_machine(write_machine(tmp_path / "m.mat", **changes))


def test_unreadable_file_raises_input_error(tmp_path):
    (tmp_path / "text.mat").write_text("not a machine")
    for name, cause in (("text.mat", "is not a MATLAB file"), ("absent.mat", "cannot be opened")):
        with pytest.raises(InputError, match=f"{name} {cause}"):
            read_machine(tmp_path / name)


@pytest.mark.matrad
def test_bundled_weights_match_a_new_fit():
    weights, error = fit_kernel_weights(read_machine(GENERIC_MACHINE))
    np.testing.assert_allclose(json.loads(MODEL_FILE.read_text())["weights"], weights, atol=1e-4)
    assert error < 0.005
