"""What format version 2 keeps, and how folders of version 1 are treated."""

import json
import shutil
import tarfile

import pytest
import torch
from PIL import Image

from dali_mm import DataError, Loader, RecipeError
from dali_mm.preparation.prepare import Preparation
from dali_mm.recipe.recipe import Recipe
from dali_mm.sources.open import open_sources, resolve
from dali_mm.sources.prepared.index import index_crc
from dali_mm.sources.prepared.manifest import Manifest
from dali_mm.sources.scenes.layouts import LAYOUTS
from tests.support import wall
from tests.support.batches import assert_identical, load, once, picture_levels
from tests.support.files import ROOT, llava, photo, save_recipe, write_rows, write_scene
from tests.support.videos import frame_number, write_video


@pytest.fixture(autouse=True)
def _wall_layout(monkeypatch):
    monkeypatch.setitem(LAYOUTS, "wall", wall.LAYOUT)


def prepare(folder, recipe, **options):
    (stats,) = Preparation(folder / "out", **options).run(save_recipe(folder, recipe))
    return stats


def scene_of(recipe):
    return open_sources(resolve(Recipe.load(recipe)))["data"].sample(0).geometry


@pytest.mark.parametrize("depth", ["keep", "tiff"])
@pytest.mark.parametrize("undistorts", ["never", "once", "when loading"])
def test_batches_are_those_of_the_raw_files(tmp_path, renderer, depth, undistorts):
    scene = wall.write_wall(tmp_path / "raw", "fisheye", turns=(0, 1, 2), suffix="jpg")
    expected, _ = load(wall.wall_recipe(scene, {"undistort": undistorts != "never"}), **renderer)
    prepare(tmp_path, wall.wall_recipe(scene, {"undistort": undistorts == "once"}), depth=depth)
    shutil.rmtree(scene)
    recipe = wall.wall_recipe(tmp_path / "out/data", {"undistort": undistorts != "never"})
    assert_identical(load(recipe, **renderer)[0], expected)
    assert (scene_of(recipe).frames[0].colour.undistortion is None) == (undistorts == "never")


def test_facts_names_and_covisibility_are_kept_and_a_state_goes_on(tmp_path):
    scene = wall.write_wall(tmp_path / "raw", "barrel", turns=[0, 1] * 4)
    recipe = wall.wall_recipe(scene, {"undistort": True, "views": {"sampler": "covisibility"}}, epochs=None)
    prepare(tmp_path, recipe)
    with Loader(recipe, device="cpu") as raw, Loader(tmp_path / "out", device="cpu") as prepared:
        next(raw)
        prepared.load_state_dict(raw.state_dict())
        assert_identical([next(prepared) for _ in range(3)], [next(raw) for _ in range(3)])
    shutil.rmtree(scene)
    stored = scene_of(tmp_path / "out")
    assert stored.facts == wall.LAYOUT.facts
    assert stored.covisibility().row(1).tolist() == [0.5, 1, 0.5, 0, 0, 0, 0, 0]
    assert stored.frames.label(5) == (5, str(scene / "colour.png"))


def test_a_largest_side_shrinks_rasters_with_depth_and_allows_jpeg(tmp_path):
    scene = wall.write_wall(tmp_path / "raw", "barrel", suffix="jpg")
    recipe = wall.wall_recipe(scene, {"undistort": True}, epochs=1)
    prepare(tmp_path, recipe, max_side=100)
    ((raw,), _), ((small,), _) = load(recipe), load(tmp_path / "out")
    with tarfile.open(tmp_path / "out/data/shard-000000.tar") as tar:
        images = {m.name: Image.open(tar.extractfile(m)).size for m in tar if m.name[-3:] in "jpg png tif"}
    assert set(images.values()) == {(100, 75)}
    assert len(images) == 6
    assert "000000000-000000.colour.jpg" in images
    assert torch.equal(small["intrinsics"], raw["intrinsics"])
    valid = small["point_masks"]
    assert torch.equal(small["labels"][valid], (1000 * small["depths"][valid]).round().int())
    assert torch.equal(small["sky_mask"], ~valid)
    assert torch.equal(small["normals"], raw["normals"])


def test_a_missing_raster_costs_only_the_recipes_that_ask_for_it(tmp_path):
    scene = wall.write_wall(tmp_path / "raw")
    (scene / "odd.png").unlink()
    recipe = wall.wall_recipe(scene, outputs={"rasters": "labels"})
    assert "odd.png" in prepare(tmp_path, recipe).problems[0].message
    assert_identical(load(tmp_path / "out")[0], load(recipe)[0])
    for path in (scene, tmp_path / "out/data"):
        with pytest.raises(DataError, match=r"odd\.png"):
            load(wall.wall_recipe(path, on_error="raise"))


def test_shards_keep_the_photos_and_their_lens(tmp_path):
    scene = wall.write_wall(tmp_path / "raw", "barrel", suffix="jpg")
    prepare(tmp_path, wall.wall_recipe(scene, {"undistort": True}))
    assert (scene / "colour.jpg").read_bytes() in (tmp_path / "out/data/shard-000000.tar").read_bytes()
    assert_identical(
        load(wall.wall_recipe(tmp_path / "out/data", {"undistort": False}))[0],
        load(wall.wall_recipe(scene, {"undistort": False}))[0],
    )


