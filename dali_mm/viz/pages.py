"""All pictures of a batch on one page, and the few with which a batch displays itself."""

from html import escape
from typing import Any

import torch

from dali_mm.core.batch import Batch
from dali_mm.viz.clouds import cloud
from dali_mm.viz.frames import pictures, views
from dali_mm.viz.panel import styled
from dali_mm.viz.sequence import attention, rope, strip, text
from dali_mm.viz.warps import warp

_NOTHING_ELSE = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(batch: Batch, title: str = "A batch") -> str:
    """A whole HTML document, which has no script and fetches nothing."""
    panels = (draw(batch) for draw in (warp, cloud, strip, rope, attention, views, pictures, text))
    body = "".join(panel.html() for panel in panels if panel.groups)
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_NOTHING_ELSE}">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
        f"{styled(f'<h1>{escape(title)}</h1>{_keys(batch)}{body}')}</html>"
    )


def summary(batch: Batch) -> str:
    panels = (strip(batch, 2), views(batch, 3), pictures(batch, 4))
    return styled(_keys(batch) + "".join(panel.html() for panel in panels if panel.groups))


def _keys(batch: Batch) -> str:
    rows = "".join(
        f"<tr><td>{escape(str(k))}</td><td>{escape(_shape(v))}</td></tr>" for k, v in batch.items()
    )
    heading = f"Samples: {len(batch.samples)}; keys: {len(batch)}"
    return f"<details><summary>{heading}</summary><table>{rows}</table></details>"


def _shape(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a list of {len(value)}" if isinstance(value, list) else f"{value!r:.80}"
