"""The loss and gradient under ``TrainerMixin`` are those of plain torch's mean over all labels."""

from functools import partial

import pytest
import torch
import transformers

from dali_mm import DataError, Loader, RecipeError
from tests.support.batches import load
from tests.support.files import llava, write_rows
from tests.support.models import (
    FAMILIES,
    cross_entropy,
    label_count,
    mean_over_labels,
    packed_recipe,
    tiny_model,
    uneven_recipe,
)
from tests.support.trainers import (
    Trainer,
    assert_trained_on_the_mean_over_labels,
    logged,
    plain_trainer,
    run_trainer,
    steps_by_hand,
)

ACCUMULATE = {"gradient_accumulation_steps": 3}


@pytest.fixture
def recipe(tmp_path, checkpoints):
    return uneven_recipe(tmp_path, checkpoints["qwen3_vl"])


@pytest.mark.parametrize("family", FAMILIES)
def test_accumulated_batches_weigh_by_their_labels(tmp_path, checkpoints, family):
    recipe = uneven_recipe(tmp_path, checkpoints[family])
    steps = steps_by_hand(recipe, 3)
    assert any(max(map(label_count, step)) > 20 * min(map(label_count, step)) for step in steps)
    assert 1 < len(steps[-1]) < 3
    assert_trained_on_the_mean_over_labels(run_trainer(recipe, tmp_path, ACCUMULATE), recipe, steps)


def test_label_smoothing_predicts_the_next_token(tmp_path, recipe):
    report = run_trainer(recipe, tmp_path, ACCUMULATE | {"label_smoothing_factor": 0.2})
    smoothed = partial(cross_entropy, label_smoothing=0.2)
    assert_trained_on_the_mean_over_labels(report, recipe, steps_by_hand(recipe, 3), smoothed)


def squared(logits, labels):
    return cross_entropy(logits, labels) ** 2


def squared_losses(outputs, labels):
    logits, labels = outputs.logits[:, :-1], labels[:, 1:]
    return squared(logits[labels != -100], labels[labels != -100])


class IgnoresTheCount(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        losses = squared_losses(model(**inputs), labels)
        return losses.sum() / len(losses)


def divides_by_the_count(outputs, labels, num_items_in_batch):
    return squared_losses(outputs, labels).sum() / num_items_in_batch


@pytest.mark.parametrize(
    "options", [{"trainer_class": IgnoresTheCount}, {"compute_loss_func": divides_by_the_count}]
)
def test_a_users_loss_is_weighted_too(tmp_path, recipe, options):
    report = run_trainer(recipe, tmp_path, ACCUMULATE, **options)
    assert_trained_on_the_mean_over_labels(report, recipe, steps_by_hand(recipe, 3), squared)


@pytest.mark.parametrize("fillers", ["blank", "repeat"])
def test_a_filler_leaves_the_weights_alone_under_a_loss_that_needs_labels(tmp_path, recipe, fillers):
    model = tiny_model(recipe["tokenizer"])
    with Loader(recipe | {"fillers": fillers}, device="cpu", rank=29, world_size=30) as loader:
        output = plain_trainer(model, tmp_path, {}, IgnoresTheCount, train_dataset=loader).train()
    assert (output.global_step, output.training_loss) == (1, 0)
    torch.testing.assert_close(
        model.state_dict(), tiny_model(recipe["tokenizer"]).state_dict(), rtol=0, atol=0
    )


def test_evaluation_weighs_by_labels_for_each_of_several_loaders(tmp_path, recipe, conversations):
    recipes = {"uneven": recipe, "media": packed_recipe(conversations, recipe["tokenizer"])}
    model = tiny_model(recipe["tokenizer"])
    with Loader(recipe, mode="eval") as uneven, Loader(recipes["media"], mode="eval") as media:
        trainer = plain_trainer(model, tmp_path, {}, eval_dataset={"uneven": uneven, "media": media})
        metrics, again = trainer.evaluate(), trainer.evaluate(uneven, metric_key_prefix="test")
    for name in recipes:
        expected = mean_over_labels(model, load(recipes[name], mode="eval")[0]).item()
        assert metrics[f"eval_{name}_loss"] == pytest.approx(expected, rel=1e-5)
    assert again["test_loss"] == metrics["eval_uneven_loss"]


def test_evaluation_leaves_training_alone_and_finds_the_best_model(tmp_path, recipe):
    recipe["sources"][0] |= {"holdout": 4, "holdout_groups": False}
    arguments = {"learning_rate": 1.0}  # So high that the last model is not the best.
    undisturbed = run_trainer(recipe, tmp_path, arguments)
    arguments |= {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    with Loader(recipe) as loader, Loader(recipe, mode="eval") as held_out:
        trainer = plain_trainer(
            tiny_model(recipe["tokenizer"]),
            tmp_path,
            arguments | {"load_best_model_at_end": True},
            train_dataset=loader,
            eval_dataset=held_out,
        )
        trainer.train()
        report = {"log": trainer.state.log_history}
        assert logged(report, "loss") == logged(undisturbed, "loss")
        losses = logged(report, "eval_loss")
        assert trainer.evaluate()["eval_loss"] == min(losses) < losses[-1]


def test_an_ordinary_eval_dataset_is_left_to_trainer(tmp_path, recipe):
    rows = [{"input_ids": torch.arange(10, 20), "labels": torch.arange(10, 20)}] * 3
    model = tiny_model(recipe["tokenizer"])
    losses = [
        plain_trainer(model, tmp_path, {}, trainer_class).evaluate(rows)["eval_loss"]
        for trainer_class in (Trainer, transformers.Trainer)
    ]
    assert losses[0] == losses[1]


def test_what_cannot_be_evaluated_is_refused(tmp_path, recipe):
    build = partial(plain_trainer, tiny_model(recipe["tokenizer"]), tmp_path)
    with Loader(recipe) as training, Loader(recipe, mode="eval") as held_out:
        with pytest.raises(RecipeError, match="eval_dataset: this Loader gives training batches"):
            build({}, train_dataset=training, eval_dataset={"a": held_out, "b": training}).train()
        with pytest.raises(RecipeError, match="eval_dataset: this Loader gives training batches"):
            build({}).evaluate(training)
        with pytest.raises(RecipeError, match='train_dataset: this Loader has mode="eval"'):
            build({}, train_dataset=held_out).train()
        with pytest.raises(RecipeError, match=r"predict\(\) cannot take a Loader"):
            build({}).predict(held_out)
        with pytest.raises(RecipeError, match="batch_eval_metrics: cannot be used"):
            build({"batch_eval_metrics": True}, compute_metrics=lambda _, compute_result: {}).evaluate(
                held_out
            )
    one_row = packed_recipe(write_rows(tmp_path / "one.json", [llava("?", "!")]), recipe["tokenizer"])
    with (
        Loader(one_row, mode="eval", rank=0, world_size=2) as first,
        Loader(one_row, mode="eval", rank=1, world_size=2) as second,
    ):
        only_fillers = first if next(iter(first)).is_filler else second
        with pytest.raises(DataError, match="none of its batches has a label"):
            build({}).evaluate(only_fillers)
