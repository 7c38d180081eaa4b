"""The colours and labels of structures and dose levels, for reports and the panel."""

from collections.abc import Container, Iterable
from itertools import cycle

import numpy as np

from kbp_core.case.matfile.read import OPTIMIZATION_KIND
from kbp_core.domain.case import Structure
from kbp_core.geometry.grid import FloatArray
from kbp_core.planning.plan import Plan
from kbp_plugin.reports.tables import format_structure

_COLOURS = {
    "ptv": "#d62728", "ctv": "#e377c2", "bladder": "#d9a400", "rectum": "#8c564b", "femur_l": "#2ca02c",
    "femur_r": "#17becf", "ring": "#7f7f7f", "body": "#c7c7c7",
    "ptv70": "#d62728", "ptv63": "#ff7f0e", "ptv56": "#e377c2", "brainstem": "#5c62d6", "parotid_l": "#2ca02c",
    "parotid_r": "#17becf", "larynx": "#bcbd22", "mandible": "#8c564b",
    "ptv_nodes": "#ff7f0e", "bowel": "#5c62d6", "penile_bulb": "#1b7f6b", "urethra": "#1f77b4", "trachea": "#6baed6",
    "great_vessels": "#a1123f", "skin": "#e0a878", "brachial_plexus": "#1b7f6b", "chest_wall": "#77803a",
}  # fmt: skip
OTHER_TARGET_COLOUR = "#b45cff"
_OTHER_COLOURS = (
    "#1f77b4",
    "#ff7f0e",
    "#9467bd",
    "#2ca02c",
    "#17becf",
    "#8c564b",
    "#bcbd22",
    "#e377c2",
    "#393b79",
    "#f4a3a3",
    "#98df8a",
    "#c5b0d5",
)
_UNASSIGNED_COLOURS = (
    "#00b39b", "#c44fb4", "#5b8bd0", "#b5651d", "#6a9a1f", "#f0699a", "#4d4d8f", "#cf9f52", "#2f6f73", "#8f8f8f",
)  # fmt: skip
_MAX_LABEL_LENGTH = 28
_DOSE_LEVELS_PCT = np.array([30, 50, 70, 80, 90, 95, 100, 105, 120, 135, 150])
_DOSE_COLOURS = (
    "#30123b", "#4661d6", "#37a8fa", "#1ae4b6", "#71fe5f", "#c8ef34", "#faba39", "#f56918", "#ca2a04", "#7a0403",
)  # fmt: skip
_TOP_DOSE_COLOUR = "#ff00ff"


def get_role_colours(roles: Iterable[str]) -> dict[str, str]:
    """Map each of `roles` to its fixed colour or, if it has none, to an unused one."""
    roles = list(roles)
    used_colours = {_COLOURS[role] for role in roles if role in _COLOURS}
    free_colours = [colour for colour in _OTHER_COLOURS if colour not in used_colours]
    other_roles = [role for role in roles if role not in _COLOURS]
    return {
        role: _COLOURS.get(role) or free_colours[other_roles.index(role) % len(free_colours)]
        for role in roles
    }


def assign_other_colours(
    structures: Iterable[Structure], targets: Container[Structure]
) -> dict[Structure, str]:
    """Map each of a case's `structures` to its colour without a role. `targets` share `OTHER_TARGET_COLOUR`."""
    return {
        structure: OTHER_TARGET_COLOUR if structure in targets else colour
        for structure, colour in zip(structures, cycle(_UNASSIGNED_COLOURS), strict=False)
    }


def get_dvh_colours(plan: Plan) -> dict[str, str]:
    """Map each drawn role of `plan` to its colour."""
    return get_role_colours(role for role in plan.scorecard.dvhs if role != "body")


def get_other_colours(plan: Plan) -> dict[Structure, str]:
    """Map each drawn structure without a role to its colour. Optimisation structures are not drawn."""
    colours = assign_other_colours(plan.patient.case.structures, plan.patient.other_targets)
    structures = (entry.structure for entry in plan.scorecard.other_structures)
    return {s: colours[s] for s in structures if s.kind != OPTIMIZATION_KIND}


def create_dose_levels(prescription_gy: float, max_dose_gy: float) -> tuple[FloatArray, list[str]]:
    """Return isodose levels in Gy up to `max_dose_gy`, and the colour of the doses from each level upwards."""
    levels_gy = _DOSE_LEVELS_PCT / 100 * prescription_gy
    levels_gy = levels_gy[: max(np.count_nonzero(levels_gy < max_dose_gy), 8)]
    indices = np.linspace(0, len(_DOSE_COLOURS) - 1, len(levels_gy) - 1).round().astype(int)
    return levels_gy, [*(_DOSE_COLOURS[index] for index in indices), _TOP_DOSE_COLOUR]


def format_dvh_label(role: str, name: str | None, worse_roles: Container[str]) -> str:
    """Return the legend entry of `role`, whose structure is `name`, marked if it is among `worse_roles`."""
    return shorten_label(format_structure(role, name)) + " (worse than band)" * (role in worse_roles)


def shorten_label(label: str) -> str:
    """Truncate a structure's name to the width of a legend."""
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"
