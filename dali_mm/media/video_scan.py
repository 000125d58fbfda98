"""Lists the frames that a video decodes to, from its packets where they tell, and else by decoding it.

In an ordinary file each packet is one frame, and its timestamp gives the frame's place. The scan checks that
on the timestamps of all packets and on the first decoded frames. A file that fails a check is decoded whole,
and the result is kept in the cache of indexes.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason
from dali_mm.media.video_stream import (
    decoded,
    is_mpeg_stream,
    open_stream,
    packets_of,
    shows_frame,
    without_pixels,
)
from dali_mm.media.video_times import NO_TIMESTAMP, Timing
from dali_mm.storage.cache import cached_array
from dali_mm.storage.files import open_blob
from dali_mm.storage.locations import stamp_of
from dali_mm.util.limits import Limit

FRAMES_VERSION = 2
"""The version of the rules that make a video's frames. It is part of the name of whatever caches them."""

_RATE_IF_UNKNOWN = Fraction(25)
_DURATION_TOLERANCE_SECONDS = 0.5
_MAX_BYTES_OF_UNCODED_MPEG4_FRAME = 19
_MAX_PACKETS_FROM_JOIN_TO_KEY = 2
_MATROSKA_OF_UNKNOWN_LENGTH = re.compile(rb"\x18\x53\x80\x67(\xff|\x01\xff{7})")


class Scan(NamedTuple):
    """The frames of a video, in the order in which they are shown."""

    timing: Timing
    is_key: NDArray[np.bool_]
    key_timestamps: NDArray[np.int64] | None
    """The timestamps at which decoding can start, or None if frames are found by counting from the start."""
    first_frame: Any
    """The first decoded frame, which has the video's size and rotation."""
    pixel_aspect: Fraction
    """The width of a pixel divided by its height."""


@dataclass(slots=True)
class _Packets:
    """The packets of a stream that hold a frame, in the order of decoding, and what the first ones gave."""

    timestamps: list[int] = field(default_factory=list)
    durations: list[int] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    """The indexes of the key frames."""
    discarded: list[int] = field(default_factory=list)
    """The indexes of the frames that an edit list leaves out."""
    corrupt: list[int] = field(default_factory=list)
    """The indexes of the packets that the container reports as damaged."""
    count_with_hidden: int = 0
    smallest_bytes: int = 2**63
    first_frames: list[Any] = field(default_factory=list)
    decoded_count: int = 0
    """The number of packets that were decoded to get ``first_frames``."""


def scan_video(blob: Blob) -> Scan:
    """Lists the video's frames. Raises ``DataError`` if it is damaged or cut short."""
    with suppress(DataError):
        return _scan(blob, skips_pixels=True)
    return _scan(blob, skips_pixels=False)


def _scan(blob: Blob, skips_pixels: bool) -> Scan:
    with open_stream(blob) as stream:
        container_name, may_jump = stream.container.format.name, is_mpeg_stream(stream)
        # AVI stores only decoding timestamps. They give the right times, but they do not identify frames.
        is_avi = container_name == "avi"
        packets = _read_packets(blob.name, stream, "dts" if is_avi else "pts", skips_pixels)
        if container_name == "jpeg_pipe" and len(packets.timestamps) == 1:
            raise DataError(f"{blob.name}: it is a still picture, not a video", Reason.BAD_FILE)
        _check_whole(blob, stream, packets)
        are_packets_frames = _are_packets_frames(stream, packets, is_avi)
        timestamps, tick = np.array(packets.timestamps, np.int64), stream.time_base
        rate = stream.average_rate or stream.guessed_rate or _RATE_IF_UNKNOWN
        if timestamps.max() == NO_TIMESTAMP and (duration := int(np.median(packets.durations))):
            rate = (1 / (duration * tick)).limit_denominator(1001)  # A raw stream always claims a rate of 25.
        stated_ticks = stream.duration if "mp4" in container_name else None
        pixel_aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or Fraction(1)
    last_duration = packets.durations[timestamps.argmax()]
    if are_packets_frames:
        key_timestamps = timestamps[packets.keys]
        timestamps = np.sort(np.delete(timestamps, packets.discarded))
        is_key = np.isin(timestamps, key_timestamps)
    else:
        timestamps, key_flags = _cached_decoding(blob, is_avi, refuses_corrupt=bool(packets.corrupt)).T
        is_key = key_flags.astype(bool)
        key_timestamps = np.union1d(timestamps[:1], timestamps[is_key])
    # A frame of an animated picture is painted over the earlier ones, whatever its packet says.
    is_counted = is_avi or container_name in ("gif", "apng") or not _is_increasing(timestamps)
    timing = Timing(timestamps, tick, rate, last_duration, may_jump)
    # Where the pieces of an edit list meet, FFmpeg's timestamps can be off by a few frames.
    usual = int(np.median(packets.durations))
    is_even = (
        usual
        and len(set(packets.durations[:-1])) == 1
        and abs((stated_ticks or 0) - usual * len(timestamps)) < usual
    )
    if is_even:
        timing = timing._replace(is_even=True, rate=1 / (usual * tick))
    return Scan(timing, is_key, None if is_counted else key_timestamps, packets.first_frames[0], pixel_aspect)


