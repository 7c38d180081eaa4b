"""A synthetic male pelvis. Coordinates are in mm, with the origin at the prostate's centre."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kbp_core.domain.case import Case
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray, Grid
from kbp_core.simulate.solids import (
    BONE_LAYERS,
    FAT_HU,
    MUSCLE_HU,
    Organ,
    Solid,
    Tissue,
    create_case,
    create_ellipsoid,
    create_loft,
    create_rotation_matrix,
    create_tube,
    sample_log_normal,
    unite_solids,
)

_SIDES = (1, -1)  # left, right

# Log-normal volumes in cc (median, log-SD, minimum, maximum), fitted to the 467 patients of LUND-PROBE.
_VOLUME_DISTRIBUTIONS = {
    "prostate": (52, 0.37, 20, 140),
    "rectum": (64, 0.32, 30, 160),
    "bladder": (140, 0.6, 40, 600),
}
_SAMPLE_SEED = 0  # the bundled sample case, whose volumes are fixed
_SAMPLE_VOLUMES_CC = {"prostate": 43.570689246, "rectum": 75.093372532, "bladder": 143.255899882}


class _PelvicLandmarks(NamedTuple):
    """The positions of the bones, and the thickness of the subcutaneous fat."""

    hip_mm: tuple[float, float, float]  # the left femoral head's centre
    head_radius_mm: float
    pubis_y_mm: float
    sacrum_y_mm: float
    fat_mm: float


def create_pelvis_case(
    seed: int,
    *,
    pixel_mm: float = 2.0,
    slice_mm: float = 3.0,
    margin_mm: float = 10.0,
    posterior_margin_mm: float = 7.0,
    nodes: bool = False,
    bed: bool = False,
    all_organs: bool = False,
) -> Case:
    """Create a prostate patient without a plan.

    The structures are Body, CTV (the prostate and the base of the seminal vesicles), PTV, Bladder, Rectum,
    Femur_Head_L and Femur_Head_R.

    Parameters
    ----------
    seed
        Determines the anatomy, independently of the spacing.
    pixel_mm, slice_mm
        The spacing of the CT, which holds int16 HU without noise.
    margin_mm, posterior_margin_mm
        The margin from the CTV to the PTV.
    nodes
        Whether to add PTVn, the iliac and presacral nodes with their margin.
    bed
        Whether the prostate has been removed. The CTV is then its bed, which includes the bladder neck.
    all_organs
        Whether to add Bowel_Small, PenileBulb and, unless `bed` is set, Urethra.

    Returns
    -------
    Case
        The case. Its contours and CT are computed on first use.

    Raises
    ------
    InputError
        If `pixel_mm` or `slice_mm` is outside 0.5 to 10 mm, or a margin is outside 1 to 20 mm.
    """
    if not (1 <= margin_mm <= 20 and 1 <= posterior_margin_mm <= 20):
        raise InputError(
            f"Invalid margin_mm = {margin_mm} or posterior_margin_mm = {posterior_margin_mm}: expected 1 to 20 mm."
        )
    rng = np.random.default_rng(seed)

    def draw_volume_cc(organ: str) -> float:
        volume_cc = sample_log_normal(rng, *_VOLUME_DISTRIBUTIONS[organ])
        return _SAMPLE_VOLUMES_CC[organ] if seed == _SAMPLE_SEED else volume_cc

    ctv, radii_mm = _create_ctv(rng, draw_volume_cc)
    rectum = _create_rectum(rng, draw_volume_cc, ctv, radii_mm)
    landmarks = _PelvicLandmarks(
        hip_mm=(rng.uniform(82, 95), rng.uniform(-14, 2), rng.uniform(14, 30)),
        head_radius_mm=rng.uniform(22, 26),
        pubis_y_mm=-radii_mm[1] - rng.uniform(20, 27),
        sacrum_y_mm=rectum.high_mm[1] + rng.uniform(8, 14),
        fat_mm=sample_log_normal(rng, 17, 0.4, 8, 45),
    )
    bladder = _create_bladder(rng, draw_volume_cc("bladder"), radii_mm, landmarks)
    if bed:
        ctv = _create_bed(radii_mm).subtract(rectum)
    else:
        bladder = bladder.subtract(ctv, round_mm=6)
    bladder = bladder.subtract(rectum, gap_mm=2)
    body = _create_body(landmarks, landmarks.fat_mm).perturb_surface(rng, height_mm=4, wavelength_mm=260)
    left, right = (_create_femoral_head(landmarks, side) for side in _SIDES)

    def list_tissues() -> list[Tissue]:
        return [
            (_create_body(landmarks, 0), ((0, MUSCLE_HU),)),
            (_create_pelvic_cavity(landmarks), ((0, FAT_HU),)),
            *((bone, BONE_LAYERS) for bone in _create_bones(landmarks)),
            (rectum, ((0, 40), (3, 10))),
            (bladder, ((0, 35), (3, 5))),
            (ctv, ((0, 40),)),
        ]

    organs: list[Organ] = [
        ("Body", "EXTERNAL", body, 5.0),
        ("CTV", "CTV", ctv, 1.5),
        ("PTV", "PTV", ctv.expand(margin_mm, posterior_mm=posterior_margin_mm), 1.5),
        ("Bladder", "ORGAN", bladder, 2.0),
        ("Rectum", "ORGAN", rectum, 1.5),
        ("Femur_Head_L", "ORGAN", left, 2.0),
        ("Femur_Head_R", "ORGAN", right, 2.0),
    ]
    # The optional structures draw no random numbers, so they leave the rest of the anatomy unchanged.
    if nodes:
        organs.append(("PTVn", "PTV", _create_nodal_ptv(landmarks), 2.0))
    if all_organs:
        organs += [
            ("Bowel_Small", "ORGAN", _create_bowel(landmarks, bladder, rectum), 2.5),
            ("PenileBulb", "ORGAN", create_ellipsoid((0, 2, -radii_mm[2] - 20), (11, 15, 7)), 1.0),
        ]
    if all_organs and not bed:
        urethra = create_tube((0, -6, radii_mm[2], 3), (0, 0, 0, 3), (0, -3, -radii_mm[2] - 5, 3))
        organs.append(("Urethra", "ORGAN", urethra, 1.0))
    origin_mm = rng.integers(-20, 21, 3).astype(float)
    return create_case(organs, list_tissues, origin_mm=origin_mm, pixel_mm=pixel_mm, slice_mm=slice_mm)


def _create_ctv(rng: np.random.Generator, draw_volume_cc: Callable[[str], float]) -> tuple[Solid, FloatArray]:
    """Return the CTV and the prostate's radii in mm."""
    proportions = np.array([1.14, 0.88, 1.0]) * rng.lognormal(0, 0.07, 3)
    radii_mm = proportions * np.cbrt(draw_volume_cc("prostate") * 750 / np.pi / proportions.prod())
    a, b, c = radii_mm
    axes = create_rotation_matrix(pitch_deg=rng.uniform(0, 20), yaw_deg=rng.normal(0, 4))
    # A broad base over a narrow apex.
    base = create_ellipsoid(0.14 * c * axes[2], radii_mm * (1, 1, 0.86), axes)
    apex = create_ellipsoid(-0.3 * c * axes[2], radii_mm * (0.62, 0.66, 0.72), axes)
    length_mm = rng.uniform(8, 18)
    lateral_slope = rng.uniform(0.5, 0.9)
    posterior_slope = rng.uniform(0.35, 0.8)
    vesicles = []
    for side in _SIDES:
        root_mm = np.array([side * 0.3 * a, 0.62 * b, 0.68 * c])
        tip_mm = root_mm + length_mm * rng.uniform(0.85, 1.15, 3) * (
            side * lateral_slope,
            posterior_slope,
            0.75,
        )
        vesicles.append(create_tube((*root_mm, 6.0), (*tip_mm, rng.uniform(4.5, 6.5))))
    return unite_solids(base, apex, *vesicles, round_mm=4).perturb_surface(
        rng, height_mm=2, wavelength_mm=50
    ), radii_mm


