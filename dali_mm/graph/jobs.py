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


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    render: Render
    encoded: NDArray[np.uint8]
    depth: NDArray[np.uint16] | None
    """Stored values [H, W] of the finished view."""


def read_job(render: Render) -> Job:
    """Raises ``DataError`` for whatever the host can tell is wrong with the files."""
    encoded = np.frombuffer(read_colour(render.image), np.uint8)
    geometry = render.geometry
    return Job(render, encoded, read_depth(geometry.depth, geometry.view) if geometry else None)


class UndecodableError(Exception):
    """The decoder refused the files of these Renders."""

    def __init__(self, faults: dict[Render, DataError]) -> None:
        super().__init__(*faults.values())
        self.faults = faults


class Renderer(Protocol):
    @property
    def pipeline(self) -> Any:
        """The DALI pipeline that views go through."""

    def render(self, views: Sequence[Job], pictures: Sequence[Job]) -> tuple[Pixels, Sequence[Future[None]]]:
        """The tensors, which hold their values once the futures are done. The next step need not wait.

        Views have one size. Raises ``UndecodableError``. For one thread at a time.
        """

    def close(self) -> None: ...
