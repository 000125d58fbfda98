"""Reads the files of Renders into jobs, and defines the interface of the renderers that take those jobs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_mm.core.jitter import Jitter
from dali_mm.core.media import Blob, ImageRef
from dali_mm.core.pixels import Pixels
from dali_mm.core.raster import Raster, blank_raster
from dali_mm.core.render import UNIT, Geometry, Render
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Camera, Size, as_pose
from dali_mm.geometry.turns import QuarterTurn
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media import png
from dali_mm.media.colour import decode_colour, encoded_for_dali
from dali_mm.media.depth import EncodedDepth, encoded_depth_for_graph, read_depth
from dali_mm.media.depth_files import Stored
from dali_mm.media.encoding import encode
from dali_mm.media.frame_cache import read_cached_frames
from dali_mm.media.jpeg import PlainHeader, is_jpeg
from dali_mm.media.jpeg_body import looks_ruined
from dali_mm.media.rasters import read_raster
from dali_mm.media.video import read_frames
from dali_mm.render.host.reduction import reduced_image
from dali_mm.render.host.resample import interleaved, resampled
from dali_mm.render.host.undistortion import plain_view, undistorted_view
from dali_mm.storage.files import Contents, read_together
from dali_mm.util.limits import Limit

_MAX_EDGE_COORDINATE = 2**24
_BLANK_SIZE = Size(64, 64)
_CARD_BYTES_PER_PIXEL = 16
"""An image is resized on the host if it would fill DALI's share of the card at this rate."""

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

    @property
    def jitter(self) -> Jitter:
        """The colour adjustments of a view, or those of a picture's image."""
        return self.render.jitter or self.render.image.jitter

    def __post_init__(self) -> None:
        """Checks the region, since DALI hangs if it is not finite and crashes if it misses the image."""
        view, image = self.render.view, self.render.image
        edges = view.left, view.top, view.right, view.bottom
        is_whole = edges == (0, 0, *image.size)
        if not (
            is_whole or (sum(map(abs, edges)) < _MAX_EDGE_COORDINATE and view.part_inside(image.size) > 0)
        ):
            raise DataError(f"{image.blob.name}: the region {edges} does not overlap the {image.size} image")


def reading_groups(renders: Sequence[Render]) -> list[list[Render]]:
    """Groups the Renders that are read together: the frames of one video, or the Renders of one image."""
    if len(renders) == 1:
        return [[*renders]]
    groups: dict[object, list[Render]] = {}
    for render in renders:
        groups.setdefault(render.image.blob if render.image.timestamp else render.image, []).append(render)
    return list(groups.values())


def read_jobs(group: Sequence[Render], accept_truncated: bool, recipient: Recipient) -> list[Job]:
    """Reads the files of one of the ``reading_groups``, and returns a job for each of its Renders.

    Raises ``DataError`` for any fault in the files that the host can detect before it decodes colour.
    """
    image = group[0].image.stored
    if image.timestamp:
        return _frame_jobs(group, recipient)
    depth_blobs = [
        render.geometry.depth.blob for render in group if render.geometry and render.geometry.depth
    ]
    colour_contents, *depth_contents = read_together([image.blob, *depth_blobs[:1]])
    colour, orientation, decode, header = _colour(group, colour_contents, accept_truncated, recipient)
    jobs = []
    for render in group:
        depth: Stored | EncodedDepth | None = None
        rasters = {}
        if geometry := render.geometry:
            data = depth_contents[0] if geometry.depth and geometry.depth.blob == depth_blobs[0] else None
            if recipient == "graph" and geometry.depth and data:
                depth = encoded_depth_for_graph(geometry.depth, geometry.view, data)
            if depth is None:
                depth = _read_depth(geometry, data)
            rasters = _read_rasters(geometry, data)
        jobs.append(Job(render, colour, depth, rasters, _orientation(render, orientation), decode, header))
    is_resized_here = _is_warped(group[0].image, recipient) or (recipient == "graph" and _is_too_large(image))
    return _resized(jobs) if is_resized_here else jobs


def _frame_jobs(group: Sequence[Render], recipient: Recipient) -> list[Job]:
    # Depth comes first, so that a view without any is refused before the video is decoded.
    geometries = [_read_geometry(render.geometry) for render in group]
    indexes_by_ref: dict[ImageRef, list[int]] = {}
    for index, render in enumerate(group):
        indexes_by_ref.setdefault(render.image.stored, []).append(index)
    refs, jobs = list(indexes_by_ref), dict[int, Job]()
    is_cached, is_warped = bool(refs[0].frame_cache), _is_warped(group[0].image, recipient)
    for number, data in _cached_frames(refs, decodes=is_warped) if is_cached else read_frames(refs):
        indexes = indexes_by_ref[refs[number]]
        own = [Job(group[index], data, *geometries[index], _orientation(group[index])) for index in indexes]
        # A large frame is shrunk at once, since it would wait in memory for its step.
        is_large = math.prod(own[0].source_size) > 2 * math.prod(own[0].first_view.size) and not is_cached
        jobs |= zip(indexes, _resized(own) if is_large or is_warped else own, strict=True)
    return [jobs[index] for index in range(len(group))]


