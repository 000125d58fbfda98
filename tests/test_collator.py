"""``Collator`` gives the processor's batch with labels, in workers and under unchanged trainers."""

import io
import json
import pickle
import random

import pytest
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader

from dali_mm import Collator, DataError, RecipeError
from tests.support.batches import assert_identical
from tests.support.families import by_processor, write_awkward_rows, write_model
from tests.support.files import llava, photo
from tests.support.models import tiny_model
from tests.support.trainers import ARGUMENTS


@pytest.fixture
def model(checkpoints):
    return checkpoints["qwen2_5_vl"]


def chat(picture, answer="A blur."):
    question = [{"type": "image"}, {"type": "text", "text": "What is it?"}]
    turns = {"user": question, "assistant": [{"type": "text", "text": answer}]}
    return {
        "messages": [{"role": role, "content": parts} for role, parts in turns.items()],
        "images": [picture],
    }


def png(size, seed=0):
    photo(size, seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("name", ["qwen2_5_vl", "llava", "gemma4"])
def test_each_sequence_is_the_processors_with_labels_on_the_answers(tmp_path, name, renderer):
    path, folder = write_awkward_rows(tmp_path), write_model(tmp_path / "model", name)
    rows = [json.loads(path.read_text())[number] for number in (0, 6, 7)]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    batch = Collator(folder, media_root=tmp_path, **renderer)(rows).to("cpu")
    expected = [by_processor(processor, path, row) for row in rows]
    for ids, mask, labels, row, theirs in zip(
        batch.input_ids, batch.attention_mask, batch.labels, rows, expected, strict=True
    ):
        assert torch.equal(ids[mask == 1], theirs["input_ids"][0])
        labelled = processor.tokenizer.decode(labels[labels != -100])
        for turn in row["conversations"]:
            assert (turn["value"] in labelled) == (turn["from"] == "gpt")
    pixels = torch.cat([one["pixel_values"] for one in expected if "pixel_values" in one])
    assert (batch.pixel_values - pixels).abs().mean() < 1 / 255


def test_paths_bytes_and_pillow_images_give_one_batch(tmp_path, model):
    (tmp_path / "a.png").write_bytes(data := png((90, 70)))
    collate = Collator(model)
    forms = [str(tmp_path / "a.png"), tmp_path / "a.png", data, {"bytes": data, "path": None}]
    for picture in forms:
        assert_identical([collate([chat(picture)])], [collate([chat(Image.open(io.BytesIO(data)))])])


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_it_is_pickled_and_works_in_workers_after_it_was_used(model, context):
    rows, collate = [chat(png((60 + 9 * n, 70), n), "word " * n + ".") for n in range(8)], Collator(model)
    expected = [collate(rows[start : start + 2]) for start in range(0, 8, 2)]
    assert_identical([pickle.loads(pickle.dumps(collate))(rows[:2])], expected[:1])
    loader = DataLoader(rows, 2, collate_fn=collate, num_workers=2, multiprocessing_context=context)
    assert_identical(list(loader), expected)


@pytest.mark.parametrize("trainer", ["Trainer", "SFTTrainer"])
def test_an_unchanged_trainer_trains_on_a_dataset(tmp_path, model, trainer):
    datasets = pytest.importorskip("datasets")
    rows = [chat({"bytes": png((60 + 30 * n, 70), n), "path": None}, "word " * n + ".") for n in range(3)]
    dataset = datasets.Dataset.from_list(rows).cast_column("images", [datasets.Image(decode=False)])
    network = tiny_model(model)
    collate = Collator(network)
    expected = network(**collate(rows)).loss.item()
    arguments = ARGUMENTS | {
        "remove_unused_columns": False,
        "per_device_train_batch_size": 3,
        "report_to": [],
    }
    parts = {"train_dataset": dataset, "data_collator": collate}
    if trainer == "Trainer":
        run = transformers.Trainer(network, transformers.TrainingArguments(tmp_path, **arguments), **parts)
    else:
        trl, processor = pytest.importorskip("trl"), transformers.AutoProcessor.from_pretrained(model)
        processor.tokenizer.pad_token = processor.tokenizer.eos_token = "<|im_end|>"
        arguments |= {"bf16": False, "max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
        run = trl.SFTTrainer(
            network, trl.SFTConfig(str(tmp_path), **arguments), processing_class=processor, **parts
        )
    assert run.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_limits_shrink_pictures_and_crops_follow_pythons_seed(model):
    rows = [chat(png((400, 300)))]
    assert (
        Collator(model)(rows).input_ids.shape[1]
        > 50
        >= Collator(model, max_tokens=50)(rows).input_ids.shape[1]
    )
    collate, batches = Collator(model, crop=[0.3, 0.6], colour={}), []
    for seed in (1, 1, 2):
        random.seed(seed)
        batches.append(collate(rows))
    assert_identical(batches[:1], batches[1:2])
    assert not torch.equal(batches[0].pixel_values[:4], batches[2].pixel_values[:4])


def test_on_several_ranks_every_batch_runs_the_vision_tower(model, monkeypatch):
    assert "pixel_values" not in Collator(model)([llava("Hi", "Ho")])
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    assert "pixel_values" in Collator(model)([llava("Hi", "Ho")])


def test_what_cannot_be_used_is_named(model):
    collate = Collator(model)
    with pytest.raises(DataError, match=r"^row 1: .*missing\.jpg"):
        collate([llava("Hi", "Ho"), chat("missing.jpg")])
    with pytest.raises(DataError, match=r"^row 0: "):
        collate([chat(png((90, 70))[:900])])
    with pytest.raises(DataError, match=r"^row 0: the conversation has no answer"):
        collate([llava("Hi")])
    for stripped in ({}, {"input_ids": [1]}):
        with pytest.raises(DataError, match="remove_unused_columns=False"):
            collate([stripped])
    with pytest.raises(RecipeError, match="unknown key 'holdout'"):
        Collator(model, holdout=3)
    with pytest.raises(RecipeError, match="Save a processor"):
        Collator(transformers.AutoProcessor.from_pretrained(model))
