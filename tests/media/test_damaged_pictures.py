"""Damaged metadata never costs a picture, and a ruined JPEG body is a bad file."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError, Recipe
from dali_mm.core.media import Blob
from dali_mm.core.render import UNIT, Render
from dali_mm.geometry.view_map import ViewMap
from dali_mm.inspection.check import check_sources
from dali_mm.media.colour import read_colour
from dali_mm.media.depth_files import decode_depth
from dali_mm.media.header import probe
from dali_mm.media.jpeg_body import check_body, looks_ruined
from dali_mm.render.job_files import read_jobs
from tests.support.batches import load, once, picture_levels
from tests.support.damage import spoil
from tests.support.files import ROOT, depth_image, frame_paths, llava, photo, write_rows, write_scene

FIXTURES = ROOT / "tests/fixtures/media"
PICTURE = photo((84, 56))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def by_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def segment(marker, contents, length_error=0):
    return struct.pack(">BBH", 0xFF, marker, len(contents) + 2 + length_error) + contents


def chunk(kind, contents, length_error=0, crc_error=0):
    crc = zlib.crc32(kind + contents) ^ crc_error
    return struct.pack(">I", len(contents) + length_error) + kind + contents + struct.pack(">I", crc)


def before(data, landmark, inserted, shift=0):
    at = data.rindex(landmark) + shift
    return data[:at] + inserted + data[at:]


def turning_exif():
    exif = Image.Exif()
    exif[274] = 6
    return exif.tobytes()


def jpegs_with_whole_pixels(**options):
    data = saved(PICTURE, "JPEG", **options)
    with_thumbnail = b"Exif\0\0II*\0" + bytes(40) + saved(photo((16, 16), 1), "JPEG") + bytes(9)
    headers = [
        b"stray\xff\0bytes",
        b"\xff\xff\xff",
        segment(0xE1, b"Exif\0\0not TIFF data"),
        segment(0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        segment(0xE1, with_thumbnail) + b"stray",
        *(segment(0xE1, with_thumbnail, error) for error in (-len(with_thumbnail) + 20, -200, -3, 5, 60000)),
        segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0<x:xmpmeta \xfe"),
        segment(0xE2, b"ICC_PROFILE\0"),
        segment(0xE2, b"ICC_PROFILE\0\1\1" + bytes(65000)) * 40,
        segment(0xE2, b"MPF\0II*\0\x08\0\0\0\xff\xff"),
        segment(0xE0, b"JFIF\0"),
        segment(0xE0, b"JFIF\0\x09\x09\0\0\1\0\1\0\0"),
        segment(0xED, b"Photoshop 3.0\x008BIM\4\4"),
        segment(0xEE, b"Adobe"),
        segment(0xFE, b"", -2),
    ]
    return data, [
        *(data[:2] + header + data[2:] for header in headers),
        *(before(data, marker, b"\0stray") for marker in (b"\xff\xdb", b"\xff\xda")),
        before(data, b"\xff\xd9", bytes(300)),
        before(data, b"\xff\xd9", b"\x12\x34\x56"),
        before(data, b"\xff\xd9", b"written by a scanner " * 3),
        before(data, b"\xff\xd9", random.Random(0).randbytes(500).replace(b"\xff", b"\xff\0")),
        data + b"\0\0\0\x18ftypmp42" + random.Random(0).randbytes(20000),
        data + saved(photo((16, 16), 1), "JPEG"),
    ]


def pngs_with_whole_pixels(image):
    data, large = saved(image, "PNG"), zlib.compress(bytes(3_000_000))
    chunks = [
        chunk(b"iCCP", b"name\0\0" + large),
        chunk(b"iCCP", b"name\0\7broken"),
        chunk(b"zTXt", b"key\0\0" + large),
        chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + large),
        chunk(b"tEXt", b"Raw profile type exif\0\n\n\nnot hexadecimal"),
        chunk(b"tEXt", b"key\0value", crc_error=1),
        *(chunk(b"tEXt", b"key\0value", length_error=error) for error in (-3, 9, 2**30)),
        chunk(b"eXIf", b"not TIFF data"),
        chunk(b"pHYs", b"\0"),
        chunk(b"gAMA", b""),
        b"stray",
    ]
    first_pixels = data.index(b"IDAT") - 4
    return data, [
        *(data[:first_pixels] + extra + data[first_pixels:] for extra in chunks),
        *(before(data, b"IEND", extra, -4) for extra in chunks),
        data[:-12],
        data[:-12] + chunks[0][:50],
        data[:-1] + b"\0",
        data + b"appended",
    ]


def loaded(tmp_path, files, renderer):
    """Returns the pixels of each file that arrives, by its index, and the loader's statistics."""
    for index, data in enumerate(files):
        (tmp_path / f"{index}.jpg").write_bytes(data)
    rows = [llava("?", "!", image=f"{index}.jpg") for index in range(len(files))]
    batches, stats = load(
        once("conversations", write_rows(tmp_path / "rows.jsonl", rows), error_budget=1), **renderer
    )
    pairs = (zip(batch.samples, picture_levels(batch), strict=True) for batch in batches if batch.samples)
    return {sample.row: levels for batch_pairs in pairs for sample, levels in batch_pairs}, stats


