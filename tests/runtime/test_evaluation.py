"""``holdout`` and ``mode="eval"``."""

import shutil
from itertools import islice

import pytest
import torch

from dali_mm import Loader, RecipeError
from dali_mm.preparation.prepare import Preparation
from tests.support.batches import assert_identical, ids, load, once
from tests.support.files import llava, photo, qa_row, save_recipe, write_mix, write_rows, write_scene


def rows_of(recipe, **arguments):
    return [row for _, _, row in ids(load(recipe, **arguments)[0])]


def chats(path, count, **parquet):
    return write_rows(path, [llava(f"Question {row}", "Yes.") for row in range(count)], **parquet)


@pytest.mark.parametrize(("holdout", "count"), [(7, 7), (0.25, 25), (0.001, 1)])
@pytest.mark.parametrize(("name", "parquet"), [("a.jsonl", {}), ("a.parquet", {"row_group_size": 3})])
def test_training_and_evaluation_share_no_row_and_lose_none(tmp_path, holdout, count, name, parquet):
    recipe = once("conversations", chats(tmp_path / name, 100, **parquet), {"holdout": holdout})
    held_out = rows_of(recipe, mode="eval")
    assert len(held_out) == count
    for seed, world_size in [(0, 1), (5, 3)]:
        ranks = [{"rank": rank, "world_size": world_size} for rank in range(world_size)]
        trained = [row for rank in ranks for row in rows_of(recipe | {"seed": seed}, **rank)]
        evaluated = [row for rank in ranks for row in rows_of(recipe | {"seed": seed}, mode="eval", **rank)]
        assert sorted(trained + held_out) == list(range(100))
        assert evaluated == held_out


