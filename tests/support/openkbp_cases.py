"""Small synthetic patients in OpenKBP's directory format."""

import numpy as np
from scipy.ndimage import distance_transform_edt

SPACING_MM = (5.0, 5.0, 4.0)  # towards the back, the left and the feet
SIZE, FIRST = 36, 46  # of the part of the cube that is used

# A centre and half-axes, in mm from the middle, along those axes.
NECK = {
    "PTV70": ((-15, 12, -8), (16, 16, 16)),
    "PTV63": ((-15, 12, -6), (22, 23, 22)),
    "PTV56": ((-5, -22, 14), (13, 12, 18)),
    "Brainstem": ((28, 0, -38), (10, 10, 13)),
    "SpinalCord": ((30, 0, 12), (7, 7, 36)),
    "LeftParotid": ((-2, 44, -12), (13, 11, 17)),
    "RightParotid": ((-2, -44, -12), (13, 11, 17)),
    "Esophagus": ((10, 0, 38), (7, 7, 13)),
    "Larynx": ((-22, 0, 30), (11, 11, 12)),
    "Mandible": ((-48, 0, -16), (8, 28, 9)),
}
BELLY = {
    "PTV_50": ((-10, 0, 0), (18, 18, 18)),
    "Magen": ((-18, 32, -10), (16, 16, 20)),
    "Left kidney": ((20, 36, 8), (14, 12, 22)),
    "Kidney_R": ((20, -36, 8), (14, 12, 22)),
    "Cord": ((36, 0, 0), (7, 7, 44)),
}
TARGET_DOSES_GY = {"PTV70": 70, "PTV63": 63, "PTV56": 56, "PTV_50": 50}


def write_openkbp_case(directory, anatomy=NECK, *, seed=None, without=()):
    """Write a patient whose dose falls off from the targets. Returns each file's voxel numbers."""
    random = np.random.default_rng(seed)
    offsets_mm = (np.indices((SIZE,) * 3).T - SIZE // 2).T * np.reshape(SPACING_MM, (3, 1, 1, 1))
    body = (np.hypot(*offsets_mm[:2]) < 68) & (np.abs(offsets_mm[2]) < 58)
    masks, treated, dose_gy = {"possible_dose_mask": body}, np.zeros_like(body), np.zeros(body.shape)
    for name, (centre_mm, half_mm) in anatomy.items():
        if seed is not None:
            centre_mm, half_mm = centre_mm + random.uniform(-3, 3, 3), half_mm * random.uniform(0.9, 1.15, 3)
        mask = (((offsets_mm.T - centre_mm) / half_mm) ** 2).sum(axis=-1).T < 1
        if name in without:
            continue
        if name in TARGET_DOSES_GY:
            mask &= ~treated
            treated |= mask
            beyond_mm = np.maximum(distance_transform_edt(~mask, SPACING_MM) - 5, 0)
            dose_gy = np.maximum(dose_gy, 1.01 * TARGET_DOSES_GY[name] * np.exp(-beyond_mm / 18))
        masks[name] = mask
    directory.mkdir(parents=True)
    numbers = {
        name: np.ravel_multi_index(np.array(mask.nonzero()) + FIRST, (128,) * 3)
        for name, mask in masks.items()
    }
    for name, listed in numbers.items():
        (directory / f"{name}.csv").write_text(",data\n" + "".join(f"{n},\n" for n in listed))
    if "dose" not in without:
        rows = zip(numbers["possible_dose_mask"], dose_gy[body], strict=True)
        (directory / "dose.csv").write_text(",data\n" + "".join(f"{n},{gy:.3f}\n" for n, gy in rows))
    np.savetxt(directory / "voxel_dimensions.csv", SPACING_MM)
    return numbers