def _create_bed(radii_mm: FloatArray) -> Solid:
    """Create the bed of a prostate with `radii_mm`: the anastomosis, the bladder neck and the vesicles' bed."""
    a, b, c = radii_mm
    return create_loft(
        (-c - 4, 0, 0, 0.55 * a, 0.6 * b),
        (0, 0, 0, 0.85 * a, b),
        (c, 0, 0.3 * b, a, 0.9 * b),
        (c + 18, 0, 0.9 * b, a, 0.55 * b),
    )


def _create_nodal_ptv(landmarks: _PelvicLandmarks) -> Solid:
    """Create the obturator, iliac and presacral node regions up to the promontory, with a margin of about 6 mm."""
    (x, y, z), sacrum_mm = landmarks.hip_mm, landmarks.sacrum_y_mm
    chains = [create_tube((-24, sacrum_mm - 36, 112, 13), (24, sacrum_mm - 36, 112, 13))]
    for side in _SIDES:
        bifurcation = (side * 38, sacrum_mm - 66, 115, 17)
        external = (side * (x - 34), y - 22, z + 32, 16)
        internal = (side * (x - 42), y + 30, z + 45, 15)
        chains += [
            create_tube(external, bifurcation, (side * 24, sacrum_mm - 72, 132, 17)),
            create_tube(bifurcation, internal, (side * (x - 40), y + 4, z + 14, 13), external),
        ]
    return unite_solids(*chains, round_mm=12)


