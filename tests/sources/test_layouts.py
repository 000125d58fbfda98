import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError, RecipeError
from dali_mm.geometry.camera import Camera, Size
from dali_mm.sources.scenes.files.colmap_model import read_cameras
from tests.support.batches import assert_identical, frame_numbers, load, once
from tests.support.files import padded
from tests.support.layouts import WRITERS, put, shots, whole
from tests.support.truth import VIEWS, assert_true, read_scene


@pytest.mark.parametrize("layout", WRITERS)
def test_each_layout_is_found_and_gives_the_true_geometry(tmp_path, renderer, layout):
    truth = WRITERS[layout](tmp_path / "set" / "scene")
    batch, stats = read_scene(tmp_path, None, renderer, on_error="raise")
    assert stats["skipped"] == {}
    assert_true(batch, truth, 4e-3 if layout == "co3d" else 6e-4)  # Half floats, or a millimetre's rounding.


def test_layouts_and_kinds_of_depth_share_a_step(tmp_path, renderer):
    for layout in ("redwood", "blender", "blendedmvs"):
        WRITERS[layout](tmp_path / layout)
    batch, _ = read_scene(tmp_path, None, renderer)
    masks = dict(
        zip((info.split("/")[0] for info in batch.packed_view_infos), batch.packed_point_masks, strict=True)
    )
    assert {name: mask.float().mean().item() for name, mask in masks.items()} == {
        "redwood": 1,
        "nerf": 0,
        "blendedmvs": 1,
    }
    assert 0.5 < batch.packed_depths[batch.packed_point_masks].min() < batch.packed_depths.max() < 7


@pytest.mark.parametrize("layout", WRITERS)
def test_a_missing_image_costs_its_frame_and_moves_no_other(tmp_path, layout):
    truth = WRITERS[layout](tmp_path)
    images = (p for p in tmp_path.rglob("*") if p.suffix in (".jpg", ".png") and "masked" not in p.name)
    sorted(p for p in images if "depth" not in str(p.relative_to(tmp_path)))[1].unlink()
    batch, stats = read_scene(tmp_path)
    assert stats["skipped"] == {"missing_file": 1}
    assert_true(batch, [truth[0], *truth[2:]], 4e-3)


@pytest.mark.parametrize("layout", WRITERS)
def test_a_scene_that_went_through_windows(tmp_path, layout):
    folder = tmp_path / "Küche 1"
    WRITERS[layout](folder)
    expected, _ = read_scene(folder)
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.suffix in (".txt", ".log", ".json"):
            text = path.read_text().replace("/", "\\\\" if path.suffix == ".json" else "\\")
            path.write_bytes(("\ufeff" + text + "\n\n").replace("\n", "\r\n").encode())
        if path.suffix != ".jgz":
            path.rename(path.with_suffix(path.suffix.upper()))
        (path.parent / "Thumbs.db").write_text("-")
        (path.parent / f"._{path.name}").write_text("-")
    assert_identical([read_scene(folder, on_error="raise")[0]], [expected])


def test_a_damaged_header_costs_only_its_frame_where_frames_differ_in_size(tmp_path):
    truth = WRITERS["colmap_text"](tmp_path)
    (tmp_path / "images/side 0.png").write_text("<html>")
    batch, stats = read_scene(tmp_path)
    assert_true(batch, truth[1:])
    assert stats["skipped"] == {"bad_file": 1}


def test_poses_without_files_are_counted_and_are_no_damage(tmp_path):
    truth = WRITERS["replica"](tmp_path)
    for path in tmp_path.glob("results/*000001.*"):
        path.unlink()
    batch, stats = read_scene(tmp_path, on_error="raise")
    assert stats["skipped"] == {"unpaired": 1}
    assert_true(batch, [truth[0], *truth[2:]])


def test_tum_frames_with_no_pose_near_in_time_are_left_out(tmp_path):
    WRITERS["tum"](tmp_path)
    (path,) = tmp_path.rglob("groundtruth.txt")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-3]))
    batch, stats = read_scene(tmp_path, on_error="raise")
    assert (set(frame_numbers(batch)), stats["skipped"]) == ({0, 1, 2}, {"unpaired": 1})


def test_tum_asks_for_intrinsics_if_its_name_does_not_tell_them(tmp_path):
    truth = WRITERS["tum"](tmp_path)
    next(tmp_path.iterdir()).rename(tmp_path / "desk")
    with pytest.raises(DataError, match="set `intrinsics"):
        read_scene(tmp_path)
    assert_true(read_scene(tmp_path, {"intrinsics": [535.4, 539.2, 320.1, 247.6]})[0], truth)


