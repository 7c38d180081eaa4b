"""Matching of structures to roles. A role is matched only if its structure is unambiguous."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from kbp_core.diagnostics import Diagnostic
from kbp_core.domain.case import Structure
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.domain.target_names import fold_name, is_target_name
from kbp_core.errors import InputError
from kbp_core.protocols.unions import create_union

# "HEART4", "Bladder_1". Other numbers may be margins or dose levels: "Cord_5", "Rectum50", "Bladder+1".
_NUMBER_SUFFIX = re.compile(r"(?<=[^\W\d_])(\d|[ _][12]|\s*\(\d\))$")
_DOSE_SUFFIX = re.compile(r"[ _-]?\d{2,4}([.,p]\d{1,2})? ?(c?gy)?$", re.IGNORECASE)
_SIDE = "(l|r|lt|rt|left|right)?"
_GREAT_VESSEL = re.compile(
    r"a?aorta(asc|desc)?|(superior|inferior|v)?venacava(s|i|sup|inf)?|[si]vc|pulmonary(artery|vein|trunk)|[av]pulmonary"
)
_SINGLE_RIB = re.compile(rf"{_SIDE}rib{_SIDE}(0?[1-9]|1[0-2]){_SIDE}")  # rib_left_4, and TG-263's Rib04_L
_INNER_TARGET_ROLES = ("ctv", "gtv", "itv")
_LUNG_SIDES = ("lung_l", "lung_r")
_MAX_WORD_COUNT = 32  # DICOM's names have 64 characters


@dataclass(frozen=True)
class RoleMatching:
    """The structure of each matched role, and the diagnostic of each role that is ambiguous."""

    structures: Mapping[str, Structure]
    diagnostics: Mapping[str, Diagnostic]


def format_mapping(role: str, name: str = "NAME") -> str:
    """Quote the `mapping` argument that assigns the structure `name` to `role`, for a message."""
    return f"`mapping={json.dumps({role: name}, ensure_ascii=False)}`"


def format_names(structures: Iterable[Structure]) -> str:
    """List the quoted names of `structures`, for a message."""
    return ", ".join(f"'{structure.name}'" for structure in structures)


def match_roles(
    structures: Sequence[Structure],
    *,
    roles: Iterable[str] | None = None,
    aliases: Mapping[str, Sequence[str]] | None = None,
    mapping: Mapping[str, str] | None = None,
) -> RoleMatching:
    """Match structures to roles: by `mapping`, else by `aliases`, else by the usual names in roles.toml.

    Parameters
    ----------
    structures
        The case's structures.
    roles
        The roles to match. None means all known roles.
    aliases
        Further structure names by role.
    mapping
        The user's structure name by role. "#3" is the third structure, "A+B" a union, and "" excludes the role.

    Returns
    -------
    RoleMatching
        The matched and the ambiguous roles.

    Raises
    ------
    InputError
        If `mapping` names an unknown role or structure, or contradicts itself or the geometry.
    """
    aliases, mapping = aliases or {}, mapping or {}
    roles = None if roles is None else list(roles)
    known = list_known_roles([*aliases, *(roles or ())])
    if unknown := [role for role in mapping if role not in known]:
        raise InputError(
            f"`mapping` names the role '{unknown[0]}', which does not exist. Roles: {', '.join(known)}."
        )
    matched = {role: _find_mapped_structure(structures, role, name) for role, name in mapping.items() if name}
    for role, structure in matched.items():
        for part in list_parts([structure]):
            first = next(r for r in matched if part in list_parts([matched[r]]))
            if first != role and not _may_share_structures(first, role):
                raise InputError(
                    f"`mapping` gives '{part.name}' to both {first} and {role}. Give each its own."
                )
    unmapped = [s for s in structures if s not in list_parts(matched.values())]
    diagnostics = {}
    roles = [role for role in (known if roles is None else roles) if role not in mapping]
    candidates_by_role = {role: _find_candidates(unmapped, role, aliases.get(role, ())) for role in roles}
    if "skin" in roles:  # many clinics call the whole body "Skin"
        bodies = [] if "body" in matched else _find_candidates(unmapped, "body", aliases.get("body", ()))
        candidates_by_role["skin"] = [
            s for s in candidates_by_role["skin"] if s not in bodies and s.kind != "EXTERNAL"
        ]
    for role in _load_name_table()["secondary_targets"].keys() & roles if "ptv" in roles else ():
        if primary := [s for s in candidates_by_role["ptv"] if s not in candidates_by_role[role]]:
            candidates_by_role["ptv"] = primary
        elif candidates_by_role["ptv"]:  # the only PTV is the primary one
            candidates_by_role[role] = []
    for role, candidates in candidates_by_role.items():
        if role == "ribs" and (ribs := _unite_single_ribs(unmapped, candidates)):
            candidates = [ribs]
        if role == "great_vessels":
            candidates = _unite_great_vessels(unmapped, candidates)
        if len(candidates) == 1:
            matched[role] = candidates[0]
        elif candidates:
            choices = ", ".join(_format_structure(structures, s) for s in candidates)
            message = (
                f"Several structures could be the {role}: {choices}. Choose one with {format_mapping(role)}."
            )
            diagnostics[role] = Diagnostic("role_ambiguous", "review", message)
    open_roles = [role for role in roles if role not in (*matched, *diagnostics)]
    _match_parts(unmapped, open_roles, matched, diagnostics)
    unreadable = [s for s in structures if s.is_unreadable]
    for role in (role for role in open_roles if role not in (*matched, *diagnostics)):
        if candidates := _find_candidates(unreadable, role, aliases.get(role, ()), allow_empty=True):
            message = (
                f"The contours of {format_names(candidates)} could not be read, so there is no {role}. "
                "Export them on the planning CT's axial slices."
            )
            diagnostics[role] = Diagnostic("role_unreadable", "review", message)
    for left, right, description in _find_swapped_sides(matched):
        if left in mapping or right in mapping:
            raise InputError(f"{description} Correct `mapping`.")
        message = f'{description} Choose with `mapping={{"{left}": "NAME", "{right}": "NAME"}}`.'
        for role in (left, right):
            if matched.pop(role, None):
                diagnostics[role] = Diagnostic("sides_swapped", "review", message)
    return RoleMatching(matched, diagnostics)


def list_parts(structures: Iterable[Structure]) -> list[Structure]:
    """Return the case's own structures among `structures`, with each union replaced by its parts."""
    return [part for structure in structures for part in structure.parts or [structure]]


