"""The command that computes covisibility, and sampling by its matrices from raw files and from shards."""

import json
import shutil

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from dali_mm import DataError, RecipeError
from dali_mm.cli import app
from dali_mm.preparation.prepare import Preparation
from tests.support.batches import assert_identical, assert_resumes, load
from tests.support.files import frame_paths, write_scene
from tests.support.layouts import put

K = np.array([[50, 0, 31.5], [0, 50, 23.5], [0, 0, 1]])
POSITIONS = [0, 0.8, 1.6, 2.4, 20, 20.8, 21.6, 40]
"""Cameras along a wall that is 2 m away. Each sees 2.56 m of it, so the wall has three unconnected parts."""


def write_wall(folder, positions=POSITIONS):
    write_scene(folder, frames=len(positions), depth=np.full((48, 64), 2000, np.uint16), k=K)
    for number, x in enumerate(positions):
        pose = np.eye(4)
        pose[0, 3] = x
        np.savetxt(frame_paths(folder, "scannet", number)[2], pose)
    return folder


@pytest.fixture
def recipe(tmp_path):
    write_wall(tmp_path / "scenes/wall")
    views = {"size": 28, "aspect": 1.0, "count": 3, "sampler": "covisibility", "min_covisibility": 0.5}
    source = {"name": "walls", "kind": "scenes", "path": "scenes"}
    document = {"format": "views", "views": views, "packing": {"max_images": 24}, "sources": [source]}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(document))
    return tmp_path / "recipe.yaml"


def compute(recipe, *arguments, exit_code=0):
    result = CliRunner().invoke(
        app, ["covisibility", str(recipe), "--json", *arguments], catch_exceptions=False
    )
    assert result.exit_code == exit_code
    return json.loads(result.stdout)["sources"][0]


def stored(recipe):
    return np.load(recipe.parent / "covisibility/walls/wall.npy")


def groups(batches):
    return {frozenset(ids) for batch in batches for ids in batch.ids.tolist()}


@pytest.mark.parametrize("side", [224, 32])
def test_the_matrix_of_a_wall_is_the_shared_width(recipe, side):
    report = compute(recipe, "--side", str(side))
    assert (report["computed"], report["frames"], report["isolated_frames"]) == (1, 8, 1)
    distances = np.abs(np.subtract.outer(POSITIONS, POSITIONS))
    np.testing.assert_allclose(stored(recipe), np.maximum(0, 1 - distances / 2.56), atol=1e-6)


def test_a_sample_of_the_pixels_gives_nearly_the_same_matrix(recipe, monkeypatch):
    monkeypatch.setattr("dali_mm.preparation.overlap.MAX_COMPARISONS", 1)
    compute(recipe)
    exact = np.maximum(0, 1 - np.abs(np.subtract.outer(POSITIONS, POSITIONS)) / 2.56)
    assert 0 < np.abs(stored(recipe) - exact).max() < 0.01


def test_holes_and_occluded_pixels_do_not_count(recipe, tmp_path):
    depth = np.full((48, 64), 2000, np.uint16)
    depth[:12], depth[12:24] = 0, 1500
    write_scene(tmp_path / "scenes/wall", frames=[0], depth=depth, k=K)
    np.savetxt(frame_paths(tmp_path / "scenes/wall", "scannet", 0)[2], np.eye(4))
    compute(recipe)
    np.testing.assert_allclose(stored(recipe)[:2, :2], [[0.75, 44 / 128], [44 / 128, 1]])
    assert compute(recipe, "--tolerance", "0.5")["kept"] == 1
    compute(recipe, "--tolerance", "0.5", "--overwrite")
    assert stored(recipe)[1, 0] == 44 / 64 * 0.75


def test_views_overlap_from_files_and_from_shards(recipe, tmp_path, renderer):
    compute(recipe)
    batches, _ = load(recipe, 4, **renderer)
    assert groups(batches) == {frozenset(range(start, start + 3)) for start in (0, 1, 4)}
    Preparation(tmp_path / "shards").run(recipe)
    shutil.rmtree(tmp_path / "covisibility")
    assert_identical(load(tmp_path / "shards", 4, **renderer)[0], batches)
    assert_resumes(tmp_path / "shards", 3, **renderer)


