"""The batch's own K and pose must explain its pixels."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.batches import frame_numbers, load, once, view_levels
from tests.support.cameras import reprojection_error, source_coordinates
from tests.support.files import intrinsics, pose, write_scene

FRAMINGS = {
    "pi3": {"framing": "pi3"},
    "vggt": {"framing": "vggt"},
    "centre": {"framing": "centre"},
    "turned": {"framing": "vggt", "turn_portraits": True, "aspect": [0.5, 0.9]},
}
WAVE = 12
"""Output pixels in a wave of the test pattern, roughly."""


def views_of(scene, framing, size, renderer):
    views = {"size": size, "count": 3, "aspect": [0.5, 1.2]} | FRAMINGS[framing]
    batches, _ = load(
        once("scenes", scene, views=views, epochs=None, packing={"max_tokens": 400}), 3, **renderer
    )
    return [(batch, view) for batch in batches for view in range(min(6, len(batch.packed_depths)))]


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("own_camera", [False, True], ids=["squeezed", "own camera"])
@pytest.mark.parametrize("size", [42, 112], ids=["shrunk", "enlarged"])
@pytest.mark.parametrize("axis", [0, 1], ids=["x", "y"])
def test_colour_lies_within_a_tenth_of_a_pixel(tmp_path, renderer, framing, own_camera, size, axis):
    """The ramp climbs and falls steeply, so that 8 bits resolve a twentieth of an output pixel."""
    depth_size, colour_size = ((48, 80), (99, 160)) if framing == "turned" else ((80, 60), (162, 121))
    if size > 100:
        colour_size = depth_size
    k = intrinsics(depth_size, shift=(2.3, -1.6))
    scale = np.array([*np.divide(colour_size, depth_size), 1])[:, None]
    to_corner = np.array([[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]])
    colour_k = (k + to_corner) * scale - to_corner
    colour_k = intrinsics(colour_size, 0.8, shift=(-1.2, 0.7)) if own_camera else colour_k
    period = max(WAVE * colour_size[0] / size, WAVE)
    phase = 2 * np.pi / period * np.indices(colour_size[::-1])[1 - axis]
    waves = np.stack([np.cos(phase), np.sin(phase), 0 * phase], axis=-1)
    colour = Image.fromarray(np.round(127.5 + 110 * waves).astype(np.uint8))
    scene = write_scene(
        tmp_path, size=depth_size, colour=colour, k=k, colour_k=colour_k if own_camera else None
    )

    turned = 0
    for batch, view in views_of(scene, framing, size, renderer):
        expected, shown = source_coordinates(batch, view, colour_k), view_levels(batch)[view] - 127.5
        offset = np.angle(
            (shown[..., 0] + 1j * shown[..., 1]) / np.exp(2j * np.pi / period * expected[..., axis])
        )
        step = np.abs(expected[1, 1] - expected[0, 0])[axis]
        reach = 3 * max(step, 1)
        inside = np.all((expected > reach) & (expected < np.subtract(colour_size, 1 + reach)), axis=-1)
        assert inside.mean() > 0.5
        assert np.abs(offset[inside]).max() * period / (2 * np.pi) / step < 0.1
        turned += abs(expected[0, 1, 0] - expected[0, 0, 0]) < 1e-6
    assert bool(turned) == (framing == "turned")


@pytest.mark.parametrize("framing", FRAMINGS)
def test_a_plain_coordinate_ramp_is_where_k_says(tmp_path, renderer, framing):
    size = (44, 60) if framing == "turned" else (60, 44)
    v, u = np.indices(size[::-1])
    ramp = Image.fromarray(np.stack([8 + 4 * u, 8 + 4 * v, 0 * u], axis=-1).astype(np.uint8))
    scene = write_scene(tmp_path, size=size, colour=ramp)
    for batch, view in views_of(scene, framing, 28, renderer):
        expected = source_coordinates(batch, view, intrinsics(size))
        step = np.abs(expected[1, 1] - expected[0, 0])
        error = ((view_levels(batch)[view, ..., :2] - 8) / 4 - expected)[3:-3, 3:-3] / step
        assert np.abs(error.mean(axis=(0, 1))).max() < 0.1
        assert np.abs(error).max() < 0.1 + 0.5 / 4 / step.min()  # Half a grey level is lost to rounding.


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("size", [42, 112], ids=["shrunk", "enlarged"])
def test_depth_is_the_nearest_source_pixel_and_points_are_its_ray(tmp_path, renderer, framing, size):
    width, height = (48, 80) if framing == "turned" else (80, 60)
    ramp = 1 + np.arange(width * height, dtype=np.uint16).reshape(height, width)
    k = intrinsics((width, height), shift=(2.3, -1.6))
    for batch, view in views_of(write_scene(tmp_path, depth=ramp, k=k), framing, size, renderer):
        at = source_coordinates(batch, view, k)
        u, v = np.floor(at + 0.5).astype(int).transpose(2, 0, 1)
        inside = (u >= 0) & (u < width) & (v >= 0) & (v < height)
        metres = np.where(inside, ramp[v.clip(0, height - 1), u.clip(0, width - 1)], 0) / 1000
        assert np.array_equal(batch.packed_depths[view], metres.astype(np.float32))
        assert np.array_equal(batch.packed_point_masks[view], inside)
        in_camera = (
            np.concatenate([at, np.ones_like(at[..., :1])], axis=-1) @ np.linalg.inv(k).T * metres[..., None]
        )
        world = pose(frame_numbers(batch)[view])
        np.testing.assert_allclose(
            batch.packed_world_points[view], in_camera @ world[:3, :3].T + world[:3, 3], atol=1e-5
        )


@pytest.mark.parametrize("framing", ["centre", "pi3", "vggt"])
def test_real_views_reproject_into_each_other(shared, renderer, framing):
    facts = json.loads((shared / "facts.json").read_text())["scenes/7scenes"]
    views = {"size": 280, "count": 26, "aspect": 0.75, "framing": framing, "sampler": "global"}
    (batch,), stats = load(once("scenes", shared / "scenes/7scenes", views=views), **renderer)
    assert stats["skipped"] == {}
    first, target = (frame_numbers(batch).index(number) for number in (0, 50))
    points = batch.packed_world_points[first][batch.packed_point_masks[first]].numpy()
    camera = (
        batch[key][target].numpy() for key in ("packed_depths", "packed_intrinsics", "packed_extrinsics")
    )
    assert reprojection_error(points, *camera) == pytest.approx(
        facts["reprojection"]["median_abs_depth_error_m"], abs=0.001
    )
    assert np.linalg.norm(points - facts["probe"]["world_xyz"], axis=1).min() < 0.005
    sensor = batch.packed_extrinsics[first, :3] @ torch.tensor([-0.0256, 0, 0, 1])
    np.testing.assert_allclose(sensor, facts["probe"]["camera_centre_xyz"], atol=1e-4)
    assert batch.packed_depths.max() < 10  # Frame 860 marks holes with 65535.
