"""The trailing comment that identifies an HTML report as an unmodified output."""

import hashlib
import re

CHECKSUM_PREFIX = "\n<!-- matrad-kbp sha256 "


def append_checksum(html: str) -> str:
    """Return `html` followed by a comment with its SHA-256."""
    return f"{html}{CHECKSUM_PREFIX}{hash_text(html)} -->\n"


def hash_text(text: str) -> str:
    """Return the SHA-256 of `text` with normalised line endings."""
    return hashlib.sha256(re.sub(r"\r+\n?", "\n", text).encode()).hexdigest()
