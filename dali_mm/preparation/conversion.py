"""Converts references to raw media files into references that hold the bytes to store in a shard."""

import io
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_mm.core.depth import DepthCoding, DepthRef
from dali_mm.core.media import Blob, Clip, ImageRef
from dali_mm.core.raster import SKY, RasterRef
from dali_mm.core.scene import Frame
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media import hdf5
from dali_mm.media.colour import read_colour
from dali_mm.media.depth import whole_depth, whole_points
from dali_mm.media.depth_files import Stored
from dali_mm.media.encoding import encode, encode_raster, encode_tiff
from dali_mm.media.frame_cache import read_cached_frames
from dali_mm.media.header import open_image
from dali_mm.media.jpeg import is_jpeg
from dali_mm.media.jpeg_body import check_body
from dali_mm.media.rasters import whole_raster
from dali_mm.media.video import decode_frames
from dali_mm.storage.files import read_blob

_JPEG_QUALITY = 95
_RUINED_JPEG = b"a ruined JPEG"
"""Stored in place of a JPEG whose body is ruined, since training does not always notice such a file."""


class Storage(NamedTuple):
    """How media are stored. The fields are options of ``dali-mm prepare``, and keys of the manifest."""

    max_side: int | None
    depth: Literal["keep", "tiff"]
    colour: Literal["keep", "tiff"]
    video_fps: float | None


@dataclass(frozen=True, slots=True)
class Conversion:
    """Reads a row's files, and shrinks or re-encodes them as ``storage`` says.

    A damaged file is passed to ``report`` and stored unchanged, so that loading treats it as it treated the
    raw file.
    """

    storage: Storage
    accept_truncated: bool
    report: Callable[[DataError], object]

    def image(self, ref: ImageRef, is_of_video: bool = False) -> ImageRef:
        """Returns the image with its bytes, re-encoded if it changes or is to become a TIFF.

        Only ``max_side`` allows a lossy JPEG, so that without it the batches do not change. It is used for
        images that were lossy before, which are JPEG files and the decoded frames of a video.
        """
        data = read_blob(ref.blob)
        size = self._shrunk_size(ref.size)
        try:
            decodable = read_colour(ref, self.accept_truncated, data)
            try:
                check_body(ref.blob.name, decodable)
            except DataError:
                data = _RUINED_JPEG
                raise
            becomes_tiff = self.storage.colour == "tiff" and not is_jpeg(data)
            is_raw = data.startswith(hdf5.SIGNATURE) or (is_of_video and not is_jpeg(data))
            if size != ref.size or is_raw or becomes_tiff:
                with open_image(ref.blob.name, io.BytesIO(decodable)) as image:
                    was_lossy = is_of_video or is_jpeg(data)
                    encoded = self._encoded(image, size, may_lose=bool(self.storage.max_side) and was_lossy)
                return ImageRef(Blob(ref.blob.name, encoded), size, overrides=ref.overrides)
        except DataError as error:
            if ref.exposure_mask:
                raise
            self.report(error)
        return replace(ref, blob=Blob(ref.blob.name, data))

    def frame(self, frame: Frame, is_of_video: bool = False) -> Frame:
        """Returns the frame with its files converted, and their cameras resized to match.

        The camera in which crops are planned is kept, so resizing changes neither a view nor its intrinsics.
        """
        colour, depth = self.image(frame.colour, is_of_video), frame.depth and self._depth(frame.depth)
        converted = replace(frame, colour=colour, colour_camera=frame.colour_camera.resized(colour.size))
        if depth:
            converted = replace(converted, depth=depth, depth_camera=frame.depth_camera.resized(depth.size))
        rasters = frame.rasters
        if (sky := frame.raster(SKY)) and not converted.raster(SKY):  # Re-encoded depth has 0 for the sky.
            rasters += (sky,)
        return replace(converted, rasters=tuple(map(self._raster, rasters)))

    def clip(self, clip: Clip) -> Clip:
        """Returns the clip with the bytes of all its frames.

        A video file is stored unchanged, or with ``video_fps`` as some of its frames. Frames that are image
        files, or that come from a frame cache, are stored as separate images.
        """
        if self.storage.video_fps:
            with suppress(DataError):  # Any damage is met again below, or when the file is trained on.
                if (first := clip.frame(0)).timestamp and not first.frame_cache:
                    return self._timed_frames(clip, self.storage.video_fps)
        read_video = cache(lambda blob: Blob(blob.name, read_blob(blob)))
        frames: list[ImageRef | DataError] = []
        for index in range(len(clip.times)):
            try:
                ref = clip.frame(index)
                if ref.frame_cache:
                    ref = ImageRef(
                        Blob(f"{ref.blob.name}, frame {index}", read_cached_frames([ref])[0]), ref.size
                    )
                frames.append(replace(ref, blob=read_video(ref.blob)) if ref.timestamp else self.image(ref))
            except DataError as error:
                self.report(error)
                frames.append(DataError(str(error), error.reason))
        return replace(with_frames(clip, frames), size=getattr(frames[0], "size", clip.size))

    def _timed_frames(self, clip: Clip, fps: float) -> Clip:
        """Returns a clip of the frames that the video shows at this rate, as JPEGs that keep their times."""
        due = clip.times[0] + np.arange(0, clip.duration - 1e-6, max(1 / fps, 1e-3))
        indexes = np.unique([0, *(clip.times.searchsorted(due + 1e-6, "right") - 1)]).tolist()
        refs, size = [clip.frame(index) for index in indexes], self._shrunk_size(clip.size)
        files = {
            timestamp: self._encoded(Image.fromarray(pixels), size, may_lose=True)
            for timestamp, pixels in decode_frames(
                refs[0].blob, {ref.timestamp for ref in refs if ref.timestamp}
            )
        }
        frames: list[ImageRef | DataError] = [
            ImageRef(Blob(f"{clip.name}, frame {index}", files[ref.timestamp]), size)
            for index, ref in zip(indexes, refs, strict=True)
            if ref.timestamp
        ]
        return replace(with_frames(clip, frames), size=size, times=clip.times[indexes], key_frames=())

    def _encoded(self, image: Image.Image, size: Size, may_lose: bool) -> bytes:
        """Returns the image at ``size``, as a JPEG if detail may be lost, and else as a TIFF or a PNG."""
        resized = image.resize(size, Image.Resampling.LANCZOS)
        if may_lose:
            return encode(resized, "JPEG", quality=_JPEG_QUALITY)
        if self.storage.colour == "tiff":
            return encode_tiff(np.asarray(resized.convert("RGB")))
        return encode(resized, "PNG")

    def _depth(self, ref: DepthRef) -> DepthRef:
        """Returns the depth map with its bytes, re-encoded if it changes or is to become a TIFF."""
        if ref.coding.form == "points":
            coding = DepthCoding(ref.coding.scale, far=ref.coding.far, form="points")
            return DepthRef(Blob(ref.blob.name, whole_points(ref).tobytes()), ref.size, coding, rays=ref.rays)
        data = read_blob(ref.blob)
        size = self._shrunk_size(ref.size)
        try:
            stored = whole_depth(ref, data)
        except DataError as error:
            if ref.masks or ref.registration:
                raise
            self.report(error)
            return replace(ref, blob=Blob(ref.blob.name, data))
        if self.storage.depth == "keep" and size == ref.size and not (ref.masks or ref.registration):
            return replace(ref, blob=Blob(ref.blob.name, data))
        stored = _shrunk(stored, size)
        coding = DepthCoding(ref.coding.scale, far=ref.coding.far, masks_saturation=False)
        is_uint16 = stored.dtype == np.uint16
        rays = ref.rays and ref.rays.resized(size)
        if is_uint16 and self.storage.depth == "keep":
            return DepthRef(
                Blob(ref.blob.name, encode(Image.fromarray(stored), "PNG")), size, coding, rays=rays
            )
        blob = Blob(ref.blob.name, encode_tiff(stored))
        valid_square = _valid_square(stored, coding) if is_uint16 and rays is None else None
        return DepthRef(blob, size, coding, rays=rays, valid_square=valid_square)

    def _raster(self, ref: RasterRef) -> RasterRef:
        """Returns the raster with its bytes. A missing file is stored empty, so that loading refuses it."""
        data = b""
        try:
            data = read_blob(ref.blob)
            values = whole_raster(ref, data)
            size = Size(values.shape[1], values.shape[0])
            if ref.sky_of or self._shrunk_size(size) != size:
                data = encode_raster(_shrunk(values, self._shrunk_size(size)))
        except DataError as error:
            self.report(error)
        return RasterRef(ref.name, Blob(ref.blob.name, data), ref.axes)

    def _shrunk_size(self, size: Size) -> Size:
        scale = min(1, (self.storage.max_side or max(size)) / max(size))
        return Size(max(1, round(size.width * scale)), max(1, round(size.height * scale)))