def _create_bowel(landmarks: _PelvicLandmarks, bladder: Solid, rectum: Solid) -> Solid:
    """Create the small bowel as one volume above the bladder and anterior to the iliac vessels."""
    radii_mm = (landmarks.hip_mm[0] - 36, 34, 44)
    bowel = create_ellipsoid((0, landmarks.pubis_y_mm - 6, 112), radii_mm)
    return bowel.subtract(unite_solids(bladder, rectum), gap_mm=3)


def _create_rectum(
    rng: np.random.Generator, draw_volume_cc: Callable[[str], float], ctv: Solid, radii_mm: FloatArray
) -> Solid:
    """Create the rectum, from the anal canal to the rectosigmoid flexure."""
    c = radii_mm[2]
    z_mm = np.linspace(-c - rng.uniform(18, 28), c + rng.uniform(50, 66), 7)
    calibre = np.array([0.6, 0.72, 0.92, 1.12, 1.25, 1.12, 0.9]) * rng.lognormal(0, 0.13, 7)
    area_mm2 = 1000 * draw_volume_cc("rectum") / np.trapezoid(calibre**2, z_mm)
    radius_mm, flatness = calibre * np.sqrt(area_mm2 / np.pi), rng.uniform(0.92, 1.15)
    midline = Grid(np.zeros(1), np.arange(0.0, 70.0, 0.5), z_mm[2:4])
    back_mm = max(midline.y_mm[(ctv.sample_field(midline) < 0).any(axis=(0, 2))], default=radii_mm[1])
    curve_mm = np.array([-2, -5, -1, 4, 13, 15, 6]) + rng.normal(0, 1, 7) * (2, 1, 1, 1, 2, 3, 5)
    y_mm = back_mm + rng.uniform(-2, 2) + curve_mm + radius_mm / flatness
    x_mm = rng.normal(0, 1, 7) * (0.5, 1, 1.5, 2, 3, 5, 8)
    sections = np.column_stack([z_mm, x_mm, y_mm, radius_mm * flatness, radius_mm / flatness])
    return create_loft(*sections).perturb_surface(rng, height_mm=2, wavelength_mm=45).subtract(ctv)


def _create_bladder(
    rng: np.random.Generator, volume_cc: float, radii_mm: FloatArray, landmarks: _PelvicLandmarks
) -> Solid:
    """Create the bladder. Its neck adjoins the prostate, and it fills superiorly and anteriorly over the pubis."""
    radius_mm = np.cbrt(volume_cc * 750 / np.pi)
    elongation = (radius_mm / 42) ** 0.5
    proportions = np.array([1.0, 1.08, 0.92 * elongation]) * rng.lognormal(0, 0.07, 3)
    dome_radii_mm = radius_mm * proportions / np.cbrt(proportions.prod())
    floor_mm = radii_mm[2] - radius_mm * rng.uniform(0.18, 0.32)
    centre_mm = (rng.normal(0, 3), -dome_radii_mm[1] * rng.uniform(0.25, 0.45), floor_mm + dome_radii_mm[2])
    dome = create_ellipsoid(
        centre_mm,
        dome_radii_mm,
        create_rotation_matrix(pitch_deg=rng.uniform(-30, -5), roll_deg=rng.normal(0, 6)),
    )
    neck = create_ellipsoid((0, -6, floor_mm + 13), (radii_mm[0], radii_mm[1], 16))
    bladder = unite_solids(dome, neck, round_mm=10).perturb_surface(rng, height_mm=5, wavelength_mm=90)
    return bladder.subtract(_create_pubic_arch(landmarks), gap_mm=3, round_mm=8)


def _create_body(landmarks: _PelvicLandmarks, fat_mm: float) -> Solid:
    """Create the outline of the muscles, expanded by `fat_mm`."""
    width_mm = landmarks.hip_mm[0] + 72
    front_mm = landmarks.pubis_y_mm - 38
    back_mm = landmarks.sacrum_y_mm + 22
    sections = []
    for z_mm, width_reduction_mm, abdominal_fat_ratio, depth_reduction_mm in (
        (-100, 3, 0.6, 22), (-45, -3, 0.7, 6), (10, 0, 1.0, 0), (80, 8, 1.7, 0), (160, 20, 2.0, 12),
    ):  # fmt: skip
        front = front_mm - abdominal_fat_ratio * fat_mm - np.interp(z_mm, (-45, 80), (-8, 14))
        back = back_mm + 0.8 * fat_mm - depth_reduction_mm
        sections.append(
            (z_mm, 0, (front + back) / 2, width_mm + fat_mm - width_reduction_mm, (back - front) / 2)
        )
    cleft = create_ellipsoid((0, back_mm + 0.8 * fat_mm, -85), (4, 26, 75))
    groin = create_ellipsoid((0, front_mm - 0.6 * fat_mm, -115), (22, 55, 75))
    return create_loft(*sections, squareness=2.6).subtract(unite_solids(cleft, groin), round_mm=14)


