"""Folders of no known layout, in a few recipe lines."""

import re

import numpy as np
import pytest

from dali_mm import DataError, RecipeError
from tests.support.batches import assert_resumes, once
from tests.support.layouts import FLIP_YZ, plain_folder, put, seven, shots, whole
from tests.support.truth import VIEWS, assert_true, read_scene


def ray_lengths(shot):
    v, u = np.indices(shot.depth.shape)
    rays = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(shot.k).T
    return (shot.depth * np.linalg.norm(rays, axis=-1)).astype(np.float32)


@pytest.mark.parametrize(
    ("poses", "layout", "keys"),
    [
        (lambda p: p[:3].ravel(), {}, {}),
        (lambda p: p.T.ravel(), {"pose_form": "matrix_by_columns"}, {}),
        (lambda p: [9.5, *seven(p)], {"pose_form": "_ tx ty tz qx qy qz qw"}, {}),
        (lambda p: np.roll(seven(p), 1), {"pose_form": "qw, tx, ty, tz, qx, qy, qz"}, {}),
        (lambda p: np.linalg.inv(p).ravel(), {}, {"pose_direction": "world_to_camera"}),
        (lambda p: (p @ FLIP_YZ).ravel(), {}, {"axes": "OpenGL"}),
        (
            lambda p: np.linalg.inv(p @ FLIP_YZ).ravel(),
            {},
            {"axes": "RUB", "pose_direction": "world_to_camera"},
        ),
        (lambda p: (p[:3] * (1, 1, 1, 100)).ravel(), {}, {"pose_scale": 100}),
        (lambda p: (p * (1, -1, 1, 1)).ravel(), {}, {"axes": "ruf"}),
        (lambda p: (p * (1, -1, 1, 1)).ravel(), {}, {"intrinsics": [130, -126, 81, 58]}),
        (np.ravel, {}, {"intrinsics": [130, 126, 81.5, 58.5], "pixel_centre": 0.5}),
        (np.ravel, {}, {"intrinsics": [260, 252, 162.5, 116.5], "intrinsics_size": [320, 240]}),
    ],
)
def test_poses_and_intrinsics_in_any_convention(tmp_path, poses, layout, keys):
    described = plain_folder(tmp_path, poses) | layout
    assert_true(read_scene(tmp_path, {"layout": described} | keys)[0], shots())


@pytest.mark.parametrize(
    ("suffix", "depth", "layout", "keys"),
    [
        (".png", lambda s: whole(s.depth, 5000), {}, {"depth_scale": 5000}),
        (".tiff", lambda s: whole(s.depth), {}, {}),
        (".tif", lambda s: s.depth, {}, {}),
        (".npy", lambda s: np.asfortranarray(s.depth.astype(">f8"))[..., None], {}, {}),
        (".npy", lambda s: whole(s.depth).astype(np.int32)[None], {}, {}),
        (".pfm", lambda s: s.depth, {}, {}),
        (".exr", lambda s: dict.fromkeys("RGB", s.depth), {}, {}),
        (".exr", lambda s: {"R": s.depth * 0, "ViewLayer.Depth.Z": s.depth * 100}, {}, {"depth_scale": 100}),
        (".png", lambda s: s.depth[..., None].view(np.uint8), {"depth_form": "packed_float"}, {}),
        (".npy", ray_lengths, {}, {"depth_kind": "ray"}),
        (".png", lambda s: whole(ray_lengths(s)), {}, {"depth_kind": "ray"}),
    ],
)
def test_depth_in_any_form(tmp_path, renderer, suffix, depth, layout, keys):
    described = plain_folder(tmp_path, depth=depth, suffix=suffix) | layout
    assert_true(read_scene(tmp_path, {"layout": described} | keys, renderer)[0], shots(), 6e-4)


def test_floats_that_are_no_depth_are_masked(tmp_path, renderer):
    stripes = np.tile(np.float32([np.nan, np.inf, -1, 0, 3e38, 7, 2, 90]).repeat(20), (120, 1))
    source = {"layout": plain_folder(tmp_path, depth=lambda shot: stripes, suffix=".npy")}
    batch, _ = read_scene(tmp_path, source | {"depth_invalid": 7, "depth_far": 80}, renderer)
    assert batch.packed_depths[0, 40, 7::14].tolist() == [0, 0, 0, 0, 0, 0, 2, 0]
    assert batch.packed_point_masks[0, 40, 7::14].tolist() == [False] * 6 + [True, False]
    assert batch.packed_world_points.isfinite().all()


@pytest.mark.parametrize(
    ("suffix", "depth", "message"),
    [
        (".png", lambda s: s.depth[..., None].view(np.uint8), "not of mode RGBA"),
        (".npy", lambda s: s.colour, r"uint8 of shape \(120, 160, 3\)"),
        (".npy", lambda s: np.array([[{}]]), "not a depth map, but object"),
        (".exr", lambda s: {"R": s.depth, "G": s.depth + 1, "B": s.depth}, "none of the channels"),
        (".exr", lambda s: {"X": s.depth, "Y": s.depth + 1, "Z": s.depth}, "none of the channels"),
    ],
)
def test_what_is_not_depth_is_refused(tmp_path, suffix, depth, message):
    with pytest.raises(DataError, match=message):
        read_scene(tmp_path, {"layout": plain_folder(tmp_path, depth=depth, suffix=suffix)})


@pytest.mark.parametrize("suffix", [".npy", ".pfm", ".exr", ".tiff"])
def test_a_map_that_is_cut_short_costs_its_frame(tmp_path, suffix):
    source = {"layout": plain_folder(tmp_path, depth=lambda shot: shot.depth, suffix=suffix)}
    path = tmp_path / f"range/005{suffix}"
    path.write_bytes(path.read_bytes()[:-900])
    batch, stats = read_scene(tmp_path, source)
    assert_true(batch, [shots()[0], *shots()[2:]])
    assert str(path) in stats["problems"][0]


