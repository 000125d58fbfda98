"""Rows from public bug reports and data formats, from the file to the batch."""

import json
import re

import pytest
import transformers

from dali_mm import DataError, RecipeError
from dali_mm.core.sample import ObjectName, Region, ToolCall
from tests.support.batches import HEAD, IMAGE, TAIL, load, once, picture_levels, spelt, texts
from tests.support.files import ROOT
from tests.support.models import packed_recipe
from tests.support.samples import outline, sample_of, topics

FOLDER = ROOT / "tests/fixtures/rows"
ROWS = {row["id"]: row for row in map(json.loads, (FOLDER / "rows.jsonl").read_text().splitlines())}
QUESTION = "Which colour is on the right?"


def batch_of(name, source=None, renderer=None):
    recipe = once("conversations", [ROWS[name]], {"media_root": FOLDER, **(source or {})}, on_error="raise")
    return load(recipe, **renderer or {})[0][0]


@pytest.mark.parametrize(
    ("name", "shown", "labels"),
    [
        ("loss-zero", "\nCusco.<|im_end|>", "Lima."),
        ("loss-scale", "\nCusco.<|im_end|>", "Lima."),
        ("system-prompt", "<|im_start|>system\nAnswer in one word.<|im_end|>", "Red."),
        ("image-path", f"{HEAD}{IMAGE}{QUESTION}", "Red."),
        ("img-tag", f"{HEAD}Picture 1: {IMAGE}\n{QUESTION}", "Red."),
        ("split-answer", f"7?{TAIL}\n<think>", "<think>\nSix sevens.\n</think>\n42"),
        ("part-value", f"{HEAD}Capital of Peru?{TAIL}", "Lima."),
        ("nan-image", f"{HEAD}Capital of Peru?{TAIL}", "Lima."),
    ],
)
def test_the_text_and_the_labels(name, shown, labels):
    batch = batch_of(name)
    assert shown in texts(batch)[0]
    assert spelt(batch.packed_label_ids) == f"{labels}<|im_end|>"


def test_a_picture_under_an_unknown_key_is_refused_until_it_is_mapped():
    for name in ROWS.keys() - {"pair", "rejected-answer", "unknown-key"}:
        assert not sample_of(ROWS[name], media_root=FOLDER).notices
    with pytest.raises(RecipeError, match=r"`columns: \{'photo': image\}`.*`ignore_keys: \['photo'\]`"):
        sample_of(ROWS["unknown-key"], media_root=FOLDER)
    assert f"{IMAGE}{QUESTION}" in texts(batch_of("unknown-key", {"columns": {"photo": "image"}}))[0]
    assert not topics(sample_of(ROWS["unknown-key"], ignore_keys="photo"))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("function-call", "tool"),
        ("thinking", "reasoning"),
        ("objects", "object"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(name, words):
    with pytest.raises(DataError, match=words) as raised:
        batch_of(name)
    assert raised.value.reason == "unsupported"


def test_calls_reasoning_and_objects_reach_the_format():
    _, call = sample_of(ROWS["function-call"]).turns
    assert (call.parts, call.tool_calls) == (("I will zoom in.",), (ToolCall("zoom", {"by": 2}),))
    _, thought = sample_of(ROWS["thinking"]).turns
    assert (thought.parts, thought.reasoning) == (("42",), "Six sevens.")
    assert outline(sample_of(ROWS["objects"], media_root=FOLDER)) == [
        ("user", 112, "Find ", ObjectName("the red corner"), "."),
        ("assistant*", Region((84 / 112, 0, 1, 28 / 56))),
    ]


def test_a_part_limits_its_own_pixels(renderer):
    ((height, width, _),) = [p.shape for p in picture_levels(batch_of("part-max-pixels", None, renderer))]
    assert 0 < height * width <= 3136
    assert picture_levels(batch_of("image-path"))[0].shape[:2] == (56, 112)


def test_a_list_of_frames_has_its_own_rate(checkpoints):
    recipe = packed_recipe([ROWS["video-rate"]], checkpoints["qwen3_vl"], on_error="raise")
    recipe["sources"][0]["media_root"] = FOLDER
    (batch,), _ = load(recipe)
    text = transformers.AutoTokenizer.from_pretrained(checkpoints["qwen3_vl"]).decode(batch["input_ids"][0])
    assert re.findall(r"<([\d.]+) seconds>", text) == ["1.0", "5.0", "9.0", "13.0"]


def test_a_spar_mark_is_drawn(renderer):
    (marked,), (plain,) = (
        picture_levels(batch_of(name, None, renderer)) for name in ("spar-marks", "image-path")
    )
    assert marked[28, 56].round().tolist() == [255, 0, 0] != plain[28, 56].round().tolist()
    assert abs(marked[:, :30] - plain[:, :30]).max() < 1


@pytest.mark.parametrize("name", ["rejected-answer", "pair"])
def test_preference_data_is_refused_as_a_whole(name):
    with pytest.raises(RecipeError, match="preference data"):
        batch_of(name)
