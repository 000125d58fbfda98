import shutil

import numpy as np
import pytest

from dali_mm import Recipe
from tests.support.batches import load, texts
from tests.support.files import llava, photo, write_rows
from tests.support.layouts import FLIP_YZ, REAL_SOURCES, WRITERS, plain_folder, put, seven, shots, whole
from tests.support.truth import VIEWS, assert_true


def batch_of(recipe):
    settings = {"format": "g2vlm", "tokenizer": "bytes", "epochs": 1, "colour": None, "views": VIEWS}
    return load(recipe | settings)[0][0]


@pytest.mark.parametrize("layout", ["tum", "colmap_text", "dust3r_co3d"])
def test_init_check_run(tmp_path, init, command, layout):
    truth = WRITERS[layout](tmp_path / "data: #1 größe")
    status, report, recipe = init("data: #1 größe")
    assert (status, report["sources"][0]["doubts"], recipe["format"]) == (0, [], "views")
    assert f"1 scene of layout {layout.partition('_')[0]}" in report["sources"][0]["summary"]
    assert_true(batch_of(recipe), truth)
    assert command("check", "recipe.yaml")[0] == command("run", "recipe.yaml", "--steps", 1)[0] == 0


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"poses": lambda pose: [7.5, *seven(pose)], "depth": lambda shot: whole(shot.depth, 5000)},
        {"poses": lambda pose: np.array(seven(np.linalg.inv(pose)))[[6, 3, 4, 5, 0, 1, 2]]},
        {
            "poses": lambda pose: (pose @ FLIP_YZ)[:3].ravel(),
            "depth": lambda shot: shot.depth,
            "suffix": ".exr",
        },
    ],
)
def test_an_unknown_folder_is_described_so_that_its_views_fit(tmp_path, init, files):
    plain_folder(tmp_path / "data/day 1/scene", **files)
    status, _, recipe = init("data")
    assert status == 0
    assert_true(batch_of(recipe), shots())


def test_files_side_by_side_with_a_pose_each(tmp_path, init):
    for index, shot in enumerate(shots()):
        for end, content in {
            "rgb.png": shot.colour,
            "d.png": whole(shot.depth),
            "pose.txt": shot.pose,
        }.items():
            put(tmp_path / f"data/f{index}_{end}", content)
    put(tmp_path / "data/calibration.txt", shots()[0].k)
    assert_true(batch_of(init("data")[2]), shots())


def test_missing_intrinsics_are_estimated_and_said_to_be(tmp_path, init):
    plain_folder(tmp_path / "data")
    (tmp_path / "data/K.txt").unlink()
    status, report, recipe = init("data")
    assert status == 0
    assert recipe["sources"][0]["intrinsics"][0] == pytest.approx(128, rel=0.05)
    assert "estimated" in report["sources"][0]["doubts"][-1]
    shutil.rmtree(tmp_path / "data/range")
    (tmp_path / "recipe.yaml").unlink()
    assert init("data")[0] == 1
    assert "only a guess" in (tmp_path / "recipe.yaml").read_text()


def test_rows_with_their_own_names_and_images_elsewhere(tmp_path, init):
    put(tmp_path / "set/photos/train/a.png", np.asarray(photo((56, 56))))
    turns = [{"speaker": "Kunde", "text": "Was ist [PIC] das?"}, {"speaker": "yes", "text": "Bunt."}]
    (tmp_path / "set/labels").mkdir()
    path = write_rows(tmp_path / "set/labels/rows.jsonl", [{"conversations": turns, "image": "a.png"}])
    status, _, recipe = init(path)
    assert (status, recipe["sources"][0]["media_root"]) == (0, "set/photos/train")
    assert (
        "user\nWas ist <|vision_start|><|vision_end|> das?<|im_end|>\n<|im_start|>assistant\nBunt."
        in texts(batch_of(recipe))[0]
    )


