"""``path`` as a list or a pattern, ``split``, ``scenes`` and ``dataset``."""

import json
import re

import datasets
import fsspec
import numpy as np
import pytest

from dali_mm import Loader, RecipeError, register_source
from dali_mm.demo.extras import write_store
from dali_mm.preparation.prepare import Preparation
from dali_mm.sources.kinds import KINDS
from tests.support.batches import assert_identical, frame_numbers, ids, load, once, texts
from tests.support.files import llava, photo, qa_row, save_recipe, write_rows, write_scene
from tests.support.layouts import WRITERS
from tests.support.truth import read_scene


def write_files(folder, *names):
    """Each file has one row, whose question is the file's name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [llava(f"[{name}]", "Yes.")])


def questions(path, **source):
    batches, _ = load(once("conversations", path, source, shuffle=False))
    return [re.search(r"\[(.*)\]", text)[1] for batch in batches for text in texts(batch).values()]


def scene_names(path, mode="train", **source):
    batches, _ = load(once("scenes", path, source, format="views", shuffle=False), mode=mode)
    return [name.partition("/")[2] for batch in batches for name in batch.seq_name]


def write_scenes(folder, *names):
    for name in names:
        write_scene(folder / name, frames=2)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (["b-01.jsonl", "a.json"], ["b-01.jsonl", "a.json"]),
        ("b-*.jsonl", ["b-01.jsonl", "b-02.jsonl"]),
        ("b-{01..02}.jsonl", ["b-01.jsonl", "b-02.jsonl"]),
        ("**/*.parquet", ["more/deep/d.parquet", "more/e.parquet"]),
        (["more/deep", "b-0?.jsonl"], ["more/deep/d.parquet", "b-01.jsonl", "b-02.jsonl"]),
        ("c[1].jsonl", ["c[1].jsonl"]),
    ],
)
def test_a_path_may_be_a_list_or_a_pattern(tmp_path, monkeypatch, path, expected):
    names = ["a.json", "b-01.jsonl", "b-02.jsonl", "c[1].jsonl", "c1.jsonl", "more/deep/d.parquet"]
    write_files(tmp_path, *names, "more/e.parquet")
    monkeypatch.chdir(tmp_path)
    assert questions(path) == expected


def test_patterns_and_splits_work_in_an_object_store(tmp_path, bucket):
    store, url = bucket
    write_files(tmp_path, "data/train-1.jsonl", "data/train-2.jsonl", "data/test-1.jsonl")
    store.put(str(tmp_path / "data"), f"{url}/set/data", recursive=True)
    training = ["data/train-1.jsonl", "data/train-2.jsonl"]
    assert questions(f"{url}/set/data/train-*.jsonl") == training
    assert questions(f"{url}/set/data/train-{{1..2}}.jsonl") == training
    assert questions(f"{url}/set", split="train") == training


def test_patterns_work_on_any_file_system_of_fsspec(tmp_path):
    write_files(tmp_path, "a.jsonl", "b.jsonl")
    for name in ("a.jsonl", "b.jsonl"):
        fsspec.filesystem("memory").put(str(tmp_path / name), f"{tmp_path}/{name}")
    assert questions(f"memory://{tmp_path}/*.jsonl") == ["a.jsonl", "b.jsonl"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("z*.jsonl", r"no file or folder matches .*z\*.jsonl"),
        ("b-{01..03}.jsonl", "no such file or folder: .*b-02.jsonl"),
        (["b-01.jsonl", "b-*.jsonl"], "b-01.jsonl more than once"),
        (["some/folder", "other/folder"], "no such file or folder: .*some/folder"),
        ("{0..99999}{0..99999}", "more than 1,000,000 names"),
    ],
)
def test_a_path_that_names_nothing_or_a_file_twice_is_refused(tmp_path, monkeypatch, path, message):
    write_files(tmp_path, "b-01.jsonl", "b-03.jsonl")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RecipeError, match=message):
        questions(path)


def test_each_file_of_a_list_finds_the_pictures_beside_it(tmp_path):
    for name, size in (("a", (56, 56)), ("b", (112, 56))):
        (tmp_path / name).mkdir()
        photo(size).save(tmp_path / name / "0.png")
        write_rows(tmp_path / name / "rows.jsonl", [llava("<image>?", "Yes.", image="0.png")])
    (batch,), _ = load(once("conversations", tmp_path / "*/rows.jsonl", shuffle=False))
    assert batch.packed_image_grid_thw.tolist() == [[1, 4, 4], [1, 4, 8]]


def test_token_stores_and_prepared_folders_are_joined(tmp_path):
    for number in (1, 2):
        write_store(tmp_path / f"store{number}", {"input_ids": np.full((number, 3), number)})
        write_files(tmp_path / f"raw{number}", f"{number}.jsonl")
        recipe = save_recipe(tmp_path, once("conversations", tmp_path / f"raw{number}"))
        Preparation(tmp_path / f"shards{number}").run(recipe)
    batches, _ = load(once("tokens", tmp_path / "store*", format="tokens", shuffle=False))
    assert [batch.input_ids.tolist() for batch in batches] == [[[1] * 3], [[2] * 3], [[2] * 3]]
    assert questions(tmp_path / "shards*/data") == ["1.jsonl", "2.jsonl"]
    with pytest.raises(RecipeError, match="holds prepared shards, but the other paths do not"):
        questions([tmp_path / "shards1/data", tmp_path / "raw2"])


def test_scene_folders_are_named_from_the_folder_that_they_share(tmp_path, caplog):
    write_scenes(tmp_path, "chess/seq-01", "chess/seq-02", "fire/seq-01")
    (tmp_path / "empty/seq-01").mkdir(parents=True)
    assert scene_names(tmp_path / "*/seq-01") == ["chess/seq-01", "fire/seq-01"]
    assert "empty/seq-01" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        [
            "data/train-00000-of-00002.parquet",
            "data/train-00001-of-00002.parquet",
            "data/test-00000-of-00001.parquet",
        ],
        ["train.jsonl", "test.jsonl", "validation.jsonl"],
        ["my_train_file.json", "my-val.json", "testing1.json", "contest.json"],
        ["train/a.jsonl", "train/b.jsonl", "dev/a.jsonl", "test/a.jsonl"],
        ["data/train_sft-00000-of-00001.parquet", "data/train-00000-of-00001.parquet"],
    ],
)
def test_splits_have_the_files_that_the_hub_gives_them(tmp_path, names):
    write_files(tmp_path, *names)
    patterns = datasets.data_files.get_data_patterns(str(tmp_path))
    splits = datasets.data_files.DataFilesDict.from_patterns(patterns, base_path=str(tmp_path))
    assert len(splits) > 1
    for split, files in splits.items():
        assert questions(tmp_path, split=str(split)) == [file.removeprefix(f"{tmp_path}/") for file in files]


def test_a_split_of_a_saved_dataset_or_a_pattern(tmp_path):
    rows = {name: datasets.Dataset.from_list([llava(f"[{name}]", "Yes.")]) for name in ("train", "test")}
    datasets.DatasetDict(rows).save_to_disk(tmp_path / "saved")
    assert questions(tmp_path / "saved", split="test") == ["test"]
    write_files(tmp_path, "a_train.json", "a_val.json", "a_train_val.json")
    assert questions(tmp_path / "*.json", split="validation") == ["a_val.json"]
    with pytest.raises(RecipeError, match=r"has 'extra' in its name; it holds a_train\.json"):
        questions(tmp_path, split="extra")
    with pytest.raises(RecipeError, match="holds the rows themselves"):
        questions(rows["train"], split="train")
    with pytest.raises(RecipeError, match="a streamed dataset cannot be resumed exactly; name its files"):
        questions(rows["train"].to_iterable_dataset())


def test_pictures_of_a_split_are_found_from_the_datasets_folder(tmp_path):
    (tmp_path / "data").mkdir()
    photo((56, 56)).save(tmp_path / "0.png")
    write_rows(tmp_path / "data/train.jsonl", [llava("<image>[a]", "Yes.", image="0.png")])
    assert questions(tmp_path, split="train") == ["a"]


def test_scannets_list_files_give_its_splits(tmp_path):
    write_scenes(tmp_path / "scans", "scene0000_00", "scene0000_01", "scene0011_00")
    (tmp_path / "scannetv2_train.txt").write_text("scene0000_00\r\nscene0000_01\r\nscene0001_00\r\n")
    (tmp_path / "scannetv2_val.txt").write_text("\ufeffscene0011_00\n\n")
    assert scene_names(tmp_path / "scans", split="train") == ["scene0000_00", "scene0000_01"]
    (notice,) = load(once("scenes", tmp_path / "scans", {"split": "train"}))[1]["notices"]
    assert "1 of its 3 entries match no scene of the source, such as 'scene0001_00'" in notice["message"]
    assert scene_names(tmp_path, split="validation") == ["scans/scene0011_00"]
    with pytest.raises(RecipeError, match="have no split 'test'"):
        scene_names(tmp_path, split="test")
    (tmp_path / "scannetv1_val.txt").write_text("scene0000_00\n")
    with pytest.raises(RecipeError, match="several lists for 'val'"):
        scene_names(tmp_path, split="val")


def test_folders_above_scenes_give_their_splits(tmp_path):
    write_scenes(tmp_path, "Training/a", "Validation/b", "Validation/train")
    assert scene_names(tmp_path, split="train") == ["Training/a"]


def test_scenes_are_chosen_by_names_patterns_and_list_files(tmp_path):
    write_scenes(tmp_path / "all", "apple/1", "apple/2", "pear/3", "pear/14")
    (tmp_path / "list.txt").write_text("# Chosen by hand\n./pear/3/\napple\\2  # The best.\n")
    (tmp_path / "list.json").write_text('["14"]')
    for scenes, expected in [
        ("apple", ["apple/1", "apple/2"]),
        ("1*", ["apple/1", "pear/14"]),
        (tmp_path / "list.txt", ["apple/2", "pear/3"]),
        ([tmp_path / "list.json", "apple/[12]"], ["apple/1", "apple/2", "pear/14"]),
    ]:
        assert scene_names(tmp_path / "all", scenes=scenes) == expected
    with pytest.raises(RecipeError, match=r"names none of the source's scenes.*'plum'.*'apple/1'"):
        scene_names(tmp_path / "all", scenes="plum")
    with pytest.raises(RecipeError, match=r"scenes: no such file or folder: .*lost\.txt"):
        scene_names(tmp_path / "all", scenes="lost.txt")


def test_questions_are_chosen_by_their_scenes(tmp_path, monkeypatch):
    monkeypatch.setattr("dali_mm.sources.selection.scene_choice._CACHED_FROM_ROWS", 1)
    write_scenes(tmp_path, "a", "b")
    rows = [qa_row(tmp_path / name, [0, 1], question=f"[{row}]") for row, name in enumerate("abba")]
    recipe = once("scene_qa", write_rows(tmp_path / "qa.jsonl", rows), {"scenes": "b"}, shuffle=False)
    for _ in range(2):  # The second time, the names come from the cache.
        (batch,), _ = load(recipe)
        assert [re.search(r"\[(.)\]", text)[1] for text in texts(batch).values()] == ["1", "2"]


def test_shards_hold_the_chosen_scenes_and_take_a_further_choice(tmp_path):
    write_scenes(tmp_path / "raw", "train/a1", "train/a2", "train/a3", "train/b1", "val/a4")
    recipe = once(
        "scenes", tmp_path / "raw", {"split": "train", "scenes": "a*", "holdout": 1}, format="views"
    )
    Preparation(tmp_path / "shards").run(save_recipe(tmp_path, recipe))
    for mode in ("train", "eval"):
        assert_identical(load(tmp_path / "shards", mode=mode)[0], load(recipe, mode=mode)[0])
    with Loader(recipe, device="cpu") as raw, Loader(tmp_path / "shards", device="cpu") as prepared:
        prepared.load_state_dict(raw.state_dict())
    assert scene_names(tmp_path / "shards/data") == ["train/a1", "train/a2", "train/a3"]
    assert scene_names(tmp_path / "shards/data", scenes="a2", dataset="Other") == ["train/a2"]
    with pytest.raises(RecipeError, match="was prepared with 'train'"):
        scene_names(tmp_path / "shards/data", split="val")


def test_each_trainer_gets_its_own_spelling_of_a_datasets_name(tmp_path):
    scene = write_scene(tmp_path / "room")
    named = {"dataset": "SCANNET"}
    (batch,), _ = load(once("scenes", scene, named, format={"name": "views", "style": "pi3"}))
    assert (batch.views[0]["dataset"], batch.views[0]["label"]) == (["ScanNet"], ["room"])
    (batch,), _ = load(once("scene_qa", write_rows(tmp_path / "qa.jsonl", [qa_row(scene, [0])]), named))
    assert batch.packed_view_infos == ["scannet/spar_7m/scannet/0"]
    for name, spelt in [("vkitti2", "VirtualKitti"), ("TarTanAir", "tartanair"), ("My Set", "My Set")]:
        (batch,), _ = load(once("scenes", scene, {"dataset": name}))
        assert batch.packed_view_infos[0].startswith(f"{spelt}/room/")
    with pytest.raises(RecipeError, match="dataset: must be a name without '/'"):
        load(once("scenes", scene, {"dataset": "a/b"}))


def test_a_registered_opener_keeps_the_keys_that_it_takes(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "mine", KINDS["dummy"])  # So that the kind is removed afterwards.
    calls = []

    def rows(**given):
        calls.append(given)
        return [llava("?", "!")] * 10

    def count(opener, **source):
        register_source("mine")(opener)
        return len(ids(load(once("mine", tmp_path, source))[0]))

    assert count(lambda path, split: rows(split=split), split="a", holdout=3) == 7
    assert count(lambda path, **keys: rows(**keys), holdout=3, dataset="a") == 7
    assert calls == [{"split": "a"}, {"dataset": "a"}]
    with pytest.raises(RecipeError, match="dali-mm applies that key itself"):
        count(lambda path, holdout: rows(), holdout=3)


def test_co3ds_set_lists_choose_frames(tmp_path):
    WRITERS["co3d"](tmp_path)
    (tmp_path / "apple/set_lists").mkdir()

    def frames(*numbers):
        return [["1_2_3", number, f"apple/1_2_3/images/frame{number:06}.jpg"] for number in numbers]

    for name, lists in {
        "fewview_dev": {"train": frames(0, 2), "val": [], "test": frames(1, 3)},
        "manyview_dev_0": {"train": frames(3), "val": frames(0, 1), "test": []},
    }.items():
        (tmp_path / f"apple/set_lists/set_lists_{name}.json").write_text(json.dumps(lists))
    for split, expected in {"train": {0, 2}, "test": {1, 3}, "manyview_dev_0/val": {0, 1}}.items():
        assert set(frame_numbers(read_scene(tmp_path, {"split": split})[0])) == expected
    with pytest.raises(RecipeError, match="have no split 'val'"):
        read_scene(tmp_path, {"split": "val"})


def test_nerfs_transform_files_give_its_splits(tmp_path):
    WRITERS["blender"](tmp_path)
    every = json.loads((tmp_path / "transforms_train.json").read_text())
    (tmp_path / "transforms_val.json").write_text(json.dumps(every | {"frames": every["frames"][1:3]}))
    assert set(frame_numbers(read_scene(tmp_path, {"split": "val"})[0])) == {1, 2}
