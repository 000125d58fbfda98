"""Conversations that name a scene, and rows that list posed frames, with true geometry beside the model."""

import json
from itertools import islice

import cv2
import numpy as np
import pytest
import torch
import yaml
from typer.testing import CliRunner

pytest.importorskip("transformers")

from dali_mm import Collator, DataError, InferenceProcessor, Loader, RecipeError
from dali_mm.cli import app
from tests.support.batches import assert_identical, assert_resumes, frame_numbers, ids, load, picture_levels
from tests.support.files import llava, write_rows
from tests.support.kept_scenes import video_scene
from tests.support.layouts import WRITERS, put, shots, whole
from tests.support.models import tiny_model
from tests.support.raw_datasets import RAW_WRITERS, arkitscenes
from tests.support.spatial import FRAMES, assert_group_is_true, put_room, questions
from tests.support.truth import assert_true

EVEN = (0, 3, 7, 11)
ROOMS = ("scene0000_00", "scene0001_00", "scene0000_01", "scene0002_00")


@pytest.fixture
def qwen(checkpoints):
    return checkpoints["qwen2_5_vl"]


def truth_of(numbers):
    return [shots(frames=FRAMES)[number] for number in numbers]


def frames_of(group):
    poses = np.array([shot.pose for shot in shots(frames=FRAMES)])
    return tuple(int(np.abs(poses - pose).sum((1, 2)).argmin()) for pose in group["poses"].numpy())


def command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments)])
    assert result.exit_code == 0, (result.output, result.exception)
    return result.output


def saved(folder, recipe):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(recipe, default=str))))
    return folder / "recipe.yaml"


@pytest.mark.parametrize("scene_as", ["pictures", "video"])
@pytest.mark.parametrize("encoder", [{}, {"size": {"width": 98, "height": 112}}])
def test_the_views_are_true_to_the_room(tmp_path, qwen, renderer, scene_as, encoder):
    recipe = questions(tmp_path, qwen, 2, encoder=encoder, source={"scene_as": scene_as}, on_error="raise")
    (batch,), stats = load(recipe, **renderer)
    assert not stats["notices"]
    assert ("pixel_values_videos" in batch) == (scene_as == "video")
    assert tiny_model(qwen)(**batch).loss.isfinite()
    for sample, group in enumerate(batch.views):
        assert (group["sample"], group["is_metric"]) == (sample, True)
        assert group["pictures"].tolist() == ([0] * 4 if scene_as == "video" else [0, 1, 2, 3])
        assert_group_is_true(group, truth_of(EVEN))


def test_cameras_follow_crops_and_shrinking_beside_plain_pictures(tmp_path, qwen, renderer):
    recipe = questions(tmp_path, qwen, 3, source={"crop": [0.3, 0.9]}, packing={"max_sample_tokens": 80})
    plain = [llava("<image>", "One.", image=str(tmp_path / "scans/scene0000_00/color/1.jpg"))]
    recipe["sources"].append({"kind": "conversations", "path": plain})
    (batch,), stats = load(recipe, **renderer)
    assert stats["shrunk"]
    for sample, id_ in enumerate(batch.samples):
        groups = [group for group in batch.views if group["sample"] == sample]
        assert {"poses" in group for group in groups} == {id_.source == "data"}
        for group in groups if id_.source == "data" else ():
            assert_group_is_true(group, truth_of([EVEN[picture] for picture in group["pictures"]]))


