"""Reports that open with a conclusion, and group their tables, figures and paragraphs in sections."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kbp_core.diagnostics import Diagnostic, get_notes, get_review_reasons
from kbp_plugin.reports.blocks import Block, Picture
from kbp_plugin.reports.page import embed_figure, render_template

ConclusionStyle = Literal["good", "bad", "uncertain", "neutral"]


class Conclusion(NamedTuple):
    text: str
    style: ConclusionStyle = "neutral"


class Section(NamedTuple):
    """Blocks under a heading, which may be empty. A section without content is omitted."""

    heading: str
    blocks: Sequence[Block]


def render_sections(
    title: str,
    conclusion: Conclusion,
    introduction: Sequence[str],
    diagnostics: Sequence[Diagnostic],
    sections: Sequence[Section],
    *,
    evidence: Mapping[str, Any] | None = None,
) -> str:
    """Render a report as HTML. `evidence` is embedded for `read_evidence`."""
    rendered_sections = [
        (heading, [_prepare_block(block) for block in blocks if getattr(block, "rows", block)])
        for heading, blocks in sections
    ]
    return render_template(
        "sections.html",
        title=title,
        conclusion=conclusion,
        introduction=introduction,
        review_reasons=get_review_reasons(diagnostics),
        notes=get_notes(diagnostics),
        sections=[section for section in rendered_sections if section[1]],
        evidence=evidence,
    )


def _prepare_block(block: Block) -> tuple[str, object]:
    if isinstance(block, Picture):
        return "picture", (block.title, embed_figure(block.figure, block.title), block.caption)
    return "text" if isinstance(block, str) else "table", block
