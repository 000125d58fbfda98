"""Every model family against its own processor and a tiny random model."""

import json
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from dali_mm import Loader
from dali_mm.testing import assert_no_leakage
from dali_mm.viz.pixels import pictures_of
from tests.support.batches import assert_identical, load
from tests.support.families import MODELS, WITHOUT_VIDEO, by_processor, write_awkward_rows, write_model
from tests.support.files import llava, write_rows
from tests.support.flash import use_flash_stand_in
from tests.support.models import packed_recipe, tiny_model

TOKEN_KEYS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
PACKING_KEYS = {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_awkward_rows(tmp_path_factory.mktemp("rows"))


class Case:
    """A checkpoint, its model, and what its processor makes of each row."""

    def __init__(self, name, folder, rows):
        self.name, self.folder, self.rows = name, write_model(folder, name), rows
        self.model, self.processor = tiny_model(folder), AutoProcessor.from_pretrained(folder)
        self.alone = cache(self._alone)

    def _alone(self, row, is_prompt=False):
        return by_processor(
            self.processor, self.rows, json.loads(self.rows.read_text())[row], is_prompt=is_prompt
        )

    def recipe(self, **settings):
        return packed_recipe(self.rows, self.folder) | settings

    def pictures(self, inputs, key):
        """A view of the pixels of each picture, video or tile, without padding."""
        values = inputs[key]
        if values.ndim == 2:
            grids = inputs["video_grid_thw" if "video" in key else "image_grid_thw"]
            return list(values.split(grids.prod(1).tolist()))
        if "image_sizes" in inputs and values.ndim == 4:
            sizes = inputs["image_sizes"].tolist()
            return [
                picture[:, :height, :width] for picture, (height, width) in zip(values, sizes, strict=True)
            ]
        return [tile for tile in values.flatten(0, -4) if tile.any()]


@pytest.fixture(scope="module", params=MODELS)
def case(request, tmp_path_factory, rows):
    return Case(request.param, tmp_path_factory.mktemp("model"), rows)


def sample_tokens(batch, key):
    """The entry's values for each real sample."""
    if "attention_mask" in batch:
        return [row[mask == 1] for row, mask in zip(batch[key], batch.attention_mask, strict=True)]
    indexes = batch.position_ids.reshape(-1, batch.input_ids.numel())[0]
    lengths = np.diff([*(indexes == 0).nonzero()[:, 0], len(indexes)]).tolist()
    pairs = zip(batch[key].flatten(0, 1).split(lengths), batch.labels.flatten().split(lengths), strict=True)
    return [values for values, labels in pairs if (labels != -100).any()]


def assert_equals_processor(case, batch, alone):
    keys, grey_level = set().union(*alone), 1 / 255 / max(case.processor.image_processor.image_std)
    assert batch.keys() - PACKING_KEYS - {"labels", "use_cache"} | {"attention_mask"} == keys
    for key in keys & batch.keys() - {"attention_mask", "pixel_attention_mask"}:
        expected = [inputs for inputs in alone if key in inputs]
        if key in TOKEN_KEYS:
            assert [ids.tolist() for ids in sample_tokens(batch, key)] == [
                one[key][0].tolist() for one in expected
            ]
        elif key.startswith("pixel"):
            theirs = [picture for inputs in expected for picture in case.pictures(inputs, key)]
            ours = case.pictures(batch, key)
            assert [picture.shape for picture in ours] == [picture.shape for picture in theirs]
            errors = iter(
                [(one - other).abs().mean() / grey_level for one, other in zip(ours, theirs, strict=True)]
            )
            for inputs in expected:
                assert np.mean([next(errors) for _ in case.pictures(inputs, key)]) < 1, key
        else:
            assert torch.equal(
                batch[key], torch.cat([inputs[key] for inputs in expected]).to(batch[key].dtype)
            )


def assert_logits_equal_those_alone(case, batch, alone):
    """The samples are run as the processor gives them, but with our pixels, so that only batching differs."""
    ours = {key: iter(case.pictures(batch, key)) for key in batch if key.startswith("pixel_values")}
    with torch.no_grad():
        batch["logits"] = case.model(**batch).logits
        for logits, original in zip(sample_tokens(batch, "logits"), alone, strict=True):
            inputs = {key: value.clone() for key, value in original.items()}
            for key in ours.keys() & inputs.keys():
                for picture in case.pictures(inputs, key):
                    picture.copy_(next(ours[key]))
            torch.testing.assert_close(logits, case.model(**inputs).logits[0], atol=1e-4, rtol=0)


def as_in_a_mixed_batch(case, inputs):
    """Beside pictures, GLM-4V gets each group of frames as a picture."""
    if not case.name.startswith("glm") or "video_grid_thw" not in inputs:
        return inputs
    ((groups, rows, columns),) = inputs["video_grid_thw"].tolist()
    return {key: inputs[key] for key in ("input_ids", "attention_mask")} | {
        "mm_token_type_ids": inputs["mm_token_type_ids"].clamp(max=1),
        "pixel_values": inputs["pixel_values_videos"],
        "image_grid_thw": torch.tensor([[1, rows, columns]] * groups),
    }


def test_ids_pixels_and_logits_are_those_of_the_processor(case, renderer):
    (batch,), stats = load(case.recipe(), **renderer)
    assert stats["skipped"] == ({"unsupported": 2} if case.name in WITHOUT_VIDEO else {})
    assert ("attention_mask" in batch) == (case.name in ("qwen3_5", "qwen4", "gemma3"))
    alone = [as_in_a_mixed_batch(case, case.alone(sample.row)) for sample in batch.samples]
    assert_equals_processor(case, batch, alone)
    assert_logits_equal_those_alone(case, batch, alone)


@pytest.mark.parametrize("side", ["right", "left"])
def test_padded_batches_are_those_of_the_processor_too(case, side):
    prompts = {"format": {"name": "transformers", "generate": True}}
    with Loader(case.recipe(**prompts if side == "left" else {"packing": {"strategy": "padded"}})) as loader:
        assert_no_leakage(case.model, loader, batches=1)
        batch = max(loader, key=lambda batch: len(batch.samples)).to("cpu")
    assert batch.attention_mask[:, 0 if side == "right" else -1].all()
    assert not batch.attention_mask.all()
    alone = [as_in_a_mixed_batch(case, case.alone(sample.row, side == "left")) for sample in batch.samples]
    assert_equals_processor(case, batch, alone)
    if "pixel_attention_mask" in batch:
        assert torch.equal(batch.pixel_attention_mask.all((2, 3)), batch.pixel_values.flatten(2).any(2))
    assert_logits_equal_those_alone(case, batch, alone)


def test_blank_pictures_change_no_loss_and_previews_pass_over_them(case, tmp_path):
    Image.new("RGB", (150, 150), (200, 40, 90)).save(tmp_path / "a.png")
    rows = [llava("?" * 150, "!"), llava("?" * 150, "Yes", image="a.png"), llava("?" * 151, "No")]
    recipe = packed_recipe(write_rows(tmp_path / "rows.json", rows), case.folder)
    recipe["packing"] = {"max_tokens": 400, "rows": 3}
    (plain,), _ = load(recipe)
    with Loader(recipe | {"format": {"name": "transformers", "always_image": True}}, device="cpu") as loader:
        batch = next(loader)
    with torch.no_grad():
        torch.testing.assert_close(case.model(**batch).loss, case.model(**plain).loss)
    pictures = [pixels for _, _, pixels in pictures_of(batch)]
    assert pictures
    for pixels in pictures:
        assert np.abs(pixels[len(pixels) // 2, pixels.shape[1] // 2] - np.array([200, 40, 90])).max() <= 1


def test_a_filler_has_no_loss_and_reaches_the_vision_encoder(case, tmp_path):
    rows = write_rows(tmp_path / "rows.json", [llava("?", "!")])
    (filler,), _ = load(packed_recipe(rows, case.folder), rank=1, world_size=2)
    loss = case.model(**filler).loss
    first = next(value for name, value in case.model.named_parameters() if "patch" in name and "vis" in name)
    (gradient,) = torch.autograd.grad(loss, first)
    assert (loss, gradient.abs().sum()) == (0, 0)


@pytest.mark.parametrize(
    "packing",
    [{}, {"max_tokens": 700, "rows": 2}, {"strategy": "padded"}],
    ids=["default", "two sequences", "padded"],
)
def test_logits_under_flash_attention_are_those_of_the_samples_alone(case, packing):
    batch = max(load(case.recipe(packing=packing))[0], key=lambda batch: len(batch.samples))
    alone = [as_in_a_mixed_batch(case, case.alone(sample.row)) for sample in batch.samples]
    with use_flash_stand_in(case.model) as calls, torch.no_grad():
        if case.name == "qwen4":  # Its indexed attention takes only SDPA, whoever makes the batch.
            return
        if case.name == "gemma3":  # Its pictures' tokens attend both ways, whoever makes the batch.
            for inputs in (batch, case.alone(0)):
                with pytest.raises(ValueError, match="Flash Attention cannot"):
                    case.model(**inputs)
            return
        under_flash = case.model(**batch).logits
    assert "varlen" in calls or batch.attention_mask.all()
    assert_logits_equal_those_alone(case, batch, alone)
    is_real = batch.get("attention_mask", torch.ones_like(batch.input_ids)) == 1
    torch.testing.assert_close(under_flash[is_real], batch["logits"][is_real], atol=1e-4, rtol=0)


@pytest.mark.parametrize("packing", [{}, {"strategy": "padded"}], ids=["default", "padded"])
def test_on_several_ranks_every_batch_runs_the_same_modules_and_keeps_its_loss(case, packing):
    """DDP needs a gradient for the same weights on all ranks, and FSDP the same calls of modules too."""
    rows, text, picture, video = json.loads(case.rows.read_text()), 6, 0, 9
    mixes = [[text], [text, picture]] + [[video], [video, text, picture]] * (case.name not in WITHOUT_VIDEO)
    names = {module: name for name, module in case.model.named_modules() if "rotary" not in name}
    calls, runs = [], set()
    hooks = [
        module.register_forward_pre_hook(lambda module, _: calls.append(names[module]))
        for module in names
        if list(module.parameters(recurse=False)) and not isinstance(module, torch.nn.Embedding)
    ]
    for mix in mixes:
        path = write_rows(case.rows.with_name(f"{case.name} {mix}.json"), [rows[row] for row in mix])
        recipe = packed_recipe(path, case.folder, packing=packing, shuffle=False)
        (on_one_rank,), _ = load(recipe)
        write_rows(path, [rows[row] for row in mix * 2])
        with Loader(recipe, device="cpu", rank=0, world_size=2) as loader:
            batch = next(loader)
        if len(mix) > 1:
            assert_no_leakage(case.model, [batch])
            assert pictures_of(batch)
        calls.clear()
        loss = case.model(**batch).loss
        gradients = torch.autograd.grad(loss, list(case.model.parameters()), allow_unused=True)
        runs.add((tuple(calls), tuple(gradient is None for gradient in gradients)))
        torch.testing.assert_close(loss, case.model(**on_one_rank).loss)
    (filler,), _ = load(recipe, rank=8, world_size=9)
    calls.clear()
    case.model(**filler)
    for hook in hooks:
        hook.remove()
    assert [modules for modules, _ in runs] == [tuple(calls)]


def test_a_batch_that_the_helper_collates_before_its_pixels_exist_is_the_same(case, helped):
    rows = json.loads(case.rows.read_text())
    mixes = [[row for row in rows if "video" not in row]] + [rows] * (case.name not in WITHOUT_VIDEO)
    recipes = [
        packed_recipe(write_rows(case.rows.with_name(f"{case.name} {len(mix)}.json"), mix * 2), case.folder)
        for mix in mixes
    ]
    expected = [load(recipe, render="dali", rank=0, world_size=2)[0] for recipe in recipes]
    steps = helped()
    for recipe, batches in zip(recipes, expected, strict=True):
        assert_identical(load(recipe, render="dali", rank=0, world_size=2)[0], batches)
    assert steps.count(0) == len(mixes)