@pytest.mark.parametrize(
    "layout", ["tum", "nerfstudio", "colmap_text", "hypersim", "scannetpp_dslr", 1, 2, 3]
)
def test_a_scene_of_any_layout_also_if_it_lies_on_its_side(tmp_path, qwen, renderer, layout):
    folder = tmp_path / "others/41069025"
    truth = (
        arkitscenes(folder, layout) if isinstance(layout, int) else (WRITERS | RAW_WRITERS)[layout](folder)
    )
    truth = truth or shots()
    rows = [{"scene_name": 41069025, "question": "How many?", "ground_truth": "4"}]
    recipe = questions(
        tmp_path, qwen, source={"path": rows, "scenes_from": [tmp_path / "scans", folder.parent]}
    )
    (batch,), _ = load(recipe | {"views": {"count": 9}, "on_error": "raise"}, **renderer)
    for group in batch.views:
        assert_group_is_true(group, [truth[picture] for picture in group["pictures"]], tolerance=5e-3)
    assert len(batch.image_grid_thw) == len(truth)


def test_a_scene_whose_colour_is_a_video(tmp_path, qwen, renderer):
    video_scene(tmp_path / "videos/scene0000_00")
    layout = {"colour": "rgb.mp4", "depth": "depth/*.png", "poses": "path.txt", "intrinsics": "K.txt"}
    recipe = questions(
        tmp_path, qwen, 1, source={"scenes_from": {"path": tmp_path / "videos", "layout": layout}}
    )
    (batch,), _ = load(recipe, **renderer)
    assert_group_is_true(batch.views[0], shots())


def test_g2vlm_takes_the_same_questions(tmp_path, qwen, renderer):
    truth = arkitscenes(tmp_path / "turned/scene0000_00", 1)
    recipe = questions(tmp_path, qwen, 1, source={"scenes_from": tmp_path / "turned"}, colour=None)
    (batch,), _ = load(recipe | {"format": "g2vlm", "tokenizer": "bytes", "views": {"size": 112}}, **renderer)
    assert len(frame_numbers(batch)) == len(picture_levels(batch)) == len(truth)
    assert_true(batch, truth, 5e-3)
    height, width = truth[0].colour.shape[:2]
    assert (np.greater(*picture_levels(batch)[0].shape[:2])) == (height > width)


@pytest.mark.parametrize(
    ("row", "text"),
    [
        (
            {"scene_id": "scene0000_00", "situation": "I sit.", "question": "Left?", "answers": ["A"]},
            "@@I sit. Left?",
        ),
        (
            {
                "scene_name": "scene0000_00",
                "question": "Far?",
                "options": ["A. yes", "B. no"],
                "ground_truth": "A",
            },
            "@@Far?\nA. yes\nB. no",
        ),
        (llava("In <video>, what?", "A", scene="scene0000_00"), "In @@, what?"),
        (llava("In <scene>, what?", "A", scan_id="scene0000_00"), "In @@, what?"),
    ],
)
def test_rows_of_the_question_sets(tmp_path, qwen, row, text):
    from transformers import AutoTokenizer

    put_room(tmp_path / "scene0000_00")
    batch = Collator(qwen, scenes_from=tmp_path, views={"count": 2})([row])
    tokenizer = AutoTokenizer.from_pretrained(qwen)
    spelt = tokenizer.decode(batch.input_ids[0]).replace("<|image_pad|>", "")
    assert f"user\n{text}<|im_end|>" in spelt.replace("<|vision_start|><|vision_end|>", "@")
    assert tokenizer.decode(batch.labels[batch.labels >= 0]) == "A<|im_end|>"


def test_a_prompt_for_inference_names_its_scene(tmp_path, qwen):
    processor = InferenceProcessor(questions(tmp_path, qwen), device="cpu")
    batch = processor([{"scene_id": "scene0000_00", "question": "What?"}, "Hello"])
    assert [frames_of(group) for group in batch.views] == [EVEN]


def test_a_random_sampler_draws_anew_in_each_epoch_and_resumes(tmp_path, qwen, renderer):
    views = {"sampler": "global", "count": [2, 5]}
    recipe = questions(tmp_path, qwen, 2, views=views, epochs=6, packing={"max_tokens": 400})
    batches, _ = load(recipe)
    chosen = [frames_of(group) for batch in batches for group in batch.views]
    assert len(set(chosen)) > 8
    assert all(list(frames) == sorted(set(frames)) for frames in chosen)
    assert len({*map(len, chosen)}) > 2
    with Loader(recipe, device="cpu") as loader:
        assert len(loader) == len(batches)
    assert_resumes(recipe, 4, **renderer)