def test_held_out_rows_are_spread_over_the_data_and_stay_when_it_grows(tmp_path):
    small = rows_of(once("conversations", chats(tmp_path / "a.jsonl", 1000), {"holdout": 0.1}), mode="eval")
    grown = rows_of(once("conversations", chats(tmp_path / "b.jsonl", 1200), {"holdout": 0.1}), mode="eval")
    assert all(10 <= sum(row // 250 == quarter for row in small) <= 40 for quarter in range(4))
    assert small == [row for row in grown if row < 1000]


def test_limit_counts_only_training_rows(tmp_path):
    source = {"holdout": 30, "limit": 20, "subset": "random"}
    recipe = once("conversations", chats(tmp_path / "a.jsonl", 60), source)
    trained, held_out = rows_of(recipe), rows_of(recipe, mode="eval")
    assert (len(trained), len(held_out), len({*trained, *held_out})) == (20, 30, 50)


def questions_recipe(folder, holdout):
    scenes = [write_scene(folder / f"room{index}", frames=2) for index in range(5)]
    rows = write_rows(folder / "qa.jsonl", [qa_row(scenes[row % 5], [0, 1]) for row in range(20)])
    return once("scene_qa", rows, {"holdout": holdout})


def test_questions_about_one_scene_are_held_out_together_also_in_shards(tmp_path):
    recipe = questions_recipe(tmp_path, 5) | {"error_budget": 1}
    held_out = rows_of(recipe, mode="eval")
    assert len(held_out) == 8
    assert {row % 5 for row in held_out}.isdisjoint(row % 5 for row in rows_of(recipe))
    shutil.rmtree(tmp_path / f"room{held_out[0] % 5}")  # Damage must not move the choice.
    Preparation(tmp_path / "shards").run(save_recipe(tmp_path, recipe))
    for mode in ("train", "eval"):
        assert_identical(load(tmp_path / "shards", mode=mode)[0], load(recipe, mode=mode)[0])


def test_unpaired_sources_hold_out_images_and_texts(tmp_path):
    images = write_rows(tmp_path / "a.jsonl", [{"img_input_ids": [1000 + row]} for row in range(10)])
    texts = write_rows(tmp_path / "b.jsonl", [{"txt_input_ids": [row]} for row in range(20)])
    recipe = {"format": "tokens", "tokenizer": "bytes", "packing": {"rows": 50}}
    recipe["sources"] = [{"kind": "unpaired", "path": images, "texts": texts, "holdout": 0.2}]
    trained = set(torch.cat([batch.input_ids for batch in load(recipe, 6)[0]]).flatten().tolist())
    evaluated = set(load(recipe, mode="eval")[0][0].input_ids.flatten().tolist())
    assert (len(evaluated), len(trained), len(trained | evaluated)) == (6, 24, 30)


def test_evaluation_takes_a_training_recipe_and_leaves_out_sources_without_holdout(tmp_path):
    recipe = write_mix(tmp_path, dropout={"text": 0.5})
    recipe["sources"][0] |= {"mandatory": True, "weight": 0}
    every = [(name, 0, row) for name, rows in [("chat", 20), ("qa", 5), ("scans", 3)] for row in range(rows)]
    assert sorted(ids(load(recipe, mode="eval")[0])) == every
    recipe["sources"][2]["holdout"] = 4
    assert [name for name, _, _ in ids(load(recipe, mode="eval")[0])] == ["chat"] * 4


def test_evaluation_has_no_augmentation(tmp_path, renderer):
    recipe = write_mix(tmp_path, dropout={"text": 0.5, "images": 0.5}, videos={"sampling": "random"})
    recipe["views"] |= {"framing": "vggt", "turn_portraits": True, "aspect": [0.5, 1.0]}
    plain = {"size": 56, "count": 3, "aspect": 0.75, "framing": "centre"}
    by_hand = write_mix(tmp_path, epochs=1, shuffle=False, colour=None, views=plain)
    assert_identical(load(recipe, mode="eval", **renderer)[0], load(by_hand, **renderer)[0])


def test_raw_pictures_are_neither_flipped_nor_cropped_at_random(tmp_path, caplog):
    photo((90, 40)).save(tmp_path / "a.png")
    rows = write_rows(tmp_path / "a.jsonl", [{"image": "a.png"}] * 6)
    augmented = once("tokens", rows, format={"name": "tokens", "image": {"crop": "random", "flip": 0.5}})
    plain = once("tokens", rows, format={"name": "tokens", "image": {}}, shuffle=False)
    assert_identical(load(augmented | {"views": {}}, mode="eval")[0], load(plain | {"views": {}})[0])
    assert "has no use" not in caplog.text


def test_a_scene_has_the_same_views_for_any_seed_and_world_size(tmp_path):
    for index in range(5):
        write_scene(tmp_path / f"room{index}", frames=8)
    recipe = {"format": "views", "packing": {"max_images": 9}, "views": {"size": 56, "count": [2, 6]}}
    recipe["sources"] = [{"kind": "scenes", "path": tmp_path}]

    def views(seed, world_size):
        runs = [
            load(recipe | {"seed": seed}, mode="eval", rank=r, world_size=world_size)
            for r in range(world_size)
        ]
        assert len({len(batches) for batches, _ in runs}) == 1
        real = [batch for batches, _ in runs for batch in batches if not batch.is_filler]
        return {name: batch.images[index] for batch in real for index, name in enumerate(batch.seq_name)}

    alone, shared = views(0, 1), views(9, 4)
    assert len(alone) == 5
    assert all(torch.equal(images, shared[name]) for name, images in alone.items())


def test_evaluation_starts_again_at_every_iter(tmp_path):
    with Loader(write_mix(tmp_path), mode="eval", device="cpu") as loader:
        whole = list(loader)
        assert len(whole) == len(loader) > 3
        for count in (2, 3, len(whole), None):
            assert_identical(list(islice(loader, count)), whole[:count])
        iterator = iter(loader)
        assert_identical([*islice(iterator, 2), *iterator], whole)


@pytest.mark.parametrize(
    ("holdout", "message"),
    [
        (0, "must be a number of rows, or a fraction"),
        (1.0, "must be a number of rows, or a fraction"),
        ("10%", "must be a number of rows, or a fraction"),
        (20, "leaves none of the source's 20 rows"),
        (17, "too few such groups to hold 17 of the 20 rows out"),
    ],
)
def test_a_holdout_that_cannot_work_is_refused(tmp_path, holdout, message):
    with pytest.raises(RecipeError, match=rf"sources\[0\].*holdout.*{message}"):
        load(questions_recipe(tmp_path, holdout))


def test_a_state_is_refused_under_another_holdout(tmp_path):
    recipe = once("conversations", chats(tmp_path / "a.jsonl", 30))
    with Loader(recipe, device="cpu") as loader:
        state = loader.state_dict()
    recipe["sources"][0]["holdout"] = 3
    with (
        Loader(recipe, device="cpu") as loader,
        pytest.raises(RecipeError, match="holdout was at its default and is 3"),
    ):
        loader.load_state_dict(state)
