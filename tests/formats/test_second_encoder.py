"""Pictures and frames come a second time, as views that agree with Pillow and with the model's tokens."""

import io
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

pytest.importorskip("transformers")

from dali_mm import Collator, Loader, RecipeError, build_pipeline
from dali_mm.render.dali.images import ImageGraph
from dali_mm.render.host import decoding
from dali_mm.testing import assert_no_leakage
from dali_mm.viz import views as views_panel
from tests.support.batches import CLIP, assert_identical, load
from tests.support.families import write_model
from tests.support.files import llava, photo, write_rows
from tests.support.models import packed_recipe, tiny_model
from tests.support.spatial import SpatialModel
from tests.support.videos import by_opencv, write_video


def with_encoder(rows, checkpoint, encoder=None, **settings):
    return packed_recipe(
        rows, checkpoint, format={"name": "transformers", "second_encoder": encoder or {}}, **settings
    )


def levels(view):
    return 255 * view.permute(1, 2, 0).numpy()


def assert_close(view, image, box=None):
    expected = image.resize(view.shape[:0:-1], Image.Resampling.BICUBIC, box)
    assert np.abs(levels(view) - np.asarray(expected)).mean() < 1


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_views_leave_the_models_batch_as_it_was(conversations, checkpoints, renderer, family):
    (plain,), _ = load(packed_recipe(conversations, checkpoints[family]), **renderer)
    (batch,), stats = load(with_encoder(conversations, checkpoints[family]), **renderer)
    assert plain.keys() == batch.keys()
    assert all(torch.equal(torch.as_tensor(plain[key]), torch.as_tensor(batch[key])) for key in plain)
    assert tiny_model(checkpoints[family])(**batch).loss.isfinite()
    assert stats["views"] == stats["pictures"] == sum(len(group["images"]) for group in batch.views)
    rows = [
        (batch.samples[group["sample"]].row, group["pictures"].unique().tolist()) for group in batch.views
    ]
    assert sorted(rows) == [(0, [0]), (1, [0]), (3, [0]), (3, [1]), (3, [2])]
    for (row, (picture,)), group in zip(rows, batch.views, strict=True):
        assert "depth" not in group
        if name := {(0, 0): "a.png", (3, 1): "b.png", (3, 2): "a.png"}.get((row, picture)):
            assert_close(group["images"][0], Image.open(conversations.parent / name))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"packing": {"rows": 2, "max_tokens": 256}},
        {"packing": {"strategy": "padded"}},
        {"mode": "generate"},
    ],
)
def test_each_patch_names_the_token_that_holds_its_pixels(conversations, checkpoints, settings):
    arguments = {key: settings[key] for key in settings.keys() & {"mode"}}
    settings = {key: value for key, value in settings.items() if key != "mode"}
    recipe = with_encoder(
        conversations,
        checkpoints["qwen2_vl"],
        {"mean": CLIP[0].tolist(), "std": CLIP[1].tolist()},
        **settings,
    )
    for batch in load(recipe, **arguments)[0]:
        types = batch.mm_token_type_ids.flatten()
        expected = torch.zeros(len(types), 3)
        for number, key in enumerate(("pixel_values", "pixel_values_videos"), 1):
            if key in batch:
                expected[types == number] = batch[key].view(-1, 4, 3, 2 * 14 * 14).mean((1, 3))
        sums, counts = torch.zeros(len(types), 3), torch.zeros(len(types), 1)
        for group in batch.views:
            means = torch.nn.functional.avg_pool2d(group["images"], 14).permute(0, 2, 3, 1).flatten(0, 2)
            sums.index_add_(0, group["tokens"].flatten(), means)
            counts.index_add_(0, group["tokens"].flatten(), torch.ones(len(means), 1))
        assert counts.flatten().tolist() == (4 * types).tolist()
        torch.testing.assert_close(sums / counts.clamp(min=1), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("size", "sides"), [(112, [(84, 112), (112, 56)]), ({"width": 70, "height": 42}, [(42, 70)] * 2)]
)
def test_a_size_of_their_own(tmp_path, checkpoints, renderer, size, sides):
    images = [photo((200, 150)), photo((50, 90), 1)]
    exif = Image.Exif()
    exif[0x0112] = 5
    images[0].save(tmp_path / "0.png")
    images[1].transpose(Image.Transpose.TRANSPOSE).save(
        tmp_path / "1.jpg", exif=exif, quality=100, subsampling=0
    )
    rows = write_rows(tmp_path / "rows.json", [llava("<image><image>", "Two.", image=["0.png", "1.jpg"])])
    (batch,), _ = load(with_encoder(rows, checkpoints["qwen2_vl"], {"size": size}), **renderer)
    views = [view for group in batch.views for view in group["images"]]
    assert [view.shape[1:] for view in views] == sides
    for view, image in zip(views, images, strict=True):
        assert_close(view, image)
    slots = batch.mm_token_type_ids.flatten().nonzero().flatten().tolist()
    assert {token for group in batch.views for token in group["tokens"].flatten().tolist()} <= set(slots)


