"""VGGT's and Pi3's batches. The geometry must close, and agree with the poses on disk."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from dali_mm import RecipeError
from tests.support.batches import assert_identical, load, once, view_levels
from tests.support.cameras import reprojection_error
from tests.support.files import llava, pose, write_mix, write_rows, write_scene

VIEWS = {"size": 56, "count": 3, "aspect": 0.75}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for name in ("hall", "lobby"):
        depth = np.random.default_rng(len(name)).integers(500, 1000 * len(name), (48, 64), np.uint16)
        depth[:15] = 0
        write_scene(folder / name, depth=depth)
    return folder


def batch_of(scenes, renderer, **format_):
    (batch,), _ = load(once("scenes", scenes, format={"name": "views", **format_}, views=VIEWS), **renderer)
    return batch


def check_closes(batch):
    mask, extrinsics = batch.point_masks, batch.extrinsics[:, :, None, None]
    seen = (extrinsics[..., :3] @ batch.world_points[..., None])[..., 0] + extrinsics[..., 3]
    torch.testing.assert_close(seen[mask], batch.cam_points[mask], atol=1e-4, rtol=0)
    pixels = (batch.intrinsics[:, :, None, None] @ batch.cam_points[..., None])[..., 0]
    grid = torch.from_numpy(np.indices(mask.shape[2:])[::-1].transpose(1, 2, 0).copy()).float()
    torch.testing.assert_close(
        (pixels[..., :2] / pixels[..., 2:])[mask], grid.expand(*mask.shape, 2)[mask], atol=1e-3, rtol=0
    )
    assert torch.equal(batch.cam_points[..., 2], batch.depths)
    assert torch.equal(mask, batch.depths > 1e-8)
    assert 0.5 < mask.float().mean() < 0.9


def test_vggts_batch(scenes, renderer):
    batch = batch_of(scenes, renderer)
    tails = {"images": (3, 42, 56), "depths": (42, 56), "point_masks": (42, 56), "extrinsics": (3, 4)}
    tails |= {"intrinsics": (3, 3), "cam_points": (42, 56, 3), "world_points": (42, 56, 3), "ids": ()}
    assert batch.keys() == tails.keys() | {"seq_name"}
    for key, tail in tails.items():
        dtype = {"point_masks": torch.bool, "ids": torch.int64}.get(key, torch.float32)
        assert (batch[key].shape, batch[key].dtype) == ((2, 3, *tail), dtype), key
    assert batch.seq_name == [f"scannet/{('hall', 'lobby')[sample.row]}" for sample in batch.samples]
    expected = np.array([np.linalg.inv(pose(number))[:3] for number in batch.ids.flatten().tolist()])
    np.testing.assert_allclose(batch.extrinsics.flatten(0, 1), expected, atol=1e-5)
    check_closes(batch)
    (packed,), _ = load(once("scenes", scenes, views=VIEWS), **renderer)
    assert (
        np.abs(255 * batch.images.flatten(0, 1).permute(0, 2, 3, 1).numpy() - view_levels(packed)).max()
        < 0.01
    )


def test_colour_stays_between_0_and_1(tmp_path, renderer):
    scene = write_scene(
        tmp_path, colour=Image.fromarray(np.indices((48, 64))[1] // 16 % 2 == 0).convert("RGB")
    )
    for colour in (None, {"shared": 0, "gamma": [0.5, 2], "blur": 0.5}):
        (batch,), _ = load(once("scenes", scene, format="views", colour=colour, epochs=12), **renderer)
        assert (batch.images.min(), batch.images.max()) == (0, 1)


def test_normalising_moves_to_the_first_camera_at_unit_distance(scenes, renderer):
    raw, batch = batch_of(scenes, renderer), batch_of(scenes, renderer, normalise=True)
    check_closes(batch)
    for scene in range(2):
        first, mask = raw.extrinsics[scene, 0].double(), raw.point_masks[scene]
        points = raw.world_points[scene][mask].double() @ first[:, :3].T + first[:, 3]
        scale = points.norm(dim=1).mean()
        torch.testing.assert_close(
            batch.world_points[scene][mask], (points / scale).float(), atol=1e-5, rtol=0
        )
        torch.testing.assert_close(batch.depths[scene], raw.depths[scene] / scale)
        torch.testing.assert_close(batch.extrinsics[scene, 0], torch.eye(4)[:3])


@pytest.mark.parametrize("normalise", [False, True])
def test_pi3s_batch(scenes, renderer, normalise):
    vggt, batch = (batch_of(scenes, renderer, style=style, normalise=normalise) for style in ("vggt", "pi3"))
    assert (list(batch), len(batch.views)) == (["views"], 3)
    same = {"img": "images", "depthmap": "depths", "valid_mask": "point_masks", "pts3d": "world_points"}
    for place, view in enumerate(batch.views):
        for key, other in (same | {"camera_intrinsics": "intrinsics"}).items():
            assert torch.equal(view[key], vggt[other][:, place])
        torch.testing.assert_close(
            vggt.extrinsics[:, place] @ view["camera_pose"], torch.eye(4)[:3].expand(2, 3, 4)
        )
        assert view["true_shape"].tolist() == [[42, 56]] * 2
        assert [
            f"{dataset}/{label}" for dataset, label in zip(view["dataset"], view["label"], strict=True)
        ] == [name.replace("scannet", "ScanNet") for name in vggt.seq_name]
        assert list(map(int, view["instance"])) == vggt.ids[:, place].tolist()
    assert batch.to(torch.float16).views[0]["img"].dtype == torch.float16


def test_turned_portraits_keep_their_geometry(tmp_path, renderer):
    depth = np.full((80, 48), 2000, np.uint16)
    depth[:, :12] = 0
    views = VIEWS | {"count": 12, "framing": "vggt", "turn_portraits": True}
    (batch,), _ = load(
        once("scenes", write_scene(tmp_path, depth=depth), format="views", views=views), **renderer
    )
    check_closes(batch)
    turns = [
        extrinsics[:, :3].numpy() @ pose(n)[:3, :3]
        for extrinsics, n in zip(batch.extrinsics[0], batch.ids[0].tolist(), strict=True)
    ]
    assert {round(turn[0, 1]) for turn in turns} == {-1, 0, 1}


def test_steps_hold_as_many_scenes_as_the_images_allow(scenes):
    recipe = once("scenes", scenes, format="views", epochs=None, views={"size": 28, "count": [2, 24]})
    batches, stats = load(recipe | {"packing": {"max_images": 20}}, 60)
    assert all(len(batch.images) == 20 // batch.images.shape[1] for batch in batches)
    assert max(batch.images.shape[1] for batch in batches) in (19, 20)
    assert stats["fill"] == stats["views"] / (20 * 60)


def test_threads_change_nothing_and_questions_give_their_frames(tmp_path, renderer):
    recipe = write_mix(tmp_path, format={"name": "views", "normalise": True}, packing={"max_images": 8})
    recipe["sources"].pop()
    batches, stats = load(recipe, 12, num_threads=1, **renderer)
    assert_identical(load(recipe, 12, num_threads=3, **renderer)[0], batches)
    assert stats["sources"]["qa"]["samples"]


def test_a_filler_is_finite_and_has_the_steps_shape(scenes):
    recipe = once(
        "scenes", scenes, format={"name": "views", "normalise": True}, views={"size": 56}, fillers="blank"
    )
    (real,), (filler,) = (load(recipe, rank=rank, world_size=3)[0] for rank in (0, 2))
    assert (filler.is_filler, filler.keys(), filler.point_masks.any()) == (True, real.keys(), False)
    assert all(
        v.shape == real[k].shape and v.isfinite().all() for k, v in filler.items() if torch.is_tensor(v)
    )


def test_real_views_reproject_into_each_other(shared, renderer):
    facts = json.loads((shared / "facts.json").read_text())["scenes/7scenes"]["reprojection"]
    views = {"size": 224, "count": 26, "aspect": 0.75, "sampler": "global", "framing": "vggt"}
    (batch,), _ = load(once("scenes", shared / "scenes/7scenes", format="views", views=views), **renderer)
    first, second = (batch.ids[0].tolist().index(number) for number in (0, 50))
    to_world = np.linalg.inv(np.vstack([batch.extrinsics[0, second], [0, 0, 0, 1]]))
    points = batch.world_points[0, first][batch.point_masks[0, first]].numpy()
    error = reprojection_error(
        points, batch.depths[0, second].numpy(), batch.intrinsics[0, second].numpy(), to_world
    )
    assert error == pytest.approx(facts["median_abs_depth_error_m"], abs=0.003)


def test_what_it_cannot_use_is_refused(tmp_path, scenes):
    for recipe, message in [
        (once("conversations", write_rows(tmp_path / "a.json", [llava("?", "!")])), "kind 'conversations'"),
        (once("scenes", scenes, packing={"max_tokens": 99}), "packing.max_tokens: format 'views' has no use"),
        (once("scenes", scenes, packing={"max_images": 1}), "2 images, but packing.max_images"),
    ]:
        with pytest.raises(RecipeError, match=message):
            load(recipe | {"format": "views"})
