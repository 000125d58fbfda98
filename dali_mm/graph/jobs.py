"""A Render with its files read, and what a renderer does with such jobs."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.format import Pixels
from dali_mm.core.render import Render
from dali_mm.errors import DataError
from dali_mm.media.colour import read_colour
from dali_mm.media.depth import read_depth
from dali_mm.media.depth_files import Stored
from dali_mm.media.shelf import read_shelved
from dali_mm.media.video import read_frames


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    render: Render
    encoded: NDArray[np.uint8]
    depth: Stored | None
    """Stored values [H, W] of the finished view."""


def reading_groups(renders: Sequence[Render]) -> list[list[Render]]:
    """The frames of one video are read together, and every other Render alone."""
    groups: dict[object, list[Render]] = {}
    for place, render in enumerate(renders):
        groups.setdefault(render.image.blob if render.image.moment else place, []).append(render)
    return list(groups.values())


def read_jobs(group: Sequence[Render], accept_truncated: bool = False) -> list[Job]:
    """Raises ``DataError`` for whatever the host can tell is wrong with the files."""
    images = [render.image for render in group]
    if images[0].moment:
        encoded = read_shelved(images) if images[0].shelf else read_frames(images)
    else:
        encoded = [read_colour(image, accept_truncated) for image in images]
    depths = (read_depth(r.geometry.depth, r.geometry.view) if r.geometry else None for r in group)
    return list(map(Job, group, (np.frombuffer(data, np.uint8) for data in encoded), depths))


def by_encoder(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.render.encoder, []).append(job)
    return groups


class UndecodableError(Exception):
    """The decoder refused the files of these Renders."""

    def __init__(self, faults: dict[Render, DataError]) -> None:
        super().__init__(*faults.values())
        self.faults = faults


class Renderer(Protocol):
    @property
    def pipeline(self) -> Any:
        """The DALI pipeline that views go through."""

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, Sequence[Future[None]]]:
        """The tensors, which hold their values once the futures are done. The next step need not wait.

        Views have one size. Raises ``UndecodableError``. For one thread at a time.
        """

    def close(self) -> None: ...
