"""Reports that consist of a sequence of tables, figures and paragraphs."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kbp_plugin.reports.page import embed_figure, render_template
from kbp_plugin.reports.table import Table


class Picture(NamedTuple):
    title: str
    figure: Figure
    caption: str = ""


Block = Table | Picture | str


def create_subplots(
    count: int, *, column_count: int = 3, height_in: float = 3.0
) -> tuple[Figure, list[Axes]]:
    """Create a figure of the page's width with `count` axes, in rows of `height_in`."""
    column_count = min(column_count, count)
    row_count = -(-count // column_count)
    figure = Figure(figsize=(10, height_in * row_count), layout="constrained")
    axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]
    for subplot in axes:
        subplot.grid(color="#e8e8e8")
        subplot.set_axisbelow(True)
        subplot.spines[["top", "right"]].set_visible(False)
    return figure, axes


def render_blocks(
    title: str, headline: str, warnings: tuple[str, Sequence[str]], blocks: Sequence[Block]
) -> str:
    """Render `blocks` as HTML. `warnings` are the heading and the lines of a highlighted box at the top."""
    parts = [
        ("picture", (block.title, embed_figure(block.figure, block.title), block.caption))
        if isinstance(block, Picture)
        else ("text" if isinstance(block, str) else "table", block)
        for block in blocks
    ]
    return render_template("blocks.html", title=title, headline=headline, warnings=warnings, parts=parts)
