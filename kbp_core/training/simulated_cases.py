"""The names of simulated cases, by which training tells them from clinical ones."""

import re

from kbp_core.runner.entry import Entry, get_case_name

_NAME_PATTERN = re.compile(r"simulated-[a-z-]+-\d+-\d{5}")


def format_simulated_name(site: str, seed: int, index: int) -> str:
    """Return the name of case `index` in the simulated cohort of `site` and `seed`."""
    return f"simulated-{site}-{seed}-{index:05d}"


def is_simulated(entry: Entry) -> bool:
    """Return whether `entry` is a simulated case, also if it was copied to another directory."""
    return bool(_NAME_PATTERN.fullmatch(get_case_name(entry.paths[0].resolve())))
