"""The class of every command, which validates repeated flags."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand, TyperOption

from kbp_core.errors import InputError


class StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which the parser would silently keep the last value.

    An option whose values can be merged is declared as a list. Repeating a flag changes nothing.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                raise InputError(
                    f"{option.opts[0]} is given {count} times, but takes one value. Give it once."
                )
        return super().parse_args(ctx, args)
