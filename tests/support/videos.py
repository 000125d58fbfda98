"""Writes H.264 files whose frames tell their numbers."""

import os
import struct
from fractions import Fraction

import cv2
import numpy as np
import pytest

from tests.support.files import photo


def numbered_frame(number, size):
    """A picture that moves, with the number's bits as black and white bars along the top."""
    pixels = np.roll(np.asarray(photo(size)), 2 * number, axis=1)
    bits = np.array([number >> bit & 1 for bit in range(8)], np.uint8)
    pixels[: size[1] // 2] = 255 * bits[np.arange(size[0]) * 8 // size[0], None]
    return pixels


def frame_number(levels):
    height, width = levels.shape[:2]
    return sum(int(levels[height // 4, (2 * bit + 1) * width // 16, 1] > 128) << bit for bit in range(8))


def write_video(
    path,
    frames=30,
    *,
    size=(96, 64),
    rate=10,
    times=None,
    rotation=0,
    keys=None,
    codec="libx264",
    mirrored=False,
    **container,
):
    """With B-frames, and a key frame at every twelfth. ``times`` gives a varying rate, in seconds."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w", options=container) as file:
        spacing = "keyint=12" if keys is None else "keyint=9999:min-keyint=1:scenecut=0"
        options = {"crf": "12", "x264-params": f"{spacing}:b-adapt=0"} if codec == "libx264" else {}
        stream = file.add_stream(codec, rate, options=options)
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = (
            *size,
            "yuv420p",
        )
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation or mirrored:
            if not hasattr(stream, "set_display_rotation"):
                pytest.skip("this PyAV cannot write a turned video")
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number in range(frames if times is None else len(times)):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number, size), "rgb24")
            frame.pts = number if times is None else round(1000 * times[number])
            frame.pict_type = av.video.frame.PictureType["I" if number in (keys or ()) else "NONE"]
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))  # As root, SVT-AV1 takes real-time priority.
    return path


def by_opencv(path):
    """All frames [T, H, W, 3], and the frame rate."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return np.stack(frames), capture.get(cv2.CAP_PROP_FPS)


def with_edit_list(path, pieces, rate=10):
    """Makes an MP4 of ``write_video`` show only these pieces, each a first frame and a number of frames."""
    data = bytearray(path.read_bytes())
    movie_scale, media_scale = (
        struct.unpack_from(">I", data, data.rindex(box) + 16)[0] for box in (b"mvhd", b"mdhd")
    )
    at = data.rindex(b"elst") - 4
    length, delay = struct.unpack_from(">I16xi", data, at)
    entries = b"".join(
        struct.pack(">IiI", count * movie_scale // rate, delay + first * media_scale // rate, 1 << 16)
        for first, count in pieces
    )
    box = struct.pack(">I4sII", 16 + len(entries), b"elst", 0, len(pieces)) + entries
    for parent in (data.rindex(name) - 4 for name in (b"moov", b"trak", b"edts")):
        struct.pack_into(">I", data, parent, struct.unpack_from(">I", data, parent)[0] + len(box) - length)
    data[at : at + length] = box
    path.write_bytes(data)
    return path
