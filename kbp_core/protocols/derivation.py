"""The structures that a protocol derives from a case's contours."""

from collections.abc import Mapping
from functools import partial, reduce

from kbp_core.domain.case import Case, Structure
from kbp_core.domain.materials import find_body
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.entries import DerivedStructureRule
from kbp_core.protocols.schema import Protocol


def derive_structures(
    case: Case, protocol: Protocol, contoured: Mapping[str, Structure]
) -> dict[str, Structure]:
    """Return the `contoured` and the derived structures by role. Shapes are computed on first use."""
    structures = dict(contoured)
    structures.setdefault("body", Structure("KBP body", partial(find_body, case), kind="EXTERNAL"))
    for role, rule in protocol.derivation_rules.items():
        if (role not in structures or role in rule.of) and any(source in structures for source in rule.of):
            structures[role] = Structure(
                rule.name, partial(derive_shape, rule, dict(structures), protocol.solver.grid_mm)
            )
    return structures


def derive_shape(rule: DerivedStructureRule, structures: Mapping[str, Structure], grid_mm: float) -> Shape:
    """Compute the shape that `rule` derives from `structures`, for a dose grid of `grid_mm`."""
    from kbp_core.geometry.derive import combine_shapes, expand_shape

    parts = [structures[role].shape for role in rule.of if role in structures]
    shape = expand_shape(
        reduce(lambda a, b: combine_shapes(a, "union", b), parts),
        rule.margin_mm + rule.margin_voxels * grid_mm,
    )
    for role in rule.minus if structures.keys() & rule.minus else rule.else_minus:
        if role in structures:
            shape = combine_shapes(shape, "difference", structures[role].shape)
    if rule.within is None or rule.within not in structures:
        return shape
    return combine_shapes(shape, "intersection", structures[rule.within].shape)
