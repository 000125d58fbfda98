"""Datasets in CUT3R's preprocessed form and in WAI. The expected values are those of their own loaders."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from dali_mm.preparation.prepare import Preparation
from tests.support.batches import assert_identical, assert_resumes, load, once
from tests.support.files import save_recipe
from tests.support.layouts import put, shots
from tests.support.preprocessed import CUT3R, metres_and_sky, open_scenes, save_cut3r, save_wai
from tests.support.samples import topics
from tests.support.truth import VIEWS, assert_true, read_scene

DISTANCES = (25, 150, 250, 450, 655.35, 1200)
FAR = {"3dkb": 20, "uasol": 20, "bedlam": 200, "irs": 200, "synscapes": 200, "urbansyn": 200, "mapfree": 400}
FAR |= {"mvs_synth": 1000, "point_odyssey": 1000}
SKY = {"tartanair": 1000, "unreal4k": 1000, "vkitti": 655}
CUT_AT_98 = ("dl3dv", "mapfree", "mvs_synth", "tartanair", "unreal4k")
NOT_METRIC = ("3dkb", "blendedmvs", "co3d", "cop3d", "dl3dv", "megadepth", "mvimgnet", "mvs_synth")
NOT_METRIC += ("omniobject3d", "re10k")
CENTRES_AT_HALVES = ("3dkb", "bedlam", "dl3dv", "dynamic_replica", "hypersim", "irs", "mapfree", "mvimgnet")
CENTRES_AT_HALVES += ("omniobject3d", "re10k", "scannetpp")


def band(top):
    mask = np.zeros((120, 160), bool)
    mask[top : top + 10] = True
    return mask


def as_image(mask):
    return 255 * mask.astype(np.uint8)


MASKS = {"sky_mask": as_image(band(40)), "outlier_mask": as_image(band(56)), "masks": as_image(band(72))}


def is_background(depth, limit=None):
    """The farthest of the bands is masked, if it is far away or at the limit of its number type."""
    largest = depth.max()
    return (depth == largest) & (largest > 99 or largest == limit)


def with_far_depth(largest=np.inf):
    frames = [SimpleNamespace(**vars(shot) | {"depth": shot.depth.copy()}) for shot in shots()]
    for shot in frames:
        for row, distance in enumerate(DISTANCES):
            shot.depth[row, :40] = min(distance, largest)
    return frames


@pytest.mark.parametrize("dataset", CUT3R)
def test_a_dataset_of_cut3r_has_its_own_units_masks_cuts_and_cameras(tmp_path, dataset):
    saved = CUT3R[dataset]
    is_integer = saved.files.split()[1].endswith(".png")
    frames = with_far_depth(65535 / saved.unit if is_integer else np.inf)
    save_cut3r(root := tmp_path / f"processed_{dataset}", dataset, frames, MASKS)
    sample = open_scenes(root).sample(0)
    scene = sample.geometry
    assert (topics(sample), len(scene.frames)) == ([], len(frames))
    assert scene.facts.is_metric == (dataset not in NOT_METRIC)
    assert scene.facts.has_poses == (saved.arrays != "intrinsics")
    for frame, shot in zip(scene.frames, frames, strict=False):
        k = shot.k.copy()
        k[:2, 2] -= 0.5 * (dataset in CENTRES_AT_HALVES)
        k[1, 1] = k[0, 0] if dataset == "mvimgnet" else k[1, 1]
        np.testing.assert_allclose(frame.camera.matrix(), k, atol=1e-4)
        pose = shot.pose if scene.facts.has_poses else np.eye(4)
        np.testing.assert_allclose(np.reshape(frame.pose, (4, 4)), pose, atol=1e-5)
        if saved.files.split()[1] == "-":
            assert frame.depth is None
            continue
        sky = (shot.depth >= SKY.get(dataset, np.inf)) | (band(40) & ("sky_mask" in saved.masks))
        is_valid = ~sky & (shot.depth < FAR.get(dataset, np.inf))
        is_valid &= ~(band(56) & ("outlier_mask" in saved.masks))
        if dataset in CUT_AT_98:
            ranked = shot.depth[~sky if dataset == "mvs_synth" else is_valid]
            is_valid &= shot.depth <= np.percentile(ranked, 98)
        is_valid &= ~is_background(shot.depth, 65535 / saved.unit if is_integer else None)
        metres, is_sky = metres_and_sky(frame)
        tolerance = 0.51 / saved.unit if is_integer else 1e-3
        np.testing.assert_allclose(metres, np.where(is_valid, shot.depth, 0), atol=tolerance)
        assert np.array_equal(is_sky, sky)


WAI_VALUES = {
    "skymask": as_image(band(40)),
    "pred_mask/moge2": as_image(~band(56)),
    "depth_confidence/mvsanywhere": np.where(band(72), 0.25, 0.26).astype(np.float32),
}
WAI = {
    "ase": "depth",
    "blendedmvs": "depth pred_mask/moge2",
    "dl3dv": "pred_depth/mvsanywhere pred_mask/moge2 depth_confidence/mvsanywhere",
    "dynamicreplica": "depth",
    "eth3d": "depth",
    "megadepth": "depth pred_mask/moge2",
    "mpsd": "depth pred_mask/moge2",
    "mvs_synth": "depth",
    "paralleldomain4d": "depth",
    "sailvos3d": "depth",
    "scannetppv2": "rendered_depth",
    "spring": "depth skymask pred_mask/moge2",
    "tav2_wb": "depth pred_mask/moge2",
    "unrealstereo4k": "depth",
}
CUT_AT_95 = ("mvs_synth", "paralleldomain4d", "sailvos3d", "tav2_wb", "unrealstereo4k")


def save_wai_dataset(scene, dataset, frames, extra="", **options):
    modalities = {name: WAI_VALUES.get(name) for name in f"{WAI[dataset]} {extra}".split()}
    return save_wai(scene, dataset, frames, modalities, **options)


@pytest.mark.parametrize("dataset", WAI)
def test_a_dataset_in_wai_has_its_own_masks_and_cuts(tmp_path, dataset):
    frames = with_far_depth()
    sample = open_scenes(save_wai_dataset(tmp_path, dataset, frames)).sample(0)
    assert topics(sample) == []
    assert sample.geometry.facts.is_metric == (dataset not in ("blendedmvs", "dl3dv", "megadepth"))
    for frame, shot in zip(sample.geometry.frames, frames, strict=False):
        is_valid = shot.depth <= np.percentile(shot.depth, 95 if dataset in CUT_AT_95 else 100)
        for top, name in zip((40, 56, 72), WAI_VALUES, strict=True):
            is_valid &= ~(band(top) & (name in WAI[dataset]))
        is_valid &= ~is_background(shot.depth)
        assert np.array_equal(metres_and_sky(frame)[0], np.where(is_valid, shot.depth, 0))
        np.testing.assert_allclose(frame.camera.matrix(), shot.k)
        np.testing.assert_allclose(np.reshape(frame.pose, (4, 4)), shot.pose, atol=1e-6)


def test_virtual_kitti_reaches_the_batch_in_metres(tmp_path, renderer):
    save_cut3r(tmp_path, "vkitti", shots())
    assert_true(read_scene(tmp_path, None, renderer)[0], shots(), 6e-3)


@pytest.mark.parametrize("form", ["cut3r", "wai"])
def test_masks_and_cuts_hold_under_both_renderers_in_shards_and_after_resuming(tmp_path, renderer, form):
    if form == "cut3r":
        save_cut3r(tmp_path / "raw", "dl3dv", with_far_depth(), MASKS)
    else:
        save_wai_dataset(tmp_path / "raw", "tav2_wb", with_far_depth())
    format_ = {"name": "views", "style": "cut3r"}
    views = {"sizes": [[128, 96]], "count": 3, "framing": "centre"}
    recipe = once(
        "scenes", tmp_path / "raw", format=format_, views=views, epochs=None, packing={"max_images": 3}
    )
    expected, _ = load(recipe, 2, **renderer)
    for view in expected[0].views:
        assert 1 < view["depthmap"].max() < 10
        assert view["sky_mask"].float().mean() == pytest.approx(10 / 120, abs=0.02)
    Preparation(tmp_path / "out").run(save_recipe(tmp_path, recipe))
    shutil.rmtree(tmp_path / "raw")
    for ours, theirs in zip(load(tmp_path / "out", 2, **renderer)[0], expected, strict=True):
        for key in ("img", "depthmap", "sky_mask", "camera_pose"):
            assert all(
                one[key].equal(other[key]) for one, other in zip(ours.views, theirs.views, strict=True)
            )


def test_an_unknown_dataset_warns_that_its_unit_is_a_guess_until_it_is_named(tmp_path):
    scene = save_cut3r(tmp_path, "vkitti", shots(), scene="drive")
    assert topics(open_scenes(scene).sample(0)) == ["unknown dataset"]
    for keys in ({"dataset": "VirtualKitti2"}, {"depth_scale": 100}):
        batch, stats = read_scene(scene, keys)
        assert stats["notices"] == []
        assert_true(batch, shots(), 6e-3)


def test_what_is_not_read_or_is_missing_is_reported(tmp_path):
    scene = save_cut3r(tmp_path / "cut3r", "dl3dv", shots(), MASKS)
    (scene / "sky_mask").rename(scene / "flow")
    assert topics(open_scenes(scene).sample(0)) == ["unread modality 'flow'", "missing mask 'sky_mask'"]
    scene = save_wai(tmp_path / "wai", "mpsd", shots(), {"depth": None, "pred_depth/moge2": None})
    expected = ["unread modality 'pred_depth/moge2'", "missing mask 'pred_mask/moge2'"]
    assert topics(open_scenes(scene).sample(0)) == expected
    assert "dataset differs from its files" in topics(open_scenes(scene, dataset="ETH3D").sample(0))


def test_each_of_waymos_cameras_is_a_scene_without_its_invalid_frames(tmp_path):
    scene = save_cut3r(tmp_path, "waymo", shots())
    save_cut3r(tmp_path, "waymo", shots()[:3], files=CUT3R["waymo"].files.replace("_1", "_2"))
    with pytest.importorskip("h5py").File(tmp_path / "invalid_files.h5", "w") as file:
        file[f"{scene.name}/invalid_pairs"] = [b"2_00001"]
    source = open_scenes(tmp_path)
    assert source.scene_names() == [f"{scene.name}/camera_1", f"{scene.name}/camera_2"]
    frames = [source.sample(row).geometry.frames for row in range(2)]
    assert [[of.label(index).number for index in range(len(of))] for of in frames] == [[0, 1, 2, 3], [0, 2]]


def test_the_lists_of_co3d_choose_sequences_and_their_frames(tmp_path):
    for sequence in ("1_2_3", "4_5_6"):
        save_cut3r(tmp_path, "co3d", shots(), MASKS, scene=f"apple/{sequence}")
    put(tmp_path / "selected_seqs_train.json", {"apple": {"1_2_3": [0, 2, 3], "4_5_6": []}})
    put(tmp_path / "selected_seqs_test.json", {"apple": {"4_5_6": [1]}})
    for split, name, count in (("train", "apple/1_2_3", 3), ("test", "apple/4_5_6", 1)):
        source = open_scenes(tmp_path, split=split)
        assert (source.scene_names(), len(source.sample(0).geometry.frames)) == ([name], count)


@pytest.mark.parametrize(
    ("dataset", "training", "other", "split"),
    [
        ("vkitti", "Scene18/fog/Camera_1", "Scene20/fog/Camera_1", "test"),
        ("megadepth", "0001/0", "0015/0", "val"),
        ("arkitscenes", "Training/40753679", "Test/41069021", "test"),
        ("scannet", "scans_train/scene0000_00", "scans_test/scene0707_00", "test"),
    ],
)
def test_the_usual_division_of_a_dataset(tmp_path, dataset, training, other, split):
    for scene in (training, other):
        save_cut3r(tmp_path, dataset, shots()[:2], scene=scene)
    assert open_scenes(tmp_path, split="train").scene_names() == [training]
    assert open_scenes(tmp_path, split=split).scene_names() == [other]


def test_mapanythings_lists_of_scenes_are_read_without_unpickling(tmp_path, monkeypatch):
    for name in ("a", "b"):
        save_wai_dataset(tmp_path / "mpsd" / name, "mpsd", shots()[:1])
    put(tmp_path / "metadata/val/mpsd_scene_list_val.npy", np.array(["b"], object))
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(f"pickle.{name}")
    assert open_scenes(tmp_path / "mpsd", split="validation").scene_names() == ["b"]


def test_wais_matrix_follows_the_order_of_its_list_of_frames(tmp_path):
    scene = save_wai_dataset(tmp_path, "eth3d", shots(), order=[2, 0, 3, 1])
    # The listed frames 2 and 0 see each other, and so do 3 and 1.
    put(scene / "covisibility/v0/pairwise_covisibility--4x4.npy", np.kron(np.eye(2), np.ones((2, 2))))
    views = VIEWS | {"count": 2, "sampler": "covisibility"}
    recipe = once("scenes", scene, format="views", views=views, epochs=None, packing={"max_images": 8})
    batches, _ = load(recipe, 3)
    assert {frozenset(ids) for batch in batches for ids in batch["ids"].tolist()} == {
        frozenset({0, 2}),
        frozenset({1, 3}),
    }
    assert_resumes(recipe, 3)
    Preparation(tmp_path.with_name(tmp_path.name + "-out")).run(save_recipe(tmp_path, recipe))
    assert_identical(load(tmp_path.with_name(tmp_path.name + "-out"), 3)[0], batches)
