"""Video files, through PyAV: timestamps from the packets, and later the pixels of the frames chosen."""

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
from dali_mm.util.threads import go_on

# FFmpeg also reads playlists, which would let a dataset open other files and URLs.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif",
    "protocol_whitelist": "none",
}
_RATE_IF_UNKNOWN = Fraction(25)
_LENIENCE_SECONDS = 0.5


class _Scan(NamedTuple):
    """A stream's packets from its first key frame on. Timestamps are in ticks, or None if absent."""

    stamps: list[Any]
    keys: list[Any]
    last_length: int
    first: Any
    """Its first frame, which is where FFmpeg tells how a phone's video is turned."""


def probe_video(blob: Blob) -> Clip:
    with _open_stream(blob) as stream:
        # AVI knows only the order of decoding. Its times hold, but they do not tell which frame is which.
        is_avi = stream.container.format.name == "avi"
        stamps, keys, last_length, first = _scan(blob.name, stream, "dts" if is_avi else "pts")
        rate, tick = stream.average_rate or stream.guessed_rate or _RATE_IF_UNKNOWN, stream.time_base
        check_image(blob.name, first.width, first.height)
        size = Size(*_upright(np.empty((first.height, first.width, 0)), first).shape[1::-1])
    is_stamped = len(set(stamps) - {None}) == len(stamps) and None not in keys
    if not is_stamped:
        stamps, keys, tick, last_length = list(range(len(stamps))), [0], 1 / rate, 1
    shown, starts = np.sort(np.array(stamps, np.int64)), np.sort(np.array(keys, np.int64))
    shown = shown[shown >= starts[0]]  # A stream that was cut may open with frames that nothing can decode.

    def frame(index: int) -> ImageRef:
        if is_avi or not is_stamped:
            return ImageRef(blob, size, timestamp=FrameTimestamp(index, None))
        key = starts[np.searchsorted(starts, shown[index], "right") - 1]
        return ImageRef(blob, size, timestamp=FrameTimestamp(int(shown[index]), int(key)))

    key_frames = np.flatnonzero(np.isin(shown, starts)).tolist() or [0]
    return Clip(blob.name, size, *_timing(shown - shown[0], last_length, tick, rate), frame, key_frames)


def read_frames(refs: Sequence[ImageRef]) -> list[bytes]:
    """Frames of one file, as PPMs."""
    found: dict[tuple[FrameTimestamp | None, Size], bytes] = {}
    for moment, pixels in decode_frames(refs[0].blob, {ref.timestamp for ref in refs if ref.timestamp}):
        sizes = {ref.size for ref in refs if ref.timestamp == moment}
        found |= {(moment, size): as_ppm(size, resized(pixels, size).tobytes()) for size in sizes}
    return [found[ref.timestamp, ref.size] for ref in refs]


def decode_frames(
    blob: Blob, moments: Collection[FrameTimestamp]
) -> Iterator[tuple[FrameTimestamp, NDArray[np.uint8]]]:
    """Upright RGB, in order. Other frames are decoded only as far as these need them, and never converted."""
    left = deque(sorted(moments))
    for may_seek in (True, False):  # Some containers seek past the key frame that was asked for.
        with _open_stream(blob) as stream:
            for frame in _decode(stream, list(left), may_seek):
                yield left.popleft(), _upright(frame.to_ndarray(format="rgb24", threads=1), frame)
        if not left:
            return
    raise DataError(f"{blob.name}: damaged video: some of its frames do not decode", Reason.BAD_FILE)


@contextmanager
def _open_stream(blob: Blob) -> Iterator[Any]:
    try:
        import av
    except ImportError:
        raise RecipeError(f"{blob.name}: video needs PyAV; install dali-mm's `video` extra") from None
    with open_blob(blob) as raw, _failing_late(raw) as file:
        # FFmpeg decodes a frame to learn what an MP4's header says too, at ten times the cost of the rest.
        options = {"skip_frame": "all"} if file.read(8)[4:] == b"ftyp" else {}
        file.seek(0)
        try:
            with av.open(
                file, "r", options=options, container_options=_OPEN_OPTIONS, metadata_errors="ignore"
            ) as container:
                stream = container.streams.best("video")
                if stream is None or stream.codec_context is None:
                    raise DataError(f"{blob.name}: holds no video that FFmpeg decodes", Reason.BAD_FILE)
                if stream.codec_context.width:
                    check_image(blob.name, stream.codec_context.width, stream.codec_context.height)
                stream.codec_context.thread_count = 1  # Files are read side by side.
                yield stream
        except (av.FFmpegError, OSError) as error:
            raise DataError(f"{blob.name}: not a readable video: {error.strerror}", Reason.BAD_FILE) from None