CASES = {
    "baseline": jpegs_with_whole_pixels,
    "progressive": lambda: jpegs_with_whole_pixels(progressive=True),
    "png": lambda: pngs_with_whole_pixels(PICTURE),
    "palette": lambda: pngs_with_whole_pixels(PICTURE.convert("P")),
}


@pytest.mark.parametrize("kind", CASES)
def test_damaged_or_large_metadata_leaves_the_pixels_as_they_are(tmp_path, renderer, kind):
    clean, files = CASES[kind]()
    pictures, stats = loaded(tmp_path, files, renderer)
    assert stats["problems"] == []
    for index in range(len(files)):
        assert np.abs(pictures[index] - by_pillow(clean)).mean() < 0.5, index


@pytest.mark.parametrize("kind", ["WEBP", "AVIF", "TIFF"])
def test_unreadable_exif_in_other_formats(kind):
    if f".{kind.lower()}" not in Image.registered_extensions():
        pytest.skip("this Pillow lacks the format")
    exif = Image.Exif()
    exif[271] = "A camera"
    exif[0x8769] = {0x9003: "2020:01:01 00:00:00"}
    clean = saved(PICTURE, kind, exif=exif.tobytes())
    if kind == "TIFF":  # The pointer to the EXIF directory leads out of the file.
        at = clean.index(struct.pack("<HHI", 0x8769, 4, 1)) + 8
        data = clean[:at] + b"\xf0\xff\xff\x7f" + clean[at + 4 :]
    else:
        at = clean.index(b"MM\0*") + 4
        data = clean[:at] + b"\x7f\xff\xff\xf0" + clean[at + 4 :]
    assert np.array_equal(by_pillow(read_colour(probe(Blob("a", data), upright=True))), by_pillow(clean))


def test_the_orientation_survives_damage_beside_it():
    jpeg, png = saved(PICTURE, "JPEG", exif=turning_exif()), saved(PICTURE, "PNG", exif=turning_exif())
    for clean, data in [
        (jpeg, before(jpeg, b"\xff\xe1", b"stray")),
        (jpeg, before(jpeg, b"\xff\xdb", segment(0xE2, b"ICC_PROFILE\0"))),
        (png, before(png, b"eXIf", chunk(b"tEXt", b"key\0value", crc_error=1), -4)),
    ]:
        pixels = by_pillow(read_colour(probe(Blob("a", data), upright=True)))
        assert np.array_equal(pixels, np.rot90(by_pillow(clean), -1))


def test_damaged_metadata_leaves_depth_as_it_is():
    depth = depth_image((21, 19))
    for data in pngs_with_whole_pixels(Image.fromarray(depth))[1]:
        assert np.array_equal(decode_depth("a", data, probe(Blob("a", data)).size, "plain"), depth)


def test_a_png_whose_pixels_are_touched_is_still_refused():
    data = saved(photo((400, 300)), "PNG")
    assert data.count(b"IDAT") > 2
    at = data.index(b"IDAT", 100)
    for damaged in (data[:at] + b"iDAT" + data[at + 4 :], data[: at - 4], data[: at - 4] + data[-12:-1]):
        with pytest.raises(DataError, match=r"damaged|cut short"):
            read_colour(probe(Blob("a", damaged)))


def test_the_reported_files(tmp_path, renderer):
    names = ["stray-bytes.jpg", "unreadable-exif.png", "large-profile.png", "plain.png", "middle-cut-out.jpg"]
    pictures, stats = loaded(tmp_path, [(FIXTURES / name).read_bytes() for name in names], renderer)
    assert np.abs(pictures[0] - pictures[3]).mean() < 3
    assert np.array_equal(pictures[1], pictures[3])
    assert np.array_equal(pictures[2], pictures[3])
    if renderer["device"] == "cpu":
        assert stats["skipped"] == {"bad_file": 1}
        assert "premature end" in stats["problems"][0]


