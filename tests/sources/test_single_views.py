"""Images with depth and without poses."""

import numpy as np
import pytest
import torch

from dali_mm import DataError, Loader, RecipeError
from dali_mm.inspection.proposal import open_source
from tests.support.batches import assert_resumes, ids, load, once
from tests.support.files import write_scene
from tests.support.kept_scenes import SINGLE_VIEWS, kitti_drive, single_views
from tests.support.layouts import put, shots, whole
from tests.support.preprocessed import save_cut3r
from tests.support.truth import assert_single_views

KEYS = {"layout": SINGLE_VIEWS, "intrinsics": [130, 126, 81, 58]}


def test_each_image_is_a_row_with_its_true_depth(tmp_path, renderer):
    assert_single_views({"path": single_views(tmp_path), **KEYS}, shots(), renderer=renderer)


def test_kittis_depth_in_a_tree_of_its_own(tmp_path):
    kitti_drive(tmp_path / "raw", tmp_path / "train")
    layout = {
        "colour": "image_02/data/*.png",
        "depth": "../../../train/{scene}/proj_depth/groundtruth/image_02/*.png",
        "intrinsics": "../calib_cam_to_cam.txt",
        "intrinsics_key": "P_rect_02",
    }
    source = {"path": tmp_path / "raw", "layout": layout, "depth_scale": 256}
    stats = assert_single_views(source, shots()[1:], 2e-3)
    assert "1 of its 4 frames have no depth" in stats["notices"][0]["message"]


@pytest.mark.parametrize("style", ["vggt", "pi3", "mapanything", "cut3r"])
def test_every_style_says_which_samples_have_no_pose(tmp_path, style):
    write_scene(tmp_path / "posed")
    recipe = once("scenes", single_views(tmp_path / "single"), KEYS, format={"name": "views", "style": style})
    recipe["sources"].append({"kind": "scenes", "path": tmp_path / "posed"})
    (batch,), _ = load(recipe | {"views": {"size": 112, "count": 2}})
    expected = [sample.source == "posed" for sample in batch.samples]
    assert sorted(expected) == [False] * 4 + [True]
    for view in batch.get("views", [batch]):
        assert view["has_poses"].tolist() == expected
        assert view["has_intrinsics"].all()


def test_a_known_layout_without_poses_is_reported_if_the_batch_does_not_say_so(tmp_path):
    save_cut3r(tmp_path, "irs", shots())
    for flags, count in (({}, 1), ({"scene_flags": True}, 0), ({"scene_flags": False}, 0)):
        _, stats = load(once("scenes", tmp_path, format={"name": "views", **flags}))
        assert sum("has no poses" in notice["message"] for notice in stats["notices"]) == count


def test_images_of_any_size_without_intrinsics(tmp_path, renderer):
    for name, (width, height) in {"wide": (90, 60), "tall": (64, 96)}.items():
        put(tmp_path / f"rgb_{name}.png", shots()[0].colour[:height, :width])
        put(tmp_path / f"sync_depth_{name}.png", whole(np.full((height, width), width / 10)))
    with pytest.raises(DataError, match="or `intrinsics: unknown`"):
        open_source({"kind": "scenes", "path": tmp_path, "layout": SINGLE_VIEWS}).sample(0)
    keys = {"layout": SINGLE_VIEWS, "intrinsics": "unknown"}
    (batch,), _ = load(once("scenes", tmp_path, keys, format="views", on_error="raise"), **renderer)
    assert not batch.has_intrinsics.any()
    torch.testing.assert_close(batch.depths.mean((1, 2, 3)).sort().values, torch.tensor([6.4, 9.0]))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"intrinsics": "unknown"}, "only for a described `layout` without `poses`"),
        ({"layout": SINGLE_VIEWS, "intrinsics": "unknown", "depth_kind": "ray"}, "needs it"),
        ({"layout": SINGLE_VIEWS | {"pose_form": "frame matrix"}}, "pose_form needs `poses`"),
        ({"layout": SINGLE_VIEWS | {"depth": "*_depth_*.png"}}, r"the same number of \*"),
    ],
)
def test_keys_that_contradict_one_another(tmp_path, keys, words):
    with pytest.raises(RecipeError, match=words):
        open_source({"kind": "scenes", "path": tmp_path, **keys})


@pytest.mark.parametrize(("folders", "held_out"), [(["a"], [0]), (["a", "b", "c"], [0, 1, 2, 3])])
def test_a_holdout_takes_whole_folders_if_there_are_several(tmp_path, folders, held_out):
    for name in folders:
        single_views(tmp_path / name)
    recipe = once("scenes", tmp_path, KEYS | {"holdout": 1}, format="views")
    training, validation = (
        sorted(row for *_, row in ids(load(recipe, mode=mode)[0])) for mode in ("train", "eval")
    )
    assert validation == held_out
    assert training == list(range(len(held_out), 4 * len(folders)))


def test_resuming_is_exact_and_notices_a_lost_image(tmp_path, renderer):
    recipe = once("scenes", single_views(tmp_path), KEYS, format="views", epochs=2, packing={"max_images": 4})
    assert_resumes(recipe, 3, **renderer)
    with Loader(recipe) as loader:
        state = loader.state_dict()
    (tmp_path / "rgb_00001.png").unlink()
    with Loader(recipe) as loader, pytest.raises(RecipeError, match="rows was 4"):
        loader.load_state_dict(state)
