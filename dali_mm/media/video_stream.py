"""Opens the video stream of a file with PyAV, and decodes it from its current position."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any, BinaryIO

from dali_mm.core.media import Blob
from dali_mm.errors import DataError, Reason, RecipeError
from dali_mm.storage.files import open_blob
from dali_mm.util.limits import check_image
from dali_mm.util.threads import stop_if_asked

_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,live_flv,asf,ogg,ivf,mxf,nut,rm,swf,wtv,gxf,nsv,dhav,cine"
_RAW_STREAMS = "h261,h263,h264,hevc,vvc,mpegvideo,m4v,vc1,av1,obu,dirac,dnxhd,dv,mjpeg,mpjpeg,yuv4mpegpipe"
_PICTURES = "gif,apng,flic,jpeg_pipe"
# FFmpeg also reads playlists, which would let a dataset open other files and URLs.
_OPEN_OPTIONS = {
    "format_whitelist": f"{_CONTAINERS},{_RAW_STREAMS},{_PICTURES}",
    "protocol_whitelist": "none",
}
_SLICE_HEADER_BYTES = 256
_MAX_BYTES_OF_EMPTY_PACKET = 128
"""An H.264 or HEVC packet that is larger than this is taken to hold a picture."""


@contextmanager
def open_stream(blob: Blob) -> Iterator[Any]:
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
                file, "r", options=options, container_options=_OPEN_OPTIONS, **_any_tags()
            ) as container:
                covers = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails
                candidates = (container.streams.best("video"), *container.streams.video)
                stream = next((s for s in candidates if s is not None and not s.disposition & covers), None)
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


@cache
def _any_tags() -> dict[str, Any]:
    """Returns the argument with which PyAV before version 19 accepts tags that are not UTF-8."""
    import av

    return {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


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


def is_mpeg_stream(stream: Any) -> bool:
    """Returns whether the container is an MPEG transport or program stream, which has no index."""
    return stream.container.format.name in ("mpegts", "mpeg")


def packets_of(stream: Any) -> Iterator[Any]:
    """Yields the stream's packets, without the empty ones, which a decoder would take for the end."""
    for packet in stream.container.demux(stream):
        stop_if_asked()
        if packet.size:
            yield packet


def decoded(stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Yields the frames that the packets decode to, in the order in which they are shown.

    The decoder may refuse packets before the first frame, because a recording can start anywhere. Later it
    may only refuse packets that hold no frame.
    """
    import av

    decoder, has_started = stream.codec_context, False
    for packet in packets:
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            if has_started and shows_frame(decoder.name, packet):
                raise
            continue
        has_started = has_started or bool(frames)
        yield from frames
    yield from decoder.decode(None)


def without_pixels(stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Yields packets whose frames have the right size, order and side data, but may lack their pixels.

    Of the slices of H.264 only the start is kept, which makes decoding twenty times as fast.
    """
    import av

    if is_h264 := stream.codec_context.name == "h264":
        stream.codec_context.options = {"ec": "0"}  # It would paint over what is missing.
    for packet in packets:
        if not (is_h264 and not packet.is_discard and (units := _units(bytes(packet)))):
            yield packet
            continue
        units = [unit[:_SLICE_HEADER_BYTES] if 1 <= unit[0] & 0x1F <= 5 else unit for unit in units]
        short = av.Packet(b"".join(len(unit).to_bytes(4, "big") + unit for unit in units))
        short.pts, short.dts, short.is_keyframe = packet.pts, packet.dts, packet.is_keyframe
        yield short


def shows_frame(codec: str, packet: Any) -> bool:
    """Returns False if the packet's own header says that it gives no frame to show.

    Such a packet holds a hidden frame, which only serves to predict others, or it holds no picture at all.
    """
    if codec.startswith(("h264", "hevc")):
        return packet.size > _MAX_BYTES_OF_EMPTY_PACKET or _has_slice(codec, bytes(packet))
    if codec in ("vp8", "libvpx"):
        return bool(memoryview(packet)[0] & 0x10)
    if codec in ("vp9", "libvpx-vp9"):
        first, last = memoryview(packet)[0], memoryview(packet)[-1]
        is_superframe = last >> 5 == 0b110  # A superframe joins hidden frames to one that is shown.
        flags = first << 1 if first & 0x30 == 0x30 else first  # Profile 3 has one more bit before the flags.
        return is_superframe or bool(flags & 0b1010)  # These are show_existing_frame and show_frame.
    if codec == "theora":
        return not memoryview(packet)[0] & 0x80
    return True


def _has_slice(codec: str, data: bytes) -> bool:
    """Returns whether an H.264 or HEVC packet has a NAL unit with a part of a picture."""
    headers = [unit[0] for unit in _units(data) or data.split(b"\0\0\1")[1:] if unit]
    if codec.startswith("h264"):
        return not headers or any(1 <= header & 0x1F <= 5 for header in headers)
    return not headers or any(header >> 1 < 32 for header in headers)


def _units(data: bytes) -> list[bytes]:
    """Returns the NAL units of a packet with four bytes of length before each, as in MP4, or else none."""
    units, offset = [], 0
    while offset + 4 < len(data):
        start, offset = offset + 4, offset + 4 + int.from_bytes(data[offset : offset + 4], "big")
        units.append(data[start:offset])
    return [unit for unit in units if unit] if offset == len(data) else []
