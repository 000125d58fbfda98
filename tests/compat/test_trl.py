"""TRL's ``SFTTrainer`` trains, evaluates and resumes on a ``Loader``."""

from functools import partial

import pytest

from dali_mm import Loader, RecipeError
from tests.support.batches import load
from tests.support.models import FAMILIES, cross_entropy, mean_over_labels, tiny_model, uneven_recipe
from tests.support.trainers import (
    assert_trained_on_the_mean_over_labels,
    logged,
    run_trainer,
    sft_trainer,
    steps_by_hand,
)

trl = pytest.importorskip("trl")
ACCUMULATE = {"gradient_accumulation_steps": 3}


@pytest.fixture
def recipe(tmp_path, checkpoints):
    return uneven_recipe(tmp_path, checkpoints["qwen3_vl"])


def dynamic_loss(logits, labels):
    losses = cross_entropy(logits, labels)
    return losses * (-losses).exp().detach()


def entropy(logits, labels):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_the_mean_over_labels(tmp_path, checkpoints, family):
    recipe = uneven_recipe(tmp_path, checkpoints[family])
    report = run_trainer(recipe, tmp_path, ACCUMULATE, sft_trainer)
    assert_trained_on_the_mean_over_labels(report, recipe, steps_by_hand(recipe, 3))


@pytest.mark.filterwarnings("ignore:`label_smoothing_factor` is deprecated")
@pytest.mark.parametrize(
    ("option", "per_label"),
    [
        ({"loss_type": "dft"}, dynamic_loss),
        ({"label_smoothing_factor": 0.2}, partial(cross_entropy, label_smoothing=0.2)),
    ],
)
def test_its_other_losses_are_means_over_labels_too(tmp_path, recipe, option, per_label):
    report = run_trainer(recipe, tmp_path, ACCUMULATE | option, sft_trainer)
    assert_trained_on_the_mean_over_labels(report, recipe, steps_by_hand(recipe, 3), per_label)


def test_it_evaluates_counts_tokens_and_resumes(tmp_path, recipe):
    recipe["sources"][0] |= {"holdout": 5, "holdout_groups": False}
    arguments = {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}
    arguments |= {"save_strategy": "steps", "save_steps": 2}
    whole = run_trainer(recipe, tmp_path / "a", arguments, sft_trainer)
    model, held_out = tiny_model(recipe["tokenizer"]), load(recipe, mode="eval")[0]
    assert logged(whole, "eval_loss")[0] == pytest.approx(mean_over_labels(model, held_out).item(), rel=1e-5)
    expected = mean_over_labels(model, held_out, entropy).item()
    if not trl.__version__.startswith("0."):  # Those versions take the entropy of all tokens.
        assert logged(whole, "eval_entropy")[0] == pytest.approx(expected, rel=1e-5)
    assert logged(whole, "num_tokens")[-1] == sum(batch.input_ids.numel() for batch in load(recipe)[0])

    arguments["eval_on_start"] = False
    rest = run_trainer(recipe, tmp_path / "b", arguments, sft_trainer, resume=tmp_path / "a/checkpoint-2")
    assert rest["inputs"] == whole["inputs"][2:] != []
    assert logged(rest, "loss") == logged(whole, "loss")
    assert logged(rest, "eval_loss") == logged(whole, "eval_loss")


def test_options_that_would_make_batches_are_reported_or_refused(tmp_path, recipe, caplog):
    build = partial(sft_trainer, tiny_model(recipe["tokenizer"]), tmp_path)
    with Loader(recipe) as loader:
        build({"packing": True, "assistant_only_loss": True, "max_length": None}, train_dataset=loader)
        assert "no effect: packing, assistant_only_loss" in caplog.text
        with pytest.raises(RecipeError, match="formatting_func: cannot be used with a Loader"):
            build({}, train_dataset=loader, formatting_func=str)
        with pytest.raises(RecipeError, match=r"eval_dataset: must be a dali_mm\.Loader, not list"):
            build({}, train_dataset=loader, eval_dataset=[{"text": "Hello"}])
