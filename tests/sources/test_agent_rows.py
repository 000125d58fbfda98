"""Tools, reasoning and objects, as rows spell them and as prepared shards keep them."""

import json
from dataclasses import replace

import pytest
from PIL import Image

from dali_mm import DataError
from dali_mm.core.sample import ObjectName, Region, ToolCall, Turn
from dali_mm.inspection.proposal import open_source
from dali_mm.preparation.prepare import Preparation
from tests.support.files import save_recipe, write_rows
from tests.support.samples import answer, chat, outline, sample_of, topics

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"name": "rain", "description": "Says if it rains.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALLS = [{"name": "rain", "arguments": {"city": city}} for city in ("Oslo", "Århus")]
TURNS = (
    Turn("user", ("Q",)),
    Turn("assistant", (), True, tool_calls=tuple(ToolCall(**call) for call in CALLS)),
    Turn("tool", ('{"rain": "sí"}',), tool_name="rain"),
    Turn("tool", ("no",), tool_name="rain"),
    Turn("assistant", ("A",), True),
)


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def results(role):
    return [said(role, '{"rain": "sí"}'), said(role, "no")]


def openai_call(call, **keys):
    return {"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}, **keys}


STYLES = {
    "OpenAI": ([TOOL], [answer(None, tool_calls=[*map(openai_call, CALLS)]), *results("tool")]),
    "TRL": (
        [TOOL],
        [
            {"role": "assistant", "tool_calls": [{"type": "function", "function": call} for call in CALLS]},
            said("tool", {"rain": "sí"}, name="rain"),
            said("tool", "no", name="rain"),
        ],
    ),
    "ShareGPT": (json.dumps([FUNCTION]), [said("function_call", json.dumps(CALLS)), *results("observation")]),
    "tags": (
        json.dumps(FUNCTION),
        [
            said("function_call", "\n".join(f"<tool_call>\n{json.dumps(c)}\n</tool_call>" for c in CALLS)),
            *results("function"),
        ],
    ),
    "ms-swift": (
        [json.dumps(TOOL)],
        [*(said("tool_call", json.dumps(call)) for call in CALLS), *results("tool_response")],
    ),
    "typed parts": (
        json.dumps([TOOL]),
        [answer([{"type": "tool_call", "value": json.dumps(call)} for call in CALLS]), *results("tool")],
    ),
    "Anthropic": (
        [{"name": "rain", "description": "Says if it rains.", "input_schema": SCHEMA}],
        [
            answer([{"type": "tool_use", "name": "rain", "input": call["arguments"]} for call in CALLS]),
            said("user", [{"type": "tool_result", "content": text} for text in ('{"rain": "sí"}', "no")]),
        ],
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_every_style_gives_the_same_tools_calls_and_results(style):
    tools, messages = STYLES[style]
    sample = sample_of(chat("Q", *messages, answer("A"), tools=tools))
    assert (sample.tools, sample.turns, topics(sample)) == ((TOOL,), TURNS, [])


def test_a_result_finds_its_call_by_id():
    calls = [openai_call({"name": name, "arguments": {}}, id=f"id-{name}") for name in "fg"]
    row = chat(
        "Q", answer("", tool_calls=calls), said("tool", ["x", "y"], tool_call_id="id-g"), said("tool", 1)
    )
    sample = sample_of(row)
    assert not sample.is_prompt_only
    assert [(turn.parts, turn.tool_name, turn.tool_call_id) for turn in sample.turns[2:]] == [
        (('["x", "y"]',), "g", "id-g"),
        (("1",), "f", "id-f"),
    ]


def test_words_go_before_calls_and_the_first_call_has_the_flag_for_all():
    first, second = (said("tool_call", json.dumps(call)) for call in CALLS)
    _, turn = sample_of(chat("Q", "Wait.", first, second)).turns
    assert turn == replace(TURNS[1], parts=("Wait.",))
    _, turn = sample_of(chat("Q", first | {"loss": False}, second)).turns
    assert turn == replace(TURNS[1], loss=False)
    thinking = said("function_call", f"<think>\n{{Hm}}\n</think>\n\n{json.dumps(CALLS)}")
    _, turn = sample_of(chat("Q", thinking, tools=[TOOL])).turns
    assert turn == replace(TURNS[1], parts=("<think>\n{Hm}\n</think>\n\n",))


def test_a_function_call_without_tools_stays_text_and_is_reported():
    sample = sample_of(chat("Q", said("function_call", "rain(Oslo)")))
    assert (outline(sample)[1], topics(sample)) == (
        ("assistant*", "rain(Oslo)"),
        ["function_call without tools"],
    )


def calling(name, **arguments):
    function = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
    calls = [{"function": {"name": name, "arguments": arguments}}]
    return chat("Q", answer("", tool_calls=calls), tools=[{"type": "function", "function": function}])


def test_parquet_does_not_give_one_row_the_arguments_of_another(tmp_path):
    rows = [calling("f", x="1"), calling("g", y="2")]
    source = open_source({"kind": "conversations", "path": write_rows(tmp_path / "rows.parquet", rows)})
    assert [source.sample(0), source.sample(1)] == [sample_of(row) for row in rows]
    assert sample_of(calling("f", x=None)).turns[1].tool_calls == (ToolCall("f", {"x": None}),)


def test_the_json_type_of_datasets_is_parsed(tmp_path):
    datasets = pytest.importorskip("datasets", minversion="4.7")
    rows = [calling("f", x=None), chat([{"type": "text", "text": "Q"}], "A", tools=[TOOL])]
    dataset = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "arrow")
    for path in (dataset, tmp_path / "rows.parquet", tmp_path / "arrow"):
        source = open_source({"kind": "conversations", "path": path})
        assert [source.sample(0), source.sample(1)] == [sample_of(row) for row in rows]


@pytest.mark.parametrize(
    "row",
    [
        *(chat("Q", answer("A", **{key: "Hm."})) for key in ("reasoning_content", "reasoning", "thinking")),
        chat("Q", answer("A", reasoning_content="Hm.", reasoning="Hm.")),
        chat("Q", [{"type": "thinking", "thinking": "Hm.", "signature": "x"}, {"type": "text", "text": "A"}]),
        chat("Q", [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "A"}]),
        chat("Q", answer(None, thinking="Hm."), answer("A")),
        {"question": "Q", "reasoning": "Hm.", "answer": "A"},
    ],
)
def test_the_spellings_of_reasoning(row):
    sample = sample_of(row)
    assert (sample.turns[1:], topics(sample)) == ((Turn("assistant", ("A",), True, reasoning="Hm."),), [])


@pytest.fixture
def folder(tmp_path):
    Image.new("RGB", (200, 100)).save(tmp_path / "wide.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (80, 40)).save(tmp_path / "turned.jpg", exif=exif)
    return tmp_path


def grounded(question="<image><image>", reply="<bbox>", **objects):
    return chat(question, reply, images=["wide.png", "turned.jpg"], objects=objects)


@pytest.mark.parametrize(
    ("row", "parts"),
    [
        (grounded(bbox=[[50, 10, 100, 100]]), [Region((0.25, 0.1, 0.5, 1))]),
        (grounded(ref=[], bbox=[[10, 20]], image_id=[1]), [Region((0.25, 0.25), 1)]),
        (grounded("<image 2><image 1>", bbox=[[10, 20]], image_id=[1]), [Region((0.25, 0.25), 0)]),
        (grounded(bbox=[[0.5, 0.75]], bbox_type="norm1"), [Region((0.5, 0.75))]),
        (
            grounded(reply="<ref-object><bbox><bbox>!", ref=["<bbox>"], bbox=[[0, 0], [200, 50]]),
            [ObjectName("<bbox>"), Region((0, 0)), Region((1, 0.5)), "!"],
        ),
    ],
)
def test_objects_become_fractions_of_the_upright_picture(folder, row, parts):
    for spelt in (row, row | {"objects": json.dumps(row["objects"])}):
        sample = sample_of(spelt, media_root=folder)
        assert (list(sample.turns[1].parts), topics(sample), sample.is_prompt_only) == (parts, [], False)


@pytest.mark.parametrize("box", [[150, 60, 20, 30], [500, 500]])
def test_a_box_in_another_convention_is_reported(folder, box):
    assert topics(sample_of(grounded(bbox=[box]), media_root=folder)) == ["box outside its picture"]


@pytest.mark.parametrize(
    ("row", "reason", "words"),
    [
        (grounded(bbox=[[1, 2], [3, 4]]), "bad_row", "1 <bbox>, but 'objects' has 2"),
        (grounded(bbox=[[1, 2, 3]]), "bad_row", "2 or 4 numbers"),
        (grounded(bbox=[[1, float("nan")]]), "bad_row", "2 or 4 numbers"),
        (grounded(bbox=[[1, 2]], image_id=[2]), "bad_row", "'image_id' needs a picture below 2"),
        (grounded(bbox=[[1, 2]], bbox_type="norm"), "bad_row", "did you mean 'norm1'"),
        (chat("Q", "<bbox>", objects={"bbox": [[1, 2]]}), "unsupported", "with a picture"),
        (calling("f", at="<bbox>") | {"objects": {"bbox": [[1, 2]]}}, "unsupported", "inside .* a tool call"),
        (chat("Q", "A", tools=[{"type": "web_search"}]), "unsupported", "'web_search'"),
        (chat("Q", said("tool_call", "rain(Oslo)")), "bad_row", "neither JSON"),
        (
            chat("Q", answer("", function_call={"name": "f", "arguments": "[1]"})),
            "bad_row",
            "object of arguments",
        ),
    ],
)
def test_a_row_is_refused_by_name(folder, row, reason, words):
    with pytest.raises(DataError, match=words) as raised:
        sample_of(row, media_root=folder)
    assert raised.value.reason == reason


@pytest.mark.parametrize("max_side", [None, 64])
def test_all_of_it_survives_preparing(folder, max_side):
    picture = {"type": "image", "image": "wide.png", "max_pixels": 3136}
    frames = {"type": "video", "video": ["wide.png"] * 2, "sample_fps": 0.5}
    calls = [openai_call(CALLS[0], id="1")]
    rows = [
        chat("Q", answer("", tool_calls=calls, thinking="Hm."), said("tool", [picture]), "A", tools=[TOOL]),
        grounded(reply="<ref-object><bbox>", ref=["it"], bbox=[[10, 20]], image_id=[1]),
        chat([frames], "A", photo="x.png"),
        chat("Q"),
    ]
    path = write_rows(folder / "rows.jsonl", [row | {"id": [number]} for number, row in enumerate(rows)])
    source = {
        "name": "data",
        "kind": "conversations",
        "path": path,
        "fields": "id",
        "coordinates": "fractions",
    }
    Preparation(folder / "out", max_side=max_side).run(
        save_recipe(folder, {"tokenizer": "bytes", "sources": [source]})
    )
    raw, prepared = open_source(source), open_source(source | {"path": folder / "out/data"})

    def without_files(sample):
        turns = [
            replace(turn, parts=tuple(getattr(part, "overrides", part) for part in turn.parts))
            for turn in sample.turns
        ]
        return replace(sample, turns=turns)

    for row in range(len(rows)):
        assert without_files(prepared.sample(row)) == without_files(raw.sample(row))
    assert topics(prepared.sample(2)) == ["unread key 'photo'"]
    assert prepared.sample(2).turns[0].parts[0].times.tolist() == [0, 2]
    assert (prepared.sample(3).is_prompt_only, prepared.sample(3).fields) == (True, {"id": [3]})
