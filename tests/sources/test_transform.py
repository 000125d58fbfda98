"""A user's function from a raw row to one that dali-mm reads."""

import pytest
import torch

import dali_mm
from dali_mm import DataError, Loader, RecipeError
from tests.support.batches import load, once
from tests.support.files import llava, photo, write_rows


def as_conversation(row):
    return llava("<image>Describe it.", row["caption"], image=row["file"])


@pytest.fixture
def raw_rows(tmp_path):
    for number in range(6):
        photo((60 + number, 56), number).save(tmp_path / f"{number}.png")
    return [{"file": f"{number}.png", "caption": f"Picture {number}."} for number in range(6)]


def transformed(path, transform, **settings):
    recipe = once("conversations", path, **settings)
    recipe["sources"][0]["transform"] = transform
    return recipe


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize("is_named", [False, True])
def test_the_batches_equal_those_of_rows_that_were_converted_beforehand(tmp_path, raw_rows, suffix, is_named):
    dali_mm.register_transform("captions")(as_conversation)
    converted = write_rows(tmp_path / f"converted{suffix}", list(map(as_conversation, raw_rows)))
    raw = write_rows(tmp_path / f"raw{suffix}", raw_rows)
    (expected,), _ = load(once("conversations", converted))
    (batch,), _ = load(transformed(raw, "captions" if is_named else as_conversation))
    assert batch.samples == expected.samples
    for key in ("packed_text_ids", "packed_label_ids", "packed_vit_images"):
        assert torch.equal(batch[key], expected[key])


def test_rows_can_be_left_out_by_their_number_and_are_counted(tmp_path, raw_rows):
    def every_other(row, idx):
        return as_conversation(row) if idx % 2 == 0 else None

    (batch,), stats = load(transformed(write_rows(tmp_path / "raw.jsonl", raw_rows), every_other))
    assert sorted(sample.row for sample in batch.samples) == [0, 2, 4]
    assert stats["skipped"] == {"filtered": 3}


def test_a_function_that_raises_is_reported_with_its_row(tmp_path, raw_rows):
    del raw_rows[4]["caption"]
    recipe = transformed(write_rows(tmp_path / "raw.jsonl", raw_rows), as_conversation, on_error="raise")
    with pytest.raises(DataError, match=r"row 4.*transform raised KeyError\('caption'\)"):
        load(recipe)


def test_a_function_that_returns_no_row_is_blamed(tmp_path, raw_rows):
    recipe = transformed(write_rows(tmp_path / "raw.jsonl", raw_rows), lambda row: [row], on_error="raise")
    with pytest.raises(DataError, match="its transform must return a dict"):
        load(recipe)


def test_an_unknown_name_is_refused(tmp_path, raw_rows):
    dali_mm.register_transform("captions")(as_conversation)
    with pytest.raises(RecipeError, match=r"transform.*'caption'.*'captions'"):
        Loader(transformed(write_rows(tmp_path / "raw.jsonl", raw_rows), "caption"), device="cpu")
