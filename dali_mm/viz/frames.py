"""Each source frame with its crop, beside what the batch made of it."""

import io
from dataclasses import replace
from itertools import groupby, islice

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dali_mm.core.batch import Batch
from dali_mm.core.render import Render
from dali_mm.errors import DataError
from dali_mm.render.jobs import read_jobs
from dali_mm.viz.drawing import MISSING, TILE_HEIGHT, coloured, small
from dali_mm.viz.panel import Group, Panel, Tile, first
from dali_mm.viz.pixels import View, label, origin_of, pictures_of, scenes_of

_EDGE = 0.04
"""A step in depth, as a share of it, that counts as an edge."""


def views(batch: Batch, most: int = 48) -> Panel:
    """For each view: its source with the crop, its colour, depth and mask, and depth's edges on colour."""
    groups: list[Group] = []
    for sample, scene in scenes_of(batch):
        known = np.concatenate([view.depth[view.mask][::16] for view in scene])
        near, far = np.percentile(known, (1, 99)).tolist() if len(known) else (0, 1)
        for view in scene[: max(0, most - len(groups))]:
            groups.append(Group(f"{label(sample)}: {view.render.name}", _view_tiles(view, near, far)))
    count = sum(render.geometry is not None for render in origin_of(batch).step.renders)
    note = "Depth's edges should follow the outlines in the colour. If not, the two are not registered."
    return Panel("Views", note, first(groups, most, count))


def pictures(batch: Batch, most: int = 48) -> Panel:
    """Each picture and video frame beside its source, rebuilt from the batch's patches."""
    groups = []
    for sample, own in groupby(islice(pictures_of(batch), most), lambda picture: picture[0]):
        pairs = (
            (_source(render), Tile(f"in the batch: {render.view.size}", small(pixels)))
            for _, render, pixels in own
        )
        groups.append(Group(label(sample), [tile for pair in pairs for tile in pair]))
    count = sum(render.patches is not None for render in origin_of(batch).step.renders)
    return Panel(
        "Pictures", "Rebuilt from the batch's patches, beside their sources.", first(groups, most, count)
    )


def _view_tiles(view: View, near: float, far: float) -> list[Tile]:
    known = view.depth[view.mask]
    span = f"{known.min():.2f} to {known.max():.2f}" if len(known) else "none"
    jitter = ", ".join(f"{adjust.name.lower()} {value:.2f}" for adjust, value in view.render.jitter)
    return [
        _source(view.render),
        Tile(
            f"view: {view.render.view.turned_size}, f = {view.k[0, 0]:.1f}; {jitter or 'no jitter'}",
            small(view.colour),
        ),
        Tile(f"depth: {span}", small(coloured((view.depth - near) / max(far - near, 1e-9), view.mask))),
        Tile(f"mask: {view.mask.mean():.1%} true", small(view.mask.astype(np.uint8) * 200 + MISSING[0])),
        Tile("depth's edges on colour", small(_with_edges(view))),
    ]


def _with_edges(view: View) -> NDArray[np.uint8]:
    around = np.ones((5, 5), np.uint8)
    nearest = cv2.erode(np.where(view.mask, view.depth, 1e30).astype(np.float32), around)
    edges = cv2.dilate(view.depth.astype(np.float32), around) > (1 + _EDGE) * nearest
    return np.where(edges[..., None], np.array((255, 0, 255), np.uint8), view.colour)


def _source(render: Render) -> Tile:
    caption = f"source: {render.image.size}, {render.image.blob.name.rpartition('/')[2]}"
    try:
        (job,) = read_jobs([replace(render, geometry=None)], accept_truncated=True)
    except DataError as error:
        return Tile(str(error), Image.new("RGB", (TILE_HEIGHT, TILE_HEIGHT), MISSING))
    with Image.open(io.BytesIO(job.encoded.tobytes())) as file:
        image, view = small(file.convert("RGB")), render.view
    scale = np.tile(np.divide(image.size, render.image.size), 2)
    box = np.rint(scale * (view.left, view.top, view.right, view.bottom)) - (0, 0, 1, 1)
    if box[2] >= box[0] and box[3] >= box[1]:
        ImageDraw.Draw(image).rectangle(box.tolist(), outline="#ffe600", width=2)
    return Tile(caption, image)