def _create_pelvic_cavity(landmarks: _PelvicLandmarks) -> Solid:
    """Create the fat around the pelvic organs."""
    front_mm, back_mm, width_mm = landmarks.pubis_y_mm, landmarks.sacrum_y_mm, landmarks.hip_mm[0]
    middle_mm, depth_mm = (front_mm + back_mm) / 2, (back_mm - front_mm) / 2
    return create_loft(
        (-65, 0, middle_mm + 20, 18, depth_mm - 30),
        (-20, 0, middle_mm + 3, width_mm - 48, depth_mm - 3),
        (30, 0, middle_mm, width_mm - 38, depth_mm),
        (80, 0, middle_mm - 18, width_mm - 24, depth_mm + 18),
        (165, 0, middle_mm - 32, width_mm, depth_mm + 8),
    )


def _create_femoral_head(landmarks: _PelvicLandmarks, side: int) -> Solid:
    """Create the femoral head and the proximal neck. `side` is 1 for left and -1 for right."""
    (x, y, z), radius_mm = landmarks.hip_mm, landmarks.head_radius_mm
    neck = create_tube((side * x, y, z, 0.7 * radius_mm), (side * (x + 24), y + 6, z - 18, 0.62 * radius_mm))
    return unite_solids(create_ellipsoid((side * x, y, z), radius_mm), neck, round_mm=4)


def _create_pubic_arch(landmarks: _PelvicLandmarks) -> Solid:
    """Create the two superior pubic rami."""
    x, y, z = landmarks.hip_mm
    half = [
        (x - 14, y - 24, z + 4, 11),
        (34, landmarks.pubis_y_mm - 1, z - 10, 8),
        (8, landmarks.pubis_y_mm, z - 14, 10),
    ]
    return create_tube(*half, *((-knot[0], *knot[1:]) for knot in reversed(half)))


def _create_bones(landmarks: _PelvicLandmarks) -> list[Solid]:
    """Create the sacrum, the pubic arch, the femurs and the hip bones."""
    (x, y, z), radius_mm = landmarks.hip_mm, landmarks.head_radius_mm
    pubis_mm, sacrum_mm = landmarks.pubis_y_mm, landmarks.sacrum_y_mm
    sacrum = create_loft(
        (0, 0, sacrum_mm - 9, 5, 4),
        (35, 0, sacrum_mm + 2, 16, 6),
        (70, 0, sacrum_mm + 3, 36, 9),
        (105, 0, sacrum_mm - 10, 52, 16),
        (135, 0, sacrum_mm - 32, 40, 22),
        (165, 0, sacrum_mm - 42, 25, 19),
    )
    bones = [sacrum, _create_pubic_arch(landmarks)]
    for s in _SIDES:
        shaft = create_tube((s * (x + 50), y + 14, z - 10, 13), (s * (x + 40), y + 10, z - 38, 20),
                     (s * (x + 36), y + 4, z - 80, 15), (s * (x + 30), y - 2, z - 140, 14))  # fmt: skip
        ischium = create_tube((s * 7, pubis_mm, z - 16, 9), (s * 9, pubis_mm + 5, z - 40, 7),
                       (s * 32, y + 8, z - 66, 6), (s * (x - 28), y + 40, z - 56, 13),
                       (s * (x - 16), y + 30, z - 8, 13), (s * (x - 10), y + 16, z + 38, 15))  # fmt: skip
        socket = create_ellipsoid(
            (s * (x - 7), y + 1, z + 8), (radius_mm + 2, radius_mm + 10, radius_mm + 10)
        )
        wing_axes = create_rotation_matrix(yaw_deg=-s * 52)
        wing = create_ellipsoid((s * (x - 2), (y + sacrum_mm) / 2 - 16, z + 88), (72, 8, 56), wing_axes)
        head = _create_femoral_head(landmarks, s)
        bones += [
            unite_solids(head, shaft, round_mm=8),
            unite_solids(ischium, socket, wing, round_mm=10).subtract(head, gap_mm=3),
        ]
    return bones
