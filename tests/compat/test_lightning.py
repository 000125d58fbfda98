"""Lightning fits, validates and resumes on a ``Loader``."""

import numpy as np
import pytest
import torch

from dali_mm import Loader, RecipeError
from tests.support.batches import load
from tests.support.files import llava
from tests.support.models import mean_over_labels, packed_recipe, tiny_model, uneven_recipe
from tests.support.trainers import assert_trained_on_the_mean_over_labels, fit_lightning, steps_by_hand

lightning = pytest.importorskip("lightning")

AFTER_EACH_BATCH = {"every_n_train_steps": 1}
AFTER_VALIDATION = {"save_on_train_epoch_end": False}
AFTER_THE_EPOCH = {"save_on_train_epoch_end": True}


@pytest.fixture
def recipe(tmp_path, checkpoints):
    recipe = uneven_recipe(tmp_path, checkpoints["qwen2_vl"], packing={"max_tokens": 400})
    recipe["sources"][0] |= {"holdout": 5, "holdout_groups": False}
    return recipe


def test_every_epoch_is_whole_and_validation_weighs_by_labels(tmp_path, recipe):
    report = fit_lightning(recipe, tmp_path, {"max_epochs": 3})
    with Loader(recipe, device="cpu") as loader:
        loops = [[[sample[1:3] for sample in batch.samples] for batch in loader] for _ in range(3)]
    assert report["batches"] == [(epoch, batch) for epoch in range(3) for batch in loops[epoch]]
    model = tiny_model(recipe["tokenizer"])
    model.load_state_dict(report["weights"])
    assert len(report["val_loss"]) == 3
    expected = mean_over_labels(model, load(recipe, mode="eval")[0]).item()
    assert report["val_loss"][-1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("steps_per_epoch", [None, 2])
@pytest.mark.parametrize(
    ("checkpoint", "options"),
    [  # Lightning resumes in another way from each of these.
        (AFTER_EACH_BATCH, {"max_epochs": 2}),
        (AFTER_VALIDATION, {"max_epochs": 2, "val_check_interval": 1}),
        (AFTER_THE_EPOCH, {"max_epochs": 2}),
        (AFTER_THE_EPOCH, {"max_steps": 5, "limit_val_batches": 0}),
    ],
)
def test_it_resumes_inside_an_epoch_and_at_its_end(tmp_path, recipe, checkpoint, options, steps_per_epoch):
    steps = steps_per_epoch or len(load(recipe)[0])
    recipe["epochs"] = None if steps_per_epoch else 1
    whole = fit_lightning(recipe, tmp_path, options, checkpoint, steps_per_epoch=steps_per_epoch)
    for step in [steps] if checkpoint is AFTER_THE_EPOCH else [steps - 1, steps]:
        rest = fit_lightning(recipe, None, options, None, tmp_path / f"step={step}.ckpt", steps_per_epoch)
        assert rest["batches"] == whole["batches"][step:] != []
        torch.testing.assert_close(rest["weights"], whole["weights"], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"epochs": None}, {}, "give the Loader steps_per_epoch"),
        ({}, {"rank": 0, "world_size": 2}, "rank 0 of 2, but the process is rank 0 of 1"),
        ({}, {"mode": "eval"}, 'this Loader has mode="eval"'),
    ],
)
def test_a_loader_that_would_train_wrongly_is_refused(recipe, settings, arguments, message):
    from lightning.pytorch.demos import BoringModel

    from dali_mm.compat.lightning import LoaderCallback

    trainer = lightning.Trainer(barebones=True, max_steps=1, limit_val_batches=0, callbacks=LoaderCallback())
    with Loader(recipe | settings, **arguments) as loader, pytest.raises(RecipeError, match=message):
        trainer.fit(BoringModel(), loader)


def test_accumulated_batches_give_the_mean_over_their_labels_and_resume(tmp_path, checkpoints):
    recipe, options = (
        uneven_recipe(tmp_path, checkpoints["qwen2_vl"]),
        {"max_epochs": 1, "accumulate_grad_batches": 4},
    )
    whole = fit_lightning(recipe, tmp_path, options, AFTER_EACH_BATCH)
    assert_trained_on_the_mean_over_labels(whole, recipe, steps_by_hand(recipe, 4))
    rest = fit_lightning(recipe, None, options, None, tmp_path / "step=1.ckpt")
    assert rest["batches"] == whole["batches"][4:]
    torch.testing.assert_close(rest["weights"], whole["weights"], rtol=0, atol=0)


def test_a_batch_keeps_its_attributes_in_bfloat16(recipe):
    report = fit_lightning(recipe, None, {"max_epochs": 1, "precision": "bf16-true"})
    assert report["attributes"] == [(False, len(batch.samples)) for batch in load(recipe)[0]]


def test_epochs_of_different_lengths_are_whole_and_resume(tmp_path, checkpoints):
    rows = [llava("?", "word " * (5 + 17 * row % 60)) for row in range(12)]
    recipe = packed_recipe(
        rows,
        checkpoints["qwen2_vl"],
        packing={"max_tokens": 420, "strategy": "balanced", "window": 1, "spare_bags": 1},
    )
    with Loader(recipe, device="cpu") as loader:
        loops = [[[sample[1:3] for sample in batch.samples] for batch in loader] for _ in range(4)]
    lengths = [*map(len, loops)]
    assert np.diff(lengths).min() < 0 < np.diff(lengths).max()
    options = {"max_epochs": 4, "limit_val_batches": 0}
    whole = fit_lightning(recipe, tmp_path, options, AFTER_EACH_BATCH)
    assert whole["batches"] == [(epoch, batch) for epoch in range(4) for batch in loops[epoch]]
    for step in [*np.cumsum(lengths)[:3].tolist(), sum(lengths[:2]) - 1]:
        rest = fit_lightning(recipe, None, options, None, tmp_path / f"step={step}.ckpt")
        assert rest["batches"] == whole["batches"][step:]
