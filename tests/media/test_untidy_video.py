"""A video that FFmpeg plays gives the frames of a plain pass of PyAV, however it was cut, joined or saved."""

import io
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from dali_mm.core.media import Blob
from dali_mm.media.video import probe_video, read_frames
from tests.support.batches import load, once, picture_levels
from tests.support.files import ROOT, llava, write_rows
from tests.support.videos import frame_number, numbered_frame, with_edit_list, write_video

av = pytest.importorskip("av")

FIXTURES = ROOT / "tests/fixtures/media"
SIZE = (96, 64)


def plain_pass(path):
    with av.open(str(path)) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


def frames_at(clip, indexes):
    frames = dict(read_frames([*map(clip.frame, indexes)]))
    return [frames[index] for index in range(len(frames))]


def assert_gives_the_plain_pass(path, count):
    clip, expected = probe_video(Blob(str(path))), plain_pass(path)
    assert len(clip.times) == len(expected) == count
    assert clip.times[0] == 0
    assert (np.diff([*clip.times, clip.duration]) > 0).all()
    for indexes in (range(count), range(3, count, 7), [count - 1], [count // 2]):
        for index, pixels in zip(indexes, frames_at(clip, indexes), strict=True):
            assert np.array_equal(pixels, expected[index]), index
    return clip


def encode(file, container, numbers=range(40), codec="libx264", prepare=lambda stream: None):
    with av.open(file, "w", format=container) as output:
        options = {"crf": "12", "x264-params": "keyint=12:b-adapt=0"} if codec == "libx264" else {}
        stream = output.add_stream(codec, 10, options=options)
        stream.codec_context.width, stream.codec_context.height = SIZE
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        prepare(stream)
        for number in numbers:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(numbered_frame(number, SIZE), "rgb24")))
        output.mux(stream.encode())


@pytest.mark.parametrize("name", ["hidden-frames.webm", "open-gop-cut.mkv"])
def test_packets_that_give_no_frame(name):
    assert_gives_the_plain_pass(FIXTURES / name, 60)


def test_transport_streams_that_were_joined(tmp_path):
    pieces = []
    for first in (0, 20, 40):
        encode(piece := io.BytesIO(), "mpegts", range(first, first + 20))
        pieces.append(piece.getvalue())
    (tmp_path / "a.ts").write_bytes(b"".join(pieces))
    clip = assert_gives_the_plain_pass(tmp_path / "a.ts", 60)
    np.testing.assert_allclose(clip.times, np.arange(60) / 10, atol=1e-3)
    assert [*map(frame_number, frames_at(clip, [5, 25, 45]))] == [5, 25, 45]


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("matroska", "libx264"),
        ("webm", "libvpx-vp9"),
        ("flv", "libx264"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("h264", "libx264"),
        ("mjpeg", "mjpeg"),
    ],
)
def test_a_file_that_was_written_to_a_pipe_or_has_no_timestamps(tmp_path, container, codec):
    with (tmp_path / "a.bin").open("wb") as file:
        encode(SimpleNamespace(write=file.write), container, codec=codec)
    assert_gives_the_plain_pass(tmp_path / "a.bin", 40)


def test_a_recording_that_starts_between_two_key_frames(tmp_path):
    data = write_video(tmp_path / "a.ts", 48).read_bytes()
    (tmp_path / "a.ts").write_bytes(data[len(data) // 3 // 188 * 188 :])
    assert_gives_the_plain_pass(tmp_path / "a.ts", 24)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animated_picture_that_is_named_as_a_video_is_a_video(tmp_path, renderer, kind):
    first, *others = (Image.fromarray(numbered_frame(number, SIZE)) for number in range(12))
    first.save(tmp_path / "a.mp4", kind, save_all=True, append_images=others, duration=100, lossless=True)
    rows = write_rows(tmp_path / "rows.json", [llava("<video>?", "!", video="a.mp4")])
    (batch,), _ = load(once("conversations", rows, videos={"frames": 4}, on_error="raise"), **renderer)
    assert [*map(frame_number, picture_levels(batch))] == [0, 3, 6, 9]
    assert probe_video(Blob(str(tmp_path / "a.mp4"))).duration == pytest.approx(1.2)


@pytest.mark.parametrize(("ratio", "width"), [(Fraction(4, 3), 128), (Fraction(3, 4), 72)])
def test_non_square_pixels_are_made_square(tmp_path, ratio, width):
    path = tmp_path / "a.mp4"
    encode(
        str(path), "mp4", prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", ratio)
    )
    (pixels,) = frames_at(probe_video(Blob(str(path))), [9])
    expected = Image.fromarray(plain_pass(path)[9]).resize((width, 64), Image.BICUBIC)
    assert np.abs(pixels.astype(int) - expected).mean() < 1.5


@pytest.mark.parametrize(
    ("colourspace", "transfer", "red_weight", "blue_weight"),
    [(2, 2, 0.299, 0.114), (1, 1, 0.2126, 0.0722), (9, 16, 0.2627, 0.0593)],
    ids=["untagged is BT.601", "BT.709", "HDR is not tone-mapped"],
)
def test_the_colour_matrix_follows_the_tag(tmp_path, colourspace, transfer, red_weight, blue_weight):
    y, u, v = 120, 100, 170
    with av.open(str(tmp_path / "a.mkv"), "w") as output:
        stream = output.add_stream("ffv1", 10)
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = (
            1280,
            720,
            "yuv444p",
        )
        stream.codec_context.colorspace, stream.codec_context.color_trc = colourspace, transfer
        planes = np.broadcast_to(np.uint8([y, u, v])[:, None, None], (3, 720, 1280)).copy()
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv444p")), *stream.encode()])
    luma = (y - 16) / 219
    red, blue = (luma + 2 * (1 - k) * (c - 128) / 224 for k, c in ((red_weight, v), (blue_weight, u)))
    green = (luma - red_weight * red - blue_weight * blue) / (1 - red_weight - blue_weight)
    (pixels,) = frames_at(probe_video(Blob(str(tmp_path / "a.mkv"))), [0])
    np.testing.assert_allclose(pixels[9, 9], 255 * np.array([red, green, blue]), atol=1.5)


@pytest.mark.parametrize("pieces", [[(0, 20), (40, 20)], [(30, 20), (5, 20)], [(5, 15), (22, 25)]])
def test_an_edit_list_of_two_pieces_plays_evenly(tmp_path, pieces):
    clip = probe_video(Blob(str(with_edit_list(write_video(tmp_path / "a.mp4", 70), pieces))))
    frames = dict(read_frames([clip.frame(index) for index in range(len(clip.times))]))
    assert [frame_number(frames[index]) for index in range(40)] == [
        n for first, count in pieces for n in range(first, first + count)
    ]
    assert (clip.duration, clip.times.tolist()) == (4, pytest.approx(np.arange(40) / 10))


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_tags_that_are_not_utf_8(tmp_path, container):
    def add_tags(stream):
        stream.metadata["handler_name"] = stream.container.metadata["title"] = "caf# au lait"

    encode(str(path := tmp_path / "tagged"), container, prepare=add_tags)
    expected = plain_pass(path)[7]
    data = path.read_bytes()
    assert b"caf#" in data
    path.write_bytes(data.replace(b"caf#", b"caf\xe9"))
    assert np.array_equal(frames_at(probe_video(Blob(str(path))), [7])[0], expected)
