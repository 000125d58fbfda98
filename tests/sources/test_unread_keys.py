"""Every key is read, harmless or reported, and a source can map or ignore keys."""

import datetime

import pytest
from PIL import Image

from dali_mm import DataError, RecipeError, register_source
from dali_mm.inspection.find_rows import rows_at
from tests.support.files import qa_row, write_rows, write_scene
from tests.support.markup import element
from tests.support.samples import answer, chat, outline, sample_of, topics

PLAIN = [("user", "Q"), ("assistant*", "A")]


@pytest.fixture
def folder(tmp_path):
    Image.new("RGB", (40, 40)).save(tmp_path / "a.png")
    return tmp_path


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (chat("Q", "A", score=0), "score"),
        (chat("Q", "A", label=True), "label"),
        (chat("Q", "A", file_name="notes.txt"), "file_name"),
        (chat("Q", "A", conversations=[{"from": "human", "value": "?"}]), "conversations"),
        (chat("Q", "A", image="a.png", img_path="b.png"), "img_path"),
        (chat("Q", "A", image="a.png", objects={"bbox": [[1, 1, 2, 2]]}), "objects"),
        (chat({"role": "system", "content": "S"}, answer("A"), system_prompt="Other"), "system_prompt"),
        (chat("Q", "A", chat_template_kwargs={"enable_thinking": False}), "enable_thinking"),
        (chat("Q", answer("A", name="Ann")), "name"),
        (chat([{"type": "text", "text": "Q", "lang": "en"}], "A"), "lang"),
        (chat([{"type": "image", "image": "a.png", "crop": [1, 2]}], "A"), "crop"),
        (chat([{"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}], "A"), "detail"),
        (chat([{"type": "image", "max_pixels": 9}], "A", image="a.png"), "max_pixels"),
        ({"question": "Q", "hints": ["A", "B"], "answer": "A"}, "hints"),
        (
            {"texts": [{"user": "Q", "assistant": "A", "hint": "h", "source": "x"}], "relevance_min": 3},
            "hint",
        ),
    ],
)
def test_an_unread_key_is_reported_until_it_is_ignored(folder, row, key):
    sample = sample_of(row, media_root=folder)
    ignoring = sample_of(row, media_root=folder, ignore_keys=[key])
    assert (topics(sample), topics(ignoring)) == ([f"unread key {key!r}"], [])
    assert outline(sample) == outline(ignoring)


@pytest.mark.parametrize(
    ("row", "topic"),
    [
        (chat("<video> Q", "A"), "leftover placeholder"),
        (chat("<audio> Q", "A"), "leftover placeholder"),
        (chat("See <image 1>.", "A"), "leftover placeholder"),
        (chat("<image 1>, and <image 1> again", "A", image="a.png"), "leftover placeholder"),
        (chat("[IMAGE] Q", "A", image="a.png"), "leftover placeholder"),
        (chat("What does <img>alt</img> do?", "A"), "leftover placeholder"),
        (chat("Q", "A <image>"), "leftover placeholder"),
        (chat("Q", "<bbox>"), "leftover placeholder"),
        (chat("Q", "<bbox>1, 2, 3, 4</bbox> if a < b"), None),
        (chat("Q", "A", image="a.png", video="a.mp4"), "unread video"),
        (chat({"role": "user", "content": "Q", "loss_weight": 1}, "A"), "loss outside an answer"),
        (chat("Q", answer("a", loss=False), answer("A")), "consecutive answers"),
        ({"question": "Q", "answers": ["A", "B"]}, "several answers"),
        (chat([{"type": "image", "index": 1}], "A", image="a.png"), "image parts out of order"),
        (chat([{"type": "image", "index": 0, "text": None}], "A", image="a.png"), None),
    ],
)
def test_what_else_is_reported(folder, row, topic):
    assert topics(sample_of(row, media_root=folder)) == ([topic] if topic else [])


def test_the_nulls_that_parquet_fills_in_are_not_reported(folder):
    parts = [
        {"type": "image_url", "image_url": {"url": "a.png"}, "max_pixels": 9},
        {"type": "text", "text": "Q"},
    ]
    text = [{"type": "text", "text": "A"}]
    call = {"name": "f", "arguments": "{}"}
    rows = [chat(parts, text), chat(text, answer(text, loss=True, function_call=call), chosen="A", score=1)]
    sample = sample_of(write_rows(folder / "rows.parquet", rows))
    assert (outline(sample), topics(sample)) == ([("user", 40, "Q"), ("assistant*", "A")], [])


def test_a_row_with_endless_or_long_keys_gives_few_short_notices():
    sample = sample_of(chat("Q", "A") | {f"{number}" + "x" * 9999: 1 for number in range(100)})
    assert len(sample.notices) == 16
    assert max(len(notice.message) for notice in sample.notices) < 400


def test_columns_rename_the_keys_of_rows_and_turns():
    assert outline(sample_of({"ask": "Q", "say": "A"}, columns={"ask": "query", "say": "response"})) == PLAIN
    turns = [{"who": "user", "words": "Q"}, {"who": "assistant", "words": "A"}]
    sample = sample_of({"log": turns}, columns={"log": "messages", "who": "role", "words": "content"})
    assert (outline(sample), topics(sample)) == (PLAIN, [])


def test_a_rule_for_a_rows_key_spares_the_text_of_its_parts():
    row = chat([{"type": "text", "text": "Q"}], "A", text="S")
    assert outline(sample_of(row, ignore_keys="text")) == PLAIN
    assert outline(sample_of(row, columns={"text": "system"})) == [("system", "S"), *PLAIN]


def test_a_column_does_not_replace_another_unless_that_is_ignored():
    row, columns = chat("q", "a", fixed=chat("Q", "A")["messages"]), {"fixed": "messages"}
    with pytest.raises(DataError, match="two keys are named 'messages'"):
        sample_of(row, columns=columns)
    assert outline(sample_of(row, columns=columns, ignore_keys="messages")) == PLAIN


def test_preference_data_can_be_used_for_its_chosen_answers():
    row = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    assert outline(sample_of(row, columns={"chosen": "response"}, ignore_keys="rejected")) == PLAIN


def test_chosen_fields_pass_through_and_count_as_read():
    row = {"question": "Q", "gt": ["A", "B"], "day": datetime.date(2020, 1, 2), "label": False}
    sample = sample_of(row, columns={"gt": "answers"}, fields=["gt", "day", "label", "idd"])
    assert sample.fields == {"gt": ["A", "B"], "day": "2020-01-02", "label": False, "idd": None}
    assert (outline(sample), topics(sample)) == (PLAIN, ["missing field 'idd'"])
    assert sample_of(chat("Q", "A")).fields is None
    with pytest.raises(DataError, match="the field 'raw' must be data that JSON can hold"):
        sample_of(chat("Q", "A", raw=b"x"), fields="raw")


def test_questions_about_scenes_report_and_map_their_keys(tmp_path):
    row = qa_row(write_scene(tmp_path / "scene", frames=1), [0], id=1)
    assert not topics(sample_of(row, "scene_qa"))
    row |= {"ask": row.pop("question") + " <video>", "hint": "h"}
    sample = sample_of(row, "scene_qa", columns={"ask": "question"})
    assert topics(sample) == ["unread key 'hint'", "leftover placeholder"]
    with pytest.raises(RecipeError, match="preference data"):
        sample_of(row | {"question": "?", "rejected": "No."}, "scene_qa")


def test_markup_reports_the_keys_of_rows_and_elements(folder):
    row = {"text": element("a.png", crop=1) + "A <image>", "id": 1, "lang": "en"}
    sample = sample_of(row, "markup", media_root=folder)
    assert topics(sample) == ["unread key 'lang'", "unread key 'crop'", "leftover placeholder"]
    assert len(sample_of(row, "markup", media_root=folder, ignore_keys=["lang", "crop"]).notices) == 1


def test_an_opener_still_gets_a_key_that_it_takes(tmp_path):
    @register_source("with own columns")
    def rows(path, columns):
        return [chat(*columns, score=1)]

    sample = sample_of(tmp_path, "with own columns", columns=["Q", "A"], ignore_keys="score")
    assert (outline(sample), topics(sample)) == (PLAIN, [])


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"instruction": "Q", "input": "", "output": "A"}, {}),
        ({"query": "<img>a.png</img>", "response": "A"}, {}),
        ({"prompt": "Q", "completion": "A", "image": "a.png"}, {}),
        ({"image_path": "a.png", "caption": "A"}, {}),
        (chat("<image 1>", "A", image_1="a.png"), {}),
        (chat("<img>a.png</img>", "A"), {}),
        (chat("Q", "A", photo="a.png"), {"columns": {"photo": "image"}}),
    ],
)
def test_init_recognises_the_styles(folder, row, keys):
    path = write_rows(folder / "rows.jsonl", [row])
    proposal = rows_at(path)
    assert (proposal.source, proposal.is_ready) == ({"kind": "conversations", "path": path} | keys, True)


