import json

import numpy as np
import pytest
from PIL import Image

from dali_mm import DataError
from tests.support.batches import assert_identical, frame_numbers, ids, load, once, view_levels
from tests.support.files import frame_paths, intrinsics, padded, photo, pose, write_rows, write_scene

LAYOUTS = ["flat", "scannet", "7scenes"]
WHOLE = {"size": 56, "count": 12, "aspect": 0.75, "framing": "centre"}


def read(path, source=None, renderer=None, **settings):
    """Twelve views of a smaller scene show all its usable frames."""
    (batch,), stats = load(once("scenes", path, source, views=WHOLE, **settings), **renderer or {})
    return batch, stats


def g2vlm_row(name, frames, **fields):
    return {"scene_name": "scannet", "seq_name": name, "num_images": frames, "img_dir": name} | fields


def test_all_layouts_give_the_same_views_with_frames_in_numeric_order(tmp_path):
    batches = [read(write_scene(tmp_path / layout, layout, [0, 2, 10, 100]))[0] for layout in LAYOUTS]
    for batch, dataset, layout in zip(batches, ("scannet", "scannet", "7scenes"), LAYOUTS, strict=True):
        assert set(batch.packed_view_infos) == {f"{dataset}/{layout}/{number}" for number in (0, 2, 10, 100)}
        np.testing.assert_allclose(
            batch.packed_extrinsics, [pose(n) for n in frame_numbers(batch)], atol=1e-6
        )
        for key in ("packed_dino_image_tensor_list", "packed_world_points"):
            assert np.array_equal(batch[key], batches[0][key])


def test_a_folder_of_scenes_may_mix_layouts_and_nest(tmp_path):
    write_scene(tmp_path / "a", "flat")
    write_scene(tmp_path / "b", "scannet")
    for sequence in ("seq-01", "seq-02"):
        folder = write_scene(tmp_path / "chess" / sequence, "7scenes")
        (folder / "camera-intrinsics.txt").rename(tmp_path / "chess/camera-intrinsics.txt")
    (tmp_path / "notes").mkdir()
    (tmp_path / "a/._00001.jpg").write_text("left by macOS")
    batch, stats = read(tmp_path)
    names = {s.row: batch.packed_view_infos[12 * i].rpartition("/")[0] for i, s in enumerate(batch.samples)}
    assert names == {0: "scannet/a", 1: "scannet/b", 2: "7scenes/chess/seq-01", 3: "7scenes/chess/seq-02"}
    assert stats["skipped"] == {}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("word", ["-inf", "nan", "-1.#INF", "-nan(ind)", "1e39"])
def test_a_pose_that_is_not_finite_is_left_out_and_counted_once(tmp_path, layout, word):
    frame_paths(write_scene(tmp_path, layout), layout, 2)[2].write_text(f"{word} " * 16)
    batch, stats = read(tmp_path, epochs=3, on_error="raise")
    assert set(frame_numbers(batch)) == {0, 1, 3, 4, 5}
    assert stats["skipped"] == {"non_finite_pose": 1}


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: ("\ufeff# camera to world\n\n" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.replace(" ", ", ").encode("utf-16"),
        lambda text: text.replace(" ", "\t").rsplit("\n", 2)[0].encode(),
        lambda text: json.dumps(np.loadtxt(text.splitlines()).tolist()).encode(),
    ],
    ids=["windows", "commas", "three rows", "brackets"],
)
def test_matrices_as_people_save_them(tmp_path, respell):
    expected, _ = read(write_scene(tmp_path))
    for path in tmp_path.rglob("*.txt"):
        path.write_bytes(respell(path.read_text()))
    assert_identical([read(tmp_path)[0]], [expected])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda paths: np.savetxt(paths[2], pose(2).T), "2.txt: a pose's last row"),
        (lambda paths: np.savetxt(paths[2], np.diag([0, 0, 0, 1])), "2.txt: .*rotation"),
        (lambda paths: paths[2].write_text("1 2 3"), "2.txt: a pose has 16 numbers"),
        (lambda paths: paths[2].write_text("<html>"), "2.txt: '<html>' is not a number"),
        (lambda paths: paths[1].unlink(), "frame 2 has no depth file"),
    ],
)
def test_a_frame_that_is_not_whole_is_named(tmp_path, damage, message):
    damage(frame_paths(write_scene(tmp_path), "scannet", 2))
    batch, stats = read(tmp_path)
    assert set(frame_numbers(batch)) == {0, 1, 3, 4, 5}
    assert sum(stats["skipped"].values()) == 1
    with pytest.raises(DataError, match=message):
        read(tmp_path, on_error="raise")


def test_a_pose_edited_in_place_is_noticed_in_a_cached_scene(tmp_path):
    write_scene(tmp_path, frames=200, size=(16, 12))
    read(tmp_path)
    for path in (tmp_path / "pose").iterdir():
        np.savetxt(path, pose(999))
    assert set(read(tmp_path)[0].packed_extrinsics[:, 0, 3].tolist()) == {999}


