import math
from types import SimpleNamespace

import pytest
import torch
import transformers

from dali_mm import Loader, RecipeError
from dali_mm.testing import assert_no_leakage
from tests.support.batches import load
from tests.support.files import llava, write_rows
from tests.support.models import FAMILIES, HAS_NEW_TRANSFORMERS, packed_recipe, tiny_model
from tests.support.trainers import Trainer, plain_trainer, run_trainer


def train(recipe, out, resume=None, ranks=None, strict=True, **arguments):
    """What the model was given, and the losses."""
    model, given = tiny_model(recipe["tokenizer"]), []
    model.register_forward_pre_hook(
        lambda _, __, inputs: given.append(inputs) if model.training else None, with_kwargs=True
    )
    settings = {"use_cpu": True, "save_steps": 1, "logging_steps": 1, "logging_nan_inf_filter": False}
    with Loader(recipe, device="cpu", **ranks or {}) as loader:
        trainer = Trainer(
            model, transformers.TrainingArguments(out, **settings | arguments), train_dataset=loader
        )
        trainer.train(resume_from_checkpoint=resume, strict=strict)
    return given, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.fixture
def recipe(tmp_path, checkpoints):
    rows = write_rows(tmp_path / "rows.json", [llava("?" * row, f"It is {row}") for row in range(1, 26)])
    return packed_recipe(rows, checkpoints["qwen2_vl"], packing={"max_tokens": 200})


@pytest.mark.parametrize("family", FAMILIES)
def test_batches_reach_the_model_whole_once_and_without_leaks(tmp_path, checkpoints, conversations, family):
    recipe = packed_recipe(conversations, checkpoints[family], packing={"max_tokens": 300})
    given, _ = train(recipe, tmp_path)
    for inputs, batch in zip(given, load(recipe)[0], strict=True):
        assert all(
            torch.equal(inputs[k], v) if torch.is_tensor(v) else inputs[k] == v for k, v in batch.items()
        )
    if HAS_NEW_TRANSFORMERS or family != "qwen2_5_vl":  # Older versions round the times of a video alone.
        assert_no_leakage(tiny_model(checkpoints[family]), given)


@pytest.mark.parametrize("length", [{}, {"max_steps": 5}], ids=["finite", "endless"])
def test_it_resumes_under_gradient_accumulation(tmp_path, recipe, length):
    recipe["epochs"] = None if length else 1
    whole, losses = train(recipe, tmp_path / "a", gradient_accumulation_steps=2, **length)
    rest, again = train(
        recipe, tmp_path / "b", str(tmp_path / "a/checkpoint-2"), gradient_accumulation_steps=2, **length
    )
    assert [one["input_ids"].tolist() for one in rest] == [one["input_ids"].tolist() for one in whole[4:]]
    assert rest
    assert again == losses
    saved = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "a/checkpoint-2", output_loading_info=True
    )
    assert not saved[1]["missing_keys"]