def test_init_takes_captions_as_answers_on_request_and_doubts_prompts(folder):
    path = write_rows(folder / "rows.jsonl", [{"image": "a.png", "caption": "A"}])
    assert [rows_at(path, flag).source["kind"] for flag in (False, True)] == ["tokens", "conversations"]
    proposal = rows_at(write_rows(folder / "prompts.jsonl", [{"prompt": "Q"}]))
    assert (proposal.is_ready, "no answer" in proposal.doubts[0]) == (False, True)
    with pytest.raises(DataError, match="no known kind"):
        rows_at(write_rows(folder / "settings.jsonl", [{"input": "data"}]))


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"text": "A cat.", "photo": "a.png"}, "photo"),
        ({"text": "A cat.", "caption": "Another cat.", "label": 3, "idx": 7}, "caption"),
        ({"input_ids": [1, 2], "attention_mask": [1, 1], "labels": [-100, 2]}, "labels"),
        ({"txt_input_ids": [1], "img_input_ids": [2], "image": "a.png"}, "image"),
    ],
)
def test_rows_of_tokens_report_their_keys(folder, row, key):
    assert topics(sample_of(row, "tokens", media_root=folder)) == [f"unread key {key!r}"]
    assert topics(sample_of(row, "tokens", media_root=folder, ignore_keys=key)) == []


def test_rows_of_tokens_map_their_keys(folder):
    sample = sample_of(
        {"text": "A cat.", "photo": "a.png"}, "tokens", media_root=folder, columns={"photo": "img"}
    )
    assert (sample.turns[0].parts[1].size, topics(sample)) == ((40, 40), [])
