import json
import math
import subprocess
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from dali_mm import RecipeError
from dali_mm.compat.unidisc import get_dataloaders
from tests.support import models
from tests.support.batches import assert_identical
from tests.support.files import write_rows
from tests.support.ranks import torchrun
from tests.support.stores import write_store

ROOT = Path(__file__).parents[2]
TEXT_LENGTH, IMAGE_LENGTH, SHIFT = 8, 4, 1000
RAW = {"text_length": TEXT_LENGTH, "image": {"size": 8}, "image_length": IMAGE_LENGTH}


def configuration(recipe, *, length=TEXT_LENGTH + IMAGE_LENGTH, shifts_raw=True, image_model=True, **data):
    """The keys of UniDisc's configuration that the adapter reads."""
    usual = {"img_token_shift": SHIFT, "use_weighted_tensordict_sampler": True, "require_sample_ids": False}
    return SimpleNamespace(
        data=SimpleNamespace(recipe=recipe, **usual | data),
        model=SimpleNamespace(length=length, image_model=image_model),
        loader=SimpleNamespace(batch_size=3, eval_batch_size=2),
        trainer=SimpleNamespace(force_shift_raw_image_batches=shifts_raw),
    )


def loaders(recipe, tokenizer=None, **settings):
    return get_dataloaders(configuration(recipe, **settings), tokenizer, device="cpu")


def recipe_of(*paths, holdout=None, **format_):
    sources = [{"kind": "tokens", "path": str(path)} for path in paths]
    if holdout:
        sources[0]["holdout"] = holdout
    return {"tokenizer": "bytes", "format": {"name": "tokens", **format_}, "sources": sources}


def rows_of(batches):
    return [sample.row for batch in batches for sample in batch.samples]


@pytest.fixture
def store(tmp_path):
    """Every code of row n is n."""
    return write_store(
        tmp_path / "store",
        txt_input_ids=np.full((20, TEXT_LENGTH), 7),
        txt_attention_mask=np.ones((20, TEXT_LENGTH), bool),
        img_input_ids=np.arange(20).repeat(IMAGE_LENGTH).reshape(20, -1),
    )


@pytest.fixture
def captions(tmp_path):
    """Row n is a text alone if n is a multiple of 3, and otherwise has a picture of grey level 10 n."""
    rows = []
    for row in range(12):
        Image.new("RGB", (12, 8), (10 * row,) * 3).save(tmp_path / f"{row}.png")
        rows.append({"text": "a", "image": f"{row}.png"} if row % 3 else {"text": "a"})
    write_rows(tmp_path / "captions.jsonl", rows)
    return tmp_path / "captions.jsonl"


def test_the_loaders_have_what_unidisc_reads(store):
    tokenizer = models.tokenizer()
    train, valid = loaders(recipe_of(store, holdout=5, img_token_shift=1), tokenizer)
    assert train.tokenizer is valid.tokenizer is tokenizer
    assert (len(train.dataset), len(train), len(valid.dataset), len(valid)) == (15, 5, 5, 3)
    epochs = [list(train), list(train)]
    assert [len(epoch) for epoch in epochs] == [5, 5]
    assert rows_of(epochs[0]) != rows_of(epochs[1])
    assert len(set(rows_of(epochs[0]))) == 15

    batch = epochs[0][0]
    assert isinstance(batch, dict)
    assert batch["input_ids"].shape == (3, TEXT_LENGTH + IMAGE_LENGTH)
    assert len(set(batch["input_ids"][:, -1].tolist())) == 3
    assert set(batch["input_ids"][:, -1].tolist()) <= set(range(SHIFT, SHIFT + 20))


def test_validation_starts_again_after_unidisc_takes_an_example_batch(store):
    train, valid = loaders(recipe_of(store, holdout=5))
    first = list(valid)
    assert_identical([next(iter(valid))], first[:1])
    assert_identical(list(valid), first)
    codes = [torch.cat([batch["input_ids"][:, -1] for batch in part]).tolist() for part in (first, train)]
    assert sorted(codes[0] + codes[1]) == list(range(SHIFT, SHIFT + 20))


def test_validation_may_have_its_own_recipe(store, captions):
    config = configuration(recipe_of(store), valid_recipe=recipe_of(captions, **RAW))
    train, valid = get_dataloaders(config, None, skip_train=True, device="cpu")
    assert train is None
    assert rows_of(valid) == list(range(12))