def test_a_checkpoint_without_the_loaders_state_is_named(tmp_path, recipe):
    train(recipe, tmp_path / "a", max_steps=1)
    (tmp_path / "a/checkpoint-1/dali_mm_loader.json").unlink()
    with pytest.raises(RecipeError, match=r"dali_mm_loader\.json: no such file; set ignore_data_skip"):
        train(recipe, tmp_path / "a", True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_of_fillers_is_not_nan(tmp_path, recipe, checkpoints, family):
    recipe["tokenizer"] = checkpoints[family]
    assert train(recipe, tmp_path, ranks={"rank": 29, "world_size": 30})[1] == [0]


@pytest.mark.parametrize(("before", "after"), [(1, 4), (2, 1)])
def test_no_batch_is_lost_when_a_resume_changes_the_accumulation(tmp_path, recipe, before, after):
    whole, _ = train(recipe, tmp_path / "a", gradient_accumulation_steps=before)
    rest, _ = train(
        recipe, tmp_path / "b", str(tmp_path / "a/checkpoint-2"), gradient_accumulation_steps=after
    )
    assert [one["input_ids"].tolist() for one in rest] == [
        one["input_ids"].tolist() for one in whole[2 * before :]
    ]
    assert rest


def test_more_steps_than_the_epochs_hold_are_refused(tmp_path, recipe):
    with pytest.raises(RecipeError, match="max_steps: the recipe's `epochs` last"):
        train(recipe, tmp_path, max_steps=99)


@pytest.mark.parametrize(("saved_at", "accumulation"), [(1, 2), (2, 2), (2, 1), (1, 3)])
def test_epochs_of_steps_per_epoch_go_on_through_the_data_and_resume(
    tmp_path, recipe, saved_at, accumulation
):
    """An epoch of three batches is a step of two and a step of one, until the accumulation changes."""
    recipe["epochs"] = None
    expected = [batch.input_ids.tolist() for batch in load(recipe, 12)[0]]
    arguments = {
        "num_train_epochs": 3,
        "gradient_accumulation_steps": 2,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    assert run_trainer(recipe, tmp_path / "a", arguments, steps_per_epoch=3)["inputs"] == expected[:9]
    arguments["gradient_accumulation_steps"] = accumulation
    rest = run_trainer(
        recipe, tmp_path / "b", arguments, resume=tmp_path / f"a/checkpoint-{saved_at}", steps_per_epoch=3
    )
    assert len(rest["inputs"]) >= 6
    assert rest["inputs"] == expected[saved_at + 1 :][: len(rest["inputs"])]
    assert len(rest["gradients"]) == 3 * math.ceil(3 / accumulation) - saved_at


def test_a_changed_recipe_resumes_only_without_strict(tmp_path, recipe, caplog):
    before, _ = train(recipe, tmp_path / "a", max_steps=2)
    recipe["packing"]["max_tokens"] = 400
    with pytest.raises(RecipeError, match="strict=False"):
        train(recipe, tmp_path / "a", True)
    after, _ = train(recipe, tmp_path / "a", True, strict=False, gradient_accumulation_steps=2)
    assert "400" in caplog.text
    given, expected = (
        torch.cat([one["position_ids"][0, 0] for one in run]) for run in (before + after, load(recipe)[0])
    )
    assert torch.equal(given.bincount(), expected.bincount())  # So the samples have the same lengths.


@pytest.mark.parametrize(("mode", "cause"), [("eval", "for evaluation"), ("generate", "no labels")])
def test_only_a_loader_for_training_is_trained_on(tmp_path, recipe, mode, cause):
    with pytest.raises(RecipeError, match=f"train_dataset: .*{cause}"):
        train(recipe, tmp_path, ranks={"mode": mode})


def test_the_epoch_strategy_acts_after_each_of_the_recipes_epochs(tmp_path, recipe):
    class Epochs(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, **_):
            events.append("begin")

        def on_epoch_end(self, args, state, control, **_):
            events.append(state.epoch)

    recipe, events = recipe | {"epochs": 3}, []
    arguments = {"save_strategy": "epoch", "eval_strategy": "epoch", "gradient_accumulation_steps": 2}
    build = lambda *given, callbacks, **options: plain_trainer(*given, callbacks=[Epochs()], **options)  # noqa: E731
    whole = run_trainer(recipe, tmp_path / "a", arguments | {"num_train_epochs": 3}, build)
    assert whole["inputs"] == [batch.input_ids.tolist() for batch in load(recipe)[0]]
    steps = math.ceil(len(whole["inputs"]) / 2)
    ends = [math.ceil(steps * epoch / 3) for epoch in (1, 2, 3)]
    assert {folder.name for folder in (tmp_path / "a").iterdir()} == {f"checkpoint-{end}" for end in ends}
    evaluated = [(entry["epoch"], entry["step"]) for entry in whole["log"] if "eval_loss" in entry]
    assert evaluated == list(zip((1, 2, 3), ends, strict=True))
    assert events == ["begin", 1, "begin", 2, "begin", 3]
    rest = run_trainer(recipe, tmp_path / "b", arguments, resume=tmp_path / f"a/checkpoint-{ends[0]}")
    assert rest["inputs"] == whole["inputs"][2 * ends[0] :]
    assert {folder.name for folder in (tmp_path / "b").iterdir()} == {f"checkpoint-{end}" for end in ends[1:]}


@pytest.mark.parametrize("size", ["cp_size", "sp_size"])
def test_context_and_sequence_parallelism_are_refused(tmp_path, recipe, monkeypatch, size):
    with Loader(recipe, device="cpu") as loader:
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
        trainer = Trainer(tiny_model(recipe["tokenizer"]), arguments, train_dataset=loader)
        monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", SimpleNamespace(**{size: 2}))
        with pytest.raises(RecipeError, match="context and sequence parallelism"):
            trainer.train()