def without_its_middle(data):
    """Removes a third of the last scan. A gap of less than a few blocks can leave valid data."""
    start = data.rindex(b"\xff\xda")
    third = (len(data) - start) // 3
    return data[: start + third] + data[-third:]


def ruined_jpegs():
    plain = saved(PICTURE, "JPEG", quality=90)
    cut = without_its_middle(plain)
    return [
        cut,
        before(cut, b"\xff\xdb", b"stray"),
        cut[:2] + segment(0xE0, b"JFIF\0\x09\x09\0\0\1\0\1\0\0") + cut[2:],
        plain[:-500] + b"\xff\xd9",
        plain[:-900] + bytes(898) + b"\xff\xd9",
        plain[:-1200] + plain[-1500:],
        without_its_middle(saved(PICTURE, "JPEG", quality=90, progressive=True)),
        without_its_middle(saved(PICTURE, "JPEG", quality=90, restart_marker_blocks=1)),
        without_its_middle(saved(PICTURE, "JPEG", quality=90, exif=turning_exif())),
        without_its_middle(saved(PICTURE.convert("L"), "JPEG", quality=90)),
        without_its_middle(saved(PICTURE.convert("CMYK"), "JPEG")),
    ]


@pytest.mark.parametrize("render", ["host", "dali"])
def test_both_cpu_renderers_skip_a_picture_whose_body_is_ruined(tmp_path, render):
    files = [saved(PICTURE, "JPEG"), *ruined_jpegs()]
    pictures, stats = loaded(tmp_path, files, {"render": render, "device": "cpu"})
    assert (list(pictures), stats["skipped"]) == ([0], {"bad_file": len(files) - 1})


def test_a_harmless_scan_header_does_not_hide_damage():
    data = saved(PICTURE, "JPEG", quality=90).replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0")
    check_body("a", data)
    with pytest.raises(DataError, match="damaged"):
        check_body("a", without_its_middle(data))


def test_a_truncated_jpeg_that_the_recipe_accepts_is_not_called_ruined(tmp_path, renderer):
    (tmp_path / "a.jpg").write_bytes(saved(PICTURE, "JPEG", quality=90)[:-500])
    rows = write_rows(tmp_path / "rows.jsonl", [llava("?", "!", image="a.jpg")])
    (batch,), _ = load(once("conversations", rows, accept_truncated=True, on_error="raise"), **renderer)
    assert np.abs(picture_levels(batch)[0][:14] - np.asarray(PICTURE)[:14]).mean() < 8


def test_check_finds_a_ruined_frame_of_a_scene(tmp_path):
    spoil(frame_paths(write_scene(tmp_path), "scannet", 2)[0], without_its_middle)
    (report,) = check_sources(Recipe.load(once("scenes", tmp_path)), threads=1)
    (finding,) = report.findings
    assert finding.reason == "bad_file"
    assert "2.jpg: the JPEG's pixel data is damaged" in finding.message


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}, {"xmp": b"<x/>"}]
)
def test_blank_sectors_and_foreign_bytes_are_found_before_a_gpu_decodes(options):
    def jobs(data):
        image = probe(Blob("a.jpg", data))
        return read_jobs(
            [Render(image, ViewMap.whole(image.size, image.size), "cubic", UNIT)], False, "graph"
        )

    data = saved(photo((640, 480)), "JPEG", quality=90, **options)
    assert not looks_ruined(data, None)
    assert jobs(saved(Image.new("RGB", (640, 480)), "JPEG", optimize=True, **options))
    for sector in (bytes(4096), random.Random(0).randbytes(4096)):
        with pytest.raises(DataError, match=r"a\.jpg: .*damaged"):
            jobs(data[:-9000] + sector + data[-9000 + 4096 :])


def test_spare_bytes_are_told_from_the_rest_of_a_ruined_body():
    def is_accepted(data):
        try:
            check_body("a.jpg", data)
        except DataError:
            return False
        return True

    draw, whole, ruined = random.Random(0), [], []
    for seed in range(50):
        data = saved(photo((160, 120), seed), "JPEG", quality=90)
        assert all(
            is_accepted(data[:-2] + spare * 40 + data[-2:]) for spare in (b"\0", b"\xa5", b"camera 1\n")
        )
        whole.append(is_accepted(data[:-2] + draw.randbytes(200).replace(b"\xff", b"") + data[-2:]))
        place = draw.randrange(2000, len(data) - 500)
        ruined.append(is_accepted(data[:place] + data[place - 300 :]))
    assert (sum(whole) >= 45, sum(ruined)) == (True, 0)
