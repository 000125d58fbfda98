"""From a reference to a file, to one that holds the bytes to be stored."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import cv2
import numpy as np
from PIL import Image

from dali_mm.core.media import Blob, Clip, DepthCoding, DepthRef, ImageRef
from dali_mm.core.sample import Frame
from dali_mm.errors import DataError
from dali_mm.geometry.camera import Size
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.colour import read_colour
from dali_mm.media.depth import whole_depth
from dali_mm.media.depth_files import Stored
from dali_mm.media.frame_cache import read_cached_frames
from dali_mm.media.header import open_image
from dali_mm.storage.files import read_blob

_QUALITY = 95


@dataclass(frozen=True, slots=True)
class Conversion:
    """A damaged file is stored as it is, and told of, so that loading treats it as it did the raw one."""

    max_side: int | None
    depth: Literal["keep", "tiff"]
    accept_truncated: bool
    tell: Callable[[DataError], object]

    def image(self, ref: ImageRef) -> ImageRef:
        data, size = read_blob(ref.blob), self._smaller(ref.size)
        try:
            decodable = read_colour(ref, self.accept_truncated, data)
            if size != ref.size:
                with open_image(ref.blob.name, io.BytesIO(decodable)) as image:
                    small = image.resize(size, Image.Resampling.LANCZOS)
                is_jpeg = data.startswith(b"\xff\xd8")
                encoded = _saved(small, "JPEG", quality=_QUALITY) if is_jpeg else _saved(small, "PNG")
                return ImageRef(Blob(ref.blob.name, encoded), size)
        except DataError as error:
            self.tell(error)
        return replace(ref, blob=Blob(ref.blob.name, data))

    def frame(self, frame: Frame) -> Frame:
        """The camera in which crops are planned stays, so resizing changes neither a view nor its K."""
        colour, depth = self.image(frame.colour), frame.depth and self._depth(frame.depth)
        frame = replace(frame, colour=colour, colour_camera=frame.colour_camera.resized(colour.size))
        return (
            replace(frame, depth=depth, depth_camera=frame.depth_camera.resized(depth.size))
            if depth
            else frame
        )

    def clip(self, clip: Clip) -> Clip:
        """A video file is stored as it is. Frames that are images, or are to be cached as such, go singly."""
        video = cache(lambda blob: Blob(blob.name, read_blob(blob)))
        frames: list[ImageRef | DataError] = []
        for index in range(len(clip.times)):
            try:
                ref = clip.frame(index)
                if ref.frame_cache:
                    ref = ImageRef(
                        Blob(f"{ref.blob.name}, frame {index}", read_cached_frames([ref])[0]), ref.size
                    )
                frames.append(replace(ref, blob=video(ref.blob)) if ref.timestamp else self.image(ref))
            except DataError as error:
                self.tell(error)
                frames.append(DataError(str(error), error.reason))
        return replace(with_frames(clip, frames), size=getattr(frames[0], "size", clip.size))

    def _depth(self, ref: DepthRef) -> DepthRef:
        data, size = read_blob(ref.blob), self._smaller(ref.size)
        try:
            stored = whole_depth(ref, data)
        except DataError as error:
            if ref.masks:
                raise
            self.tell(error)
            return replace(ref, blob=Blob(ref.blob.name, data))
        if self.depth == "keep" and size == ref.size and not ref.masks:
            return replace(ref, blob=Blob(ref.blob.name, data))
        rows, columns = ViewMap.whole(ref.size, size).nearest()
        stored, coding = stored[rows][:, columns], DepthCoding(ref.coding.scale, far=ref.coding.far)
        is_short, image = stored.dtype == np.uint16, Image.fromarray(np.ascontiguousarray(stored))
        rays = ref.rays and ref.rays.resized(size)
        if is_short and self.depth == "keep":
            return DepthRef(Blob(ref.blob.name, _saved(image, "PNG")), size, coding, rays=rays)
        blob = Blob(ref.blob.name, _saved(image, "TIFF", compression="tiff_adobe_deflate"))
        witness = _witness(stored, coding) if is_short and rays is None else None
        return DepthRef(blob, size, coding, rays=rays, witness=witness)

    def _smaller(self, size: Size) -> Size:
        scale = min(1, (self.max_side or max(size)) / max(size))
        return Size(max(1, round(size.width * scale)), max(1, round(size.height * scale)))


def with_frames(clip: Clip, frames: list[ImageRef | DataError]) -> Clip:
    def frame(index: int) -> ImageRef:
        found = frames[index]
        if isinstance(found, DataError):
            raise found
        return found

    return replace(clip, frame=frame)


def _witness(stored: Stored, coding: DepthCoding) -> tuple[int, int, int] | None:
    """The largest square of valid depth in the middle third, which nearly every crop takes in."""
    top, left = (side // 3 for side in stored.shape)
    metres = stored[top : len(stored) - top, left : stored.shape[1] - left] / np.float32(coding.scale)
    valid = np.pad((metres > 0) & (metres < np.float32(coding.far)), 1).astype(np.uint8)
    room = cv2.distanceTransform(valid, cv2.DIST_C, 3)
    (y, x), reach = divmod(int(room.argmax()), room.shape[1]), round(float(room.max()))
    return (top + y - reach, left + x - reach, 2 * reach - 1) if reach else None


def _saved(image: Image.Image, format_: str, **how: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format_, **how)
    return file.getvalue()
