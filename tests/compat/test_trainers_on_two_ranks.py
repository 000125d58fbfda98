"""``Trainer``, ``SFTTrainer`` and Lightning in two real processes under DDP."""

import json

import pytest
import torch

from dali_mm import Loader, RecipeError
from tests.support.batches import load
from tests.support.families import edit_json, write_model
from tests.support.files import write_rows
from tests.support.models import (
    FAMILIES,
    mean_over_labels,
    packed_recipe,
    tiny_model,
    uneven_recipe,
    write_conversations,
)
from tests.support.trainers import (
    assert_trained_on_the_mean_over_labels,
    fit_lightning,
    flat_gradient,
    logged,
    on_two_ranks,
    steps_by_hand,
)

pytest.importorskip("trl")
pytest.importorskip("lightning")
pytestmark = pytest.mark.slow

RUNS = {
    "qwen2_vl": ("plain_trainer", "qwen2_vl", "blank"),
    "qwen2_5_vl": ("plain_trainer", "qwen2_5_vl", "repeat"),
    "qwen3_vl": ("plain_trainer", "qwen3_vl", "repeat"),
    "trl, blank": ("sft_trainer", "qwen2_5_vl", "blank"),
    "trl, repeat": ("sft_trainer", "qwen3_vl", "repeat"),
}
ACCUMULATION = 4
SHARDED_FAMILIES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "llava_onevision")


@pytest.fixture(scope="module")
def job(tmp_path_factory, checkpoints):
    """The arguments of each run, and what its ranks reported."""
    folder, calls = tmp_path_factory.mktemp("two_ranks"), {}
    recipes = {family: uneven_recipe(folder, checkpoints[family]) for family in FAMILIES}
    arguments = {"gradient_accumulation_steps": ACCUMULATION, "eval_on_start": True}
    for name, (build, family, fillers) in RUNS.items():
        recipe = recipes[family] | {"fillers": fillers}
        calls[name] = (
            "run_trainer",
            {"recipe": recipe, "out": folder, "arguments": arguments, "build": build},
        )

    options = {
        "max_epochs": 2,
        "devices": 2,
        "strategy": "ddp",
        "num_sanity_val_steps": 0,
        "check_val_every_n_epoch": 2,
    }
    for kind, steps_per_epoch in {"finite": None, "endless": 3}.items():
        recipe = recipes["qwen2_vl"] | {"epochs": None if steps_per_epoch else 1}
        run = {"recipe": recipe, "options": options, "steps_per_epoch": steps_per_epoch}
        checkpoint = {"every_n_train_steps": 2} if kind == "finite" else {"save_on_train_epoch_end": True}
        calls[kind] = ("fit_lightning", run | {"out": folder / kind, "checkpoint": checkpoint})
        saved = folder / kind / f"step={steps_per_epoch or 2}.ckpt"
        calls[f"{kind}, resumed"] = ("fit_lightning", run | {"out": None, "resume": saved})
    accumulating = options | {"max_epochs": 1, "accumulate_grad_batches": ACCUMULATION}
    accumulating |= {"check_val_every_n_epoch": 1}
    repeating = recipes["qwen2_5_vl"] | {"fillers": "repeat"}
    calls["accumulating"] = ("fit_lightning", {"recipe": repeating, "options": accumulating, "out": None})

    rows = json.loads(write_conversations(folder).read_text())
    both, text, picture, video = rows[3], rows[2], rows[0], rows[1]
    mixed = write_rows(folder / "mixed.json", [text, both, video, picture, both, text, picture, video, text])
    for family in SHARDED_FAMILIES:
        model = write_model(folder / family, family)
        recipe = packed_recipe(mixed, model, shuffle=False, packing={"strategy": "padded", "rows": 1})
        if family != "qwen2_5_vl":  # Each batch is still one sample, now in the family's default form.
            recipe["packing"] = {"max_tokens": 240, "max_sample_tokens": 240}
        for wrapper in ("ddp", "fsdp")[family == "llava_onevision" :]:  # Its tower has unused layers.
            calls[f"{family}, {wrapper}"] = ("train_sharded", {"recipe": recipe, "wrapper": wrapper})

    split = write_model(folder / "split", "qwen2_vl")
    text_config = json.loads((split / "config.json").read_text())["text_config"]
    edit_json(split / "config.json", text_config=text_config | {"num_key_value_heads": 2, "vocab_size": 512})
    tiny_model(split).save_pretrained(split)
    run = {"recipe": uneven_recipe(folder, split), "out": folder}
    calls["tensor parallel"] = ("train_tensor_parallel", run)
    calls["tensor parallel, own ranks"] = ("train_tensor_parallel", run | {"world_size": 2})
    return {name: call[1] for name, call in calls.items()}, on_two_ranks(folder, calls)


