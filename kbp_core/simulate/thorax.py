"""A synthetic thorax with one lung tumour. Coordinates are in mm, with z = 0 at the carina."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from kbp_core.domain.case import Case
from kbp_core.errors import InputError
from kbp_core.geometry.grid import FloatArray
from kbp_core.simulate.solids import (
    AIR_HU,
    BONE_LAYERS,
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

_SIDES = {"left": 1, "right": -1}
_MARGIN_MM = 5.0
_SKIN_MM, _CHEST_WALL_MM = 5.0, 20.0
_CENTRAL_MM = 20.0  # from the bronchial tree, as in RTOG 0813

# The inner rib cage, from the lowest recess to the apex: height, width, front and back, relative to its size.
_CAGE_SECTIONS = np.array(
    [
        (-1.75, 0.99, -0.92, 0.92),
        (-1.00, 1.00, -1.00, 1.00),
        (-0.25, 0.96, -0.97, 1.00),
        (0.30, 0.87, -0.76, 0.95),
        (0.72, 0.70, -0.38, 0.85),
        (1.05, 0.44, 0.10, 0.70),
    ]
)


@dataclass(frozen=True)
class _RibCage:
    """The rib cage's inner half width and half depth, and the apex's height above the carina."""

    width_mm: float
    depth_mm: float
    height_mm: float

    @property
    def sections_mm(self) -> FloatArray:
        return _CAGE_SECTIONS * (self.height_mm, self.width_mm, self.depth_mm, self.depth_mm)

    @property
    def z_range_mm(self) -> tuple[float, float]:
        """The inferior and superior ends of the scan."""
        return -1.75 * self.height_mm - 15, self.height_mm + 25

    def interpolate_back_mm(self, z_mm: float) -> float:
        """Return the y coordinate of the posterior wall at `z_mm`."""
        return float(np.interp(z_mm, *self.sections_mm.T[[0, 3]]))

    def create_interior(self) -> Solid:
        """Create the solid that the rib cage encloses."""
        sections = [
            (z, 0, (back + front) / 2, a, (back - front) / 2) for z, a, front, back in self.sections_mm
        ]
        return create_loft(*sections, squareness=2.5)

    def create_spinal_rod(self, anterior_mm: float, radius_x_mm: float, radius_y_mm: float) -> Solid:
        """Create an elliptical rod through the whole scan, `anterior_mm` in front of the posterior wall."""
        return create_loft(
            *(
                (z, 0, self.interpolate_back_mm(z) - anterior_mm, radius_x_mm, radius_y_mm)
                for z in np.linspace(*self.z_range_mm, 7)
            )
        )


@dataclass(frozen=True)
class _ThoracicOrgans:
    """The rib cage and the organs in it. `lungs` has the keys "left" and "right"."""

    rib_cage: _RibCage
    lungs: dict[str, Solid]
    heart: Solid
    esophagus: Solid
    bronchus: Solid
    trachea: Solid
    aorta: Solid


def create_thorax_case(
    seed: int,
    *,
    pixel_mm: float = 2.5,
    slice_mm: float = 3.0,
    side: Literal["left", "right"] | None = None,
    ptv_cc: float | None = None,
    central_probability: float = 0.25,
    all_organs: bool = False,
) -> Case:
    """Create a lung SBRT patient without a plan.

    The structures are Body, Lung_L, Lung_R, Heart, SpinalCord, Esophagus, Bronchus (the distal trachea and
    the main bronchi), Ribs, ITV and PTV (ITV + 5 mm). The ITV lies within its lung's contour.

    Parameters
    ----------
    seed
        Determines the anatomy, independently of the spacing.
    pixel_mm, slice_mm
        The spacing of the CT, which holds int16 HU without noise.
    side
        The tumour's side. By default it is random.
    ptv_cc
        The PTV's volume, 2 to 400 cc. By default it is random.
    central_probability
        The probability that the tumour is placed within 20 mm of the bronchial tree, if it fits there.
    all_organs
        Whether to add Trachea, GreatVes (the aorta), BrachialPlexs, Chestwall (20 mm) and Skin (5 mm).

    Returns
    -------
    Case
        The case. Its contours and CT are computed on first use.

    Raises
    ------
    InputError
        If `side` or `ptv_cc` is invalid, or the spacing is outside 0.5 to 10 mm.
    """
    if side not in (None, *_SIDES):
        raise InputError(f"Invalid side {side!r}: expected 'left' or 'right'.")
    if ptv_cc is not None and not 2 <= ptv_cc <= 400:
        raise InputError(f"Invalid ptv_cc = {ptv_cc}: expected 2 to 400 cc.")
    rng = np.random.default_rng(seed)
    random_side = "left" if rng.random() < 0.5 else "right"
    random_ptv_cc = sample_log_normal(rng, 26, 0.85, 3, 357)
    lungs_cc, fat_mm = sample_log_normal(rng, 4300, 0.29, 2200, 7800), sample_log_normal(rng, 11, 0.45, 4, 32)
    origin_mm, chest_seed = rng.integers(-20, 21, 3).astype(float), rng.integers(2**63)
    while True:
        chest = _create_organs(np.random.default_rng(chest_seed), lungs_cc)
        lung = chest.lungs[side or random_side]
        if itv := _create_itv(rng, lung, chest.bronchus, ptv_cc or random_ptv_cc, central_probability):
            break
        lungs_cc *= 1.15  # too small to hold this tumour
    rib_cage = chest.rib_cage
    body = _create_body(rib_cage, fat_mm).perturb_surface(
        np.random.default_rng(chest_seed), height_mm=3, wavelength_mm=260
    )
    cord, ribs = rib_cage.create_spinal_rod(10, 5.5, 4.5), _create_ribs(rib_cage)
    lung_hu = round(-1000 + 230 * (4400 / lungs_cc) ** 0.7)  # larger lungs are less dense

    def list_tissues() -> list[Tissue]:
        sternum_sections = [(z, 0, front - 8, 15, 5) for z, _, front, _ in rib_cage.sections_mm[1:5]]
        return [
            (_create_body(rib_cage, 0), ((0, MUSCLE_HU),)),
            *((lung, ((0, lung_hu),)) for lung in chest.lungs.values()),
            (ribs, ((0, 450),)),
            (create_loft(*sternum_sections), BONE_LAYERS),
            (rib_cage.create_spinal_rod(36, 18, 16), ((0, 500), (3, 180))),
            (rib_cage.create_spinal_rod(8, 15, 14), ((0, 450),)),
            (rib_cage.create_spinal_rod(-12, 3.5, 12), ((0, 450),)),
            (rib_cage.create_spinal_rod(10, 9, 8), ((0, 20),)),
            (chest.esophagus, ((0, 20),)),
            (unite_solids(chest.bronchus, chest.trachea), ((2, AIR_HU),)),
            (itv, ((0, -300), (2, 20))),  # blurred by breathing
        ]

    organs: list[Organ] = [
        ("Body", "EXTERNAL", body, 5.0),
        ("Lung_L", "ORGAN", chest.lungs["left"], 3.0),
        ("Lung_R", "ORGAN", chest.lungs["right"], 3.0),
        ("Heart", "ORGAN", chest.heart, 3.0),
        ("SpinalCord", "ORGAN", cord, 1.5),
        ("Esophagus", "ORGAN", chest.esophagus, 1.5),
        ("Bronchus", "ORGAN", chest.bronchus, 1.5),
        ("Ribs", "ORGAN", ribs, 2.5),
        ("ITV", "CTV", itv, 1.0),
        ("PTV", "PTV", itv.expand(_MARGIN_MM), 1.25),
    ]
    if all_organs:
        organs += _create_further_organs(chest, body)
    return create_case(organs, list_tissues, origin_mm=origin_mm, pixel_mm=pixel_mm, slice_mm=slice_mm)


def _create_further_organs(chest: _ThoracicOrgans, body: Solid) -> list[Organ]:
    """Create the organs of `all_organs`. They draw no random numbers, so the other anatomy is unchanged."""
    rib_cage, cage = chest.rib_cage, chest.rib_cage.create_interior()
    apex_mm, back_mm = rib_cage.height_mm, rib_cage.interpolate_back_mm(rib_cage.height_mm)
    plexuses = [
        create_tube(
            (side * 20, back_mm - 25, apex_mm + 14, 4),
            (side * 0.5 * rib_cage.width_mm, back_mm - 40, apex_mm + 8, 5),
            (side * 0.9 * rib_cage.width_mm, back_mm - 50, 0.75 * apex_mm, 5),
        )
        for side in _SIDES.values()
    ]
    outer_cage = Solid(
        lambda x, y, z: cage.field(x, y, z) - _CHEST_WALL_MM,
        cage.low_mm - (30, 30, 0),
        cage.high_mm + np.array([30, 30, 0]),
    )
    skin = Solid(
        lambda x, y, z: np.abs(body.field(x, y, z) + _SKIN_MM / 2) - _SKIN_MM / 2, body.low_mm, body.high_mm
    )
    return [
        ("Trachea", "ORGAN", chest.trachea, 1.5),
        ("GreatVes", "ORGAN", chest.aorta, 2.0),
        ("BrachialPlexs", "ORGAN", unite_solids(*plexuses), 1.5),
        ("Chestwall", "ORGAN", outer_cage.subtract(cage, gap_mm=0).intersect(body), 3.0),
        ("Skin", "ORGAN", skin, 2.0),
    ]


def _create_organs(rng: np.random.Generator, lungs_cc: float) -> _ThoracicOrgans:
    """Create the organs of a thorax with a total lung volume of about `lungs_cc`."""
    size, proportions = lungs_cc / 5500, rng.lognormal(0, (0.04, 0.04))
    rib_cage = _RibCage(
        136 * size**0.2 * proportions[0],
        98 * size**0.24 * proportions[1],
        101 * size**0.4 / proportions.prod(),
    )
    cage, dome_mm = rib_cage.create_interior(), -1.05 * rib_cage.height_mm

    z_mm = np.linspace(dome_mm - 25, rib_cage.z_range_mm[1], 6)
    radius_mm = np.sqrt(1000 * sample_log_normal(rng, 42, 0.24, 22, 72) / np.ptp(z_mm) / np.pi)
    x_mm = np.array([14, 4, -1, 2, 4, 2]) + rng.normal(0, 1.5, 6)
    y_mm = (
        np.array([rib_cage.interpolate_back_mm(z) for z in z_mm])
        - 55
        - 0.85 * radius_mm
        - (10, 2, 0, 0, 0, 0)
    )
    esophagus = create_loft(
        *(
            (*centre_mm, radius_mm / 0.85, radius_mm * 0.85)
            for centre_mm in zip(z_mm, x_mm, y_mm, strict=True)
        )
    )

    airway_mm = rib_cage.interpolate_back_mm(0) - 68 - 1.7 * radius_mm
    carina, trachea_end = (-2, airway_mm, 0, 10), (-2, airway_mm - 3, 20, 10)
    trachea = create_tube(trachea_end, (0, y_mm[-1] - radius_mm - 12, z_mm[-1], 10))
    left, right = rng.normal(((40, 4, -28), (-26, 2, -20)), 2) + np.array([0, airway_mm, 0])
    bronchus = unite_solids(
        create_tube(trachea_end, carina, (*(left + carina[:3]) / 2, 8), (*left, 7)),
        create_tube(carina, (*right, 8), (*np.add(right, (-9, 2, -20)), 6.5)),
        round_mm=3,
    ).subtract(esophagus, gap_mm=1.5)

    heart = (
        _create_heart(rng, rib_cage, dome_mm, y_mm[1] - radius_mm)
        .intersect(cage)
        .subtract(unite_solids(esophagus, bronchus), gap_mm=2)
    )
    aorta = create_tube(
        (2, airway_mm - 34, -40, 17), (4, airway_mm - 30, 22, 16), (24, airway_mm + 8, 32, 15),
        (27, rib_cage.interpolate_back_mm(0) - 50, 5, 14),
        (20, rib_cage.interpolate_back_mm(dome_mm) - 58, rib_cage.z_range_mm[0], 13),
    )  # fmt: skip
    mediastinum = unite_solids(
        heart, aorta, esophagus, bronchus, rib_cage.create_spinal_rod(28, 20, 28), round_mm=6
    )
    lungs = {}
    for name, s in _SIDES.items():
        top_mm = dome_mm + rng.normal(0, 5) - 5 * s  # the liver lifts the right dome
        radii_mm = (0.72 * rib_cage.width_mm, 1.12 * rib_cage.depth_mm, 0.85 * rib_cage.height_mm)
        abdomen = create_ellipsoid(
            (s * 0.36 * rib_cage.width_mm, -0.16 * rib_cage.depth_mm, top_mm - radii_mm[2]), radii_mm
        )
        hemithorax = _create_hemithorax(rib_cage, s, airway_mm).perturb_surface(
            rng, height_mm=3, wavelength_mm=110
        )
        lungs[name] = (
            cage.intersect(hemithorax, round_mm=14)
            .subtract(mediastinum, gap_mm=2, round_mm=8)
            .subtract(abdomen, round_mm=8)
        )
    return _ThoracicOrgans(rib_cage, lungs, heart, esophagus, bronchus, trachea, aorta)


def _create_heart(
    rng: np.random.Generator, rib_cage: _RibCage, dome_mm: float, posterior_limit_mm: float
) -> Solid:
    """Create the heart on the diaphragm, between the sternum and the oesophagus, with its apex to the left."""
    size = (rib_cage.width_mm / 136) ** 2
    product_mm3 = sample_log_normal(rng, 810 * size, 0.26, 420, 1450) * 750 / np.pi
    available_depth_mm = rib_cage.depth_mm + posterior_limit_mm
    b = min(0.92 * np.cbrt(product_mm3), 0.5 * available_depth_mm)
    a, c = np.sqrt(product_mm3 / b) * np.array([1.13, 1 / 1.13])
    centre_mm = (
        rng.normal(20, 4),
        posterior_limit_mm - max(b + 2, 0.45 * available_depth_mm),
        min(-14 - c, dome_mm + c - 18),
    )
    axes = create_rotation_matrix(yaw_deg=rng.normal(-28, 6), roll_deg=rng.normal(-22, 6))
    return create_ellipsoid(centre_mm, (a, b, c), axes).perturb_surface(rng, height_mm=4, wavelength_mm=110)


def _create_hemithorax(rib_cage: _RibCage, side: int, airway_mm: float) -> Solid:
    """Create the region on one `side` of the mediastinum, which is thin anteriorly and widens superiorly."""
    bottom_mm, top_mm = rib_cage.z_range_mm

    def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
        half_width_mm = np.interp(y, (airway_mm - 75, airway_mm - 35), (5, 19)).astype(np.float32)
        medial = half_width_mm + 16 * np.clip(z / rib_cage.height_mm, 0, None) ** 3 - side * (x - 3)
        return np.maximum(medial, z - rib_cage.height_mm)

    x_mm = sorted((0, side * rib_cage.width_mm))
    return Solid(evaluate_field, np.array([x_mm[0], -np.inf, bottom_mm]), np.array([x_mm[1], np.inf, top_mm]))


def _create_ribs(rib_cage: _RibCage) -> Solid:
    """Create the ribs as rings just outside the cage. They descend anteriorly, where they end in cartilage."""
    cage, pitch_mm = rib_cage.create_interior(), 0.28 * rib_cage.height_mm

    def evaluate_field(x: FloatArray, y: FloatArray, z: FloatArray) -> FloatArray:
        axial_offset_mm = (z + 0.38 * (rib_cage.depth_mm - y)) % pitch_mm - pitch_mm / 2
        rings = np.sqrt((cage.field(x, y, z) - 6) ** 2 + (0.6 * axial_offset_mm) ** 2) - 4.2
        cartilage = 40 + 0.5 * np.maximum(-z - 30, 0)
        return np.maximum(rings, np.where(y < 0.35 * rib_cage.depth_mm, cartilage, 20) - np.abs(x))

    return Solid(evaluate_field, cage.low_mm - (13, 13, 0), cage.high_mm + np.array([13, 13, 0]))


def _create_body(rib_cage: _RibCage, fat_mm: float) -> Solid:
    """Create the outline of the muscles, expanded by `fat_mm`."""
    (bottom_mm, top_mm), depth_mm = rib_cage.z_range_mm, rib_cage.depth_mm
    sections = []
    for z_mm, wall_mm, front_mm in (
        (bottom_mm, 18, -depth_mm - 14),
        (-rib_cage.height_mm, 20, -depth_mm - 18),
        (-0.2 * rib_cage.height_mm, 24, -depth_mm - 20),
        (0.5 * rib_cage.height_mm, 32, -0.7 * depth_mm - 24),
        (top_mm, 30, -0.2 * depth_mm - 34),
    ):
        back_mm = rib_cage.interpolate_back_mm(z_mm) + 28
        radii_mm = rib_cage.width_mm + wall_mm + fat_mm, (back_mm - front_mm) / 2 + fat_mm
        sections.append((z_mm, 0, (back_mm + front_mm) / 2, *radii_mm))
    return create_loft(*sections, squareness=2.7)


def _create_itv(
    rng: np.random.Generator, lung: Solid, bronchus: Solid, ptv_cc: float, central_probability: float
) -> Solid | None:
    """Create an ITV at a random position in `lung`, elongated by breathing motion. Return None if none fits."""
    proportions = rng.lognormal(0, 0.1, 3) * (1, 1, rng.uniform(1.0, 1.35))
    cubic = np.poly(-_MARGIN_MM / proportions) - (0, 0, 0, ptv_cc * 750 / np.pi / proportions.prod())
    radii_mm = proportions * np.roots(cubic).real.max()
    axes = create_rotation_matrix(yaw_deg=rng.uniform(0, 180), pitch_deg=rng.normal(0, 15))
    grid, bronchus_grid = lung.create_grid(6.0, 6.0), bronchus.create_grid(7.0, 7.0)
    airways_mm = bronchus_grid.get_points_mm(np.flatnonzero(bronchus.sample_field(bronchus_grid) < 1))
    candidates_mm = grid.get_points_mm(
        rng.permutation(np.flatnonzero(lung.sample_field(grid) < -0.8 * radii_mm.min()))[:1000]
    )
    gaps_mm = np.linalg.norm(candidates_mm[:, None] - airways_mm, axis=2).min(axis=1) - radii_mm.mean()
    is_preferred = (gaps_mm < _CENTRAL_MM) == (rng.random() < central_probability)
    for centres_mm in (candidates_mm[is_preferred], candidates_mm[~is_preferred]):
        for centre_mm in centres_mm[:40]:
            itv = create_ellipsoid(centre_mm + rng.uniform(-3, 3, 3), radii_mm, axes)
            itv = itv.perturb_surface(
                rng, height_mm=0.2 * radii_mm.min(), wavelength_mm=2.2 * radii_mm.mean()
            )
            itv_grid = itv.create_grid(*[max(1.5, radii_mm.min() / 8)] * 2)
            if lung.sample_field(itv_grid)[itv.sample_field(itv_grid) < 1].max() < -0.5:
                return itv
    return None
