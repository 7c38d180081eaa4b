"""A table of text, which the terminal, the reports and the panel can each draw."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it holds only numbers, and is therefore right-aligned."""
        number_pattern = re.compile(r"([≥≤<>] )?-?[\d.,e+-]*( \S+| of [\d.]+)?|no structure")
        return [all(number_pattern.fullmatch(row[i]) for row in self.rows) for i in range(len(self.headings))]
