"""What a scene's files state is applied, and colour lies on depth."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError, Recipe
from dali_mm.geometry.camera import pose_matrix
from dali_mm.inspection.alignment import misalignment
from dali_mm.inspection.check import check_sources
from dali_mm.media.depth import whole_depth
from dali_mm.preparation.prepare import Preparation
from dali_mm.sources.scenes.files.colmap_model import read_cameras
from tests.support.batches import assert_identical, load, once
from tests.support.files import photo, save_recipe, write_scene
from tests.support.layouts import REAL_SOURCES, WRITERS, plain_folder
from tests.support.planted import scene_of
from tests.support.truth import assert_true, read_scene

# The pixels are those that pycolmap 4.2.1 gives for the rays (0.5, -0.3, 1) and (-0.2, 0.4, 1).
COLMAP = {
    "RAD_TAN_THIN_PRISM_FISHEYE 64 48 100 110 32 24 .1 -.07 .12 .05 .04 -.04 .03 -.02 .01 .03 -.01 .02": [
        [81.65481, -8.60671],
        [14.23015, 64.39166],
    ],
    "SIMPLE_DIVISION 64 48 100 32 24 -.2": [[78.99624, -4.19774], [12.74176, 62.51648]],
    "DIVISION 64 48 100 110 32 24 .1": [[83.82647, -10.20547], [11.58315, 68.91706]],
    "SIMPLE_FISHEYE 64 48 100 32 24": [[77.26677, -3.16006], [13.19313, 61.61373]],
    "FISHEYE 64 48 100 110 32 24": [[77.26677, -5.87607], [13.19313, 65.37511]],
    "EUCM 64 48 100 110 32 24 .6 1.1": [[77.31832, -5.91009], [13.1804, 65.40313]],
}


@pytest.mark.parametrize("camera", COLMAP)
def test_colmaps_newer_lenses(tmp_path, camera):
    (tmp_path / "cameras.txt").write_text(f"1 {camera}\n")
    k, lens, _ = read_cameras(tmp_path / "cameras.txt")[1]
    x, y = lens.distort(np.array([0.5, -0.2]), np.array([-0.3, 0.4]))
    np.testing.assert_allclose(np.column_stack([x * k.fx + k.cx, y * k.fy + k.cy]), COLMAP[camera], atol=1e-4)


def write_transforms(folder, size=(32, 24), frame=None, **keys):
    photo(size).save(folder / "0.png")
    Image.fromarray(np.full(size[::-1], 2000, np.uint16)).save(folder / "depth.png")
    pose = np.eye(4) + np.diag([3], 3)
    frame = {
        "file_path": "0.png",
        "depth_file_path": "depth.png",
        "transform_matrix": pose.tolist(),
        **(frame or {}),
    }
    (folder / "transforms.json").write_text(
        json.dumps({"w": 32, "h": 24, "fl_x": 30, "frames": [frame], **keys})
    )
    return folder


def test_a_listed_lens_is_undone_by_default(tmp_path, renderer):
    listed = write_transforms(tmp_path, frame={"distortion_params": [0.3, 0.05, 0, 0, 0.01, 0.02]})
    (batch,), stats = load(once("scenes", listed), **renderer)
    named = once("scenes", write_transforms(tmp_path, k1=0.3, k2=0.05, p1=0.01, p2=0.02))
    assert_identical([batch], load(named, **renderer)[0])
    (pinhole,), _ = load(once("scenes", write_transforms(tmp_path)), **renderer)
    assert (
        stats["notices"],
        batch.packed_intrinsics[0, 0, 0] > 1.05 * pinhole.packed_intrinsics[0, 0, 0],
    ) == ([], True)


@pytest.mark.parametrize(
    ("keys", "metres", "position"),
    [({"depth_scale": 4000}, 0.5, 3), ({"depth_scale": 0.00025}, 0.5, 3), ({"applied_scale": 0.5}, 2, 6)],
)
def test_stated_scales_are_applied_and_other_keys_reported(tmp_path, keys, metres, position):
    (batch,), stats = load(
        once("scenes", write_transforms(tmp_path, **keys, aabb_scale=16, rolling_shutter=[0.1]))
    )
    assert batch.packed_depths.unique().tolist() == pytest.approx([metres])
    assert batch.packed_extrinsics[0, 0, 3].item() == pytest.approx(position)
    assert [notice["topic"] for notice in stats["notices"]] == ["unread key 'rolling_shutter'"]


def test_open3ds_unit_of_depth_is_applied(tmp_path):
    truth = WRITERS["redwood"](tmp_path)
    (file,) = tmp_path.rglob("*.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"depth_scale": 5000.0}))
    for path in tmp_path.rglob("depth/*.png"):
        Image.fromarray(5 * cv2.imread(str(path), cv2.IMREAD_UNCHANGED)).save(path)
    assert_true(read_scene(tmp_path)[0], truth)


def test_an_image_of_another_shape_than_its_camera_is_refused(tmp_path):
    with pytest.raises(DataError, match=r"0\.png is 24x24, but its camera describes 32x24"):
        load(once("scenes", write_transforms(tmp_path, (24, 24)), on_error="raise"))
    assert load(once("scenes", tmp_path, {"intrinsics_size": [32, 24]}, on_error="raise"))[0]


@pytest.mark.parametrize(
    "background", [np.float32(1e10), np.float32(65504), np.float32(100), np.uint16(65535)]
)
def test_a_background_is_masked(tmp_path, renderer, background):
    def depth(shot):
        stored = (shot.depth * (1000 if background.dtype == np.uint16 else 1)).astype(background.dtype)
        stored[:, : stored.shape[1] // 2] = background
        return stored

    layout = plain_folder(tmp_path, depth=depth, suffix=".tif")
    (batch,), _ = load(
        once("scenes", tmp_path, {"layout": layout}, views={"size": 56, "aspect": 0.75, "framing": "centre"}),
        **renderer,
    )
    assert 0.4 < batch.packed_point_masks.float().mean() < 0.6
    assert batch.packed_depths.max() < 10


def test_7scenes_depth_is_seen_from_the_colour_camera(tmp_path, renderer):
    depth = np.full((480, 640), 3000, np.uint16)
    depth[200:280, 300:400] = 800
    scene = write_scene(tmp_path / "seq", "7scenes", 2, size=(640, 480), depth=depth)
    (scene / "camera-intrinsics.txt").unlink()
    frame, sensor_pose = scene_of(scene).frames[0], np.loadtxt(scene / "frame-000000.pose.txt")
    corners = np.array(
        [[(u - 320) / 585 * 0.8, (v - 240) / 585 * 0.8, 0.8, 1] for u, v in [(300, 200), (399, 279)]]
    )
    seen = frame.camera.matrix() @ (np.linalg.inv(pose_matrix(frame.pose)) @ sensor_pose @ corners.T)[:3]
    rows, columns = np.nonzero(whole_depth(frame.depth) == 800)
    np.testing.assert_allclose(
        [[min(columns), max(columns)], [min(rows), max(rows)]], seen[:2] / seen[2], atol=0.51
    )
    assert len(rows) == (np.ptp(rows) + 1) * (np.ptp(columns) + 1)
    Preparation(tmp_path / "shards").run(save_recipe(tmp_path, once("scenes", scene)))
    assert_identical(load(tmp_path / "shards", **renderer)[0], load(once("scenes", scene), **renderer)[0])


def test_check_finds_colour_that_lies_off_depth(tmp_path):
    scene, random = write_scene(tmp_path, frames=6, size=(320, 240)), np.random.default_rng(0)
    for number in range(6):
        depth, colour = np.full((240, 320), 3000, np.uint16), np.full((240, 320, 3), 90, np.uint8)
        for top, left in random.integers(20, 170, (5, 2)):
            depth[top : top + 50, left : left + 70] = 900 + top
            colour[top : top + 50, left + 8 : left + 78] = 200
        Image.fromarray(depth).save(scene / f"depth/{number}.png")
        Image.fromarray(colour).save(scene / f"color/{number}.jpg")
    assert misalignment(scene_of(scene)) == pytest.approx(8, abs=1.5)


def test_real_colour_lies_on_real_depth_unless_the_calibration_is_left_out(shared):
    for name, keys in REAL_SOURCES.items():
        assert misalignment(scene_of(shared / "scenes" / name, keys)) is None, name
    raw = once("scenes", shared / "scenes/7scenes", {"intrinsics": [585.01, 585, 320, 240]})
    (report,) = check_sources(Recipe.load(raw), sample=4, threads=1)
    assert (report.is_sound, "pixels off its depth" in report.verdicts[0][2].reason) == (False, True)
