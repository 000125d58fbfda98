"""Boxes and points. The expected numbers are worked out by hand, or measured in the batch's own pixels."""

import json
import re

import numpy as np
import pytest
from PIL import Image
from transformers import AutoTokenizer

from dali_mm import viz
from tests.support.batches import load
from tests.support.families import write_model
from tests.support.files import llava, write_rows
from tests.support.models import packed_recipe
from tests.support.templates import AGENT, call, load_rows, say, topics, words_for

BOX = [160, 107, 480, 321]
"""The middle half of a 640 x 428 picture. Under `SMALL` that is 392 x 252 in Qwen2.5-VL."""
SMALL = {"max_pixels": 110_000}
BOX_TOKENS = ["<|box_start|>", "<|box_end|>", "<|object_ref_start|>", "<|object_ref_end|>"]


@pytest.fixture
def folder(tmp_path):
    picture = Image.new("RGB", (640, 428))
    picture.paste("red", BOX)
    picture.save(tmp_path / "a.png")
    picture.resize((56, 112)).save(tmp_path / "b.png")
    return tmp_path


def family(name):
    return {"name": "transformers", "family": name} | (
        {"tokens_per_second": 2} if name == "qwen2_5_vl" else {}
    )


def answers(folder, rows, name="qwen2_5_vl", source=None, **settings):
    words = words_for(AGENT)
    words.add_tokens(BOX_TOKENS, special_tokens=True)
    samples, stats = load_rows(
        folder, rows, words, source, **{"format": family(name), "images": SMALL} | settings
    )
    return [words.decode(labels).removesuffix("<|im_end|>") for _, labels in samples], stats


def located(answer, boxes, names=(), image="a.png", **keys):
    question = "<image>" * (len(image) if isinstance(image, list) else 1) + "Where?"
    return llava(question, answer, image=image, objects={"ref": list(names), "bbox": boxes, **keys})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "qwen2_vl",
            "<|object_ref_start|>a rug<|object_ref_end|><|box_start|>(250,250),(750,750)<|box_end|> "
            "at <|box_start|>(500,250)<|box_end|>",
        ),
        ("qwen2_5_vl", '{"bbox_2d": [98, 63, 294, 189], "label": "a rug"} at [196, 63]'),
        ("qwen3_vl", '{"bbox_2d": [250, 250, 750, 750], "label": "a rug"} at [500, 250]'),
    ],
)
def test_objects_are_written_in_the_familys_convention(folder, name, expected):
    row = located("<ref-object><bbox> at <bbox>", [BOX, [320, 107]], ["a rug"])
    written, stats = answers(folder, [row], name)
    assert (written, topics(stats)) == ([expected], [])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("internvl", "<ref>a rug</ref><box>[[250, 250, 750, 750], [500, 250]]</box>"),
        ("glm4v", "a rug <|begin_of_box|>[[250,250,750,750],[500,250]]<|end_of_box|>"),
        ("llava_next", "a rug [250, 250, 750, 750], [500, 250]"),
        # LLaVA sees only the central square, which spans columns 106 to 534.
        ("llava", "a rug [126, 250, 874, 750], [500, 250]"),
    ],
)
def test_the_conventions_of_other_families(folder, model, expected):
    checkpoint = write_model(folder / "model", model)
    rows = write_rows(
        folder / "rows.jsonl", [located("<ref-object><bbox><bbox>", [BOX, [320, 107]], ["a rug"])]
    )
    (batch,), _ = load(packed_recipe(rows, checkpoint))
    written = AutoTokenizer.from_pretrained(checkpoint).decode(batch.labels[batch.labels != -100]).strip()
    assert re.sub(r"\d+", "0", written).startswith(re.sub(r"\d+", "0", expected))
    numbers = [list(map(int, re.findall(r"\d+", text))) for text in (written, expected)]
    # The crop falls on whole pixels of the small resized picture.
    assert numbers[0] == pytest.approx(numbers[1], abs=20 if model == "llava" else 0)


def test_the_conventions_tokens_are_control_tokens_but_a_name_stays_text(folder):
    words = words_for(AGENT)
    words.add_tokens(BOX_TOKENS, special_tokens=True)
    row = located("<ref-object><bbox>", [BOX], ["<|vision_end|>"])
    ((sample, _),), _ = load_rows(folder, [row], words, format=family("qwen2_vl"))
    assert [sample.count(token) for token in words.convert_tokens_to_ids(BOX_TOKENS)] == [1, 1, 1, 1]
    assert sample.count(words.convert_tokens_to_ids("<|vision_end|>")) == 1


def test_a_box_follows_its_own_picture(folder):
    row = located("<bbox> and <bbox>", [[14, 28, 56, 112], BOX], image=["a.png", "b.png"], image_id=[1, 0])
    assert answers(folder, [row])[0] == ["[14, 28, 56, 112] and [98, 63, 294, 189]"]


