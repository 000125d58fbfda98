"""Lays out captioned images and text as self-contained HTML. All of a panel's text is escaped here."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from PIL import Image

STYLE = """
.dali-mm {font: 14px/1.45 system-ui, sans-serif; color: #1d2530; background: #fff; padding: 4px 12px}
.dali-mm h2 {font-size: 18px; margin: 26px 0 2px}
.dali-mm h3 {font-size: 13px; margin: 12px 0 4px; overflow-wrap: anywhere}
.dali-mm p {margin: 2px 0 8px; color: #55606e; max-width: 60em}
.dali-mm .row {display: flex; flex-wrap: wrap; gap: 6px; align-items: flex-start}
.dali-mm figure {margin: 0; max-width: 100%}
.dali-mm img {display: block; max-width: 100%}
.dali-mm figcaption {font-size: 12px; color: #55606e; width: 0; min-width: 100%; overflow-wrap: anywhere}
.dali-mm pre {white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f6f8; color: inherit; margin: 0;
  padding: 8px; font-size: 12px; max-height: 24em; overflow-y: auto}
.dali-mm pre span {unicode-bidi: isolate}
.dali-mm .loss {background: #ffd9bf}
.dali-mm .control {color: #6741d9; font-weight: bold}
.dali-mm .slots {color: #1864ab; background: #d0ebff}
.dali-mm table {border-collapse: collapse; font-size: 12px}
.dali-mm td {padding: 0 16px 0 0; text-align: left}
"""


class Tile(NamedTuple):
    """An image with its caption."""

    caption: str
    image: Image.Image
    is_drawing: bool = False
    """Whether the image has lines and letters. JPEG would smear those, so such an image is saved as PNG."""


class Run(NamedTuple):
    """A piece of text and the CSS classes that style it."""

    text: str
    styles: tuple[str, ...] = ()


class Group(NamedTuple):
    """The images or the text that appear under one heading, such as those of one sample."""

    heading: str
    tiles: Sequence[Tile] = ()
    runs: Sequence[Run] = ()


@dataclass(frozen=True, slots=True)
class Panel:
    """The result of one visual check: a title, a note on how to read it, and groups of images or text."""

    title: str
    note: str
    groups: Sequence[Group]

    def html(self) -> str:
        """Returns the panel as an HTML section, without the style sheet."""
        groups = "".join(map(_group_html, self.groups)) or "<p>This batch has nothing to show here.</p>"
        return f"<section><h2>{escape(self.title)}</h2><p>{escape(self.note)}</p>{groups}</section>"

    def _repr_html_(self) -> str:
        """Returns the panel with its style sheet, for Jupyter to display."""
        return styled(self.html())

    def __repr__(self) -> str:
        """Returns a short description that gives only the title."""
        return f"Panel({self.title!r})"


def styled(html: str) -> str:
    """Returns the HTML wrapped in a container, together with the style sheet.

    The two ``*_ignore`` classes keep Jupyter from reading text between dollar signs as a formula.
    """
    return f'<style>{STYLE}</style><div class="dali-mm tex2jax_ignore mathjax_ignore">{html}</div>'


def limit_groups(groups: Sequence[Group], most: int, total: int) -> list[Group]:
    """Returns the first ``most`` groups, followed by a note if some of the ``total`` are not shown."""
    shown = list(groups[:most])
    if total > most:
        shown.append(Group(f"{total - most} more are not shown"))
    return shown


def _group_html(group: Group) -> str:
    tiles = "".join(map(_tile_html, group.tiles))
    runs = "".join(f'<span class="{" ".join(run.styles)}">{escape(run.text)}</span>' for run in group.runs)
    parts = (f"<h3>{escape(group.heading)}</h3>", f'<div class="row">{tiles}</div>', f"<pre>{runs}</pre>")
    return "".join(part for part, content in zip(parts, group, strict=True) if content)


def _tile_html(tile: Tile) -> str:
    file, image_format = io.BytesIO(), "png" if tile.is_drawing else "jpeg"
    tile.image.save(file, image_format, quality=85)
    source = f"data:image/{image_format};base64,{base64.b64encode(file.getvalue()).decode()}"
    caption = escape(tile.caption)
    return f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'
