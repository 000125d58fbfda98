"""MapAnything's and CUT3R's batches, and the flags of scenes. Expected values are worked out in NumPy."""

import shutil

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from dali_mm import Loader, RecipeError
from dali_mm.viz.contact_sheet import contact_sheet
from dali_mm.viz.pixels import origin_of, scenes_of
from tests.support.batches import IMAGENET, is_same, load, once
from tests.support.files import intrinsics, write_scene
from tests.support.layouts import put

VIEWS = {"sizes": [[64, 48]], "count": 3, "framing": "centre"}
ROTATIONS = Rotation.from_rotvec(
    [[3, 0, 0.1], [0, 3, 0.2], [0.3, 0, -3], [0.2, 0.1, 0], [1, -2, 1], [2, 1, 0]]
)
"""Each of the quaternion's four components is the largest in one of these."""


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    depth = np.random.default_rng(0).integers(500, 5000, (48, 64), np.uint16)
    depth[:12] = 0
    for name in ("hall", "bare"):
        write_scene(folder / name, depth=depth, colour_k=intrinsics((64, 48)))
        for number, rotation in enumerate(ROTATIONS.as_matrix()):
            put(
                folder / f"{name}/pose/{number}.txt",
                np.block([[rotation, np.full((3, 1), number + 1)], [0, 0, 0, 1]]),
            )
    shutil.rmtree(folder / "bare/depth")
    return folder


def recipe_of(path, style, source=None, views=VIEWS, **format_):
    format_ = {"name": "views", "style": style, "patch": 16, **format_}
    return once("scenes", path, {"metric": True, **(source or {})}, format=format_, views=views)


def rays_of(k):
    v, u = np.indices((48, 64))
    return np.stack([u, v, np.ones_like(u)], -1) @ np.linalg.inv(k.astype(float)).T


def arrays(view, scene=0):
    return {key: value[scene].numpy() for key, value in view.items() if torch.is_tensor(value)}


def test_mapanythings_batch(scenes, renderer):
    views = VIEWS | {"count": 6}
    (batch,), _ = load(recipe_of(scenes / "hall", "mapanything", views=views), **renderer)
    (plain,), _ = load(recipe_of(scenes / "hall", "pi3", views=views), **renderer)
    for index, (view, same) in enumerate(zip(batch.views, plain.views, strict=True)):
        got, number = arrays(view), int(view["instance"][0])
        depth, rays = arrays(same)["depthmap"][..., None], rays_of(got["camera_intrinsics"])
        expected = {
            "img": (arrays(same)["img"] - IMAGENET[0, :, None, None]) / IMAGENET[1, :, None, None],
            "depthmap": depth,
            "depth_along_ray": np.linalg.norm(rays * depth, axis=-1, keepdims=True),
            "pts3d_cam": rays * depth,
            "pts3d": (rays * depth) @ ROTATIONS[number].as_matrix().T + number + 1,
            "ray_directions_cam": rays / np.linalg.norm(rays, axis=-1, keepdims=True),
            "camera_pose_quats": Rotation.from_matrix(ROTATIONS[number].as_matrix()).as_quat(),
            "camera_pose_trans": np.full(3, number + 1),
        }
        for key, value in expected.items():
            assert (got[key].dtype, got[key].shape) == (np.float32, value.shape), key
            np.testing.assert_allclose(got[key], value, atol=1e-5, err_msg=key)
        assert np.array_equal(got["valid_mask"], depth[..., 0] > 0)
        assert got["non_ambiguous_mask"].all()
        assert (got["is_metric_scale"], got["is_synthetic"], view["data_norm_type"]) == (
            True,
            False,
            ["dinov2"],
        )
        assert [numbers.tolist() for numbers in view["idx"]] == [[0], [0], [index]]


def test_cut3rs_batch(scenes, renderer):
    (batch,), _ = load(recipe_of(scenes, "cut3r"), **renderer)
    (plain,), _ = load(recipe_of(scenes, "pi3"), **renderer)
    for scene, label in enumerate(batch.views[0]["label"]):
        first = arrays(batch.views[0], scene)["camera_pose"].astype(float)
        for view, same in zip(batch.views, plain.views, strict=True):
            got, same = arrays(view, scene), arrays(same, scene)
            depth = same["depthmap"] if label == "hall" else np.ones((48, 64))
            rays, pose = rays_of(got["camera_intrinsics"]), same["camera_pose"]
            relative = np.linalg.inv(first) @ pose
            ends = rays @ relative[:3, :3].T + relative[:3, 3]
            directions = ends / np.linalg.norm(ends, axis=-1, keepdims=True)
            expected = {
                "img": 2 * same["img"] - 1,
                "depthmap": depth,
                "pts3d": (rays * depth[..., None]) @ pose[:3, :3].T + pose[:3, 3],
                "ray_map": np.concatenate([np.broadcast_to(relative[:3, 3], ends.shape), directions], -1),
            }
            for key, value in expected.items():
                assert (got[key].dtype, got[key].shape) == (np.float32, value.shape), key
                np.testing.assert_allclose(got[key], value, atol=1e-5, err_msg=key)
            assert np.array_equal(got["valid_mask"], depth > 0)
            assert got["camera_only"] == (label == "bare")
            assert not any(got[key].any() for key in ("sky_mask", "single_view", "reset", "is_video"))


