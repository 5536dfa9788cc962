"""The report's HTML: one page that holds its own images, and fits any width."""

import base64
import io
from collections.abc import Iterable, Mapping
from html import escape

from PIL import Image

LARGEST_PNG = 2**19
LARGEST_SIDE = 1120
"""Twice the widest figure."""
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1200px; margin: 2em auto; padding: 0 1em }
nav { display: flex; flex-wrap: wrap; gap: .2em 1.2em }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc } h3, p, figcaption { overflow-wrap: anywhere }
table { border-collapse: collapse } td, th { padding: .2em .8em; text-align: left; border-bottom: 1px solid #eee }
.wide { overflow-x: auto; max-width: 100% } .wide th:first-child { min-width: 7em }
.figures { display: flex; flex-wrap: wrap; gap: 1em } figure { margin: 0; width: 560px; max-width: 100% }
figure.grid, figure.head { width: 380px; box-sizing: border-box } img { width: 100% }
figure.head { padding: .3em .6em .6em; background: #f2f2f2 } .head div { display: flex; gap: .6em }
.head img { min-width: 0 } .grid img.whole, .pixels img.whole { image-rendering: pixelated }
figure:not(.chart) img { background: repeating-conic-gradient(#ddd 0 25%, #fff 0 50%) 0 0 / 12px 12px }
figcaption { font-weight: 600 } .key { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
tr:first-child th { white-space: nowrap }
"""


def image(description: str, png: bytes) -> str:
    """A large one is shrunk and compressed, or a run's grids would make a page of tens of megabytes."""
    kind, content = "png", png
    if len(png) > LARGEST_PNG:
        opened = Image.open(io.BytesIO(png))
        opened.thumbnail((LARGEST_SIDE, LARGEST_SIDE))
        opened.save(shrunk := io.BytesIO(), kind := "webp", quality=90)
        content = shrunk.getvalue()
    source = f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
    return f'<img alt="{escape(description)}" src="{source}" class="{"whole" if content is png else "shrunk"}">'


def figure(caption: str, png: bytes, kind: str = "chart") -> str:
    return f'<figure class="{kind}"><figcaption>{escape(caption)}</figcaption>{image(caption, png)}</figure>'


def figures(blocks: Iterable[str]) -> str:
    return f'<div class="figures">{"".join(blocks)}</div>'


def page(title: str, sections: Mapping[str, str]) -> str:
    """`sections` holds HTML, by heading."""
    links = "".join(f'<a href="#{heading.split()[0]}">{heading}</a>' for heading in sections)
    body = "".join(f'<h2 id="{heading.split()[0]}">{heading}</h2>{content}' for heading, content in sections.items())
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{STYLE}</style><h1>fastmcl report</h1><nav>{links}</nav>{body}</html>\n"
    )
