"""``Trainer``, ``SFTTrainer`` and Lightning in two real processes under DDP."""

import pytest
import torch

from dali_mm import RecipeError
from tests.support.batches import load
from tests.support.models import FAMILIES, mean_over_labels, tiny_model, uneven_recipe
from tests.support.trainers import (
    assert_trained_on_the_mean_over_labels,
    fit_lightning,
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


@pytest.fixture(scope="module")
def job(tmp_path_factory, checkpoints):
    """The arguments of each run, and what its ranks reported."""
    folder, calls = tmp_path_factory.mktemp("two_ranks"), {}
    format_ = {"name": "transformers", "always_image": True}
    recipes = {family: uneven_recipe(folder, checkpoints[family], format=format_) for family in FAMILIES}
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


@pytest.mark.parametrize(("kind", "saved_at"), [("finite", 2), ("endless", 3)])
def test_lightning_resumes_each_rank_and_validates_over_both(job, kind, saved_at):
    recipe, reports = job[0][kind]["recipe"], job[1]
    for rank, (whole, rest) in enumerate(zip(reports[kind], reports[f"{kind}, resumed"], strict=True)):
        batches = load(recipe, 6 if kind == "endless" else None, rank=rank, world_size=2)[0]
        rows = [[sample[1:3] for sample in batch.samples] for batch in batches]
        assert [batch for _, batch in whole["batches"]] == (rows if kind == "endless" else rows * 2)
        assert rest["batches"] == whole["batches"][saved_at:]
        torch.testing.assert_close(rest["weights"], whole["weights"], rtol=0, atol=0)
    model = tiny_model(recipe["tokenizer"])
    model.load_state_dict(whole["weights"])
    expected = mean_over_labels(model, load(recipe, mode="eval")[0]).item()
    assert whole["val_loss"][-1] == pytest.approx(expected, rel=1e-5)


def test_lightning_resumes_on_one_process_from_the_end_of_an_epoch_only(job):
    run, reports = job[0]["finite"], job[1]["finite"]
    steps = len(reports[0]["batches"]) // 2
    rest = fit_lightning(run["recipe"], None, {"max_epochs": 2}, resume=run["out"] / f"step={steps}.ckpt")
    rows = [[sample[1:3] for sample in batch.samples] for batch in load(run["recipe"])[0]]
    assert rest["batches"] == [(1, batch) for batch in rows]
    with pytest.raises(RecipeError, match="saved inside an epoch by 2 ranks"):
        fit_lightning(run["recipe"], None, {"max_epochs": 2}, resume=run["out"] / "step=2.ckpt")
