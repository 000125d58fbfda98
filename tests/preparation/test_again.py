"""Running ``prepare`` again mends, keeps the user's edits, and never mixes two runs."""

import json
import shutil

import pytest

from dali_mm import DataError, RecipeError
from dali_mm.preparation.prepare import Preparation
from tests.support.batches import assert_identical, ids, load, once
from tests.support.files import ROOT, frame_paths, llava, photo, save_recipe, write_rows, write_scene


def prepare(folder, recipe, out="out", **options):
    (stats,) = Preparation(folder / out, shard_bytes=9000, **options).run(save_recipe(folder, recipe))
    return stats


@pytest.fixture
def recipe(tmp_path):
    for row in range(20):
        photo((40, 40), row).save(tmp_path / f"{row}.jpg")
    rows = [llava("?", "!", image=f"{row}.jpg") for row in range(20)]
    return once("conversations", write_rows(tmp_path / "rows.jsonl", rows))


def test_only_the_shards_of_mended_rows_are_written_again(tmp_path, recipe):
    (tmp_path / "0.jpg").rename(tmp_path / "away")
    good = (tmp_path / "19.jpg").read_bytes()
    (tmp_path / "19.jpg").write_bytes(good[:-50])
    assert prepare(tmp_path, recipe).shards > 2
    again = prepare(tmp_path, recipe)
    assert (again.shards, [skip.row for skip in again.problems]) == (0, [0, 19])
    (tmp_path / "away").rename(tmp_path / "0.jpg")
    (tmp_path / "19.jpg").write_bytes(good)
    again = prepare(tmp_path, recipe)
    assert (again.shards, again.problems) == (2, [])
    assert_identical(load(tmp_path / "out")[0], load(recipe)[0])


def test_a_frame_that_has_arrived_is_added(tmp_path):
    depth = frame_paths(write_scene(tmp_path / "room"), "scannet", 1)[1]
    depth.rename(tmp_path / "away")
    prepare(tmp_path, recipe := once("scenes", tmp_path / "room"))
    (tmp_path / "away").rename(depth)
    assert prepare(tmp_path, recipe).shards == 1
    assert load(tmp_path / "out")[1]["skipped"] == {}


def test_it_fails_as_training_would(tmp_path, recipe):
    (tmp_path / "3.jpg").unlink()
    with pytest.raises(DataError, match=r"3\.jpg: no such file"):
        prepare(tmp_path, recipe | {"on_error": "raise"})
    for row in (4, 5, 6):
        (tmp_path / f"{row}.jpg").unlink()
    for _ in range(2):
        with pytest.raises(DataError, match=r"4 of 20 .* error_budget"):
            prepare(tmp_path, recipe, "other")


def test_its_recipe_follows_the_original_unless_it_was_edited(tmp_path, recipe):
    prepare(tmp_path, recipe)
    prepare(tmp_path, recipe | {"seed": 3})
    text = (tmp_path / "out/recipe.yaml").read_text()
    assert "seed: 3" in text
    (tmp_path / "out/recipe.yaml").write_text(edited := text.replace("seed: 3", "seed: 4"))
    prepare(tmp_path, recipe)
    assert (tmp_path / "out/recipe.yaml").read_text() == edited


def test_shards_of_another_run_never_load_and_are_replaced(tmp_path, recipe):
    prepare(tmp_path, recipe)
    prepare(tmp_path, recipe, "small", max_side=20)
    for file in (tmp_path / "small/data").glob("shard-000000.*"):
        shutil.copy(file, tmp_path / "out/data")
    with pytest.raises(DataError, match="another shard's"):
        load(tmp_path / "out")
    assert prepare(tmp_path, recipe).shards == 1
    recipe["sources"][0]["name"] = "other"
    with pytest.raises(RecipeError, match="holds the shards of 'data'"):
        prepare(tmp_path, recipe)


def test_shards_of_version_3_open():
    folder = ROOT / "tests/fixtures/prepared-v3"
    assert json.loads((folder / "data/prepared.json").read_text())["version"] == 3
    batches, stats = load(folder)
    assert (sorted(row for _, _, row in ids(batches)), stats["skipped"]) == ([1], {"missing_file": 1})
    assert sorted(row for _, _, row in ids(load(folder, mode="eval")[0])) == [0, 2]
