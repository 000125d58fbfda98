import json

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError
from tests.support.batches import (
    HEAD,
    IMAGE,
    TAIL,
    assert_identical,
    load,
    once,
    picture_levels,
    texts,
    view_levels,
)
from tests.support.files import intrinsics, pose, qa_row, write_rows, write_scene

GREY = 120


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path / "scene", frames=3, colour=Image.new("RGB", (280, 280), (GREY,) * 3))


def read(scene, *rows, name="rows.jsonl", renderer=None, **settings):
    (batch,), stats = load(
        once("scene_qa", write_rows(scene.parent / name, list(rows)), **settings), **renderer or {}
    )
    return batch, stats


def test_the_same_frames_feed_both_encoders_in_order(scene):
    row = qa_row(scene, [2, 0])
    batch, _ = read(scene, row, name="rows.parquet")
    assert texts(batch)[0] == f"{HEAD}Reconstruct the 3D scene.{IMAGE * 4}Where?{TAIL}\nThere.<|im_end|>"
    assert batch.packed_dino_token_indexes.max() < batch.packed_vit_token_indexes.min()
    assert batch.packed_depths.shape == (2, 56, 56)
    assert batch.packed_extrinsics[:, 0, 3].tolist() == [2, 0]
    assert batch.packed_view_infos == ["scannet/spar_7m/scannet/0", "scannet/spar_7m/scannet/1"]
    assert batch.packed_image_paths == row["image_list"]
    flat = row | {"poses": [np.ravel(p).tolist() for p in row["poses"]], "metadata": {"type": "any"}}
    assert_identical([read(scene, flat)[0]], [batch])


def test_an_empty_answer_is_left_out(scene):
    batch, _ = read(scene, qa_row(scene, [0], answer=""))
    assert texts(batch)[0].endswith(TAIL)
    assert "packed_label_ids" not in batch


@pytest.mark.parametrize("spell", [dict, json.dumps, repr])
def test_marks_are_drawn_on_their_pictures_and_not_on_views(scene, renderer, spell):
    metadata = {
        "type": "points_and_boxes",
        "blue_point": [[750, 250]],
        "red_point": [[250, 500]],
        "point_img_idx": [[2, 0]],
        "green_bbox": [[250, 250, 750, 750]],
        "bbox_img_idx": [[1]],
    }
    batch, _ = read(scene, qa_row(scene, [0, 1, 2], metadata=spell(metadata)), renderer=renderer)
    assert np.abs(view_levels(batch) - GREY).max() < 0.01
    v, u = np.indices((280, 280))
    from_centre = np.maximum(abs(u - 140), abs(v - 140))
    shapes = [  # Each pixel's distance from the middle of the mark, and how far the mark reaches.
        ((0, 0, 255), np.hypot(u - 210, v - 70), 20),
        ((0, 128, 0), abs(from_centre - (70 + 17.5 - 10)), 10),
        ((255, 0, 0), np.hypot(u - 70, v - 140), 20),
    ]
    for picture, (colour, distance, reach) in zip(picture_levels(batch), shapes, strict=True):
        assert np.abs(picture[distance < reach - 1] - colour).max() < 0.01
        assert np.abs(picture[distance > reach + 1] - GREY).max() < 0.01


@pytest.mark.parametrize(
    "metadata",
    [
        {"type": "unknown_video", "red_point": [[1, 2]]},
        {"type": "map", "bbox_list": [[[1, 2, 3, 4]]]},
    ],
)
def test_rows_of_unknown_types_that_need_labels_are_counted_and_are_no_error(scene, metadata):
    plain = qa_row(scene, [0], metadata={"type": "obj_count_video", "red_point": None})
    _, stats = read(scene, plain, qa_row(scene, [0], metadata=metadata), on_error="raise")
    assert (stats["samples"], stats["skipped"]) == (1, {"needs_labels": 1})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"metadata": "__import__('os').getcwd()"}, "neither JSON nor a Python literal"),
        ({"metadata": {"red_point": [[1, 2]], "point_img_idx": [[2]]}}, "needs a frame below 2"),
        ({"metadata": {"red_point": [[1, 2]], "point_img_idx": [[0, 1]]}}, "each of 1 marks"),
        ({"metadata": {"red_bbox": [[1, 2]]}}, "needs 4 coordinates"),
        ({"metadata": {"rde_point": [[1, 2]]}}, "no known colour"),
        ({"scene_name": "scanet"}, "did you mean 'scannet'"),
        ({"scene_name": "3rscan"}, "must agree"),
        ({"depth_list": ["one.png"]}, "each with its files and its pose"),
        ({"poses": [[[1, 2], [3]]] * 2}, "not a matrix"),
        ({"depth_intrinsic": None}, "no 'depth_intrinsic'"),
    ],
)
def test_a_bad_row_is_reported(scene, fields, message):
    with pytest.raises(DataError, match=message):
        read(scene, qa_row(scene, [0, 1], **fields), on_error="raise")


@pytest.mark.parametrize(
    ("dataset", "focal", "metres", "pose_scale"),
    [
        ("scannet", 0.9, (2, 60), 1),
        ("scannetpp", 0.8, (2, 60), 1),
        ("matterport3d", 0.8, (0.5, 0), 1),
        ("3rscan", 0.8, (2, 60), 1),
        ("structured3d", 0.9, (2, 60), 1000),
    ],
)
def test_each_dataset_has_its_units_and_camera(tmp_path, renderer, dataset, focal, metres, pose_scale):
    depth = np.full((56, 56), 2000, np.uint16)
    depth[:6, :6] = 60000  # The farthest 1.1%.
    colour = Image.new("RGB", (112, 112) if dataset.startswith("scannet") else (56, 56))
    scene = write_scene(tmp_path / "scene", frames=2, colour=colour, depth=depth)
    row = qa_row(scene, [1], (56, 56), scene_name=dataset, intrinsic=intrinsics(colour.size, 0.8).tolist())
    batch, _ = read(scene, row, renderer=renderer)
    assert (batch.packed_depths[0, 6, 6], batch.packed_depths[0, 5, 5]) == metres
    np.testing.assert_allclose(batch.packed_intrinsics[0], intrinsics((56, 56), focal), atol=1e-4)
    np.testing.assert_allclose(batch.packed_extrinsics[0, :3, 3], pose(1)[:3, 3] / pose_scale)
