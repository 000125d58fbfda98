"""Crops and colour jitter of conversations' pictures, against Pillow, torchvision and the batch's pixels."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional
from transformers import AutoTokenizer

from dali_mm import InferenceProcessor, Loader, viz
from dali_mm.core.jitter import Adjust
from tests.support.batches import assert_identical, assert_resumes, load, once, picture_levels, texts
from tests.support.families import write_model
from tests.support.files import llava, photo, write_rows
from tests.support.templates import topics
from tests.support.videos import write_video

BOX = [250, 60, 370, 150]
_ADJUSTMENTS = {
    Adjust.BRIGHTNESS: functional.adjust_brightness,
    Adjust.CONTRAST: functional.adjust_contrast,
    Adjust.SATURATION: functional.adjust_saturation,
    Adjust.HUE: functional.adjust_hue,
    Adjust.GREY: lambda image, _: functional.rgb_to_grayscale(image, 3),
}


def recipe_of(folder, rows, source, **settings):
    return once("conversations", write_rows(folder / "rows.json", rows), source, views={}, **settings)


@pytest.fixture
def folder(tmp_path):
    picture = Image.new("RGB", (400, 280))
    picture.paste("red", BOX)
    picture.save(tmp_path / "box.png")
    photo((300, 200)).save(tmp_path / "a.png")
    return tmp_path


@pytest.mark.parametrize(("name", "orientation"), [("b.png", 1), ("b.jpg", 1), ("b.jpg", 6), ("b.jpg", 2)])
def test_pixels_are_pillows_crop_with_torchvisions_jitter(tmp_path, renderer, name, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    photo((420, 300)).save(tmp_path / name, exif=exif, quality=95)
    source = {"crop": [0.3, 0.8], "colour": {"probability": 1}}
    recipe = recipe_of(
        tmp_path, [llava("<image>", "A", image=name)] * 4, source, images={"max_pixels": 30_000}
    )
    (batch,), _ = load(recipe, **renderer)
    upright, boxes = ImageOps.exif_transpose(Image.open(tmp_path / name)), set()
    for render, levels in zip(batch._origin.step.renders, picture_levels(batch), strict=True):
        (left, top, _), (width, height) = render.image.crop, render.image.size
        assert 0.3 <= width * height / (420 * 300) < 0.81
        boxes.add(box := (left, top, left + width, top + height))
        expected = functional.to_image(upright.resize(levels.shape[1::-1], Image.BICUBIC, box)) / 255
        assert len(render.image.jitter) >= 4
        for kind, value in render.image.jitter:
            expected = _ADJUSTMENTS[kind](expected, value)
        assert np.abs(255 * expected.permute(1, 2, 0).numpy() - levels).mean() < 1
    assert len(boxes) == 4


def red_box(levels):
    rows, columns = np.nonzero(levels[..., 0] > 128)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / np.tile(
        levels.shape[1::-1], 2
    )


@pytest.mark.parametrize("unit", ["objects", "pixels", "thousandths", "fractions"])
def test_a_box_follows_the_crop_and_is_never_lost(folder, checkpoints, unit):
    scale = {"thousandths": 1000 / np.array([400, 280] * 2), "fractions": 1 / np.array([400, 280] * 2)}
    row = llava("<image>Where?", str((BOX * scale.get(unit, np.ones(4))).round(4).tolist()), image="box.png")
    if unit == "objects":
        row = llava("<image>Where?", "<bbox>", image="box.png", objects={"bbox": [BOX]})
    source, model = (
        {"crop": [0.05, 0.6]} | ({} if unit == "objects" else {"coordinates": unit}),
        checkpoints["qwen2_vl"],
    )
    settings = {
        "format": "transformers",
        "tokenizer": str(model),
        "packing": {"strategy": "padded", "rows": 1},
    }
    batches, stats = load(recipe_of(folder, [row] * 16, source, **settings))
    words, found = AutoTokenizer.from_pretrained(model), set()
    for batch in batches:
        numbers = re.findall(r"\d+", words.decode(batch.labels[batch.labels > 0]))
        patches = {"packed_image_grid_thw": batch.image_grid_thw, "packed_vit_images": batch.pixel_values}
        (levels,) = picture_levels(type(batch)(patches))
        assert np.array(numbers, float) / 1000 == pytest.approx(red_box(levels), abs=0.015)
        width, height = batch._origin.step.renders[0].image.size
        assert np.mean(levels[..., 0] > 128) * width * height == pytest.approx(120 * 90, rel=0.04)
        found.add(tuple(numbers))
    assert (len(found) > 12, topics(stats)) == (True, [])


def test_a_model_that_crops_again_still_sees_the_whole_box(folder):
    row = llava("<image>Where?", "<bbox>", image="box.png", objects={"bbox": [[70, 100, 330, 120]]})
    settings = {"format": "transformers", "tokenizer": str(write_model(folder / "model", "llava"))}
    batches, stats = load(recipe_of(folder, [row] * 12, {"crop": [0.2, 0.9]}, **settings))
    assert (sum(len(batch.samples) for batch in batches), topics(stats)) == (12, [])


def test_coordinates_of_an_unknown_unit_keep_their_picture_whole(folder):
    rows = [llava("<image>Where?", str(BOX), image="box.png")]
    batches, stats = load(recipe_of(folder, rows, {"crop": 0.5}))
    assert_identical(batches, load(recipe_of(folder, rows, {}))[0])
    assert str(BOX) in texts(batches[0])[0]
    assert "picture not cropped" in topics(stats)


@pytest.mark.parametrize("name", ["smolvlm", "gemma4"])
def test_tiles_and_learnt_models_get_the_augmented_picture(folder, name, renderer):
    settings = {"format": "transformers", "tokenizer": str(write_model(folder / "model", name))}
    source = {"crop": 0.5, "colour": {"probability": 0, "grey": 1}}
    (batch,), _ = load(
        recipe_of(folder, [llava("<image>", "A", image="a.png")], source, **settings), **renderer
    )
    image = batch._origin.step.renders[0].image
    box = (*image.crop[:2], *np.add(image.crop[:2], image.size).tolist())
    Image.open(folder / "a.png").crop(box).convert("L").save(folder / "b.png")
    (plain,), _ = load(recipe_of(folder, [llava("<image>", "A", image="b.png")], {}, **settings), **renderer)
    assert torch.equal(batch.input_ids, plain.input_ids)
    assert (batch.pixel_values - plain.pixel_values).abs().mean() < 1.5 / 255
    assert "data:image" in viz.page(batch)


def test_a_videos_frames_share_one_jitter(folder, checkpoints):
    write_video(folder / "a.mp4", 20)
    settings = {"format": "transformers", "tokenizer": str(checkpoints["qwen2_vl"])}
    rows = [llava("<video>", "A", video="a.mp4")]
    (batch,), _ = load(recipe_of(folder, rows, {"colour": {"probability": 1, "shared": 0}}, **settings))
    assert len({render.image.jitter for render in batch._origin.step.renders}) == 1
    (plain,), _ = load(recipe_of(folder, rows, {}, **settings))
    assert (batch.pixel_values_videos - plain.pixel_values_videos).abs().mean() > 0.05


def test_it_resumes_counts_and_spares_evaluation_and_prompts(folder, checkpoints, renderer):
    rows, source = [llava("<image>", "A", image="a.png")] * 9, {"crop": [0.2, 1], "colour": {}}
    settings = {
        "format": "transformers",
        "tokenizer": str(checkpoints["qwen2_vl"]),
        "packing": {"max_tokens": 150},
    }
    recipe, plain = (recipe_of(folder, rows, keys, **settings, epochs=2) for keys in (source, {}))
    assert_resumes(recipe, 4, **renderer)
    with Loader(recipe, rank=0, world_size=2, **renderer) as loader:
        assert len(loader) == len(list(loader))
        state = json.loads(json.dumps(loader.state_dict()))
    with (
        Loader(plain, rank=0, world_size=2) as loader,
        pytest.raises(Exception, match=r"colour.*crop|crop.*colour"),
    ):
        loader.load_state_dict(state)
    assert_identical(load(recipe, mode="eval")[0], load(plain, mode="eval")[0])
    assert_identical(*([InferenceProcessor(one)(llava("<image>", image="a.png"))] for one in (recipe, plain)))
