import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from dali_mm import Batch, Error, viz
from dali_mm.sources.scenes.layouts import LAYOUTS
from dali_mm.viz.masks import allowed_attention
from dali_mm.viz.pixels import origin_of, pictures_of, scenes_of
from tests.support import wall
from tests.support.batches import load, once
from tests.support.files import ROOT, llava, photo, write_mix, write_rows, write_scene
from tests.support.layouts import WRITERS, plain_folder, shots
from tests.support.truth import VIEWS, read_scene
from tests.support.videos import frame_number, write_video


def captions(panel):
    return [tile.caption for group in panel.groups for tile in group.tiles]


@pytest.mark.parametrize("format_", ["g2vlm", "views", {"name": "views", "style": "pi3", "normalise": True}])
def test_the_warp_closes_for_true_poses_and_not_for_inverted_ones(tmp_path, renderer, format_):
    source = {"layout": plain_folder(tmp_path)}
    for keys, closes in (({}, True), ({"pose_direction": "world_to_camera"}, False)):
        batch, _ = read_scene(tmp_path, source | keys, renderer, format=format_)
        (group,) = viz.warp(batch).groups
        target, warped = (
            np.asarray(tile.image.reduce(8), float) for tile in group.tiles[1:3]
        )  # Aliasing off.
        shown = (warped != 40).any(axis=-1)
        assert (np.median(np.abs(target - warped)[shown]) <= 4) == closes
        assert (float(group.tiles[-1].caption.split()[-1].rstrip("%")) < 1) == closes


def test_the_crop_on_the_source_frames_the_view(tmp_path):
    views = VIEWS | {"framing": "vggt", "aspect": 0.5}
    batch, _ = read_scene(tmp_path, {"layout": plain_folder(tmp_path)}, views=views)
    for group in viz.views(batch).groups:
        source, view = (tile.image for tile in group.tiles[:2])
        box = Image.fromarray((np.asarray(source) == (255, 230, 0)).all(-1)).getbbox()
        cropped, seen = (
            np.asarray(one.reduce(10), float) for one in (source.resize(view.size, box=box), view)
        )
        assert np.abs(cropped - seen)[1:-1, 1:-1].mean() < 3


def test_the_ply_holds_the_batchs_points_and_its_cameras(tmp_path):
    for name in "ab":
        layout = plain_folder(tmp_path / name)
    batch, _ = read_scene(tmp_path, {"layout": layout})
    paths = viz.save_ply(batch, tmp_path / "cloud.ply")
    assert [path.name for path in paths] == ["cloud.ply", "cloud-2.ply"]
    model = pytest.importorskip("pycolmap").Reconstruction()
    model.import_PLY(paths[1])
    points = np.array([model.points3D[key].xyz for key in sorted(model.points3D)])
    expected = batch.packed_world_points[8:][batch.packed_point_masks[8:]]
    np.testing.assert_array_equal(points[: len(expected)], expected)
    assert all(np.linalg.norm(points - shot.pose[:3, 3], axis=1).min() < 1e-5 for shot in shots())


def test_a_scene_without_depth_is_drawn_too(tmp_path):
    WRITERS["blender"](tmp_path)
    batch, _ = read_scene(tmp_path)
    assert "no two of its views overlap" in viz.page(batch)
    assert "mask: 0.0% true" in captions(viz.views(batch))


@pytest.mark.parametrize(
    "format_",
    [
        "g2vlm",
        {"name": "transformers", "family": "qwen3_vl", "always_image": True},
        {"name": "nanovlm", "tile": 32, "max_side": 64, "tokens_per_tile": 4},
        {"name": "nanovlm", "arrangement": "patches", "patch": 8, "patch_budget": 90},
    ],
)
def test_pictures_and_text_are_read_back_from_each_format(tmp_path, format_):
    rows = [llava("No picture <|im_end|>", "Answer 0")]
    for index in (1, 2, 3):
        photo((60 + 20 * index, 64), index).save(tmp_path / f"{index}.png")
        rows.append(llava("<image>What?", f"Answer {index}", image=f"{index}.png"))
    packing = {} if format_ == "g2vlm" else {"rows": 4, "max_tokens": 190}
    recipe = once("conversations", write_rows(tmp_path / "rows.jsonl", rows), format=format_, packing=packing)
    (batch,), _ = load(recipe)
    found = list(pictures_of(batch))
    assert {sample.row for sample, _, _ in found} == {1, 2, 3}
    for sample, _, pixels in found:
        expected = Image.open(tmp_path / f"{sample.row}.png").resize(pixels.shape[1::-1])
        assert np.abs(pixels - np.asarray(expected, float)).mean() < 4
    for sample, group in zip(batch.samples, viz.text(batch).groups, strict=True):
        assert group.heading == f"data, row {sample.row}"
        assert (
            "".join(run.text for run in group.runs if run.styles == ("loss",)).strip()
            == f"Answer {sample.row}"
        )
        assert any("<|im_end|>" in run.text and not run.styles for run in group.runs) == (sample.row == 0)


