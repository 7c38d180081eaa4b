"""The `Site` implementation for each site name."""

from kbp_core.protocols.schema import Protocol
from kbp_core.sites.generic.site import GenericSite
from kbp_core.sites.lung.site import LungSite
from kbp_core.sites.prostate.site import ProstateSite
from kbp_core.sites.site import Site

_SITES: dict[str, Site] = {"prostate": ProstateSite(), "lung": LungSite()}


def get_site(protocol: Protocol) -> Site:
    """Return the implementation registered for `protocol.site`, or the generic one."""
    return _SITES.get(protocol.site) or GenericSite()