@contextmanager
def _failing_late(file: BinaryIO) -> Iterator[Any]:
    """PyAV takes a read that raises for damage. So it is shown the file's end, and the error comes after."""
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


def _scan(name: str, stream: Any, clock: str) -> _Scan:
    stamps: list[Any] = []
    keys: list[Any] = []
    first, packets, last, most = None, 0, (-(2**63), 0), Limit.FRAMES.most
    for packet in stream.container.demux(stream):
        if first is None and (keys or packet.is_keyframe):
            first = next(iter(packet.decode()), None)
        if not packet.size:
            continue
        packets += 1
        if packets > most:
            Limit.FRAMES.check(packets, name, "frames or more")
        if packet.is_corrupt:
            raise DataError(f"{name}: the video is cut short or damaged", Reason.BAD_FILE)
        if packet.is_keyframe:
            keys.append(getattr(packet, clock))
        if keys and not packet.is_discard:
            stamps.append(getattr(packet, clock))
            last = max(last, (getattr(packet, clock) or 0, packet.duration or 0))
    if first is None or not stamps:
        raise DataError(f"{name}: the video has no frame that decodes", Reason.BAD_FILE)
    if _is_cut_short(stream, packets, (last[0] + last[1]) * stream.time_base):
        raise DataError(f"{name}: the video is cut short", Reason.BAD_FILE)
    return _Scan(stamps, keys, last[1], first)


def _is_cut_short(stream: Any, packets: int, end: float) -> bool:
    """By what the header promises. MPEG streams promise nothing."""
    container = stream.container
    if "matroska" not in container.format.name:
        return "mp4" in container.format.name and packets < len(stream.index_entries)
    promised = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0  # Sound may last longer.
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        promised = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    return bool(end < promised - _LENIENCE_SECONDS)


def _timing(
    stamps: NDArray[np.int64], last_length: int, tick: Fraction, rate: Fraction
) -> tuple[Floats, float]:
    """Each frame's time, and the duration. A steady rate is freed of the rounding of its timestamps."""
    times, steady = stamps.astype(np.float64) * float(tick), np.arange(len(stamps)) / float(rate)
    if np.abs(times - steady).max() <= min(1.01 * tick, 0.25 / rate):
        return steady, float(len(stamps) / rate)
    return times, float(times[-1] + (last_length * tick or times[-1] / (len(times) - 1)))


def _decode(stream: Any, moments: Sequence[FrameTimestamp], may_seek: bool) -> Iterator[Any]:
    """The frame of each moment in turn, until one is missed."""
    stream.codec_context.open()  # Some decoders keep for good the skipping that they are opened with.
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
                yield frame
                break


def _frames(stream: Any, wanted: set[int] | None) -> Iterator[Any]:
    for packet in stream.container.demux(stream):
        go_on()
        is_needed = wanted is None or packet.pts in wanted or not packet.size
        stream.codec_context.skip_frame = "DEFAULT" if is_needed else "NONREF"
        yield from packet.decode()


def _upright(pixels: NDArray[Any], frame: Any) -> NDArray[Any]:
    """By the frame's display matrix, which may turn and mirror."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    (xx, xy), (yx, yy) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(xy) > abs(xx):
        pixels, xx, yy = pixels.swapaxes(0, 1), yx, xy
    return pixels[:: -1 if yy < 0 else 1, :: -1 if xx < 0 else 1]


def resized(pixels: NDArray[np.uint8], size: Size) -> NDArray[Any]:
    if pixels.shape[:2] == size[::-1]:
        return pixels
    return cv2.resize(np.ascontiguousarray(pixels), size, interpolation=cv2.INTER_AREA)
