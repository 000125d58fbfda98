"""Reads video files with PyAV: first the timestamps of all packets, and later the chosen frames' pixels."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob, Clip, FrameTimestamp, ImageRef
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.geometry.camera import Floats, Size
from dali_mm.media.colour import as_ppm
from dali_mm.storage.files import open_blob
from dali_mm.util.limits import Limit, check_image
from dali_mm.util.threads import stop_if_asked

# FFmpeg also reads playlists, which would let a dataset open other files and URLs.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif",
    "protocol_whitelist": "none",
}
_RATE_IF_UNKNOWN = Fraction(25)
_DURATION_TOLERANCE_SECONDS = 0.5


class _Scan(NamedTuple):
    """The timing of a stream's packets from its first key frame on.

    Timestamps are in ticks of the stream's time base, or None where a packet has none.
    """

    timestamps: list[Any]
    key_timestamps: list[Any]
    last_duration: int
    first_frame: Any
    """The first decoded frame, on which FFmpeg reports the rotation of a phone's video."""


def probe_video(blob: Blob) -> Clip:
    """Returns the video's size, frame times and key frames. Decoding stops after the first frame."""
    with _open_stream(blob) as stream:
        # AVI stores only decoding timestamps. They give the right times, but they do not identify frames.
        is_avi = stream.container.format.name == "avi"
        timestamps, key_timestamps, last_duration, first_frame = _scan(
            blob.name, stream, "dts" if is_avi else "pts"
        )
        rate = stream.average_rate or stream.guessed_rate or _RATE_IF_UNKNOWN
        tick = stream.time_base
        check_image(blob.name, first_frame.width, first_frame.height)
        size = Size(*_upright(np.empty((first_frame.height, first_frame.width, 0)), first_frame).shape[1::-1])
    has_timestamps = len(set(timestamps) - {None}) == len(timestamps) and None not in key_timestamps
    if not has_timestamps:
        timestamps, key_timestamps = list(range(len(timestamps))), [0]
        tick, last_duration = 1 / rate, 1
    frame_ticks, key_ticks = (
        np.sort(np.array(timestamps, np.int64)),
        np.sort(np.array(key_timestamps, np.int64)),
    )
    # A stream that was trimmed may start with frames that cannot be decoded, before its first key frame.
    frame_ticks = frame_ticks[frame_ticks >= key_ticks[0]]

    def frame(index: int) -> ImageRef:
        if is_avi or not has_timestamps:
            return ImageRef(blob, size, timestamp=FrameTimestamp(index, None))
        key = key_ticks[np.searchsorted(key_ticks, frame_ticks[index], "right") - 1]
        return ImageRef(blob, size, timestamp=FrameTimestamp(int(frame_ticks[index]), int(key)))

    key_frames = np.flatnonzero(np.isin(frame_ticks, key_ticks)).tolist() or [0]
    return Clip(
        blob.name, size, *_timing(frame_ticks - frame_ticks[0], last_duration, tick, rate), frame, key_frames
    )


def read_frames(refs: Sequence[ImageRef]) -> list[bytes]:
    """Returns these frames of one video file as PPM files, each resized to its ``ref.size``."""
    ppms: dict[tuple[FrameTimestamp | None, Size], bytes] = {}
    for timestamp, pixels in decode_frames(refs[0].blob, {ref.timestamp for ref in refs if ref.timestamp}):
        sizes = {ref.size for ref in refs if ref.timestamp == timestamp}
        ppms |= {(timestamp, size): as_ppm(size, resized(pixels, size).tobytes()) for size in sizes}
    return [ppms[ref.timestamp, ref.size] for ref in refs]


def decode_frames(
    blob: Blob, timestamps: Collection[FrameTimestamp]
) -> Iterator[tuple[FrameTimestamp, NDArray[np.uint8]]]:
    """Yields each timestamp with its frame as upright RGB, in the order of time.

    Other frames are decoded only where the requested frames depend on them, and are never converted to RGB.
    """
    remaining = deque(sorted(timestamps))
    for may_seek in (True, False):  # Some containers seek past the key frame that was asked for.
        with _open_stream(blob) as stream:
            for frame in _decode(stream, list(remaining), may_seek):
                yield remaining.popleft(), _upright(frame.to_ndarray(format="rgb24", threads=1), frame)
        if not remaining:
            return
    raise DataError(f"{blob.name}: damaged video: some of its frames do not decode", Reason.BAD_FILE)


@contextmanager
def _open_stream(blob: Blob) -> Iterator[Any]:
    """Yields the file's best video stream. An FFmpeg error inside the block becomes a ``DataError``."""
    try:
        import av
    except ImportError:
        raise RecipeError(f"{blob.name}: reading video needs PyAV; install dali-mm's `video` extra") from None
    with open_blob(blob) as raw, _deferring_read_errors(raw) as file:
        # FFmpeg decodes a frame to learn properties that an MP4's header already states. That costs ten times
        # as much as the rest of opening the file, so it is skipped.
        options = {"skip_frame": "all"} if file.read(8)[4:] == b"ftyp" else {}
        file.seek(0)
        try:
            with av.open(
                file, "r", options=options, container_options=_OPEN_OPTIONS, metadata_errors="ignore"
            ) as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise DataError(
                        f"{blob.name}: the file has no video stream that FFmpeg can decode", Reason.BAD_FILE
                    )
                if stream.codec_context.width:
                    check_image(blob.name, stream.codec_context.width, stream.codec_context.height)
                stream.codec_context.thread_count = 1  # Several files are already read in parallel.
                yield stream
        except (av.FFmpegError, OSError) as error:
            raise DataError(f"{blob.name}: not a readable video: {error.strerror}", Reason.BAD_FILE) from None


