"""Validation never overlaps training: shared pictures and places, appended rows, and datasets' own splits."""

import json
import shutil

import pytest

from dali_mm import Loader, Recipe, RecipeError
from dali_mm.preparation.prepare import Preparation
from dali_mm.sources.open import open_sources, resolve
from dali_mm.sources.selection.places import place_of
from tests.sources.test_tars import captions, write_tar
from tests.support.batches import frame_numbers, ids, load, once
from tests.support.damage import as_bytes
from tests.support.files import ROOT, llava, photo, qa_row, save_recipe, write_rows, write_scene
from tests.support.layouts import WRITERS
from tests.support.raw_datasets import arkitscenes


def sides(recipe):
    """The rows of each source in training, and those in evaluation."""
    recipes = resolve(Recipe.load(recipe)), resolve(Recipe.load(recipe)).for_evaluation()
    return [
        {name: [*map(source.row_at, range(len(source)))] for name, source in open_sources(one).items()}
        for one in recipes
    ]


def rows_of(batches):
    return sorted(row for _, _, row in ids(batches))


SPELLINGS = [
    lambda name: llava("?", "!", image=name),
    lambda name: {"question": "?", "answer": "!", "images": [f"./{name}"]},
    lambda name: llava(f"<img>{name}</img>?", "!"),
    lambda name: llava([{"type": "image_url", "image_url": {"url": name}}], "!"),
]


