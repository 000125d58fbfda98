"""Holds a loaded scene against the frames that were ray-cast."""

from types import SimpleNamespace

import cv2
import numpy as np

from tests.support.batches import frame_numbers, load, once, view_levels

VIEWS = {"size": 112, "count": 8, "aspect": 0.75, "framing": "centre"}
_KEYS_OF_VIEWS = [
    f"packed_{name}"
    for name in (
        "view_infos",
        "intrinsics",
        "extrinsics",
        "depths",
        "point_masks",
        "world_points",
        "dino_image_tensor_list",
    )
]


def read_scene(path, source=None, renderer=None, **settings):
    (batch,), stats = load(once("scenes", path, source, **{"views": VIEWS} | settings), **renderer or {})
    return batch, stats


def assert_true(batch, shots, tolerance=2e-3):
    """Each pixel's ray, by the batch's K, meets the true image where its colour and depth came from."""
    order = sorted(set(frame_numbers(batch)))
    assert len(order) == len(shots)
    for view, number in enumerate(frame_numbers(batch)):
        shot, k = shots[order.index(number)], batch.packed_intrinsics[view].double().numpy()
        np.testing.assert_allclose(batch.packed_extrinsics[view], shot.pose, atol=1e-5)
        height, width = batch.packed_depths.shape[1:]
        rays = np.stack([*np.meshgrid(range(width), range(height)), np.ones((height, width))], -1)
        rays = rays @ np.linalg.inv(k).T
        source = (rays @ shot.k.T)[..., :2]
        smooth = cv2.GaussianBlur(shot.colour, (0, 0), 0.35 * shot.k[0, 0] / k[0, 0])
        seen = cv2.remap(
            smooth, source.astype(np.float32), None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
        )
        assert np.abs(view_levels(batch)[view] - seen).mean() < 3
        mask, depth = batch.packed_point_masks[view].numpy(), batch.packed_depths[view].numpy()
        if shot.depth is None:
            assert not mask.any()
            assert not depth.any()
            continue
        columns, rows = np.floor(source + 0.5).astype(int).transpose(2, 0, 1)
        untied = (np.abs(source % 1 - 0.5) > 1e-3).all(-1)
        assert mask.all()
        np.testing.assert_allclose(depth[untied], shot.depth[rows, columns][untied], atol=tolerance)
        points = (rays * depth[..., None]) @ shot.pose[:3, :3].T + shot.pose[:3, 3]
        np.testing.assert_allclose(batch.packed_world_points[view], points, atol=1e-4)


def assert_single_views(source, truth, tolerance=6e-4, renderer=None):
    """An epoch has each of the true frames once, at the origin of its own world."""
    views = VIEWS | {"count": 1}
    recipe = once("scenes", source["path"], source, views=views, on_error="raise")
    (batch,), stats = load(recipe, **renderer or {})
    assert len(batch.samples) == len(truth)
    for index, sample in enumerate(batch.samples):
        view = SimpleNamespace(**{key: batch[key][index : index + 1] for key in _KEYS_OF_VIEWS})
        assert_true(view, [SimpleNamespace(**vars(truth[sample.row]) | {"pose": np.eye(4)})], tolerance)
    return stats
