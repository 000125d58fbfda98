"""The commands on videos, zips, images without poses and deep folders."""

import json
import shutil

import numpy as np
import pytest
import yaml

from dali_mm import Recipe, register_source
from dali_mm.inspection.proposal import open_source
from dali_mm.sources.kinds import KINDS
from tests.support.batches import assert_identical, load, once
from tests.support.files import llava, write_rows
from tests.support.kept_scenes import (
    SINGLE_VIEWS,
    VIDEO,
    kitti_drive,
    kitti_selection,
    put_video,
    single_views,
    video_scene,
)
from tests.support.layouts import WRITERS, line, plain_folder, put, seven, shots, whole, zipped
from tests.support.truth import assert_single_views, assert_true, read_scene


def scene_in(recipe):
    (source,) = recipe["sources"]
    return read_scene(source["path"], source)[0]


@pytest.mark.parametrize("write", [WRITERS["redwood"], plain_folder])
def test_init_finds_a_scene_at_any_depth_and_does_not_go_round_a_link(tmp_path, init, write):
    deep = tmp_path.joinpath("data", *"abcdefghijkl")
    write(deep / "hall")
    (deep / "up").symlink_to(tmp_path / "data/a")
    status, report, recipe = init("data")
    assert (status, recipe["format"], "tokenizer" in recipe) == (0, "views", False)
    assert report["sources"][0]["summary"].startswith("1 scene")
    assert open_source(recipe["sources"][0]).scene_names() == ["a/b/c/d/e/f/g/h/i/j/k/l/hall"]


def test_init_says_how_far_it_looked(tmp_path, command, monkeypatch):
    monkeypatch.setattr("dali_mm.inspection.find_scenes._TRIED_FOLDERS", 2)
    for name in "abc":
        put(tmp_path / f"data/{name}/0.png", shots()[0].colour)
    status, _, err = command("init", tmp_path / "data", "-o", tmp_path / "recipe.yaml")
    assert status == 1
    assert f"in the first 2 folders with pictures, up to {tmp_path}/data/a." in err


def test_a_damaged_zip_does_not_keep_init_from_the_rows_beside_it(tmp_path, init):
    put(tmp_path / "data/images.zip", "version https://git-lfs.github.com/spec/v1")
    write_rows(tmp_path / "data/rows.jsonl", [llava("?", "!")])
    status, report, _ = init("data")
    assert (status, "images.zip: not a readable zip" in report["sources"][0]["doubts"][0]) == (0, True)


def nyu(folder):
    for name in ("kitchen_0001", "office_0002"):
        single_views(folder / name)
    put(folder / "K.txt", shots()[0].k)
    return shots() * 2


def named_by_words(folder):
    for name, shot in zip(("attic", "bed_1", "bed_2", "hall"), shots(), strict=True):
        put(folder / f"rgb/{name}.png", shot.colour)
        put(folder / f"gt/{name}.npy", shot.depth)
    put(folder / "K.txt", shots()[0].k)
    return shots()


@pytest.mark.parametrize(
    "write",
    [
        nyu,
        named_by_words,
        pytest.param(lambda folder: kitti_drive(folder) or shots()[1:], id="kitti drive"),
        pytest.param(lambda folder: kitti_selection(folder) or shots(), id="kitti selection"),
    ],
)
def test_init_describes_images_without_poses(tmp_path, init, write):
    truth = write(tmp_path / "data")
    status, report, recipe = init("data")
    assert (status, recipe["format"], recipe["views"]["count"]) == (0, "views", 1)
    assert f"{len(truth)} images with depth and without poses" in report["sources"][0]["summary"]
    assert_single_views(recipe["sources"][0], truth, 2e-3)


def test_init_says_what_single_views_lack(tmp_path, init):
    single_views(tmp_path / "data")
    status, _, recipe = init("data")
    assert (status, recipe["sources"][0]["intrinsics"]) == (0, "unknown")
    (tmp_path / "recipe.yaml").unlink()
    put(tmp_path / "data/poses.json", {"frames": []})
    status, report, _ = init("data")
    assert (status, "no poses were recognised in poses.json" in report["sources"][0]["doubts"][-1]) == (
        1,
        True,
    )


@pytest.mark.parametrize("first", [0, 1])
def test_init_describes_a_video_in_a_zip(tmp_path, init, first):
    zipped(video_scene(tmp_path / "hall", first), tmp_path / "data/hall.zip")
    status, _, recipe = init("data/hall.zip" if first else "data")
    assert (status, recipe["sources"][0]["layout"]["colour"]) == (0, "rgb.mp4")
    assert_true(scene_in(recipe), shots())


