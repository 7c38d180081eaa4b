"""Helper structures for optimisation. Their contours are computed on first use."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from kbp_core.domain.case import Structure
from kbp_core.geometry.grid import Grid
from kbp_core.planning.autoplan.goals import BODY, PlanningTask
from kbp_core.protocols.derivation import derive_shape
from kbp_core.protocols.entries import DerivedStructureRule

RING_MM = 20.0
_LEVEL_GAP_MM = 10.0  # the distance over which dose falls from one dose level to the next
_SKIN_FLASH_VOXELS = 3


class HelperStructures:
    """The task's structures plus those added here. Each `add_` method returns the role of the structure.

    `rules` define the added structures. `volumes_cc` holds estimates, so that penalties need no contour.
    """

    def __init__(self, task: PlanningTask) -> None:
        self._task = task
        self.structures = dict(task.structures)
        self.rules: dict[str, DerivedStructureRule] = {}
        self.volumes_cc: dict[str, float] = {}

    def get_volume_cc(self, role: str) -> float:
        return self.volumes_cc[role] if role in self.volumes_cc else self._task.get_volume_cc(role)

    def add_margin(self, role: str, margin_voxels: float, suffix: str) -> str:
        """Add `role` with a margin. Optimisers see voxel centres only, and goals hold up to the true surface."""
        rule = DerivedStructureRule(
            name=f"KBP {self._join_names([role])} {suffix}", of=(role,), margin_voxels=margin_voxels
        )
        volume_cc = _estimate_expanded_cc(self.get_volume_cc(role), margin_voxels * self._task.grid_mm)
        return self._add(f"{role}_{suffix}", rule, volume_cc)

    def add_ring(self, roles: Sequence[str]) -> str:
        """Add the tissue within `RING_MM` of the structures `roles` and outside every target."""
        volumes_cc = [self.get_volume_cc(role) for role in roles]
        rule = DerivedStructureRule(
            name=f"KBP ring of {self._join_names(roles)}",
            of=tuple(roles),
            margin_mm=RING_MM,
            minus=tuple(dict.fromkeys([*roles, *self._task.target_doses_gy])),
            within=BODY,
        )
        ring_cc = sum(_estimate_expanded_cc(volume_cc, RING_MM) - volume_cc for volume_cc in volumes_cc)
        return self._add(f"ring_{'_'.join(roles)}", rule, ring_cc)

    def add_distant_tissue(self, roles: Sequence[str], distance_mm: float) -> str:
        """Add the body beyond `distance_mm` from the structures `roles`."""
        rule = DerivedStructureRule(
            name=f"KBP beyond {distance_mm:g} mm of {self._join_names(roles)}",
            of=(BODY,),
            minus=(self._add_surroundings(roles, distance_mm),),
        )
        return self._add(f"beyond_{distance_mm:g}mm_{'_'.join(roles)}", rule, self.get_volume_cc(BODY))

    def add_skin_flash(self) -> str | None:
        """Add the targets with a margin that passes the skin, or return None if no target is near the skin.

        Engines calculate no dose in a voxel that touches air outside all structures, so a superficial target
        could not be covered without it.
        """
        task, margin_mm = self._task, _SKIN_FLASH_VOXELS * self._task.grid_mm
        targets, body = list(task.target_doses_gy), self.structures[BODY].shape
        for role in targets:
            shape = self.structures[role].shape
            grid = Grid.from_bounds(shape.low_mm - margin_mm, shape.high_mm + margin_mm, task.grid_mm)
            inside, is_air = shape.rasterize(grid), ~body.rasterize(grid)
            shifts = [(sign * _SKIN_FLASH_VOXELS, axis) for sign in (-1, 0, 1) for axis in (1, 2)]
            if any((np.roll(inside, *shift) & is_air).any() for shift in shifts):
                return self._add_surroundings(targets, margin_mm)
        return None

    def add_exclusive_part(self, role: str, higher_roles: Sequence[str]) -> str:
        """Add the part of the target `role` that is clear of the targets with higher doses."""
        rule = DerivedStructureRule(
            name=f"KBP {self._join_names([role])} clear of higher doses",
            of=(role,),
            minus=(self._add_surroundings(higher_roles, _LEVEL_GAP_MM),),
        )
        return self._add(f"{role}_only", rule, self.get_volume_cc(role))

    def add_rim(self, inner_role: str) -> str:
        """Add the targets without the structure `inner_role`."""
        targets = tuple(self._task.target_doses_gy)
        rule = DerivedStructureRule(
            name=f"KBP {self._join_names(targets)} outside {self._join_names([inner_role])}",
            of=targets,
            minus=(inner_role,),
        )
        volume_cc = sum(map(self.get_volume_cc, targets))
        return self._add("rim", rule, max(volume_cc - self.get_volume_cc(inner_role), 0.1 * volume_cc))

    def _add_surroundings(self, roles: Sequence[str], margin_mm: float) -> str:
        rule = DerivedStructureRule(
            name=f"KBP within {margin_mm:g} mm of {self._join_names(roles)}",
            of=tuple(roles),
            margin_mm=margin_mm,
        )
        volume_cc = _estimate_expanded_cc(sum(map(self.get_volume_cc, roles)), margin_mm)
        return self._add(f"within_{margin_mm:g}mm_{'_'.join(roles)}", rule, volume_cc)

    def _add(self, key: str, rule: DerivedStructureRule, volume_cc: float) -> str:
        role = f"kbp_{key}"
        # A restored result already has helper structures, under the same roles and names.
        while role in self._task.structures and self._task.structures[role].name != rule.name:
            role += "_"
        if role not in self.rules:
            build_shape = partial(derive_shape, rule, dict(self.structures), self._task.grid_mm)
            self.structures[role] = Structure(rule.name, build_shape)
            self.rules[role], self.volumes_cc[role] = rule, volume_cc
        return role

    def _join_names(self, roles: Sequence[str]) -> str:
        return "+".join(self.structures[role].name.removeprefix("KBP ") for role in roles)


def _estimate_expanded_cc(volume_cc: float, margin_mm: float) -> float:
    """Return the volume of a sphere of `volume_cc` with a margin."""
    return 4 / 3 * math.pi * ((0.75 * volume_cc / math.pi) ** (1 / 3) + margin_mm / 10) ** 3