@pytest.mark.parametrize("holdout", [10, 0.25])
@pytest.mark.parametrize("stored", ["paths", "bytes", "shards"])
def test_rows_that_share_a_picture_stay_together(tmp_path, holdout, stored):
    pictures = [as_bytes(photo((30 + number, 30)), "PNG") for number in range(30)]
    for number, data in enumerate(pictures):
        (tmp_path / f"{number}.png").write_bytes(data)
    shown = [[row % 30] for row in range(120)] + [[0, 29], [29, 28], [14, 15]]
    rows = [SPELLINGS[row // 30](f"{row % 30}.png") for row in range(120)]
    rows += [llava("?", "!", image=[f"{number}.png" for number in numbers]) for numbers in shown[120:]]
    if stored == "bytes":
        rows = [llava("?", "!", images=[{"bytes": pictures[n], "path": "a.png"} for n in ns]) for ns in shown]
    path = write_rows(tmp_path / ("rows.parquet" if stored == "bytes" else "rows.jsonl"), rows)
    recipe = once("conversations", path, {"holdout": holdout})
    trained, held_out = (side["data"] for side in sides(recipe))
    if stored == "shards":
        Preparation(tmp_path / "shards").run(save_recipe(tmp_path, recipe))
        assert sides(tmp_path / "shards") == [{"data": trained}, {"data": held_out}]
    assert sorted(trained + held_out) == list(range(123))
    assert {n for row in trained for n in shown[row]}.isdisjoint(n for row in held_out for n in shown[row])
    assert 10 <= len(held_out) <= 45


def test_clips_of_one_video_stay_together_and_one_shared_picture_is_refused():
    rows = [llava([{"type": "video", "video": f"v{row % 10}", "video_start": row}], "!") for row in range(50)]
    assert {row % 10 for row in sides(once("conversations", rows, {"holdout": 5}))[1]["data"]} == {0}
    rows = [llava("?", "!", image="logo.png")] * 49 + [llava("?", "!")]
    with pytest.raises(RecipeError, match="too few such groups"):
        sides(once("conversations", rows, {"holdout": 5}))
    assert len(sides(once("conversations", rows, {"holdout": 5, "holdout_groups": False}))[1]["data"]) == 5


@pytest.mark.parametrize("holdout", [1, 20, 0.001, 0.1, 0.7])
@pytest.mark.parametrize("pictures", [0, 140])
def test_appending_moves_no_row_across_the_line(holdout, pictures):
    """Later rows ask about the same pictures a second and a third time."""
    rows = [llava("?", "!", image=f"{row % pictures}.png" if pictures else None) for row in range(400)]
    whole = sides(once("conversations", rows, {"holdout": holdout}))[1]["data"]
    for count in (60, 100, 233):
        held_out = sides(once("conversations", rows[:count], {"holdout": holdout}))[1]["data"]
        assert held_out == [row for row in whole if row < count]


@pytest.mark.parametrize("holdout", [None, 10, 0.2])
@pytest.mark.parametrize("way", ["lines", "lines after no line break", "another file"])
def test_appended_rows_come_once_in_each_remaining_epoch(tmp_path, holdout, way):
    lines = [json.dumps(llava(f"{row}?", "!")) for row in range(90)]
    (path := tmp_path / "a.jsonl").write_text(
        "\n".join(lines[:50]) + "\n" * (way != "lines after no line break")
    )
    source = {"kind": "conversations", "path": path, "holdout": holdout}
    recipe = {"tokenizer": "bytes", "epochs": 2, "packing": {"max_tokens": 500}, "sources": [source]}
    with Loader(recipe, device="cpu") as loader:
        before, state = [next(loader) for _ in range(3)], loader.state_dict()
    if way == "another file":
        (tmp_path / "b.jsonl").write_text("\n".join(lines[50:]))
        source["path"] = [path, tmp_path / "b.jsonl"]
    else:
        path.write_text("\n".join(lines))
    with Loader(recipe, device="cpu") as loader:
        loader.load_state_dict(state, strict=False)
        after = list(loader)
    (trained,) = sides(recipe)[0].values()
    assert sorted(ids(before + after)) == [("a", epoch, row) for epoch in (0, 1) for row in trained]


def test_a_change_that_moves_the_line_is_refused_when_a_run_resumes(tmp_path):
    rows = [llava(f"{row}?", "!") for row in range(40)]
    recipe = once("conversations", write_rows(tmp_path / "a.jsonl", rows), {"holdout": 0.2})
    with Loader(recipe, device="cpu") as loader:
        state = loader.state_dict()
    write_rows(tmp_path / "a.jsonl", rows[15:] + rows)
    with (
        Loader(recipe, device="cpu") as loader,
        pytest.raises(RecipeError, match="other rows would be held out"),
    ):
        loader.load_state_dict(state, strict=False)


def test_a_released_run_keeps_its_held_out_rows_and_its_validation_follows(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/state-v2-holdout.json").read_text())
    path = write_rows(tmp_path / "rows.jsonl", [llava(f"{row}?", "!") for row in range(60)])
    sources = [{"kind": "conversations", "path": path, "holdout": 10}]
    recipe = {"epochs": 1, "packing": {"max_tokens": 500}, "sources": sources}
    with Loader(recipe, device="cpu") as loader, Loader(recipe, mode="eval", device="cpu") as validation:
        assert loader.load_state_dict(saved["state"]) == []
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert rows_of(loader) == saved["rest"]
        assert rows_of(validation) == rows_of(load(recipe, mode="eval")[0]) == saved["held out"]
    sources[0]["holdout_groups"] = False
    assert sides(recipe)[1] == {"rows": saved["held out"]}


@pytest.mark.parametrize(
    ("first", "second", "other"),
    [
        ("scans/scene0004_00", "scene0004_02", "scene0005_00"),
        ("Scene01/clone/Camera_0", "Scene01/15-deg-left/Camera_1", "Scene02/clone/Camera_0"),
        ("0a7cc12c0e/dslr", "0a7cc12c0e/iphone", "0a5c013435/dslr"),
        ("ai_001_001/cam_00", "ai_001_001/cam_01", "ai_001_002/cam_00"),
        ("office/Easy/P000", "office/Data_hard/P003", "ocean/Easy/P000"),
        ("chess/seq-01", "chess/seq-04", "fire/seq-01"),
        ("0015/0", "0015/1", "0016/0"),
        ("s00001/dense0", "s00001/dense1", "s00002/dense0"),
        ("segment-1/camera_1", "segment-1/camera_5", "segment-2/camera_1"),
        ("train/009850-3_obj/left", "train/009850-3_obj/right", "train/009850-7_obj/left"),
        ("rgbd_dataset_freiburg1_desk", "rgbd_dataset_freiburg1_xyz", "rgbd_dataset_freiburg2_desk"),
        ("box/scenes/scene_001", "box/scenes/scene_001", "cup/scenes/scene_001"),
    ],
)
def test_recordings_of_one_place(first, second, other):
    assert place_of(first) == place_of(second) != place_of(other)


@pytest.mark.parametrize("holdout", [1, 0.3])
def test_a_place_is_held_out_of_every_source(tmp_path, holdout):
    scenes = [write_scene(tmp_path / f"scans/scene{row // 2:04}_0{row % 2}", frames=2) for row in range(16)]
    questions = write_rows(tmp_path / "qa.jsonl", [qa_row(scene, [0]) for scene in scenes])
    recipe = once("scenes", tmp_path, {"holdout": holdout})
    recipe["sources"] += [
        {"name": "qa", "kind": "scene_qa", "path": questions},
        {"name": "more", "kind": "scene_qa", "path": questions, "holdout": 3},
    ]
    trained, held_out = sides(recipe)
    assert trained["data"] == trained["qa"] == trained["more"] != []
    assert held_out["data"] == held_out["more"] == sorted(set(range(16)) - set(trained["data"]))
    assert {row ^ 1 for row in held_out["data"]} == set(held_out["data"])


def test_numbered_scenes_of_two_datasets_are_different_places(tmp_path):
    for name in ("a/0001", "a/0002", "b/0001", "b/0002"):
        write_scene(tmp_path / name, frames=2)
    recipe = once("scenes", tmp_path / "a", {"holdout": 1})
    recipe["sources"].append({"kind": "scenes", "path": tmp_path / "b"})
    assert sides(recipe)[0] == {"data": [1], "b": [0, 1]}


def test_the_videos_of_one_visit_stay_together(tmp_path):
    arkitscenes(tmp_path / "Training/41")
    for video in ("42", "43", "44"):
        shutil.copytree(tmp_path / "Training/41", tmp_path / "Training" / video)
    (tmp_path / "metadata.csv").write_text("video_id,visit_id,fold\n41,7.0,a\n42,NA,a\n43,7.0,a\n44,NA,a\n")
    assert sides(once("scenes", tmp_path / "Training", {"holdout": 1}))[1] == {"data": [0, 2]}


def assert_needs_a_split(recipe):
    with pytest.raises(RecipeError, match="Set `split: train`"):
        load(recipe)


def test_energons_splits_and_exclusions_are_followed(tmp_path):
    for number in range(4):
        write_tar(tmp_path / f"part{number}.tar", captions(range(3 + number)))
    (tmp_path / ".nv-meta").mkdir()
    (tmp_path / ".nv-meta/split.yaml").write_text(
        "exclude: [part1.tar, part2.tar/1]\nsplit_parts: {train: ['part{0..2}.tar'], val: [], test: "
        "[part3.tar]}"
    )
    assert rows_of(load(once("conversations", tmp_path, {"split": "train"}))[0]) == [0, 1, 2, 3, 5, 6, 7]
    assert len(ids(load(once("conversations", tmp_path, {"split": "test"}))[0])) == 6
    assert len(ids(load(once("conversations", tmp_path, {"split": "all"}))[0])) == 13
    assert_needs_a_split(once("conversations", tmp_path))


def test_nerfstudios_lists_of_frames_are_followed(tmp_path):
    WRITERS["nerfstudio"](tmp_path)
    document = json.loads((tmp_path / "transforms.json").read_text())
    names = sorted(frame["file_path"] for frame in document["frames"])
    document |= {"train_filenames": names[:2], "val_filenames": names[2:], "test_filenames": []}
    (tmp_path / "transforms.json").write_text(json.dumps(document))
    trained, others = (
        set(
            frame_numbers(
                load(once("scenes", tmp_path, {"split": split}, views={"size": 56, "count": 8}))[0][0]
            )
        )
        for split in ("train", "validation")
    )
    assert (len(trained), len(others), len(trained | others)) == (2, len(names) - 2, len(names))
    assert_needs_a_split(once("scenes", tmp_path))


def test_the_splits_of_7scenes_are_followed(tmp_path):
    for number in (1, 2, 3):
        write_scene(tmp_path / f"chess/seq-0{number}", "7scenes", frames=2)
    (tmp_path / "chess/TrainSplit.txt").write_bytes(b"sequence1\r\nsequence3\r\n")
    (tmp_path / "chess/TestSplit.txt").write_text("sequence2\n")
    for split, names in [("train", ["chess/seq-01", "chess/seq-03"]), ("test", ["chess/seq-02"])]:
        assert (
            open_sources(resolve(Recipe.load(once("scenes", tmp_path, {"split": split}))))[
                "data"
            ].scene_names()
            == names
        )
    assert_needs_a_split(once("scenes", tmp_path))


def test_files_folders_and_lists_of_two_splits_are_refused(tmp_path):
    for split in ("train", "val"):
        write_scene(tmp_path / f"folders/{split}/room", frames=2)
        write_scene(tmp_path / f"listed/scans/{split[0]}0", frames=2)
        (tmp_path / f"listed/scannetv2_{split}.txt").write_text(f"{split[0]}0\n")
        write_rows(tmp_path / f"folders/{split}/{split}.jsonl", [llava("?", "!")])
    assert_needs_a_split(once("scenes", tmp_path / "folders"))
    assert_needs_a_split(once("scenes", tmp_path / "listed/scans"))
    assert_needs_a_split(once("conversations", tmp_path / "folders/*/*.jsonl"))