def test_each_kind_in_the_demo_gets_a_recipe_that_loads(demo, init, tmp_path):
    data = demo[0] / "dali-mm-demo"
    kinds = {
        "markup.jsonl": "markup",
        "store": "tokens",
        "captions.jsonl": "tokens",
        "questions.jsonl": "scene_qa",
    }
    for name, kind in kinds.items():
        status, _, recipe = init(data / name)
        assert (status, recipe["sources"][0]["kind"]) == (0, kind)
        assert load(Recipe.load("recipe.yaml"), 1)[1]["skipped"] == {}
        (tmp_path / "recipe.yaml").unlink()
    recipe = init(data)[2]
    assert {source["kind"] for source in recipe["sources"]} == {"scenes", "scene_qa", "conversations"}
    assert recipe["format"] == "g2vlm"


@pytest.mark.parametrize("write", [WRITERS["tum"], plain_folder])
def test_the_scenes_that_questions_name_are_found_nearby(tmp_path, init, write):
    write(tmp_path / "data/scans/kitchen")
    (tmp_path / "data/labels").mkdir()
    write_rows(tmp_path / "data/labels/rows.jsonl", [llava("Where?", "Here.") | {"scene_id": "kitchen"}])
    status, _, recipe = init("data/labels/rows.jsonl")
    found = recipe["sources"][0]["scenes_from"]
    assert (status, found["path"] if write is plain_folder else found) == (0, "data/scans")
    batches, stats = load(Recipe.load("recipe.yaml"), 1)
    assert stats["skipped"] == {}
    assert "<|vision_start|>" in texts(batches[0])[0]


def test_questions_about_absent_scenes_do_not_hide_the_other_sources(tmp_path, init):
    (tmp_path / "data").mkdir()
    write_rows(tmp_path / "data/chat.jsonl", [llava("?", "!")])
    write_rows(tmp_path / "data/rooms.jsonl", [llava("Where?", "Here.") | {"scene_id": "kitchen"}])
    status, report, recipe = init("data")
    assert (status, len(recipe["sources"])) == (1, 2)
    assert "Set `scenes_from`" in report["sources"][1]["doubts"][0]


def test_what_it_refuses(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"price": 3}])
    for arguments, code, words in (
        (["gone"], 2, "no such file"),
        (["."], 1, "found no rows"),
        (["rows.jsonl"], 1, "keys price are of no known kind"),
        ([".", "--out", "rows.jsonl"], 2, "--force"),
    ):
        status, _, err = command("init", *arguments)
        assert (status, words in err) == (code, True)
    assert not (tmp_path / "recipe.yaml").exists()


@pytest.mark.parametrize(
    "name",
    [
        *(f"scenes/{n.split('/')[0]}" for n in REAL_SOURCES),
        "conversations/llava_qwen",
        "conversations/openai_xtuner",
        "conversations/sharegpt_video",
    ],
)
def test_real_data_needs_no_editing(shared, init, command, name):
    status, _, recipe = init(shared / name)
    assert status == command("check", "recipe.yaml", "--sample", 4)[0] == 0
    if "icl" in name:
        (source,) = recipe["sources"]
        assert (source["axes"], source["depth_scale"]) == ("RUF", 5000)
        assert source["intrinsics"][0] == pytest.approx(481, rel=0.02)


def test_one_scenes_mend_is_not_put_on_all(tmp_path, init):
    plain_folder(tmp_path / "data/a", lambda pose: np.linalg.inv(pose).ravel())
    plain_folder(tmp_path / "data/b")
    status, report, recipe = init("data")
    assert (status, "pose_direction" in recipe["sources"][0]) == (1, False)
    assert "some scenes need a correction" in report["sources"][0]["doubts"][0]


def test_it_names_depth_that_it_cannot_read_and_takes_colours_own_intrinsics(tmp_path, init):
    plain_folder(tmp_path / "data", depth=lambda shot: np.uint8(shot.depth))
    (tmp_path / "data/range").rename(tmp_path / "data/depth")
    put(tmp_path / "data/rgb camera.txt", shots()[0].k)
    _, report, recipe = init("data")
    assert "not of mode L" in report["sources"][0]["doubts"][0]
    assert recipe["sources"][0]["layout"]["colour_intrinsics"] == "rgb camera.txt"


def test_rows_are_found_in_subfolders(tmp_path, init):
    (tmp_path / "data/annotations").mkdir(parents=True)
    write_rows(tmp_path / "data/annotations/rows.jsonl", [llava("?", "!")])
    status, _, recipe = init("data")
    assert (status, [source["kind"] for source in recipe["sources"]]) == (0, ["conversations"])
