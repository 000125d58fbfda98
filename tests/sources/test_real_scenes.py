"""Each real scene against the facts that come with it."""

import json

import cv2
import numpy as np
import pytest

from dali_mm import Recipe
from dali_mm.geometry.camera import pose_matrix
from dali_mm.geometry.view_map import ViewMap
from dali_mm.media.depth import read_depth
from dali_mm.sources.open import open_sources, resolve
from tests.support.batches import once
from tests.support.layouts import REAL_SOURCES
from tests.support.truth import read_scene

WITH_DEPTH = list(REAL_SOURCES)[:5]


def opened(shared, name):
    """Its facts, and a function from the end of a file's name to its frame."""
    recipe = once("scenes", shared / "scenes" / name, REAL_SOURCES[name] | {"depth_far": 0})
    if name == "7scenes":  # The facts are those of the depth sensor, and another camera is taken as it is.
        recipe["sources"][0]["intrinsics"] = [585 + 1e-6, 585, 320, 240]
    frames = list(open_sources(resolve(Recipe.load(recipe)))["data"].sample(0).geometry.frames)
    facts = json.loads((shared / "facts.json").read_text())[f"scenes/{name}"]
    assert len(frames) == facts["frames"]
    assert {frame.colour.size for frame in frames} == {tuple(facts["colour_wh"])}
    return facts, lambda end: next(
        f for f in frames if any(r.blob.name.endswith("/" + end) for r in (f.colour, f.depth or f.colour))
    )


def metres(frame):
    return (
        read_depth(frame.depth, ViewMap.whole(frame.depth.size, frame.depth.size)) / frame.depth.coding.scale
    )


def world_points(frame):
    depth, pose = metres(frame), pose_matrix(frame.pose)
    v, u = np.indices(depth.shape)
    rays = np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(frame.camera.matrix()).T
    return (rays * depth[..., None]) @ pose[:3, :3].T + pose[:3, 3]


def projected(points, frame):
    pose = np.linalg.inv(pose_matrix(frame.pose))
    seen = (points @ pose[:3, :3].T + pose[:3, 3]) @ frame.camera.matrix().T
    return seen[:, :2] / seen[:, 2:], seen[:, 2]


@pytest.mark.parametrize("name", WITH_DEPTH)
def test_probe_and_reprojection(shared, name):
    facts, frame = opened(shared, name)
    probe, pair = facts["probe"], facts["reprojection"]
    probed, (u, v) = frame(probe["colour"]), probe["pixel_uv"]
    assert metres(probed)[v, u] == pytest.approx(probe["depth_m"], abs=1e-5)
    assert np.count_nonzero(metres(probed)) == probe["valid_depth_pixels"]
    signs = np.array([-1 if name == "icl_nuim" else 1, 1, 1])  # Its left-handed world is mirrored.
    pose = pose_matrix(probed.pose)
    np.testing.assert_allclose(world_points(probed)[v, u], signs * probe["world_xyz"], atol=1e-4)
    np.testing.assert_allclose(pose[:3, 3], signs * probe["camera_centre_xyz"], atol=1e-4)
    assert np.linalg.det(pose) == pytest.approx(1, abs=2e-3)

    source, target = frame(pair["source"]), frame(pair["target"])
    pixels, z = projected(world_points(source)[metres(source) > 0], target)
    pixels = np.round(pixels).astype(int)
    inside = (z > 0) & (pixels >= 0).all(1) & (pixels < target.depth.size).all(1)
    there = metres(target)[pixels[inside, 1], pixels[inside, 0]]
    errors = np.abs(z[inside] - there)[there > 0]
    assert len(errors) == pytest.approx(pair["pixels_compared"], rel=1e-3)
    assert np.median(errors) == pytest.approx(pair["median_abs_depth_error_m"], abs=2e-5)


def test_colmaps_points_fall_on_their_observations(shared):
    facts, frame = opened(shared, "colmap_maupertuis")
    model = shared / "scenes/colmap_maupertuis/reconstruction"
    images, points = (
        [t.split() for t in (model / n).read_text().splitlines() if t[:1] != "#"]
        for n in ("images.txt", "points3D.txt")
    )
    where, errors = {int(words[0]): np.float64(words[1:4]) for words in points}, []
    for head, words in zip(images[::2], images[1::2], strict=True):
        seen = np.float64(words).reshape(-1, 3)
        seen = seen[seen[:, 2] >= 0]
        pixels, _ = projected(np.array([where[int(id_)] for id_ in seen[:, 2]]), frame(head[-1]))
        errors += np.linalg.norm(pixels + 0.5 - seen[:, :2], axis=1).tolist()
    assert len(errors) == facts["reprojection"]["observations"]
    assert np.median(errors) == pytest.approx(facts["reprojection"]["median_error_px"], abs=0.005)
    np.testing.assert_allclose(
        pose_matrix(frame("00.jpg").pose)[:3, 3], facts["probe"]["camera_centre_xyz"], atol=1e-4
    )


def test_legos_cameras_look_where_they_should(shared):
    facts, frame = opened(shared, "nerf_lego")
    first, second = frame("r_0.png"), frame("r_1.png")
    pose, camera = pose_matrix(first.pose), first.camera
    np.testing.assert_allclose(pose[:3, 3], facts["probe"]["camera_centre_xyz"], atol=1e-4)
    np.testing.assert_allclose(pose[:3, 2], facts["probe"]["viewing_direction_xyz"], atol=1e-4)
    np.testing.assert_allclose(
        [camera.fx, camera.fy, camera.cx + 0.5, camera.cy + 0.5], facts["fx_fy_cx_cy"], atol=1e-3
    )

    (spots, marks), (other_spots, other_marks) = (
        cv2.SIFT.create().detectAndCompute(cv2.imread(f.colour.blob.name, 0), None) for f in (first, second)
    )
    matches = [a for a, b in cv2.BFMatcher().knnMatch(marks, other_marks, 2) if a.distance < 0.7 * b.distance]
    relative, inverse = np.linalg.inv(pose_matrix(second.pose)) @ pose, np.linalg.inv(camera.matrix())
    fundamental = inverse.T @ np.cross(relative[:3, 3], relative[:3, :3], axisb=0, axisc=0) @ inverse
    lines = np.array([[*spots[m.queryIdx].pt, 1] for m in matches]) @ fundamental.T
    distances = np.abs((lines * [[*other_spots[m.trainIdx].pt, 1] for m in matches]).sum(1)) / np.hypot(
        *lines.T[:2]
    )
    assert np.median(distances) < 2 * facts["reprojection"]["median_epipolar_error_px"]


@pytest.mark.parametrize("name", REAL_SOURCES)
def test_each_loads_without_damage(shared, renderer, name):
    batch, stats = read_scene(shared / "scenes" / name, REAL_SOURCES[name], renderer, on_error="raise")
    assert stats["skipped"] == ({"unpaired": 1356} if "tartanair" in name else {})
    assert batch.packed_point_masks.flatten(1).any(1).tolist() == [name in WITH_DEPTH] * 8
