"""A JPEG is decoded at a reduced scale only where the result stays within 1 grey level of Pillow's."""

import io
from dataclasses import replace
from functools import cache
from pydoc_data.topics import topics

import cv2
import matplotlib
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from dali_mm.core.media import Blob
from dali_mm.core.render import LEVELS, Render
from dali_mm.geometry.camera import Camera, Size
from dali_mm.geometry.lens import Lens
from dali_mm.geometry.undistortion import widest_undistortion
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.header import probe
from dali_mm.render import early_resize, job_files
from dali_mm.render.host import decoding

ASSETS = matplotlib.get_data_path()
SIZE = (1603, 1205)
PROGRESSIVE = 80
"""The quality at which files are saved in several scans."""
FILTERS = {"linear": Image.BILINEAR, "cubic": Image.BICUBIC, "lanczos": Image.LANCZOS}


def portrait():
    return Image.open(f"{ASSETS}/sample_data/grace_hopper.jpg")


def smooth_photo():
    return portrait().crop((0, 0, 512, 384)).resize(SIZE, Image.LANCZOS)


def sharp_photo():
    image = Image.new("RGB", SIZE)
    for top, left in np.ndindex(5, 7):
        image.paste(portrait().resize((256, 300), Image.LANCZOS), (256 * left, 300 * top))
    return image


def page(height, paper, inks):
    image, words = Image.new("RGB", SIZE, paper), " ".join(topics.values()).split()
    font = ImageFont.truetype(f"{ASSETS}/fonts/ttf/DejaVuSans.ttf", height)
    for line, top in enumerate(range(0, SIZE[1], height * 4 // 3)):
        text = " ".join(words[40 * line : 40 * line + 40])
        ImageDraw.Draw(image).text((20, top), text, inks[line % len(inks)], font)
    return image


def stripes(period):
    waves = 35 * np.sin(2 * np.pi * np.arange(SIZE[0]) / period)[:, None]
    return Image.fromarray(np.uint8(0.7 * np.asarray(smooth_photo()) + 38 + waves))


def window_with_a_photo():
    image = Image.new("RGB", SIZE, "white")
    image.paste(page(14, "#f0f0f8", ["black", "#00e"]).crop((0, 0, 500, SIZE[1])))
    image.paste(portrait(), (800, 300))
    return image


PICTURES = {
    "smooth photo": smooth_photo,
    "sharp photo": sharp_photo,
    "scan": lambda: page(30, "#f4f0e8", ["#111"]).filter(ImageFilter.GaussianBlur(0.8)),
    "grey scan": lambda: page(24, "white", ["black"]).convert("L"),
    "screenshot": lambda: page(12, "white", ["black", "#00e", "#c00"]),
    "dark screenshot": lambda: page(22, "#1e1e1e", ["#d4d4d4", "#569cd6", "#ce9178"]),
    "red on green": lambda: page(14, (0, 130, 0), ["red"]),
    "window": window_with_a_photo,
    "large text": lambda: page(60, "white", ["black"]),
    "grey photo": lambda: smooth_photo().convert("L"),
    "wide stripes": lambda: stripes(6.1),
    "fine stripes": lambda: stripes(2.2),
    "stripes": lambda: stripes(4.3),
}


@cache
def jpeg(name, quality):
    PICTURES[name]().save(file := io.BytesIO(), "JPEG", quality=quality, progressive=quality == PROGRESSIVE)
    return file.getvalue()


def difference(data, size, box=(0, 0, *SIZE), filter_="cubic"):
    render = Render(probe(Blob("a.jpg", data), upright=True), ViewMap(*box, Size(*size)), filter_, LEVELS)
    (planes,) = decoding.HostDecoder().first_views(job_files.read_jobs([render], False, "host"))
    expected = Image.open(io.BytesIO(data)).convert("RGB").resize(size, FILTERS[filter_], box)
    return np.abs(planes.transpose(1, 2, 0).astype(int) - np.asarray(expected)).mean()


@pytest.mark.parametrize("quality", [70, PROGRESSIVE, 92])
@pytest.mark.parametrize("name", PICTURES)
def test_every_kind_of_picture_stays_within_one_level(name, quality):
    for size in [(700, 532), (532, 392), (392, 280), (252, 196), (112, 84)]:
        for filter_ in FILTERS:
            assert difference(jpeg(name, quality), size, filter_=filter_) < 1, (size, filter_)
    assert difference(jpeg(name, quality), (224, 224), (301.5, 3, 1501.5, 1203)) < 1


def test_a_smooth_photo_is_reduced_and_small_text_is_not(monkeypatch):
    widths, resampled = [], decoding.resampled
    monkeypatch.setattr(decoding, "resampled", lambda *all: widths.append(all[0].shape[1]) or resampled(*all))
    for name, size in [
        ("smooth photo", (252, 196)),
        ("smooth photo", (532, 392)),
        ("grey photo", (532, 392)),
        ("screenshot", (532, 392)),
        ("large text", (532, 392)),
    ]:
        difference(jpeg(name, 92), size)
    assert widths == [602, 1002, 1002, 1603, 1603]


def test_only_the_part_that_a_view_shows_is_judged():
    image = smooth_photo()
    image.paste(page(12, "white", ["black"]).crop((0, 0, 400, 400)), (1100, 700))
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    assert difference(file.getvalue(), (80, 80), (1100, 700, 1500, 1100)) < 1


@pytest.mark.parametrize("k1", [-0.25, -0.1, 0.15])
@pytest.mark.parametrize("name", ["smooth photo", "sharp photo", "scan"])
def test_a_view_through_a_lens_stays_within_one_level(name, k1, monkeypatch):
    scales, undistorted = [], early_resize.undistorted_view
    monkeypatch.setattr(
        early_resize, "undistorted_view", lambda *all: scales.append(all[-1]) or undistorted(*all)
    )
    camera, data = Camera(1300, 1300, 790, 610, Size(*SIZE)), jpeg(name, 92)
    undistortion = widest_undistortion(camera, Lens("pinhole", k1=k1))
    image = replace(probe(Blob("a.jpg", data), upright=False), undistortion=undistortion)
    pixels, terms = np.asarray(Image.open(io.BytesIO(data))), np.array([k1, 0, 0, 0])
    maps = cv2.initUndistortRectifyMap(
        camera.matrix(), terms, None, undistortion.camera.matrix(), SIZE, cv2.CV_32FC1
    )
    whole = Image.fromarray(cv2.remap(pixels, *maps, cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REPLICATE))
    for box, size in [((200, 0, 1405, 1205), (side, side)) for side in (1100, 518, 224)] + [
        ((0, 0, *SIZE), (168, 126))
    ]:
        (job,) = job_files.read_jobs(
            [Render(image, ViewMap(*box, Size(*size)), "cubic", LEVELS)], False, "host"
        )
        assert np.abs(job.data - np.asarray(whole.resize(size, Image.BICUBIC, box), int)).mean() < 1
    assert max(scales[2:]) < 1 or name != "smooth photo"
