"""A Render with its files read, and what a renderer does with such jobs."""

import io
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.pixels import Pixels
from dali_mm.core.render import UNIT, Geometry, Render
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Size, as_pose
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.colour import read_colour
from dali_mm.media.depth import EncodedDepth, left_encoded, read_depth
from dali_mm.media.depth_files import Stored
from dali_mm.media.frame_cache import read_cached_frames
from dali_mm.media.video import read_frames
from dali_mm.storage.files import read_together

_FARTHEST_EDGE = 2**24
_BLANK_SIZE = Size(64, 64)

Refusals = dict[Render, DataError]
"""The Renders whose files the decoder refused."""


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    render: Render
    encoded: NDArray[np.uint8]
    """One array for all Renders of an image."""
    depth: Stored | EncodedDepth | None
    """Stored values [H, W] of the finished view, or the file that holds them."""

    def __post_init__(self) -> None:
        """DALI hangs on a region that is not finite, and crashes on one that misses the image."""
        view, image = self.render.view, self.render.image
        edges = view.left, view.top, view.right, view.bottom
        if not (all(abs(edge) < _FARTHEST_EDGE for edge in edges) and view.part_inside(image.size) > 0):
            raise DataError(f"{image.blob.name}: the region {edges} does not meet the {image.size} image")


def reading_groups(renders: Sequence[Render]) -> list[list[Render]]:
    """The frames of one video are read together, and so are the Renders of one image."""
    groups: dict[object, list[Render]] = {}
    for render in renders:
        groups.setdefault(render.image.blob if render.image.timestamp else render.image, []).append(render)
    return list(groups.values())


def read_jobs(
    group: Sequence[Render], accept_truncated: bool = False, leaves_depth: bool = False
) -> list[Job]:
    """Raises ``DataError`` for whatever the host can tell is wrong with the files.

    With ``leaves_depth``, depth that the operator graph can decode stays encoded.
    """
    image = group[0].image
    if image.timestamp:
        frames = (read_cached_frames if image.frame_cache else read_frames)(
            [render.image for render in group]
        )
        return [
            Job(render, np.frombuffer(data, np.uint8), None)
            for render, data in zip(group, frames, strict=True)
        ]
    maps = [r.geometry.depth.blob for r in group if r.geometry and r.geometry.depth]
    colour, *depths = read_together([image.blob, *maps[:1]])
    encoded, jobs = np.frombuffer(read_colour(image, accept_truncated, colour), np.uint8), []
    for render in group:
        depth: Stored | EncodedDepth | None = None
        if geometry := render.geometry:
            data = depths[0] if geometry.depth and geometry.depth.blob == maps[0] else None
            if leaves_depth and geometry.depth and data:
                depth = left_encoded(geometry.depth, geometry.view, data)
            depth = read_depth(geometry.depth, geometry.view, data) if depth is None else depth
        jobs.append(Job(render, encoded, depth))
    return jobs


def blank_job(size: Size) -> Job:
    """A black JPEG without depth, which serves as a view or as a picture."""
    view = ViewMap.whole(_BLANK_SIZE, size)
    geometry = Geometry(None, view, Camera(1, 1, 0, 0, size), as_pose(np.eye(4)))
    render = Render(ImageRef(Blob("a blank"), _BLANK_SIZE), view, "cubic", UNIT, geometry=geometry)
    return Job(render, _black_jpeg(), np.zeros(size[::-1], np.uint16))


@cache
def _black_jpeg() -> NDArray[np.uint8]:
    file = io.BytesIO()
    Image.new("RGB", _BLANK_SIZE).save(file, "JPEG")
    return np.frombuffer(file.getvalue(), np.uint8)


def by_output(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.render.output, []).append(job)
    return groups


def refusals(writing: Sequence[Future[Refusals]]) -> Refusals:
    """Waits for all of them."""
    return {render: error for future in writing for render, error in future.result().items()}


class Renderer(Protocol):
    @property
    def pipeline(self) -> Any:
        """A DALI pipeline that views go through."""

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, Sequence[Future[Refusals]]]:
        """The tensors, which hold their values once the futures are done and if none tells of a refusal.

        The next step need not wait. Views have one size. For one thread at a time.
        """

    def close(self) -> None: ...


def rendered(renderer: Renderer, jobs: Sequence[Job]) -> Pixels:
    """Waits for them, and raises for a file that the decoder refuses."""
    pixels, writing = renderer.render(jobs)
    for error in refusals(writing).values():
        raise error
    return pixels
