"""The kernel for the CPU and the tensor operations for a GPU both give what the pinhole model says."""

import numpy as np
import pytest
import torch

from dali_mm.formats.views.rays import along_rays, by_torch
from dali_mm.render.host.buffers import BufferPool
from tests.support.files import pose


@pytest.mark.parametrize(("has_depth", "has_origins"), [(True, False), (False, False), (False, True)])
def test_both_ways_move_each_pixels_point_by_its_pose(has_depth, has_origins):
    random = np.random.default_rng(0)
    x, y, depth = random.normal(size=(3, 37)), random.normal(size=(3, 5)), random.uniform(0, 9, (3, 5, 37))
    poses = np.array([pose(number) for number in (1, 4, 9)])
    rays = np.stack(np.broadcast_arrays(x[:, None], y[..., None], 1), axis=-1)
    origins = np.broadcast_to(poses[:, None, None, :3, 3], rays.shape)
    expected = (
        np.einsum("nij,nhwj->nhwi", poses[:, :3, :3], rays * depth[..., None] if has_depth else rays)
        + origins
    )
    if not has_depth:
        expected /= np.linalg.norm(expected, axis=-1, keepdims=True)
    if has_origins:
        expected = np.concatenate([origins, expected], axis=-1)
    *cameras, depths = (torch.tensor(one).float() for one in (x, y, poses, depth))
    arguments = *cameras, depths if has_depth else None
    assert np.allclose(by_torch(*arguments, has_origins), expected, atol=1e-5)
    assert np.allclose(along_rays(*arguments, BufferPool(1), has_origins=has_origins), expected, atol=1e-5)
