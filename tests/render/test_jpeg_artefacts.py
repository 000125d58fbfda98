"""JPEG artefacts against Pillow's encoder, under both renderers and in the plain pipeline."""

import io
from collections import Counter
from random import Random

import numpy as np
import pytest
import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from PIL import Image
from torchvision.transforms import functional

from dali_mm import build_pipeline
from dali_mm.core.jitter import Adjust
from dali_mm.plan.views.colour import draw_jitter
from dali_mm.recipe.views import ColourOptions
from tests.support.batches import load, once, view_levels
from tests.support.files import photo, write_scene
from tests.support.layouts import REAL_SOURCES

NO_JITTER = {"probability": 0, "grey": 0, "shared": 0}


def compressed(levels, quality):
    file = io.BytesIO()
    Image.fromarray(np.round(levels).astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file), np.float64)


@pytest.fixture
def scene(tmp_path):
    return write_scene(tmp_path, size=(160, 120), colour=photo((160, 120)))


@pytest.mark.parametrize("quality", [1, 20, 60, 99, 100])
def test_chosen_views_are_pillows_jpegs_and_the_others_are_untouched(scene, renderer, quality):
    views = {"size": 70, "count": 12, "aspect": 0.6}  # Neither side is a multiple of JPEG's blocks.
    colour = NO_JITTER | {"jpeg": 0.5, "jpeg_quality": quality}
    (plain,), _ = load(once("scenes", scene, views=views), **renderer)
    (batch,), _ = load(once("scenes", scene, views=views, colour=colour), **renderer)
    outcomes = set()
    for levels, original in zip(view_levels(batch), view_levels(plain), strict=True):
        is_untouched = np.abs(levels - original).max() < 0.01
        outcomes.add(is_untouched)
        if not is_untouched:
            errors = np.abs(levels - compressed(original, quality))
            assert errors.mean() < 1
            if renderer["device"] == "cpu":  # DALI's operator for a GPU only imitates the codec.
                assert errors.max() < 0.01
    assert outcomes == {True, False}
    assert torch.equal(batch.packed_depths, plain.packed_depths)


def test_compression_comes_after_jitter_and_before_blur(scene, renderer):
    colour = NO_JITTER | {"gamma": 0.5, "jpeg": 1, "jpeg_quality": 20, "blur": 1, "blur_sigma": 0.6}
    (plain,), _ = load(once("scenes", scene), **renderer)
    (batch,), _ = load(once("scenes", scene, colour=colour), **renderer)

    def brightened(levels):
        return 255 * (np.round(levels).clip(0) / 255) ** 0.5

    def blurred(levels):
        return (
            functional.gaussian_blur(torch.tensor(levels).permute(2, 0, 1), 5, 0.6).permute(1, 2, 0).numpy()
        )

    levels, original = view_levels(batch)[0], view_levels(plain)[0]
    assert np.abs(levels - blurred(compressed(brightened(original), 20))).mean() < 0.5
    assert np.abs(levels - compressed(blurred(brightened(original)), 20)).mean() > 1
    assert np.abs(levels - blurred(brightened(compressed(original, 20)))).mean() > 1


def test_the_plain_pipeline_compresses_as_the_loader_does(scene):
    recipe = once("scenes", scene, colour={"jpeg": 1, "blur": 0.5, "shared": 0})
    (expected,), _ = load(recipe, render="dali")
    pipeline = build_pipeline(recipe, device="cpu")
    batch = pipeline.pack(next(DALIGenericIterator(pipeline, pipeline.output_map)))
    assert np.array_equal(view_levels(batch), view_levels(expected))


@pytest.mark.parametrize("name", ["7scenes", "hololens/000"])
def test_the_renderers_agree_on_real_frames(shared, renderer, name):
    colour = {"jpeg": 1, "blur": 0.5, "gamma": [0.7, 1.3], "shared": 0}
    views = {"size": 112, "count": 12}
    recipe = once("scenes", shared / "scenes" / name, REAL_SOURCES[name], views=views, colour=colour)
    (batch,), _ = load(recipe, **renderer)
    (other,), _ = load(recipe, render="dali" if renderer["render"] == "host" else "host")
    assert np.abs(view_levels(batch) - view_levels(other)).mean(axis=(1, 2, 3)).max() < 1


def test_the_chance_and_both_ends_of_the_quality_range_are_drawn():
    options, random = ColourOptions(jpeg=0.25, jpeg_quality=(20, 22)), Random(0)
    counts = Counter(dict(draw_jitter(options, random)).get(Adjust.JPEG) for _ in range(3000))
    assert counts.keys() == {None, 20, 21, 22}
    assert counts[None] == pytest.approx(2250, abs=80)