@pytest.mark.parametrize("name", RUNS)
def test_training_and_evaluation_give_the_mean_over_the_labels_of_both_ranks(job, name):
    recipe, reports = job[0][name]["recipe"], job[1][name]
    steps = steps_by_hand(recipe, ACCUMULATION, world_size=2)
    assert len(steps[-1]) < 2 * ACCUMULATION
    assert any(batch.is_filler for batch in steps[-1])
    assert any(
        batch.is_filler for rank in (0, 1) for batch in load(recipe, mode="eval", rank=rank, world_size=2)[0]
    )
    assert_trained_on_the_mean_over_labels(reports[0], recipe, steps)
    on_one_rank = mean_over_labels(tiny_model(recipe["tokenizer"]), load(recipe, mode="eval")[0]).item()
    for report in reports:
        assert logged(report, "eval_loss")[0] == pytest.approx(on_one_rank, rel=1e-5)


def two_loops(recipe, **place):
    with Loader(recipe, device="cpu", steps_per_epoch=None if recipe.get("epochs") else 3, **place) as loader:
        return [[[sample[1:3] for sample in batch.samples] for batch in loader] for _ in range(2)]


@pytest.mark.parametrize(("kind", "saved_at"), [("finite", 2), ("endless", 3)])
def test_lightning_resumes_each_rank_and_validates_over_both(job, kind, saved_at):
    recipe, reports = job[0][kind]["recipe"], job[1]
    for rank, (whole, rest) in enumerate(zip(reports[kind], reports[f"{kind}, resumed"], strict=True)):
        first, second = two_loops(recipe, rank=rank, world_size=2)
        assert [batch for _, batch in whole["batches"]] == first + second
        assert rest["batches"] == whole["batches"][saved_at:]
        torch.testing.assert_close(rest["weights"], whole["weights"], rtol=0, atol=0)
    model = tiny_model(recipe["tokenizer"])
    model.load_state_dict(whole["weights"])
    expected = mean_over_labels(model, load(recipe, mode="eval")[0]).item()
    assert whole["val_loss"][-1] == pytest.approx(expected, rel=1e-5)


def test_lightning_resumes_on_one_process_from_the_end_of_an_epoch_only(job):
    run, reports = job[0]["finite"], job[1]["finite"]
    steps = sum(epoch == 0 for epoch, _ in reports[0]["batches"])
    rest = fit_lightning(run["recipe"], None, {"max_epochs": 2}, resume=run["out"] / f"step={steps}.ckpt")
    assert rest["batches"] == [(1, batch) for batch in two_loops(run["recipe"])[1]]
    with pytest.raises(RecipeError, match="saved inside an epoch by 2 ranks"):
        fit_lightning(run["recipe"], None, {"max_epochs": 2}, resume=run["out"] / "step=2.ckpt")


def test_lightning_trains_and_validates_on_the_mean_over_the_labels_of_both_ranks(job):
    recipe, reports = job[0]["accumulating"]["recipe"], job[1]["accumulating"]
    steps = steps_by_hand(recipe, ACCUMULATION, world_size=2)
    assert any(batch.is_filler and (batch.labels != -100).any() for batch in steps[-1])
    assert_trained_on_the_mean_over_labels(reports[0], recipe, steps)
    model = tiny_model(recipe["tokenizer"])
    model.load_state_dict(reports[0]["weights"])
    expected = mean_over_labels(model, load(recipe, mode="eval")[0]).item()
    assert reports[1]["val_loss"] == [pytest.approx(expected, rel=1e-5)]


@pytest.mark.parametrize(
    "name",
    [f"{family}, fsdp" for family in SHARDED_FAMILIES]
    + [f"{family}, ddp" for family in SHARDED_FAMILIES[:3]],
)
def test_text_pictures_and_videos_train_under_ddp_and_fsdp_with_no_option(job, name):
    recipe = job[0][name]["recipe"]
    model, kinds = tiny_model(recipe["tokenizer"]).train(), set()
    without_blanks = recipe | {"format": {"name": "transformers", "always_image": False}}
    for batches in steps_by_hand(without_blanks, 1, world_size=2):
        kinds.add(tuple(("pixel_values" in batch, "pixel_values_videos" in batch) for batch in batches))
        sum(model(**batch).loss / 2 for batch in batches).backward()
    assert any(
        sum(one) != sum(other) for one, other in kinds
    )  # The ranks would have run the tower unequally.
    for gradient in job[1][name]:
        assert (gradient - flat_gradient(model)).norm() < 1e-4 * flat_gradient(model).norm()


def test_the_processes_of_one_split_model_get_the_batches_of_one_rank(job):
    recipe = job[0]["tensor parallel"]["recipe"]
    batches = load(recipe)[0]
    first_loss = mean_over_labels(tiny_model(recipe["tokenizer"]), batches[:1]).item()
    for report in job[1]["tensor parallel"]:
        assert report["inputs"] == [batch.input_ids.tolist() for batch in batches]
        assert logged(report, "loss")[0] == pytest.approx(first_loss, rel=1e-4)
    for report in job[1]["tensor parallel, own ranks"]:
        assert "of 2, but the process is data-parallel rank 0 of 1" in report["error"]
