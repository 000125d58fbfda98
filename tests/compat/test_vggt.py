"""The calls that VGGT's trainer makes on its datasets and their loaders."""

from itertools import islice

import pytest
import torch

from dali_mm import RecipeError
from dali_mm.compat.vggt import DynamicTorchDataset
from tests.support.batches import assert_identical
from tests.support.files import write_scene

TRAINING = {"training": True, "repeat_batch": False}
VALIDATION = {"training": False}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for number in range(7):
        write_scene(folder / f"room{number}")
    return {
        "format": "views",
        "packing": {"max_images": 4},
        "views": {"size": 28, "count": 2},
        "sources": [{"kind": "scenes", "path": folder, "holdout": 3}],
    }


def first_batches(dataset, epoch, count=2):
    return list(islice(dataset.get_loader(epoch=epoch), count))


def test_an_epoch_depends_only_on_its_number_and_the_seed_that_the_trainer_assigns(recipe):
    dataset = DynamicTorchDataset(recipe, TRAINING, num_workers=8, shuffle=True, pin_memory=False, dataset={})
    assert len(dataset.get_loader(epoch=0)) == 1_000_000
    first, second = first_batches(dataset, 0), first_batches(dataset, 1)
    assert not torch.equal(first[0]["images"], second[0]["images"])
    assert_identical(first_batches(DynamicTorchDataset(recipe, TRAINING), 1), second)
    dataset.seed = 7
    assert not torch.equal(first_batches(dataset, 0)[0]["images"], first[0]["images"])


def test_validation_starts_again_after_it_was_left_early(recipe):
    dataset = DynamicTorchDataset(recipe, VALIDATION)
    whole = list(dataset.get_loader(epoch=0))
    assert len(dataset.get_loader(epoch=0)) == len(whole) == 2
    assert sum(len(batch["seq_name"]) for batch in whole) == 3
    first_batches(dataset, 1, count=1)
    assert_identical(list(dataset.get_loader(epoch=2)), whole)


@pytest.mark.parametrize(("views", "parts", "order"), [(4, 2, [0, 0]), (2, 3, [0, 1, 0]), (2, 2, [0, 1])])
def test_each_accumulation_step_gets_a_scene(recipe, views, parts, order):
    recipe = recipe | {"views": {"size": 28, "count": views}}
    plain = first_batches(DynamicTorchDataset(recipe, TRAINING, accum_steps=1), 0)[0]
    batch = first_batches(DynamicTorchDataset(recipe, TRAINING, accum_steps=parts), 0)[0]
    assert batch["seq_name"] == [plain["seq_name"][index] for index in order]
    for key in plain.keys() - {"seq_name"}:
        assert torch.equal(batch[key], torch.stack([plain[key][index] for index in order])), key


def test_batches_for_a_gpu_must_need_no_more_processing(recipe):
    with pytest.raises(RecipeError, match=r"format\.normalise"):
        DynamicTorchDataset(recipe, TRAINING, device="cuda")
    normalised = recipe | {"format": {"name": "views", "normalise": True}}
    with pytest.raises(RecipeError, match="repeat_batch"):
        DynamicTorchDataset(normalised, TRAINING | {"repeat_batch": True}, device="cuda")


def test_unknown_arguments_are_refused_and_overruled_ones_are_reported(recipe, caplog):
    with pytest.raises(RecipeError, match="did you mean 'accum_steps'"):
        DynamicTorchDataset(recipe, TRAINING, accum_step=2)
    DynamicTorchDataset(recipe, TRAINING | {"img_size": 28, "img_nums": [2, 2]}, max_img_per_gpu=4)
    assert not caplog.records
    DynamicTorchDataset(recipe, TRAINING, max_img_per_gpu=48)
    assert "max_img_per_gpu is 48, but the recipe decides and gives 4" in caplog.text
