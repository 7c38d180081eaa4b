"""Selection of the bundled protocol for a case's course and targets."""

from collections.abc import Callable, Collection, Mapping

from kbp_core.domain.case import Case
from kbp_core.domain.prescription import Prescription
from kbp_core.domain.target_names import is_target_name
from kbp_core.protocols.format_v1 import compute_protocol_cache_key, replace_keys
from kbp_core.protocols.loader import list_site_protocols, load_bundled_protocol, load_released_protocols
from kbp_core.protocols.matching import match_roles
from kbp_core.protocols.schema import Protocol

NODAL_ROLE = "ptv_nodes"


def select_protocol(
    case: Case,
    default: Protocol,
    *,
    prescription: Prescription | None = None,
    default_prescription: Prescription | None = None,
    mapping: Mapping[str, str] | None = None,
    target_names: Collection[str] = (),
) -> Protocol:
    """Select the bundled protocol of `default`'s site for a case's course, with nodes if it has a nodal PTV.

    Parameters
    ----------
    case
        The case. Its plan states the course only if it has both a dose and a fraction count.
    default
        The site's default protocol, or the one that a model stores. A user's own is returned unchanged.
    prescription
        The user's course, which overrides the case's.
    default_prescription
        The course where neither the user nor the case states one. By default that of `default`.
    mapping
        The user's structure names by role.
    target_names
        The roles and structure names to which the user has given a dose.

    Returns
    -------
    Protocol
        The protocol. If the library has none for the course, it is for the course of `default`.
    """
    bundled = default if default.id else _find_bundled_equivalent(default)
    if bundled is None:
        return default
    plan = case.plan
    matches_course: Callable[[Prescription], bool]
    if prescription is None and plan and plan.prescription_gy and plan.fractions:
        matches_course = plan.matches_prescription
    else:
        matches_course = (prescription or default_prescription or default.prescription).__eq__
    has_nodes = default.site == "prostate" and (
        NODAL_ROLE in target_names or _has_nodal_target(case, mapping or {})
    )
    if not matches_course(bundled.prescription) or _has_nodal_role(bundled) != has_nodes:
        protocols = _list_selectable_protocols(default.site)
        candidates = [p for p in protocols if matches_course(p.prescription)] or [
            p for p in protocols if p.prescription == default.prescription
        ]
        bundled = min(candidates, key=lambda p: _has_nodal_role(p) != has_nodes)
    return replace_keys(bundled, **default.resolution)


def _find_bundled_equivalent(protocol: Protocol) -> Protocol | None:
    """Return today's version of the bundled protocol that `protocol` is a copy of, or None if it is a user's own.

    A model stores such a copy, from this release or from 0.2.0, at the resolution that it was trained with.
    """
    cache_key = compute_protocol_cache_key(protocol)
    for candidate in (*_list_selectable_protocols(protocol.site), *load_released_protocols()):
        if compute_protocol_cache_key(replace_keys(candidate, **protocol.resolution)) == cache_key:
            return load_bundled_protocol(str(candidate.id))
    return None


def _list_selectable_protocols(site: str) -> list[Protocol]:
    """Return the site's bundled protocols, except those that ignore their goals."""
    return [protocol for protocol in list_site_protocols(site) if protocol.solver.goal_driven is not False]


def _has_nodal_role(protocol: Protocol) -> bool:
    return NODAL_ROLE in protocol.structures.targets


def _has_nodal_target(case: Case, mapping: Mapping[str, str]) -> bool:
    """Return whether the case has a nodal PTV besides its primary one."""
    if NODAL_ROLE in mapping:
        return bool(mapping[NODAL_ROLE])
    if "ptv" not in mapping and sum(is_target_name(s.name, "ptv") for s in case.structures) < 2:
        return False
    primary = {"ptv": mapping["ptv"]} if "ptv" in mapping else {}
    matching = match_roles(case.structures, roles=[NODAL_ROLE], mapping=primary)
    return NODAL_ROLE in {*matching.structures, *matching.diagnostics}
