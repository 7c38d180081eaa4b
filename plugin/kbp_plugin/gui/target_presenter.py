"""The rows of the prescription table: the planned targets, and those that still need a dose."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from kbp_core.domain.case import Case, Structure
from kbp_core.errors import InputError
from kbp_core.planning.options import PlanOptions
from kbp_core.protocols.adaptation import GENERIC_SITE
from kbp_core.protocols.goal_cells import get_structure_key
from kbp_core.protocols.matching import list_parts
from kbp_core.protocols.named_structures import find_named_structure
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.target_recognition import is_ptv_name
from kbp_plugin.gui.view_models import StructureStyle, TargetView


def list_target_views(
    case: Case,
    options: PlanOptions,
    styles: Sequence[StructureStyle],
    protocol: Protocol | None,
    primary_role: str,
    doses_gy: Mapping[str, tuple[Structure, float | None]],
    other_targets: Sequence[Structure],
) -> list[TargetView]:
    """List the targets in the order of the case's structures, so that no edit moves a row.

    `doses_gy` has the structure and the dose of each role that has one. `protocol` is not yet adapted to `options`.
    """
    user_doses_gy = dict(options.targets or {})
    level_roles = {*protocol.prescription.target_doses_gy} - {primary_role} if protocol else set()
    is_generic = protocol is None or protocol.site == GENERIC_SITE
    is_primary_fixed = primary_role in (options.mapping or ()) or bool(protocol and protocol.traded_targets)
    user_keys = {key: _find_indices(case, _find_structure(case, key)) for key in user_doses_gy}
    views: dict[tuple[int, ...] | str, TargetView] = {}

    def add_view(structure: Structure | None, role: str, dose_gy: float | None, key: str = "") -> None:
        indices = _find_indices(case, structure)
        key = key or next((k for k in user_keys if k == role or (indices and user_keys[k] == indices)), "")
        if not key:
            key = get_structure_key(case.structures, structure) if structure and indices else role
        label = structure.name if structure else key
        if all(view.key != key for view in views.values()):
            view = TargetView(
                key,
                label,
                styles[indices[0]].colour if indices else "white",
                user_doses_gy.get(key, dose_gy),
                is_primary=bool(role) and role == primary_role,
                can_be_primary=(is_generic or is_ptv_name(label))
                and not (is_primary_fixed or role in level_roles),
            )
            views.setdefault(indices or key, view)

    for role, (structure, dose_gy) in doses_gy.items():
        add_view(structure, role, dose_gy)
    for key, dose_gy in user_doses_gy.items():
        add_view(_find_structure(case, key), "", dose_gy, key)
    for structure in other_targets:
        add_view(structure, "", None)
    return [views[key] for key in sorted(views, key=lambda key: (isinstance(key, str), key))]


def _find_structure(case: Case, key: str) -> Structure | None:
    with suppress(InputError):  # the match reports an ambiguous name
        return find_named_structure(case.structures, key)
    return None


def _find_indices(case: Case, structure: Structure | None) -> tuple[int, ...]:
    """Return the indices in `case.structures` of the parts of `structure`. A derived one has none."""
    parts = list_parts([structure] if structure else [])
    return tuple(index for index, other in enumerate(case.structures) if other in parts)