def with_frames(clip: Clip, frames: list[ImageRef | DataError]) -> Clip:
    """Returns the clip with its frames replaced. An error in the list is raised when its frame is read."""

    def frame(index: int) -> ImageRef:
        ref = frames[index]
        if isinstance(ref, DataError):
            raise ref
        return ref

    return replace(clip, frame=frame)


def _shrunk(values: NDArray[Any], size: Size) -> NDArray[Any]:
    """Returns ``values`` [H, W, ...] at ``size``, each taken from the nearest pixel."""
    rows, columns = ViewMap.whole(Size(values.shape[1], values.shape[0]), size).nearest()
    return values.take(rows, axis=0).take(columns, axis=1)


def _valid_square(stored: Stored, coding: DepthCoding) -> tuple[int, int, int] | None:
    """Returns the top, left and side of the largest square of valid depth in the middle third, or None.

    Nearly every crop includes the middle third of the image.
    """
    top, left = (side // 3 for side in stored.shape)
    metres = stored[top : len(stored) - top, left : stored.shape[1] - left] / np.float32(coding.scale)
    valid = np.pad((metres > 0) & (metres < np.float32(coding.far)), 1).astype(np.uint8)
    distances = cv2.distanceTransform(valid, cv2.DIST_C, 3)
    y, x = divmod(int(distances.argmax()), distances.shape[1])
    radius = round(float(distances.max()))
    return (top + y - radius, left + x - radius, 2 * radius - 1) if radius else None