def test_redwood_does_not_guess_which_pose_lacks_its_frame(tmp_path):
    WRITERS["redwood"](tmp_path)
    for path in tmp_path.glob("*/00004.*"):
        path.unlink()
    with pytest.raises(DataError, match=r"trajectory\.log has 4 poses for 3 frames"):
        read_scene(tmp_path)


def test_a_path_may_name_one_of_a_scenes_splits(tmp_path):
    truth = WRITERS["blender"](tmp_path)
    listed = json.loads((tmp_path / "transforms_train.json").read_text())
    put(tmp_path / "transforms_val.json", listed | {"frames": listed["frames"][2:]})
    assert_true(read_scene(tmp_path / "transforms_val.json")[0], truth[2:])


def test_images_smaller_than_their_camera_file_says(tmp_path):
    truth = WRITERS["nerfstudio"](tmp_path)
    listed = json.loads((tmp_path / "transforms.json").read_text())
    for entries in (listed, *listed["frames"]):
        entries |= {key: 4 * entries[key] for key in ("fl_x", "fl_y", "cx", "cy", "w", "h") if key in entries}
    put(tmp_path / "transforms.json", listed)
    assert_true(read_scene(tmp_path)[0], truth)


@pytest.mark.parametrize(("layout", "light"), [("nerfstudio", "right"), ("dust3r_dl3dv", "left")])
def test_masks_remove_depth(tmp_path, layout, light):
    WRITERS[layout](tmp_path)
    mask = np.zeros((30, 40), np.uint8)
    mask[:, slice(0, 20) if light == "left" else slice(20, 40)] = 255
    for index in range(4):
        put(tmp_path / f"sky_mask/frame_{index}.png", mask)
    if layout == "nerfstudio":
        listed = json.loads((tmp_path / "transforms.json").read_text())
        put(tmp_path / "transforms.json", listed | {"mask_path": "sky_mask/frame_0.png"})
    masks = read_scene(tmp_path)[0].packed_point_masks
    assert not masks[..., :50].any()
    assert masks[..., 58:].all()


def test_distortion_that_is_kept_is_reported_once_in_pixels(tmp_path, caplog):
    WRITERS["tum"](tmp_path / "a")
    next((tmp_path / "a").iterdir()).rename(tmp_path / "a/rgbd_dataset_freiburg1_desk")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert load(once("scenes", tmp_path, views=VIEWS))[1]["notices"] == []
    load(once("scenes", tmp_path, {"undistort": False}, views=VIEWS, epochs=2))
    k = shots((517.3, 516.5, 318.6, 255.3), (640, 480))[0].k
    corners = np.array([[0, 0, 1], [639, 0, 1], [0, 479, 1], [639, 479, 1.0]])
    terms = np.array([0.2624, -0.9531, -0.0054, 0.0026, 1.1633])
    moved, _ = cv2.projectPoints(corners @ np.linalg.inv(k).T, np.zeros(3), np.zeros(3), k, terms)
    (message,) = caplog.messages
    assert f"up to {np.linalg.norm(moved[:, 0] - corners[:, :2], axis=1).max():.1f} pixels" in message