def test_the_sampler_state_resumes_exactly(store, tmp_path):
    train, _ = loaders(recipe_of(store))
    list(islice(train, 2))
    torch.save(train.sampler.state_dict(), tmp_path / "sampler.bin")
    expected = list(islice(train, 3))

    resumed, _ = loaders(recipe_of(store))
    resumed.sampler.load_state_dict(torch.load(tmp_path / "sampler.bin", weights_only=True))
    assert resumed.sampler.state_dict() == torch.load(tmp_path / "sampler.bin", weights_only=True)
    assert_identical(list(islice(resumed, 3)), expected)
    with pytest.raises(RecipeError, match="UniDisc's own sampler"):
        resumed.sampler.load_state_dict({"counts": {}, "generator": torch.zeros(2)})


@pytest.mark.slow
def test_the_first_ranks_state_resumes_every_rank(store, tmp_path):
    recipe = recipe_of(store) | {"epochs": 1}
    recipe["sources"][0]["limit"] = 19
    (tmp_path / "config.json").write_text(json.dumps(configuration(recipe), default=vars))
    subprocess.run(torchrun(2, "-m", "tests.support.unidisc_ranks", tmp_path), cwd=ROOT, check=True)
    reports = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for report in reports:
        assert len(report["whole"]) == math.ceil(10 / 3)
        assert report["resumed"] == report["whole"][2:]
        assert all(batch["modalities"] == [0, 1] for batch in report["whole"])
    batches = [batch for report in reports for batch in report["whole"]]
    assert sorted(row for batch in batches for row in batch["rows"]) == list(range(19))
    assert sum(batch["is_filler"] for batch in batches) == 1


@pytest.mark.parametrize("pack", [False, True])
def test_img_holds_one_picture_for_each_run_of_empty_slots(captions, pack):
    train, _ = loaders(recipe_of(captions, pack=pack, **RAW), length=16, require_sample_ids=pack)
    batches = list(train)
    assert any(row % 3 == 0 for row in rows_of(batches))
    for batch in batches:
        expected = [10 * row for row in rows_of([batch]) if row % 3]
        assert (batch["input_ids"] == -1).sum() == IMAGE_LENGTH * len(expected)
        assert [round(255 * picture.mean().item()) for picture in batch.get("img", [])] == expected


def test_a_batch_of_stored_codes_has_no_img(store):
    train, _ = loaders(recipe_of(store, **RAW))
    assert "img" not in next(iter(train))


def test_stored_codes_beside_raw_pictures_are_refused(store, captions):
    train, _ = loaders(recipe_of(store, captions, **RAW))
    with pytest.raises(RecipeError, match="stored codes and raw pictures in one batch"):
        list(train)


@pytest.mark.parametrize(
    ("format_", "settings", "message"),
    [
        ({"pack": True}, {}, "format.pack: .*require_sample_ids"),
        (RAW, {"shifts_raw": False}, "force_shift_raw_image_batches=true"),
        ({"name": "nanovlm"}, {}, "reads the format 'tokens', not 'nanovlm'"),
        ({}, {"image_model": False}, "model.image_model"),
        ({}, {"length": 0}, "packing: max_tokens"),
    ],
)
def test_settings_that_unidisc_cannot_train_on_are_refused(store, format_, settings, message):
    with pytest.raises(RecipeError, match=message):
        loaders(recipe_of(store, **format_), **settings)


def test_a_missing_recipe_is_refused():
    with pytest.raises(RecipeError, match=r"\+data.recipe="):
        loaders(None)


def test_a_configuration_that_saves_no_sampler_is_reported(store, caplog):
    loaders(recipe_of(store, holdout=2), use_weighted_tensordict_sampler=False)
    assert "starts again at the first batch" in caplog.text


@pytest.mark.parametrize(("name", "text_length"), [("unidisc", 128), ("unidisc_store", 64)])
def test_the_ready_recipes_put_the_image_where_unidisc_expects_it(demo, name, text_length):
    recipe = demo[0] / "unidisc-recipes" / f"{name}.yaml"
    recipe.parent.mkdir(exist_ok=True)
    recipe.write_text((ROOT / "pipelines" / recipe.name).read_text())
    for loader in loaders(recipe, length=text_length + 256):
        batch = next(iter(loader))
        assert (batch["modality"] == torch.tensor([0] * text_length + [1] * 256)).all()
        codes = batch["input_ids"][:, text_length:]
        assert (codes == -1).all() if "img" in batch else (codes >= SHIFT).all()
