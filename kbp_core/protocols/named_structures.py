"""Structures that a user's goals and targets name, and the roles that they get."""

import re
from collections.abc import Mapping, Sequence

from kbp_core.domain.case import Case, Structure
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.domain.target_names import fold_name
from kbp_core.errors import InputError
from kbp_core.protocols.matching import list_known_roles, list_parts, match_roles
from kbp_core.protocols.schema import Protocol
from kbp_core.protocols.unions import create_union, format_structure_numbers


def find_named_structure(structures: Sequence[Structure], name: str) -> Structure | None:
    """Return the non-empty structure called `name`, or numbered as in "#3", or the union "A+B", or None.

    Letter case, accents, spaces and underscores count only where they distinguish two structures.
    Raises `InputError` if several structures fit.
    """
    candidates = (
        [s for s in structures if s.name == name]
        or [s for number, s in enumerate(structures, 1) if name.strip() == f"#{number}"]
        or [s for s in structures if _fold(s.name) == _fold(name)]
    )
    if not candidates and "+" in name:
        parts = [find_named_structure(structures, part) for part in name.split("+")]
        return create_union(list(dict.fromkeys(filter(None, parts)))) if all(parts) else None
    candidates = [structure for structure in candidates if structure.shape]
    if len(candidates) > 1:
        choices = ", ".join(f"{format_structure_numbers(structures, s)} ('{s.name}')" for s in candidates)
        raise InputError(f"Several structures are named '{name}'. Give one's number instead: {choices}.")
    return next(iter(candidates), None)


class RoleAssigner:
    """Finds the role for each name of a structure or a role, and collects the roles that the protocol lacks.

    Attributes
    ----------
    structures
        The contoured structure of each role so far.
    named
        The roles that are bound to a structure's name, for the protocol's key `named`.
    added_roles
        The roles that the protocol lacks.
    """

    def __init__(self, case: Case, protocol: Protocol, mapping: Mapping[str, str]) -> None:
        self.case, self.protocol, self.mapping = case, protocol, mapping
        self.named, self.added_roles = dict(protocol.structures.named), list[str]()
        self._known_roles = list_known_roles(protocol.contoured_roles)
        self._usual_structures = self._match_roles(self._known_roles)
        self.structures = {
            role: structure
            for role, structure in self._match_roles(protocol.contoured_roles).items()
            if role in protocol.contoured_roles and role not in self.named
        }
        for role, name in self.named.items():
            self.bind(role, name)

    def _match_roles(self, roles: Sequence[str]) -> Mapping[str, Structure]:
        aliases = self.protocol.structures.aliases
        return match_roles(
            self.case.structures, roles=roles, aliases=aliases, mapping=self.mapping
        ).structures

    def get_role_key(self, name: str) -> str | None:
        """Return the role that `name` spells, unless it means a structure."""
        roles = {*self._known_roles, *self.protocol.structures.derived}
        if any(structure.name == name for structure in self.case.structures):
            return None
        if name in roles:
            return name
        if find_named_structure(self.case.structures, name):
            return None
        return next((role for role in roles if _fold(role) == _fold(name)), None)

    def find_structure(self, name: str) -> Structure | None:
        """Return the contoured structure that `name` means, as a role or as a name."""
        if role := self.get_role_key(name):
            return self.structures.get(role) or self._usual_structures.get(role)
        return find_named_structure(self.case.structures, name)

    def list_roles(self, structure: Structure) -> list[str]:
        """Return the roles that `structure` has so far."""
        return [role for role, other in self.structures.items() if _is_same(other, structure)]

    def bind(self, role: str, name: str) -> None:
        """Give `role` to the structure `name`, in place of any that was matched."""
        self.named[role] = name
        if structure := find_named_structure(self.case.structures, name):
            self.structures[role] = structure

    def assign_role(self, name: str, *, as_drawn: bool) -> str:
        """Return the role for `name`, adding one if needed.

        With `as_drawn`, a structure's name never gets a role that the protocol redefines, as it does the lungs.
        """
        structure, derived = self.find_structure(name), self.protocol.structures.derived
        taken_roles = {*self.protocol.contoured_roles, *self.protocol.derivation_rules, *self.added_roles}
        if role := self.get_role_key(name):
            if role not in taken_roles:
                self.added_roles.append(role)
                self.structures |= {role: structure} if structure else {}
            return role
        roles = self.list_roles(structure) if structure else [r for r in self.named if self.named[r] == name]
        if roles := [role for role in roles if not (as_drawn and role in derived)]:
            return roles[0]
        usual_roles = [
            role
            for role, other in self._usual_structures.items()
            if structure and _is_same(other, structure) and not role.startswith(TARGET_ROLES)
        ]
        stem = re.sub(r"^kbp_|^$", "structure_", re.sub(r"\W+", "_", fold_name(name)).strip("_"))
        is_reserved = stem in self._known_roles and not (
            structure and _is_same(self._usual_structures.get(stem), structure)
        )
        candidates = [*usual_roles, *([] if is_reserved else [stem]), f"{stem}_as_drawn"]
        candidates += [f"{stem}_{number}" for number in range(2, len(taken_roles) + 3)]
        role = next(role for role in candidates if role not in taken_roles)
        self.added_roles.append(role)
        self.bind(role, name)
        return role


def _fold(name: str) -> str:
    return re.sub(r"[\s_]", "", fold_name(name)).replace("’", "'")


def _is_same(first: Structure | None, second: Structure) -> bool:
    """Compare by parts, as each matching creates its own unions."""
    return first is not None and {*list_parts([first])} == {*list_parts([second])}