def _cached_frames(refs: Sequence[ImageRef], *, decodes: bool) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    for number, data in enumerate(read_cached_frames(refs)):
        yield number, decode_colour(refs[number], False, data) if decodes else np.frombuffer(data, np.uint8)


def _orientation(render: Render, of_file: int = 1) -> int:
    """Returns the EXIF orientation that turns the decoded image upright."""
    return (of_file, 8, 3, 6)[render.image.turn]


def _is_warped(image: ImageRef, recipient: Recipient) -> bool:
    """Returns whether the host makes the image's first resize, since the recipient could not."""
    return bool(image.undistortion or (image.turn and recipient == "fixed graph"))


def _read_geometry(geometry: Geometry | None) -> tuple[Stored | None, dict[str, Raster]]:
    return (_read_depth(geometry, None), _read_rasters(geometry, None)) if geometry else (None, {})


def _read_depth(geometry: Geometry, data: Contents | None) -> Stored:
    try:
        return read_depth(geometry.depth, geometry.view, data)
    except DataError as error:
        if geometry.needs_depth or error.reason is not Reason.NO_DEPTH:
            raise
        return read_depth(None, geometry.view)


def _colour(
    group: Sequence[Render], data: Contents, accept_truncated: bool, recipient: Recipient
) -> tuple[NDArray[np.uint8], int, Callable[[], NDArray[np.uint8]] | None, PlainHeader | None]:
    """Returns the ``data``, the ``orientation``, the ``decode`` and the ``header`` of the group's jobs."""
    image = group[0].image.stored
    decode = partial(decode_colour, image, accept_truncated, data)
    if _is_warped(group[0].image, recipient):
        plain = encoded_for_dali(image, accept_truncated, data) if is_jpeg(data) else None
        return (
            np.frombuffer(data, np.uint8),
            1,
            decode,
            plain.header if plain and plain.orientation == 1 else None,
        )
    encoded = encoded_for_dali(image, accept_truncated, data)
    can_turn = recipient != "fixed graph" and not any(
        render.geometry or render.view.turn or render.image.turn for render in group
    )
    if encoded and encoded.orientation != 1 and not can_turn:
        encoded = None
    if recipient == "host" and (encoded is None or png.is_plain_colour(encoded.data)):
        return np.frombuffer(data, np.uint8), 1, decode, None
    # DALI decodes PNG on the CPU even beside a GPU, and more slowly than the host kernels do.
    if encoded is None or (recipient == "graph" and (png.is_png(data) or _is_too_large(image))):
        return np.ascontiguousarray(decode()), 1, None, None
    # A GPU's decoder reports no damage, and decoding every file here would slow it to the pace of the CPU.
    if recipient != "host" and is_jpeg(encoded.data) and looks_ruined(encoded.data, encoded.header):
        decode()
    return np.frombuffer(encoded.data, np.uint8), encoded.orientation, None, encoded.header


def _is_too_large(image: ImageRef) -> bool:
    return image.size.width * image.size.height * _CARD_BYTES_PER_PIXEL > Limit.GPU_BYTES.maximum


def _resized(jobs: Sequence[Job]) -> list[Job]:
    """Returns the jobs of one image after their first resizes, and without any lens distortion."""
    (pixels, scale), resized, results = _pixels(jobs), {}, []
    for job in jobs:
        render, first = job.render, job.first_view
        if (key := (first, render.filter)) not in resized:
            if undistortion := render.image.undistortion:
                resized[key] = undistorted_view(
                    pixels, undistortion, first, render.filter, job.source_size, scale
                )
            else:
                resized[key] = interleaved(resampled(pixels, first, render.filter))
        size = first.turned_size
        image = replace(render.image, size=size, undistortion=None, crop=None, turn=QuarterTurn.NONE)
        render = replace(render, image=image, view=ViewMap.whole(size, render.view.turned_size))
        results.append(
            replace(job, render=render, data=resized[key], orientation=1, decode=None, header=None)
        )
    return results


def _pixels(jobs: Sequence[Job]) -> tuple[NDArray[np.uint8], float]:
    """Returns the RGB pixels of the jobs' image and their scale, which only a view through a lens lowers."""
    job = jobs[0]
    if job.header and not job.header.is_grey and (undistortion := job.render.image.undistortion):
        views = [plain_view(undistortion, one.first_view, job.source_size) for one in jobs]
        if reduced := reduced_image(job.data.data, job.header, [one.render for one in jobs], views):
            return reduced
    return np.ascontiguousarray(job.decode()) if job.decode else job.data, 1


def _read_rasters(geometry: Geometry, depth_data: Contents | None) -> dict[str, Raster]:
    rasters = {}
    for name, ref in geometry.rasters:
        if ref is None:
            rasters[name] = blank_raster(name, geometry.view.turned_size)
        else:
            data = depth_data if ref.sky_of else None
            rasters[name] = read_raster(ref, geometry.source_size, geometry.view, data)
    return rasters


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
