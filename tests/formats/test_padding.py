"""Padded batches that are grouped by length."""

import json
import random

import pytest
import torch
import transformers

from dali_mm import Loader, RecipeError, viz
from tests.support.batches import assert_identical, ids, load
from tests.support.files import llava, photo, write_rows
from tests.support.models import (
    mean_over_labels,
    packed_recipe,
    tiny_model,
    write_checkpoint,
    write_conversations,
)

PADDED = {"strategy": "padded"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


@pytest.fixture
def uneven(tmp_path):
    lengths = random.Random(0)
    rows = [llava("?", "a" * int(lengths.lognormvariate(5, 0.6))) for _ in range(400)]
    return write_rows(tmp_path / "uneven.jsonl", rows)


def test_the_loss_equals_that_of_packed_batches_also_under_trainer(tmp_path, checkpoint):
    from dali_mm.compat.trainer import TrainerMixin

    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    recipe, model = packed_recipe(write_conversations(tmp_path), checkpoint), tiny_model(checkpoint)
    with torch.no_grad():
        expected = mean_over_labels(model, load(recipe)[0]).item()
    recipe["packing"] = PADDED | {"rows": 3}
    arguments = transformers.TrainingArguments(
        tmp_path / "runs", gradient_accumulation_steps=2, learning_rate=0, use_cpu=True, save_strategy="no",
        report_to=[], disable_tqdm=True, num_train_epochs=1,
    )  # fmt: skip
    with Loader(recipe, device="cpu") as train, Loader(recipe, mode="eval", device="cpu") as held_out:
        trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=held_out)
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-4)
    with (
        Loader(recipe, mode="generate", device="cpu") as prompts,
        pytest.raises(RecipeError, match="no labels"),
    ):
        trainer.evaluate(prompts)


@pytest.mark.parametrize("packing", [{"max_tokens": 2000}, {"rows": 8}])
def test_batches_keep_their_limit_waste_little_and_resume_exactly(uneven, packing):
    with Loader(packed_recipe(uneven, "bytes", packing=PADDED | packing), device="cpu") as loader:
        batches = [next(loader) for _ in range(10)]
        state = json.loads(json.dumps(loader.state_dict()))
        batches += loader
        assert len(batches) == len(loader)
        loader.load_state_dict(state)
        assert_identical(list(loader), batches[10:])
    assert sorted(row for *_, row in ids(batches)) == list(range(400))
    for batch in batches:
        assert batch.input_ids.numel() <= 2000 if "max_tokens" in packing else len(batch.input_ids) == 8
        assert batch.attention_mask[:, 0].all()
        assert batch.attention_mask[:, -1].any()
        assert (batch.labels[batch.attention_mask == 0] == -100).all()
    # Eight of these rows in a random order would fill about 0.6 of their batch.
    assert sum(batch.attention_mask.sum() for batch in batches) > 0.88 * sum(
        b.input_ids.numel() for b in batches
    )


def test_mandatory_sources_and_the_limit_on_pixels_hold(tmp_path, uneven):
    photo((56, 56)).save(tmp_path / "a.png")
    pictures = write_rows(tmp_path / "pictures.jsonl", [llava("<image>?", "a", image="a.png")] * 4)
    sources = [{"kind": "conversations", "path": path} for path in (uneven, pictures)]
    sources[0] |= {"mandatory": True, "weight": 0.1}
    packing = PADDED | {"rows": 4, "max_pixels": 2 * 56 * 56}
    batches, _ = load(
        {"tokenizer": "bytes", "format": "transformers", "packing": packing, "sources": sources}, 10
    )
    assert all("uneven" in {sample.source for sample in batch.samples} for batch in batches)
    assert max(len(batch.get("image_grid_thw", ())) for batch in batches) == 2


def test_a_blank_picture_goes_into_a_batch_without_one_within_the_limit(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("a", "b")] * 4)
    length = load(packed_recipe(rows, "bytes", packing=PADDED))[0][0].input_ids.shape[1]
    format_ = {"name": "transformers", "always_image": True}
    batches, _ = load(
        packed_recipe(rows, "bytes", format=format_, packing=PADDED | {"max_tokens": 4 * length})
    )
    assert [tuple(batch.input_ids.shape) for batch in batches] == [(3, length + 3), (1, length + 3)]
    assert all(len(batch.image_grid_thw) == 1 for batch in batches)


def test_a_model_that_may_leak_is_packed_for_only_on_request(tmp_path, checkpoint, caplog):
    model = write_checkpoint(tmp_path / "model", "qwen2_5_vl")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["model_type"] = "lfm2"
    (model / "config.json").write_text(json.dumps(config))
    format_ = {"name": "transformers", "processor": model}
    recipe = packed_recipe(
        write_rows(tmp_path / "rows.jsonl", [llava("a", "b")] * 2), checkpoint, format=format_
    )
    with Loader(recipe, device="cpu") as loader:
        assert next(loader).attention_mask.shape[0] == 2
        state = loader.state_dict()
    assert "assert_no_leakage" not in caplog.text
    with Loader(recipe | {"packing": {"strategy": "tight"}}, device="cpu") as loader:
        assert len(next(loader).cu_seq_lens_q) == 3
        with pytest.raises(RecipeError, match="is packed"):
            loader.load_state_dict(state)
    assert "assert_no_leakage" in caplog.text


@pytest.mark.parametrize("mode", ["train", "generate"])
def test_a_preview_shows_each_sample(tmp_path, mode):
    rows = write_rows(tmp_path / "rows.jsonl", [llava("Short?", "b"), llava("A longer question?", "b")])
    (batch,), _ = load(packed_recipe(rows, "bytes", packing=PADDED, shuffle=False), mode=mode)
    groups = viz.text(batch).groups
    assert [group.heading for group in groups] == ["data, row 0", "data, row 1"]
    assert "Short?" in "".join(run.text for run in groups[0].runs)