def test_a_videos_frames_are_read_back_in_order(tmp_path):
    write_video(tmp_path / "a.mp4")
    rows = write_rows(tmp_path / "rows.jsonl", [llava("<video>", "!", video="a.mp4")])
    format_ = {"name": "transformers", "family": "qwen2_vl"}
    (batch,), _ = load(once("conversations", rows, format=format_, videos={"frames": 4}))
    assert [frame_number(pixels) for _, _, pixels in pictures_of(batch)] == [30 * n // 4 for n in range(4)]
    assert len(captions(viz.pictures(batch))) == 8


def test_the_drawn_attention_is_the_dense_masks(tmp_path):
    flex, dense = (
        load(write_mix(tmp_path, packing={"max_tokens": 700, "attention": one}), 1)[0][0]
        for one in ("flex", "dense")
    )
    expected = torch.block_diag(*(mask == 0 for mask in dense.nested_attention_masks)).numpy()
    some = np.arange(0, len(expected), 3)
    for batch in (flex, dense):
        origin = origin_of(batch)
        (sequence,) = origin.format.read_sequences(batch, origin.step.sequences)
        assert np.array_equal(allowed_attention(sequence, some), expected[some][:, some])


@pytest.mark.parametrize("name", ["markup", "unidisc", "qwen2_5_vl"])
def test_the_ready_recipes_have_a_page(demo, name):
    (batch,), _ = load(
        shutil.copytree(ROOT / "pipelines", demo[0] / "pipelines", dirs_exist_ok=True) / f"{name}.yaml", 1
    )
    html = viz.page(batch)
    assert all(title in html for title in ("Packed sequence", "Attention mask", "Pictures", "Decoded text"))
    for group in viz.pictures(batch, 3).groups[:1]:
        source, rebuilt = (np.asarray(tile.image).mean(axis=(0, 1)) for tile in group.tiles[:2])
        assert np.abs(source - rebuilt).max() < 20


def test_a_batch_displays_itself_wherever_it_has_been(tmp_path):
    (batch,), _ = load(write_mix(tmp_path), 1)
    assert "<img" in batch.to(torch.bfloat16)._repr_html_()
    assert len(list(scenes_of(batch))) == np.count_nonzero(batch.img_per_seq_lens)
    for bare in (Batch({"packed_text_ids": batch.packed_text_ids}), pickle.loads(pickle.dumps(batch))):
        assert "packed_text_ids" in bare._repr_html_()
        with pytest.raises(Error, match="as a Loader gave it"):
            viz.page(bare)


@pytest.mark.parametrize("style", ["vggt", "pi3", "mapanything", "cut3r"])
def test_a_views_rasters_are_drawn_beside_it(tmp_path, monkeypatch, style):
    monkeypatch.setitem(LAYOUTS, "wall", wall.LAYOUT)
    recipe = wall.wall_recipe(wall.write_wall(tmp_path / "wall"), format={"name": "views", "style": style})
    recipe["views"] = {"sizes": [[112, 112]], "count": 2, "framing": "centre"}
    (batch,), _ = load(recipe, 1)
    tiles = viz.views(batch).groups[-1].tiles
    assert [tile.caption.partition(":")[0] for tile in tiles[5:]] == wall.RASTERS
    colour, sky, normals = (np.asarray(tiles[index].image, float) for index in (1, 5, 8))
    assert np.abs(sky[:20] - np.add(colour[:20], (255, 0, 255)) / 2).max() < 3
    assert np.array_equal(sky[100:], colour[100:])
    assert np.abs(normals - 127.5 * (wall.NORMAL + 1)).max() < 1


@pytest.mark.parametrize("shift", [0.5, 1.0, 3.0])
def test_covisibility_is_the_share_of_a_wall_that_both_cameras_see(tmp_path, shift):
    """The wall is 2 m away, and each camera sees 2 m of its width."""
    k = [[112, 0, 55.5], [0, 112, 55.5], [0, 0, 1]]
    scene = write_scene(tmp_path, frames=2, depth=np.full((112, 112), 2000, np.uint16), k=np.array(k))
    for number in range(2):
        np.savetxt(scene / f"pose/{number}.txt", np.eye(4) + number * shift * np.eye(4, k=3))
    views = {"size": 112, "aspect": 1, "count": 2, "framing": "centre"}
    (caption,) = captions(viz.covisibility(load(once("scenes", scene, views=views))[0][0]))
    assert int(caption.split(": ")[1].partition("%")[0]) == pytest.approx(max(0, 100 - 50 * shift), abs=6)
