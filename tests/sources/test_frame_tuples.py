"""Evaluation on the tuples of frames that a file names."""

import json

import pytest
import torch
import yaml

from dali_mm import DataError, Loader, RecipeError
from dali_mm.preparation.prepare import Preparation
from tests.support.batches import assert_identical, frame_numbers, load
from tests.support.files import frame_paths, write_scene

TUPLES = [("b/hall", [30, 0, 10]), ("b/hall", [20, 20]), ("b/my room", [10, 20, 0])]
TEXT = 'b/hall 30 0 10\nb/hall 20 20\n"b/my room" 10 20 0\n'


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for name in ("a/hall", "b/hall", "b/my room"):
        write_scene(folder / name, frames=[0, 10, 20, 30])
    return folder


def recipe_of(scenes, file, text=TEXT, **keys):
    file.write_bytes(text.encode())
    source = {"name": "data", "kind": "scenes", "path": str(scenes), "eval_frames": str(file), **keys}
    return {"format": "views", "views": {"size": 56, "aspect": 0.75, "count": 4}, "sources": [source]}


def tuples_of(batches):
    by_row = {
        sample.row: (name.partition("/")[2], ids.tolist())
        for batch in batches
        if not batch.is_filler
        for sample, name, ids in zip(batch.samples, batch.seq_name, batch.ids, strict=True)
    }
    return [by_row[row] for row in sorted(by_row)]


def test_evaluation_gives_the_tuples_and_training_the_other_scenes(scenes, tmp_path, renderer):
    recipe = recipe_of(scenes, tmp_path / "tuples.txt")
    recipe["sources"].append({"kind": "scenes", "path": scenes / "a"})
    batches, _ = load(recipe, mode="eval", **renderer)
    assert tuples_of(batches) == TUPLES
    assert {batch.images.shape[3:] for batch in batches} == {(42, 56)}
    assert torch.equal(*next(batch for batch in batches if batch.ids.shape == (1, 2)).images[0])
    recipe["sources"][1]["path"] = scenes
    (batch,), _ = load(recipe, 1, **renderer)
    assert set(batch.seq_name) == {"scannet/a/hall"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.txt",
            '\ufeff# A\r\n.\\b\\hall\t030, 0.jpg  color/10 # ok\r\n\r\nb/hall/ 20 20\r\n"my room" 10 20 0',
        ),
        ("a.csv", 'b/hall,30,0,10\nb/hall,20,20,\n"b/my room",10,20,0\n'),
        ("a.json", json.dumps({"b/hall": [[30, 0, "10.jpg"], [20, 20]], "my room": [10, 20, 0]})),
    ],
)
def test_the_ways_of_writing_the_file_agree(scenes, tmp_path, name, text):
    assert tuples_of(load(recipe_of(scenes, tmp_path / name, text), mode="eval")[0]) == TUPLES


def test_ranks_shards_states_and_other_formats_give_the_same_tuples(scenes, tmp_path):
    recipe = recipe_of(scenes, tmp_path / "tuples.txt", eval_frames="tuples.txt")
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    recipe["sources"][0]["eval_frames"] = tmp_path / "tuples.txt"
    batches, _ = load(recipe, mode="eval")
    shares = [load(recipe, mode="eval", rank=rank, world_size=4)[0] for rank in range(4)]
    assert tuples_of([batch for share in shares for batch in share]) == TUPLES
    Preparation(tmp_path / "shards").run(tmp_path / "recipe.yaml")
    assert_identical(load(tmp_path / "shards", mode="eval")[0], batches)
    packed, _ = load(recipe | {"format": "g2vlm", "tokenizer": "bytes"}, mode="eval")
    assert [*map(frame_numbers, packed)] == [batch.ids.flatten().tolist() for batch in batches]
    with Loader(recipe, mode="eval", device="cpu") as loader:
        next(iter(loader))
        state = loader.state_dict()
    with Loader(recipe, mode="eval", device="cpu") as loader:
        loader.load_state_dict(state)
        assert_identical([next(loader)], batches[1:])
    (tmp_path / "tuples.txt").write_text(TEXT.replace("30", "20"))
    with Loader(recipe, mode="eval", device="cpu") as loader, pytest.raises(RecipeError, match="data"):
        loader.load_state_dict(state)


def test_a_missing_or_damaged_frame_is_never_replaced(tmp_path):
    write_scene(tmp_path / "scenes/hall")
    frame_paths(tmp_path / "scenes/hall", "scannet", 2)[1].write_bytes(b"damaged")
    recipe = recipe_of(tmp_path / "scenes", tmp_path / "a.txt", "hall 0 1\nhall 1 2\nhall 3 9\nhall 5 4\n")
    batches, stats = load(recipe, mode="eval")
    assert tuples_of(batches) == [("hall", [0, 1]), ("hall", [5, 4])]
    assert stats["skipped"] == {"bad_file": 1, "missing_file": 1}
    with pytest.raises(DataError, match="has no usable frame '9'"):
        load(recipe | {"on_error": "raise"}, mode="eval")


@pytest.mark.parametrize(
    ("name", "text", "keys", "message"),
    [
        ("a.txt", "hall 0", {}, "'hall' must name one scene of the source, but it names 2"),
        ("a.txt", "cellar 0", {}, "it names 0"),
        ("a.txt", "b/hall 0\nb/hall\n", {}, "a.txt, line 2"),
        ("a.txt", '"b/hall 0', {}, "not closed"),
        ("a.txt", "# nothing", {}, "no tuple"),
        ("a.json", '{"b/hall": [0, 1.5]}', {}, "must have a list of frames"),
        ("a.json", "[1]", {}, "must map"),
        ("a.txt", TEXT, {"holdout": 1}, "remove `holdout`"),
    ],
)
def test_a_wrong_file_is_refused_before_training(scenes, tmp_path, name, text, keys, message):
    with pytest.raises(RecipeError, match=message):
        load(recipe_of(scenes, tmp_path / name, text, **keys), 1)