@pytest.mark.parametrize(
    ("name", "box"),
    [
        ("llava", (18 * 200 / 149, 0, 130 * 200 / 149, 150)),
        ("idefics3", None),
        ("internvl", None),
        ("gemma4", None),
    ],
)
def test_any_model_gets_views_of_what_it_sees(tmp_path, renderer, name, box):
    (image := photo((200, 150))).save(tmp_path / "a.png")
    rows = [llava("<image>?", "A blur.", image="a.png")]
    if takes_video := name in ("internvl", "gemma4"):
        write_video(tmp_path / "a.mp4", 4)
        rows.append(llava("<video>?", "Bars.", video="a.mp4"))
    model = write_model(tmp_path / "model", name)
    recipe = with_encoder(
        write_rows(tmp_path / "rows.json", rows),
        model,
        shuffle=False,
        videos={"frames": 4} if takes_video else {},
    )
    (batch,), _ = load(recipe, **renderer)
    groups = {batch.samples[group["sample"]].row: group for group in batch.views}
    assert groups[0]["images"].shape == (1, 3, 518 if box else 392, 518)
    assert "tokens" not in groups[0]
    assert_close(groups[0]["images"][0], image, box)
    if takes_video:
        for view, frame in zip(groups[1]["images"], by_opencv(tmp_path / "a.mp4")[0], strict=True):
            expected = Image.fromarray(frame).resize(view.shape[:0:-1], Image.Resampling.BICUBIC)
            assert np.abs(levels(view) - np.asarray(expected)).mean() < 3


def test_a_file_is_decoded_once(tmp_path, checkpoints, monkeypatch):
    photo((333, 222)).save(tmp_path / "a.jpg")
    rows = write_rows(tmp_path / "rows.json", [llava("<image>", "One.", image="a.jpg")])
    recipe, decoded = with_encoder(rows, checkpoints["qwen2_vl"], {"size": 280}), []
    decode, inputs = decoding.decode_checked, ImageGraph.inputs

    def counted_inputs(graph, jobs):
        decoded.extend(job.render.image.blob.name for job in jobs)
        return inputs(graph, jobs)

    monkeypatch.setattr(
        decoding,
        "decode_checked",
        lambda name, *rest, **keys: decoded.append(name) or decode(name, *rest, **keys),
    )
    monkeypatch.setattr(ImageGraph, "inputs", counted_inputs)
    for number, render in enumerate(("host", "dali"), 1):
        load(recipe, render=render)
        assert decoded.count(str(tmp_path / "a.jpg")) == number


