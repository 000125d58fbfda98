"""Pixels against Pillow, torchvision and Qwen2-VL's processor."""

from itertools import permutations

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torchvision.transforms import functional

from dali_mm.core.jitter import Adjust
from tests.support.batches import CLIP, load, once, picture_levels, view_levels
from tests.support.cameras import source_coordinates
from tests.support.files import intrinsics, llava, photo, write_mix, write_rows, write_scene
from tests.support.models import needs_new_transformers

TORCHVISION = {
    Adjust.BRIGHTNESS: functional.adjust_brightness,
    Adjust.CONTRAST: functional.adjust_contrast,
    Adjust.SATURATION: functional.adjust_saturation,
    Adjust.HUE: functional.adjust_hue,
    Adjust.GREY: lambda image, _: functional.rgb_to_grayscale(image, 3),
}


def by_pillow(image, batch, view):
    at = source_coordinates(batch, view, intrinsics(image.size)) + 0.5
    step = at[1, 1] - at[0, 0]
    box = np.clip([*(at[0, 0] - step / 2), *(at[-1, -1] + step / 2)], 0, image.size * 2)
    return image.resize(at.shape[1::-1], Image.LANCZOS if step[0] > 1 else Image.BICUBIC, tuple(box))


@pytest.mark.parametrize("framing", ["pi3", "vggt", "centre"])
@pytest.mark.parametrize("source", [(320, 240), (64, 48)], ids=["shrunk", "enlarged"])
def test_views_are_resized_as_pillow_does(tmp_path, renderer, framing, source):
    image = photo(source)
    scene = write_scene(tmp_path, size=source, colour=image)
    (batch,), _ = load(once("scenes", scene, views={"size": 84, "count": 4, "framing": framing}), **renderer)
    for view, levels in enumerate(view_levels(batch)):
        assert np.abs(levels - by_pillow(image, batch, view)).mean() < 0.5


def test_jitter_in_every_order_is_torchvisions(tmp_path, renderer, monkeypatch):
    random = np.random.default_rng(0)
    jitters = [
        (),
        ((Adjust.GREY, 0.0),),
        ((Adjust.HUE, 0.5),),
        ((Adjust.HUE, -0.4),),
        ((Adjust.CONTRAST, 0.0),),
    ]
    for index, order in enumerate(permutations(list(Adjust)[:4])):
        steps = [
            (a, random.uniform(-0.1, 0.1) if a is Adjust.HUE else random.uniform(0.5, 1.5)) for a in order
        ]
        jitters.append((*steps, *[(Adjust.GREY, 0.0)] * (index % 8 == 0)))
    draws = iter(jitters)
    monkeypatch.setattr("dali_mm.plan.views.sample.draw_jitter", lambda *_, **__: next(draws))
    image, views = photo((160, 120)), {"size": 56, "count": len(jitters)}
    scene = write_scene(tmp_path, size=image.size, colour=image)
    (plain,), _ = load(once("scenes", scene, views=views), **renderer)
    (batch,), _ = load(once("scenes", scene, views=views, colour={"shared": 0}), **renderer)

    def jittered(levels, jitter):
        pixels = torch.tensor(np.round(levels) / 255, dtype=torch.float32).permute(2, 0, 1)
        for adjust, value in jitter:
            pixels = TORCHVISION[adjust](pixels, value)
        return 255 * pixels.permute(1, 2, 0).numpy()

    for view, (levels, jitter) in enumerate(zip(view_levels(batch), jitters, strict=True)):
        assert np.abs(levels - jittered(view_levels(plain)[view], jitter)).max() < 0.02, jitter
        assert np.abs(levels - jittered(np.asarray(by_pillow(image, batch, view)), jitter)).mean() < 1, jitter


@needs_new_transformers
@pytest.mark.parametrize("images", [{}, {"max_pixels": 20000}])
def test_patches_are_those_of_qwens_processor(tmp_path, renderer, images):
    pictures = [
        photo(size, index) for index, size in enumerate([(300, 200), (56, 84), (9, 13), (333, 41), (1, 1)])
    ]
    for index, picture in enumerate(pictures):
        picture.save(tmp_path / f"{index}.png")
    rows = write_rows(
        tmp_path / "rows.json", [llava("?", "!", image=[f"{i}.png" for i in range(len(pictures))])]
    )
    (batch,), _ = load(once("conversations", rows, images=images), **renderer)
    limits = {"shortest_edge": 3136, "longest_edge": images.get("max_pixels", 1003520)}
    expected = transformers.Qwen2VLImageProcessorPil(size=limits)(images=pictures, return_tensors="pt")
    assert torch.equal(batch.packed_image_grid_thw, expected["image_grid_thw"])
    errors = (batch.packed_vit_images - expected["pixel_values"]).abs() * 255 * CLIP[1].max()
    for error in errors.split(batch.packed_image_grid_thw.prod(1).tolist()):
        assert error.mean() < 1
    assert np.abs(picture_levels(batch)[1] - pictures[1]).max() < 1e-3  # This one needs no resizing.


def test_the_renderers_agree(tmp_path, renderer):
    recipe = write_mix(tmp_path)
    for batch, other in zip(load(recipe, 8, **renderer)[0], load(recipe, 8, render="dali")[0], strict=True):
        assert batch.samples == other.samples
        for key, value in batch.items():
            if key in ("packed_dino_image_tensor_list", "packed_vit_images"):
                assert (value - other[key]).abs().mean() * 255 * 0.28 < 1
            elif key == "packed_world_points":
                assert ((value - other[key]).norm(dim=-1) <= 1e-4 * batch.packed_depths).all()
            else:
                assert torch.equal(value, other[key]) if torch.is_tensor(value) else value == other[key]


@pytest.mark.parametrize(("sigma", "gamma"), [(0.1, 1), (0.7, 1), (2.5, 1), (0, 0.6), (0, 1.7), (1, 0.8)])
def test_blur_and_gamma_are_torchvisions(tmp_path, renderer, monkeypatch, sigma, gamma):
    jitter = (*[(Adjust.BLUR, sigma)] * bool(sigma), (Adjust.GAMMA, gamma), (Adjust.CONTRAST, 1.2))
    draws = iter([jitter, ()])
    monkeypatch.setattr("dali_mm.plan.views.sample.draw_jitter", lambda *_, **__: next(draws))
    image = photo((160, 120))
    scene, colour = write_scene(tmp_path, size=image.size, colour=image), {"shared": 0, "gamma": 2, "blur": 1}
    (batch,), _ = load(once("scenes", scene, colour=colour), **renderer)
    pixels = functional.to_tensor(by_pillow(image, batch, 0))
    if sigma:
        pixels = functional.gaussian_blur(pixels, 2 * int(np.ceil(3 * sigma)) + 1, sigma)
    expected = functional.adjust_contrast(functional.adjust_gamma(pixels, gamma), 1.2)
    assert np.abs(view_levels(batch)[0] - 255 * expected.permute(1, 2, 0).numpy()).mean() < 0.6
    assert np.abs(view_levels(batch)[1] - by_pillow(image, batch, 1)).mean() < 0.5
