"""A scene in a zip gives the batches of its folder. Python's zipfile writes the zips."""

import json
import shutil
import zipfile

import numpy as np
import pytest

from dali_mm import DataError, RecipeError
from dali_mm.inspection.proposal import open_source
from tests.support.batches import assert_identical, assert_resumes, load, once
from tests.support.files import llava, write_scene
from tests.support.layouts import WRITERS, plain_folder, put, shots, zipped
from tests.support.raw_datasets import RAW_WRITERS
from tests.support.samples import sample_of, topics
from tests.support.truth import assert_true, read_scene


def names_at(path, **keys):
    return open_source({"kind": "scenes", "path": path, **keys}).scene_names()


def described(source):
    """Everything that a source says of its scenes, apart from where their files are."""
    scenes = [source.sample(row).geometry for row in range(len(source))]
    return [
        (frame.name, frame.pose, frame.camera, frame.depth and frame.depth.coding, len(frame.rasters))
        for scene in scenes
        for frame in map(scene.frames.__getitem__, range(len(scene.frames)))
    ]


@pytest.mark.parametrize("layout", WRITERS | RAW_WRITERS)
def test_each_layout_is_read_from_a_zip_as_from_its_folder(tmp_path, layout):
    (WRITERS | RAW_WRITERS)[layout](tmp_path / "plain/set/scene")
    zipped(tmp_path / "plain/set", tmp_path / "packed/set.zip")
    plain, packed = (open_source({"kind": "scenes", "path": tmp_path / one}) for one in ("plain", "packed"))
    assert described(packed) == described(plain)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_the_pixels_are_those_of_the_folder(tmp_path, renderer, method):
    source = {"layout": plain_folder(tmp_path / "hall")}
    batch, stats = read_scene(zipped(tmp_path / "hall", tmp_path / "hall.zip", method), source, renderer)
    assert stats["skipped"] == {}
    assert_true(batch, shots())
    assert_identical([batch], [read_scene(tmp_path / "hall", source, renderer)[0]])


def test_only_the_images_are_zipped_and_a_file_lies_beside_the_zip(tmp_path):
    layout = plain_folder(tmp_path / "hall")
    zipped(tmp_path / "hall/pictures", tmp_path / "hall/pictures.zip")
    shutil.rmtree(tmp_path / "hall/pictures")
    batch, _ = read_scene(tmp_path / "hall", {"layout": layout | {"colour": "pictures.zip/shot_*.png"}})
    assert_true(batch, shots())
    plain_folder(tmp_path / "other")
    (tmp_path / "other/K.txt").rename(tmp_path / "K.txt")
    archive = zipped(tmp_path / "other", tmp_path / "other.zip", zipfile.ZIP_LZMA)
    assert_true(read_scene(archive, {"layout": layout | {"intrinsics": "../K.txt"}})[0], shots())


@pytest.fixture
def zips(tmp_path):
    """Three zips of a scene each. The first holds its scene's folder, as Windows writes it."""
    for name in ("scene0000_00", "scene0000_01", "scene0001_00"):
        write_scene(tmp_path / "plain" / name)
        prefix = f"{name}\\" if name == "scene0000_00" else ""
        zipped(tmp_path / "plain" / name, tmp_path / f"zips/{name}.zip", prefix=prefix)
    return tmp_path / "zips"


def test_zips_are_named_held_out_and_resumed_like_folders(zips, renderer):
    plain = zips.parent / "plain"
    assert names_at(zips) == names_at(zips / "*.zip") == names_at(plain)
    assert names_at(zips / "scene0000_00.zip/scene0000_00") == ["scene0000_00"]
    for mode, rows in (("train", {2}), ("eval", {0, 1})):
        packed, expected = (
            load(once("scenes", path, {"holdout": 1}), mode=mode, **renderer)[0] for path in (zips, plain)
        )
        assert {sample.row for batch in packed for sample in batch.samples} == rows
        assert_identical(packed, expected)
    assert_resumes(
        once("scenes", zips, epochs=None, format="views", packing={"max_images": 4}), 3, **renderer
    )


