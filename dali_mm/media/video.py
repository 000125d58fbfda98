"""Reads video files: first the times of all frames, and later the pixels of the chosen frames.

The frames are those that FFmpeg gives when it decodes the file from its start to its end.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import dropwhile
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dali_mm.core.media import Blob, Clip, FrameTimestamp, ImageRef
from dali_mm.errors import DataError, Reason
from dali_mm.geometry.camera import Size
from dali_mm.media.animated_webp import decode_webp, is_webp, probe_webp
from dali_mm.media.colour import to_rgb_on_white
from dali_mm.media.video_scan import Scan, scan_video
from dali_mm.media.video_stream import decoded, is_mpeg_stream, open_stream, packets_of
from dali_mm.media.video_times import frame_times
from dali_mm.util.limits import check_image

_MPEG_SEEK_MARGIN_SECONDS = 1
_MAX_STAND_IN_SECONDS = 1


def probe_video(blob: Blob) -> Clip:
    """Returns the video's size, frame times and key frames.

    Of an ordinary file, only the first frames are decoded.
    """
    try:
        scan = scan_video(blob)
    except DataError:
        if is_webp(blob):
            return probe_webp(blob)
        raise
    size, timestamps, keys = _shown_size(blob.name, scan), scan.timing.timestamps, scan.key_timestamps

    def frame(index: int) -> ImageRef:
        if keys is None:
            return ImageRef(blob, size, timestamp=FrameTimestamp(int(index), None))
        # A frame may be shown before the first key frame, although it is decoded after it.
        key = keys[max(0, int(np.searchsorted(keys, timestamps[index], "right")) - 1)]
        return ImageRef(blob, size, timestamp=FrameTimestamp(int(timestamps[index]), int(key)))

    key_frames = np.flatnonzero(scan.is_key).tolist() or [0]
    return Clip(blob.name, size, *frame_times(scan.timing), frame, key_frames)


def _shown_size(name: str, scan: Scan) -> Size:
    """Returns the size of the first frame, after its width is scaled to square pixels and it is rotated."""
    frame = scan.first_frame
    width = round(frame.width * scan.pixel_aspect)
    check_image(name, frame.width, frame.height)
    check_image(name, width, frame.height)
    return Size(*_upright(np.empty((frame.height, width, 0)), frame).shape[1::-1])


def read_frames(refs: Sequence[ImageRef]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Yields the index and the pixels [H, W, 3] of each of these frames of one video, as it is decoded."""
    indexes = defaultdict(list)
    for index, ref in enumerate(refs):
        indexes[ref.timestamp].append(index)
    for timestamp, pixels in decode_frames(refs[0].blob, [timestamp for timestamp in indexes if timestamp]):
        for index in indexes[timestamp]:
            yield index, np.ascontiguousarray(resized(pixels, refs[index].size))


def decode_frames(
    blob: Blob, timestamps: Collection[FrameTimestamp]
) -> Iterator[tuple[FrameTimestamp, NDArray[np.uint8]]]:
    """Yields each timestamp with its frame as upright RGB.

    Other frames are decoded only where the requested frames depend on them, and are never converted to RGB.
    """
    remaining = set(timestamps)
    is_counted = any(timestamp.key is None for timestamp in timestamps)
    if is_counted and is_webp(blob):
        yield from decode_webp(blob, timestamps)
        return
    for find_frames in [_by_plain_pass] if is_counted else [_by_seeking, _by_plain_pass]:
        with open_stream(blob) as stream:
            for timestamp, frame in find_frames(stream, sorted(remaining)):
                if frame.is_corrupt:
                    break
                remaining.remove(timestamp)
                yield timestamp, _upright(_as_rgb(blob.name, stream, frame), frame)
                if not remaining:
                    return
    raise DataError(f"{blob.name}: damaged video: some of its frames do not decode", Reason.BAD_FILE)


