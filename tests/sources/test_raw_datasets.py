"""Datasets as they are published: those with a layout of their own, and those that a recipe describes."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from dali_mm import DataError, Recipe
from dali_mm.inspection.check import check_sources
from dali_mm.preparation.prepare import Preparation
from tests.support.batches import assert_identical, frame_numbers, load, once, view_levels
from tests.support.files import save_recipe
from tests.support.layouts import line, plain_folder, put, seven, shots, whole
from tests.support.raw_datasets import RAW_WRITERS, arkitscenes, hypersim, put_hdf5, scannetpp_dslr
from tests.support.truth import VIEWS, assert_true, read_scene


@pytest.mark.parametrize("dataset", RAW_WRITERS)
def test_each_is_found_and_gives_the_true_geometry(tmp_path, renderer, dataset):
    truth = RAW_WRITERS[dataset](tmp_path / "scene")
    batch, stats = read_scene(tmp_path, None, renderer, on_error="raise")
    assert (stats["skipped"], stats["notices"]) == ({}, [])
    assert batch.packed_view_infos[0].startswith(
        dataset.split("_")[0].replace("vkitti2", "VirtualKitti") + "/"
    )
    assert_true(batch, truth, 6e-3 if dataset == "vkitti2" else 6e-4)


@pytest.mark.parametrize("dataset", RAW_WRITERS)
def test_shards_give_the_same_batches(tmp_path, dataset):
    RAW_WRITERS[dataset](tmp_path / "raw/scene")
    recipe = once("scenes", tmp_path / "raw", views=VIEWS)
    expected, _ = load(recipe)
    Preparation(tmp_path / "out").run(save_recipe(tmp_path, recipe))
    shutil.rmtree(tmp_path / "raw")
    assert_identical(load(tmp_path / "out")[0], expected)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_arkitscenes_are_turned_upright(tmp_path, renderer, turns):
    truth = arkitscenes(tmp_path, turns)
    assert_true(read_scene(tmp_path, None, renderer, on_error="raise")[0], truth, 6e-4)


def test_arkitscenes_frames_without_poses_around_them_are_left_out(tmp_path):
    truth = arkitscenes(tmp_path)
    trajectory = tmp_path / "lowres_wide.traj"
    trajectory.write_text("".join(trajectory.read_text().splitlines(keepends=True)[:-1]))
    batch, stats = read_scene(tmp_path)
    assert_true(batch, truth[:3])
    assert stats["skipped"] == {"unpaired": 1}


def test_scannetpp_leaves_out_bad_frames_and_anonymised_pixels(tmp_path):
    scannetpp_dslr(tmp_path)
    file = tmp_path / "dslr/nerfstudio/transforms.json"
    document = json.loads(file.read_text())
    document["frames"][1]["is_bad"] = True
    put(file, document)
    mask = np.full((120, 160), 255, np.uint8)
    mask[:, :80] = 254
    put(tmp_path / "dslr/resized_anon_masks/DSC00002.png", mask)
    batch, stats = read_scene(tmp_path)
    shares = dict(zip(frame_numbers(batch), batch.packed_point_masks.float().mean((1, 2)), strict=True))
    assert shares == pytest.approx({0: 1, 2: 0.5, 3: 1}, abs=0.02)
    assert stats["skipped"] == {"filtered": 1}


def test_hypersims_hdr_colour_is_exposed_by_the_pixels_that_show_an_object(tmp_path):
    hypersim(scene := tmp_path / "ai_001_001")
    shutil.rmtree(scene / "images/scene_cam_00_final_preview")
    colour, entities = np.full((120, 160, 3), (6, 3, 1.5), np.float16), np.ones((120, 160), np.int32)
    colour[:30], entities[:30] = 900, -1
    for number in (0, 2, 3, 4):
        put_hdf5(scene / f"images/scene_cam_00_final_hdf5/frame.{number:04}.color.hdf5", colour)
        put_hdf5(
            scene / f"images/scene_cam_00_geometry_hdf5/frame.{number:04}.render_entity_id.hdf5", entities
        )
    linear = np.array([6, 3, 1.5])
    expected = 255 * (0.8**2.2 * linear / (linear @ (0.3, 0.59, 0.11))) ** (1 / 2.2)
    levels = view_levels(read_scene(tmp_path, on_error="raise")[0])
    np.testing.assert_allclose(levels[0, 60, 60], expected, atol=1)
    np.testing.assert_allclose(levels[0, 5, 60], 255, atol=0.01)


def test_wildrgbd_needs_only_a_description(tmp_path):
    for index, shot in enumerate(shots()):
        put(tmp_path / f"rgb/{index:05}.png", shot.colour)
        put(tmp_path / f"depth/{index:05}.png", whole(shot.depth))
    rows = [line(index, *shot.pose.ravel()) for index, shot in enumerate(shots())]
    put(tmp_path / "cam_poses.txt", "".join(reversed(rows)))
    put(tmp_path / "metadata", json.dumps({"w": 160, "h": 120, "K": shot.k.T.ravel().tolist()}))
    layout = {"colour": "rgb/*.png", "depth": "depth/*.png", "poses": "cam_poses.txt"}
    layout |= {"pose_form": "frame matrix", "intrinsics": "metadata", "intrinsics_key": "K"}
    assert_true(read_scene(tmp_path, {"layout": layout}, on_error="raise")[0], shots())


def test_mvs_synth_needs_only_a_description_and_its_world_is_mirrored(tmp_path):
    left_handed = np.diag([1.0, -1, 1, 1])
    for index, shot in enumerate(shots()):
        put(tmp_path / f"images/{index:04}.png", shot.colour)
        put(tmp_path / f"depths/{index:04}.exr", 10 * shot.depth)
        pose = left_handed @ shot.pose
        pose[:3, 3] *= 10
        camera = dict(zip(("f_x", "f_y", "c_x", "c_y"), shot.k[[0, 1, 0, 1], [0, 1, 2, 2]], strict=True))
        put(tmp_path / f"poses/{index:04}.json", camera | {"extrinsic": np.linalg.inv(pose)})
    layout = {"colour": "images/*.png", "depth": "depths/*.exr", "poses": "poses/*.json"}
    layout |= {"pose_key": "extrinsic", "intrinsics": "poses/*.json", "intrinsics_key": list(camera)}
    keys = {"layout": layout, "pose_direction": "world_to_camera", "depth_scale": 10, "pose_scale": 10}
    batch, _ = read_scene(tmp_path, keys, on_error="raise")
    np.testing.assert_allclose(np.linalg.det(batch.packed_extrinsics), 1, atol=1e-5)
    # Any mirror will do, so the world is the true one after a rigid motion.
    motion = batch.packed_extrinsics[0].numpy() @ np.linalg.inv(shots()[frame_numbers(batch)[0]].pose)
    assert_true(batch, [SimpleNamespace(**vars(shot) | {"pose": motion @ shot.pose}) for shot in shots()])


def test_pointodyssey_needs_only_a_description(tmp_path):
    for index, shot in enumerate(shots()):
        put(tmp_path / f"rgbs/rgb_{index:05}.jpg", shot.colour)
        put(tmp_path / f"depths/depth_{index:05}.png", whole(shot.depth, 65.535))
    arrays = {"intrinsics": [shot.k for shot in shots()], "trajs_3d": np.array([{}], object)}
    put(tmp_path / "anno.npz", arrays | {"extrinsics": [np.linalg.inv(shot.pose) for shot in shots()]})
    layout = {"colour": "rgbs/rgb_*.jpg", "depth": "depths/depth_*.png", "poses": "anno.npz"}
    layout |= {"pose_key": "extrinsics", "intrinsics": "anno.npz", "intrinsics_key": "intrinsics"}
    keys = {"layout": layout, "pose_direction": "world_to_camera", "depth_scale": 65.535}
    assert_true(read_scene(tmp_path, keys, on_error="raise")[0], shots(), 8e-3)


def test_a_camera_column_chooses_among_the_rows(tmp_path):
    layout = plain_folder(tmp_path) | {"pose_form": "frame camera matrix"}
    rows = [
        line(5 * index, camera, *pose.ravel())
        for index, shot in enumerate(shots())
        for camera, pose in (("left", np.eye(4)), ("right", shot.pose))
    ]
    put(tmp_path / "path.txt", "".join(rows))
    assert_true(read_scene(tmp_path, {"layout": layout | {"camera": "right"}})[0], shots())
    (report,) = check_sources(Recipe.load(once("scenes", tmp_path, {"layout": layout})), threads=1)
    assert "the table has the cameras left, right; set `camera`" in report.findings[0].message


@pytest.mark.parametrize(
    "titles",
    [
        "# timestamp tx ty tz qw qx qy qz",
        "#timestamp [ns],p_RS_R_x [m],p_RS_R_y [m],p_RS_R_z [m],q_RS_w [],q_RS_x [],q_RS_y [],q_RS_z []",
    ],
)
def test_column_titles_in_a_comment_give_the_order(tmp_path, titles):
    layout = plain_folder(tmp_path) | {"pose_form": "_ tx ty tz qx qy qz qw"}
    rows = [line(9.5, *np.array(seven(shot.pose))[[0, 1, 2, 6, 3, 4, 5]]) for shot in shots()]
    put(tmp_path / "path.txt", f"# made by hand\n{titles}\n" + "".join(rows))
    assert_true(read_scene(tmp_path, {"layout": layout})[0], shots())


@pytest.mark.parametrize(("limit", "scale"), [(60000, 20000), (3000, 1000)])
def test_check_notices_saturated_depth_until_it_is_masked(tmp_path, limit, scale):
    layout = plain_folder(tmp_path, depth=lambda shot: (shot.depth * scale).clip(0, limit).astype(np.uint16))

    def messages(**keys):
        recipe = once("scenes", tmp_path, {"layout": layout, "depth_scale": scale, **keys})
        (report,) = check_sources(Recipe.load(recipe), threads=1)
        return [notice["message"] for notice in report.notices.summary()]

    (message,) = messages()
    assert f"depth_invalid: [{limit}]" in message
    assert messages(depth_invalid=[limit]) == []


@pytest.mark.parametrize("separator", [";", "\t", ", "])
def test_hypersims_table_may_come_from_a_spreadsheet(tmp_path, separator):
    truth = hypersim(tmp_path / "scene")
    table = tmp_path / "metadata_camera_parameters.csv"
    table.write_text(table.read_text().replace(",", separator).replace("scene_name", " scene_name"))
    assert_true(read_scene(tmp_path, None, on_error="raise")[0], truth, 6e-4)


def test_an_empty_table_of_cameras_is_named(tmp_path):
    RAW_WRITERS["vkitti2"](tmp_path)
    next(tmp_path.rglob("extrinsic.txt")).write_text("")
    with pytest.raises(DataError, match=r"extrinsic\.txt has no row for this image"):
        read_scene(tmp_path, None, on_error="raise")