@pytest.mark.parametrize("model", range(11))
def test_colmaps_models_in_binary_distort_as_in_colmap(tmp_path, model):
    pycolmap = pytest.importorskip("pycolmap")
    lens = pycolmap.Camera.create_from_model_id(3, pycolmap.CameraModelId(model), 500.0, 640, 480)
    values = np.array(lens.params)
    extra = lens.extra_params_idxs()[:8]  # The thin prism's last two are not counted.
    values[extra] = [0.2, -0.05, 0.002, -0.001, 0.01, 0.02, 0.003, 0.004][: len(extra)]
    lens.params = values
    reconstruction = pycolmap.Reconstruction()
    reconstruction.add_camera(lens)
    reconstruction.write_binary(tmp_path)
    found = read_cameras(tmp_path / "cameras.bin")[3]
    pixels = np.stack(np.meshgrid(np.linspace(0, 639, 33), np.linspace(0, 479, 33)), -1).reshape(-1, 2)
    rays = np.column_stack([(pixels - (320, 240)) / 500, np.ones(len(pixels))])
    assert found.camera == Camera(500, 500, 320, 240, Size(640, 480))
    assert found.distortion == pytest.approx(
        np.linalg.norm(lens.img_from_cam(rays) - pixels, axis=1).max(), rel=0.03, abs=1e-6
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff", ".webp"])
@pytest.mark.parametrize("orientation", [3, 5, 6, 8])
def test_posed_images_are_read_as_stored_whatever_exif_says(tmp_path, suffix, orientation):
    truth, exif = WRITERS["redwood"](tmp_path), Image.Exif()
    exif[274] = orientation
    for folder in ("image", "depth"):
        for path in list((tmp_path / folder).iterdir()):
            image = Image.open(path).copy()
            path.unlink()
            path = path.with_suffix(suffix if folder == "image" else ".tiff")
            image.save(
                path,
                exif=exif,
                **{} if path.suffix == ".tiff" else {"quality": 100, "subsampling": 0, "lossless": True},
            )
    assert_true(read_scene(tmp_path, on_error="raise")[0], truth)


def test_a_camera_of_the_upright_image_is_refused_until_the_recipe_says_so(tmp_path, renderer):
    truth, exif = WRITERS["nerfstudio"](tmp_path), Image.Exif()
    exif[274] = 6
    for path in (tmp_path / "images").iterdir():
        Image.open(path).transpose(Image.Transpose.ROTATE_90).save(path, "PNG", exif=exif)
    with pytest.raises(DataError, match=r"is 120x160, but its camera describes 160x120.*upright: true"):
        read_scene(tmp_path)
    assert_true(read_scene(tmp_path, {"upright": True}, renderer)[0], truth)


@pytest.mark.parametrize(
    ("layout", "file", "content", "message"),
    [
        ("nerfstudio", "transforms.json", '{"frames": [', r"transforms\.json: not valid JSON"),
        ("nerfstudio", "transforms.json", "[]", "list of 'frames'"),
        ("wai", "scene_meta.json", '{"camera_convention": "opengl", "frames": []}', "must be 'opencv'"),
        ("colmap_text", "sparse/cameras.txt", "7 SPHERICAL 9 9\n", "no pinhole camera.*SPHERICAL"),
        ("colmap_text", "sparse/cameras.txt", "1 PINHOLE 9 9 1 1 1\n", "has 4 parameters, not 3"),
        ("colmap_binary", "sparse/0/images.bin", b"\xff" * 20, r"images\.bin: .*cut short"),
        ("co3d", "apple/frame_annotations.jgz", b"\x1f\x8b", "not CO3D's frame annotations"),
        ("redwood", "trajectory.log", "0 0 1\n1 0 0 0\n0 0 1\n", "line 3: expected 4 numbers .*found 3"),
        ("tartanair", "pose_left.txt", "0 0 0 1 2 3 4\n" * 4, "line 1: the quaternion has length 5.48"),
        ("dust3r_scannetpp", "new_scene_metadata.npz", {"images": np.array([{}])}, "pickle"),
    ],
)
def test_a_bad_file_of_cameras_is_named(tmp_path, layout, file, content, message):
    WRITERS[layout](tmp_path)
    put(tmp_path / file, content)
    with pytest.raises(DataError, match=message):
        read_scene(tmp_path)


def test_a_named_layout_takes_no_other(tmp_path):
    WRITERS["redwood"](tmp_path)
    with pytest.raises(RecipeError, match="no scene of layout colmap"):
        read_scene(tmp_path, {"layout": "colmap"})


def test_a_log_that_leaves_a_frame_out_moves_no_other(tmp_path):
    truth, log = WRITERS["redwood"](tmp_path), tmp_path / "trajectory.log"
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:5] + lines[10:]))
    assert_true(read_scene(tmp_path)[0], [truth[0], *truth[2:]])


def test_a_scene_that_lost_its_poses_does_not_vanish_silently(tmp_path, caplog):
    for name in "ab":
        WRITERS["redwood"](tmp_path / name)
    (tmp_path / "b/trajectory.log").unlink()
    put(tmp_path / "notes/todo.txt", "-")
    read_scene(tmp_path)
    assert caplog.messages == [
        f"source 'data': Folders with images that fit no layout are left out, such as {tmp_path / 'b'}"
    ]


def test_harmless_skips_leave_room_to_name_damage(tmp_path):
    WRITERS["replica"](tmp_path)
    put(tmp_path / "traj.txt", (tmp_path / "traj.txt").read_text() * 300)
    put(tmp_path / "results/depth000002.png", "<html>")
    assert "depth000002.png" in read_scene(tmp_path)[1]["problems"][-1]


def test_7scenes_names_with_cameras_in_an_info_file(tmp_path):
    for index, shot in enumerate(shots()):
        for end, content in {
            "color.jpg": shot.colour,
            "depth.png": whole(shot.depth),
            "pose.txt": shot.pose,
        }.items():
            put(tmp_path / f"frame-{index:06}.{end}", content)
    k = " ".join(map(str, padded(shot.k).ravel()))
    put(tmp_path / "info.txt", f"m_calibrationColorIntrinsic = {k} \nm_calibrationDepthIntrinsic = {k} \n")
    assert_true(read_scene(tmp_path)[0], shots())
