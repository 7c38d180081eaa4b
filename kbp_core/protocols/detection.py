"""Detection of the bundled protocol that fits a case."""

from collections.abc import Mapping

from kbp_core.domain.case import Case
from kbp_core.domain.roles import TARGET_ROLES
from kbp_core.errors import InputError
from kbp_core.protocols.loader import list_bundled_sites, load_bundled_protocol
from kbp_core.protocols.matching import format_mapping, format_names, match_roles
from kbp_core.protocols.schema import Protocol

# Prefixes of roles that are contoured for other sites too, such as the neck, the breast or the abdomen.
_UNSPECIFIC_ROLES = ("body", "skin", "trachea", "brachial_plexus", "chest_wall", "great_vessels", "bowel")


def detect_protocol(case: Case, mapping: Mapping[str, str] | None = None) -> Protocol:
    """Detect a case's site from its structures' names.

    Each matched organ that is specific to the site scores 1. If the case has all that a protocol needs, its
    required organs score 2, and it wins a tie.

    Parameters
    ----------
    case
        The case.
    mapping
        The user's structure names by role. These roles count as matched.

    Returns
    -------
    Protocol
        The default protocol of the site with the highest score.

    Raises
    ------
    InputError
        If no single site has the highest score.
    """
    protocols = [load_bundled_protocol(site) for site in list_bundled_sites()]
    scores = []
    for protocol in protocols:
        roles = {role for role in protocol.contoured_roles if not role.startswith(_UNSPECIFIC_ROLES)}
        matching = match_roles(case.structures, roles=roles, aliases=protocol.structures.aliases)
        matched_roles = roles & {*matching.structures, *matching.diagnostics, *(mapping or ())}
        is_usable = matched_roles >= {*protocol.structures.required} and not matched_roles.isdisjoint(
            protocol.structures.targets
        )
        organs = matched_roles - {*TARGET_ROLES, *protocol.structures.targets}
        scores.append((len(organs) + is_usable * len(organs & {*protocol.structures.required}), is_usable))
    if max(scores)[0] == 0 or scores.count(max(scores)) > 1:
        names = format_names(case.structures)
        raise InputError(
            f"{case.label}: its structures ({names}) do not show the site. "
            f"Use `site` ({', '.join(list_bundled_sites())}), and {format_mapping('ROLE')} for unusual names."
        )
    return protocols[scores.index(max(scores))]