def _may_share_structures(*roles: str) -> bool:
    return {*roles} <= {*TARGET_ROLES} or ("lungs" in roles and not {*roles}.isdisjoint(_LUNG_SIDES))


def _unite_single_ribs(structures: Sequence[Structure], candidates: list[Structure]) -> Structure | None:
    """Return the union of two or more single ribs, unless one of `candidates` is all the ribs."""
    named = [s for s in structures if _SINGLE_RIB.fullmatch(_normalize_name(s.name))]
    if len(named) < 2 or not set(candidates) <= set(named):
        return None
    ribs = [s for s in named if s.shape]
    return create_union(ribs) if ribs else None


def _unite_great_vessels(structures: Sequence[Structure], candidates: list[Structure]) -> list[Structure]:
    """Return the union of the single great vessels, unless one of `candidates` is all of them."""
    vessels = [s for s in structures if _GREAT_VESSEL.fullmatch(_normalize_name(s.name)) and s.shape]
    return [create_union(vessels)] if len(vessels) > 1 and set(candidates) <= set(vessels) else candidates


def _match_parts(
    structures: Sequence[Structure],
    roles: Sequence[str],
    matched: dict[str, Structure],
    diagnostics: dict[str, Diagnostic],
) -> None:
    """Add each of `roles` to `matched` if all its parts are there, or to `diagnostics` if only some are."""
    table = dict(_load_name_table()["parts"])
    if "lungs" in matched or "lungs" in diagnostics:
        table = {role: parts for role, parts in table.items() if role not in _LUNG_SIDES}
    elif matched.keys().isdisjoint(_LUNG_SIDES):
        table["lungs"] = [names for role in _LUNG_SIDES for names in table[role]]
    for role in (role for role in roles if role in table):
        matches = [
            [s for s in structures if _normalize_name(s.name) in map(_normalize_name, names) and s.shape]
            for names in table[role]
        ]
        parts = [part for candidates in matches for part in candidates]
        if all(len(candidates) == 1 for candidates in matches):
            matched[role] = create_union(parts)
        elif parts:
            unsettled = ", ".join(
                names[0] for names, c in zip(table[role], matches, strict=True) if len(c) != 1
            )
            message = (
                f"The {role} is contoured in parts, but not exactly once for {unsettled}. If the rest are the "
                f"whole organ, use {format_mapping(role, '+'.join(part.name for part in parts))}."
            )
            diagnostics[role] = Diagnostic("organ_parts_incomplete", "review", message)