@pytest.mark.parametrize(
    "respell",
    [
        lambda rows: "a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p\r\n" + "\r\n".join(",".join(row) for row in rows),
        lambda rows: "\n".join(";".join(row).replace(".", ",") for row in rows),
        lambda rows: (
            "# poses\n" + "\n\n".join("\n".join("\t".join(r[i : i + 4]) for i in (0, 4, 8, 12)) for r in rows)
        ),
        lambda rows: "\n".join(" ".join(r[i : i + 4]) + "  # a row" for r in rows for i in (0, 4, 8)),
    ],
    ids=["csv", "decimal commas", "blocks", "three rows"],
)
def test_trajectories_as_people_save_them(tmp_path, respell):
    layout, path = plain_folder(tmp_path), tmp_path / "path.txt"
    path.write_text(respell([line.split() for line in path.read_text().splitlines()]))
    assert_true(read_scene(tmp_path, {"layout": layout})[0], shots())


def test_poses_in_an_array_or_a_file_for_each_frame(tmp_path):
    layout = plain_folder(tmp_path)
    put(tmp_path / "all.npy", np.array([shot.pose for shot in shots()]))
    for index, shot in enumerate(shots()):
        put(tmp_path / f"cams/{5 * index}.pose.npy", shot.pose)
        put(tmp_path / f"cams/{5 * index}.json", {"fx": 130, "fy": 126, "cx": 81, "cy": 58})
    for files in ({"poses": "all.npy"}, {"poses": "cams\\*.pose.npy", "intrinsics": "cams/*.json"}):
        assert_true(read_scene(tmp_path, {"layout": layout | files})[0], shots())


def test_rows_are_never_paired_with_frames_by_guessing(tmp_path):
    layout = plain_folder(tmp_path)
    put(tmp_path / "path.txt", [shots()[row // 5].pose.ravel() * (row % 5 == 0) for row in range(20)])
    with pytest.raises(DataError, match=r"path\.txt has 20 poses for 4 frames.*pose_rows"):
        read_scene(tmp_path, {"layout": layout})
    assert_true(read_scene(tmp_path, {"layout": layout | {"pose_rows": "from_0"}})[0], shots())


def test_a_folder_of_described_scenes_resumes(tmp_path):
    for name in "abc":
        layout = plain_folder(tmp_path / name)
    recipe = once("scenes", tmp_path, {"layout": layout}, views=VIEWS, packing={"max_tokens": 500}, epochs=2)
    assert_resumes(recipe, 4)


@pytest.mark.parametrize(
    ("layout", "keys", "error", "message"),
    [
        ({"color": "x"}, {}, RecipeError, "did you mean 'colour'"),
        ({"colour": "*/a.png"}, {}, RecipeError, r"layout\.colour: must have one \*"),
        ({"colour": "photos/*.png"}, {}, RecipeError, r"no scene of layout `colour: photos/\*\.png`"),
        ({"pose_form": "x y z"}, {}, RecipeError, r"layout\.pose_form: must be matrix"),
        ({}, {"axes": "RLF"}, RecipeError, "axes: must be opencv"),
        ({"depth": "range/*.tif"}, {}, DataError, r"range/\*\.tif: no file matches this pattern"),
        ({"colour": "pictures/*.png"}, {}, DataError, "never stands for"),
        ({"intrinsics": None}, {}, DataError, "set `intrinsics"),
        ({"pose_form": "tx ty tz qx qy qz qw"}, {}, DataError, "line 1: 16 numbers, where a pose is"),
    ],
)
def test_a_wrong_description_names_its_key(tmp_path, layout, keys, error, message):
    with pytest.raises(error, match=message):
        read_scene(tmp_path, {"layout": plain_folder(tmp_path) | layout} | keys)


def test_named_columns_win_and_an_accountants_negatives_are_refused(tmp_path):
    layout = plain_folder(tmp_path)
    rows = [
        f"ok,{w},{x},{y},{z},{a},{b},{c}" for a, b, c, x, y, z, w in (seven(shot.pose) for shot in shots())
    ]
    text = "\n".join(["sep=,", "Poses", "state,QW,QX,QY,QZ,X,Y,Z", *rows])
    put(tmp_path / "path.txt", text)
    assert_true(read_scene(tmp_path, {"layout": layout})[0], shots())
    put(tmp_path / "path.txt", re.sub(r"-([\d.]+)", r"(\1)", text))
    with pytest.raises(DataError, match=r"line 4: is \(.*\) negative"):
        read_scene(tmp_path, {"layout": layout})


@pytest.mark.parametrize(
    "times", [["100.0", "100.25", "100.5", "101.0"], ["7.900", "8.100", "8.800", "9.050"]]
)
def test_frames_named_by_their_times_keep_their_order(tmp_path, times):
    layout = plain_folder(tmp_path)
    for index, time in enumerate(times):
        (tmp_path / f"pictures/shot_{5 * index}.png").rename(tmp_path / f"pictures/shot_{time}.png")
        (tmp_path / f"range/{5 * index:03}.png").rename(tmp_path / f"range/{time}.png")
    assert_true(read_scene(tmp_path, {"layout": layout})[0], shots())


def test_projection_matrices_do_not_pass_for_poses(tmp_path):
    layout = plain_folder(tmp_path, lambda pose: (shots()[0].k @ pose[:3]).ravel())
    with pytest.raises(DataError, match="line 1: the pose's top left is no rotation"):
        read_scene(tmp_path, {"layout": layout})