def test_views_follow_the_pictures_crop_and_jitter(tmp_path, checkpoints, renderer):
    photo((224, 168)).save(tmp_path / "a.png")
    rows = write_rows(tmp_path / "rows.json", [llava("<image>", "One.", image="a.png")])
    recipe = with_encoder(rows, checkpoints["qwen2_vl"])
    recipe["sources"][0] |= {"crop": [0.3, 0.4], "colour": {"probability": 1, "blur": 1}}
    (batch,), _ = load(recipe, **renderer)
    (_, rows, columns), view = batch.image_grid_thw[0].tolist(), batch.views[0]["images"][0]
    patches = batch.pixel_values.view(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[..., 0, :, :]
    picture = patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(14 * rows, 14 * columns, 3).numpy()
    assert np.abs(255 * (picture * CLIP[1] + CLIP[0]) - levels(view)).max() < 1.01


def test_a_spatial_model_keeps_packed_samples_apart(conversations, checkpoints):
    model = SpatialModel(tiny_model(checkpoints["qwen2_vl"]))
    recipe = with_encoder(
        conversations, checkpoints["qwen2_vl"], {"style": "keyword"}, packing={"strategy": "tight"}
    )
    with Loader(recipe, device="cpu", model=model) as loader:
        assert_no_leakage(model, loader)
        model(**next(loader)).loss.backward()
    assert model.encoder.weight.grad.any()


def test_on_several_ranks_every_batch_runs_the_second_encoder(tmp_path, checkpoints):
    rows = write_rows(tmp_path / "rows.json", [llava("Hello", "Hi")])
    recipe = with_encoder(rows, checkpoints["qwen2_vl"], {"style": "keyword"})
    for rank in range(2):
        (batch,), _ = load(recipe, rank=rank, world_size=2)
        (group,) = batch["views"]
        assert (group["sample"], group["images"].shape) == (-1, (1, 3, 28, 28))
        assert (batch.mm_token_type_ids.flatten()[group["tokens"]] == 1).all()


def test_views_travel_with_their_batch(conversations, checkpoints):
    (batch,), _ = load(with_encoder(conversations, checkpoints["qwen2_vl"]))
    assert_identical([pickle.load(io.BytesIO(pickle.dumps(batch)))], [batch])
    cast = batch.to(torch.bfloat16)
    moved = type(batch)(dict(cast)).views[0]
    assert (moved["images"].dtype, moved["tokens"].dtype) == (torch.bfloat16, torch.int64)
    assert len(views_panel(batch).groups) == sum(len(group["images"]) for group in batch.views)


def vggt_view(image):
    """By the rule that VGGT publishes."""
    height = round(image.height * 518 / image.width / 14) * 14
    top = max(0, height - 518) // 2
    return np.asarray(image.resize((518, height), Image.Resampling.BICUBIC))[top : top + 518]


@pytest.mark.parametrize("size", [(640, 480), (300, 500), (1280, 700)])
def test_vg_llms_pictures_are_cut_from_its_views(tmp_path, checkpoints, size):
    write_video(tmp_path / "a.mp4", 110, size=(96, 64), rate=10)
    image = photo(size)
    rows = [
        llava("<image>\nWhat?", "A blur.", image=image),
        llava("Hello", "Hi"),
        llava("<video>\n?", "Bars.", video="a.mp4"),
    ]
    keys = {"format": {"second_encoder": {"style": "vg_llm"}}, "videos": {"fps": 0.5, "frames": [4, 8]}}
    batch = Collator(checkpoints["qwen2_5_vl"], media_root=tmp_path, **keys)(rows)
    assert list(batch) == [
        "input_ids",
        "labels",
        "attention_mask",
        "pixel_values",
        "image_grid_thw",
        "use_cache",
        "images_vggt",
    ]
    (view,), none, frames = batch.images_vggt
    assert np.abs(levels(view) - vggt_view(image)).mean() < 0.5
    (_, rows, columns) = batch.image_grid_thw[0].tolist()
    assert (rows, columns) == (view.shape[1] // 28 * 2, 36)
    patches = batch.pixel_values[: rows * columns].view(rows // 2, 18, 2, 2, 3, 2, 14, 14)[..., 0, :, :]
    picture = patches.permute(0, 2, 5, 1, 3, 6, 4).reshape(14 * rows, 504, 3).numpy()
    assert np.abs(255 * (picture * CLIP[1] + CLIP[0]) - levels(view)[: 14 * rows, :504]).max() < 1.01
    assert (batch.views[0]["tokens"][0, :, 36] == -1).all()
    assert len(none) == 0
    every_frame = by_opencv(tmp_path / "a.mp4")[0]
    for view, index in zip(frames, (0, 21, 43, 65, 87, 109), strict=True):
        assert np.abs(levels(view) - vggt_view(Image.fromarray(every_frame[index]))).mean() < 2


def test_spatial_mllm_gets_a_frame_for_each_frame_of_its_patches(conversations, checkpoints):
    recipe = with_encoder(conversations, checkpoints["qwen2_5_vl"], {"style": "spatial_mllm"})
    for arguments in ({}, {"rank": 0, "world_size": 2}, {"rank": 1, "world_size": 2}):
        for batch in load(recipe, **arguments)[0]:
            assert "attention_mask" in batch
            for key, grids in (("image_tchw", "image_grid_thw"), ("video_tchw", "video_grid_thw")):
                sizes = [(2 * t, 3, 14 * h, 14 * w) for t, h, w in batch.get(grids, torch.empty(0)).tolist()]
                assert [frames.shape for frames in batch.get(key, [])] == sizes


@pytest.mark.parametrize(
    ("encoder", "settings", "message"),
    [
        ({"size": 100}, {}, "multiple of the patch of 14"),
        ({}, {"views": {"size": 224}}, "views.size: .* format.second_encoder"),
        ({"style": "vg_llm", "size": 224}, {}, "size needs style 'beside' or 'keyword'"),
        ({"style": "vg_llm"}, {"images": {"max_pixels": 5000}}, "images.max_pixels: the style vg_llm"),
        ({"style": "spatial_mllm"}, {"packing": {"strategy": "tight"}}, "only padded batches"),
    ],
)
def test_a_key_without_effect_is_refused(conversations, checkpoints, encoder, settings, message):
    with pytest.raises(RecipeError, match=message):
        Loader(with_encoder(conversations, checkpoints["qwen2_5_vl"], encoder, **settings))


def test_a_plain_pipeline_refuses_them(conversations, checkpoints):
    with pytest.raises(RecipeError, match="plain pipeline gives no views"):
        build_pipeline(with_encoder(conversations, checkpoints["qwen2_vl"], images={"size": 56}))
