"""Video files, through PyAV: timestamps from the packets, and later the pixels of the frames chosen."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob, Clip, ImageRef, Moment
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Floats, Size
from dali_mm.media.colour import as_ppm
from dali_mm.storage.files import open_blob

MAX_FRAMES = 10_000_000

# FFmpeg also reads playlists, which would let a dataset open other files and URLs.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif",
    "protocol_whitelist": "none",
}
_RATE_IF_UNKNOWN = Fraction(25)


def probe_video(blob: Blob) -> Clip:
    """Decodes the first frame alone, which is where FFmpeg tells how a phone's video is turned."""
    with _open_stream(blob) as stream:
        stamps, keys, last_length, first = _scan(blob.name, stream)
        rate, tick = stream.average_rate or stream.guessed_rate or _RATE_IF_UNKNOWN, stream.time_base
        size = (
            Size(first.height, first.width) if _quarter_turns(first) % 2 else Size(first.width, first.height)
        )
        # AVI numbers its packets in the order of decoding, which need not be that of showing.
        is_stamped = stream.container.format.name != "avi" and len(set(stamps) - {None}) == len(stamps)
    if not is_stamped:
        times, duration = np.arange(len(stamps)) / float(rate), float(len(stamps) / rate)
        return Clip(blob.name, size, times, duration, lambda i: ImageRef(blob, size, moment=Moment(i, None)))

    shown, starts = np.sort(np.array(stamps, np.int64)), np.sort(np.array(keys, np.int64))
    shown = shown[shown >= starts[0]]  # A stream that was cut may open with frames that nothing can decode.

    def frame(index: int) -> ImageRef:
        key = starts[np.searchsorted(starts, shown[index], "right") - 1]
        return ImageRef(blob, size, moment=Moment(int(shown[index]), int(key)))

    return Clip(blob.name, size, *_timing(shown - shown[0], last_length, tick, rate), frame)


def read_frames(refs: Sequence[ImageRef]) -> list[bytes]:
    """Frames of one file, as PPMs. Others are decoded only as far as these need them, and never converted."""
    blob = refs[0].blob
    found: dict[tuple[int, Size], bytes] = {}
    moments = sorted({ref.moment for ref in refs if ref.moment})
    for may_seek in (True, False):  # Some containers seek past the key frame that was asked for.
        with _open_stream(blob) as stream:
            for at, frame in _decode(stream, moments, may_seek):
                pixels = np.rot90(frame.to_ndarray(format="rgb24", threads=1), _quarter_turns(frame))
                sizes = {ref.size for ref in refs if ref.moment and ref.moment.at == at}
                found |= {(at, size): as_ppm(size, _resized(pixels, size).tobytes()) for size in sizes}
        if len({at for at, _ in found}) == len(moments):
            return [found[ref.moment.at, ref.size] for ref in refs if ref.moment]
    raise DataError(f"{blob.name}: damaged video: some of its frames do not decode", Reason.BAD_FILE)


@contextmanager
def _open_stream(blob: Blob) -> Iterator[Any]:
    try:
        import av
    except ImportError:
        raise RecipeError(f"{blob.name}: video needs PyAV; install dali-mm's `video` extra") from None
    with open_blob(blob) as file:
        try:
            with av.open(file, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore") as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise DataError(f"{blob.name}: holds no video that FFmpeg decodes", Reason.BAD_FILE)
                stream.codec_context.thread_count = 1  # Files are read side by side.
                yield stream
        except (av.FFmpegError, OSError) as error:
            raise DataError(f"{blob.name}: not a readable video: {error.strerror}", Reason.BAD_FILE) from None


def _scan(name: str, stream: Any) -> tuple[list[Any], list[Any], int, Any]:
    """The timestamps of all frames and of the key frames, how long the last is shown, and the first frame."""
    stamps: list[Any] = []
    keys: list[Any] = []
    first, packets, last = None, 0, (-np.inf, 0)
    for packet in stream.container.demux(stream):
        if first is None and (keys or packet.is_keyframe):
            first = next(iter(packet.decode()), None)
        if not packet.size:
            continue
        packets += 1
        if packet.is_corrupt or packets > MAX_FRAMES:
            cause = "is cut short or damaged" if packet.is_corrupt else f"has over {MAX_FRAMES} frames"
            raise DataError(f"{name}: the video {cause}", Reason.BAD_FILE)
        if packet.is_keyframe:
            keys.append(packet.pts)
        if keys and not packet.is_discard:
            stamps.append(packet.pts)
            last = max(last, (packet.pts or 0, packet.duration or 0))
    if first is None or not stamps:
        raise DataError(f"{name}: the video has no frame that decodes", Reason.BAD_FILE)
    if "mp4" in stream.container.format.name and packets < len(stream.index_entries):
        raise DataError(f"{name}: the video is cut short", Reason.BAD_FILE)
    return stamps, keys, last[1], first


def _timing(
    stamps: NDArray[np.int64], last_length: int, tick: Fraction, rate: Fraction
) -> tuple[Floats, float]:
    """Each frame's time, and the duration. A steady rate is freed of the rounding of its timestamps."""
    times, steady = stamps.astype(np.float64) * float(tick), np.arange(len(stamps)) / float(rate)
    if np.abs(times - steady).max() <= min(1.01 * tick, 0.25 / rate):
        return steady, float(len(stamps) / rate)
    return times, float(times[-1] + (last_length * tick or times[-1] / (len(times) - 1)))


def _decode(stream: Any, moments: Sequence[Moment], may_seek: bool) -> Iterator[tuple[int, Any]]:
    wanted = {moment.at for moment in moments}
    by_number = moments[0].key is None
    frames, at = _frames(stream, None if by_number else wanted), None
    for moment in moments:
        if may_seek and moment.key is not None and moment.key > (0 if at is None else at):
            stream.container.seek(moment.key, stream=stream)
            frames, at = _frames(stream, wanted), None
        for frame in frames:
            at = (0 if at is None else at + 1) if by_number else frame.pts
            if at is not None and at >= moment.at:
                if at > moment.at or frame.is_corrupt:
                    return
                yield at, frame
                break


def _frames(stream: Any, wanted: set[int] | None) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        is_needed = wanted is None or packet.pts in wanted or not packet.size
        stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
        yield from packet.decode()


def _quarter_turns(frame: Any) -> int:
    return int(round(frame.rotation / 90) % 4)


def _resized(pixels: NDArray[np.uint8], size: Size) -> NDArray[Any]:
    if pixels.shape[:2] == size[::-1]:
        return pixels
    return cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)
