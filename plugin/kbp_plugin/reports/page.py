"""Rendering of HTML templates. All text is escaped, and figures are embedded."""

import base64
import io
import re
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
from markupsafe import Markup, escape

from kbp_core import __version__
from kbp_plugin import NOTICE
from kbp_plugin.reports.checksum import append_checksum

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kbp_core.geometry.grid import FloatArray


def render_template(template: str, **context: Any) -> str:
    """Render the file `template` of the templates directory with the variables `context`, and add its checksum."""
    html = _get_environment().get_template(template).render(notice=NOTICE, version=__version__, **context)
    return append_checksum(html.encode(errors="replace").decode())  # a file name need not be UTF-8


def render_svg(template: str, **context: Any) -> Markup:
    """Render the SVG `template` for inclusion in a page."""
    return Markup(_get_environment().get_template(template).render(**context))


def format_svg_path(lines: Iterable["FloatArray"]) -> str:
    """Return the path data of `lines`, each (n, 2) in pixels."""
    return "".join("M" + "%.1f %.1f " * len(line) % tuple(line.ravel().tolist()) for line in lines)


def embed_figure(figure: "Figure", title: str) -> Markup:
    """Return `figure` as an image element, at a resolution that suffices for print."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=150, pil_kwargs={"compress_level": 3})
    element = Markup('<img src="data:image/png;base64,{}" alt="{}">')
    return element.format(base64.b64encode(png.getvalue()).decode(), title)


def format_message(message: str) -> Markup:
    """Escape `message`, and mark up the parameters that it quotes in backticks as code.

    >>> str(format_message("<b> needs `grid_mm=4`."))
    '&lt;b&gt; needs <code>grid_mm=4</code>.'
    """
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(message))))


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kbp_plugin.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["message"] = format_message
    return environment