def test_shards_in_an_object_store_keep_the_matrix(recipe, tmp_path):
    compute(recipe)
    out = f"memory://{tmp_path.name}"
    Preparation(out).run(recipe)
    document = yaml.safe_load(recipe.read_text())
    document["sources"][0]["path"] = f"{out}/walls"
    assert_identical(load(document, 2)[0], load(recipe, 2)[0])


def test_a_damaged_frame_is_replaced_by_one_that_overlaps(recipe, tmp_path):
    compute(recipe)
    frame_paths(tmp_path / "scenes/wall", "scannet", 6)[1].write_bytes(b"damaged")
    batches, stats = load(recipe, 4)
    assert stats["skipped"]["bad_file"]
    assert groups(batches) == {frozenset({0, 1, 2}), frozenset({1, 2, 3}), frozenset({4, 5})}
    assert "6.png" in compute(recipe, "--overwrite", exit_code=1)["problems"][0]


def test_a_missing_outdated_or_damaged_matrix_is_refused_and_computed_again(recipe, tmp_path):
    with pytest.raises(DataError, match=r"needs a matrix.*run `dali-mm covisibility`"):
        load(recipe, 1)
    compute(recipe)
    write_wall(tmp_path / "scenes/wall", POSITIONS[::-1])
    with pytest.raises(DataError, match="other frames or poses"):
        load(recipe, 1)
    assert compute(recipe)["computed"] == 1
    matrix = tmp_path / "covisibility/walls/wall.npy"
    for damaged in (matrix.read_bytes()[:-9], b""):
        matrix.write_bytes(damaged)
        with pytest.raises(DataError, match=r"wall\.npy: it cannot be read"):
            load(recipe, 1)
    assert compute(recipe)["computed"] == 1


def test_held_out_scenes_get_matrices_and_ranks_share_the_scenes(recipe, tmp_path, monkeypatch):
    write_wall(tmp_path / "scenes/other", POSITIONS[:4])
    recipe.write_text(recipe.read_text().replace("kind: scenes", "kind: scenes\n  holdout: 1"))
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "2")
        for rank in "01":
            patch.setenv("RANK", rank)
            assert compute(recipe)["computed"] == 1
    assert all(load(recipe, 1, mode=mode)[0] for mode in ("train", "eval"))


def test_a_recipe_without_the_sampler_is_refused(recipe):
    recipe.write_text(
        yaml.safe_dump({"tokenizer": "bytes", "sources": [{"kind": "scenes", "path": "scenes"}]})
    )
    with pytest.raises(RecipeError, match="no source of scenes has the sampler"):
        compute(recipe)


def test_sparse_depth_gives_the_share_of_common_points(recipe, tmp_path):
    seen = [[1, 2, 3, 4], [3, 4], [5]]
    images = ""
    for index, ids in enumerate(seen):
        put(tmp_path / f"sparse/wall/images/{index}.png", np.zeros((48, 64, 3), np.uint8))
        images += (
            f"{index + 1} 1 0 0 0 0 0 0 1 {index}.png\n"
            + " ".join(f"{32 + id_} 24 {id_}" for id_ in ids)
            + "\n"
        )
    tracks = {
        id_: " ".join(f"{index + 1} {ids.index(id_)}" for index, ids in enumerate(seen) if id_ in ids)
        for id_ in range(1, 6)
    }
    points = "".join(f"{id_} {id_ / 25} 0 2 0 0 0 0.1 {track}\n" for id_, track in tracks.items())
    for name, text in {
        "cameras": "1 PINHOLE 64 48 50 50 32 24\n",
        "images": images,
        "points3D": points,
    }.items():
        put(tmp_path / f"sparse/wall/sparse/0/{name}.txt", text)
    recipe.write_text(recipe.read_text().replace("path: scenes", "path: sparse\n  sparse_depth: true"))
    compute(recipe)
    assert stored(recipe).tolist() == [[1, 0.5, 0], [1, 1, 0], [0, 0, 1]]
