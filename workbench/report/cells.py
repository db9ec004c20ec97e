"""A notebook's cells as HTML that needs no script: formulas become MathML, and pictures are embedded."""

import base64
import re
from collections.abc import Iterator
from html import escape, unescape
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import BeautifulSoup, Comment
from latex2mathml.converter import convert
from markupsafe import Markup
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from pygments import formatters, highlight, lexers

from workbench.redaction import redact_text

WIDE_PIXELS = 750
_LINK_TARGET = re.compile(r"(\]\([^)\n]*\)|<img\b[^<>]*>)")
_SVG_TEXT = re.compile(r"(?<=>)[^<>]+(?=</(?:text|tspan|title|desc)>)|(?<=<!--)[^<>]+(?=-->)")
_CODE = formatters.HtmlFormatter()
CODE_STYLE = Markup(_CODE.get_style_defs(".highlight"))  # type: ignore[no-untyped-call]


class Cell(NamedTuple):
    kind: str  # "text", "output" or "conclusion"
    code: Markup
    html: Markup


def render(cell: Any, folder: Path) -> Cell:
    if cell.cell_type == "code":
        kind, code = "output", highlight(redact_text(cell.source), lexers.PythonLexer(), _CODE)
        html = "".join(_output(output, folder) for output in _joined(cell.outputs))
    else:
        kind, code, html = "text", "", _markdown(cell.source, folder, cell.get("attachments"))
    return Cell(
        "conclusion" if "conclusion" in cell.metadata.get("tags", ()) else kind, Markup(code), _sanitize_html(html)
    )


def _joined(outputs: list[Any]) -> Iterator[Any]:
    """Printed text arrives in pieces. Only neighbours are joined, so that it keeps its place among the displays."""
    for stream, group in groupby(outputs, lambda output: output.get("name")):
        pieces = list(group)
        yield from [{"text": "".join(piece.text for piece in pieces)}] if stream else pieces


def _output(output: Any, folder: Path) -> str:
    data = output.get("data", {})
    if "text/html" in data:
        return str(data["text/html"])
    for kind in ("text/markdown", "text/latex"):
        if kind in data:
            return _markdown(data[kind], folder)
    for kind in ("image/png", "image/jpeg", "image/svg+xml"):
        if kind in data:
            picture = _redact_svg(data[kind]).encode() if kind.endswith("xml") else base64.b64decode(data[kind])
            wide = "wide" * (kind == "image/png" and int.from_bytes(picture[16:20]) > WIDE_PIXELS)
            return f'<img alt="plot" class="{wide}" src="data:{kind};base64,{base64.b64encode(picture).decode()}">'
    text = data.get("text/plain") or output.get("text") or "\n".join(output.get("traceback", ()))
    text = re.sub(r"(?m)^.*\r(?!\n)|\x1b\[[\d;]*[A-Za-z]", "", text)  # a progress bar's earlier states, and colours
    return f"<pre>{escape(text)}</pre>" if text.strip() else ""


def _markdown(text: str, folder: Path, attachments: Any = None) -> str:
    renderer = _Renderer(False, embed_images=True, exclude_anchor_links=True, path=str(folder), attachments=attachments)
    # Rendering consumes the backslashes of Windows paths, so redact first. Images still need their paths.
    parts = _LINK_TARGET.split(text)
    parts[::2] = map(redact_text, parts[::2])
    return MarkdownWithMath(renderer).render("".join(parts))


def _redact_svg(svg: str) -> str:
    """Only text and comments are redacted: attributes hold geometry and base64."""
    return _SVG_TEXT.sub(lambda match: escape(redact_text(unescape(match[0])), quote=False), svg)


class _Renderer(IPythonRenderer):
    def inline_math(self, body: str) -> str:
        return _mathml(body, "inline")

    def block_math(self, body: str) -> str:
        return _mathml(body, "block")

    def latex_environment(self, name: str, body: str) -> str:
        return _mathml(f"\\begin{{{name}}}{body}\\end{{{name}}}", "block")


def _mathml(latex: str, display: str) -> str:
    try:
        return str(convert(latex, display=display))
    except Exception:  # its errors have no common base, and one formula should not cost the page
        return f"<code>{escape(latex)}</code>"


def _sanitize_html(html: str) -> Markup:
    """Drop what would run or be fetched, point links to notebooks at their pages, and redact text and attributes."""
    tree = BeautifulSoup(html, "html.parser")
    for tag in tree.select("script, iframe, link, meta, base, object, embed"):
        tag.decompose()
    for tag in tree.select("img:not([src^='data:'])"):
        tag.replace_with(str(tag.get("alt", "")))
    for tag in tree.select("a[href]:not([href^='http']):not([href^='#'])"):
        if found := re.fullmatch(r"(?:\./)?([^/:]+)\.ipynb(#.*)?", str(tag["href"])):
            tag["href"] = f"{found[1]}.html"
        else:
            tag.unwrap()
    for tag in tree.select("pre, code"):  # syntax highlighting splits a path into several elements
        if (redacted := redact_text(tag.text)) != tag.text:
            tag.string = redacted
    for text in tree.find_all(string=True):
        if isinstance(text, Comment):
            text.extract()
        else:
            text.replace_with(type(text)(redact_text(text)))
    for tag in tree.find_all(True):
        for name, value in tag.attrs.items():
            if isinstance(value, str) and not value.startswith("data:"):
                tag[name] = redact_text(value)
    return Markup(str(tree))