def _read_packets(name: str, stream: Any, timestamp_field: str, skips_pixels: bool) -> _Packets:
    """Reads all packets, and decodes as many as it takes to get the first frame."""
    packets, codec, max_frames = _Packets(), stream.codec_context.name, Limit.FRAMES.maximum

    def recorded() -> Iterator[Any]:
        for packet in packets_of(stream):
            index = len(packets.timestamps)
            packets.count_with_hidden += 1
            if index >= max_frames:
                Limit.FRAMES.check(index + 1, name, "frames or more")
            if packet.is_corrupt:
                packets.corrupt.append(index)
            if shows_frame(codec, packet):
                timestamp = getattr(packet, timestamp_field)
                packets.timestamps.append(NO_TIMESTAMP if timestamp is None else timestamp)
                packets.durations.append(packet.duration or 0)
                packets.smallest_bytes = min(packets.smallest_bytes, packet.size)
                if packet.is_keyframe:
                    packets.keys.append(index)
                if packet.is_discard:
                    packets.discarded.append(index)
            yield packet

    def until_first_frame() -> Iterator[Any]:
        while not packets.first_frames and (packet := next(unread, None)) is not None:
            yield packet

    unread = recorded()
    for frame in decoded(
        stream, without_pixels(stream, until_first_frame()) if skips_pixels else until_first_frame()
    ):
        packets.first_frames.append(frame)
    packets.decoded_count = len(packets.timestamps)
    for _ in unread:
        pass
    if not packets.first_frames or not packets.timestamps:
        raise DataError(f"{name}: the video has no frame that decodes", Reason.BAD_FILE)
    return packets


def _check_whole(blob: Blob, stream: Any, packets: _Packets) -> None:
    """Raises ``DataError`` if the container reports damage, or holds less than its header states."""
    for index in packets.corrupt:
        # Where two transport streams were joined, FFmpeg reports lost data just before a key frame.
        is_before_key = any(0 <= key - index <= _MAX_PACKETS_FROM_JOIN_TO_KEY for key in packets.keys)
        if not (is_before_key and stream.container.format.name == "mpegts"):
            raise DataError(f"{blob.name}: the video is cut short or damaged", Reason.BAD_FILE)
    if _is_cut_short(blob, stream, packets):
        raise DataError(f"{blob.name}: the video is cut short", Reason.BAD_FILE)


def _is_cut_short(blob: Blob, stream: Any, packets: _Packets) -> bool:
    """Returns whether an MP4 or Matroska file holds less than its header states.

    Other containers are not checked. An MPEG stream, for example, does not state its length.
    """
    container = stream.container
    if "mp4" in container.format.name:
        missing_count = len(stream.index_entries) - packets.count_with_hidden
        return missing_count > 0 and missing_count > sum(entry.size == 0 for entry in stream.index_entries)
    if "matroska" not in container.format.name:
        return False
    # The container's duration counts only if there is no other stream, since audio may outlast the video.
    stated_seconds = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
    if tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        stated_seconds = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    end = sum(max(zip(packets.timestamps, packets.durations, strict=True)))
    if end * stream.time_base >= stated_seconds - _DURATION_TOLERANCE_SECONDS:
        return False
    # A file that was written to a pipe states no length in bytes, and its duration is a guess.
    with open_blob(blob) as file:
        return not _MATROSKA_OF_UNKNOWN_LENGTH.search(file.read(128))


def _are_packets_frames(stream: Any, packets: _Packets, is_avi: bool) -> bool:
    """Returns whether each packet can be trusted to give one frame, at the place that its timestamp says."""
    decoder, timestamps = stream.codec_context, np.array(packets.timestamps, np.int64)
    if packets.corrupt or packets.keys[:1] != [0] or not _is_increasing(np.sort(timestamps)):
        return False
    if decoder.name == "mpeg4" and packets.smallest_bytes <= _MAX_BYTES_OF_UNCODED_MPEG4_FRAME:
        return False
    if decoder.name in ("h264", "hevc") and packets.first_frames[0].interlaced_frame:
        return False  # Each of a frame's two fields may have a packet of its own.
    first_indexes = np.setdiff1d(np.arange(packets.decoded_count), packets.discarded)
    if is_avi:
        return len(packets.first_frames) == len(first_indexes)
    if [frame.pts for frame in packets.first_frames] != sorted(timestamps[first_indexes].tolist()):
        return False
    # A frame is shown at most `reorder_depth` places before the place at which it is decoded. If a codec
    # reorders frames but the timestamps do not, they are probably those of decoding.
    max_advance = (np.argsort(timestamps) - np.arange(len(timestamps))).max()
    return bool(min(1, decoder.reorder_depth) <= max_advance <= decoder.reorder_depth)


def _is_increasing(timestamps: NDArray[np.int64]) -> bool:
    """Returns whether every timestamp is present and later than the one before it."""
    return bool(timestamps[0] != NO_TIMESTAMP and (timestamps[1:] > timestamps[:-1]).all())


def _cached_decoding(blob: Blob, is_avi: bool, refuses_corrupt: bool) -> NDArray[np.int64]:
    """Decodes the whole video, and returns [frames, 2]: each frame's timestamp, and 1 for a key frame."""
    import av

    def decode() -> list[NDArray[np.int64]]:
        rows = []
        with open_stream(blob) as stream:
            for frame in decoded(stream, packets_of(stream)):
                if refuses_corrupt and frame.is_corrupt:
                    raise DataError(f"{blob.name}: the video is cut short or damaged", Reason.BAD_FILE)
                timestamp = frame.dts if is_avi else frame.pts
                rows.append((NO_TIMESTAMP if timestamp is None else timestamp, frame.key_frame))
        return [np.array(rows, np.int64)]

    if blob.data is not None:
        return decode()[0]
    file, start = blob.extent[:2] if blob.extent else (blob.name, 0)
    stamp = stamp_of(file), FRAMES_VERSION, av.__version__, av.library_versions["libavcodec"]
    return cached_array(f"frames of {file} at {start}", stamp, np.int64, decode).reshape(-1, 2)
