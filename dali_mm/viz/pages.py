"""Builds the full HTML page of a batch, and the short summary that a batch shows in Jupyter."""

from html import escape
from typing import Any

import torch

from dali_mm.core.batch import Batch
from dali_mm.viz.clouds import cloud
from dali_mm.viz.frames import pictures, views
from dali_mm.viz.panel import styled
from dali_mm.viz.sequence import attention, rope, strip, text
from dali_mm.viz.warps import warp

_CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(batch: Batch, title: str = "A batch") -> str:
    """Returns a complete HTML document with all the visual checks that apply to the batch.

    The document contains no script and fetches nothing.
    """
    panels = (draw(batch) for draw in (warp, cloud, strip, rope, attention, views, pictures, text))
    body = "".join(panel.html() for panel in panels if panel.groups)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_CONTENT_POLICY}">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"{styled(f'<h1>{escape(title)}</h1>{_key_table(batch)}{body}')}</html>"
    )


def summary(batch: Batch) -> str:
    """Returns the HTML that a batch shows in Jupyter: its keys and a few sequences, views and pictures."""
    panels = (strip(batch, 2), views(batch, 3), pictures(batch, 4))
    return styled(_key_table(batch) + "".join(panel.html() for panel in panels if panel.groups))


def _key_table(batch: Batch) -> str:
    table_rows = "".join(
        f"<tr><td>{escape(str(key))}</td><td>{escape(_describe(value))}</td></tr>"
        for key, value in batch.items()
    )
    heading = f"Samples: {len(batch.samples)}; keys: {len(batch)}"
    return f"<details><summary>{heading}</summary><table>{table_rows}</table></details>"


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"{value!r:.80}"
