"""The calls that Pi3's trainer makes on its loaders, and the settings of its three stages."""

import logging
import re
from itertools import islice

import pytest
import torch
import yaml
from accelerate import Accelerator

from dali_mm import Recipe, RecipeError
from dali_mm.compat.pi3 import create_dataloader
from tests.support.files import ROOT, write_scene

TRAIN = {"iters_per_epoch": 3, "base_seed": 666}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    for number in range(657, 664):
        write_scene(folder / f"scene{number:04}_00", frames=9)
    return {"kind": "scenes", "path": folder, "dataset": "ScanNet"}


@pytest.fixture
def recipe(source):
    return {
        "format": {"name": "views", "style": "pi3"},
        "packing": {"max_images": 8},
        "views": {"size": 28, "aspect": 1, "count": [2, 4]},
        "sources": [source | {"holdout": 3}],
    }


def loader_of(recipe, mode="train", train=None, **options):
    return create_dataloader(
        {"recipe": recipe, "train": TRAIN | (train or {})}, mode, device="cpu", **options
    )


def images(loader):
    return [torch.stack([view["img"] for view in views], dim=1).tolist() for views in loader]


def scenes(loader):
    return [label for views in loader for label in views[0]["label"]]


def epoch(loader, number, base_seed=666):
    loader.dataset.set_epoch(number, base_seed=base_seed)
    return images(loader)


def test_a_batch_is_the_list_of_views_and_an_epoch_has_the_configured_length(recipe):
    loader = loader_of(recipe)
    batches = list(loader)
    assert len(loader) == len(batches) == 3
    assert all(type(views) is list and set(views[0]["dataset"]) == {"ScanNet"} for views in batches)
    assert Accelerator(cpu=True).prepare(loader) is loader
    # Pi3 would call _set_resolutions on either of these.
    assert not hasattr(loader.dataset, "dataset")
    assert not hasattr(loader.dataset, "datasets")


def test_an_epoch_depends_only_on_its_number_and_the_seeds(recipe):
    loader = loader_of(recipe)
    first, second = epoch(loader, 0), epoch(loader, 1)
    assert first != second
    assert epoch(loader_of(recipe), 1) == second
    assert epoch(loader, 0, base_seed=667) not in (first, second)
    assert epoch(loader_of(recipe | {"seed": 1}), 0) not in (first, second)


def test_validation_gives_eight_views_of_each_held_out_scene_every_time(recipe):
    validation = loader_of(recipe, "test")
    held_out = scenes(validation)
    assert len(validation) == len(set(held_out)) == 3
    assert {(len(views), *views[0]["img"].shape) for views in validation} == {(8, 1, 3, 28, 28)}
    first = images(validation)
    list(islice(validation, 1))
    assert images(validation) == first
    trained = set(scenes(loader_of(recipe, train={"iters_per_epoch": 8})))
    assert len(trained) == 4
    assert not trained & set(held_out)


def test_validation_is_518_by_336_when_the_training_size_varies(recipe):
    recipe["views"] = {"area": [700, 3000], "aspect": [0.5, 2], "count": 2}
    assert next(iter(loader_of(recipe, "test")))[0]["img"].shape[2:] == (336, 518)


def test_a_test_recipe_is_evaluated_as_it_is_written(recipe, source):
    test_recipe = recipe | {
        "views": {"size": 42, "count": 3},
        "sources": [source | {"scenes": "scene066[1-9]*"}],
    }
    validation = create_dataloader({"recipe": recipe, "test_recipe": test_recipe}, "test", device="cpu")
    assert sorted(scenes(validation)) == ["scene0661_00", "scene0662_00", "scene0663_00"]
    assert {(len(views), views[0]["img"].shape[3]) for views in validation} == {(3, 42)}


def test_the_manuals_patterns_split_scannet_after_scene_660(tmp_path, recipe):
    numbers = [0, 66, 599, 600, 659, 660, 661, 669, 670, 699, 700, 806]
    for number in numbers:
        write_scene(tmp_path / f"scene{number:04}_01", frames=2)
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/3d-trainers.md").read_text(), re.DOTALL)[:2]
    chosen = []
    for block in blocks:
        source = yaml.safe_load(block)["sources"][0] | {"path": tmp_path}
        chosen.append(
            sorted(int(name[5:9]) for name in scenes(loader_of(recipe | {"sources": [source]}, "test")))
        )
    assert chosen == [numbers[:6], numbers[6:]]


def test_a_rank_without_a_scene_gets_valid_depth(recipe):
    (filler,) = loader_of(recipe, "test", rank=3, world_size=4)
    assert all(view["valid_mask"].any() for view in filler)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "views"}, "style: pi3"),
        ({"format": "g2vlm"}, "style: pi3"),
        ({"epochs": 2}, "epochs: the trainer counts"),
        ({"fillers": "blank"}, "fillers"),
        ({"outputs": {"pixels": "uint8"}}, "outputs.pixels"),
    ],
)
def test_recipes_that_pi3_cannot_train_on_are_refused(recipe, change, message):
    with pytest.raises(RecipeError, match=message):
        loader_of(recipe | change)


def test_a_configuration_that_lacks_something_is_refused(recipe):
    with pytest.raises(RecipeError, match=r"\+recipe="):
        loader_of(None)
    with pytest.raises(RecipeError, match="iters_per_epoch"):
        loader_of(recipe, train={"iters_per_epoch": -1})
    with pytest.raises(RecipeError, match="'val'"):
        loader_of(recipe, "val")


def test_the_layout_names_the_dataset_and_a_missing_holdout_is_reported(recipe, source, caplog):
    recipe["sources"] = [{"kind": "scenes", "path": source["path"]}]
    assert next(iter(loader_of(recipe)))[0]["dataset"][0] == "ScanNet"
    loader_of(recipe, "test")
    assert "validation reads the training scenes" in caplog.text


STAGES = {
    1: {"image_num_range": [2, 24], "max_img_per_gpu": 64, "resolution": [[224, 224]]},
    2: {"image_num_range": [2, 24], "max_img_per_gpu": 24, "pixel_count_range": [100000, 255000]},
    3: {"image_num_range": [2, 24], "max_img_per_gpu": 48, "pixel_count_range": [100000, 255000]},
}


@pytest.mark.parametrize("configured", STAGES)
@pytest.mark.parametrize("stage", STAGES)
def test_only_the_recipe_of_another_stage_is_reported(stage, configured, caplog):
    recipe = Recipe.load(ROOT / f"pipelines/pi3_stage{stage}.yaml")
    with caplog.at_level(logging.WARNING):
        loader_of(recipe, train=STAGES[configured])
    assert bool(caplog.records) == (stage != configured)