def test_cut3r_gets_rays_for_later_views_of_metric_scenes_in_training_only(scenes):
    views = {"sizes": [[16, 16]], "count": 6, "sampler": "sequence"}
    recipe = recipe_of(scenes / "hall", "cut3r", views=views, rays_only=0.3, rays_and_image=0.2) | {
        "epochs": 80
    }

    def masks(recipe, **arguments):
        batches, _ = load(recipe, **arguments)
        assert all(batch.views[0]["is_video"].all() for batch in batches)
        return [
            torch.cat([torch.stack([view[key] for view in batch.views], 1) for batch in batches])
            for key in ("img_mask", "ray_mask")
        ]

    images, rays = masks(recipe)
    assert (images[:, 0].all(), rays[:, 0].any(), (images | rays).all()) == (True, False, True)
    assert (~images)[:, 1:].float().mean() == pytest.approx(0.3, abs=0.07)
    assert (images & rays)[:, 1:].float().mean() == pytest.approx(0.2, abs=0.07)
    assert not masks(recipe, mode="eval")[1].any()
    recipe["sources"][0]["metric"] = False
    assert not masks(recipe | {"epochs": 8})[1].any()


@pytest.mark.parametrize("style", ["vggt", "pi3", "mapanything", "cut3r"])
@pytest.mark.parametrize("normalise", [False, True])
def test_flags_tell_which_scenes_were_scaled(scenes, style, normalise):
    (batch,), _ = load(recipe_of(scenes, style, scene_flags=True, normalise=normalise))
    flags = batch if style == "vggt" else batch.views[-1]
    has_depth = [sample.row == 1 for sample in batch.samples]
    assert flags["has_depth"].tolist() == has_depth
    assert flags["has_poses"].tolist() == [True, True]
    assert flags["is_normalised"].tolist() == [normalise and value for value in has_depth]
    assert flags["is_metric"].tolist() == [not (normalise and value) for value in has_depth]
    for item, has_own_depth in zip(origin_of(batch).step.items, has_depth, strict=True):
        topics = [notice.topic for notice in item.notices]
        assert ("scenes that cannot be normalised" in topics) == (normalise and not has_own_depth)


@pytest.mark.parametrize("style", ["mapanything", "cut3r"])
def test_previews_show_what_they_show_for_pi3(scenes, style):
    (batch,), (plain,) = (load(recipe_of(scenes, name))[0] for name in (style, "pi3"))
    pairs = list(zip(scenes_of(batch), scenes_of(plain), strict=True))
    assert len(pairs) == 2
    for (_, views), (_, expected_views) in pairs:
        for view, expected in zip(views, expected_views, strict=True):
            assert np.abs(view.colour.astype(int) - expected.colour).max() <= 1
            assert np.array_equal(view.depth, expected.depth)
            assert np.array_equal(view.mask, expected.mask)
            np.testing.assert_allclose(view.points[view.mask], expected.points[view.mask], atol=1e-5)
    assert np.asarray(contact_sheet(batch)).std() > 10


@pytest.mark.parametrize("style", ["mapanything", "cut3r"])
def test_fillers_have_the_keys_of_real_batches_and_runs_resume(scenes, style):
    recipe = recipe_of(scenes / "hall", style, scene_flags=True) | {"fillers": "blank"}
    (real,), (filler,) = (load(recipe, rank=rank, world_size=2)[0] for rank in (0, 1))
    for view, blank in zip(real.views, filler.views, strict=True):
        assert (blank.keys(), blank["valid_mask"].any()) == (view.keys(), False)
        for key, value in arrays(blank).items():
            assert (value.shape, np.isfinite(value).all()) == (view[key].shape[1:], True), key
    with Loader(recipe | {"epochs": None, "packing": {"max_images": 6}}, device="cpu") as loader:
        next(loader)
        state, expected = loader.state_dict(), next(loader)
        loader.load_state_dict(state)
        for view, expected_view in zip(next(loader).views, expected.views, strict=True):
            assert is_same(list(view.values()), list(expected_view.values()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"outputs": {"omit": "points"}}, "outputs.omit"),
        ({"format": {"name": "views", "style": "cut3r"}, "views": {"size": 56}}, "multiple of 16"),
        ({"format": {"name": "views", "rays_only": 0.5}}, "rays_only needs style 'cut3r'"),
        ({"format": {"name": "views", "style": "cut3r", "rays_only": 1}}, "more than 1"),
        ({"format": {"name": "views", "data_norm_type": "dust3r"}}, "needs style 'mapanything'"),
    ],
)
def test_what_a_style_cannot_use_is_refused(scenes, change, message):
    with pytest.raises(RecipeError, match=message):
        load(recipe_of(scenes, "cut3r") | change)