def list_known_roles(protocol_roles: Iterable[str] = ()) -> list[str]:
    """Return the roles that have usual names, followed by `protocol_roles`."""
    return list(dict.fromkeys([*TARGET_ROLES, *_load_name_keys()[0], *protocol_roles]))


def _find_candidates(
    structures: Sequence[Structure], role: str, aliases: Sequence[str], *, allow_empty: bool = False
) -> list[Structure]:
    """Return the structures that match an alias of `role`, else a usual name, else a second choice."""
    usual, second_choice = _get_usual_keys(role), _load_name_keys()[1].get(role, set())
    is_secondary_target = role in _load_name_table()["secondary_targets"]
    alias_keys = {_normalize_name(alias) for alias in aliases}

    def get_unnumbered_key(structure: Structure) -> str:
        return _normalize_name(_NUMBER_SUFFIX.sub("", structure.name.strip()))

    for is_match in (
        lambda s: _normalize_name(s.name) in alias_keys,
        lambda s: role in _INNER_TARGET_ROLES and _normalize_name(s.name) == role,  # "CTV" beside "CTV_SV"
        lambda s: (
            get_unnumbered_key(s) in usual | alias_keys
            or (role in TARGET_ROLES and is_target_name(s.name, role))
            or (is_secondary_target and _normalize_name(_DOSE_SUFFIX.sub("", s.name)) in usual)
        ),
        lambda s: role == "body" and s.kind == "EXTERNAL",
        lambda s: get_unnumbered_key(s) in second_choice,
    ):
        if candidates := [s for s in structures if is_match(s) and (allow_empty or s.shape)]:
            return candidates
    return []


def _get_usual_keys(role: str) -> set[str]:
    if names := _load_name_table()["secondary_targets"].get(role):
        return {_normalize_name(name) for name in (role, *names)}
    if role in TARGET_ROLES or role in _load_name_keys()[0]:
        return _load_name_keys()[0].get(role, set())
    base, _, side = role.rpartition("_")  # a role that a protocol defines matches its own name
    return _add_side([base], side) if side in _load_name_table()["sides"] else {_normalize_name(role)}


def resembles_role(name: str, role: str) -> bool:
    """Return whether consecutive words of `name` are a usual name of `role`, as in "Cord_PRV" or "Rib 5"."""
    words = re.findall(r"[^\W\d_]+", fold_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))[:_MAX_WORD_COUNT]
    runs = {"".join(words[first:last]) for last in range(len(words) + 1) for first in range(last)}
    base, _, side = role.rpartition("_")
    ambiguous = (
        _add_side(_load_name_table()["ambiguous_paired"].get(base, []), side)
        if side in _load_name_table()["sides"]
        else set()
    )
    return not runs.isdisjoint(_get_usual_keys(role) | _load_name_keys()[1].get(role, set()) | ambiguous)


