"""Recognition of a target by its structure's name."""

import re
import unicodedata

# Marks of a planner's helper structure: "PTV_opt", "PTV+5", "PTV-Rectum", "PTV-03", "PTV 3mm".
_HELPER_PATTERN = re.compile(
    r"opt|ring|shell|eval|crop|prv|minus|plus|sub|exp|margin|overlap|ovl|hot|cold|old|copy|test|dvh|"
    r"rect|blad|[+&!]|-\s*[^\W\d]|-0|\d\s*[mc]m|.[cgip]tv"
)


def fold_name(name: str) -> str:
    """Return `name` case-folded and without diacritics."""
    return "".join(c for c in unicodedata.normalize("NFKD", name.casefold()) if not unicodedata.combining(c))


def is_target_name(name: str, role: str) -> bool:
    """Return whether `name` is that of a target of the kind `role`, and not of a helper derived from one."""
    name = fold_name(name).strip()
    return name.startswith(role) and not _HELPER_PATTERN.search(name)
