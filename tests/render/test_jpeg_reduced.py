"""The decoder of reduced JPEGs agrees with libjpeg, and leaves to it whatever is unusual or damaged."""

import io
from random import Random

import cv2
import matplotlib
import numpy as np
import pytest
import simplejpeg
from PIL import Image, ImageFile

from dali_mm.media.jpeg import plain_header
from dali_mm.media.jpeg_scan import read_coding
from dali_mm.render.host.jpeg_reduced import Tolerance, decode_reduced

PHOTO = Image.open(f"{matplotlib.get_data_path()}/sample_data/grace_hopper.jpg").convert("RGB")
GUARD = 256


def saved(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def sampled(size, sampling):
    if not hasattr(cv2, "IMWRITE_JPEG_SAMPLING_FACTOR"):
        pytest.skip("this OpenCV cannot choose the sampling")
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    return cv2.imencode(".jpg", np.asarray(PHOTO.resize(size)), options)[1].tobytes()


def decoded(data, eighths=8):
    header = plain_header(data)
    if not (header and (coding := read_coding(data, header))):
        return None
    memory = []

    def allocate(size):
        memory.append(np.full(size + 2 * GUARD, 77, np.uint8))
        return memory[0][GUARD:-GUARD]

    anything = Tolerance(np.zeros((3, 64), np.float32), np.inf, (0, 0, *header.size))
    found = decode_reduced(data, coding, header.size, {eighths: anything}, allocate)
    assert set(memory[0][:GUARD]) == set(memory[0][-GUARD:]) == {77}
    return found and found[0]


def by_pillow(data):
    return np.atleast_3d(np.asarray(Image.open(io.BytesIO(data)), int))


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (129, 17), (523, 301)])
@pytest.mark.parametrize(
    "options",
    [
        {"quality": 100},
        {"quality": 8},
        {"quality": 97, "optimize": True},
        {"restart_marker_blocks": 3},
        {"restart_marker_rows": 1, "comment": "\xff" * 9},
    ],
    ids=str,
)
def test_every_coefficient_is_read(size, options):
    noise = Image.fromarray(np.random.default_rng(0).integers(60, 196, (*size[::-1], 3), np.uint8))
    for image in (PHOTO.resize(size), noise):
        # Both decoders round each channel, and libjpeg also rounds before it converts them to RGB.
        for mode, limit in (("L", 1), ("RGB", 3)):
            data = saved(image.convert(mode).point(lambda level: 64 + level // 2), subsampling=0, **options)
            assert np.abs(decoded(data) - by_pillow(data)).max() <= limit


@pytest.mark.parametrize("size", [(1, 1), (7, 90), (129, 17), (523, 301)])
@pytest.mark.parametrize("options", [{"quality": 100}, {"quality": 8}, {"restart_marker_blocks": 3}], ids=str)
def test_a_progressive_file_gives_the_pixels_of_a_sequential_one(size, options, monkeypatch):
    monkeypatch.setattr(ImageFile, "MAXBLOCK", 1 << 21)  # Pillow writes such a file in one piece.
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8))
    for image in (PHOTO.resize(size), PHOTO.resize(size).convert("L"), noise, Image.new("RGB", size, "teal")):
        for sampling in range(3):
            one, many = (saved(image, subsampling=sampling, progressive=on, **options) for on in (0, 1))
            assert np.array_equal(decoded(many), decoded(one).copy())


@pytest.mark.parametrize("sampling", [444, 422, 440, 420])
@pytest.mark.parametrize("eighths", range(2, 9))
def test_each_size_and_sampling_gives_the_picture_in_place(sampling, eighths):
    data = sampled((1048, 616), sampling)
    found, size = Image.fromarray(decoded(data, eighths)), (131, 77)
    assert found.size == (131 * eighths, 77 * eighths)
    expected = np.asarray(Image.open(io.BytesIO(data)).resize(size, Image.BICUBIC), int)
    assert np.abs(np.asarray(found.resize(size, Image.BICUBIC)) - expected).mean() < 0.8


@pytest.mark.parametrize(
    "data",
    [
        saved(PHOTO, progressive=True).rpartition(b"\xff\xc4")[0] + b"\xff\xd9",
        saved(PHOTO, keep_rgb=True, subsampling=0),
        saved(PHOTO.convert("CMYK")),
        saved(PHOTO, qtables=[[300] * 64]),
        saved(PHOTO)[:-2],
        saved(PHOTO)[:-2] + b"spare\xff\xd9",
        saved(PHOTO, restart_marker_rows=1).replace(b"\xff\xd3", b"\xff\xd4"),
    ],
    ids=["a scan less", "RGB", "CMYK", "16-bit steps", "no end", "spare bytes", "wrong restart"],
)
def test_an_unusual_file_is_left_to_libjpeg(data):
    assert decoded(data) is None


def test_a_rare_sampling_is_left_to_libjpeg():
    assert decoded(sampled((64, 64), 411)) is None


def test_a_damaged_file_is_only_decoded_if_libjpeg_has_no_complaint():
    random, accepted = Random(0), 0
    files = [
        saved(PHOTO.resize((90, 50)), progressive=progressive, restart_marker_blocks=interval)
        for progressive in (False, True)
        for interval in (0, 2)
    ]
    for _ in range(4000):
        data = bytearray(random.choice(files))
        at = random.randrange(20, len(data))
        data[at : at + random.choice([0, 1, 1, 1, 40])] = random.randbytes(random.choice([0, 1, 1, 1, 9]))
        if (pixels := decoded(bytes(data), 2)) is not None:
            whole = simplejpeg.decode_jpeg(bytes(data), strict=True)
            assert pixels.shape[:2] == (-(-len(whole) // 4), -(-whole.shape[1] // 4))
            accepted += 1
    assert 300 < accepted < 2000
