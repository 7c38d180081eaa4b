"""Roles that are the union of several structures: lobes, heart chambers, single ribs, or a mapping "A+B"."""

from collections.abc import Sequence
from functools import partial

from kbp_core.domain.case import Structure
from kbp_core.geometry.shape import Shape

_MAX_NAMED_PARTS = 5


def create_union(parts: Sequence[Structure]) -> Structure:
    """Return the union of non-empty `parts`, whose shape is computed on first use."""
    if len(parts) == 1:
        return parts[0]
    names = [part.name for part in parts]
    names = names if len(names) <= _MAX_NAMED_PARTS else [names[0], f"{len(names) - 1} more"]
    kinds = {part.kind for part in parts}
    kind = kinds.pop() if len(kinds) == 1 else ""
    return Structure("+".join(names), partial(_compute_union, tuple(parts)), kind=kind, parts=tuple(parts))


def format_structure_numbers(structures: Sequence[Structure], structure: Structure) -> str:
    """Return the `mapping` value that selects `structure` by its index in `structures`, as "#3" or "#3+#4"."""
    return "+".join(f"#{structures.index(part) + 1}" for part in structure.parts or [structure])


def _compute_union(parts: Sequence[Structure]) -> Shape:
    from kbp_core.geometry.derive import merge_shapes

    return merge_shapes([part.shape for part in parts])