@contextmanager
def _deferring_read_errors(file: BinaryIO) -> Iterator[Any]:
    """Yields a wrapper of ``file`` that holds back a read error until the block ends.

    PyAV would report a read that raises as a damaged file. The wrapper therefore signals the end of the file
    to PyAV, and raises the real error afterwards.
    """
    failures: list[BaseException] = []

    def read(size: int) -> bytes:
        try:
            return b"" if failures else file.read(size)
        except BaseException as error:  # noqa: BLE001 - raised below
            failures.append(error)
            return b""

    try:
        yield SimpleNamespace(read=read, seek=file.seek, tell=file.tell)
    finally:
        if failures:
            raise failures[0] from None


def _scan(name: str, stream: Any, timestamp_field: str) -> _Scan:
    """Reads the timing of all packets. Raises ``DataError`` if the video is damaged or cut short."""
    timestamps: list[Any] = []
    key_timestamps: list[Any] = []
    first_frame = None
    packet_count = 0
    last_packet = (-(2**63), 0)  # The timestamp and the duration of the latest packet.
    max_frames = Limit.FRAMES.most
    for packet in stream.container.demux(stream):
        if first_frame is None and (key_timestamps or packet.is_keyframe):
            first_frame = next(iter(packet.decode()), None)
        if not packet.size:
            continue
        packet_count += 1
        if packet_count > max_frames:
            Limit.FRAMES.check(packet_count, name, "frames or more")
        if packet.is_corrupt:
            raise DataError(f"{name}: the video is cut short or damaged", Reason.BAD_FILE)
        if packet.is_keyframe:
            key_timestamps.append(getattr(packet, timestamp_field))
        if key_timestamps and not packet.is_discard:
            timestamps.append(getattr(packet, timestamp_field))
            last_packet = max(last_packet, (getattr(packet, timestamp_field) or 0, packet.duration or 0))
    if first_frame is None or not timestamps:
        raise DataError(f"{name}: the video has no frame that decodes", Reason.BAD_FILE)
    if _is_cut_short(stream, packet_count, (last_packet[0] + last_packet[1]) * stream.time_base):
        raise DataError(f"{name}: the video is cut short", Reason.BAD_FILE)
    return _Scan(timestamps, key_timestamps, last_packet[1], first_frame)


def _is_cut_short(stream: Any, packet_count: int, end_seconds: float) -> bool:
    """Returns whether an MP4 or Matroska file holds less than its header states.

    Other containers are not checked. An MPEG stream, for example, does not state its length.
    """
    container = stream.container
    if "matroska" not in container.format.name:
        return "mp4" in container.format.name and packet_count < len(stream.index_entries)
    # The container's duration counts only if there is no other stream, since audio may outlast the video.
    stated_seconds = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        stated_seconds = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    return bool(end_seconds < stated_seconds - _DURATION_TOLERANCE_SECONDS)


def _timing(
    timestamps: NDArray[np.int64], last_duration: int, tick: Fraction, rate: Fraction
) -> tuple[Floats, float]:
    """Returns each frame's time and the video's duration, in seconds.

    If the frame rate is constant, the times are computed from it, which removes the timestamps' rounding.
    """
    times = timestamps.astype(np.float64) * float(tick)
    constant_rate_times = np.arange(len(timestamps)) / float(rate)
    if np.abs(times - constant_rate_times).max() <= min(1.01 * tick, 0.25 / rate):
        return constant_rate_times, float(len(timestamps) / rate)
    return times, float(times[-1] + (last_duration * tick or times[-1] / (len(times) - 1)))


def _decode(stream: Any, timestamps: Sequence[FrameTimestamp], may_seek: bool) -> Iterator[Any]:
    """Yields the frame at each of the sorted timestamps, and stops early if a frame is missing or corrupt."""
    # The decoder is opened before any frame is skipped, because some never change their initial skip_frame.
    stream.codec_context.open()
    wanted = {timestamp.at for timestamp in timestamps}
    by_number = timestamps[0].key is None
    frames = _frames(stream, None if by_number else wanted)
    position: int | None = None
    for timestamp in timestamps:
        if may_seek and timestamp.key is not None and timestamp.key > (0 if position is None else position):
            stream.container.seek(timestamp.key, stream=stream)
            frames = _frames(stream, wanted)
            position = None
        for frame in frames:
            if not by_number:
                position = frame.pts
            elif position is None:
                position = 0
            else:
                position += 1
            if position is not None and position >= timestamp.at:
                if position > timestamp.at or frame.is_corrupt:
                    return
                yield frame
                break


def _frames(stream: Any, wanted: set[int] | None) -> Iterator[Any]:
    """Yields decoded frames, skipping those that are neither wanted nor referred to by other frames.

    If ``wanted`` is None, all frames are decoded.
    """
    for packet in stream.container.demux(stream):
        stop_if_asked()
        is_needed = wanted is None or packet.pts in wanted or not packet.size
        stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
        yield from packet.decode()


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
    """Returns the pixels [H, W, 3] resized to ``size`` by area averaging, or unchanged if they have it."""
    if pixels.shape[:2] == size[::-1]:
        return pixels
    return cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)