def test_the_distortion_that_a_release_removed_cannot_be_put_back(tmp_path):
    prepare(tmp_path, wall.wall_recipe(wall.write_wall(tmp_path / "raw")))
    manifest = json.loads((file := tmp_path / "out/data/prepared.json").read_text())
    file.write_text(json.dumps(manifest | {"settings": manifest["settings"] | {"undistort": True}}))
    with pytest.raises(RecipeError, match=r"undistort: .* was prepared with True"):
        load(wall.wall_recipe(tmp_path / "out/data", {"undistort": False}))


def test_a_key_that_is_newer_than_the_shards_may_have_its_default():
    folder = ROOT / "tests/fixtures/prepared-v1/scans"
    assert len(load(once("scenes", folder, {"undistort": False, "metric": None}))[0]) == 1
    with pytest.raises(RecipeError, match=r"undistort: .* prepare the raw files again"):
        load(once("scenes", folder, {"undistort": True}))


def test_a_folder_of_version_1_is_kept_if_it_is_whole_and_else_refused(tmp_path):
    layout = {"colour": "color/*.jpg", "depth": "depth/*.png", "poses": "pose/*.txt"}
    layout["intrinsics"] = "intrinsic/intrinsic_depth.txt"
    recipe = once("scenes", write_scene(tmp_path / "raw"), {"layout": layout})
    prepare(tmp_path, recipe)
    path = tmp_path / "out/data/prepared.json"
    manifest, old = json.loads(path.read_text()), ROOT / "tests/fixtures/prepared-v1/scans/prepared.json"
    old = json.loads(old.read_text())
    manifest = {key: manifest[key] for key in old}
    path.write_text(json.dumps(manifest | {"version": 1, "settings": old["settings"] | {"layout": layout}}))
    body = (index := tmp_path / "out/data/shard-000000.index").read_bytes()[:-4]
    index.write_bytes(body + index_crc(body, Manifest.read(path.parent), 0).to_bytes(4, "little"))
    assert prepare(tmp_path, recipe).shards_kept == 1
    assert_identical(load(tmp_path / "out")[0], load(recipe)[0])
    (tmp_path / "out/data/shard-000000.index").unlink()
    with pytest.raises(RecipeError, match="begun in format version 1 and has missing or damaged shards"):
        prepare(tmp_path, recipe)


def test_lossless_colour_is_stored_as_tiff_and_gives_the_same_batches(tmp_path, renderer):
    clear = photo((60, 45), 1)
    clear.putalpha(photo((60, 45), 2).convert("L"))
    clear.save(tmp_path / "clear.png")
    for name in ("a.png", "a.jpg", "a.bmp"):
        photo((70, 50)).save(tmp_path / name)
    rows = [llava("?", "!", image=name) for name in ("clear.png", "a.png", "a.jpg", "a.bmp")]
    recipe = once("conversations", write_rows(tmp_path / "rows.jsonl", rows))
    prepare(tmp_path, recipe, colour="tiff")
    with tarfile.open(tmp_path / "out/data/shard-000000.tar") as tar:
        assert {name.rpartition(".")[2] for name in tar.getnames()} == {"tif", "jpg", "json"}
    assert_identical(load(tmp_path / "out", **renderer)[0], load(recipe, **renderer)[0])


def test_video_is_stored_as_timed_frames(tmp_path, renderer):
    write_video(tmp_path / "a.mp4", 60, size=(192, 128), rate=10)
    rows = write_rows(tmp_path / "rows.jsonl", [llava("<video>?", "!", video="a.mp4")])
    prepare(tmp_path, once("conversations", rows, videos={"frames": 4}), video_fps=2, max_side=96)
    (tmp_path / "a.mp4").unlink()
    with tarfile.open(tmp_path / "out/data/shard-000000.tar") as tar:
        sizes = [Image.open(tar.extractfile(member)).size for member in tar if member.name.endswith(".jpg")]
    assert sizes == [(96, 64)] * 12
    (batch,), _ = load(tmp_path / "out", **renderer)
    assert [frame_number(levels) for levels in picture_levels(batch)] == [0, 15, 30, 45]


def test_shards_of_version_2_open(renderer):
    folder = ROOT / "tests/fixtures/prepared-v2"
    assert json.loads((folder / "scans/prepared.json").read_text())["version"] == 2
    (batch,), stats = load(folder / "scans.yaml", **renderer)
    valid = batch["point_masks"]
    assert (stats["skipped"], batch["ids"].shape, valid.any()) == ({}, (1, 2), True)
    assert torch.equal(batch["labels"][valid], (1000 * batch["depths"][valid]).round().int())
    assert torch.equal(batch["sky_mask"], ~valid)
    (batch,), _ = load(folder / "chat.yaml", **renderer)
    assert [frame_number(levels) for levels in picture_levels(batch)] == [0, 5]
