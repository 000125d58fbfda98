"""Reads the files of Renders into jobs, and decodes whatever their recipient cannot."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import ImageRef
from dali_mm.core.raster import Raster, blank_raster
from dali_mm.core.render import Geometry, Render
from dali_mm.errors import DataError, Reason
from dali_mm.media import png
from dali_mm.media.colour import decode_colour, encoded_for_dali
from dali_mm.media.depth import EncodedDepth, encoded_depth_for_graph, read_depth
from dali_mm.media.depth_files import Stored
from dali_mm.media.frame_cache import read_cached_frames
from dali_mm.media.jpeg import PlainHeader, is_jpeg
from dali_mm.media.jpeg_body import looks_ruined
from dali_mm.media.rasters import read_raster
from dali_mm.media.video import read_frames
from dali_mm.render.early_resize import resized_jobs
from dali_mm.render.jobs import Job, Recipient
from dali_mm.storage.files import Contents, read_together
from dali_mm.util.limits import Limit

_CARD_BYTES_PER_PIXEL = 16
"""An image is resized on the host if it would fill DALI's share of the card at this rate."""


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
    return resized_jobs(jobs) if is_resized_here else jobs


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
        jobs |= zip(indexes, resized_jobs(own) if is_large or is_warped else own, strict=True)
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


def _read_rasters(geometry: Geometry, depth_data: Contents | None) -> dict[str, Raster]:
    rasters = {}
    for name, ref in geometry.rasters:
        if ref is None:
            rasters[name] = blank_raster(name, geometry.view.turned_size)
        else:
            data = depth_data if ref.sky_of else None
            rasters[name] = read_raster(ref, geometry.source_size, geometry.view, data)
    return rasters