def test_a_state_notices_another_sampler_but_not_that_the_scenes_have_moved(tmp_path, qwen):
    recipe = questions(tmp_path, qwen, packing={"max_tokens": 200})
    with Loader(recipe, device="cpu") as loader:
        next(loader)
        state, expected = loader.state_dict(), next(loader)
    (tmp_path / "scans").rename(tmp_path / "moved")
    recipe["sources"][0]["scenes_from"] = tmp_path / "moved"
    with Loader(recipe, device="cpu") as loader:
        loader.load_state_dict(json.loads(json.dumps(state)))
        assert_identical([next(loader)], [expected])
    with (
        Loader(recipe | {"views": {"count": 4, "sampler": "global"}}) as loader,
        pytest.raises(RecipeError, match=r"views\.sampler"),
    ):
        loader.load_state_dict(state)


@pytest.mark.parametrize("scene_as", ["pictures", "video"])
def test_a_bad_frame_costs_no_question(tmp_path, qwen, renderer, scene_as):
    recipe, room = (
        questions(tmp_path, qwen, 2, source={"scene_as": scene_as}),
        tmp_path / "scans/scene0000_00",
    )
    for name in ("color/3.jpg", "color/4.jpg", "depth/11.png"):
        (room / name).write_bytes((room / name).read_bytes()[:900])
    put(room / "depth/7.png", np.zeros((120, 160), np.uint16))
    (batch,), stats = load(recipe, **renderer)
    assert len(batch.samples) == 2
    assert stats["skipped"] == {"bad_file": 6}
    for group in batch.views:
        assert frames_of(group) == (0, 2, 7, 10)
        assert group["mask"].flatten(1).any(1).tolist() == [True, True, False, True]


def test_places_are_held_out_whole_and_across_sources(tmp_path, qwen):
    recipe = questions(tmp_path, qwen, 8, ROOMS, source={"holdout": 1}, views={"count": 1})
    recipe["sources"].append(recipe["sources"][0] | {"name": "other", "holdout": None})
    held = {row for _, _, row in ids(load(recipe, mode="eval")[0])}
    assert held == {0, 2, 4, 6}
    assert sorted(ids(load(recipe)[0])) == [
        (name, 0, row) for name in ("data", "other") for row in (1, 3, 5, 7)
    ]


def test_views_count_as_work(tmp_path, qwen):
    def tokens_of_ranks(encoder):
        recipe = questions(
            tmp_path, qwen, 8, epochs=None, packing={"max_tokens": 512, "work": {"view_pixels": 20}}
        )
        recipe["format"]["second_encoder"], recipe["views"] = encoder, {"count": [1, 6]}
        recipe["sources"].append(
            {"kind": "conversations", "path": [llava("a " * n, "b") for n in range(1, 99)]}
        )
        return [
            [len(batch.image_grid_thw) for batch in load(recipe, 150, rank=rank, world_size=2)[0][10:]]
            for rank in range(2)
        ]

    with_views, without = (np.abs(np.subtract(*tokens_of_ranks(encoder))).mean() for encoder in ({}, None))
    assert with_views < without


def test_prepared_shards_hold_each_scene_once_and_give_the_same_batches(tmp_path, qwen, renderer):
    recipe = questions(
        tmp_path, qwen, 8, ROOMS, source={"holdout": 1}, views={"count": 3, "sampler": "global"}
    )
    expected = [load(recipe, mode=mode, **renderer)[0] for mode in ("train", "eval")]
    raw_bytes = sum(file.stat().st_size for file in (tmp_path / "scans").rglob("*.*"))
    command("prepare", saved(tmp_path, recipe), tmp_path / "shards")
    (tmp_path / "scans").rename(tmp_path / "gone")
    assert sum(file.stat().st_size for file in (tmp_path / "shards").rglob("*.tar")) < 1.5 * raw_bytes
    for mode, batches in zip(("train", "eval"), expected, strict=True):
        assert_identical(load(tmp_path / "shards", mode=mode, **renderer)[0], batches)
    with pytest.raises(RecipeError, match="scenes_from: the prepared rows name scenes"):
        load(recipe | {"views": {}, "sources": [{"kind": "conversations", "path": tmp_path / "shards/data"}]})


