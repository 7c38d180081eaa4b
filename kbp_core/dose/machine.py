"""A photon beam in Bortfeld's decomposition: three depth curves, each with its own radial kernel."""

import hashlib
import json
from functools import cache
from pathlib import Path

import numpy as np

from kbp_core.domain.machine import PIXEL_MM, Machine
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray

MODEL_FILE = Path(__file__).with_name("photons_6mv.json")


def compute_kernel_terms(radius_mm: FloatArray, ranges_mm: FloatArray) -> FloatArray:
    """Return the parametric kernel's terms (1 + ranges, radii), per mm²: primary, then exponential scatter."""
    ranges = np.asarray(ranges_mm)[:, None]
    scatter = np.exp(-radius_mm / ranges) / (2 * np.pi * ranges * np.maximum(radius_mm, PIXEL_MM))
    return np.vstack([(radius_mm == 0) / PIXEL_MM**2, scatter])


@cache
def load_bundled_machine() -> Machine:
    """Load the bundled parametric 6 MV model, whose term weights are linear in source-to-surface distance."""
    model = json.loads(MODEL_FILE.read_text(encoding="utf-8"))
    radius_mm = np.arange(0, 180, PIXEL_MM)
    ssd_mm = np.arange(model["ssd_mm"][0], model["ssd_mm"][1] + 1, 5.0)
    min_ssd_weights, max_ssd_weights = model["weights"]
    weights = np.linspace(min_ssd_weights, max_ssd_weights, len(ssd_mm))
    return Machine(
        sad_mm=model["sad_mm"],
        penumbra_fwhm_mm=model["penumbra_fwhm_mm"],
        attenuation_per_mm=model["attenuation_per_mm"],
        buildup_per_mm=np.array(model["buildup_per_mm"]),
        ssd_mm=ssd_mm,
        radius_mm=radius_mm,
        kernels_per_mm2=weights @ compute_kernel_terms(radius_mm, model["ranges_mm"]),
    )


def read_machine(path: Path) -> Machine:
    """Read a matRad photon machine file.

    Parameters
    ----------
    path
        A MAT file with a `machine` of version 1 or 2.

    Returns
    -------
    Machine
        The beam model, with the file's SHA-256.

    Raises
    ------
    InputError
        If the file is unreadable, is not a photon machine, or holds invalid beam data.
    """
    from kbp_core.matio.storage import open_variables, translate_decode_errors

    remedy = "Give a file like matRad's basedata/photons_Generic.mat."
    with open_variables(path) as variables, translate_decode_errors(path):
        try:
            machine = _parse_machine(path, variables["machine"], remedy)
        except KeyError as error:
            raise InputError(f"{path} lacks {error}, which a photon machine needs. {remedy}") from error
        except ValueError as error:
            raise InputError(f"{path} is not laid out as a photon machine ({error}). {remedy}") from error
    positive = np.r_[
        machine.sad_mm,
        machine.penumbra_fwhm_mm,
        machine.attenuation_per_mm,
        machine.buildup_per_mm,
        np.abs(machine.buildup_per_mm - machine.attenuation_per_mm),
        np.diff(machine.radius_mm),
        machine.ssd_mm,
        1 if machine.energy_mv is None else machine.energy_mv,
    ]
    if not ((positive > 0).all() and np.isfinite(machine.kernels_per_mm2).all()):
        raise InputError(f"{path} holds impossible beam data, such as a NaN or a negative length. {remedy}")
    return machine


def _parse_machine(path: Path, variable: object, remedy: str) -> Machine:
    from kbp_core.matio.values import get_fields, get_items, get_numbers, get_text

    machine_fields = get_fields(variable)
    meta, data = get_fields(machine_fields["meta"]), get_fields(machine_fields["data"])
    if (mode := get_text(meta["radiationMode"])) != "photons":
        raise InputError(f"{path} describes {mode}, not photons. {remedy}")
    version = float(
        get_text(machine_fields.get("version")) or get_numbers(machine_fields.get("version", 1)).item()
    )
    if version not in (1, 2):
        raise InputError(f"{path} has version {version:g}. Give a machine file of version 1 or 2.")
    rows = [get_fields(row) for row in get_items(data["kernel"])]
    radius_mm = get_numbers(data["kernelPos"])
    kernels = np.reshape(
        [[get_numbers(row[f"kernel{k}"]) for k in (1, 2, 3)] for row in rows], (-1, 3, len(radius_mm))
    )
    if not 0 < len(rows) == len(kernels):
        raise ValueError("its kernels do not fit kernelPos")
    return Machine(
        sad_mm=get_numbers(meta["SAD"]).item(),
        penumbra_fwhm_mm=get_numbers(data.get("penumbraFWHMatIso", 5)).item(),  # matRad's default
        attenuation_per_mm=get_numbers(data["m"]).item(),
        buildup_per_mm=get_numbers(data["betas"]).reshape(3),
        ssd_mm=np.array([get_numbers(row["SSD"]).item() for row in rows]),
        radius_mm=radius_mm,
        # Version 1 gives kernels per pixel, version 2 per mm².
        kernels_per_mm2=kernels / (PIXEL_MM**2 if version == 1 else 1.0),
        energy_mv=float(get_numbers(data["energy"]).item()) if "energy" in data else None,
        sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
    )