def test_init_describes_a_folder_of_videos_with_key_frames(tmp_path, init):
    for name in ("clip1", "clip12"):
        put_video(tmp_path / f"data/videos/{name}.mp4", [shot.colour for shot in shots() for _ in range(2)])
        rows = [line(2 * index, *seven(shot.pose)) for index, shot in enumerate(shots())]
        put(tmp_path / f"data/poses/{name}.txt", "".join(rows))
        for index, shot in enumerate(shots()):
            put(tmp_path / f"data/depth/{name}/{2 * index}.png", whole(shot.depth))
    put(tmp_path / "data/K.txt", shots()[0].k)
    status, report, recipe = init("data")
    assert (status, report["sources"][0]["summary"][:8]) == (0, "2 scenes")
    assert_true(scene_in(recipe), shots())


@pytest.fixture
def mix(tmp_path, monkeypatch):
    """A recipe with a video in a zip, single views, and scenes in memory."""
    monkeypatch.chdir(tmp_path)
    zipped(video_scene(tmp_path / "hall"), tmp_path / "hall.zip")
    single_views(tmp_path / "photos")
    row = {key: [getattr(shot, key[:-1]) for shot in shots()] for key in ("colours", "depths", "poses")}
    rows = [row | {"name": name, "intrinsics": [shot.k for shot in shots()]} for name in ("a", "b")]
    register_source("mine", form="scenes")(lambda path: rows)
    sources = [
        {"kind": "scenes", "path": "hall.zip", "layout": VIDEO},
        {"kind": "scenes", "path": "photos", "layout": SINGLE_VIEWS, "intrinsics": "unknown", "holdout": 1},
        {"kind": "scenes", "path": "hall", "layout": VIDEO, "name": "cached", "frame_cache": "frames"},
        {"kind": "mine", "path": "photos/rgb_00000.png", "name": "mine", "holdout": 1},
    ]
    recipe = {"format": "views", "epochs": 1, "views": {"size": 126, "count": 2}, "sources": sources}
    put(tmp_path / "mix.yaml", yaml.safe_dump(recipe))
    yield "mix.yaml"
    del KINDS["mine"]


def test_check_reads_them_and_finds_inverted_poses(mix, command, tmp_path):
    status, out, _ = command("check", mix, "--json")
    reports = json.loads(out)["sources"]
    assert (status, [reports[name]["files_read"] for name in ("hall", "photos", "mine")]) == (0, [8, 6, 8])
    assert reports["hall"]["scenes"][0]["verdict"] == reports["mine"]["scenes"][0]["verdict"] == "consistent"
    put(tmp_path / "hall/path.txt", [np.linalg.inv(shot.pose).ravel() for shot in shots()])
    zipped(tmp_path / "hall", tmp_path / "hall.zip")
    status, out, _ = command("check", mix)
    assert (status, "pose_direction: world_to_camera" in out) == (1, True)


def test_prepared_shards_give_the_same_batches(mix, command, tmp_path, renderer):
    expected = [load(Recipe.load(mix), mode=mode, **renderer)[0] for mode in ("train", "eval")]
    assert command("prepare", mix, "shards")[0] == 0
    (tmp_path / "hall.zip").unlink()
    shutil.rmtree(tmp_path / "photos")
    for mode, batches in zip(("train", "eval"), expected, strict=True):
        assert_identical(load(Recipe.load("shards"), mode=mode, **renderer)[0], batches)


def test_preview_draws_each_source(mix, command, tmp_path):
    put(tmp_path / mix, (tmp_path / mix).read_text() + "packing: {max_images: 2}\n")
    status, out, _ = command("preview", mix, "--each-source", "--json")
    for name, report in json.loads(out)["sources"].items():
        assert {sample["source"] for sample in report["samples"]} == {name}
    assert (status, len(list(tmp_path.glob("preview-*.html")))) == (0, 4)
    assert "source: 160x120, rgb.mp4" in (tmp_path / "preview-hall.html").read_text()


def test_preview_names_the_sources_that_its_batch_lacks(tmp_path, command):
    recipe = once("conversations", str(write_rows(tmp_path / "a.jsonl", [llava("?", "!")])), epochs=None)
    recipe["sources"].append(recipe["sources"][0] | {"name": "rare", "weight": 1e-9})
    put(tmp_path / "mix.yaml", yaml.safe_dump(recipe | {"packing": {"max_tokens": 256}}))
    arguments = "preview", tmp_path / "mix.yaml", "-o", tmp_path / "page.html"
    assert "no sample of rare" in command(*arguments)[1]
    report = json.loads(command(*arguments, "--source", "rare", "--json")[1])
    assert {sample["source"] for sample in report["samples"]} == {"rare"}
    status, _, err = command(*arguments, "--source", "rar")
    assert (status, "did you mean 'rare'" in err) == (2, True)