def test_check_preview_stats_and_covisibility(tmp_path, qwen):
    file = saved(tmp_path, questions(tmp_path, qwen, views={"count": 3, "sampler": "covisibility"}))
    command("covisibility", file)
    assert "scans (scenes_from)" in command("check", file)
    command("stats", file, "--world-size", 2)
    command("preview", file, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(title in page for title in ("One view warped into another", "Fused point cloud", "Pictures"))
    for number, shot in enumerate(shots(frames=FRAMES)):
        put(tmp_path / f"scans/scene0000_00/pose/{number}.txt", np.linalg.inv(shot.pose))
    result = CliRunner().invoke(app, ["check", str(file)])
    assert result.exit_code == 1
    assert "world_to_camera" in result.output


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ({"scenes_from": ()}, RecipeError, "the scene that 'scene_id' names is not read. Set `scenes_from`"),
        ({"scenes_from": "nowhere"}, RecipeError, "scenes_from.path: .*nowhere"),
        ({"scenes_from": {"path": ".", "holdout": 1}}, RecipeError, "`holdout` belongs to their source"),
        ({"scenes_from": {"path": ".", "layuot": "tum"}}, RecipeError, "scenes_from.*layuot"),
        ({"path": [llava("?", "!", scene_id="attic")]}, DataError, "no scene 'attic'; .* 'scene0000_00'"),
        ({"path": [llava("?", "!")]}, DataError, "the row names no scene"),
        ({"path": [llava("<image><image>", "!", scene_id="scene0000_00")]}, DataError, "2 placeholders"),
    ],
)
def test_mistakes_are_named(tmp_path, qwen, source, error, message):
    with pytest.raises(error, match=message):
        load(questions(tmp_path, qwen, source=source, on_error="raise", views={}))


@pytest.mark.parametrize("has_depth", [True, False])
def test_rows_that_list_their_frames_need_not_be_spars(tmp_path, qwen, renderer, has_depth):
    depths, twice = shots(), [[260.0, 0, 162.5], [0, 252.0, 116.5], [0, 0, 1]]
    for number, depth in enumerate(depths):
        put(
            tmp_path / f"hall/rgb/{number}.png",
            cv2.resize(depth.colour, (320, 240), interpolation=cv2.INTER_CUBIC),
        )
        put(tmp_path / f"hall/depth/{number}.png", whole(depth.depth))
    row = {"question": "Where?", "answer": "Here.", "intrinsic": twice}
    row |= {
        "image_list": [f"hall/rgb/{number}.png" for number in range(4)],
        "poses": [shot.pose.tolist() for shot in depths],
    }
    if has_depth:
        row |= {
            "depth_list": [f"hall/depth/{number}.png" for number in range(4)],
            "depth_intrinsic": depths[0].k.tolist(),
        }
    source = {"kind": "scene_qa", "path": write_rows(tmp_path / "rows.jsonl", [row])}
    recipe = questions(tmp_path, qwen, views={}, on_error="raise") | {"sources": [source]}
    with Loader(recipe, **{"device": "cpu"} | renderer) as loader:
        (batch,) = (batch.to("cpu") for batch in islice(loader, 2))
    truth = [type(shot)(**vars(shot) | {"depth": shot.depth if has_depth else None}) for shot in depths]
    assert_group_is_true(batch.views[0], truth)
    assert torch.equal(batch.views[0]["pictures"], torch.arange(4))
