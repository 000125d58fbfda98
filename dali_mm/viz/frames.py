"""Shows each source image with its crop, beside the version of it that is in the batch."""

import io
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from dali_mm.core.batch import Batch
from dali_mm.core.render import VIEWS, Render
from dali_mm.core.sample import SampleId
from dali_mm.core.segments import Mark, Marks
from dali_mm.errors import DataError
from dali_mm.render.job_files import read_jobs
from dali_mm.viz.drawing import MISSING_COLOUR, TILE_HEIGHT, coloured, thumbnail
from dali_mm.viz.marks import with_marks
from dali_mm.viz.panel import Group, Panel, Tile, limit_groups
from dali_mm.viz.pixels import View, label, origin_of, pictures_of, plain_views_of, rasters_of, scenes_of

_EDGE_THRESHOLD = 0.04
"""The relative jump in depth above which a pixel counts as an edge."""
_HALF_MAGENTA = np.array((127, 0, 127), np.uint8)
_GOLDEN_RATIO = 0.618034
"""Steps of this size along a colour map keep the colours of consecutive labels far apart."""


def views(batch: Batch, most: int = 48) -> Panel:
    """Returns a panel with a row of images for each of the first ``most`` views.

    They are the source image with the crop marked, the view's colour, its depth, its mask, the depth edges
    drawn over the colour, and any further masks, labels and normals.
    """
    groups: list[Group] = []
    rasters = rasters_of(batch)
    for sample, scene in scenes_of(batch):
        valid_depths = np.concatenate([view.depth[view.mask][::16] for view in scene])
        near, far = np.percentile(valid_depths, (1, 99)).tolist() if len(valid_depths) else (0, 1)
        for view in scene[: max(0, most - len(groups))]:
            tiles = _view_tiles(view, near, far)
            tiles += [_raster_tile(name, values, view) for name, values in rasters[view.render].items()]
            groups.append(Group(f"{label(sample)}: {view.render.name}", tiles))
    for sample, render, colour in islice(plain_views_of(batch), max(0, most - len(groups))):
        groups.append(
            Group(label(sample), [_source_tile(render), Tile(f"view: {render.size}", thumbnail(colour))])
        )
    count = sum(render.output == VIEWS for render in origin_of(batch).step.renders)
    note = "Depth edges should follow the outlines in the colour image. If not, the two are misaligned."
    return Panel("Views", note, limit_groups(groups, most, count))


def pictures(batch: Batch, most: int = 48) -> Panel:
    """Returns a panel that shows each picture and video frame beside its source image.

    The pictures are rebuilt from the batch's patches. At most ``most`` are shown.
    """
    marks: dict[SampleId, list[Mark]] = {}
    for item in origin_of(batch).step.shown:
        marks[item.id] = [mark for part in item.segments if isinstance(part, Marks) for mark in part.marks]
    groups = []
    for sample, sample_pictures in groupby(islice(pictures_of(batch), most), lambda picture: picture[0]):
        pairs = (
            (_source_tile(render), _batch_tile(render, pixels, marks[sample]))
            for _, render, pixels in sample_pictures
        )
        groups.append(Group(label(sample), [tile for pair in pairs for tile in pair]))
    count = sum(render.patches is not None for render in origin_of(batch).step.renders)
    return Panel(
        "Pictures",
        "Each picture is rebuilt from the batch's patches and shown beside its source. Boxes and points in "
        "the sample's text are drawn in magenta, where the model takes them to be.",
        limit_groups(groups, most, count),
    )


def _batch_tile(render: Render, pixels: NDArray[np.uint8], sample_marks: Sequence[Mark]) -> Tile:
    """Returns a picture as the batch holds it, with those of its sample's marks that lie in it."""
    marks = [mark for mark in sample_marks if render in mark.renders]
    labels = ", ".join(dict.fromkeys(mark.label for mark in marks if mark.label))
    caption = f"in the batch: {render.size}" + (f"; marked: {labels:.200}" if labels else "")
    return Tile(caption, with_marks(thumbnail(pixels), render, marks), is_drawing=bool(marks))


def _view_tiles(view: View, near: float, far: float) -> list[Tile]:
    valid_depths = view.depth[view.mask]
    depth_range = f"{valid_depths.min():.2f} to {valid_depths.max():.2f}" if len(valid_depths) else "none"
    jitter = ", ".join(f"{adjust.name.lower()} {value:.2f}" for adjust, value in view.render.adjustments)
    return [
        _source_tile(view.render),
        Tile(
            f"view: {view.render.view.turned_size}, f = {view.intrinsics[0, 0]:.1f}; {jitter or 'no jitter'}",
            thumbnail(view.colour),
        ),
        Tile(
            f"depth: {depth_range}",
            thumbnail(coloured((view.depth - near) / max(far - near, 1e-9), view.mask)),
        ),
        Tile(
            f"mask: {view.mask.mean():.1%} true",
            thumbnail(view.mask.astype(np.uint8) * 200 + MISSING_COLOUR[0]),
        ),
        Tile("depth's edges on colour", thumbnail(_with_edges(view))),
    ]


def _raster_tile(name: str, values: NDArray[Any], view: View) -> Tile:
    """Returns a mask as a tint on the view's colour, and labels or normals as colours of their own."""
    if values.dtype == bool:
        tinted = np.where(values[..., None], view.colour // 2 + _HALF_MAGENTA, view.colour)
        return Tile(f"{name}: {values.mean():.1%} true", thumbnail(tinted))
    if values.ndim == 3:
        return Tile(name, thumbnail(np.rint(127.5 * (values + 1)).astype(np.uint8)))
    return Tile(name, thumbnail(coloured(values * _GOLDEN_RATIO % 1, values >= 0)))


def _with_edges(view: View) -> NDArray[np.uint8]:
    kernel = np.ones((5, 5), np.uint8)
    nearest = cv2.erode(np.where(view.mask, view.depth, 1e30).astype(np.float32), kernel)
    edges = cv2.dilate(view.depth.astype(np.float32), kernel) > (1 + _EDGE_THRESHOLD) * nearest
    return np.where(edges[..., None], np.array((255, 0, 255), np.uint8), view.colour)


def _source_tile(render: Render) -> Tile:
    """Returns the source image with its crop outlined, or a blank tile with the error if it is unreadable."""
    caption = f"source: {render.image.whole.size}, {render.image.blob.name.rpartition('/')[2]}"
    try:
        (job,) = read_jobs([replace(render, geometry=None)], True, "fixed graph")
    except DataError as error:
        return Tile(str(error), Image.new("RGB", (TILE_HEIGHT, TILE_HEIGHT), MISSING_COLOUR))
    image = thumbnail(
        job.data if job.is_decoded else Image.open(io.BytesIO(job.data.tobytes())).convert("RGB")
    )
    crop = render.image.crop
    view = render.view.shifted(crop.left, crop.top) if crop else render.view
    scale = np.tile(np.divide(image.size, render.image.whole.size), 2)
    box = np.rint(scale * (view.left, view.top, view.right, view.bottom)) - (0, 0, 1, 1)
    if box[2] >= box[0] and box[3] >= box[1]:
        ImageDraw.Draw(image).rectangle(box.tolist(), outline="#ffe600", width=2)
    return Tile(caption, image)
