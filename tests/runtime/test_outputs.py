"""Narrower pixels, and outputs that are left out."""

import numpy as np
import pytest
import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator

from dali_mm import RecipeError, build_pipeline
from tests.support.batches import CLIP, IMAGENET, is_same, load, once
from tests.support.files import llava, photo, write_mix, write_rows, write_scene

VIEWS, PICTURES = "packed_dino_image_tensor_list", "packed_vit_images"
GEOMETRY = {"depth": "packed_depths", "mask": "packed_point_masks", "points": "packed_world_points"}


@pytest.mark.parametrize("pixels", ["float16", "bfloat16", "uint8"])
def test_pixels_are_the_floats_rounded(tmp_path, renderer, pixels):
    recipe = write_mix(tmp_path)
    wide, narrow = (
        load(recipe | {"outputs": {"pixels": one}}, 3, **renderer)[0] for one in ("float32", pixels)
    )
    assert {VIEWS, PICTURES} <= {key for batch in wide for key in batch}
    for expected, batch in zip(wide, narrow, strict=True):
        assert list(batch) == list(expected)
        for key, value in expected.items():
            if key not in (VIEWS, PICTURES):
                assert is_same(batch[key], value)
                continue
            assert batch[key].dtype == getattr(torch, pixels)
            if pixels != "uint8":  # DALI rounds a tie to half away from zero, and torch to even.
                torch.testing.assert_close(batch[key], value.to(batch[key].dtype), rtol=1e-3, atol=1e-7)
                assert (batch[key] == value.to(batch[key].dtype)).float().mean() > 0.99
                continue
            mean, std = (IMAGENET if key == VIEWS else CLIP)[..., None]
            levels = 255 * (value.reshape(len(value), 3, -1).numpy() * std + mean)
            assert np.abs(batch[key].reshape(levels.shape).numpy() - levels).max() < 0.501


@pytest.mark.parametrize(
    ("format_", "kind", "key"),
    [
        (
            {"name": "transformers", "family": "qwen2_vl", "always_image": True},
            "conversations",
            "pixel_values",
        ),
        (
            {"name": "nanovlm", "arrangement": "patches", "patch": 7, "patch_budget": 20},
            "conversations",
            "images",
        ),
        ({"name": "padded", "size": 20, "image_tokens": 4}, "markup", "images"),
        ({"name": "tokens", "image": {"size": 20}, "image_length": 4}, "tokens", "img"),
        ("g2vlm", "conversations", PICTURES),
    ],
)
def test_every_format_and_its_filler_has_the_type(tmp_path, renderer, format_, kind, key):
    photo((64, 48)).save(tmp_path / "a.png")
    text = '<img_start>{"path": "a.png"}<img_end>' if kind == "markup" else "A"
    row = llava("?", "!", image="a.png") if kind == "conversations" else {"text": text, "image": "a.png"}
    recipe = once(kind, write_rows(tmp_path / "rows.jsonl", [row]), format=format_, on_error="raise")

    def pixels(rank, **settings):
        found = load(recipe | settings, rank=rank, world_size=2, **renderer)[0][0][key]
        return found[0][0] if isinstance(found, list) else found

    for rank in range(2):
        assert torch.equal(pixels(rank, outputs={"pixels": "bfloat16"}), pixels(rank).bfloat16())


@pytest.mark.parametrize(
    "omit", [["points"], ["depth", "mask"], ["depth", "points"], ["mask"], list(GEOMETRY)]
)
def test_what_is_omitted_changes_nothing_else(tmp_path, renderer, omit):
    recipe = write_mix(tmp_path)
    ((whole,), _), ((batch,), _) = (
        load(recipe | {"outputs": {"omit": one}}, 1, **renderer) for one in ([], omit)
    )
    assert set(whole) - set(batch) == {GEOMETRY[name] for name in omit}
    assert all(is_same(value, whole[key]) for key, value in batch.items())


def test_without_geometry_no_depth_is_read(tmp_path, renderer):
    for path in (write_scene(tmp_path) / "depth").iterdir():
        path.write_bytes(path.read_bytes()[:99])
    recipe = once("scenes", tmp_path, format="views", outputs={"omit": list(GEOMETRY)}, on_error="raise")
    assert set(load(recipe, **renderer)[0][0]) == {"images", "extrinsics", "intrinsics", "ids", "seq_name"}
    with pytest.raises(RecipeError, match="normalise needs"):
        load(recipe | {"format": {"name": "views", "normalise": True}})


def test_a_plain_pipeline_follows(tmp_path):
    recipe = write_mix(tmp_path, images={"size": 56}, outputs={"pixels": "bfloat16", "omit": "points"})
    pipeline = build_pipeline(recipe, device="cpu")
    batch = pipeline.pack(next(DALIGenericIterator(pipeline, pipeline.output_map)))
    (expected,), _ = load(recipe, 1, render="dali")
    assert list(batch) == list(expected)
    assert all(is_same(value, expected[key]) for key, value in batch.items())
