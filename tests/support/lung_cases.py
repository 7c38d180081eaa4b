"""Cases with analytic volumes and distances, and functions that modify a case's structures."""

from dataclasses import replace

import numpy as np

from kbp_core.domain.case import Case, Structure
from kbp_core.geometry.derive import combine_shapes
from kbp_core.geometry.shape import Shape

SLICES_MM = np.arange(-150.0, 151, 2)


def create_box(low_mm, high_mm):
    """Return a box, whose ends along z must lie halfway between two slices."""
    (x0, y0, z0), (x1, y1, z1) = low_mm, high_mm
    ring = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], float)
    return Shape.from_slices(SLICES_MM, [[ring] if z0 < z < z1 else [] for z in SLICES_MM])


def create_ball(centre_mm, radius_mm):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    circle, squares = (
        np.column_stack([np.cos(angles), np.sin(angles)]),
        radius_mm**2 - (SLICES_MM - centre_mm[2]) ** 2,
    )
    return Shape.from_slices(
        SLICES_MM, [[centre_mm[:2] + np.sqrt(s) * circle] if s > 0 else [] for s in squares]
    )


def create_block_thorax(**changes):
    """Return lungs of 2400 and 1600 cc, a heart of 360 cc, and a left PTV of 27 cc. None removes a structure."""
    shapes = {
        "Body": create_box((-160, -90, -141), (160, 90, 141)),
        "Lung_R": create_box((-140, -50, -101), (-20, 50, 99)),
        "Lung_L": create_box((60, -50, -101), (140, 50, 99)),
        "Heart": create_box((-10, -60, -101), (50, 0, -1)),
        "SpinalCord": create_box((-5, 60, -141), (5, 70, 141)),
        "PTV": create_box((85, 5, -11), (115, 35, 19)),
    }
    return replace_structures(
        Case(tuple(Structure(name, shape) for name, shape in shapes.items())), **changes
    )


def get_shape(case, name):
    return next(structure.shape for structure in case.structures if structure.name == name)


def replace_structures(case, **changes):
    shapes = {structure.name: structure.shape for structure in case.structures} | changes
    return replace(case, structures=tuple(Structure(name, s) for name, s in shapes.items() if s is not None))


def combine_lungs(case):
    return combine_shapes(get_shape(case, "Lung_L"), "union", get_shape(case, "Lung_R"))


def drop_index_goals(prediction):
    """Coarse beams cannot meet them, and the loop would spend many rounds to find that out."""
    protocol = prediction.patient.protocol
    goals = tuple(goal for goal in protocol.goals if not goal.parsed_metric.is_index)
    protocol = replace(protocol, goals=goals, solver=replace(protocol.solver, goal_driven=True))
    return replace(prediction, patient=replace(prediction.patient, protocol=protocol))


def mirror_case(case):
    """Return the structures alone, with left and right exchanged."""
    names = {"Lung_L": "Lung_R", "Lung_R": "Lung_L"}
    structures = []
    for structure in case.structures:
        contours = [[ring * (-1, 1) for ring in rings] for rings in structure.shape.contours]
        structures.append(
            Structure(names.get(structure.name, structure.name), replace(structure.shape, contours=contours))
        )
    return Case(tuple(structures))
