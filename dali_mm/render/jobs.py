"""A job is a Render with the contents of its files. This also defines the interface of the renderers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.pixels import Pixels
from dali_mm.core.raster import Raster, blank_raster
from dali_mm.core.render import UNIT, Geometry, Render
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Camera, Size, as_pose
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import EncodedDepth, read_depth
from dali_mm.media.depth_files import Stored
from dali_mm.media.encoding import encode
from dali_mm.media.jpeg import PlainHeader

_MAX_EDGE_COORDINATE = 2**24
_BLANK_SIZE = Size(64, 64)

Refusals = dict[Render, DataError]
"""The Renders whose files the decoder refused, each with its error."""

Recipient = Literal["host", "graph", "fixed graph"]
"""What will render a job, which decides how much is left to it.

The host renderer decodes any picture itself, so no full-size pixels wait for it. DALI's graphs take only the
files that a GPU decodes, prepared depth among them, and the readers' threads decode all others. The fixed
graph of a plain pipeline takes every image as an upright file, and no depth file.
"""


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    """A Render together with the contents of its files."""

    render: Render
    data: NDArray[np.uint8]
    """The bytes of the colour file, or its pixels [H, W, 3]. All jobs of one image share the same array."""
    depth: Stored | EncodedDepth | None
    """The finished view's depth [H, W] in stored units, or its undecoded file. Without geometry, None."""
    rasters: Mapping[str, Raster] = field(default_factory=dict)
    """The finished view's rasters by name."""
    orientation: int = 1
    """The EXIF orientation that is still to be applied to the pixels of ``data``."""
    decode: Callable[[], NDArray[np.uint8]] | None = None
    """Returns the image's pixels, if the host renderer is not to give ``data`` to DALI's decoder."""
    header: PlainHeader | None = None
    """The header of an ordinary JPEG, if it has been read already."""

    @property
    def is_decoded(self) -> bool:
        """Whether ``data`` holds pixels."""
        return self.data.ndim == 3

    def with_decoded_depth(self) -> "Job":
        """Returns the job with the view's depth in place of an undecoded file."""
        geometry = self.render.geometry
        if not (geometry and isinstance(self.depth, EncodedDepth)):
            return self
        return replace(self, depth=read_depth(geometry.depth, geometry.view, self.depth.encoded.tobytes()))

    @property
    def source_size(self) -> Size:
        """The size of the image as it is decoded."""
        width, height = size = self.render.image.whole.size
        return Size(height, width) if self.orientation >= 5 else size

    @property
    def first_view(self) -> ViewMap:
        """The map of the Render's first resize, from the image as it is decoded."""
        view, image = self.render.first_view, self.render.image
        if image.crop:
            view = view.shifted(image.crop.left, image.crop.top)
        return view if self.orientation == 1 else view.of_stored_source(image.whole.size, self.orientation)

    def __post_init__(self) -> None:
        """Checks the region, since DALI hangs if it is not finite and crashes if it misses the image."""
        view, image = self.render.view, self.render.image
        edges = view.left, view.top, view.right, view.bottom
        is_whole = edges == (0, 0, *image.size)
        if not (
            is_whole or (sum(map(abs, edges)) < _MAX_EDGE_COORDINATE and view.part_inside(image.size) > 0)
        ):
            raise DataError(f"{image.blob.name}: the region {edges} does not overlap the {image.size} image")


def blank_job(size: Size, rasters: Iterable[str] = ()) -> Job:
    """Returns a job for a black JPEG without valid depth, which can serve as a view or as a picture."""
    view = ViewMap.whole(_BLANK_SIZE, size)
    geometry = Geometry(None, view, Camera(1, 1, 0, 0, size), as_pose(np.eye(4)))
    render = Render(ImageRef(Blob("a blank"), _BLANK_SIZE), view, "cubic", UNIT, geometry=geometry)
    blank_rasters = {name: blank_raster(name, size) for name in rasters}
    return Job(render, black_jpeg(), np.zeros(size[::-1], np.uint16), blank_rasters)


@cache
def black_jpeg() -> NDArray[np.uint8]:
    """Returns the bytes of a small, black JPEG."""
    return np.frombuffer(encode(Image.new("RGB", _BLANK_SIZE), "JPEG"), np.uint8)


def by_output(jobs: Sequence[Job]) -> dict[str, list[Job]]:
    """Returns the jobs grouped by the name of their Render's output, in their original order."""
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.render.output, []).append(job)
    return groups


def refusals(futures: Sequence[Future[Refusals]]) -> Refusals:
    """Waits for all of a renderer's futures, and returns their refusals merged into one dict."""
    return {render: error for future in futures for render, error in future.result().items()}


class Renderer(Protocol):
    """The interface of the host renderer and the DALI operator renderer, which turn jobs into tensors."""

    @property
    def name(self) -> str:
        """The value of a loader's ``render`` that names what makes the pixels now."""

    @property
    def pipeline(self) -> Any:
        """Returns a built DALI pipeline, which ``Loader`` hands to its base class, DALI's iterator."""

    def render(self, jobs: Sequence[Job]) -> tuple[Pixels, Sequence[Future[Refusals]]]:
        """Starts rendering the jobs, and returns the output tensors and the futures that write them.

        The tensors hold their values once all futures are done, provided that none reports a refusal. The
        next step may be started before then. Only one thread at a time may call this method.
        """

    def close(self) -> None:
        """Releases the renderer's pipelines and memory."""


def render_and_wait(renderer: Renderer, jobs: Sequence[Job]) -> Pixels:
    """Returns the finished tensors of the jobs. Raises ``DataError`` if the decoder refuses a file."""
    pixels, futures = renderer.render(jobs)
    for error in refusals(futures).values():
        raise error
    return pixels