def _find_named_structures(structures: Sequence[Structure], name: str) -> list[Structure]:
    return (
        [s for s in structures if s.name == name]
        or [s for number, s in enumerate(structures, 1) if name.strip() == f"#{number}"]
        or [s for s in structures if fold_name(s.name).strip() == fold_name(name).strip()]
    )


def _find_mapped_structure(structures: Sequence[Structure], role: str, name: str) -> Structure:
    """Return the structure that `name` selects, or the union of those that it joins with "+"."""
    if "+" in name and (ribs := role == "ribs" and _unite_single_ribs(structures, [])) and ribs.name == name:
        return ribs  # its name, as stored in a result, does not list every part
    words, parts = name.split("+"), []
    while words:
        # The longest run of words that is a structure's own name wins, as in "PTV+5".
        counts = range(min(len(words), _MAX_WORD_COUNT), 0, -1)
        count = next((n for n in counts if _find_named_structures(structures, "+".join(words[:n]))), 1)
        parts.append(_find_single_structure(structures, role, "+".join(words[:count])))
        del words[:count]
    return create_union(list(dict.fromkeys(parts)))


def _find_single_structure(structures: Sequence[Structure], role: str, name: str) -> Structure:
    candidates = _find_named_structures(structures, name)
    if len(candidates) != 1:
        problem = (
            "several structures have that name. Give a number, as in #2"
            if candidates
            else "there is none such"
        )
        choices = ", ".join(_format_structure(structures, s) for s in candidates or structures)
        raise InputError(f"{format_mapping(role, name)}: {problem}. Structures: {choices}.")
    if not candidates[0].shape:
        raise InputError(f"{format_mapping(role, name)}: that structure has no volume. Choose another.")
    return candidates[0]


def _format_structure(structures: Sequence[Structure], structure: Structure) -> str:
    is_duplicate = sum(s.name == structure.name for s in structures) > 1
    return f"'{structure.name}'" + (f" (#{structures.index(structure) + 1})" if is_duplicate else "")


def _find_swapped_sides(matched: Mapping[str, Structure]) -> list[tuple[str, str, str]]:
    """Return the paired roles whose names contradict the geometry, in which x increases to the patient's left."""
    swapped = []
    for base in dict.fromkeys(role[:-2] for role in matched if role.endswith(("_l", "_r"))):
        left, right = matched.get(f"{base}_l"), matched.get(f"{base}_r")
        on_left, on_right = left or matched.get("body"), right or matched.get("body")
        if on_left and on_right and on_left.shape.centre_mm[0] < on_right.shape.centre_mm[0]:
            description = (
                f"'{on_left.name}' lies to the patient's right of '{on_right.name}', against their names."
            )
            swapped.append((f"{base}_l", f"{base}_r", description))
    return swapped


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", fold_name(name))


@cache
def _load_name_table() -> dict[str, dict[str, list[Any]]]:
    return tomllib.loads(files(__package__).joinpath("roles.toml").read_text("utf-8"))


def _add_side(names: Sequence[str], side: str) -> set[str]:
    """Return the keys of `names` with a word for `side` before or after them."""
    pairs = [
        (name, word)
        for name in map(_normalize_name, names)
        for word in map(_normalize_name, _load_name_table()["sides"][side])
    ]
    return {name + word for name, word in pairs} | {word + name for name, word in pairs}


@cache
def _load_name_keys() -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """Return the keys of each role's usual names, and of its second choices."""
    table = _load_name_table()
    usual = {role: {_normalize_name(name) for name in names} for role, names in table["single"].items()}
    for base, names in table["paired"].items():
        usual |= {f"{base}_{side}": _add_side(names, side) for side in table["sides"]}
    return usual, {
        role: {_normalize_name(name) for name in names} for role, names in table["second_choice"].items()
    }
