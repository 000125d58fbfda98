"""The decoder of reduced JPEGs agrees with libjpeg, and leaves to it whatever is unusual or damaged."""

import io
from random import Random

import cv2
import matplotlib
import numpy as np
import pytest
import simplejpeg
from PIL import Image

from dali_mm.media.jpeg import plain_header
from dali_mm.media.jpeg_scan import only_scan
from dali_mm.render.host.jpeg_reduced import Tolerance, bytes_needed, decode_reduced

PHOTO = Image.open(f"{matplotlib.get_data_path()}/sample_data/grace_hopper.jpg").convert("RGB")
GUARD = 256


def saved(image, **options):
    image.save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def sampled(size, sampling):
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    return cv2.imencode(".jpg", np.asarray(PHOTO.resize(size)), options)[1].tobytes()


def decoded(data, eighths=8):
    header = plain_header(data)
    if not (header and (scan := only_scan(data, header))):
        return None
    memory = np.full(bytes_needed(data, scan, header.size, eighths) + 2 * GUARD, 77, np.uint8)
    anything = Tolerance(np.zeros((3, 64), np.float32), np.inf, (0, 0, *header.size))
    pixels = decode_reduced(data, scan, header.size, eighths, anything, memory[GUARD:-GUARD])
    assert set(memory[:GUARD]) == set(memory[-GUARD:]) == {77}
    return pixels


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
        saved(PHOTO, progressive=True),
        saved(PHOTO, keep_rgb=True, subsampling=0),
        saved(PHOTO.convert("CMYK")),
        saved(PHOTO, qtables=[[300] * 64]),
        sampled((64, 64), 411),
        saved(PHOTO)[:-2],
        saved(PHOTO)[:-2] + b"spare\xff\xd9",
        saved(PHOTO, restart_marker_rows=1).replace(b"\xff\xd3", b"\xff\xd4"),
    ],
    ids=["progressive", "RGB", "CMYK", "16-bit steps", "4:1:1", "no end", "spare bytes", "wrong restart"],
)
def test_an_unusual_file_is_left_to_libjpeg(data):
    assert decoded(data) is None


def test_a_damaged_file_is_only_decoded_if_libjpeg_has_no_complaint():
    random, accepted = Random(0), 0
    files = [saved(PHOTO.resize((90, 50)), **options) for options in ({}, {"restart_marker_blocks": 2})]
    for _ in range(3000):
        data = bytearray(random.choice(files))
        at = random.randrange(20, len(data))
        data[at : at + random.choice([0, 1, 1, 1, 40])] = random.randbytes(random.choice([0, 1, 1, 1, 9]))
        if (pixels := decoded(bytes(data), 2)) is not None:
            whole = simplejpeg.decode_jpeg(bytes(data), strict=True)
            assert pixels.shape[:2] == (-(-len(whole) // 4), -(-whole.shape[1] // 4))
            accepted += 1
    assert 300 < accepted < 2000