def test_a_split_chooses_among_zips(zips):
    (zips / "val.txt").write_text("scene0001_00\n")
    assert names_at(zips, split="val") == names_at(zips / "*.zip", split="val") == ["scene0001_00"]


def test_a_zip_that_was_kept_beside_its_folder_is_not_read_twice(zips):
    shutil.copytree(zips.parent / "plain/scene0000_01", zips / "scene0000_01")
    (zips / "scene0000_00.zip").unlink()
    source = open_source({"kind": "scenes", "path": zips})
    assert (source.scene_names(), topics(source)) == (["scene0000_01"], ["zips that are left out"])
    assert "scene0001_00.zip" in source.notices[0].message
    with pytest.raises(RecipeError, match="are both the scene 'scene0000_01'"):
        names_at(zips / "*")


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_damaged_member_costs_only_its_frame(tmp_path, method):
    source = {"layout": plain_folder(tmp_path / "hall")}
    archive = zipped(tmp_path / "hall", tmp_path / "hall.zip", method)
    with zipfile.ZipFile(archive) as file:
        info = file.getinfo("pictures/shot_5.png")
    data = bytearray(archive.read_bytes())
    data[info.header_offset + info.compress_size] ^= 0xFF
    archive.write_bytes(data)
    batch, stats = read_scene(archive, source)
    assert_true(batch, [shots()[0], *shots()[2:]])
    assert stats["skipped"] == {"bad_file": 1}
    assert "hall.zip/pictures/shot_5.png" in stats["problems"][0]


def test_zips_that_cannot_be_read_are_refused_by_name(tmp_path, monkeypatch):
    keys = {"layout": plain_folder(tmp_path / "hall")}
    whole = zipped(tmp_path / "hall", tmp_path / "hall.zip").read_bytes()
    entry = b"PK\1\2\x14\3\x14\0"  # The flags and the method follow.
    for name, data, words in (
        ("cut", whole[:-40], "cut.zip: not a readable zip"),
        ("locked", whole.replace(entry + b"\0", entry + b"\1"), "locked.zip/path.txt: it is encrypted"),
        ("deflate64", whole.replace(entry + b"\0\0\x08", entry + b"\0\0\x09"), "such as Deflate64"),
    ):
        (tmp_path / f"{name}.zip").write_bytes(data)
        with pytest.raises(DataError, match=words):
            open_source({"kind": "scenes", "path": tmp_path / f"{name}.zip", **keys}).sample(0)
    monkeypatch.setenv("DALI_MM_MAX_FILE_BYTES", "1000")
    with pytest.raises(DataError, match=r"path\.txt: .* bytes, unpacked; the limit is 1,000"):
        open_source({"kind": "scenes", "path": tmp_path / "hall.zip", **keys}).sample(0)


def test_rows_in_a_zip_are_refused(tmp_path):
    put(tmp_path / "rows/rows.jsonl", json.dumps(llava("?", "!")))
    archive = zipped(tmp_path / "rows", tmp_path / "rows.zip")
    for path in (archive, archive / "rows.jsonl"):
        with pytest.raises(DataError, match="only scenes are read from a zip"):
            open_source({"kind": "conversations", "path": path})


def test_a_datasets_own_covisibility_is_read_from_a_zip(tmp_path):
    WRITERS["wai"](tmp_path / "hall")
    matrix = np.random.default_rng(0).random((4, 4), np.float32)
    put(tmp_path / "hall/covisibility/v0/pairwise_covisibility--4x4.npy", matrix)
    scene = sample_of(zipped(tmp_path / "hall", tmp_path / "hall.zip"), "scenes").geometry
    np.testing.assert_array_equal(scene.covisibility().matrix, matrix)


def test_a_zip_that_was_replaced_is_indexed_again(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_mm.storage.zip_index._CACHED_FROM_BYTES", 0)
    for name in ("a", "b"):
        write_scene(tmp_path / name / name)
        assert names_at(zipped(tmp_path / name, tmp_path / "all.zip")) == [name]
