"""Divides the rendered views of a batch into groups that an encoder can take together."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from dali_mm.core.pixels import GEOMETRY_CHANNELS, Pixels
from dali_mm.core.render import VIEWS, Render
from dali_mm.core.scene import SceneFacts, Views
from dali_mm.core.segments import Segment, ViewSegment
from dali_mm.core.step import Item
from dali_mm.formats.common.sequence import GridSegment, Indexes, length_of
from dali_mm.formats.common.views import view_cameras
from dali_mm.formats.transformers.entries import Samples, concatenated
from dali_mm.formats.transformers.family import VIDEOS
from dali_mm.formats.transformers.grid_family import VideoSegment
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap

BLANK = -1
"""The sample and the picture of a blank view."""


class View(NamedTuple):
    """A view with its place in the batch. A blank view has no render."""

    render: Render | None
    size: Size
    sequence: int
    segment: Segment
    """The segment of the picture or video that the view shows."""
    start: int
    """The index of that segment's first token, in the flattened batch."""
    frame: int = 0
    """The view's index among those of its segment."""
    sample: int = BLANK
    picture: int = BLANK
    facts: SceneFacts | None = None

    @property
    def is_of_video(self) -> bool:
        """Whether the model gets the view's image among its videos."""
        return getattr(self.segment, "output", None) == VIDEOS


class Group(NamedTuple):
    """Consecutive views of one sample and size, with their tensors by name."""

    views: list[View]
    tensors: dict[str, torch.Tensor]


def views_of(
    items: Sequence[Item],
    sequences: Sequence[Samples],
    length: int,
    blanks: Sequence[Any],
    blank_size: Size,
    *,
    pads_left: bool,
) -> Iterator[View]:
    """Yields the views of the items, whose other segments lie in ``sequences`` of that padded ``length``."""
    planned = _planned(items)
    for number, samples in enumerate(sequences):
        segments = concatenated(samples)
        start = number * length + (length - length_of(segments) if pads_left else 0)
        for segment in segments:
            if segment.renders:
                renders, sample, picture, facts = next(planned)
                for frame, render in enumerate(renders):
                    own_facts = facts if render.geometry else None
                    yield View(render, render.size, number, segment, start, frame, sample, picture, own_facts)
            elif any(segment is blank for blank in blanks):
                yield View(None, blank_size, number, segment, start)
            start += segment.length


def _planned(items: Sequence[Item]) -> Iterator[tuple[Sequence[Render], int, int, SceneFacts | None]]:
    for sample, item in enumerate(items):
        geometry, picture = item.sample.geometry, -1
        for segment in item.segments:
            if type(segment) is ViewSegment:
                yield (
                    segment.renders,
                    sample,
                    picture,
                    geometry.facts if isinstance(geometry, Views) else None,
                )
            elif segment.renders:  # Some models have a segment for each few frames of a video.
                picture += not (isinstance(segment, VideoSegment) and segment.video is None)


def grouped(views: Iterator[View], pixels: Pixels, dtype: torch.dtype, device: torch.device) -> list[Group]:
    """Returns the groups. Their tensors share the memory of ``pixels``."""
    flat = {name: pixels[name].flatten() for name in (VIEWS, *GEOMETRY_CHANNELS) if name in pixels}
    taken, groups = dict.fromkeys(flat, 0), []

    def take(name: str, *shape: int) -> torch.Tensor:
        start, taken[name] = taken[name], taken[name] + math.prod(shape)
        return flat[name][start : taken[name]].view(shape).to(device)

    def key(view: View) -> tuple[Any, ...]:
        is_frame = bool(view.render and view.segment.renders[0].is_video_frame)
        return view.sequence, view.sample, view.size, is_frame, view.facts

    for _, run in groupby(views, key):
        own = list(run)
        count, (width, height) = len(own), own[0].size
        if own[0].render is None:
            tensors = {VIEWS: torch.zeros(count, 3, height, width, dtype=dtype, device=device)}
        else:
            tensors = {VIEWS: take(VIEWS, count, 3, height, width)}
        for name, channels in GEOMETRY_CHANNELS.items() if own[0].facts else ():
            if name in flat:
                tensors[name] = take(name, count, height, width, *channels)
        groups.append(Group(own, tensors))
    return groups


def described(group: Group, patch: int, device: torch.device) -> dict[str, Any]:
    """Returns a group as ``batch.views`` has it."""
    views, tensors = group
    first, maps = views[0], dict(tensors)
    arrays: dict[str, Any] = {"pictures": np.array([view.picture for view in views])}
    if isinstance(first.segment, GridSegment):
        arrays["tokens"] = np.stack([_tokens(view, patch) for view in views])
    entries: dict[str, Any] = {"images": maps.pop(VIEWS), "sample": first.sample}
    if facts := first.facts:
        poses, intrinsics = view_cameras([view.render for view in views if view.render])
        if facts.has_intrinsics:
            arrays["intrinsics"] = intrinsics.astype(np.float32)
        if facts.has_poses:
            arrays["poses"] = poses.astype(np.float32)
        else:
            maps.pop("points", None)
        entries |= maps | {"is_metric": facts.is_metric}
    return entries | {key: torch.from_numpy(array).to(device) for key, array in arrays.items()}


def _tokens(view: View, patch: int) -> Indexes:
    """Returns the token that covers the centre of each of the view's patches, or -1 where none does."""
    segment = view.segment
    assert isinstance(segment, GridSegment)
    frames, rows, columns = segment.grid
    own = of_model = ViewMap.whole(view.size, view.size)
    if view.render:
        own, of_model = view.render.view, segment.renders[view.frame].view
    x, y = columns / (of_model.right - of_model.left), rows / (of_model.bottom - of_model.top)
    edges = (
        (own.left - of_model.left) * x,
        (own.top - of_model.top) * y,
        (own.right - of_model.left) * x,
        (own.bottom - of_model.top) * y,
    )
    row, column = ViewMap(*edges, Size(view.size.width // patch, view.size.height // patch)).nearest()
    step = view.frame * frames // max(1, len(segment.renders))
    tokens = view.start + 1 + (step * rows + row[:, None]) * columns + column
    return np.where((row[:, None] < rows) & (column < columns), tokens, -1)