@pytest.mark.parametrize("packing", [{}, {"max_tokens": 150, "too_long": "shrink"}])
@pytest.mark.parametrize("row", [located("<bbox>", [BOX]), llava("<image>Where?", str(BOX), image="a.png")])
def test_the_box_and_its_preview_lie_on_the_object_in_the_batch(folder, row, packing):
    recipe = packed_recipe(write_rows(folder / "rows.jsonl", [row]), "bytes", images=SMALL, packing=packing)
    recipe["sources"][0]["coordinates"] = "pixels"
    (batch,), stats = load(recipe | {"format": family("qwen2_5_vl")})
    assert stats["shrunk"] == bool(packing)
    box = json.loads(bytes(batch.labels[batch.labels >= 0][:-1].tolist()))
    _, rows, columns = batch.image_grid_thw[0].tolist()
    patches = batch.pixel_values.reshape(rows // 2, columns // 2, 2, 2, 3, 2, 14, 14)[..., 0, 0, :, :]
    is_red = patches.permute(0, 2, 4, 1, 3, 5).reshape(14 * rows, 14 * columns).numpy() > 0
    assert bounds(is_red) == pytest.approx(box, abs=1)

    tile = np.asarray(viz.pictures(batch).groups[0].tiles[1].image)
    is_mark = (tile == (255, 0, 255)).all(-1)
    assert bounds(is_mark) == pytest.approx(np.multiply(box, len(tile) / (14 * rows)), abs=1.5)


def bounds(mask):
    rows, columns = np.nonzero(mask)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_a_box_beyond_the_picture_is_cut_off_or_costs_the_row(folder):
    written, stats = answers(
        folder, [located("<bbox>", [box]) for box in ([320, 214, 700, 428], [700, 0, 800, 9])]
    )
    assert (written, stats["skipped"]) == (["[196, 126, 392, 252]"], {"bad_row": 1})
    assert "box cut off" in topics(stats)


SPELLINGS = [
    '{"bbox_2d": [X, Y, X, Y]}',
    "<box>(X,Y),(X,Y)</box>",
    "It is at (X, Y).",
    "[[X,Y],[X,Y]]",
    "click(x=X, y=Y)",
    '<points x1="X" y1="Y" x2="X" y2="Y">',
    "<point>X Y</point><box>X Y X Y</box>",
]


def spelt(x, y):
    return [f"Step 12, 3: {re.sub('Y', str(y), re.sub('X', str(x), spelling))}" for spelling in SPELLINGS]


@pytest.mark.parametrize(
    ("unit", "given", "name", "expected"),
    [
        ("pixels", (320, 107), "qwen2_5_vl", (196, 63)),
        ("pixels", (320.0, 107.0), "qwen3_vl", (500, 250)),
        ("thousandths", (500, 250), "qwen2_5_vl", (196, 63)),
        ("fractions", (0.5, 0.25), "qwen2_vl", (500, 250)),
    ],
)
def test_coordinates_in_the_text_are_rescaled_in_place(folder, unit, given, name, expected):
    rows = [llava("<image>Where?", answer, image="a.png") for answer in spelt(*given)]
    written, stats = answers(folder, rows, name, {"coordinates": unit})
    assert (written, topics(stats)) == (spelt(*expected), [])


def test_coordinates_in_calls_and_reasoning_follow_the_latest_picture(folder):
    messages = [
        say("user", "<image>Press it."),
        say(
            "assistant", reasoning_content="At (320, 107).", tool_calls=[call("press", x=320, y=107, times=2)]
        ),
        say("tool", "<image>"),
        say("assistant", tool_calls=[call("press", at=[28, 28])]),
    ]
    row = {"messages": messages, "images": ["a.png", "b.png"]}
    assert answers(folder, [row], "qwen3_vl", {"coordinates": "pixels"})[0] == [
        '<think>At (500, 250).</think><call press>{"x": 500, "y": 250, "times": 2}</call><|im_end|>'
        '<call press>{"at": [500, 250]}</call>'
    ]


def test_coordinates_that_cannot_be_rescaled_are_reported_or_refused(folder):
    rows = [
        llava("<image>When?", "[1990, 2000]", image="a.png"),
        llava("<image><image>Where?", "[1, 2, 3, 4]", image=["a.png", "b.png"]),
    ]
    written, stats = answers(folder, rows, source={"coordinates": "pixels"})
    assert (written, stats["skipped"]) == (["[1990, 2000]"], {"unsupported": 1})
    assert topics(stats) == ["coordinates outside the picture"]


@pytest.mark.parametrize("format_", [family("qwen2_5_vl"), "g2vlm"])
@pytest.mark.parametrize(
    ("image", "answer", "is_reported"),
    [
        ("a.png", "[85, 72, 638, 422]", True),
        ("b.png", "[8, 7, 50, 100]", False),
        ("a.png", "The solution is (3, 4), I think.", False),
    ],
)
def test_a_resize_under_coordinates_of_no_known_unit_is_reported(folder, format_, image, answer, is_reported):
    rows = write_rows(folder / "rows.jsonl", [llava("<image>Where?", answer, image=image)])
    _, stats = load(packed_recipe(rows, "bytes", format=format_, images=SMALL))
    assert topics(stats) == ["coordinates in a resized picture"] * is_reported


def test_other_formats_refuse_objects(folder):
    rows = write_rows(folder / "rows.jsonl", [located("<bbox>", [BOX]), llava("a", "b")])
    _, stats = load(packed_recipe(rows, "bytes", format="g2vlm"))
    assert stats["skipped"] == {"unsupported": 1}
    assert "`objects`" in stats["problems"][0]
