"""Recognition of unmatched targets, and of the doses that targets' names state."""

import re

import numpy as np

from kbp_core.domain.case import Structure
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.domain.target_names import is_target_name
from kbp_core.geometry.shape import Shape
from kbp_core.protocols.matching import list_known_roles, resembles_role

_TARGET_WORD = re.compile(r"(?P<prefix>.*?)(?P<name>[cgip]tv.*)", re.DOTALL)
# Planning structures that extend beyond their target. Cropped ones lie inside it, so geometry excludes them.
_HELPER_NAME = re.compile(
    r"^(kbp |[z_])|opt(?!ic)|ring|shell|skirt|prv|avoid|dvh|!|(?<![a-z])(old|test)(?![a-z])"
)
# "PTV+5" and "PTV_5mm" may be the planned target with a margin, but so may "PTV_SV_5mm" be another target.
_MARGIN_NAME = re.compile(r"plus|exp|margin|\+\s*\d|\d\s*[mc]m")
_MAX_MARGIN_ASYMMETRY_MM = 8.0
# What precedes the target in the name of an organ's part: "Liver-PTV", "Bowel in PTV", "NS_PTV".
_SET_OPERATOR = re.compile(
    r"([-+&]|minus|sub|(?<![a-z])(in|out|outside|not?|ex|excl|wo|without|ohne|ns|x))[ _]*$"
)
_TARGET_PREFIX = re.compile(r"(sv|ln|nodes?|nodal|pelvi[sc]|boost|prostate|\d+)[ _-]*")
_DOSE = re.compile(
    r"(?<![\d.,])(?:(?P<count>\d{1,2})\s*x\s*)?(?P<number>\d+(?:[.,]\d+)?)(?![\d.,]*\s*(?:[mc]m|cc|%|f[xr]|\d))"
    r"\s*(?P<unit>c?gy)?(?:\s*(?P<operator>[x/]|in)\s*(?P<fractions>\d{1,2})(?!\d))?"
)
_FRACTION_COUNT = re.compile(r"(?<![\d.,])(\d{1,2})[ _]?(?:f[xr]|#)")


def is_target_candidate(structure: Structure) -> bool:
    """Return whether a structure's name or, without a target's abbreviation in it, its type marks a target."""
    name = structure.name.casefold().strip()
    if _HELPER_NAME.search(name):
        return False
    parts = _TARGET_WORD.match(name)
    if parts is None:
        return structure.kind.lower() in (*TARGET_ROLES, "target")
    prefix = parts["prefix"]
    if not prefix or _TARGET_PREFIX.fullmatch(prefix):
        return True
    if _SET_OPERATOR.search(prefix):
        return False
    return structure.kind.lower() in TARGET_ROLES or not any(
        resembles_role(prefix, role) for role in list_known_roles()
    )


def is_margin_structure(structure: Structure, target: Shape) -> bool:
    """Return whether `structure` is named as an expansion, and surrounds `target` evenly along z.

    Only z is compared, since an expansion is often cropped at the skin.
    """
    if not _MARGIN_NAME.search(structure.name.casefold()):
        return False
    shape = structure.shape
    margins_mm = np.array([target.low_mm - shape.low_mm, shape.high_mm - target.high_mm])
    is_enclosing = margins_mm.min() > -_MAX_MARGIN_ASYMMETRY_MM
    return bool(is_enclosing and np.ptp(margins_mm[:, 2]) < _MAX_MARGIN_ASYMMETRY_MM)


def is_ptv_name(name: str) -> bool:
    """Return whether `name`, after any prefix, is that of a PTV and not of a helper derived from one."""
    parts = _TARGET_WORD.match(name.casefold())
    return bool(parts and is_target_name(parts["name"], "ptv"))


def parse_name_doses(name: str) -> list[tuple[float, int | None]]:
    """Return each total dose in Gy that a target's `name` states, with its fraction count if it has one.

    >>> [parse_name_doses(name) for name in ("PTV_6000", "PTV 3x18Gy", "PTV_50Gy_4fx", "PTV_05")]
    [[(60.0, None)], [(54.0, 3)], [(50.0, 4)], []]
    """
    doses, name = [], name.casefold()
    named_count = _FRACTION_COUNT.search(name)
    for parts in _DOSE.finditer(_FRACTION_COUNT.sub(r"\1fx", name)):
        number = float(parts["number"].replace(",", "."))
        fractions = int(parts["count"] or parts["fractions"] or 0) or None
        if 2000 < number < 2100 and not parts["unit"]:  # a year
            continue
        dose_gy = number / (100 if number >= 1000 or parts["unit"] == "cgy" else 10 if number >= 200 else 1)
        if fractions and (parts["count"] or parts["operator"] == "x"):
            dose_gy *= fractions
        # A small number without a unit is an index or a margin.
        if (8 if parts["unit"] or fractions or number >= 1000 else 20) <= dose_gy <= 150:
            doses.append((dose_gy, fractions or (int(named_count[1]) if named_count else None)))
    return doses