@pytest.mark.parametrize("is_named", [False, True])
def test_g2vlm_rows_with_their_list_of_invalid_frames(tmp_path, is_named):
    for name in "ab":
        write_scene(tmp_path / name, "flat", 8)
    (tmp_path / "a/00001.txt").unlink()
    invalid = tmp_path / ("list.json" if is_named else "scannet_recon_invalid_list.json")
    invalid.write_text(json.dumps({"a": [1, 3]}))
    rows = [
        g2vlm_row("a", 5),
        g2vlm_row("b", 10, img_dir=str(tmp_path / "b")),
        g2vlm_row("a", 5, scene_name="co3dv2"),
    ]
    batch, stats = read(
        write_rows(tmp_path / "rows.jsonl", rows), {"invalid_frames": invalid} if is_named else {}
    )
    expected = {f"scannet/a/{n}" for n in (0, 2, 4)} | {f"scannet/b/{n}" for n in range(8)}
    assert set(batch.packed_view_infos) == expected
    assert stats["skipped"] == {"missing_file": 2, "bad_row": 1}
    assert any("scene_name is 'co3dv2'" in problem for problem in stats["problems"])


@pytest.mark.parametrize(
    ("layout", "keys", "metres"),
    [
        ("scannet", {}, [0, 1, 50, 0]),
        ("scannet", {"depth_invalid": []}, [0, 1, 50, 65.535]),
        ("7scenes", {}, [0, 1, 50, 0]),
        ("7scenes", {"depth_invalid": [1000]}, [0, 0, 50, 0]),
        ("flat", {"depth_scale": 625}, [0, 1.6, 0, 0]),
        ("flat", {"depth_scale": 500, "depth_far": 0}, [0, 2, 100, 0]),
        ("scannet", {"depth_far": 2}, [0, 1, 0, 0]),
    ],
)
def test_depth_units_holes_and_far_limit(tmp_path, renderer, layout, keys, metres):
    depth = np.tile(np.uint16([0, 1000, 50000, 65535]).repeat(16), (48, 1))
    batch, _ = read(write_scene(tmp_path, layout, depth=depth), keys, renderer)
    assert batch.packed_depths[0, 20, 7::14].tolist() == pytest.approx(metres)
    assert batch.packed_point_masks[0, 20, 7::14].tolist() == [value > 0 for value in metres]


@pytest.mark.parametrize("size", [(160, 120), (600, 450), (1280, 960)])
def test_scannet_images_that_were_resized_without_their_intrinsics(tmp_path, size):
    image = photo(size)
    stale = {"k": intrinsics((640, 480)), "colour_k": intrinsics((1296, 968), 0.85)}
    true_colour = intrinsics(size, 0.85)
    true_colour[1, 1] *= 1296 / 968 * 120 / 160
    batch, _ = read(write_scene(tmp_path / "stale", frames=1, size=size, colour=image, **stale))
    expected, _ = read(
        write_scene(tmp_path / "true", frames=1, size=size, colour=image, colour_k=true_colour)
    )
    np.testing.assert_allclose(batch.packed_intrinsics, expected.packed_intrinsics, atol=1e-4)
    assert np.abs(view_levels(batch) - view_levels(expected)).mean() < 0.01


def test_7scenes_intrinsics_come_from_the_recipe_the_file_or_the_sensor(tmp_path):
    def focal(source=None):
        return read(tmp_path / "seq", source)[0].packed_intrinsics[0, 0, 0].item() * 640 / 56

    folder = write_scene(tmp_path / "seq", "7scenes", 1, size=(640, 480))
    assert focal({"intrinsics": [400, 400, 320, 240]}) == pytest.approx(400)
    assert focal() == pytest.approx(576)
    (folder / "camera-intrinsics.txt").unlink()
    assert focal() == pytest.approx(525)  # Depth is moved into the colour camera.
    Image.fromarray(np.full((480, 640), 2000, np.uint16)).save(folder / "frame-000000.depth.proj.png")
    assert focal() == pytest.approx(525)
    assert set(read(folder)[0].packed_depths.unique().tolist()) == {2}


@pytest.mark.parametrize(
    ("k", "message"),
    [
        (intrinsics((640, 480)), "principal point"),
        (intrinsics((64, 48)).T, r"\[\[fx, 0, cx\]"),
        (np.zeros((3, 3)), "other than 0"),
    ],
)
def test_a_scene_with_wrong_intrinsics_is_skipped(tmp_path, k, message):
    write_scene(tmp_path / "a", "flat")
    np.savetxt(write_scene(tmp_path / "b", "flat") / "depth_intrinsic.txt", padded(k))
    assert ids([read(tmp_path)[0]]) == [("data", 0, 0)]
    with pytest.raises(DataError, match=message):
        read(tmp_path, on_error="raise")


@pytest.mark.parametrize("colour_intrinsics", [[1170, 1170, 648, 484], np.array([58, 58, 100, 24])])
def test_colour_intrinsics_that_miss_the_image_are_refused(tmp_path, renderer, colour_intrinsics):
    with pytest.raises(DataError, match=r"0\.jpg: .*covers under half"):
        read(write_scene(tmp_path), {"colour_intrinsics": colour_intrinsics}, renderer)