def _by_plain_pass(stream: Any, timestamps: Sequence[FrameTimestamp]) -> Iterator[tuple[FrameTimestamp, Any]]:
    """Decodes every frame from the start, and yields those that are asked for.

    Where pieces of video were joined without encoding them again, the decoder may drop frames that planning
    listed. In their place comes the frame that a player shows at that time, if it is recent.
    """
    wanted, is_counted = {timestamp.at: timestamp for timestamp in timestamps}, timestamps[0].key is None
    max_age = int(_MAX_STAND_IN_SECONDS / stream.time_base)
    stand_ins: dict[int, Any] = {}
    for number, frame in enumerate(decoded(stream, packets_of(stream))):
        if timestamp := wanted.pop(number if is_counted else frame.pts, None):
            yield timestamp, frame
        if not is_counted and frame.pts is not None:
            stand_ins.pop(frame.pts, None)
            stand_ins |= {at: frame for at in wanted if 0 < at - frame.pts <= max_age}
    yield from ((wanted[at], frame) for at, frame in stand_ins.items())


def _by_seeking(stream: Any, timestamps: Sequence[FrameTimestamp]) -> Iterator[tuple[FrameTimestamp, Any]]:
    """Yields the frame at each of the sorted timestamps, decoding from the key frame before it.

    It stops early where that fails. Some containers seek past the key frame that was asked for, or cannot
    seek, or mark frames as key frames that are not.
    """
    import av

    # The decoder is opened before any frame is skipped, because some never change their initial skip_frame.
    stream.codec_context.open()
    wanted = {timestamp.at for timestamp in timestamps}
    frames = decoded(stream, _skipping_unneeded(stream, wanted))
    # An MPEG stream seeks by the time of decoding, which is a little before the time of showing.
    margin = int(_MPEG_SEEK_MARGIN_SECONDS / stream.time_base) if is_mpeg_stream(stream) else 0
    position, is_anchored = 0, True
    with suppress(av.FFmpegError):
        for timestamp in timestamps:
            if timestamp.key is not None and timestamp.key - margin > position:
                stream.container.seek(timestamp.key - margin, stream=stream)
                packets = dropwhile(lambda packet: not packet.is_keyframe, _skipping_unneeded(stream, wanted))
                frames, is_anchored = decoded(stream, packets), False
            for frame in frames:
                is_anchored = is_anchored or frame.key_frame
                if frame.pts is not None and frame.pts >= timestamp.at:
                    break
            else:
                return
            if frame.pts > timestamp.at or not is_anchored:
                return
            position = frame.pts
            yield timestamp, frame


def _skipping_unneeded(stream: Any, wanted: set[int]) -> Iterator[Any]:
    """Yields packets, and has the decoder skip frames that are neither wanted nor referred to by others."""
    for packet in packets_of(stream):
        stream.codec_context.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
        yield packet
    stream.codec_context.skip_frame = "DEFAULT"


def _as_rgb(name: str, stream: Any, frame: Any) -> NDArray[np.uint8]:
    """Returns the frame as RGB, by the matrix and range that it is tagged with, or else by BT.601."""
    import av

    if stream.container.format.name == "apng":
        return np.asarray(to_rgb_on_white(Image.fromarray(frame.to_ndarray(format="rgba", threads=1))))
    try:
        return np.asarray(frame.to_ndarray(format="rgb24", threads=1))
    except av.FFmpegError:
        cause = f"FFmpeg cannot convert {frame.format.name} with colour matrix {frame.colorspace} to RGB"
        raise DataError(f"{name}: {cause}", Reason.UNSUPPORTED) from None


def _upright(pixels: NDArray[Any], frame: Any) -> NDArray[Any]:
    """Returns the pixels rotated and mirrored as the frame's display matrix specifies."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    (xx, xy), (yx, yy) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(xy) > abs(xx):
        pixels, xx, yy = pixels.swapaxes(0, 1), yx, xy
    return pixels[:: -1 if yy < 0 else 1, :: -1 if xx < 0 else 1]


def resized(pixels: NDArray[np.uint8], size: Size) -> NDArray[Any]:
    """Returns the pixels [H, W, 3] resized to ``size``, or unchanged if they have it.

    A side that shrinks is averaged by area, and a side that grows is interpolated by the cubic filter.
    """
    result: NDArray[Any] = pixels
    shrunk = min(size.width, pixels.shape[1]), min(size.height, pixels.shape[0])
    for target, interpolation in ((shrunk, cv2.INTER_AREA), (size, cv2.INTER_CUBIC)):
        if result.shape[1::-1] != target:
            result = cv2.resize(np.ascontiguousarray(result), target, interpolation=interpolation)
    return result
